"""Tensors that are stored as boxes, each written by one rank."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry
from quantkeep.container.manifest import Chunked, Manifest

_OFFSETS = re.compile(r"\d{1,18}(,\d{1,18})*", re.ASCII)
_CODES = {dtype.name: code for code, dtype in DTYPES.items() if code != "F4"}
_BOX = attrgetter("offsets", "shape")
_MOST_CUTS = 4
"""The dimensions that one tensor may be cut along."""


class Chunk(msgspec.Struct, frozen=True, gc=False):
    key: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def chunk_key(name: str, offsets: Sequence[int]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def find_chunks(
    manifest: Manifest, entries: Iterable[tuple[str, Entry]]
) -> tuple[dict[str, list[Chunk]], list[str]]:
    """Return each tensor's chunks, and the other keys.

    Raise ``ValueError`` unless each tensor's chunks fill it exactly once.
    """
    records = {name: r for name, r in manifest.tensors.items() if isinstance(r, Chunked)}
    found: dict[str, list[Chunk]] = {name: [] for name in records}
    wanted = {name: _CODES.get(record.dtype) for name, record in records.items()}
    if not records:
        return found, [key for key, _ in entries]
    others: dict[str, Entry] = {}
    for key, stored in entries:
        name, _, text = key.rpartition("@")
        if name in found and (offsets := _offsets(text)):
            if stored.dtype != wanted[name]:
                raise ValueError(f"the chunk {key!r} is not of {records[name].dtype}")
            found[name].append(Chunk(key, offsets, stored.shape))
        else:
            others[key] = stored
    found |= {name: _in_sequence(r, others) for name, r in records.items() if r.keys}
    # Many tensors are cut alike, and one check serves them all.
    checked = set()
    for name, chunks in found.items():
        pattern = (records[name].shape, *map(_BOX, chunks))
        if pattern not in checked:
            if not _fills(records[name].shape, chunks):
                raise ValueError(f"the chunks of {name!r} leave a gap or overlap")
            checked.add(pattern)
    return found, list(others)


def whole_bytes(record: Chunked) -> int:
    """The size of all a tensor's chunks, once they are known to fill it."""
    code = _CODES.get(record.dtype)
    return math.prod(record.shape) * DTYPES[code].bits // 8 if code else 0


@lru_cache(maxsize=1 << 14)
def _offsets(text: str) -> tuple[int, ...] | None:
    return tuple(map(int, text.split(","))) if _OFFSETS.fullmatch(text) else None


def _in_sequence(record: Chunked, free: dict[str, Entry]) -> list[Chunk]:
    """Lay the record's keys end to end, and take them out of ``free``."""
    chunks, position = [], 0
    for key in record.keys:
        stored = free.pop(key, None)
        if stored is None or stored.dtype != _CODES.get(record.dtype) or 0 in record.shape:
            raise ValueError(f"the chunk {key!r} is missing, or is not of {record.dtype}")
        offsets, rest = [], position
        for size in reversed(record.shape[1:]):
            rest, offset = divmod(rest, size)
            offsets.append(offset)
        shape = (1,) * (len(record.shape) - len(stored.shape)) + tuple(stored.shape)
        chunks.append(Chunk(key, (rest, *reversed(offsets)), shape))
        position += math.prod(shape)
    return chunks


def _fills(shape: tuple[int, ...], chunks: list[Chunk]) -> bool:
    """Boxes tile a box exactly when their corners, counted with alternating signs, cancel its."""
    if any(not len(c.offsets) == len(c.shape) == len(shape) or 0 in c.shape for c in chunks):
        return False
    cuts = [
        d for d, size in enumerate(shape) if any(c.offsets[d] or c.shape[d] != size for c in chunks)
    ]
    if not chunks or len(cuts) > _MOST_CUTS:
        return not chunks and 0 in shape
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, box in [(-1, Chunk("", (0,) * len(shape), shape)), *((1, c) for c in chunks)]:
        for ends in itertools.product((0, 1), repeat=len(cuts)):
            corner = tuple(
                box.offsets[d] + end * box.shape[d] for d, end in zip(cuts, ends, strict=True)
            )
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
