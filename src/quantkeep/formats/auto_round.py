"""auto-round's own format for its float schemes. Its integers are GPTQ's and AWQ's.

A layer's tensors tell its packing. The config, which may override any setting by layer, tells the
grid of FP8's scales, the scales of FP4 apart, and what is done to inputs.
"""

import math
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.activation import input_attributes
from quantkeep.formats.auto_round_schemes import inputs_of
from quantkeep.formats.checks import (
    FLOAT8,
    FLOATS,
    float_dtype,
    is_count,
    require_grid,
    unsupported,
)
from quantkeep.formats.fp8 import take_cache_scales
from quantkeep.formats.gptq import matrix
from quantkeep.formats.gptq_settings import REMEDY, ROTATIONS, read_settings
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("auto-round",)

_INPUTS = {"input_scale": "activation_scale", "input_global_scale": "activation_divisor"}
_USUAL_INPUTS: dict[str, Any] = {"act_bits": 16, "act_sym": True, "act_dynamic": True}


def read(files: StoredFiles) -> Found:
    found = Found()
    scales = {
        module: module + name
        for name in ("weight_scale", "weight_scale_inv")
        for module in (files.ending(name) if files.method in METHODS else ())
    }
    if not scales:
        return found
    settings, dtype = read_settings(files, [*scales]), float_dtype(files, "bfloat16")
    for module, scale in scales.items():
        own, key = settings.merged(module), f"{module}weight"
        if rotation := next((name for name in ROTATIONS if own.get(name)), None):
            cause = f"has a {rotation!r} setting, so its inputs need rotating as the model runs"
            raise unsupported(files, scale, f"{cause}. Quantize the model without that")
        if str(own.get("data_type")).lower().startswith(("fp", "block_fp")):
            layer = _fp8(files, key, scale, own)
        else:
            layer = _microscaled(files, module, scale, own, dtype)
            found.turned.extend([key] * files.is_conv1d(key))
        found.layers[key] = layer
        _describe_input(files, module, own, layer, found)
    take_cache_scales(files, found)
    return found


def _fp8(files: StoredFiles, key: str, scale: str, settings: dict[str, Any]) -> LayerRecord:
    rows, columns = shape = matrix(files, key, "F8_E4M3", "F8_E5M2")
    match settings.get("group_size"):
        case 0:
            label, block = "tensor", [rows, columns]
        case -1:
            label, block = "channel", [1, columns]
        case [tall, wide] if is_count(tall) and is_count(wide):
            label, block = f"{tall}x{wide}", [tall, wide]
        case size if is_count(size):
            label, block = f"g{size}", [1, size]
        case size:
            raise files.error(key, f"cannot have the group size {size!r}. {REMEDY}")
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    if files.entry(scale, None, *FLOATS).shape != (math.prod(grid),):  # It flattens most.
        require_grid(files, scale, grid)
    scheme, parts = f"fp8 {FLOAT8[files.entry(key).dtype]} {label}", {"weight": key, "scale": scale}
    return LayerRecord(scheme, files.dtype_of(scale), shape, parts, "fp8.scaled", {"block": block})


def _microscaled(
    files: StoredFiles, module: str, scale: str, settings: dict[str, Any], dtype: str
) -> LayerRecord:
    kind, key = str(settings.get("data_type")).lower(), f"{module}weight_packed"
    if not (is_packed := key in files):
        key = f"{module}weight"
    elif f"{module}weight" in files:
        raise files.error(key, "stands beside a weight that is not packed")
    rows, width = matrix(files, key, "U8" if is_packed else "F8_E4M3")
    shape, size = (rows, width * (1 + is_packed)), settings.get("group_size")
    if not is_count(size) or shape[1] % size:
        raise files.error(key, f"cannot have the group size {size!r}. {REMEDY}")
    attributes: dict[str, Any] = {"element": "e2m1" if is_packed else "e4m3", "block": [1, size]}
    grid = (rows, shape[1] // size)
    if kind.startswith("nv_fp") and is_packed and size == 16:
        files.entry(scale, grid, "F8_E4M3")
        outer = require_grid(files, f"{module}weight_global_scale", (), "F32")
        parts = {"weight_packed": key, "weight_scale": scale, "weight_global_scale": outer}
        return LayerRecord("nvfp4", dtype, shape, parts, "auto_round.nvfp4")
    if kind.startswith("mx_fp"):
        label = "mxfp4" if is_packed else "mxfp8"
    elif kind.startswith("mx_int") and is_packed:
        label, attributes = "mxint4", attributes | {"element": "sign4", "factor": 0.25}
    elif kind == "nvfp4_v2" and is_packed:
        label, attributes = "nvfp4, e5m3 scales", attributes | {"e5m3": True}
    else:
        cause = f"has the data type {kind!r} in groups of {size}, which is unknown"
        raise unsupported(files, key, f"{cause}. Export the model as llm_compressor or as fake")
    files.entry(scale, grid, "U8")
    parts = {"codes": key, "scale": scale}
    return LayerRecord(label, dtype, shape, parts, "scaled.rows", attributes)


def _describe_input(
    files: StoredFiles, module: str, settings: dict[str, Any], layer: LayerRecord, found: Found
) -> None:
    held = {role: module + name for name, role in _INPUTS.items() if module + name in files}
    layer.parts |= held
    found.calibrated.extend([module.removesuffix(".")] * bool(held))
    like: dict[str, Any] = {
        f"act_{name}": settings.get(name) for name in ("data_type", "group_size")
    }
    if (settings := _USUAL_INPUTS | like | settings)["act_bits"] <= 8:
        sizes = [math.prod(files.entry(key, None, *FLOATS).shape) for key in held.values()]
        layer.attributes |= input_attributes(inputs_of(settings, sizes == [1]))
