"""PEFT's LoRA: the wrappers around a model and around its layers, and their configs.

Each wrapper holds what it wraps as a transparent child. So the skeleton is the bare float model,
and whichever library quantized a base layer restores it.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.mentions import mentioned_by
from quantkeep.adapters.peft_floats import trained_copy, updates
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, extended_class, present
from quantkeep.adapters.upstream import Name, Upstream, key_of
from quantkeep.container.local_paths import without_local_paths
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import ValueType, enum_type, field_names, record_type, require_known

_peft = Upstream("peft", "peft.tuners.lora.config", "peft.utils.other")
_dora = Upstream("peft.tuners.lora.dora", "peft.tuners.lora.variants")
_layers = Upstream("peft.tuners.lora.layer")
# Each of these imports its base layer's library.
_over_bitsandbytes = Upstream("peft.tuners.lora.bnb")
_over_hqq = Upstream("peft.tuners.lora.hqq")
_OVER_TORCHAO = Upstream("peft.tuners.lora.torchao")["TorchaoLoraLinear"]


def _wrapper(
    name: str, cls: Name, attributes: Collection[str], child: str, *how: Any, **steps: Any
) -> ModuleType:
    """Describe a module that stands around a ``child``, which is all that ``dequantize`` keeps."""
    wrapper = extended_class(f"peft.{name}", cls, attributes, *how, **steps)
    return dataclasses.replace(wrapper, strip=lambda module: module._modules[child])


# Configs.

# PEFT imports the modules that these fields name, so a checkpoint must not set them.
_IMPORTING_FIELDS = ("auto_mapping", "megatron_config", "megatron_core")
HOST = ("peft_config", "_hf_peft_config_loaded")


def _config_fields() -> list[str]:
    declared = [name for name in field_names(_peft.LoraConfig) if name not in _IMPORTING_FIELDS]
    return [*declared, "modules_to_tie", "target_modules_to_tie"]


def _encode_config(config: Any) -> dict[str, Any]:
    if config.megatron_config or config._custom_modules:
        raise UnsupportedError(
            "This LoraConfig selects Megatron or custom layer classes, and classes cannot be "
            "stored. Call merge_and_unload() first, or use PEFT's own save_pretrained."
        )
    return _portable(present(config, _config_fields()))


def _portable(fields: dict[str, Any]) -> dict[str, Any]:
    """PEFT fills in a base model's path from the model itself when it next saves."""
    return {name: without_local_paths(value, name) for name, value in fields.items()}


def _settings(tag: str, cls: str) -> ValueType:
    record = record_type(tag, _peft[cls])
    return dataclasses.replace(record, encode=lambda value: _portable(record.encode(value)))


def _decode_config(fields: dict[str, Any]) -> Any:
    require_known(fields, _config_fields(), "A field of LoraConfig")
    # The constructor would rewrite what injection has settled since, and repeat its warnings.
    config = _peft.LoraConfig()
    vars(config).update(fields)
    return config


def _capture_configs(module: nn.Module) -> Claim | None:
    """The model that adapters were injected into holds their configs, by any route."""
    if "peft_config" not in vars(module) or _peft["LoraModel"].is_base_of(module):
        return None
    return Claim({"attributes": present(module, HOST)}, HOST)


def _check_configs(state: dict[str, Any]) -> None:
    require_known(state["attributes"], HOST, "An attribute of a model with adapters")


def _finish_configs(state: dict[str, Any], module: nn.Module) -> None:
    vars(module).update(state["attributes"])


# The wrappers around a whole model.

_MODEL = ("active_adapter", "peft_type", "special_peft_forward_args", "cls_layer_name")
_TUNER = ("active_adapter", "targeted_module_names", "targeted_parameter_names")
_GENERATION = {
    "base_model_prepare_inputs_for_generation": "prepare_inputs_for_generation",
    "base_model_prepare_encoder_decoder_kwargs_for_generation": (
        "_prepare_encoder_decoder_kwargs_for_generation"
    ),
}
"""The wrapped model's methods that a class may keep, since ``generate`` swaps them for a while."""


def _claim_model(module: Any) -> Claim:
    if not _peft["LoraModel"].is_class_of(module.base_model):
        raise UnsupportedError(
            f"Of PEFT's methods only LoRA can be saved, and this model uses "
            f"{module.peft_type}. Call merge_and_unload() first if the method allows it, or "
            "save the base model here and the adapter with PEFT's own save_pretrained."
        )
    derived = ("_is_prompt_learning", "_peft_config", *_GENERATION, "hf_device_map")
    return Claim(None, derived, transparent=["base_model"])


