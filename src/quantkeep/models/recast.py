"""Giving the float parts of a restored model another dtype, and leaving the rest exact."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.models.attachments import all_tensors
from quantkeep.models.capture import own_tensors
from quantkeep.models.config import library_of_model
from quantkeep.models.library_state import find_library_state
from quantkeep.quant.casts import add_casts, casts_of
from quantkeep.tensors.memory import is_wide_float
from quantkeep.tensors.saver import PLAIN


def cast_floats(model: Any, saved: torch.dtype, wanted: torch.dtype) -> None:
    """``model`` is from transformers or diffusers, and ran in the dtype ``saved``."""
    registered = Registry().module_types
    exact = list(_exact_parts(model, registered))
    inside = {id(module) for part in exact for module in part.modules()}
    shared = {id(t) for part in exact for m in part.modules() for t in all_tensors(m).values()}
    wide = _kept_wide(model, wanted)
    for path, module in model.named_modules():
        if id(module) in inside:
            continue
        floats = [t for t in own_tensors(module).values() if is_wide_float(t.dtype)]
        if any(id(tensor) in shared for tensor in floats):
            exact.append(module)  # Such as an embedding that is tied to a quantized head.
        elif wide.isdisjoint(path.split(".")):
            for tensor in floats:
                tensor.data = tensor.data.to(wanted)
        if hasattr(config := vars(module).get("config"), "to_dict"):
            vars(config)["dtype"] = wanted
    for module in exact:
        add_casts(module, next(iter(casts_of(module).values()), saved), wanted)


def _exact_parts(module: nn.Module, registered: list[Any]) -> Iterator[nn.Module]:
    """The outermost modules that a library has changed, or whose weights stay on the disk."""
    for child in module.children():
        is_container = library_of_model(child) or type(child).forward is nn.Module.forward
        if not is_container and (
            any((s.kind, s.library) != ("hook", "peft") for s in find_library_state(child))
            or any(type(t) not in PLAIN or t.is_meta for t in all_tensors(child).values())
            or any(kind.capture(child) for kind in registered)
        ):
            yield child
        else:
            yield from _exact_parts(child, registered)


def _kept_wide(model: Any, wanted: torch.dtype) -> set[str]:
    """The names of the modules that the model's own class would leave in float32."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if wanted == torch.float16 or library_of_model(model) == "diffusers":
        names.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    return names
