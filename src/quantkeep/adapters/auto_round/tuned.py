"""The model that ``quantize`` returns: float layers, whose weights lie on a grid that they name."""

import inspect
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import LIBRARIES
from quantkeep.adapters.protocol import Claim, ModuleType, extended_class, present
from quantkeep.adapters.transformers import own_configs
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import OTHER, InputKind, input_attributes
from quantkeep.formats.auto_round_schemes import inputs_of, kind_of
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import require_known

_home = Upstream("auto_round.wrapper", "auto_round.data_type", "auto_round.utils")
_WRAPPER = _home["WrapperWALayer"]
_FUNCTION = "act_quant_func"
_SETTINGS = (
    *("bits", "group_size", "sym", "data_type", "super_bits", "super_group_size", "scale_dtype"),
    *("act_bits", "act_group_size", "act_sym", "act_data_type", "act_dynamic", "q_scale_thresh"),
    *("rotation_config", "fixed_by_user", "in_blocks", "iters"),
)
_GRIDS = (
    *("scale", "zp", "weight_global_scale", "w_d_scale", "w_wmin", "w_d_wmin", "imatrix"),
    *("act_scale", "act_max", "act_min_scale", "act_max_scale", "input_global_scale"),
)
_ATTRIBUTES = (*_SETTINGS, *_GRIDS, "imatrix_cnt")


def _layers(module: Any) -> dict[str, Layer]:
    own = _held(module)
    weight, scale, size = own.get("weight"), own.get("scale"), own["group_size"]
    # Under llm-compressor the scales are handed to compressed-tensors.
    if weight is None or weight.ndim != 2 or not isinstance(scale, torch.Tensor):
        return {}
    turned = type(module).__name__ == "Conv1D"
    rows, columns = weight.shape[::-1] if turned else weight.shape
    inputs, parts = _inputs(own)
    attributes = input_attributes(inputs)
    parts["weight"], bits, zero = weight, own["bits"], own.get("zp")
    kind = kind_of(own["data_type"], bits)
    if kind and (kind != "int" or zero is not None):
        block = {0: (rows, columns), -1: (1, columns)}.get(size) if type(size) is int else size
        block = block or (1, min(size, columns))
        attributes |= {"grid": kind, "bits": bits, "block": list(block), "transposed": turned}
        parts["scale"] = scale
        if kind == "nvfp4" and "weight_global_scale" in own:
            parts["divisor"] = own["weight_global_scale"]
        if isinstance(zero, torch.Tensor):
            parts["zero"] = zero
        elif zero is not None:
            attributes["zero"] = zero
    name = {"int": f"int{bits}", "mxfp": f"mxfp{bits}"}.get(kind or "", kind or own["data_type"])
    label = f"fake {name} {_grouping(size)}"
    return {
        "weight": Layer(label, weight.shape, weight.dtype, parts, "auto_round.tuned", attributes)
    }


def _held(module: nn.Module) -> dict[str, Any]:
    return vars(module) | _registered(module)


def _registered(module: nn.Module) -> dict[str, Any]:
    """Under llm-compressor these tables are offloaded, and reading one by key would copy."""
    tables = (getattr(t, "offloaded_values", t) for t in (module._parameters, module._buffers))
    return {name: tensor for table in tables for name, tensor in table.items()}


def _grouping(size: Any) -> str:
    if type(size) is not int:
        return "x".join(map(str, size))
    return {0: "per-tensor", -1: "per-channel"}.get(size, f"g{size}")


def _inputs(own: dict[str, Any]) -> tuple[InputKind, dict[str, torch.Tensor]]:
    """Describe a layer's input as the library's own exports do."""
    if _FUNCTION not in own:
        return None, {}
    roles = {"activation_divisor": "input_global_scale", "activation_amax": "act_max"}
    roles = roles if own["act_dynamic"] else {"activation_scale": "act_scale"}
    found = [(role, own[name]) for role, name in roles.items() if own.get(name) is not None]
    parts = {role: value for role, value in found[:1] if value.numel() == 1}
    # Tuning may have taught a dynamic input to clip, which no record expresses.
    factors = (own.get(name) for name in ("act_min_scale", "act_max_scale"))
    clips = own["act_dynamic"] and any(x is not None and (x.is_meta or x != 1) for x in factors)
    kind = OTHER if clips else inputs_of(own, bool(parts))
    return kind, {} if kind == OTHER else parts


