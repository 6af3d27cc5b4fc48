"""Packed weights: the opaque objects that torch's quantized kernels take.

Their layout belongs to an engine and a processor, so they are stored unpacked, as codes and scales,
and packed again by the engine that they were saved with. No value is rounded on the way.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from quantkeep.errors import UnsupportedError, warn
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.native import native_layer
from quantkeep.tensors.types import ValueType, require_known, require_tensor

_OPS = torch.ops.quantized
_ENGINES = ("none", "fbgemm", "qnnpack", "onednn", "x86")
_CONVOLUTION = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")


@dataclass(frozen=True)
class _Unpacked:
    source: torch.ScriptObject
    """Keeps its id taken, and its memory alive: unpacked tensors may point into it."""
    state: dict[str, Any]


@dataclass(frozen=True)
class _PackedLayer(Layer):
    unpacked: _Unpacked = field(kw_only=True)


_unpacked: weakref.WeakValueDictionary[int, _Unpacked] = weakref.WeakValueDictionary()
"""While a layer is alive, its tensors are the ones to store. Unpacking again would copy them."""

_packed_by: dict[int, str] = {}
"""The engine of each live object that a load packed. The objects themselves do not tell."""


def _linear_state(packed: Any) -> dict[str, Any]:
    weight, bias = packed.unpack()
    # Half-precision weights come out widened to float32.
    return _weight_state(weight if weight.is_quantized else weight.half(), bias)


def _weight_state(weight: torch.Tensor, bias: torch.Tensor | None) -> dict[str, Any]:
    return {"weight": weight, "bias": None if bias is None else bias.detach()}


def _state(packed: Any) -> dict[str, Any]:
    """All have one Python class, so only the name of the C++ class tells what this holds."""
    match name := packed._type().name():
        case "LinearPackedParamsBase" if ".quantized." in packed._type().qualified_name():
            return {"kind": "linear", **_linear_state(packed)}
        case "Conv2dPackedParamsBase" | "Conv3dPackedParamsBase":
            settings = {setting: getattr(packed, setting)() for setting in _CONVOLUTION}
            return {"kind": "convolution", **_weight_state(*packed.unpack()), **settings}
        case "EmbeddingPackedParamsBase":
            return {"kind": "embedding", "weight": _OPS.embedding_bag_unpack(packed)}
        case "CellParamsBase":
            kind, _, _, flags, linears = packed.__getstate__()[0]
            if kind in ("quantized_dynamic", "quantized_fp16"):
                ih, hh = map(_linear_state, linears)
                return {"kind": "cell", "ih": ih, "hh": hh, "reduce_range": any(flags)}
    raise UnsupportedError(
        f"The model holds a TorchScript object, a {name}, that is none of torch.ao's packed "
        "weights and cannot be stored. Remove it before saving."
    )


def _unpack(packed: torch.ScriptObject) -> _Unpacked:
    found = _unpacked.get(id(packed))
    if found is None:
        engine = _packed_by.get(id(packed), torch.backends.quantized.engine)
        found = _unpacked[id(packed)] = _Unpacked(packed, _state(packed) | {"engine": engine})
    return found


def packed_bias(packed: torch.ScriptObject, side: str | None = None) -> torch.Tensor | None:
    state = _unpack(packed).state
    bias: torch.Tensor | None = (state[side] if side else state)["bias"]
    return bias


def packed_layer(packed: torch.ScriptObject, side: str | None = None, rank: int = 0) -> Layer:
    """Describe a packed weight, or one side of a recurrent cell: ``ih`` or ``hh``.

    A 1-d convolution is packed as a 2-d one of height 1, which a ``rank`` of 3 takes out again.
    """
    unpacked = _unpack(packed)
    weight = (unpacked.state[side] if side else unpacked.state)["weight"]
    shape = (*weight.shape[:2], weight.shape[-1]) if rank == 3 else weight.shape
    fields: dict[str, Any] = vars(native_layer(weight)) | {"shape": shape}
    return _PackedLayer(**fields, unpacked=unpacked)


def _checked(
    state: dict[str, Any], ranks: tuple[int, ...], *dtypes: torch.dtype, axis: int = 0
) -> Any:
    """Return the weight. The packing routines take much of this on trust."""
    weight, bias = state["weight"], state.get("bias")
    require_tensor(weight, "the packed weight", None, *dtypes)
    if not weight.is_cpu:
        raise UnsupportedError("torch.ao's packed weights run on the CPU only. Load them there.")
    if weight.ndim not in ranks:
        raise ValueError(f"the packed weight has shape {list(weight.shape)}")
    per_channel = weight.is_quantized and weight.qscheme() != torch.per_tensor_affine
    if per_channel and weight.q_per_channel_axis() != axis:
        raise ValueError(f"the packed weight's scales are not along axis {axis}")
    if bias is not None:
        outputs = weight.shape[1] * state["groups"] if axis else weight.shape[0]
        require_tensor(bias, "the packed bias", [outputs])
    return weight


def pack_linear(state: dict[str, Any]) -> Any:
    weight = _checked(state, (2,), torch.qint8, torch.float16)
    if weight.is_quantized:
        return _OPS.linear_prepack(weight, state["bias"])
    return _OPS.linear_prepack_fp16(weight.float(), state["bias"])


def pack_convolution(state: dict[str, Any]) -> Any:
    stride, padding, output_padding, dilation, groups, transpose = (state[k] for k in _CONVOLUTION)
    weight = _checked(state, (4, 5), torch.qint8, axis=1 if transpose else 0)
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"{groups} groups do not divide {weight.shape[0]} channels")
    if min(*stride, *dilation) < 1 or min(*padding, *output_padding) < 0:
        raise ValueError("the convolution's stride, dilation or padding is out of range")
    if transpose:
        pack = _OPS.conv_transpose2d_prepack if weight.ndim == 4 else _OPS.conv_transpose3d_prepack
        return pack(weight, state["bias"], stride, padding, output_padding, dilation, groups)
    pack = _OPS.conv2d_prepack if weight.ndim == 4 else _OPS.conv3d_prepack
    return pack(weight, state["bias"], stride, padding, dilation, groups)


def _pack_embedding(state: dict[str, Any]) -> Any:
    return _OPS.embedding_bag_prepack(_checked(state, (2,), torch.quint8, torch.quint4x2))


def _pack_cell(state: dict[str, Any]) -> Any:
    ih, hh = state["ih"], state["hh"]
    linears = pack_linear(ih), pack_linear(hh)
    if not ih["weight"].is_quantized:
        return _OPS.make_quantized_cell_params_fp16(*linears)
    return _OPS.make_quantized_cell_params_dynamic(
        *linears, ih["bias"], hh["bias"], state["reduce_range"]
    )


_PACKERS = {
    "linear": pack_linear,
    "convolution": pack_convolution,
    "embedding": _pack_embedding,
    "cell": _pack_cell,
}


@contextmanager
def _engine(saved: str) -> Iterator[str]:
    """Select the saved engine for a moment. The choice is process-wide, so it is put back."""
    backend = torch.backends.quantized
    current = backend.engine
    if saved == current:
        yield current
        return
    available = saved in backend.supported_engines
    remedy = (
        f"Set torch.backends.quantized.engine = {saved!r}, or operators without weights"
        if available
        else "This build of torch lacks that engine. The weights are exact, but operators"
    )
    warn(
        f"The model was saved with the quantized engine {saved!r}, and {current!r} is selected. "
        f"{remedy} may round differently."
    )
    if not available:
        yield current
        return
    backend.engine = saved
    try:
        yield saved
    finally:
        backend.engine = current


def _pack(state: dict[str, Any]) -> Any:
    require_known([state["kind"]], _PACKERS, "A kind of packed weight")
    require_known([state["engine"]], _ENGINES, "A quantized engine")
    with _engine(state["engine"]) as engine:
        packed = _PACKERS[state["kind"]](state)
    _packed_by[id(packed)] = engine
    weakref.finalize(packed, _packed_by.pop, id(packed), None)
    return packed


TYPES = [ValueType("torch_ao.packed", torch.ScriptObject, lambda it: _unpack(it).state, _pack)]
