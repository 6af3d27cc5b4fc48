"""The float weights of a live model or a state dict, as a ``Source``."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models import code
from quantkeep.models.casting import as_computed, only_when_wide
from quantkeep.models.config import config_of
from quantkeep.models.floats import FloatView, float_view
from quantkeep.models.offloaded import find_deferred
from quantkeep.models.walk import Node, claim_modules, float_root
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.saver import Deferred, TensorSaver
from quantkeep.tensors.storage import leaves, storage_id
from quantkeep.versions import blaming_old_libraries
from quantkeep.weights.description import FLOAT8
from quantkeep.weights.encodings import Encoded, FetchedParts
from quantkeep.weights.source import (
    Source,
    no_float_meaning,
    refuse_loose,
    require_mergeable,
)
from quantkeep.weights.weight import Weight


def from_model(model: nn.Module) -> Source:
    registry = Registry()
    return from_nodes(claim_modules(model, registry), registry)


@blaming_old_libraries()
def from_nodes(nodes: list[Node], registry: Registry, unfilled: bool = False) -> Source:
    """With ``unfilled``, a float parameter that has no data yet stays a meta tensor."""
    deferred = find_deferred(nodes[0].module)
    saver = TensorSaver(registry, deferred=deferred)
    view = float_view(nodes, saver)
    for entry in view.entries.values() if unfilled else ():
        if type(entry) is nn.Parameter and entry.is_meta:
            deferred.fetchers.setdefault(id(entry), entry.detach)
    found = config_of(float_root(nodes))
    hooks = ((node.float_path, code.diffusers_hooks(node.module)) for node in nodes)
    weights = as_computed(_Live(saver, deferred).weights(view), hooks)
    patched = code.patched_nodes(nodes)
    return Source(lambda: weights, view.calibrated, found, deferred.release, patched=patched)


def from_state(state: Mapping[str, Any]) -> Source:
    live = _Live(TensorSaver(Registry()), Deferred())
    live.saver.learn_float_dtype(state.values())
    entries = {k: live.saver.describe(v) or v for k, v in state.items() if torch.is_tensor(v)}
    layers = {key: entry for key, entry in entries.items() if isinstance(entry, Layer)}

    def find_weights() -> dict[str, Weight]:
        if others := [repr(key) for key in state if key not in entries]:
            raise UnsupportedError(
                f"{listing(others)} are not tensors, and have no float meaning. Pass the model "
                "itself."
            )
        refuse_loose(state, "The state dict", "Pass the model itself")
        return live.weights(FloatView(entries))

    calibrated = [key for key, layer in layers.items() if layer.activations]
    return Source(find_weights, calibrated)


@dataclass(frozen=True)
class _Live:
    saver: TensorSaver
    deferred: Deferred

    def weights(self, view: FloatView) -> dict[str, Weight]:
        return {
            key: replace(
                self._weight(key, entry, view.updates.get(key, [])), turned=key in view.turned
            )
            for key, entry in view.entries.items()
        }

    def _weight(self, key: str, entry: torch.Tensor | Layer, updates: list[Layer]) -> Weight:
        require_mergeable(key, updates)
        merged = tuple(self._encoded(key, update) for update in updates)
        base: Any
        if isinstance(entry, Layer):
            base = self._encoded(key, entry) if entry.encoding else entry.dequantize
            deferred = any(leaf.is_meta for part in entry.parts.values() for leaf in leaves(part))
            if not entry.encoding and deferred:
                raise no_float_meaning(key, f"{entry.scheme} that is offloaded", "Load it whole")
            if base is None and entry.dtype in FLOAT8:
                raise only_when_wide(key, entry.scheme, entry.dtype)
            if base is None:
                raise no_float_meaning(key, f"its scheme, {entry.scheme}")
            parts = [self._identity(part) for part in entry.parts.values()]
            identity: Hashable = (entry.scheme, repr(entry.attributes), *parts)
        elif type(entry) in (torch.Tensor, nn.Parameter):
            base, identity = self._fetcher(key, entry), self._identity(entry)
        else:
            raise no_float_meaning(key, f"a {type(entry).__name__}")
        return Weight(
            key,
            tuple(entry.shape),
            entry.dtype or self.saver.float_dtype,
            base,
            key if merged else identity,
            merged,
            scheme=entry.scheme if isinstance(entry, Layer) else "",
        )

    def _identity(self, tensor: torch.Tensor) -> Hashable:
        tensor = self.saver.real(tensor)
        geometry = [(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in leaves(tensor)]
        return storage_id(tensor), *geometry

    def _fetcher(self, key: str, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        tensor = self.saver.real(tensor)
        if tensor.is_meta and id(tensor) not in self.deferred.fetchers:
            raise UnsupportedError(f"{key!r} is a meta tensor, which has no data to dequantize.")
        fetch = self.deferred.fetchers.get(id(tensor), lambda: tensor)
        return lambda: fetch().detach()

    def _encoded(self, key: str, layer: Layer) -> Encoded:
        parts: dict[str, Callable[[], torch.Tensor]] = {}
        pending = list(layer.parts.items())
        for role, tensor in pending:
            tensor = self.saver.real(tensor)
            if tensor_type := self.saver.tensor_type(tensor):
                inner = tensor_type.take_apart(tensor)[0]
                pending += [(f"{role}.{name}", part) for name, part in inner.items()]
            else:
                parts[role] = self._fetcher(key, tensor)
        attributes = msgspec.json.decode(msgspec.json.encode(dict(layer.attributes)))
        shape, dtype = tuple(layer.shape), layer.dtype or self.saver.float_dtype
        return Encoded(layer.encoding or "", FetchedParts(parts), attributes, shape, dtype)
