"""A diffusers pipeline's folder: an index, and a subfolder for each of its components."""

import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from quantkeep.container import belongings, remote
from quantkeep.container.files import changed_error
from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.layout import known_heads, other_heads, read_index
from quantkeep.container.side_files import WEIGHTS, matches
from quantkeep.container.small_files import parse_json, read_small
from quantkeep.container.swap import CONFIG, read_json
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    QuantkeepError,
    listing,
    warn,
)

_Result = TypeVar("_Result")

MODEL_INDEX = "model_index.json"
STAGE = ".quantkeep-pipeline"
MARK = f"A save is under way or was interrupted. The new pipeline is whole in {STAGE}.\n".encode()
"""Stands in the index's place during a commit. It is not JSON, so other tools raise."""

_NO_MODEL = re.compile(r"Tokenizer(Fast)?$|Scheduler|Processor|Extractor")
_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\w+)?")
_DELICATE = re.compile(
    r"(^|_)(vae|vq\w*|movq|vocoder|safety_checker|watermarker)(_|$)|Autoencoder|VQModel|VAE"
)


@dataclass(frozen=True)
class Component:
    name: str
    library: str
    class_name: str
    path: Path
    is_model: bool


@dataclass(frozen=True)
class Pipeline:
    path: Path
    home: Path
    """Where its files are read: ``path``, or the stage of a commit that has not ended."""
    index: dict[str, Any]
    components: dict[str, Component]
    absent: tuple[str, ...]
    """What the index names and the folder lacks, as after a partial download."""
    version: object

    @property
    def models(self) -> dict[str, Component]:
        return {name: part for name, part in self.components.items() if part.is_model}

    def each(self, work: Callable[[Component], _Result]) -> dict[str, _Result]:
        """Do something with every model. All of them are of one save, or this raises."""
        results = {}
        for name, model in self.models.items():
            try:
                with naming(model.path):
                    results[name] = work(model)
            except QuantkeepError:
                self.require_unchanged()
                raise
        self.require_unchanged()
        return results

    def require_unchanged(self) -> None:
        with remote.reporting("read", self.path):
            if _version(self.path / MODEL_INDEX) != self.version:
                raise changed_error(self.path)

    def require_whole(self) -> None:
        if self.absent:
            raise CheckpointNotFoundError(f"{self._lack()}. {DAMAGE_REMEDY}.")

    def warn_of_absent(self) -> None:
        if self.absent:
            warn(f"{self._lack()}. Only the rest is handled.")

    def _lack(self) -> str:
        return f"{self.path} lacks the files of {listing(self.absent)}, which {MODEL_INDEX} names"


@contextmanager
def naming(model: object) -> Iterator[None]:
    """Layers have the same names in several models, so an error says which model it is about."""
    try:
        yield
    except QuantkeepError as error:
        if (name := str(QuantkeepError(str(model)))) not in str(error):  # URLs are masked there.
            error.args = (f"{name}: {error}",)
            if isinstance(error, ImportError):
                error.msg = error.args[0]
        raise


def is_denoiser(name: str) -> bool:
    return _DENOISER.fullmatch(name) is not None


def is_delicate(name: str, class_name: str) -> bool:
    """Small models whose error goes straight into the picture, the sound or a threshold."""
    return any(map(_DELICATE.search, (name, class_name)))


def numbered(name: str) -> Iterator[str]:
    """The folders of the nets in a ``MultiControlNetModel``."""
    return (f"{name}_{at}" if at else name for at in itertools.count())


def is_pipeline(names: Collection[str]) -> bool:
    """By the files at the top. The oldest pipelines have their one model there, and open as it."""
    return MODEL_INDEX in names and not is_one_model(names)


def is_one_model(names: Collection[str]) -> bool:
    heads = (*known_heads(), *belongings.TORCH_HEADS)
    return CONFIG in names and any(name in names for name in heads)


def named_in(index: Mapping[str, Any], folders: Collection[str]) -> dict[str, tuple[str, str]]:
    """The library and the class of each component. A name is an argument's, and so a safe path."""
    found = {}
    for name, value in index.items():
        match value:
            case [str(library), str(class_name)] if name.isidentifier() and name[0] != "_":
                found[name] = library, class_name
                if class_name.startswith("MultiControlNet"):
                    more = itertools.takewhile(folders.__contains__, numbered(name))
                    found |= dict.fromkeys(more, (library, class_name))
    return found


