"""The files beside the weights: which a save may replace or remove, and whether they are whole."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.layout import is_inside, known_heads, read_index
from quantkeep.container.manifest import Manifest
from quantkeep.container.reader import Checkpoint, open_checkpoint
from quantkeep.container.small_files import parse_json, read_small, require_regular
from quantkeep.container.swap import CONFIG, digest_file, is_within, parse_marker, read_json
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    QuantkeepError,
    UsageError,
    listing,
)

GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_STATE = "modelopt_state.pth"
WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.ggml", "*.npz", "*.ot"),
    *("*.h5", "*.keras", "*.msgpack", "*.tflite", "*.pb", "*.mlmodel", "*.nemo", "*.pdparams"),
    *("*.onnx", "*.onnx_data", "*.onnx.data", "*.index.json", "*.index.*.json", "*.ckpt.*"),
)
"""In any format, with their indexes."""
QUANTIZATION_FILES = (
    *("hf_quant_config.json", "quantize_config.json", "quantization_config.json"),
    *("quantization_map.json", "quanto_qmap.json", "quant_config.json", MODELOPT_STATE),
)
FOUND_BY_LOADERS = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "*processor_config.json"),
    GENERATION_CONFIG,
)
"""What loaders use just because it lies in the folder."""
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("tokenization_*.py", "chat_template.*", "additional_chat_templates/*"),
)
_PART_OF_A_MODEL = (*FOUND_BY_LOADERS, *WEIGHTS, "*.json", "*.py", "*.jinja")
_MODEL_KEYS = ("model_type", "architectures", "_class_name", "quantization_config")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(matches(name, _VOCABULARIES) for name in names)


def is_model_config(config: Mapping[str, Any]) -> bool:
    return not config or any(key in config for key in _MODEL_KEYS)


@dataclass(frozen=True)
class SideFiles:
    """What a save puts beside its weights."""

    contents: Mapping[str, bytes | Path] = field(default_factory=dict)
    manifest: Manifest = field(default_factory=Manifest)
    """The new one, which has their digests."""


class Changes(NamedTuple):
    written: list[str]
    retired: dict[str, str]
    """With their digests."""
    spared: list[str]
    """The user's own files, which stay in the place of the source's."""


@dataclass(frozen=True)
class _Folder:
    """What is there. The old checkpoint is opened only if a decision depends on it."""

    path: Path
    heads: tuple[str, ...]

    @cached_property
    def has_checkpoint(self) -> bool:
        return any((self.path / name).exists() for name in (*self.heads, *known_heads()))

    @cached_property
    def manifest(self) -> Manifest:
        try:
            head = next(self.path / name for name in self.heads if (self.path / name).exists())
            return open_checkpoint(head).manifest
        except (StopIteration, QuantkeepError):
            return Manifest()

    @cached_property
    def shards(self) -> set[str]:
        indexes = (self.path / name for name in self.heads if name.endswith(".json"))
        with suppress(FileNotFoundError, CorruptCheckpointError):
            return {name for index in indexes for name in read_index(index).weight_map.values()}
        return set()

    def has_model_config(self) -> bool:
        try:
            return (self.path / CONFIG).exists() and is_model_config(read_json(self.path / CONFIG))
        except CorruptCheckpointError:
            return self.has_checkpoint


def recorded_files(folder: Path) -> Mapping[str, str]:
    """The digest of each file that the last save put beside a folder's weights."""
    return _Folder(folder, (*known_heads(),)).manifest.files


