"""Presenting any readable checkpoint as a state dict of ``QuantizedTensor``."""

from dataclasses import replace

import msgspec
import torch

from quantkeep.adapters.builtin import TENSOR_TAG
from quantkeep.container.layers import geometry_of
from quantkeep.container.manifest import (
    LayerRecord,
    Manifest,
    StateRecord,
    Value,
    Wrapper,
    join,
    leaf_parts,
    places,
)
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import listing, warn
from quantkeep.loaders.source import float_names, from_checkpoint
from quantkeep.quant.recipe import Recipe
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.weight import Weight


def as_portable(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
    """Return the checkpoint with a new manifest, and the names of its non-persistent buffers."""
    source = from_checkpoint(checkpoint)
    manifest, weights = checkpoint.manifest, source.weights
    names = float_names(checkpoint)
    records, values, made = dict(manifest.tensors), dict[str, Value](), dict[object, str]()
    for key, weight in weights.items():
        source.check(weight)
        name, wanted = names[key], source.running_dtype(key)
        as_stored = name is not None and geometry_of(checkpoint, name)[0] == dtype_name(wanted)
        if name is None or weight.updates or weight.turned or not as_stored:
            name = made.setdefault(weight.identity, f"{key} (portable)")
            records[name] = _wrapper(manifest, weight, names[key], wanted)
        values[key] = {"tensor": name}
    _report_activations(checkpoint)
    hidden = {
        join(place.float_path, local): name
        for place in places(manifest.modules)
        for local, name in place.record.buffers.items()
        if name is not None and local in place.record.non_persistent
    }
    state = StateRecord(list(values), values)
    changed = msgspec.structs.replace(manifest, tensors=records, state=state, modules=[])
    return replace(checkpoint, manifest=changed), hidden


def _wrapper(manifest: Manifest, weight: Weight, name: str | None, dtype: torch.dtype) -> Wrapper:
    plain = LayerRecord("float", dtype_name(weight.dtype), weight.shape, {"weight": name or ""})
    layers = [plain if name else manifest.layers[weight.key], *manifest.updates.get(weight.key, [])]
    if isinstance(found := weight.base, Encoded):  # Under layerwise casting, it has changed.
        fields = {"encoding": found.encoding, "attributes": dict(found.attributes)}
        layers[0] = msgspec.structs.replace(layers[0], dtype=dtype_name(found.dtype), **fields)
    parts = [leaf_parts(manifest, layer) for layer in layers]
    base, *updates = (
        Recipe(x.scheme, x.dtype, x.shape, (*own,), x.encoding or "", _for_weights(x))
        for x, own in zip(layers, parts, strict=True)
    )
    recipe = base.composed(dtype, updates, weight.turned)
    named = dict(zip(recipe.roles, (name for own in parts for name in own.values()), strict=True))
    strides = torch.empty(recipe.shape, device="meta").stride()
    return Wrapper(TENSOR_TAG, recipe.dtype, recipe.shape, strides, named, [recipe.text, None])


def _for_weights(layer: LayerRecord) -> dict[str, object]:
    return {key: value for key, value in layer.attributes.items() if key != "activation"}


def _report_activations(checkpoint: Checkpoint) -> None:
    layers = checkpoint.manifest.layers.items()
    dynamic = [key.removesuffix(".weight") for key, x in layers if "activation" in x.attributes]
    if paths := dict.fromkeys([*checkpoint.manifest.calibrated, *dynamic]):
        warn(
            f"{checkpoint.path} quantizes the activations of {listing(paths, 1000)}. A portable "
            "load reproduces only the weights."
        )
