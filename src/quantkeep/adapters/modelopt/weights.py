"""The weights that ``mtq.compress`` packs."""

from typing import Any

import torch
from modelopt.torch.quantization import qtensor
from modelopt.torch.quantization.qtensor import QTensorWrapper

from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import Flat, TensorType, require_known, require_tensor

# Each format's class, and how many codes it puts in a byte.
_FORMATS: dict[str, tuple[type, int]] = {
    "fp8": (qtensor.FP8QTensor, 1),
    "int8": (qtensor.INT8QTensor, 1),
    "mxfp8": (qtensor.MXFP8QTensor, 1),
    "int4": (qtensor.INT4QTensor, 2),
    "nf4": (qtensor.NF4QTensor, 2),
    "mxfp4": (qtensor.MXFP4QTensor, 2),
    "nvfp4": (qtensor.NVFP4QTensor, 2),
}
_FORMAT_NAMES = {cls: name for name, (cls, _) in _FORMATS.items()}
_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


def encode_packing(metadata: dict[str, Any]) -> dict[str, Any]:
    """Turn a packed weight's metadata, which holds a class, into plain data."""
    cls = metadata["qtensor_class"]
    if cls not in _FORMAT_NAMES or len(metadata) != 3:
        raise UnsupportedError(
            f"A weight is packed as a {cls.__name__} with {sorted(metadata)}, which is not one of "
            "ModelOpt's own formats. Save the model before mtq.compress."
        )
    return {"format": _FORMAT_NAMES[cls], "shape": metadata["shape"], "dtype": metadata["dtype"]}


def decode_packing(state: dict[str, Any]) -> dict[str, Any]:
    require_known(state, ("format", "shape", "dtype"), "A field of a ModelOpt weight")
    require_known([state["format"]], _FORMATS, "A ModelOpt weight format")
    cls, _ = _FORMATS[state["format"]]
    return {"shape": torch.Size(state["shape"]), "dtype": state["dtype"], "qtensor_class": cls}


def _flatten(weight: Any) -> tuple[dict[str, torch.Tensor], Any]:
    return {"data": weight.data}, encode_packing(weight.metadata)


def _unflatten(flat: Flat) -> torch.Tensor:
    metadata, data = decode_packing(flat.context), flat.parts.get("data")
    require_tensor(data, "data", flat.shape, *_BYTES)
    _, per_byte = _FORMATS[flat.context["format"]]
    if flat.shape.numel() * per_byte < metadata["shape"].numel():  # Blocks may be padded.
        raise ValueError(f"data is too small for a weight of shape {list(metadata['shape'])}")
    return QTensorWrapper(data, metadata)


def check_scales(module: Any) -> None:
    """Raise ``ValueError`` unless a packed weight fits the scales, which its quantizer holds."""
    weight = module._parameters.get("weight")
    if not isinstance(weight, QTensorWrapper):
        return
    quantizer, packing = module.weight_quantizer, _FORMAT_NAMES[weight.metadata["qtensor_class"]]
    scale = quantizer._buffers.get("_scale")
    require_tensor(scale, "_scale")
    if packing == "int4" and scale.numel() * quantizer._block_sizes[-1] != weight.numel() * 2:
        raise ValueError(f"_scale has {scale.numel()} values, which is not one for each block")
    if not quantizer._block_sizes and weight.numel() % scale.numel():
        raise ValueError(f"_scale has shape {list(scale.shape)}, which does not fit the weight")


TYPES = [TensorType("modelopt.packed", QTensorWrapper, flatten=_flatten, unflatten=_unflatten)]
