"""What each layer of a model is. A file records no classes, so this goes by the usual names."""

import re
from collections.abc import Mapping
from typing import Any

CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_EMBEDDING = re.compile(r"(embed(?!_out)\w*|_emb|(^|\.)(wte|wpe|shared|relative_attention_bias))$")
_HEADS = {"lm_head", "embed_out", "classifier", "score", "qa_outputs"}


def is_head(path: str) -> bool:
    return not _HEADS.isdisjoint(path.split("."))


def is_embedding(path: str) -> bool:
    return _EMBEDDING.search(path) is not None


def is_conv1d(config: Mapping[str, Any], key: str) -> bool:
    """Whether the float model holds this weight as inputs by outputs, as GPT-2 does."""
    name = key.removesuffix(".weight").rpartition(".")[2]
    return config.get("model_type") in _CONV1D_MODELS and name in CONV1D_NAMES
