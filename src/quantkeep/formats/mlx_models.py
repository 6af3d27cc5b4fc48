"""Undoing what mlx-lm's ``sanitize`` methods make of transformers' tensors.

They stack experts, put a convolution's channels last, cut some layers in two, add one to some
norms, and leave out vision towers. All of it is undone in the manifest, by views of what is stored.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import LayerRecord, Manifest, View
from quantkeep.errors import warn
from quantkeep.formats import records
from quantkeep.formats.architecture import is_conv1d
from quantkeep.formats.protocol import StoredFiles

Config = dict[str, Any]
_Renames = tuple[tuple[str, str], ...]

_STACK = re.compile(
    r"(.*?)(?:\.experts)?\.(?:switch_mlp|switch_glu|experts)\.((?:gate|up|down)_proj|fc[12])"
    r"\.(weight|bias)"
)
_TOWER = re.compile(r"(model\.)?(vis(ion|ual)|audio|embed_(vision|audio)|multi_modal)")
_RAISED = re.compile(r"(\.(input|post_attention)_layernorm|model\.norm|\.[qk]_norm)\.weight$")
_RAISING = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_NUMBERED: _Renames = (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))
_EXPERT_NUMBERS = tuple((rf"(experts\.\d+)\.{old}", rf"\1.{new}") for old, new in _NUMBERED)
_RENAMES: dict[str, _Renames] = {
    **dict.fromkeys(("mixtral", "phimoe", "minimax", "minimax_m2"), _EXPERT_NUMBERS),
    "lfm2_moe": _NUMBERED,
    "nemotron_h": ((r"(\d)\.fc1", r"\1.up_proj"), (r"(\d)\.fc2", r"\1.down_proj")),
    "laguna": ((r"gate\.proj\.", "gate."), (r"gate(?=\.e_score)", "experts")),
    "bailing_moe": ((r"gate\.gate_proj\.", "gate."),),
    "exaone_moe": ((r"gate\.(?=e_score)", ""),),
    "granitemoehybrid": ((r"\.mlp\.down_proj\.", ".shared_mlp.output_linear."),),
    "gpt2": ((r"^model\.", "transformer."),),
    "gptj": ((r"^model\.", "transformer."),),
    "gpt_neox": (
        (r"^model\.h\.", "model.layers."),
        (r"^model\.embed_out\.", "embed_out."),
        (r"^model\.", "gpt_neox."),
    ),
}
"""By model type, what is replaced in each key once the experts are apart."""
_TO_INNER: _Renames = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
)
_TO_VISUAL = (*_TO_INNER, (r"^vision_tower\.", "model.visual."))
_TO_IDEFICS = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.", "model.text_model."),
    (r"^(?=(vision_model|connector)\.)", "model."),
)
_WITH_TOWERS: dict[str, _Renames] = {
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl"), ((r"^language_model\.", ""), (r"^vision_tower\.", "visual."))
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _TO_VISUAL),
    **dict.fromkeys(("idefics3", "smolvlm"), _TO_IDEFICS),
    **dict.fromkeys(("gemma3", "llava", "paligemma"), ()),
    "mistral3": ((r"^vision_tower\.vision_model\.", "vision_tower."),),
}
"""The same for models that have kept their towers, as mlx-vlm's do."""
_TO_TEXT: _Renames = ((r"^language_model\.", ""), (r"^model\.language_model\.", "model."))
_TEXT_TYPES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen2"),
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
"""Language models that transformers has no class for, and the plain ones that mlx-lm runs."""
_REWORKED = (
    *("bailing_hybrid", "dbrx", "deepseek_v41", "deepseek_v41_text", "falcon_h1", "kimi_k3"),
    *("kimi_linear", "minimax_m3_vl", "muse_glimmer", "muse_spark", "nanochat", "rwkv7", "step3p5"),
)
"""Model types that mlx-lm changes in other ways."""


class _Stacks(NamedTuple):
    """How a model holds its experts, if transformers takes them only as whole stacks."""

    names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    turned: bool = False
    """They are inputs by outputs."""
    alternate: bool = False
    """The outputs of gate and up take turns."""


_GRANITE = _Stacks(("input_linear.weight", "output_linear.weight"))
_WHOLE_STACKS = {
    "gpt_oss": _Stacks(turned=True, alternate=True),
    **dict.fromkeys(("llama4", "llama4_text", "qwen3_vl_moe"), _Stacks(turned=True)),
    **dict.fromkeys(("gemma4", "gemma4_text", "mistral4"), _Stacks()),
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), _GRANITE),
}


