"""Restoring a diffusers pipeline. Its index only selects among the libraries' own classes."""

import inspect
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from quantkeep.adapters.diffusers_classes import diffusers_class
from quantkeep.container import remote
from quantkeep.container.manifest import ModelConfig
from quantkeep.container.pipelines import MODEL_INDEX, Component, Pipeline, naming, numbered
from quantkeep.container.reader import Checkpoint
from quantkeep.container.small_files import read_small
from quantkeep.errors import (
    CorruptCheckpointError,
    LibraryError,
    ModelMismatchError,
    QuantkeepError,
    UnsupportedError,
    UsageError,
    listing,
)
from quantkeep.formats.detect import foreign_config
from quantkeep.formats.protocol import StoredFiles
from quantkeep.loaders.folder import restore_folder
from quantkeep.models.config import build_skeleton
from quantkeep.models.confine import confined
from quantkeep.models.pipelines import Models, components_of, gathered
from quantkeep.models.rollback import rolled_back_on_error

_PLAIN_BASES = {
    *("SchedulerMixin", "BaseGuidance", "PreTrainedTokenizerBase", "ProcessorMixin"),
    *("FeatureExtractionMixin", "ImageProcessingMixin"),
}
_REMEDY = "Build the pipeline yourself, and pass it to quantkeep.load"


def restore_pipeline(
    pipeline: Pipeline, given: Any, open_model: Callable[[Path], Checkpoint], **options: Any
) -> Any:
    """Do the work of ``load``. A ``given`` pipeline supplies skeletons, and what has no class."""
    try:
        from diffusers import DiffusionPipeline
    except ImportError as error:
        raise LibraryError(
            f"{pipeline.path} needs diffusers. Run `pip install diffusers`."
        ) from error
    own = {} if given is None else components_of(given)
    cls = type(given)
    if given is None:
        pipeline.require_whole()
        name = str(pipeline.index.get("_class_name"))
        if (cls := diffusers_class(name, DiffusionPipeline)) is None:
            raise UnsupportedError(
                f"{pipeline.path} holds a {name!r}, which is not part of the installed diffusers, "
                f"and remote code is never run. {_REMEDY}."
            )
    unknown = [name for name in pipeline.components if not _takes(cls, name, pipeline)]
    if unknown and given is not None and options["strict"]:
        raise ModelMismatchError(
            f"{pipeline.path} holds {listing(unknown)}, which a {cls.__name__} has no place for. "
            "Pass strict=False to load the rest."
        )
    maps = _device_maps(pipeline, options.pop("device_map"), options["max_memory"])
    parts = {
        name: _plain_part(part, own.get(name))
        for name, part in pipeline.components.items()
        if not part.is_model and _takes(cls, name, pipeline)
    }

    def restore(part: Component) -> None:
        if _takes(cls, part.name, pipeline):
            where = {"device_map": maps[part.name], **options}
            parts[part.name] = _model(part, open_model(part.path), own.get(part.name), where)

    with rolled_back_on_error(Models() if given is None else gathered(given)):
        pipeline.each(restore)
        _join_nets(pipeline, parts)
        if given is None:
            return _assembled(cls, pipeline, parts)
    given.register_modules(**parts)
    return given


def _takes(cls: type, name: str, pipeline: Pipeline) -> bool:
    """Diffusers passes over what a pipeline's class no longer has."""
    return name in inspect.signature(cls).parameters or name not in pipeline.index


def _device_maps(pipeline: Pipeline, device_map: Any, max_memory: object) -> dict[str, Any]:
    """A map's keys begin with the models' names."""
    if max_memory is not None:
        raise UsageError("max_memory is for one model. Give a pipeline a map of its models.")
    if not isinstance(device_map, Mapping):
        return dict.fromkeys(pipeline.models, device_map)
    maps = {name: {"": device_map.get("", "cpu")} for name in pipeline.models}
    for key in filter(None, device_map):
        name, _, path = key.partition(".")
        if name not in maps:
            raise UsageError(f"The device_map names {key!r}. The models are {listing(maps)}.")
        maps[name][path] = device_map[key]
    return dict(maps)


