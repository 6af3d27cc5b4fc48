"""The float model inside a quantized one: its keys, and where each value comes from."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from quantkeep.container.manifest import join
from quantkeep.formats.architecture import CONV1D_NAMES
from quantkeep.models.capture import layers_of, own_tensors
from quantkeep.models.walk import Node
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.saver import TensorSaver
from quantkeep.weights.labels import facts_of


@dataclass(frozen=True)
class FloatView:
    entries: dict[str, torch.Tensor | Layer] = field(default_factory=dict)
    updates: dict[str, list[Layer]] = field(default_factory=dict)
    """What is merged into an entry, such as a LoRA adapter."""
    calibrated: list[str] = field(default_factory=list)
    """The modules whose activation scales floats cannot hold."""
    turned: set[str] = field(default_factory=set)
    """The weights of linear layers that a user put in the place of transformers' Conv1D."""


def float_nodes(nodes: list[Node]) -> Iterator[Node]:
    """Leave out what only a library has: observers, quantizers, adapters and all below them."""
    dropped: set[str] = set()
    for node in nodes:
        claims = node.claims.values()
        below_dropped = node.path and node.path.rpartition(".")[0] in dropped
        if below_dropped or node.path in dropped or any(claim.scaffold for claim in claims):
            dropped.add(node.path)
        else:
            dropped.update(join(node.path, name) for claim in claims for name in claim.internal)
            yield node


def _replaces_conv1d(node: Node, layer: Layer, holders: dict[str, nn.Module]) -> bool:
    """Such a layer keeps no record of it, but its name and its parent's class tell."""
    parent, _, name = node.float_path.rpartition(".")
    if name not in CONV1D_NAMES or facts_of(layer.scheme).transposed:
        return False
    homes = (sys.modules.get(cls.__module__) for cls in type(holders[parent]).__mro__)
    is_linear = hasattr(node.module, "in_features")
    return is_linear and any(hasattr(home, "Conv1D") for home in homes if home)


def oriented(update: Layer, scheme: str) -> Layer:
    """PEFT takes a layer in a Conv1D's place for a linear one, but its values lie as they did."""
    if "transposed" not in update.attributes or not facts_of(scheme).transposed:
        return update
    return replace(update, attributes={**update.attributes, "transposed": True})


def float_view(nodes: list[Node], saver: TensorSaver) -> FloatView:
    view, kept = FloatView(), {node.path: node for node in float_nodes(nodes)}
    calibrated: dict[str, None] = {}
    for node in nodes:
        if any(claim.activations for claim in node.claims.values()):
            path = node.path
            while path and path not in kept:  # A quantizer speaks for the layer that holds it.
                path = path.rpartition(".")[0]
            calibrated[kept[path].float_path] = None
    holders = {node.float_path: node.module for node in kept.values()}
    overrides: dict[str, torch.Tensor] = {}
    for node in kept.values():
        claims, layers = node.claims.values(), layers_of(node, saver)
        skipped = {name for claim in claims for name in claim.internal}
        parts = {id(part) for layer in layers.values() for part in layer.parts.values()}
        own = own_tensors(node.module)
        entries: dict[str, torch.Tensor | Layer] = {k: v for k, v in layers.items() if k not in own}
        for name, tensor in own.items():
            if name in layers or not (name in skipped or id(tensor) in parts):
                entries[name] = layers.get(name, tensor)
        for name, entry in entries.items():
            # A parent that describes a child's tensor knows more about it.
            view.entries.setdefault(join(node.float_path, name), entry)
        for claim in claims:
            for name, tensor in claim.floats.items():
                overrides[join(node.float_path, name)] = tensor
                view.entries.setdefault(join(node.float_path, name), tensor)
            for name, updates in claim.updates.items():
                view.updates.setdefault(join(node.float_path, name), []).extend(updates)
        if "weight" in layers and _replaces_conv1d(node, layers["weight"], holders):
            view.turned.add(join(node.float_path, "weight"))
        if any(layer.activations for layer in layers.values()):
            calibrated[node.float_path] = None
    view.entries.update(overrides)
    for key, updates in view.updates.items():
        if isinstance(base := view.entries.get(key), Layer):
            view.updates[key] = [oriented(update, base.scheme) for update in updates]
    saver.learn_float_dtype(view.entries.values())
    view.calibrated.extend(calibrated)
    return view
