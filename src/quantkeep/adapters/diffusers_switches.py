"""diffusers: the switches that take more than an attribute to turn on.

They are no quantization, so they have no tag, and this module does not import the library.
"""

import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

CHECKPOINTING = "gradient_checkpointing"
FUSED = "fused_projections"
PROCESSOR = "processor"
UNFUSED = "original_attn_processors"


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
