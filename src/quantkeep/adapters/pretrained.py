"""What transformers and diffusers share: the quantizer that ``from_pretrained`` leaves on a model.

It takes no part in a forward. PEFT, the Trainer, ``dequantize`` and ``save_pretrained`` consult it.
"""

import enum
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from quantkeep.errors import UnsupportedError, listing
from quantkeep.tensors.types import ValueType, enum_type, record_type, require_known

BITSANDBYTES_SETTINGS = (
    "_load_in_8bit",
    "_load_in_4bit",
    "llm_int8_threshold",
    "llm_int8_skip_modules",
    "llm_int8_enable_fp32_cpu_offload",
    "llm_int8_has_fp16_weight",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
)
_FLAGS = (
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_4bit_serializable",
    "is_8bit_serializable",
)
MODEL_ATTRIBUTES = ("hf_quantizer", "quantization_method", *_FLAGS)


@dataclass(frozen=True)
class Quantizer:
    """One quantizer class and its config class, with the attributes that each may have."""

    tag: str
    cls: type
    config: type
    method: enum.Enum
    settings: Collection[str]
    """The config's attributes."""
    attributes: Collection[str] = ()
    """The quantizer's, beyond those that all have."""
    scratch: Collection[str] = ()
    """The quantizer's that its constructor makes, or that describe the files it once read."""

    def value_type(self) -> ValueType:
        return ValueType(self.tag, self.cls, self._encode, self._decode)

    @property
    def _stored(self) -> tuple[str, ...]:
        return ("pre_quantized", "modules_to_not_convert", *self.attributes)

    def _encode(self, quantizer: Any) -> dict[str, Any]:
        config = quantizer.quantization_config
        if type(config) is not self.config:
            raise UnsupportedError(_refusal(f"the config class {type(config).__name__}"))
        settings = _known_attributes(config, self.settings, ["quant_method"])
        attributes = _known_attributes(
            quantizer, self._stored, ["quantization_config", *self.scratch]
        )
        if "quant_type" in settings:
            settings["quant_type"] = _encode_torchao(settings["quant_type"])
        if skipped := attributes.get("modules_to_not_convert"):
            # It passes through a set, whose order differs from one process to the next.
            attributes["modules_to_not_convert"] = sorted(skipped, key=str)
        return {"config": settings, "quantizer": attributes}

    def _decode(self, state: dict[str, Any]) -> Any:
        settings, attributes = dict(state["config"]), state["quantizer"]
        require_known(settings, self.settings, f"A setting of {self.config.__name__}")
        require_known(attributes, self._stored, f"An attribute of {self.cls.__name__}")
        if "quant_type" in settings:
            settings["quant_type"] = _decode_torchao(settings["quant_type"])
        # The constructors of configs look up strings in torch, so they are passed over.
        config: Any = object.__new__(self.config)
        vars(config).update(quant_method=self.method, **settings)
        quantizer = self.cls(config)
        vars(quantizer).update(attributes)
        return quantizer


def _known_attributes(item: Any, names: Collection[str], others: Collection[str]) -> dict[str, Any]:
    if unknown := [repr(name) for name in vars(item) if name not in (*names, *others)]:
        raise UnsupportedError(_refusal(f"{listing(unknown)} of {type(item).__name__}"))
    return {name: vars(item)[name] for name in names if name in vars(item)}


def _refusal(what: str) -> str:
    return (
        f"Cannot save a model that from_pretrained quantized: no adapter covers {what}. "
        "Use the model's own save_pretrained, or dequantize it first."
    )


def capture_model(module: nn.Module, covered: Sequence[Quantizer]) -> dict[str, Any]:
    """Return the state of a model that has a quantizer."""
    quantizer = vars(module)["hf_quantizer"]
    if not any(type(quantizer) is known.cls for known in covered):
        raise UnsupportedError(_refusal(f"the quantizer {type(quantizer).__name__}"))
    flags = {name: bool(vars(module)[name]) for name in _FLAGS if name in vars(module)}
    return {"quantizer": quantizer, "flags": flags}


