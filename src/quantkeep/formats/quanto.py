"""optimum-quanto's state dicts, with the quantization map if it lies beside them.

A module that quantizes its input also quantizes its output, which the attribute ``activation``
cannot say. Such modules are only listed as calibrated.
"""

import math
import re
from functools import cache
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.checks import ANY_FLOAT, is_one, unsupported
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("quanto",)
CODE_KEYS = r"weight\._data(\._data)?"
SCALE_KEYS = r"weight\._scale|weight\._shift"

_MAPS = ("quanto_qmap.json", "quantization_map.json")
BYTES = {
    "qint8": "I8",
    "qfloat8_e4m3fn": "F8_E4M3",
    "qfloat8_e4m3fnuz": "F8_E4M3FNUZ",
    "qfloat8_e5m2": "F8_E5M2",
}
BITS = {"qint4": 4, "qint2": 2}
_GROUP_SIZES = (128, 96, 64, 32)
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
_READS_HIDDEN = re.compile(r"(\.(q|k|v|qkv|gate|up|gate_up)_proj|^lm_head)\.weight$")
_WRITES_HIDDEN = re.compile(r"\.(o|down)_proj\.weight$")


def read(files: StoredFiles) -> Found:
    found = Found()
    frozen = dict.fromkeys(files.ending("weight._data") + files.ending("weight._data._data"))
    scaled = [prefix for prefix in files.ending("output_scale") if f"{prefix}input_scale" in files]
    if not frozen and not scaled:
        return found
    modules = next(filter(None, map(files.side_json, _MAPS)), {})
    if not (frozen or modules or files.method):  # Other libraries use the scales' names too.
        return found
    homes = files.checkpoint.homes
    has_convolutions = cache(lambda: any(len(files.entry(key).shape) == 4 for key in homes))

    for prefix in frozen | dict.fromkeys(scaled):
        key, module = f"{prefix}weight", prefix.removesuffix(".")
        settings = modules.get(module)
        qtype = _qtype(files, key, settings["weights"]) if settings else None
        if prefix in frozen:
            if key in files:
                raise files.error(key, "is stored both as floats and as codes")
            if f"{key}._data" in files:
                stored, layer = _bytes(files, key)
            else:
                stored, layer = _bits(files, key, qtype, has_convolutions())
            if settings and stored != qtype:
                raise files.error(
                    key, f"is {stored}, but the quantization map says {qtype}. Correct the map"
                )
            found.layers[key] = layer
        elif qtype is not None:
            found.layers[key] = _unfrozen(files, key, qtype)
        scales = [name for side in ("in", "out") if (name := f"{prefix}{side}put_scale") in files]
        found.used.update(scales)
        if settings and scales:
            calibrated = str(settings.get("activations")).lower() != "none"
        else:
            # Every module saves its two scales, which stay at one unless they are calibrated.
            calibrated = not all(is_one(files, name) for name in scales)
        if calibrated:
            found.calibrated.append(module)
    return found


def _qtype(files: StoredFiles, key: str, name: Any) -> str | None:
    name = str(name).lower()
    name = "qfloat8_e4m3fn" if name == "qfloat8" else name
    if name not in (*BYTES, *BITS, "none"):
        raise unsupported(files, key, f"has the unknown type {name!r} in the quantization map")
    return None if name == "none" else name


def _bytes(files: StoredFiles, key: str) -> tuple[str, LayerRecord]:
    parts = {f"weight.{name}": f"{key}.{name}" for name in ("_data", "_scale")}
    data = files.entry(parts["weight._data"], None, *BYTES.values())
    _require_scales(files, parts["weight._scale"], data.shape)
    qtype = next(name for name, code in BYTES.items() if code == data.dtype)
    dtype = files.dtype_of(parts["weight._scale"])
    return qtype, LayerRecord(f"{qtype} per-row", dtype, data.shape, parts, "quanto.bytes")


def _require_scales(files: StoredFiles, key: str, codes: tuple[int, ...]) -> None:
    """There is a scale for each row. A lone row has one for each value of its last dimension."""
    shape, ones = files.entry(key, None, *ANY_FLOAT).shape, (1,) * (len(codes) - 1)
    lone = [(), (*ones, *codes[-1:])] if codes[:1] == (1,) else []
    if len(codes) < 2 or shape not in ((codes[0], *ones), *lone):
        raise files.error(key, f"has shape {list(shape)}, which does not fit {list(codes)} codes")


