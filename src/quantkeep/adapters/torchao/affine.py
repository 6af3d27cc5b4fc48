"""``AffineQuantizedTensor``, which ``quantize_`` made until torchao 0.18, in its CPU layouts.

It holds one inner tensor subclass, whose class goes by the layout. For dynamic activations, a
``LinearActivationQuantizedTensor`` stands around it with a function, which is stored by name.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from quantkeep.adapters.torchao import requantize
from quantkeep.adapters.torchao.activations import with_activation
from quantkeep.adapters.upstream import Name, Upstream, key_of
from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import INT8_TOKENS, OTHER, Activation
from quantkeep.formats.torchao import block_label
from quantkeep.tensors import int4_layout
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.storage import inner_tensors
from quantkeep.tensors.types import (
    Flat,
    TensorType,
    ValueType,
    enum_type,
    record_type,
    require_known,
    require_tensor,
)
from quantkeep.weights.description import FLOAT8, FLOATS

_dtypes = Upstream("torchao.dtypes.affine_quantized_tensor", "torchao.dtypes.utils")
_plain = Upstream("torchao.dtypes.uintx.plain_layout", "torchao.dtypes.uintx.q_dq_layout")
_int4 = Upstream("torchao.dtypes.uintx.int4_cpu_layout")
_float8 = Upstream("torchao.dtypes.floatx.float8_layout")
_uintx = Upstream(
    "torchao.prototype.dtypes.uintx.uintx_layout",
    "torchao.prototype.dtypes.uintx.uintx_utils",
    "torchao.dtypes.uintx.uintx_layout",
)
_api = Upstream(
    "torchao.quantization.quant_api",
    "torchao.quantization.quant_primitives",
    "torchao.quantization.linear_activation_quantized_tensor",
)
_AFFINE = _dtypes["AffineQuantizedTensor"]
_INNER = {
    "plain": _plain["PlainAQTTensorImpl"],
    "qdq": _plain["QDQTensorImpl"],
    "uintx": _uintx["UintxAQTTensorImpl"],
    "float8": _float8["Float8AQTTensorImpl"],
    "int4_cpu": _int4["Int4CPUAQTTensorImpl"],
}
_LAYOUTS = {
    "plain": _dtypes["PlainLayout"],
    "qdq": _plain["QDQLayout"],
    "uintx": _uintx["UintxLayout"],
    "float8": _float8["Float8Layout"],
    "int4_cpu": _int4["Int4CPULayout"],
}
_SYMMETRIC = Activation("int", 8, True, strategy="token")
_INPUTS: dict[str, Any] = {
    "_int8_symm_per_token_quant": _SYMMETRIC,
    "_int8_symm_per_token_reduced_range_quant": _SYMMETRIC,
    "_int8_symm_per_token_reduced_range_quant_noop_decode": OTHER,
    "_int8_asymm_per_token_quant": INT8_TOKENS,
    "_uint8_asymm_per_token_quant": OTHER,
}
_FUNCTIONS = {name: _api[name] for name in _INPUTS}


def _check(flat: Flat) -> None:
    inner, block = flat.parts["tensor_impl"], flat.context[0]
    blocks = math.prod(size // step for size, step in zip(flat.shape, block, strict=True))
    match key_of(type(inner), _INNER):
        case None:
            raise ValueError(f"its inner tensor is a {type(inner).__name__}")
        case "int4_cpu":
            rows, columns = flat.shape
            require_tensor(inner.packed_weight, "packed_weight", [rows, columns // 2], torch.uint8)
            require_tensor(inner.scale_and_zero, "scale_and_zero", [blocks // rows, rows, 2])
        case "float8":
            require_tensor(inner, "float8_data", flat.shape, *FLOAT8)
            require_tensor(inner.scale, "scale", None, *FLOATS)
        case _:
            require_tensor(inner.int_data, "int_data", flat.shape)
            if any(x is not None and x.numel() != blocks for x in (inner.scale, inner.zero_point)):
                raise ValueError(f"its scale or its zero point has not {blocks} values")


def _check_shards(flat: Flat) -> None:
    _, bits, dimension = flat.context
    for name in _uintx.UintxTensor.bits_to_shard[bits]:
        shape = list(flat.shape)
        shape[dimension] = shape[dimension] * int(name[3]) // 8  # As in int4_shard.
        require_tensor(flat.parts.get(name), name, shape, torch.uint8)


def _describe(tensor: Any) -> Layer:
    inner, block = tensor.tensor_impl, list(tensor.block_size)
    kind = key_of(type(inner), _INNER)
    grouping = block_label(block, tuple(tensor.shape))

    def layer(element: str, encoding: str | None, parts: dict[str, Any], **settings: Any) -> Layer:
        found = Layer(f"{element} {grouping}", tensor.shape, tensor.dtype, {"weight": tensor})
        if encoding is None:
            return replace(found, dequantize=tensor.dequantize)
        roles = {f"weight.{role}": part for role, part in parts.items() if part is not None}
        return replace(found, parts=roles, encoding=f"torchao.{encoding}", attributes=settings)

    if kind is None or getattr(inner, "transposed", False):
        return layer("affine", None, {})
    if kind == "int4_cpu":
        parts = {"qdata": inner.packed_weight, "scale_and_zero": inner.scale_and_zero}
        return layer("int4", kind, parts, group_size=block[1], **int4_layout.native_attributes())
    if kind == "float8":
        parts = {"qdata": inner.float8_data, "scale": inner.scale}
        return layer(dtype_name(inner.dtype), kind, parts, block=block)
    codes, parts = inner.int_data, {"scale": inner.scale, "zero_point": inner.zero_point}
    # torchao subtracts in the weight's dtype, which is exact for a zero point of the codes' range.
    is_plain = tensor.zero_point_domain.name != "FLOAT" and (
        torch.promote_types(tensor.dtype, inner.scale.dtype) == tensor.dtype
        or inner.zero_point is None
        or inner.zero_point.dtype == codes.dtype
    )
    if _uintx["UintxTensor"].is_class_of(codes):
        by_rows = is_plain and tensor.ndim == 2 and codes.pack_dim in (1, -1) and block[0] == 1
        parts |= inner_tensors(codes) or {}
        settings = {"bits": codes.bit_width, "group_size": block[-1]}
        return layer(f"uint{codes.bit_width}", "uintx" if by_rows else None, parts, **settings)
    bounds = tensor.quant_min, tensor.quant_max
    bits = 8 * codes.itemsize if None in bounds else int(bounds[1] - bounds[0]).bit_length()
    encoding = "int8" if is_plain and codes.dtype == torch.int8 else None
    narrow = {"bits": bits} if bits < 8 and bounds[0] == -(1 << bits - 1) else {}
    return layer(f"int{bits}", encoding, parts | {"qdata": codes}, block=block, **narrow)


def _flatten_int4(inner: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The order of the codes depends on the processor's vector width, so that is stored too."""
    context = [*inner.__tensor_flatten__()[1], tuple(int4_layout.native_layout())]
    return inner_tensors(inner) or {}, context


