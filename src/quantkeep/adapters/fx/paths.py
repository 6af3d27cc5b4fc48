"""Following the attribute paths in a graph, to a module's data and never to its code."""

from typing import Any

import torch
from torch import nn

from quantkeep.adapters.fx.names import require

_MISSING = object()


def member(owner: Any, name: str) -> Any:
    """Return what ``owner.name`` gives, provided that it is a child, a tensor or a constant."""
    found = _MISSING
    # A method or a property wins over a child of its name, as GraphModule.to_folder would.
    if isinstance(owner, nn.Module) and not any(name in vars(cls) for cls in type(owner).__mro__):
        if name in vars(owner):
            if isinstance(vars(owner)[name], torch.Tensor | torch.ScriptObject):
                found = vars(owner)[name]
        else:
            tables: list[Any] = [owner._parameters, owner._buffers, owner._modules]
            found = next((table[name] for table in tables if name in table), _MISSING)
    require(found is not _MISSING, f"A part of a {type(owner).__name__} that a graph uses", name)
    return found


def resolve(root: nn.Module, path: str) -> Any:
    found = root
    for name in path.split(".") if path else ():
        found = member(found, name)
    return found
