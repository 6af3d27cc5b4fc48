"""A GGUF file's metadata and table of tensors, checked against the size of the file.

    "GGUF", version, the count of tensors, the count of values
    each value:   key, type, value
    each tensor:  name, rank, sizes with the last dimension first, type, offset
    padding to the alignment, and then the tensors

The ``gguf`` package's own reader makes arrays for each token of a vocabulary, which takes seconds
and hundreds of megabytes, and it does not check offsets. So only its table of types is used here.
"""

import importlib
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS
from quantkeep.errors import CorruptCheckpointError, LibraryError, UnsupportedError

_SCALARS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "
}
_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_MAX_RANK = 8
_FIRST_BYTES = 1 << 18

Fetch = Callable[[int, int], None]
"""Makes the bytes from a start to a stop of a mapped file readable, if it lies on a store."""


@dataclass(frozen=True)
class Array:
    """A list in the metadata. The long ones hold the tokenizer, and are passed over."""

    numbers: tuple[Any, ...] | None = None
    """The items of a list of numbers that is short enough to be a shape."""


@dataclass(frozen=True)
class Tensor:
    type: str
    shape: tuple[int, ...]
    """Outermost first, as torch has it."""
    start: int
    """Counted from the end of the header."""
    nbytes: int
    part: int = 0
    """Which file of a split model holds it."""
    scales: tuple[float, ...] = ()
    """What llama.cpp multiplies its output by: one number, or one for each matrix of a stack."""
    input_scales: "Tensor | None" = None
    """As many calibrated scales of its input."""


@dataclass(frozen=True)
class Contents:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    size: int
    """Bytes before the first tensor."""


def gguf_package(job: str) -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError as error:
        raise LibraryError(
            f'{job} needs the gguf package ({error}). Run `pip install "quantkeep[gguf]"`.'
        ) from error


