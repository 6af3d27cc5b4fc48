"""FP8 with a scale for each block, row or tensor.

DeepSeek, Qwen, Mistral, AutoFP8 and FBGEMM multiply by it, though most call it ``scale_inv``.
GPTQModel has the same method and names, and divides.
"""

import math
import re
import struct
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.errors import CorruptCheckpointError, UnsupportedError
from quantkeep.formats.activation import FP8_TOKENS, STATIC_FP8, in_groups, input_attributes
from quantkeep.formats.checks import (
    FLOAT8,
    FLOATS,
    float_dtype,
    require_conventions,
    require_grid,
    unsupported,
)
from quantkeep.formats.gptq_settings import dynamic_overrides
from quantkeep.formats.protocol import Found, StoredFiles

METHODS: tuple[str, ...] = ("fp8", "fbgemm-fp8", "mxfp8")
CONVENTIONS = {
    "weight_scale_semantics": ("inverse",),
    "weight_scale_method": ("tensor", "row", "block"),
    "scale_fmt": ("float", "float32", "fp32", "ue8m0", "e8m0"),
}

SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")

# What follows the weight's key, and what follows its module's.
_SCALES = ("_scale_inv", "_scale"), ("scale", "qscale_weight")
_INPUT_SCALES = (
    ("_activation_scale",),
    ("activation_scale", "input_scale", "act_scale", "qscale_act"),
)
_CACHE_SCALES = ("kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale", "output_scale")
_FP4 = ("I8", "U8", "F4")
_DEFAULT_BLOCKS = {"fp8": [128, 128], "mxfp8": [1, 32]}
_OF_WEIGHTS = re.compile(r"^(?!act|input|output|kv)(?!.*dtype).*(scale|zero|rotat|hadamard)")


def read(files: StoredFiles) -> Found:
    keys = files.checkpoint.homes
    # Other formats have a weight_scale too, so without a config only this name tells.
    if files.method not in METHODS and not any(key.endswith("_scale_inv") for key in keys):
        return Found()
    found, dtype, scheme = Found(), float_dtype(files, "bfloat16"), _activation_scheme(files)
    settings = _settings(files)
    divides = any(settings.get(f"weight_scale_{name}") for name in ("semantics", "method"))
    overrides = dynamic_overrides(settings if divides else {})
    for key in keys:
        code, scale = files.entry(key).dtype, _companion(files, key, _SCALES)
        if code in FLOAT8 and scale and divides:
            own = overrides(key.rpartition(".")[0])
            found.layers[key] = _divided(files, key, dtype, settings, own)
            found.turned.extend([key] if files.is_conv1d(key) else [])
            continue
        if code in FLOAT8 and scale:
            layer, width = fp8_layer(files, key, scale, dtype, settings)
            if not settings:
                _require_multiplier(files, scale)
        elif code in _FP4 and scale:
            layer, width = _fp4(files, key, scale, dtype), None
        elif code in FLOAT8 and len(files.entry(key).shape) > 1:
            raise files.error(key, "holds FP8 codes, but its scale is missing")
        else:
            continue
        found.layers[key] = layer
        _describe_input(files, key, scheme, width, found)

    for key in sorted(keys.keys() - found.taken):
        if key.endswith(("_scale_inv", ".qscale_weight")):
            raise files.error(key, "is a scale that no FP8 weight uses")
    # FBGEMM has a copy of a setting in the config.
    found.used.update(f"{module}input_scale_ub" for module in files.ending("input_scale_ub"))
    take_cache_scales(files, found)
    return found


def take_cache_scales(files: StoredFiles, found: Found) -> None:
    taken = found.taken
    for key in files.checkpoint.homes:
        module, _, name = key.rpartition(".")
        if name in _CACHE_SCALES and key not in taken:
            found.used.add(key)
            found.calibrated.append(module)
    found.calibrated[:] = dict.fromkeys(found.calibrated)


