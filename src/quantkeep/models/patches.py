"""Keeping a patched ``forward`` and diffusers' hooks in force where a module is rebuilt.

Both hold the module, and its class's ``forward`` bound to it. Left alone, they would go on running
the old layer. So each such reference is found, and pointed at the new one.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from quantkeep.errors import UnsupportedError
from quantkeep.models.code import patch_of
from quantkeep.models.library_state import describe

_OVER_FORWARD = ("forward", "_old_forward", "_diffusers_hook")
_MOST_ITEMS = 16
"""A longer list or dict is data, and no part of a patch."""


class Reference(NamedTuple):
    value: Any
    point_at: Callable[[Any], object]


class Patch(NamedTuple):
    attributes: dict[str, Any]
    module: nn.Module
    cls: type
    """The class that the module had under it."""


def lift(module: nn.Module) -> Patch | None:
    """Take off what lies over a module's forward, unless that is only a runtime's wrapper."""
    if not (attributes := _over_forward(module)):
        return None
    for name in attributes:
        del vars(module)[name]
    return Patch(attributes, module, type(module))


def put_back(patch: Patch | None, module: nn.Module, path: str) -> None:
    """``module`` is the one that the patch was lifted from, or the one in its place."""
    if patch is None:
        return
    if module is not patch.module or type(module) is not patch.cls:
        forwards = [vars(cls).get("forward") for cls in patch.cls.__mro__]

        def is_forward(item: Any) -> bool:
            return _is_bound_to(item, patch.module) and item.__func__ in forwards

        found = list(_references(patch.attributes, patch.module, {}))
        # A patch need not call the original at all. Only then is the whole heap searched.
        is_followed = any(is_forward(reference.value) for reference in found)
        if not is_followed and any(map(is_forward, gc.get_referrers(patch.module))):
            raise UnsupportedError(
                f"The forward of {describe(path)} is patched, and the patch would go on calling "
                f"that of a {patch.cls.__name__}, which the module no longer is. Patch it "
                "afterwards. A load then needs strict=False."
            )
        for value, point_at in found:
            if value is patch.module:
                point_at(module)
            else:
                function = type(module).forward if is_forward(value) else value.__func__
                point_at(MethodType(function, module))
    vars(module).update(patch.attributes)


def references_to(module: nn.Module) -> list[Reference]:
    """All that ``put_back`` may change, outside the module itself."""
    return list(_references(_over_forward(module), module, {}))


def _over_forward(module: nn.Module) -> dict[str, Any]:
    held = vars(module)
    if "_diffusers_hook" not in held and patch_of(module) is None:
        return {}
    return {name: held[name] for name in _OVER_FORWARD if name in held}


def _is_bound_to(item: object, module: nn.Module) -> bool:
    return type(item) is MethodType and item.__self__ is module


def _references(holder: Any, module: nn.Module, seen: dict[int, object]) -> Iterator[Reference]:
    """Follow a patch through methods, partials and closures, to the objects with its callees."""
    if holder is module or id(holder) in seen or isinstance(holder, type | ModuleType):
        return
    seen[id(holder)] = holder
    for reference, leads_on in _held_by(holder):
        if reference.value is module or _is_bound_to(reference.value, module):
            yield reference
        if leads_on:
            yield from _references(reference.value, module, seen)
    if isinstance(holder, MethodType):
        inner = [holder.__self__, holder.__func__]
    else:
        inner = [getattr(holder, "__dict__", None), isinstance(holder, partial) and holder.keywords]
    for item in inner:
        yield from _references(item, module, seen)


def _held_by(holder: Any) -> Iterator[tuple[Reference, bool]]:
    """Each with whether to look inside. Going through any object would reach all of a trainer."""
    if isinstance(holder, dict | list):
        for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            yield Reference(item, partial(holder.__setitem__, key)), _is_part_of_patch(item)
    elif isinstance(holder, partial):
        for at, item in enumerate((holder.func, *holder.args)):
            yield Reference(item, partial(_set_in_partial, holder, at)), True
    elif isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # The cell is still empty.
                yield Reference(cell.cell_contents, partial(setattr, cell, "cell_contents")), True
        for at, item in enumerate(holder.__defaults__ or ()):
            yield Reference(item, partial(_set_default, holder, at)), True
        yield from _held_by(holder.__kwdefaults__)
        known = holder.__globals__
        for name in known.keys() & holder.__code__.co_names:
            yield Reference(known[name], partial(known.__setitem__, name)), False


def _is_part_of_patch(item: object) -> bool:
    if type(item) is list or type(item) is dict:  # Kohya hides its layer from torch in a list.
        return len(item) <= _MOST_ITEMS
    is_hook = type(item).__module__.startswith("diffusers.hooks.")
    return is_hook or (callable(item) and not isinstance(item, nn.Module))


def _set_in_partial(holder: Any, at: int, value: object) -> None:
    function, *args = _with((holder.func, *holder.args), at, value)
    holder.__setstate__((function, tuple(args), holder.keywords, vars(holder)))


def _set_default(holder: Any, at: int, value: object) -> None:
    holder.__defaults__ = _with(holder.__defaults__, at, value)


def _with(items: tuple[Any, ...], at: int, value: object) -> tuple[Any, ...]:
    return (*items[:at], value, *items[at + 1 :])
