"""Which files and header entries belong to a model, and stay true of it once it is converted.

Names decide first, so that the hub is asked only for what may travel.
"""

import json
import pickletools
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkeep.container.header import Entry, read_header
from quantkeep.container.layout import SUFFIX, TORCH_SUFFIXES, known_heads, other_heads
from quantkeep.container.limits import MAX_HEADER_BYTES
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.side_files import FOUND_BY_LOADERS, MODELOPT_STATE, WEIGHTS, matches
from quantkeep.container.small_files import parse_json
from quantkeep.container.swap import CONFIG, read_json
from quantkeep.errors import CorruptCheckpointError, masked

PART_DEPTH = 2
"""How far down a part of the model is looked for, as in ``adapters/french/``."""

_TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npz")
_WHOLE_MODELS = re.compile(
    r"((diffusion_)?pytorch_|openvino_|_quantized_)?model(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.\w+"
    r"|consolidated.*|ggml-.*"
)
"""The usual names of a model's weights, with any variant and shard number."""
_TRAINING_STATE = (
    *("optimizer*.pt", "optimizer*.bin", "scheduler*.pt", "scheduler*.bin", "scaler.pt"),
    *("rng_state*.pth", "random_states*.pkl", "training_args.bin", "events.out.tfevents.*"),
)
TORCH_HEADS = tuple(
    f"{stem}.bin{index}"
    for stem in ("pytorch_model", "diffusion_pytorch_model")
    for index in ("", ".index.json")
)
_OTHER_FOLDERS = (
    *("onnx", "openvino", "coreml", "metal", "gguf", "original", "*.mlpackage"),
    *("checkpoint-*", "checkpoints", "last-checkpoint", "global_step*", "pytorch_model_fsdp*"),
    *("runs", "logs", "wandb", "mlruns", "__pycache__"),
)
"""The same weights for other runtimes, and what training leaves."""
_SIGNS_OF_A_PART = (*FOUND_BY_LOADERS, "*config.json", "*.safetensors", "*model.bin", "*.jinja")
_CARD_FOLDERS = ("assets", "figures", "images", "img", "imgs")
_OF_THE_BYTES = re.compile(r"quantkeep\..*|format|modelspec\.hash_.*|sshs_\w+_hash")
_OF_THE_LAYOUT = re.compile(r"tensor_names|_?quant(iz|_).*")


def torch_heads(names: Collection[str]) -> list[str]:
    """The files of ``torch.save`` that could head a folder's checkpoint. Safetensors come first.

    An unusual name, as AutoGPTQ gives, counts only beside a config, since any data may have one.
    """
    if any(name in names for name in known_heads()):
        return []
    if usual := [name for name in TORCH_HEADS if name in names]:
        return usual[:1]
    if other_heads(names) or not any(name.endswith("config.json") for name in names):
        return []
    no_heads = (".*", "*-of-*", MODELOPT_STATE, *_TRAINING_STATE)
    return sorted(
        name for name in names if name.endswith(TORCH_SUFFIXES) and not matches(name, no_heads)
    )


def is_passed_over(folder: str) -> bool:
    """Whether a subfolder of this name is no part of a model, whatever it holds."""
    return matches(folder, (".*", *_OTHER_FOLDERS))


def is_part(folder: str, files: Iterable[str]) -> bool:
    """Anything may lie below a model's folder, a data set too, so only a sign lets it travel."""
    return folder.lower() in _CARD_FOLDERS or any(matches(f, _SIGNS_OF_A_PART) for f in files)


def may_travel(name: str) -> bool:
    """Judge a file beside the weights, or in a part of the model, by its relative name."""
    *folders, base = name.lower().split("/")
    if any(map(is_passed_over, folders)) or matches(base, (".*", *_TRAINING_STATE)):
        return False
    if folders or not matches(base, WEIGHTS):
        return True
    tensors = re.sub(r"\.index(\.\w+)?\.json$", "", base)
    return matches(tensors, _TENSOR_FILES) and not _WHOLE_MODELS.fullmatch(tensors)


