"""Describing the weights of torch.ao's modules, under the names that the float modules use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from quantkeep.adapters.torch_ao.fake import PER_TENSOR, Norm, fake_layer, is_fake_quantizer
from quantkeep.adapters.torch_ao.packed import packed_layer
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.native import native_layer

Layers = dict[str, Layer]
Places = dict[str, tuple[torch.ScriptObject, str | None]]
"""Each weight's packed object, and its side if that holds two."""

_rnn = Upstream("torch.ao.nn.quantized.reference.modules.rnn")
_SIDES = ("ih", "hh")


def _recurrent_places(module: Any) -> Places:
    directions = ("", "_reverse") if module.bidirectional else ("",)
    suffixes = [f"l{at}{direction}" for at in range(module.num_layers) for direction in directions]
    return {
        f"weight_{side}_{suffix}": (holder.param, side)
        for suffix, holder in zip(suffixes, module._all_weight_values, strict=True)
        for side in _SIDES
    }


def packed_places(describe: Callable[[Any], Layers] | None, module: Any) -> Places:
    """Return the packed objects that may hold a bias, for a module that ``describe`` reads."""
    if describe is linear:
        return {"weight": (module._packed_params._packed_params, None)}
    if describe is convolution:
        return {"weight": (module._packed_params, None)}
    if describe is cell:
        return {f"weight_{side}": (vars(module)[f"_packed_weight_{side}"], None) for side in _SIDES}
    return _recurrent_places(module) if describe is recurrent else {}


def linear(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params._packed_params)}


def convolution(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params, rank=len(module.kernel_size) + 2)}


def embedding(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params._packed_weight)}


def recurrent(module: Any) -> Layers:
    return {name: packed_layer(*place) for name, place in _recurrent_places(module).items()}


def cell(module: Any) -> Layers:
    return {name: packed_layer(*place) for name, place in packed_places(cell, module).items()}


def prelu(module: Any) -> Layers:
    return {"weight": native_layer(module.weight)}


def trained(module: Any) -> Layers:
    quantizer, bn = module.weight_fake_quant, module._modules.get("bn")
    if bn is None and not is_fake_quantizer(quantizer):
        return {}  # The qconfig covers activations only.
    norm = None if bn is None else Norm(bn.weight, bn.running_var, bn.eps)
    return {"weight": fake_layer(module.weight, quantizer, norm)}


def _reference_layer(module: Any, name: str, weight: torch.Tensor) -> Layer:
    settings = vars(module)
    codes, per_tensor = settings[f"{name}_dtype"], settings[f"{name}_qscheme"] in PER_TENSOR
    scheme = f"fake {dtype_name(codes)} per-{'tensor' if per_tensor else 'channel'}"
    parts = {"weight": weight} | {
        r: getattr(module, f"{name}_{r}") for r in ("scale", "zero_point")
    }
    layer = partial(Layer, scheme, weight.shape, weight.dtype, parts)
    # Recurrent modules round the same way whether they are decomposed or not.
    decomposed = name == "weight" and module.is_decomposed
    native = codes in (torch.qint8, torch.quint8, torch.qint32) and weight.dtype == torch.float32
    if native and not decomposed:
        axis = None if per_tensor else settings[f"{name}_axis_int"]
        return layer("torch_ao.rounded", {"codes": dtype_name(codes), "axis": axis})
    if name == "weight":
        return layer(dequantize=lambda: module.get_weight().to(weight.dtype))
    ask = _rnn["_get_quantize_and_dequantized_weight"]
    return layer(dequantize=lambda: ask.resolve()(module, name).to(weight.dtype))


def reference(module: Any) -> Layers:
    """A reference module keeps its float weights, and rounds them on every forward."""
    return {
        name: _reference_layer(module, name, weight)
        for name, weight in module._parameters.items()
        if weight is not None and vars(module).get(f"{name}_qscheme") is not None
    }
