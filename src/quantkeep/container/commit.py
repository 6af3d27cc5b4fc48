"""Replacing a checkpoint so that a crash at any moment leaves the old one or the new one.

A folder's *head* is its single file if there is one, and otherwise its index. That is also how
transformers chooses. New files are written under names that the head does not use, and one step
then changes the head. Until that step, a failure raises. After it, a failure is only a warning.

On a disk, a writer holds the lock throughout, and a journal names all that may need removing. On a
store it uploads under random names, and holds the lock only to commit.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from quantkeep.container import background, remote, system
from quantkeep.container.draft import Draft, Target, indexed_files
from quantkeep.container.layout import SUFFIX
from quantkeep.container.locks import Fence, locked
from quantkeep.container.side_files import Changes, SideFiles, plan_changes
from quantkeep.container.small_files import read_small
from quantkeep.container.swap import (
    CONFIG,
    STAGED,
    Swap,
    is_plain_name,
    pending_swap,
    settle,
    stamp_of,
)
from quantkeep.container.system import Access
from quantkeep.container.writer import UNSTAMPED, Slot, Written, write_file
from quantkeep.errors import (
    CorruptCheckpointError,
    StorageError,
    listing,
    warn,
)


class _Journal(msgspec.Struct):
    single: str
    index: str | None
    files: list[str]


@contextmanager
def replacing(
    target: Target, count: int, side: SideFiles, scratch: Sequence[str] = ()
) -> Iterator[Draft]:
    """Yield a draft of ``count`` shards, and commit it if the block ends without an error.

    ``scratch`` names hidden files that the caller makes, which are removed either way.
    """
    background.wait()
    folder, on_disk = target.folder, not remote.is_remote(target.folder)
    with ExitStack() as stack:
        fence: Fence = lambda: None  # noqa: E731
        if on_disk:
            stack.enter_context(_created(target))
            fence = _take_turn(target, stack)
            changes = plan_changes(folder, target.heads, side)
        else:
            rehearse(target, side)
        draft = Draft(target, count, side)
        doomed = [*draft.leftovers(), *scratch]
        try:
            if on_disk:
                doomed += _old_files(target, side)
                _write_journal(target, doomed)
            yield draft
            if not on_disk:
                fence = _take_turn(target, stack) if target.shares_folder else fence
                doomed += _old_files(target, side)
                changes = plan_changes(folder, target.heads, side)
            swap = _commit(draft, changes, fence)
        except BaseException:
            with suppress(Exception):
                if draft.upload:
                    draft.upload.discard()
            with suppress(Exception):  # On a disk, whatever stays is in the journal.
                _clear_up(target, doomed)
            raise
        used = {slot.path.name for slot in draft.slots} if count > 1 else ()
        _finish(target, swap, [name for name in doomed if name not in used])
    if changes.spared:
        message = f"{folder} keeps its own {listing(changes.spared)}, and not the source's."
        warn(message)


def rehearse(target: Target, side: SideFiles) -> None:
    """Raise now what the commit would refuse, as far as that shows without the lock."""
    if not (side.contents and pending_swap(target.folder)):
        plan_changes(target.folder, target.heads, side)


def _old_files(target: Target, side: SideFiles) -> list[str]:
    """One of the old shards may have the name of a new side file."""
    return [n for n in indexed_files(target.folder, target.index) if n not in side.contents]


def _take_turn(target: Target, stack: ExitStack) -> Fence:
    """Take the lock, and end what a killed writer left."""
    fence = stack.enter_context(locked(target.own("lock")))
    if target.shares_folder and (swap := pending_swap(target.folder)):
        settle(target.folder, swap, target.sync)
    if not remote.is_remote(target.folder):
        # A journal that cannot be read is from a writer that died before it made any other file.
        with suppress(FileNotFoundError, CorruptCheckpointError, msgspec.MsgspecError, ValueError):
            journal = msgspec.json.decode(read_small(target.own("journal")), type=_Journal)
            if journal.index is None or is_plain_name(journal.index):
                _sweep(target.folder, journal.single, journal.index, journal.files)
        remote.remove(target.own("journal"))
        remote.remove(target.own("journal-new"))
    return fence


def _write_journal(target: Target, files: list[str]) -> None:
    """It is renamed into place so that a mount which cannot rename fails before the long part."""
    journal = _Journal(target.single, target.index, files)
    staged = target.own("journal-new")
    write_file(msgspec.json.encode(journal), Slot(staged, Access(), target.durable))
    try:
        os.rename(staged, target.own("journal"))
    except OSError as error:
        raise StorageError(
            f"Could not save to {target.folder}: a commit needs to rename files, and that failed "
            f"({error.strerror}). {system.MOUNT_REMEDY}"
        ) from error
    target.sync()


def _commit(draft: Draft, changes: Changes, fence: Fence) -> Swap:
    target, contents = draft.target, draft.side.contents
    folder = target.folder
    _require_all_there(draft)
    marks = CONFIG in contents and bool(changes.written or changes.retired)
    names = dict.fromkeys(changes.written + [CONFIG] * marks)
    staged = {name: draft.stage(name, contents[name]) for name in names}
    has_config = marks and (folder / CONFIG).exists()
    old_config = draft.stage("old-config", folder / CONFIG) if has_config else None
    stamp = draft.written[0].checksum
    swap = Swap(stamp, target.single, target.index, staged, changes.retired, old_config)
    marker = draft.stage("marker", swap.marker(), replaces=CONFIG) if marks else None
    target.sync()
    fence()
    try:
        if marker:
            remote.place(folder / marker, folder / CONFIG)
            target.sync()
        if draft.upload:
            draft.upload.commit()
        else:
            remote.place(folder / draft.staged(draft.head), folder / draft.head)
        if draft.head != target.single and _exists(folder / target.single):
            target.sync()
            remote.remove(folder / target.single)
    except BaseException as error:
        # A request can fail after it took effect. The head tells.
        with suppress(Exception):
            if isinstance(error, Exception) and swap.is_committed(folder):
                return swap
            settle(folder, swap, target.sync)
        raise
    return swap


def _exists(path: Path) -> bool:
    return path.exists() if remote.is_remote(path) else os.path.lexists(path)


def _require_all_there(draft: Draft) -> None:
    def require(file: tuple[Slot, Written]) -> None:
        path, (checksum, size) = file[0].path, file[1]
        if checksum not in (stamp_of(path), UNSTAMPED) or path.stat().st_size != size:
            raise StorageError(
                f"{path} was written, but cannot be seen whole from where the save commits. "
                "Nothing was replaced. Save to a place that all ranks share."
            )

    if not draft.upload:
        remote.each(require, [*zip(draft.slots, draft.written, strict=True)], draft.target.folder)


def _finish(target: Target, swap: Swap, doomed: list[str]) -> None:
    """The new checkpoint is in place, so no failure here may be taken for that of the save."""

    def finish() -> None:
        target.sync()
        settle(target.folder, swap, target.sync)
        _clear_up(target, doomed)

    try:
        finish()
    except BaseException as first:
        failure = _failure_of(finish)
        if not isinstance(first, Exception):
            raise
        if failure:
            warn(
                f"The checkpoint in {target.folder} was saved, but what the old one left could "
                f"not be cleared up ({type(failure).__name__}: {failure})."
            )


def _failure_of(work: Callable[[], None]) -> Exception | None:
    try:
        work()
    except Exception as error:
        return error
    return None


def _clear_up(target: Target, doomed: list[str]) -> None:
    swap = pending_swap(target.folder) if target.shares_folder else None
    needed = {swap.old_config, *swap.staged.values()} if swap else set()
    _sweep(target.folder, target.single, target.index, [n for n in doomed if n not in needed])
    if not (remote.is_remote(target.folder) or needed):
        remote.remove(target.own("journal"))
        remote.remove(target.own("journal-new"))


def _sweep(folder: Path, single: str, index: str | None, listed: Iterable[str]) -> None:
    """Remove what is listed and neither head uses.

    An index or a journal may come from a stranger, so it can name nothing but weights.
    """
    present = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    weights = (n for n in dict.fromkeys(listed) if n.lower().endswith((SUFFIX, STAGED)))
    if names := [n for n in weights if n in present and n != single]:  # An index can be large.
        live = set(indexed_files(folder, index))
        remote.each(remote.remove, [folder / n for n in names if n not in live], folder)


def make_folder(folder: Path) -> list[Path]:
    """Return the folders that this took, innermost first. A store needs none."""
    if remote.is_remote(folder):
        return []
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return missing


@contextmanager
def _created(target: Target) -> Iterator[None]:
    """Make the folder, and take it away again if the save leaves it empty."""
    missing = make_folder(target.folder)
    try:
        for path in missing:
            target.sync(path.parent)
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise
