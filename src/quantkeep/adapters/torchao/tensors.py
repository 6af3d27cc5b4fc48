"""torchao's tensor subclasses: the weights that ``quantize_`` makes, and optimizer state."""

import inspect
import math
import types
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import library_of
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType
from quantkeep.adapters.torchao import activations as torchao_activations, affine, requantize
from quantkeep.adapters.torchao.activations import FLOAT4
from quantkeep.adapters.upstream import Name, Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.formats.torchao import block_label
from quantkeep.tensors import int4_layout
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.pieces import Cut
from quantkeep.tensors.storage import inner_tensors
from quantkeep.tensors.types import (
    Flat,
    TensorType,
    enum_type,
    record_type,
    require_known,
    require_tensor,
)
from quantkeep.weights.description import FLOAT8, FLOATS

_stable = Upstream("torchao.quantization.quantize_.workflows", "torchao.quantization")
_primitives = Upstream("torchao.quantization.quant_primitives")
_granularity = Upstream("torchao.quantization.granularity")
_common = Upstream(
    "torchao.quantization.quantize_.common",
    "torchao.quantization.utils",
    "torchao.quantization.quant_api",
)
_intx = Upstream("torchao.quantization.quantize_.workflows.intx.intx_unpacked_to_int8_tensor")
_int4 = Upstream(
    "torchao.prototype.quantization.int4.int4_opaque_tensor",
    "torchao.prototype.int4_opaque_tensor",
    "torchao.quantization",
)
_nf4 = Upstream(
    "torchao.quantization.quantize_.workflows.nf4.nf4_tensor", "torchao.dtypes.nf4tensor"
)
_mx = Upstream("torchao.prototype.mx_formats.mx_tensor", "torchao.prototype.mx_formats.config")
_float8 = Upstream("torchao.float8.inference")
_nvfp4 = Upstream("torchao.prototype.mx_formats.nvfp4_tensor")

