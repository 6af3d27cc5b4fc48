"""transformers: what a quantizing ``from_pretrained`` leaves on a model and on its configs.

The quantized layers themselves belong to the adapters of their libraries.
"""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, auto
from transformers.utils import quantization_config as configs

from quantkeep.adapters import pretrained
from quantkeep.adapters.pretrained import Quantizer
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType
from quantkeep.errors import UnsupportedError

_METHODS = configs.QuantizationMethod
_BITSANDBYTES = (
    configs.BitsAndBytesConfig,
    _METHODS.BITS_AND_BYTES,
    pretrained.BITSANDBYTES_SETTINGS,
)
_QUANTIZERS = (
    Quantizer("transformers.bitsandbytes_4bit", auto.Bnb4BitHfQuantizer, *_BITSANDBYTES),
    Quantizer("transformers.bitsandbytes_8bit", auto.Bnb8BitHfQuantizer, *_BITSANDBYTES),
    Quantizer(
        "transformers.torchao",
        auto.TorchAoHfQuantizer,
        configs.TorchAoConfig,
        _METHODS.TORCHAO,
        settings=(
            "quant_type",
            "modules_to_not_convert",
            "include_input_output_embeddings",
            "untie_embedding_weights",
        ),
        attributes=("offload_to_cpu",),
        scratch=("metadata",),
    ),
    Quantizer(
        "transformers.quanto",
        auto.QuantoHfQuantizer,
        configs.QuantoConfig,
        _METHODS.QUANTO,
        settings=("weights", "activations", "modules_to_not_convert"),
    ),
    Quantizer(
        "transformers.compressed_tensors",
        auto.CompressedTensorsHfQuantizer,
        configs.CompressedTensorsConfig,
        _METHODS.COMPRESSED_TENSORS,
        settings=("quantization_config", "dequantize", "use_optimized_inference"),
        attributes=("use_fp8_kernel",),
        scratch=("compressor",),
    ),
)


def _capture(module: Any) -> Claim | None:
    quantizer = vars(module).get("hf_quantizer")
    if not isinstance(quantizer, HfQuantizer):
        return None
    state = pretrained.capture_model(module, _QUANTIZERS)
    if getattr(quantizer, "use_fp8_kernel", False):
        raise UnsupportedError(
            "No adapter covers the FP8 layers that transformers makes for compressed-tensors. "
            "Load the model with use_optimized_inference=False before saving it."
        )
    text = module.config.get_text_config(decoder=True)
    state["tied"] = getattr(text, "tie_word_embeddings", None)
    return Claim(state, pretrained.MODEL_ATTRIBUTES)


def _own_configs(model: nn.Module) -> None:
    """A model holds the very config that it was built from, and so may other, float models."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)


def _finish(state: dict[str, Any], model: Any) -> None:
    pretrained.finish_model(state, model)
    _own_configs(model)
    model.config.quantization_config = state["quantizer"].quantization_config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True  # Some models choose a dtype or a kernel by it.
    if state["tied"] is not None:
        # A quantizer may untie the head, and the next tie_weights must not undo that.
        model.config.get_text_config(decoder=True).tie_word_embeddings = state["tied"]


def _strip(model: Any) -> None:
    pretrained.unmark_layers(model)
    _own_configs(model)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            for name in ("quantization_config", "_is_quantized", "_pre_quantization_dtype"):
                vars(config).pop(name, None)
    # These undo the quantizer's own loading steps, and save_pretrained would run them on floats.
    vars(model).pop("_weight_conversions", None)


ADAPTER = Adapter(
    "transformers",
    [
        *(quantizer.value_type() for quantizer in _QUANTIZERS),
        ModuleType(
            "transformers.model",
            _capture,
            finish=_finish,
            check=lambda state: pretrained.check_model(state, _QUANTIZERS),
            strip=_strip,
        ),
    ],
)
