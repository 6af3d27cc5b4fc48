"""Opening whatever a user names as a source: safetensors, GGUF or a pickled state dict."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType

import torch

from quantkeep.adapters.diffusers_switches import HOOKS
from quantkeep.adapters.registry import Registry
from quantkeep.container.hub import locate
from quantkeep.container.manifest import (
    LayerRecord,
    Manifest,
    View,
    Wrapper,
    join,
    leaf_parts,
    persistent_tensors,
    places,
)
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.container.system import collector_paused
from quantkeep.errors import CorruptCheckpointError, UnsupportedError, warn
from quantkeep.formats.detect import described
from quantkeep.formats.records import only_moves_floats
from quantkeep.loaders.opening import open_stored
from quantkeep.loaders.trainer_files import SeveralStatesError
from quantkeep.models import code
from quantkeep.models.casting import as_computed
from quantkeep.models.config import weight_shapes
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import DTYPE_BY_NAME
from quantkeep.weights.encodings import Encoded, FetchedParts
from quantkeep.weights.source import (
    Source,
    no_float_meaning,
    refuse_loose,
    require_mergeable,
)
from quantkeep.weights.weight import Weight, materialize

_NO_TYPES = Registry()


@collector_paused()
def open_source(src: StrPath, revision: str | None = None, everything: bool = False) -> Source:
    """Of a trainer's file, the source is the model's state dict."""
    path = locate(src, revision, everything=everything)

    def opened(checkpoint: Checkpoint) -> Source:
        return from_checkpoint(described(checkpoint, partial(weight_shapes, checkpoint)))

    def whole() -> Source:
        return opened(open_stored(path))

    checkpoint = None
    try:
        source = opened(checkpoint := open_stored(path, inner=True))
    except (CorruptCheckpointError, UnsupportedError) as error:
        if not (isinstance(error, SeveralStatesError) or (checkpoint and checkpoint.within)):
            raise
        return replace(whole(), find_weights=partial(_fail, error))  # It can still be copied.
    if not checkpoint.within:
        return source

    def weights() -> dict[str, Weight]:
        warn(f"Only the state dict under {checkpoint.within!r} in {path} is read.")
        return source.weights

    return replace(source, find_weights=weights, whole=whole)


def _fail(error: Exception) -> dict[str, Weight]:
    raise error


def from_checkpoint(checkpoint: Checkpoint) -> Source:
    """Read the neutral descriptions. No quantization library is imported."""
    checkpoint = checkpoint.mapping()
    manifest = checkpoint.manifest
    layers = manifest.layers.items()
    return Source(
        partial(_weights, checkpoint),
        manifest.calibrated,
        manifest.model_config,
        checkpoint.release,
        code.patched_records(manifest.modules),
        checkpoint.path,
        checkpoint.files,
        checkpoint,
        stored_layers=lambda: (_layer_weight(checkpoint, k, x) for k, x in layers if x.encoding),
    )


def _fetch(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    if name not in checkpoint.manifest.tensors:  # It is stored as it is, and has no type to find.
        return TensorLoader(checkpoint, _NO_TYPES).stored(name)
    record = checkpoint.manifest.tensors[name]
    if isinstance(record, View) and record.base not in checkpoint.manifest.tensors:
        return TensorLoader(checkpoint, _NO_TYPES).window(name, record)
    return TensorLoader(checkpoint, Registry()).tensor(name).detach()


def _encoded(checkpoint: Checkpoint, key: str, layer: LayerRecord) -> Encoded:
    if layer.encoding is None:
        remedy = "Load the model, and pass it to quantkeep.save with dequantize=True"
        raise no_float_meaning(key, f"{layer.scheme} without its library", remedy)
    names = leaf_parts(checkpoint.manifest, layer)
    parts = FetchedParts(names, MethodType(_fetch, checkpoint))  # A fourth of a partial's size
    if layer.dtype not in DTYPE_BY_NAME:
        raise checkpoint.corrupt(f"{key!r} has the unknown dtype {layer.dtype!r}")
    dtype = DTYPE_BY_NAME[layer.dtype]
    return Encoded(layer.encoding, parts, layer.attributes, layer.shape, dtype)


def _layer_weight(checkpoint: Checkpoint, key: str, layer: LayerRecord) -> Weight:
    """A layer by itself, without its ties or what is merged into it."""
    base, names = _encoded(checkpoint, key, layer), leaf_parts(checkpoint.manifest, layer)
    path, records = str(checkpoint.path), checkpoint.manifest.tensors
    if not records.keys().isdisjoint(names.values()):
        names = {role: getattr(records.get(name), "base", name) for role, name in names.items()}
    return Weight(
        key, base.shape, base.dtype, base, key, scheme=layer.scheme, path=path, names=names
    )


def _weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    manifest = checkpoint.manifest
    weights, turned = {}, set(manifest.turned)
    for key, name in float_names(checkpoint).items():
        require_mergeable(key, manifest.updates.get(key, []))
        updates = tuple(
            _encoded(checkpoint, key, update) for update in manifest.updates.get(key, [])
        )
        identity: Hashable
        if name is None:
            if (layer := manifest.layers.get(key)) is None:
                raise checkpoint.corrupt(f"the manifest does not describe {key!r}")
            parts = [_stored_identity(manifest, part) for part in layer.parts.values()]
            identity = (layer.scheme, sys.intern(repr(layer.attributes)), *parts)
            weight = _layer_weight(checkpoint, key, layer)
            if manifest.state and only_moves_floats(layer):
                weight = replace(weight, base=partial(materialize, weight), scheme="")
        elif isinstance(record := manifest.tensors.get(name), Wrapper):
            raise no_float_meaning(key, f"a {record.type.removeprefix('class:')}")
        else:
            like = TensorLoader(checkpoint, Registry()).tensor(name, torch.device("meta"))
            fetch, path = partial(_fetch, checkpoint, name), str(checkpoint.path)
            weight = Weight(key, tuple(like.shape), like.dtype, fetch, key, path=path)
            identity = _stored_identity(manifest, name)
        identity = key if updates else identity
        weights[key] = replace(weight, identity=identity, updates=updates, turned=key in turned)
    # A model's classes give its tensors their meaning, and a reader has seen to another tool's.
    if manifest.state and manifest.floats is None:
        refuse_loose(weights, checkpoint.path, "Save the model itself")
    hooks = ((x.float_path, x.record.code.get(HOOKS, ())) for x in places(manifest.modules))
    return as_computed(weights, hooks)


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
                remedy = "Save the model itself, or its tensors alone"
                raise no_float_meaning(key, "a value that is no tensor", remedy)
    return names


def _stored_identity(manifest: Manifest, name: str) -> Hashable:
    record = manifest.tensors.get(name)
    if isinstance(record, Wrapper):
        return tuple(_stored_identity(manifest, part) for part in record.parts.values())
    # A state dict holds a tied weight as a second tensor over all of the same memory.
    if isinstance(record, View) and record.alias:
        return record.base
    return name
