"""Turning a model, as the adapters claimed it, into module records."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import own_class
from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import LayerRecord, ModuleRecord, join
from quantkeep.models.attachments import all_tensors, tensor_tables, user_hooks
from quantkeep.models.torch_modules import settings_of
from quantkeep.models.unregistered import add_unregistered
from quantkeep.models.walk import Node, children
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.saver import TensorSaver


@dataclass(frozen=True)
class Captured:
    modules: list[ModuleRecord]
    layers: dict[str, LayerRecord]
    quantized: set[str]
    """Keys of the float model whose weights other tools must not take at face value."""


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers that a module holds itself."""
    return {
        name: tensor
        for name, tensor in all_tensors(module).items()
        if name not in module._non_persistent_buffers_set
    }


def state_keys(nodes: list[Node]) -> set[str]:
    """The keys that must not go to any tensor but their own."""
    return {
        join(path, name)
        for node in nodes
        for name in [*own_tensors(node.module), *_claimed_layers(node)]
        for path in (node.path, node.float_path)
    }


def capture(nodes: list[Node], saver: TensorSaver, registry: Registry) -> Captured:
    layers = {
        join(node.float_path, name): layer
        for node in nodes
        for name, layer in layers_of(node, saver).items()
    }
    quantized = set(layers)
    distinct: dict[int, Node] = {}
    for node in nodes:
        distinct.setdefault(id(node.module), node)
        # A weight under another key than the float model's would go missing without a word.
        if node.path != node.float_path:
            quantized.update(join(node.float_path, name) for name in own_tensors(node.module))
    # Where only activations are quantized, one guard is still needed, and any weight will do.
    if not quantized and any(map(_is_altered, nodes)):
        keys = (join(node.path, name) for node in nodes for name in node.module._parameters)
        quantized.update(itertools.islice((key for key in keys if key in state_keys(nodes)), 1))
    # State dict entries go first, so that they name any tensor that is also held elsewhere.
    for node in distinct.values():
        for name, tensor in own_tensors(node.module).items():
            key = join(node.path, name)
            if key in quantized and saver.tensor_type(tensor) is None:
                saver.add(tensor, f"{key}.value")
            else:
                saver.add_as(tensor, key)
    positions = {identity: at for at, identity in enumerate(distinct)}
    modules = [_record(node, positions, saver) for node in distinct.values()]
    # These go last, so that they name no tensor that is also a buffer or an adapter's.
    with saver.adding_personal():
        add_unregistered([*distinct.values()], modules, saver, opens_elsewhere=not quantized)
    for tag in {tag for record in modules for tag in record.adapters}:
        registry.note(tag)
    records = {key: saver.layer(layer, key) for key, layer in layers.items()}
    return Captured(modules, records, quantized)


def _is_altered(node: Node) -> bool:
    return node.rebuilt or any(claim.state is not None for claim in node.claims.values())


def _claimed_layers(node: Node) -> dict[str, Layer]:
    return {name: layer for claim in node.claims.values() for name, layer in claim.layers.items()}


def layers_of(node: Node, saver: TensorSaver) -> dict[str, Layer]:
    described = {name: saver.describe(t) for name, t in own_tensors(node.module).items()}
    return {name: layer for name, layer in described.items() if layer} | _claimed_layers(node)


def _record(node: Node, positions: dict[int, int], saver: TensorSaver) -> ModuleRecord:
    module, path = node.module, node.path

    def names(tensors: dict[str, Any]) -> dict[str, str | None]:
        return {
            name: None if tensor is None else saver.add_unlisted(tensor, join(path, name))
            for name, tensor in tensors.items()
        }

    below = children(module)
    transparent = {name for claim in node.claims.values() for name in claim.transparent}
    parameters, buffers = tensor_tables(module)
    from_skeleton = not node.rebuilt or any(claim.in_place for claim in node.claims.values())
    custom_state = _custom_state(module) if from_skeleton else None
    return ModuleRecord(
        class_name=own_class(type(module)).__name__,
        training=module.training,
        parameters=names(parameters),
        buffers=names(buffers),
        non_persistent=sorted(module._non_persistent_buffers_set & buffers.keys()),
        children={k: None if child is None else positions[id(child)] for k, child in below.items()},
        transparent=sorted(transparent & below.keys()),
        adapters={tag: saver.value(c.state, join(path, tag)) for tag, c in node.claims.items()},
        settings=None if node.rebuilt else saver.value(settings_of(module), path),
        custom_state=saver.value(custom_state, join(path, "custom_state")),
    )


def _custom_state(module: nn.Module) -> dict[str, Any] | None:
    """Return what ``get_extra_state``, an override or a hook adds to the module's state dict."""
    cls, own = type(module), own_tensors(module)
    if user_hooks(module, "_state_dict_hooks"):
        found = module.state_dict(keep_vars=True)
        return {k: v for k, v in found.items() if k not in own and "." not in k} or None
    if (
        cls.get_extra_state is nn.Module.get_extra_state
        and cls._save_to_state_dict is nn.Module._save_to_state_dict
    ):
        return None
    entries: dict[str, Any] = {}
    module._save_to_state_dict(entries, "", True)
    return {key: value for key, value in entries.items() if key not in own} or None
