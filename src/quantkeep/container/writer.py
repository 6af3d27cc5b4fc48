"""Streaming tensors into safetensors files, straight from the memory that holds them."""

import io
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from quantkeep.container import remote, system
from quantkeep.container.header import (
    ALIGNMENT,
    DIGEST_CHARS,
    Entry,
    Seal,
    checksum_of,
    encode_header,
)
from quantkeep.errors import UnsupportedError
from quantkeep.progress import Advance

BATCH_BYTES = 8 << 20


class Blob(NamedTuple):
    """A tensor to store."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    data: memoryview | Callable[[], Iterable[memoryview]]
    """Its bytes, or a function that makes them piece by piece.

    A piece must stay valid until the one after the next is asked for.
    """


class ShardPlan(NamedTuple):
    """Everything about a file that is known before its bytes are read."""

    blobs: list[Blob]
    entries: dict[str, Entry]
    seal: Seal
    draft: bytes
    """The header with zeros for its digests."""


def plan_shards(groups: Sequence[Sequence[Blob]], manifest: str) -> list[ShardPlan]:
    """Lay out one file for each group of blobs. The first holds the manifest."""
    return [
        plan_shard(group, number, len(groups), manifest if number == 1 else None)
        for number, group in enumerate(groups, start=1)
    ]


def plan_shard(group: Sequence[Blob], number: int, count: int, manifest: str | None) -> ShardPlan:
    # Safetensors allows no padding, so the sizes that keep the best alignment go first.
    blobs = sorted(group, key=lambda blob: -min(blob.nbytes & -blob.nbytes, ALIGNMENT))
    entries, offset = {}, 0
    for key, dtype, shape, nbytes, _ in blobs:
        entries[key] = Entry(dtype, shape, (offset, offset + nbytes))
        offset += nbytes
    blank = "0" * DIGEST_CHARS
    seal = Seal(blank, number, count, blank * len(blobs), manifest)
    return ShardPlan(blobs, entries, seal, encode_header(entries, seal))


class Written(NamedTuple):
    stamp: str
    checksums: list[str]
    """Of each file's header."""


def write_shards(
    plans: Sequence[ShardPlan],
    paths: Sequence[Path],
    *,
    durable: bool,
    advance: Advance = lambda count: None,
    stamp: str | None = None,
) -> Written:
    """Write new files. Their stamp is by default a digest of all their contents.

    So on a disk the headers are written last. An object is sent in order, and is read twice.
    """
    stamper, checksums = xxh3_64(), []
    for plan, path in zip(plans, paths, strict=True):
        if remote.is_remote(path):
            checksums.append("".join(map(digest_of, plan.blobs)))
        else:
            with path.open("xb", buffering=0) as file:
                size = len(plan.draft) + sum(blob.nbytes for blob in plan.blobs)
                system.reserve(file.fileno(), size)
                checksums.append(_write_data(file.fileno(), plan, durable, advance))
        stamper.update(plan.draft + checksums[-1].encode())
    written = Written(stamp or stamper.hexdigest(), [])
    for plan, path, digests in zip(plans, paths, checksums, strict=True):
        seal = replace(plan.seal, stamp=written.stamp, checksums=digests)
        header = encode_header(plan.entries, seal)
        written.checksums.append(checksum_of(header))
        if remote.is_remote(path):
            remote.upload(path, _in_order(header, plan, digests, advance))
        else:
            with path.open("r+b", buffering=0) as file:
                system.write_at(file.fileno(), [memoryview(header)], 0)
                if durable:
                    system.sync_file(file.fileno())
    return written


def digest_of(blob: Blob) -> str:
    digests: list[str] = []
    deque(_batches([blob], digests), maxlen=0)
    return digests[0]


def _in_order(
    header: bytes, plan: ShardPlan, expected: str, advance: Advance
) -> Iterator[bytes | memoryview]:
    yield header
    digests: list[str] = []
    for batch in _batches(plan.blobs, digests):
        yield from batch
        advance(sum(map(len, batch)))
    if "".join(digests) != expected:
        raise UnsupportedError("A tensor changed while it was being saved. Save it again.")


def write_file(path: Path, content: bytes | Path, *, durable: bool) -> None:
    """Make a file with these bytes, or with those of another file."""
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
        if remote.is_remote(path):
            return remote.upload(path, iter(partial(source.read, BATCH_BYTES), b""))
        with path.open("xb") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            if durable:
                os.fsync(file.fileno())
    return None


def _write_data(fd: int, plan: ShardPlan, durable: bool, advance: Advance) -> str:
    """One thread writes a batch while this one makes and hashes the next."""
    digests: list[str] = []
    offset = len(plan.draft)
    writing: Future[None] | None = None
    previous = (offset, 0)
    with ThreadPoolExecutor(1, "quantkeep-write") as pool:
        for batch in _batches(plan.blobs, digests):
            if writing:
                writing.result()
            size = sum(map(len, batch))
            writing = pool.submit(system.write_at, fd, batch, offset)
            if durable and previous[1]:
                system.start_writeback(fd, *previous)
            previous = (offset, size)
            offset += size
            advance(size)
        if writing:
            writing.result()
    return "".join(digests)


def _batches(blobs: Sequence[Blob], digests: list[str]) -> Iterator[list[memoryview]]:
    """Gather small tensors and cut up large ones, adding each one's digest to ``digests``."""
    batch: list[memoryview] = []
    size = 0
    for key, _, _, nbytes, data in blobs:
        if isinstance(data, memoryview) and nbytes <= BATCH_BYTES:
            digests.append(xxh3_64_hexdigest(data))
            batch.append(data)
            size += nbytes
            if size >= BATCH_BYTES or len(batch) == system.MAX_BUFFERS:
                yield batch
                batch, size = [], 0
            continue
        hasher, made = xxh3_64(), 0
        for piece in slices(data) if isinstance(data, memoryview) else data():
            hasher.update(piece)
            made += len(piece)
            yield [*batch, piece]
            batch, size = [], 0
        if made != nbytes:
            raise UnsupportedError(
                f"Tensor {key!r} gave {made:,} bytes where {nbytes:,} were planned. "
                "Do not change a model while it is being saved."
            )
        digests.append(hasher.hexdigest())
    if batch:
        yield batch


def slices(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + BATCH_BYTES] for start in range(0, len(data), BATCH_BYTES))
