"""What the float model has in the place of each of torch.ao's modules."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import float_module
from quantkeep.adapters.torch_ao import layers
from quantkeep.adapters.torch_ao.classes import Entry
from quantkeep.adapters.torch_ao.fake import applies_scales
from quantkeep.adapters.torch_ao.packed import packed_bias
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.layer import Layer

_ao = Upstream("torch.ao.quantization.stubs", "torch.ao.nn.quantized")
_fused = Upstream("torch.ao.nn.intrinsic")

_INTERNAL = ("scale", "zero_point", "weight_fake_quant", "_packed_params", "_all_weight_values")
_ROUNDING = re.compile(r"weight\w*_(scale|zero_point|axis)")
# torch.ao's attention inherits these, and leaves them at random values that it never uses.
_UNUSED = ("in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_WITHOUT_SCALES = (
    *("Embedding", "EmbeddingBag", "Dropout", "ReLU6", "DeQuantize"),
    *("FloatFunctional", "FXFloatFunctional"),
)
_STAND_INS = {
    "Quantize": "QuantStub",
    "DeQuantize": "DeQuantStub",
    "QFunctional": "FloatFunctional",
}
_STAND_INS |= {name: name for name in (*_STAND_INS.values(), "FXFloatFunctional")}
"""What a model that is ready for torch.ao has in these places before it is converted."""
# These trees of small modules compute in another order, and have other keys.
_TREES = (
    "torch_ao.quantizable.",
    "torch_ao.quantized.LSTM",
    "torch_ao.quantized.MultiheadAttention",
)


def _biases(entry: Entry, module: Any) -> dict[str, torch.Tensor]:
    found = {
        name.replace("weight", "bias"): packed_bias(*place)
        for name, place in layers.packed_places(entry.layers, module).items()
    }
    return {name: bias for name, bias in found.items() if bias is not None}


def _folding(module: Any) -> dict[str, Any]:
    """The folded bias is the norm's own, plus ``gain * (bias - mean) / sqrt(variance + eps)``."""
    norm, bias = module.bn, module.bias
    parts = {"gain": norm.weight, "mean": norm.running_mean, "variance": norm.running_var}
    parts |= {} if bias is None else {"bias": bias}
    encoding, attributes = "torch_ao.folded_bias", {"norm_eps": norm.eps}
    update = Layer("batch norm", norm.bias.shape, norm.bias.dtype, parts, encoding, attributes)
    return {"floats": {"bias": norm.bias}, "updates": {"bias": [update]}}


def float_fields(entry: Entry, module: Any) -> dict[str, Any]:
    """Return the fields of a ``Claim`` that speak of the float model."""
    internal = [*_INTERNAL, *filter(_ROUNDING.fullmatch, module._buffers)]
    if isinstance(module, nn.MultiheadAttention):
        internal += _UNUSED
    static = entry.tag.startswith("torch_ao.quantized.") and not entry.tag.endswith("PackedParams")
    fields = {
        "internal": internal,
        "floats": _biases(entry, module),
        "activations": (static and entry.cls.name not in _WITHOUT_SCALES)
        or applies_scales(module._modules.get("activation_post_process")),
    }
    if "bn" in module._modules:
        fields |= _folding(module) | {"internal": [*internal, "bn"]}
    return fields


def _plain(entry: Entry, origin: type[nn.Module], module: Any) -> nn.Module:
    """Construct the float class from those settings that its constructor names."""
    takes = inspect.signature(nn.RNNBase if issubclass(origin, nn.RNNBase) else origin).parameters
    tensors = {name for name, tensor in module._parameters.items() if tensor is not None}
    settings = dict(vars(module))
    if issubclass(origin, nn.RNNBase):
        del settings["mode"]
    elif not issubclass(origin, nn.RNNCellBase):
        has_bias = "bias" in tensors or "bn" in module._modules or _biases(entry, module)
        # Quantized norms do not keep their flags in step with their tensors.
        affine = "weight" in tensors
        settings |= {"bias": bool(has_bias), "affine": affine, "elementwise_affine": affine}
    if type(settings.get("momentum")) is bool:
        del settings["momentum"]  # Converting an instance norm passes `affine` in its position.
    settings.pop("dtype", None)
    return float_module(origin, **{name: settings[name] for name in takes if name in settings})


def _with_tail(name: str, first: nn.Module, module: Any) -> nn.Module:
    """Put back what a fused module does after its weights. Its batch norm is folded by now."""
    name = name.replace("Bn", "")
    tail: list[Any] = [torch.add] if "Add" in name else []
    if "LeakyReLU" in name:
        tail.append(nn.LeakyReLU(module.negative_slope))
    elif "Tanh" in name:
        tail.append(nn.Tanh())
    elif "ReLU" in name:
        tail.append(nn.ReLU())
    return _fused[name].resolve()(first, *tail) if tail else first


def stripper(entry: Entry) -> Callable[[Any], nn.Module] | None:
    if stand_in := _STAND_INS.get(entry.cls.name):
        return lambda module: _ao[stand_in].resolve()()
    if (origin := entry.origin) is None or entry.tag.startswith(_TREES):
        return None
    if entry.cls.name == origin.__name__:
        return lambda module: _plain(entry, origin, module)
    return lambda module: _with_tail(entry.cls.name, _plain(entry, origin, module), module)
