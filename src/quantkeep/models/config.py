"""Recording a transformers or diffusers model's config, and building a skeleton from it."""

import importlib
import json
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.diffusers_classes import diffusers_class
from quantkeep.adapters.libraries import class_libraries, own_class
from quantkeep.container.layout import Names
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import LibraryError, UnsupportedError
from quantkeep.formats.architecture import scales_when_tied
from quantkeep.formats.detect import foreign_config
from quantkeep.models.confine import Refused, build_confined
from quantkeep.models.pipelines import Models
from quantkeep.tensors.memory import dtype_name, is_wide_float

QUANT_METHOD = "quantkeep"

_LOCAL_KEYS = {"_name_or_path", "quantization_config", "_pre_quantization_dtype"}
_KERNEL_KEYS = ("_implementation", "_implementation_internal")
_CODE_KEYS = ("auto_map", "trust_remote_code", *_KERNEL_KEYS)
"""Config keys that can make a library fetch and run code."""
BUILT_IN = ("eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def library_of_model(model: nn.Module) -> str | None:
    for library, module, base in (
        ("transformers", "transformers.modeling_utils", "PreTrainedModel"),
        ("diffusers", "diffusers.models.modeling_utils", "ModelMixin"),
    ):
        if module in sys.modules and isinstance(model, getattr(sys.modules[module], base)):
            return library
    return None


def file_names(library: str | None, variant: str | None = None) -> Names:
    return Names("diffusion_pytorch_model" if library == "diffusers" else "model", variant)


def float_dtype(model: nn.Module) -> torch.dtype | None:
    """Prefer plain parameters, since a packed one may disguise its bytes as floats."""
    # A class of diffusers keeps these in float32, whatever dtype its model was loaded in.
    is_diffusers = library_of_model(model) == "diffusers"
    wide = set((is_diffusers and getattr(model, "_keep_in_fp32_modules", None)) or ())
    floats = [
        (not wide.isdisjoint(key.split(".")), type(p) is not nn.Parameter, at, p.dtype)
        for at, (key, p) in enumerate(model.named_parameters())
        if is_wide_float(p.dtype)
    ]
    return min(floats)[-1] if floats else None


def safe_config(recorded: ModelConfig) -> dict[str, Any]:
    return _without(with_floats(recorded.config), set(), _CODE_KEYS)


def without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Any other implementation than a built-in one may name code on the hub."""
    return {
        key: without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).endswith(_KERNEL_KEYS) or value in BUILT_IN
    }


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """Give a config as JSON data, without what is true only of this machine or this process."""
    return json.loads(
        json.dumps(without_local_paths(_without(config, _LOCAL_KEYS)), default=_listed)
    )


def implementations(recorded: ModelConfig) -> dict[str, str]:
    saved = recorded.implementations
    return {key: saved[key] for key in IMPLEMENTATIONS if saved.get(key) in BUILT_IN}


def config_of(model: Any) -> ModelConfig | None:
    """Describe the float architecture of a transformers or diffusers model."""
    library = library_of_model(model)
    if library is None:
        return None
    # Libraries make subclasses at run time, and those are not the architecture.
    classes = [cls for cls in type(model).__mro__ if _is_architecture(cls)]
    name = classes[0].__name__
    if library == "diffusers":
        settings = getattr(model, "config", {})  # A class with no arguments may register none.
        config = plain_config({k: v for k, v in settings.items() if not k.startswith("_")})
        version = sys.modules["diffusers"].__version__
        return ModelConfig(
            library, name, config | {"_class_name": name, "_diffusers_version": version}
        )
    config = plain_config(_with_named_floats(model.config.to_diff_dict())) | {
        "architectures": [name]
    }
    if dtype := float_dtype(model):
        config["dtype"] = dtype_name(dtype)
    generation = getattr(model, "generation_config", None) if model.can_generate() else None
    chosen = {key: getattr(model.config, f"_{key}", None) for key in IMPLEMENTATIONS}
    return ModelConfig(
        library,
        name,
        dict(sorted(config.items())),
        None if generation is None else plain_config(json.loads(generation.to_json_string())),
        {key: value for key, value in chosen.items() if value in BUILT_IN},
        dict(declared_ties(model)),
        _custom_classes(model),
    )


def _custom_classes(model: nn.Module) -> list[str]:
    classes = {own_class(type(module)) for module in model.modules()}
    return sorted(
        cls.__name__
        for cls in classes
        if not (cls.__module__.startswith(("torch.", "transformers.")) or class_libraries(cls))
    )


def update_config(model: Any) -> None:
    """Make a dequantized model's config say what is now true of its dtype and its ties."""
    for child in model.values() if isinstance(model, Models) else ():
        update_config(child)
    if library_of_model(model) != "transformers":
        return
    if dtype := float_dtype(model):
        model.config.dtype = dtype
    named = dict(model.named_parameters(remove_duplicate=False))
    if any(named.get(target) is not named.get(source) for target, source in declared_ties(model)):
        if not scales_when_tied({"model_type": model.config.model_type}):
            model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def config_files(recorded: ModelConfig | None, quantized: bool) -> dict[str, bytes]:
    """The files that other tools read. A restore reads the manifest's copy."""
    if recorded is None:
        return {}
    marker = {"quantization_config": {"quant_method": QUANT_METHOD}} if quantized else {}
    files = {"config.json": recorded.config | marker}
    if recorded.generation_config is not None:
        files["generation_config.json"] = recorded.generation_config
    return {
        name: json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
        for name, content in files.items()
    }


def build_skeleton(
    recorded: ModelConfig,
    where: object,
    buffers: bool = False,
    checkpoint: Checkpoint | None = None,
) -> nn.Module:
    """Build the float model without weights. No code is run but the library's own.

    What it may cost is in proportion to ``checkpoint``, so give that for any config from a file.
    """
    if recorded.library not in ("transformers", "diffusers"):
        raise UnsupportedError(f"{where} has a config of {recorded.library!r}. Pass a model.")

    def build(settings: dict[str, Any]) -> nn.Module | None:
        construct = _transformers if recorded.library == "transformers" else _diffusers
        # Diffusers' constructors compute tables that they keep as plain attributes.
        with without_weights(buffers or recorded.library == "diffusers"):
            return construct(recorded, settings)

    try:
        model = build_confined(build, safe_config(recorded), where, checkpoint)
    except Refused:
        raise
    except ImportError as error:
        raise LibraryError(
            f"Building the model of {where} needs {recorded.library} ({error}). "
            f"Run `pip install {recorded.library}`, or pass a model."
        ) from error
    except Exception as error:
        raise UnsupportedError(
            f"{where}: {recorded.library} cannot build a {recorded.class_name!r} from the saved "
            f"config ({type(error).__name__}: {error}). Pass a float model to load into."
        ) from error
    if model is None:
        raise UnsupportedError(
            f"{where} holds a {recorded.class_name!r}, which is not part of the installed "
            f"{recorded.library}, and remote code is never run. Pass a float model to load into."
        )
    return model


@contextmanager
def without_weights(buffers: bool) -> Iterator[None]:
    """Build on the meta device. A state dict lacks some ``buffers``, so those can be computed."""
    if not buffers:
        with torch.device("meta"):
            yield
        return
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # Some constructors draw a parameter's values before they register it.
    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, torch.random.fork_rng(devices=[]):
        yield


def weight_shapes(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Give the shapes in a config's architecture, or none where that cannot be built."""
    try:
        found = foreign_config(config)
        state = (
            build_skeleton(found, checkpoint.path, False, checkpoint).state_dict() if found else {}
        )
    except (LibraryError, UnsupportedError):
        return {}
    return {key: tuple(value.shape) for key, value in state.items()}


def _transformers(recorded: ModelConfig, settings: dict[str, Any]) -> nn.Module | None:
    from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedModel

    if settings.get("model_type") not in CONFIG_MAPPING:
        return None
    config_class = CONFIG_MAPPING[settings["model_type"]]
    # The module's name comes from the library's own class, and the stored name only selects.
    home = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    cls = _classes(vars(home).values(), PreTrainedModel).get(recorded.class_name)
    if cls is None:  # Diffusers has some of its own, such as the safety checker.
        cls = diffusers_class(recorded.class_name, PreTrainedModel)
        if cls is None or cls.config_class is not config_class:
            return None
    model = cls._from_config(config_class.from_dict(settings), **implementations(recorded))
    if recorded.generation_config is not None:
        model.generation_config = GenerationConfig.from_dict(dict(recorded.generation_config))
    return model


def _diffusers(recorded: ModelConfig, settings: dict[str, Any]) -> nn.Module | None:
    from diffusers import ModelMixin

    cls = diffusers_class(recorded.class_name, ModelMixin)
    return cls and cls.from_config(settings)


def _classes(members: Any, base: type) -> dict[str, Any]:
    return {c.__name__: c for c in members if isinstance(c, type) and issubclass(c, base)}


def _is_architecture(cls: type) -> bool:
    return not class_libraries(cls) and not cls.__name__.startswith("FSDP")


def _without(config: Any, keys: set[str], endings: tuple[str, ...] = ()) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _without(value, keys, endings)
        for key, value in config.items()
        if key not in keys and not str(key).endswith(endings)
    }


def _with_named_floats(config: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so transformers writes it as an object, and so must a manifest."""
    return json.loads(
        json.dumps(config, default=_listed), parse_constant=lambda x: {"__float__": x}
    )


def with_floats(config: dict[str, Any]) -> dict[str, Any]:
    def read(fields: dict[str, Any]) -> Any:
        match fields:
            case {"__float__": "Infinity" | "-Infinity" | "NaN" as name}:
                return float(name)
            case {"time_step_limit": [least, None]}:  # Format version 1 wrote Mamba's as null.
                return fields | {"time_step_limit": [least, math.inf]}
        return fields

    return json.loads(json.dumps(config, default=_listed), object_hook=read)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def declared_ties(model: Any) -> Iterator[tuple[str, str]]:
    """Yield the pairs of keys that transformers will tie by itself."""
    has_table = hasattr(model, "get_expanded_tied_weights_keys")
    if has_table or library_of_model(model) != "transformers":
        yield from (getattr(model, "all_tied_weights_keys", None) or {}).items()
    elif getattr(model.config, "tie_word_embeddings", False):
        if (head := model.get_output_embeddings()) is None:
            return
        # Transformers 4 has no such table, and ties just these two.
        paths = {module: path for path, module in model.named_modules()}
        yield f"{paths[head]}.weight", f"{paths[model.get_input_embeddings()]}.weight"
