"""A thread pool that also works while the interpreter exits, which is when many programs save."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_LONG_COPY_BYTES = 64 << 10


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """NumPy lets go of the GIL, which is worth its overhead for all but short copies."""
    if len(source) < _LONG_COPY_BYTES:
        target[:] = source
    else:
        import numpy  # Not at the top, where it would double the time of `quantkeep inspect`.

        numpy.copyto(numpy.asarray(target), source)


class Pool(Executor):
    """Where Python starts no more threads, the caller's own does the work."""

    def __init__(self, workers: int, name: str) -> None:
        self._threads: Executor | None = None
        with suppress(RuntimeError):  # At exit, even the class's import fails.
            self._threads = concurrent.futures.ThreadPoolExecutor(workers, f"quantkeep-{name}")

    def submit(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        if self._threads:
            try:
                return self._threads.submit(work, *args, **kwargs)
            except RuntimeError:
                self.shutdown()
        done: Future[_Result] = Future()
        done.set_result(work(*args, **kwargs))
        return done

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait, cancel_futures=cancel_futures)
