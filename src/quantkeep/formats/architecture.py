"""What each layer of a model is, under its name on disk. Here that is filled from the usual names.

``models/architecture.py`` fills it from the model's own classes, where its library is installed.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from quantkeep.errors import LibraryError

PLAIN_TYPES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2"}
)
"""The model types whose names say it all, and which transformers loads without renaming."""
CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_EMBEDDING = re.compile(r"(embed(?!_out)\w*|_emb|(^|\.)(wte|wpe|shared|relative_attention_bias))$")
_NORM = re.compile(r"(norm\w*|(^|\.)ln(_\w+)?)$", re.IGNORECASE)
_HEADS = {"lm_head", "embed_out", "classifier", "score", "qa_outputs"}
_GATES = {"gate", "wg", "gating", "shared_expert_gate", "gate_network"}
_TOWER = re.compile(
    r"(^|\.)(visual|vpm|(vision|audio|image|video)_(tower|model|encoder|embed\w*|projection)"
    r"|(multi_modal|mm)_projector\w*|connector|merger|embed_(vision|audio))(\.|$)"
)
_EXPERT = re.compile(r"(^|\.)\w*experts\.(expert_)?\d+\.")
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


@dataclass(frozen=True)
class Architecture:
    """A layer's path is its weight's key without ``.weight``. A stack's path is its key."""

    linears: frozenset[str] = frozenset()
    """With heads, routers, and each matrix of an expert that is stored by itself."""
    convolutions: frozenset[str] = frozenset()
    stacks: frozenset[str] = frozenset()
    """Tensors that hold one matrix for each expert."""
    transposed: frozenset[str] = frozenset()
    """The stacks and GPT-2's ``Conv1D`` layers whose matrices are inputs by outputs."""
    embeddings: frozenset[str] = frozenset()
    heads: frozenset[str] = frozenset()
    routers: frozenset[str] = frozenset()
    vision: frozenset[str] = frozenset()
    """The layers of a language model's vision and audio towers, and of their projectors."""
    recut: frozenset[str] = frozenset()
    """The layers that transformers cuts, joins or reorders as it loads them, experts aside."""
    splits: bool = False
    """Whether transformers' table makes several weights of one, whatever this file holds."""
    merged: frozenset[str] = frozenset()
    """The layers of single experts that are loaded into stacks."""
    unstacked: frozenset[str] = frozenset()
    """The layers of single experts, where transformers' table knows only whole stacks."""
    initialized: frozenset[str] = frozenset()
    """The layers whose ``weight`` transformers reads as it starts the modules around them."""
    wide: frozenset[str] = frozenset()
    """The layers that transformers keeps in float32, and so never gives to most quantizers."""
    modules: Mapping[str, str] | None = field(default_factory=dict)
    """Transformers' path for each layer that it renames, or ``None`` if that is not known."""

    @cached_property
    def layers(self) -> frozenset[str]:
        """All that could be quantized."""
        return self.linears | self.convolutions | self.stacks | self.transposed

    def is_expert(self, path: str) -> bool:
        return path in self.stacks or is_one_expert(path)

    def module_of(self, path: str) -> str:
        if self.modules is None:
            raise LibraryError(
                f"Transformers may load {path!r} under another name, and only it can say which. "
                "Install a transformers that can build the model from its config."
            )
        return self.modules.get(path, path)


def scales_when_tied(config: Mapping[str, Any]) -> bool:
    """In T5's family ``tie_word_embeddings`` also scales the logits, so it must never change."""
    family = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers", "udop")
    return config.get("model_type") in family


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """For a head with values of its own. Transformers 5 keeps such a one in any case."""

    def without_ties(item: Any) -> Any:
        if not isinstance(item, dict) or scales_when_tied(item):
            return item
        return {
            k: False if k == "tie_word_embeddings" else without_ties(x) for k, x in item.items()
        }

    return without_ties(
        config | ({} if scales_when_tied(config) else {"tie_word_embeddings": False})
    )


