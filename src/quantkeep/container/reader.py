"""Opening a checkpoint: find its files, check that they belong together, and map them."""

import mmap
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from quantkeep.container import remote, system
from quantkeep.container.chunks import Chunk, find_chunks
from quantkeep.container.header import DAMAGE_REMEDY, Entry, Header, Seal, read_header
from quantkeep.container.layout import SUFFIX, Index, Names, as_path, known_heads, read_index
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import Manifest, StateRecord, decode_manifest
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    QuantkeepError,
    UsageError,
    listing,
)

StrPath = str | os.PathLike[str]

_ATTEMPTS = 100


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    header: Header
    memory: mmap.mmap
    spare: mmap.mmap | None
    """A second mapping, whose pages can be released without losing changes made to the first."""
    mirror: remote.Mirror | None = None

    def fetch(self, entries: Iterable[Entry]) -> None:
        """Bring these tensors into ``memory``, if the file is on an object store."""
        if self.mirror:
            size = self.header.size
            self.mirror.fetch((size + e.data_offsets[0], size + e.data_offsets[1]) for e in entries)

    def data(self, entry: Entry) -> memoryview:
        self.fetch([entry])
        start, end = entry.data_offsets
        return memoryview(self.memory)[self.header.size + start : self.header.size + end]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One save, whole. Its mappings outlive any later save to the same place."""

    path: Path
    shards: list[Shard]
    homes: dict[str, Shard]
    """The shard of each stored key."""
    manifest: Manifest
    """For another tool's files, a state dict of all their tensors."""

    @property
    def sealed(self) -> bool:
        """Whether quantkeep wrote it, so that it has checksums."""
        return self.shards[0].header.seal is not None

    def entry(self, key: str) -> Entry:
        if key not in self.homes:
            raise self.corrupt(f"the manifest needs the tensor {key!r}, which no shard holds")
        return self.homes[key].header.entries[key]

    @cached_property
    def chunks(self) -> dict[str, list[Chunk]]:
        """The stored pieces of each tensor that ranks wrote, which are checked to fill it."""
        try:
            return find_chunks(self.manifest, self.homes, self.entry)
        except ValueError as error:
            raise self.corrupt(str(error)) from None

    def fetch(self, keys: Iterable[str]) -> None:
        """Ask for many tensors at once, which takes fewer requests than asking as each is used."""
        if self.shards[0].mirror:
            wanted = set(keys)
            for shard in self.shards:
                shard.fetch(entry for key, entry in shard.header.entries.items() if key in wanted)

    def release(self) -> None:
        """Give back all mapped pages, and with them any changes made to the tensors over them."""
        for shard in self.shards:
            system.release(shard.memory)

    def on_spare_mappings(self) -> "Checkpoint":
        spares = {
            shard: replace(shard, memory=shard.spare or shard.memory) for shard in self.shards
        }
        homes = {key: spares[shard] for key, shard in self.homes.items()}
        return replace(self, shards=list(spares.values()), homes=homes)

    def corrupt(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.path}: {cause}. {DAMAGE_REMEDY}.")


def open_checkpoint(
    path: StrPath, variant: str | None = None, *, spare: bool = False
) -> Checkpoint:
    """Open a folder, a safetensors file or an index. Tensor bytes are not read yet.

    Readers take no lock. If a save commits while the files are being opened, this starts again.
    """
    path = as_path(path)
    with remote.reporting("read", path):
        for _ in range(_ATTEMPTS - 1):
            before = _heads(path, variant)
            try:
                return _open(path, variant, spare)
            except QuantkeepError:
                if _heads(path, variant) == before:
                    raise
        return _open(path, variant, spare)


def _candidates(path: Path, variant: str | None) -> list[Path]:
    """The files that could head the checkpoint, best first."""
    return [path / name for name in known_heads(variant)] if path.is_dir() else [path]


def _heads(path: Path, variant: str | None) -> list[object]:
    """What a commit changes."""
    found: list[object] = []
    for head in _candidates(path, variant):
        try:
            status = head.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        changed = status.st_mtime if remote.is_remote(head) else status.st_ctime_ns
        found.append((head, status.st_ino, status.st_size, changed))
    return found


