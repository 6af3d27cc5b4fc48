"""How torchao quantizes a layer's input."""

from dataclasses import replace
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import QuantizeTensorToNVFP4Kwargs
from torchao.quantization.granularity import PerBlock, PerGroup, PerRow, PerTensor, PerToken
from torchao.quantization.quant_primitives import MappingType
from torchao.quantization.quantize_ import workflows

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

_FLOAT_BITS = {torch.float8_e4m3fn: 8, torch.float4_e2m1fn_x2: 4}


def with_activation(layer: Layer, activation: InputKind, **parts: torch.Tensor) -> Layer:
    attributes = {**layer.attributes, **input_attributes(activation)}
    return replace(layer, parts={**layer.parts, **parts}, attributes=attributes)


def dynamic(kind: str, bits: int, symmetric: bool, granularity: Any) -> InputKind:
    found = Activation(kind, bits, symmetric)
    if isinstance(granularity, PerTensor):
        return found
    if isinstance(granularity, PerToken) or granularity == PerRow():
        return replace(found, strategy="token")
    if isinstance(granularity, PerGroup):
        return replace(found, strategy="group", group_size=granularity.group_size)
    if isinstance(granularity, PerBlock) and set(granularity.block_size[:-1]) <= {1}:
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
    settings = getattr(tensor, "act_quant_kwargs", None)
    if isinstance(settings, workflows.QuantizeTensorToInt8Kwargs):
        bits = 7 if settings.reduce_range else 8
        if tensor.act_quant_scale is not None:
            return with_static(layer, bits, tensor.act_quant_scale, tensor.act_quant_zero_point)
        symmetric = settings.mapping_type is not MappingType.ASYMMETRIC
        return with_activation(layer, dynamic("int", bits, symmetric, settings.granularity))
    if isinstance(settings, workflows.QuantizeTensorToFloat8Kwargs):
        return with_activation(layer, float8(settings.float8_dtype, settings))
    if isinstance(settings, QuantizeTensorToMXKwargs):
        found = microscaled(settings.elem_dtype, settings.block_size, exponents=True)
        return with_activation(layer, found)
    if isinstance(settings, QuantizeTensorToNVFP4Kwargs):
        outer = None if settings.use_dynamic_per_tensor_scale else tensor.act_per_tensor_scale
        if outer is not None and outer.numel() == 1:
            return with_activation(layer, in_groups(4, settings.block_size), activation_scale=outer)
    return with_activation(layer, None if settings is None else OTHER)
