"""ComfyUI's scaled FP8: one scale for each weight, multiplied in the model's dtype.

Older files have a ``scaled_fp8`` marker, ``scale_weight`` and ``scale_input``. Newer ones have
``weight_scale`` and ``input_scale``, and JSON for each layer in a ``comfy_quant`` tensor or in the
header's ``_quantization_metadata``.
"""

import math
from typing import Any

from quantkeep.errors import CorruptCheckpointError, UnsupportedError, listing
from quantkeep.formats.activation import STATIC_FP8, input_attributes
from quantkeep.formats.checks import FLOAT8, FLOATS, float_dtype, is_one, parse_json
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
            _add(files, found, module, scale, inputs, dtype, module.startswith(exact))
    for module, settings in new.items():
        _require_fp8(files, module, settings)
        found.used.update(key for key in [f"{module}comfy_quant"] if key in files)
        if f"{module}weight" not in found.layers:
            scale, inputs = f"{module}weight_scale", f"{module}input_scale"
            float_input = bool(settings.get("full_precision_matrix_mult"))
            _add(files, found, module, scale, inputs, dtype, float_input)
    return found


def _add(
    files: StoredFiles,
    found: Found,
    module: str,
    scale: str,
    inputs: str,
    dtype: str,
    float_input: bool,
) -> None:
    key = f"{module}weight"
    files.entry(key, None, *FLOAT8)
    layer, _ = fp8_layer(files, key, _scalar(files, scale), dtype, {})
    found.layers[key], layer.attributes["narrow"] = layer, True
    if inputs in files and inputs not in found.used:
        layer.parts["activation_scale"] = _scalar(files, inputs)
        found.calibrated.append(module.removesuffix("."))
        layer.attributes |= input_attributes(None if float_input else STATIC_FP8)


def _scalar(files: StoredFiles, key: str) -> str:
    if math.prod(shape := files.entry(key, None, *FLOATS).shape) != 1:
        raise files.error(key, f"has shape {list(shape)} where ComfyUI's FP8 has one scale")
    return key


def _require_fp8(files: StoredFiles, module: str, settings: dict[str, Any]) -> None:
    named = str(settings.get("format")).lower()
    if settings.get("convrot") or f"{module}pre_quant_scale" in files:
        named += " with a transformed input"
    if named not in _FORMATS:
        raise UnsupportedError(
            f"{files.checkpoint.path}: {module + 'weight'!r} is in ComfyUI's format {named}, and "
            f"only {listing(_FORMATS)} are read. Use the model's FP8 or float file."
        )
    # ComfyUI itself labels every layer of an older file as E4M3, so the tensor's dtype decides.
    files.entry(f"{module}weight", None, *_FORMATS.values())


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
