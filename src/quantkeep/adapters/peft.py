"""PEFT's LoRA: the wrappers around a model and around its layers, and their configs.

Each wrapper holds what it wraps as a transparent child. So the skeleton is the bare float model,
and whichever library quantized a base layer restores it.
"""

import copy
import dataclasses
import importlib
from collections.abc import Callable, Collection
from typing import Any

import peft
import torch
from peft.tuners.lora import config as lora_config, dora, variants
from peft.tuners.lora.layer import LoraLayer
from peft.tuners.lora.torchao import TorchaoLoraLinear
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from quantkeep.adapters.peft_floats import trained_copy, updates
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, blank
from quantkeep.container.local_paths import without_local_paths
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import ValueType, enum_type, record_type, require_known


def _present(holder: Any, names: Collection[str]) -> dict[str, Any]:
    return {name: vars(holder)[name] for name in names if name in vars(holder)}


def _checker(names: Collection[str], what: str) -> Callable[[Any], None]:
    return lambda state: require_known(state["attributes"], names, f"An attribute of {what}")


def _built(cls: type[nn.Module], state: dict[str, Any], **fresh: Any) -> Any:
    module = blank(cls)
    vars(module).update(state["attributes"], **fresh)
    return module


def _unwrap(child: str) -> Callable[[Any], nn.Module]:
    return lambda wrapper: wrapper._modules[child]


# Configs.

# PEFT imports the modules that these fields name, so a checkpoint must not set them.
_IMPORTING_FIELDS = ("auto_mapping", "megatron_config", "megatron_core")
_CONFIG_FIELDS = (
    *(f.name for f in dataclasses.fields(peft.LoraConfig) if f.name not in _IMPORTING_FIELDS),
    *("modules_to_tie", "target_modules_to_tie"),
)
_HOST = ("peft_config", "_hf_peft_config_loaded")


def _encode_config(config: Any) -> dict[str, Any]:
    if config.megatron_config or config._custom_modules:
        raise UnsupportedError(
            "This LoraConfig selects Megatron or custom layer classes, and classes cannot be "
            "stored. Call merge_and_unload() first, or use PEFT's own save_pretrained."
        )
    return _portable(_present(config, _CONFIG_FIELDS))


def _portable(fields: dict[str, Any]) -> dict[str, Any]:
    """PEFT fills in a base model's path from the model itself when it next saves."""
    return {name: without_local_paths(value, name) for name, value in fields.items()}


def _settings(tag: str, cls: type) -> ValueType:
    record = record_type(tag, cls)
    return dataclasses.replace(record, encode=lambda value: _portable(record.encode(value)))


def _decode_config(fields: dict[str, Any]) -> Any:
    require_known(fields, _CONFIG_FIELDS, "A field of LoraConfig")
    # The constructor would rewrite what injection has settled since, and repeat its warnings.
    config = peft.LoraConfig()
    vars(config).update(fields)
    return config


def _capture_configs(module: nn.Module) -> Claim | None:
    """The model that adapters were injected into holds their configs, by any route."""
    if "peft_config" not in vars(module) or isinstance(module, peft.LoraModel):
        return None
    return Claim({"attributes": _present(module, _HOST)}, _HOST)


def _finish_configs(state: dict[str, Any], module: nn.Module) -> None:
    vars(module).update(state["attributes"])


# The wrappers around a whole model.

_MODEL = (
    *("active_adapter", "peft_type", "special_peft_forward_args"),
    *("_adapters_disabled", "cls_layer_name"),
)
_TUNER = ("active_adapter", "targeted_module_names", "targeted_parameter_names")
_GENERATION = "base_model_prepare_inputs_for_generation"


def _model(name: str, cls: type[nn.Module], generates: bool = False) -> ModuleType:
    def capture(module: Any) -> Claim | None:
        if type(module) is not cls:
            return None
        if type(module.base_model) is not peft.LoraModel:
            raise UnsupportedError(
                f"Of PEFT's methods only LoRA can be saved, and this model uses "
                f"{module.peft_type}. Call merge_and_unload() first if the method allows it, or "
                "save the base model here and the adapter with PEFT's own save_pretrained."
            )
        derived = ("_is_prompt_learning", "_peft_config", _GENERATION, "hf_device_map")
        state = {"attributes": _present(module, _MODEL)}
        return Claim(state, _MODEL + derived, transparent=["base_model"])

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        return _built(cls, state, _is_prompt_learning=False, _peft_config=None)

    def finish(state: dict[str, Any], module: Any) -> None:
        if generates:
            vars(module)[_GENERATION] = module.base_model.prepare_inputs_for_generation

    check = _checker(_MODEL, cls.__name__)
    return ModuleType(f"peft.{name}", capture, rebuild, finish, check, strip=_unwrap("base_model"))


