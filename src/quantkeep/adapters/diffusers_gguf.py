"""diffusers' GGUF layers, which hold a file's blocks and decode them in each forward."""

from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import LINEAR, linear_or_embedding
from quantkeep.adapters.protocol import ModuleType, module_class
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import Flat, TensorType, require_known

_home = Upstream("diffusers.quantizers.gguf.utils")


def _flatten(weight: Any) -> tuple[dict[str, torch.Tensor], Any]:
    return {"data": weight.as_tensor()}, weight.quant_type.name


def _unflatten(flat: Flat) -> torch.Tensor:
    kinds = {kind.name: kind for kind in _home.SUPPORTED_GGUF_QUANT_TYPES}
    require_known(flat.parts, ["data"], "A part of GGUFParameter")
    require_known([flat.context], kinds, "A GGUF type")
    data, (_, size) = flat.parts["data"], _home.GGML_QUANT_SIZES[kinds[flat.context]]
    if data.dtype != torch.uint8 or not data.ndim or data.shape[-1] % size:
        raise ValueError(f"data does not have rows of whole blocks of {flat.context}")
    return _home.GGUFParameter(data, quant_type=kinds[flat.context])


def _describe(weight: Any, dtype: torch.dtype | None = None) -> Layer:
    name, parts = weight.quant_type.name, {"weight": weight}
    return Layer(f"gguf {name}", weight.quant_shape, dtype, parts, "diffusers.gguf", {"type": name})


def _layers(module: Any) -> dict[str, Layer]:
    is_packed = _home["GGUFParameter"].is_class_of(module.weight)
    return {"weight": _describe(module.weight, module.compute_dtype)} if is_packed else {}


def _setup(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
    vars(module).update(source_cls=nn.Linear, device=None)


TYPES: list[TensorType | ModuleType] = [
    TensorType(
        "diffusers.gguf_parameter",
        _home["GGUFParameter"],
        describe=_describe,
        flatten=_flatten,
        unflatten=_unflatten,
    ),
    module_class(
        "diffusers.gguf_linear",
        _home["GGUFLinear"],
        (*LINEAR, "compute_dtype"),
        ignored=("source_cls", "device"),
        layers=_layers,
        strip=linear_or_embedding,
        setup=_setup,
    ),
]
