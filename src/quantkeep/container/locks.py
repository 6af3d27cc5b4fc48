"""Making the writers of one checkpoint take turns."""

import itertools
import os
import random
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkeep.container import remote, system
from quantkeep.errors import StorageError

LEASE_SECONDS = 10.0
"""A claim that is not renewed for this long is that of a dead writer."""
_GIVEN_UP = b"given up"

Fence = Callable[[], None]
"""Raises unless the lock is still held."""

_held = threading.local()


@contextmanager
def locked(path: Path) -> Iterator[Fence]:
    """Hold the system's lock on this file, or a lease where there is no such thing."""
    held = vars(_held).setdefault("paths", set())
    if (name := str(path.absolute())) in held:
        raise StorageError(f"This thread is saving to {path.parent} already. Let that save end.")
    with ExitStack() as stack:
        held.add(name)
        stack.callback(held.discard, name)
        if remote.is_remote(path) or not _lock_file(path, stack):
            yield stack.enter_context(_leased(path))
        else:
            yield lambda: None


def _lock_file(path: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(_system_lock(path))
    except OSError as error:
        if error.errno not in system.UNSUPPORTED:
            raise
        _unlink(path)
        return False
    stack.callback(_unlink, path)
    return True


if sys.platform == "win32":
    from filelock import FileLock as _system_lock
else:
    import fcntl

    _descriptors: set[int] = set()

    @contextmanager
    def _system_lock(path: Path) -> Iterator[None]:
        """Only the newest filelock copes with an unlinked file, and users' tools bring any."""
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            _descriptors.add(descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # A waiter may win the lock of a file that its last holder has unlinked.
                if _is_named(descriptor, path):
                    yield
                    return
            finally:
                if descriptor in _descriptors:
                    _descriptors.discard(descriptor)
                    os.close(descriptor)

    def _is_named(descriptor: int, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), path.stat())
        except FileNotFoundError:
            return False

    def _let_go() -> None:
        """A child, such as a data loader's worker, would hold its parent's lock for life."""
        while _descriptors:
            os.close(_descriptors.pop())

    os.register_at_fork(after_in_child=_let_go)


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _leased(path: Path) -> Iterator[Fence]:
    """Each writer makes a claim of its own, and holds the lease if it then sees no other.

    Of two that claim at once, at least one sees the other. That needs only a listing that shows
    finished writes. No clocks are compared: a waiter watches whether a claim's count goes on.
    """
    claim, counts = path.with_name(f"{path.name}-{secrets.token_hex(8)}"), itertools.count()
    renewing, ended = threading.Lock(), threading.Event()

    def write() -> None:
        claim.write_bytes(b"%d" % next(counts))

    def renew() -> None:
        with renewing:
            if ended.is_set() or _read(claim) == _GIVEN_UP:
                raise StorageError(
                    f"Another writer took over {path.parent} while this one stalled. Save again."
                )
            write()

    def keep_renewing() -> None:
        while not ended.wait(LEASE_SECONDS / 5):
            with suppress(Exception):  # The fence finds out whether it mattered.
                renew()

    try:
        watched: dict[tuple[str, bytes], float] = {}
        write()
        while _has_rival(path, claim, watched):
            _give_up(claim)
            time.sleep(random.SystemRandom().uniform(0.02, 0.4))
            write()
        with suppress(RuntimeError):  # The interpreter is exiting.
            threading.Thread(target=keep_renewing, name="quantkeep-lease", daemon=True).start()
        yield renew
    finally:
        with renewing, suppress(Exception):  # It expires.
            ended.set()
            _give_up(claim)


def _has_rival(path: Path, own: Path, watched: dict[tuple[str, bytes], float]) -> bool:
    found = False
    for claim in path.parent.iterdir():
        if not claim.name.startswith(f"{path.name}-") or claim.name == own.name:
            continue
        if (count := _read(claim)) != _GIVEN_UP:
            since = watched.setdefault((claim.name, count), time.monotonic())
            if time.monotonic() - since < LEASE_SECONDS:
                found = True
            else:
                _give_up(claim)
    return found


def _read(claim: Path) -> bytes:
    try:
        return claim.fs.cat_file(claim.path) if remote.is_remote(claim) else claim.read_bytes()  # type: ignore[attr-defined]
    except FileNotFoundError:
        return _GIVEN_UP


def _give_up(claim: Path) -> None:
    try:
        remote.remove(claim)
    except Exception:  # Some buckets allow no deletes.
        claim.write_bytes(_GIVEN_UP)
