"""Torch's own quantized tensors (qint8 and its kin), which safetensors has no dtype for."""

from dataclasses import replace
from typing import Any

import torch

from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.types import Flat, TensorType, require_tensor

_CODE_DTYPES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_CODES_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def _flatten(
    tensor: torch.Tensor, in_place: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if in_place and tensor.dtype in _CODE_DTYPES:
        codes = torch.empty(0, dtype=_CODE_DTYPES[tensor.dtype], device=tensor.device)
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        parts = {"codes": codes.set_(tensor.untyped_storage(), *geometry)}
    else:
        parts = {"codes": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts, {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    parts["scale"] = tensor.q_per_channel_scales()
    parts["zero_point"] = tensor.q_per_channel_zero_points()
    return parts, {"axis": tensor.q_per_channel_axis()}


def _check(flat: Flat) -> None:
    if flat.dtype in _CODES_PER_BYTE:
        packed = -(-flat.shape.numel() // _CODES_PER_BYTE[flat.dtype])
        require_tensor(flat.parts.get("codes"), "codes", [packed], torch.uint8)
    else:
        require_tensor(flat.parts.get("codes"), "codes", flat.shape, _CODE_DTYPES[flat.dtype])
    if "axis" in flat.context:
        for name in ("scale", "zero_point"):
            require_tensor(flat.parts.get(name), name, [flat.shape[flat.context["axis"]]])


def _unflatten(flat: Flat) -> torch.Tensor:
    codes, context = flat.parts["codes"], flat.context
    options = {"dtype": flat.dtype, "device": codes.device}
    if "axis" in context:
        tensor = torch._empty_per_channel_affine_quantized(
            flat.shape,
            scales=flat.parts["scale"].clone(),
            zero_points=flat.parts["zero_point"].clone(),
            axis=context["axis"],
            **options,
        )
    else:
        tensor = torch._empty_affine_quantized(
            flat.shape, scale=context["scale"], zero_point=context["zero_point"], **options
        )
    if codes.is_cpu and codes.shape == flat.shape and flat.dtype in _CODE_DTYPES:
        geometry = codes.storage_offset(), codes.shape, codes.stride()
        return tensor.set_(codes.untyped_storage(), *geometry)
    # Filling the storage serves the sub-byte dtypes too, which no constructor takes codes for.
    memory = codes.new_empty(0).set_(tensor.untyped_storage())
    memory[: codes.numel()] = codes.reshape(-1)
    return tensor


def native_layer(tensor: torch.Tensor) -> Layer:
    """Describe a quantized tensor, or the floats that a weight packed as float16 unpacks to."""
    parts = {"weight": tensor}
    if not tensor.is_quantized:
        return Layer("float16", tensor.shape, torch.float32, parts, "torch_ao.cast")
    attributes: dict[str, Any]
    if per_tensor := tensor.qscheme() == torch.per_tensor_affine:
        attributes = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        if tensor.dtype == torch.qint32:
            attributes["integer_difference"] = True
    else:
        attributes = {"axis": tensor.q_per_channel_axis()}
    if tensor.dtype in _CODES_PER_BYTE:
        attributes["bits"] = 8 // _CODES_PER_BYTE[tensor.dtype]
    scheme = f"{dtype_name(tensor.dtype)} per-{'tensor' if per_tensor else 'channel'}"
    return Layer(scheme, tensor.shape, torch.float32, parts, "torch_ao.affine", attributes)


QUANTIZED = TensorType("torch.quantized", torch.Tensor, _check, native_layer, _flatten, _unflatten)
QUANTIZED_IN_PLACE = replace(QUANTIZED, flatten=lambda tensor: _flatten(tensor, in_place=True))
"""Its codes are the tensor's own memory, and no copy."""
QUANTIZED_DTYPES = frozenset({*_CODE_DTYPES, *_CODES_PER_BYTE})