# torch has no 6-bit dtypes, so torchao stands strings in for them.
_MX_ELEMENTS = {
    FLOAT4: "e2m1",
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


# Checks. torchao's constructors accept parts that do not fit, and its kernels then misread them.


def _require_count(flat: Flat, name: str, count: int, *dtypes: torch.dtype) -> None:
    require_tensor(flat.parts.get(name), name, None, *dtypes)
    if flat.parts[name].numel() != count:
        raise ValueError(f"{name} has {flat.parts[name].numel()} values, not {count}")


def _block_count(shape: Sequence[int], block: Sequence[int]) -> int:
    return math.prod(-(-size // step) for size, step in zip(shape, block, strict=True))


def _check_affine(flat: Flat, *codes: torch.dtype) -> None:
    require_tensor(flat.parts.get("qdata"), "qdata", flat.shape, *codes)
    blocks = _block_count(flat.shape, flat.context["block_size"] or flat.shape)
    _require_count(flat, "scale", blocks, *FLOATS)
    if "zero_point" in flat.parts:
        _require_count(flat, "zero_point", blocks)


def _check_microscaled(flat: Flat) -> None:
    nibbles = flat.context.get("elem_dtype", FLOAT4) == FLOAT4
    _require_count(flat, "qdata", flat.shape.numel() // (2 if nibbles else 1))
    blocks = flat.shape.numel() // flat.context["block_size"]
    if not flat.context["is_swizzled_scales"]:
        _require_count(flat, "scale", blocks)
    elif flat.parts["scale"].numel() < blocks:  # Swizzling pads the grid.
        raise ValueError(f"scale has fewer than {blocks} values")


def _check_int4(flat: Flat) -> None:
    _require_count(flat, "qdata", flat.shape.numel() // 2, torch.uint8, torch.int8)
    for name in ("scale", "zero_point"):
        _require_count(flat, name, _block_count(flat.shape, flat.context["block_size"]), *FLOATS)


def _check_int4_tiled(flat: Flat) -> None:
    require_tensor(flat.parts.get("qdata"), "qdata", None, torch.int32)
    padded = flat.parts["qdata"].numel() * 8
    if padded < flat.shape.numel():
        raise ValueError("qdata is too small for the weight")
    _require_count(flat, "scale_and_zero", 2 * padded // flat.context["block_size"][-1])


def _check_int4_cpu(flat: Flat) -> None:
    rows, columns = flat.shape
    require_tensor(flat.parts.get("qdata"), "qdata", [rows, columns // 2], torch.uint8)
    groups = columns // flat.context["block_size"][1]
    require_tensor(flat.parts.get("scale_and_zero"), "scale_and_zero", [groups, rows, 2], *FLOATS)


def _check_nf4(flat: Flat) -> None:
    blocks = flat.shape.numel() // flat.context["block_size"]
    _require_count(flat, "quantized_data", flat.shape.numel() // 2, torch.uint8)
    _require_count(flat, "quantized_scalers", blocks, torch.int8)
    _require_count(flat, "quantization_factor", blocks // flat.context["scaler_block_size"])
    _require_count(flat, "scaler_mean", 1)
    _require_count(flat, "nf4", 16)


def _check_optimizer_state(flat: Flat, per_byte: int) -> None:
    _require_count(flat, "codes", flat.shape.numel() // per_byte)
    if flat.shape.numel() % max(1, flat.parts["scale"].numel()):
        raise ValueError("scale does not divide the codes into blocks")


# Tensors that need more than their own flatten and unflatten.


def _flatten_int4_cpu(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The order of the codes depends on the processor's vector width, so that is stored too."""
    if getattr(tensor, "act_mapping_type", None) is not None:
        raise UnsupportedError(
            "torchao packs CPU int4 weights with int8 activations for one processor, in a layout "
            "that cannot be checked on another. Use Int8DynamicActivationIntxWeightConfig."
        )
    context = tensor.__tensor_flatten__()[1] | {"layout": tuple(int4_layout.native_layout())}
    return inner_tensors(tensor) or {}, context


def _unflatten_int4_cpu(flat: Flat) -> torch.Tensor:
    parts = flat.parts | {
        "qdata": int4_layout.to_native(flat.parts["qdata"], flat.context["layout"])
    }
    return _int4.Int4OpaqueTensor.__tensor_unflatten__(
        parts, flat.context, flat.shape, flat.strides
    )


def _flatten_nf4(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    context = tensor.__tensor_flatten__()[1]
    # The rest repeats the outer tensor's geometry, and names the device that it happened to be on.
    del context["tensor_meta"]
    return inner_tensors(tensor) or {}, context


def _unflatten_nf4(flat: Flat) -> torch.Tensor:
    device = flat.parts["quantized_data"].device
    meta = _nf4.SubclassTensorArgs(flat.shape, flat.strides, 0, flat.dtype, device, False)
    context = flat.context | {"tensor_meta": meta}
    return _nf4.NF4Tensor.__tensor_unflatten__(flat.parts, context, flat.shape, flat.strides)


# One rank's shard of a tensor.


def _cut_affine(tensor: Any, shape: tuple[int, ...], grouped: bool = False) -> Cut | None:
    """A block as large as the shard spans the whole tensor, unless the type has groups."""
    if getattr(tensor, "act_pre_scale", None) is not None and tensor.shape[-1] != shape[-1]:
        return None
    steps = [
        None if step == size > 1 and not grouped else step
        for step, size in zip(tensor.block_size or tensor.shape, tensor.shape, strict=True)
    ]
    block = [step or size for step, size in zip(steps, shape, strict=True)]
    context = tensor.__tensor_flatten__()[1] | {"block_size": type(tensor.block_size)(block)}
    grid = tuple(steps) if any(steps) else None
    blocks = {"qdata": (1,) * len(shape), "scale": grid, "zero_point": grid}
    return Cut(blocks, context, attributes={"block": block})


def _cut_nf4(tensor: Any, shape: tuple[int, ...]) -> Cut:
    """Its parts are flat. Each number says how many weights one value of that part stands for."""
    block, run = tensor.block_size, tensor.block_size * tensor.scaler_block_size
    blocks = {"quantized_data": 2, "quantized_scalers": block, "quantization_factor": run}
    return Cut(blocks, _flatten_nf4(tensor)[1] | {"n_blocks": math.prod(shape) // block})


def _cut_optimizer_state(tensor: Any, shape: tuple[int, ...]) -> Cut:
    codes = (1,) * len(shape) if tensor.codes.shape == tensor.shape else 2
    context = [
        type(item)(shape) if isinstance(item, tuple) else item
        for item in tensor.__tensor_flatten__()[1]
    ]
    return Cut({"codes": codes, "scale": tensor.block_size}, context)


# Schemes.


def _blocks(tensor: Any) -> str:
    return block_label(list(tensor.block_size or tensor.shape), tuple(tensor.shape))


def _int4_scheme(tensor: Any) -> str:
    return f"int4 {_blocks(tensor)}"


def _mx_scheme(tensor: Any) -> str:
    element = str(tensor.elem_dtype)
    return "mxfp4" if "float4" in element else "mxfp8" if "float8" in element else "mxfp6"


# Encodings. Each function returns the fields of a Layer that say how it becomes floats.


def _encoded(kind: str, **attributes: Any) -> dict[str, Any]:
    return {"encoding": f"torchao.{kind}", "attributes": attributes}


def _int8_encoding(tensor: Any) -> dict[str, Any]:
    zero, smoothing = (getattr(tensor, name, None) for name in ("zero_point", "act_pre_scale"))
    # torchao subtracts in the weight's dtype, which is exact for int8 alone.
    narrower = torch.promote_types(tensor.dtype, tensor.scale.dtype) != tensor.dtype
    if zero is None or zero.dtype == torch.int8 or not narrower:
        return _encoded("int8", block=list(tensor.block_size))
    return {"dequantize": tensor.dequantize} if smoothing is None else {}


def _float8_encoding(tensor: Any) -> dict[str, Any]:
    """torchao goes by the scale's shape here, and not by ``block_size``."""
    grid = [1] * tensor.ndim if tensor.scale.numel() == 1 else tensor.scale.shape
    if len(grid) != tensor.ndim:
        return {"dequantize": tensor.dequantize}
    return _encoded("float8", block=[n // k for n, k in zip(tensor.shape, grid, strict=True)])


def _int4_cpu_encoding(tensor: Any) -> dict[str, Any]:
    if getattr(tensor, "act_mapping_type", None) is not None:
        return {}
    return _encoded("int4_cpu", group_size=tensor.block_size[1], **int4_layout.native_attributes())


def _nf4_encoding(tensor: Any) -> dict[str, Any]:
    if not tensor.is_contiguous():  # A transposed view, which torchao's own decoding scrambles.
        return {}
    if tensor.nf4.dtype == torch.float64:
        return {"dequantize": tensor.get_original_weight}
    sizes = {"block_size": tensor.block_size, "scaler_block_size": tensor.scaler_block_size}
    return _encoded("nf4", **sizes)


def _microscaled_encoding(tensor: Any, kind: str = "nvfp4", **more: Any) -> dict[str, Any]:
    transposed = tensor.ndim > 1 and tensor.qdata.stride(-2) < tensor.qdata.stride(-1)
    layout = {"swizzled": bool(tensor.is_swizzled_scales), "transposed": transposed}
    return _encoded(kind, block_size=tensor.block_size, **layout, **more)


@cache
def _narrows_scales() -> bool:
    """Some versions multiply NVFP4's two scales in the weight's dtype."""
    weight = torch.ones(1, 16, dtype=torch.bfloat16, device="cpu")
    sample = _nvfp4.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=weight.float().max())
    return sample.get_hp_scales().dtype != torch.float32


def _nvfp4_encoding(tensor: Any) -> dict[str, Any]:
    outer = tensor.per_tensor_scale
    is_scalar = outer is not None and not outer.ndim  # Any other widens the product.
    if is_scalar and tensor.dtype == torch.bfloat16 and _narrows_scales():
        return _microscaled_encoding(tensor, narrow_scales=True)
    return _microscaled_encoding(tensor)


def _mx_encoding(tensor: Any) -> dict[str, Any]:
    if (element := _MX_ELEMENTS.get(tensor.elem_dtype)) is None:
        return {"dequantize": tensor.dequantize}
    return _microscaled_encoding(tensor, "mx", element=element)


def _is_calibrated(tensor: Any) -> bool:
    settings = getattr(tensor, "act_quant_kwargs", None)
    if settings is None or getattr(settings, "use_dynamic_per_tensor_scale", False):
        return False
    scales = ("act_quant_scale", "act_per_tensor_scale")
    return any(getattr(tensor, name, None) is not None for name in scales)


def _declared(cls: Any, kind: str) -> list[str]:
    return getattr(cls, f"tensor_{kind}_names") + getattr(cls, f"optional_tensor_{kind}_names", [])


def _weight(
    name: str,
    row: Name,
    check: Callable[[Flat], None],
    scheme: Callable[[Any], str],
    encoding: Callable[[Any], dict[str, Any]] | None = None,
    **conversions: Any,
) -> TensorType:
    def describe(tensor: Any) -> Layer:
        activations = ("act_quant_kwargs", "activation_quantization")
        suffix = ", activations" if any(getattr(tensor, a, None) for a in activations) else ""
        fields = encoding(tensor) if encoding else {}
        fields["activations"] = _is_calibrated(tensor)
        parts = {"weight": tensor}
        layer = Layer(scheme(tensor) + suffix, tensor.shape, tensor.dtype, parts, **fields)
        return torchao_activations.of_tensor(layer, tensor)

    def checked(flat: Flat) -> None:
        # The shared __tensor_unflatten__ passes over names that the class does not declare.
        if hasattr(cls := row.resolve(), "tensor_data_names"):
            parts, fields = _declared(cls, "data"), _declared(cls, "attribute")
            require_known(flat.parts, parts, f"A part of {row.name}")
            require_known(flat.context, [*fields, "layout"], f"A field of {row.name}")
            # A field that is newer than the checkpoint has its default.
            for field in inspect.signature(cls.__init__).parameters.values():
                if field.name in fields and field.default is not field.empty:
                    flat.context.setdefault(field.name, field.default)
        check(flat)

    return TensorType(f"torchao.{name}", row, checked, describe, **conversions)


def _optimizer_state(name: str, cls: str, per_byte: int) -> TensorType:
    row = Upstream(f"torchao.optim.subclass_{name}")[cls]
    check = partial(_check_optimizer_state, per_byte=per_byte)
    return TensorType(f"torchao.optim_{name}", row, check, cut=_cut_optimizer_state)


# quantize_ binds an extra_repr that shows the weight's type. It has no other effect.


def _capture_repr(module: nn.Module) -> Claim | None:
    method = vars(module).get("extra_repr")
    function = getattr(method, "__func__", method)
    if library_of(getattr(getattr(function, "func", function), "__module__", None)) != "torchao":
        return None
    return Claim(getattr(function, "keywords", {}).get("parameter_name", "weight"), ["extra_repr"])


def _finish_repr(name: str, module: nn.Module) -> None:
    require_known([name], module._parameters, "The quantized parameter")
    original = types.MethodType(type(module).extra_repr, module)
    function = partial(
        _common._module_extra_repr, original_extra_repr=original, parameter_name=name
    )
    vars(module)["extra_repr"] = types.MethodType(function, module)


_GRANULARITIES = ("PerTensor", "PerAxis", "PerGroup", "PerRow", "PerToken", "PerBlock")

ADAPTER = Adapter(
    "torchao",
    [
        _weight(
            "int8",
            _stable["Int8Tensor"],
            lambda flat: _check_affine(flat, torch.int8),
            lambda t: f"int8 {_blocks(t)}",
            _int8_encoding,
            cut=_cut_affine,
            requantize=requantize.int8,
        ),
        _weight(
            "float8",
            _stable["Float8Tensor"],
            lambda flat: _check_affine(flat, *FLOAT8),
            lambda t: f"{dtype_name(t.qdata.dtype)} {_blocks(t)}",
            _float8_encoding,
            cut=_cut_affine,
            requantize=requantize.float8,
        ),
        _weight(
            "intx",
            _stable["IntxUnpackedToInt8Tensor"],
            lambda flat: _check_affine(flat, torch.int8),
            lambda t: f"{dtype_name(t.target_dtype)} {_blocks(t)}",
            _int8_encoding,
            cut=partial(_cut_affine, grouped=True),
            requantize=requantize.intx,
        ),
        _weight(
            "int4",
            _stable["Int4Tensor"],
            _check_int4,
            _int4_scheme,
            lambda t: _encoded("int4", group_size=t.block_size[-1]),
        ),
        # torchao cannot dequantize this GPU layout, so nothing could check a decoder.
        _weight("int4_tiled", _stable["Int4TilePackedTo4dTensor"], _check_int4_tiled, _int4_scheme),
        _weight(
            "int4_cpu",
            _int4["Int4OpaqueTensor"],
            _check_int4_cpu,
            _int4_scheme,
            _int4_cpu_encoding,
            flatten=_flatten_int4_cpu,
            unflatten=_unflatten_int4_cpu,
            requantize=requantize.int4_cpu,
        ),
        _weight(
            "nf4",
            _nf4["NF4Tensor"],
            _check_nf4,
            lambda t: f"nf4 g{t.block_size}",
            _nf4_encoding,
            flatten=_flatten_nf4,
            unflatten=_unflatten_nf4,
            cut=_cut_nf4,
            requantize=requantize.nf4,
        ),
        _weight(
            "mx",
            _mx["MXTensor"],
            _check_microscaled,
            _mx_scheme,
            _mx_encoding,
            requantize=requantize.mx,
        ),
        _weight(
            "nvfp4",
            _nvfp4["NVFP4Tensor"],
            _check_microscaled,
            lambda t: "nvfp4",
            _nvfp4_encoding,
            requantize=requantize.nvfp4,
        ),
        *affine.TYPES,
        _optimizer_state("8bit", "OptimState8bit", 1),
        _optimizer_state("4bit", "OptimState4bit", 2),
        _optimizer_state("fp8", "OptimStateFp8", 1),
        record_type("torchao.int8_activations", _stable["QuantizeTensorToInt8Kwargs"]),
        record_type("torchao.float8_activations", _stable["QuantizeTensorToFloat8Kwargs"]),
        record_type("torchao.mx_activations", _mx["QuantizeTensorToMXKwargs"]),
        record_type("torchao.nvfp4_activations", _nvfp4["QuantizeTensorToNVFP4Kwargs"]),
        record_type("torchao.float8_matmul", _float8["Float8MMConfig"]),
        *(record_type(f"torchao.{name}", _granularity[name]) for name in _GRANULARITIES),
        enum_type(
            "torchao.intx_activations", _intx["IntxUnpackedToInt8TensorActivationQuantization"]
        ),
        enum_type("torchao.kernel", _common["KernelPreference"]),
        enum_type("torchao.mapping", _primitives["MappingType"]),
        enum_type("torchao.scale_mode", _mx["ScaleCalculationMode"]),
        enum_type("torchao.dtype", _primitives["TorchAODType"]),
        ModuleType("torchao.repr", _capture_repr, finish=_finish_repr),
    ],
)
