"""torchao's safetensors, as ``flatten_tensor_state_dict`` writes them.

``m.weight`` is stored as ``m._weight_qdata``, ``m._weight_scale`` and so on. Under its own key, the
header's metadata has JSON with its class, its settings and the names of those parts.
``torchao_pickles`` gives the same for the tensors in a file of ``torch.save``.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from quantkeep.container.header import Entry
from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.activation import (
    FP8_TOKENS,
    INT8_TOKENS,
    Activation,
    in_groups,
    input_attributes,
)
from quantkeep.formats.checks import ANY_FLOAT, FLOAT8, is_count, require_grid, unsupported
from quantkeep.formats.protocol import FLOAT_NAMES, Found, StoredFiles
from quantkeep.formats.torchao_pickles import Unpickled, unpickled

METHODS = ("torchao",)
CODE_KEYS = "_weight_qdata"
SCALE_KEYS = "_weight_scale"

_INTX = {f"int{bits}": bits for bits in range(1, 9)}
_ELEMENTS = {
    "float4_e2m1fn_x2": ("e2m1", 4, "U8"),
    "fp6_e2m3": ("e2m3", 6, "U8"),
    "fp6_e3m2": ("e3m2", 6, "U8"),
    "float8_e4m3fn": ("e4m3", 8, "F8_E4M3"),
    "float8_e5m2": ("e5m2", 8, "F8_E5M2"),
}
_DEVICE_LAYOUTS = ("Int4TilePackedTo4dTensor", "Int4PlainInt32Tensor")
_STATIC_ROLES = {
    "act_quant_scale": "activation_scale",
    "act_per_tensor_scale": "activation_scale",
    "act_quant_zero_point": "activation_zero_point",
}


@dataclass(frozen=True)
class _Flat:
    """One flattened tensor."""

    files: StoredFiles
    key: str
    settings: dict[str, Any]
    parts: dict[str, str]
    """Stored keys, by torchao's names."""

    def entry(self, name: str, shape: tuple[int, ...] | None = None, *codes: str) -> Entry:
        if name not in self.parts:
            raise self.files.error(self.key, f"has no {name}, so it cannot be decoded")
        return self.files.entry(self.parts[name], shape, *codes)

    def require_grid(self, name: str, grid: tuple[int, ...], *codes: str) -> None:
        self.entry(name)
        require_grid(self.files, self.parts[name], grid, *codes)

    def invalid(self, name: str) -> Exception:
        cause = f"has the {name} {self.settings.get(name)!r} in the metadata, which does not fit it"
        return self.files.error(self.key, cause)

    def dtype(self, name: str) -> str:
        if (dtype := self.settings.get(name) or "float32") not in FLOAT_NAMES:
            raise self.invalid(name)
        return dtype

    def block(self, shape: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
        """Return the block and the grid of blocks. No block size means one for the whole tensor."""
        block = self.settings.get("block_size") or list(shape)
        if not isinstance(block, list) or len(block) != len(shape) or not all(map(is_count, block)):
            raise self.invalid("block_size")
        if any(size % step for size, step in zip(shape, block, strict=True)):
            raise self.invalid("block_size")
        return block, tuple(size // step for size, step in zip(shape, block, strict=True))

    def layer(
        self, scheme: str, dtype: str, shape: tuple[int, ...], kind: str, **attributes: Any
    ) -> LayerRecord:
        parts = {f"weight.{name}": key for name, key in self.parts.items()}
        return LayerRecord(scheme, dtype, shape, parts, f"torchao.{kind}", attributes)


def read(files: StoredFiles) -> Found:
    found = Found()
    for key, text in files.metadata.items():
        if '"_tensor_data_names"' in text:
            _add(found, files, key, _from_metadata(files, key, text))
    for key, tensor in files.checkpoint.pickled.items():
        _add(found, files, key, unpickled(files, key, tensor))
        if found.layers[key].shape != tensor["_shape"]:
            raise files.error(key, f"has shape {list(tensor['_shape'])}, which its codes do not")
    taken = found.taken
    for key in files.checkpoint.homes:
        if key.endswith("_qdata") and "._" in key and key not in taken:
            raise files.error(
                key,
                "holds torchao's codes, but the header's metadata does not describe them. Save "
                "them again with the metadata that flatten_tensor_state_dict returns",
            )
    return found


def _from_metadata(files: StoredFiles, key: str, text: str) -> Unpickled:
    try:
        record = json.loads(text, object_hook=_plain)
        kind, settings, names = record["_type"], dict(record["_data"]), record["_tensor_data_names"]
    except (LookupError, RecursionError, TypeError, ValueError):
        raise files.error(key, "has metadata that is not torchao's JSON") from None
    module, _, parameter = key.rpartition(".")
    return Unpickled(kind, settings, {name: f"{module}._{parameter}_{name}" for name in names})


def _add(found: Found, files: StoredFiles, key: str, tensor: Unpickled) -> None:
    kind, settings, parts, inputs = tensor
    if kind in _DEVICE_LAYOUTS:
        raise unsupported(
            files,
            key,
            f"is an {kind}, whose packing depends on the kind of GPU that wrote it. Quantize "
            "the original with int4_packing_format='plain', or with IntxWeightOnlyConfig",
        )
    if kind not in _CLASSES:
        raise unsupported(files, key, f"has the unknown class {kind!r}. Upgrade quantkeep")
    describe, known = _CLASSES[kind]
    module, _, parameter = key.rpartition(".")
    for name, stored in parts.items():
        if name not in ("qdata", "scale", *known):
            raise unsupported(files, stored, f"is an unknown part of {kind}. Upgrade quantkeep")
        files.entry(stored)
    for name in known:
        if name not in parts and (stored := f"{module}._{parameter}_{name}") in files:
            raise files.error(stored, f"is not among the parts that the metadata lists for {key!r}")
    if key in files:
        raise files.error(key, "is stored both as floats and as codes")

    flat = _Flat(files, key, settings, parts)
    found.layers[key] = layer = describe(flat)
    layer.attributes |= input_attributes(inputs)
    if inputs or settings.get("act_quant_kwargs") or settings.get("activation_quantization"):
        layer.scheme += ", activations"
    if _describe_input(flat, layer):
        found.calibrated.append(module)


def _plain(item: dict[str, Any]) -> Any:
    """Dtypes and enum members become their names, and records their fields and ``_type``."""
    if item.keys() != {"_type", "_data"}:
        return item
    data = item["_data"]
    return data | {"_type": item["_type"]} if isinstance(data, dict) else data


# Weights.


def block_label(block: list[int], shape: tuple[int, ...]) -> str:
    if tuple(block) == shape:
        return "per-tensor"
    if math.prod(block) == block[-1]:
        return "per-row" if block[-1] == shape[-1] else f"g{block[-1]}"
    return "block " + "x".join(map(str, block))


def _integers(flat: _Flat) -> LayerRecord:
    shape, dtype = flat.entry("qdata", None, "I8").shape, flat.dtype("dtype")
    block, grid = flat.block(shape)
    flat.require_grid("scale", grid, *ANY_FLOAT)
    if "zero_point" in flat.parts:
        # torchao subtracts in the weight's dtype, which wider scales match for int8 alone.
        alike = flat.files.dtype_of(flat.parts["scale"]) == dtype or dtype == "float32"
        if not alike and flat.entry("zero_point").dtype != "I8":
            raise unsupported(
                flat.files,
                flat.key,
                "has zero points that round apart from its scales. Load the model with torchao, "
                "and pass it to quantkeep.dequantize",
            )
        flat.require_grid("zero_point", grid)
    if (target := flat.settings.get("target_dtype", "int8")) not in _INTX:
        raise flat.invalid("target_dtype")
    narrow = {} if target == "int8" else {"bits": _INTX[target]}
    scheme = f"{target} {block_label(block, shape)}"
    return flat.layer(scheme, dtype, shape, "int8", block=block, **narrow)


def _float8(flat: _Flat) -> LayerRecord:
    shape = flat.entry("qdata", None, *FLOAT8).shape
    block, grid = flat.block(shape)
    flat.require_grid("scale", grid, *ANY_FLOAT)
    scheme = f"{flat.files.dtype_of(flat.parts['qdata'])} {block_label(block, shape)}"
    return flat.layer(scheme, flat.dtype("dtype"), shape, "float8", block=block)


def _int4(flat: _Flat) -> LayerRecord:
    shape = _unpacked_shape(flat, 2, "I8", "U8")
    if flat.settings.get("shape") != list(shape) or len(shape) > 3:
        raise flat.invalid("shape")
    match flat.settings.get("block_size"):
        case [*ones, group] if ones == [1] * (len(shape) - 1) and is_count(group):
            grid = (*shape[:-2], -(-shape[-1] // group), shape[-2])
        case _:
            raise flat.invalid("block_size")
    flat.entry("scale", grid, *ANY_FLOAT)
    flat.entry("zero_point", grid, *ANY_FLOAT)
    dtype, scheme = flat.files.dtype_of(flat.parts["scale"]), block_label([*ones, group], shape)
    return flat.layer(f"int4 {scheme}", dtype, shape, "int4", group_size=group)


def _unpacked_shape(flat: _Flat, per_byte: int, *codes: str) -> tuple[int, ...]:
    packed = flat.entry("qdata", None, *codes).shape
    if len(packed) < 2:
        raise flat.files.error(flat.parts["qdata"], f"has shape {list(packed)}, which is no matrix")
    return (*packed[:-1], packed[-1] * per_byte)


def _microscaled(flat: _Flat, shape: tuple[int, ...], scale_code: str) -> dict[str, Any]:
    """Check the scales, and return the attributes that MX and NVFP4 share."""
    size, swizzled = flat.settings.get("block_size"), bool(flat.settings.get("is_swizzled_scales"))
    if not is_count(size) or shape[-1] % size:
        raise flat.invalid("block_size")
    rows, blocks = math.prod(shape[:-1]), shape[-1] // size
    stored = flat.entry("scale", None, scale_code).shape
    if not swizzled:
        flat.require_grid("scale", (*shape[:-1], blocks) if len(stored) > 1 else (rows * blocks,))
    elif math.prod(stored) != -(-rows // 128) * -(-blocks // 4) * 512:  # Tiles of 128 by 4.
        raise flat.files.error(
            flat.parts["scale"], f"does not hold the swizzled scales of a {list(shape)} weight"
        )
    return {"block_size": size, "swizzled": swizzled, "transposed": False}


def _mx(flat: _Flat) -> LayerRecord:
    if flat.settings.get("elem_dtype") not in _ELEMENTS:
        raise flat.invalid("elem_dtype")
    element, bits, code = _ELEMENTS[flat.settings["elem_dtype"]]
    shape = _unpacked_shape(flat, 8 // bits, code)
    layout, dtype = _microscaled(flat, shape, "F8_E8M0"), flat.dtype("orig_dtype")
    return flat.layer(f"mxfp{bits}", dtype, shape, "mx", **layout, element=element)


def _nvfp4(flat: _Flat) -> LayerRecord:
    shape = _unpacked_shape(flat, 2, "U8")
    if "per_tensor_scale" in flat.parts and flat.entry("per_tensor_scale", None, *ANY_FLOAT).shape:
        flat.require_grid("per_tensor_scale", shape[:-2])
    layout = _microscaled(flat, shape, "F8_E4M3")
    return flat.layer("nvfp4", flat.dtype("orig_dtype"), shape, "nvfp4", **layout)


_NF4_PARTS = ("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean", "nf4")


def _nf4(flat: _Flat) -> LayerRecord:
    shape = tuple(flat.settings["shape"])
    sizes = {name: flat.settings.get(name) for name in ("block_size", "scaler_block_size")}
    for name in _NF4_PARTS:
        flat.entry(name)
    for name in (name for name, size in sizes.items() if not is_count(size)):
        raise flat.invalid(name)
    return flat.layer(f"nf4 g{sizes['block_size']}", flat.dtype("dtype"), shape, "nf4", **sizes)


_CLASSES: dict[str, tuple[Callable[[_Flat], LayerRecord], tuple[str, ...]]] = {
    "Int8Tensor": (
        _integers,
        ("zero_point", "act_pre_scale", "act_quant_scale", "act_quant_zero_point"),
    ),
    "IntxUnpackedToInt8Tensor": (_integers, ("zero_point",)),
    "Float8Tensor": (_float8, ()),
    "Int4Tensor": (_int4, ("zero_point", "act_pre_scale")),
    "NF4Tensor": (_nf4, _NF4_PARTS),
    "MXTensor": (_mx, ()),
    "NVFP4Tensor": (_nvfp4, ("per_tensor_scale", "act_per_tensor_scale")),
}
"""Each class's reader, and the parts that it may have besides ``qdata`` and ``scale``."""


# Inputs.


def _describe_input(flat: _Flat, layer: LayerRecord) -> bool:
    """Record how the layer quantizes its input, and return whether calibration is part of that."""
    kwargs = flat.settings.get("act_quant_kwargs")
    static = [name for name in _STATIC_ROLES if name in flat.parts]
    if not kwargs or kwargs.get("use_dynamic_per_tensor_scale"):
        static = []
    activation = _activation(flat.settings, bool(static))
    if activation is None or any(math.prod(flat.entry(name).shape) != 1 for name in static):
        return bool(static)
    if static and not activation.symmetric and "act_quant_zero_point" not in static:
        return True
    layer.attributes |= input_attributes(activation)
    for name in static:
        if name != "act_quant_zero_point" or not activation.symmetric:
            layer.parts[_STATIC_ROLES[name]] = layer.parts.pop(f"weight.{name}")
    return bool(static)


def _activation(settings: dict[str, Any], static: bool) -> Activation | None:
    """Return ``None`` for an input that no record describes."""
    if str(settings.get("activation_quantization")).lower() == "int8_asym_per_token":
        return INT8_TOKENS
    if settings.get("activation_dtype") == "float8_e4m3fn":
        return FP8_TOKENS
    kwargs = settings.get("act_quant_kwargs") or {}
    match kwargs.get("granularity"), kwargs.get("block_size"):
        case {"_type": "PerTensor"}, _:
            floats = Activation("float", 8)
        case {"_type": "PerRow"}, _:  # One static scale serves every token.
            floats = Activation("float", 8) if static else FP8_TOKENS
        case ({"_type": "PerBlock", "block_size": [1, size]}, _) | (None, int(size)):
            floats = in_groups(8, size)
        case _:
            return None
    if "elem_dtype" in kwargs:  # The MX formats.
        floats = replace(floats, exponents=True)
    match kwargs:
        case {"_type": "QuantizeTensorToInt8Kwargs"}:
            symmetric = kwargs.get("mapping_type") != "ASYMMETRIC"
            bits = 7 if kwargs.get("reduce_range") else 8
            return replace(floats, type="int", bits=bits, symmetric=symmetric, dynamic=not static)
        case {"float8_dtype": "float8_e4m3fn"} | {"elem_dtype": "float8_e4m3fn"}:
            return floats
        case {"_type": "QuantizeTensorToNVFP4Kwargs"} | {"elem_dtype": "float4_e2m1fn_x2"}:
            return replace(floats, bits=4)
    return None
