"""diffusers: what a quantizing ``from_pretrained`` leaves on a model and in its config.

The quantized layers themselves belong to the adapters of their libraries, but for GGUF's.
"""

from typing import Any

from quantkeep.adapters import diffusers_gguf, pretrained
from quantkeep.adapters.pretrained import BITSANDBYTES, Quantizer
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType
from quantkeep.adapters.upstream import Upstream

_home = Upstream("diffusers.quantizers.auto", "diffusers.quantizers.quantization_config")
_configuration = Upstream("diffusers.configuration_utils")
_QUANTIZERS = (
    Quantizer("diffusers.bitsandbytes_4bit", _home["BnB4BitDiffusersQuantizer"], *BITSANDBYTES),
    Quantizer(
        "diffusers.bitsandbytes_8bit",
        _home["BnB8BitDiffusersQuantizer"],
        *BITSANDBYTES,
        scratch=("_checkpoint_keys", "_pending_quantized_state"),
    ),
    Quantizer(
        "diffusers.torchao",
        _home["TorchAoHfQuantizer"],
        "TorchAoConfig",
        "TORCHAO",
        settings=("quant_type", "quant_type_kwargs", "modules_to_not_convert"),
        attributes=("offload",),
        scratch=("_metadata", "_pending_flattened_state_dict"),
    ),
    Quantizer(
        "diffusers.quanto",
        _home["QuantoQuantizer"],
        "QuantoConfig",
        "QUANTO",
        settings=("weights_dtype", "modules_to_not_convert"),
    ),
    Quantizer(
        "diffusers.gguf",
        _home["GGUFQuantizer"],
        "GGUFQuantizationConfig",
        "GGUF",
        settings=("compute_dtype", "pre_quantized", "modules_to_not_convert"),
        attributes=("keep_in_fp32_modules",),
    ),
)
_BASE = Upstream("diffusers.quantizers")["DiffusersQuantizer"]
_CONFIG = "_internal_dict"
_FLOAT_DTYPE = "_pre_quantization_dtype"


def _capture(module: Any) -> Claim | None:
    attributes = (*pretrained.MODEL_ATTRIBUTES, _CONFIG)
    if _BASE.is_base_of(vars(module).get("hf_quantizer")):
        state = pretrained.capture_model(module, _QUANTIZERS)
        if "quantization_config" not in module.config:  # As from_single_file leaves it.
            state["unlisted"] = True
        return Claim(state | {"dtype": module.config.get(_FLOAT_DTYPE)}, attributes)
    # dequantize removes the quantizer, and leaves the rest behind to mislead its readers.
    stale = _home["QuantizationMethod"].is_base_of(vars(module).get("quantization_method"))
    return Claim(None, attributes) if stale else None


def _check(state: dict[str, Any] | None) -> None:
    if state is not None:
        pretrained.check_model(state, _QUANTIZERS)


def _finish(state: dict[str, Any] | None, model: Any) -> None:
    config = {
        k: v for k, v in model.config.items() if k not in ("quantization_config", _FLOAT_DTYPE)
    }
    if state is None:
        pretrained.forget_quantizer(model)
    else:
        pretrained.finish_model(state, model)
    if state is not None and not state.get("unlisted"):
        config["quantization_config"] = state["quantizer"].quantization_config
        config[_FLOAT_DTYPE] = state["dtype"]
    vars(model)[_CONFIG] = _configuration.FrozenDict(config)


def _strip(model: Any) -> None:
    pretrained.unmark_layers(model)
    _finish(None, model)


ADAPTER = Adapter(
    "diffusers",
    [
        *(quantizer.value_type() for quantizer in _QUANTIZERS),
        *diffusers_gguf.TYPES,
        ModuleType("diffusers.model", _capture, finish=_finish, check=_check, strip=_strip),
    ],
)
