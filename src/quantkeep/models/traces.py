"""The completeness check: finding what quantization libraries left on a module."""

import types
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import nn

from quantkeep.adapters.libraries import LIBRARIES, SCALARS, by_class, class_libraries, libraries_in
from quantkeep.adapters.protocol import Claim
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.attachments import hooks, own_attributes


class Trace(NamedTuple):
    kind: str
    """``class``, ``attribute`` or ``hook``."""
    key: str | int
    library: str


def find_traces(module: nn.Module) -> list[Trace]:
    """List whatever on this module, children aside, a quantization library defined."""
    cls = type(module)
    traces = [Trace("class", cls.__qualname__, name) for name in sorted(class_libraries(cls))]
    for name, value in own_attributes(module).items():
        if type(value) not in SCALARS:
            traces += [Trace("attribute", name, found) for found in sorted(libraries_in(value))]
    for _, key, hook in hooks(module):
        traces += [Trace("hook", key, found) for found in sorted(libraries_in(hook))]
    return traces


def require_complete(
    module: nn.Module, path: str, traces: list[Trace], claims: Collection[Claim], rebuilt: bool
) -> None:
    """Refuse a module that holds quantization state which no claim accounts for."""
    attributes = {name for claim in claims for name in claim.attributes}
    accounted: dict[str, Collection[object]] = {
        "attribute": attributes,
        "hook": {key for claim in claims for key in claim.hooks},
    }
    missed = [
        f"{'a hook' if kind == 'hook' else f'the {kind} {key!r}'} of {LIBRARIES[library].package}"
        for kind, key, library in traces
        if not (rebuilt if kind == "class" else key in accounted[kind])
    ]
    if rebuilt and not any(claim.in_place for claim in claims):
        # The skeleton does not supply this module, so whatever its code reads must be stored.
        traced = {trace.key for trace in traces}
        missed += [
            f"the attribute {name!r}"
            for name, value in own_attributes(module).items()
            if name not in attributes | traced
            and (name in _names_read_by(type(module)) or isinstance(value, torch.Tensor))
        ]
    if missed:
        raise UnsupportedError(
            f"Cannot save {describe(path)} ({type(module).__name__}): no adapter accounts for "
            f"{listing(dict.fromkeys(missed))}, so it would restore as another model. "
            "Remove that state, or register an adapter for it."
        )


def describe(path: str) -> str:
    return f"module {path!r}" if path else "the root module"


@by_class
def _names_read_by(cls: type) -> frozenset[str]:
    """Every attribute name that the methods of a module class mention."""
    names: set[str] = set()
    for base in cls.__mro__:
        if base not in (nn.Module, object):
            for member in vars(base).values():
                function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
                if isinstance(function, types.FunctionType):
                    names.update(_names_in(function.__code__))
    return frozenset(names | {"forward"})


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # As getattr and hasattr take them.
            yield constant
