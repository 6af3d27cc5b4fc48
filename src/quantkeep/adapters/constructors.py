"""What a newer class's constructor would have set on a module that was rebuilt without it."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from quantkeep.adapters.libraries import by_class
from quantkeep.adapters.mentions import read_after_construction


def complete(module: nn.Module) -> list[str]:
    """Give a module the attributes that it lacks, and name those whose values cannot be told.

    A constructor's literal is the same for every instance. A parameter's default counts only if it
    is empty or false, which is how a feature that did not exist yet is switched off.
    """
    unknown = []
    for name, value in _assigned(type(module)).items():
        if hasattr(module, name):
            continue
        try:
            vars(module)[name] = ast.literal_eval(value)
        except ValueError:
            unknown += [name] if name in read_after_construction(type(module)) else []
    return unknown


@by_class
def _assigned(cls: type) -> dict[str, ast.expr]:
    """What each constructor that would have run assigns to ``self``, outside any branch."""
    found: dict[str, ast.expr] = {}
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if (constructor := vars(base).get("__init__")) is None:
            continue
        with suppress(OSError, TypeError, SyntaxError):  # It has no source.
            tree: Any = ast.parse(textwrap.dedent(inspect.getsource(constructor))).body[0]
            found = dict(_assignments(tree)) | found
            if "__init__" not in (getattr(node, "attr", None) for node in ast.walk(tree)):
                break
    return found


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    parameters = function.args
    defaults = [
        *zip(parameters.args[::-1], parameters.defaults[::-1], strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    off = {p.arg: x for p, x in defaults if isinstance(x, ast.Constant) and not x.value}
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value) | ast.AnnAssign(
                ast.Attribute(ast.Name("self"), name), _, ast.expr() as value
            ):
                yield name, _switched_off(value, off)


def _switched_off(value: ast.expr, off: Mapping[str, ast.expr]) -> ast.expr:
    match value:
        case ast.Name(parameter):
            return off.get(parameter, value)
        case ast.Call(ast.Name("getattr"), [_, _, ast.Constant(None | False) as default]):
            return default
    return value
