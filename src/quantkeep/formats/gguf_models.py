"""The architectures whose GGUF names and settings are known in transformers' terms, both ways."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantkeep.errors import UnsupportedError
from quantkeep.formats.gguf_header import Contents, damaged

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Tensors that transformers holds in its config."""

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_GEMMA_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_ATTENTION = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")}
_MLP = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_PHI = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
# GGUF stacks a layer's experts, and Hugging Face's files hold each under its number.
_QWEN_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | {
    f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")
}
_SHARED_EXPERT = {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"} | {
    f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")
}
_MIXTRAL_EXPERTS = {"ffn_gate_inp": "block_sparse_moe.gate"} | {
    f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.w{number}"
    for number, name in enumerate(("gate", "down", "up"), 1)
}
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
_NAME = re.compile(r"(?:blk\.(0|[1-9]\d{0,8})\.)?(\w+)\.(weight|bias)", re.ASCII)


@dataclass(frozen=True)
class Settings:
    """The metadata under an architecture's prefix. A setting without a default is required."""

    contents: Contents
    prefix: str
    numbers: Callable[[str], list[float]]
    """Reads a small float32 tensor."""

    def get(self, name: str) -> Any:
        return self.contents.metadata.get(f"{self.prefix}.{name}")

    def count(self, name: str, default: int | None = None) -> int:
        return self._checked(name, default, int)

    def real(self, name: str, default: float | None = None) -> float:
        return self._checked(name, default, int, float)

    def _checked(self, name: str, default: float | None, *types: type) -> Any:
        value = default if self.get(name) is None else self.get(name)
        if value is None or type(value) not in types or not 0 < value < math.inf:
            wanted = f"a positive {types[-1].__name__}"
            state = "missing" if value is None else f"{value!r}, not {wanted}"
            raise damaged(self.contents.path, f"its setting {self.prefix}.{name} is {state}")
        return value


Config = dict[str, Any]


def _biases(settings: Settings, config: Config) -> Config:
    return {"attention_bias": "blk.0.attn_q.bias" in settings.contents.tensors}


def _llama(settings: Settings, config: Config) -> Config:
    mlp_bias = "blk.0.ffn_up.bias" in settings.contents.tensors
    return _biases(settings, config) | {"mlp_bias": mlp_bias}


def _mixtral(settings: Settings, config: Config) -> Config:
    return {
        "num_local_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
    }


def _qwen_experts(settings: Settings) -> Config:
    return {
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
    }


def _qwen2_moe(settings: Settings, config: Config) -> Config:
    shared = settings.count("expert_shared_feed_forward_length", config["intermediate_size"])
    return _qwen_experts(settings) | {
        "shared_expert_intermediate_size": shared,
        "qkv_bias": "blk.0.attn_q.bias" in settings.contents.tensors,
        "norm_topk_prob": False,
    }


def _qwen3_moe(settings: Settings, config: Config) -> Config:
    return _biases(settings, config) | _qwen_experts(settings) | {"norm_topk_prob": True}


def query_scalar(name: str, config: Config) -> int:
    """GGUF does not store this for Gemma. As llama.cpp does, tell the 27B model by its depth."""
    largest = config["num_hidden_layers"] == {"gemma2": 46, "gemma3": 62}[name]
    return config["hidden_size"] // config["num_attention_heads"] if largest else config["head_dim"]


def layer_kinds(layers: int, period: int) -> list[str]:
    numbers = range(1, layers + 1)
    return ["sliding_attention" if number % period else "full_attention" for number in numbers]


def window_of(config: Mapping[str, Any]) -> int | None:
    """The sliding window of a transformers config, if some layer has one and a text can pass it."""
    slides = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    is_short = window and window < (config.get("max_position_embeddings") or math.inf)
    return window if slides and is_short and config.get("model_type") != "llama" else None


