"""HQQ: its linear layer, whose scales live in a plain dict, and the marks on a quantized model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import float_module
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, extended_class, present
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import ModelMismatchError, UnsupportedError
from quantkeep.formats.hqq import CODES_PER_WORD, PACKINGS
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.types import require_known, require_tensor

_core = Upstream("hqq.core.quantize")
_patching = Upstream("hqq.utils.patching")
_models = Upstream("hqq.models.hf.base")

_ATTRIBUTES = (
    *("meta", "bias", "quant_config", "compute_dtype", "in_features", "out_features", "name"),
    *("ready", "in_gpu", "axis", "channel_wise", "del_orig", "offload_meta", "encoded_state_dict"),
    "linear_layer",  # Only when it is None. A layer that was kept is a child.
)
_META = (
    *("nbits", "group_size", "shape", "axis", "packing", "unpack_view_dtype", "view_as_float"),
    *("scale", "zero", "zero_scale", "quant_scale", "quant_zero", "compute_dtype"),
    *("scale_q", "zero_q", "meta_scale", "meta_zero"),
    *("channel_wise", "optimize", "round_zero"),  # HQQ's own loader leaves these here.
)


def _runs_inference_patch(module: nn.Module) -> bool:
    """Tell whether ``prepare_for_inference`` replaced this layer's forward."""
    # Accelerate's hook keeps the forward that it wraps under another name.
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return getattr(forward, "__qualname__", "") == "patch_hqq_inference.<locals>.<lambda>"


def _describe(module: Any) -> Layer:
    meta = module.meta
    grouping = f"g{meta['group_size']}" if meta["group_size"] else "per-channel"
    scheme = f"hqq{meta['nbits']} {grouping}" + (" axis0" if meta["axis"] == 0 else "")
    parts = {name: value for name, value in meta.items() if isinstance(value, torch.Tensor)}
    layer = Layer(scheme, meta["shape"], module.compute_dtype, {"W_q": module.W_q} | parts)
    # HQQ has deprecated offloading its scales and quantizing them, and only it decodes those.
    dtypes = {parts[name].dtype if name in parts else None for name in ("scale", "zero")}
    if meta["packing"] is None or {*dtypes, meta.get("compute_dtype")} != {layer.dtype}:
        return replace(layer, dequantize=lambda: module.dequantize().to(layer.dtype))
    size = _grouped_shape(meta)[meta["axis"]] if meta["scale"].dim() else None
    attributes = {"bits": int(meta["packing"][0]), "group_size": size, "axis": meta["axis"]}
    return replace(layer, encoding="hqq.slabs", attributes=attributes)


def _claim_linear(module: Any) -> Claim:
    if not module.ready:
        raise UnsupportedError(
            "An HQQLinear has not quantized its weight yet. Call its initialize() before saving."
        )
    attributes = present(module, _ATTRIBUTES)
    floats = {}
    if attributes.get("bias") is not None:
        # HQQ clones the bias with autograd on, which ties it to a layer that is gone.
        floats["bias"] = attributes["bias"] = attributes["bias"].detach()
    patched = _runs_inference_patch(module)
    return Claim(
        {"attributes": attributes, "inference_patch": patched},
        ["device", "forward"] if patched else ["device"],
        layers={"weight": _describe(module)},
        internal=["linear_layer"],
        floats=floats,
    )


def _strip_linear(module: Any) -> nn.Module:
    rows, columns = module.meta["shape"]
    return float_module(nn.Linear, columns, rows, module.bias is not None)


def _requantize(module: Any, name: str, new: Rewrite) -> None:
    del module._parameters["W_q"]  # HQQ puts a plain tensor there on its way.
    kinds = ("weight", "scale", "zero")
    module.quantize(new.values, *(module.quant_config[f"{kind}_quant_params"] for kind in kinds))


def _check_linear(state: dict[str, Any]) -> None:
    meta = state["attributes"]["meta"]
    require_known(meta, _META, "An entry of HQQLinear.meta")
    require_known([meta["packing"]], set(PACKINGS.values()), "An HQQ packing")
    if _core.Quantizer.bit_to_packing.get(meta["nbits"]) != meta["packing"]:
        raise ValueError(f"codes of {meta['nbits']!r} bits are not packed as {meta['packing']}")
    rows, columns = _grouped_shape(meta)
    for name in ("scale", "zero"):
        # Without channel_wise, one value serves the whole weight.
        if name in meta and meta[name].dim():
            require_tensor(meta[name], name, (rows, 1) if meta["axis"] == 1 else (1, columns))


def _grouped_shape(meta: dict[str, Any]) -> tuple[int, int]:
    """The shape of the unpacked codes, in which each group is one row or one column."""
    (rows, columns), size = meta["shape"], meta["group_size"]
    if size is None or ("scale" in meta and meta["scale"].dim() == 0):
        return rows, columns
    groups = rows * columns // size
    return (groups, size) if meta["axis"] == 1 else (size, groups)


def _set_up_linear(state: dict[str, Any], module: Any, skeleton: nn.Module | None) -> None:
    if skeleton is not None and not skeleton._parameters.keys() & {"weight", "W_q"}:
        raise ModelMismatchError(f"is a {type(skeleton).__name__} where an HQQLinear was saved")
    if "forward" not in vars(type(module)):
        # The class has no forward until its first constructor call selects the process's backend.
        module.set_backend(module.backend)


def _finish_linear(state: dict[str, Any], module: Any) -> None:
    meta, codes = module.meta, module._parameters.get("W_q")
    rows, columns = _grouped_shape(meta)
    word = _core.Quantizer.unpack_view_dtype[meta["packing"]]
    require_tensor(codes, "W_q")
    require_tensor(
        codes.view(word) if meta["view_as_float"] else codes,
        "W_q",
        (math.ceil(rows / CODES_PER_WORD[int(meta["packing"][0])]), columns),
        word,
    )
    if module.bias is not None:
        require_tensor(module.bias, "bias", meta["shape"][:1])
    module.device = str(codes.device)
    if state["inference_patch"]:
        _patching.patch_hqq_inference(module, None)


# What quantize_model leaves on the model. HQQ and PEFT read it to tell that the model is quantized.


def _capture_model(module: nn.Module) -> Claim | None:
    attributes = vars(module)
    if not attributes.get("hqq_quantized"):
        return None
    # The base classes differ only in which layers they pick, and linear_tags records that.
    bases = getattr(attributes.get("base_class"), "__mro__", ())
    state = {
        "hugging_face": any(cls.__name__ == "BaseHQQHFModel" for cls in bases),
        # HQQ lists these from a set, in an order that differs between processes.
        "linear_tags": sorted(attributes.get("linear_tags", ())),
    }
    return Claim(state, ["hqq_quantized", "linear_tags", "base_class"])


def _finish_model(state: dict[str, Any], module: nn.Module) -> None:
    vars(module).update(hqq_quantized=True, linear_tags=state["linear_tags"])
    if state["hugging_face"]:
        vars(module)["base_class"] = _models.AutoHQQHFModel


ADAPTER = Adapter(
    "hqq",
    [
        extended_class(
            "hqq.linear",
            _core["HQQLinear"],
            _ATTRIBUTES,
            _claim_linear,
            _set_up_linear,
            _check_linear,
            finish=_finish_linear,
            strip=_strip_linear,
            requantize=_requantize,
        ),
        ModuleType("hqq.model", _capture_model, finish=_finish_model),
    ],
)
