"""Opening a checkpoint: find its files, check that they belong together, and read from them."""

import os
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any

from xxhash import xxh3_64_hexdigest

from quantkeep.container import remote, system
from quantkeep.container.chunks import Chunk, find_chunks
from quantkeep.container.files import File, Opener, Span, changed_error, fetch_all
from quantkeep.container.header import DAMAGE_REMEDY, Entry, Header, read_header
from quantkeep.container.layout import (
    Index,
    Names,
    as_path,
    known_heads,
    other_heads,
    read_index,
)
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import Manifest, StateRecord
from quantkeep.container.seals import sealed_manifest
from quantkeep.container.swap import read_json, stamp_of
from quantkeep.container.threads import Pool
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    QuantkeepError,
    UsageError,
    listing,
)

StrPath = str | os.PathLike[str]
Buffers = Mapping[str, memoryview]
"""By key, the memory that a tensor is read into."""
NO_BUFFERS: Buffers = MappingProxyType({})

_ATTEMPTS = 100
_TASK_BYTES = 4 << 20
_MOST_VIEWED = 32


@dataclass(frozen=True, eq=False)
class Shard:
    file: File
    header: Header

    @property
    def path(self) -> Path:
        return self.file.path

    def span(self, key: str) -> tuple[int, int]:
        """Where a tensor starts and ends in the file."""
        start, end = self.header.entries[key].data_offsets
        return self.header.size + start, self.header.size + end

    def read_into(self, buffer: memoryview, key: str) -> None:
        """Copy a tensor's bytes as they were when the file was opened, or raise."""
        start, end = span = self.span(key)
        self.file.fetch([span])
        if end - start < 2 * _TASK_BYTES:
            self.file.read_into(buffer, start)
        else:  # Most of the time goes on page faults, which threads take side by side.
            offsets = range(0, end - start, _TASK_BYTES)
            with Pool(system.worker_count(), "read") as pool:
                pieces = (buffer[at : at + _TASK_BYTES] for at in offsets)
                list(pool.map(self.file.read_into, pieces, (start + at for at in offsets)))
        if self.is_suspect() and xxh3_64_hexdigest(buffer) != self.header.digests.get(key):
            raise changed_error(self.path)

    def is_suspect(self) -> bool:
        """With checksums to settle it, any sign of a change counts. Without them, only a write."""
        if self.header.seal is None:
            return self.file.was_written()
        return self.file.status() != self.file.first_status


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One save, whole. Its open files outlive any later save to the same place."""

    path: Path
    shards: list[Shard]
    homes: dict[str, Shard]
    """The shard of each stored key."""
    manifest: Manifest
    """For another tool's files, a state dict of all their tensors."""
    variant: str | None = None
    mapped: Container[str] = ()
    """The keys whose tensors lie over the files. All others are copied into memory of their own."""
    pickled: Mapping[str, Any] = field(default_factory=dict)
    """The objects in files of ``torch.save``, as plain data: by key, or by a side file's name."""
    within: str = ""
    """Where a trainer's file holds the state dict that this is."""
    _mappings: dict[Shard, system.Mapping] = field(default_factory=dict)
    _viewed: dict[Shard, None] = field(default_factory=dict)

    @property
    def sealed(self) -> bool:
        """Whether quantkeep wrote it, so that it has checksums."""
        return self.shards[0].header.seal is not None

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(shard.path for shard in self.shards))

    def entry(self, key: str) -> Entry:
        if key not in self.homes:
            raise self.corrupt(f"the manifest needs the tensor {key!r}, which no shard holds")
        return self.homes[key].header.entries[key]

    @property
    def chunks(self) -> dict[str, list[Chunk]]:
        """The stored pieces of each tensor that ranks wrote, which are checked to fill it."""
        return self._by_kind[0]

    @property
    def unchunked(self) -> dict[str, Shard]:
        """``homes`` without the chunks, which may be nearly all of it."""
        return {key: self.homes[key] for key in self._by_kind[1]} if self.chunks else self.homes

    @cached_property
    def _by_kind(self) -> tuple[dict[str, list[Chunk]], list[str]]:
        try:
            entries = (shard.header.entries.items() for shard in self.shards)
            return find_chunks(self.manifest, chain.from_iterable(entries))
        except ValueError as error:
            raise self.corrupt(str(error)) from None

    def mapping(self, keys: Container[str] | None = None) -> "Checkpoint":
        """Return the same checkpoint with these keys mapped, or all, on mappings of its own."""
        return replace(self, mapped=self.homes if keys is None else keys, _mappings={}, _viewed={})

    def fetch(self, keys: Iterable[str], into: Buffers = NO_BUFFERS) -> None:
        """Ask a store for many tensors at once, in fewer requests than as each is used."""
        wanted: dict[File, dict[Span, memoryview | None]] = {}
        for key in keys if remote.is_remote(self.path) else ():
            shard = self.homes[key]
            wanted.setdefault(shard.file, {})[shard.span(key)] = into.get(key)
        fetch_all(wanted)

    def view(self, key: str) -> memoryview:
        """Return a tensor's bytes where they lie in the file. They change if the file does."""
        shard = self.homes[key]
        shard.file.fetch([span := shard.span(key)])
        return self.whole_view(shard)[span[0] : span[1]]

    def whole_view(self, shard: Shard) -> memoryview:
        """Of an object on a store, it shows only what was fetched."""
        if shard not in self._mappings:
            self._mappings[shard] = shard.file.map()
        self._viewed[shard] = self._viewed.pop(shard, None)
        return self._mappings[shard].memory

    def release(self) -> None:
        """Give back the viewed pages, and with them any changes made to the tensors over them."""
        for at, shard in enumerate(reversed(list(self._viewed))):
            self._mappings[shard].release()
            if at >= _MOST_VIEWED:  # Views stay in use for a while, but only in the latest files.
                self._viewed.pop(shard, None)

    def side_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object from beside the weights, or ``{}`` if there is no such file."""
        first = self.shards[0]
        content = read_json(first.path.parent / name)
        if name in self.manifest.files:  # It may have been replaced together with the weights.
            with remote.reporting("read", self.path):
                head = find_head(self.path, self.variant)
                if stamp_of(head) not in {shard.header.checksum for shard in self.shards}:
                    raise changed_error(self.path)
        return content

    def corrupt(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.path}: {cause}. {DAMAGE_REMEDY}.")


def open_checkpoint(path: StrPath, variant: str | None = None) -> Checkpoint:
    """Open a folder, a safetensors file or an index. Tensor bytes are not read yet.

    Readers take no lock. If a save commits while the files are being opened, this starts again.
    """
    path = as_path(path)
    with remote.reporting("read", path):
        if remote.is_remote(path):  # Looking at the heads first would take many requests.
            with suppress(QuantkeepError):
                return _open(path, variant)
        for _ in range(_ATTEMPTS - 1):
            before = _heads(path, variant)
            try:
                return _open(path, variant)
            except QuantkeepError:
                if _heads(path, variant) == before:
                    raise
        return _open(path, variant)


def _candidates(path: Path, variant: str | None) -> list[Path]:
    """The files that could head the checkpoint, best first."""
    return [path / name for name in known_heads(variant)] if path.is_dir() else [path]


def _heads(path: Path, variant: str | None) -> list[object]:
    """What a commit changes."""
    found: list[object] = []
    for head in _candidates(path, variant):
        try:
            if remote.is_remote(head):
                found.append((head, remote.version_of(head)))
            else:
                status = head.stat()
                found.append((head, status.st_ino, status.st_size, status.st_ctime_ns))
        except (FileNotFoundError, NotADirectoryError):
            continue
    return found


def find_head(path: Path, variant: str | None = None) -> Path:
    """Return the single file or the index that stands for the checkpoint at ``path``."""
    for head in _candidates(path, variant):
        if head.exists():
            return head
    if not path.is_dir():
        raise CheckpointNotFoundError(f"{path} does not exist. Check the path.")
    others = other_heads(file.name for file in path.iterdir())
    if not others and (path / "model_index.json").exists():
        raise CheckpointNotFoundError(
            f"{path} holds a pipeline, and this takes one model. Give the path of its subfolder."
        )
    if variant is None and len(others) == 1:
        return path / others[0]
    if variant is None and others:
        found = listing(others)
        raise UsageError(f"{path} holds several checkpoints ({found}). Give the path of one.")
    names = Names(variant=variant)
    raise CheckpointNotFoundError(
        f"{path} holds no checkpoint: it has neither {names.single} nor {names.index}."
    )


def _open(path: Path, variant: str | None) -> Checkpoint:
    head, opener = find_head(path, variant), Opener()
    try:
        index = read_index(head) if head.suffix.lower() == ".json" else None
        files = sorted(set(index.weight_map.values())) if index else []
        paths = [head.parent / name for name in files] or [head]
        # All are opened before any is read, which leaves a save less time to come between.
        shards = remote.each(open_shard, remote.each(opener, paths, head), head)
    except FileNotFoundError as error:
        raise CheckpointNotFoundError(
            f"{error.filename or error} is missing. {DAMAGE_REMEDY}."
        ) from None
    manifest = sealed_manifest(head, index, {s.path: s.header for s in shards}, str(path))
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
    manifest = manifest or Manifest(state=StateRecord(list(homes)))
    return Checkpoint(path, shards, homes, manifest, variant)


def open_shard(file: File) -> Shard:
    with file.stream() as stream:
        return Shard(file, read_header(stream, file.size, str(file.path)))


def _check_index(head: Path, index: Index, shards: dict[str, Shard]) -> None:
    found = ([*map(index.weight_map.get, x.header.entries)].count(k) for k, x in shards.items())
    for key, name in index.weight_map.items() if sum(found) < len(index.weight_map) else ():
        if key not in shards[name].header.entries:
            raise CorruptCheckpointError(
                f"{head} puts tensor {key!r} in {name}, which does not hold it. {DAMAGE_REMEDY}."
            )
