"""PEFT's files of a LoRA over a base's weights, as one source that merges when it is read."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from quantkeep.container.side_files import ADAPTER_CONFIG
from quantkeep.container.swap import read_json
from quantkeep.errors import (
    CorruptCheckpointError,
    ModelMismatchError,
    QuantkeepError,
    UnsupportedError,
)
from quantkeep.formats.architecture import Architecture, is_embedding, path_of, untied
from quantkeep.formats.patterns import Patterns
from quantkeep.models.architecture import architecture_of, model_for
from quantkeep.models.experts import is_turned
from quantkeep.models.moves import Move, loading_moves
from quantkeep.weights.encodings import Encoded, FetchedParts
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, materialize

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ROLES = {
    "lora_A.weight": "a0",
    "lora_B.weight": "b0",
    "lora_embedding_A": "a0",
    "lora_embedding_B": "b0",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude0",
    "lora_magnitude_vector.weight": "magnitude0",
}
_FACTOR = re.compile(rf"(.*)\.({'|'.join(map(re.escape, _ROLES))})")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_VARIANTS = (
    *(
        "alora_invocation_tokens",
        "use_qalora",
        "layer_replication",
        "use_bdlora",
        "megatron_config",
    ),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
"""Settings under which the model is not its base plus a product."""
_OVER_THE_SAME_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal")
"""The other ways to start a LoRA also change the base, which the files do not hold."""
_PEFT = "Load it with PEFT, call merge_and_unload(), and save the result."


def adapter_file(path: Path) -> Path | None:
    """Find the weights of the adapter that a folder or a file stands for."""
    folder, names = (path, _FILES) if path.is_dir() else (path.parent, {path.name} & {*_FILES})
    found = (folder / name for name in names if (folder / name).is_file())
    return next(found, None) if (folder / ADAPTER_CONFIG).is_file() else None


def merged(adapter: Source, base: Source) -> Source:
    """The values are those of PEFT's ``merge_and_unload`` over the base's float weights."""
    where = adapter.files[0].parent
    merging = _Merging(adapter, base, read_json(where / ADAPTER_CONFIG), dict(base.weights))
    try:
        config = merging.run()
    except QuantkeepError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{where / ADAPTER_CONFIG} does not describe its tensors ({type(error).__name__}: "
            f"{error}). Restore the config that was saved with them."
        ) from error

    def release() -> None:
        base.release()
        adapter.release()

    recorded = base.model_config and msgspec.structs.replace(base.model_config, config=config)
    return replace(
        base, find_weights=lambda: merging.weights, model_config=recorded, release=release
    )


@dataclass
class _Merging:
    adapter: Source
    base: Source
    settings: dict[str, Any]
    weights: dict[str, Weight]

    @cached_property
    def _model(self) -> Any:
        recorded = self.base.model_config
        is_renamed = recorded is not None and recorded.library == "transformers"
        return model_for(recorded, self.base.checkpoint) if is_renamed else None

    @cached_property
    def _moves(self) -> dict[str, Move]:
        """By the keys of the live model, which are those that an adapter has."""
        shapes = {key: weight.float_shape for key, weight in self.weights.items()}
        moves = loading_moves(self._model, shapes) if self._model is not None else {}
        return {key: Move(shape, (key,)) for key, shape in shapes.items()} | moves

    @cached_property
    def _layers(self) -> Architecture:
        shapes = {key: weight.float_shape for key, weight in self.base.weights.items()}
        return architecture_of(self.base.model_config, shapes, self.base.checkpoint)

    def _is_conv1d(self, weight: Weight) -> bool:
        """PEFT's flag is of the last layer that it adapted, and is off over bitsandbytes."""
        if self.base.model_config is None:
            return bool(self.settings.get("fan_in_fan_out"))
        return path_of(weight.key) in self._layers.transposed

    def run(self) -> dict[str, Any]:
        """Change the weights, and return the config that is then true."""
        self._require_plain_lora()
        factors: dict[str, dict[str, Weight]] = {}
        others = {}
        for key, weight in self.adapter.weights.items():
            key = key.removeprefix("base_model.model.")
            if found := _FACTOR.fullmatch(key):
                factors.setdefault(found[1], {})[_ROLES[found[2]]] = weight
            else:
                others[key] = weight
        config = dict(self.base.model_config.config) if self.base.model_config else {}
        ends = self._ends(config)
        if ends:
            self.weights.setdefault(ends[1], replace(self.weights[ends[0]], key=ends[1]))
        for key, weight in others.items():
            self._replace(key, weight, ends)
        for module, parts in factors.items():
            self._add(module, parts)
        if ends and self.weights[ends[0]].identity != self.weights[ends[1]].identity:
            config = untied(config)
        elif ends and ends[1] not in self.base.weights:
            del self.weights[ends[1]]
        for key in filter(_is_tokens, self.base.weights):
            if self.weights[key].shape != self.base.weights[key].shape:
                config = _with(config, vocab_size=self.weights[key].shape[0])
        return config

    def _require_plain_lora(self) -> None:
        where, settings = self.adapter.path, self.settings
        if (method := str(settings.get("peft_type")).upper()) != "LORA":
            raise UnsupportedError(f"{where} holds a {method} adapter, and not a LoRA. {_PEFT}")
        if used := [name for name in _VARIANTS if settings.get(name)]:
            raise UnsupportedError(f"{where} sets {used[0]}, so it is no plain LoRA. {_PEFT}")
        if (start := str(settings.get("init_lora_weights")).lower()) not in _OVER_THE_SAME_BASE:
            raise UnsupportedError(
                f"{where} was started by {start}, which changes the base too. {_PEFT}"
            )

    def _ends(self, config: Mapping[str, Any]) -> tuple[str, str] | None:
        """The keys of a tied embedding and head. An adapter may change one and not the other."""
        tokens = next(filter(_is_tokens, self.weights), None)
        if tokens is None or self.base.model_config is None:
            return None
        head = re.sub(r"(model\.|transformer\.)?[\w]+\.weight$", "lm_head.weight", tokens, count=1)
        head = next((key for key in self.weights if key.endswith("lm_head.weight")), head)
        if head in self.weights:
            is_tied = self.weights[head].identity == self.weights[tokens].identity
        else:  # A model with a head stores it unless it is tied.
            is_tied = bool(
                re.search("CausalLM|LMHead|Generation", self.base.model_config.class_name)
            )
        return (tokens, head) if is_tied else None

    def _stored(self, key: str) -> Move:
        if key not in self._moves:
            raise self._mismatch(f"it adapts {key!r}, which the base lacks")
        return self._moves[key]

    def _whole(self, key: str) -> Weight:
        if (move := self._stored(key)).compute:
            raise UnsupportedError(
                f"{self.adapter.path} changes {key!r}, which transformers makes of other tensors "
                f"than the base's files hold. {_PEFT}"
            )
        return self.weights[move.sources[0]]

    def _mismatch(self, cause: str) -> ModelMismatchError:
        named = self.settings.get("base_model_name_or_path")
        return ModelMismatchError(
            f"{self.adapter.path} does not fit {self.base.path}: {cause}. Give the base that it "
            f"was trained over{f', which its config calls {named!r}' if named else ''}."
        )

    def _replace(self, key: str, new: Weight, ends: tuple[str, str] | None) -> None:
        """Take a trained copy of a tensor, a resized embedding, or some trained tokens."""
        module = key.removesuffix(_TOKENS)
        old = self._whole(key.replace(".base_layer.", ".") if module == key else f"{module}.weight")
        if module != key:
            rows = self.settings["trainable_token_indices"]
            if isinstance(rows, dict):
                rows = next(own for name, own in rows.items() if module.endswith(name))
            values, shape = partial(_with_rows, old, new, rows), old.shape
        else:
            values, shape = partial(materialize, new, old.dtype), new.shape
            is_vocabulary = _is_tokens(old.key) or old.key.endswith("lm_head.weight")
            if shape[is_vocabulary:] != old.float_shape[is_vocabulary:]:
                raise self._mismatch(f"{key!r} is {list(shape)}, and the base's {list(old.shape)}")
        made = Weight(old.key, shape, old.dtype, values, ("adapter", key), path=new.path)
        copies = self.settings.get("modules_to_save") or ()
        is_copy = any(path_of(key).endswith(name) for name in copies)
        # PEFT loads anything but a trained copy into the base's own tensor, which a tie shares.
        for name in ends if ends and old.key in ends and not is_copy else (old.key,):
            self.weights[name] = replace(made, key=name)

    def _add(self, module: str, parts: dict[str, Weight]) -> None:
        bare = re.sub(r"(\.base_layer)+$", "", module)
        if f"{bare}.weight" not in self._moves and self.settings.get("target_parameters"):
            return self._add_to_stack(bare, module.count(".base_layer"), parts)
        weight, a, b = self._whole(f"{bare}.weight"), parts["a0"], parts["b0"]
        embeds = "lora_embedding" in a.key
        transposed = embeds or (len(a.shape) == 2 and self._is_conv1d(weight))
        shape = (b.shape[0], *a.shape[1:])
        if (shape[::-1] if transposed else shape) != weight.float_shape or a.shape[0] != b.shape[1]:
            raise self._mismatch(
                f"its {bare!r} is {list(shape)}, and the base's {list(weight.shape)}"
            )
        scaling = self._scaling(bare, a.shape[0])
        fetched = {role: partial(_wide, x) for role, x in parts.items() if role != "bias"}
        self._update(weight, fetched, scaling, transposed != weight.turned, embeds)
        if "bias" in parts:
            bias, attributes = self._whole(f"{bare}.bias"), {"scaling": scaling, "whole": True}
            own = FetchedParts({"bias": partial(_wide, parts["bias"])})
            self._attach(bias, Encoded("peft.lora_bias", own, attributes, bias.shape, bias.dtype))
        return None

    def _add_to_stack(self, module: str, depth: int, parts: dict[str, Weight]) -> None:
        """PEFT wraps a module once for each of its parameters, with the first of them innermost."""
        if self._model is None:
            raise UnsupportedError(f"{self.adapter.path} adapts parameters of {module!r}. {_PEFT}")
        holder, wanted = self._model.get_submodule(module), self.settings["target_parameters"]
        keys = [f"{module}.{name}" for name in holder._parameters]
        key = [k for k in keys if any(f".{k}".endswith(f".{name}") for name in wanted)][-1 - depth]
        move, a, b = self._stored(key), parts["a0"], parts["b0"]
        experts, *sides = move.shape
        # Earlier releases of PEFT took every stack for inputs by outputs.
        shape = [b.shape[0], a.shape[1]]
        transposed = is_turned(holder) if sides[0] == sides[1] else shape != sides
        if (shape[::-1] if transposed else shape) != sides or a.shape[0] % experts:
            raise self._mismatch(f"its {key!r} is {shape}, and each of the base's experts {sides}")
        scaling = self._scaling(key, a.shape[0] // experts)
        if not move.runs:
            whole = {role: partial(_wide, x) for role, x in parts.items()}
            self._update(self._whole(key), whole, scaling, transposed, True, experts)
        for layer, expert, rows in _layers_of(move):
            own = partial(_factors_of, a, b, experts, expert, rows, transposed)
            sliced = {role: partial(own, role) for role in ("a0", "b0")}
            self._update(self.weights[layer], sliced, scaling, transposed, True)

    def _scaling(self, module: str, rank: int) -> float:
        alphas = list((self.settings.get("alpha_pattern") or {}).values())
        at = self._alpha_patterns.first(module)
        alpha = self.settings["lora_alpha"] if at is None else alphas[at]
        return float(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))

    @cached_property
    def _alpha_patterns(self) -> Patterns:
        return Patterns(rf"(.*\.)?({key})$" for key in self.settings.get("alpha_pattern") or ())

    def _update(
        self,
        weight: Weight,
        parts: Mapping[str, Any],
        scaling: float,
        transposed: bool,
        round_delta: bool,
        experts: int = 1,
    ) -> None:
        attributes = {"scalings": [scaling], "transposed": transposed, "experts": experts}
        attributes |= {"widen": True, "round_delta": round_delta, "whole": True}
        update = Encoded("peft.lora", FetchedParts(parts), attributes, weight.shape, weight.dtype)
        self._attach(weight, update)

    def _attach(self, weight: Weight, update: Encoded) -> None:
        updates = (*weight.updates, update)
        self.weights[weight.key] = replace(weight, updates=updates, identity=weight.key + "+")


