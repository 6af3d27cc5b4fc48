"""How a graph takes and returns values: type annotations, and the nesting that export records."""

import dataclasses
import types
import typing
from collections import OrderedDict
from typing import Any

import torch
from torch.fx.graph import CodeGen
from torch.utils import _pytree as pytree

from quantkeep.adapters.fx.names import require, require_identifier, require_variable
from quantkeep.adapters.libraries import qualified
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known

_graph = Upstream("torch.fx.graph")

_TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (torch.Tensor, bool, int, float, str, type(None), list, tuple, dict)
}
_CONTAINERS = (tuple, list, dict, OrderedDict)


def encode_annotation(annotation: Any) -> list[Any] | None:
    """Keep the annotations that TorchScript needs. No other has any effect."""
    origin = typing.get_origin(annotation) or annotation
    inside = [encode_annotation(argument) for argument in typing.get_args(annotation)]
    name = next((name for name, cls in _TYPES.items() if cls is origin), None)
    if origin in (typing.Union, types.UnionType):
        name = "Union"
    return None if name is None or None in inside else [name, *inside]


def decode_annotation(stored: list[Any]) -> Any:
    name, *rest = stored
    require_known([name], [*_TYPES, "Union"], "A type annotation")
    generic: Any = typing.Union if name == "Union" else _TYPES[name]
    return generic[tuple(map(decode_annotation, rest))] if rest else generic


def encode_codegen(codegen: Any) -> dict[str, Any] | None:
    """An exported graph works on flat tensors, and its generator adds the code that nests them."""
    nested = _graph["_PyTreeCodeGen"].is_class_of(codegen)
    if not (nested or type(codegen) is CodeGen) or codegen._body_transformer:
        raise UnsupportedError("it has a code generator of its own. Set torch.fx.CodeGen()")
    if not nested:
        return None
    names, inputs, outputs = codegen.pytree_info
    return {
        "arguments": list(names),
        "inputs": _encode_tree(inputs),
        "outputs": outputs and _encode_tree(outputs),
    }


def decode_codegen(stored: dict[str, Any] | None) -> CodeGen:
    if stored is None:
        return CodeGen()
    names = list(stored["arguments"])
    for name in names[1:] if names[:1] == ["self"] else names:
        require_variable(name.lstrip("*"), "An argument's name")
    inputs = _decode_tree(stored["inputs"])
    if inputs.type is tuple and inputs.num_children == 2 and inputs.child(1).type is dict:
        # FX takes these for keyword arguments, and writes them between quotes as they are.
        for key in inputs.child(1).context:
            require_identifier(key, "A keyword argument")
    outputs = stored["outputs"] and _decode_tree(stored["outputs"])
    return _graph._PyTreeCodeGen(_graph._PyTreeInfo(names, inputs, outputs))


def _encode_tree(spec: pytree.TreeSpec) -> list[Any] | str:
    if spec.is_leaf():
        return "leaf"
    if not isinstance(spec.type, type) or not _is_container(spec.type):
        raise UnsupportedError(
            f"it takes or returns a {spec.type.__name__}. Use tuples, lists, dicts or dataclasses"
        )
    return [qualified(spec.type), spec.context, [_encode_tree(item) for item in spec.children()]]


def _decode_tree(stored: Any) -> pytree.TreeSpec:
    if stored == "leaf":
        return pytree.treespec_leaf()
    name, context, children = stored
    require(_is_keys(context), "The keys of an input or output", context)
    return pytree.TreeSpec(_container(name), context, [_decode_tree(item) for item in children])


def _is_keys(context: Any) -> bool:
    if type(context) in (list, tuple):
        return all(map(_is_keys, context))
    return context is None or type(context) in (str, int)


def _is_container(cls: type) -> bool:
    return cls in _CONTAINERS or dataclasses.is_dataclass(cls)


def _container(name: str) -> type:
    """Choose among the containers that this process has registered with pytree."""
    known = {
        qualified(cls): cls
        for cls in pytree.SUPPORTED_NODES
        if isinstance(cls, type) and _is_container(cls)
    }
    require_known([name], known, "A container (import its class before loading)")
    return known[name]
