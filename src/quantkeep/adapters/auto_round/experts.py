"""Mixtures, whose stacks of experts auto-round cuts into a layer for each matrix."""

from typing import Any

import torch
from torch import nn

from quantkeep.adapters.protocol import Claim, ModuleType, module_class
from quantkeep.adapters.transformers import own_configs
from quantkeep.adapters.upstream import Name, Upstream, key_of
from quantkeep.errors import ModelMismatchError
from quantkeep.tensors.types import require_known

_stacks = Upstream("auto_round.modeling.fused_moe.moe_experts_interface")
_MARKS = ("_unfused_experts", "_auto_round_moe_fusion_spec")
_BLOCKS: dict[str, Name] = {
    name: Upstream(f"auto_round.modeling.unfused_moe.{name}")[cls]
    for name, cls in {
        "deepseek_v3": "LinearDeepseekV3MoE",
        "ernie4_5_moe": "LinearErnie4_5_MoeSparseMoeBlock",
        "glm_moe": "LinearGlm4MoeMoE",
        "glm_moe_dsa": "LinearGlmMoeDsaMoE",
        "glm_moe_light": "LinearGlm4MoeLiteMoE",
        "qwen3_moe": "LinearQwen3MoeSparseMoeBlock",
        "qwen3_next": "LinearQwen3NextSparseMoeBlock",
    }.items()
}
"""What takes the place of a whole block, router included, where the library loads the model."""


def _capture_stacks(module: Any) -> Claim | None:
    if not vars(module).get(_MARKS[0]):
        return None
    return Claim({"function": module.config._experts_implementation}, _MARKS, in_place=True)


def _check_stacks(state: dict[str, Any]) -> None:
    require_known([state["function"]], _stacks.AUTO_ROUND_EXPERTS_IMPLS, "An experts function")


def _cut_stacks(state: dict[str, Any], module: Any) -> nn.Module:
    if not vars(module).get(_MARKS[0]):
        # The library frees the tensors that it cuts up, so it gets some without data.
        for name, stack in module.named_parameters(recurse=False):
            module._parameters[name] = nn.Parameter(torch.empty_like(stack, device="meta"))
        if not _stacks._unfuse_experts_weights_inplace(module):
            raise ModelMismatchError(f"is a {type(module).__name__} where experts were saved")
    vars(module)["_restored_function"] = state["function"]
    return module


def _link_stacks(model: nn.Module) -> None:
    _stacks.register_linear_loop_experts()
    own_configs(model)
    module: Any
    for module in model.modules():
        if function := vars(module).pop("_restored_function", None):
            module.config._experts_implementation = function


def _capture_block(module: nn.Module) -> Claim | None:
    name = key_of(type(module), _BLOCKS)
    return None if name is None else Claim(name, in_place=True)


def _replace_block(name: str, module: Any) -> nn.Module:
    cls = _BLOCKS[name].resolve()
    if type(module) is not cls:
        config = next((vars(m)["config"] for m in module.modules() if "config" in vars(m)), None)
        if config is None:
            raise ModelMismatchError(f"is a {type(module).__name__} where experts were saved")
        with torch.device("meta"):
            made = cls(config)
        module.__class__ = cls
        for table in ("_parameters", "_buffers", "_modules"):
            vars(module)[table] = vars(made)[table]
        vars(module).update({k: v for k, v in vars(made).items() if not k.startswith("_")})
    return module


TYPES = [
    ModuleType(
        "auto_round.experts",
        _capture_stacks,
        _cut_stacks,
        check=_check_stacks,
        link=_link_stacks,
        offloads=False,  # Its forward reads the layers' weights without calling them.
    ),
    module_class("auto_round.expert", _stacks["_ExpertContainer"], ()),
    ModuleType(
        "auto_round.block",
        _capture_block,
        _replace_block,
        check=lambda name: require_known([name], _BLOCKS, "A block of experts"),
    ),
]
