"""bitsandbytes: 4-bit weights with their packed ``quant_state``, and LLM.int8's rows.

The tensors describe themselves, so the config is only checked against them.
"""

import math
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.checks import FLOATS, float_dtype, is_count, parse_json, unsupported
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("bitsandbytes", "bitsandbytes-4bit", "bitsandbytes-8bit")
SCALE_KEYS = r"SCB|weight\.(nested_)?absmax"

_STATE = ".quant_state.bitsandbytes__"
DTYPES = ("float32", "bfloat16", "float16")
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_TILINGS = {0: "row", 1: "col32", 2: "col_turing", 3: "col_ampere"}


def read(files: StoredFiles) -> Found:
    found = Found()
    for stored in files.checkpoint.homes:
        key, marker, kind = stored.rpartition(_STATE)
        if marker:
            if key in found.layers:
                raise files.error(stored, "is a second quant_state for one weight")
            found.layers[key] = _four_bits(files, key, kind)
            found.used.add(stored)
    if prefixes := files.ending("SCB"):
        dtype = float_dtype(files, "float32")
        for prefix in prefixes:
            found.layers[f"{prefix}weight"] = _eight_bits(files, prefix, dtype)
            if f"{prefix}weight_format" in files or f"{prefix}weight_format" in _values(files):
                found.used.add(f"{prefix}weight_format")
    _refuse_disguised(files, found)
    found.turned.extend(
        key for key, layer in found.layers.items() if len(layer.shape) == 2 and files.is_conv1d(key)
    )
    return found


def _four_bits(files: StoredFiles, key: str, kind: str) -> LayerRecord:
    state = _quant_state(files, key + _STATE + kind, kind)
    _require_width(files, key, 4)
    configured = str(files.quantization.get("bnb_4bit_quant_type", kind)).lower()
    if configured != kind:
        raise files.error(key, f"is {kind}, but the config says {configured}. Correct the config")

    # quant_storage gives the bytes any dtype, so that FSDP can shard them with the floats.
    shape, size = tuple(state["shape"]), state["blocksize"]
    count, nbytes = math.prod(shape), files.entry(key).nbytes
    if nbytes != (count + 1) // 2:
        raise files.error(key, f"has {nbytes} bytes, which are not {list(shape)} codes of 4 bits")
    blocks = -(-count // size)
    if len(files.entry(f"{key}.absmax").shape) > 1:
        raise files.error(
            f"{key}.absmax",
            "is still transposed for bitsandbytes' AVX-512 kernel, which that library cannot "
            "load either. Save the model before its first forward",
        )
    sizes = {"quant_map": (16, FLOATS), "absmax": (blocks, FLOATS)}
    scheme, attributes = f"{kind} g{size}", {"block_size": size}
    if "nested_blocksize" in state:
        scheme += ", double"
        attributes["nested_block_size"] = state["nested_blocksize"]
        attributes["nested_offset"] = state["nested_offset"]
        if state["nested_dtype"] != "float32":
            attributes["nested_dtype"] = state["nested_dtype"]
        sizes["absmax"] = blocks, ("U8",)
        sizes["nested_quant_map"] = 256, ("F32",)
        sizes["nested_absmax"] = -(-blocks // state["nested_blocksize"]), ("F32",)
    for name, (length, codes) in sizes.items():
        files.entry(f"{key}.{name}", (length,), *codes)
    parts = {"weight.data": key} | {f"weight.{name}": f"{key}.{name}" for name in sizes}
    return LayerRecord(scheme, state["dtype"], shape, parts, "bitsandbytes.4bit", attributes)


def _quant_state(files: StoredFiles, key: str, kind: str) -> dict[str, Any]:
    """Parse the JSON that a tensor of bytes holds, and check each field that decoding needs."""
    if kind not in ("nf4", "fp4"):
        raise unsupported(files, key, f"has the unknown 4-bit type {kind!r}. Upgrade quantkeep")
    state = parse_json(files.data(key))
    if not isinstance(state, dict):
        raise files.error(key, "does not hold a JSON object. A cast to floats would do that")
    shape, offset = state.get("shape"), state.get("nested_offset")
    valid = {
        "quant_type": state.get("quant_type") == kind,
        "shape": isinstance(shape, list) and all(map(is_count, shape)),
        "blocksize": _is_block_size(state.get("blocksize")),
        "dtype": state.get("dtype") in DTYPES,
    }
    if "nested_blocksize" in state:
        valid["nested_blocksize"] = _is_block_size(state["nested_blocksize"])
        valid["nested_dtype"] = state.get("nested_dtype") in DTYPES
        valid["nested_offset"] = isinstance(offset, float) and math.isfinite(offset)
    for name, is_valid in valid.items():
        if not is_valid:
            raise files.error(key, f"has the {name} {state.get(name)!r}, which is not valid")
    return state


def _is_block_size(value: object) -> bool:
    return is_count(value) and value in BLOCK_SIZES


def _eight_bits(files: StoredFiles, prefix: str, dtype: str) -> LayerRecord:
    key, scales, layout = (prefix + name for name in ("weight", "SCB", "weight_format"))
    if key not in files:
        raise files.error(scales, f"is a scale without its codes, {key!r}")
    shape = files.entry(key, None, "I8").shape
    _require_width(files, key, 8)
    number = files.numbers(layout) if layout in files else [0]
    tiling = _values(files).get(layout, _TILINGS.get(number[0], number) if number else number)
    if tiling != "row" or len(number) > 1:
        raise unsupported(
            files,
            key,
            f"is tiled as {tiling} for an old GPU kernel. Load it with bitsandbytes 0.44 or "
            "earlier, and save it again before any forward",
        )
    if len(shape) != 2:
        raise files.error(key, f"has shape {list(shape)}, but LLM.int8 holds only matrices")
    files.entry(scales, shape[:1], *FLOATS)
    parts = {"weight.data": key, "SCB": scales}
    return LayerRecord("int8 per-row", dtype, shape, parts, "bitsandbytes.int8")


def _values(files: StoredFiles) -> dict[str, Any]:
    """Older versions named the tiling in text, which only ``torch.save`` could store."""
    state = files.checkpoint.manifest.state
    return state.values if state else {}


def _require_width(files: StoredFiles, key: str, bits: int) -> None:
    own, other = (files.quantization.get(f"load_in_{n}bit") for n in (bits, 12 - bits))
    if other and not own:
        raise files.error(
            key, f"has {bits} bits, but the config says load_in_{12 - bits}bit. Correct the config"
        )


def _refuse_disguised(files: StoredFiles, found: Found) -> None:
    """Codes that are typed as floats would pass for a weight if all their companions were lost."""
    storage = files.quantization.get("bnb_4bit_quant_storage")
    if storage not in DTYPES or not files.quantization.get("load_in_4bit"):
        return
    for prefix in files.ending("weight"):
        key = f"{prefix}weight"
        shape = files.entry(key).shape
        suspect = key not in found.layers and shape[1:] == (1,) and files.dtype_of(key) == storage
        if suspect and files.shapes.get(key) != shape:
            raise files.error(key, f"holds 4-bit codes typed as {storage}, but has no quant_state")
