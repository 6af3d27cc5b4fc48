"""Walking a live model and collecting what the adapters say about each module."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.protocol import Claim
from quantkeep.adapters.registry import Registry
from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import join
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.attachments import own_attributes, unwrap
from quantkeep.models.groups import map_offloaded
from quantkeep.models.library_state import (
    LibraryState,
    describe,
    find_library_state,
    require_complete,
)
from quantkeep.versions import blaming_old_libraries


@dataclass(frozen=True)
class Node:
    """One appearance of a module in the model, without runtime wrappers."""

    path: str
    float_path: str
    """Where it stands in the float model."""
    module: nn.Module
    claims: dict[str, Claim]
    rebuilt: bool
    """Whether an adapter makes it, in place of the skeleton."""


def unclaimed(node: Node) -> dict[str, Any]:
    """Return the attributes of a module that no adapter accounts for."""
    attributes = own_attributes(node.module)
    for claim in node.claims.values():
        for name in claim.attributes:
            attributes.pop(name, None)
    return attributes


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return {k: None if child is None else unwrap(child) for k, child in module._modules.items()}


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every appearance of a module, under its path without runtime wrappers."""
    yield path, (module := unwrap(module))
    for name, child in children(module).items():
        if child is not None:
            yield from walk(child, join(path, name))


def float_root(nodes: list[Node]) -> nn.Module:
    """Return the float model itself, from inside whatever a library wrapped it in."""
    return [node.module for node in nodes if not node.float_path][-1]


def activate_adapters(model: nn.Module, registry: Registry) -> dict[int, list[LibraryState]]:
    """Import the adapters that this model needs, and return each module's library state by id."""
    library_state = {id(module): find_library_state(module) for module in model.modules()}
    for library in sorted({left.library for found in library_state.values() for left in found}):
        registry.activate(library)
    return library_state


@blaming_old_libraries(refusals=True)
def claim_modules(model: nn.Module, registry: Registry) -> list[Node]:
    """List the modules in the order of ``state_dict``, refusing any with unaccounted state."""
    map_offloaded(model)
    library_state = activate_adapters(model, registry)
    module_types = list(registry.module_types)

    def visit(module: nn.Module, path: str, float_path: str, depth: int) -> Iterator[Node]:
        if depth > MAX_NESTING:
            raise UnsupportedError(
                f"Module {path[:200]!r} contains itself, or is nested past the limit of "
                f"{MAX_NESTING}."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(
                f"Cannot save {describe(path)}, which is scripted. Save the model before scripting."
            )
        claims = {kind.tag: claim for kind in module_types if (claim := kind.capture(module))}
        builders = [tag for tag in claims if registry.module_type(tag).rebuild]
        if len(builders) > 1:
            raise UnsupportedError(
                f"Cannot save {describe(path)}: {listing(builders)} all claim to rebuild it."
            )
        require_complete(module, path, library_state[id(module)], claims.values(), bool(builders))
        yield Node(path, float_path, module, claims, bool(builders))
        transparent = {name for claim in claims.values() for name in claim.transparent}
        for name, child in children(module).items():
            if child is not None:
                below = float_path if name in transparent else join(float_path, name)
                yield from visit(child, join(path, name), below, depth + 1)

    return list(visit(unwrap(model), "", "", 0))