@dataclass
class _Model:
    """Each weight is a layer, or else a view of floats."""

    files: StoredFiles
    weights: dict[str, LayerRecord | View]
    views: dict[str, Any] = field(default_factory=dict)

    def view(self, name: str) -> View:
        return self.views.get(name) or records.whole_view(name, self.files.entry(name))

    def named(self, view: View) -> str:
        """Return the name of a tensor that is this view."""
        if view == records.whole_view(view.base, self.files.entry(view.base)):
            return view.base
        self.views[name := records.name_of(view)] = view
        return name

    def take_layer(self, key: str) -> LayerRecord:
        if isinstance(layer := self.weights.get(key), LayerRecord):
            del self.weights[key]
            return layer
        return records.float_layer(self.named(view := self.take_floats(key)), view)

    def take_floats(self, key: str) -> View:
        if not isinstance(view := self.weights.pop(key, None), View):
            raise self.files.error(key, "is missing, though the rest of its layer is there")
        return view

    def stems(self, ending: str) -> list[str]:
        return [key.removesuffix(ending) for key in self.weights if key.endswith(ending)]

    def rewrite(self, change: Callable[[str, Any], dict[str, Any]]) -> None:
        """Put what ``change`` returns in the place of each weight."""
        changed: dict[str, LayerRecord | View] = {}
        for key, weight in self.weights.items():
            if not changed.keys().isdisjoint(made := change(key, weight)):
                raise self.files.error(key, "would get the name of another tensor")
            changed |= made
        self.weights = changed

    def rename(self, renames: _Renames) -> None:
        for pattern, new in renames:
            self.rewrite(lambda key, x: {re.sub(pattern, new, key): x})  # noqa: B023


def is_mlx(files: StoredFiles) -> bool:
    """Its floats need undoing too, and only their header tells."""
    return files.method == "mlx" or files.metadata.get("format") == "mlx"


def as_transformers(files: StoredFiles, manifest: Manifest) -> Manifest:
    """Return a described manifest with transformers' keys, shapes, values and config."""
    if manifest.model_config is None or manifest.model_config.library != "transformers":
        return manifest
    config = manifest.model_config.config
    kind, has_towers = str(config.get("model_type")), any(map(_TOWER.match, manifest.floats or ()))
    if kind in _REWORKED or (has_towers and kind not in _WITH_TOWERS):
        warn(
            f"{files.checkpoint.path} is a {kind!r} model, which MLX may rearrange in a way that "
            "is not undone. Its tensors keep MLX's names and layout, and transformers may need "
            "others."
        )
        return manifest
    model = _Model(files, {}, dict(manifest.tensors))
    for key, name in (manifest.floats or {}).items():
        model.weights[key] = manifest.layers[key] if name is None else model.view(name)
    raised = kind.removesuffix("_text") in _RAISING and any(
        key.endswith("conv1d.weight") and x.shape[-1:] == (1,) for key, x in model.weights.items()
    )

    if has_towers:
        model.rename(_WITH_TOWERS[kind])
    elif any(key.startswith(("language_model.", "model.language_model.")) for key in model.weights):
        model.rename(_TO_TEXT)
        config = _of_the_language_model(config, tied="lm_head.weight" not in model.weights)
        kind = config["model_type"]
    _join_latent_attention(model)
    if kind in _WHOLE_STACKS:
        _join_experts(model, _WHOLE_STACKS[kind])
    for stem in model.stems(".mlp.gate_proj.weight") if kind == "granitemoehybrid" else ():
        model.weights[f"{stem}.shared_mlp.input_linear.weight"] = _gate_and_up(model, f"{stem}.mlp")
    model.rewrite(lambda key, weight: _unstacked(model, key, weight))
    model.rewrite(lambda key, weight: {key: _in_torch_order(files, key, weight)})
    model.rename(_RENAMES.get(kind, ()))
    return _manifest_of(model, manifest, config, raised)


def _manifest_of(model: _Model, manifest: Manifest, config: Config, raised: bool) -> Manifest:
    weights = model.weights
    layers = {key: x for key, x in weights.items() if isinstance(x, LayerRecord)}
    floats = {key: model.named(x) if isinstance(x, View) else None for key, x in weights.items()}
    used = {*floats.values(), *(name for x in layers.values() for name in x.parts.values())}
    # Transformers' norms multiply by ``1 + weight``, and MLX's hold that sum.
    updates = {
        key: [LayerRecord("less one", x.dtype, x.shape, {}, "gguf.decrement")]
        for key, x in weights.items()
        if raised and len(x.shape) == 1 and _RAISED.search(key) and not _TOWER.match(key)
    }
    assert manifest.model_config is not None
    name = (config.get("architectures") or [manifest.model_config.class_name])[0]
    return msgspec.structs.replace(
        manifest,
        tensors={name: view for name, view in model.views.items() if name in used},
        layers=layers,
        floats=floats,
        updates=updates,
        turned=[key for key in layers if is_conv1d(config, key)],
        model_config=msgspec.structs.replace(manifest.model_config, class_name=name, config=config),
    )


