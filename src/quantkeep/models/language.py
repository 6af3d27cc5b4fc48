"""A source as a language model alone, with every setting that transformers would give it."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from quantkeep.errors import LibraryError, UnsupportedError, listing
from quantkeep.formats.architecture import from_names
from quantkeep.models.config import plain_config, safe_config
from quantkeep.models.confine import Refused, build_confined
from quantkeep.models.published import published
from quantkeep.weights.source import Source

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPED = {"gemma3": ("gemma3_text", "Gemma3ForCausalLM")}
"""The vision-language models whose text part is a model of its own, with its type and class."""
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")
"""Old files hold these, and every runtime computes them."""
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
_OTHER_SETTINGS = {
    "llama": (),
    "mistral": ("sliding_window",),
    "qwen2": ("use_sliding_window",),
    "qwen3": ("use_sliding_window", "head_dim"),
}
"""For the simplest types, all else that has a default which matters."""
_LLAMA_3 = {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}
_ROPE_SETTINGS: dict[str, set[Any]] = {"default": set(), "llama3": _LLAMA_3}
_WORKED_OUT = ("use_sliding_window", "original_max_position_embeddings", "partial_rotary_factor")
"""Transformers derives other settings from these."""


class LanguageModel(NamedTuple):
    source: Source
    """Under the published names. It has no head if that is the embedding."""
    config: dict[str, Any]
    left_out: list[str]
    """The towers of a vision-language model."""


def language_model(source: Source, types: Collection[str], target: str) -> LanguageModel:
    """Refuse any source that is not a causal model of one of these types."""
    recorded = source.model_config
    if recorded is None or recorded.library != "transformers":
        raise UnsupportedError(
            f"{source.path} has no config of a transformers model, which {target} needs. Save the "
            "model itself, or open the folder that has its config.json."
        )
    own = str(recorded.config.get("model_type"))
    kind, name = _WRAPPED.get(own, (own, recorded.class_name))
    if kind not in types or not re.fullmatch(r"(\w+ForCausalLM)?", name):
        raise UnsupportedError(
            f"{source.path} holds a {name or 'model'} of the type {own!r}. {target} is written for "
            f"the causal language models {listing(sorted(types), 40)}. Use the runtime's own "
            "converter on a float export (--to float)."
        )
    config = _complete(source) | {"architectures": [name] if name else None}
    source = published(source)
    left_out: dict[str, None] = {}
    recorded, weights = source.model_config or recorded, {}
    for key, weight in source.weights.items():
        inner = key.removeprefix("language_model.")
        if own in _WRAPPED and inner == key:
            left_out[key.partition(".")[0]] = None
        elif not _DERIVED.search(key):
            weights[inner] = replace(weight, key=inner)
    if EMBEDDING not in weights:
        raise UnsupportedError(f"{source.path} lacks {EMBEDDING!r}, so it is no whole model.")
    if HEAD in weights and weights[HEAD].identity == weights[EMBEDDING].identity:
        del weights[HEAD]
    elif HEAD not in weights and not config["tie_word_embeddings"]:
        raise UnsupportedError(f"{source.path} lacks {HEAD!r}, and its config does not tie it.")
    config["tie_word_embeddings"] = HEAD not in weights
    text = replace(
        source,
        find_weights=lambda: weights,
        model_config=msgspec.structs.replace(recorded, class_name=name, config=config, ties={}),
        find_architecture=lambda: from_names(config, {k: x.shape for k, x in weights.items()}),
    )
    return LanguageModel(text, config, list(left_out))


def _complete(source: Source) -> dict[str, Any]:
    """A file may leave out its class's defaults, and other runtimes have other ones."""
    assert source.model_config is not None
    config = plain_config(_as_stated(safe_config(source.model_config)) or _by_transformers(source))
    heads = config["num_attention_heads"]
    return config | {
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
    }


def _as_stated(config: dict[str, Any]) -> dict[str, Any] | None:
    """Most files leave nothing out, and transformers takes longer to import than 1B to convert."""
    others = _OTHER_SETTINGS.get(str(config.get("model_type")))
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if others is None or not isinstance(scaling, dict):
        return None
    rope = {"rope_type": scaling.get("type", "default"), "rope_theta": config.get("rope_theta")}
    rope |= scaling
    numbers: list[Any] = [rope["rope_theta"], config.get("rms_norm_eps")]
    numbers += [value for key, value in scaling.items() if not key.endswith("type")]
    is_whole = (
        all(type(config.get(key)) is int and config[key] > 0 for key in _SIZES)
        and all(type(number) in (int, float) and number > 0 for number in numbers)
        and all(type(config.get(key) or 0) is int for key in ("head_dim", "sliding_window"))
        and config.keys() >= {"hidden_act", "tie_word_embeddings", *others}
        and rope.keys() >= _ROPE_SETTINGS.get(str(rope["rope_type"]), {None})
        and not any(config.get(key) for key in _WORKED_OUT)
    )
    kept = {key: config[key] for key in config if key not in ("rope_scaling", "rope_theta")}
    return kept | {"rope_parameters": rope} if is_whole else None


def _by_transformers(source: Source) -> dict[str, Any]:
    assert source.model_config is not None
    try:
        from transformers import CONFIG_MAPPING
    except ImportError as error:
        raise LibraryError(
            f"The settings that the config of {source.path} leaves out are known to transformers. "
            "Run `pip install transformers`."
        ) from error

    def build(settings: dict[str, Any]) -> dict[str, Any]:
        whole = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        tied = {"tie_word_embeddings": getattr(whole, "tie_word_embeddings", False)}
        return whole.get_text_config().to_dict() | tied

    try:
        built = build_confined(
            build, safe_config(source.model_config), source.path, source.checkpoint
        )
    except Refused:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"Transformers cannot read the config of {source.path} ({type(error).__name__}: "
            f"{error}). Restore the one that was saved with the weights."
        ) from error
    if not built.get("rope_parameters"):
        raise LibraryError(f"Converting {source.path} so needs transformers 5. Upgrade it.")
    return built
