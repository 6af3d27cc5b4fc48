"""What NVIDIA ModelOpt's ``export_hf_checkpoint`` writes.

Its settings are in ``hf_quant_config.json``, in the model's config, or in both. They name an
algorithm for the whole model or for each layer, and a layer without a scale is a float one.

NVIDIA's releases of models that came in FP8 keep the layers that are not NVFP4 as they came, under
the names of ``fp8.py``, and may keep ``fp8`` for their method too.
"""

import math
from typing import Any, NamedTuple

from quantkeep.container.manifest import LayerRecord
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats import fp8, modelopt_state
from quantkeep.formats.activation import (
    FP8_TOKENS,
    OTHER,
    STATIC_FP8,
    Activation,
    in_groups,
    input_attributes,
)
from quantkeep.formats.checks import FLOATS, float_dtype, is_count, require_grid
from quantkeep.formats.protocol import Found, StoredFiles

_OWN_METHODS = ("modelopt", "modelopt-fp8", "modelopt-fp4", "modelopt-mixed")
METHODS = (*_OWN_METHODS, "fp8", "mxfp8")
SCALE_KEYS = r"\w*weight_quantizer\._amax"

_CACHE = ("k_scale", "v_scale", "q_scale", "prob_scale", "k_bias", "v_bias")

_NVFP4 = in_groups(4, 16)


class _Algorithm(NamedTuple):
    element: str
    grouping: str
    """What shares a scale: a ``tensor``, a ``row``, a ``group`` or a square ``block``."""
    inputs: Activation | None = None
    size: int | None = None
    """The side of a group or block, where older configs leave it out."""


