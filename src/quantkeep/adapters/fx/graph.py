"""A graph as plain data: one record for each node, in order."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node

from quantkeep.adapters import wrapped
from quantkeep.adapters.fx import signature, targets
from quantkeep.adapters.fx.names import (
    require,
    require_identifier,
    require_literal,
    require_node_name,
    require_path,
    require_variable,
)
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known

Record = dict[str, Any]

_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")


def wrapped_functions(graph: Graph) -> dict[str, wrapped.Function]:
    """The functions outside the tables that tracing was told to leave as calls."""
    found: dict[str, wrapped.Function] = {}
    for node in graph.nodes:
        if node.op != "call_function" or targets.name_of(node.target):
            continue
        require(wrapped.is_wrapped(node), f"The function of node {node.name!r}", node.target)
        if found.setdefault(name := wrapped.name_of(node.target), node.target) != node.target:
            raise UnsupportedError(f"it calls two functions that are named {name!r}. Rename one")
    return found


def encode_graph(graph: Graph) -> Record:
    namespace = graph._graph_namespace
    return {
        "nodes": [_encode_node(node) for node in graph.nodes],
        "signature": signature.encode_codegen(graph._codegen),
        # Conversion looks nodes up by name, so the nodes that it adds must get the same names.
        "retired": sorted(namespace._used_names - {node.name for node in graph.nodes}),
        "counters": dict(sorted(namespace._base_count.items())),
    }


def _encode_node(node: Node) -> Record:
    target = node.target
    if node.op == "call_function":
        target = targets.name_of(target) or wrapped.name_of(target)
    record = {"name": node.name, "op": node.op, "target": target}
    optional = {
        "args": [_encode_argument(value) for value in node.args],
        "kwargs": {key: _encode_argument(value) for key, value in node.kwargs.items()},
        "type": signature.encode_annotation(node.type),
        "example": _encode_example(node.meta.get("val")),
        "modules": _encode_stack(node.meta.get("nn_module_stack") or {}),
        "wrapped": bool(node.meta.get("is_wrapped")),
    }
    return record | {key: value for key, value in optional.items() if value}


def _encode_argument(value: Any) -> Any:
    """Stand a one-key dict for whatever is neither a literal nor a sequence."""
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, list):
        return [_encode_argument(item) for item in value]
    if type(value) is tuple:
        return tuple(map(_encode_argument, value))
    if isinstance(value, dict):
        return {"dict": [_encode_argument(pair) for pair in value.items()]}
    if isinstance(value, slice):
        return {"slice": _encode_argument([value.start, value.stop, value.step])}
    return {"ellipsis": None} if value is ... else value


def _decode_argument(stored: Any, node: Callable[[str], Any]) -> Any:
    match stored:
        case list() | tuple() if type(stored) is not torch.Size:
            items = [_decode_argument(item, node) for item in stored]
            return items if type(stored) is list else tuple(items)
        case {"node": str(name)}:
            return node(name)
        case {"dict": list(pairs)}:
            return dict(_decode_argument(pairs, node))
        case {"slice": list(bounds)}:
            return slice(*_decode_argument(bounds, node))
        case {"ellipsis": None}:
            return ...
    require_literal(stored)
    return stored


def _encode_example(value: Any) -> tuple[torch.dtype, list[int]] | None:
    """pt2e reads a node's dtype from its example. A symbolic size is kept as it was traced."""
    if not isinstance(value, torch.Tensor):
        return None
    sizes: list[Any] = list(value.shape)
    return value.dtype, [n if isinstance(n, int) else int(n.node.hint or 0) for n in sizes]


def _encode_stack(stack: dict[str, Any]) -> dict[str, Any]:
    """Export names the modules around a node, and pt2e finds batch norms by that."""
    named = all(isinstance(item, str) for entry in stack.values() for item in entry)
    return dict(stack) if named else {}


def check_graph(stored: Record, supplied: Collection[str]) -> None:
    """Refuse a graph that names anything but the tables' functions and the supplied ones."""
    signature.decode_codegen(stored["signature"])
    counters = stored["counters"]
    require(all(type(n) is int and n >= 0 for n in counters.values()), "A counter", counters)
    defined: set[str] = set()

    def node(name: str) -> str:
        require_known([name], defined, "An earlier node")
        return name

    for record in stored["nodes"]:
        name, args, kwargs = record["name"], record.get("args", []), record.get("kwargs", {})
        require_node_name(name)
        require(name not in defined, "A second node's name", name)
        require(type(args) is list and type(kwargs) is dict, "The arguments of a node", args)
        for key in kwargs:
            require_identifier(key, "A keyword argument")
        _decode_argument([args, list(kwargs.values())], node)
        if "type" in record:
            signature.decode_annotation(record["type"])
        _check_target(record["op"], record["target"], args, kwargs, supplied)
        if record["op"] == "placeholder" and args:
            _check_default(args, nested=stored["signature"] is not None)
        defined.add(name)


def _check_target(
    op: str, target: Any, args: list[Any], kwargs: Record, supplied: Collection[str]
) -> None:
    require_known([op], _OPS, "A kind of node")
    require(type(target) is str, "A node's target", target)
    if op == "placeholder":
        require_variable(target.lstrip("*"), "An argument's name")
    elif op in ("get_attr", "call_module"):
        require_path(target)
    elif op == "call_method":
        require_known([target], targets.methods(), "A method in a graph")
        require(args and _is_node(args[0]), "The receiver of a method", args[:1])
    elif op == "call_function":
        if target not in supplied:
            targets.require_function(target)
        if target == "builtins.getattr":
            known = len(args) == 2 and type(args[1]) is str and args[1] in targets.ATTRIBUTES
            require(known and not kwargs, "An attribute that a graph reads", args[1:])


def _check_default(args: list[Any], nested: bool) -> None:
    # With nested inputs FX cuts each parameter's text at a colon, even inside a string.
    require(not nested, "The default of a nested input", args)
    _decode_argument(args, lambda name: require(False, "A default", name))


def _is_node(stored: Any) -> bool:
    return isinstance(stored, dict) and "node" in stored


def decode_graph(stored: Record, supplied: Mapping[str, wrapped.Function]) -> Graph:
    """Build a graph that ``check_graph`` has passed."""
    graph = Graph()
    graph._codegen = signature.decode_codegen(stored["signature"])
    nodes: dict[str, Node] = {}
    fake_mode = cache(FakeTensorMode)
    for record in stored["nodes"]:
        name, op, target = record["name"], record["op"], record["target"]
        kwargs = record.get("kwargs", {})
        if op == "call_function":
            target = supplied[target] if target in supplied else targets.function(target)
        nodes[name] = node = graph.create_node(
            op,
            target,
            tuple(_decode_argument(record.get("args", []), nodes.__getitem__)),
            {key: _decode_argument(value, nodes.__getitem__) for key, value in kwargs.items()},
            name,
            signature.decode_annotation(record["type"]) if "type" in record else None,
        )
        node.name = name  # Export uses names, such as `input`, that create_node would change.
        if "example" in record:
            dtype, shape = record["example"]
            example = torch.empty(shape, dtype=dtype, device="meta")
            node.meta["val"] = FakeTensor(fake_mode(), example, torch.device("cpu"))
        if "modules" in record:
            node.meta["nn_module_stack"] = record["modules"]
        if record.get("wrapped"):
            node.meta["is_wrapped"] = True
    graph._graph_namespace._used_names = {*nodes, *stored["retired"]}
    graph._graph_namespace._base_count = dict(stored["counters"])
    return graph
