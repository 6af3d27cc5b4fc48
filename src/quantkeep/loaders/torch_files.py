"""Reading ``.pt`` and ``.bin`` state dicts, and only ever through ``weights_only``."""

import errno
import io
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantkeep.container.layout import known_heads, read_index
from quantkeep.container.remote import is_remote
from quantkeep.container.swap import read_json
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedError,
    UntrustedError,
    listing,
    unforeseen,
)
from quantkeep.formats.detect import foreign_config, is_gguf
from quantkeep.formats.protocol import quantization_of
from quantkeep.models.source import from_state
from quantkeep.weights.scales import check_scales
from quantkeep.weights.source import Source, refuse_loose
from quantkeep.weights.weight import Weight

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_HEADS = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
_DAMAGE = re.compile(r"PytorchStreamReader|enforce fail|[Cc]orrupt|wrong byte|EOF|unpack requires")
"""Torch's own checks of a file have no class of error, so only their words tell them."""


def torch_files(path: Path) -> list[Path]:
    """Return the pickled files that ``path`` stands for. Safetensors beside them come first."""
    if not path.is_dir():
        return [path] if path.suffix in _SUFFIXES and not is_gguf(path) else []
    if not any((path / name).exists() for name in known_heads()):
        for name in _HEADS:
            if (path / name).exists():
                return [path / name]
            if (index := path / f"{name}.index.json").exists():
                return [
                    path / shard for shard in sorted(set(read_index(index).weight_map.values()))
                ]
    return []


def read_torch_files(files: list[Path]) -> Source:
    state: dict[str, Any] = {}
    for file in files:
        shard = _load(file)
        if repeated := state.keys() & shard.keys():
            raise CorruptCheckpointError(f"{file} repeats {listing(sorted(repeated))}.")
        state |= shard
    described = files[0].name.startswith(("pytorch_model", "diffusion_pytorch_model"))
    config = read_json(files[0].parent / "config.json") if described else {}
    remedy = "Load it with the tool that wrote it, and save the model with quantkeep"
    refuse_loose(state, files[0], remedy, quantized=bool(quantization_of(config)))
    source, path = from_state(state), str(files[0])
    for weight in source.stored_layers():
        check_scales(replace(weight, path=path))

    def find_weights() -> dict[str, Weight]:
        return {key: replace(weight, path=path) for key, weight in source.weights.items()}

    recorded = foreign_config(config)
    return replace(source, find_weights=find_weights, model_config=recorded, files=files)


def _load(file: Path) -> Mapping[str, Any]:
    if not file.is_file():
        raise CheckpointNotFoundError(f"{file} is missing. Check the path.")
    try:
        source = io.BytesIO(file.read_bytes()) if is_remote(file) else file
        mapped = source is file and zipfile.is_zipfile(file)
        state = torch.load(source, "cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        found = [line.strip() for line in str(error).splitlines() if "Unsupported" in line]
        raise UntrustedError(
            f"{file} holds more than tensors and plain data, and is never fully unpickled. If you "
            f"trust it, load it yourself and save it with quantkeep. {' '.join(found)[:200]}"
        ) from None
    except Exception as error:
        # Looking for the directory of a cut archive, torch may seek to before the file's start.
        cut = isinstance(error, EOFError) or getattr(error, "errno", None) == errno.EINVAL
        if cut or _DAMAGE.search(str(error)):
            raise CorruptCheckpointError(
                f"{file} is not a readable state dict ({error})."
            ) from error
        if isinstance(error, OSError):
            raise
        raise unforeseen(f"{file} cannot be read as a state dict", error) from error
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UnsupportedError(f"{file} holds a {type(state).__name__}, not a state dict.")
    return state
