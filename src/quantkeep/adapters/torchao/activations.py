"""How torchao quantizes a layer's input."""

from dataclasses import replace
from typing import Any

import torch

from quantkeep.adapters.upstream import Upstream
from quantkeep.formats.activation import (
    FP8_TOKENS,
    INT8_TOKENS,
    OTHER,
    Activation,
    InputKind,
    in_groups,
    input_attributes,
)
from quantkeep.tensors.layer import Layer

_ao = Upstream("torchao.quantization", "torchao.quantization.quantize_.workflows")
_grain = Upstream("torchao.quantization.granularity")
_mx = Upstream(
    "torchao.prototype.mx_formats.mx_tensor", "torchao.prototype.mx_formats.nvfp4_tensor"
)

FLOAT4 = getattr(torch, "float4_e2m1fn_x2", "fp4_e2m1")
"""Where torch lacks the dtype, torchao stands this string in for it."""
_FLOAT_BITS = {torch.float8_e4m3fn: 8, FLOAT4: 4}


def with_activation(layer: Layer, activation: InputKind, **parts: torch.Tensor) -> Layer:
    attributes = {**layer.attributes, **input_attributes(activation)}
    return replace(layer, parts={**layer.parts, **parts}, attributes=attributes)


def dynamic(kind: str, bits: int, symmetric: bool, granularity: Any) -> InputKind:
    found = Activation(kind, bits, symmetric)
    if _grain["PerTensor"].is_base_of(granularity):
        return found
    if _grain["PerToken"].is_base_of(granularity) or granularity == _grain.PerRow():
        return replace(found, strategy="token")
    if _grain["PerGroup"].is_base_of(granularity):
        return replace(found, strategy="group", group_size=granularity.group_size)
    if _grain["PerBlock"].is_base_of(granularity) and set(granularity.block_size[:-1]) <= {1}:
        return replace(found, strategy="group", group_size=granularity.block_size[-1])
    return OTHER


def float8(dtype: torch.dtype, settings: Any) -> InputKind:
    # torchao's own lower bound only keeps a scale from being zero.
    bounded = settings.hp_value_ub is not None or (settings.hp_value_lb or 0) > 1e-12
    if bounded or dtype != torch.float8_e4m3fn:
        return OTHER
    return dynamic("float", 8, True, settings.granularity)


def microscaled(element: Any, size: int, exponents: bool | None = None) -> InputKind:
    bits = _FLOAT_BITS.get(element)
    return in_groups(bits, size, exponents=exponents) if bits else OTHER


def with_static(layer: Layer, bits: int, scale: torch.Tensor, zero: torch.Tensor | None) -> Layer:
    """Scales for each token fit one batch shape alone, and are left undescribed."""
    if scale.numel() != 1:
        return layer
    parts = {"activation_scale": scale} | ({} if zero is None else {"activation_zero_point": zero})
    return with_activation(layer, Activation("int", bits, zero is None, dynamic=False), **parts)


def of_tensor(layer: Layer, tensor: Any) -> Layer:
    """Add what a weight of ``quantize_`` does to its input."""
    if (named := getattr(tensor, "activation_quantization", None)) is not None:
        return with_activation(layer, INT8_TOKENS if named == "int8_asym_per_token" else OTHER)
    if getattr(tensor, "activation_dtype", None) == torch.float8_e4m3fn:
        return with_activation(layer, FP8_TOKENS)
    settings: Any = getattr(tensor, "act_quant_kwargs", None)
    if _ao["QuantizeTensorToInt8Kwargs"].is_base_of(settings):
        bits = 7 if getattr(settings, "reduce_range", False) else 8
        if (scale := getattr(tensor, "act_quant_scale", None)) is not None:
            return with_static(layer, bits, scale, getattr(tensor, "act_quant_zero_point", None))
        symmetric = settings.mapping_type is not _ao.MappingType.ASYMMETRIC
        return with_activation(layer, dynamic("int", bits, symmetric, settings.granularity))
    if _ao["QuantizeTensorToFloat8Kwargs"].is_base_of(settings):
        return with_activation(layer, float8(settings.float8_dtype, settings))
    if _mx["QuantizeTensorToMXKwargs"].is_base_of(settings):
        found = microscaled(settings.elem_dtype, settings.block_size, exponents=True)
        return with_activation(layer, found)
    if _mx["QuantizeTensorToNVFP4Kwargs"].is_base_of(settings):
        outer = None if settings.use_dynamic_per_tensor_scale else tensor.act_per_tensor_scale
        if outer is not None and outer.numel() == 1:
            return with_activation(layer, in_groups(4, settings.block_size), activation_scale=outer)
    return with_activation(layer, None if settings is None else OTHER)
