"""ComfyUI's files. Its FP8 has one scale for each weight, multiplied in the model's dtype.

Older files have a ``scaled_fp8`` marker, ``scale_weight`` and ``scale_input``. Newer ones have
``weight_scale`` and ``input_scale``, and JSON for each layer in a ``comfy_quant`` tensor or in the
header's ``_quantization_metadata``. That may name one of the layouts of ``comfy_layouts.py``.
"""

import math
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.errors import CorruptCheckpointError, UnsupportedError, listing
from quantkeep.formats.activation import OTHER, STATIC_FP8, InputKind, input_attributes
from quantkeep.formats.checks import FLOAT8, FLOATS, float_dtype, is_one, parse_json, require_grid
from quantkeep.formats.comfy_layouts import LAYOUTS, Stored
from quantkeep.formats.fp8 import fp8_layer
from quantkeep.formats.protocol import Found, StoredFiles

METHODS: tuple[str, ...] = ()
SCALE_KEYS = "scale_weight"

_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_ROOTS = ("", "model.diffusion_model.", "model.", "net.")
"""ComfyUI may strip one of these from the keys before it looks up a name from the header."""


def read(files: StoredFiles) -> Found:
    markers, old = files.ending("scaled_fp8"), files.ending("scale_weight")
    new = _tensor_settings(files) | _header_settings(files)
    if not (markers or old or new):
        return Found()
    found = Found(used={f"{root}scaled_fp8" for root in markers})
    dtype = float_dtype(files, "bfloat16")
    # A marker of two values asks for float matmuls, which leave the input as it is.
    exact = tuple(root for root in markers if files.entry(f"{root}scaled_fp8").shape == (2,))
    for module in old:
        scale, inputs = f"{module}scale_weight", f"{module}scale_input"
        # Writers fill in ones for what they did not quantize or calibrate.
        if inputs in files and is_one(files, _scalar(files, inputs)):
            found.used.add(inputs)
        if files.entry(f"{module}weight").dtype in FLOATS and is_one(files, _scalar(files, scale)):
            found.used.add(scale)
        else:
            layer = _fp8(files, f"{module}weight", scale, dtype)
            kind = None if module.startswith(exact) else STATIC_FP8
            _add(files, found, module, layer, inputs, kind)
    for module, settings in new.items():
        found.used.update(key for key in [f"{module}comfy_quant"] if key in files)
        if f"{module}weight" not in found.layers:
            _add_by_format(files, found, module, settings, dtype)
    return found


def _add_by_format(
    files: StoredFiles, found: Found, module: str, settings: dict[str, Any], dtype: str
) -> None:
    key, named = f"{module}weight", str(settings.get("format")).lower()
    settings = (inner if isinstance(inner := settings.get("params"), dict) else {}) | settings
    if named in LAYOUTS:
        describe, kind = LAYOUTS[named]
        layer = describe(Stored(files, found, key, settings, dtype))
    elif named in _FORMATS and not settings.get("convrot"):
        # ComfyUI itself labels every layer of an older file as E4M3, so the tensor's dtype decides.
        files.entry(key, None, *_FORMATS.values())
        layer, kind = _fp8(files, key, f"{key}_scale", dtype), STATIC_FP8
    else:
        named += " with a rotation" * (named in _FORMATS)
        raise UnsupportedError(
            f"{files.checkpoint.path}: {key!r} is in ComfyUI's format {named}, and only "
            f"{listing([*_FORMATS, *LAYOUTS], 20)} are read. Use the model's FP8 or float file."
        )
    if (smoothing := f"{module}pre_quant_scale") in files:
        layer.parts["input_scale"] = require_grid(files, smoothing, layer.shape[-1:], *FLOATS)
    if settings.get("full_precision_matrix_mult"):
        kind = None
    elif "rotation" in layer.attributes:
        kind = OTHER
    _add(files, found, module, layer, f"{module}input_scale", kind)


def _fp8(files: StoredFiles, key: str, scale: str, dtype: str) -> LayerRecord:
    """musubi-tuner has a scale for each row, or for each of some equal runs in it."""
    weight, grid = files.entry(key, None, *FLOAT8), files.entry(scale, None, *FLOATS).shape
    match weight.shape, grid:
        case (rows, columns), (count, runs, 1) | (count, 1 as runs) if (
            count == rows and runs and not columns % runs and count * runs > 1
        ):
            size, parts = columns // runs, {"weight": key, "scale": scale}
            label = f"fp8 {FLOAT8[weight.dtype]} " + ("channel" if runs == 1 else f"g{size}")
            return LayerRecord(
                label, dtype, weight.shape, parts, "fp8.scaled", {"block": [1, size]}
            )
    layer, _ = fp8_layer(files, key, _scalar(files, scale), dtype, {})
    layer.attributes["narrow"] = True
    return layer


def _add(
    files: StoredFiles, found: Found, module: str, layer: LayerRecord, inputs: str, kind: InputKind
) -> None:
    found.layers[f"{module}weight"] = layer
    is_static = kind == STATIC_FP8 or layer.scheme == "nvfp4"
    if inputs in files and inputs not in found.used:
        layer.parts["activation_scale"] = _scalar(files, inputs)
        found.calibrated.append(module.removesuffix("."))
        kind = kind if is_static else None
    elif is_static and kind:
        kind = None if kind == STATIC_FP8 else OTHER
    layer.attributes |= input_attributes(kind)


def _scalar(files: StoredFiles, key: str) -> str:
    if math.prod(shape := files.entry(key, None, *FLOATS).shape) != 1:
        raise files.error(key, f"has shape {list(shape)} where ComfyUI's FP8 has one scale")
    return key


def _tensor_settings(files: StoredFiles) -> dict[str, dict[str, Any]]:
    settings = {}
    for module in files.ending("comfy_quant"):
        if (parsed := _settings(parse_json(files.data(f"{module}comfy_quant")))) is None:
            raise files.error(f"{module}comfy_quant", "does not hold a layer's settings as JSON")
        settings[module] = parsed
    return settings


def _header_settings(files: StoredFiles) -> dict[str, dict[str, Any]]:
    if "_quantization_metadata" not in files.metadata:
        return {}
    damaged = CorruptCheckpointError(
        f"{files.checkpoint.path}: its _quantization_metadata is not JSON with the settings of "
        "each layer. Quantize or download the file again."
    )
    content = parse_json(files.metadata["_quantization_metadata"])
    if not isinstance(content, dict) or not isinstance(content.get("layers"), dict):
        raise damaged
    settings = {}
    for name, layer in content["layers"].items():
        if (parsed := _settings(layer)) is None:
            raise damaged
        root = next((root for root in _ROOTS if f"{root}{name}.weight" in files), "")
        settings[f"{root}{name}."] = parsed
    return settings


def _settings(layer: Any) -> dict[str, Any] | None:
    if isinstance(layer, str):
        return {"format": layer}
    return layer if isinstance(layer, dict) else None