def find_head(path: Path, variant: str | None = None) -> Path:
    """Return the single file or the index that stands for the checkpoint at ``path``."""
    for head in _candidates(path, variant):
        if head.exists():
            return head
    if not path.is_dir():
        raise CheckpointNotFoundError(f"{path} does not exist. Check the path.")
    others = sorted(path.glob(f"*{SUFFIX}.index.json")) or sorted(
        file for file in path.glob(f"*{SUFFIX}") if not re.search(r"-\d+-of-\d+\.", file.name)
    )
    if variant is None and len(others) == 1:
        return others[0]
    if variant is None and others:
        found = listing(file.name for file in others)
        raise UsageError(f"{path} holds several checkpoints ({found}). Give the path of one.")
    names = Names(variant=variant)
    raise CheckpointNotFoundError(
        f"{path} holds no checkpoint: it has neither {names.single} nor {names.index}."
    )


def _open(path: Path, variant: str | None, spare: bool) -> Checkpoint:
    head = find_head(path, variant)
    try:
        index = read_index(head) if head.suffix == ".json" else None
        files = sorted(set(index.weight_map.values())) if index else [head.name]
        shards = [_open_shard(head.parent / name, spare) for name in files]
    except FileNotFoundError as error:
        raise CheckpointNotFoundError(
            f"{error.filename or error} is missing. {DAMAGE_REMEDY}."
        ) from None
    seals = _check_seals(head, shards, index)
    homes: dict[str, Shard] = {}
    for shard in shards:
        if repeated := homes.keys() & shard.header.entries.keys():
            raise CorruptCheckpointError(
                f"{shard.path} repeats tensors of another shard: {listing(sorted(repeated))}."
            )
        homes.update(dict.fromkeys(shard.header.entries, shard))
    if len(homes) > MAX_TENSORS:
        raise CorruptCheckpointError(f"{path} is past the limit of {MAX_TENSORS:,} tensors.")
    if index:
        _check_index(head, index, dict(zip(files, shards, strict=True)))
    if not seals:
        return Checkpoint(path, shards, homes, Manifest(state=StateRecord(list(homes))))
    first = min(seals, key=lambda seal: seal.number)
    manifest = decode_manifest(first.manifest or "", str(path))
    _check_listed(head, shards, manifest.shards)
    return Checkpoint(path, shards, homes, manifest)


def _open_shard(path: Path, spare: bool) -> Shard:
    if remote.is_remote(path):
        with remote.open_to_read(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            header = read_header(file, size, str(path))
        mirror = remote.Mirror(path, size)
        return Shard(path, header, mirror.map(size), mirror.map(size) if spare else None, mirror)
    if path.exists() and not path.is_file():
        raise CorruptCheckpointError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = read_header(file, size, str(path))
        memory = system.map_private(file.fileno(), size)
        return Shard(
            path, header, memory, system.map_private(file.fileno(), size) if spare else None
        )


def _check_seals(head: Path, shards: list[Shard], index: Index | None) -> list[Seal]:
    seals = [shard.header.seal for shard in shards if shard.header.seal]
    stamp = (index.metadata or {}).get("quantkeep_stamp") if index else None
    if not seals and stamp is None:
        return []
    stamp = stamp or seals[0].stamp
    for shard in shards:
        if shard.header.seal is None or shard.header.seal.stamp != stamp:
            raise CorruptCheckpointError(
                f"{shard.path} is from another save than {head.name}. {DAMAGE_REMEDY}."
            )
    count = seals[0].count
    if len(seals) != count or sorted(seal.number for seal in seals) != [*range(1, count + 1)]:
        remedy = DAMAGE_REMEDY if index else "Open the folder that holds them all"
        raise CorruptCheckpointError(
            f"{head} gives {len(seals)} of the {count} shards of its save. {remedy}."
        )
    return seals


def _check_listed(head: Path, shards: list[Shard], checksums: list[str]) -> None:
    """Ranks choose their stamp before they know its contents, so the first shard lists theirs."""
    for shard in shards if checksums else ():
        number = shard.header.seal.number if shard.header.seal else 0
        if number > 1 and checksums[number - 2 : number - 1] != [shard.header.checksum]:
            raise CorruptCheckpointError(
                f"{shard.path} is from another save than {head.name}. {DAMAGE_REMEDY}."
            )


def _check_index(head: Path, index: Index, shards: dict[str, Shard]) -> None:
    for key, name in index.weight_map.items():
        if key not in shards[name].header.entries:
            raise CorruptCheckpointError(
                f"{head} puts tensor {key!r} in {name}, which does not hold it. {DAMAGE_REMEDY}."
            )
