"""The float weights of a live model, a state dict or a checkpoint, in one lazy form."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import (
    Blueprint,
    LayerRecord,
    Manifest,
    View,
    Wrapper,
    join,
    persistent_tensors,
    places,
)
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import QuantkeepWarning, UnsupportedError, listing
from quantkeep.formats.loose import Stored, find_loose
from quantkeep.models import blueprint, code
from quantkeep.models.floats import FloatView, float_view
from quantkeep.models.offloaded import find_absent
from quantkeep.models.survey import Node, float_root, survey
from quantkeep.quant.encodings import Encoded
from quantkeep.quant.scales import check_scales
from quantkeep.quant.weights import Weight, check
from quantkeep.tensors.decoder import Decoder
from quantkeep.tensors.encoder import Absent, Encoder
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import CODE_BY_DTYPE, DTYPE_BY_NAME
from quantkeep.tensors.storage import leaves, storage_id


@dataclass(frozen=True)
class Source:
    weights: dict[str, Weight]
    calibrated: list[str]
    blueprint: Blueprint | None = None
    release: Callable[[], None] = lambda: None
    embeddings: frozenset[str] = frozenset()
    """The modules that a saved model records as embeddings."""
    patched: tuple[str, ...] = ()
    """The modules whose forward was replaced from outside."""

    def check(self, weight: Weight) -> None:
        """Refuse a weight that cannot be decoded, or would not be finite."""
        check(weight)
        check_scales(weight, self.release)
        self.release()

    def admit(self, strict: bool, stacklevel: int = 3) -> "Source":
        """Check every weight, and report what floats cannot hold."""
        for weight in self.weights.values():
            self.check(weight)
        if self.calibrated:
            layers = listing([path or "the root module" for path in self.calibrated], 1000)
            message = f"Floats cannot hold the calibrated activation scales of {layers}."
            if strict:
                raise UnsupportedError(f"{message} Without strict, they are left out.")
            warnings.warn(f"{message} They are left out.", QuantkeepWarning, stacklevel=stacklevel)
        return self


def from_model(model: nn.Module) -> Source:
    registry = Registry()
    return from_nodes(survey(model, registry), registry)


def from_nodes(nodes: list[Node], registry: Registry) -> Source:
    absent = find_absent(nodes[0].module)
    encoder = Encoder(registry, absent=absent)
    view = float_view(nodes, encoder)
    found = blueprint.draw_blueprint(float_root(nodes))
    weights, patched = _Live(encoder, absent).weights(view), code.patched_nodes(nodes)
    return Source(weights, view.calibrated, found, absent.release, patched=patched)


def from_state(state: Mapping[str, Any]) -> Source:
    encoder = Encoder(Registry())
    if others := [repr(key) for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise UnsupportedError(
            f"{listing(others)} are not tensors, and have no float meaning. Pass the model itself."
        )
    refuse_loose(state, "The state dict", "Pass the model itself")
    encoder.learn_float_dtype(state.values())
    view = FloatView({key: encoder.describe(tensor) or tensor for key, tensor in state.items()})
    layers = {key: entry for key, entry in view.entries.items() if isinstance(entry, Layer)}
    calibrated = [key for key, layer in layers.items() if layer.activations]
    return Source(_Live(encoder, Absent()).weights(view), calibrated)


def refuse_loose(
    state: Mapping[str, Any], where: object, remedy: str, quantized: bool = False
) -> None:
    """Refuse codes and scales among plain tensors, or among the weights that stand for such."""
    tensors = {
        key: Stored(CODE_BY_DTYPE.get(value.dtype, ""), tuple(value.shape))
        for key, value in state.items()
        if isinstance(value, torch.Tensor | Weight)
    }
    for key, cause in find_loose(tensors, quantized=quantized):
        raise UnsupportedError(
            f"{where} has loose codes or scales: tensor {key!r} {cause}. {remedy}."
        )


def check_state_scales(state: Mapping[str, Any], path: object) -> None:
    """Check the scales of a state dict's quantized tensors, whatever else it holds."""
    live = _Live(Encoder(Registry()), Absent())
    for key, value in state.items():
        layer = live.encoder.describe(value) if isinstance(value, torch.Tensor) else None
        if layer and layer.encoding:
            check_scales(replace(live.weights(FloatView({key: layer}))[key], path=str(path)))


