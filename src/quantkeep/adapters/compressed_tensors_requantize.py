"""Giving a module of compressed-tensors another weight, with scales that fit it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from quantkeep.adapters.protocol import replace_tensor
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Rewrite

_utils = Upstream("compressed_tensors.quantization.utils")
_forward = Upstream("compressed_tensors.quantization.lifecycle.forward")
_compressors = Upstream("compressed_tensors.compressors", "compressed_tensors.compressors.format")

_OPTIONAL = ("g_idx", "global_scale")


def requantize(module: Any, name: str, new: Rewrite) -> None:
    scheme, status = module.quantization_scheme, module.quantization_status
    held = {role: part for role, part in new.layer.parts.items() if role.startswith("weight")}
    state = {role: part.detach() for role, part in held.items()}
    if status == "compressed":
        form = scheme.format or _compressors.infer_module_format(type(module), scheme)
        compressor = _compressors.BaseCompressor.get_value_from_registry(
            getattr(form, "value", form)
        )
        state = compressor.decompress(state, scheme) | {"weight": new.values}
        state = compressor.compress(state | _qparams(state, scheme.weights, new.growth), scheme)
    else:
        state["weight"] = new.moved(state["weight"])
        state |= _qparams(state, scheme.weights, new.growth)
        if status == "decompressed":  # Its forward no longer rounds, and a save would.
            state["weight"] = _rounded(state, scheme.weights)
    for role, old in held.items():
        replace_tensor(module, role, state[role].to(old))


def _qparams(state: Mapping[str, Any], args: Any, growth: int | None) -> dict[str, torch.Tensor]:
    """The library has no observers. This is llm-compressor's plainest: the least and greatest."""
    if args.dynamic is True:
        return {}
    weight, scale, found = state["weight"], state.get("weight_scale"), {}
    if scale is None or weight.ndim != 2 or args.type == "codebook":
        raise UnsupportedError("only llm-compressor can fit scales of its kind")
    if (outer := state.get("weight_global_scale")) is not None:
        outer = outer / growth if growth else _utils.generate_gparam(*weight.aminmax())
        found["weight_global_scale"] = outer
    if (order := state.get("weight_g_idx")) is not None and order.min() >= 0:
        weight = weight[:, order.argsort(stable=True)]
    rows, columns = weight.shape
    size = args.group_size if (args.group_size or 0) > 0 else columns
    tall, wide = args.block_structure or (rows if args.strategy == "tensor" else 1, size)
    blocks = pad(weight, (0, -columns % wide, 0, -rows % tall))
    blocks = blocks.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    bounds = blocks.amin((1, 3)), blocks.amax((1, 3))
    new, zero = _utils.calculate_qparams(*bounds, args, global_scale=outer)
    found["weight_scale"] = new.to(scale.dtype).reshape(scale.shape)
    if "weight_zero_point" in state:
        found["weight_zero_point"] = zero.reshape(scale.shape)
    return found


def _rounded(state: Mapping[str, Any], args: Any) -> torch.Tensor:
    more = {name: state[f"weight_{name}"] for name in _OPTIONAL if f"weight_{name}" in state}
    grids = state["weight_scale"], state.get("weight_zero_point")
    return _forward.fake_quantize(state["weight"], *grids, args, **more)