def damaged(path: Path, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{path}: {cause}. {DAMAGE_REMEDY}.")


class _Cursor:
    def __init__(self, memory: memoryview, path: Path, fetch: Fetch) -> None:
        self.memory, self.path, self.at = memory, path, 0
        self._fetch, self._fetched = fetch, 0

    def skip(self, size: int) -> int:
        """Move on, and return where the cursor was."""
        start, self.at = self.at, self.at + size
        if self.at > self._fetched:
            if self.at > len(self.memory):
                raise damaged(self.path, "it is truncated inside its header")
            if self.at > MAX_HEADER_BYTES:
                cause = f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes"
                raise damaged(self.path, cause)
            # A header does not say how long it is.
            end = min(2 * self.at + _FIRST_BYTES, len(self.memory), MAX_HEADER_BYTES)
            self._fetch(self._fetched, end)
            self._fetched = end
        return start

    def number(self, kind: int) -> Any:
        layout = _SCALARS[kind]
        return layout.unpack_from(self.memory, self.skip(layout.size))[0]

    def text(self, errors: str = "strict") -> str:
        start = self.skip(self.number(_UINT64))
        try:
            return str(self.memory[start : self.at], "utf-8", errors)
        except UnicodeError:
            raise damaged(self.path, f"the name at byte {start:,} is not UTF-8") from None

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return shortest(self.number(kind)) if kind == _FLOAT32 else self.number(kind)
        if kind == _STRING:
            return self.text("replace")
        if kind != _ARRAY or depth > MAX_NESTING:
            raise damaged(self.path, f"the value at byte {self.at:,} has no valid type")
        kind, length = self.number(_UINT32), self.number(_UINT64)
        if kind in _SCALARS and length <= _MAX_RANK:
            return Array(tuple(self.number(kind) for _ in range(length)))
        if kind in _SCALARS:
            self.skip(length * _SCALARS[kind].size)
        elif kind == _STRING:
            for _ in range(length):
                self.skip(self.number(_UINT64))
        else:
            for _ in range(length):
                self.value(kind, depth + 1)
        return Array()


def shortest(value: float) -> float:
    """The shortest decimal that gives this float32, so that ``1e-05`` comes back as itself."""
    return float(str(numpy.float32(value)))


def read_contents(memory: memoryview, path: Path, fetch: Fetch = lambda *span: None) -> Contents:
    sizes = gguf_package(f"Reading {path}").GGML_QUANT_SIZES
    types = {int(kind): (kind.name, *size) for kind, size in sizes.items()}
    cursor = _Cursor(memory, path, fetch)
    _read_opening(cursor)
    tensor_count, value_count = cursor.number(_UINT64), cursor.number(_UINT64)
    if max(tensor_count, value_count) > MAX_TENSORS:
        raise damaged(path, f"it is past the limit of {MAX_TENSORS:,} tensors or settings")
    metadata: dict[str, Any] = {}
    for _ in range(value_count):
        if (key := cursor.text()) in metadata:
            raise damaged(path, f"it repeats the setting {key!r}")
        metadata[key] = cursor.value(cursor.number(_UINT32))
    tensors: dict[str, Tensor] = {}
    for _ in range(tensor_count):
        if (name := cursor.text()) in tensors:
            raise damaged(path, f"it repeats tensor {name!r}")
        tensors[name] = _read_tensor(cursor, name, types)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(path, f"its alignment, {alignment!r}, is no power of two")
    contents = Contents(path, metadata, tensors, cursor.at + -cursor.at % alignment)
    _check_places(contents, alignment, len(memory) - contents.size)
    return contents


def _read_opening(cursor: _Cursor) -> None:
    cursor.skip(min(4, len(cursor.memory)))
    path, opening = cursor.path, bytes(cursor.memory[:32])
    if opening.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
        )
    if not opening.startswith(b"GGUF"):
        raise damaged(path, "it does not begin as a GGUF file does")
    version = cursor.number(_UINT32)
    if version in (2 << 24, 3 << 24):
        raise UnsupportedError(
            f"{path} is big-endian. Run `gguf-convert-endian` to make it little-endian."
        )
    if version not in (2, 3):
        raise UnsupportedError(
            f"{path} has GGUF version {version}, and versions 2 and 3 are read. "
            "Convert the model again with llama.cpp."
        )


def _read_tensor(cursor: _Cursor, name: str, types: dict[int, tuple[str, int, int]]) -> Tensor:
    if (rank := cursor.number(_UINT32)) > _MAX_RANK:
        raise damaged(cursor.path, f"tensor {name!r} has {rank:,} dimensions")
    shape = tuple(reversed([cursor.number(_UINT64) for _ in range(rank)]))
    kind, start = cursor.number(_UINT32), cursor.number(_UINT64)
    if kind not in types:
        raise UnsupportedError(
            f"{cursor.path}: tensor {name!r} has type {kind}, which the installed gguf package "
            "does not know. Upgrade it, or change the type with llama-quantize."
        )
    label, count, size = types[kind]
    if 0 in shape or (shape[-1] if shape else 1) % count:
        cause = f"tensor {name!r} has shape {list(shape)}, which is not whole blocks of {label}"
        raise damaged(cursor.path, cause)
    return Tensor(label, shape, start, math.prod(shape) // count * size)


def _check_places(contents: Contents, alignment: int, room: int) -> None:
    """Tensors lie end to end. A gap shows that a type, a shape or an offset was changed."""
    placed = sorted(contents.tensors.items(), key=lambda item: item[1].start)
    ends = itertools.chain([0], (tensor.start + tensor.nbytes for _, tensor in placed))
    for (name, tensor), end in zip(placed, ends, strict=False):
        if tensor.start != end + -end % alignment:
            raise damaged(contents.path, f"tensor {name!r} overlaps another or follows a gap")
        if (over := tensor.start + tensor.nbytes - room) > 0:
            cause = f"it is truncated: tensor {name!r} ends {over:,} bytes past it"
            raise damaged(contents.path, cause)
