"""A checkpoint that is being written: where it will go, and its files before the commit."""

import itertools
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from quantkeep.container import remote, system
from quantkeep.container.layout import STEMS, SUFFIX, Names, encode_index, read_index
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.reuse import write_shards
from quantkeep.container.side_files import SideFiles
from quantkeep.container.swap import (
    STAGED,
)
from quantkeep.container.system import Access
from quantkeep.container.writer import ShardPlan, Slot, Written, write_file, write_shard
from quantkeep.errors import (
    CorruptCheckpointError,
    UnsupportedError,
    UsageError,
)
from quantkeep.progress import Advance

_FOLDER_HEADS = re.compile(rf"({'|'.join(STEMS)})(\.\w+)?{re.escape(SUFFIX)}", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """Where a checkpoint goes."""

    folder: Path
    single: str
    names: Names | None
    """``None`` for a path that names one file, which leaves any index beside it alone."""
    durable: bool
    access: Access = field(default_factory=Access)
    """The most that the weights may allow."""

    @property
    def index(self) -> str | None:
        return self.names.index if self.names else None

    @property
    def heads(self) -> tuple[str, ...]:
        return (self.single, self.names.index) if self.names else (self.single,)

    @property
    def shares_folder(self) -> bool:
        """A folder's variants have one config, so they have one lock and one journal too."""
        return self.names is not None or _FOLDER_HEADS.fullmatch(self.single) is not None

    def own(self, role: str) -> Path:
        owner = Names().single if self.shares_folder else _short(self.single.lower())
        return self.folder / f".{owner}.quantkeep-{role}"

    def sync(self, subfolder: Path | None = None) -> None:
        if self.durable and not remote.is_remote(self.folder):
            system.sync_folder(subfolder or self.folder)


def _short(name: str) -> str:
    """A name may be as long as the file system allows, which leaves no room to add to it."""
    return xxh3_64_hexdigest(os.fsencode(name))


class Draft:
    """A save that is being written. Its shards go to ``slots``, and then ``seal`` ends it."""

    def __init__(self, target: Target, count: int, side: SideFiles) -> None:
        self.target, self.side = target, side
        self._tag = secrets.token_hex(8) if remote.is_remote(target.folder) else ""
        self.head = target.index if count > 1 and target.index else target.single
        old = [target.single, *indexed_files(target.folder, target.index)]
        self.access = self._within(target.access, [target.folder / name for name in old])
        self.upload: Any = None
        """The head, where a store holds it back until the commit."""
        if count > 1:
            self.slots = [self.slot(name) for name in _unused_names(target, count, old)]
        elif remote.can_hold_back(target.folder):
            self.slots = [self.slot(self.head)._replace(publish=self._hold_back)]
        else:
            self.slots = [self.slot(self.staged(self.head))]
        self.written: list[Written] = []

    def _hold_back(self, upload: Any) -> None:
        self.upload = upload

    def _within(self, access: Access, paths: Iterable[Path]) -> Access:
        return access.within(path for path in paths if not remote.is_remote(path))

    def staged(self, name: str) -> str:
        ending = name.rpartition("/")[2][-32:]
        return f".{_short(self.target.single + name + self._tag)}.{ending}{STAGED}"

    def slot(self, name: str, access: Access | None = None) -> Slot:
        return Slot(self.target.folder / name, access or self.access, self.target.durable)

    def stage(self, name: str, content: bytes | Path, replaces: str | None = None) -> str:
        """Write a file under a hidden name, no more readable than what it copies or replaces."""
        old = self.target.folder / (replaces or name)
        like = [old]
        if not isinstance(content, bytes):  # A private subfolder hides all that is in it.
            like += [content, *content.parents[: name.count("/")]]
        # A generated file with no predecessor is as private as the weights.
        start = self.access if isinstance(content, bytes) and not old.exists() else Access()
        write_file(content, self.slot(self.staged(name), self._within(start, like)))
        return self.staged(name)

    def leftovers(self) -> list[str]:
        """All that this save may make, and that must go unless the head uses it."""
        hidden = [self.head, "marker", "old-config", *self.side.contents]
        shards = [slot.path.name for slot in self.slots] if len(self.slots) > 1 else []
        return [*shards, *map(self.staged, hidden)]

    def write(
        self,
        plans: Sequence[ShardPlan],
        advance: Advance = lambda count: None,
        rest: Sequence[tuple[Written, dict[str, int]]] = (),
    ) -> None:
        """Write the first shards, and the index. ``rest`` has the sizes of what others wrote."""
        own = list(zip(plans[1:], self.slots[1:], strict=False))
        others = write_shards(own, advance) + [w for w, _ in rest]
        checksums = "".join(written.checksum for written in others)
        self.written = [write_shard(plans[0], self.slots[0], advance, checksums), *others]
        if len(self.slots) > 1:
            held = [[blob.key for blob in plan.blobs] for plan in plans] + [[*k] for _, k in rest]
            names = [slot.path.name for slot in self.slots]
            files = {key: name for keys, name in zip(held, names, strict=True) for key in keys}
            total = sum(plan.size - plan.header_size for plan in plans)
            total += sum(sum(sizes.values()) for _, sizes in rest)
            index = encode_index(files, total, self.written[0].checksum)
            write_file(index, self.slot(self.staged(self.head)))


def require_few_enough(count: int) -> None:
    if count > MAX_TENSORS:
        raise UnsupportedError(f"A checkpoint holds at most {MAX_TENSORS:,} tensors or chunks.")


def target_of(path: Path, names: Names | None, durable: bool, access: Access) -> Target:
    """``names`` is ``None`` where the path is that of one file."""
    if names is None:
        return Target(path.parent, path.name, None, durable, access)
    if path.is_file():
        raise UsageError(f"{path} is a file. Save to a folder, or to a path ending in {SUFFIX}.")
    return Target(path, names.single, names, durable, access)


def indexed_files(folder: Path, index: str | None) -> list[str]:
    """The folder's index and the shards that it names."""
    if not (index and (folder / index).exists()):
        return []
    try:
        return [index, *sorted(set(read_index(folder / index).weight_map.values()))]
    except (CorruptCheckpointError, FileNotFoundError):
        return [index]


def _unused_names(target: Target, count: int, old: list[str]) -> list[str]:
    assert target.names is not None
    shards = target.names.shards
    if remote.is_remote(target.folder):  # Another writer may be uploading at this moment.
        draw, taken = secrets.SystemRandom().randrange, set(old)
        choices = (shards(count, draw(50_000), draw(60_000, 100_000)) for _ in itertools.count())
    else:
        taken = {*os.listdir(target.folder), *old}
        choices = (shards(count, skipped) for skipped in itertools.count(0, 10_000))
    return next(names for names in choices if taken.isdisjoint(names))
