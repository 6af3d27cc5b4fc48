"""Replacing the files beside the weights, which cannot all change in one step.

While they change, a *marker* stands in the place of ``config.json``. It is not JSON, so other tools
raise instead of running one save's weights under another's config. It names the old config and the
new files, so that quantkeep still reads the folder, and the next save ends the swap either way.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from xxhash import xxh3_64

from quantkeep.container import remote
from quantkeep.container.header import ALIGNMENT, checksum_of
from quantkeep.container.layout import index_stamp, is_inside
from quantkeep.container.small_files import parse_json, read_small
from quantkeep.container.writer import UNSTAMPED, pieces_of
from quantkeep.errors import CorruptCheckpointError

CONFIG = "config.json"
STAGED = ".quantkeep-new"
_MARK = b"A save is under way or was interrupted. `quantkeep verify` says how to mend this file.\n"


class Swap(msgspec.Struct, frozen=True):
    stamp: str
    """Of the new checkpoint. The swap goes forward if the folder's head has it, and else back."""
    single: str
    index: str | None
    """``None`` for a save to one file, which leaves any index beside it alone."""
    staged: dict[str, str] = {}
    """The hidden name of each new file."""
    retired: dict[str, str] = {}
    """The digest of each file to remove."""
    old_config: str | None = None

    def marker(self) -> bytes:
        return _MARK + msgspec.json.encode(self)

    def is_committed(self, folder: Path) -> bool:
        heads = (folder / name for name in (self.single, self.index) if name)
        # Files without a stamp cannot be told apart.
        return next(filter(None, map(stamp_of, heads)), None) == self.stamp != UNSTAMPED

    def config_in_force(self, folder: Path) -> str | None:
        return self.staged.get(CONFIG) if self.is_committed(folder) else self.old_config


def stamp_of(head: Path) -> object:
    """Tell one save's head from another's. This is ``None`` only where there is no such file."""
    try:
        if head.suffix.lower() == ".json":
            return index_stamp(head) or UNSTAMPED
        if remote.is_remote(head):
            opening = head.fs.cat_file(head.path, start=0, end=ALIGNMENT)  # type: ignore[attr-defined]
        else:
            with head.open("rb") as file:
                opening = file.read(ALIGNMENT)
        return checksum_of(opening) or UNSTAMPED
    except FileNotFoundError:
        return None
    except CorruptCheckpointError:
        return "damaged"


def digest_file(content: bytes | Path) -> str:
    hasher = xxh3_64()
    for piece in pieces_of(content):
        hasher.update(piece)
    return hasher.hexdigest()


def parse_marker(data: bytes) -> Swap | None:
    """A marker may come from a stranger, so it can move only staged files, within its folder."""
    if data.startswith(_MARK):
        with suppress(msgspec.MsgspecError, UnicodeError):
            swap = msgspec.json.decode(data[len(_MARK) :], type=Swap)
            hidden = [*swap.staged.values(), *filter(None, [swap.old_config])]
            heads = filter(None, [swap.single, swap.index])
            if (
                all(map(is_plain_name, [*hidden, *heads]))
                and all(map(is_inside, [*swap.staged, *swap.retired]))
                and all(name.endswith(STAGED) for name in hidden)
            ):
                return swap
    return None


def is_plain_name(name: str) -> bool:
    return is_inside(name) and Path(name).name == name


def is_within(folder: Path, name: str) -> bool:
    """Whether a file of this name would lie in the folder, or in real and visible ones below it."""
    if not is_inside(name):
        return False
    parents = [folder / parent.as_posix() for parent in PureWindowsPath(name).parents[:-1]]
    return not any(
        path.name.startswith(".")
        or (not remote.is_remote(path) and (path.is_symlink() or path.is_file()))
        for path in parents
    )


def pending_swap(folder: Path) -> Swap | None:
    with suppress(FileNotFoundError, CorruptCheckpointError):
        return parse_marker(read_small(folder / CONFIG))
    return None


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or ``{}`` if there is none. A marker leads to the config in force."""
    with remote.reporting("read", path):
        try:
            data = read_small(path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        if swap := parse_marker(data):
            if (name := swap.config_in_force(path.parent)) is None:
                return {}
            try:
                data = read_small(path.parent / name)
            except FileNotFoundError:  # The swap has ended meanwhile.
                data = read_small(path)
    if not isinstance(content := parse_json(data, path), dict):
        raise CorruptCheckpointError(f"{path} cannot be read as JSON (it is not an object).")
    return content


def settle(folder: Path, swap: Swap, sync: Callable[..., None]) -> None:
    """End a swap, from whatever step it has reached. The marker goes last."""
    committed = swap.is_committed(folder)
    # Diffusers prefers an index to a single file, so the losing save's must go before the marker.
    if swap.index and (folder / swap.single).exists():
        stamp = stamp_of(folder / swap.index)
        if stamp and (committed or stamp == swap.stamp):
            _disable(folder / swap.index)
    if committed:
        for name, staged in swap.staged.items():
            with suppress(FileNotFoundError):  # It was placed before an interruption.
                if name != CONFIG and is_within(folder, name):
                    _place_below(folder, staged, name, sync)
        for name, digest in swap.retired.items():
            path = folder / name
            if is_within(folder, name) and path.is_file() and digest_file(path) == digest:
                _disable(path)
                with suppress(OSError):  # Only an empty folder can be removed so.
                    for parent in () if remote.is_remote(path) else path.parents[: name.count("/")]:
                        parent.rmdir()
    if CONFIG in swap.staged and pending_swap(folder) == swap:
        sync()
        if (config := swap.config_in_force(folder)) and (folder / config).exists():
            remote.place(folder / config, folder / CONFIG)
        else:
            remote.remove(folder / CONFIG)
    if swap.staged:
        sync()


def _place_below(folder: Path, staged: str, name: str, sync: Callable[..., None]) -> None:
    parents = (folder / name).parents[: name.count("/")]
    if parents:
        with suppress(OSError):  # Most stores have no folders. Elsewhere, placing the file tells.
            parents[0].mkdir(parents=True, exist_ok=True)
    remote.place(folder / staged, folder / name)
    for parent in parents:
        sync(parent)


def _disable(path: Path) -> None:
    try:
        remote.remove(path)
    except Exception:
        if not remote.is_remote(path):
            raise
        path.write_bytes(b"")  # Some buckets allow no deletes.
