"""Streaming tensors into safetensors files."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64

from quantkeep.container import remote, system
from quantkeep.container.header import (
    ALIGNMENT,
    DIGEST_CHARS,
    Entry,
    Seal,
    checksum_of,
    encode_header,
)
from quantkeep.container.multipart import Multipart, takes_parts
from quantkeep.container.system import Access
from quantkeep.container.threads import Pool, copy_bytes
from quantkeep.errors import UnsupportedError
from quantkeep.progress import Advance

BATCH_BYTES = 8 << 20
"""How much of a tensor is copied or computed at a time."""
_WRITE_BYTES = 4 << 20
UNSTAMPED = "foreign"
"""Stands for the checksum of a file that has none."""


class Blob(NamedTuple):
    """A tensor to store."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    data: memoryview | Callable[[], Iterable[memoryview]]
    """Its bytes, or a function that makes them piece by piece. Each is valid until the next."""


class Twin(NamedTuple):
    """An earlier checkpoint's file, which by its header holds the same tensors."""

    path: Path
    checksum: str | None


class ShardPlan(NamedTuple):
    """Everything about a file that is known before its bytes are read."""

    blobs: list[Blob]
    seal: Seal
    header_size: int
    metadata: Mapping[str, str] | None = None
    """The header's entries that are not quantkeep's own."""
    twin: Twin | None = None

    @property
    def size(self) -> int:
        return self.header_size + sum(blob.nbytes for blob in self.blobs)


def plan_shard(
    group: Sequence[Blob],
    number: int,
    count: int,
    manifest: str | None = None,
    deflated: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> ShardPlan:
    # Safetensors allows no padding, so the sizes that keep the best alignment go first.
    blobs = sorted(group, key=lambda blob: -min(blob.nbytes & -blob.nbytes, ALIGNMENT))
    blank = "0" * DIGEST_CHARS
    others = blank * (count - 1) if number == 1 else ""
    seal = Seal(None, number, count, blank * len(blobs), manifest, deflated, others)
    return ShardPlan(blobs, seal, len(encode_header(_entries(blobs), seal, metadata)), metadata)


def _entries(blobs: Iterable[Blob]) -> Iterator[tuple[str, Entry]]:
    offset = 0
    for key, dtype, shape, nbytes, _ in blobs:
        yield key, Entry(dtype, shape, (offset, offset := offset + nbytes))


class Slot(NamedTuple):
    """A file that does not exist yet, and how to make it."""

    path: Path
    access: Access
    durable: bool
    publish: Callable[[Any], object] = lambda upload: upload.commit()
    """What is done with a finished upload."""


class Written(NamedTuple):
    checksum: str
    """Of the file's header."""
    size: int


def write_shard(
    plan: ShardPlan, slot: Slot, advance: Advance = lambda count: None, others: str = ""
) -> Written:
    """The header is written last. Where a store takes bytes only in order, they are made twice."""

    def header_for(digests: list[str]) -> bytes:
        seal = replace(plan.seal, checksums="".join(digests), others=others)
        return encode_header(_entries(plan.blobs), seal, plan.metadata)

    if takes_parts(slot.path):
        with Multipart(slot.path, plan.size, offset := plan.header_size) as upload:
            for batch in _batches(plan.blobs, digests := list[str]()):
                upload.write_at(batch, offset)
                offset += len(batch)
                advance(len(batch))
            upload.write_at(memoryview(header := header_for(digests)), 0)
        slot.publish(upload)
    elif remote.is_remote(slot.path):
        header = header_for(expected := list(map(digest_of, plan.blobs)))
        pieces = itertools.chain([memoryview(header)], _matching(plan.blobs, expected, advance))
        slot.publish(remote.upload(slot.path, pieces, plan.size))
    else:
        with system.create(slot.path, slot.access) as file:
            system.reserve(file.fileno(), plan.size)
            header = header_for(
                _write_data(file.fileno(), plan.blobs, plan.header_size, slot.durable, advance)
            )
            system.write_at(file.fileno(), [memoryview(header)], 0)
            if slot.durable:
                system.sync_file(file.fileno())
    return Written(checksum_of(header), plan.size)


def write_verbatim(blobs: Sequence[Blob], slot: Slot, advance: Advance) -> Written:
    """Make a file of just these bytes, for a container that has no place for checksums."""

    def batches() -> Iterator[memoryview]:
        for batch in _batches(blobs, []):
            yield batch
            advance(len(batch))

    size = sum(blob.nbytes for blob in blobs)
    if remote.is_remote(slot.path):
        slot.publish(remote.upload(slot.path, batches(), size))
    else:
        with system.create(slot.path, slot.access) as file:
            system.reserve(file.fileno(), size)
            _write_data(file.fileno(), blobs, 0, slot.durable, advance)
            if slot.durable:
                system.sync_file(file.fileno())
    return Written(UNSTAMPED, size)


def write_file(content: bytes | Path, slot: Slot) -> None:
    """Make a file with these bytes, or with those of another file."""
    if remote.is_remote(slot.path):
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        if takes_parts(slot.path) and isinstance(content, bytes):
            with Multipart(slot.path, size) as upload:
                upload.write_at(memoryview(content), 0)
            slot.publish(upload)
        else:
            slot.publish(remote.upload(slot.path, pieces_of(content), size))
        return
    with system.create(slot.path, slot.access) as file:
        offset = 0
        for piece in pieces_of(content):
            system.write_at(file.fileno(), [memoryview(piece)], offset)
            offset += len(piece)
        if slot.durable:
            system.sync_file(file.fileno())


def pieces_of(content: bytes | Path) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with remote.reporting("read", content), content.open("rb") as file:
        yield from iter(partial(file.read, BATCH_BYTES), b"")


def digest_of(blob: Blob) -> str:
    hasher = xxh3_64()
    deque(map(hasher.update, bytes_in(blob)), maxlen=0)
    return hasher.hexdigest()


def changed_while_saving(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} changed while it was being saved, so nothing was replaced. Pause training for the "
        "save, or save a copy."
    )


