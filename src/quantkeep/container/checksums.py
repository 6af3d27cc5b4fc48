"""Checking stored tensors against the digests in their headers."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from quantkeep.container import system
from quantkeep.container.header import DAMAGE_REMEDY, DIGEST_CHARS
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.container.writer import BATCH_BYTES, slices
from quantkeep.errors import CorruptCheckpointError, listing
from quantkeep.progress import Progress, track

_SMALL_BYTES = 64 << 10
"""Below this mean size, threads spend longer passing the interpreter lock than hashing."""


class _Run(NamedTuple):
    """Neighbouring tensors for one thread: each one's key, start, end and digest."""

    shard: Shard
    tensors: list[tuple[str, int, int, str]]
    nbytes: int


def verify_checksums(
    checkpoint: Checkpoint,
    keys: Collection[str] | None = None,
    *,
    keep: bool,
    progress: Progress = False,
) -> None:
    """Hash the tensors with these keys, or all, and name those that changed.

    With ``keep`` the pages stay mapped for use. Without it memory stays flat at any size.
    """
    checkpoint.fetch(checkpoint.homes if keys is None else keys)
    runs = [run for shard in checkpoint.shards for run in _runs(shard, keys)]
    total = sum(run.nbytes for run in runs)
    with track(progress, "Verifying", total) as advance:

        def damaged(run: _Run) -> list[str]:
            found = _damaged(run, keep)
            advance(run.nbytes)
            return found

        if total < _SMALL_BYTES * sum(len(run.tensors) for run in runs) or len(runs) < 2:
            results = list(map(damaged, runs))
        else:
            workers = system.worker_count() if keep else 2
            with ThreadPoolExecutor(workers, "quantkeep-verify") as pool:
                results = list(pool.map(damaged, runs))
    failures = [
        f"{key!r} in {run.shard.path}"
        for run, found in zip(runs, results, strict=True)
        for key in found
    ]
    if failures:
        raise CorruptCheckpointError(
            f"The bytes do not match the checksum of tensor {listing(failures)}. {DAMAGE_REMEDY}."
        )


def _runs(shard: Shard, keys: Collection[str] | None) -> Iterator[_Run]:
    header = shard.header
    if header.seal is None:
        return
    tensors, nbytes, digests = [], 0, header.seal.checksums
    for at, (key, entry) in enumerate(header.entries.items()):
        if keys is None or key in keys:
            start, end = entry.data_offsets
            tensors.append((key, start, end, digests[at * DIGEST_CHARS : (at + 1) * DIGEST_CHARS]))
            nbytes += end - start
            if nbytes >= BATCH_BYTES:
                yield _Run(shard, tensors, nbytes)
                tensors, nbytes = [], 0
    if tensors:
        yield _Run(shard, tensors, nbytes)


def _damaged(run: _Run, keep: bool) -> list[str]:
    memory = run.shard.memory
    data = memoryview(memory)[run.shard.header.size :]
    found = []
    for key, start, end, expected in run.tensors:
        if keep or end - start <= BATCH_BYTES:
            digest = xxh3_64_hexdigest(data[start:end])
        else:
            hasher = xxh3_64()
            for piece in slices(data[start:end]):
                hasher.update(piece)
                system.release(memory)
            digest = hasher.hexdigest()
        if digest != expected:
            found.append(key)
    if not keep:
        system.release(memory)
    return found
