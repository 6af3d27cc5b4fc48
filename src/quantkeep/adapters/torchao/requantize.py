"""Quantizing new values as ``quantize_`` did a weight, with settings read from that weight.

torchao rounds, and only the parts that hold the weight are taken from it. So whatever else the old
tensor says, of activations, smoothing and kernels, stays as it is.
"""

from collections.abc import Callable
from typing import Any

import torch

from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Rewrite
from quantkeep.tensors.storage import inner_tensors

_ao = Upstream(
    "torchao.quantization.granularity",
    "torchao.quantization.quant_primitives",
)
_nvfp4 = Upstream("torchao.prototype.mx_formats.nvfp4_tensor")

_OF_THE_WEIGHT = ("qdata", "scale", "zero_point", "scale_and_zero", "per_tensor_scale")

Requantize = Callable[[Any, Rewrite], torch.Tensor]


def _with_parts(old: Any, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    inner, context = (inner_tensors(old) or {}) | parts, old.__tensor_flatten__()[1]
    return type(old).__tensor_unflatten__(inner, context, old.shape, old.stride())


def _by(quantize: Callable[[Any, torch.Tensor, int | None], Any]) -> Requantize:
    def requantize(old: Any, new: Rewrite) -> torch.Tensor:
        smoothing = getattr(old, "act_pre_scale", None)
        values = new.values if smoothing is None else (new.values / smoothing).to(old.dtype)
        fresh = quantize(old, values.contiguous(), new.growth)
        held = (inner_tensors(old) or {}).items()
        parts = {
            name: getattr(fresh, name).to(part.dtype).reshape(part.shape)
            for name, part in held
            if name in _OF_THE_WEIGHT
        }
        return _with_parts(old, parts)

    return requantize


def _mapping(zero_point: torch.Tensor | None) -> Any:
    shifted = zero_point is not None and zero_point.any()
    return _ao.MappingType.ASYMMETRIC if shifted else _ao.MappingType.SYMMETRIC


@_by
def int8(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    # Not every version has these two options, and one without them has no such tensors.
    options: dict[str, Any] = {"reduce_range": True} if getattr(old, "reduce_range", 0) else {}
    if (mapping := _mapping(getattr(old, "zero_point", None))) is not _ao.MappingType.SYMMETRIC:
        options["mapping_type"] = mapping
    return type(old).from_hp(values, _ao.PerBlock(tuple(old.block_size)), **options)


@_by
def intx(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    mapping = _mapping(old.zero_point)
    return type(old).from_hp(values, old.block_size, old.target_dtype, mapping_type=mapping)


@_by
def float8(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    granularity = _ao.PerBlock(tuple(old.block_size or old.shape))
    return type(old).from_hp(values, old.qdata.dtype, granularity)


@_by
def int4_cpu(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    return type(old).from_hp(values, list(old.block_size))


@_by
def mx(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    options = {"is_swizzled_scales": old.is_swizzled_scales}
    if old.act_quant_kwargs is not None:  # A config has one mode, which only these remember.
        options["scaling_mode"] = old.act_quant_kwargs.scaling_mode
    return type(old).to_mx(values, old.elem_dtype, old.block_size, **options)


@_by
def nvfp4(old: Any, values: torch.Tensor, growth: int | None) -> Any:
    if (outer := old.per_tensor_scale) is not None and growth:
        outer = outer * growth
    elif outer is not None:
        largest = values.abs().amax((-2, -1)).reshape(outer.shape)
        outer = _nvfp4.per_tensor_amax_to_scale(largest)
    return type(old).to_nvfp4(
        values, old.block_size, outer, is_swizzled_scales=old.is_swizzled_scales
    )


def nf4(old: Any, new: Rewrite) -> torch.Tensor:
    return type(old).from_tensor(new.values, old.block_size, old.scaler_block_size)


def affine(old: Any, new: Rewrite) -> torch.Tensor:
    inner, cls, block = old.tensor_impl, type(old), old.block_size
    if getattr(inner, "transposed", False):
        raise UnsupportedError("it is a view of another weight")
    codes, scale, zero = inner.get_plain()
    if codes.is_floating_point():
        return cls.from_hp_to_floatx(new.values, block, codes.dtype, inner._layout, scale.dtype)
    domain = old.zero_point_domain
    return cls.from_hp_to_intx(
        new.values,
        _mapping(zero),
        block,
        getattr(inner._layout, "dtype", codes.dtype),
        old.quant_min,
        old.quant_max,
        eps=1e-6 if domain.name == "FLOAT" else torch.finfo(torch.float32).eps,
        scale_dtype=scale.dtype,
        zero_point_dtype=None if zero is None else zero.dtype,
        preserve_zero=domain.name != "FLOAT",
        zero_point_domain=domain,
        _layout=inner._layout,
    )


def dynamic(old: Any, new: Rewrite) -> torch.Tensor:
    return _with_parts(old, {"original_weight_tensor": affine(old.original_weight_tensor, new)})
