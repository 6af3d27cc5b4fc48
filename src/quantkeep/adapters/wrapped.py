"""The functions that ``torch.fx.wrap`` leaves as calls in a graph.

A checkpoint holds their names, and a name only chooses among what the caller has passed: the
``trusted`` functions, and those that the skeleton's own code wraps and calls. Having been imported,
or wrapped by some other code in the process, is not enough.
"""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node

from quantkeep.adapters.mentions import nested_code
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UntrustedError, listing
from quantkeep.tensors.types import ValueType

Function = Callable[..., Any]

_fx = Upstream("torch.fx._symbolic_trace")
_WRAP_NOTHING = sys.stdlib_module_names | {"torch", "numpy"}


@dataclass(frozen=True)
class Wrapped:
    """One graph's functions, by their stored names."""

    functions: dict[str, Function]


def name_of(function: Any) -> str:
    home = getattr(function, "__module__", None)
    own = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return f"{'__main__' if home == '__mp_main__' else home}:{own}"


def is_wrapped(node: Node) -> bool:
    """A pass over a graph may drop the mark that tracing left on a node."""
    places = list(_fx._wrapped_fns_to_patch.items())
    registered = (names.get(name) is node.target for (_, name), names in places)
    return node.op == "call_function" and bool(node.meta.get("is_wrapped") or any(registered))


@dataclass
class Supply:
    """Where one load takes functions from."""

    trusted: list[Function]
    skeleton: nn.Module | None = None

    @property
    def value_type(self) -> ValueType:
        return ValueType("fx.wrapped", Wrapped, lambda item: list(item.functions), self._decode)

    def _decode(self, names: list[str]) -> Wrapped:
        if type(names) is not list or not all(type(name) is str for name in names):
            raise ValueError("the names of its functions are not a list of strings")
        own = [] if self.skeleton is None else [*filter(_is_own, _wrapped_by(self.skeleton))]
        found = {name: call for name in names if (call := _choose(name, self.trusted, own))}
        if missing := [repr(name.replace(":", ".")[:200]) for name in names if name not in found]:
            raise UntrustedError(
                f"Its graph calls {listing(missing, 50)}, which the skeleton does not supply, or "
                "not as the only function of that name. If you trust them, import them and pass "
                "them as trusted=[...]"
            )
        return Wrapped(found)


def _choose(name: str, *sources: list[Function]) -> Function | None:
    """A script is ``__main__`` in one process and a module in the next, so that part may differ."""
    for part in (slice(None), slice(1, None)):
        for source in sources:
            wanted = name.split(":")[part]
            found = {id(f): f for f in source if name_of(f).split(":")[part] == wanted}
            if found:
                return found.popitem()[1] if len(found) == 1 else None
    return None


def _wrapped_by(model: nn.Module) -> Iterator[Any]:
    """Follow the names in a model's methods, and in all that those name in turn. Nothing is run."""
    for graph in (m.graph for m in model.modules() if isinstance(m, GraphModule)):
        yield from (node.target for node in graph.nodes if node.meta.get("is_wrapped"))
    table, seen = _fx._wrapped_fns_to_patch, dict[int, Any]()
    pending = [item for m in model.modules() for item in (type(m), *vars(m).values())]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if type(item) is not types.FunctionType:
            pending += _inside(item)
            continue
        pending += item.__defaults__ or ()
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # The cell is still empty.
                pending.append(cell.cell_contents)
        for names, name in _globals_named_by(item):
            pending.append(names[name])
            if (id(names), name) in table:
                yield names[name]


def _is_own(item: Any) -> bool:
    """With a file's arguments, a builtin such as ``getattr`` would reach anything."""
    return callable(item) and getattr(item, "__module__", None) != "builtins"


def _inside(item: Any) -> Iterable[Any]:
    cls = type(item)  # Unlike isinstance, this asks nothing of a lazy proxy.
    if issubclass(cls, type):
        return () if _wraps_nothing(item.__module__) else (*item.__bases__, *vars(item).values())
    if cls in (types.MethodType, staticmethod, classmethod):
        return [item.__func__]
    if cls in (list, tuple, dict):
        return filter(callable, item.values() if cls is dict else item)
    if cls is property:
        return [item.fget]
    if cls is partial:
        return [item.func]
    return [cls] if callable(item) else ()


def _globals_named_by(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each with its namespace, which for ``ops.drop(x)`` is that of the module ``ops``."""
    mentioned = {name for code in nested_code(function.__code__) for name in code.co_names}
    namespaces = [function.__globals__]
    for names in namespaces:
        for name in () if _wraps_nothing(names.get("__name__")) else mentioned & names.keys():
            if not issubclass(type(names[name]), types.ModuleType):
                yield names, name
            elif all(vars(names[name]) is not other for other in namespaces):
                namespaces.append(vars(names[name]))


def _wraps_nothing(module: object) -> bool:
    return str(module).partition(".")[0] in _WRAP_NOTHING
