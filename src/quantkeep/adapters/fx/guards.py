"""The checks on inputs that ``torch.export`` compiles into a child of its module.

Without them, a graph that was specialized to one shape could answer wrongly for another. They are
stored as expression trees and interpreted, never compiled.
"""

import ast
import math
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from quantkeep.adapters.fx.names import require
from quantkeep.adapters.protocol import Claim, ModuleType
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known

Guard = tuple[str, Any]
"""A message and a condition: a literal, ``["input", position]`` or ``[function, *conditions]``."""

_HOLDER = Upstream("torch.export._unlift")["GuardsFn"]
_FAILED = "Guard failed: "
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "USub": operator.neg,
    "Not": operator.not_,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Subscript": operator.getitem,
    ".size": lambda tensor: tensor.size(),
    ".stride": lambda tensor: tensor.stride(),
    ".storage_offset": lambda tensor: tensor.storage_offset(),
    **{f.__name__: f for f in (abs, float, int, max, min, round)},
    **{f"math.{f.__name__}": f for f in (math.ceil, math.floor, math.isnan, math.sqrt, math.trunc)},
    "torch.sym_float": torch.sym_float,
    "torch.sym_max": torch.sym_max,
    "torch.sym_min": torch.sym_min,
}
_LAZY = ("And", "Or", "IfExp")


@dataclass(frozen=True)
class _Interpreter:
    guards: list[Guard]

    def __call__(self, *inputs: Any) -> None:
        for message, condition in self.guards:
            torch._assert(_evaluate(condition, inputs), message)


def _evaluate(condition: Any, inputs: Sequence[Any]) -> Any:
    if not isinstance(condition, list):
        return condition
    name, *operands = condition
    if name == "input":
        return inputs[operands[0]]
    if name == "IfExp":
        return _evaluate(operands[1 if _evaluate(operands[0], inputs) else 2], inputs)
    values = (_evaluate(operand, inputs) for operand in operands)
    if name in ("And", "Or"):
        return all(values) if name == "And" else any(values)
    return _FUNCTIONS[name](*values)


def encode_guards(module: GraphModule) -> list[Guard] | None:
    child: Any = module._modules.get("_guards_fn")
    if not _HOLDER.is_class_of(child):
        return None
    forward = vars(child).get("_old_forward", child.forward)
    if isinstance(forward, _Interpreter):
        return forward.guards
    # Export keeps no source, but each message in the compiled function spells out its condition.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/export/_unlift.py
    cells = [cell.cell_contents for cell in getattr(forward, "__closure__", None) or ()]
    compiled = [f for f in [forward, *cells] if isinstance(f, types.FunctionType)]
    texts = [text for f in compiled for text in f.__code__.co_consts if isinstance(text, str)]
    inputs = _input_positions(module)
    guards = [
        (text, _condition(ast.parse(text.removeprefix(_FAILED), mode="eval").body, inputs))
        for text in texts
        if text.startswith(_FAILED)
    ]
    # Only a function that calls nothing checks nothing. Otherwise torch has reworded its messages.
    if not guards and all(f.__code__.co_names for f in compiled):
        raise UnsupportedError(
            "the guards on its inputs cannot be read. Export with .module(check_guards=False)"
        )
    return guards


def _input_positions(module: Any) -> dict[str, int]:
    """Map each input as messages spell it, such as ``batch['ids']``, to its flat position."""
    names, spec, _ = module.graph._codegen.pytree_info
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    return {
        name + pytree.keystr(path): position
        for name, value in zip(names, [*args, *kwargs.values()], strict=True)
        for path, position in pytree.tree_leaves_with_path(value)
    }


def _condition(tree: ast.expr, inputs: dict[str, int]) -> Any:
    def call(function: ast.AST | str, *operands: ast.expr) -> list[Any]:
        name = function if isinstance(function, str) else type(function).__name__
        return [name, *(_condition(operand, inputs) for operand in operands)]

    text = ast.unparse(tree)
    if text in inputs:
        return ["input", inputs[text]]
    if text in ("inf", "math.inf"):
        return math.inf
    match tree:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(unary, operand):
            return call(unary, operand)
        case ast.BinOp(left, binary, right):
            return call(binary, left, right)
        case ast.BoolOp(boolean, values):
            return call(boolean, *values)
        case ast.Compare(first, comparisons, rest):
            return ["And", *map(call, comparisons, [first, *rest], rest)]
        case ast.IfExp(test, body, otherwise):
            return call(tree, test, body, otherwise)
        case ast.Subscript(sequence, index):
            return call(tree, sequence, index)
        case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
            return call(ast.unparse(function), *arguments)
        case ast.Call(ast.Attribute(receiver, method), [], []):
            return call(f".{method}", receiver)
    raise UnsupportedError(
        f"a guard on its inputs uses `{text}`. Export with .module(check_guards=False)"
    )


def check_guards(guards: list[Guard]) -> None:
    pending = [condition for _, condition in guards]
    while pending:
        item = pending.pop()
        if type(item) is list:
            require_known(item[:1], [*_FUNCTIONS, *_LAZY, "input"], "A function in a guard")
            pending += item[1:]
        else:
            require(item is None or type(item) in (bool, int, float, str), "A guard", item)


def install_guards(module: nn.Module, guards: list[Guard]) -> None:
    child: Any = module._modules.get("_guards_fn")
    require(_HOLDER.is_class_of(child), "The holder of guards", type(child).__name__)
    vars(child)["forward"] = _Interpreter(guards)


def _capture(module: nn.Module) -> Claim | None:
    """The conditions speak of the parent's arguments, so they are part of the parent's state."""
    if not _HOLDER.is_class_of(module):
        return None
    return Claim(attributes=["forward", "_is_impure"], scaffold=True)


def _rebuild(state: None, skeleton: nn.Module | None) -> nn.Module:
    module = _HOLDER.resolve()()
    vars(module)["_is_impure"] = True  # Nothing uses its result, yet it is not dead code.
    return module


GUARDS = ModuleType("fx.guards", _capture, _rebuild, cls=_HOLDER)
