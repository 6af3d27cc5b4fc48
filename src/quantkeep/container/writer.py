"""Streaming tensors into safetensors files, straight from the memory that holds them."""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from quantkeep.container import system
from quantkeep.container.header import ALIGNMENT, DIGEST_CHARS, Entry, Seal, encode_header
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
    plans: list[ShardPlan] = []
    for number, group in enumerate(groups, start=1):
        # Safetensors allows no padding, so the sizes that keep the best alignment go first.
        blobs = sorted(group, key=lambda blob: -min(blob.nbytes & -blob.nbytes, ALIGNMENT))
        entries, offset = {}, 0
        for key, dtype, shape, nbytes, _ in blobs:
            entries[key] = Entry(dtype, shape, (offset, offset + nbytes))
            offset += nbytes
        blank = "0" * DIGEST_CHARS
        seal = Seal(blank, number, len(groups), blank * len(blobs), None if plans else manifest)
        plans.append(ShardPlan(blobs, entries, seal, encode_header(entries, seal)))
    return plans


def write_shards(
    plans: Sequence[ShardPlan], paths: Sequence[Path], *, durable: bool, advance: Advance
) -> str:
    """Write new files, and return the stamp that they share.

    The stamp is a digest of all their contents, so the headers are written last.
    """
    stamper, checksums = xxh3_64(), []
    for plan, path in zip(plans, paths, strict=True):
        with path.open("xb", buffering=0) as file:
            size = len(plan.draft) + sum(blob.nbytes for blob in plan.blobs)
            system.reserve(file.fileno(), size)
            checksums.append(_write_data(file.fileno(), plan, durable, advance))
        stamper.update(plan.draft + checksums[-1].encode())
    stamp = stamper.hexdigest()
    for plan, path, digests in zip(plans, paths, checksums, strict=True):
        header = encode_header(plan.entries, replace(plan.seal, stamp=stamp, checksums=digests))
        with path.open("r+b", buffering=0) as file:
            system.write_at(file.fileno(), [memoryview(header)], 0)
            if durable:
                system.sync_file(file.fileno())
    return stamp


def write_file(path: Path, content: bytes | Path, *, durable: bool) -> None:
    """Make a file with these bytes, or with those of another file."""
    with path.open("xb") as file:
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source:
            shutil.copyfileobj(source, file)
        file.flush()
        if durable:
            os.fsync(file.fileno())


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
