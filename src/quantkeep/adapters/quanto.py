"""optimum-quanto: its modules, frozen or not, their activation hooks and their packed weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import LINEAR, float_module, linear_or_embedding
from quantkeep.adapters.protocol import (
    Adapter,
    Claim,
    ModuleType,
    module_class,
    object_class,
    present,
    replace_tensor,
)
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors import int4_layout
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.storage import inner_tensors
from quantkeep.tensors.types import Flat, TensorType, ValueType, require_known, require_tensor

_quanto = Upstream("optimum.quanto", "optimum.quanto.tensor.packed")
_weights = Upstream("optimum.quanto.tensor.weights.qbits", "optimum.quanto.tensor.weights.qbytes")
_gemm = Upstream(
    "optimum.quanto.tensor.weights.tinygemm.packed", "optimum.quanto.tensor.weights.tinygemm.qbits"
)
_cuda = Upstream(
    "optimum.quanto.tensor.weights.awq.qbits", "optimum.quanto.tensor.weights.marlin.fp8.qbits"
)

_Flattened = tuple[dict[str, torch.Tensor], Any]
_HQQ_OPTIMIZER = ("lp_norm", "beta", "kappa", "iters", "verbose")
_LAYER_NORM = ("normalized_shape", "eps", "elementwise_affine")
_CONV2D = (*nn.Conv2d.__constants__, "transposed", "_reversed_padding_repeated_twice")


def _scheme(qtype: Any, group_size: int | None) -> str:
    return f"{qtype.name} g{group_size}" if group_size else f"{qtype.name} per-row"


def _layer(tensor: Any, encoding: str | None, **attributes: Any) -> Layer:
    scheme = _scheme(tensor.qtype, getattr(tensor, "_group_size", None))
    parts, live = {"weight": tensor}, None if encoding else tensor.dequantize
    return Layer(scheme, tensor.shape, tensor.dtype, parts, encoding, attributes, live)


def _describe_bits(tensor: Any) -> Layer:
    scale, shift = tensor._scale, tensor._shift
    scattered = tensor.axis != 0 and tensor._group_size is not None
    if scattered or (shift.is_floating_point() and shift.dtype != scale.dtype):
        return _layer(tensor, None)
    return _layer(tensor, "quanto.bits", bits=tensor.qtype.bits)


def _describe_tinygemm(tensor: Any) -> Layer:
    if tensor._data._data.dtype != torch.uint8:  # CUDA's tiles, which only its kernel reads.
        return _layer(tensor, None)
    layout = int4_layout.native_attributes()
    return _layer(tensor, "quanto.tinygemm", group_size=tensor._group_size, **layout)


# quanto's own contexts are strings that it passes to literal_eval, so these hold values instead.


def _flattener(*attributes: str) -> Callable[[Any], _Flattened]:
    def flatten(tensor: Any) -> _Flattened:
        context = {name.lstrip("_"): getattr(tensor, name) for name in attributes}
        return inner_tensors(tensor) or {}, context

    return flatten


def _bytes(flat: Flat) -> torch.Tensor:
    qtype, axis = flat.context["qtype"], flat.context["axis"]
    data, scale = flat.parts["_data"], flat.parts["_scale"]
    require_tensor(data, "_data", flat.shape, qtype.dtype)
    if scale.numel() != (1 if axis is None else flat.shape[axis]):
        raise ValueError(f"_scale has shape {list(scale.shape)}, which does not fit axis {axis}")
    activations = flat.context["activation_qtype"]
    return _weights.WeightQBytesTensor(
        qtype, axis, flat.shape, flat.strides, data, scale, activations
    )


def _bits(flat: Flat) -> torch.Tensor:
    qtype, axis, group_size = (flat.context[name] for name in ("qtype", "axis", "group_size"))
    data, scale, shift = (flat.parts[name] for name in ("_data", "_scale", "_shift"))
    if data.numel() != flat.shape.numel() or data.bits != qtype.bits:
        raise ValueError(f"_data does not hold {flat.shape.numel()} codes of {qtype.bits} bits")
    groups = flat.shape.numel() // group_size if group_size else flat.shape[axis]
    if groups == 1 and scale.numel() > 1:  # quanto scales a lone group along its last dimension.
        groups = data.shape[-1]
    if not scale.numel() == shift.numel() == groups:
        raise ValueError(f"_scale and _shift must each have {groups} values")
    return _weights.WeightQBitsTensor(
        qtype, axis, group_size, flat.shape, flat.strides, data, scale, shift
    )


def _packed(flat: Flat) -> torch.Tensor:
    bits, (rows, *rest) = flat.context["bits"], flat.shape
    require_tensor(flat.parts["_data"], "_data", [math.ceil(rows * bits / 8), *rest], torch.uint8)
    return _quanto.PackedTensor(flat.parts["_data"], bits, flat.shape, flat.strides)


def _flatten_tinygemm(tensor: Any) -> _Flattened:
    codes = tensor._data._data
    layout = tuple(int4_layout.native_layout()) if codes.dtype == torch.uint8 else None
    context = {"group_size": tensor._group_size, "layout": layout}
    return {"_data": codes, "_scale_shift": tensor._scale_shift}, context


def _tinygemm(flat: Flat) -> torch.Tensor:
    (rows, columns), group_size = flat.shape, flat.context["group_size"]
    codes, scale_shift = flat.parts["_data"], flat.parts["_scale_shift"]
    require_tensor(scale_shift, "_scale_shift", [columns // group_size, rows, 2], torch.bfloat16)
    if codes.nbytes * 2 != rows * columns:
        raise ValueError(f"_data does not hold {rows * columns} codes of 4 bits")
    if not codes.is_meta and codes.is_cpu != (flat.context["layout"] is not None):
        raise UnsupportedError(
            "quanto packed a bfloat16 qint4 weight for another kind of device. Load it on the "
            "kind that saved it, and move the model afterwards."
        )
    if flat.context["layout"] is not None:
        codes = int4_layout.to_native(codes.view(rows, columns // 2), flat.context["layout"])
    data = _gemm.TinyGemmPackedTensor(codes, flat.shape, flat.strides)
    return _gemm.TinyGemmWeightQBitsTensor(
        _quanto.qint4, 0, group_size, flat.shape, flat.strides, data, scale_shift
    )


# On CUDA, quanto repacks some weights for its AWQ and Marlin kernels. Like quanto, these store the
# standard packing, which loads anywhere, and repack it where those kernels run.


def _flatten_awq(tensor: Any) -> _Flattened:
    return _flattener("qtype", "axis", "_group_size")(tensor.weight_qbits_tensor())


def _flatten_marlin(tensor: Any) -> _Flattened:
    parts, context = _flattener("qtype", "axis")(tensor.weight_qbytes_tensor())
    # Marlin's class claims FP8 activations, and is chosen only for weights without any.
    return parts | {"_data": parts["_data"].contiguous()}, context | {"activation_qtype": None}


def _optimized(tensor: Any) -> torch.Tensor:
    return tensor.optimize() if tensor.is_cuda else tensor


def _qtype(name: str) -> Any:
    require_known([name], _quanto.qtypes, "A quanto type")
    return _quanto.qtypes[name]


# Modules.


def _uses_tinygemm(module: Any) -> bool:
    """Whether quanto repacks this weight for torch's int4 kernel, which rounds its shifts."""
    weight = module.weight
    kind = (module.weight_qtype, module.weight_group_size, weight.dtype, weight.ndim)
    if kind != (_quanto.qint4, 128, torch.bfloat16, 2):
        return False
    if weight.is_cuda:
        return bool(torch.version.cuda) and torch.cuda.get_device_capability(weight.device)[0] >= 8
    return bool(weight.is_cpu or weight.is_meta)