def add_layer(
    files: StoredFiles, key: str, dtype: str, own: dict[str, Any] | None, found: Found
) -> None:
    """Describe a weight of another method's checkpoint, if it has these names for its scales.

    ``own`` has its ``weight_block_size`` and ``activation_scheme``, where the config lists them.
    """
    code = files.entry(key).dtype
    if code not in (*FLOAT8, *_FP4) or not (scale := _companion(files, key, _SCALES)):
        return
    settings, width = _settings(files) | (own or {}), None
    if code in FLOAT8:
        found.layers[key], width = fp8_layer(files, key, scale, dtype, settings)
    else:
        found.layers[key] = _fp4(files, key, scale, dtype, "fp4")
    _describe_input(files, key, settings.get("activation_scheme"), width, found)


def _companion(files: StoredFiles, key: str, names: tuple[tuple[str, ...], ...]) -> str | None:
    candidates = [key + suffix for suffix in names[0]]
    if f".{key}".endswith(".weight"):
        candidates += [key.removesuffix("weight") + name for name in names[1]]
    return next((candidate for candidate in candidates if candidate in files), None)


def _settings(files: StoredFiles) -> dict[str, Any]:
    """GPTQModel keeps a copy of its settings in a file of their own."""
    side = files.side_json("quantize_config.json") if files.has_side_files else {}
    named = str(side.get("quant_method", side.get("method"))).lower()
    settings = (side if named == "fp8" else {}) | files.quantization
    require_conventions(files, settings, CONVENTIONS, _OF_WEIGHTS)
    return settings


def _require_multiplier(files: StoredFiles, scale: str) -> None:
    """No weight exceeds the largest code, so a multiplier is at most one and a divisor is more."""
    entry = files.entry(scale)
    if scale.endswith("_scale_inv") and entry.dtype == "F32":
        data = files.checkpoint.view(scale)[:4096]
        if any(1 < value < math.inf for (value,) in struct.iter_unpack("<f", data)):
            raise unsupported(
                files,
                scale,
                "may multiply its codes, as in DeepSeek's files, or divide them, as in "
                "GPTQModel's, and no config says which. Open the folder that has its config.json",
            )


def _divided(
    files: StoredFiles, key: str, dtype: str, common: dict[str, Any], own: dict[str, Any]
) -> LayerRecord:
    require_conventions(files, own, CONVENTIONS, _OF_WEIGHTS)
    if own.get("bits", 8) != 8:
        raise files.error(key, "holds codes, but the config leaves its layer out. Restore it")
    # A layer's own block size implies its method, and its own method implies no block size.
    grouping = own if own.keys() & {"weight_scale_method", "weight_block_size"} else common
    method = str(grouping.get("weight_scale_method")).strip().lower()
    block = None if method in ("tensor", "row") else (common | own).get("weight_block_size")
    scale = f"{key}_scale_inv"
    if method in ("tensor", "row"):
        require_grid(files, scale, files.entry(key).shape[:1] if method == "row" else ())
    files.entry(scale, None, *FLOATS)
    layer, _ = fp8_layer(files, key, scale, dtype, {"weight_block_size": block})
    layer.encoding = "fp8.divided"
    return layer


def fp8_layer(
    files: StoredFiles, key: str, scale: str, dtype: str, settings: dict[str, Any]
) -> tuple[LayerRecord, int | None]:
    """Return the layer, and the width of its blocks if it has the ``"block"`` strategy."""
    entry = files.entry(key)
    if len(entry.shape) < 2 or 0 in entry.shape:
        raise files.error(key, f"has a scale, but the shape {list(entry.shape)} is no matrix")
    strategy, block = _block(files, key, scale, settings)
    label, width = strategy, None
    if block and strategy == "block":
        label, width = f"{block[0]}x{block[1]}", block[1]
    parts, attributes = {"weight": key, "scale": scale}, {"block": block} if block else {}
    scheme = f"fp8 {FLOAT8[entry.dtype]} {label}"
    return LayerRecord(scheme, dtype, entry.shape, parts, "fp8.scaled", attributes), width


