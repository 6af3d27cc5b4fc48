"""Opening any checkpoint. Torch is imported only for one that has a file of ``torch.save``."""

from pathlib import Path

from quantkeep.container.belongings import torch_heads
from quantkeep.container.layout import SUFFIX, TORCH_SUFFIXES, known_heads, read_index
from quantkeep.container.reader import Checkpoint
from quantkeep.container.remote import reporting
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.errors import UsageError, listing
from quantkeep.formats.detect import is_gguf, open_any
from quantkeep.formats.protocol import StoredFiles

_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
"""An archive, or the pickled number that the older stream begins with."""


def open_stored(path: Path, inner: bool = False) -> Checkpoint:
    """Open safetensors, a GGUF or a pickled state dict, without describing its layers yet.

    With ``inner``, the state dict in a trainer's file stands for all of it.
    """
    checkpoint = open_pickled(path, inner) or open_any(path)
    files, state = StoredFiles(checkpoint), checkpoint.shards[0].path.parent / MODELOPT_STATE
    if checkpoint.sealed or not files.has_side_files:
        return checkpoint
    with reporting("read", path):
        # An export says all that it needs to in its config, whatever was left beside it.
        if not state.exists() or is_gguf(checkpoint.path) or files.ending("weight_scale"):
            return checkpoint
        if files.method not in (None, "modelopt"):
            return checkpoint
        from quantkeep.loaders.modelopt_folder import with_modelopt_state

        return with_modelopt_state(checkpoint, state)


def open_pickled(path: Path, inner: bool = False) -> Checkpoint | None:
    """Return ``None`` where ``path`` stands for no files of ``torch.save``."""
    with reporting("read", path):
        if not (files := _torch_files(path)):
            return None
        from quantkeep.loaders.torch_files import open_torch_files

        return open_torch_files(path, files, inner)


def _torch_files(path: Path) -> list[Path]:
    head = path
    if path.is_dir():
        if any((path / name).exists() for name in known_heads()):
            return []
        if len(heads := torch_heads({file.name for file in path.iterdir()})) > 1:
            found = listing(heads)
            raise UsageError(f"{path} holds several checkpoints ({found}). Give the path of one.")
        if not heads:
            return []
        head = path / heads[0]
    if head.name.endswith(".bin.index.json") and head.exists():
        return [head.parent / name for name in sorted(set(read_index(head).weight_map.values()))]
    return [head] if _is_pickled(head) else []


def _is_pickled(file: Path) -> bool:
    """By its first bytes, since names such as ``.pth.tar`` abound. A damaged one has its name."""
    if file.suffix.lower() in (SUFFIX, ".json", ".gguf") or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(9)
    if start.startswith(b"GGUF") or start[8:] == b"{":
        return False
    return start.startswith(_SIGNATURES) or file.suffix.lower() in TORCH_SUFFIXES
