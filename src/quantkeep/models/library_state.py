"""The completeness check: finding what quantization libraries left on a module."""

from collections.abc import Collection
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from quantkeep.adapters.libraries import LIBRARIES, SCALARS, class_libraries, libraries_in
from quantkeep.adapters.mentions import mentioned_by
from quantkeep.adapters.protocol import Claim
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.attachments import hooks, without_autocast

_MARKS = {name: set(library.marks) for name, library in LIBRARIES.items() if library.marks}


class LibraryState(NamedTuple):
    kind: str
    """``class``, ``attribute`` or ``hook``."""
    key: str | int
    library: str


def find_library_state(module: nn.Module) -> list[LibraryState]:
    """List whatever on this module, children aside, a quantization library defined."""
    cls = type(module)
    library_state = [
        LibraryState("class", cls.__qualname__, name) for name in sorted(class_libraries(cls))
    ]
    for name, value in without_autocast(module).items():
        if type(value) not in SCALARS and not _leads_to_patched(module, value):
            library_state += [
                LibraryState("attribute", name, found) for found in sorted(libraries_in(value))
            ]
    for library, marks in _MARKS.items():
        if vars(module).keys() >= marks:
            library_state.append(LibraryState("attribute", min(marks), library))
    for _, key, hook in hooks(module):
        library_state += [LibraryState("hook", key, found) for found in sorted(libraries_in(hook))]
    return library_state


def _leads_to_patched(module: nn.Module, value: Any) -> bool:
    """A LoRA that patches a layer's forward keeps that layer, which is another model's to save."""
    items = value if type(value) in (list, tuple) else [value]
    owners = [item.__self__ if type(item) is MethodType else item for item in items]
    return all(
        isinstance(x, nn.Module) and x is not module and "forward" in vars(x) for x in owners
    )


def require_complete(
    module: nn.Module,
    path: str,
    library_state: list[LibraryState],
    claims: Collection[Claim],
    rebuilt: bool,
) -> None:
    """Refuse a module that holds quantization state which no claim accounts for."""
    attributes = {name for claim in claims for name in claim.attributes}
    accounted: dict[str, Collection[object]] = {
        "attribute": attributes,
        "hook": {key for claim in claims for key in claim.hooks},
    }
    missed = [
        f"{'a hook' if kind == 'hook' else f'the {kind} {key!r}'} of {LIBRARIES[library].package}"
        for kind, key, library in library_state
        if not (rebuilt if kind == "class" else key in accounted[kind])
    ]
    if rebuilt and not any(claim.in_place for claim in claims):
        # The skeleton does not supply this module, so whatever its code reads must be stored.
        # A patched forward is recorded by name, as on any other module.
        passed = {"forward", *(left.key for left in library_state)}
        missed += [
            f"the attribute {name!r}"
            for name, value in without_autocast(module).items()
            if name not in attributes | passed
            and (name in mentioned_by(type(module)) or isinstance(value, torch.Tensor))
        ]
    if missed:
        raise UnsupportedError(
            f"Cannot save {describe(path)} ({type(module).__name__}): no adapter accounts for "
            f"{listing(dict.fromkeys(missed))}, so it would restore as another model. "
            "Remove that state, or register an adapter for it."
        )


def describe(path: str) -> str:
    return f"module {path!r}" if path else "the root module"
