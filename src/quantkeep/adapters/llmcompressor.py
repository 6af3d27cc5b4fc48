"""llm-compressor: its ``save_pretrained``, and the layers that it cuts stacks of experts into.

The quantization itself is compressed-tensors', so all but a mixture restores without this library.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import libraries_in
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, present
from quantkeep.adapters.transformers import own_configs, pretrained_models
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import ModelMismatchError
from quantkeep.tensors.types import require_known

_saving = Upstream("llmcompressor.transformers.compression.compressed_tensors_utils")
_mixtures = Upstream("llmcompressor.modeling.moe.linear_experts")
_EXPERTS, _EXPERT = _mixtures["LinearExperts2D"], _mixtures["ExpertMLP"]
_SIZES: tuple[str, ...] = ("num_experts", "intermediate_size", "alpha", "limit", "swiglu_limit")
_SIZES += ("input_size", "output_size")


def _capture_save(module: Any) -> Claim | None:
    if "llmcompressor" not in libraries_in(vars(module).get("save_pretrained")):
        return None
    # Rotating or quantizing an embedding unties it, and the library's save goes by the config.
    marks = {"quantization_scheme", "transform_config"}
    changed = any(vars(below).keys() & marks for below in module.modules())
    tied = getattr(module.config.get_text_config(decoder=True), "tie_word_embeddings", True)
    return Claim({"tied": False} if changed and not tied else None, ["save_pretrained"])


def _finish_save(state: dict[str, bool] | None, model: Any) -> None:
    if state:
        own_configs(model)
        model.config.get_text_config(decoder=True).tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    if wrap := _saving["modify_save_pretrained"].find():
        wrap(model)


def _is_a(module: nn.Module, row: Any) -> bool:
    """The library derives a class from each of these for each architecture, under the same name."""
    namesake = any(cls.__name__ == row.name for cls in type(module).__mro__)
    return (
        namesake and "llmcompressor" in libraries_in(module) and isinstance(module, row.resolve())
    )


def _capture_experts(module: nn.Module) -> Claim | None:
    if not _is_a(module, _EXPERTS):
        return None
    return Claim(present(module, _SIZES), [*_SIZES, "_source_experts_cls", "_source_config"])


def _rebuild_experts(state: dict[str, Any], skeleton: Any) -> nn.Module:
    """The skeleton's stacks tell the class, and their config the sizes."""
    source = getattr(skeleton, "_source_experts_cls", type(skeleton))
    config = getattr(skeleton, "_source_config", None) or getattr(skeleton, "config", None)
    try:
        cls = _EXPERTS.resolve().get_linear_experts_cls(source)
    except ValueError:
        raise ModelMismatchError(f"is a {source.__name__} where experts were saved") from None
    with torch.device("meta"):
        if "input_size" in state:  # Llama 4's stacks have sizes of their own, and no config.
            width = getattr(skeleton, "input_size", None) or skeleton.hidden_size
            settings = SimpleNamespace(dtype=None, hidden_act="linear")
            module = cls(skeleton.num_experts, width, skeleton.intermediate_size, settings)
            module.act_fn = skeleton.act_fn
        else:
            module = cls(config)
    if module.num_experts != state["num_experts"]:
        raise ModelMismatchError(
            f"has {module.num_experts} experts where {state['num_experts']} were saved"
        )
    vars(module).update(state, _source_experts_cls=source, _source_config=config)
    if _is_a(skeleton, _EXPERTS):
        skeleton._modules.clear()  # Its experts are bound to it, so the new ones take their place.
    return module


def _link_experts(model: nn.Module) -> None:
    """``repack_moe`` builds the stacks again from this config."""
    for owner in reversed(pretrained_models(model)):
        for module in owner.modules():
            if vars(module).get("_source_config", True) is None:
                vars(module)["_source_config"] = owner.config.get_text_config()


def _capture_expert(module: nn.Module) -> Claim | None:
    return Claim(None, ["_apply_gate"], in_place=True) if _is_a(module, _EXPERT) else None


def _keep_expert(state: None, made: nn.Module) -> nn.Module:
    """It was made with its parent."""
    if made is None or not _is_a(made, _EXPERT):
        raise ModelMismatchError("is no expert")
    return made


ADAPTER = Adapter(
    "llmcompressor",
    [
        ModuleType("llmcompressor.save", _capture_save, finish=_finish_save),
        ModuleType(
            "llmcompressor.experts",
            _capture_experts,
            _rebuild_experts,
            check=lambda state: require_known(state, _SIZES, "An attribute of experts"),
            link=_link_experts,
            cls=_EXPERTS,
        ),
        ModuleType("llmcompressor.expert", _capture_expert, _keep_expert, cls=_EXPERT),
    ],
)
