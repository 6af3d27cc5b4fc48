"""The weights that ``mtq.compress`` packs, and the description of every quantized weight."""

from collections.abc import Iterator
from typing import Any

import torch
from modelopt.torch.quantization import qtensor
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import QTensorWrapper
from torch import nn

from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Layer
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


# Descriptions.


def _stages(module: nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    """Yield a weight's active quantizers: one, a sequence, or one for each expert."""
    for suffix in ("_quantizer", "_weight_quantizer", "_weight_quantizers"):
        if (holder := module._modules.get(name + suffix)) is not None:
            for path, stage in holder.named_modules():
                if isinstance(stage, TensorQuantizer) and stage.is_enabled and stage._if_quant:
                    yield path, stage


def _element(quantizer: Any) -> str:
    bits, scale_bits = quantizer._num_bits, (quantizer._block_sizes or {}).get("scale_bits")
    family = "mx" if scale_bits == (8, 0) else "nv" if scale_bits == (4, 3) else ""
    if isinstance(bits, tuple):
        return f"{family}fp{sum(bits) + 1}"
    return f"{family}{'u' * quantizer._unsigned}int{bits}"


def _granularity(quantizer: Any) -> str:
    sizes = quantizer._block_sizes or {}
    blocks = [str(sizes[axis]) for axis in sorted(k for k in sizes if isinstance(k, int))]
    if blocks and "None" not in blocks:
        return f"g{blocks[0]}" if len(blocks) == 1 else "block " + "x".join(blocks)
    return "per-tensor" if quantizer._axis is None and not blocks else "per-row"


def layers(module: nn.Module, transposed: bool) -> dict[str, Layer]:
    """Describe a converted module's weights. ``transposed`` says that it was a ``Conv1D``."""
    found = {}
    for name, weight in module._parameters.items():
        if weight is None:
            continue
        stages = dict(_stages(module, name))
        shape, dtype = weight.shape, weight.dtype
        labels = dict.fromkeys(f"{_element(q)} {_granularity(q)}" for q in stages.values())
        scheme = "fake " + ", ".join(labels) if labels else ""
        if isinstance(weight, QTensorWrapper):
            packing, quantizer = encode_packing(weight.metadata), module.weight_quantizer
            shape, dtype, stages = packing["shape"], packing["dtype"], {"": quantizer}
            scheme = f"{packing['format']} {_granularity(quantizer)}"
        if transposed and name == "weight":
            shape, scheme = shape[::-1], f"{scheme or 'float'}, transposed"
        if scheme:
            parts = {
                f"{path}.{role.lstrip('_')}".lstrip("."): tensor
                for path, stage in stages.items()
                for role, tensor in (stage._parameters | stage._buffers).items()
                if tensor is not None
            }
            found[name] = Layer(scheme, shape, dtype, {"weight": weight} | parts)
    return found


TYPES = [TensorType("modelopt.packed", QTensorWrapper, flatten=_flatten, unflatten=_unflatten)]
