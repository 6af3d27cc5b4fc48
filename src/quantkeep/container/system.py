"""All that differs between operating systems. Each call that some lack has a portable way round."""

import ctypes
import errno
import gc
import mmap
import os
import stat
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from quantkeep.errors import QuantkeepError, StorageError

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"
MAX_BUFFERS = 1024
"""The most buffers that one vectored write takes (IOV_MAX)."""
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
MOUNT_REMEDY = "If this folder is a mounted bucket, give the bucket's URL instead."

_HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000
_SYNC_FILE_RANGE_WRITE = 2
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_seeking = threading.Lock()


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn the operating system's refusals into ``StorageError``, keeping their errno."""
    try:
        yield
    except OSError as error:
        if isinstance(error, QuantkeepError):
            raise
        remedy = ""
        if error.errno in NO_ROOM:
            remedy = " A save needs room for the new checkpoint beside the old one."
        elif error.errno in UNSUPPORTED:
            remedy = f" {MOUNT_REMEDY}"
        cause = (error.strerror or str(error)) + (f" ({error.filename})" if error.filename else "")
        failure = StorageError(f"Could not {action}: {cause}.{remedy}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new objects set off full collections, each a walk over all of torch.

    The switch is the whole process's, so a thread in the background leaves it alone.
    """
    if enabled := gc.isenabled() and threading.current_thread() is threading.main_thread():
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    return min(cores, 8)


def handles_to_keep() -> int:
    """How many files one checkpoint may hold open, leaving the program most of its allowance."""
    return max(0, os.sysconf("SC_OPEN_MAX")) // 8 if POSIX else 1024


@cache
def _libc(name: str, *argtypes: type, returns: type = ctypes.c_int) -> Any:
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None) if POSIX else None
    if function is not None:
        function.argtypes, function.restype = argtypes, returns
    return function


class Access(NamedTuple):
    """Who may use a new file, at most. The umask narrows it further."""

    mode: int = 0o666
    group: int | None = None
    """The group that the mode means, where it has rights that others lack."""

    def within(self, paths: Iterable[Path]) -> "Access":
        """Allow no more than each of these files does, if it exists."""
        mode, group = self
        for path in paths if POSIX else ():
            with suppress(FileNotFoundError):
                status = os.stat(path)
                mode &= status.st_mode
                if status.st_mode >> 3 & ~status.st_mode & 0o6:
                    mode &= 0o777 if group in (None, status.st_gid) else 0o707
                    group = status.st_gid
        return Access(mode, group)


def create(path: Path, access: Access) -> BinaryIO:
    """Open a file that did not exist, unbuffered."""

    def opener(name: str, flags: int) -> int:
        fd = os.open(name, flags, access.mode | 0o600)
        if access.group not in (None, (status := os.fstat(fd)).st_gid):
            try:
                os.fchown(fd, -1, access.group or 0)
            except OSError:
                with suppress(OSError):  # Some mounts have one mode for all files.
                    os.fchmod(fd, status.st_mode & 0o707)
        return fd

    return open(path, "xb", buffering=0, opener=opener)


def link(source: Path, path: Path, access: Access) -> bool:
    """Give a file a second name, if its owner and its readers are those of a new file there.

    The file becomes read-only, since a write through either name would reach both. Windows gets no
    links, as it cannot delete such a file.
    """
    if not POSIX:
        return False
    create(path, access).close()
    wanted = _readers(path)
    path.unlink()
    with suppress(OSError):
        if _readers(source) == wanted:
            os.link(source, path)
            if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o222:
                path.chmod(mode & ~0o222)
            return True
    path.unlink(missing_ok=True)
    return False


def _readers(path: Path) -> object:
    status, listed = os.lstat(path), []
    if LINUX:
        with suppress(OSError):
            entries = struct.iter_unpack("<HHI", os.getxattr(path, "system.posix_acl_access")[4:])
            listed = [(tag, rights & os.R_OK, who) for tag, rights, who in entries]
    return status.st_mode & ~0o222, status.st_uid, status.st_gid, listed


def reserve(fd: int, size: int) -> None:
    """Allocate a file's blocks at once, which is faster and finds a full disk early."""
    # os.posix_fallocate would write zeros where the file system cannot allocate.
    fallocate = _libc("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    if fallocate and fallocate(fd, 0, 0, size) != 0:
        code = ctypes.get_errno()
        if code in NO_ROOM:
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
            with _seeking:
                os.lseek(fd, offset, os.SEEK_SET)
                written = os.write(fd, buffers[first])
        offset += written
        while first < len(buffers) and written >= len(buffers[first]):
            written -= len(buffers[first])
            first += 1
        if written:
            buffers[first] = buffers[first][written:]


def read_at(fd: int, buffer: memoryview, offset: int) -> bool:
    """Fill the buffer, on any thread. Return False if the file ends first."""
    while len(buffer):
        if POSIX:
            count = os.preadv(fd, [buffer[: 1 << 30]], offset)
        else:
            with _seeking, open(fd, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                count = file.readinto(buffer[: 1 << 30])
        if not count:
            return False
        buffer, offset = buffer[count:], offset + count
    return True


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # There, fsync alone leaves data in the drive's cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    os.fsync(fd)


def sync_folder(folder: Path) -> None:
    if not POSIX:  # Windows cannot open a folder, and journals renames itself.
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


class Mapping(NamedTuple):
    memory: memoryview
    release: Callable[[], object] = lambda: None
    """Gives the pages back. The memory stays readable, but private changes to it are lost."""


def map_file(fd: int, size: int, offset: int = 0, *, shared: bool = False) -> Mapping:
    """Map part of a file, copy-on-write unless ``shared``. It lasts while anything views it."""
    int64, integer = ctypes.c_int64, ctypes.c_int
    # Python's own mappings each keep a descriptor, and a checkpoint can have thousands of files.
    libc_mmap = _libc("mmap", *_RANGE, integer, integer, integer, int64, returns=ctypes.c_ssize_t)
    if libc_mmap is None:
        access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
        return Mapping(memoryview(mmap.mmap(fd, size, access=access, offset=offset)))
    # Without NORESERVE, Linux cannot map a file larger than memory writable.
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE * LINUX
    address = libc_mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    array = (ctypes.c_char * size).from_address(address)
    weakref.finalize(array, _libc("munmap", *_RANGE), address, size).atexit = False
    prefer_huge_pages(address, size)
    memory = memoryview(array).cast("B")
    if not LINUX:
        return Mapping(memory)
    madvise = _libc("madvise", *_RANGE, integer)
    return Mapping(memory, lambda: madvise(array, size, mmap.MADV_DONTNEED))


def prefer_huge_pages(address: int, size: int) -> None:
    if LINUX and size >= _HUGE_PAGE_BYTES * 2:
        skipped = -address % mmap.PAGESIZE
        madvise = _libc("madvise", *_RANGE, ctypes.c_int)
        madvise(address + skipped, (size - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