def _unfrozen_layers(module: Any) -> dict[str, Layer]:
    if module.weight_qtype is None or module.frozen:
        return {}
    weight, qtype, group_size = module.weight, module.weight_qtype, module.weight_group_size
    scheme = "fake " + _scheme(qtype, group_size)
    layer = partial(Layer, scheme, weight.shape, weight.dtype, {"weight": weight})
    if _quanto["AbsmaxOptimizer"].is_class_of(module.optimizer) and qtype.bits == 8:
        return {"weight": layer("quanto.fake_absmax", {"code_type": dtype_name(qtype.dtype)})}
    if _quanto["MaxOptimizer"].is_class_of(module.optimizer) and qtype.bits < 8:
        settings = {"bits": qtype.bits, "group_size": group_size}
        midpoint = {"midpoint": _uses_tinygemm(module)}
        return {"weight": layer("quanto.fake_minmax", settings | midpoint)}
    # HQQ's search stops on the error of the whole weight, so its rows cannot be computed apart.
    return {"weight": layer(dequantize=lambda: module.qweight.dequantize())}


def _float_layer_norm(module: Any) -> nn.Module:
    return float_module(nn.LayerNorm, **present(module, _LAYER_NORM), bias=module.bias is not None)


def _float_conv2d(module: Any) -> nn.Module:
    settings = present(module, nn.Conv2d.__constants__)
    del settings["output_padding"]
    return float_module(nn.Conv2d, **settings, bias=module.bias is not None)


