"""compressed-tensors: the scheme, status and forward that it attaches to a model's own modules."""

import inspect
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters import compressed_tensors_hooks as hooks
from quantkeep.adapters.compressed_tensors_requantize import requantize
from quantkeep.adapters.libraries import class_libraries
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, blank, present
from quantkeep.adapters.upstream import Name, Upstream
from quantkeep.errors import LibraryError, UnsupportedError
from quantkeep.formats.compressed_tensors_config import activation, parse_args
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import ValueType, enum_type, require_known, require_tensor
from quantkeep.versions import installed_version

_schema = Upstream("compressed_tensors.quantization", "compressed_tensors.config")
_transforms = Upstream("compressed_tensors.transform")
_compressors = Upstream("compressed_tensors.compressors", "compressed_tensors.compressors.format")
_forward = Upstream("compressed_tensors.quantization.lifecycle.forward")
_kv_cache = Upstream("compressed_tensors.modeling.kvcache")
_utils = Upstream("compressed_tensors.utils", "compressed_tensors.offload.module")
_CACHE, _CACHE_HOOK = _kv_cache["QuantizedKVCache"], _kv_cache["_kv_cache_attention_hook"]

_ATTRIBUTES = ("quantization_scheme", "quantization_status", "quantization_enabled")
_QPARAMS = {
    f"{base}_{name}"
    for base in ("weight", "input", "output", "q", "k", "v")
    for name in ("scale", "global_scale", "zero_point", "shape", "packed", "codebook", "g_idx")
}
_FORMATS: dict[str, tuple[str | None, bool]] = {
    "pack-quantized": ("packed", False),
    "int-quantized": ("unpacked", False),
    "float-quantized": ("unpacked", False),
    "naive-quantized": ("unpacked", False),
    "mxfp8-quantized": ("unpacked", True),
    "nvfp4-pack-quantized": ("fp4", False),
    "mxfp4-pack-quantized": ("fp4", True),
    "mxfp6-pack-quantized": ("fp6", True),
}
"""Each format's encoding, and whether its scales are exponents."""


def _settings(name: str, row: Name) -> ValueType:
    """Store a pydantic model field by field.

    Its own dump drops fields, and its validators rewrite others and look up names in ``torch``.
    """

    def encode(settings: Any) -> dict[str, Any]:
        fields = {field: getattr(settings, field) for field in type(settings).model_fields}
        return {"fields": fields, "explicit": set(settings.model_fields_set)}

    def decode(state: dict[str, Any]) -> Any:
        cls, fields = row.resolve(), dict(state["fields"])
        # Another version's field that is unset says nothing, and the library never read this one.
        unset = {name for name in fields if fields[name] is None or name == "run_compressed"}
        for name in (idle := unset - cls.model_fields.keys()):
            del fields[name]
        explicit = set(state["explicit"]) - idle
        require_known([*fields, *explicit], cls.model_fields, f"A field of {cls.__name__}")
        return cls.model_construct(explicit, **fields)

    return ValueType(f"compressed_tensors.{name}", row, encode, decode)


# Quantized modules.


def _text(member: Any) -> str:
    """A setting holds an enum's member or its value, depending on whether pydantic validated it."""
    return getattr(member, "value", member)


def _label(args: Any) -> str:
    kind, strategy = _text(args.type), _text(args.strategy)
    if args.block_structure:
        grouping = "block " + "x".join(map(str, args.block_structure))
    else:
        grouping = f"g{args.group_size}" if (args.group_size or 0) > 0 else f"per-{strategy}"
    return f"{kind}{args.num_bits} {grouping}"


def _parameters(module: Any) -> dict[str, torch.Tensor]:
    # Reading an offloaded table by key would copy each tensor to the device that runs it.
    parameters = getattr(module._parameters, "offloaded_values", module._parameters)
    return {name: tensor for name, tensor in parameters.items() if tensor is not None}


