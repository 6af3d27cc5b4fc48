"""Sharing the files that have not changed with an earlier checkpoint.

The bytes decide, on both sides: each tensor is hashed and compared with the earlier header, and a
file is read through under its new name before it counts as written. A file with a manifest in it is
never shared, so a shared one holds nothing but tensors that both checkpoints have.
"""

import os
from collections.abc import Container, Sequence
from pathlib import Path

from quantkeep.container import background, remote, system
from quantkeep.container.checksums import damaged_in, spread
from quantkeep.container.files import Opener
from quantkeep.container.header import FORMAT_VERSION, Header
from quantkeep.container.reader import Shard, open_checkpoint, open_shard
from quantkeep.container.sharding import Group, group_blobs
from quantkeep.container.writer import Blob, ShardPlan, Slot, Twin, Written, digest_of, write_shard
from quantkeep.errors import (
    CheckpointNotFoundError,
    QuantkeepError,
    warn,
)
from quantkeep.progress import Advance

# A tensor that thaws costs its whole file, so frozen ones are spread over several.
_FROZEN_BYTES = 128 << 20
_FROZEN_FILES = 32

_BARE = {"format", *(f"quantkeep.{key}" for key in ("checksum", "version", "shard", "tensors"))}

Earlier = dict[Path, Header]
"""No file stays open, since Windows could not replace it."""


def read_earlier(path: Path, destination: Path, variant: str | None = None) -> Earlier:
    """What cannot be reused is written, so no trouble with it is worth the loss of a save."""
    background.wait()
    try:
        return {s.path: s.header for s in open_checkpoint(path, variant).shards if s.header.seal}
    except QuantkeepError as error:
        places = {
            str(p) if remote.is_remote(p) else os.path.realpath(p) for p in (path, destination)
        }
        if len(places) > 1 or not isinstance(error, CheckpointNotFoundError):
            _warn(f"Nothing is reused. {error}")
        return {}


def _warn(message: str) -> None:
    warn(message)


def part_ways(
    blobs: Sequence[Blob],
    earlier: Earlier,
    limit: int,
    restless: Container[str],
    spare: int = 0,
    *,
    at_once: bool = False,
) -> tuple[list[Blob], list[Group]]:
    """Return what has changed, and the rest in files that this save or the next can share.

    ``restless`` tensors are likely to change, and get other files than the frozen ones even while
    they do not. At least ``spare`` tensors count as changed, for the manifest to lie beside. With
    ``at_once``, a frozen tensor is set apart the first time that it is saved.
    """
    same, groups = _unchanged(blobs, earlier), []
    for path, header in earlier.items():
        keys, size = header.entries, sum(entry.nbytes for entry in header.entries.values())
        fits = size <= limit or sum(entry.nbytes > 0 for entry in keys.values()) == 1
        if size and fits and _is_bare(header) and all(key in same for key in keys):
            groups.append(Group([same[key] for key in keys], Twin(path, header.checksum)))
    groups.sort(key=lambda group: -sum(blob.nbytes for blob in group.blobs))
    while groups and len(blobs) - sum(len(group.blobs) for group in groups) < spare:
        groups.pop()
    placed = {blob.key for group in groups for blob in group.blobs}
    if at_once:
        seen = {key for header in earlier.values() for key in header.entries}
        new = {b.key for b in blobs if b.key not in seen and b.key not in restless}
        same = {blob.key: blob for blob in blobs if blob.key in same or blob.key in new}
    still = {key: blob for key, blob in same.items() if blob.nbytes and key not in placed}
    lacking = max(0, spare - (len(blobs) - len(placed) - len(still)))
    for key in sorted(still, key=lambda key: still[key].nbytes)[:lacking]:
        del still[key]
    limit = min(limit, max(_FROZEN_BYTES, sum(blob.nbytes for blob in blobs) // _FROZEN_FILES))
    for kind in (False, True):
        if alike := [blob for key, blob in still.items() if (key in restless) == kind]:
            groups += map(Group, group_blobs(alike, limit))
    return [blob for blob in blobs if blob.key not in placed and blob.key not in still], groups


def _is_bare(header: Header) -> bool:
    """Whether it has no manifest, no piece of one, and nothing carried over."""
    is_current = header.seal is not None and header.seal.version == FORMAT_VERSION
    return is_current and header.metadata.keys() == _BARE


def _unchanged(blobs: Sequence[Blob], earlier: Earlier) -> dict[str, Blob]:
    homes = {key: header for header in earlier.values() for key in header.entries}

    def is_same(blob: Blob) -> bool:
        if (header := homes.get(blob.key)) is None:
            return False
        entry = header.entries[blob.key]
        is_alike = (entry.dtype, entry.shape) == (blob.dtype, blob.shape)
        return is_alike and digest_of(blob) == header.digests[blob.key]

    # What is computed or fetched on demand is not made for several threads.
    at_hand = [blob for blob in blobs if isinstance(blob.data, memoryview)]
    verdicts = spread(is_same, at_hand, sum(blob.nbytes for blob in at_hand), len(at_hand))
    known = {blob.key: verdict for blob, verdict in zip(at_hand, verdicts, strict=True)}
    return {b.key: b for b in blobs if (known[b.key] if b.key in known else is_same(b))}


def write_shards(files: Sequence[tuple[ShardPlan, Slot]], advance: Advance) -> list[Written]:
    """Share the files that have a sound twin, and write the others."""
    shared = _share([(plan.twin, slot) for plan, slot in files if plan.twin])
    written = []
    for plan, slot in files:
        if slot.path in shared:
            advance(plan.size - plan.header_size)
        written.append(shared.get(slot.path) or write_shard(plan, slot, advance))
    return written


def _share(pairs: list[tuple[Twin, Slot]]) -> dict[Path, Written]:
    if not pairs:
        return {}
    opener, shards = Opener(read_once=True), dict[Shard, tuple[Twin, Slot]]()

    def take(pair: tuple[Twin, Slot]) -> None:
        twin, slot = pair
        if _duplicate(twin.path, slot):
            try:
                shard = open_shard(opener(slot.path))
            except (QuantkeepError, OSError):
                _warn(f"{twin.path} is damaged, and is not reused.")
            else:
                if shard.header.checksum == twin.checksum:  # Or another save has taken its place.
                    shards[shard] = pair
                    return
            _discard(slot)

    remote.each(take, pairs, pairs[0][1].path)
    damaged, shared = damaged_in([*shards]), {}
    for shard, (twin, slot) in shards.items():
        if shard in damaged:
            _warn(f"{twin.path} is damaged, and is not reused. So is any checkpoint linked to it.")
            _discard(slot)
        else:
            shared[slot.path] = Written(str(twin.checksum), shard.file.size)
    for _, slot in pairs:  # The earlier save may not have waited for the disk.
        if slot.path in shared and slot.durable and not remote.is_remote(slot.path):
            with slot.path.open("rb") as file:
                system.sync_file(file.fileno())
    return shared


def _duplicate(source: Path, slot: Slot) -> bool:
    if remote.is_remote(source) or remote.is_remote(slot.path):
        return remote.copy(source, slot.path)
    return system.link(source, slot.path, slot.access)


def _discard(slot: Slot) -> None:
    if not remote.is_remote(slot.path):  # An upload takes an object's place.
        slot.path.unlink()
