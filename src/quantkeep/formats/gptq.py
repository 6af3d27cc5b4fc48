"""GPTQ, as AutoGPTQ, GPTQModel, optimum and auto-round write it."""

import sys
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
from quantkeep.formats.protocol import Found, StoredFiles

METHODS: tuple[str, ...] = ("gptq", "auto-round")
CODE_KEYS = "qweight"
SCALE_KEYS = "qzeros|g_idx"

VERSIONS = {"gptq": 1, "gptq_v2": 2}
WIDTHS = (2, 3, 4, 8)
ALL_WIDTHS = (2, 3, 4, 5, 6, 7, 8)
"""auto-round packs the others as it does 3 bits."""
_WORDS = {"I32": 32, "I16": 16, "I8": 8}
_EMBEDDINGS = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte")
"""The tables that are transposed on reading. ``is_embedding`` is a wider guess, which would turn a
linear layer named ``embed_proj``."""


def read(files: StoredFiles) -> Found:
    return read_family(files, "gptq", tuple(VERSIONS), _layer)


def read_family(
    files: StoredFiles,
    family: str,
    layouts: tuple[str, ...],
    describe: Callable[[StoredFiles, Settings, str], LayerRecord],
) -> Found:
    """Describe each ``qweight``, if the settings are for this family. AWQ has the same names."""
    prefixes = files.ending("qweight")
    if not prefixes and files.method is None:
        return Found()
    settings = read_settings(files, prefixes)
    if settings.family != family:
        return Found()
    if settings.layout not in layouts:
        what = f"the layout {settings.layout!r}, where only {' or '.join(layouts)} is read"
        if prefixes:
            raise unsupported(files, f"{prefixes[0]}qweight", what)
        raise UnsupportedError(f"{files.checkpoint.path} has {what}. {OTHER_EXPORT}.")

    layers, turned = {}, []
    for prefix in prefixes:
        key = f"{prefix}weight"
        if key in files:
            raise files.error(key, "is stored beside codes of the same weight. Remove one of them")
        layers[key] = describe(files, settings, prefix)
        # An embedding is packed as a layer whose inputs are the tokens.
        if files.is_conv1d(key) or prefix[:-1].rpartition(".")[2] in _EMBEDDINGS:
            turned.append(key)
    for prefix in files.ending("scales"):
        if f"{prefix}weight" in layers:
            continue
        if family == "awq" and len(files.entry(f"{prefix}scales").shape) == 1:
            raise UnsupportedError(
                f"{files.checkpoint.path}: tensor '{prefix}scales' divides an activation, and the "
                "float model has no place for it. Use the model's unquantized checkpoint."
            )
        raise files.error(f"{prefix}scales", "is a scale that no quantized weight uses")
    return Found(layers, turned=turned)


def matrix(files: StoredFiles, key: str, *codes: str) -> tuple[int, int]:
    shape = files.entry(key, None, *codes).shape
    if len(shape) != 2 or 0 in shape:
        raise files.error(key, f"has shape {list(shape)}, where a matrix is needed")
    return shape[0], shape[1]


def grouped(
    files: StoredFiles, prefix: str, shape: tuple[int, int], bits: int, group: int
) -> tuple[str, int, dict[str, str]]:
    """Check a layer's scales and zero points. Return its scheme, group size and parts."""
    (rows, columns), word = shape, files.entry(f"{prefix}qweight").dtype
    size = columns if group == -1 else min(group, columns)
    groups = -(-columns // size)
    files.entry(f"{prefix}scales", (groups, rows), "F16", "BF16", "F32")
    files.entry(f"{prefix}qzeros", (groups, -(-rows * bits // _WORDS[word])), word)
    scheme = f"int{bits} per-channel" if group == -1 else f"int{bits} g{group}"
    return (
        sys.intern(scheme),
        size,
        {role: prefix + role for role in ("qweight", "qzeros", "scales")},
    )


def _layer(files: StoredFiles, settings: Settings, prefix: str) -> LayerRecord:
    widths = ALL_WIDTHS if files.method == "auto-round" else WIDTHS
    own, key, index = settings.of(files, prefix, widths), f"{prefix}qweight", f"{prefix}g_idx"
    bits = own["bits"]
    words, rows = matrix(files, key, *(("I32",) if 8 % bits else _WORDS))
    word = _WORDS[files.entry(key).dtype]
    columns = words * word // bits
    if index in files:  # It counts the inputs where padding fills the last word.
        shape = files.entry(index, None, "I32", "I64").shape
        if len(shape) != 1:
            raise files.error(index, f"has shape {list(shape)}, where a vector is needed")
        columns = shape[0]
    files.entry(key, (-(-columns * bits // word), rows))
    scheme, size, parts = grouped(files, prefix, (rows, columns), bits, own["group_size"])
    if own.get("desc_act") and not own.get("static_groups") and size < columns:
        if index not in files:
            raise files.error(index, f"is missing, though the config sets desc_act. {REMEDY}")
        scheme += " act-order"
    attributes = {
        "bits": bits,
        "group_size": size,
        "version": VERSIONS[settings.layout],
        "symmetric": own.get("sym") is True,
    }
    parts |= {"g_idx": index} if index in files else {}
    dtype = files.dtype_of(parts["scales"])
    return LayerRecord(scheme, dtype, (rows, columns), parts, "gptq.packed", attributes)