def _gemma2(settings: Settings, config: Config) -> Config:
    period = settings.count("attention.sliding_window_pattern", 2)
    return {
        "query_pre_attn_scalar": query_scalar("gemma2", config),
        "layer_types": layer_kinds(config["num_hidden_layers"], period),
        "sliding_window": settings.count("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.real("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.real("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: Settings, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": settings.real("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    own: Config = {
        "query_pre_attn_scalar": query_scalar("gemma3", config),
        "rope_parameters": ropes,
    }
    period = 1
    if settings.get("attention.sliding_window"):
        own["sliding_window"] = settings.count("attention.sliding_window")
        period = settings.count("attention.sliding_window_pattern", 6)
    if settings.get("final_logit_softcapping"):
        own["final_logit_softcapping"] = settings.real("final_logit_softcapping")
    return own | {"layer_types": layer_kinds(config["num_hidden_layers"], period)}


def _phi3(settings: Settings, config: Config) -> Config:
    original = settings.count("rope.scaling.original_context_length", 4096)
    share = settings.count("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    rope = config["rope_parameters"] | {"partial_rotary_factor": share}
    if "rope_factors_long.weight" in settings.contents.tensors:
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        for name in ("long", "short"):
            rope[f"{name}_factor"] = settings.numbers(f"rope_factors_{name}.weight")
        if settings.get("rope.scaling.attn_factor"):
            rope["attention_factor"] = settings.real("rope.scaling.attn_factor")
    windowed = settings.get("attention.sliding_window")
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": settings.count("attention.sliding_window") if windowed else None,
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    modules: Mapping[str, str]
    """Transformers' name for each module of a block."""
    own_config: Callable[[Settings, Config], Config] = lambda settings, config: {}
    interleaved: bool = False
    """The converter interleaved the two halves of each query and key head."""
    raised_norms: bool = False
    """The converter added one to the weight of each norm."""


_DENSE = _NORMS | _ATTENTION | _MLP
_GEMMA = _GEMMA_NORMS | _ATTENTION | _MLP
ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", _DENSE, _llama, interleaved=True),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _DENSE),
    "qwen2moe": Architecture(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        _NORMS | _ATTENTION | _QWEN_EXPERTS | _SHARED_EXPERT,
        _qwen2_moe,
    ),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _DENSE | _HEAD_NORMS, _biases),
    "qwen3moe": Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _NORMS | _ATTENTION | _HEAD_NORMS | _QWEN_EXPERTS,
        _qwen3_moe,
    ),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", _GEMMA, _gemma2, raised_norms=True),
    "gemma3": Architecture(
        "gemma3_text", "Gemma3ForCausalLM", _GEMMA | _HEAD_NORMS, _gemma3, raised_norms=True
    ),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _NORMS | _PHI, _phi3),
}
_MIXTRAL = Architecture(
    "mixtral",
    "MixtralForCausalLM",
    _NORMS | _ATTENTION | _MIXTRAL_EXPERTS,
    _mixtral,
    interleaved=True,
)
BY_TYPE = {x.model_type: (name, x) for name, x in [*ARCHITECTURES.items(), ("llama", _MIXTRAL)]}
"""By transformers' model type, with GGUF's name."""
BY_TYPE["mistral"] = BY_TYPE["llama"]


@dataclass(frozen=True)
class Target:
    """Where a GGUF tensor goes in the float model, and what must be undone."""

    key: str
    stacked: bool = False
    """The tensor is a stack of experts, and the key has ``{}`` for the number of each."""
    head: int | None = None
    """The rows in a head, where those are interleaved."""
    raised: bool = False
    shape: tuple[int, ...] | None = None
    """The float model's, where the file has another."""
    vector: bool = False
    """The file holds a matrix of one row as a vector."""


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    config: Config

    def target(self, name: str) -> Target | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        (block, module, kind), architecture = match.groups(), self.architecture
        if block is None and module in _OUTER:
            key = f"{_OUTER[module]}.{kind}"
        elif block is not None and module in architecture.modules:
            key = f"model.layers.{block}.{architecture.modules[module]}.{kind}"
        else:
            return None
        interleaved = architecture.interleaved and module in ("attn_q", "attn_k")
        raised = architecture.raised_norms and name.endswith("norm.weight")
        if module == "ffn_gate_inp_shexp":
            return Target(key, shape=(1, self.config["hidden_size"]), vector=True)
        return Target(key, "{}" in key, self.config["head_dim"] if interleaved else None, raised)

    def names(self) -> Iterator[str]:
        """Yield the name of every tensor that the model may have."""
        blocks = range(self.config["num_hidden_layers"])
        inner = (f"blk.{block}.{name}" for block in blocks for name in self.architecture.modules)
        return (f"{name}.{kind}" for name in (*_OUTER, *inner) for kind in ("weight", "bias"))