def path_of(key: str) -> str:
    return key.removesuffix(".weight")


def with_roles(
    kinds: Mapping[str, Collection[str]], every: Collection[str], **known: Any
) -> Architecture:
    """Find heads, routers and towers among the layers of these kinds. ``every`` has all paths."""
    fields = {kind: frozenset(paths) for kind, paths in kinds.items()}
    layers = Architecture(**fields).layers  # type: ignore[arg-type]
    mixtures = {
        path[: found.start()] for path in every if (found := re.search(r"\w*experts", path))
    }
    towers = frozenset(filter(_TOWER.search, layers))
    # Where no language model is beside it, the tower is the model.
    is_language_model = any(_EMBEDDING.search(p) and not _TOWER.search(p) for p in every)
    roles: dict[str, Any] = {
        "heads": frozenset(filter(is_head, layers)) | known.pop("heads", frozenset()),
        "routers": frozenset(path for path in layers if _is_router(path, mixtures)),
        "vision": towers if known.pop("generates", is_language_model) else frozenset(),
    }
    return Architecture(**fields, **roles, **known)  # type: ignore[arg-type]


def from_names(
    config: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    classes: Mapping[str, str] | None = None,
) -> Architecture:
    """``classes`` has each module's class name, where a saved model recorded that."""
    names = ("linears", "convolutions", "stacks", "transposed", "embeddings")
    kinds: dict[str, list[str]] = {kind: [] for kind in names}
    for key, shape in shapes.items():
        path, name = path_of(key), (classes or {}).get(path_of(key))
        if len(shape) == 3 and re.search(r"experts\.\w*proj$", path):
            kinds["stacks"].append(key)
            kinds["transposed"] += [key] * str(config.get("model_type")).startswith(
                ("llama4", "gpt_oss")
            )
        elif path == key or len(shape) < 2 or 0 in shape:
            continue
        elif "Embed" in name if name else is_embedding(path):
            kinds["embeddings"].append(path)
        elif re.search("Norm|NonDynamically|Bilinear", name) if name else _NORM.search(path):
            continue
        elif name == "Conv1D" or is_conv1d(config, key):
            kinds["transposed"].append(path)
        else:
            kinds["linears" if len(shape) == 2 else "convolutions"].append(path)
    if config.get("model_type") in PLAIN_TYPES and "CausalLM" in str(config.get("architectures")):
        kinds["linears"].append("lm_head")  # A tied one is not stored.
    renames = "model_type" in config and config["model_type"] not in PLAIN_TYPES
    return with_roles(kinds, [*map(path_of, shapes)], modules=None if renames else {})


def _is_router(path: str, mixtures: Collection[str]) -> bool:
    """A gate routes only where experts are beside it. Elsewhere it is half of a gated MLP."""
    parts = path.split(".")
    return any(
        "router" in part or (part in _GATES and "".join(f"{p}." for p in parts[:at]) in mixtures)
        for at, part in enumerate(parts)
    )


def is_one_expert(path: str) -> bool:
    return _EXPERT.search(path) is not None


def is_head(path: str) -> bool:
    return not _HEADS.isdisjoint(path.split("."))


def is_embedding(path: str) -> bool:
    return _EMBEDDING.search(path) is not None


def is_conv1d(config: Mapping[str, Any], key: str) -> bool:
    """Whether the float model holds this weight as inputs by outputs, as GPT-2 does."""
    name = path_of(key).rpartition(".")[2]
    return config.get("model_type") in _CONV1D_MODELS and name in CONV1D_NAMES


def fused_groups(paths: Iterable[str]) -> list[tuple[str, ...]]:
    """Find the layers that servers load as one, and which therefore need one scheme and scale."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for path in sorted(paths):
        parent, _, name = path.rpartition(".")
        for members in (members for members in _FUSED if name in members):
            groups.setdefault((parent, members), []).append(path)
    return [tuple(group) for group in groups.values() if len(group) > 1]