def _capture_tuner(module: Any) -> Claim | None:
    if type(module) is not peft.LoraModel:
        return None
    if getattr(module.model, "peft_config", None) is not module.peft_config:
        raise UnsupportedError(
            "The adapters of this PEFT model have been unloaded. Save the model that unload() or "
            "merge_and_unload() returned."
        )
    # generate() swaps the last for a while, and leaves the wrapped model's own method behind.
    derived = ("peft_config", "prepare_inputs_for_generation")
    return Claim({"attributes": _present(module, _TUNER)}, _TUNER + derived, transparent=["model"])


def _finish_tuner(state: dict[str, Any], module: Any) -> None:
    module.peft_config = module.model.peft_config


# The wrappers around a layer.

_LAYER = (
    *("r", "lora_alpha", "scaling", "use_dora", "use_rslora", "lora_bias", "lora_variant"),
    *("_active_adapter", "_disable_adapters", "merged_adapters"),
    "_caches",  # Despite its name, this is what unmerging a DoRA adapter needs.
    *("in_features", "out_features", "fan_in_fan_out", "is_target_conv_1d_layer", "_kernel_dim"),
    *("ephemeral_gpu_offload", "cast_input_dtype_enabled"),
    *("adapter_layer_names", "other_param_names"),
    *("parameter_name", "num_experts", "_param_ndim", "_did_swap_in_out_features"),
    *("device_mesh", "tp_layer", "input_fns", "output_fns"),  # Empty unless tensor-parallel.
)
_MEMBERS = (*LoraLayer.adapter_layer_names, *LoraLayer.other_param_names, "input_fns", "output_fns")
_PARAMETER_TABLES = ("lora_embedding_A", "lora_embedding_B")
_RECIPE = "get_apply_tensor_subclass"
"""What a layer over torchao requantizes with when it merges."""


def _check_layer(state: dict[str, Any]) -> None:
    attributes = state["attributes"]
    require_known(attributes, _LAYER, "An attribute of a LoRA layer")
    # PEFT passes each of these names to getattr.
    for listed in ("adapter_layer_names", "other_param_names"):
        require_known(attributes.get(listed, ()), _MEMBERS, f"An entry of {listed}")


def _parameter_table(adapters: list[str]) -> nn.Module:
    """Make a ``ParameterDict`` with empty places, which the saved tensors then take."""
    table = nn.ParameterDict()
    table._keys.update(dict.fromkeys(adapters))
    table._parameters.update({name: nn.Parameter(torch.empty(0)) for name in adapters})
    return table


def _layer(name: str, home: str, class_name: str, **fixed: Any) -> ModuleType:
    """Describe a LoRA layer by name, since importing some of them imports their base's library."""
    home = f"peft.tuners.lora.{home}"

    def capture(module: Any) -> Claim | None:
        if (type(module).__module__, type(module).__name__) != (home, class_name):
            return None
        _require_storable(module)
        state = {
            "attributes": _present(module, _LAYER),
            "embeddings": list(module.lora_embedding_A),
        }
        # kwargs holds what the constructor had no use for, and nothing reads it.
        return Claim(
            state,
            [*_LAYER, *fixed, "kwargs"],
            transparent=["base_layer"],
            internal=[child for child in module._modules if child != "base_layer"],
            updates=updates(module),
        )

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        module = _built(vars(importlib.import_module(home))[class_name], state, kwargs={}, **fixed)
        for table in _PARAMETER_TABLES:
            module.add_module(table, _parameter_table(state["embeddings"]))
        return module

    return ModuleType(
        f"peft.{name}", capture, rebuild, _finish_layer, _check_layer, strip=_unwrap("base_layer")
    )


def _finish_layer(state: dict[str, Any], module: Any) -> None:
    if "parameter_name" in state["attributes"]:
        # PEFT passes this name to getattr too, and only the restored base can vouch for it.
        parameters = module.get_base_layer()._parameters
        require_known([module.parameter_name], parameters, "The parameter that LoRA adapts")


def _require_storable(layer: Any) -> None:
    for adapter, variant in layer.lora_variant.items():
        if type(variant) not in _VARIANTS.values():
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
                if type(layer) is TorchaoLoraLinear:
                    layer.get_apply_tensor_subclass = recipe


# DoRA.

_VARIANTS = {
    "linear": variants.DoraLinearVariant,
    "embedding": variants.DoraEmbeddingVariant,
    "conv1d": variants.DoraConv1dVariant,
    "conv2d": variants.DoraConv2dVariant,
    "conv3d": variants.DoraConv3dVariant,
}


