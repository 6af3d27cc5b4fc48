"""A file that is open for reading, on a disk or a store, and that knows whether it has changed."""

import mmap
import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from quantkeep.container import remote, system
from quantkeep.container.small_files import require_regular
from quantkeep.container.threads import copy_bytes
from quantkeep.errors import StorageError

Span = tuple[int, int]

_RANGE_BYTES = 8 << 20
_HEADER_BYTES = 16 << 10
"""Read ahead, so that one request brings most headers."""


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
    window = 512 << 10
    """How much to read at a time: here, what the processor's cache holds until it is hashed."""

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

    def __init__(self, read_once: bool = False) -> None:
        """With ``read_once``, objects need no ``fetch``, and no local copy of them is kept."""
        self._handles = system.handles_to_keep()
        self._spool, self._kind = _Spool(), _PassingFile if read_once else _StoreFile

    def __call__(self, path: Path) -> File:
        if remote.is_remote(path):
            return self._kind(path, self._spool)
        self._handles -= 1
        return _DiskFile(path, keeps_handle=self._handles >= 0)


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
        self.fetching, self._lock = threading.Lock(), threading.Lock()
        self._file: Any = None
        self._end = 0

    def allocate(self, size: int) -> int:
        with self._lock:
            start = self._end
            self._end += size + -size % mmap.ALLOCATIONGRANULARITY
            return start

    def fileno(self) -> int:
        """The file gets its size on first use, since Windows cannot extend one that is mapped."""
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close).atexit = False
            if os.fstat(self._file.fileno()).st_size < self._end:
                self._file.truncate(self._end)
            return self._file.fileno()


class _Part(NamedTuple):
    """What one request brings of one span."""

    start: int
    end: int
    target: memoryview | None


def fetch_all(wanted: Mapping[File, Mapping[Span, memoryview | None]]) -> None:
    """Fetch spans of one checkpoint's objects into these buffers, or else as ``fetch`` does."""
    files = [file for file in wanted if isinstance(file, _StoreFile)]
    if not files:
        return
    with files[0].spool.fetching:
        requests = [(file, parts) for file in files for parts in file.requests(wanted[file])]
        remote.each(lambda request: request[0].receive(request[1]), requests, files[0].path)
        # An object that is the same before and after was the same in between.
        asked = list(dict.fromkeys(file for file, _ in requests))
        remote.each(_StoreFile.require_same_version, asked, files[0].path)
        for file in files:
            file.fetched.update(span for span, target in wanted[file].items() if target is None)


class _StoreFile(File):
    """A local copy of one version of an object, which is filled as ranges are asked for."""

    def __init__(self, path: Path, spool: _Spool) -> None:
        self.path, self._version = path, remote.version_of(path)
        self._object: Any = path
        self.size = self._version["size"]
        self.spool, self._start = spool, spool.allocate(self.size)
        self.fetched: set[Span] = set()

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        options = {"cache_type": "readahead", "block_size": _HEADER_BYTES}
        with self._object.fs.open(self._object.path, "rb", **options) as file:
            yield file

    def fetch(self, spans: Iterable[Span]) -> None:
        fetch_all({self: dict.fromkeys(spans)})

    def requests(self, wanted: Mapping[Span, memoryview | None]) -> list[list[_Part]]:
        """Neighbouring spans share requests. What is here already needs none."""
        requests: list[list[_Part]] = []
        for span in sorted(wanted):
            target, (at, end) = wanted[span], span
            if span in self.fetched or (0, self.size) in self.fetched:
                if target is not None:
                    self.read_into(target, at)
                continue
            while at < end:
                last = requests[-1] if requests else None
                if not last or last[-1].end != at or at - last[0].start == _RANGE_BYTES:
                    requests.append(last := [])
                stop = min(end, (last[0].start if last else at) + _RANGE_BYTES)
                cut = None if target is None else target[at - span[0] : stop - span[0]]
                last.append(_Part(at, stop, cut))
                at = stop
        return requests

    def receive(self, parts: list[_Part]) -> None:
        with remote.reporting("read", self.path):
            data = self._get((first := parts[0].start, parts[-1].end))
            for start, end, target in parts:
                piece = data[start - first : end - first]
                if target is None:
                    system.write_at(self.spool.fileno(), [piece], self._start + start)
                else:
                    copy_bytes(target, piece)

    def require_same_version(self) -> None:
        with remote.reporting("read", self.path):
            if remote.version_of(self.path) != self._version:
                raise changed_error(self.path)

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
            system.read_at(self.spool.fileno(), buffer, self._start + offset)

    def map(self) -> system.Mapping:
        # POSIX does not promise that a private mapping sees what is fetched later.
        return system.map_file(self.spool.fileno(), self.size, self._start, shared=True)

    def status(self) -> Status:
        return self.first_status


class _PassingFile(_StoreFile):
    window = _RANGE_BYTES

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.receive([_Part(offset, offset + len(buffer), buffer)])
