"""diffusers: the switches that take more than an attribute to turn on.

They are no quantization, so they have no tag, and this module does not import the library.
"""

import inspect
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from quantkeep.tensors.memory import DTYPE_BY_NAME

CHECKPOINTING = "gradient_checkpointing"
FUSED = "fused_projections"
HOOKS = "diffusers hook"
PROCESSOR = "processor"
UNFUSED = "original_attn_processors"

_CASTING = re.compile(
    r"LayerwiseCastingHook\(compute_dtype=torch\.(\w+), storage_dtype=torch\.(\w+)\)"
)
_OVER_PEFT = "PeftInputAutocastDisableHook"
_CASTING_KEYS = ("layerwise_casting", "peft_autocast_disable")


def _is_from_diffusers(cls: type) -> bool:
    return cls.__module__.startswith("diffusers.")


def fuse_projections(module: Any) -> None:
    """Give an attention module the layers that ``fuse_qkv_projections`` adds."""
    fuses = any(
        _is_from_diffusers(c) and "fuse_projections" in vars(c) for c in type(module).__mro__
    )
    if fuses and not vars(module).get(FUSED):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module.fuse_projections()


def remember_processors(model: Any) -> None:
    """Leave a model what ``unfuse_qkv_projections`` goes back to."""
    if hasattr(type(model), "attn_processors") and not vars(model).get(UNFUSED):
        vars(model)[UNFUSED] = model.attn_processors


def set_processor(module: nn.Module, name: str) -> None:
    """Exchange one of the library's attention processors for another that takes no arguments."""
    current = vars(module).get(PROCESSOR)
    if type(current).__name__ == name or not _is_from_diffusers(type(current)):
        return
    homes = ("diffusers.models.attention_processor", type(current).__module__)
    table = {key: cls for home in homes for key, cls in vars(sys.modules[home]).items()}
    cls = table.get(name)
    if (
        isinstance(cls, type)
        and _is_from_diffusers(cls)
        and "Processor" in name
        and not issubclass(cls, nn.Module)
        and not inspect.signature(cls).parameters
    ):
        vars(module)[PROCESSOR] = cls()


def enable_checkpointing(model: nn.Module, wanted: Collection[int]) -> None:
    """Turn on gradient checkpointing in the modules with these ids, and leave the others alone."""
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    owner: Any
    for owner in model.modules():
        if isinstance(owner, base) and owner._supports_gradient_checkpointing:
            off = [m for m in owner.modules() if vars(m).get(CHECKPOINTING) is False]
            if any(id(module) in wanted for module in off):
                owner.enable_gradient_checkpointing()
                for module in off:
                    vars(module)[CHECKPOINTING] = id(module) in wanted


def _casting_dtypes(name: str) -> list[torch.dtype]:
    """The compute dtype and the storage dtype in a hook's recorded name, or none."""
    found = _CASTING.fullmatch(name)
    dtypes = [DTYPE_BY_NAME.get(text) for text in found.groups()] if found else []
    floats = [dtype for dtype in dtypes if dtype and dtype.is_floating_point]
    return floats if len(floats) == 2 and floats[0].itemsize > 1 else []


def cast_dtypes(hooks: Iterable[str]) -> list[torch.dtype]:
    """The dtype that a layer with these hooks computes in and the one that it rests in, or none."""
    return next(filter(None, map(_casting_dtypes, hooks)), [])


def is_casting(hook: str) -> bool:
    return hook == _OVER_PEFT or bool(_casting_dtypes(hook))


def add_casting(module: nn.Module, hooks: Iterable[str]) -> None:
    """Give a module those of the named hooks of ``enable_layerwise_casting`` that it lacks."""
    for name in filter(is_casting, hooks):
        from diffusers.hooks import HookRegistry, layerwise_casting

        if dtypes := _casting_dtypes(name):
            hook = layerwise_casting.LayerwiseCastingHook(dtypes[1], dtypes[0], False)
        else:
            hook = layerwise_casting.PeftInputAutocastDisableHook()
        registry = HookRegistry.check_if_exists_or_initialize(module)
        if registry.get_hook(key := _CASTING_KEYS[not dtypes]) is None:
            hook.initialize_hook = lambda module: module  # The tensors are as they were saved.
            registry.register_hook(hook, key)
            del hook.initialize_hook


def remove_casting(model: nn.Module) -> None:
    """Diffusers refuses this, as the weights would stay narrow. The caller has widened them."""
    for module in model.modules():
        registry = vars(module).get("_diffusers_hook")
        if registry and (hook := registry.get_hook(_CASTING_KEYS[0])):
            hook.deinitalize_hook = hook.deinitialize_hook = lambda module: module
            registry.remove_hook(_CASTING_KEYS[0], recurse=False)
