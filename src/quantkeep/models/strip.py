"""Turning a quantized model's modules back into float ones, in place."""

from collections.abc import Mapping

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import join
from quantkeep.errors import UnsupportedError
from quantkeep.models import attachments, patches
from quantkeep.models.attributes import carry_attributes
from quantkeep.models.code import patch_of
from quantkeep.models.floats import float_nodes
from quantkeep.models.library_state import describe
from quantkeep.models.walk import Node, children


def require_strippable(nodes: list[Node], registry: Registry) -> None:
    for node in float_nodes(nodes):
        if attachments.offloading_hooks(node.module):
            raise UnsupportedError(
                f"Cannot dequantize {describe(node.path)} in place, because it is offloaded. "
                "Use save(..., dequantize=True)."
            )
        if any(claim.transparent for claim in node.claims.values()) and patch_of(node.module):
            raise UnsupportedError(
                f"Cannot dequantize {describe(node.path)} in place: its forward is patched, and "
                "the patch would go with this wrapper. Use save(..., dequantize=True)."
            )
        for tag in node.claims:
            kind = registry.module_type(tag)
            if kind.rebuild and not kind.strip:
                raise UnsupportedError(
                    f"Cannot dequantize {describe(node.path)} in place: {tag} has no float form. "
                    "Load dequantized_state_dict(model) into a float model instead."
                )


def strip(
    model: nn.Module, nodes: list[Node], registry: Registry, values: Mapping[str, torch.Tensor]
) -> nn.Module:
    """Take out all that the libraries added, and put ``values`` in under their float keys."""
    kept = {node.path: node for node in float_nodes(nodes)}
    done: dict[int, nn.Module] = {}
    # Children come first, so that a wrapper can hand over a base that is float already.
    for node in reversed(kept.values()):
        if id(node.module) not in done:
            for name, child in children(node.module).items():
                if child is not None and join(node.path, name) in kept:
                    outer = node.module._modules[name]
                    node.module._modules[name] = attachments.rewrap(outer, done[id(child)])
            done[id(node.module)] = _strip(node, kept, registry)
    root = done[id(nodes[0].module)]
    for key, value in values.items():
        *path, name = key.split(".")
        module = root
        for step in path:
            module = attachments.unwrap(module._modules[step])
        # A fused container stands in its first child's place.
        if isinstance(module, nn.Sequential) and name not in attachments.all_tensors(module):
            module = module[0]
        table = attachments.tensor_tables(module)[not isinstance(value, nn.Parameter)]
        vars(module).pop(name, None)
        table[name] = value
    return attachments.rewrap(model, root)


def _strip(node: Node, kept: Mapping[str, Node], registry: Registry) -> nn.Module:
    module = old = node.module
    if not node.claims and all(join(node.path, name) in kept for name in _names(old)):
        return module
    hook, patch = attachments.detach_hooks(old), patches.lift(old)
    kinds = {tag: registry.module_type(tag) for tag in node.claims}
    for tag, kind in sorted(kinds.items(), key=lambda item: item[1].rebuild is not None):
        before = dict(vars(old))
        if kind.strip and (result := kind.strip(old)) is not None:
            module = result
        if not kind.rebuild:
            for name in node.claims[tag].attributes:
                if name in before and vars(old).get(name) is before[name]:
                    del vars(old)[name]
    for claim in node.claims.values():
        for table in attachments.HOOK_TABLES:
            for key in claim.hooks:
                vars(old)[table].pop(key, None)
    is_wrapper = any(claim.transparent for claim in node.claims.values())
    if module is old:
        internal = {name for claim in node.claims.values() for name in claim.internal}
        internal |= {name for name in _names(old) if join(node.path, name) not in kept}
        for held in (old._parameters, old._buffers, old._modules):
            for name in internal:
                held.pop(name, None)
    elif not is_wrapper:
        module.train(old.training)
        attachments.copy_user_hooks(old, module)
        carry_attributes(old, module, {n for c in node.claims.values() for n in c.attributes})
    if module is old or not is_wrapper:  # A wrapper's hooks go with it.
        patches.put_back(patch, module, node.path)
    if hook is not None and "_hf_hook" not in vars(module):
        attachments.attach_accelerate(module, hook)
    return module


def _names(module: nn.Module) -> list[str]:
    return [name for name, child in module._modules.items() if child is not None]