def _variant(name: str, cls: type) -> ValueType:
    return ValueType(f"peft.dora_{name}", cls, lambda variant: None, lambda state: cls())


def _magnitude(name: str, cls: type[nn.Module]) -> ModuleType:
    names = ("fan_in_fan_out",)

    def capture(module: nn.Module) -> Claim | None:
        if type(module) is not cls:
            return None
        return Claim({"attributes": _present(module, names)}, [*names, "_dora_cache"])

    return ModuleType(
        f"peft.magnitude_{name}",
        capture,
        lambda state, skeleton: _built(cls, state, _dora_cache={}),
        check=_checker(names, cls.__name__),
    )


# modules_to_save: each adapter trains its own copy of a module.

_COPIES = ("_active_adapter", "_disable_adapters", "_adapters")


def _capture_copies(module: Any) -> Claim | None:
    if type(module) is not ModulesToSaveWrapper:
        return None
    state = {"attributes": _present(module, _COPIES), "copies": list(module.modules_to_save)}
    floats, refusals = trained_copy(module)
    return Claim(
        state,
        _COPIES,
        transparent=["original_module"],
        internal=["modules_to_save"],
        floats=floats,
        updates=refusals,
    )


def _rebuild_copies(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
    module = _built(ModulesToSaveWrapper, state)
    # A standard layer is built from its record. Any other class has to come from the skeleton.
    if skeleton is not None and type(skeleton) not in (ModulesToSaveWrapper, nn.Linear):
        copies = nn.ModuleDict()
        copies._modules.update({name: _weightless_copy(skeleton) for name in state["copies"]})
        module._modules["modules_to_save"] = copies
    return module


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
        ValueType("peft.lora_config", peft.LoraConfig, _encode_config, _decode_config),
        _settings("peft.runtime_config", lora_config.LoraRuntimeConfig),
        _settings("peft.eva_config", lora_config.EvaConfig),
        _settings("peft.corda_config", lora_config.CordaConfig),
        _settings("peft.lora_ga_config", lora_config.LoraGAConfig),
        enum_type("peft.method", peft.PeftType),
        enum_type("peft.task", peft.TaskType),
        ModuleType(
            "peft.configs",
            _capture_configs,
            finish=_finish_configs,
            check=_checker(_HOST, "a model with adapters"),
        ),
        _model("model", peft.PeftModel),
        _model("causal_lm", peft.PeftModelForCausalLM, generates=True),
        _model("seq2seq_lm", peft.PeftModelForSeq2SeqLM, generates=True),
        _model("sequence_classification", peft.PeftModelForSequenceClassification),
        _model("token_classification", peft.PeftModelForTokenClassification),
        _model("question_answering", peft.PeftModelForQuestionAnswering),
        _model("feature_extraction", peft.PeftModelForFeatureExtraction),
        ModuleType(
            "peft.lora_model",
            _capture_tuner,
            lambda state, skeleton: _built(peft.LoraModel, state),
            _finish_tuner,
            _checker(_TUNER, "LoraModel"),
            strip=_unwrap("model"),
        ),
        _layer("linear", "layer", "Linear"),
        _layer("embedding", "layer", "Embedding"),
        _layer("parameter", "layer", "ParamWrapper"),
        _layer("conv1d", "layer", "Conv1d", conv_fn=nn.functional.conv1d),
        _layer("conv2d", "layer", "Conv2d", conv_fn=nn.functional.conv2d),
        _layer("conv3d", "layer", "Conv3d", conv_fn=nn.functional.conv3d),
        _layer("bitsandbytes_4bit", "bnb", "Linear4bit"),
        _layer("bitsandbytes_8bit", "bnb", "Linear8bitLt"),
        _layer("hqq", "hqq", "HqqLoraLinear"),
        dataclasses.replace(
            _layer("torchao", "torchao", "TorchaoLoraLinear", get_apply_tensor_subclass=None),
            link=_link_recipes,
        ),
        *(_variant(name, cls) for name, cls in _VARIANTS.items()),
        _magnitude("linear", dora.DoraLinearLayer),
        _magnitude("embedding", dora.DoraEmbeddingLayer),
        _magnitude("conv1d", dora.DoraConv1dLayer),
        _magnitude("conv2d", dora.DoraConv2dLayer),
        _magnitude("conv3d", dora.DoraConv3dLayer),
        ModuleType(
            "peft.modules_to_save",
            _capture_copies,
            _rebuild_copies,
            check=_checker(_COPIES, "ModulesToSaveWrapper"),
            strip=_unwrap("original_module"),
        ),
        ModuleType("peft.gradient_hook", _capture_gradient_hook, finish=_finish_gradient_hook),
    ],
)