def _matching(blobs: list[Blob], expected: list[str], advance: Advance) -> Iterator[memoryview]:
    digests: list[str] = []
    for batch in _batches(blobs, digests):
        yield batch
        advance(len(batch))
    for blob, first, second in zip(blobs, expected, digests, strict=True):
        if first != second:
            raise changed_while_saving(f"Tensor {blob.key!r}")


def _write_data(
    fd: int, blobs: Sequence[Blob], offset: int, durable: bool, advance: Advance
) -> list[str]:
    """One thread writes a batch while this one makes and hashes the next."""
    digests: list[str] = []
    writing: Future[None] | None = None
    previous = (offset, 0)
    with Pool(1, "write") as pool:
        for batch in _batches(blobs, digests, offset):
            if writing:
                writing.result()
            writing = pool.submit(system.write_at, fd, [batch], offset)
            if durable and previous[1]:
                system.start_writeback(fd, *previous)
            previous = (offset, len(batch))
            offset += len(batch)
            advance(len(batch))
        if writing:
            writing.result()
    return digests


def _batches(blobs: Sequence[Blob], digests: list[str], offset: int = 0) -> Iterator[memoryview]:
    """Copy the tensors into two buffers in turn, adding each one's digest to ``digests``.

    The copy is what gets hashed and written, so the two agree whatever other threads do to the
    tensors. A batch is valid until the one after the next is asked for.

    In a file that has them from ``offset`` on, batches end at multiples of their size. The system
    can then cache them in huge pages, and sends no page to the disk twice.
    """
    start = offset % _WRITE_BYTES
    size = min(_WRITE_BYTES, start + sum(blob.nbytes for blob in blobs))
    batch, spare = memoryview(bytearray(size)), memoryview(bytearray(size))
    filled, hasher = start, xxh3_64()
    for blob in blobs:
        hasher.reset()
        for piece in bytes_in(blob):
            while count := min(len(piece), size - filled):
                copy = batch[filled : filled + count]
                copy_bytes(copy, piece[:count])
                piece = piece[count:]
                hasher.update(copy)
                if (filled := filled + count) == size:
                    yield batch[start:]
                    batch, spare, start, filled = spare, batch, 0, 0
        digests.append(hasher.hexdigest())
    if filled > start:
        yield batch[start:filled]


def bytes_in(blob: Blob) -> Iterator[memoryview]:
    made = 0
    for piece in [blob.data] if isinstance(blob.data, memoryview) else blob.data():
        if (made := made + len(piece)) > blob.nbytes:
            break
        yield piece
    if made != blob.nbytes:
        raise changed_while_saving(f"The size of tensor {blob.key!r}")


def slices(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + BATCH_BYTES] for start in range(0, len(data), BATCH_BYTES))