def check_model(state: dict[str, Any], covered: Sequence[Quantizer]) -> None:
    require_known(state["flags"], _FLAGS, "A flag of a quantized model")
    if not any(type(state["quantizer"]) is known.cls for known in covered):
        raise ValueError(f"its quantizer is a {type(state['quantizer']).__name__}")


def finish_model(state: dict[str, Any], module: nn.Module) -> None:
    forget_quantizer(module)
    quantizer = state["quantizer"]
    method = quantizer.quantization_config.quant_method
    vars(module).update(state["flags"], hf_quantizer=quantizer, quantization_method=method)


def forget_quantizer(module: nn.Module) -> None:
    """A skeleton may have been quantized in some other way."""
    for name in MODEL_ATTRIBUTES:
        vars(module).pop(name, None)


def unmark_layers(model: nn.Module) -> None:
    """Remove what torchao's quantizers leave on plain layers, which no claim covers."""
    for module in model.modules():
        vars(module).pop("_hf_quantized_needs_local_tp", None)
        if getattr(vars(module).get("extra_repr"), "__name__", None) == "_linear_extra_repr":
            del vars(module)["extra_repr"]


# torchao's configs. Its own JSON form names modules to import, so these go through a table. They
# are not value types, since those would make every quantized model depend on torchao.


@cache
def torchao_types() -> Mapping[str, ValueType]:
    """The configs and their enums by stored name. The torchao adapter knows their other fields."""
    from torchao import quantization as stable
    from torchao.prototype.mx_formats import inference_workflow as microscaling
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization.quantize_ import workflows
    from torchao.quantization.quantize_.common.quantization_step import QuantizationStep

    configs = (
        stable.Float8DynamicActivationFloat8WeightConfig,
        stable.Float8WeightOnlyConfig,
        stable.FqnToConfig,
        stable.Int4WeightOnlyConfig,
        stable.Int8DynamicActivationInt8WeightConfig,
        stable.Int8DynamicActivationIntxWeightConfig,
        stable.Int8StaticActivationInt8WeightConfig,
        stable.Int8WeightOnlyConfig,
        stable.IntxWeightOnlyConfig,
        microscaling.MXDynamicActivationMXWeightConfig,
        microscaling.NVFP4DynamicActivationNVFP4WeightConfig,
        microscaling.NVFP4WeightOnlyConfig,
        PrototypeInt4WeightOnlyConfig,
    )
    enums = (
        workflows.Float8PackingFormat,
        workflows.Int4ChooseQParamsAlgorithm,
        workflows.Int4PackingFormat,
        workflows.IntxChooseQParamsAlgorithm,
        workflows.IntxPackingFormat,
        QuantizationStep,
    )
    types = [record_type(cls.__name__, cls) for cls in configs]
    types += [enum_type(cls.__name__, cls) for cls in enums]
    return {item.tag: item for item in types}


def _encode_torchao(value: Any) -> tuple[str, Any]:
    """Pair a value with its name in the table, or with ``dict``, ``ordered`` or ``plain``."""
    from torchao.core.config import AOBaseConfig

    known = torchao_types().get(type(value).__name__)
    if known is not None and known.cls is type(value):
        return known.tag, _encode_torchao(known.encode(value))
    if isinstance(value, AOBaseConfig):
        raise UnsupportedError(_refusal(f"the torchao config {type(value).__name__}"))
    if isinstance(value, dict):
        kind = "ordered" if isinstance(value, OrderedDict) else "dict"
        return kind, {key: _encode_torchao(item) for key, item in value.items()}
    return "plain", value


def _decode_torchao(stored: tuple[str, Any]) -> Any:
    name, body = stored
    if name == "plain":
        return body
    if name in ("dict", "ordered"):
        items = {key: _decode_torchao(item) for key, item in body.items()}
        return items if name == "dict" else OrderedDict(items)
    require_known([name], torchao_types(), "A torchao config")
    return torchao_types()[name].decode(_decode_torchao(body))