def plan_changes(folder: Path, heads: tuple[str, ...], new: SideFiles) -> Changes:
    """Refuse to overwrite the user's files, and to leave another model's beside these weights."""
    changes, conflicts = Changes([], {}, []), []
    if not (new.contents or new.manifest.converted):
        return changes
    old = _Folder(folder, heads)
    entries = folder.iterdir() if folder.is_dir() else ()
    present = {path.name for path in entries}
    # An earlier save's template or merges would be taken for those of a new tokenizer.
    following = (GENERATION_CONFIG, *(TOKENIZER_FILES if has_vocabulary(new.contents) else ()))
    if new.manifest.converted or following[1:]:
        present |= {name for name in old.manifest.files if is_within(folder, name)}
    for name in new.contents:
        digest, path = new.manifest.files[name], folder / name
        if (found := digest_file(path) if path.is_file() else None) == digest:
            continue
        if not is_within(folder, name):
            conflicts.append(name.partition("/")[0])
        elif not path.exists() or (found and _is_replaceable(name, found, old)):
            changes.written.append(name)
        elif name != CONFIG and (
            old.manifest.files.get(name) == digest or not matches(path.name, _PART_OF_A_MODEL)
        ):
            changes.spared.append(name)  # An edit of this very file, or such a thing as a README.
        else:
            conflicts.append(name)
    for name in sorted(present - new.contents.keys()):
        follows_weights = new.manifest.converted or matches(name, following)
        if name.startswith(".") or name == CONFIG or not follows_weights:
            continue
        is_settings = name in QUANTIZATION_FILES and old.has_checkpoint
        if (is_settings or name in old.manifest.files) and (folder / name).is_file():
            found = digest_file(folder / name)
            if is_settings or found == old.manifest.files[name]:
                changes.retired[name] = found
                continue
        is_found = matches(name, FOUND_BY_LOADERS) and (folder / name).exists()
        if is_found and _is_another_model(old.manifest, new.manifest):
            conflicts.append(name)
    if conflicts:
        raise UsageError(
            f"{folder} holds {listing(dict.fromkeys(conflicts))}, which quantkeep did not write "
            "and which would be overwritten or taken for this model's. Remove that, or choose "
            "another folder."
        )
    return changes


def _is_replaceable(name: str, digest: str, old: _Folder) -> bool:
    if name in (CONFIG, GENERATION_CONFIG) and old.has_model_config():
        return True
    if name == GENERATION_CONFIG and old.has_checkpoint:
        return True
    return old.manifest.files.get(name) == digest or name in old.shards


def _is_another_model(old: Manifest, new: Manifest) -> bool:
    """A script may add a tokenizer to its result, and convert over it the next time it runs."""
    if not new.converted:
        return False
    kinds = [m.model_config and (m.model_config.class_name, _shape_of(m)) for m in (old, new)]
    return not old.converted or kinds[0] != kinds[1]


def _shape_of(manifest: Manifest) -> dict[str, Any]:
    config = manifest.model_config.config if manifest.model_config else {}
    return {key: value for key, value in config.items() if type(value) is int}


def verify_side_files(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Raise for a file of the save that is missing or unparsable, and name those that differ."""
    edited = []
    for name, digest in checkpoint.manifest.files.items():
        if not is_inside(name):
            raise checkpoint.corrupt(f"its manifest lists {name!r}, which is not in its folder")
        require_regular(path := checkpoint.path / name)
        if not path.exists():
            raise CheckpointNotFoundError(
                f"{path} was saved with the weights, and is missing. {DAMAGE_REMEDY}."
            )
        if digest_file(path) != digest:
            _require_usable(path)
            edited.append(name)
    return tuple(edited)


def _require_usable(path: Path) -> None:
    emptied = not path.stat().st_size
    if path.suffix.lower() == ".json" and not emptied:
        if swap := parse_marker(data := read_small(path)):
            config = swap.config_in_force(path.parent)
            raise CorruptCheckpointError(
                f"{path} is the marker of a save that is under way or was interrupted. quantkeep "
                "can load the checkpoint, but no other tool. Save or convert it again"
                + (f", or rename {config} to {CONFIG}." if config and len(swap.staged) < 3 else ".")
            )
        emptied = not parse_json(data, path)
    if emptied:
        raise CorruptCheckpointError(f"{path} has been emptied since the save. {DAMAGE_REMEDY}.")
