"""Files on an object store: their paths, and reading only the ranges that are wanted."""

import mmap
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from quantkeep.container import system
from quantkeep.errors import LibraryError, QuantkeepError, StorageError, UsageError

_RANGE_BYTES = 8 << 20
_PART_BYTES = 16 << 20
"""With S3's limit of 10,000 parts, this allows a file of 160 GB."""
_CONNECTIONS = 4


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def is_remote(path: object) -> bool:
    return not isinstance(path, Path) and hasattr(path, "fs")


def from_url(url: str) -> Path:
    """Return an object with the methods of a path. Credentials come from fsspec's own sources."""
    import fsspec
    from upath import UPath

    protocol = url.partition("://")[0]
    if protocol in ("file", "local"):
        return Path(fsspec.core.url_to_fs(url)[1])
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = "Run `pip install quantkeep[s3]`." if protocol.startswith("s3") else f"{error}."
        raise LibraryError(f"{url} needs a driver for {protocol}. {remedy}") from None
    except ValueError:
        raise UsageError(f"{url} has a protocol that fsspec does not know.") from None
    # A cached listing would hide another process's save.
    return cast(Path, UPath(url, use_listings_cache=False))


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Like ``system.reporting``. Each store's client has a family of errors of its own."""
    try:
        with system.reporting(f"{action} {path}"):
            yield
    except Exception as error:
        if isinstance(error, QuantkeepError) or not is_remote(path):
            raise
        raise StorageError(f"Could not {action} {path}: {type(error).__name__}: {error}") from error


def open_to_read(path: Any) -> BinaryIO:
    """Each read fetches just what it asks for."""
    return path.fs.open(path.path, "rb", cache_type="none") if is_remote(path) else path.open("rb")


def upload(path: Any, pieces: Iterable[bytes | memoryview]) -> None:
    """Make an object appear whole, or not at all. Closing alone would publish half of one."""
    file = path.fs.open(path.path, "wb", block_size=_PART_BYTES, autocommit=False)
    try:
        with file:
            for piece in pieces:
                file.write(piece)
        file.commit()
    except BaseException:
        with suppress(Exception):
            file.discard()
        raise


class Mirror:
    """A sparse local copy of an object, which is filled as ranges are asked for."""

    def __init__(self, path: Path, size: int) -> None:
        self._path: Any = path
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this)
        self._file.truncate(size)
        self._fetched: set[tuple[int, int]] = set()
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self._file.close()

    def map(self, size: int) -> mmap.mmap:
        return system.map_private(self._file.fileno(), size)

    def fetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Neighbouring spans share requests."""
        with self._lock, reporting("read", self._path):
            wanted, merged = sorted(set(spans) - self._fetched), list[list[int]]()
            for start, end in wanted:
                if merged and merged[-1][1] == start:
                    merged[-1][1] = end
                else:
                    merged.append([start, end])
            ranges = [
                (at, min(at + _RANGE_BYTES, end))
                for start, end in merged
                for at in range(start, end, _RANGE_BYTES)
            ]
            with ThreadPoolExecutor(_CONNECTIONS, "quantkeep-fetch") as pool:
                for first in range(0, len(ranges), _CONNECTIONS):
                    batch = ranges[first : first + _CONNECTIONS]
                    for (start, _), data in zip(batch, pool.map(self._get, batch), strict=True):
                        system.write_at(self._file.fileno(), [memoryview(data)], start)
            self._fetched.update(wanted)

    def _get(self, span: tuple[int, int]) -> bytes:
        data = self._path.fs.cat_file(self._path.path, start=span[0], end=span[1])
        if len(data) != span[1] - span[0]:
            raise StorageError(f"{self._path} changed while it was being read. Read it again.")
        return data
