"""bitsandbytes: its 4-bit and int8 parameters, and the linear and embedding layers around them."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import EMBEDDING, LINEAR, float_module, linear_or_embedding
from quantkeep.adapters.protocol import (
    Adapter,
    Claim,
    ModuleType,
    extended_class,
    module_class,
    present,
)
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.formats.bitsandbytes import BLOCK_SIZES
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.types import Flat, TensorType, require_known, require_tensor

_bnb = Upstream("bitsandbytes.nn.modules", "bitsandbytes.functional", "bitsandbytes")
_optim = Upstream("bitsandbytes.optim")
_transformers = Upstream("transformers.pytorch_utils")

_Parts = dict[str, torch.Tensor]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


# 4-bit weights. Two codes share a byte, the first in its high half, in the float weight's order.

_FIELDS_4BIT = ("blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized")
_PARTS_4BIT = ("data", "absmax", "quant_map", "nested_absmax", "nested_quant_map", "nested_offset")


def _is_repacked(state: Any) -> bool:
    """On a processor with AVX512-BF16, the first forward rearranges a weight for one kernel."""
    return bool(getattr(state, "packing_format_for_cpu", False))


def _float_dtype(state: Any) -> torch.dtype:
    return state.original_dtype if _is_repacked(state) else state.dtype


def _standard_codes(repacked: torch.Tensor) -> torch.Tensor:
    """Undo the repacking. The library's own inverse changes the model, and rounds its scales.

    For each 32 rows and each pair of columns it holds 32 bytes. Their low halves are the 16 pairs
    of codes of the upper rows, and their high halves those of the lower rows. See
    ``_convert_weight_packed_for_cpu`` in
    https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/functional.py
    """
    rows, pairs = repacked.shape
    tiles = repacked.reshape(rows // 32, pairs, 16, 2)
    first, second = tiles[..., 0], tiles[..., 1]
    upper, lower = (first << 4) | (second & 0x0F), (first & 0xF0) | (second >> 4)
    return torch.cat([upper, lower], dim=-1).transpose(1, 2).reshape(rows, pairs).contiguous()


def _flatten_4bit(weight: Any) -> tuple[_Parts, Any]:
    context = {name: getattr(weight, name) for name in _FIELDS_4BIT}
    state = weight.quant_state
    if state is None:  # It is quantized when it is first moved to a device.
        return {"data": weight.data}, context | {"state": None}
    data = _standard_codes(weight.data) if _is_repacked(state) else weight.data
    # Repacking leaves the scales as bfloat16 [blocks per row, rows]. Widening them loses nothing,
    # so repacking the restored weight gives the same bits again.
    absmax = state.absmax.T.flatten().float() if state.absmax.ndim == 2 else state.absmax
    parts = {"data": data, "absmax": absmax, "quant_map": state.code}
    fields = {
        "shape": tuple(state.shape),
        "dtype": _float_dtype(state),
        "blocksize": state.blocksize,
        "quant_type": state.quant_type,
    }
    if state.nested:
        inner = state.state2
        parts |= {
            "nested_absmax": inner.absmax,
            "nested_quant_map": inner.code,
            "nested_offset": state.offset,
        }
        fields |= {"nested_blocksize": inner.blocksize, "nested_dtype": inner.dtype}
    return parts, context | {"state": fields}


def _block_count(count: int, size: int) -> int:
    if size not in BLOCK_SIZES:
        raise ValueError(f"{size!r} is not a block size")
    return -(-count // size)


def _quant_state(parts: _Parts, fields: dict[str, Any]) -> Any:
    """The kernels take bare pointers, so every length is checked here."""
    require_known([fields["quant_type"]], _bnb.QuantState.valid_quant_types, "A 4-bit type")
    shape, dtype = torch.Size(fields["shape"]), fields["dtype"]
    if dtype not in _FLOATS:
        raise ValueError(f"4-bit codes cannot stand for {dtype!r}")
    if min(shape, default=0) < 0 or parts["data"].nbytes != (math.prod(shape) + 1) // 2:
        raise ValueError(f"data does not hold the 4-bit codes of a {list(shape)} weight")
    blocks = _block_count(shape.numel(), fields["blocksize"])
    require_tensor(parts.get("quant_map"), "quant_map", [16], *_FLOATS)
    inner = offset = None
    if "nested_blocksize" in fields:
        size = fields["nested_blocksize"]
        absmax, code, offset = (parts.get(name) for name in _PARTS_4BIT[3:])
        require_tensor(parts.get("absmax"), "absmax", [blocks], torch.uint8)
        require_tensor(absmax, "nested_absmax", [_block_count(blocks, size)], torch.float32)
        require_tensor(code, "nested_quant_map", [256], torch.float32)
        require_tensor(offset, "nested_offset", [], *_FLOATS)
        inner = _bnb.QuantState(absmax, code=code, blocksize=size, dtype=fields["nested_dtype"])
    else:
        require_tensor(parts.get("absmax"), "absmax", [blocks], *_FLOATS)
    return _bnb.QuantState(
        parts["absmax"],
        shape=shape,
        code=parts["quant_map"],
        blocksize=fields["blocksize"],
        quant_type=fields["quant_type"],
        dtype=dtype,
        offset=offset,
        state2=inner,
    )


def _unflatten_4bit(flat: Flat) -> torch.Tensor:
    require_known(flat.parts, _PARTS_4BIT, "A part of Params4bit")
    require_known(flat.context, [*_FIELDS_4BIT, "state"], "A field of Params4bit")
    fields = flat.context["state"]
    state = None if fields is None else _quant_state(flat.parts, fields)
    settings = {name: flat.context[name] for name in _FIELDS_4BIT}
    return _bnb.Params4bit(flat.parts["data"], quant_state=state, **settings)


def _describe_4bit(weight: Any) -> Layer | None:
    state = getattr(weight, "quant_state", None)
    if state is None:
        return None
    scheme = f"{state.quant_type} g{state.blocksize}" + (", double" if state.nested else "")
    layer = Layer(scheme, state.shape, _float_dtype(state), {"weight": weight})
    attributes = {"block_size": state.blocksize}
    if state.nested:
        if state.state2.dtype != torch.float32:  # The scales are then rounded twice more.
            return replace(layer, dequantize=lambda: _bnb.dequantize_4bit(weight.data, state))
        attributes["nested_block_size"] = state.state2.blocksize
    return replace(layer, encoding="bitsandbytes.4bit", attributes=attributes)


# int8 weights. CB holds the codes and SCB each row's largest magnitude. A linear layer's first
# forward moves both from the weight to the layer's state.


def _store_codes(codes: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor | bool | None:
    """CB is nearly always the weight's own memory, which ``True`` stands for."""
    return True if codes is not None and codes.is_set_to(weight.data) else codes


