"""The weights that ``mtq.compress`` packs."""

from typing import Any

import torch

from quantkeep.adapters.upstream import Upstream, key_of
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import Flat, TensorType, require_known, require_tensor

_qtensor = Upstream("modelopt.torch.quantization.qtensor")
WRAPPER = _qtensor["QTensorWrapper"]

_CODES_PER_BYTE = {"fp8": 1, "int8": 1, "mxfp8": 1, "int4": 2, "nf4": 2, "mxfp4": 2, "nvfp4": 2}
_FORMATS = {name: _qtensor[f"{name.upper()}QTensor"] for name in _CODES_PER_BYTE}
_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


def encode_packing(metadata: dict[str, Any]) -> dict[str, Any]:
    """Turn a packed weight's metadata, which holds a class, into plain data."""
    cls = metadata["qtensor_class"]
    if (name := key_of(cls, _FORMATS)) is None or len(metadata) != 3:
        raise UnsupportedError(
            f"A weight is packed as a {cls.__name__} with {sorted(metadata)}, which is not one of "
            "ModelOpt's own formats. Save the model before mtq.compress."
        )
    return {"format": name, "shape": metadata["shape"], "dtype": metadata["dtype"]}


def decode_packing(state: dict[str, Any]) -> dict[str, Any]:
    require_known(state, ("format", "shape", "dtype"), "A field of a ModelOpt weight")
    require_known([state["format"]], _FORMATS, "A ModelOpt weight format")
    cls = _FORMATS[state["format"]].resolve()
    return {"shape": torch.Size(state["shape"]), "dtype": state["dtype"], "qtensor_class": cls}


def _flatten(weight: Any) -> tuple[dict[str, torch.Tensor], Any]:
    return {"data": weight.data}, encode_packing(weight.metadata)


def _unflatten(flat: Flat) -> torch.Tensor:
    metadata, data = decode_packing(flat.context), flat.parts.get("data")
    require_tensor(data, "data", flat.shape, *_BYTES)
    per_byte = _CODES_PER_BYTE[flat.context["format"]]
    if flat.shape.numel() * per_byte < metadata["shape"].numel():  # Blocks may be padded.
        raise ValueError(f"data is too small for a weight of shape {list(metadata['shape'])}")
    return WRAPPER.resolve()(data, metadata)


def check_scales(module: Any) -> None:
    """Raise ``ValueError`` unless a packed weight fits the scales, which its quantizer holds."""
    weight = module._parameters.get("weight")
    if not WRAPPER.is_base_of(weight):
        return
    quantizer, packing = module.weight_quantizer, key_of(weight.metadata["qtensor_class"], _FORMATS)
    scale = quantizer._buffers.get("_scale")
    require_tensor(scale, "_scale")
    if packing == "int4" and scale.numel() * quantizer._block_sizes[-1] != weight.numel() * 2:
        raise ValueError(f"_scale has {scale.numel()} values, which is not one for each block")
    if not quantizer._block_sizes and weight.numel() % scale.numel():
        raise ValueError(f"_scale has shape {list(scale.shape)}, which does not fit the weight")


TYPES = [TensorType("modelopt.packed", WRAPPER, flatten=_flatten, unflatten=_unflatten)]
