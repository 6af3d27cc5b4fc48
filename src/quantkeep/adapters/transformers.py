"""transformers: what a quantizing ``from_pretrained`` leaves on a model and on its configs.

The quantized layers themselves belong to the adapters of their libraries.
"""

import copy
from typing import Any

from torch import nn

from quantkeep.adapters import pretrained
from quantkeep.adapters.pretrained import BITSANDBYTES, Quantizer
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError

_home = Upstream("transformers.quantizers.auto", "transformers.utils.quantization_config")
_models = Upstream("transformers")
_QUANTIZERS = (
    Quantizer("transformers.bitsandbytes_4bit", _home["Bnb4BitHfQuantizer"], *BITSANDBYTES),
    Quantizer("transformers.bitsandbytes_8bit", _home["Bnb8BitHfQuantizer"], *BITSANDBYTES),
    Quantizer(
        "transformers.torchao",
        _home["TorchAoHfQuantizer"],
        "TorchAoConfig",
        "TORCHAO",
        settings=(
            "quant_type",
            "quant_type_kwargs",
            "modules_to_not_convert",
            "include_input_output_embeddings",
            "untie_embedding_weights",
        ),
        attributes=("offload_to_cpu", "offload"),
        scratch=("metadata",),
    ),
    Quantizer(
        "transformers.quanto",
        _home["QuantoHfQuantizer"],
        "QuantoConfig",
        "QUANTO",
        settings=("weights", "activations", "modules_to_not_convert"),
    ),
    Quantizer(
        "transformers.compressed_tensors",
        _home["CompressedTensorsHfQuantizer"],
        "CompressedTensorsConfig",
        "COMPRESSED_TENSORS",
        settings=(
            *("quantization_config", "dequantize", "use_optimized_inference"),
            *("sparsity_config", "run_compressed"),
        ),
        attributes=("use_fp8_kernel",),
    ),
    Quantizer(
        "transformers.auto_round",
        _home["AutoRoundQuantizer"],
        "AutoRoundConfig",
        "AUTOROUND",
        settings=None,
        attributes=("used_backends",),
        scratch=("device_map",),
    ),
)


def _is_config(value: Any) -> bool:
    base = _models["PreTrainedConfig"].find() or _models.PretrainedConfig
    return isinstance(value, base)


def _capture(module: Any) -> Claim | None:
    quantizer = vars(module).get("hf_quantizer")
    if not _home["HfQuantizer"].is_base_of(quantizer):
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


def pretrained_models(model: nn.Module) -> list[Any]:
    """List the transformers models in a module, from the outside in."""
    return [module for module in model.modules() if isinstance(module, _models.PreTrainedModel)]


def own_configs(model: nn.Module) -> None:
    """A model holds the very config that it was built from, and so may other, float models."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if _is_config(config := vars(module).get("config")):
            vars(module)["config"] = copy.deepcopy(config, copies)


def _finish(state: dict[str, Any], model: Any) -> None:
    pretrained.finish_model(state, model)
    own_configs(model)
    model.config.quantization_config = state["quantizer"].quantization_config
    for module in model.modules():
        if isinstance(module, _models.PreTrainedModel):
            module.config._is_quantized = True  # Some models choose a dtype or a kernel by it.
    if state["tied"] is not None:
        # A quantizer may untie the head, and the next tie_weights must not undo that.
        model.config.get_text_config(decoder=True).tie_word_embeddings = state["tied"]


def _strip(model: Any) -> None:
    pretrained.unmark_layers(model)
    own_configs(model)
    for module in model.modules():
        if _is_config(config := vars(module).get("config")):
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