def _block(
    files: StoredFiles, key: str, scale: str, settings: dict[str, Any]
) -> tuple[str, list[int] | None]:
    """Return a strategy, and the rows and columns that share a scale unless all of them do."""
    *stack, rows, columns = files.entry(key).shape
    shape = files.entry(scale, None, *SCALE_DTYPES).shape
    block = settings.get("weight_block_size")
    if block is None:
        # These need no block size: each is a whole tensor, matrix, row or column.
        if math.prod(shape) == 1:
            return "tensor", None
        if shape in ((*stack,), (*stack, 1, 1)):
            return "tensor", [rows, columns]
        if shape == (*stack, 2, 1) and key.endswith("gate_up_proj") and rows % 2 == 0:
            return "tensor", [rows // 2, columns]
        if shape in ((*stack, rows), (*stack, rows, 1)):
            return "channel", [1, columns]
        if shape == (*stack, 1, columns) and files.method == "fbgemm-fp8":
            return "channel", [rows, 1]  # Llama 4's experts are inputs by outputs.
        if "weight_block_size" not in settings:
            block = _DEFAULT_BLOCKS.get(files.method or "")
    match block:
        case [int(tall), int(wide)] if type(tall) is type(wide) is int and min(tall, wide) > 0:
            grid = (*stack, -(-rows // tall), -(-columns // wide))
            if math.prod(grid) > 1 or math.prod(shape) > 1:
                files.entry(scale, grid)
            return "block", [tall, wide]
        case None:
            raise files.error(
                scale,
                f"has shape {list(shape)}, which takes a block size, and a shape cannot tell that. "
                "Give quantization_config.weight_block_size in a config.json beside the weights",
            )
    raise CorruptCheckpointError(
        f"{files.checkpoint.path}: weight_block_size is {block!r}, not two positive integers. "
        "Correct config.json."
    )


def _fp4(files: StoredFiles, key: str, scale: str, dtype: str, named: Any = None) -> LayerRecord:
    """DeepSeek-V4 keeps its experts in MXFP4."""
    entry = files.entry(key)
    named = named or files.quantization.get("expert_dtype", files.config.get("expert_dtype"))
    if str(named).lower() != "fp4" or len(entry.shape) < 2 or 0 in entry.shape:
        raise files.error(
            key, f"has dtype {entry.dtype}, which is neither FP8 nor the config's expert_dtype"
        )
    shape = (*entry.shape[:-1], entry.shape[-1] * (1 if entry.dtype == "F4" else 2))
    files.entry(scale, (*shape[:-1], shape[-1] // 32), *SCALE_DTYPES)
    return LayerRecord("mxfp4", dtype, shape, {"blocks": key, "scales": scale}, "mxfp4.blocks")


def _activation_scheme(files: StoredFiles) -> str | None:
    if files.method not in METHODS:
        return None
    scheme = str(files.quantization.get("activation_scheme") or "dynamic").lower()
    if scheme not in ("dynamic", "static"):
        raise UnsupportedError(
            f"{files.checkpoint.path} has the activation_scheme {scheme!r}. "
            "The known ones are dynamic and static."
        )
    return scheme


def _describe_input(
    files: StoredFiles, key: str, scheme: str | None, width: int | None, found: Found
) -> None:
    """Block kernels scale their input in groups as wide as a block, and the others by token."""
    layer = found.layers[key]
    if scale := _companion(files, key, _INPUT_SCALES):
        layer.parts["activation_scale"] = scale
        found.calibrated.append(key.rpartition(".")[0])
        single = math.prod(files.entry(scale, None, *FLOATS).shape) == 1
        if single and f"{key.removesuffix('weight')}output_scale" not in files:
            layer.attributes |= input_attributes(STATIC_FP8)
    elif scheme == "static":
        raise files.error(key, "has no activation scale, though activation_scheme is static")
    elif scheme == "dynamic":
        layer.attributes |= input_attributes(in_groups(8, width) if width else FP8_TOKENS)
