"""Quantizers, their calibrators, and the state that sibling quantizers share."""

from collections.abc import Mapping
from typing import Any

import torch
from modelopt.torch.quantization import calib
from modelopt.torch.quantization.config import RotateConfig
from modelopt.torch.quantization.nn.modules import tensor_quantizer
from modelopt.torch.quantization.nn.modules.quant_linear import SVDQuantTensorQuantizer
from modelopt.torch.quantization.utils import shared_input
from torch import nn

from quantkeep.adapters.protocol import Claim, ModuleType, blank, module_class
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import ValueType, require_known

_CLASSES: dict[str, type[nn.Module]] = {
    "plain": tensor_quantizer.TensorQuantizer,
    "hard_disabled": tensor_quantizer.HardDisabledTensorQuantizer,
    "static_block": tensor_quantizer.StaticBlockScaleQuantizer,
    "svd": SVDQuantTensorQuantizer,
}
_CLASS_NAMES = {cls: name for name, cls in _CLASSES.items()}

SETTINGS = (
    # From the config.
    *("_disabled", "_num_bits", "_effective_bits", "_axis", "_fake_quant", "_unsigned"),
    *("_narrow_range", "_learn_amax", "_dynamic", "_block_sizes", "_bias", "_rotate"),
    *("_trt_high_precision_dtype", "_pass_through_bwd", "backend", "backend_extra_args"),
    *("_use_constant_amax", "_constant_amax"),
    # Switches.
    *("_if_quant", "_if_calib", "_enable_pre_quant_scale", "_dequantize", "_input_dtype"),
    *("_bias_axis", "_onnx_quantizer_type", "_ggml_pin_overrides_weight"),
    # Block geometry, fixed by the first input.
    *("_original_shape", "_block_reshape_size", "_padding", "_slices", "_amax_shape_for_export"),
    "_consumed_block_sizes",
    # Left by calibration algorithms.
    *("_amax_for_smoothing", "svdquant_lora_a", "svdquant_lora_b", "_shared_quant_tied_attrs"),
    *("_is_static_block_scale_quantizer", "_is_nvfp4_static_quantizer", "_quant_max_bound"),
    *("_lsq", "_learnable_amax", "_tied_amax", "_quantize_scales", "_quantize_pre_scale"),
)
"""The only attributes that a checkpoint may set on a quantizer, besides its calibrators."""

_RUNTIME = ("_calibrator", "_bias_calibrator", "_quantizer_cache")
_TIE_HOOK = shared_input._clone_tied_buffers_for_serialization


def encode_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: attributes[name] for name in SETTINGS if name in attributes}
    if slices := settings.get("_slices"):
        settings["_slices"] = type(slices)(part.stop for part in slices)  # They crop the padding.
    return settings


def check_settings(settings: Mapping[str, Any]) -> None:
    require_known(settings, SETTINGS, "An attribute of a ModelOpt quantizer")
    require_known(settings.get("_shared_quant_tied_attrs", ()), ["_global_amax"], "A tied buffer")


def decode_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {name: settings[name] for name in SETTINGS if name in settings}
    if stops := attributes.get("_slices"):
        attributes["_slices"] = type(stops)(slice(stop) for stop in stops)
    return attributes


# Calibrators. They keep their statistics, and a later calibration continues from them.


def _calibrator_type(name: str, cls: type, *own: str) -> ValueType:
    fields = ("_num_bits", "_axis", "_unsigned", *own)

    def encode(calibrator: Any) -> dict[str, Any]:
        return {field: vars(calibrator)[field] for field in fields if field in vars(calibrator)}

    def decode(state: dict[str, Any]) -> Any:
        require_known(state, fields, f"An attribute of {cls.__name__}")
        calibrator: Any = object.__new__(cls)
        vars(calibrator).update(state)
        return calibrator

    return ValueType(f"modelopt.{name}_calibrator", cls, encode, decode)


_CALIBRATORS = [
    _calibrator_type("max", calib.MaxCalibrator, "_track_amax", "_amaxs", "_calib_amax"),
    _calibrator_type(
        "histogram",
        calib.HistogramCalibrator,
        *("_num_bins", "_skip_zeros", "_calib_bin_edges", "_calib_hist", "_torch_hist"),
    ),
    _calibrator_type(
        "bias", calib.BiasCalibrator, "_calib_bias", "_calib_max", "_calib_min", "_cnt", "_method"
    ),
]
_CALIBRATOR_CLASSES = {item.cls for item in _CALIBRATORS}


