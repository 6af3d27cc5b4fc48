"""Checking stored tensors against the digests in their headers."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from xxhash import xxh3_64

from quantkeep.container import system
from quantkeep.container.files import changed_error
from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.container.threads import Pool
from quantkeep.errors import CorruptCheckpointError, listing
from quantkeep.progress import Progress, track

_RUN_BYTES = 8 << 20
_WINDOW_BYTES = 512 << 10
"""Small enough to be hashed while the processor's cache still holds it."""
_SMALL_BYTES = 64 << 10
"""Below this mean size, threads spend longer passing the interpreter lock than hashing."""


class _Run(NamedTuple):
    """Tensors of one file for one thread, in the file's order."""

    shard: Shard
    keys: list[str]
    nbytes: int


def verify_checksums(
    checkpoint: Checkpoint, keys: Collection[str] | None = None, *, progress: Progress = False
) -> None:
    """Hash the tensors with these keys, or all, in flat memory, and name those that changed."""
    checkpoint.fetch(checkpoint.homes if keys is None else keys)
    runs = [run for shard in checkpoint.shards for run in _runs(shard, keys)]
    total = sum(run.nbytes for run in runs)
    with track(progress, "Verifying", total) as advance:

        def damaged(run: _Run) -> list[str]:
            found = list(_damaged(run))
            advance(run.nbytes)
            if found and run.shard.file.was_written():
                raise changed_error(run.shard.path)
            return [f"{key!r} in {run.shard.path}" for key in found]

        if total < _SMALL_BYTES * sum(len(run.keys) for run in runs) or len(runs) < 2:
            results = list(map(damaged, runs))
        else:
            with Pool(system.worker_count(), "verify") as pool:
                results = list(pool.map(damaged, runs))
    if failures := [failure for found in results for failure in found]:
        raise CorruptCheckpointError(
            f"The bytes do not match the checksum of tensor {listing(failures)}. {DAMAGE_REMEDY}."
        )


class Watch:
    """Tells whether the mapped tensors with these keys, or all, are still as they were opened."""

    def __init__(self, checkpoint: Checkpoint, keys: Collection[str] | None = None) -> None:
        shards = checkpoint.shards if keys is None else {checkpoint.homes[key] for key in keys}
        self._keys, self._cleared = keys, {shard: shard.file.first_status for shard in shards}

    def require_unchanged(self) -> None:
        for shard, cleared in self._cleared.items():
            if (status := shard.file.status()) != cleared and shard.is_suspect():
                runs = _runs(shard, self._keys)
                if shard.header.seal is None or any(list(_damaged(run)) for run in runs):
                    raise changed_error(shard.path)
                self._cleared[shard] = status


def _runs(shard: Shard, keys: Collection[str] | None) -> Iterator[_Run]:
    found, nbytes, entries = [], 0, shard.header.entries if shard.header.seal else {}
    chosen: Collection[str] = entries
    if keys is not None and len(keys) < len(entries) // 2:
        chosen = sorted((key for key in keys if key in entries), key=shard.span)
    elif keys is not None:
        chosen = [key for key in entries if key in keys]
    for key in chosen:
        found.append(key)
        nbytes += entries[key].nbytes
        if nbytes >= _RUN_BYTES:
            yield _Run(shard, found, nbytes)
            found, nbytes = [], 0
    if found:
        yield _Run(shard, found, nbytes)


def _damaged(run: _Run) -> Iterator[str]:
    """Small neighbours share one read, through a window that slides along the file."""
    shard, spans = run.shard, list(map(run.shard.span, run.keys))
    last = max(end for _, end in spans)
    window = memoryview(bytearray(min(_WINDOW_BYTES, last)))
    digests, hasher = shard.header.digests, xxh3_64()
    first = filled = 0
    for key, (at, end) in zip(run.keys, spans, strict=True):
        hasher.reset()
        while at < end:
            if not first <= at < filled:
                first, filled = at, min(at + len(window), last)
                shard.file.read_into(window[: filled - first], first)
            hasher.update(window[at - first : min(end, filled) - first])
            at = filled
        if hasher.hexdigest() != digests[key]:
            yield key
