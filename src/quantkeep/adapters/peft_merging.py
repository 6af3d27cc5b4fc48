"""Taking PEFT's wrappers off a model, for a merge that quantkeep does itself.

This asks less of a wrapper than a save does, since nothing of it has to be stored.
"""

from typing import Any, NamedTuple

from torch import nn

from quantkeep.adapters.libraries import class_libraries, libraries_in
from quantkeep.adapters.peft_floats import pending_adapters, updates
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Layer

_peft = Upstream("peft", "peft.utils.other")
_LAYERS = {
    "peft.tuners.lora.layer": ("Linear", "Embedding", "ParamWrapper", "Conv1d", "Conv2d", "Conv3d"),
    "peft.tuners.lora.bnb": ("Linear4bit", "Linear8bitLt"),
    "peft.tuners.lora.hqq": ("HqqLoraLinear",),
    "peft.tuners.lora.torchao": ("TorchaoLoraLinear",),
}
"""Those whose forward is the base's plus the update, and nothing more."""


class Opened(NamedTuple):
    inner: nn.Module
    """What takes the wrapper's place."""
    updates: dict[str, list[Layer]]
    active: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()


def open_wrapper(module: Any) -> Opened | None:
    """Return ``None`` for a module that is not PEFT's."""
    cls = type(module)
    if "peft" not in class_libraries(cls):
        return None
    if _peft["PeftModel"].is_base_of(module):
        if not _peft["LoraModel"].is_class_of(module.base_model):
            raise _other_method(getattr(module.peft_type, "value", module.peft_type))
        return Opened(module.base_model, {})
    if _peft["LoraModel"].is_class_of(module):
        return Opened(module.model, {})
    if _peft["ModulesToSaveWrapper"].is_class_of(module):
        copies = module.modules_to_save
        used = [] if module.disable_adapters else [n for n in module.active_adapters if n in copies]
        inner = copies[used[0]] if used else module.original_module
        return Opened(inner, {}, tuple(used[:1]), tuple(copies))
    if cls.__name__ not in _LAYERS.get(cls.__module__, ()):
        raise _other_method(f"{cls.__module__}.{cls.__name__}")
    weight = module.get_base_layer()._parameters.get("weight")
    if module.merged and "quanto" in libraries_in(weight):
        raise UnsupportedError(
            "PEFT has marked its adapter as merged, but cannot write to quanto's weights. Call "
            "unmerge_adapter() or unfuse_lora() first"
        )
    active = (*module.merged_adapters, *pending_adapters(module))
    adapters = (*module.lora_A, *module.lora_embedding_A)
    return Opened(module.base_layer, updates(module), active, adapters)


def _other_method(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"it uses {name}, and only LoRA and DoRA on linear layers, convolutions, embeddings and "
        "parameters can be merged. Merge it with PEFT in the float model, and quantize that"
    )