def _load_codes(codes: Any, scales: Any, data: torch.Tensor) -> torch.Tensor | None:
    codes = data if codes is True else codes
    if codes is not None:
        require_tensor(codes, "CB", data.shape, torch.int8)
    if scales is not None:
        require_tensor(scales, "SCB", data.shape[:1], *_FLOATS)
    return codes


def _flatten_int8(weight: Any) -> tuple[_Parts, Any]:
    parts = {"data": weight.data} | ({} if weight.SCB is None else {"SCB": weight.SCB})
    codes = _store_codes(weight.CB, weight)
    return parts, {"has_fp16_weights": weight.has_fp16_weights, "CB": codes}


def _unflatten_int8(flat: Flat) -> torch.Tensor:
    require_known(flat.parts, ("data", "SCB"), "A part of Int8Params")
    require_known(flat.context, ("has_fp16_weights", "CB"), "A field of Int8Params")
    data, scales = flat.parts["data"], flat.parts.get("SCB")
    codes = _load_codes(flat.context["CB"], scales, data)
    return _bnb.Int8Params(data, False, flat.context["has_fp16_weights"], codes, scales)


def _int8_layer(
    weight: Any, scales: Any, dtype: torch.dtype | None, encoding: str = "bitsandbytes.int8"
) -> Layer | None:
    if weight.dtype != torch.int8:
        return None
    parts = {"weight": weight} | ({} if scales is None else {"SCB": scales})
    return Layer("int8 per-row", weight.shape, dtype, parts, None if scales is None else encoding)


def _fake_int8_layer(module: Any) -> Layer:
    """A float weight is quantized on the way into a product. Only training does so again."""
    weight, matmul = module.weight, module.state
    parts, encoding = {"weight": weight}, "bitsandbytes.fake_int8"
    if not module.training and matmul.CB is not None and matmul.SCB is not None:
        parts, encoding = parts | {"CB": matmul.CB, "SCB": matmul.SCB}, "bitsandbytes.int8"
    return Layer("fake int8 per-row", weight.shape, weight.dtype, parts, encoding)


