"""How the wrapped methods write, which differs while the ``Trainer`` makes a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from quantkeep.writers.plan import Plan, write_in_background, write_plan

_manner: ContextVar[tuple[bool, Path | None]] = ContextVar("manner", default=(False, None))


@contextmanager
def writing(in_background: bool, reuse: Path | None) -> Iterator[None]:
    token = _manner.set((in_background, reuse))
    try:
        yield
    finally:
        _manner.reset(token)


def write_weights(plan: Plan, folder: Path, limit: int, variant: str | None = None) -> None:
    in_background, reuse = _manner.get()
    write = write_in_background if in_background else write_plan
    write(plan, folder, limit, variant=variant, reuse=reuse)