def _no_meaning(
    key: str, what: str, remedy: str = "Convert it to a plain tensor first"
) -> Exception:
    return UnsupportedError(
        f"Cannot dequantize {key!r}: quantkeep has no float meaning for {what}. {remedy}."
    )


def _require_mergeable(key: str, updates: Sequence[Layer | LayerRecord]) -> None:
    for update in updates:
        if update.encoding is None:
            raise UnsupportedError(f"Cannot dequantize {key!r}: it has {update.scheme}.")


class _Fetched(Mapping[str, torch.Tensor]):
    """Parts that are fetched on first use, and let go with the description that used them."""

    def __init__(self, parts: dict[str, Callable[[], torch.Tensor]]) -> None:
        self._parts = parts

    def __getitem__(self, role: str) -> torch.Tensor:
        return self._parts[role]().detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


@dataclass(frozen=True)
class _Live:
    encoder: Encoder
    absent: Absent

    def weights(self, view: FloatView) -> dict[str, Weight]:
        return {
            key: replace(
                self._weight(key, entry, view.updates.get(key, [])), turned=key in view.turned
            )
            for key, entry in view.entries.items()
        }

    def _weight(self, key: str, entry: torch.Tensor | Layer, updates: list[Layer]) -> Weight:
        _require_mergeable(key, updates)
        merged = tuple(self._encoded(key, update) for update in updates)
        base: Any
        if isinstance(entry, Layer):
            base = self._encoded(key, entry) if entry.encoding else entry.dequantize
            absent = any(leaf.is_meta for part in entry.parts.values() for leaf in leaves(part))
            if not entry.encoding and absent:
                raise _no_meaning(key, f"{entry.scheme} that is offloaded", "Load it whole")
            if base is None:
                raise _no_meaning(key, f"its scheme, {entry.scheme}")
            parts = [self._identity(part) for part in entry.parts.values()]
            identity: Hashable = (entry.scheme, repr(entry.attributes), *parts)
        elif type(entry) in (torch.Tensor, nn.Parameter):
            base, identity = self._fetcher(key, entry), self._identity(entry)
        else:
            raise _no_meaning(key, f"a {type(entry).__name__}")
        return Weight(
            key,
            tuple(entry.shape),
            entry.dtype or self.encoder.float_dtype,
            base,
            key if merged else identity,
            merged,
            scheme=entry.scheme if isinstance(entry, Layer) else "",
        )

    def _identity(self, tensor: torch.Tensor) -> Hashable:
        tensor = self.encoder.real(tensor)
        geometry = [(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in leaves(tensor)]
        return storage_id(tensor), *geometry

    def _fetcher(self, key: str, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        tensor = self.encoder.real(tensor)
        if tensor.is_meta and id(tensor) not in self.absent.fetchers:
            raise UnsupportedError(f"{key!r} is a meta tensor, which has no data to dequantize.")
        return self.absent.fetchers.get(id(tensor), lambda: tensor)

    def _encoded(self, key: str, layer: Layer) -> Encoded:
        parts: dict[str, Callable[[], torch.Tensor]] = {}
        pending = list(layer.parts.items())
        for role, tensor in pending:
            tensor = self.encoder.real(tensor)
            if tensor_type := self.encoder.tensor_type(tensor):
                inner = tensor_type.take_apart(tensor)[0]
                pending += [(f"{role}.{name}", part) for name, part in inner.items()]
            else:
                parts[role] = self._fetcher(key, tensor)
        attributes = msgspec.json.decode(msgspec.json.encode(dict(layer.attributes)))
        shape, dtype = tuple(layer.shape), layer.dtype or self.encoder.float_dtype
        return Encoded(layer.encoding or "", _Fetched(parts), attributes, shape, dtype)


def _fetcher(checkpoint: Checkpoint, name: str) -> Callable[[], torch.Tensor]:
    return lambda: Decoder(checkpoint, Registry()).tensor(name).detach()


def _encoded(checkpoint: Checkpoint, key: str, layer: LayerRecord) -> Encoded:
    if layer.encoding is None:
        remedy = "Load the model, and pass it to quantkeep.save with dequantize=True"
        raise _no_meaning(key, f"{layer.scheme} without its library", remedy)
    names = leaf_parts(checkpoint.manifest, layer)
    parts = {role: _fetcher(checkpoint, name) for role, name in names.items()}
    if layer.dtype not in DTYPE_BY_NAME:
        raise checkpoint.corrupt(f"{key!r} has the unknown dtype {layer.dtype!r}")
    dtype = DTYPE_BY_NAME[layer.dtype]
    return Encoded(layer.encoding, _Fetched(parts), layer.attributes, layer.shape, dtype)


def layer_weight(checkpoint: Checkpoint, key: str, layer: LayerRecord) -> Weight:
    """A layer by itself, without its ties or what is merged into it."""
    base, names = _encoded(checkpoint, key, layer), leaf_parts(checkpoint.manifest, layer)
    path = str(checkpoint.path)
    return Weight(
        key, base.shape, base.dtype, base, key, scheme=layer.scheme, path=path, names=names
    )


def from_checkpoint(checkpoint: Checkpoint) -> Source:
    """Read the neutral descriptions. No quantization library is imported."""
    checkpoint = checkpoint.mapping()
    manifest = checkpoint.manifest
    weights, turned = {}, set(manifest.turned)
    for key, name in float_names(checkpoint).items():
        _require_mergeable(key, manifest.updates.get(key, []))
        updates = tuple(
            _encoded(checkpoint, key, update) for update in manifest.updates.get(key, [])
        )
        identity: Hashable
        if name is None:
            if (layer := manifest.layers.get(key)) is None:
                raise checkpoint.corrupt(f"the manifest does not describe {key!r}")
            parts = [_stored_identity(manifest, part) for part in layer.parts.values()]
            identity = (layer.scheme, repr(layer.attributes), *parts)
            weight = layer_weight(checkpoint, key, layer)
        elif isinstance(record := manifest.tensors.get(name), Wrapper):
            raise _no_meaning(key, f"a {record.type.removeprefix('class:')}")
        else:
            like = Decoder(checkpoint, Registry()).tensor(name, torch.device("meta"))
            weight = Weight(key, tuple(like.shape), like.dtype, _fetcher(checkpoint, name), key)
            identity = _stored_identity(manifest, name)
        identity = key if updates else identity
        weights[key] = replace(weight, identity=identity, updates=updates, turned=key in turned)
    # A model's classes give its tensors their meaning, and a reader has seen to another tool's.
    if manifest.state and manifest.floats is None:
        refuse_loose(weights, checkpoint.path, "Save the model itself")
    tables = frozenset(
        place.float_path for place in places(manifest.modules) if "Embed" in place.record.class_name
    )
    patched = code.patched_records(manifest.modules)
    return Source(
        weights, manifest.calibrated, manifest.blueprint, checkpoint.release, tables, patched
    )


def leaf_parts(manifest: Manifest, layer: LayerRecord) -> dict[str, str]:
    """Name a layer's plain tensors by role. A wrapper stands for its inner tensors."""
    parts, pending = {}, list(layer.parts.items())
    for role, name in pending:
        if isinstance(record := manifest.tensors.get(name), Wrapper):
            pending += [(f"{role}.{inner}", part) for inner, part in record.parts.items()]
        else:
            parts[role] = name
    return parts


def float_names(checkpoint: Checkpoint) -> Mapping[str, str | None]:
    """Map each float key to its tensor's name, or to ``None`` where a layer describes it."""
    manifest = checkpoint.manifest
    if manifest.floats is not None:
        return manifest.floats
    names: dict[str, str | None] = {}
    for place in places(manifest.modules):
        names |= {join(place.path, k): name for k, name in persistent_tensors(place.record).items()}
    for key, value in manifest.state.entries().items() if manifest.state else ():
        match value:
            case {"tensor": str(name)}:
                names[key] = None if key in manifest.layers else name
            case _:
                raise _no_meaning(key, "a value that is no tensor", "Save the model itself")
    return names


def _stored_identity(manifest: Manifest, name: str) -> Hashable:
    record = manifest.tensors.get(name)
    if isinstance(record, Wrapper):
        return tuple(_stored_identity(manifest, part) for part in record.parts.values())
    # A state dict holds a tied weight as a second tensor over all of the same memory.
    if isinstance(record, View) and record.alias:
        return record.base
    return name
