"""The layers that an export packs, and those that ``from_pretrained`` runs them with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import LINEAR, float_module
from quantkeep.adapters.protocol import Claim, ModuleType, extended_class, object_class
from quantkeep.adapters.upstream import Name, Upstream
from quantkeep.formats.activation import OTHER, STATIC_FP8, InputKind, input_attributes
from quantkeep.formats.auto_round_schemes import inputs_of, kind_of
from quantkeep.formats.gptq import WIDTHS
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import ValueType, require_tensor
from quantkeep.weights.description import grid_shape

_from_one = Upstream("auto_round_extension.torch.qlinear_torch_zp")
_from_zero = Upstream("auto_round_extension.torch.qlinear_torch")
_awq = Upstream("auto_round.export.export_to_awq.utils")
_small_floats = Upstream("auto_round.export.export_to_autoround.qlinear_fp")
_mxint = Upstream("auto_round.export.export_to_autoround.qlinear_int")
_fp8 = Upstream("auto_round.export.export_to_autoround.export_to_fp8")
_floats = Upstream(
    "auto_round.experimental.qmodules.mx",
    "auto_round.experimental.qmodules.nvfp4",
    "auto_round.experimental.qmodules.fp8_static",
    "auto_round.experimental.qmodules.fake",
)
_GPTQ = ("infeatures", "outfeatures", "bits", "group_size", "maxq", "trainable", "dequant_dtype")
_SHARED = ("bias", "use_generic_bit_packing")
_CODES = ("qweight", "qzeros", "scales", "g_idx")
_ROLES = {
    "weight_scale_inv": "weight_scale",
    "input_scale": "activation_scale",
    "input_global_scale": "activation_divisor",
}
_SCALES = ("weight_scale", "weight_global_scale", *_ROLES)
_ENCODINGS = {
    "mxfp4": "compressed_tensors.fp4",
    "mxfp8": "compressed_tensors.unpacked",
    "nvfp4": "auto_round.nvfp4",
    "fp8": "auto_round.fp8",
}


def _shape(module: Any) -> tuple[int, int]:
    if "infeatures" in vars(module):
        return module.outfeatures, module.infeatures
    return module.out_features, module.in_features


def _tensors(module: nn.Module, names: tuple[str, ...]) -> dict[str, Any]:
    held = module._parameters | module._buffers
    return {name: held[name] for name in names if held.get(name) is not None}


def _strip(module: Any) -> nn.Module:
    return float_module(nn.Linear, *_shape(module)[::-1], module.bias is not None)


def _integers(module: Any, bits: int, encoding: str | None, /, **attributes: Any) -> Claim:
    (rows, columns), size = _shape(module), module.group_size
    label = f"int{bits} " + ("per-channel" if size == columns and size > 128 else f"g{size}")
    attributes["group_size"] = min(size, columns)
    parts, live = _tensors(module, _CODES), None if encoding else partial(_by_forward, module)
    layer = Layer(label, (rows, columns), None, parts, encoding, attributes, live)
    return Claim(None, ["wf", "device"], layers={"weight": layer})


def _by_forward(module: Any) -> torch.Tensor:
    """These classes unpack their weight only inside ``forward``."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module), bias=None)
    scales = module.scales
    identity = torch.eye(_shape(module)[1], dtype=scales.dtype, device=scales.device)
    return type(module).forward(bare, identity).reshape(len(identity), -1).T


