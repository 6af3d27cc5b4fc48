"""Whether a skeleton has the config that was saved."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import ModelMismatchError, QuantkeepError, listing
from quantkeep.models.config import (
    build_skeleton,
    library_of_model,
    plain_config,
    safe_config,
    with_floats,
)
from quantkeep.models.confine import Refused, build_confined

_HARMLESS = re.compile(
    "|".join(
        [
            # Where the config came from, and how its model is stored and run.
            r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|.*_implementation",
            r"(.*_)?name_or_path|use_cache|gradient_checkpointing|chunk_size_feed_forward",
            r"pretraining_tp|base_model_.*_plan|tokenizer_class|task_specific_params",
            # What the tensors' own shapes and ties say.
            r"(.*_)?vocab_size|tie_word_embeddings|id2label|label2id|num_labels",
            # What a forward returns beside its result.
            r"return_dict|output_(attentions|hidden_states|router_logits)",
            # What only generation reads. The id of an image's placeholder is not among these.
            r"(.*_)?(bos|eos|pad|sep|cls|unk|decoder_start)_token_id|(begin_)?suppress_tokens",
            # What only initialization and training read.
            r"initializer_.*|.*init_(std|range|xavier_std)|problem_type|(.*_)?loss_.*|.*jitter.*",
            r"apply_spec_augment|mask_(time|feature)_(prob|length|min_masks)",
        ]
    )
)
# SpeechT5 keeps its prenet's dropout on in eval mode, and ESM's token_dropout rescales.
_DROPOUT = re.compile(r"(?!.*prenet|token_dropout).*(dropout|pdrop|layerdrop|(^|_)drop(_|$)).*")
_SHARED_CODE = ("masking_utils", "modeling_rope_utils", "cache_utils", "modeling_layers")
"""The modules of transformers that read a config for every model."""


class Difference(NamedTuple):
    key: str
    """With dots, for a key of a sub-config."""
    found: Any
    saved: Any

    def __str__(self) -> str:
        return f"{self.key}={self.found!r} where {self.saved!r} was saved"


def require_same_config(model: nn.Module, checkpoint: Checkpoint) -> None:
    if found := differences(model, checkpoint.manifest.model_config, checkpoint.path, checkpoint):
        raise ModelMismatchError(
            f"{checkpoint.path} does not fit this model, whose config has {listing(found)}. "
            "Leave out the model to build the saved one, or pass strict=False."
        )


def differences(
    model: Any, saved: ModelConfig | None, where: object, checkpoint: Checkpoint | None = None
) -> list[Difference]:
    """List the keys that could make ``model`` compute something else than the saved one."""
    if hasattr(type(model), "get_base_model"):
        model = model.get_base_model()
    if saved is None or library_of_model(model) != saved.library:
        return []
    found = _settings(model.config)
    left: list[Difference] | None = None
    for reading in _readings(model, saved, where, checkpoint):
        now = list(_compare(found, reading, model.config, model))
        keys = {difference.key for difference in now}
        left = now if left is None else [d for d in left if d.key in keys]
        if not left:
            break
    return left or []


def _readings(
    model: Any, saved: ModelConfig, where: object, checkpoint: Checkpoint | None
) -> Iterator[dict[str, Any]]:
    """A config's class adds defaults and renames old keys, and a constructor may settle others.

    A skeleton may have been made before or after each of those steps, so any of them will do.
    """
    stored = plain_config(with_floats(saved.config))
    if saved.library == "diffusers":
        parameters = inspect.signature(type(model).__init__).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        yield plain_config(defaults) | stored
    else:
        try:
            settings = safe_config(saved)
            read = build_confined(type(model.config).from_dict, settings, where, checkpoint)
        except Refused:
            # The skeleton is the remedy for such a config, so only its own keys can be compared.
            yield _settings(model.config) | stored
            return
        except Exception:
            # It may be of another class altogether, which the comparison then names.
            yield _settings(type(model.config).default_config_fields()) | stored
        else:
            yield _settings(read) | {"model_type": stored.get("model_type", read.model_type)}
            yield _settings(read) | stored
    with suppress(QuantkeepError):
        yield _settings(build_skeleton(saved, where, checkpoint=checkpoint).config)


def _settings(config: Any) -> dict[str, Any]:
    return plain_config(config.to_dict() if hasattr(config, "to_dict") else dict(config))


def _compare(
    found: dict[str, Any], saved: dict[str, Any], config: Any, model: nn.Module, prefix: str = ""
) -> Iterator[Difference]:
    for key in dict.fromkeys([*saved, *found]):
        ours, theirs = found.get(key), saved.get(key)
        if ours == theirs or _text(ours) == _text(theirs) or _is_harmless(key, found):
            continue
        inner = vars(config).get(key) if hasattr(config, "to_dict") else None
        if hasattr(inner, "to_dict") and isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _compare(ours, theirs, inner, model, f"{prefix}{key}.")
        elif _is_declared(key, config, model) or _is_mentioned(key, model):
            yield Difference(prefix + key, ours, theirs)


def _text(value: Any) -> str:
    """A manifest's JSON holds no infinity, and has null in its place."""
    return re.sub(r"-?Infinity|NaN", "null", json.dumps(value, sort_keys=True))


def _is_harmless(key: str, config: dict[str, Any]) -> bool:
    if key == "max_position_embeddings":  # Plain RoPE has no table, and does not scale by it.
        rope = config.get("rope_parameters")
        return isinstance(rope, dict) and rope.get("rope_type") == "default"
    return bool(_HARMLESS.fullmatch(key) or _DROPOUT.fullmatch(key))


def _is_declared(key: str, config: Any, model: nn.Module) -> bool:
    if not hasattr(config, "to_dict"):
        return key in inspect.signature(type(model).__init__).parameters
    return hasattr(type(config), key) or key in getattr(config, "__dataclass_fields__", ())


def _is_mentioned(key: str, model: nn.Module) -> bool:
    """Published configs carry notes and other tools' keys, which no code of the model reads."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    names = {cls.__module__ for cls in classes if issubclass(cls, nn.Module)}
    names |= {f"transformers.{name}" for name in _SHARED_CODE}
    word = re.compile(rf"""[."']{re.escape(key)}\b""")
    try:
        return any(
            word.search(inspect.getsource(sys.modules[name]))
            for name in names & sys.modules.keys()
            if not name.startswith("torch.")
        )
    except (OSError, TypeError):
        return True
