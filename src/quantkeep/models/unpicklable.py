"""Finding the objects that keep something from being pickled."""

import functools
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Unpicklable:
    """One object that pickle cannot write."""

    path: str
    """The attributes and keys that lead to it, as in ``conv.qconfig.weight``."""
    reason: str

    def __str__(self) -> str:
        return f"{self.path or 'the object itself'}: {self.reason}"


def find_unpicklable(obj: object) -> list[Unpicklable]:
    """List every object inside ``obj`` that stops ``pickle.dumps``, with the reason.

    >>> model = nn.Sequential(nn.ReLU())
    >>> model[0].scale = lambda x: 2 * x
    >>> [offender.path for offender in find_unpicklable(model)]
    ['0.scale']
    """
    return list(_offenders(obj, "", {}))


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def rehearse(obj: object, passes_over: Callable[[Any], bool]) -> str | None:
    """Pickle into nothing, without tensor data or what ``passes_over`` picks. Return any error."""

    class Rehearsal(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            data = isinstance(item, torch.UntypedStorage | torch.TypedStorage)
            return 0 if data or (item is not obj and passes_over(item)) else None

    try:
        Rehearsal(_Nowhere()).dump(obj)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _offenders(obj: Any, path: str, above: dict[int, Any]) -> Iterator[Unpicklable]:
    # What points back at a container is not to blame for the rest of that container.
    reason = rehearse(obj, lambda item: id(item) in above)
    if reason is None:
        return
    above = above | {id(obj): obj}
    inside = [
        offender
        for step, item in _members(obj)
        if id(item) not in above
        for offender in _offenders(item, path + step, above)
    ]
    yield from inside or [Unpicklable(path.removeprefix("."), reason)]


def _members(obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, type | types.FunctionType | types.ModuleType):
        return []
    members = dict(getattr(obj, "__dict__", {}))
    if isinstance(obj, nn.Module):
        if "__reduce_ex__" in members:  # What make_picklable's reducer really hands to pickle.
            _, arguments, members = members["__reduce_ex__"](pickle.DEFAULT_PROTOCOL)
            members |= arguments[1]
        for table in ("_parameters", "_buffers", "_modules"):
            members.update(members.pop(table))
    elif isinstance(obj, functools.partial):
        members |= {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    elif isinstance(obj, types.MethodType):
        members = {"__self__": obj.__self__}
    elif isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return [(f".{name}", item) for name, item in zip(obj._fields, obj, strict=True)]
    elif isinstance(obj, Mapping):
        return [(f"[{key!r}]", item) for key, item in obj.items()]
    elif isinstance(obj, list | tuple | set | frozenset):
        return [(f"[{at}]", item) for at, item in enumerate(obj)]
    return [(f".{name}", item) for name, item in members.items()]
