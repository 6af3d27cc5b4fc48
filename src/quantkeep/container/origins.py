"""What a conversion may do with its source: never write over it, and copy only what is its own."""

import os
import re
import secrets
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quantkeep.container import remote
from quantkeep.container.layout import is_single_file, known_heads
from quantkeep.container.side_files import QUANTIZATION_FILES, WEIGHTS, is_model_config, matches
from quantkeep.container.swap import CONFIG, STAGED, pending_swap, read_json
from quantkeep.errors import (
    CorruptCheckpointError,
    QuantkeepWarning,
    UntrustedError,
    UsageError,
    listing,
)

_OF_THE_OLD_LAYOUT = (*QUANTIZATION_FILES, "adapter_config.json", "recipe.yaml")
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


def travelling(source: Path, weights: Sequence[Path], keeps_layout: bool) -> dict[str, Path]:
    """Return the files beside the weights that go into the result as they are."""
    config = weights[0].parent / CONFIG
    if not source.is_dir() and not weights[0].name.startswith(("model", "diffusion", "pytorch")):
        return {}
    if not (_is_own(config, config.parent, weights) or is_model_config(read_json(config))):
        raise UntrustedError(
            f"{config} is a link to a file outside its folder, which is no model's config. "
            "Remove the link."
        )
    if not source.is_dir():
        return {}
    if pending_swap(source):
        raise CorruptCheckpointError(
            f"A save to {source} is under way or was interrupted, so its files may be those of two "
            "models. `quantkeep verify` says how to mend it."
        )
    skipped = (".*", *WEIGHTS, *(() if keeps_layout else _OF_THE_OLD_LAYOUT))
    found = [f for f in sorted(source.iterdir()) if not matches(f.name, skipped) and f.is_file()]
    own = {f.name: f for f in found if f.name == CONFIG or _is_own(f, source, weights)}
    if outside := [file.name for file in found if file.name not in own]:
        warnings.warn(
            f"{listing(outside)} in {source} lead outside it, and are left out. To take such a "
            "file along, put a copy in the place of its link.",
            QuantkeepWarning,
            stacklevel=4,
        )
    return own


def _is_own(file: Path, source: Path, weights: Sequence[Path]) -> bool:
    """A link may lead within the source, or to where the weights really lie, as in a cache."""
    if remote.is_remote(file) or not file.is_symlink():
        return True
    real, root = file.resolve(), source.resolve()
    if real.is_relative_to(root) and not any(p[0] == "." for p in real.relative_to(root).parts):
        return True
    homes = {hop.parent.resolve() for weight in weights for hop in _hops(weight)}
    if real.parent in homes:
        return not real.name.startswith(".")
    # Stores that name files by their hashes spread them over folders, up to three deep.
    return bool(re.search("[0-9a-f]{30}", real.name)) and any(
        real.parent.parts[:-3] == home.parts[:-3] for home in homes
    )
