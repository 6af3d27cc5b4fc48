"""What a conversion may do with its source: never write over it, and copy only what is its own."""

import os
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from quantkeep.container import belongings, remote
from quantkeep.container.layout import is_single_file, known_heads
from quantkeep.container.side_files import is_model_config, matches, recorded_files
from quantkeep.container.swap import CONFIG, STAGED, pending_swap, read_json
from quantkeep.errors import (
    CorruptCheckpointError,
    UntrustedError,
    UsageError,
    listing,
    warn,
)

_MOST_LINKS = 40


def require_apart(source: Path, weights: Sequence[Path], dst: Path) -> None:
    """Refuse a destination that would replace or hide the source, however the two are spelled."""
    files = {hop for file in weights for hop in _hops(file)}
    folder, homes = dst, {file.parent for file in files}
    if is_single_file(dst):
        folder, name = dst.parent, dst.name.lower()
        homes = {file.parent for file in files if file.name.lower() == name}
        if source not in weights and name in known_heads():  # It would hide an index.
            homes.add(weights[0].parent)
    if any(_is_same_folder(home, folder, files) for home in homes):
        raise UsageError(f"{dst} is where the source is. Choose another destination.")
    root, reals = f"{_real(dst).as_posix()}/", (_real(file).as_posix() for file in files)
    names = {real.removeprefix(root) for real in reals if real.startswith(root)}
    if names and not names.isdisjoint(recorded_files(dst)):
        raise UsageError(
            f"{source} is a part of the checkpoint in {dst}, and would go with it. Choose another "
            "destination."
        )


def _hops(file: Path) -> Iterator[Path]:
    """Yield a file, and each place that its links lead through."""
    for _ in range(_MOST_LINKS):
        yield file
        if remote.is_remote(file) or not file.is_symlink():
            return
        file = file.parent.resolve() / file.readlink()


def _is_same_folder(home: Path, folder: Path, files: set[Path]) -> bool:
    if not (remote.is_remote(home) or remote.is_remote(folder)):
        return folder.exists() and os.path.samefile(home, folder)
    file = next(file for file in files if file.parent == home)
    twin = folder / file.name
    if not (twin.exists() and twin.stat().st_size == file.stat().st_size):
        return False
    if str(home) == str(folder):
        return True
    # A store has several protocols, hosts and mounts. Only a file that shows in both tells.
    probe = folder / f".{secrets.token_hex(8)}{STAGED}"
    probe.write_bytes(b"probe")
    try:
        return (home / probe.name).exists()
    finally:
        with suppress(Exception):
            remote.remove(probe)


@dataclass
class Luggage:
    """What lies beside a source's weights, by relative name. A subfolder's name ends in a slash."""

    files: dict[str, Path] = field(default_factory=dict)
    """These go into the result as they are."""
    left_out: list[str] = field(default_factory=list)
    """Other copies of the weights, training state, and whatever was warned of."""


def travelling(
    source: Path,
    weights: Sequence[Path],
    keys: Iterable[str],
    dst: Path,
    stale: Sequence[str],
    apart: Container[str] = (),
) -> Luggage:
    """Sort a source's files. ``keys`` are its tensors, and ``stale`` what the result replaces.

    The subfolders that are ``apart`` are the caller's to sort.
    """
    config = weights[0].parent / CONFIG
    if not source.is_dir() and not weights[0].name.startswith(("model", "diffusion", "pytorch")):
        return Luggage()
    if not (_is_own(config, config.parent, weights) or is_model_config(read_json(config))):
        raise UntrustedError(
            f"{config} is a link to a file outside its folder, which is no model's config. "
            "Remove the link."
        )
    if not source.is_dir():
        return Luggage()
    if pending_swap(source):
        raise CorruptCheckpointError(
            f"A save to {source} is under way or was interrupted, so its files may be those of two "
            "models. `quantkeep verify` says how to mend it."
        )
    walk = _Walk(source, weights, belongings.modules_of(keys), dst, stale, apart)
    walk.visit(source, "", True, ())
    if walk.outside:
        warn(
            f"{listing(walk.outside)} in {source} lead outside it, and are left out. To take such "
            "a file along, put a copy in the place of its link."
        )
    if walk.unknown:
        warn(
            f"{listing(walk.unknown)} in {source} hold no config, weights or tokenizer, and are "
            "left out in case they are private. Copy what the result needs."
        )
    return Luggage(walk.files, sorted([*walk.replaced, *walk.outside, *walk.unknown]))


