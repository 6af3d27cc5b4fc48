"""Describing a weight that goes through a fake quantizer, of torch.ao or of torchao's pt2e.

pt2e has copies of torch.ao's classes. They are told by name, so that torchao need not be imported.
"""

import copy
from typing import Any, NamedTuple

import torch

from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name

_HOMES = ("torch.ao.quantization.", "torchao.quantization.pt2e.")
_FUSED = {"FakeQuantize": False, "FusedMovingAvgObsFakeQuantize": True}
_OBSERVERS = (
    *("MinMaxObserver", "MovingAverageMinMaxObserver"),
    *("PerChannelMinMaxObserver", "MovingAveragePerChannelMinMaxObserver"),
)
_RANGES = {
    torch.per_tensor_symmetric: "symmetric",
    torch.per_channel_symmetric: "symmetric",
    torch.per_channel_affine_float_qparams: "unanchored",
}
PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)


class Norm(NamedTuple):
    """The batch norm that scales a weight's rows before they are rounded."""

    gain: torch.Tensor
    variance: torch.Tensor
    eps: float
    stays: bool = False
    """Whether the float model still applies it, so that its factor must come out again."""


def _name(module: Any) -> str | None:
    cls = type(module)
    return cls.__name__ if cls.__module__.startswith(_HOMES) else None


def is_fake_quantizer(module: Any) -> bool:
    return "fake_quant_enabled" in getattr(module, "_buffers", ())


def applies_scales(module: Any) -> bool:
    """Whether this is a fake quantizer that rounds activations by scales that it keeps."""
    if not is_fake_quantizer(module) or getattr(module, "is_dynamic", False):
        return False
    enabled = module.fake_quant_enabled
    return bool(enabled.is_meta or enabled.any())


def _scheme(quantizer: Any) -> str:
    settings = vars(quantizer)
    if not settings.keys() >= {"dtype", "qscheme", "quant_min", "quant_max"}:
        return "fake"  # A user's own class, which is refused in its turn.
    bits = int(settings["quant_max"] - settings["quant_min"]).bit_length()
    codes = f"int{bits}" if bits < 8 else dtype_name(settings["dtype"])
    return f"fake {codes} per-{'tensor' if settings['qscheme'] in PER_TENSOR else 'channel'}"


def _center(observer: Any) -> int:
    if observer.dtype in (torch.quint8, torch.uint8):
        custom = observer.has_customized_qrange
        return int(observer.quant_min + observer.quant_max) // 2 if custom else 128
    return 1 << 15 if observer.dtype == torch.uint16 else 0


def _encode(quantizer: Any, rank: int) -> tuple[dict[str, Any], dict[str, Any]] | None:
    observer = quantizer._modules.get("activation_post_process")
    name = _name(quantizer)
    if name is None or name not in _FUSED or _name(observer) not in _OBSERVERS:
        return None
    if quantizer.is_per_channel != hasattr(observer, "ch_axis"):
        return None
    parts = {
        "scale": quantizer.scale,
        "zero_point": quantizer.zero_point,
        "enabled": quantizer.fake_quant_enabled,
        "observing": quantizer.observer_enabled,
        "minimum": observer.min_val,
        "maximum": observer.max_val,
        "eps": observer.eps,
    }
    attributes = {
        "quant_min": observer.quant_min,
        "quant_max": observer.quant_max,
        "axis": quantizer.ch_axis % rank if quantizer.is_per_channel else None,
        "fused": _FUSED[name],
        "averaging": getattr(observer, "averaging_constant", None),
        "range": _RANGES.get(observer.qscheme, "affine"),
        "center": _center(observer),
    }
    return parts, attributes


def fake_layer(weight: torch.Tensor, quantizer: Any, norm: Norm | None = None) -> Layer:
    """Any other module than a fake quantizer, such as an observer, passes the weight on."""
    parts: dict[str, Any] = {"weight": weight}
    attributes: dict[str, Any] = {}
    if norm:
        parts |= {"gain": norm.gain, "variance": norm.variance}
        attributes |= {"norm_eps": norm.eps, "unfold": norm.stays}
    scheme = f"{dtype_name(weight.dtype)} with batch norm"
    if is_fake_quantizer(quantizer):
        scheme = _scheme(quantizer)
        if (found := _encode(quantizer, weight.ndim)) is None:
            return Layer(
                scheme,
                weight.shape,
                weight.dtype,
                # Two layers that share a weight need not round it alike.
                parts | dict(quantizer.named_buffers(recurse=False)),
                dequantize=lambda: _rehearse(weight, quantizer, norm),
            )
        parts, attributes = parts | found[0], attributes | found[1]
    return Layer(scheme, weight.shape, weight.dtype, parts, "torch_ao.fake", attributes)


@torch.no_grad()
def _rehearse(weight: torch.Tensor, quantizer: Any, norm: Norm | None) -> torch.Tensor:
    """Run a copy of the quantizer, because a forward moves its observer."""
    spare = copy.deepcopy(quantizer)
    if norm is None:
        return spare(weight)
    factor = (norm.gain / (norm.variance + norm.eps).sqrt()).view(-1, *[1] * (weight.ndim - 1))
    values = spare(weight * factor)
    return (values / factor).where(factor != 0, weight) if norm.stays else values
