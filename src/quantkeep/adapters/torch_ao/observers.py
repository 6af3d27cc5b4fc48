"""Observers and fake-quantizers, and the hooks through which they see activations."""

from typing import Any

from torch import nn

from quantkeep.adapters.protocol import Claim, ModuleType, module_class
from quantkeep.adapters.torch_ao.fake import applies_scales
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.types import require_known

_AO = "torch.ao.quantization"
_observers = Upstream(f"{_AO}.observer", f"{_AO}.fake_quantize", f"{_AO}._learnable_fake_quantize")
_hooks = Upstream(f"{_AO}.quantize")

_NAMES = (
    *("MinMaxObserver", "MovingAverageMinMaxObserver", "HistogramObserver"),
    *("PerChannelMinMaxObserver", "MovingAveragePerChannelMinMaxObserver"),
    *("FixedQParamsObserver", "PlaceholderObserver", "RecordingObserver", "NoopObserver"),
    *("ReuseInputObserver", "FakeQuantize", "FixedQParamsFakeQuantize"),
    *("FusedMovingAvgObsFakeQuantize", "_LearnableFakeQuantize"),
)
_ATTRIBUTES = ("custom_op", "_observer_ctr")
OBSERVERS = {name: _observers[name] for name in _NAMES}

_HOOKS = {"input": _hooks["_observer_forward_pre_hook"], "output": _hooks["_observer_forward_hook"]}


def _observer_hooks(module: nn.Module) -> dict[int, str]:
    tables = {"input": module._forward_pre_hooks, "output": module._forward_hooks}
    return {key: side for side, table in tables.items() for key in _HOOKS[side].keys_in(table)}


def _capture_hooks(module: nn.Module) -> Claim | None:
    """A module that was prepared twice has two hooks, and its averages move twice a step."""
    hooks = _observer_hooks(module)
    if not hooks:
        return None
    return Claim(
        list(hooks.values()),
        hooks=list(hooks),
        internal=["activation_post_process"],
        activations=applies_scales(module._modules.get("activation_post_process")),
    )


def _finish_hooks(sides: list[str], module: Any) -> None:
    for key, side in _observer_hooks(module).items():  # The skeleton may be prepared already.
        del (module._forward_pre_hooks if side == "input" else module._forward_hooks)[key]
    if sides and "activation_post_process" not in module._modules:
        raise ValueError("it has an observer's hook, but no observer")
    for side in sides:  # prepare puts them before any of the user's hooks too.
        if side == "input":
            module.register_forward_pre_hook(_HOOKS[side].resolve(), prepend=True)
        else:
            module.register_forward_hook(_HOOKS[side].resolve(), prepend=True)


TYPES = [
    *(
        module_class(f"torch_ao.{name}", cls, _ATTRIBUTES, more=lambda _: {"scaffold": True})
        for name, cls in OBSERVERS.items()
    ),
    ModuleType(
        "torch_ao.hooks",
        _capture_hooks,
        finish=_finish_hooks,
        check=lambda sides: require_known(sides, _HOOKS, "An observer's hook"),
    ),
]
