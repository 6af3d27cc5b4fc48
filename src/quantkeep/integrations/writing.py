"""How the wrapped methods write: in a ``Trainer``, for an upload, and after a library has."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from quantkeep.container import system
from quantkeep.container.commit import make_folder
from quantkeep.container.layout import anchored, known_heads
from quantkeep.container.locks import locked
from quantkeep.container.remote import is_remote, reporting
from quantkeep.errors import UsageError
from quantkeep.integrations.call import Call
from quantkeep.writers.plan import Plan, write_in_background, write_plan

_STAGE = ".quantkeep-stage"

_manner: ContextVar[tuple[bool, Path | None]] = ContextVar("manner", default=(False, None))
pushing = ContextVar("pushing", default=False)
"""Whether the folder is written only to be uploaded."""
_last_saved: weakref.WeakKeyDictionary[nn.Module, Path] = weakref.WeakKeyDictionary()


@contextmanager
def writing(in_background: bool, reuse: Path | None) -> Iterator[None]:
    token = _manner.set((in_background, reuse))
    try:
        yield
    finally:
        _manner.reset(token)


def push(call: Call) -> Any:
    token = pushing.set(True)
    try:
        return call.proceed()
    finally:
        pushing.reset(token)


def note_saved(model: nn.Module, folder: Path) -> None:
    _last_saved[model] = anchored(folder)


def last_saved(model: nn.Module, folder: Path, variant: str | None) -> Path | None:
    """Find a checkpoint that is likely to have this model's frozen weights."""
    places = filter(None, [_last_saved.get(model), _manner.get()[1], folder])
    return next((p for p in places if any((p / n).exists() for n in known_heads(variant))), None)


def write_weights(
    plan: Plan, folder: Path, limit: int, variant: str | None = None, reuse: Path | None = None
) -> None:
    in_background, earlier = _manner.get()
    write = write_in_background if in_background else write_plan
    write(plan, folder, limit, variant=variant, reuse=reuse or earlier)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder for a library's own save, which changes files in place."""
    if is_remote(folder):
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
        return
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Save to a folder.")
    stage = folder / _STAGE
    with ExitStack() as stack:
        with reporting("save", folder):
            for made in reversed(make_folder(folder)):
                stack.callback(_remove_if_empty, made)
                system.sync_folder(made.parent)
            stack.enter_context(locked(folder / f"{_STAGE}-lock"))
            shutil.rmtree(stage, ignore_errors=True)  # A killed save leaves one.
            stage.mkdir()
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        yield stage


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def staged_names(stage: Path) -> list[str]:
    return sorted(file.relative_to(stage).as_posix() for file in stage.rglob("*") if file.is_file())


def move_in(stage: Path, names: Iterable[str], folder: Path) -> None:
    """Replace files one by one, each of them whole."""
    with reporting("save", folder):
        for name in names:
            if is_remote(folder):
                (folder / name).write_bytes((stage / name).read_bytes())
                continue
            with (stage / name).open("r+b") as file:
                system.sync_file(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(folder / name, stage / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(stage / name, folder / name)
