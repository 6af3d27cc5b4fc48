"""A transformers config as GGUF's metadata. What llama.cpp would compute otherwise is refused."""

import math
from dataclasses import dataclass, field
from typing import Any

from quantkeep.errors import UnsupportedError
from quantkeep.formats.gguf_models import (
    Config,
    layer_kinds,
    llama3_divisors,
    query_scalar,
    window_of,
)

_SILU = {"hidden_act": ("silu", "swish")}
_GELU = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new")}
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "qwen2moe": _SILU | {"norm_topk_prob": (False,)},
    "qwen3moe": _SILU | {"norm_topk_prob": (True,)},
    "gemma2": _GELU | {"use_bidirectional_attention": (None, False)},
    "gemma3": _GELU
    | {"use_bidirectional_attention": (None, False), "attn_logit_softcapping": (None,)},
}
"""The settings that have no key, with the values that llama.cpp computes with."""
_YARN = {"beta_fast": (None, 32), "beta_slow": (None, 1), "truncate": (None, True)}
_ROPES = {
    "llama": ("linear", "yarn", "llama3"),
    "gemma3": ("linear",),
    "phi3": ("longrope",),
}


@dataclass
class Settings:
    name: str
    """Of the architecture."""
    where: object
    metadata: dict[str, int | float | str] = field(default_factory=dict)
    """By the keys under that name."""
    tensors: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def refusal(self, setting: str, value: object, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.where}: its config's {setting} is {value!r}, and for this architecture "
            f"llama.cpp {cause}, so its outputs would be wrong. Serve it elsewhere, with --to "
            "compressed-tensors."
        )

    def require(self, config: Config, fixed: dict[str, tuple[Any, ...]]) -> None:
        for setting, values in fixed.items():
            if config.get(setting) not in values:
                raise self.refusal(setting, config.get(setting), f"always takes {values[-1]!r}")


def settings_of(name: str, config: Config, where: object) -> Settings:
    found, head = Settings(name, where), config["head_dim"]
    found.require(config, _FIXED.get(name, _SILU))
    if name in ("qwen2", "qwen2moe", "phi3"):
        found.require(
            config, {"head_dim": (config["hidden_size"] / config["num_attention_heads"],)}
        )
    found.metadata |= {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
    }
    optional = {
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }
    if config["model_type"].endswith(("moe", "mixtral")):
        found.metadata |= {key: value for key, value in optional.items() if value}
    _add_rope(found, config)
    (_add_gemma if name.startswith("gemma") else _cap_context)(found, config)
    return found


def _add_rope(found: Settings, config: Config) -> None:
    rope = config["rope_parameters"].get("full_attention") or config["rope_parameters"]
    share = rope.get("partial_rotary_factor", 1) if found.name == "phi3" else 1
    rotated, theta = int(config["head_dim"] * share), float(rope["rope_theta"])
    found.metadata |= {"rope.freq_base": theta, "rope.dimension_count": rotated}
    # Dynamic scaling starts only past the model's context.
    if (kind := rope.get("rope_type", "default")) in ("default", "dynamic"):
        return
    only_divides = kind == "longrope" and rope.get("attention_factor") == 1
    if found.name == "llama" and only_divides and rope["short_factor"] == rope["long_factor"]:
        found.tensors["rope_freqs.weight"] = rope["short_factor"]
        return
    if kind not in _ROPES.get(found.name, ("linear", "yarn")):
        raise found.refusal("rope_type", kind, "has no such scaling")
    original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    factor = float(rope.get("factor") or config["max_position_embeddings"] / original)
    scaling: dict[str, int | float | str] = {}
    if kind == "llama3":
        bands = rope["low_freq_factor"], rope["high_freq_factor"], original
        found.tensors["rope_freqs.weight"] = llama3_divisors(rotated // 2, theta, factor, *bands)
    elif kind == "linear":
        scaling = {"type": kind, "factor": factor}
    elif kind == "yarn":
        found.require(rope, _YARN)
        scaling = {"type": kind, "factor": factor, "original_context_length": original}
        if (gain := _yarn_gain(rope, factor) / (1 + 0.1 * math.log(factor))) != 1:
            scaling["attn_factor"] = gain  # It multiplies llama.cpp's own.
    else:
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        gain = float(rope.get("attention_factor") or usual)
        scaling = {"original_context_length": original, "attn_factor": gain}
        for length in ("long", "short"):
            found.tensors[f"rope_factors_{length}.weight"] = rope[f"{length}_factor"]
        found.notes.append(
            f"llama.cpp takes the long rope factors whenever its context is over {original:,} "
            f"tokens, so run it with -c {original} for shorter texts"
        )
    found.metadata |= {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _yarn_gain(rope: Config, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return rope.get("attention_factor") or gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return rope.get("attention_factor") or gain(1)


def _cap_context(found: Settings, config: Config) -> None:
    """llama.cpp has no window here, and a text that fits in one does not need it."""
    if window := window_of(config):
        found.metadata |= {"context_length": window, "attention.sliding_window": window}
        found.notes.append(
            f"the context is capped at {window:,} tokens, since llama.cpp ignores this model's "
            "sliding window"
        )


def _add_gemma(found: Settings, config: Config) -> None:
    found.require(config, {"query_pre_attn_scalar": (query_scalar(found.name, config),)})
    kinds, layers = config["layer_types"], config["num_hidden_layers"]
    period = next((n for n in range(1, layers + 2) if layer_kinds(layers, n) == kinds), None)
    if period is None:
        raise found.refusal("layer_types", kinds, "has a full layer only at a fixed interval")
    found.metadata["attention.sliding_window_pattern"] = period
    if config["sliding_window"]:
        found.metadata["attention.sliding_window"] = config["sliding_window"]
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if config.get(cap):
            found.metadata[cap] = float(config[cap])
        elif found.name == "gemma2":
            raise found.refusal(cap, None, "always caps")
    if local := config["rope_parameters"].get("sliding_attention"):
        found.require(local, {"rope_type": ("default",)})
        found.metadata["rope.freq_base_swa"] = float(local["rope_theta"])
