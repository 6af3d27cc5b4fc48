"""What a converted module's weights are, and how each becomes the float model's.

A weight gets an encoding where a decoder gives exactly what its quantizers do. Otherwise ModelOpt
computes it from the live model, or it is refused if no float weight could stand in for it.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.modelopt import activations, weights
from quantkeep.adapters.modelopt.quantizers import QUANTIZER, SEQUENCE
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.formats.modelopt_state import block_of, granularity_of
from quantkeep.tensors.layer import Layer

SVD_LINEAR = Upstream("modelopt.torch.quantization.nn.modules.quant_linear")["SVDQuantLinear"]

_Parts = dict[str, torch.Tensor]
_Encoded = tuple[str, _Parts, dict[str, Any]]
_Slabs = list[list[Any]]
"""For each expert, or for the whole weight, the quantizers that it goes through in turn."""

# Where a module keeps the method that pairs its weights with their quantizers tells the layout.
_TRANSPOSED_EXPERTS = "_TransposedExpertsCalibMixin"
_LAYOUTS = ("QuantModule", "_QuantFusedExperts", _TRANSPOSED_EXPERTS)


# Quantizers.


def quantizer_names(module: nn.Module) -> list[str]:
    return [
        name
        for name, child in module._modules.items()
        if name.endswith(("_quantizer", "_quantizers")) or QUANTIZER.is_base_of(child)
    ]


def _holder(module: nn.Module, name: str) -> Any:
    suffixes = ("_quantizer", "_weight_quantizer", "_weight_quantizers")
    return next((h for s in suffixes if (h := module._modules.get(name + s)) is not None), None)


def _slabs(holder: Any) -> _Slabs:
    members: Any = holder if isinstance(holder, nn.ModuleList) else [holder]
    return [[q for q in (m if SEQUENCE.is_base_of(m) else [m]) if _matters(q)] for m in members]


def _quantizes(quantizer: Any) -> bool:
    return bool(quantizer.is_enabled and quantizer._if_quant)


def _rotates(quantizer: Any) -> bool:
    return activations.rotates(quantizer) and not getattr(quantizer, "rotate_back_is_enabled", 0)


def _matters(quantizer: Any) -> bool:
    """Even a disabled quantizer smooths and rotates."""
    return QUANTIZER.is_base_of(quantizer) and bool(
        _quantizes(quantizer)
        or quantizer.pre_quant_scale is not None
        or activations.rotates(quantizer)
    )


def _activation_quantizers(module: Any) -> Iterator[Any]:
    of_weights = [_holder(module, name) for name in module._parameters]
    for name in quantizer_names(module):
        if (holder := module._modules[name]) is not None and holder not in of_weights:
            yield from (q for q in holder.modules() if QUANTIZER.is_base_of(q))


def is_calibrated(module: nn.Module) -> bool:
    """Whether a converted module quantizes some activation with a fixed range."""
    return any(_quantizes(q) and activations.is_static(q) for q in _activation_quantizers(module))


def _element(quantizer: Any) -> str:
    bits, scale_bits = quantizer._num_bits, (quantizer._block_sizes or {}).get("scale_bits")
    family = "mx" if scale_bits == (8, 0) else "nv" if scale_bits == (4, 3) else ""
    if isinstance(bits, tuple):
        return f"{family}fp{sum(bits) + 1}"
    return f"{family}{'u' * quantizer._unsigned}int{bits}"


def _granularity(quantizer: Any) -> str:
    return granularity_of(quantizer._block_sizes, quantizer._axis)


# Encodings. A block is in rows and columns, with the last dimension as the columns.


def _block(quantizer: Any, shape: Sequence[int], grid: torch.Tensor | None) -> list[int] | None:
    scales = None if grid is None else grid.shape
    return block_of(quantizer._block_sizes, quantizer._axis, shape, scales)


def _stage(quantizer: Any, shape: Sequence[int]) -> dict[str, Any] | None:
    """Describe one quantizer for ``modelopt.fake``, unless it does more than scale and round."""
    settings, bits = quantizer._block_sizes or {}, quantizer._num_bits
    if (
        quantizer.pre_quant_scale is not None
        or not activations.only_rounds(quantizer)
        or quantizer._unsigned
        or getattr(quantizer, "_lsq", False)
        or settings.get("type") == "dynamic"
        or hasattr(quantizer, "_global_amax")
    ):
        return None
    amax = getattr(quantizer, "_amax", None)
    block = _block(quantizer, shape, amax)
    if block is None or (amax is None and block[0] > 1):
        return None
    if bits == (4, 3):
        return {"element": "e4m3", "block": block}
    if bits in range(2, 25):
        narrow = bool(quantizer._narrow_range)
        return {"element": "int", "bits": bits, "narrow": narrow, "block": block}
    return None


def _fake(weight: torch.Tensor, slabs: _Slabs, stacked: bool, flipped: bool) -> _Encoded | None:
    shape = weight.shape[1:] if stacked else weight.shape
    if not shape or 0 in shape:
        return None
    stages, *others = [[_stage(quantizer, shape) for quantizer in slab] for slab in slabs]
    if None in stages or any(other != stages for other in others):
        return None
    parts = {
        f"amax.{slab}.{index}": quantizer._amax
        for slab, quantizers in enumerate(slabs)
        for index, quantizer in enumerate(quantizers)
        if hasattr(quantizer, "_amax")
    }
    # Which way round a weight is quantized makes no difference only with a single scale.
    if flipped and [amax.numel() for amax in parts.values()] != [1] * len(stages):
        return None
    return "modelopt.fake", parts, {"stages": stages, "slabs": len(slabs)}


def _packed(weight: Any, quantizer: Any) -> _Encoded | None:
    packing, shape = weights.encode_packing(weight.metadata)["format"], weight.metadata["shape"]
    if (scale := quantizer._buffers.get("_scale")) is None:
        return None
    name, parts = f"modelopt.{packing}", {"scale": scale}
    if packing in ("fp8", "int8"):
        block = _block(quantizer, shape, scale)
        return None if block is None else (name, parts, {"block": block})
    group = (quantizer._block_sizes or {}).get(-1)
    if packing == "int4" and group and group % 2 == 0:
        return name, parts, {"group_size": group}
    # TensorRT-LLM's scales are swizzled bytes.
    if packing == "nvfp4" and scale.dtype == torch.float8_e4m3fn and shape[-1] % group == 0:
        outer = quantizer._double_scale
        if outer.dtype == torch.float32 and outer.numel() == 1:
            return name, parts | {"global_scale": outer}, {"group_size": group}
    return None


# The live route.


def _through(quantizers: list[Any], weight: torch.Tensor) -> torch.Tensor:
    for quantizer in quantizers:
        # A forward fixes block geometry and collects statistics, so it runs on a stand-in.
        twin = copy.copy(quantizer)
        vars(twin).update(_if_calib=False, _calibrator=copy.copy(quantizer._calibrator))
        weight = type(twin).forward(twin, weight)
    return weight


def _ask_modelopt(
    weight: Any,
    slabs: _Slabs,
    *,
    stacked: bool,
    flipped: bool,
    residual: list[torch.Tensor],
    smoothing: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    if weight.is_meta:
        raise UnsupportedError(
            "Cannot dequantize an offloaded weight that only ModelOpt can decode. Load the model "
            "without offloading."
        )
    try:
        if stacked:
            values = torch.stack([_through(*pair) for pair in zip(slabs, weight, strict=True)])
        elif flipped:
            values = _through(slabs[0], weight.mT.contiguous()).mT
        else:
            values = _through(slabs[0], weight)
    except (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"Cannot dequantize a weight on {weight.device}, because ModelOpt cannot compute it "
            f"there: {error} Its dynamic block formats need CUDA, or mtq.compress."
        ) from error
    dtype = weight.metadata["dtype"] if weights.WRAPPER.is_base_of(weight) else weight.dtype
    if residual:
        values = values + residual[1] @ residual[0]
    if smoothing is not None:
        values = values * smoothing.reshape(-1)
    return (values.T if transposed else values).to(dtype).contiguous()


# Layers.


def _residual(module: Any) -> list[torch.Tensor]:
    """Return the two factors that SVDQuant took out of a weight before it quantized the rest."""
    if not SVD_LINEAR.is_base_of(module) or not module._not_sequential_quantizers():
        return []
    factors = [module.weight_quantizer.svdquant_lora_a, module.weight_quantizer.svdquant_lora_b]
    return [] if any(factor is None for factor in factors) else factors


def _layout(module: Any, name: str, weight: torch.Tensor) -> str | None:
    if method := getattr(type(module), "iter_weights_for_calibration", None):
        return method.__qualname__.split(".")[-2]
    # Without that method, nothing tells which way round a stack of experts is quantized.
    return _LAYOUTS[0] if name == "weight" or weight.ndim < 3 else None


def _layer(module: Any, name: str, weight: Any, transposed: bool) -> Layer | None:
    """Return ``None`` for a weight that is the float model's as it stands.

    Smoothing multiplies the input's columns, so the float weight takes that factor on. A rotation
    of the input has no such place, and its layer gets neither an encoding nor a function.
    """
    holder = _holder(module, name)
    if holder is None:
        return None
    slabs, stacked = _slabs(holder), isinstance(holder, nn.ModuleList)
    shape, dtype, packed = weight.shape, weight.dtype, weights.WRAPPER.is_base_of(weight)
    active = [q for slab in slabs for q in slab]
    labels = dict.fromkeys(f"{_element(q)} {_granularity(q)}" for q in active if _quantizes(q))
    scheme = "fake " + ", ".join(labels) if labels else "float"
    if packed:
        packing = weights.encode_packing(weight.metadata)
        shape, dtype, slabs = packing["shape"], packing["dtype"], [[holder]]
        scheme = f"{packing['format']} {_granularity(holder)}"

    around, entry = list(_activation_quantizers(module)), module._modules.get("input_quantizer")
    smoothed, residual = [q for q in around if q.pre_quant_scale is not None], _residual(module)
    if not (packed or active or transposed or smoothed or residual or any(map(_rotates, around))):
        return None
    if transposed:
        shape, scheme = shape[::-1], f"{scheme}, transposed"
    parts: _Parts = {"weight": weight}
    held = {
        f"{path}.{role.lstrip('_')}".lstrip("."): tensor
        for path, quantizer in holder.named_modules()
        for role, tensor in (quantizer._parameters | quantizer._buffers).items()
        if tensor is not None
    }
    if any(map(_rotates, [*around, *active])):
        return Layer(f"{scheme}, rotated", shape, dtype, parts | held)
    layout = _layout(module, name, weight)
    if (
        layout not in _LAYOUTS
        or (smoothed and (smoothed != [entry] or not isinstance(module, nn.Linear)))
        or (not packed and (dtype.itemsize == 1 or not all(q.fake_quant for q in active)))
    ):
        return Layer(scheme, shape, dtype, parts | held)

    smoothing = smoothed[0].pre_quant_scale if smoothed else None
    if smoothing is not None:
        parts["input_scale"] = smoothing
    flipped = layout == _TRANSPOSED_EXPERTS
    encoded = _packed(weight, holder) if packed else _fake(weight, slabs, stacked, flipped)
    if encoded is not None and not residual:
        encoding, more, attributes = encoded
        attributes |= {"transposed": True} if transposed else {}
        return Layer(scheme, shape, dtype, parts | more, encoding, attributes)
    live = partial(
        _ask_modelopt,
        weight,
        slabs,
        stacked=stacked,
        flipped=flipped,
        residual=residual,
        smoothing=smoothing,
        transposed=transposed,
    )
    return Layer(scheme, shape, dtype, parts | held, dequantize=live)


def layers(module: nn.Module, transposed: bool) -> dict[str, Layer]:
    """Describe a converted module's weights. ``transposed`` says that it was a ``Conv1D``."""
    active = [q for q in _activation_quantizers(module) if _quantizes(q)]
    attributes, parts = activations.describe(module, active)
    return {
        name: replace(
            layer, parts={**layer.parts, **parts}, attributes={**layer.attributes, **attributes}
        )
        for name, weight in module._parameters.items()
        if weight is not None
        and (layer := _layer(module, name, weight, transposed and name == "weight"))
    }