def _model(name: str, cls: str) -> ModuleType:
    def setup(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
        vars(module).update(_is_prompt_learning=False, _peft_config=None)

    def finish(state: dict[str, Any], module: Any) -> None:
        for kept in mentioned_by(type(module)).intersection(_GENERATION):
            vars(module)[kept] = getattr(module.base_model, _GENERATION[kept])

    return _wrapper(name, _peft[cls], _MODEL, "base_model", _claim_model, setup, finish=finish)


def _claim_tuner(module: Any) -> Claim:
    if getattr(module.model, "peft_config", None) is not module.peft_config:
        raise UnsupportedError(
            "The adapters of this PEFT model have been unloaded. Save the model that unload() or "
            "merge_and_unload() returned."
        )
    # generate() swaps some for a while, and leaves the wrapped model's own methods behind.
    return Claim(None, ("peft_config", *_GENERATION.values()), transparent=["model"])


def _finish_tuner(state: dict[str, Any], module: Any) -> None:
    module.peft_config = module.model.peft_config


# The wrappers around a layer.

_LAYER = (
    *("lora_variant", "_active_adapter", "merged_adapters", "parameter_name"),
    *("adapter_layer_names", "other_param_names"),
    *("device_mesh", "tp_layer", "input_fns", "output_fns"),  # Empty unless tensor-parallel.
)
_OPTIONAL = ("lora_magnitude_vector", "input_fns", "output_fns")
_PARAMETER_TABLES = ("lora_embedding_A", "lora_embedding_B")
_RECIPE = "get_apply_tensor_subclass"
"""What a layer over torchao requantizes with when it merges."""


def _check_layer(state: dict[str, Any]) -> None:
    base = _layers.LoraLayer
    members = (*base.adapter_layer_names, *base.other_param_names, *_OPTIONAL)
    # PEFT passes each of these names to getattr.
    for listed in ("adapter_layer_names", "other_param_names"):
        require_known(state["attributes"].get(listed, ()), members, f"An entry of {listed}")


def _parameter_table(adapters: list[str]) -> nn.Module:
    """Make a ``ParameterDict`` with empty places, which the saved tensors then take."""
    table = nn.ParameterDict()
    table._keys.update(dict.fromkeys(adapters))
    table._parameters.update({name: nn.Parameter(torch.empty(0)) for name in adapters})
    return table


def _layer(name: str, cls: Name, **fixed: Any) -> ModuleType:
    """``fixed`` attributes hold functions. They are not stored, and a load sets these instead."""

    def claim(module: Any) -> Claim:
        _require_storable(module)
        # kwargs holds what the constructor had no use for, and nothing reads it.
        return Claim(
            {"embeddings": list(module.lora_embedding_A)},
            [*fixed, "kwargs"],
            transparent=["base_layer"],
            internal=[child for child in module._modules if child != "base_layer"],
            updates=updates(module),
        )

    def setup(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
        vars(module).update(kwargs={}, **fixed)
        for table in _PARAMETER_TABLES:
            module.add_module(table, _parameter_table(state["embeddings"]))

    return _wrapper(
        name, cls, _LAYER, "base_layer", claim, setup, _check_layer, finish=_finish_layer
    )


def _finish_layer(state: dict[str, Any], module: Any) -> None:
    if "parameter_name" in state["attributes"]:
        # PEFT passes this name to getattr too, and only the restored base can vouch for it.
        parameters = module.get_base_layer()._parameters
        require_known([module.parameter_name], parameters, "The parameter that LoRA adapts")


def _require_storable(layer: Any) -> None:
    for adapter, variant in layer.lora_variant.items():
        if key_of(type(variant), _VARIANTS) is None:
            raise UnsupportedError(
                f"Of LoRA's variants only DoRA can be saved, and the adapter {adapter!r} uses "
                f"{type(variant).__name__}. Save the base model here, and the adapter with PEFT's "
                "own save_pretrained."
            )
    recipe = vars(layer).get(_RECIPE)
    if recipe is not None and type(getattr(recipe, "__self__", None)).__name__ != "TorchAoConfig":
        raise UnsupportedError(
            f"A LoRA layer's {_RECIPE} is a function of your own, which cannot be stored. "
            "Set it to None, and set it again after loading."
        )


def _link_recipes(model: nn.Module) -> None:
    """Take each recipe from the config that the model was loaded with, as injection does."""
    for host in model.modules():
        config = getattr(vars(host).get("hf_quantizer"), "quantization_config", None)
        if (recipe := getattr(config, _RECIPE, None)) is not None:
            for layer in host.modules():
                if _OVER_TORCHAO.is_class_of(layer):
                    layer.get_apply_tensor_subclass = recipe


# DoRA.

_DORA_KINDS = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
_VARIANTS = {kind.lower(): _dora[f"Dora{kind}Variant"] for kind in _DORA_KINDS}


def _variant(name: str, cls: Name) -> ValueType:
    return ValueType(f"peft.dora_{name}", cls, lambda variant: None, lambda state: cls.resolve()())


def _magnitude(kind: str) -> ModuleType:
    def setup(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
        made: dict[str, Any] = {"_dora_cache": {}, "conv_fn": vars(nn.functional).get(kind.lower())}
        own = mentioned_by(type(module)).intersection(made)
        vars(module).update({name: made[name] for name in own if not hasattr(module, name)})

    return extended_class(
        f"peft.magnitude_{kind.lower()}",
        _dora[f"Dora{kind}Layer"],
        (),
        lambda module: Claim(None, ["_dora_cache", "conv_fn"]),
        setup,
    )


# modules_to_save: each adapter trains its own copy of a module.

_COPIES = ("_active_adapter", "_adapters")


def _claim_copies(module: Any) -> Claim:
    floats, refusals = trained_copy(module)
    return Claim(
        {"copies": list(module.modules_to_save)},
        transparent=["original_module"],
        internal=["modules_to_save"],
        floats=floats,
        updates=refusals,
    )


def _add_copies(state: dict[str, Any], module: nn.Module, skeleton: nn.Module | None) -> None:
    # A standard layer is built from its record. Any other class has to come from the skeleton.
    if skeleton is not None and type(skeleton) not in (type(module), nn.Linear):
        copies = nn.ModuleDict()
        copies._modules.update({name: _weightless_copy(skeleton) for name in state["copies"]})
        module._modules["modules_to_save"] = copies


def _weightless_copy(module: nn.Module) -> nn.Module:
    placeholders = {
        id(parameter): nn.Parameter(torch.empty(parameter.shape, device="meta"))
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, placeholders)


# The hook that lets gradients reach adapters through a frozen, checkpointed model. PEFT adds its
# own only to models that are not from transformers.


def _require_output_grad(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    output.requires_grad_(True)


def _gradient_hooks(module: nn.Module) -> list[int]:
    return [
        key
        for key, hook in module._forward_hooks.items()
        if hook is _require_output_grad
        or (
            getattr(hook, "__name__", None) == "make_inputs_require_grad"
            and hook.__module__.startswith("peft.")
        )
    ]


def _capture_gradient_hook(module: nn.Module) -> Claim | None:
    hooks = _gradient_hooks(module)
    return Claim(hooks=hooks) if hooks else None


def _finish_gradient_hook(state: None, module: nn.Module) -> None:
    if not _gradient_hooks(module):
        module.register_forward_hook(_require_output_grad)


ADAPTER = Adapter(
    "peft",
    [
        ValueType("peft.lora_config", _peft["LoraConfig"], _encode_config, _decode_config),
        _settings("peft.runtime_config", "LoraRuntimeConfig"),
        _settings("peft.eva_config", "EvaConfig"),
        _settings("peft.corda_config", "CordaConfig"),
        _settings("peft.lora_ga_config", "LoraGAConfig"),
        enum_type("peft.method", _peft["PeftType"]),
        enum_type("peft.task", _peft["TaskType"]),
        ModuleType("peft.configs", _capture_configs, finish=_finish_configs, check=_check_configs),
        _model("model", "PeftModel"),
        _model("causal_lm", "PeftModelForCausalLM"),
        _model("seq2seq_lm", "PeftModelForSeq2SeqLM"),
        _model("sequence_classification", "PeftModelForSequenceClassification"),
        _model("token_classification", "PeftModelForTokenClassification"),
        _model("question_answering", "PeftModelForQuestionAnswering"),
        _model("feature_extraction", "PeftModelForFeatureExtraction"),
        _wrapper(
            "lora_model", _peft["LoraModel"], _TUNER, "model", _claim_tuner, finish=_finish_tuner
        ),
        _layer("linear", _layers["Linear"]),
        _layer("embedding", _layers["Embedding"]),
        _layer("parameter", _layers["ParamWrapper"]),
        _layer("conv1d", _layers["Conv1d"], conv_fn=nn.functional.conv1d),
        _layer("conv2d", _layers["Conv2d"], conv_fn=nn.functional.conv2d),
        _layer("conv3d", _layers["Conv3d"], conv_fn=nn.functional.conv3d),
        _layer("bitsandbytes_4bit", _over_bitsandbytes["Linear4bit"]),
        _layer("bitsandbytes_8bit", _over_bitsandbytes["Linear8bitLt"]),
        _layer("hqq", _over_hqq["HqqLoraLinear"]),
        dataclasses.replace(
            _layer("torchao", _OVER_TORCHAO, get_apply_tensor_subclass=None), link=_link_recipes
        ),
        *(_variant(name, cls) for name, cls in _VARIANTS.items()),
        *map(_magnitude, _DORA_KINDS),
        _wrapper(
            "modules_to_save",
            _peft["ModulesToSaveWrapper"],
            _COPIES,
            "original_module",
            _claim_copies,
            _add_copies,
        ),
        ModuleType("peft.gradient_hook", _capture_gradient_hook, finish=_finish_gradient_hook),
    ],
)