def _model(part: Component, checkpoint: Checkpoint, skeleton: Any, options: Any) -> nn.Module:
    """A text encoder's config may name the model that it was taken from. The index is right."""
    manifest = checkpoint.manifest
    recorded = manifest.model_config or foreign_config(StoredFiles(checkpoint).config)
    is_state = skeleton is None and manifest.state and part.library == "transformers"
    if not (is_state and recorded and recorded.class_name != part.class_name):
        return restore_folder(checkpoint, skeleton, **options)
    wanted = msgspec.structs.replace(recorded, class_name=part.class_name)
    skeleton = build_skeleton(wanted, checkpoint.path, True, checkpoint).eval()
    if _is_inside_saved(skeleton, recorded, checkpoint):
        whole: Any = restore_folder(checkpoint, None, **options)
        return whole.base_model
    return restore_folder(checkpoint, skeleton, **options)


def _is_inside_saved(skeleton: Any, recorded: ModelConfig, checkpoint: Checkpoint) -> bool:
    """Whether the files hold a model with a head, of which the pipeline takes the base."""
    if not any(key.startswith(f"{skeleton.base_model_prefix}.") for key in checkpoint.homes):
        return False
    with suppress(UnsupportedError):
        saved: Any = build_skeleton(recorded, checkpoint.path, False, checkpoint)
        return type(saved.base_model) is type(skeleton)
    return False


def _plain_part(part: Component, own: Any) -> Any:
    """Load a tokenizer, a scheduler or the like."""
    if (cls := _plain_class(part)) is None:
        if own is not None:
            return own
        raise UnsupportedError(
            f"{part.path} holds a {part.class_name!r} of {part.library!r}, which is no tokenizer, "
            f"processor or scheduler of the installed libraries. {_REMEDY}."
        )
    safe = {"trust_remote_code": False} if part.library == "transformers" else {}
    try:
        with naming(part.path), _on_disk(part.path) as folder, confined(part.path):
            return cls.from_pretrained(str(folder), local_files_only=True, **safe)
    except QuantkeepError:
        raise
    except ImportError as error:
        raise LibraryError(f"{part.path} needs another library. {str(error).strip()}") from error
    except Exception as error:
        raise CorruptCheckpointError(
            f"{part.path}: {part.library} cannot load a {part.class_name} from these files "
            f"({type(error).__name__}: {error}). Copy them from the original pipeline."
        ) from error


def _plain_class(part: Component) -> Any:
    if part.library != "transformers":
        cls = diffusers_class(part.class_name, object)
    else:
        try:
            import transformers
            from diffusers.utils import deprecation_utils
        except ImportError as error:
            raise LibraryError(f"{part.path} needs transformers. Install it with pip.") from error
        renamed = getattr(deprecation_utils, "_TRANSFORMERS_CLASS_REMAPPING", {})
        name = renamed.get(part.class_name, {}).get("new_class", part.class_name)
        cls = getattr(transformers, name, None) if name[:1].isupper() else None
    is_plain = isinstance(cls, type) and not issubclass(cls, nn.Module)
    return cls if is_plain and _PLAIN_BASES & {base.__name__ for base in cls.__mro__} else None


@contextmanager
def _on_disk(folder: Path) -> Iterator[Path]:
    if not remote.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        with remote.reporting("read", folder):
            for file in (file for file in folder.iterdir() if file.is_file()):
                Path(name, Path(file.name).name).write_bytes(read_small(file))
        yield Path(name)


def _join_nets(pipeline: Pipeline, parts: dict[str, Any]) -> None:
    for name in [name for name in parts if name in pipeline.index]:
        if (class_name := pipeline.components[name].class_name).startswith("MultiControlNet"):
            nets = [parts.pop(x) for x in itertools.takewhile(parts.__contains__, numbered(name))]
            parts[name] = (diffusers_class(class_name, nn.Module) or list)(nets)


def _assembled(cls: Any, pipeline: Pipeline, parts: dict[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        value = pipeline.index.get(name)
        if name in parts:
            arguments[name] = parts[name]
        elif value == [None, None] or (value is None and name in cls._optional_components):
            arguments[name] = None
        elif name in pipeline.index:
            arguments[name] = value
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise CorruptCheckpointError(
                f"{pipeline.path / MODEL_INDEX} lacks {name!r}, which a {cls.__name__} needs."
            )
    try:
        with confined(pipeline.path):
            return cls(**arguments)
    except QuantkeepError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{pipeline.path}: diffusers cannot make a {cls.__name__} of its parts "
            f"({type(error).__name__}: {error}). {_REMEDY}."
        ) from error