_ALGORITHMS = {
    "FP8": _Algorithm("fp8", "tensor", STATIC_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("fp8", "row", FP8_TOKENS),
    "FP8_PB_WO": _Algorithm("fp8", "block", None, 128),
    "FP8_PB": _Algorithm("fp8", "block", in_groups(8, 128), 128),
    "FP8_BLOCK_SCALES": _Algorithm("fp8", "block", in_groups(8, 128), 128),
    "W8A16": _Algorithm("int8", "row"),
    "W8A8_SQ_PER_CHANNEL": _Algorithm("int8", "row", Activation("int", 8, dynamic=False)),
    "W4A16_AWQ": _Algorithm("int4", "group"),
    "W4A8_AWQ": _Algorithm("int4", "group", STATIC_FP8),
    "NVFP4": _Algorithm("nvfp4", "group", _NVFP4, 16),
    "NVFP4_AWQ": _Algorithm("nvfp4", "group", _NVFP4, 16),
    "W4A16_NVFP4": _Algorithm("nvfp4", "group", None, 16),
    "W4A8_NVFP4_FP8": _Algorithm("nvfp4", "group", STATIC_FP8),
    "MXFP8": _Algorithm("mxfp8", "group", in_groups(8, 32, exponents=True), 32),
    "MXFP4": _Algorithm("mxfp4", "group", in_groups(4, 32, exponents=True), 32),
    "W4A16_MXFP4": _Algorithm("mxfp4", "group", None, 32),
    "W4A8_MXFP4_FP8": _Algorithm("mxfp4", "group", STATIC_FP8, 32),
}


class _Packing(NamedTuple):
    encoding: str
    roles: tuple[str, str]
    """Of the codes and of the scales."""
    codes: str
    scales: tuple[str, ...]
    per_byte: tuple[int, int] = (1, 1)
    """The rows and columns in one byte."""


_OWN = ("weight.data", "scale")
_PACKINGS = {
    "fp8": _Packing("modelopt.fp8", _OWN, "F8_E4M3", FLOATS),
    "int8": _Packing("modelopt.int8", _OWN, "I8", FLOATS),
    "int4": _Packing("modelopt.int4_rows", _OWN, "U8", FLOATS, (2, 1)),
    "nvfp4": _Packing("modelopt.nvfp4", _OWN, "U8", ("F8_E4M3",), (1, 2)),
    "mxfp8": _Packing(
        "compressed_tensors.unpacked", ("weight", "weight_scale"), "F8_E4M3", ("U8",)
    ),
    "mxfp4": _Packing(
        "compressed_tensors.fp4", ("weight_packed", "weight_scale"), "U8", ("U8",), (1, 2)
    ),
}


def read(files: StoredFiles) -> Found:
    if MODELOPT_STATE in files.checkpoint.pickled:
        _turn_conv1d(files, found := modelopt_state.read(files))
        return found
    found, is_guest = Found(), files.method in fp8.METHODS
    if (is_guest and not files.ending("weight_scale_2")) or not (settings := settings_of(files)):
        return found
    if is_guest:
        settings = settings | {"quant_algo": "MIXED_PRECISION"}
    if not _is_mixed(settings):
        _algorithm(files, settings, "its weights")
    dtype = float_dtype(files, "float32")
    for key in files.checkpoint.homes:
        if key.endswith("weight_scale"):
            # A module's own weight has "m.weight_scale", and fused experts "m.name_weight_scale".
            prefix = key.removesuffix("weight_scale")
            weight = prefix[:-1] if prefix.endswith("_") else f"{prefix}weight"
            if (own := _own_settings(files, settings, weight, prefix)) is None:
                if is_guest:
                    continue
                raise files.error(weight, "has a scale, but the config gives it no quant_algo")
            layer = found.layers[weight] = _layer(files, own, prefix, weight, dtype, found)
            if f"{prefix}input_scale" in layer.parts.values():
                found.calibrated.append(weight.rpartition(".")[0])
    for key in files.checkpoint.homes:
        if key not in found.layers and len(files.entry(key).shape) > 1:
            own = _own_settings(files, settings, key, key.removesuffix("weight"))
            fp8.add_layer(files, key, dtype, own and _as_fp8(own), found)
    _turn_conv1d(files, found)
    _take_the_rest(files, found)
    if is_guest:
        fp8.take_cache_scales(files, found)
    found.calibrated[:] = dict.fromkeys(found.calibrated)
    return found


def settings_of(files: StoredFiles) -> dict[str, Any]:
    config = files.quantization
    if files.method not in _OWN_METHODS and "quant_algo" not in config:
        config = {}
    # The side file does not speak for a file of floats that happens to be in its folder.
    scaled = (key.endswith(("weight_scale", ".k_scale")) for key in files.checkpoint.homes)
    side = files.side_json("hf_quant_config.json") if config or any(scaled) else {}
    groups = list((config.get("config_groups") or {}).values())
    size = (groups[0].get("weights") or {}).get("group_size") if len(groups) == 1 else None
    nested = config.get("quantization") or {}
    return ({"group_size": size} if size else {}) | config | nested | side.get("quantization", side)


def _algorithm(files: StoredFiles, settings: dict[str, Any], what: str) -> _Algorithm:
    name = str(settings.get("quant_algo")).strip().upper()
    if name not in _ALGORITHMS or settings.get("has_zero_point"):
        zeros = " with zero points" if name in _ALGORITHMS else ""
        raise UnsupportedError(
            f"{files.checkpoint.path}: ModelOpt quantized {what} by {name!r}{zeros}, which "
            f"quantkeep cannot read. Export it as one of {listing(_ALGORITHMS, 20)}."
        )
    return _ALGORITHMS[name]


def _is_mixed(settings: dict[str, Any]) -> bool:
    return str(settings.get("quant_algo")).upper() in ("NONE", "MIXED_PRECISION")


def _own_settings(
    files: StoredFiles, settings: dict[str, Any], weight: str, prefix: str
) -> dict[str, Any] | None:
    if not _is_mixed(settings):
        return settings
    layers, path = settings.get("quantized_layers") or {}, weight
    while path and path not in layers:  # Experts are listed by the module that holds them all.
        path = path.rpartition(".")[0]
    if path not in layers and settings.get("quant_algo") and f"{prefix}weight_scale_2" in files:
        # The list may have a runtime's names for the layers, and NVFP4 shows in its tensors.
        return {"quant_algo": "NVFP4" if f"{prefix}input_scale" in files else "W4A16_NVFP4"}
    return layers.get(path)


def _as_fp8(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The same settings in the words of ``fp8.py``."""
    algorithm = _ALGORITHMS.get(str(settings.get("quant_algo")).strip().upper())
    if algorithm is None or algorithm.element not in ("fp8", "mxfp8"):
        return None
    size = settings.get("group_size") or algorithm.size
    block = {"block": [size, size], "group": [1, size]}.get(algorithm.grouping)
    is_dynamic = algorithm.inputs is not None and algorithm.inputs.dynamic
    return {"weight_block_size": block, "activation_scheme": "dynamic" if is_dynamic else None}


def _layer(
    files: StoredFiles, settings: dict[str, Any], prefix: str, weight: str, dtype: str, found: Found
) -> LayerRecord:
    algorithm = _algorithm(files, settings, repr(weight))
    packing, scale = _PACKINGS[algorithm.element], f"{prefix}weight_scale"
    stored = files.entry(weight, None, packing.codes).shape
    if len(stored) < 2 or 0 in stored:
        raise files.error(weight, f"has shape {list(stored)}, which is not that of a weight")
    if len(stored) > 2 and algorithm.grouping != "tensor":
        raise UnsupportedError(
            f"{files.checkpoint.path}: tensor {weight!r} is a stack whose orientation the file "
            "does not record. Export it as FP8, or save the model with quantkeep."
        )
    shape = (*stored[:-2], stored[-2] * packing.per_byte[0], stored[-1] * packing.per_byte[1])
    rows, columns = math.prod(shape[:-1]), shape[-1]
    size = settings.get("group_size") or algorithm.size
    if algorithm.grouping in ("group", "block") and not is_count(size):
        raise files.error(weight, f"needs a group_size in the config, which has {size!r}")
    label, tall, wide = {
        "tensor": ("per-tensor", rows, columns),
        "row": ("per-row", 1, columns),
        "group": (f"g{size}", 1, size or 1),
        "block": (f"block {size}x{size}", size or 1, size or 1),
    }[algorithm.grouping]
    if algorithm.grouping == "group" and columns % wide:
        raise files.error(weight, f"has {columns} columns, which are not whole groups of {wide}")
    require_grid(files, scale, (-(-rows // tall), -(-columns // wide)), *packing.scales)

    parts = dict(zip(packing.roles, (weight, scale), strict=True))
    grouped = algorithm.element in ("int4", "nvfp4")
    attributes: dict[str, Any] = {"group_size": wide} if grouped else {"block": [tall, wide]}
    if algorithm.element == "nvfp4":
        parts["global_scale"] = require_grid(files, f"{scale}_2", (), "F32")
    elif algorithm.element == "int4" and algorithm.inputs:
        # Kernels pass through FP8 with this scale, and take it out again.
        found.used.add(f"{scale}_2")
    if packing.roles == _OWN and (key := f"{prefix}pre_quant_scale") in files:
        parts["input_scale"] = require_grid(files, key, (columns,), *FLOATS)

    if (inputs := algorithm.inputs) is not None:
        static = not inputs.dynamic or inputs is _NVFP4
        if static and (key := f"{prefix}input_scale") in files:
            parts["activation_scale"] = require_grid(files, key, (), *FLOATS)
        # The algorithm follows from the weights, so it does not promise that inputs had a range.
        unknown = static and "activation_scale" not in parts
        attributes |= input_attributes(OTHER if unknown else inputs)
    elif algorithm.element != "int8":
        # A model that was calibrated and then relabelled has these still, and runtimes drop them.
        found.used.add(f"{prefix}input_scale")
    return LayerRecord(
        f"{algorithm.element} {label}", dtype, shape, parts, packing.encoding, attributes
    )


def _turn_conv1d(files: StoredFiles, found: Found) -> None:
    """ModelOpt makes a linear layer of every ``Conv1D``, even of those that it leaves as floats."""
    for key in files.checkpoint.homes:
        if key.endswith(".weight") and files.is_conv1d(key):
            found.turned.append(key)
            if key not in found.layers and (entry := files.entry(key)).dtype in FLOATS:
                how = ({"weight": key}, "modelopt.fake", {"stages": [], "slabs": 1})
                dtype = files.dtype_of(key)
                found.layers[key] = LayerRecord("float, transposed", dtype, entry.shape, *how)


def _take_the_rest(files: StoredFiles, found: Found) -> None:
    """Account for the cache's scales, and refuse whatever else would change a layer's meaning."""
    taken = found.taken
    for key in files.checkpoint.homes:
        module, _, name = key.rpartition(".")
        if name in _CACHE and module.endswith("_proj"):
            found.used.add(key)
            found.calibrated.append(module.rpartition(".")[0])
        elif key not in taken and (
            "_quantizer." in key
            or name.endswith(("pre_quant_scale", "input_scale", "weight_scale_2"))
        ):
            raise files.error(key, "is a scale that the config's quant_algo has no use for")