def _describe_int8(weight: Any) -> Layer | None:
    return _int8_layer(weight, weight.SCB, None)  # The weight does not remember its dtype.


# Modules.

_MATMUL_STATE = ("threshold", "has_fp16_weights", "use_pool", "force_no_igemmlt", "SCB")
"""What a ``MatmulLtState`` keeps between forwards, apart from CB."""


def _source(module: nn.Module) -> str | None:
    """transformers notes which class it replaced, since a Conv1D's weight is transposed."""
    cls = vars(module).get("source_cls")
    if cls is None:
        return None
    return "Conv1D" if any(base.__name__ == "Conv1D" for base in cls.__mro__) else "Linear"


def _as_replaced(layer: Layer | None, module: nn.Module) -> dict[str, Layer]:
    if layer is not None and _source(module) == "Conv1D":
        upright = layer.dequantize
        layer = replace(
            layer,
            scheme=f"{layer.scheme}, transposed",
            shape=layer.shape[::-1],
            attributes={**layer.attributes, "transposed": True},
            dequantize=(lambda: upright().T.contiguous()) if upright else None,
        )
    return {} if layer is None else {"weight": layer}


def _strip(module: Any) -> nn.Module:
    if _source(module) == "Conv1D":
        return float_module(_transformers.Conv1D, module.out_features, module.in_features)
    return linear_or_embedding(module)


def _requantize(module: Any, name: str, new: Rewrite) -> None:
    """Either class of parameter quantizes itself when it is first moved to a device."""
    old, new = module.weight, new.turned() if _source(module) == "Conv1D" else new
    if _bnb["Params4bit"].is_base_of(old):
        settings = {field: getattr(old, field) for field in _FIELDS_4BIT} | {"bnb_quantized": False}
        weight = _bnb.Params4bit(new.values, False, module=module, **settings).to(old.device)
    elif old.dtype == torch.int8:
        weight = _bnb.Int8Params(new.values.cpu(), False, False).to(old.device)
    else:
        weight = _bnb.Int8Params(new.moved(old.data), old.requires_grad, old.has_fp16_weights)
    module._parameters[name] = weight
    if "state" in vars(module):
        module.state = copy.copy(module.state)
        module.state.reset_grads()


def _check_source(state: dict[str, Any]) -> None:
    if state["source"] is not None:
        require_known([state["source"]], ("Linear", "Conv1D"), "The class that was replaced")


def _set_source(state: dict[str, Any], module: Any, skeleton: nn.Module | None) -> None:
    if state["source"] is not None:
        module.source_cls = nn.Linear if state["source"] == "Linear" else _transformers.Conv1D


def _module(
    name: str,
    cls: str,
    attributes: Collection[str],
    capture_rest: Callable[[Any], Claim],
    finish_rest: Callable[[Any, Any], None],
) -> ModuleType:
    """Describe a class that has plain attributes, and more state that its weight is needed for."""

    def claim(module: nn.Module) -> Claim:
        rest = capture_rest(module)
        return replace(rest, state={"source": _source(module), "rest": rest.state})

    steps: dict[str, Any] = {
        "finish": lambda state, module: finish_rest(state["rest"], module),
        "strip": _strip,
    }
    steps["requantize"] = _requantize
    tag, stored = f"bitsandbytes.{name}", [*attributes, "_is_hf_initialized"]
    return extended_class(tag, _bnb[cls], stored, claim, _set_source, _check_source, **steps)


def _capture_4bit(module: Any) -> Claim:
    layer = _describe_4bit(module.weight)
    if layer is None and vars(module).get("quant_state") is not None:
        raise UnsupportedError(
            f"The weight of a {type(module).__name__} has lost its quant_state, as it does under "
            "FSDP. Gather the model and run one forward, which attaches it again."
        )
    return Claim(None, ["quant_state"], layers=_as_replaced(layer, module))


def _finish_4bit(_: None, module: Any) -> None:
    weight = module.weight
    module.quant_state = getattr(weight, "quant_state", None)
    if _bnb["Params4bit"].is_base_of(weight):
        vars(weight)["module"] = module


def _capture_linear_4bit(module: Any) -> Claim:
    claim = _capture_4bit(module)
    # The flag describes the processor, unless someone has cleared it to prevent repacking.
    may_repack = bool(module.support_avx512bf16_for_cpu or not _bnb.has_avx512bf16())
    attributes = [*claim.attributes, "support_avx512bf16_for_cpu"]
    return Claim({"may_repack": may_repack}, attributes, layers=claim.layers)


