"""A tiny model of mlx-lm's for a model type of transformers, saved as ``mlx_lm.convert`` saves."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx.utils import tree_map
from mlx_lm import utils as mlx_lm

from tests.support import sweep

DTYPES = {mx.bfloat16: torch.bfloat16, mx.float16: torch.float16, mx.float32: torch.float32}
TOKENS = torch.arange(3, 11)[None]


def to_torch(array):
    return torch.from_numpy(np.array(array.astype(mx.float32))).to(DTYPES[array.dtype])


def as_published(config):
    """Add the older names of settings, which published configs have and mlx-lm reads."""
    rope = config.get("rope_parameters") or {}
    experts = ("num_local_experts", "num_experts", "n_routed_experts")
    older = dict.fromkeys(experts, next(filter(None, map(config.get, experts)), None))
    older |= {"rope_theta": rope.get("rope_theta", 1e4), "head_dim": 32}
    older["partial_rotary_factor"] = rope.get("partial_rotary_factor")
    older["rope_scaling"] = rope if rope.get("rope_type", "default") != "default" else None
    inner = {"text_config": as_published(config["text_config"])} if "text_config" in config else {}
    return config | {k: v for k, v in older.items() if v and config.get(k) is None} | inner


def vision_config(model_type):
    usual = transformers.AutoConfig.for_model(model_type)
    config = json.loads(type(usual)(**sweep.shrunk(usual)).to_json_string(use_diff=False))
    config["vision_config"]["image_size"] = 128
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
    if model_type == "gemma3":
        config["vision_config"]["vision_use_head"] = False
    return config | {"architectures": [sweep.KINDS["image-text"][model_type]]}


def write_model(model_type, changes=None, for_mlx=None, **quantization):
    """Write the folder ``mlx``, and return MLX's logits. ``for_mlx`` has settings of its own."""
    usual = transformers.AutoConfig.for_model(model_type)
    settings = sweep.shrunk(usual)
    if "text_config" in settings:
        text = usual.text_config
        settings["text_config"] = type(text)(**sweep.shrunk(text) | (changes or {}))
    config = type(usual)(**settings if "text_config" in settings else settings | (changes or {}))
    name = sweep.KINDS["image-text" if "text_config" in settings else "causal"][model_type]
    config = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [name]}
    own = as_published(config) | {"vocab_size": 128}
    own.get("text_config", own).update(for_mlx or {})
    model_class, arguments = mlx_lm._get_classes(own)
    model = model_class(arguments.from_dict(own))
    mx.random.seed(0)

    def drawn(array):  # Eighths survive the one that is added to some norms.
        if array.ndim < 2:
            return mx.random.randint(1, 9, array.shape) / 8
        return mx.random.normal(array.shape) * array.shape[-1] ** -0.5

    model.update(tree_map(drawn, model.parameters()))
    model.eval()
    if quantization:
        model, config = mlx_lm.quantize_model(model, config, **quantization)
    mlx_lm.save_model("mlx", model)
    mlx_lm.save_config(config, Path("mlx/config.json"))
    return to_torch(model(mx.array(TOKENS.numpy())))
