"""Replacing a pipeline so that a crash at any moment leaves the old one or the new one.

Its subfolders cannot all change in one step. So the new pipeline is written whole into a hidden
*stage*, and the commit is a marker in the place of the index, which sends readers there. The files
are then linked into their places, and the index goes last. Any later writer first ends that work.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkeep.container import background, belongings, remote, system
from quantkeep.container.commit import make_folder
from quantkeep.container.layout import known_heads
from quantkeep.container.locks import locked
from quantkeep.container.pipelines import (
    MARK,
    MODEL_INDEX,
    STAGE,
    files_under,
    is_one_model,
    named_in,
)
from quantkeep.container.side_files import (
    ADAPTER_CONFIG,
    FOUND_BY_LOADERS,
    QUANTIZATION_FILES,
    matches,
)
from quantkeep.container.small_files import read_small
from quantkeep.container.swap import CONFIG, STAGED, digest_file, is_within, read_json
from quantkeep.container.system import Access
from quantkeep.container.writer import Slot, write_file
from quantkeep.errors import CorruptCheckpointError, UsageError, listing, warn

_READ_BY_LOADERS = (*FOUND_BY_LOADERS, *QUANTIZATION_FILES, CONFIG, ADAPTER_CONFIG, "*_config.json")


@contextmanager
def replacing_pipeline(
    folder: Path,
    files: Mapping[str, bytes | Path],
    models: Collection[str],
    absent: Collection[str] = (),
    durable: bool = True,
) -> Iterator[Path]:
    """Yield the stage for the ``models`` to be written into, and commit it if the block ends well.

    ``files`` are all the rest, with the index. It may name components that are ``absent``.
    """
    background.wait()
    stage = folder / STAGE
    with remote.reporting("save", folder), ExitStack() as stack:
        if folder.is_file():
            raise UsageError(f"{folder} is a file, and a pipeline is a folder.")
        for made in reversed(make_folder(folder)):
            stack.callback(_remove_if_empty, made)
            _sync(made.parent, durable)
        fence = stack.enter_context(locked(folder / f".{MODEL_INDEX}.quantkeep-lock"))
        _settle(folder, durable)
        spared = spared_files(folder, files, models, absent)
        try:
            for name in sorted(files.keys() - spared):
                _write(files[name], stage / name, folder / name, durable)
            yield stage
            _write(MARK, stage / STAGED, folder / MODEL_INDEX, durable)
            for path in {folder, *(file.parent for file in _files(stage))}:
                _sync(path, durable)
            fence()
            remote.place(stage / STAGED, folder / MODEL_INDEX)
            _settle(folder, durable)
        except BaseException:
            with suppress(Exception):  # Whatever stays, the next writer clears up.
                _settle(folder, durable)
            raise
    if spared:
        warn(f"{folder} keeps its own {listing(sorted(spared))}, and not the source's.")


def spared_files(
    folder: Path,
    files: Mapping[str, bytes | Path],
    models: Collection[str],
    absent: Collection[str],
) -> set[str]:
    """Name the user's own files that stay, such as a README, and refuse to overwrite others."""
    present = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if is_one_model(present):
        raise UsageError(f"{folder} holds a model, which would hide a pipeline. Choose another.")
    parts = {*models, *(name.partition("/")[0] for name in files if _is_of_a_part(name))}
    used = {name for name in present & {*parts, *absent} if _files(folder / name)}
    conflicts = sorted(used & {*absent} if MODEL_INDEX in present else used)
    spared = set()
    for name in sorted(files.keys() - {MODEL_INDEX}):
        if name.partition("/")[0] in parts or name.partition("/")[0] not in present:
            continue
        if not is_within(folder, name) or (folder / name).is_dir():
            conflicts.append(name)
        elif (folder / name).exists() and digest_file(folder / name) != digest_file(files[name]):
            if not name.endswith(".py"):
                spared.add(name)
            elif MODEL_INDEX not in present:
                conflicts.append(name)
    if conflicts := conflicts + [name for name in parts & present if (folder / name).is_file()]:
        raise UsageError(
            f"{folder} holds {listing(dict.fromkeys(conflicts))}, which would be overwritten or "
            "taken for this pipeline's. Remove that, or choose another folder."
        )
    return spared