def _finish_linear_4bit(state: dict[str, bool], module: Any) -> None:
    _finish_4bit(None, module)
    module.support_avx512bf16_for_cpu = state["may_repack"] and _bnb.has_avx512bf16()
    weight = module.weight
    if module.quant_state is not None and 1 not in weight.shape:
        # It was saved while repacked. Its bytes are in the standard order, but not yet a column.
        weight.data = weight.data.view(-1).view(weight.quant_storage).view(-1, 1)


def _capture_linear_int8(module: Any) -> Claim:
    weight, matmul = module.weight, module.state
    state = present(matmul, _MATMUL_STATE)
    hooks = _bnb["maybe_rearrange_weight"].keys_in(module._load_state_dict_pre_hooks)
    scales = matmul.SCB if getattr(weight, "SCB", None) is None else weight.SCB
    dtype = None if module.bias is None else module.bias.dtype
    layer = _int8_layer(weight, scales, dtype) or _fake_int8_layer(module)
    state["CB"] = _store_codes(matmul.CB, weight)
    return Claim(state, ["state"], hooks, _as_replaced(layer, module))


def _finish_linear_int8(state: dict[str, Any], module: Any) -> None:
    require_known(state, [*_MATMUL_STATE, "CB"], "A field of MatmulLtState")
    module.state = _bnb.MatmulLtState()
    vars(module.state).update(state)
    module.state.CB = _load_codes(state["CB"], module.state.SCB, module.weight.data)
    module._register_load_state_dict_pre_hook(_bnb.maybe_rearrange_weight)


def _embedding_int8_layers(module: Any) -> dict[str, Layer]:
    weight, encoding = module.weight, "bitsandbytes.int8_embedding"
    return _as_replaced(_int8_layer(weight, weight.SCB, module.dtype, encoding), module)


def _float_embedding(name: str, cls: str) -> ModuleType:
    """These stay float, and ask the 8-bit optimizers to keep their state in 32 bits."""

    def finish(_: Any, module: nn.Module) -> None:
        manager = _optim.GlobalOptimManager.get_instance()
        manager.register_module_override(module, "weight", {"optim_bits": 32})

    return module_class(f"bitsandbytes.{name}", _bnb[cls], EMBEDDING, finish=finish)


def _linear_4bit(name: str, cls: str) -> ModuleType:
    attributes = (*LINEAR, "compute_dtype", "compute_type_is_set", "quant_storage")
    return _module(name, cls, attributes, _capture_linear_4bit, _finish_linear_4bit)


def _embedding_4bit(name: str, cls: str) -> ModuleType:
    return _module(name, cls, (*EMBEDDING, "dtype"), _capture_4bit, _finish_4bit)


_LINEAR_INT8 = _module(
    "linear_int8", "Linear8bitLt", (*LINEAR, "index"), _capture_linear_int8, _finish_linear_int8
)
_EMBEDDING_INT8 = module_class(
    "bitsandbytes.embedding_int8",
    _bnb["Embedding8bit"],
    (*EMBEDDING, "dtype"),
    layers=_embedding_int8_layers,
    strip=_strip,
)

ADAPTER = Adapter(
    "bitsandbytes",
    [
        TensorType(
            "bitsandbytes.4bit",
            _bnb["Params4bit"],
            describe=_describe_4bit,
            flatten=_flatten_4bit,
            unflatten=_unflatten_4bit,
        ),
        TensorType(
            "bitsandbytes.int8",
            _bnb["Int8Params"],
            describe=_describe_int8,
            flatten=_flatten_int8,
            unflatten=_unflatten_int8,
        ),
        _linear_4bit("linear_4bit", "Linear4bit"),
        _linear_4bit("linear_nf4", "LinearNF4"),
        _linear_4bit("linear_fp4", "LinearFP4"),
        # The int8 layers move their codes and scales about between forwards.
        replace(_LINEAR_INT8, offloads=False),
        _embedding_4bit("embedding_4bit", "Embedding4bit"),
        _embedding_4bit("embedding_nf4", "EmbeddingNF4"),
        _embedding_4bit("embedding_fp4", "EmbeddingFP4"),
        replace(_EMBEDDING_INT8, offloads=False, requantize=_requantize),
        replace(_float_embedding("embedding", "Embedding"), strip=_strip),
        # This one normalizes its output, so no class of torch can take its place.
        _float_embedding("stable_embedding", "StableEmbedding"),
    ],
)