def _is_tokens(key: str) -> bool:
    return is_embedding(path_of(key)) and bool(re.search(r"(token|word|wte|embed_in|shared)", key))


def _with(config: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """Change the settings that a config or its text model has."""
    changed = config | {key: value for key, value in settings.items() if key in config}
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = text | settings
    return changed


def _wide(factor: Weight) -> torch.Tensor:
    """PEFT loads every factor as float32."""
    return materialize(factor, torch.float32)


def _with_rows(old: Weight, new: Weight, rows: list[int]) -> torch.Tensor:
    return materialize(old).index_copy(0, torch.tensor(rows), materialize(new, old.dtype))


def _layers_of(stack: Move) -> Iterator[tuple[str, int, slice]]:
    """Yield each stored layer of a stack, with its expert and its rows in that expert's matrix."""
    at = 0
    for key, start, stop in stack.runs:
        expert, first = divmod(at, stack.shape[1])
        yield key, expert, slice(first, first + stop - start)
        at += stop - start


def _factors_of(
    a: Weight, b: Weight, experts: int, expert: int, rows: slice, transposed: bool, role: str
) -> torch.Tensor:
    """``a`` is ``[experts * rank, in]``, and ``b`` is ``[out, rank * experts]``."""
    if role == "a0":
        factor = materialize(a).unflatten(0, (experts, -1))[expert]
        return (factor[:, rows] if transposed else factor).float()
    factor = materialize(b).unflatten(1, (-1, experts))[..., expert]
    return (factor if transposed else factor[rows]).float()
