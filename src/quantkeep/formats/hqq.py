"""HQQ: the encoded state dict of ``HQQLinear``, where each setting is a small tensor."""

from typing import Any

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.checks import FLOATS, is_count, unsupported
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("hqq",)
CODE_KEYS = "W_q"

_SETTINGS = (
    *("nbits", "group_size", "shape", "axis", "packing", "unpack_view_dtype", "view_as_float"),
    *("quant_scale", "quant_zero", "compute_dtype", "offload_meta", "encoded_state_dict"),
    *("stores_quant_config", "channel_wise", "optimize", "round_zero"),
)
PACKINGS = {8: "8bit_u8", 6: "8bit_u8", 5: "8bit_u8", 4: "4bit_u8", 3: "3bit_32"}
PACKINGS |= {2: "2bit_u8", 1: "1bit_u8"}
CODES_PER_WORD = {8: 1, 4: 2, 3: 10, 2: 4, 1: 8}
"""By the width of a field. A word is a byte, or for 3 bits an int32."""
_TERNARY = 1.58


def read(files: StoredFiles) -> Found:
    found = Found()
    for prefix in files.ending("W_q"):
        # Plain models use this name too, for a float matrix of queries.
        if files.method or any(prefix + name in files for name in ("nbits", "packing", "zero")):
            if f"{prefix}weight" in files:
                raise files.error(f"{prefix}W_q", f"and {prefix + 'weight'!r} are the same weight")
            found.layers[f"{prefix}weight"] = _layer(files, prefix)
            found.used.update(prefix + name for name in _SETTINGS if prefix + name in files)
    for prefix in files.ending("nbits"):
        if f"{prefix}packing" in files and f"{prefix}W_q" not in files:
            raise files.error(f"{prefix}W_q", "is missing, so its scales and settings have no use")
    found.turned.extend(filter(files.is_conv1d, found.layers))
    return found


def _layer(files: StoredFiles, prefix: str) -> LayerRecord:
    parts = {name: prefix + name for name in ("W_q", "scale", "zero")}
    if any(prefix + name in files for name in ("zero_scale", "scale_q", "zero_q")):
        raise unsupported(
            files,
            parts["W_q"],
            "has offloaded or quantized scales, which HQQ has deprecated. Load the model with "
            "HQQ, and pass it to quantkeep.dequantize",
        )
    nbits, bits = _widths(files, prefix)
    shape = tuple(files.numbers(f"{prefix}shape"))
    if len(shape) != 2 or not all(map(is_count, shape)):
        raise files.error(f"{prefix}shape", f"holds {list(shape)}, which is no matrix's shape")
    axis = _number(files, f"{prefix}axis")
    if type(axis) is not int or axis not in (0, 1):
        raise files.error(f"{prefix}axis", f"holds {axis}, not 0 or 1")

    # A group_size of None has no tensor form, so it is left out. Rows or columns are then groups.
    count, size = shape[0] * shape[1], shape[axis]
    grouped = f"{prefix}group_size" in files
    if grouped:
        size = _number(files, f"{prefix}group_size")
        if not is_count(size) or count % size:
            raise files.error(f"{prefix}group_size", f"holds {size}, which does not tile {shape}")
    _require_config(files, parts["W_q"], nbits, size if grouped else None)
    view, grid = ((count // size, size), (count // size, 1))
    if axis == 0:
        view, grid = view[::-1], grid[::-1]
    whole = f"{prefix}channel_wise" in files and not _number(files, f"{prefix}channel_wise")
    _require_codes(files, parts["W_q"], shape if whole else view, bits)

    code = files.entry(parts["scale"], () if whole else grid, *FLOATS).dtype
    files.entry(parts["zero"], () if whole else grid, code)
    dtype = DTYPES[code].name
    if (key := f"{prefix}compute_dtype") in files and _text(files, key) != f"torch.{dtype}":
        raise files.error(
            parts["scale"], f"is {dtype}, but its layer computes in {_text(files, key)!r}"
        )
    scheme = f"hqq{nbits} {f'g{size}' if grouped else 'per-channel'}" + ("" if axis else " axis0")
    attributes = {"bits": bits, "group_size": None if whole else size, "axis": axis}
    return LayerRecord(scheme, dtype, shape, parts, "hqq.slabs", attributes)


def _widths(files: StoredFiles, prefix: str) -> tuple[float, int]:
    """Return the bits that the codes use, and those of the fields that hold them."""
    nbits, packing = round(_number(files, f"{prefix}nbits"), 2), _text(files, f"{prefix}packing")
    if packing not in PACKINGS.values():
        raise unsupported(files, f"{prefix}W_q", f"has the unknown packing {packing!r}")
    if PACKINGS.get(2 if nbits == _TERNARY else nbits) != packing:
        raise files.error(f"{prefix}nbits", f"holds {nbits}, which HQQ does not pack as {packing}")
    return nbits, int(packing[0])


def _require_codes(files: StoredFiles, key: str, view: tuple[int, ...], bits: int) -> None:
    """With ``view_as_float``, each row's bytes are typed as floats."""
    word = "I32" if bits == 3 else "U8"
    stored = files.entry(key, None, word, *FLOATS).dtype
    rows = -(-view[0] // CODES_PER_WORD[bits])
    files.entry(key, (rows, view[1] * DTYPES[word].bits // DTYPES[stored].bits))


def _require_config(files: StoredFiles, key: str, nbits: float, size: int | None) -> None:
    """A config with settings for each kind of layer is not checked: the tensors say it all."""
    match files.quantization:
        case {"quant_config": {"weight_quant_params": dict(settings)}}:
            for name, value in (("nbits", nbits), ("group_size", size)):
                if settings.get(name, value) != value:
                    raise files.error(
                        key,
                        f"has the {name} {value}, but the config says {settings[name]!r}. "
                        "Correct the config",
                    )


def _number(files: StoredFiles, key: str) -> Any:
    values = files.numbers(key)
    if len(values) != 1:
        raise files.error(key, f"holds {len(values)} values, not one")
    return values[0]


def _text(files: StoredFiles, key: str) -> str:
    files.entry(key, None, "U8")
    return files.data(key).decode("latin-1")
