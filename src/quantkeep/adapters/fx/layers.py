"""Finding the weights that a graph itself quantizes, as opposed to those in quantized children."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from quantkeep.adapters.fx.paths import resolve
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name

_GRANULARITY = {
    "per_tensor": "per-tensor",
    "per_channel": "per-channel",
    "per_channel_group": "per-group",
    "affine": "affine",
}


def graph_layers(module: GraphModule) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        weight = resolve(module, node.target)
        # Biases are quantized at times, but they are no layers.
        if isinstance(weight, torch.Tensor) and weight.ndim > 1:
            for user in node.users:
                if user.args[:1] == (node,) and (layer := _layer(module, weight, user)):
                    layers.setdefault(node.target, layer)
    return layers


def _layer(module: GraphModule, weight: torch.Tensor, user: Node) -> Layer | None:
    if user.op == "call_module":
        child = resolve(module, str(user.target))
        if "fake_quant_enabled" not in child._buffers or not hasattr(child, "dtype"):
            return None
        granularity = "per-channel" if getattr(child, "is_per_channel", False) else "per-tensor"
        scheme = f"fake {dtype_name(child.dtype)} {granularity}"
        return Layer(scheme, weight.shape, weight.dtype, {"weight": weight})
    action, _, kind = getattr(user.target, "__name__", "").partition(".")[0].partition("_")
    if action not in ("quantize", "dequantize") or kind not in _GRANULARITY:
        return None
    stored = [arg for arg in user.args[1:] if isinstance(arg, Node) and arg.op == "get_attr"]
    tensors = [resolve(module, str(arg.target)) for arg in stored]
    parts = {"weight": weight} | dict(zip(("scale", "zero_point"), tensors, strict=False))
    codes = next((arg for arg in user.args if isinstance(arg, torch.dtype)), weight.dtype)
    scheme = f"{dtype_name(codes)} {_GRANULARITY[kind]}"
    if action == "quantize":
        return Layer(f"fake {scheme}", weight.shape, weight.dtype, parts)
    dtype: Any = user.kwargs.get("out_dtype") or user.kwargs.get("output_dtype") or torch.float32
    return Layer(scheme, weight.shape, dtype, parts)


def packed_layer(stored: dict[str, Any]) -> Layer:
    weight, scheme = stored["weight"], "float16"
    if weight.is_quantized:
        per_tensor = weight.qscheme() == torch.per_tensor_affine
        scheme = f"qint8 {'per-tensor' if per_tensor else 'per-channel'}"
    return Layer(scheme, weight.shape, torch.float32, {"weight": weight})
