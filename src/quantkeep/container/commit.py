"""Replacing a checkpoint so that a crash at any moment leaves the old one or the new one.

A folder's *head* is its single file if there is one, and otherwise its index. That is also how
transformers chooses. New files are written under names that the head does not use, and one rename
or unlink then changes the head. A journal names all that may need removing afterwards.
"""

import itertools
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import FileLock

from quantkeep.container import remote, system
from quantkeep.container.layout import SUFFIX, Names, encode_index, is_inside, read_index
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.writer import Blob, plan_shards, write_file, write_shards
from quantkeep.errors import CorruptCheckpointError, UnsupportedError, UsageError
from quantkeep.progress import Progress, track

_STAGED = ".quantkeep-new"


@dataclass(frozen=True)
class _Target:
    folder: Path
    names: Names
    indexed: bool
    """False for a path that names one file, which leaves any index beside it alone."""
    durable: bool

    def own(self, role: str) -> Path:
        return self.folder / f".{self.names.single}.quantkeep-{role}"

    def staged(self, name: str) -> str:
        return f".{self.names.single}.{name}{_STAGED}"

    def sync(self) -> None:
        if self.durable:
            system.sync_folder(self.folder)


@dataclass
class Draft:
    paths: list[Path]
    index: bytes | None = None
    """The writer of several shards sets this."""


def is_single_file(path: Path) -> bool:
    return path.suffix == SUFFIX and not path.is_dir()


def commit_checkpoint(
    path: Path,
    groups: Sequence[Sequence[Blob]],
    manifest: str,
    *,
    names: Names,
    side_files: Mapping[str, bytes | Path],
    durable: bool,
    progress: Progress,
) -> None:
    """Write one shard for each group of blobs, and make them the checkpoint at ``path``.

    Side files are written before the commit and renamed just after it, so a full disk cannot part
    them from the weights. A single file gets none.
    """
    require_few_enough(sum(map(len, groups)))
    if is_single_file(path):
        groups = [list(itertools.chain.from_iterable(groups))]
    plans = plan_shards(groups, manifest)
    total = sum(blob.nbytes for group in groups for blob in group)
    with (
        replacing(path, names, len(plans), side_files, durable) as draft,
        track(progress, "Saving", total) as advance,
    ):
        stamp = write_shards(plans, draft.paths, durable=durable, advance=advance).stamp
        if len(plans) > 1:
            draft.index = index_of([plan.entries for plan in plans], draft.paths, total, stamp)


def require_few_enough(count: int) -> None:
    if count > MAX_TENSORS:
        raise UnsupportedError(f"A checkpoint holds at most {MAX_TENSORS:,} tensors or chunks.")


def index_of(keys: Sequence[Iterable[str]], paths: list[Path], total: int, stamp: str) -> bytes:
    names = [path.name for path in paths]
    files = {key: name for own, name in zip(keys, names, strict=True) for key in own}
    return encode_index(dict(sorted(files.items())), total, stamp)


@contextmanager
def replacing(
    path: Path, names: Names, count: int, side_files: Mapping[str, bytes | Path], durable: bool
) -> Iterator[Draft]:
    """Yield where to write ``count`` shards, and commit them if the block ends without an error."""
    with remote.reporting("save", path):
        if is_single_file(path):
            target, side_files = _Target(path.parent, Names(path.stem), False, durable), {}
        elif path.is_file():
            raise UsageError(
                f"{path} is a file. Save to a folder, or to a path ending in {SUFFIX}."
            )
        else:
            target = _Target(path, names, True, durable)
        if remote.is_remote(path):
            yield from _replace_objects(target, count, side_files)
        else:
            with _created(target), _locked(target):
                _recover(target)
                yield from _replace(target, count, side_files)


def _replace_objects(
    target: _Target, count: int, side_files: Mapping[str, bytes | Path]
) -> Iterator[Draft]:
    """A store has no lock and no rename, but each object appears whole. So no names are reused."""
    folder, names, old = target.folder, target.names, _indexed_files(target)
    shards = names.shards(count, secrets.token_hex(4)) if count > 1 else [names.single]
    draft = Draft([folder / name for name in shards])
    try:
        yield draft
    except BaseException:
        with suppress(Exception):
            _remove_objects(folder, shards if count > 1 else [])
        raise
    if draft.index is not None:
        write_file(folder / names.index, draft.index, durable=True)
        _remove_objects(folder, [names.single])
        old = [name for name in old if name != names.index]
    for name, content in side_files.items():
        write_file(folder / name, content, durable=True)
    _remove_objects(folder, [n for n in old if n not in shards and _is_removable(target, n)])


