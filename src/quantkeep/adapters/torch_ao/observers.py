"""Observers and fake-quantizers, and the hooks through which they see activations."""

from typing import Any

from torch import nn
from torch.ao.quantization import fake_quantize, observer
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.ao.quantization.quantize import _observer_forward_hook, _observer_forward_pre_hook

from quantkeep.adapters.protocol import Claim, ModuleType, module_class
from quantkeep.adapters.torch_ao.fake import applies_scales
from quantkeep.tensors.types import require_known

_BASE = ("dtype", "is_dynamic")
_RANGE = (*_BASE, "qscheme", "quant_min", "quant_max")
_UNIFORM = (*_RANGE, "reduce_range", "has_customized_qrange")
_FAKE = (*_RANGE, "ch_axis", "is_per_channel")

OBSERVERS: dict[type[nn.Module], tuple[str, ...]] = {
    observer.MinMaxObserver: _UNIFORM,
    observer.MovingAverageMinMaxObserver: (*_UNIFORM, "averaging_constant"),
    observer.PerChannelMinMaxObserver: (*_UNIFORM, "ch_axis"),
    observer.MovingAveragePerChannelMinMaxObserver: (*_UNIFORM, "ch_axis", "averaging_constant"),
    observer.HistogramObserver: (*_UNIFORM, "bins", "dst_nbins", "upsample_rate"),
    observer.FixedQParamsObserver: _RANGE,
    observer.PlaceholderObserver: (*_RANGE, "eps", "custom_op"),
    observer.RecordingObserver: (*_BASE, "tensor_val"),
    observer.NoopObserver: (*_BASE, "custom_op"),
    observer.ReuseInputObserver: _BASE,
    fake_quantize.FakeQuantize: _FAKE,
    fake_quantize.FixedQParamsFakeQuantize: (*_FAKE, "_observer_ctr"),
    fake_quantize.FusedMovingAvgObsFakeQuantize: (*_FAKE, "is_symmetric_quant"),
    _LearnableFakeQuantize: (*_RANGE, "ch_axis", "use_grad_scaling", "bitwidth"),
}
"""Each class with its attributes."""

_HOOKS = {"input": _observer_forward_pre_hook, "output": _observer_forward_hook}


def _observer_hooks(module: nn.Module) -> dict[int, str]:
    tables = {"input": module._forward_pre_hooks, "output": module._forward_hooks}
    return {
        key: side
        for side, table in tables.items()
        for key, hook in table.items()
        if hook is _HOOKS[side]
    }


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
    for side in sides:
        if side == "input":
            module.register_forward_pre_hook(_HOOKS[side], prepend=True)
        else:
            module.register_forward_hook(_HOOKS[side], prepend=True)


TYPES = [
    *(
        module_class(f"torch_ao.{cls.__name__}", cls, names, more=lambda _: {"scaffold": True})
        for cls, names in OBSERVERS.items()
    ),
    ModuleType(
        "torch_ao.hooks",
        _capture_hooks,
        finish=_finish_hooks,
        check=lambda sides: require_known(sides, _HOOKS, "An observer's hook"),
    ),
]