def _known_name(contents: Contents) -> str | None:
    """A LoRA or a projector names its model's architecture too, but has other tensors."""
    name, kind = (
        contents.metadata.get("general.architecture"),
        contents.metadata.get("general.type"),
    )
    return name if name in ARCHITECTURES and kind in (None, "model") else None


def without_fusion(contents: Contents) -> Contents:
    """Cut each ``attn_qkv`` that the converter fused into the rows of its q, k and v."""
    if not (name := _known_name(contents)) or "attn_qkv" in ARCHITECTURES[name].modules:
        return contents
    settings, tensors = Settings(contents, name, lambda name: []), {}
    for key, tensor in contents.tensors.items():
        if not (match := _NAME.fullmatch(key)) or match[2] != "attn_qkv":
            tensors[key] = tensor
            continue
        heads = settings.count("attention.head_count")
        shared, start = settings.count("attention.head_count_kv", heads), tensor.start
        total = heads + 2 * shared
        if not tensor.shape or tensor.shape[0] % total or tensor.nbytes % tensor.shape[0]:
            raise damaged(contents.path, f"tensor {key!r} does not hold the rows of {total} heads")
        for role, count in (("q", heads), ("k", shared), ("v", shared)):
            if (own := key.replace("qkv", role)) in contents.tensors:
                raise damaged(contents.path, f"it has both {key!r} and {own!r}")
            shape = (tensor.shape[0] // total * count, *tensor.shape[1:])
            tensors[own] = replace(
                tensor, shape=shape, start=start, nbytes=tensor.nbytes // total * count
            )
            start += tensors[own].nbytes
    return replace(contents, tensors=tensors)


def find_model(contents: Contents, numbers: Callable[[str], list[float]]) -> Model | None:
    """Make the config of a known architecture, and check the tensors against it."""
    if not (name := _known_name(contents)):
        return None
    settings, architecture = Settings(contents, name, numbers), ARCHITECTURES[name]
    if name == "llama" and settings.get("expert_count"):
        architecture = _MIXTRAL
    config = _common_config(settings)
    config |= {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    model = Model(architecture, config | architecture.own_config(settings, config))
    check_shapes(contents, model)
    return model


def _common_config(settings: Settings) -> Config:
    contents = settings.contents
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    # Older Llama files give the width of a head only as the width of its rotation.
    rotated = settings.get("rope.dimension_count") if settings.prefix == "llama" else None
    head = settings.count("attention.key_length", rotated or hidden // heads)
    layers = settings.count("block_count")
    if layers > len(contents.tensors):
        raise damaged(contents.path, f"it has too few tensors for its block_count of {layers:,}")
    if "token_embd.weight" not in contents.tensors:
        raise damaged(contents.path, "tensor 'token_embd.weight' is missing")
    config: Config = {
        "vocab_size": (*contents.tensors["token_embd.weight"].shape, 0)[0],
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings, head),
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        "dtype": "float32",
    }
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = contents.metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        known = type(token) is int and 0 <= token < config["vocab_size"]
        config[f"{ours}_token_id"] = token if known else None
    return config


def _rope(settings: Settings, head: int) -> Config:
    theta, kind = settings.real("rope.freq_base", 10000.0), settings.get("rope.scaling.type")
    rope: Config = {"rope_type": "default", "rope_theta": theta}
    context = settings.count("context_length")
    if kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": settings.real("rope.scaling.factor", 1.0)}
    elif kind is None and settings.get("rope.scale_linear"):
        rope |= {"rope_type": "linear", "factor": settings.real("rope.scale_linear")}
    elif kind not in (None, "none", "longrope"):
        raise UnsupportedError(
            f"{settings.contents.path} has the unknown rope scaling {kind!r}. Upgrade quantkeep."
        )
    if kind == "yarn":
        original = settings.count("rope.scaling.original_context_length", context)
        rope["original_max_position_embeddings"] = original
        for ours, theirs in _YARN.items():
            if settings.get(f"rope.scaling.yarn_{theirs}"):
                rope[ours] = settings.real(f"rope.scaling.yarn_{theirs}")
        if settings.get("rope.scaling.attn_factor"):  # It multiplies YaRN's own.
            usual = 1 + 0.1 * math.log(rope["factor"])
            rope["attention_factor"] = usual * settings.real("rope.scaling.attn_factor")
    if "rope_freqs.weight" in settings.contents.tensors:
        divisors = settings.numbers("rope_freqs.weight")
        if len(divisors) * 2 != head:
            cause = f"tensor 'rope_freqs.weight' does not fit heads of {head}"
            raise damaged(settings.contents.path, cause)
        rope |= _divided_frequencies(divisors, theta, context)
    return rope


def llama3_divisors(
    count: int, theta: float, factor: float, low: float, high: float, original: int
) -> list[float]:
    """GGUF keeps only what Llama 3's settings work out to: a divisor for each frequency."""
    turns = (original / (2 * math.pi * theta ** (index / count)) for index in range(count))
    shares = (min(max((x - low) / (high - low), 0), 1) if high != low else x > low for x in turns)
    return [1 / ((1 - share) / factor + share) for share in shares]


def _divided_frequencies(divisors: list[float], theta: float, context: int) -> Config:
    factor, low, high, original = max(divisors), 1.0, 4.0, 8192
    expected = llama3_divisors(len(divisors), theta, factor, low, high, original)
    if all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(divisors, expected, strict=True)):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": original,
        }
    # LongRoPE takes any divisors, and with these settings does nothing else.
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def check_shapes(contents: Contents, model: Model) -> None:
    config, modules = model.config, model.architecture.modules
    hidden, head = config["hidden_size"], config["head_dim"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    experts = config.get("num_experts") or config.get("num_local_experts")
    shared = config.get("shared_expert_intermediate_size")
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_qkv": (queries + 2 * keys, hidden),
        "attn_output": (hidden, queries),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner if "ffn_gate" in modules else 2 * inner, hidden),
        "ffn_down": (hidden, inner),
        "ffn_gate_inp": (experts, hidden),
        "ffn_gate_exps": (experts, inner, hidden),
        "ffn_up_exps": (experts, inner, hidden),
        "ffn_down_exps": (experts, hidden, inner),
        "ffn_gate_shexp": (shared, hidden),
        "ffn_up_shexp": (shared, hidden),
        "ffn_down_shexp": (hidden, shared),
    }

    def require(module: str, shape: tuple[Any, ...], needed: bool = True) -> None:
        for name, wanted in ((f"{module}.weight", shape), (f"{module}.bias", shape[:-1] or shape)):
            tensor = contents.tensors.get(name)
            if tensor is None and needed and name.endswith("weight"):
                raise damaged(contents.path, f"tensor {name!r} is missing")
            if tensor is not None and tensor.shape not in (wanted, (1, *wanted)):
                cause = f"has shape {list(tensor.shape)} where the settings imply {list(wanted)}"
                raise damaged(contents.path, f"tensor {name!r} {cause}")

    require("token_embd", (config["vocab_size"], hidden))
    require("output", (config["vocab_size"], hidden), needed=False)
    require("output_norm", (hidden,))
    layers = config["num_hidden_layers"]
    for block in range(layers):
        for module in modules:
            require(f"blk.{block}.{module}", shapes.get(module, (hidden,)))
    for name in contents.tensors:
        if (match := _NAME.fullmatch(name)) and int(match[1] or 0) >= layers:
            raise damaged(contents.path, f"tensor {name!r} is past its block_count of {layers}")
