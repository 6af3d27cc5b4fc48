"""Operating system calls. Those that only some systems have come with a portable way round."""

import ctypes
import errno
import gc
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from quantkeep.errors import QuantkeepError, StorageError

LINUX = sys.platform == "linux"
MAX_BUFFERS = 1024
"""The most buffers that one vectored write takes (IOV_MAX)."""

_HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000
_SYNC_FILE_RANGE_WRITE = 2


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn the operating system's refusals into ``StorageError``, keeping their errno."""
    try:
        yield
    except OSError as error:
        if isinstance(error, QuantkeepError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " A save needs room for the new checkpoint beside the old one." if full else ""
        cause = (error.strerror or str(error)) + (f" ({error.filename})" if error.filename else "")
        failure = StorageError(f"Could not {action}: {cause}.{remedy}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new objects set off full collections, each a walk over all of torch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    return min(cores, 8)


@cache
def _libc(name: str, *argtypes: type) -> Callable[..., int] | None:
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None) if LINUX else None
    if function is not None:
        function.argtypes = argtypes
    return function


def reserve(fd: int, size: int) -> None:
    """Allocate a file's blocks at once, which is faster and finds a full disk early."""
    # os.posix_fallocate would write zeros where the file system cannot allocate.
    fallocate = _libc("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    if fallocate and fallocate(fd, 0, 0, size) != 0:
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Set the disk to work on a range now, so that the closing fsync has little left."""
    sync = _libc("sync_file_range", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    if sync:
        sync(fd, offset, size, _SYNC_FILE_RANGE_WRITE)


def write_at(fd: int, buffers: list[memoryview], offset: int) -> None:
    """Write all the buffers end to end, however little each call takes."""
    first = 0
    while first < len(buffers):
        if LINUX:
            written = os.pwritev(fd, buffers[first : first + MAX_BUFFERS], offset)
        else:
            os.lseek(fd, offset, os.SEEK_SET)
            written = os.write(fd, buffers[first])
        offset += written
        while first < len(buffers) and written >= len(buffers[first]):
            written -= len(buffers[first])
            first += 1
        if written:
            buffers[first] = buffers[first][written:]


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # There, fsync alone leaves data in the drive's cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    os.fsync(fd)


def sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder, and journals renames itself.
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def map_private(fd: int, size: int) -> mmap.mmap:
    """Map a file copy-on-write: changes to the memory never reach the file."""
    if not LINUX:
        return mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
    # Without NORESERVE, a file larger than memory cannot be mapped writable.
    memory = mmap.mmap(fd, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def prefer_huge_pages(address: int, size: int) -> None:
    madvise = _libc("madvise", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    skipped = -address % mmap.PAGESIZE
    if madvise and size >= _HUGE_PAGE_BYTES * 2:
        madvise(address + skipped, (size - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def release(memory: mmap.mmap) -> None:
    """Give a mapping's pages back. It stays readable, but changes made to it are lost."""
    if LINUX:
        memory.madvise(mmap.MADV_DONTNEED)