def find_pipeline(path: Path) -> Pipeline | None:
    """Return ``None`` for any other checkpoint."""
    with remote.reporting("read", path):
        if path.name == MODEL_INDEX:
            path = path.parent
        elif path.suffix.lower() in (".safetensors", ".gguf") and not path.is_dir():
            return None
        if not (path / MODEL_INDEX).is_file() or not is_pipeline(_names(path)):
            return None
        version, home, data = _version(path / MODEL_INDEX), path, read_small(path / MODEL_INDEX)
        if data == MARK:
            data = read_small((home := path / STAGE) / MODEL_INDEX)
        if not isinstance(index := parse_json(data, path / MODEL_INDEX), dict):
            raise CorruptCheckpointError(f"{path / MODEL_INDEX} is no object. {DAMAGE_REMEDY}.")
        components, absent = {}, []
        for name, (library, class_name) in named_in(index, _names(home)).items():
            files = _names(home / name)
            is_model = any(matches(file, WEIGHTS) for file in files)
            if is_model or (files and (CONFIG not in files or _NO_MODEL.search(class_name))):
                components[name] = Component(name, library, class_name, home / name, is_model)
            else:
                absent.append(name)
    pipeline = Pipeline(path, home, index, components, tuple(absent), version)
    if not pipeline.models:
        raise CheckpointNotFoundError(
            f"{path} holds no checkpoint: its {MODEL_INDEX} names no subfolder that has weights."
        )
    return pipeline


def _names(folder: Path) -> set[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return {path.name for path in entries if not path.name.startswith(".")}


def _version(index: Path) -> object:
    if remote.is_remote(index):
        return remote.version_of(index)
    status = index.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def head_among(names: Collection[str]) -> str | None:
    """The file that a reader opens in a model's folder, unless several could be meant."""
    usual = [name for name in known_heads() if name in names]
    found = usual[:1] or belongings.torch_heads(names) or other_heads(names)
    return found[0] if len(found) == 1 else None


def files_under(head: Path) -> list[Path]:
    """A head, and the shards that it names."""
    shards = set(read_index(head).weight_map.values()) if head.suffix.lower() == ".json" else ()
    return [head, *(head.parent / name for name in sorted(shards))]


def files_to_fetch(
    tree: Collection[str], fetch: Callable[[str], Path], everything: bool, every_model: bool
) -> tuple[list[str], list[str]]:
    """Choose the small files and the weights from a repository, which often has them many times."""
    held: dict[str, list[str]] = {}
    for folder, base in map(posixpath.split, tree):
        held.setdefault(folder, []).append(base)
    names = named_in(read_json(fetch(MODEL_INDEX)), held)
    belong = belongings.among(tree)
    small = [
        name
        for name in belong
        if not matches(name, WEIGHTS) and (everything or name.partition("/")[0] in names)
    ]
    weights = [
        name for name in belong if everything and every_model and "/" not in name and is_lora(name)
    ]
    for name in (name for name in names if every_model or is_denoiser(name)):
        if head := head_among(held.get(name, [])):
            weights.append(f"{name}/{head}")
            if head.endswith(".json"):
                shards = read_index(fetch(weights[-1])).weight_map.values()
                weights += [f"{name}/{shard}" for shard in sorted(set(shards))]
        else:  # Several could be meant, and the reader names them.
            weights += [f"{name}/{x}" for x in other_heads(held.get(name, []))]
    return [MODEL_INDEX, *small], weights


def is_lora(name: str) -> bool:
    """Any other weights at the top of a pipeline are its models once more, for other tools."""
    return "lora" in name.lower() and matches(name, WEIGHTS)


def verify_settings(pipeline: Pipeline) -> None:
    """Raise for what would stop a loader, outside the models."""
    if pipeline.home != pipeline.path:
        raise CorruptCheckpointError(
            f"{pipeline.path / MODEL_INDEX} is the marker of a save that is under way or was "
            "interrupted. quantkeep can load the pipeline, but no other tool. Save or convert it "
            "again."
        )
    pipeline.require_whole()
    with remote.reporting("read", pipeline.path):
        for part in pipeline.components.values():
            if part.is_model and not read_json(part.path / CONFIG) and part.library == "diffusers":
                raise CheckpointNotFoundError(f"{part.path / CONFIG} is missing. {DAMAGE_REMEDY}.")
            for name in () if part.is_model else sorted(_names(part.path)):
                if name.endswith(".json"):
                    parse_json(read_small(part.path / name), part.path / name)
