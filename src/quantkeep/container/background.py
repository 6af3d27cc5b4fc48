"""The one save that a process may have under way in the background."""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module

from quantkeep.errors import UsageError, masked


class _Save(Future[None]):
    """Knows whether anyone has learnt how it ended."""

    asked = False
    thread: threading.Thread

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self.asked = True
        return failure

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class _Line:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.starting = False
        self.last: _Save | None = None


_line = _Line()
if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=lambda: _Line.__init__(_line))


def wait() -> None:
    """Return once no earlier save is under way, so that saves commit in the order of the calls."""
    if (last := _line.last) and last.thread is not threading.current_thread():
        # The future first: a join that Ctrl-C has interrupted once may never wait again.
        concurrent.futures.wait([last])
        last.thread.join()


# Python joins the thread at exit anyway, but only after it has closed all thread pools, and a
# store's client needs one to look up its host. These hooks run last to first, and before `atexit`.
with suppress(RuntimeError, AttributeError):
    import_module("concurrent.futures.thread")
    threading._register_atexit(wait)  # type: ignore[attr-defined]


def raise_unasked() -> None:
    """Raise the failure of the last save, once, unless its future has told someone."""
    last = _line.last
    if last and last.done() and not last.asked and (failure := last.exception()):
        note = "This is the failure of an earlier save in the background."
        vars(failure).setdefault("__notes__", []).append(note)  # Python 3.10 has no add_note.
        raise failure


@contextmanager
def turn() -> Iterator[None]:
    """Wait for the last save. Within the block, this thread alone may copy state and ``start``."""
    while True:
        wait()
        with _line.lock:
            last = _line.last if _line.last and not _line.last.done() else None
            if _line.starting or (last and last.thread is threading.current_thread()):
                raise UsageError("A background save cannot start inside another. Use save.")
            if last is None:
                _line.starting = True
                try:
                    yield
                finally:
                    _line.starting = False
                return


def start(write: Callable[[], object], path: object) -> Future[None]:
    """Where nothing would wait for a thread, as at exit, the caller's own does the work."""
    save = _Save()
    save.set_running_or_notify_cancel()

    def run() -> None:
        try:
            write()
        except BaseException as error:
            # At once, since the process may end before anyone asks.
            logging.getLogger("quantkeep").exception("The save to %s failed.", masked(path))
            save.set_exception(error)
        else:
            save.set_result(None)

    def run_in_turn() -> None:
        with _line.lock:  # An interrupted call may have left it out of the line.
            is_in_line = _line.last is save
        if is_in_line:
            run()

    if threading.main_thread().is_alive():
        save.thread = threading.Thread(target=run_in_turn, name="quantkeep-save", daemon=False)
        with suppress(RuntimeError):
            save.thread.start()
            _line.last = save
            return save
    run()
    return save