def _calibrator(quantizer: Any) -> tuple[Any, bool]:
    """Return the calibrator to store, and whether its running maximum is the quantizer's amax."""
    calibrator = quantizer._calibrator
    cls = type(calibrator)
    only_maximum = cls is calib.MaxCalibrator and not calibrator._track_amax
    # It usually is, and with one amax for each block a second copy would be sizable.
    if only_maximum and _same(calibrator._calib_amax, quantizer._buffers.get("_amax")):
        return cls(calibrator._num_bits, calibrator._axis, calibrator._unsigned), True
    if calibrator is None or cls in _CALIBRATOR_CLASSES:
        return calibrator, False
    if isinstance(calibrator, calib.MseCalibrator) and not quantizer._if_calib:
        # A finished search leaves its closures behind. The next search installs new ones.
        return calib.MaxCalibrator(quantizer._num_bits, quantizer._axis, quantizer._unsigned), False
    raise UnsupportedError(
        f"A ModelOpt quantizer has a {cls.__name__}, which cannot be stored without pickle. Finish "
        "calibrating, then call set_from_attribute_config({'calibrator': 'max'}) on it."
    )


def _same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None or first.is_meta or second.is_meta:
        return False
    return first.dtype == second.dtype and torch.equal(first.to(second.device), second)


def _rotation(state: dict[str, Any]) -> Any:
    require_known(state, RotateConfig.model_fields, "A field of RotateConfig")
    return RotateConfig(**state)


# Quantizers.


def _tie_hooks(quantizer: nn.Module) -> list[int]:
    return [key for key, hook in quantizer._state_dict_hooks.items() if hook is _TIE_HOOK]


def _capture(quantizer: Any) -> Claim | None:
    if type(quantizer) not in _CLASS_NAMES:
        return None
    calibrator, holds_amax = _calibrator(quantizer)
    state = {
        "class": _CLASS_NAMES[type(quantizer)],
        "settings": encode_settings(vars(quantizer)),
        "calibrator": calibrator,
        "calibrator_holds_amax": holds_amax,
        "bias_calibrator": quantizer._bias_calibrator,
    }
    return Claim(state, SETTINGS + _RUNTIME, _tie_hooks(quantizer))


def _check(state: dict[str, Any]) -> None:
    require_known([state["class"]], _CLASSES, "A ModelOpt quantizer class")
    check_settings(state["settings"])
    for name in ("calibrator", "bias_calibrator"):
        if state[name] is not None and type(state[name]) not in _CALIBRATOR_CLASSES:
            raise ValueError(f"its {name} is a {type(state[name]).__name__}")


def _rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
    cls = _CLASSES[state["class"]]
    # A converted module's closures and lists refer to the quantizers that its setup made.
    quantizer: Any = skeleton if type(skeleton) in _CLASS_NAMES else blank(cls)
    quantizer.__class__ = cls
    attributes = vars(quantizer)
    for name in SETTINGS:
        attributes.pop(name, None)
    attributes.update(
        decode_settings(state["settings"]),
        _calibrator=state["calibrator"],
        _bias_calibrator=state["bias_calibrator"],
        _quantizer_cache=None,
    )
    for key in _tie_hooks(quantizer):
        del quantizer._state_dict_hooks[key]
    if attributes.get("_shared_quant_tied_attrs"):
        quantizer._register_state_dict_hook(_TIE_HOOK)
    return quantizer


def _finish(state: dict[str, Any], quantizer: Any) -> None:
    if state["calibrator_holds_amax"]:
        quantizer._calibrator._calib_amax = quantizer._amax.detach().clone()


# Shared state. Calibration hangs it on the common parent of siblings such as q, k and v.

_SHARED = "_shared_quant_states"


def _capture_list(groups: nn.Module) -> Claim | None:
    """The list is an ordinary ModuleList, but no float model has it."""
    if (
        type(groups) is nn.ModuleList
        and groups
        and isinstance(groups[0], shared_input.SharedQuantState)
    ):
        return Claim(scaffold=True)
    return None


def _capture_groups(parent: nn.Module) -> Claim | None:
    groups: Any = parent._modules.get(_SHARED)
    if groups is None:
        return None
    paths = {id(module): path for path, module in parent.named_modules()}
    # A member that was replaced since calibration is no longer part of the model.
    return Claim([[paths[id(m)] for m in group.members if id(m) in paths] for group in groups])


def _finish_groups(state: list[list[str]], parent: nn.Module) -> None:
    below = dict(parent.named_modules())
    groups: Any = parent._modules[_SHARED]
    for group, paths in zip(groups, state, strict=True):
        require_known(paths, below, "A module that shares ModelOpt state")
        vars(group).update(
            _parent=parent, _members=tuple(below[p] for p in paths), _hook_handles=[]
        )


TYPES: list[ValueType | ModuleType] = [
    *_CALIBRATORS,
    ValueType("modelopt.rotation", RotateConfig, lambda config: config.model_dump(), _rotation),
    ModuleType("modelopt.quantizer", _capture, _rebuild, _finish, _check),
    module_class("modelopt.sequential", tensor_quantizer.SequentialQuantizer, ()),
    module_class("modelopt.grouped", tensor_quantizer.GroupedQuantizer, ()),
    module_class(
        "modelopt.shared_amax",
        shared_input.SharedWeightGlobalAmaxState,
        ["patterns"],
        ignored=("_parent", "_members", "_hook_handles"),
    ),
    ModuleType("modelopt.shared_list", _capture_list, lambda state, skeleton: nn.ModuleList()),
    ModuleType("modelopt.groups", _capture_groups, finish=_finish_groups),
]