def _layers(module: Any, rounds: bool) -> dict[str, Layer]:
    """``rounds`` tells whether the module's forward applies its scheme."""
    scheme = vars(module).get("quantization_scheme")
    if scheme is None or scheme.weights is None:
        return {}
    parts = {k: t for k, t in _parameters(module).items() if k.partition("_")[0] == "weight"}
    status = vars(module).get("quantization_status")
    if status == "compressed":
        return {"weight": _compressed(module, scheme, parts)}
    args, weight = scheme.weights, parts["weight"]
    layer = partial(Layer, f"fake {_label(args)}", weight.shape, weight.dtype, parts)
    if not rounds or status == "decompressed":
        return {"weight": layer("compressed_tensors.dense")}
    block = _block(args, weight.shape, parts)
    # Dividing by a scale without dimensions keeps the weight's dtype, where any other widens it.
    if block is None or args.dynamic or not parts["weight_scale"].ndim:
        return {"weight": layer(dequantize=partial(_fake_quantize, module))}
    attributes = {"type": _text(args.type), "bits": args.num_bits, "block": block}
    return {"weight": layer("compressed_tensors.fake", attributes)}


def _with_inputs(module: Any, layers: dict[str, Layer]) -> dict[str, Layer]:
    if not layers:
        return layers
    scheme, tensors = module.quantization_scheme, _parameters(module)
    sides = (scheme.input_activations, scheme.output_activations)
    inputs, outputs = (None if args is None else parse_args(vars(args)) for args in sides)
    attributes, roles = activation(inputs, outputs, tensors)
    layer = layers["weight"]
    parts = {**layer.parts, **{role: tensors[name] for role, name in roles.items()}}
    return {"weight": replace(layer, parts=parts, attributes={**layer.attributes, **attributes})}


def _compressed(module: Any, scheme: Any, parts: dict[str, torch.Tensor]) -> Layer:
    args, shape, scale = scheme.weights, _float_shape(module), parts.get("weight_scale")
    form = _text(scheme.format or _compressors.infer_module_format(type(module), scheme))
    if form == "dense":
        return Layer(_label(args), shape, parts["weight"].dtype, parts, "compressed_tensors.dense")
    kind, exponents = _FORMATS.get(form, (None, False))
    # A scale has the float weight's dtype. Formats that compress it too decompress to bfloat16.
    small_float = kind in ("fp4", "fp6")
    plain = scale is not None and scale.itemsize > 1 and not small_float
    dtype = scale.dtype if scale is not None and plain else torch.bfloat16
    layer = partial(Layer, _label(args), shape, dtype, parts)
    block = _block(args, shape, parts)
    if (
        kind is None
        or block is None
        or exponents != (parts["weight_scale"].dtype == torch.uint8)
        or (small_float and "weight_zero_point" in parts)
    ):
        return layer(dequantize=partial(_decompress, module, form, dtype))
    attributes: dict[str, Any] = {"block": block}
    if kind == "packed":
        packed_zero = not args.symmetric and args.strategy in ("group", "channel")
        attributes |= {"bits": args.num_bits, "packed_zero": packed_zero}
    return layer(f"compressed_tensors.{kind}", attributes)