def _module(name: str, cls: str, strip: Callable[[Any], nn.Module], *settings: str) -> ModuleType:
    quantization = ("weight_qtype", "weight_group_size", "activation_qtype", "optimizer", "name")
    return module_class(
        f"quanto.{name}",
        _quanto[cls],
        settings + quantization,
        layers=_unfrozen_layers,
        more=lambda module: {"internal": ("input_scale", "output_scale")},
        strip=strip,
    )


def _requantize(module: Any, name: str, new: Rewrite) -> None:
    frozen = module.frozen
    replace_tensor(module, name, new.values if frozen else new.moved(module.weight))
    if frozen:
        replace_tensor(module, name, module.qweight)


def _capture_hooks(module: Any) -> Claim | None:
    """Calibration removes some output hooks, and only their absence tells which."""
    if not _quanto["QModuleMixin"].is_base_of(module):
        return None
    live = module._forward_pre_hooks.keys() | module._forward_hooks.keys()
    handles = module._quantize_hooks
    state = {side: handle.id in live for side, handle in handles.items()}
    hooks = [handle.id for handle in handles.values()]
    return Claim(state, ["_quantize_hooks"], hooks, activations=any(state.values()))


def _finish_hooks(state: dict[str, bool], module: Any) -> None:
    module._quantize_hooks = {}
    for side, live in state.items():
        if side == "input":
            handle = module.register_forward_pre_hook(module.quantize_input)
        else:
            handle = module.register_forward_hook(module.quantize_output)
        module._quantize_hooks[side] = handle
        if not live:
            handle.remove()


ADAPTER = Adapter(
    "optimum-quanto",
    [
        TensorType(
            "quanto.bytes",
            _weights["WeightQBytesTensor"],
            describe=partial(_layer, encoding="quanto.bytes"),
            flatten=_flattener("qtype", "axis", "activation_qtype"),
            unflatten=_bytes,
        ),
        TensorType(
            "quanto.bits",
            _weights["WeightQBitsTensor"],
            describe=_describe_bits,
            flatten=_flattener("qtype", "axis", "_group_size"),
            unflatten=_bits,
        ),
        TensorType(
            "quanto.tinygemm",
            _gemm["TinyGemmWeightQBitsTensor"],
            describe=_describe_tinygemm,
            flatten=_flatten_tinygemm,
            unflatten=_tinygemm,
        ),
        TensorType(
            "quanto.awq",
            _cuda["AWQWeightQBitsTensor"],
            describe=_describe_bits,
            flatten=_flatten_awq,
            unflatten=lambda flat: _optimized(_bits(flat)),
        ),
        TensorType(
            "quanto.marlin",
            _cuda["MarlinF8QBytesTensor"],
            describe=partial(_layer, encoding="quanto.bytes"),
            flatten=_flatten_marlin,
            unflatten=lambda flat: _optimized(_bytes(flat)),
        ),
        TensorType(
            "quanto.packed", _quanto["PackedTensor"], flatten=_flattener("bits"), unflatten=_packed
        ),
        ValueType("quanto.qtype", _quanto["qtype"], lambda qtype: qtype.name, _qtype),
        object_class("quanto.absmax", _quanto["AbsmaxOptimizer"], ()),
        object_class("quanto.max", _quanto["MaxOptimizer"], ()),
        object_class("quanto.hqq", _quanto["HqqOptimizer"], _HQQ_OPTIMIZER),
        _module("linear", "QLinear", linear_or_embedding, *LINEAR),
        _module("layer_norm", "QLayerNorm", _float_layer_norm, *_LAYER_NORM),
        _module("conv2d", "QConv2d", _float_conv2d, *_CONV2D),
        ModuleType(
            "quanto.hooks",
            _capture_hooks,
            finish=_finish_hooks,
            check=lambda state: require_known(state, ("input", "output"), "A quanto hook"),
            requantize=_requantize,
        ),
    ],
)
