"""torchao's quantization-aware training: fake-quantized modules, their quantizers and configs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchao.prototype import qat as microscaled
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.granularity import PerAxis, PerGroup, PerRow, PerTensor, PerToken
from torchao.quantization.linear_quant_modules import Int8DynActInt4WeightLinear
from torchao.quantization.qat import embedding, fake_quantize_config, fake_quantizer, linear
from torchao.quantization.quant_primitives import (
    _DTYPE_TO_BIT_WIDTH,
    _DTYPE_TO_QVALUE_BOUNDS,
    ZeroPointDomain,
)

from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, float_module, module_class
from quantkeep.adapters.torchao import activations
from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import INT8_TOKENS, OTHER, InputKind
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.types import ValueType, enum_type, require_known, require_tensor
from quantkeep.weights.encodings.torchao_qat import DTYPES

_QPARAMS = ("scale", "zero_point")
_LINEAR = ("in_features", "out_features")
_EMBEDDING = tuple(nn.Embedding.__constants__)
# A quantizer that is left out is a plain attribute holding None, not a child.
_QUANTIZERS = ("activation_fake_quantizer", "weight_fake_quantizer")


def _config(name: str, cls: Any) -> ValueType:
    """Configs are edited during training, into states that their constructors would refuse."""
    fields = [field.name for field in dataclasses.fields(cls)]

    def decode(values: dict[str, Any]) -> Any:
        require_known(values, fields, f"A field of {cls.__name__}")
        config = object.__new__(cls)
        vars(config).update({field: values[field] for field in fields})
        return config

    def encode(config: Any) -> dict[str, Any]:
        return {field: getattr(config, field) for field in fields}

    return ValueType(f"torchao_qat.{name}_config", cls, encode, decode)


# Quantizers.


def _kept(quantizer: Any, name: str) -> torch.Tensor | None:
    """Return a scale or zero point, unless the next forward would overwrite it."""
    value = getattr(quantizer, name, None)
    if value is None or isinstance(value, nn.Parameter):
        return value
    if getattr(quantizer.config, "is_dynamic", True):
        return None
    # One that was computed with gradients on still hangs on to the graph of its weight.
    return value.detach() if value.requires_grad else value


def _intx_quantizer(name: str, cls: type[nn.Module]) -> ModuleType:
    """Static scales are plain attributes, until range learning makes parameters of them."""
    attributes = ("config", "enabled", "_scale_eps", "_initialized", *_QPARAMS)
    plain = module_class(f"torchao_qat.{name}", cls, attributes)

    def capture(quantizer: nn.Module) -> Claim | None:
        if claim := plain.capture(quantizer):
            claim.state.update({k: _kept(quantizer, k) for k in _QPARAMS if k in claim.state})
        return claim

    def finish(state: dict[str, Any], quantizer: Any) -> None:
        if quantizer.scale is not None and quantizer.zero_point is not None:
            require_tensor(quantizer.scale, "scale")
            require_tensor(quantizer.zero_point, "zero_point", quantizer.scale.shape)

    return dataclasses.replace(plain, capture=capture, finish=finish)


# Layers.


def _scheme(config: Any) -> str:
    if isinstance(config, fake_quantize_config.Int4WeightFakeQuantizeConfig):
        return f"int4 g{config.group_size}"
    if isinstance(config, microscaled.NVFP4FakeQuantizeConfig):
        return "nvfp4"
    if isinstance(config, microscaled.MXFakeQuantizeConfig):
        return next((f"mxfp{n}" for n in (4, 8) if f"float{n}" in str(config.dtype)), "mxfp6")
    dtype, granularity = str(config.dtype).rpartition(".")[2].lower(), config.granularity
    if isinstance(granularity, PerGroup):
        return f"{dtype} g{granularity.group_size}"
    return f"{dtype} {'per-tensor' if isinstance(granularity, PerTensor) else 'per-row'}"


def _fake(module: Any, config: Any, parts: dict[str, torch.Tensor], **how: Any) -> dict[str, Layer]:
    weight = module.weight
    parts = {"weight": weight} | parts
    return {"weight": Layer(f"fake {_scheme(config)}", weight.shape, weight.dtype, parts, **how)}


def _live(compute: Callable[[Any, Any], torch.Tensor], how: Any, weight: Any) -> Any:
    def dequantize() -> torch.Tensor:
        if weight.is_meta:
            raise UnsupportedError(
                "Cannot dequantize an offloaded weight that only torchao can decode. Load the "
                "model without offloading."
            )
        try:
            return compute(how, weight.detach())
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise UnsupportedError(
                f"Cannot dequantize a weight that torchao cannot fake-quantize: {error}"
            ) from error

    return dequantize


def _through(quantizer: Any, weight: torch.Tensor) -> torch.Tensor:
    """A forward stores the scales that it finds, so it runs on a stand-in."""
    twin = copy.copy(quantizer)
    vars(twin)["_parameters"] = dict(quantizer._parameters)
    values: torch.Tensor = type(twin).forward(twin, weight)
    return values


def _mx(config: Any, weight: torch.Tensor) -> torch.Tensor:
    packed = MXTensor.to_mx(weight, config.dtype, config.block_size, config.scaling_mode)
    values: torch.Tensor = packed.dequantize(weight.dtype)
    return values


def _nvfp4(config: Any, weight: torch.Tensor) -> torch.Tensor:
    outer = per_tensor_amax_to_scale(weight.abs().max()) if config.use_per_tensor_scale else None
    packed = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=outer)
    values: torch.Tensor = packed.dequantize(weight.dtype)
    return values


def _intx_attributes(config: Any, weight: torch.Tensor, fixed: bool) -> dict[str, Any] | None:
    """Return the attributes of ``torchao_qat.fake``, if that is what the quantizer computes."""
    if isinstance(config.granularity, PerGroup):
        group = config.granularity.group_size
    elif config.granularity == PerAxis(0):
        group = weight.shape[-1]
    else:
        return None
    if config.zero_point_domain is not ZeroPointDomain.INT or weight.shape[-1] % group:
        return None
    attributes = {"group_size": group, "range": list(_DTYPE_TO_QVALUE_BOUNDS[config.dtype])}
    if fixed:
        return attributes
    bits = _DTYPE_TO_BIT_WIDTH[config.dtype]
    precisions = {
        "scale_dtype": dtype_name(config.scale_precision or weight.dtype),
        "zero_point_dtype": dtype_name(config.zero_point_precision),
    }
    if config.range_learning or bits > 8 or not set(precisions.values()) <= DTYPES.keys():
        return None
    least = torch.finfo(weight.dtype).smallest_normal if config.is_symmetric else 1e-6
    eps = least if config.eps is None else config.eps
    rule = {"bits": bits, "symmetric": config.is_symmetric, "eps": eps}
    return attributes | {"dynamic": rule | precisions}


def _fixed_qparams(quantizer: Any) -> dict[str, torch.Tensor]:
    """Return the scale and the zero point, if a forward uses them as they are."""
    if type(quantizer) not in _INTX_CLASSES or not quantizer.enabled or quantizer.config.is_dynamic:
        return {}
    kept = {name: tensor for name in _QPARAMS if (tensor := _kept(quantizer, name)) is not None}
    return kept if len(kept) == len(_QPARAMS) else {}


def _with_inputs(layer: Layer, quantizer: Any) -> Layer:
    if type(quantizer) not in _QUANTIZER_CLASSES or not quantizer.enabled:
        return layer
    config = quantizer.config
    if type(quantizer) is fake_quantizer.Float8FakeQuantizer:
        return activations.with_activation(layer, activations.float8(config.dtype, config))
    fixed = _fixed_qparams(quantizer)
    # Except by token, an asymmetric quantizer's zero point is in the input's units.
    plain = type(quantizer) in _INTX_CLASSES and (
        _DTYPE_TO_QVALUE_BOUNDS[config.dtype][0] < 0
        and config.zero_point_domain is ZeroPointDomain.INT
        and (config.is_symmetric or isinstance(config.granularity, PerToken))
    )
    if fixed and (not plain or fixed["zero_point"].is_floating_point()):
        return layer
    if not plain or not (fixed or config.is_dynamic):
        return activations.with_activation(layer, OTHER)
    bits = _DTYPE_TO_BIT_WIDTH[config.dtype]
    if fixed:
        zero = None if config.is_symmetric else fixed["zero_point"]
        return activations.with_static(layer, bits, fixed["scale"], zero)
    granularity = PerToken() if config.granularity == PerAxis(0) else config.granularity
    found = activations.dynamic("int", bits, config.is_symmetric, granularity)
    return activations.with_activation(layer, found)


def _fake_layers(module: Any) -> dict[str, Layer]:
    inputs = module._modules.get("activation_fake_quantizer")
    return {name: _with_inputs(layer, inputs) for name, layer in _fake_weights(module).items()}


def _fake_weights(module: Any) -> dict[str, Layer]:
    quantizer, weight = module.weight_fake_quantizer, module.weight
    # A user's own quantizer is refused by name when the walk reaches it.
    if type(quantizer) not in _QUANTIZER_CLASSES or not quantizer.enabled:
        return {}
    config, fixed = quantizer.config, _fixed_qparams(quantizer)
    if type(quantizer) in _INTX_CLASSES:
        if attributes := _intx_attributes(config, weight, bool(fixed)):
            return _fake(module, config, fixed, encoding="torchao_qat.fake", attributes=attributes)
    elif (
        type(quantizer) is fake_quantizer.Int4WeightFakeQuantizer
        and config.activation_dtype == torch.bfloat16
        and weight.shape[-1] % config.group_size == 0
    ):
        attributes = {"group_size": config.group_size}
        return _fake(module, config, {}, encoding="torchao_qat.fake_int4", attributes=attributes)
    elif (
        type(quantizer) is fake_quantizer.Float8FakeQuantizer
        and config.dtype == torch.float8_e4m3fn
        and config.granularity in (PerRow(), PerTensor())
    ):
        attributes = {
            "per_row": config.granularity == PerRow(),
            "bounds": [config.hp_value_lb, config.hp_value_ub],
        }
        return _fake(module, config, {}, encoding="torchao_qat.fake_float8", attributes=attributes)
    return _fake(module, config, fixed, dequantize=_live(_through, quantizer, weight))


def _microscaled_layers(module: Any) -> dict[str, Layer]:
    config = module.weight_config
    compute = _mx if isinstance(config, microscaled.MXFakeQuantizeConfig) else _nvfp4
    layer = _fake(module, config, {}, dequantize=_live(compute, config, module.weight))["weight"]
    inputs = module.activation_config
    found: InputKind = OTHER  # NVFP4's global scale is found for each input.
    if isinstance(inputs, microscaled.MXFakeQuantizeConfig):
        found = activations.microscaled(inputs.dtype, inputs.block_size, exponents=True)
    return {"weight": activations.with_activation(layer, found)}


def _float_facts(module: Any) -> dict[str, Any]:
    inputs = module._modules.get("activation_fake_quantizer")
    return {"internal": _QUANTIZERS, "activations": bool(_fixed_qparams(inputs))}


def _strip(module: Any) -> nn.Module:
    if hasattr(module, "num_embeddings"):
        return float_module(nn.Embedding, **{name: vars(module)[name] for name in _EMBEDDING})
    return float_module(nn.Linear, module.in_features, module.out_features, module.bias is not None)


def _converted(
    name: str, cls: type[nn.Module], settings: tuple[str, ...], roles: tuple[str, str, str, str]
) -> ModuleType:
    """What the two-step quantizers convert to: int4 codes, one to a byte, in plain buffers.

    ``roles`` names the class's scale, zero point, group size and float dtype.
    """
    scale, zero_point, group_size, dtype = roles

    def layers(module: Any) -> dict[str, Layer]:
        buffers, attributes = module._buffers, vars(module)
        parts = {
            "weight": module.weight,
            "scale": buffers[scale],
            "zero_point": buffers[zero_point],
        }
        group, shape = attributes[group_size], module.weight.shape
        encoding = ("torchao_qat.converted", {"group_size": group})
        layer = Layer(f"int4 g{group}", shape, attributes[dtype], parts, *encoding)
        inputs = INT8_TOKENS if cls is Int8DynActInt4WeightLinear else None
        return {"weight": activations.with_activation(layer, inputs)}

    def finish(state: dict[str, Any], module: Any) -> None:
        require_tensor(module.weight, "weight", None, torch.int8)
        rows, columns = module.weight.shape
        for part in (scale, zero_point):
            require_tensor(module._buffers.get(part), part, [rows, columns // state[group_size]])

    plain = module_class(
        f"torchao_qat.{name}", cls, (*settings, group_size, dtype), layers=layers, strip=_strip
    )
    return dataclasses.replace(plain, finish=finish)


def _module(
    name: str,
    cls: type[nn.Module],
    *attributes: str,
    layers: Callable[[Any], dict[str, Layer]] = _fake_layers,
) -> ModuleType:
    return module_class(
        f"torchao_qat.{name}", cls, attributes, layers=layers, more=_float_facts, strip=_strip
    )


_INTX_CLASSES = (fake_quantizer.IntxFakeQuantizer, fake_quantizer.FakeQuantizer)
_QUANTIZER_CLASSES = (
    *_INTX_CLASSES,
    fake_quantizer.Float8FakeQuantizer,
    fake_quantizer.Int4WeightFakeQuantizer,
)
_MICROSCALED = (*_LINEAR, "activation_config", "weight_config")

ADAPTER = Adapter(
    "torchao",
    [
        enum_type("torchao_qat.zero_point_domain", ZeroPointDomain),
        _config("intx", fake_quantize_config.IntxFakeQuantizeConfig),
        _config("legacy", fake_quantize_config.FakeQuantizeConfig),
        _config("float8", fake_quantize_config.Float8FakeQuantizeConfig),
        _config("int4", fake_quantize_config.Int4WeightFakeQuantizeConfig),
        _config("mx", microscaled.MXFakeQuantizeConfig),
        _config("nvfp4", microscaled.NVFP4FakeQuantizeConfig),
        _intx_quantizer("intx", fake_quantizer.IntxFakeQuantizer),
        _intx_quantizer("legacy", fake_quantizer.FakeQuantizer),
        module_class(
            "torchao_qat.float8", fake_quantizer.Float8FakeQuantizer, ("config", "enabled")
        ),
        module_class(
            "torchao_qat.int4", fake_quantizer.Int4WeightFakeQuantizer, ("config", "enabled")
        ),
        _module("linear", linear.FakeQuantizedLinear, *_LINEAR, *_QUANTIZERS),
        _module("linear_8da4w", linear.Int8DynActInt4WeightQATLinear, *_LINEAR, *_QUANTIZERS),
        _module(
            "linear_4w", linear.Int4WeightOnlyQATLinear, *_LINEAR, *_QUANTIZERS, "inner_k_tiles"
        ),
        _module("embedding", embedding.FakeQuantizedEmbedding, *_EMBEDDING, *_QUANTIZERS),
        _module("embedding_4w", embedding.Int4WeightOnlyQATEmbedding, *_EMBEDDING, *_QUANTIZERS),
        _module(
            "linear_mx",
            microscaled.MXFakeQuantizedLinear,
            *_MICROSCALED,
            layers=_microscaled_layers,
        ),
        _module(
            "linear_nvfp4",
            microscaled.NVFP4FakeQuantizedLinear,
            *_MICROSCALED,
            layers=_microscaled_layers,
        ),
        _converted(
            "converted_8da4w",
            Int8DynActInt4WeightLinear,
            (*_LINEAR, "bias"),
            ("scales", "zeros", "groupsize", "precision"),
        ),
        _converted(
            "converted_embedding",
            embedding.Int4WeightOnlyEmbedding,
            (*_EMBEDDING, "bit_width", "scale_precision", "zero_point_precision"),
            ("scale", "zero_point", "group_size", "output_dtype"),
        ),
    ],
)
