"""torchao's tensors in a file of ``torch.save``, put in the terms of its safetensors.

Those of older versions become the class of today that has the same codes and the same arithmetic.
"""

from typing import Any, NamedTuple

from quantkeep.formats.activation import (
    FP8_TOKENS,
    INT8_TOKENS,
    OTHER,
    Activation,
    InputKind,
)
from quantkeep.formats.checks import unsupported
from quantkeep.formats.pickled import is_tensor, kind_of, member_of
from quantkeep.formats.protocol import StoredFiles

_REMEDY = "Load the model with the torchao that wrote it, and pass it to quantkeep.save"
_FOR_ONE_PROCESSOR = ("Int4OpaqueTensor", "Int4CPUAQTTensorImpl", "TensorCoreTiledAQTTensorImpl")
_FLOAT_DOMAIN, _ASYMMETRIC = 2, 3
"""The values of ``ZeroPointDomain.FLOAT`` and ``MappingType.ASYMMETRIC``."""
_INPUTS = {
    "_int8_asymm_per_token_quant": INT8_TOKENS,
    "_int8_symm_per_token_quant": Activation("int", 8, strategy="token"),
    "_int8_symm_per_token_reduced_range_quant": Activation("int", 8, strategy="token"),
}


class Unpickled(NamedTuple):
    kind: str
    settings: dict[str, Any]
    parts: dict[str, str]
    inputs: InputKind = None
    """Where the settings do not say it."""


def unpickled(files: StoredFiles, key: str, tensor: dict[str, Any]) -> Unpickled:
    kind = tensor["_type"]
    if kind == "LinearActivationQuantizedTensor":
        inner = unpickled(files, key, tensor["original_weight_tensor"])
        return inner._replace(inputs=_inputs(files, key, tensor))
    holder = tensor.get("tensor_impl", tensor) if kind == "AffineQuantizedTensor" else tensor
    if kind_of(holder) in _FOR_ONE_PROCESSOR:
        raise unsupported(
            files,
            key,
            f"is an {kind_of(holder)}, whose packing depends on the processor that wrote it, "
            f"which the file does not record. {_REMEDY}, on that kind of machine",
        )
    parts = {name: item["_key"] for name, item in holder.items() if _is_plain(item)}
    if any(is_tensor(item) and name not in parts for name, item in holder.items()):
        raise unsupported(files, key, f"is a {kind} around another class. {_REMEDY}")
    if holder is not tensor:
        return _affine(files, key, tensor, parts)
    # These decode along their codes' memory, whichever way round the weight is.
    codes = tensor.get("qdata", {}) if kind in ("MXTensor", "NVFP4Tensor") else {}
    if not (tensor if kind == "NF4Tensor" else codes).get("_contiguous", True):
        raise unsupported(files, key, f"is a transposed {kind}. {_REMEDY}")
    outer = {"dtype": tensor["_dtype"], "orig_dtype": tensor["_dtype"]}
    settings = outer | {name: member_of(item) for name, item in tensor.items() if name not in parts}
    settings["shape"] = list(tensor["_shape"])
    if isinstance(inputs := settings.get("act_quant_kwargs"), dict):
        mapping = "ASYMMETRIC" if member_of(inputs.get("mapping_type")) == _ASYMMETRIC else None
        settings["act_quant_kwargs"] = inputs | {"mapping_type": mapping}
    return Unpickled(kind, settings, parts)


def _is_plain(item: Any) -> bool:
    return is_tensor(item) and "_key" in item


def _affine(
    files: StoredFiles, key: str, tensor: dict[str, Any], parts: dict[str, str]
) -> Unpickled:
    holder = tensor["tensor_impl"]
    layout, settings = kind_of(holder), {"dtype": tensor["_dtype"]}
    if layout == "Float8AQTTensorImpl" and not holder.get("transposed"):
        parts["qdata"] = parts.pop("float8_data")
        # torchao goes by the scale's shape here, and not by block_size.
        shape, grid = tensor["_shape"], files.entry(parts["scale"]).shape
        by_grid = [size // max(count, 1) for size, count in zip(shape, grid, strict=False)]
        block = by_grid if len(grid) == len(shape) else tensor["block_size"]
        return Unpickled("Float8Tensor", settings | {"block_size": block}, parts)
    is_offset = member_of(tensor.get("zero_point_domain")) == _FLOAT_DOMAIN
    if layout not in ("PlainAQTTensorImpl", "QDQTensorImpl") or is_offset:
        how = f"a {layout}" + " with float zero points" * is_offset
        raise unsupported(files, key, f"holds its codes in {how}, which is not read. {_REMEDY}")
    parts["qdata"] = parts.pop("int_data")
    low, high = tensor.get("quant_min"), tensor.get("quant_max")
    if type(low) is type(high) is int:
        settings["target_dtype"] = f"int{min(max(~low, high, 0).bit_length() + 1, 8)}"
    settings["block_size"] = tensor["block_size"]
    return Unpickled("IntxUnpackedToInt8Tensor", settings, parts)


def _inputs(files: StoredFiles, key: str, tensor: dict[str, Any]) -> InputKind:
    function, options = kind_of(tensor["input_quant_func"]), tensor.get("quant_kwargs") or {}
    if any(map(is_tensor, options.values())):
        raise unsupported(files, key, f"passes calibrated scales to {function}. {_REMEDY}")
    is_fp8 = function == "_input_activation_quant_func_fp8"
    if is_fp8 and options.get("activation_dtype") == "float8_e4m3fn":
        kinds = {"PerTensor": Activation("float", 8), "PerRow": FP8_TOKENS}
        return kinds.get(kind_of(options.get("activation_granularity")), OTHER)
    return _INPUTS.get(function, OTHER)
