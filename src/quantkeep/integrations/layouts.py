"""Whether a library's own layout holds a model, so that its own save can write it."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import LIBRARIES, class_libraries, own_class
from quantkeep.adapters.registry import Registry
from quantkeep.models.attachments import all_tensors
from quantkeep.models.capture import own_tensors
from quantkeep.models.config import library_of_model
from quantkeep.models.library_state import find_library_state
from quantkeep.models.tuners import has_adapters
from quantkeep.models.walk import walk

_LOADERS = {"transformers", "diffusers", "peft"}


def library_can_write(model: Any) -> bool:
    """Whether one quantizer did all the work, and its library has a layout for that."""
    libraries, registered = _quantizing_libraries(model), Registry().module_types
    if has_adapters(model) or any(k.capture(m) for m in model.modules() for k in registered):
        return False
    if (quantizer := vars(model).get("hf_quantizer")) is None:
        return libraries == {"compressed_tensors"} and _is_compressed(model)
    # A quantizer without an adapter may draw on several libraries for its kernels.
    known = {name for name in libraries if LIBRARIES[name].adapter}
    if "quantkeep" in known or len(known - {"auto_round", "llmcompressor"}) > 1:
        return False
    serializable = quantizer.is_serializable
    return bool(serializable() if callable(serializable) else serializable)


def is_auto_rounds_own(model: Any) -> bool:
    """Whether auto-round has left it ready for the plain save: as tuned floats, or exported."""
    if "hf_quantizer" in vars(model) or has_adapters(model):
        return False
    classes = (class_libraries(type(module)) for module in model.modules())
    is_exported = isinstance(getattr(model.config, "quantization_config", None), dict)
    is_ready = is_exported or not any("auto_round" in found for found in classes)
    return is_ready and _quantizing_libraries(model) == {"auto_round"}


def library_can_read(model: Any) -> bool:
    """Whether the quantizer's settings still lead to these layers. A forward may unpack them."""
    if (quantizer := vars(model).get("hf_quantizer")) is None:
        return True
    try:
        rehearsal = _prepared_skeleton(model, quantizer)
    except Exception:  # Such a class takes arguments of its own, and cannot be judged.
        return True
    return _outline(model).items() <= _outline(rehearsal).items() | _plain(model, rehearsal)


def describe_compression(model: Any, folder: Path) -> None:
    """Without a quantizer, transformers would say nothing of the packing in its config."""
    if "hf_quantizer" not in vars(model) and _is_compressed(model):
        from compressed_tensors.compressors import ModelCompressor

        ModelCompressor.from_pretrained_model(model).update_config(str(folder))


def _quantizing_libraries(model: nn.Module) -> set[str]:
    found = {left.library for module in model.modules() for left in find_library_state(module)}
    tensors = (tensor for module in model.modules() for tensor in all_tensors(module).values())
    return found.union(*(class_libraries(type(tensor)) for tensor in tensors)) - _LOADERS


def _is_compressed(model: Any) -> bool:
    layers = [vars(m) for m in model.modules() if "quantization_scheme" in vars(m)]
    states = {layer.get("quantization_status") for layer in layers}
    return library_of_model(model) == "transformers" and states == {"compressed"}


def _prepared_skeleton(model: Any, quantizer: Any) -> nn.Module:
    """Do what ``from_pretrained`` would with the saved config, up to where it reads weights."""
    fresh = type(quantizer)(copy.deepcopy(quantizer.quantization_config), pre_quantized=True)
    cls: Any = own_class(type(model))
    with torch.device("meta"), torch.random.fork_rng([]):
        if library_of_model(model) == "transformers":
            skeleton = cls._from_config(copy.deepcopy(model.config), attn_implementation="eager")
            fresh.preprocess_model(model=skeleton, dtype=model.dtype, device_map=None)
        else:
            taken = inspect.signature(cls.__init__).parameters
            skeleton = cls(**{key: value for key, value in model.config.items() if key in taken})
            wide = list(skeleton._keep_in_fp32_modules or ())
            fresh.preprocess_model(model=skeleton, device_map=None, keep_in_fp32_modules=wide)
    return skeleton


def _outline(model: nn.Module) -> dict[str, object]:
    return {
        path: (class_libraries(type(module)), frozenset(own_tensors(module)))
        for path, module in walk(model)
    }


def _plain(model: nn.Module, rehearsal: nn.Module) -> set[tuple[str, object]]:
    """The modules that are floats on both sides. The library treats those as in any model."""

    def quantized(root: nn.Module) -> set[str]:
        return {path for path, module in walk(root) if path and find_library_state(module)}

    changed = quantized(model) | quantized(rehearsal)
    return {item for item in _outline(model).items() if item[0] not in changed}