def _function_name(function: Any) -> tuple[str, bool]:
    """Give a function's key in the library's table, and whether it was compiled."""
    table, plain = _home.QUANT_FUNC_WITH_DTYPE, inspect.unwrap(function)
    if not (keys := sorted(k for k, known in table.items() if inspect.unwrap(known) is plain)):
        raise UnsupportedError(
            f"auto-round quantizes inputs with {function!r}, and code cannot be stored. "
            "Register that function with its register_dtype."
        )
    return keys[0], function is not table[keys[0]]


def _capture_layer(module: Any) -> Claim | None:
    own = vars(module)
    if not own.keys() >= set(LIBRARIES["auto_round"].marks):
        return None
    function = _function_name(own[_FUNCTION]) if _FUNCTION in own else None
    calibrated = own.get("act_max") is not None or hasattr(module, "input_global_scale")
    return Claim(
        {"attributes": present(module, _ATTRIBUTES), "function": function},
        [*_ATTRIBUTES, _FUNCTION],
        layers=_layers(module),
        internal=[name for name in _GRIDS if name in _registered(module)] if function else (),
        activations=bool(function) and calibrated,
    )


def _check_layer(state: dict[str, Any]) -> None:
    require_known(state["attributes"], _ATTRIBUTES, "An attribute of an auto-round layer")
    if state["function"]:
        require_known(state["function"][:1], _home.QUANT_FUNC_WITH_DTYPE, "A data type")


def _finish_layer(state: dict[str, Any], module: nn.Module) -> None:
    for name in (*_ATTRIBUTES, _FUNCTION):
        vars(module).pop(name, None)
    vars(module).update(state["attributes"])
    if state["function"]:
        key, compiled = state["function"]
        function = _home.QUANT_FUNC_WITH_DTYPE[key]
        device = next(module.parameters()).device
        vars(module)[_FUNCTION] = _home.compile_func(function, device) if compiled else function


# A layer whose inputs are quantized too is wrapped.


def _claim_wrapper(module: Any) -> Claim:
    if module._stolen_pre_hooks:
        raise UnsupportedError(
            "auto-round runs hooks, such as a rotation, inside one of this model's layers, and "
            "those cannot be restored. Export it with save_quantized."
        )
    derived = [_FUNCTION, "extra_repr_org", "_stolen_pre_hooks", "device", "global_name"]
    return Claim(None, derived, transparent=["orig_layer"])


def _finish_wrapper(state: dict[str, Any], module: Any) -> None:
    layer = module.orig_layer
    vars(module).update(
        act_quant_func=layer.act_quant_func,
        extra_repr_org=layer.extra_repr,
        device=str(layer.weight.device),
        _stolen_pre_hooks=[],
    )


# An export leaves its settings in the model's config, where save_pretrained writes them from.


def _capture_export(module: nn.Module) -> Claim | None:
    config = getattr(vars(module).get("config"), "__dict__", {}).get("quantization_config")
    if type(config) is not dict or vars(module).get("global_name") != "":
        return None
    return Claim(config, ["global_name"])


def _finish_export(state: dict[str, Any], model: Any) -> None:
    own_configs(model)
    model.config.quantization_config, model.global_name = dict(state), ""


def _strip_export(model: Any) -> None:
    own_configs(model)
    del model.config.quantization_config


TYPES = [
    ModuleType("auto_round.tuned", _capture_layer, finish=_finish_layer, check=_check_layer),
    extended_class(
        "auto_round.wrapper",
        _WRAPPER,
        ("enable_torch_compile", "data_type", "act_data_type"),
        _claim_wrapper,
        finish=_finish_wrapper,
        strip=lambda module: module.orig_layer,
    ),
    ModuleType("auto_round.exported", _capture_export, finish=_finish_export, strip=_strip_export),
]
