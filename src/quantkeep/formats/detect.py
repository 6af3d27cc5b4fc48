"""Opening any checkpoint: choosing its readers, and refusing what they leave unexplained."""

import importlib
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from quantkeep.container import remote
from quantkeep.container.layout import gguf_heads, gguf_parts, other_heads
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint, open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    QuantkeepError,
    UnsupportedError,
    UsageError,
    listing,
    unforeseen,
)
from quantkeep.formats.architecture import untied
from quantkeep.formats.checks import require_conventions, unsupported
from quantkeep.formats.loose import LOOSE_REMEDY, Stored, find_loose
from quantkeep.formats.mlx_models import as_transformers, is_mlx
from quantkeep.formats.packed_experts import with_stacks
from quantkeep.formats.protocol import Found, Shapes, StoredFiles, without_quantization

# Each module has METHODS, the values of quant_method that it answers to, and read(files). Files
# often have no config, so all are asked, and each takes only the tensors that it recognizes.
# CONVENTIONS, where there is one, has the settings about scales that it reads, with their values.
# CODE_KEYS and SCALE_KEYS, likewise, match the ends of keys that no float model has.
_READERS = (
    "mlx",
    "compressed_tensors",
    "modelopt",
    "auto_round",
    "gptq",
    "awq",
    "fp8",
    "mxfp4",
    "bitsandbytes",
    "torchao",
    "quanto",
    "hqq",
    "comfy",
    "quark",
)
_CONVENTION = re.compile(
    r"^weight_scale_(?!dtype)|(scale|zero)\w*(semantic|convention|inver|recipro|divi|swizzl|transpos)"
    r"|(inver|recipro|divi|swizzl|transpos)\w*scale"
)
"""Settings that would give the same tensors other values, whatever the method."""


def is_gguf(path: Path) -> bool:
    """By its first bytes, since Ollama's files have no suffix. A damaged one has only its name."""
    with remote.reporting("read", path):
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"


@collector_paused()
def open_any(located: Path) -> Checkpoint:
    """Open a checkpoint of any readable format, without describing its layers yet."""
    if is_gguf(located):
        from quantkeep.formats.gguf import open_gguf

        return open_gguf(located)
    try:
        checkpoint = open_checkpoint(located)
    except CheckpointNotFoundError:
        if (head := _gguf_in(located)) is None:
            raise
        return open_any(head)
    check_references(checkpoint)
    return checkpoint


def _gguf_in(folder: Path) -> Path | None:
    """A GGUF model stands for a folder that has no other."""
    with remote.reporting("read", folder):
        names = (
            [file.name for file in folder.iterdir() if file.is_file()] if folder.is_dir() else []
        )
    if other_heads(names) or not (heads := gguf_heads(names)):
        return None
    if len(heads) > 1:
        found = listing(heads)
        raise UsageError(f"{folder} holds several checkpoints ({found}). Give the path of one.")
    return folder / min(set(names).intersection(gguf_parts(heads[0])), default=heads[0])


@collector_paused()
def described(checkpoint: Checkpoint, shapes: Shapes = lambda config: {}) -> Checkpoint:
    """Give a checkpoint of bare tensors a manifest that says which of them make up which weight."""
    manifest = checkpoint.manifest
    if manifest.state is None or manifest.floats is not None or manifest.layers:
        _refuse_unread(StoredFiles(checkpoint), manifest.layers)
        return checkpoint
    files = StoredFiles(replace(checkpoint, homes=checkpoint.unchunked), shapes)
    if not is_mlx(files) and (stacked := with_stacks(files, lambda x: described(x, shapes))):
        return replace(checkpoint, manifest=stacked)
    found = _read(files)
    taken = found.taken
    entries = ((k, files.entry(k)) for k in manifest.state.keys if k in files and k not in taken)
    _refuse_unread(files, found.layers)
    left = {key: Stored(entry.dtype, entry.shape) for key, entry in entries}
    for key, cause in find_loose(left, all_readers(), bool(files.method), found.layers):
        raise files.error(key, f"{cause}. {LOOSE_REMEDY}")
    values = [key for key in manifest.state.values if key not in taken]
    if not found.layers and (checkpoint.sealed or values):
        return checkpoint
    if values and not checkpoint.sealed:
        cause = "is a value that is no tensor, beside quantized weights. Save those by themselves"
        raise unsupported(files, values[0], cause)

    # Each weight takes the place of its first part, so that the model's order is kept.
    owners = {part: key for key, layer in found.layers.items() for part in found.stored(layer)}
    floats: dict[str, str | None] = {}
    for key in manifest.state.keys:
        if key in owners:
            floats[owners[key]] = None
        elif key not in taken:
            floats[key] = key
    manifest = msgspec.structs.replace(
        manifest,
        tensors=manifest.tensors | found.views,
        layers=found.layers,
        floats=floats | dict.fromkeys(found.layers),
        calibrated=found.calibrated,
        turned=found.turned,
        model_config=foreign_config(files.config, found.layers),
    )
    if is_mlx(files):
        manifest = as_transformers(files, manifest)
    return replace(checkpoint, manifest=manifest)


def _refuse_unread(files: StoredFiles, layers: Collection[str]) -> None:
    if unread := files.checkpoint.pickled.keys() - {MODELOPT_STATE, *layers}:
        cause = "is one of torchao's, among another tool's weights. Load the model, and save that"
        raise unsupported(files, min(unread), cause)


def all_readers() -> list[ModuleType]:
    return [importlib.import_module(f"quantkeep.formats.{name}") for name in _READERS]


def _read(files: StoredFiles) -> Found:
    readers = all_readers()
    if MODELOPT_STATE in files.checkpoint.pickled:
        readers = [reader for reader in readers if "modelopt" in reader.METHODS]
    elif files.method not in (None, "quantkeep"):
        known = sorted({method for reader in readers for method in reader.METHODS})
        readers = [reader for reader in readers if files.method in reader.METHODS]
        if not readers:
            raise UnsupportedError(
                f"{files.checkpoint.path} is quantized with the unknown method {files.method!r}. "
                f"The known ones are {listing(known, 30)}."
            )
    for reader in readers:
        what = f"{files.checkpoint.path}: its {reader.__name__.rpartition('.')[2]} settings"
        try:
            found: Found = reader.read(files)
        except QuantkeepError:
            raise
        except ValueError as error:
            raise CorruptCheckpointError(f"{what} are not valid ({error}).") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise unforeseen(f"{what} cannot be read", error) from error
        if found.layers or found.used:
            conventions = getattr(reader, "CONVENTIONS", {})
            require_conventions(files, files.quantization, conventions, _CONVENTION)
            return found
    return Found()


def foreign_config(config: dict[str, Any], quantized: Collection[str] = ()) -> ModelConfig | None:
    """Describe the float model of another tool's config."""
    if not config:
        return None
    config = without_local_paths(without_quantization(config))
    if "_class_name" in config:
        return ModelConfig("diffusers", str(config["_class_name"]), config)
    if "lm_head.weight" in quantized:  # A head that was quantized is tied no longer.
        config = untied(config)
    match config:
        case {"architectures": [str(name), *_]}:
            return ModelConfig("transformers", name, config)
    return ModelConfig("transformers", "", config)
