"""Reading stored tensors, and checking them against the digests in their headers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

from xxhash import xxh3_64, xxh3_64_hexdigest

from quantkeep.container import remote, system
from quantkeep.container.files import changed_error
from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.reader import NO_BUFFERS, Buffers, Checkpoint, Shard
from quantkeep.container.threads import Pool
from quantkeep.errors import CorruptCheckpointError, StorageError, listing
from quantkeep.progress import Progress, track

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_RUN_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10
"""Below this mean size, threads spend longer passing the interpreter lock than hashing."""


class _Run(NamedTuple):
    """Tensors of one file for one thread, in the file's order."""

    shard: Shard
    keys: list[str]
    nbytes: int


def spread(
    work: Callable[[_Item], _Result], items: Sequence[_Item], nbytes: int, tensors: int
) -> list[_Result]:
    """Do work on so many bytes in so many tensors, on several threads where that pays."""
    if nbytes < _SMALL_BYTES * tensors or len(items) < 2:
        return list(map(work, items))
    with Pool(system.worker_count(), "verify") as pool:
        return list(pool.map(work, items))


def _over(runs: list[_Run], work: Callable[[_Run], _Result]) -> list[_Result]:
    return spread(work, runs, sum(run.nbytes for run in runs), sum(len(run.keys) for run in runs))


def verify_checksums(
    checkpoint: Checkpoint, keys: Collection[str] | None = None, *, progress: Progress = False
) -> None:
    """Hash the tensors with these keys, or all, in flat memory, and name those that changed."""
    read_tensors(checkpoint, checkpoint.homes if keys is None else keys, NO_BUFFERS, True, progress)


def read_tensors(
    checkpoint: Checkpoint,
    keys: Collection[str],
    into: Buffers,
    verify: bool,
    progress: Progress,
    in_place: bool = False,
) -> None:
    """Fetch these tensors and fill the buffers of some, in one pass with ``verify``'s hashing.

    ``in_place`` hashes the mapped files instead, which spares a copy and leaves them resident.
    """
    checkpoint.fetch(keys, into)
    runs = [
        run
        for shard in checkpoint.shards
        for run in _runs(shard, keys if verify and shard.header.seal else into)
    ]
    views = {run.shard: checkpoint.whole_view(run.shard) for run in runs if in_place}
    label = "Reading" if into else "Verifying"
    with track(
        progress if verify or into else False, label, sum(r.nbytes for r in runs)
    ) as advance:

        def damaged(run: _Run) -> list[str]:
            shard, hashes = run.shard, verify and run.shard.header.seal is not None
            found = list(
                _damaged_in_view(run, views[shard]) if views else _damaged(run, into, hashes)
            )
            advance(run.nbytes)
            if found and shard.file.was_written():
                raise changed_error(shard.path)
            for key in run.keys if not hashes and shard.is_suspect() else ():
                if xxh3_64_hexdigest(into[key]) != shard.header.digests.get(key):
                    raise changed_error(shard.path)
            return [f"{key!r} in {shard.path}" for key in found]

        results = _over(runs, damaged)
    if failures := [failure for found in results for failure in found]:
        raise CorruptCheckpointError(
            f"The bytes do not match the checksum of tensor {listing(failures)}. {DAMAGE_REMEDY}."
        )


def damaged_in(shards: Sequence[Shard]) -> set[Shard]:
    """Return those that cannot be read through, or have other bytes. Each must be ``read_once``."""

    def is_damaged(run: _Run) -> bool:
        try:
            return bool(list(_damaged(run)))
        except StorageError:
            return True

    runs = [run for shard in shards for run in _runs(shard, None)]
    if runs and remote.is_remote(where := shards[0].path):
        verdicts = remote.each(is_damaged, runs, where)
    else:
        verdicts = _over(runs, is_damaged)
    return {run.shard for run, bad in zip(runs, verdicts, strict=True) if bad}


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
    found, nbytes, entries = [], 0, shard.header.entries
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


def _damaged_in_view(run: _Run, file: memoryview) -> Iterator[str]:
    digests, hasher = run.shard.header.digests, xxh3_64()
    for key in run.keys:
        start, end = run.shard.span(key)
        hasher.reset()
        hasher.update(file[start:end])  # Unlike the functions, this lets go of the GIL.
        if hasher.hexdigest() != digests[key]:
            yield key


def _damaged(run: _Run, into: Buffers = NO_BUFFERS, hashes: bool = True) -> Iterator[str]:
    """Small neighbours share one read, through a window that slides along the file."""
    shard, spans = run.shard, list(map(run.shard.span, run.keys))
    last = max(end for _, end in spans)
    window = memoryview(bytearray(min(shard.file.window, last)))
    digests, hasher, has_arrived = shard.header.digests, xxh3_64(), remote.is_remote(shard.path)
    first = filled = 0
    for key, (start, end) in zip(run.keys, spans, strict=True):
        hasher.reset()
        at, target = start, into.get(key)
        while at < end:
            if target is not None and has_arrived:
                piece = target
            elif target is not None and end - at >= _SMALL_BYTES:
                shard.file.read_into(piece := target[at - start :][: len(window)], at)
            else:
                if not first <= at < filled:
                    ahead = end - at if target is not None and at > start else len(window)
                    first, filled = at, min(at + ahead, last)
                    shard.file.read_into(window[: filled - first], first)
                piece = window[at - first : min(end, filled) - first]
                if target is not None:
                    target[at - start : at - start + len(piece)] = piece
            if hashes:
                hasher.update(piece)
            at += len(piece)
        if hashes and hasher.hexdigest() != digests[key]:
            yield key
