"""What two checkpoints hold besides their weights: activation scales, configs and saved state.

Each is compared where both sides have it. A float export holds none of them, and is still equal to
its source.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Value, Wrapper, join, leaf_parts, places
from quantkeep.container.reader import Checkpoint
from quantkeep.tensors.loader import TensorLoader
from quantkeep.weights.activations import activation_of, input_of
from quantkeep.weights.compare import difference
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.scales import is_activation_role
from quantkeep.weights.source import Source

_QPARAM = re.compile(r"scale|zero_point|amax|amin|min_val|max_val|^[kv]_bias$|bias_value")
_ROUNDING = 1e-6
"""Formats store a scale, its inverse or its range in float32, and each rounds in its own place."""
_INCIDENTAL = re.compile(
    r"^_|dtype$|_version$|_token_ids?$|^(architectures|model_type|tie_\w+|use_cache|return_dict"
    r"|output_(attentions|hidden_states)|initializer_\w+|auto_map|name_or_path|pretraining_tp)$"
)
"""Config keys that writers fill in differently, and that leave the model what it is."""

Gap = tuple[float, float]
"""The largest difference, and the signal-to-noise ratio in decibels."""
SAME: Gap = 0, math.inf
APART: Gap = math.inf, -math.inf


def _tensor(side: Source, name: str) -> torch.Tensor:
    assert side.checkpoint is not None
    return TensorLoader(side.checkpoint, Registry()).tensor(name).detach()


@dataclass
class Activations:
    """How one module quantizes what passes through it."""

    kinds: dict[str, Any] = field(default_factory=dict)
    """For each of its weights, the layer's description of its input."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """The numbers of those descriptions, or without one its scales as its library names them."""
    calibrated: bool = False
    described: bool = False


def gap_of(first: Any, second: Any) -> Gap:
    found = difference(first, second)
    ratio = found.signal / found.noise if found.noise else math.inf
    return found.largest, 10 * math.log10(ratio) if ratio > 0 else -math.inf


def activations(source: Source) -> dict[str, Activations]:
    """By module, for each that quantizes any."""
    found: dict[str, Activations] = {}
    for path in source.calibrated:  # A state dict lists its weights, and a model its modules.
        found[path.rpartition(".")[0] if path in source.weights else path] = Activations(
            {}, {}, True
        )
    for key, weight in source.weights.items():
        if not isinstance(weight.base, Encoded):
            continue
        module, _, name = key.rpartition(".")
        roles = [role for role in weight.base.parts if is_activation_role(role)]
        if not (activation_of(weight) or (roles and module in found)):
            continue
        own = found.setdefault(module, Activations())
        if described := input_of(weight):
            own.kinds[name] = described.args
            own.described |= bool(described.values)
            values = {k: _numbers([v]) for k, v in described.values.items()}
        else:
            own.kinds[name] = activation_of(weight)
            values = {role: weight.base.parts[role].clone() for role in roles}
        own.values |= {f"{name}.{role}": value for role, value in values.items()}
    for name, read in _loose_scales(source) if source.calibrated else ():
        owner = name.rpartition(".")[0]
        while owner and owner not in found:
            owner = owner.rpartition(".")[0]
        local = name.removeprefix(owner)
        if owner not in found or not found[owner].calibrated or "weight" in local:
            continue
        if found[owner].described and re.search(r"input|activation", local):
            continue
        # Files leave out the zero points of symmetric schemes.
        if (value := read().double().clone()).any() or "zero_point" not in local:
            found[owner].values[local] = value
    return found


def activation_gap(first: Activations | None, second: Activations | None) -> Gap:
    """Scales that cannot be paired off are a difference, since nothing shows that they agree."""
    if first is None or second is None or first.kinds != second.kinds:
        return APART
    sizes = [{k: v.numel() for k, v in side.values.items()} for side in (first, second)]
    if sizes[0] != sizes[1]:
        return APART
    old, new = ([side.values[name].double() for name in sizes[0]] for side in (first, second))
    pairs = zip(old, new, strict=True)
    if all(a.flatten().allclose(b.flatten(), _ROUNDING, 0, equal_nan=True) for a, b in pairs):
        return SAME
    return gap_of(old, new)


