"""Tensors that are stored as boxes, each written by one rank."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry
from quantkeep.container.manifest import Chunked, Manifest

_OFFSETS = re.compile(r"\d{1,18}(,\d{1,18})*", re.ASCII)
_MOST_CUTS = 4
"""The dimensions that one tensor may be cut along."""


class Chunk(NamedTuple):
    key: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def chunk_key(name: str, offsets: Sequence[int]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def find_chunks(
    manifest: Manifest, keys: Iterable[str], entry: Callable[[str], Entry]
) -> dict[str, list[Chunk]]:
    """Raise ``ValueError`` unless each tensor's chunks fill it exactly once."""
    records = {name: r for name, r in manifest.tensors.items() if isinstance(r, Chunked)}
    found: dict[str, list[Chunk]] = {name: [] for name in records}
    for key in keys if records else ():
        name, _, text = key.rpartition("@")
        if name in records and _OFFSETS.fullmatch(text):
            stored = entry(key)
            if DTYPES[stored.dtype].name != records[name].dtype or stored.dtype == "F4":
                raise ValueError(f"the chunk {key!r} is not of {records[name].dtype}")
            found[name].append(Chunk(key, tuple(map(int, text.split(","))), stored.shape))
    for name, record in records.items():
        if record.keys:
            found[name] = _in_sequence(record, entry)
    # Many tensors are cut alike, and one check serves them all.
    checked = set()
    for name, chunks in found.items():
        pattern = (records[name].shape, *(chunk[1:] for chunk in chunks))
        if pattern not in checked and not _fills(records[name].shape, chunks):
            raise ValueError(f"the chunks of {name!r} leave a gap or overlap")
        checked.add(pattern)
    return found


def _in_sequence(record: Chunked, entry: Callable[[str], Entry]) -> list[Chunk]:
    chunks, position = [], 0
    for key in dict.fromkeys(record.keys):
        stored = entry(key)
        if DTYPES[stored.dtype].name != record.dtype or stored.dtype == "F4" or 0 in record.shape:
            raise ValueError(f"the chunk {key!r} is not of {record.dtype}")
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