def among(names: Collection[str]) -> list[str]:
    """Choose from a whole listing of relative names."""
    held: dict[str, list[str]] = {}
    for folder, base in map(posixpath.split, names):
        held.setdefault(folder, []).append(base)
    parts = tuple(
        f"{folder}/"
        for folder, files in held.items()
        if folder.count("/") < PART_DEPTH and is_part(posixpath.basename(folder), files)
    )
    return [n for n in names if may_travel(n) and ("/" not in n or n.startswith(parts))]


def entries_of(file: Path) -> Mapping[str, Entry]:
    """The tensors of a safetensors file, or none for any other."""
    if file.suffix.lower() == SUFFIX:
        with suppress(CorruptCheckpointError), file.open("rb") as stream:
            return read_header(stream, file.stat().st_size, str(file)).entries
    return {}


def modules_of(keys: Iterable[str]) -> set[str]:
    """What a quantized copy has in common with the float one."""
    return {re.sub(r"\.weight\..*", ".weight", key).rpartition(".")[0] or key for key in keys}


def repeats(file: Path, modules: set[str]) -> bool:
    """Whether most of a file's tensors are of these modules. Nothing is unpickled to tell."""
    if not matches(file.name, _TENSOR_FILES):
        return False
    if file.suffix.lower() != SUFFIX:
        with file.open("rb") as stream:
            if not stream.read(2).startswith((b"PK", b"\x80")):
                return True  # No archive and no pickle, so these are another runtime's weights.
    own = modules_of(entries_of(file) or _pickled_keys(file))
    return 2 * len(own & modules) > len(own)


def _pickled_keys(file: Path) -> list[str]:
    with (
        suppress(zipfile.BadZipFile, ValueError, StopIteration),
        file.open("rb") as stream,
        zipfile.ZipFile(stream) as archive,
        archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as pickled,
    ):
        steps = pickletools.genops(pickled.read(MAX_HEADER_BYTES))
        return [text for _, text, _ in steps if str(text).endswith((".weight", ".bias"))]  # type: ignore[misc]
    return []


def has_same_model(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether a subfolder has the source's config, as an earlier conversion's result does."""
    with suppress(CorruptCheckpointError):
        return bool(config) and _outline(read_json(folder / CONFIG)) == _outline(config)
    return False


def _outline(config: Mapping[str, Any]) -> dict[str, Any]:
    sizes = re.compile(r"model_type|_class_name|text_config|.*(hidden_size|layers?|d_model|n_embd)")
    return {
        key: _outline(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if sizes.fullmatch(key)
    }


def header_metadata(headers: Iterable[Mapping[str, str]], keeps_layout: bool) -> dict[str, str]:
    """Take what the shards agree on, but for what describes the old bytes or names local paths."""
    found: dict[str, set[str]] = {}
    for key, text in (item for header in headers for item in header.items()):
        of_layout = _OF_THE_LAYOUT.fullmatch(key) or '"_tensor_data_names"' in text
        is_stale = of_layout or text == '{"_type": "Tensor"}'  # Torchao lists plain tensors too.
        if not _OF_THE_BYTES.fullmatch(key) and (keeps_layout or not is_stale):
            found.setdefault(key, set()).add(text)
    agreed = {key: texts.pop() for key, texts in sorted(found.items()) if len(texts) == 1}
    plain = without_local_paths({key: _parsed(text) for key, text in agreed.items()})
    return {key: _as_text(value, agreed[key]) for key, value in plain.items()}


def _parsed(text: str) -> Any:
    """Trainers keep their settings as JSON in one entry."""
    with suppress(CorruptCheckpointError):
        return parse_json(text.encode(), "") if text.startswith(("{", "[")) else text
    return text


def _as_text(value: Any, original: str) -> str:
    if isinstance(value, str):
        return masked(value)
    return original if value == _parsed(original) else json.dumps(value)
