"""The rules of mlx-lm, from ``mlx_lm/models``. It passes over any setting that it does not know."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantkeep.formats.gguf_models import layer_kinds, window_of
from quantkeep.runtimes.served import Fault, Finding, Runtime, Served

_AGAIN = "Run `quantkeep convert --to mlx`."
_ELSEWHERE = "Serve the model elsewhere, with `quantkeep convert --to compressed-tensors`."
_SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope")
_GELU = {"hidden_activation": (None, "gelu_new", "gelu_pytorch_tanh")}
_CAUSAL = {"use_bidirectional_attention": (None, False)}

WINDOW = Fault(
    "It ignores this model's sliding window, so it is right only for texts that fit in one.",
    "If yours do, allow a lossy conversion (--allow-lossy).",
    silent=True,
)
LONG_FACTORS = Fault(
    "It takes the long rope factors for texts of any length, so short ones get other outputs.",
    "To accept that, allow a lossy conversion (--allow-lossy).",
    silent=True,
)


@dataclass(frozen=True)
class Model:
    """What mlx-lm's class for a model type does with a config."""

    scalings: tuple[str, ...] = _SCALINGS
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Settings that it does not read, with the values that it computes with."""
    sets_head: bool = True
    """Whether it reads ``head_dim``."""
    biases: bool = False
    """Whether it reads ``attention_bias``."""


_LLAMA = Model(biases=True)
MODELS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": Model((), sets_head=False),
    "qwen2": Model(sets_head=False),
    "qwen3": Model(),
    "qwen2_moe": Model(
        (),
        fixed={
            "norm_topk_prob": (None, False),
            "decoder_sparse_step": (None, 1),
            "mlp_only_layers": (None, []),
            "qkv_bias": (None, True),
        },
        sets_head=False,
    ),
    "qwen3_moe": Model(()),
    "gemma2": Model((), fixed=_GELU | _CAUSAL),
    "gemma3_text": Model(
        fixed=_GELU
        | _CAUSAL
        | {"attn_logit_softcapping": (None,), "final_logit_softcapping": (None,)},
    ),
    "phi3": Model(("longrope",), sets_head=False),
}
"""The model types whose classes were read. Each is tested against transformers."""


def _rope(served: Served) -> Iterator[Finding]:
    config, model = served.config, MODELS[served.model_type]
    stated = config.get("rope_parameters") or {}
    stated = stated.get("full_attention") or stated
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("type") or scaling.get("rope_type") or "default"
    wanted = stated.get("rope_theta"), stated.get("rope_type", "default")
    # Only its class for Qwen 3 looks inside rope_parameters.
    if stated and wanted != (config.get("rope_theta"), kind) and served.model_type != "qwen3":
        cause = "It reads rope_theta and rope_scaling only at the top level of the config."
        yield Fault(cause, _AGAIN, silent=True), ()
    elif kind not in ("default", *model.scalings):
        yield Fault(f"It ignores this model's {kind} rope scaling.", _ELSEWHERE, silent=True), ()
    elif kind in ("yarn", "longrope") and (
        scaling.get("attention_factor") or not scaling.get("truncate", True)
    ):
        yield Fault(f"It ignores {kind}'s attention_factor and truncate.", _ELSEWHERE, True), ()
    elif kind == "longrope" and scaling.get("short_factor") != scaling.get("long_factor"):
        yield LONG_FACTORS, ()


def _window(served: Served) -> Iterator[Finding]:
    config = served.config
    if served.model_type == "gemma3_text":
        kinds, period = config.get("layer_types"), config.get("sliding_window_pattern", 6)
        if kinds and kinds != layer_kinds(len(kinds), period):
            cause = (
                "It takes the full layers from sliding_window_pattern, and not from layer_types."
            )
            yield Fault(cause, _AGAIN, silent=True), ()
    elif window_of(config):  # Its Llama has one, but only beside a full layer.
        yield WINDOW, ()
    elif window_of(config) and not config.get("layer_types"):
        yield Fault("It slides only the layers that layer_types names.", _AGAIN, True), ()


def _settings(served: Served) -> Iterator[Finding]:
    config, model = served.config, MODELS[served.model_type]
    fixed = (
        {"hidden_act": (None, "swish", "silu")} if "hidden_activation" not in model.fixed else {}
    )
    for name, values in (fixed | dict(model.fixed)).items():
        if config.get(name) not in values:
            cause = f"The config's {name} is {config[name]!r}, and it always takes {values[-1]!r}."
            yield Fault(cause, _ELSEWHERE, silent=True), ()
    head, heads = config.get("head_dim"), config.get("num_attention_heads")
    if not model.sets_head and head and heads and head * heads != config.get("hidden_size"):
        yield Fault("It does not read this model's head_dim.", _ELSEWHERE), ()
    if config.get("attention_bias") and not model.biases:
        yield Fault("It has no place for this model's attention biases.", _ELSEWHERE), ()
    if served.model_type == "gemma2" and "lm_head.weight" in served.tensors:
        cause = "It always takes Gemma 2's embedding for its head, and this model has another."
        yield Fault(cause, f"Leave the head tied. {_ELSEWHERE}"), ["lm_head"]
    if served.model_type.startswith("qwen") and "num_local_experts" in config:
        yield from [(Fault("It needs num_experts.", _AGAIN), ())] * ("num_experts" not in config)


def _model(served: Served) -> Iterator[Finding]:
    for rule in (_rope, _window, _settings) if served.model_type in MODELS else ():
        yield from rule(served)


def _converted(served: Served) -> Iterator[Finding]:
    cause = "It converts only some schemes of this format as it loads, and rounds their offsets."
    yield Fault(cause, _AGAIN), ()


_OTHERS = ("awq", "gptq", "compressed-tensors")
RUNTIME = Runtime(
    "mlx",
    "0.32.2",
    {"mlx": [_model], "float": [_model], **{method: [_converted] for method in _OTHERS}},
    on_request=("float", *_OTHERS),
)