def _is_of_a_part(name: str) -> bool:
    return "/" in name and not belongings.is_part(name.partition("/")[0], ())


def _settle(folder: Path, durable: bool) -> None:
    """End a commit from whatever step it has reached, or drop a stage that was not committed."""
    index, stage = folder / MODEL_INDEX, folder / STAGE
    if not remote.is_remote(stage) and stage.is_symlink():
        stage.unlink()
    if index.is_file() and read_small(index) == MARK and (stage / MODEL_INDEX).is_file():
        _sync(folder, durable)
        names = [_relative(file, stage) for file in _files(stage)]
        names = [name for name in names if name != MODEL_INDEX and not name.endswith(STAGED)]
        tops = {name.partition("/")[0] for name in names}
        for part in named_in(read_json(stage / MODEL_INDEX), tops).keys() & tops:
            _clear(folder / part)
        for name in names:
            if is_within(folder, name):
                _show(stage / name, folder / name, durable)
        for path in {folder, *((folder / name).parent for name in names)}:
            _sync(path, durable)
        _show(stage / MODEL_INDEX, index, durable)
        _sync(folder, durable)
    if not remote.is_remote(stage):
        shutil.rmtree(stage) if stage.is_dir() else None
        return
    remote.each(remote.remove, _files(stage), stage)


def _clear(part: Path) -> None:
    """Remove what loaders read of a component. Variants and the user's other files stay."""
    if not remote.is_remote(part) and part.is_symlink():  # What it leads to is another's.
        part.unlink()
    names = {path.name for path in part.iterdir() if path.is_file()} if part.is_dir() else set()
    heads = [name for name in known_heads() if name in names]
    heads += [name for name in belongings.TORCH_HEADS if name in names]
    doomed = [part / name for name in names if matches(name, _READ_BY_LOADERS)]
    for head in heads:
        with suppress(CorruptCheckpointError):
            shards = files_under(part / head)[1:]
            doomed += [
                x for x in shards if x.parent == part and x.suffix in (".safetensors", ".bin")
            ]
    for path in (*doomed, *(part / head for head in heads)):
        remote.remove(path)


def _show(staged: Path, path: Path, durable: bool) -> None:
    """Give a staged file its real name too, in one step."""
    _make_parent(path)
    if remote.is_remote(path):
        remote.place(staged, path)
        return
    twin = staged.with_name(STAGED)
    remote.remove(twin)
    try:
        os.link(staged, twin, follow_symlinks=False)
    except (OSError, NotImplementedError):  # The file system has no links.
        write_file(staged, Slot(twin, Access().within([staged]), durable))
    remote.place(twin, path)


def _write(content: bytes | Path, path: Path, replaces: Path, durable: bool) -> None:
    """No more readable than what it copies or replaces."""
    _make_parent(path)
    like = [replaces, *([] if isinstance(content, bytes) else [content, content.parent])]
    access = Access().within(x for x in like if not remote.is_remote(x))
    write_file(content, Slot(path, access, durable))


def _make_parent(path: Path) -> None:
    with suppress(OSError):  # Most stores have no folders. Elsewhere, writing the file tells.
        path.parent.mkdir(parents=True, exist_ok=True)


def _files(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        is_folder = path.is_dir() and (remote.is_remote(path) or not path.is_symlink())
        found += _files(path) if is_folder else [path]
    return found


def _relative(file: Path, folder: Path) -> str:
    return "/".join(file.parts[len(folder.parts) :])


def _sync(folder: Path, durable: bool) -> None:
    if durable and not remote.is_remote(folder):
        system.sync_folder(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
