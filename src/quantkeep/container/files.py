"""A file that is open for reading, on a disk or a store, and that knows whether it has changed."""

import mmap
import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from quantkeep.container import remote, system
from quantkeep.container.small_files import require_regular
from quantkeep.container.threads import Pool
from quantkeep.errors import StorageError

Span = tuple[int, int]

_RANGE_BYTES = 8 << 20
_CONNECTIONS = 4


def changed_error(path: Path) -> StorageError:
    return StorageError(f"{path} has changed since it was opened. Read it again.")


class Status(NamedTuple):
    contents: tuple[int, ...] = ()
    """Changes with each write, unless the writer sets the time back."""
    touched: int = 0
    """Changes then too, but also with a rename, a removal or a new mode."""


class File(ABC):
    path: Path
    size: int
    first_status = Status()

    @abstractmethod
    def stream(self) -> AbstractContextManager[BinaryIO]:
        """Read from the start, as a header is read."""

    @abstractmethod
    def fetch(self, spans: Iterable[Span]) -> None:
        """Make these bytes available to ``read_into`` and ``map``."""

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None: ...

    @abstractmethod
    def map(self) -> system.Mapping: ...

    @abstractmethod
    def status(self) -> Status: ...

    def was_written(self) -> bool:
        return self.status().contents != self.first_status.contents


class Opener:
    """Opens the files of one checkpoint, however many, with a bounded number of descriptors."""

    def __init__(self) -> None:
        self._handles = system.handles_to_keep()

    def __call__(self, path: Path) -> File:
        if remote.is_remote(path):
            return _StoreFile(path, self._spool)
        self._handles -= 1
        return _DiskFile(path, keeps_handle=self._handles >= 0)

    @cached_property
    def _spool(self) -> "_Spool":
        return _Spool()


class _DiskFile(File):
    """With a handle it outlives a save that replaces it. Without one, it is opened for each use."""

    def __init__(self, path: Path, keeps_handle: bool) -> None:
        require_regular(path)
        self.path, self._absolute = path, path.absolute()
        with path.open("rb") as file:
            self.first_status = _status(found := os.fstat(file.fileno()))
            self.size, self._inode = found.st_size, found.st_ino
            self._handle = os.dup(file.fileno()) if keeps_handle else None
        if self._handle is not None:
            weakref.finalize(self, os.close, self._handle).atexit = False

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        if self._handle is not None:
            yield self._handle
            return
        try:
            file = self._absolute.open("rb", buffering=0)
        except FileNotFoundError:
            raise changed_error(self.path) from None
        with file:
            if os.fstat(file.fileno()).st_ino != self._inode:
                raise changed_error(self.path)
            yield file.fileno()

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with self._descriptor() as fd, open(fd, "rb", closefd=False) as file:
            yield file

    def fetch(self, spans: Iterable[Span]) -> None:
        """They are at hand."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            with self._descriptor() as fd:
                whole = system.read_at(fd, buffer, offset)
        except OSError:
            with remote.reporting("read", self.path):
                raise
        if not whole:
            raise changed_error(self.path)

    def map(self) -> system.Mapping:
        with remote.reporting("map", self.path), self._descriptor() as fd:
            return system.map_file(fd, self.size)

    def status(self) -> Status:
        try:
            return _status(os.stat(self._absolute if self._handle is None else self._handle))
        except OSError:
            return Status()


def _status(found: os.stat_result) -> Status:
    return Status((found.st_ino, found.st_size, found.st_mtime_ns), found.st_ctime_ns)


class _Spool:
    """One sparse temporary file, with room for all the objects of a checkpoint."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close).atexit = False
        self._end = 0

    def allocate(self, size: int) -> int:
        start = self._end
        self._end += size + -size % mmap.ALLOCATIONGRANULARITY
        return start

    def fileno(self) -> int:
        """The file gets its size on first use, since Windows cannot extend one that is mapped."""
        if os.fstat(self.file.fileno()).st_size < self._end:
            self.file.truncate(self._end)
        return self.file.fileno()


class _StoreFile(File):
    """A local copy of one version of an object, which is filled as ranges are asked for."""

    def __init__(self, path: Path, spool: _Spool) -> None:
        self.path, self._version = path, remote.version_of(path)
        self._object: Any = path
        self.size = self._version["size"]
        self._spool, self._start = spool, spool.allocate(self.size)
        self._fetched: set[Span] = set()
        self._lock = threading.Lock()

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with self._object.fs.open(self._object.path, "rb", cache_type="none") as file:
            yield file

    def fetch(self, spans: Iterable[Span]) -> None:
        """Neighbouring spans share requests."""
        with self._lock:
            if not (wanted := sorted(set(spans) - self._fetched)):
                return
            merged: list[list[int]] = []
            for start, end in wanted:
                if merged and merged[-1][1] == start:
                    merged[-1][1] = end
                else:
                    merged.append([start, end])
            ranges = [
                (at, min(at + _RANGE_BYTES, end))
                for start, end in merged
                for at in range(start, end, _RANGE_BYTES)
                if (0, self.size) not in self._fetched
            ]
            with remote.reporting("read", self.path), Pool(_CONNECTIONS, "fetch") as pool:
                for first in range(0, len(ranges), _CONNECTIONS):
                    batch = ranges[first : first + _CONNECTIONS]
                    for (start, _), data in zip(batch, pool.map(self._get, batch), strict=True):
                        system.write_at(self._spool.fileno(), [data], self._start + start)
                # An object that is the same before and after was the same in between.
                if ranges and remote.version_of(self.path) != self._version:
                    raise changed_error(self.path)
            self._fetched.update(wanted)

    def _get(self, span: Span) -> memoryview:
        try:
            data = self._object.fs.cat_file(self._object.path, start=span[0], end=span[1])
        except FileNotFoundError:
            raise changed_error(self.path) from None
        if len(data) != span[1] - span[0]:
            raise changed_error(self.path)
        return memoryview(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with remote.reporting("read", self.path):
            system.read_at(self._spool.fileno(), buffer, self._start + offset)

    def map(self) -> system.Mapping:
        # POSIX does not promise that a private mapping sees what is fetched later.
        return system.map_file(self._spool.fileno(), self.size, self._start, shared=True)

    def status(self) -> Status:
        return self.first_status
