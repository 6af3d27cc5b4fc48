"""GPTQ, as AutoGPTQ, GPTQModel, optimum and auto-round write it."""

from collections.abc import Callable

from quantkeep.container.manifest import LayerRecord
from quantkeep.errors import UnsupportedError
from quantkeep.formats.gptq_settings import (
    OTHER_EXPORT,
    REMEDY,
    Settings,
    read_settings,
    unsupported,
)
from quantkeep.formats.store import Found, Store

METHODS: tuple[str, ...] = ("gptq", "auto-round")

_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_WORDS = {"I32": 32, "I16": 16, "I8": 8}
_EMBEDDINGS = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte")


def read(store: Store) -> Found:
    return read_family(store, "gptq", tuple(_VERSIONS), _layer)


def read_family(
    store: Store,
    family: str,
    layouts: tuple[str, ...],
    describe: Callable[[Store, Settings, str], LayerRecord],
) -> Found:
    """Describe each ``qweight``, if the settings are for this family. AWQ has the same names."""
    prefixes = store.ending("qweight")
    if not prefixes and store.method is None:
        return Found()
    settings = read_settings(store, prefixes)
    if settings.family != family:
        return Found()
    if settings.layout not in layouts:
        what = f"the layout {settings.layout!r}, where only {' or '.join(layouts)} is read"
        if prefixes:
            raise unsupported(store, f"{prefixes[0]}qweight", what)
        raise UnsupportedError(f"{store.checkpoint.path} has {what}. {OTHER_EXPORT}.")

    layers, turned = {}, []
    for prefix in prefixes:
        key = f"{prefix}weight"
        if key in store:
            raise store.error(key, "is stored beside codes of the same weight. Remove one of them")
        layers[key] = describe(store, settings, prefix)
        # An embedding is packed as a layer whose inputs are the tokens.
        if store.is_conv1d(key) or prefix[:-1].rpartition(".")[2] in _EMBEDDINGS:
            turned.append(key)
    for prefix in store.ending("scales"):
        if f"{prefix}weight" in layers:
            continue
        if family == "awq" and len(store.entry(f"{prefix}scales").shape) == 1:
            raise UnsupportedError(
                f"{store.checkpoint.path}: tensor '{prefix}scales' divides an activation, and the "
                "float model has no place for it. Use the model's unquantized checkpoint."
            )
        raise store.error(f"{prefix}scales", "is a scale that no quantized weight uses")
    return Found(layers, turned=turned)


def matrix(store: Store, key: str, *codes: str) -> tuple[int, int]:
    shape = store.entry(key, None, *codes).shape
    if len(shape) != 2 or 0 in shape:
        raise store.error(key, f"has shape {list(shape)}, where a matrix is needed")
    return shape[0], shape[1]


def grouped(
    store: Store, prefix: str, shape: tuple[int, int], bits: int, group: int
) -> tuple[str, int, dict[str, str]]:
    """Check a layer's scales and zero points. Return its scheme, group size and parts."""
    (rows, columns), word = shape, store.entry(f"{prefix}qweight").dtype
    size = columns if group == -1 else min(group, columns)
    groups = -(-columns // size)
    store.entry(f"{prefix}scales", (groups, rows), "F16", "BF16", "F32")
    store.entry(f"{prefix}qzeros", (groups, -(-rows * bits // _WORDS[word])), word)
    scheme = f"int{bits} per-channel" if group == -1 else f"int{bits} g{group}"
    return scheme, size, {role: prefix + role for role in ("qweight", "qzeros", "scales")}


def _layer(store: Store, settings: Settings, prefix: str) -> LayerRecord:
    own, key, index = settings.of(store, prefix, (2, 3, 4, 8)), f"{prefix}qweight", f"{prefix}g_idx"
    bits = own["bits"]
    words, rows = matrix(store, key, *(("I32",) if bits == 3 else _WORDS))
    word = _WORDS[store.entry(key).dtype]
    columns = words * word // bits
    if index in store:  # It counts the inputs where padding fills the last word.
        shape = store.entry(index, None, "I32", "I64").shape
        if len(shape) != 1:
            raise store.error(index, f"has shape {list(shape)}, where a vector is needed")
        columns = shape[0]
    store.entry(key, (-(-columns * bits // word), rows))
    scheme, size, parts = grouped(store, prefix, (rows, columns), bits, own["group_size"])
    if own.get("desc_act") and not own.get("static_groups") and size < columns:
        if index not in store:
            raise store.error(index, f"is missing, though the config sets desc_act. {REMEDY}")
        scheme += " act-order"
    attributes = {
        "bits": bits,
        "group_size": size,
        "version": _VERSIONS[settings.layout],
        "symmetric": own.get("sym") is True,
    }
    parts |= {"g_idx": index} if index in store else {}
    dtype = store.dtype_of(parts["scales"])
    return LayerRecord(scheme, dtype, (rows, columns), parts, "gptq.packed", attributes)