def _gptq(tag: str, home: Upstream, version: int) -> ModuleType:
    cls = home["QuantLinear"]

    def claim(module: Any) -> Claim:
        encoding = "gptq.packed" if module.bits in WIDTHS else None
        return _integers(module, module.bits, encoding, bits=module.bits, version=version)

    def finish(state: dict[str, Any], module: Any) -> None:
        rows, columns = _shape(module)
        require_tensor(module.qweight, "qweight", (columns // 32 * module.bits, rows), torch.int32)
        # The table of shifts depends on the width alone, so the smallest layer supplies it.
        shifts = cls.resolve()(module.bits, 32, 32, 32, False).wf
        device = "cpu" if module.qweight.is_meta else module.qweight.device
        module.wf = None if shifts is None else shifts.to(device)

    return extended_class(tag, cls, (*_GPTQ, *_SHARED), claim, finish=finish, strip=_strip)


def _claim_awq(module: Any) -> Claim:
    return _integers(module, module.w_bit, "awq.gemm" if module.w_bit == 4 else None)


def _float_claim(
    module: Any,
    label: str,
    encoding: str | None,
    inputs: Callable[[bool], InputKind],
    live: Callable[[], torch.Tensor] | None = None,
) -> Claim:
    """``inputs`` is told whether the layer has a calibrated scale."""
    shape, held = _shape(module), _tensors(module, ("weight", "weight_packed", *_SCALES))
    parts = {_ROLES.get(name, name): tensor for name, tensor in held.items()}
    scales = [tensor for role, tensor in parts.items() if role.startswith("activation_")]
    attributes = input_attributes(inputs([x.numel() for x in scales] == [1]))
    if "weight_scale" not in parts:
        encoding, live = "auto_round.tuned", None
    elif "weight_scale_inv" in held:
        # The layer does not keep its block's size, and the library's scheme has only this one.
        attributes["block"] = [128, 128]
        fits = parts["weight_scale"].shape == grid_shape(shape, attributes["block"])
        encoding = encoding if fits else None
    elif encoding == "auto_round.fp8":
        attributes["block"] = [shape[0] if held["weight_scale"].numel() == 1 else 1, shape[1]]
    elif encoding and encoding.startswith("compressed_tensors."):
        attributes["block"] = [1, module.group_size]
    layer = Layer(label, shape, None, parts, encoding, attributes, live)
    return Claim(None, ["_cached_weight"], layers={"weight": layer}, activations=bool(scales))


def _claim_small_floats(module: Any) -> Claim:
    """What an export packs has no forward, and knows only the width of its inputs."""
    kind = kind_of(module.data_type, module.bits)
    label = f"mxfp{module.bits}" if kind == "mxfp" else kind or str(module.data_type)

    def inputs(calibrated: bool) -> InputKind:
        if (module.act_bits or 16) > 8:
            return None
        settings = {"act_data_type": module.data_type, "act_group_size": module.group_size}
        return inputs_of(settings | {"act_bits": module.act_bits, "act_dynamic": True}, calibrated)

    return _float_claim(module, label, _ENCODINGS.get(label), inputs)


def _claim_fp8(module: Any) -> Claim:
    """Only the model's config tells a dynamic input from none."""
    return _float_claim(
        module, "fp8", _ENCODINGS["fp8"], lambda static: STATIC_FP8 if static else OTHER
    )


def _packer(name: str, cls: Name, claim: Callable[[Any], Claim]) -> ModuleType:
    attributes = (*LINEAR, *_GPTQ, "bias", "data_type")
    return extended_class(f"auto_round.packed_{name}", cls, attributes, claim, strip=_strip)


def _float_class(name: str, cls: Name) -> ModuleType:
    """Each of these rounds its input in the forward too."""

    def claim(module: Any) -> Claim:
        if name == "fp8":
            return _claim_fp8(module)
        encoding, inputs = _ENCODINGS.get(name), partial(inputs_of, vars(module.config))
        live = None if encoding else getattr(module, "dequant_weight_online", None)
        return _float_claim(module, name, encoding, inputs, live)

    def setup(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
        if isinstance(getattr(type(module), "weight", None), property):
            vars(module)["_cached_weight"] = None

    cached = ("pre_dequantized", "pre_dequantized_input")
    attributes = (*LINEAR, "group_size", "config", "dtype", "weight_name", *cached)
    return extended_class(f"auto_round.{name}", cls, attributes, claim, setup, _check, strip=_strip)


def _check(state: dict[str, Any]) -> None:
    if state["attributes"].get("weight_name", "weight") not in ("weight", "weight_packed"):
        raise ValueError("weight_name names no weight")


TYPES: list[ModuleType | ValueType] = [
    object_class("auto_round.scheme", Upstream("auto_round.schemes")["QuantizationScheme"]),
    _gptq("auto_round.gptq_v1", _from_one, 1),
    _gptq("auto_round.gptq_v2", _from_zero, 2),
    extended_class(
        "auto_round.awq",
        _awq["WQLinear_GEMM"],
        (*LINEAR, "w_bit", "group_size", *_SHARED),
        _claim_awq,
        strip=_strip,
    ),
    _packer("small_floats", _small_floats["QuantLinear"], _claim_small_floats),
    _packer("mxint", _mxint["QuantLinear"], _claim_small_floats),
    _packer("fp8", _fp8["FP8QLinear"], _claim_fp8),
    _packer("fp8_blocks", _fp8["FP8BlockQLinear"], _claim_fp8),
    _float_class("mxfp4", _floats["MXFP4QuantLinear"]),
    _float_class("mxfp8", _floats["MXFP8QuantLinear"]),
    _float_class("mxint4", _floats["MXINT4QuantLinear"]),
    _float_class("nvfp4", _floats["NVFP4QuantLinear"]),
    _float_class("fp8", _floats["WeightFP8ActFP8StaticQuantLinear"]),
    _float_class("fake", _floats["FakeActQuantLinear"]),
]
