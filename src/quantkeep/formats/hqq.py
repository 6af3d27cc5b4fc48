"""HQQ: the encoded state dict of ``HQQLinear``, where each setting is a small tensor."""

from typing import Any

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.store import Found, Store
from quantkeep.formats.traits import FLOATS, is_count, unsupported

METHODS = ("hqq",)

_SETTINGS = (
    *("nbits", "group_size", "shape", "axis", "packing", "unpack_view_dtype", "view_as_float"),
    *("quant_scale", "quant_zero", "compute_dtype", "offload_meta", "encoded_state_dict"),
    *("stores_quant_config", "channel_wise", "optimize", "round_zero"),
)
_PACKINGS = {8: "8bit_u8", 6: "8bit_u8", 5: "8bit_u8", 4: "4bit_u8", 3: "3bit_32"}
_PACKINGS |= {2: "2bit_u8", 1: "1bit_u8"}
_CODES_PER_WORD = {8: 1, 4: 2, 3: 10, 2: 4, 1: 8}
_TERNARY = 1.58


def read(store: Store) -> Found:
    found = Found()
    for prefix in store.ending("W_q"):
        # Plain models use this name too, for a float matrix of queries.
        if store.method or any(prefix + name in store for name in ("nbits", "packing", "zero")):
            if f"{prefix}weight" in store:
                raise store.error(f"{prefix}W_q", f"and {prefix + 'weight'!r} are the same weight")
            found.layers[f"{prefix}weight"] = _layer(store, prefix)
            found.used.update(prefix + name for name in _SETTINGS if prefix + name in store)
    for prefix in store.ending("nbits"):
        if f"{prefix}packing" in store and f"{prefix}W_q" not in store:
            raise store.error(f"{prefix}W_q", "is missing, so its scales and settings have no use")
    found.turned.extend(filter(store.is_conv1d, found.layers))
    return found


def _layer(store: Store, prefix: str) -> LayerRecord:
    parts = {name: prefix + name for name in ("W_q", "scale", "zero")}
    if any(prefix + name in store for name in ("zero_scale", "scale_q", "zero_q")):
        raise unsupported(
            store,
            parts["W_q"],
            "has offloaded or quantized scales, which HQQ has deprecated. Load the model with "
            "HQQ, and pass it to quantkeep.dequantize",
        )
    nbits, bits = _widths(store, prefix)
    shape = tuple(store.numbers(f"{prefix}shape"))
    if len(shape) != 2 or not all(map(is_count, shape)):
        raise store.error(f"{prefix}shape", f"holds {list(shape)}, which is no matrix's shape")
    axis = _number(store, f"{prefix}axis")
    if type(axis) is not int or axis not in (0, 1):
        raise store.error(f"{prefix}axis", f"holds {axis}, not 0 or 1")

    # A group_size of None has no tensor form, so it is left out. Rows or columns are then groups.
    count, size = shape[0] * shape[1], shape[axis]
    grouped = f"{prefix}group_size" in store
    if grouped:
        size = _number(store, f"{prefix}group_size")
        if not is_count(size) or count % size:
            raise store.error(f"{prefix}group_size", f"holds {size}, which does not tile {shape}")
    _require_config(store, parts["W_q"], nbits, size if grouped else None)
    view, grid = ((count // size, size), (count // size, 1))
    if axis == 0:
        view, grid = view[::-1], grid[::-1]
    whole = f"{prefix}channel_wise" in store and not _number(store, f"{prefix}channel_wise")
    _require_codes(store, parts["W_q"], shape if whole else view, bits)

    code = store.entry(parts["scale"], () if whole else grid, *FLOATS).dtype
    store.entry(parts["zero"], () if whole else grid, code)
    dtype = DTYPES[code].name
    if (key := f"{prefix}compute_dtype") in store and _text(store, key) != f"torch.{dtype}":
        raise store.error(
            parts["scale"], f"is {dtype}, but its layer computes in {_text(store, key)!r}"
        )
    scheme = f"hqq{nbits} {f'g{size}' if grouped else 'per-channel'}" + ("" if axis else " axis0")
    attributes = {"bits": bits, "group_size": None if whole else size, "axis": axis}
    return LayerRecord(scheme, dtype, shape, parts, "hqq.slabs", attributes)


def _widths(store: Store, prefix: str) -> tuple[float, int]:
    """Return the bits that the codes use, and those of the fields that hold them."""
    nbits, packing = round(_number(store, f"{prefix}nbits"), 2), _text(store, f"{prefix}packing")
    if packing not in _PACKINGS.values():
        raise unsupported(store, f"{prefix}W_q", f"has the unknown packing {packing!r}")
    if _PACKINGS.get(2 if nbits == _TERNARY else nbits) != packing:
        raise store.error(f"{prefix}nbits", f"holds {nbits}, which HQQ does not pack as {packing}")
    return nbits, int(packing[0])


def _require_codes(store: Store, key: str, view: tuple[int, ...], bits: int) -> None:
    """With ``view_as_float``, each row's bytes are typed as floats."""
    word = "I32" if bits == 3 else "U8"
    stored = store.entry(key, None, word, *FLOATS).dtype
    rows = -(-view[0] // _CODES_PER_WORD[bits])
    store.entry(key, (rows, view[1] * DTYPES[word].bits // DTYPES[stored].bits))


def _require_config(store: Store, key: str, nbits: float, size: int | None) -> None:
    """A config with settings for each kind of layer is not checked: the tensors say it all."""
    match store.quantization:
        case {"quant_config": {"weight_quant_params": dict(settings)}}:
            for name, value in (("nbits", nbits), ("group_size", size)):
                if settings.get(name, value) != value:
                    raise store.error(
                        key,
                        f"has the {name} {value}, but the config says {settings[name]!r}. "
                        "Correct the config",
                    )


def _number(store: Store, key: str) -> Any:
    values = store.numbers(key)
    if len(values) != 1:
        raise store.error(key, f"holds {len(values)} values, not one")
    return values[0]


def _text(store: Store, key: str) -> str:
    store.entry(key, None, "U8")
    return store.data(key).decode("latin-1")