def _bits(
    files: StoredFiles, key: str, qtype: str | None, has_convolutions: bool
) -> tuple[str, LayerRecord]:
    parts = {f"weight.{name}": f"{key}.{name}" for name in ("_data._data", "_scale", "_shift")}
    data, scale, shift = parts.values()
    packed, grid = files.entry(data, None, "U8").shape, files.entry(scale)
    codes = (*grid.shape[:1], *packed[1:])
    _require_scales(files, scale, codes)
    files.entry(shift, grid.shape, grid.dtype, "U8", "I8")

    # Rows are packed 8 / bits to a byte, so their number tells the width, unless it is tiny.
    widths = [bits for bits in BITS.values() if -(-codes[0] * bits // 8) == packed[0]]
    if not widths:
        raise files.error(data, f"has {packed[0]} rows, which do not pack {codes[0]} groups")
    if len(widths) > 1 and codes[0] > 1 and qtype not in BITS:
        raise unsupported(files, data, f"may be qint4 or qint2. Put {_MAPS[1]} beside the weights")
    bits = BITS[qtype] if qtype in BITS and BITS[qtype] in widths else widths[0]
    shape = _shape(files, key, codes, has_convolutions)
    scheme, dtype = _scheme(stored := f"qint{bits}", _group_size(shape)), files.dtype_of(scale)
    return stored, LayerRecord(scheme, dtype, shape, parts, "quanto.bits", {"bits": bits})


def _scheme(qtype: str, group_size: int | None) -> str:
    return f"{qtype} g{group_size}" if group_size else f"{qtype} per-row"


def _group_size(shape: tuple[int, ...]) -> int | None:
    """quanto's own rule, which is why it stores no group size."""
    columns = math.prod(shape[1:])
    return next((size for size in _GROUP_SIZES if columns > 128 and columns % size == 0), None)


def _grouped(shape: tuple[int, ...]) -> tuple[int, ...]:
    size = _group_size(shape)
    return (math.prod(shape) // size, size) if size else shape


def _shape(
    files: StoredFiles, key: str, codes: tuple[int, ...], has_convolutions: bool
) -> tuple[int, ...]:
    """Find the weight's shape. Codes in groups are ``[groups, group size]``, whatever it was."""
    if len(codes) > 2 or codes[1] not in _GROUP_SIZES:
        return codes
    count, bias = math.prod(codes), f"{key.removesuffix('weight')}bias"
    rows = math.prod(files.entry(bias).shape) if bias in files else None
    if rows == codes[0]:
        return codes
    shape, source = files.shapes.get(key) or _llama_shape(files, key, count), "the config"
    if shape is None and rows and not has_convolutions:
        shape, source = (rows, count // rows), "its bias"
    if shape is None:
        lack = "its bias does not tell a convolution from a matrix" if rows else "it has no bias"
        raise unsupported(
            files,
            f"{key}._data._data",
            f"holds {count} codes, but quanto stores no shape for them: {lack}, and no "
            "config.json gives an architecture with this weight that can be built here. Add that "
            "config, or load the model with quanto and pass it to quantkeep.dequantize",
        )
    if math.prod(shape) != count or _grouped(shape) != codes:
        raise files.error(
            f"{key}._data._data",
            f"holds {codes[0]} groups of {codes[1]}, but {source} implies the shape {list(shape)}",
        )
    return shape


def _llama_shape(files: StoredFiles, key: str, count: int) -> tuple[int, ...] | None:
    """``inspect`` builds no architecture, but for the commonest models the hidden size will do."""
    hidden = files.config.get("hidden_size")
    if files.config.get("model_type") not in _LLAMA_LIKE or not isinstance(hidden, int):
        return None
    if _READS_HIDDEN.search(key):
        return count // hidden, hidden
    return (hidden, count // hidden) if _WRITES_HIDDEN.search(key) else None


def _unfrozen(files: StoredFiles, key: str, qtype: str) -> LayerRecord:
    """A float weight that quanto rounds on each forward. Its loader takes the default optimizer."""
    shape, dtype = files.entry(key, None, *ANY_FLOAT).shape, files.dtype_of(key)
    attributes: dict[str, Any]
    if qtype in BYTES:
        size, encoding, attributes = None, "quanto.fake_absmax", {"code_type": qtype[1:]}
    else:
        size, encoding = _group_size(shape), "quanto.fake_minmax"
        midpoint = (qtype, size, dtype, len(shape)) == ("qint4", 128, "bfloat16", 2)
        attributes = {"bits": BITS[qtype], "group_size": size, "midpoint": midpoint}
    scheme = f"fake {_scheme(qtype, size)}"
    return LayerRecord(scheme, dtype, shape, {"weight": key}, encoding, attributes)