def _unstacked(model: _Model, key: str, weight: LayerRecord | View) -> dict[str, Any]:
    """Give each expert its own layers, as quantized files have them."""
    match = _STACK.fullmatch(key)
    if not match or len(weight.shape) != 2 + (match[3] == "weight"):
        return {key: weight}
    if len(model.views) + len(model.weights) + weight.shape[0] > MAX_TENSORS:
        raise model.files.error(key, f"is past the limit of {MAX_TENSORS:,} tensors")

    def expert(at: int) -> LayerRecord | View:
        if isinstance(weight, View):
            return records.item_of(weight, at)
        parts = {
            role: model.named(records.item_of(model.view(name), at))
            for role, name in weight.parts.items()
        }
        return msgspec.structs.replace(weight, shape=weight.shape[1:], parts=parts)

    numbers = range(weight.shape[0])
    return {f"{match[1]}.experts.{at}.{match[2]}.{match[3]}": expert(at) for at in numbers}


def _in_torch_order(files: StoredFiles, key: str, weight: LayerRecord | View) -> Any:
    if isinstance(weight, View) and not weight.shape and ".act_fn.alpha_" in key:
        return records.unsqueezed(weight)
    if not isinstance(weight, View) or not key.endswith(".weight"):
        return weight
    rank = len(weight.shape)
    if rank == 2 and is_conv1d(files.config, key):
        return records.permuted(weight, (1, 0))
    # mlx-lm also loads a depthwise convolution in torch's order, and tells that by its shape.
    if (rank == 3 and weight.shape[1] != 1) or (rank > 3 and files.metadata.get("format") == "mlx"):
        return records.permuted(weight, (0, rank - 1, *range(1, rank - 1)))
    return weight


def _join_latent_attention(model: _Model) -> None:
    """A head's rows of ``kv_b_proj`` are its ``embed_q``, transposed, and its ``unembed_out``."""
    for stem in model.stems("embed_q.weight"):
        keys, values = (model.take_layer(f"{stem}{x}.weight") for x in ("embed_q", "unembed_out"))
        match keys.shape, values.shape:
            case (heads, rank, key_size), (count, size, width) if (heads, rank) == (count, width):
                shape = (heads * (key_size + size), rank)
            case _:
                raise model.files.error(f"{stem}embed_q.weight", "does not fit its unembed_out")
        joined = records.woven([records.turned(keys), values], [key_size, size], shape)
        model.weights[f"{stem}kv_b_proj.weight"] = joined


def _gate_and_up(model: _Model, stem: str, alternate: bool = False) -> LayerRecord:
    gate, up = (model.take_layer(f"{stem}.{name}_proj.weight") for name in ("gate", "up"))
    if gate.shape != up.shape or len(gate.shape) < 2:
        raise model.files.error(f"{stem}.gate_proj.weight", "does not fit its up_proj")
    *stack, rows, columns = gate.shape
    return records.woven([gate, up], [1 if alternate else rows] * 2, (*stack, 2 * rows, columns))


def _join_experts(model: _Model, stacks: _Stacks) -> None:
    for stem in model.stems(".gate_proj.weight"):
        if not (match := _STACK.fullmatch(f"{stem}.gate_proj.weight")):
            continue
        both, down = (f"{match[1]}.{name}" for name in stacks.names)
        model.weights[both] = _gate_and_up(model, stem, stacks.alternate)
        model.weights[down] = model.take_layer(f"{stem}.down_proj.weight")
        for key in (both, down) if stacks.turned else ():
            model.weights[key] = records.turned(model.take_layer(key))
        if stacks.alternate and f"{stem}.gate_proj.bias" in model.weights:
            model.weights[f"{down}_bias"] = model.take_floats(f"{stem}.down_proj.bias")
            halves = [model.take_floats(f"{stem}.{name}_proj.bias") for name in ("gate", "up")]
            columns = [records.unsqueezed(half) for half in halves]  # So each value is a row.
            layers = [records.float_layer(model.named(column), column) for column in columns]
            shape = (*halves[0].shape[:-1], 2 * math.prod(halves[0].shape[-1:]))
            model.weights[f"{both}_bias"] = records.woven(layers, [1, 1], shape)


def _of_the_language_model(config: Config, tied: bool) -> Config:
    """mlx-lm drops a model's towers and their config, so what is left is its language model."""
    inner, outer = config.get("text_config"), str(config.get("model_type"))
    if isinstance(inner, dict):
        shared = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
        config = {key: config[key] for key in shared if key in config} | inner
    kind = _TEXT_TYPES.get(outer) or str(config.get("model_type", f"{outer}_text"))
    config = config | {"model_type": kind, "tie_word_embeddings": tied}
    if outer == "qwen3_vl_moe":  # Its own class has no such setting.
        config.setdefault("norm_topk_prob", True)
    for name in ("rope_scaling", "rope_parameters") if outer in _TEXT_TYPES else ():
        if isinstance(rope := config.get(name), dict):  # For text, its three axes are one.
            plain = {k: "default" if v == "mrope" else v for k, v in rope.items()}
            config[name] = {key: value for key, value in plain.items() if "mrope" not in key}
    words = re.split(r"_(?=[a-z])", kind.removesuffix("_text"))
    return config | {"architectures": ["".join(map(str.capitalize, words)) + "ForCausalLM"]}
