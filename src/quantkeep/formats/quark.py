"""What AMD Quark's ``export_safetensors`` writes in its own mode.

A layer's ``weight`` has one stage of quantization, or two. The second quantizes either the scales
of the first, as in NVFP4, or its codes. Its tensors have the same names with ``_2`` added.
"""

import math
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import OTHER, Activation, InputKind, in_groups, input_attributes
from quantkeep.formats.checks import FLOATS, float_dtype, positive, require_grid, unsupported
from quantkeep.formats.gptq import matrix
from quantkeep.formats.gptq_settings import REMEDY
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("quark",)

INTEGERS = {"int2": 8, "uint2": 2, "int3": 3, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
"""The bits that each code takes in a file."""
_FLOATS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2"}
_FLOATS |= {"fp4": "e2m1"}
_STORED = {"int2": ("I8", "I32"), "int4": ("I32",), "uint4": ("I32",), "int8": ("I8",)}
_STORED |= {"fp8_e4m3": ("F8_E4M3",), "fp8_e5m2": ("F8_E5M2",)}
_OF_ACTIVATIONS = re.compile(
    r"(.*)\.((in|out|prob_out)put|[qkv]|kv)_(quantizer\.(\d\.)?)?(scale|zero_point)(_2)?"
)
_OF_FAKES = re.compile(r"\.(weight|bias)_(quantizer\.|scale|zero_point)")
_ONLINE = ("r3", "r4", "online_r1_rotation")

Stage = dict[str, Any]


def read(files: StoredFiles) -> Found:
    found = Found()
    if files.method not in METHODS:
        return found
    _refuse_rotations(files)
    settings_of, dtype = _lookup(files.quantization), float_dtype(files, "bfloat16")
    # The weights of such an export are floats that were rounded already.
    is_fake = _exported(files, "weight_format") == "fake_quantized"
    for module in () if is_fake else files.ending("weight_scale"):
        settings, key = settings_of(module.removesuffix(".")), f"{module}weight"
        if not (stages := _stages(settings.get("weight"))):
            raise files.error(key, f"has a scale, but the config leaves its layer out. {REMEDY}")
        if f"{module}bias_scale" in files:
            cause = "is quantized, which is not read. Quantize the model with float biases"
            raise unsupported(files, f"{module}bias", cause)
        describe = _integers if stages[-1]["dtype"] in INTEGERS else _floats
        layer = found.layers[key] = describe(files, key, stages, dtype)
        _describe_input(files, module, _stages(settings.get("input_tensors")), layer)
    for key in files.checkpoint.homes:
        if match := _OF_ACTIVATIONS.fullmatch(key):
            found.calibrated.append(match[1])
        if match or (is_fake and _OF_FAKES.search(key)):
            found.used.add(key)
    found.calibrated[:] = dict.fromkeys(found.calibrated)
    return found


def _exported(files: StoredFiles, name: str) -> str:
    return str((files.quantization.get("export") or {}).get(name, "")).lower()


def _refuse_rotations(files: StoredFiles) -> None:
    steps = files.quantization.get("algo_config") or []
    is_online = any(step.get(name) for step in steps for name in _ONLINE)
    if is_online or any("input_rotation" in key for key in files.checkpoint.homes):
        raise UnsupportedError(
            f"{files.checkpoint.path} rotates activations as the model runs, so the weights mean "
            "nothing without that. Quantize the model without online rotations."
        )


def _lookup(config: dict[str, Any]) -> Callable[[str], dict[str, Any]]:
    """By name, then by the first glob, then by class. Only linear layers are exported packed."""
    named = config.get("layer_quant_config") or {}
    globs = [name for name in named if re.search(r"[*?[]", name)]
    usual = (config.get("layer_type_quant_config") or {}).get("Linear")

    def settings_of(module: str) -> dict[str, Any]:
        name = module if module in named else next((x for x in globs if fnmatchcase(module, x)), "")
        return named.get(name) or usual or config.get("global_quant_config") or {}

    return settings_of


def _stages(settings: Any) -> list[Stage]:
    stages = settings if isinstance(settings, list) else [settings] if settings else []
    words = ("dtype", "qscheme", "scale_format")
    return [stage | {name: str(stage.get(name)).lower() for name in words} for stage in stages]


def _unknown(files: StoredFiles, key: str, stages: list[Stage]) -> UnsupportedError:
    what = " and then ".join(f"{stage['dtype']} {stage['qscheme']}" for stage in stages)
    cause = f"is Quark's {what}, which is not read. Export it with weight_format='fake_quantized'"
    return unsupported(files, key, cause)


def _block(stage: Stage, rows: int, columns: int) -> tuple[str, list[int]] | None:
    """Return a label, and the rows and columns that share a scale."""
    match stage["qscheme"], stage.get("ch_axis"), stage.get("block_size"):
        case "per_tensor", _, _:
            return "per-tensor", [rows, columns]
        case "per_channel", 0, _:
            return "per-channel", [1, columns]
        case "per_group", -1 | 1, _:
            size = stage.get("group_size")
            size = columns if size == -1 else positive(size, "group_size")
            return f"g{size}", [1, size]
        case "per_block", _, [tall, wide]:
            return f"block {tall}x{wide}", [positive(side, "block_size") for side in (tall, wide)]
    return None


def _floats(files: StoredFiles, key: str, stages: list[Stage], dtype: str) -> LayerRecord:
    (first, *rest), scale = stages, f"{key}_scale"
    if (element := _FLOATS.get(kind := first["dtype"])) is None:
        raise _unknown(files, key, stages)
    rows, width = matrix(files, key, *_STORED.get(kind, ("U8",)))
    columns = width * 8 // int(kind[2])
    if (grouping := _block(first, rows, columns)) is None:
        raise _unknown(files, key, stages)
    (label, block), parts = grouping, {"codes": key, "scale": scale}
    match rest:
        case []:
            form = first["scale_format"]
        case [{"is_scale_quant": True, "qscheme": "per_tensor", "dtype": "fp8_e4m3"}]:
            form = "e4m3"
            parts["global_scale"] = require_grid(files, f"{scale}_2", (), *FLOATS)
        case _:
            raise _unknown(files, key, stages)
    codes = {"e8m0": ("U8", "F8_E8M0"), "e5m3": ("U8",), "e4m3": ("F8_E4M3",)}
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    require_grid(files, scale, grid, *(codes[form] if rest else codes.get(form, ()) + FLOATS))
    attributes: dict[str, Any] = {"element": element, "block": block}
    attributes |= {"e5m3": True} if form == "e5m3" else {}
    scheme = f"{kind.replace('_', ' ')} {label}" + f", {form} scales" * (form in codes)
    return LayerRecord(scheme, dtype, (rows, columns), parts, "scaled.rows", attributes)


def _integers(files: StoredFiles, key: str, stages: list[Stage], dtype: str) -> LayerRecord:
    *outer, stage = stages
    kind, suffix, parts = stage["dtype"], "_2" * len(outer), {"codes": key}
    match outer:
        case [{"dtype": "fp8_e4m3", "qscheme": "per_tensor"}] if not stage.get("is_scale_quant"):
            parts["global_scale"] = require_grid(files, f"{key}_scale", (), *FLOATS)
        case [_, *_]:
            raise _unknown(files, key, stages)
    scale, zero = f"{key}_scale{suffix}", f"{key}_zero_point{suffix}"
    rows, width = matrix(files, key, *_STORED.get(kind, ("U8",)))
    columns = width * (8 if INTEGERS[kind] == 4 else 8 // INTEGERS[kind])
    columns = width * 8 // 3 if kind == "int3" else columns
    if (is_grouped := stage["qscheme"] == "per_group") and kind != "int3":
        # Outputs run along its rows, and padding may fill their last word.
        outputs = matrix(files, scale, *FLOATS)[1]
        rows, columns = outputs if 0 <= columns - outputs < 8 else columns, rows
    if (grouping := _block(stage, rows, columns)) is None or stage["qscheme"] == "per_block":
        raise _unknown(files, key, stages)
    label, block = grouping
    if columns % block[1]:
        raise files.error(key, f"has {columns} columns, which are not whole groups of {block[1]}")
    grid = (columns // block[1], rows // block[0])
    parts["scale"] = require_grid(files, scale, grid, *FLOATS)
    if zero in files or not (stage.get("symmetric") and kind.startswith("int")):
        files.entry(zero)
        parts["zero"] = zero
    if (method := _exported(files, "pack_method") or "reorder") not in ("order", "reorder"):
        raise unsupported(files, key, f"has the unknown pack_method {method!r}. Upgrade quantkeep")
    attributes = {"element": kind, "block": block, "grouped": is_grouped}
    attributes["reordered"] = method == "reorder"
    scheme = f"{kind} {label}" + ", through fp8" * len(outer)
    return LayerRecord(scheme, dtype, (rows, columns), parts, "quark.integers", attributes)


def _describe_input(
    files: StoredFiles, module: str, stages: list[Stage], layer: LayerRecord
) -> None:
    if not stages:
        return
    kind, names = _input_kind(stages), dict[str, str]()
    if len(stages) > 1 or not stages[0].get("is_dynamic"):
        names["activation_scale"] = f"{module}input_scale" + "_2" * (len(stages) > 1)
    if isinstance(kind, Activation) and not (kind.symmetric or kind.dynamic):
        names["activation_zero_point"] = f"{module}input_zero_point"
    is_single = all(math.prod(files.entry(key).shape) == 1 for key in names.values())
    if is_single and f"{module}output_scale" not in files:
        layer.parts |= names
        layer.attributes |= input_attributes(kind)


def _input_kind(stages: list[Stage]) -> InputKind:
    first, dynamic = stages[0], bool(stages[0].get("is_dynamic"))
    match [(stage["dtype"], stage["qscheme"]) for stage in stages]:
        case [("fp4", "per_group"), ("fp8_e4m3", "per_tensor")] if dynamic:
            return in_groups(4, positive(first.get("group_size"), "group_size"))
        case [("fp4" | "fp8_e4m3" as name, "per_group")] if dynamic:
            size, exponents = first.get("group_size"), first["scale_format"] == "e8m0" or None
            return in_groups(int(name[2]), positive(size, "group_size"), exponents=exponents)
        case [("fp8_e4m3" | "int8" as name, "per_tensor" | "per_channel" as scheme)]:
            symmetric = name != "int8" or bool(first.get("symmetric"))
            strategy = "tensor" if scheme == "per_tensor" else "token"
            return Activation("int" if name == "int8" else "float", 8, symmetric, dynamic, strategy)
    return OTHER if dynamic else None
