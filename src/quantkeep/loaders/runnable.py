"""Running any readable checkpoint in float32, with its weights left as and where they are stored.

One precision for all keeps the rounding of a model's own dtype out of a comparison.
"""

import warnings
from typing import Any

import torch
from torch import nn

from quantkeep.errors import ModelMismatchError, listing
from quantkeep.loaders.model import restore_model
from quantkeep.quant.packed import QuantizedTensor, parts_of, recipe_of
from quantkeep.quant.recipe import Recipe
from quantkeep.tensors.memory import dtype_name, is_wide_float
from quantkeep.weights.source import Source


def runnable(source: Source, skeleton: Any) -> Any:
    """Fill a transformers model without weights. Checksums are the caller's to verify."""
    assert source.checkpoint is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*A portable load reproduces only the weights")
        options: dict[str, Any] = {"portable": True, "strict": False, "verify": False}
        model: Any = restore_model(source.checkpoint.mapping(), skeleton, **options)
    if absent := [key for key, tensor in model.state_dict().items() if tensor.is_meta]:
        raise ModelMismatchError(
            f"{source.path} lacks {listing(absent)}, which its {type(model).__name__} needs to "
            "run. Compare it without a text."
        )
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({k: _in_float32(x) for k, x in table.items() if x is not None})
    return model.eval()


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix is cast each time that it is used, so that no second copy of the model is held."""
    if tensor.dtype == torch.float32 or not tensor.is_floating_point():
        return tensor
    if isinstance(tensor, QuantizedTensor):
        (recipe, window), parts = recipe_of(tensor), parts_of(tensor)
        wide: torch.Tensor = QuantizedTensor(parts, recipe.composed(torch.float32).text, window)
    elif tensor.ndim > 1 and is_wide_float(tensor.dtype):
        recipe = Recipe("float", dtype_name(tensor.dtype), (*tensor.shape,), ("weight",), "", {})
        wide = QuantizedTensor([tensor.detach()], recipe.composed(torch.float32).text)
    else:
        wide = tensor.float()
    return nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide
