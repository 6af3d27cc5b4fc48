"""The float models of a ``from_pretrained``: the one that was saved, and the one that is wanted."""

import copy
import inspect
import os
import sys
from dataclasses import dataclass
from typing import Any

from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.container.side_files import GENERATION_CONFIG
from quantkeep.integrations.call import Call
from quantkeep.loaders.edits import edited_config
from quantkeep.models.config import (
    BUILT_IN,
    IMPLEMENTATIONS,
    QUANT_METHOD,
    build_skeleton,
    implementations,
    plain_config,
    safe_config,
    without_kernels,
    without_weights,
)
from quantkeep.models.confine import build_confined
from quantkeep.models.refit import Refit

_INCIDENTAL = {"dtype", "torch_dtype", "architectures", "transformers_version", "auto_map"}


@dataclass(frozen=True)
class Skeletons:
    saved: Any
    """To restore into."""
    refit: Refit | None = None
    """What follows, if the caller or ``config.json`` asks for another config or head."""


def declares_quantkeep(config: Any) -> bool:
    match config:
        case {"quantization_config": {"quant_method": str(method)}}:
            return method == QUANT_METHOD
    return False


def read_config(call: Call) -> Any:
    """The Auto classes read ``config.json`` before any model's ``from_pretrained`` is called."""
    options = call.options()
    settings = options.pop("config_dict")
    if not declares_quantkeep(settings):
        return call.proceed()

    def read(settings: dict[str, Any]) -> Any:
        return call.function(call.receiver, settings, **options)

    return build_confined(read, without_kernels(settings), "config.json")


def make_skeletons(cls: Any, checkpoint: Checkpoint, options: dict[str, Any]) -> Skeletons:
    """Take from ``options`` those that the config or the constructor has a use for."""
    saved, edited = checkpoint.manifest.model_config, edited_config(checkpoint)
    assert saved is not None
    make = _diffusers if saved.library == "diffusers" else _transformers
    return make(cls, saved, edited or saved, checkpoint, options)


def _constructor_options(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(cls.__init__).parameters.keys() - {"config", "kwargs"}
    return {name: options.pop(name) for name in names & options.keys()}


def _saved_class(cls: Any, saved: ModelConfig, checkpoint: Checkpoint) -> Any:
    """The heads of a model with code of its own are in one module, which the caller has run."""
    if cls.__name__ == saved.class_name:
        return cls
    sibling = vars(sys.modules[cls.__module__]).get(saved.class_name)
    if isinstance(sibling, type) and hasattr(sibling, "from_pretrained"):
        return sibling
    return type(build_skeleton(saved, checkpoint.path, False, checkpoint))


def _diffusers(
    cls: Any,
    saved: ModelConfig,
    edited: ModelConfig,
    checkpoint: Checkpoint,
    options: dict[str, Any],
) -> Skeletons:
    def build(settings: dict[str, Any]) -> Any:
        def construct(settings: dict[str, Any]) -> Any:
            with without_weights(buffers=True):
                return cls.from_config(settings)

        return build_confined(construct, settings, checkpoint.path, checkpoint)

    old, new = safe_config(saved), safe_config(edited) | _constructor_options(cls, options)
    skeleton = build(old)
    if old == new:
        return Skeletons(skeleton)
    return Skeletons(skeleton, Refit(build(old), build(new)))


def _transformers(
    cls: Any,
    saved: ModelConfig,
    edited: ModelConfig,
    checkpoint: Checkpoint,
    options: dict[str, Any],
) -> Skeletons:
    folder, own = checkpoint.path, _saved_class(cls, saved, checkpoint)
    chosen = implementations(saved) | {k: options.pop(k) for k in IMPLEMENTATIONS if options.get(k)}
    old = build_confined(own.config_class.from_dict, safe_config(saved), folder, checkpoint)
    given = options.pop("config", None)
    if isinstance(given, str | os.PathLike):
        given = cls.config_class.from_pretrained(given)
    if given is None:
        new = build_confined(own.config_class.from_dict, safe_config(edited), folder, checkpoint)
    else:
        new = copy.deepcopy(given)
        vars(new).pop("quantization_config", None)
        chosen |= {k: v for k in IMPLEMENTATIONS if (v := getattr(new, f"_{k}", None))}
    _override(new, options)
    if not isinstance(new, cls.config_class or object):  # The text model of a larger one.
        new = new.get_text_config()
    new.dtype = old.dtype  # A cast comes last, and spares what is quantized.
    arguments = _constructor_options(cls, options)

    def build(cls: Any, config: Any, buffers: bool = True, **more: Any) -> Any:
        def construct(config: Any, implementations: dict[str, Any]) -> Any:
            with without_weights(buffers):
                return cls._from_config(config, **implementations, **more)

        def locally(settings: dict[str, Any]) -> Any:
            made = copy.deepcopy(config) if settings is whole else type(config).from_dict(settings)
            return construct(made, local)

        # The caller's kernel may be on the hub. It is fetched once the config has proved harmless.
        whole = config.to_dict()
        local = {k: v if v in BUILT_IN else "eager" for k, v in chosen.items()}
        model = build_confined(locally, whole, folder, checkpoint)
        return model if local == chosen else construct(copy.deepcopy(config), chosen)

    buffers, also = bool(checkpoint.manifest.state), arguments if own is cls else {}
    if own is cls and _essence(old) == _essence(new):
        return Skeletons(build(cls, new, buffers, **arguments))
    refit = Refit(build(own, old, **also), build(cls, new, **arguments))
    return Skeletons(build(own, old, buffers, **also), refit)


def _override(config: Any, options: dict[str, Any]) -> None:
    """As in transformers, a dict for a sub-config changes only the keys that it has."""
    for key in [key for key in options if hasattr(config, key)]:
        value, inner = options.pop(key), getattr(config, key)
        if isinstance(value, dict) and hasattr(inner, "to_dict"):
            value = type(inner)(**inner.to_dict() | value)
        setattr(config, key, value)


def _essence(config: Any) -> object:
    def without(settings: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL}
        return {k: without(v) if isinstance(v, dict) else v for k, v in kept.items()}

    return without(plain_config(config.to_dict()))


def generation_settings(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    """Take the generation config that the caller gives, or the folder's with the caller's keys."""
    from transformers import GenerationConfig

    generation = copy.deepcopy(options.pop("generation_config", None))
    recorded = checkpoint.manifest.model_config
    if generation is None:
        settings = checkpoint.side_json(GENERATION_CONFIG) or (
            recorded and recorded.generation_config
        )
        if not settings:
            return None
        generation = GenerationConfig.from_dict(dict(settings))
    for key in [key for key in options if not key.startswith("_") and key in vars(generation)]:
        setattr(generation, key, options.pop(key))
    return generation
