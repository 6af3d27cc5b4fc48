"""Describing the weights of torch.ao's modules, under the names that the float modules use."""

from typing import Any

import torch
from torch.ao.quantization.fake_quantize import FakeQuantizeBase

from quantkeep.adapters.torch_ao.packed import packed_layer, scheme_of
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name

Layers = dict[str, Layer]
_SIDES = ("ih", "hh")


def linear(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params._packed_params)}


def convolution(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params, rank=len(module.kernel_size) + 2)}


def embedding(module: Any) -> Layers:
    return {"weight": packed_layer(module._packed_params._packed_weight)}


def recurrent(module: Any) -> Layers:
    directions = ("", "_reverse") if module.bidirectional else ("",)
    suffixes = [f"l{at}{direction}" for at in range(module.num_layers) for direction in directions]
    return {
        f"weight_{side}_{suffix}": packed_layer(holder.param, side)
        for suffix, holder in zip(suffixes, module._all_weight_values, strict=True)
        for side in _SIDES
    }


def cell(module: Any) -> Layers:
    return {
        "weight_ih": packed_layer(module._packed_weight_ih),
        "weight_hh": packed_layer(module._packed_weight_hh),
    }


def prelu(module: Any) -> Layers:
    weight = module.weight
    return {"weight": Layer(scheme_of(weight), weight.shape, torch.float32, {"weight": weight})}


def _fake(weight: torch.Tensor, codes: str, qscheme: Any) -> Layer:
    per = (
        "tensor" if qscheme in (torch.per_tensor_affine, torch.per_tensor_symmetric) else "channel"
    )
    return Layer(f"fake {codes} per-{per}", weight.shape, weight.dtype, {"weight": weight})


def trained(module: Any) -> Layers:
    quantizer: Any = module.weight_fake_quant
    if not isinstance(quantizer, FakeQuantizeBase):
        return {}  # The qconfig covers activations only.
    settings = vars(quantizer)
    if not settings.keys() >= {"dtype", "qscheme", "quant_min", "quant_max"}:
        return {}  # A user's own class, which is refused in its turn.
    bits = int(settings["quant_max"] - settings["quant_min"]).bit_length()
    codes = f"int{bits}" if bits < 8 else dtype_name(settings["dtype"])
    return {"weight": _fake(module.weight, codes, settings["qscheme"])}


def reference(module: Any) -> Layers:
    """A reference module keeps its float weights, and rounds them on every forward."""
    settings = vars(module)
    return {
        name: _fake(weight, dtype_name(settings[f"{name}_dtype"]), settings[f"{name}_qscheme"])
        for name, weight in module._parameters.items()
        if weight is not None and settings.get(f"{name}_qscheme") is not None
    }