@dataclass
class _Walk:
    source: Path
    weights: Sequence[Path]
    modules: set[str]
    dst: Path
    stale: Sequence[str]
    apart: Container[str]
    files: dict[str, Path] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    @cached_property
    def _converted(self) -> set[Path]:
        return {*self.weights, *(self.source / name for name in known_heads())}

    def visit(self, folder: Path, prefix: str, belongs: bool, above: tuple[Path, ...]) -> None:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path for path in paths if path.is_file()]
        if prefix and not (belongs and prefix.count("/") > 1):
            belongs = belongings.is_part(folder.name, (file.name for file in files))
        count, unknown = len(self.files), len(self.unknown)
        # A part with a config of its own may well have the same keys, as a draft model does.
        is_model = bool(prefix) and folder / CONFIG in files
        for path in files if belongs else ():
            self._take(path, prefix + path.name, is_model)
        if belongs or prefix.count("/") < belongings.PART_DEPTH:
            for path in (p for p in paths if p.is_dir() and prefix + p.name not in self.apart):
                self._enter(path, f"{prefix}{path.name}/", belongs, (*above, _real(folder)))
        if not belongs and len(self.files) == count:
            self.unknown[unknown:] = [prefix] * bool(files or self.unknown[unknown:])
        elif not belongs:
            self.unknown += [prefix + file.name for file in files]

    def _take(self, path: Path, name: str, is_model: bool) -> None:
        if path in self._converted or path == self.dst:
            return
        if not belongings.may_travel(name) or matches(name, self.stale):
            self.replaced.append(name)
        elif name != CONFIG and not _is_own(path, self.source, self.weights):
            self.outside.append(name)
        elif not is_model and belongings.repeats(path, self.modules):
            self.replaced.append(name)
        else:
            self.files[name] = path

    def _enter(self, path: Path, prefix: str, belongs: bool, above: tuple[Path, ...]) -> None:
        if (real := _real(path)) in above or real == _real(self.dst):
            return
        if not (remote.is_remote(path) or _is_visible_in(real, above[0])):
            self.outside.append(prefix)
        elif belongings.is_passed_over(path.name):
            self.replaced.append(prefix)
        elif not remote.is_remote(path) and not os.access(path, os.R_OK | os.X_OK):
            self.unknown.append(prefix)
        elif belongings.has_same_model(path, read_json(self.source / CONFIG)):
            self.replaced.append(prefix)
        else:
            self.visit(path, prefix, belongs, above)


def own_files(folder: Path, anchors: Sequence[Path], patterns: Sequence[str]) -> dict[str, Path]:
    """Find files by their relative names, one folder deep, but for links that lead elsewhere."""
    inner = (
        path for path in folder.iterdir() if matches(f"{path.name}/*", patterns) and path.is_dir()
    )
    paths = [
        *folder.iterdir(),
        *(x for path in inner if not path.is_symlink() for x in path.iterdir()),
    ]
    named = {f"{x.parent.name}/" * (x.parent != folder) + x.name: x for x in sorted(paths)}
    return {
        name: path
        for name, path in named.items()
        if matches(name, patterns) and path.is_file() and _is_own(path, folder, anchors)
    }


def _real(path: Path) -> Path:
    return path if remote.is_remote(path) else path.resolve()


def _is_visible_in(real: Path, root: Path) -> bool:
    return real.is_relative_to(root) and not any(p[0] == "." for p in real.relative_to(root).parts)


def _is_own(file: Path, source: Path, weights: Sequence[Path]) -> bool:
    """A link may lead within the source, or to where the weights really lie, as in a cache."""
    if remote.is_remote(file) or not file.is_symlink():
        return True
    if _is_visible_in(real := file.resolve(), source.resolve()):
        return True
    homes = {hop.parent.resolve() for weight in weights for hop in _hops(weight)}
    if real.parent in homes or any(real == home / file.relative_to(source) for home in homes):
        return not real.name.startswith(".")
    # Stores that name files by their hashes spread them over folders, up to three deep.
    return bool(re.search("[0-9a-f]{30}", real.name)) and any(
        real.parent.parts[:-3] == home.parts[:-3] for home in homes
    )