def _block(args: Any, shape: Sequence[int], parts: dict[str, torch.Tensor]) -> list[int] | None:
    """The rows and columns that share a scale, or ``None`` if that is not the whole story."""
    if len(shape) != 2 or args.type == "codebook":
        return None
    if "weight_scale" not in parts or ("weight_g_idx" in parts and not _knows_activation_order()):
        return None
    group = (1, args.group_size)
    blocks = {"tensor": shape, "channel": (1, shape[1]), "group": group, "tensor_group": group}
    blocks["block"] = args.block_structure
    block = blocks.get(_text(args.strategy))
    if block is None or min(block) < 1:
        return None
    # The library broadcasts scales of any other shape in its own way.
    grid = [-(-n // side) for n, side in zip(shape, block, strict=True)]
    scale = parts["weight_scale"]
    fits = list(scale.shape) == grid or (grid == [1, 1] and scale.numel() == 1)
    return list(block) if fits else None


def _knows_activation_order() -> bool:
    return "g_idx" in inspect.signature(_forward.fake_quantize).parameters


def _fake_quantize(module: Any) -> torch.Tensor:
    weight, args = module.weight.detach(), module.quantization_scheme.weights
    # On a GPU, rounding to FP4 may work in place.
    return _forward.forward_quantize(module, weight.clone(), "weight", args).to(weight.dtype)


def _decompress(module: Any, form: str, dtype: torch.dtype) -> torch.Tensor:
    compressor = _compressors.BaseCompressor.get_value_from_registry(form)
    state = compressor.decompress(_utils.get_direct_state_dict(module), module.quantization_scheme)
    return state["weight"].to(dtype)


def _float_shape(module: Any) -> tuple[int, int]:
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    return module.out_features, module.in_features


def _has_quantized_forward(module: nn.Module) -> bool:
    # The library's offloading and accelerate's each keep the forward they wrap under another name.
    names = ("_original_forward_func", "_old_forward", "forward")
    forward = next((vars(module)[name] for name in names if name in vars(module)), None)
    function = getattr(forward, "__func__", forward)
    if function is None or function is type(module).forward:
        return False
    # It takes the name of the method that it wraps, so only its code identifies it.
    code = getattr(function, "__code__", None)
    if code is not None and code in _forward.set_forward_quantized.__code__.co_consts:
        return True
    raise UnsupportedError(
        f"A {type(module).__name__} quantized by compressed-tensors has had its forward replaced, "
        "and functions cannot be stored. Put its forward back, and use a forward hook instead."
    )


def _capture_module(module: nn.Module) -> Claim | None:
    attributes = present(module, _ATTRIBUTES)
    # disable_quantization is applied to every module, and means nothing on those without a scheme.
    # The library's own modules are rebuilt, so there no skeleton would keep the flag.
    own = "compressed_tensors" in class_libraries(type(module))
    if not (attributes if own else attributes.keys() - {"quantization_enabled"}):
        return None
    state = {"attributes": attributes, "forward": _has_quantized_forward(module)}
    scheme = attributes.get("quantization_scheme")
    enabled = bool(
        attributes.get("quantization_enabled", True)
        and scheme is not None
        and attributes.get("quantization_status") is not None
    )
    internal = [name for name in _parameters(module) if name in _QPARAMS]
    # Dynamic quantization has no such parameters. Attention applies its scales through its cache.
    scaled = any(name.endswith("scale") and not name.startswith("weight") for name in internal)
    applied = enabled and bool(state["forward"])
    layers = _layers(module, applied)
    return Claim(
        state,
        [*_ATTRIBUTES, "forward"],
        layers=hooks.rotated(module, _with_inputs(module, layers) if applied else layers),
        internal=internal,
        activations=enabled and scaled,
    )


def _strip_module(module: nn.Module) -> None:
    # The library's offloading would go on calling the quantized forward that it wraps.
    _utils.remove_module_offload(module, onload_tensors=True)


def _check_module(state: dict[str, Any]) -> None:
    require_known(state["attributes"], _ATTRIBUTES, "An attribute of a compressed-tensors module")


def _finish_module(state: dict[str, Any], module: Any) -> None:
    for name in _ATTRIBUTES:
        vars(module).pop(name, None)
    vars(module).update(state["attributes"])
    if state["forward"]:
        vars(module).pop("forward", None)
        _forward.set_forward_quantized(module)
    order = module._parameters.get("weight_g_idx")
    if order is not None and not _knows_activation_order() and (order.diff() < 0).any():
        raise LibraryError(
            f"The checkpoint's layers are grouped in activation order. compressed-tensors "
            f"{installed_version('compressed-tensors')} has dropped it, and would apply the wrong "
            "scales. Run `pip install compressed-tensors==0.18.0`."
        )
    # Unpacking trusts this tensor, and would cut or pad the weight to fit it.
    shape = module._parameters.get("weight_shape")
    if shape is not None and not shape.is_meta:
        require_tensor(shape, "weight_shape", [2])
        if tuple(shape.tolist()) != _float_shape(module):
            raise ValueError(f"weight_shape is {shape.tolist()}, not {list(_float_shape(module))}")


def _share_schemes(model: nn.Module) -> None:
    """Make equal schemes one object again, since that is how the library finds config groups."""
    distinct: list[Any] = []
    for module in model.modules():
        if (scheme := vars(module).get("quantization_scheme")) is not None:
            shared = next((other for other in distinct if other == scheme), None)
            if shared is None:
                distinct.append(scheme)
            else:
                vars(module)["quantization_scheme"] = shared


# The hook that decompresses a model on its first forward.


def _capture_compressor(module: nn.Module) -> Claim | None:
    handle = vars(module).get("ct_decompress_hook")
    hook: Any = None if handle is None else module._forward_pre_hooks.get(handle.id)
    if handle is None or hook is None:
        return None
    # The hook is a closure, and nothing else refers to the compressor that made it.
    compressor = hook.__closure__[hook.__code__.co_freevars.index("self")].cell_contents
    if type(compressor) is not _compressors.ModelCompressor:
        raise UnsupportedError(
            "This model was compressed by a subclass of ModelCompressor, which cannot be "
            "restored. Save it with its own save_pretrained."
        )
    state = {
        "config": compressor.quantization_config,
        "format": compressor.force_compression_format,
    }
    if compressor.transform_config is not None:
        state["transforms"] = compressor.transform_config
    return Claim(state, ["ct_decompress_hook"], [handle.id])


def _finish_compressor(state: dict[str, Any], module: nn.Module) -> None:
    if handle := vars(module).pop("ct_decompress_hook", None):  # It would decompress twice.
        handle.remove()
    options = {
        "transform_config": state.get("transforms"),
        "force_compression_format": state["format"],
    }
    _compressors.ModelCompressor(state["config"], **options).add_decompress_hook(module)


# A quantized key-value cache is a child of its attention module, which a hook hands it to.


def _capture_cache(module: nn.Module) -> Claim | None:
    if not _CACHE.is_class_of(module):
        return None
    return Claim(None, ["config", "attn_module", "past_key_values"], scaffold=True)


def _capture_attention(module: nn.Module) -> Claim | None:
    if not _CACHE.is_class_of(module._modules.get("kv_cache")):
        return None
    keys = _CACHE_HOOK.keys_in(module._forward_pre_hooks)
    state: dict[str, Any] = {"hooked": bool(keys)}
    args = getattr(vars(module).get("quantization_scheme"), "input_activations", None)
    if keys and args is not None and getattr(module, "quantization_enabled", True):
        # As plain data, since a conversion reads it without the library.
        names = ("type", "num_bits", "strategy", "symmetric", "dynamic")
        state["scheme"] = {name: _text(getattr(args, name)) for name in names}
    return Claim(state, hooks=keys)


def _finish_attention(state: dict[str, Any], module: Any) -> None:
    config = getattr(module, "config", None)
    vars(module.kv_cache).update(
        config=config, attn_module=weakref.ref(module), past_key_values=None
    )
    if state["hooked"] and not _CACHE_HOOK.keys_in(module._forward_pre_hooks):
        module.register_forward_pre_hook(_CACHE_HOOK.resolve(), with_kwargs=True)


ADAPTER = Adapter(
    "compressed-tensors",
    [
        _settings("args", _schema["QuantizationArgs"]),
        _settings("scheme", _schema["QuantizationScheme"]),
        _settings("config", _schema["QuantizationConfig"]),
        _settings("transform_args", _transforms["TransformArgs"]),
        _settings("transform_scheme", _transforms["TransformScheme"]),
        _settings("transform_config", _transforms["TransformConfig"]),
        enum_type("compressed_tensors.location", _transforms["TransformLocation"]),
        enum_type("compressed_tensors.status", _schema["QuantizationStatus"]),
        enum_type("compressed_tensors.format", _schema["CompressionFormat"]),
        enum_type("compressed_tensors.type", _schema["QuantizationType"]),
        enum_type("compressed_tensors.strategy", _schema["QuantizationStrategy"]),
        enum_type("compressed_tensors.dynamic", _schema["DynamicType"]),
        enum_type("compressed_tensors.ordering", _schema["ActivationOrdering"]),
        ModuleType(
            "compressed_tensors.module",
            _capture_module,
            finish=_finish_module,
            check=_check_module,
            link=_share_schemes,
            strip=_strip_module,
            requantize=requantize,
            offloads=False,  # A hook on the root decompresses every layer at once.
        ),
        ModuleType(
            "compressed_tensors.compressor",
            _capture_compressor,
            finish=_finish_compressor,
            offloads=False,
        ),
        ModuleType(
            "compressed_tensors.kv_cache",
            _capture_cache,
            rebuild=lambda state, skeleton: blank(_CACHE.resolve()),
            cls=_CACHE,
        ),
        ModuleType(
            "compressed_tensors.attention",
            _capture_attention,
            finish=_finish_attention,
            strip=hooks.unhook_attention,
        ),
        *hooks.TYPES,
    ],
)
