"""torchao's quantization-aware training: fake-quantized modules, their quantizers and configs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.float_modules import EMBEDDING, LINEAR, linear_or_embedding
from quantkeep.adapters.protocol import Adapter, ModuleType, module_class, object_class, present
from quantkeep.adapters.torchao import activations
from quantkeep.adapters.upstream import Name, Upstream, key_of
from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import INT8_TOKENS, OTHER, InputKind
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.types import ValueType, enum_type, require_tensor
from quantkeep.weights.encodings.torchao_qat import DTYPES

_QAT = "torchao.quantization.qat"
_configs = Upstream(f"{_QAT}.fake_quantize_config", "torchao.prototype.qat")
_quantizers = Upstream(f"{_QAT}.fake_quantizer")
_modules = Upstream(f"{_QAT}.linear", f"{_QAT}.embedding", "torchao.prototype.qat")
_grain = Upstream("torchao.quantization.granularity")
_primitives = Upstream("torchao.quantization.quant_primitives")
_packed = Upstream(
    "torchao.prototype.mx_formats.mx_tensor", "torchao.prototype.mx_formats.nvfp4_tensor"
)
_8DA4W = Upstream("torchao.quantization.linear_quant_modules")["Int8DynActInt4WeightLinear"]

_CLASSES = {
    "intx": _quantizers["IntxFakeQuantizer"],
    "legacy": _quantizers["FakeQuantizer"],
    "float8": _quantizers["Float8FakeQuantizer"],
    "int4": _quantizers["Int4WeightFakeQuantizer"],
}
_INTX = ("intx", "legacy")
_QPARAMS = ("scale", "zero_point")
# A quantizer that is left out is a plain attribute holding None, not a child.
_QUANTIZERS = ("activation_fake_quantizer", "weight_fake_quantizer")


def _config(name: str, cls: str) -> ValueType:
    """Configs are edited during training, into states that their constructors would refuse."""
    return object_class(f"torchao_qat.{name}_config", _configs[cls])


# Quantizers.


def _kind(quantizer: Any) -> str | None:
    return key_of(type(quantizer), _CLASSES)


def _is_enabled(quantizer: Any) -> bool:
    """Some versions have no switch on some quantizers."""
    return _kind(quantizer) is not None and getattr(quantizer, "enabled", True)


def _kept(quantizer: Any, name: str) -> torch.Tensor | None:
    """Return a scale or zero point, unless the next forward would overwrite it."""
    value = getattr(quantizer, name, None)
    if value is None or isinstance(value, nn.Parameter):
        return value
    if getattr(quantizer.config, "is_dynamic", True):
        return None
    # One that was computed with gradients on still hangs on to the graph of its weight.
    return value.detach() if value.requires_grad else value


def _intx_quantizer(name: str) -> ModuleType:
    """Static scales are plain attributes, until range learning makes parameters of them."""
    attributes = ("config", "enabled", "_scale_eps", "_initialized", *_QPARAMS)

    def more(quantizer: nn.Module) -> dict[str, Any]:
        kept = {key: _kept(quantizer, key) for key in present(quantizer, _QPARAMS)}
        return {"state": present(quantizer, attributes) | kept}

    def finish(state: dict[str, Any], quantizer: Any) -> None:
        if quantizer.scale is not None and quantizer.zero_point is not None:
            require_tensor(quantizer.scale, "scale")
            require_tensor(quantizer.zero_point, "zero_point", quantizer.scale.shape)

    return module_class(f"torchao_qat.{name}", _CLASSES[name], attributes, more=more, finish=finish)


# Layers.


def _scheme(config: Any) -> str:
    if _configs["Int4WeightFakeQuantizeConfig"].is_base_of(config):
        return f"int4 g{config.group_size}"
    if _configs["NVFP4FakeQuantizeConfig"].is_base_of(config):
        return "nvfp4"
    if _configs["MXFakeQuantizeConfig"].is_base_of(config):
        return next((f"mxfp{n}" for n in (4, 8) if f"float{n}" in str(config.dtype)), "mxfp6")
    dtype, granularity = str(config.dtype).rpartition(".")[2].lower(), config.granularity
    if isinstance(granularity, _grain.PerGroup):
        return f"{dtype} g{granularity.group_size}"
    return f"{dtype} {'per-tensor' if isinstance(granularity, _grain.PerTensor) else 'per-row'}"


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
    return type(twin).forward(twin, weight)


def _mx(config: Any, weight: torch.Tensor) -> torch.Tensor:
    packed = _packed.MXTensor.to_mx(weight, config.dtype, config.block_size, config.scaling_mode)
    return packed.dequantize(weight.dtype)


def _nvfp4(config: Any, weight: torch.Tensor) -> torch.Tensor:
    outer = (
        _packed.per_tensor_amax_to_scale(weight.abs().max())
        if config.use_per_tensor_scale
        else None
    )
    packed = _packed.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=outer)
    return packed.dequantize(weight.dtype)


def _intx_attributes(config: Any, weight: torch.Tensor, fixed: bool) -> dict[str, Any] | None:
    """Return the attributes of ``torchao_qat.fake``, if that is what the quantizer computes."""
    if isinstance(config.granularity, _grain.PerGroup):
        group = config.granularity.group_size
    elif config.granularity == _grain.PerAxis(0):
        group = weight.shape[-1]
    else:
        return None
    if config.zero_point_domain is not _primitives.ZeroPointDomain.INT or weight.shape[-1] % group:
        return None
    attributes = {
        "group_size": group,
        "range": list(_primitives._DTYPE_TO_QVALUE_BOUNDS[config.dtype]),
    }
    if fixed:
        return attributes
    bits = _primitives._DTYPE_TO_BIT_WIDTH[config.dtype]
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
    if _kind(quantizer) not in _INTX or not quantizer.enabled or quantizer.config.is_dynamic:
        return {}
    kept = {name: tensor for name in _QPARAMS if (tensor := _kept(quantizer, name)) is not None}
    return kept if len(kept) == len(_QPARAMS) else {}


def _with_inputs(layer: Layer, quantizer: Any) -> Layer:
    if not _is_enabled(quantizer):
        return layer
    config = quantizer.config
    if _kind(quantizer) == "float8":
        return activations.with_activation(layer, activations.float8(config.dtype, config))
    fixed = _fixed_qparams(quantizer)
    # Except by token, an asymmetric quantizer's zero point is in the input's units.
    plain = _kind(quantizer) in _INTX and (
        _primitives._DTYPE_TO_QVALUE_BOUNDS[config.dtype][0] < 0
        and config.zero_point_domain is _primitives.ZeroPointDomain.INT
        and (config.is_symmetric or isinstance(config.granularity, _grain.PerToken))
    )
    if fixed and (not plain or fixed["zero_point"].is_floating_point()):
        return layer
    if not plain or not (fixed or config.is_dynamic):
        return activations.with_activation(layer, OTHER)
    bits = _primitives._DTYPE_TO_BIT_WIDTH[config.dtype]
    if fixed:
        zero = None if config.is_symmetric else fixed["zero_point"]
        return activations.with_static(layer, bits, fixed["scale"], zero)
    granularity = (
        _grain.PerToken() if config.granularity == _grain.PerAxis(0) else config.granularity
    )
    found = activations.dynamic("int", bits, config.is_symmetric, granularity)
    return activations.with_activation(layer, found)


def _fake_layers(module: Any) -> dict[str, Layer]:
    inputs = module._modules.get("activation_fake_quantizer")
    return {name: _with_inputs(layer, inputs) for name, layer in _fake_weights(module).items()}


def _fake_weights(module: Any) -> dict[str, Layer]:
    quantizer, weight = module.weight_fake_quantizer, module.weight
    # A user's own quantizer is refused by name when the walk reaches it.
    if not _is_enabled(quantizer):
        return {}
    config, fixed = quantizer.config, _fixed_qparams(quantizer)
    if _kind(quantizer) in _INTX:
        if attributes := _intx_attributes(config, weight, bool(fixed)):
            return _fake(module, config, fixed, encoding="torchao_qat.fake", attributes=attributes)
    elif (
        _kind(quantizer) == "int4"
        and config.activation_dtype == torch.bfloat16
        and weight.shape[-1] % config.group_size == 0
    ):
        attributes = {"group_size": config.group_size}
        return _fake(module, config, {}, encoding="torchao_qat.fake_int4", attributes=attributes)
    elif (
        _kind(quantizer) == "float8"
        and config.dtype == torch.float8_e4m3fn
        and config.granularity in (_grain.PerRow(), _grain.PerTensor())
    ):
        attributes = {
            "per_row": config.granularity == _grain.PerRow(),
            "bounds": [config.hp_value_lb, config.hp_value_ub],
        }
        return _fake(module, config, {}, encoding="torchao_qat.fake_float8", attributes=attributes)
    return _fake(module, config, fixed, dequantize=_live(_through, quantizer, weight))


def _microscaled_layers(module: Any) -> dict[str, Layer]:
    config = module.weight_config
    compute = _mx if _configs["MXFakeQuantizeConfig"].is_base_of(config) else _nvfp4
    layer = _fake(module, config, {}, dequantize=_live(compute, config, module.weight))["weight"]
    inputs = module.activation_config
    found: InputKind = OTHER  # NVFP4's global scale is found for each input.
    if _configs["MXFakeQuantizeConfig"].is_base_of(inputs):
        found = activations.microscaled(inputs.dtype, inputs.block_size, exponents=True)
    return {"weight": activations.with_activation(layer, found)}


def _float_facts(module: Any) -> dict[str, Any]:
    inputs = module._modules.get("activation_fake_quantizer")
    return {"internal": _QUANTIZERS, "activations": bool(_fixed_qparams(inputs))}


def _converted(
    name: str, cls: Name, settings: tuple[str, ...], roles: tuple[str, str, str, str]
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
        inputs = INT8_TOKENS if cls is _8DA4W else None
        return {"weight": activations.with_activation(layer, inputs)}

    def finish(state: dict[str, Any], module: Any) -> None:
        require_tensor(module.weight, "weight", None, torch.int8)
        rows, columns = module.weight.shape
        for part in (scale, zero_point):
            require_tensor(module._buffers.get(part), part, [rows, columns // state[group_size]])

    tag, stored = f"torchao_qat.{name}", (*settings, group_size, dtype)
    return module_class(tag, cls, stored, layers=layers, strip=linear_or_embedding, finish=finish)


def _module(name: str, cls: str, *attributes: str, layers: Any = _fake_layers) -> ModuleType:
    tag, strip = f"torchao_qat.{name}", linear_or_embedding
    return module_class(
        tag, _modules[cls], attributes, layers=layers, more=_float_facts, strip=strip
    )


_MICROSCALED = (*LINEAR, "activation_config", "weight_config")

ADAPTER = Adapter(
    "torchao",
    [
        enum_type("torchao_qat.zero_point_domain", _primitives["ZeroPointDomain"]),
        _config("intx", "IntxFakeQuantizeConfig"),
        _config("legacy", "FakeQuantizeConfig"),
        _config("float8", "Float8FakeQuantizeConfig"),
        _config("int4", "Int4WeightFakeQuantizeConfig"),
        _config("mx", "MXFakeQuantizeConfig"),
        _config("nvfp4", "NVFP4FakeQuantizeConfig"),
        *map(_intx_quantizer, _INTX),
        module_class("torchao_qat.float8", _CLASSES["float8"], ("config", "enabled")),
        module_class("torchao_qat.int4", _CLASSES["int4"], ("config", "enabled")),
        _module("linear", "FakeQuantizedLinear", *LINEAR, *_QUANTIZERS),
        _module("linear_8da4w", "Int8DynActInt4WeightQATLinear", *LINEAR, *_QUANTIZERS),
        _module("linear_4w", "Int4WeightOnlyQATLinear", *LINEAR, *_QUANTIZERS, "inner_k_tiles"),
        _module("embedding", "FakeQuantizedEmbedding", *EMBEDDING, *_QUANTIZERS),
        _module("embedding_4w", "Int4WeightOnlyQATEmbedding", *EMBEDDING, *_QUANTIZERS),
        _module("linear_mx", "MXFakeQuantizedLinear", *_MICROSCALED, layers=_microscaled_layers),
        _module(
            "linear_nvfp4", "NVFP4FakeQuantizedLinear", *_MICROSCALED, layers=_microscaled_layers
        ),
        _converted(
            "converted_8da4w",
            _8DA4W,
            (*LINEAR, "bias"),
            ("scales", "zeros", "groupsize", "precision"),
        ),
        _converted(
            "converted_embedding",
            _modules["Int4WeightOnlyEmbedding"],
            (*EMBEDDING, "bit_width", "scale_precision", "zero_point_precision"),
            ("scale", "zero_point", "group_size", "output_dtype"),
        ),
    ],
)
