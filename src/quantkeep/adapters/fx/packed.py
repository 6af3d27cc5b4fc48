"""The opaque objects into which ``convert_fx`` packs the weights of functional calls."""

from typing import Any

import torch

from quantkeep.adapters.torch_ao.packed import pack_convolution, pack_linear
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known, require_tensor

_KINDS = {
    "LinearPackedParamsBase": "linear",
    "Conv2dPackedParamsBase": "conv2d",  # Also holds 1-D convolutions, with a height of one.
    "Conv3dPackedParamsBase": "conv3d",
}
_RANKS = {"linear": 2, "conv2d": 4, "conv3d": 5}
_GEOMETRY = ("stride", "padding", "output_padding", "dilation")


def unpack(packed: Any) -> dict[str, Any]:
    kind = _KINDS.get(packed._type().name())
    if kind is None:
        raise UnsupportedError(f"it holds a {packed._type().name()}. Leave that layer in float")
    if kind == "linear":
        weight, bias = packed.__getstate__()[0]
        return {"kind": kind, "weight": weight, "bias": bias}
    weight, bias = packed.unpack()
    return {
        "kind": kind,
        "weight": weight,
        "bias": bias,
        "transposed": packed.transpose(),
        "groups": packed.groups(),
        **{name: getattr(packed, name)() for name in _GEOMETRY},
    }


def check_packed(stored: dict[str, Any]) -> None:
    kind, weight = stored["kind"], stored["weight"]
    require_known([kind], _RANKS, "A kind of packed weight")
    halves = [torch.float32] if kind == "linear" else []  # As float16 weights are unpacked.
    require_tensor(weight, "A packed weight", None, torch.qint8, *halves)
    if weight.ndim != _RANKS[kind]:
        raise ValueError(f"a packed {kind} weight has shape {list(weight.shape)}")
    if stored["bias"] is not None:
        require_tensor(stored["bias"], "A packed bias", None, torch.float32)


def pack(stored: dict[str, Any]) -> Any:
    """Eager mode's routines check the sizes. Its stored form differs in these two details."""
    if stored["kind"] != "linear":
        return pack_convolution(stored | {"transpose": stored["transposed"]})
    weight = stored["weight"]
    return pack_linear(stored | {"weight": weight if weight.is_quantized else weight.half()})