def _remove_objects(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def _replace(
    target: _Target, count: int, side_files: Mapping[str, bytes | Path]
) -> Iterator[Draft]:
    folder, names = target.folder, target.names
    sharded = count > 1
    head = names.index if sharded else names.single
    shards = _unused_names(target, count) if sharded else [target.staged(head)]
    new = list(dict.fromkeys([*shards, *map(target.staged, [head, *side_files])]))
    old = _indexed_files(target)
    committing = False
    try:
        journal = msgspec.json.encode([*new, *old, *([head] if sharded else [])])
        write_file(target.own("journal"), journal, durable=target.durable)
        target.sync()
        yield (draft := Draft([folder / name for name in shards]))
        staged = dict(side_files) | ({head: draft.index} if draft.index else {})
        for name, content in staged.items():
            write_file(folder / target.staged(name), content, durable=target.durable)
        target.sync()

        committing = True
        os.replace(folder / target.staged(head), folder / head)
        if sharded and os.path.lexists(folder / names.single):
            target.sync()
            os.unlink(folder / names.single)
        _place_side_files(target, side_files)
        target.sync()
    except BaseException:
        with suppress(OSError):  # Whatever stays is in the journal, for the next save.
            if committing:
                if not (folder / target.staged(head)).exists() and _is_head(target, head):
                    _place_side_files(target, side_files)
                _recover(target)
            else:
                _sweep(target, new)
        raise
    _recover(target)


def _is_head(target: _Target, name: str) -> bool:
    return name == target.names.single or not (target.folder / target.names.single).exists()


def _place_side_files(target: _Target, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):  # It was placed before an interruption.
            os.replace(target.folder / target.staged(name), target.folder / name)


def _unused_names(target: _Target, count: int) -> list[str]:
    taken = {*os.listdir(target.folder), *_indexed_files(target)}
    choices = (target.names.shards(count, generation) for generation in itertools.count())
    return next(names for names in choices if taken.isdisjoint(names))


def _indexed_files(target: _Target) -> list[str]:
    """The folder's index and the shards that it names."""
    index = target.folder / target.names.index
    if not (target.indexed and index.exists()):
        return []
    try:
        return [index.name, *sorted(set(read_index(index).weight_map.values()))]
    except CorruptCheckpointError:
        return [index.name]


def _recover(target: _Target) -> None:
    """Remove what the journal names and the head does not use."""
    try:
        listed = msgspec.json.decode(target.own("journal").read_bytes(), type=list[str])
    except FileNotFoundError:
        return
    except (msgspec.MsgspecError, UnicodeError):
        listed = []  # Its writer died before it made any other file.
    _sweep(target, listed)


def _sweep(target: _Target, listed: Iterable[str]) -> None:
    # A journal left by a save to the folder can name shards that a save to one file must spare.
    single, whole = target.names.single, replace(target, indexed=True)
    live = {single} if (target.folder / single).exists() else set(_indexed_files(whole))
    for name in listed:
        if name not in live and _is_removable(target, name):
            with suppress(FileNotFoundError):
                os.unlink(target.folder / name)
    with suppress(FileNotFoundError):
        os.unlink(target.own("journal"))


def _is_removable(target: _Target, name: str) -> bool:
    """An index or a journal may come from a stranger, so it can name nothing but weights."""
    ours = name == target.names.index or name.endswith((SUFFIX, _STAGED))
    return ours and is_inside(name) and Path(name).name == name


@contextmanager
def _created(target: _Target) -> Iterator[None]:
    """Make the folder, and take it away again if the save leaves it empty."""
    missing = [path for path in (target.folder, *target.folder.parents) if not path.exists()]
    target.folder.mkdir(parents=True, exist_ok=True)
    try:
        if target.durable:
            for path in missing:
                system.sync_folder(path.parent)
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


@contextmanager
def _locked(target: _Target) -> Iterator[None]:
    path = target.own("lock")
    with FileLock(path, thread_local=False):
        try:
            yield
        finally:
            # A waiter that wins a lock on an unlinked file notices, and starts again.
            with suppress(OSError):
                os.unlink(path)
