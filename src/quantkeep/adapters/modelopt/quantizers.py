"""Quantizers, their calibrators, and the state that sibling quantizers share."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.protocol import (
    Claim,
    ModuleType,
    blank,
    module_class,
    object_class,
    present,
)
from quantkeep.adapters.upstream import Upstream, key_of
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import ValueType, require_known

_MTQ = "modelopt.torch.quantization"
_nn = Upstream(f"{_MTQ}.nn.modules.tensor_quantizer", f"{_MTQ}.nn.modules.quant_linear")
_calib = Upstream(f"{_MTQ}.calib")
_shared = Upstream(f"{_MTQ}.utils.shared_input")
_ROTATION = Upstream(f"{_MTQ}.config")["RotateConfig"]
QUANTIZER, SEQUENCE = _nn["TensorQuantizer"], _nn["SequentialQuantizer"]

_CLASSES = {
    "plain": QUANTIZER,
    "hard_disabled": _nn["HardDisabledTensorQuantizer"],
    "static_block": _nn["StaticBlockScaleQuantizer"],
    "svd": _nn["SVDQuantTensorQuantizer"],
}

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
_TIE_HOOK = _shared["_clone_tied_buffers_for_serialization"]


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


_STATISTICS = {
    "max": ("_track_amax", "_amaxs", "_calib_amax"),
    "histogram": ("_num_bins", "_skip_zeros", "_calib_bin_edges", "_calib_hist", "_torch_hist"),
    "bias": ("_calib_bias", "_calib_max", "_calib_min", "_cnt", "_method"),
}
_CALIBRATORS = {name: _calib[f"{name.title()}Calibrator"] for name in _STATISTICS}


def _calibrator_type(name: str) -> ValueType:
    fields = ("_num_bits", "_axis", "_unsigned", *_STATISTICS[name])
    return object_class(f"modelopt.{name}_calibrator", _CALIBRATORS[name], fields)


def _calibrator(quantizer: Any) -> tuple[Any, bool]:
    """Return the calibrator to store, and whether its running maximum is the quantizer's amax."""
    calibrator = quantizer._calibrator
    cls = type(calibrator)
    only_maximum = _CALIBRATORS["max"].matches(cls) and not calibrator._track_amax
    # It usually is, and with one amax for each block a second copy would be sizable.
    if only_maximum and _same(calibrator._calib_amax, quantizer._buffers.get("_amax")):
        return cls(calibrator._num_bits, calibrator._axis, calibrator._unsigned), True
    if calibrator is None or key_of(cls, _CALIBRATORS):
        return calibrator, False
    if _calib["MseCalibrator"].is_base_of(calibrator) and not quantizer._if_calib:
        # A finished search leaves its closures behind. The next search installs new ones.
        settings = quantizer._num_bits, quantizer._axis, quantizer._unsigned
        return _calib.MaxCalibrator(*settings), False
    raise UnsupportedError(
        f"A ModelOpt quantizer has a {cls.__name__}, which cannot be stored without pickle. Finish "
        "calibrating, then call set_from_attribute_config({'calibrator': 'max'}) on it."
    )


def _same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None or first.is_meta or second.is_meta:
        return False
    return first.dtype == second.dtype and torch.equal(first.to(second.device), second)


def _rotation(state: dict[str, Any]) -> Any:
    require_known(state, _ROTATION.resolve().model_fields, "A field of RotateConfig")
    return _ROTATION.resolve()(**state)


# Quantizers.


def _capture(quantizer: Any) -> Claim | None:
    if (name := key_of(type(quantizer), _CLASSES)) is None:
        return None
    calibrator, holds_amax = _calibrator(quantizer)
    state = {
        "class": name,
        "settings": encode_settings(vars(quantizer)),
        "calibrator": calibrator,
        "calibrator_holds_amax": holds_amax,
        "bias_calibrator": quantizer._bias_calibrator,
    }
    return Claim(state, SETTINGS + _RUNTIME, _TIE_HOOK.keys_in(quantizer._state_dict_hooks))


def _check(state: dict[str, Any]) -> None:
    require_known([state["class"]], _CLASSES, "A ModelOpt quantizer class")
    _CLASSES[state["class"]].resolve()  # One tag covers four classes, so the audit cannot tell.
    check_settings(state["settings"])
    for name in ("calibrator", "bias_calibrator"):
        if state[name] is not None and not key_of(type(state[name]), _CALIBRATORS):
            raise ValueError(f"its {name} is a {type(state[name]).__name__}")


@cache
def _defaults() -> dict[str, Any]:
    """A checkpoint from an older version lacks the settings of the features that came later."""
    return present(QUANTIZER.resolve()(), SETTINGS)


def _rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
    cls = _CLASSES[state["class"]].resolve()
    # A converted module's closures and lists refer to the quantizers that its setup made.
    quantizer: Any = skeleton if key_of(type(skeleton), _CLASSES) else blank(cls)
    quantizer.__class__ = cls
    attributes = vars(quantizer)
    for name in SETTINGS:
        attributes.pop(name, None)
    attributes.update(copy.deepcopy(_defaults()))
    attributes.update(
        decode_settings(state["settings"]),
        _calibrator=state["calibrator"],
        _bias_calibrator=state["bias_calibrator"],
        _quantizer_cache=None,
    )
    for key in _TIE_HOOK.keys_in(quantizer._state_dict_hooks):
        del quantizer._state_dict_hooks[key]
    if attributes.get("_shared_quant_tied_attrs"):
        quantizer._register_state_dict_hook(_TIE_HOOK.resolve())
    return quantizer


def _finish(state: dict[str, Any], quantizer: Any) -> None:
    if state["calibrator_holds_amax"]:
        quantizer._calibrator._calib_amax = quantizer._amax.detach().clone()


# Shared state. Calibration hangs it on the common parent of siblings such as q, k and v.

_SHARED = "_shared_quant_states"


def _capture_list(groups: nn.Module) -> Claim | None:
    """The list is an ordinary ModuleList, but no float model has it."""
    first = groups[0] if type(groups) is nn.ModuleList and groups else None
    return Claim(scaffold=True) if _shared["SharedQuantState"].is_base_of(first) else None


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
    *map(_calibrator_type, _CALIBRATORS),
    ValueType("modelopt.rotation", _ROTATION, lambda config: config.model_dump(), _rotation),
    ModuleType("modelopt.quantizer", _capture, _rebuild, _finish, _check),
    module_class("modelopt.sequential", SEQUENCE, ()),
    module_class("modelopt.grouped", _nn["GroupedQuantizer"], ()),
    module_class(
        "modelopt.shared_amax",
        _shared["SharedWeightGlobalAmaxState"],
        ["patterns"],
        ignored=("_parent", "_members", "_hook_handles"),
    ),
    ModuleType("modelopt.shared_list", _capture_list, lambda state, skeleton: nn.ModuleList()),
    ModuleType("modelopt.groups", _capture_groups, finish=_finish_groups),
]
