"""Progress reports in bytes, to a callback or to a bar on the terminal."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = bool | Callable[[int, int], None]
"""``True`` draws a bar when stderr is a terminal. A function receives bytes done and in all."""

Advance = Callable[[int], object]


@contextmanager
def track(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    """Yield a function, safe on any thread, that counts more bytes as done."""
    if callable(progress):
        report, lock, done = progress, threading.Lock(), 0

        def advance(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                report(done, total)

        yield advance
    elif progress:
        from tqdm import tqdm

        with tqdm(
            total=total, desc=label, unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            yield bar.update
    else:
        yield lambda count: None
