"""Running a quantized layer in its own dtype, inside a model of another.

A cast of the layer itself would round its scales, and some libraries refuse one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from quantkeep.tensors.memory import is_wide_float


@dataclass(frozen=True)
class Cast:
    """A hook, before a forward or after it. Either way it returns what it got last."""

    dtype: torch.dtype
    is_input: bool

    def __call__(self, module: nn.Module, args: Any, last: Any) -> Any:
        return tree_map_only(torch.Tensor, self._cast, (args, last) if self.is_input else last)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype) if is_wide_float(tensor.dtype) else tensor


def casts_of(module: nn.Module) -> dict[int, torch.dtype]:
    """The inner dtype and then the outer, by their hooks' ids."""
    hooks = module._forward_pre_hooks | module._forward_hooks
    return {key: hook.dtype for key, hook in hooks.items() if isinstance(hook, Cast)}


def outer_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype that a model was cast to around its quantized layers, if it was."""
    return next(([*found.values()][-1] for m in model.modules() if (found := casts_of(m))), None)


def add_casts(module: nn.Module, inner: torch.dtype, outer: torch.dtype) -> None:
    for key in casts_of(module):
        module._forward_pre_hooks.pop(key, None)
        module._forward_pre_hooks_with_kwargs.pop(key, None)
        module._forward_hooks.pop(key, None)
    if inner != outer:
        module.register_forward_pre_hook(Cast(inner, True), prepend=True, with_kwargs=True)
        module.register_forward_hook(Cast(outer, False))
