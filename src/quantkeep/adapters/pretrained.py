"""What transformers and diffusers share: the quantizer that ``from_pretrained`` leaves on a model.

It takes no part in a forward. PEFT, the Trainer, ``dequantize`` and ``save_pretrained`` consult it.
"""

import inspect
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from quantkeep.adapters.mentions import assigned_by_constructors
from quantkeep.adapters.protocol import asked, object_class, present
from quantkeep.adapters.upstream import Name, Upstream
from quantkeep.errors import UnsupportedError, listing
from quantkeep.tensors.types import ValueType, enum_type, is_class, record_type, require_known

_torchao = Upstream(
    "torchao.quantization",
    "torchao.quantization.quantize_.workflows",
    "torchao.quantization.quantize_.common.quantization_step",
    "torchao.prototype.mx_formats.inference_workflow",
    "torchao.prototype.quantization.int4",
    "torchao.prototype.int4_opaque_tensor",
)
_TORCHAO_CONFIG = Upstream("torchao.core.config")["AOBaseConfig"]

_BITSANDBYTES_SETTINGS = (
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
BITSANDBYTES = ("BitsAndBytesConfig", "BITS_AND_BYTES", _BITSANDBYTES_SETTINGS)
"""The config, the method and the settings, which are the same in both libraries."""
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
    cls: Name
    config: str
    method: str
    """Its member of ``QuantizationMethod``. That and the config are in the places of ``cls``."""
    settings: Collection[str] | None
    """The config's attributes, or ``None`` if it takes whatever keys its file has."""
    attributes: Collection[str] = ()
    """The quantizer's, beyond those that all have."""
    scratch: Collection[str] = ()
    """The quantizer's that describe the files it once read."""

    def value_type(self) -> ValueType:
        return ValueType(self.tag, self.cls, self._encode, self._decode)

    @property
    def _stored(self) -> tuple[str, ...]:
        return ("pre_quantized", "modules_to_not_convert", *self.attributes)

    def _settings(self, held: Collection[str]) -> Collection[str]:
        if self.settings is not None:
            return self.settings
        members = dir(Upstream(*self.cls.places)[self.config].resolve())
        return [name for name in held if name not in (*members, "quant_method")]

    def _encode(self, quantizer: Any) -> dict[str, Any]:
        config = quantizer.quantization_config
        if not Upstream(*self.cls.places)[self.config].is_class_of(config):
            raise UnsupportedError(_refusal(f"the config class {type(config).__name__}"))
        settings = _known_attributes(config, self._settings(vars(config)), ["quant_method"])
        # Its constructor runs again on a load. Its other flags and counts served the last load.
        cls = type(quantizer)
        made = [*assigned_by_constructors(cls), *asked(cls, vars(quantizer))]
        attributes = _known_attributes(quantizer, self._stored, [*made, *self.scratch])
        if "quant_type" in settings:
            settings["quant_type"] = _encode_torchao(settings["quant_type"])
        if skipped := attributes.get("modules_to_not_convert"):
            # It passes through a set, whose order differs from one process to the next.
            attributes["modules_to_not_convert"] = sorted(skipped, key=str)
        return {"config": settings, "quantizer": attributes}

    def _decode(self, state: dict[str, Any]) -> Any:
        home, settings = Upstream(*self.cls.places), dict(state["config"])
        attributes = state["quantizer"]
        require_known(attributes, self._stored, f"An attribute of {self.cls.name}")
        if "quant_type" in settings:
            settings["quant_type"] = _decode_torchao(settings["quant_type"])
        settings = _defaults(home[self.config].resolve(), self.settings or ()) | settings
        # The constructors of configs look up strings in torch, so they are passed over.
        names = self._settings(settings)
        config = object_class(self.config, home[self.config], names).decode(settings)
        # It comes first in a constructed config too, and the order shows when that is saved.
        config.__dict__ = {"quant_method": home.QuantizationMethod[self.method]} | vars(config)
        quantizer = self.cls.resolve()(config)
        vars(quantizer).update(attributes)
        return quantizer


def _defaults(config: type, names: Collection[str]) -> dict[str, Any]:
    """For the settings that are newer than a checkpoint."""
    kept = assigned_by_constructors(config).intersection(names)
    parameters = inspect.signature(config).parameters.values()
    return {x.name: x.default for x in parameters if x.name in kept and x.default is not x.empty}


def _known_attributes(item: Any, names: Collection[str], others: Collection[str]) -> dict[str, Any]:
    if unknown := [repr(name) for name in vars(item) if name not in (*names, *others)]:
        raise UnsupportedError(_refusal(f"{listing(unknown)} of {type(item).__name__}"))
    return present(item, names)


def _refusal(what: str) -> str:
    return (
        f"Cannot save a model that from_pretrained quantized: no adapter covers {what}. "
        "Use the model's own save_pretrained, or dequantize it first."
    )


def capture_model(module: nn.Module, covered: Sequence[Quantizer]) -> dict[str, Any]:
    """Return the state of a model that has a quantizer."""
    quantizer = vars(module)["hf_quantizer"]
    if not any(known.cls.is_class_of(quantizer) for known in covered):
        raise UnsupportedError(_refusal(f"the quantizer {type(quantizer).__name__}"))
    flags = {name: bool(vars(module)[name]) for name in _FLAGS if name in vars(module)}
    return {"quantizer": quantizer, "flags": flags}


def check_model(state: dict[str, Any], covered: Sequence[Quantizer]) -> None:
    require_known(state["flags"], _FLAGS, "A flag of a quantized model")
    if not any(known.cls.is_class_of(state["quantizer"]) for known in covered):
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


_TORCHAO_CONFIGS = (
    *("Float8DynamicActivationFloat8WeightConfig", "Float8WeightOnlyConfig", "FqnToConfig"),
    *("Int4WeightOnlyConfig", "PrototypeInt4WeightOnlyConfig", "Int4WeightOnlyOpaqueTensorConfig"),
    *("Int8DynamicActivationInt8WeightConfig", "Int8DynamicActivationIntxWeightConfig"),
    *("Int8StaticActivationInt8WeightConfig", "Int8WeightOnlyConfig", "IntxWeightOnlyConfig"),
    "MXDynamicActivationMXWeightConfig",
    *("NVFP4DynamicActivationNVFP4WeightConfig", "NVFP4WeightOnlyConfig"),
)
_TORCHAO_ENUMS = (
    *("Float8PackingFormat", "Int4PackingFormat", "IntxPackingFormat"),
    *("Int4ChooseQParamsAlgorithm", "IntxChooseQParamsAlgorithm", "QuantizationStep"),
)
TORCHAO_TYPES = {name: record_type(name, _torchao[name]) for name in _TORCHAO_CONFIGS}
TORCHAO_TYPES |= {name: enum_type(name, _torchao[name]) for name in _TORCHAO_ENUMS}
"""The configs and their enums by stored name. The torchao adapter knows their other fields."""


def _encode_torchao(value: Any) -> tuple[str, Any]:
    """Pair a value with its name in the table, or with ``dict``, ``ordered`` or ``plain``."""
    known = TORCHAO_TYPES.get(type(value).__name__)
    if known is not None and is_class(type(value), known.cls):
        return known.tag, _encode_torchao(known.encode(value))
    if _TORCHAO_CONFIG.is_base_of(value):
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
    require_known([name], TORCHAO_TYPES, "A torchao config")
    return TORCHAO_TYPES[name].decode(_decode_torchao(body))