def _numbers(values: list[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _loose_scales(side: Source) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    """Yield the scales that are neither weights nor parts of one, by their place in the model."""
    if (checkpoint := side.checkpoint) is None:
        return
    manifest = checkpoint.manifest
    taken = {n for layer in manifest.layers.values() for n in leaf_parts(manifest, layer).values()}
    taken |= {name for name in (manifest.floats or {}).values() if name}
    named = {}
    if manifest.state and manifest.floats is not None:
        named = {key: key for key in manifest.state.keys if key in checkpoint.homes}
    for place in places(manifest.modules):
        record, path = place.record, side.renamed.get(place.float_path, place.float_path)
        for local, name in (record.parameters | record.buffers).items():
            named |= {join(path, local): name} if name else {}
        numbers: list[float] = []
        for item in _scales_in([*record.adapters.values(), record.attributes]):
            numbers += _tensor(side, item).flatten().tolist() if isinstance(item, str) else [item]
        if numbers:
            yield join(path, "scales"), _numbers(numbers).clone
    for key, name in named.items():
        plain = not isinstance(manifest.tensors.get(name), Wrapper)
        if name not in taken and plain and _QPARAM.search(key.rpartition(".")[2]):
            yield key, partial(_tensor, side, name)


def _scales_in(value: Value, wanted: bool = False) -> Iterator[float | str]:
    """Torch keeps scales in attributes, and in the arguments of a graph's quantized operators.

    Yields numbers, and the names of tensors.
    """
    match value:
        case int() | float() if wanted and not isinstance(value, bool):
            yield value
        case {"tensor": str(name)} if wanted:
            yield name
        case {"dict": list(items)}:
            fields = {k: v for k, v in zip(items[::2], items[1::2], strict=False) if type(k) is str}
            operator = "quantize" in str(fields.get("target")) and "op" in fields
            for key, item in fields.items():
                chosen = key in ("scale", "zero_point") or (operator and key == "args")
                yield from _scales_in(item, chosen)
        case list(items) | {"tuple": list(items)}:
            for item in items:
                yield from _scales_in(item, wanted)


def other_differences(first: Source, second: Source) -> Iterator[tuple[str, bool]]:
    """Yield the name of each setting and saved value that both have, and whether it differs."""
    if (old := first.model_config) and (new := second.model_config):
        yield from ((name, True) for name in config_differences(old.config, new.config, "config"))
    if first.checkpoint and second.checkpoint:
        ours, theirs, pair = (
            _saved(first.checkpoint),
            _saved(second.checkpoint),
            _Pair(first, second),
        )
        yield from ((k, not pair.same(ours[k], theirs[k])) for k in ours if k in theirs)


def config_differences(old: Mapping[str, Any], new: Mapping[str, Any], at: str) -> Iterator[str]:
    for key, ours in old.items():
        theirs = new.get(key)
        if ours is None or theirs is None or _INCIDENTAL.search(key):
            continue
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from config_differences(ours, theirs, f"{at}.{key}")
        elif not _same_setting(ours, theirs):
            yield f"{at}.{key}"


def _same_setting(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same_setting, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):  # GGUF holds them in float32.
        return math.isclose(ours, theirs, rel_tol=_ROUNDING) or repr(ours) == repr(theirs)
    return bool(ours == theirs)


def _saved(checkpoint: Checkpoint) -> dict[str, Value]:
    """What a load gives back, though it is no weight."""
    manifest = checkpoint.manifest
    found: dict[str, Value] = {}
    for place in places(manifest.modules):
        record = place.record
        if record.adapters:  # What a library keeps there differs with the scheme.
            continue
        for local in record.non_persistent:
            if name := record.buffers.get(local):
                found[join(place.float_path, local)] = [{"tensor": name}]
        for kind, value in (("state", record.custom_state), ("attributes", record.attributes)):
            if value is not None:
                found[f"{place.float_path} ({kind})".strip()] = [value]
    return found


@dataclass(frozen=True)
class _Pair:
    first: Source
    second: Source
    _known: dict[tuple[str, str], bool] = field(default_factory=dict)

    def same(self, ours: Value, theirs: Value) -> bool:
        match ours, theirs:
            case list(), list():
                return len(ours) == len(theirs) and all(map(self.same, ours, theirs))
            case dict(), dict() if ours.keys() == theirs.keys():
                named = ours.keys() <= {"tensor", "array", "scalar"}
                compare = self._same_tensor if named else self.same
                return all(compare(ours[key], theirs[key]) for key in ours)
        return bool(ours == theirs)

    def _same_tensor(self, ours: Value, theirs: Value) -> bool:
        if not (isinstance(ours, str) and isinstance(theirs, str)):
            return self.same(ours, theirs)
        if (ours, theirs) not in self._known:
            self._known[ours, theirs] = self._compare(ours, theirs)
        return self._known[ours, theirs]

    def _compare(self, ours: str, theirs: str) -> bool:
        assert self.first.checkpoint is not None
        assert self.second.checkpoint is not None
        old = self.first.checkpoint.manifest.tensors.get(ours)
        new = self.second.checkpoint.manifest.tensors.get(theirs)
        if isinstance(old, Wrapper) and isinstance(new, Wrapper):
            alike = old.type == new.type and old.parts.keys() == new.parts.keys()
            parts = (self._same_tensor(old.parts[role], new.parts[role]) for role in old.parts)
            return alike and self.same(old.context, new.context) and all(parts)
        if isinstance(old, Wrapper) or isinstance(new, Wrapper):
            return False
        a, b = _tensor(self.first, ours), _tensor(self.second, theirs)
        same = a.shape == b.shape and not difference([a], [b]).largest
        self.first.release()
        self.second.release()
        return same
