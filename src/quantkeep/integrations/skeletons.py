"""The float model that ``from_pretrained`` restores into, with the caller's settings."""

import copy
from typing import Any

from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.container.swap import read_json
from quantkeep.errors import ModelMismatchError, listing
from quantkeep.integrations.call import Call
from quantkeep.models.config import (
    BUILT_IN,
    IMPLEMENTATIONS,
    QUANT_METHOD,
    build_skeleton,
    implementations,
    safe_config,
    without_kernels,
    without_weights,
)
from quantkeep.models.confine import build_confined
from quantkeep.models.same_config import differences

_FIXED = (
    *("_eps", "_epsilon", "_heads", "n_head", "hidden_act", "sliding_window", "rope_parameters"),
    *("_scalar", "_softcapping", "_multiplier", "logit_scale", "scale_attn_weights", "_layer_idx"),
    *("is_decoder", "layer_types", "experts_per_tok"),
)
"""Keys that cannot be overridden, since the saved buffers and layers were made for their values."""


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


def make_skeleton(
    cls: Any, saved: ModelConfig, checkpoint: Checkpoint, options: dict[str, Any]
) -> Any:
    """Build the float model, taking from ``options`` those that set its config."""
    folder, buffers = checkpoint.path, bool(checkpoint.manifest.state)
    if saved.library == "diffusers":

        def build(settings: dict[str, Any]) -> Any:
            with without_weights(buffers):
                return cls.from_config(settings)

        return build_confined(build, safe_config(saved), folder, checkpoint)
    from transformers import GenerationConfig

    generation = options.pop("generation_config", None)
    model = _transformers(cls, saved, checkpoint, options)
    if cls not in (type(model), type(model.base_model)):
        raise ModelMismatchError(
            f"{folder} holds a quantized {saved.class_name}, and cannot make a {cls.__name__} "
            "without random weights. Load it as it was saved, and then change its head."
        )
    _require_overridable(model, saved, checkpoint)
    if generation is None and model.can_generate() and (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    if generation is not None:
        model.generation_config = generation
    return model


def _transformers(
    cls: Any, saved: ModelConfig, checkpoint: Checkpoint, options: dict[str, Any]
) -> Any:
    from transformers import PreTrainedConfig

    folder, buffers = checkpoint.path, bool(checkpoint.manifest.state)
    usual = implementations(saved)
    chosen = usual | {k: options.pop(k) for k in IMPLEMENTATIONS if options.get(k)}
    if isinstance(options.get("config"), PreTrainedConfig):
        config = copy.deepcopy(options.pop("config"))
        vars(config).pop("quantization_config", None)
        chosen |= {k: v for k in IMPLEMENTATIONS if (v := getattr(config, f"_{k}", None))}
    else:
        settings = safe_config(saved)
        config = build_confined(cls.config_class.from_dict, settings, folder, checkpoint)
        for key in [k for k in options if k != "quantization_config" and hasattr(config, k)]:
            setattr(config, key, options.pop(key))
    if cls.__name__ != saved.class_name:
        # AutoModel asks for the body of a model that was saved with a head.
        cls = type(build_skeleton(saved, folder, False, checkpoint))
    whole = config.to_dict()

    def build(config: Any, implementations: dict[str, Any]) -> Any:
        with without_weights(buffers):
            return cls._from_config(config, **implementations)

    # The caller's kernel may come from the hub. It is fetched once the config has proved harmless.
    local = {k: v if v in BUILT_IN else "eager" for k, v in chosen.items()}

    def build_locally(settings: dict[str, Any]) -> Any:
        own = copy.deepcopy(config) if settings is whole else type(config).from_dict(settings)
        return build(own, local)

    model = build_confined(build_locally, whole, folder, checkpoint)
    return model if local == chosen else build(config, chosen)


def _require_overridable(model: Any, saved: ModelConfig, checkpoint: Checkpoint) -> None:
    changed = differences(model, saved, checkpoint.path, checkpoint)
    if fixed := [difference for difference in changed if difference.key.endswith(_FIXED)]:
        raise ModelMismatchError(
            f"from_pretrained cannot honour {listing(fixed)} in {checkpoint.path}. Leave that "
            "out, or undo it in config.json."
        )
