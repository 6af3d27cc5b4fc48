"""Finding the weights that a graph itself quantizes, as opposed to those in quantized children."""

import re
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from quantkeep.adapters.fx.paths import resolve
from quantkeep.adapters.torch_ao.fake import Norm, applies_scales, fake_layer, is_fake_quantizer
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.native import native_layer

_GRANULARITY = {
    "per_tensor": "per-tensor",
    "per_channel": "per-channel",
    "per_channel_group": "per-group",
    "affine": "affine",
    "affine_float8_non_decomposed": "affine",
}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)
_SCALE_NAME = re.compile(r"(.*_)?(scale|zero_point)_\d+")
_OWNER = re.compile(r"torch\.nn\.modules\.(linear\.\w*Linear|conv\.Conv\w+|sparse\.Embedding)")
_WEIGHTED = re.compile(r"linear|conv(_transpose)?\dd")


def float_fields(module: GraphModule, packed: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a ``Claim`` that speak of weights and of the float model."""
    layers: dict[str, Layer] = {}
    on_weights: set[Node] = set()
    for node in module.graph.nodes:
        if found := _layer(module, node):
            on_weights.add(node)
            source, layer = found
            name = _original_name(node) if source.startswith("_frozen_param") else None
            layers.setdefault(source if name is None or name in layers else name, layer)
    layers |= {name: native_layer(item["weight"]) for name, item in packed.items()}
    floats = {f"{name}_bias": item["bias"] for name, item in packed.items()}
    # Export keeps one key of a tied weight, and that key may now stand for its quantized use.
    for node in module.graph.find_nodes(op="get_attr"):
        if (name := _original_name(node)) and name != node.target and name not in layers:
            floats[name] = _stored(module, node)
    others = (node for node in module.graph.nodes if node not in on_weights)
    return {
        "layers": layers,
        "floats": {name: tensor for name, tensor in floats.items() if tensor is not None},
        "internal": _scale_buffers(module),
        "activations": any(_applies_scales(module, node) for node in others),
    }


def _operator(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _action(node: Node) -> tuple[str, str] | None:
    action, _, kind = _operator(node).partition("_")
    return (action, kind) if action in ("quantize", "dequantize") and kind in _GRANULARITY else None


def _stored(module: GraphModule, node: Any) -> torch.Tensor | None:
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = resolve(module, str(node.target))
    return value if isinstance(value, torch.Tensor) else None


def _is_static(node: Node) -> bool:
    """Whether all that a node takes, beyond its first argument, is stored in the model."""
    return all(other.op == "get_attr" for other in node.all_input_nodes if other != node.args[0])


def _applies_scales(module: GraphModule, node: Node) -> bool:
    if node.op == "call_module":
        return applies_scales(resolve(module, str(node.target)))
    action = _action(node)
    return action is not None and action[0] == "quantize" and bool(node.args) and _is_static(node)


def _scale_buffers(module: GraphModule) -> list[str]:
    """Converting keeps scales in numbered buffers, which only quantized operators read."""
    others = {
        node.target
        for node in module.graph.find_nodes(op="get_attr")
        if any("quantize" not in str(user.target) for user in node.users)
    }
    if not any("quantize" in str(node.target) for node in module.graph.nodes):
        return []
    return [name for name in module._buffers if _SCALE_NAME.fullmatch(name) and name not in others]


def _original_name(value: Node) -> str | None:
    """pt2e renames what it freezes, but the node that uses it still names the module it was in."""
    for user in value.users:
        stack = list((user.meta.get("nn_module_stack") or {}).values())
        if not stack or not _OWNER.fullmatch(str(stack[-1][1])):
            continue
        weighted = (None, "weight", "bias") if _WEIGHTED.fullmatch(_operator(user)) else ()
        roles = ("weight",) if _operator(user) == "embedding" else weighted
        for role, argument in zip(roles, user.args, strict=False):
            if role and argument is value:
                return f"{stack[-1][0]}.{role}".removeprefix(".")
    return None


def _folded_norm(module: GraphModule, node: Any) -> tuple[Node, Norm] | None:
    """Match ``weight * (gain / sqrt(variance + eps)).reshape(-1, 1, ...)``, as pt2e's QAT has."""
    chain = []
    for name, position in (("mul", 1), ("reshape", 0), ("div", 1), ("sqrt", 0), ("add", 0)):
        if _operator(node) != name or len(node.args) <= position:
            return None
        chain.append(node)
        node = node.args[position]
    product, reshape, quotient, _, total = chain
    gain, variance = _stored(module, quotient.args[0]), _stored(module, node)
    if gain is None or variance is None or type(total.args[1]) is not float:
        return None
    along_rows = isinstance(reshape.args[1], list | tuple) and reshape.args[1][0] == -1
    return (product.args[0], Norm(gain, variance, total.args[1], True)) if along_rows else None


def _layer(module: GraphModule, node: Node) -> tuple[str, Layer] | None:
    """Return the stored tensor's path and its layer, if this node quantizes or restores one."""
    source: Any = node.args[0] if node.args else None
    if node.op == "call_module":
        child = resolve(module, str(node.target))
        if not is_fake_quantizer(child):
            return None
        source, norm = _folded_norm(module, source) or (source, None)
        weight = _stored(module, source)
        return None if weight is None else (source.target, fake_layer(weight, child, norm))
    weight, action = _stored(module, source), _action(node)
    if weight is None or action is None:
        return None
    codes = next((arg for arg in node.args if isinstance(arg, torch.dtype)), weight.dtype)
    scheme = f"{dtype_name(codes)} {_GRANULARITY[action[1]]}"
    tensors = [tensor for arg in node.args[1:] if (tensor := _stored(module, arg)) is not None]
    roles = dict(zip(("scale", "zero_point"), tensors, strict=False))
    describe = _rounded if action[0] == "quantize" else _frozen
    return source.target, describe(module, node, weight, roles, scheme)


def _rounded(
    module: GraphModule, node: Node, weight: torch.Tensor, roles: dict[str, Any], scheme: str
) -> Layer:
    """A float weight that the graph quantizes and dequantizes on every forward."""
    parts = {"weight": weight} | roles
    layer = partial(Layer, f"fake {scheme}", weight.shape, weight.dtype, parts)
    native = node.target in (torch.quantize_per_tensor, torch.quantize_per_channel)
    codes: Any = node.args[-1]
    if native and len(roles) == 2 and codes in (torch.qint8, torch.quint8, torch.qint32):
        axis = node.args[3] if node.target is torch.quantize_per_channel else None
        return layer("torch_ao.rounded", {"codes": dtype_name(codes), "axis": axis})
    back = next((user for user in node.users if _operator(user).startswith("dequantize")), None)
    if back is None or not _is_static(node) or not _is_static(back):
        return layer()
    return layer(dequantize=lambda: _evaluate(module, back).to(weight.dtype))


def _frozen(
    module: GraphModule, node: Node, codes: torch.Tensor, roles: dict[str, Any], scheme: str
) -> Layer:
    """Integer codes that the graph dequantizes on every forward."""
    dtype: Any = node.kwargs.get("out_dtype") or node.kwargs.get("output_dtype") or torch.float32
    parts = {f"weight.{role}": part for role, part in ({"codes": codes} | roles).items()}
    layer = partial(Layer, scheme, codes.shape, dtype, parts)
    if not _is_static(node):
        return layer()
    args: Any = node.args
    decomposed = str(node.target).startswith("quantized_decomposed.") and codes.dtype in _INTEGERS
    if decomposed and _operator(node) == "dequantize_per_tensor":
        if dtype == torch.float32 and type(args[1]) is float and type(args[2]) is int:
            return layer("torch_ao.affine", {"scale": args[1], "zero_point": args[2]})
    elif decomposed and _operator(node) == "dequantize_per_channel":
        # A zero point as narrow as the codes would wrap around when it is subtracted.
        wide = "zero_point" not in roles or roles["zero_point"].dtype in (torch.int32, torch.int64)
        if wide and roles["scale"].dtype in (torch.float32, torch.float64):
            attributes = {"axis": args[3] % codes.ndim, "integer_difference": True}
            return layer("torch_ao.affine", attributes)
    return layer(dequantize=lambda: _evaluate(module, node).to(dtype))


def _evaluate(module: GraphModule, node: Node) -> Any:
    if node.op == "get_attr":
        return resolve(module, str(node.target))
    args, kwargs = map_arg((node.args, node.kwargs), partial(_evaluate, module))
    function: Any = torch.dequantize if node.op == "call_method" else node.target
    return function(*args, **kwargs)
