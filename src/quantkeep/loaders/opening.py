"""Opening any checkpoint. Torch is imported only for one that has a file of ``torch.save``."""

from dataclasses import replace
from pathlib import Path

from quantkeep.container.layout import TORCH_HEADS, known_heads, read_index
from quantkeep.container.reader import Checkpoint
from quantkeep.container.remote import reporting
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.formats.detect import is_gguf, open_any
from quantkeep.formats.protocol import StoredFiles

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def open_stored(path: Path) -> Checkpoint:
    """Open safetensors, a GGUF or a pickled state dict, without describing its layers yet."""
    checkpoint = open_pickled(path) or open_any(path)
    files, state = StoredFiles(checkpoint), checkpoint.shards[0].path.parent / MODELOPT_STATE
    # An export says all that it needs to in its config, whatever was left beside it.
    if checkpoint.sealed or not files.has_side_files or files.ending("weight_scale"):
        return checkpoint
    with reporting("read", path):
        if is_gguf(path) or not state.exists():
            return checkpoint
        from quantkeep.loaders.torch_files import read_settings

        pickled = {**checkpoint.pickled, MODELOPT_STATE: read_settings(state)}
    return replace(checkpoint, pickled=pickled)


def open_pickled(path: Path) -> Checkpoint | None:
    """Return ``None`` where ``path`` stands for no files of ``torch.save``."""
    with reporting("read", path):
        if not (files := _torch_files(path)):
            return None
        from quantkeep.loaders.torch_files import open_torch_files

        return open_torch_files(path, files)


def _torch_files(path: Path) -> list[Path]:
    """Safetensors beside them come first."""
    head = path
    if path.is_dir():
        heads = (path / name for name in (*known_heads(), *TORCH_HEADS))
        head = next((head for head in heads if head.exists()), path / "none")
    if head.name.endswith(".bin.index.json") and head.exists():
        return [head.parent / name for name in sorted(set(read_index(head).weight_map.values()))]
    return [head] if head.suffix.lower() in _SUFFIXES and not is_gguf(head) else []