def _unflatten_int4(flat: Flat) -> torch.Tensor:
    *context, layout = flat.context
    packed = int4_layout.to_native(flat.parts["packed_weight"], layout)
    parts = flat.parts | {"packed_weight": packed}
    return _INNER["int4_cpu"].resolve().__tensor_unflatten__(parts, context, None, None)


def _function_name(tensor: Any) -> str:
    if (name := key_of(tensor.input_quant_func, _FUNCTIONS)) is None or tensor.quant_kwargs:
        raise UnsupportedError(
            f"A torchao weight quantizes its input with {tensor.input_quant_func!r}, and only "
            "torchao's own int8 functions can be stored. Quantize with version=2 in the config."
        )
    return name


def _unflatten_dynamic(flat: Flat) -> torch.Tensor:
    require_known([flat.context], _FUNCTIONS, "The function that quantizes an input")
    weight, function = flat.parts["original_weight_tensor"], _FUNCTIONS[flat.context].resolve()
    return _api.LinearActivationQuantizedTensor(weight, function, {})


def _describe_dynamic(tensor: Any) -> Layer | None:
    if not _AFFINE.is_class_of(tensor.original_weight_tensor):
        return None
    layer = _describe(tensor.original_weight_tensor)
    layer = replace(layer, scheme=f"{layer.scheme}, activations")
    return with_activation(layer, _INPUTS[_function_name(tensor)])


def _tensor(name: str, cls: Name, **steps: Callable[..., Any]) -> TensorType:
    return TensorType(f"torchao.affine_{name}", cls, **steps)


TYPES: list[TensorType | ValueType] = [
    TensorType("torchao.affine", _AFFINE, _check, _describe, requantize=requantize.affine),
    *(_tensor(name, _INNER[name]) for name in ("plain", "qdq", "uintx", "float8")),
    _tensor("int4_cpu", _INNER["int4_cpu"], flatten=_flatten_int4, unflatten=_unflatten_int4),
    _tensor("shards", _uintx["UintxTensor"], check=_check_shards),
    _tensor(
        "dynamic",
        _api["LinearActivationQuantizedTensor"],
        describe=_describe_dynamic,
        flatten=lambda tensor: (inner_tensors(tensor) or {}, _function_name(tensor)),
        unflatten=_unflatten_dynamic,
        requantize=requantize.dynamic,
    ),
    *(record_type(f"torchao.{name}_layout", row) for name, row in _LAYOUTS.items()),
    enum_type("torchao.zero_domain", _api["ZeroPointDomain"]),
]
