"""Naming a callable, and telling from its bytecode whether it only watches. Nothing is run."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from quantkeep.adapters.mentions import nested_code

_NUMBERS = (bool, int, float)
_NAMESPACES = ("nn", "functional")
_GIVE_NOTHING = ("append", "extend", "update", "__setitem__", "print", "info", "debug")
_EDITS = ("update", "pop", "clear", "setdefault", "__setitem__")


def _inside(item: Any) -> Any:
    """Return the function or the callable object behind methods and partials."""
    while isinstance(item, types.MethodType | functools.partial):
        item = item.__func__ if isinstance(item, types.MethodType) else item.func
    return item


def is_function(item: Any) -> bool:
    kinds = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
    return isinstance(item, (*kinds, types.MethodType, functools.partial))


def package_of(item: Any) -> str:
    """Name the package in which a callable was written. functools.wraps rewrites __module__."""
    item = _inside(item)
    if isinstance(item, types.FunctionType):
        home = item.__globals__.get("__name__")
    else:
        home = getattr(item if is_function(item) else type(item), "__module__", None)
    return str(home).partition(".")[0]


def name_of(item: Any) -> str:
    """Name a callable alike in every process, wherever its file lies and however it is imported.

    Where the name says too little, as for a lambda or a partial, the numbers in it follow.
    """
    details: list[str] = []
    if isinstance(item, functools.partial):
        name = name_of(item.func)
        details += [repr(value) for value in item.args if type(value) in _NUMBERS]
        details += [f"{k}={v}" for k, v in sorted(item.keywords.items()) if type(v) in _NUMBERS]
    elif isinstance(item, types.MethodType):
        name = f"{type(item.__self__).__name__}.{name_of(item.__func__)}"
    elif isinstance(item, types.FunctionType):
        name = item.__code__.co_name
        if name == "<lambda>":
            details += _ingredients(item)
        elif hasattr(item, "__wrapped__"):
            name = item.__name__
    elif is_function(item):
        name = item.__name__
    else:
        # An object's integers are often counters, which no skeleton could match.
        name, held = type(item).__name__, sorted(getattr(item, "__dict__", {}).items())
        details += [f"{k}={v}" for k, v in held if type(v) in (float, torch.dtype)]
    return f"{name}({', '.join(details)})" if details else name


def _ingredients(function: types.FunctionType) -> Iterator[str]:
    for step in dis.get_instructions(function):
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
            if type(step.argval) in _NUMBERS:
                yield repr(step.argval)
        elif step.opname == "BINARY_OP":
            yield from {step.argrepr} - {"[]"}  # Python 3.14 counts indexing among these.
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval not in _NAMESPACES:
                yield step.argval
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and is_function(
            _surroundings(function).get(step.argval)
        ):
            yield step.argval


def _surroundings(function: types.FunctionType) -> dict[str, Any]:
    code, known = function.__code__, function.__globals__
    found = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            found[name] = cell.cell_contents
    return found


def only_watches(hook: Any) -> bool:
    """Whether a hook plainly returns nothing new and edits no argument. In doubt, it does not."""
    function = _inside(hook)
    bound = isinstance(getattr(hook, "func", hook), types.MethodType)
    if not isinstance(function, types.FunctionType):
        function, bound = type(function).__call__, True
    if not isinstance(function, types.FunctionType):
        return False
    code = function.__code__
    given = getattr(hook, "keywords", ()) if isinstance(hook, functools.partial) else ()
    required = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
    passed = [name for name in required if name not in given]
    helpers = [
        helper.__code__
        for helper in _surroundings(function).values()
        if isinstance(helper, types.FunctionType) and helper.__globals__ is function.__globals__
    ]
    return (
        _returns_nothing_new(code, passed[-1] if passed else None)
        and not _edits(code, required[0] if bound and required else None)
        and not any(_edits(helper, None) for helper in helpers)
    )


@functools.lru_cache(maxsize=1024)
def _returns_nothing_new(code: types.CodeType, subject: str | None) -> bool:
    """``subject`` is the argument that the result would replace."""
    steps = list(dis.get_instructions(code))
    if any(s.opname.startswith("STORE_") and subject in _names(s) for s in steps):
        subject = None
    for before, step in itertools.pairwise(steps):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        if step.opname == "RETURN_VALUE" and (
            step.is_jump_target
            or not (
                (before.opname == "LOAD_CONST" and before.argval is None)
                or (before.opname.startswith("LOAD_FAST") and before.argval == subject)
                or (before.opname.startswith("CALL") and _outer_callee(steps) in _GIVE_NOTHING)
            )
        ):
            return False
    return True


def _names(step: dis.Instruction) -> tuple[Any, ...]:
    """Python 3.13 joins two loads or stores into one instruction."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _outer_callee(steps: list[dis.Instruction]) -> str | None:
    """Name what the last statement calls, in code without branches."""
    depth, callee = 0, None
    for step in steps:
        if step.is_jump_target:
            return None
        if (step.opname, depth) in (("LOAD_GLOBAL", 0), ("LOAD_METHOD", 1), ("LOAD_ATTR", 1)):
            callee = step.argval
        depth += dis.stack_effect(step.opcode, step.arg)
    return callee


@functools.lru_cache(maxsize=1024)
def _edits(code: types.CodeType, owner: str | None) -> bool:
    """Whether code may write to an argument. Writing to its ``owner`` or to a global is no edit."""
    for part in nested_code(code):
        keywords = {name for item in part.co_consts if type(item) is tuple for name in item}
        if keywords & {"inplace", "out"} or any(map(_works_in_place, part.co_names)):
            return True
        if _writes_to_local(part, owner, outer=code.co_cellvars):
            return True
    return False


def _works_in_place(name: str) -> bool:
    return name == "setattr" or (
        name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    )


def _writes_to_local(code: types.CodeType, owner: str | None, outer: tuple[str, ...]) -> bool:
    # For each value on the stack, whether its expression begins with a local variable.
    stack: list[bool] = []
    for step in dis.get_instructions(code):
        name, stack = step.opname, [True] * (4 - len(stack)) + stack
        assigns = name == "BINARY_OP" and "=" in step.argrepr
        if assigns or name == "STORE_SUBSCR":
            target = stack[-2]
        elif name == "STORE_SLICE":
            target = stack[-3]
        else:
            calls_edit = name in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _EDITS
            target = stack[-1] and (calls_edit or name == "STORE_ATTR")
        if target:
            return True
        growth = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name == "SWAP":
            stack[-1], stack[-step.argval] = stack[-step.argval], stack[-1]
        elif name == "COPY":
            stack.append(stack[-step.argval])
        elif name.startswith("LOAD_FAST") or (name == "LOAD_DEREF" and step.argval in outer):
            stack += [variable != owner for variable in _names(step)]
        elif growth >= 0:
            stack += [False] * growth
        else:
            del stack[growth:]
    return False
