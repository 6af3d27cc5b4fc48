"""transformers: gradient checkpointing, which takes functions and hooks besides its flag.

It is no quantization, so it has no tag, and this module does not import the library.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from quantkeep.adapters.diffusers_switches import CHECKPOINTING
from quantkeep.tensors.types import require_known

FUNCTION = "_gradient_checkpointing_func"
INPUT_HOOKS = "_require_grads_hooks"
ATTRIBUTES = (CHECKPOINTING, FUNCTION, INPUT_HOOKS)
_FLAGS = ("use_reentrant", "preserve_rng_state", "early_stop", "debug")
"""The options of torch's ``checkpoint`` that are not code."""


def recorded(module: nn.Module) -> dict[str, Any]:
    """Return plain data to store in the place of these attributes."""
    found: dict[str, Any] = {}
    if not _is_model(module):
        return found
    functions = (vars(m).get(FUNCTION) for m in module.modules() if vars(m).get(CHECKPOINTING))
    if isinstance(function := next(functions, None), functools.partial):
        found[FUNCTION] = {k: v for k in _FLAGS if type(v := function.keywords.get(k)) is bool}
        if "save_on_cpu" in getattr(getattr(function.func, "__code__", None), "co_names", ()):
            found[FUNCTION]["offload"] = True
    if vars(module).get(INPUT_HOOKS):
        found[INPUT_HOOKS] = True
    return found


def reinstate(model: nn.Module, saved: Mapping[int, Mapping[str, Any]]) -> None:
    """``saved`` has the flag and what ``recorded`` gave, by the id of each module."""
    owner: Any
    for owner in filter(_is_model, model.modules()):
        own = saved.get(id(owner), {})
        flags = {
            m: vars(m).get(CHECKPOINTING) for m in owner.modules() if hasattr(m, CHECKPOINTING)
        }
        wanted = {module for module in flags if CHECKPOINTING in saved.get(id(module), ())}
        # A skeleton that checkpoints already does so with the options that its maker chose.
        if wanted and owner.supports_gradient_checkpointing and not any(flags.values()):
            had_hooks = vars(owner).get(INPUT_HOOKS)
            _enable(owner, dict(own.get(FUNCTION, {})), FUNCTION in own)
            for module in flags.keys() - wanted:
                vars(module)[CHECKPOINTING] = False
            if FUNCTION in own and not (had_hooks or INPUT_HOOKS in own):
                owner.disable_input_require_grads()
        if INPUT_HOOKS in own and not vars(owner).get(INPUT_HOOKS):
            owner.enable_input_require_grads()


def _enable(model: Any, options: dict[str, Any], is_recorded: bool) -> None:
    require_known(options, (*_FLAGS, "offload"), "An option of gradient checkpointing")
    enable = getattr(model, "activation_checkpointing_enable", None)
    enable = enable or model.gradient_checkpointing_enable
    offloads = options.pop("offload", False) and "offload" in inspect.signature(enable).parameters
    enable(options if is_recorded else None, **({"offload": True} if offloads else {}))


def _is_model(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)
