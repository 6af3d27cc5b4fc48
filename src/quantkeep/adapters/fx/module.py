"""A ``GraphModule``: its graph, and the attributes, hooks and ``meta`` that go with it."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from quantkeep.adapters.fx import graph, guards, layers, observed, packed, paths
from quantkeep.adapters.fx.names import require, require_path
from quantkeep.adapters.protocol import Claim, ModuleType
from quantkeep.adapters.upstream import Upstream
from quantkeep.adapters.wrapped import Function, Wrapped
from quantkeep.errors import UnsupportedError, UntrustedError

State = dict[str, Any]

_lowering = Upstream("torch.ao.quantization.fx._lower_to_native_backend")
_PRESERVED = "_user_preserved_attributes"
_PLAIN = (type(None), bool, int, float, str, torch.Tensor)


@cache
def _generated() -> frozenset[str]:
    """The attributes that FX makes anew for any graph."""
    return frozenset(vars(GraphModule(nn.Module(), Graph()))) | {"_in_spec", "_out_spec"}


@cache
def _reserved() -> frozenset[str]:
    """The names that mean something to FX, to torch or to accelerate."""
    runtime = {"_hf_hook", "_old_forward", "_compiled_call_impl", "_wrapped_call"}
    return _generated() | frozenset(dir(GraphModule)) | runtime


def _capture(module: nn.Module) -> Claim | None:
    if not isinstance(module, GraphModule):
        return None
    try:
        state = _state(module)
        _check(state)
        _require_paths(module)
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot save a graph module: {error}.") from None
    except UntrustedError as error:
        raise UnsupportedError(
            f"Cannot save a graph module. {error}. A graph is stored as data and may only compute "
            "on tensors, so move other code into a function under torch.fx.wrap, or into a module "
            "that is not traced into."
        ) from None
    attributes = {*_generated(), *state["attributes"], *state["packed"]}
    # On a graph module accelerate replaces the class's forward, and keeps the generated one here.
    if "forward" not in vars(module):
        attributes.add("forward")
    fields = layers.float_fields(module, state["packed"])
    return Claim(state, attributes, _packing_hooks(module), **fields)


def _state(module: GraphModule) -> State:
    # Each instance has a class of its own, whose base is the one that was asked for.
    if (cls := type(module).__mro__[1]) is not GraphModule:
        raise UnsupportedError(
            f"it is a {cls.__name__}. Save torch.fx.GraphModule(module, module.graph) instead"
        )
    functions = graph.wrapped_functions(module.graph)
    stored = graph.encode_graph(module.graph)
    if module.graph.python_code("self").src.strip() != module.code.strip():
        raise UnsupportedError("it was edited after its code was generated. Call recompile()")
    preserved = module.meta.get(_PRESERVED)
    own = {name: value for name, value in vars(module).items() if name not in _reserved()}
    kept = {*(preserved or ()), _lowering["ORIGINAL_WEIGHTS_LOOKUP"].find()}
    attrs = module.meta.get(observed.KEY)
    return {
        "class_name": type(module).__name__,
        "graph": stored,
        "guards": guards.encode_guards(module),
        "observed": attrs and observed.encode_observed(attrs),
        "preserved": preserved and list(preserved),
        "attributes": {k: v for k, v in own.items() if isinstance(v, _PLAIN) or k in kept},
        "packed": {
            name: packed.unpack(value)
            for name, value in own.items()
            if isinstance(value, torch.ScriptObject)
        },
        "packing_hooks": bool(_packing_hooks(module)),
        "constants": _constants(module),
    } | ({"functions": Wrapped(functions)} if functions else {})


def _functions(state: State) -> dict[str, Function]:
    found = state.get("functions", Wrapped({}))
    require(type(found) is Wrapped, "The functions of a graph", found)
    return found.functions


def _packing_hooks(module: nn.Module) -> list[int]:
    """``convert_fx`` adds a pair of hooks that put packed weights into the state dict."""
    saving = _lowering["_save_packed_weight"].keys_in(module._state_dict_hooks)
    return saving + _lowering["_load_packed_weight"].keys_in(module._load_state_dict_pre_hooks)


def _constants(module: GraphModule) -> dict[str, torch.Tensor]:
    """Export leaves tensors that were plain attributes as such, on children that it makes up."""
    constants = {}
    for node in module.graph.find_nodes(op="get_attr"):
        parent, _, name = node.target.rpartition(".")
        value = vars(paths.resolve(module, parent)).get(name)
        if parent and value is not None:
            constants[node.target] = value
    return constants


def _require_paths(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            found = paths.resolve(module, node.target)
            is_fit = node.op == "get_attr" or isinstance(found, nn.Module)
            require(is_fit, "A module that a graph calls", node.target)


def _check(state: State) -> None:
    name = state["class_name"]
    require(type(name) is str and name.isprintable(), "A graph module's class", name)
    graph.check_graph(state["graph"], _functions(state))
    guards.check_guards(state["guards"] or [])
    for name in [*state["attributes"], *state["packed"]]:
        require_path(name)
        require(name not in _reserved(), "An attribute of a graph module", name)
    for item in state["packed"].values():
        packed.check_packed(item)
    for path, value in state["constants"].items():
        require_path(path)
        require(isinstance(value, torch.Tensor), f"The constant {path!r}", type(value))
    for node in state["graph"]["nodes"]:
        if node["op"] in ("get_attr", "call_module"):
            first = node["target"].partition(".")[0]
            require(first not in _reserved(), "An attribute path", node["target"])


def _rebuild(state: State, skeleton: nn.Module | None) -> nn.Module:
    # The constructor would look for every child that a graph names, and none is in place yet.
    module = GraphModule(nn.Module(), Graph(), state["class_name"])
    module.graph = graph.decode_graph(state["graph"], functions := _functions(state))
    vars(module).update(state["attributes"])
    vars(module).update({name: packed.pack(item) for name, item in state["packed"].items()})
    if state["observed"] is not None:
        module.meta[observed.KEY] = observed.decode_observed(state["observed"], skeleton, functions)
    if state["packing_hooks"]:
        module._register_state_dict_hook(_lowering._save_packed_weight)
        module.register_load_state_dict_pre_hook(_lowering._load_packed_weight)
    return module


def _finish(state: State, module: GraphModule) -> None:
    for path, value in state["constants"].items():
        parent, _, name = path.rpartition(".")
        owner = paths.resolve(module, parent)
        is_free = isinstance(owner, nn.Module) and (
            name not in {*dir(owner), *_reserved()}
            or isinstance(vars(owner).get(name), torch.Tensor)
        )
        require(is_free, "The place of a constant", path)
        vars(owner)[name] = value
    if state["preserved"] is not None:
        held = vars(module) | module._parameters | module._buffers | module._modules
        module.meta[_PRESERVED] = {
            name: held[name] for name in state["preserved"] if name not in _reserved()
        }
    if state["guards"] is not None:
        guards.install_guards(module, state["guards"])
    _require_paths(module)


GRAPH_MODULE = ModuleType("fx.graph_module", _capture, _rebuild, _finish, _check)
