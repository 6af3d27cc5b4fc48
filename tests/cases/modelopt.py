import copy

import modelopt.torch.quantization as mtq
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from modelopt.torch.quantization.nn import QuantModule
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.cases import Case
from tests.support.architectures import (
    CONVNET,
    GPT2,
    LLAMA,
    LLAMA_BF16,
    MLP,
    T5,
    Architecture,
    features,
)


def mixtral():
    config = transformers.MixtralConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=3,
    )
    return transformers.MixtralForCausalLM(config)


def gptj():
    """Its attention has no interface to hook, so ModelOpt derives a class from its source."""
    config = transformers.GPTJConfig(
        vocab_size=128, n_embd=64, n_layer=1, n_head=2, rotary_dim=8, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPTJForCausalLM(config)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(128, 16)

    def forward(self, x):
        return self.lstm(x[:, None])[0]


MOE = Architecture(mixtral, LLAMA.run, library="transformers")
LSTM = Architecture(Recurrent, lambda model: model(features()))


def recipe(base, *rules, **changes):
    config = copy.deepcopy(base) | changes
    if isinstance(config["quant_cfg"], dict):  # Older versions map each pattern to its settings.
        config["quant_cfg"] |= {r["quantizer_name"]: r.get("cfg", {"enable": False}) for r in rules}
    else:
        config["quant_cfg"] += rules
    return config


def quantized(config, compress=False):
    def quantize(model, run):
        mtq.quantize(model, copy.deepcopy(config), run)
        if compress:
            mtq.compress(model)
        return model

    return quantize


def edited(model, run):
    """Nothing that is changed here reaches ModelOpt's record of the recipe."""
    quantized(mtq.INT8_DEFAULT_CFG)(model, run)
    mtq.disable_quantizer(model, "0.input_quantizer")
    model[0].weight_quantizer.num_bits = 4
    model[0].weight_quantizer.narrow_range = True
    model[0].output_quantizer.enable()
    model[3].input_quantizer.amax = model[3].input_quantizer.amax / 2
    model[3].weight_quantizer.disable_quant()
    return model


def dispatched(model, run):
    for module in list(model.modules()):
        add_hook_to_module(module, AlignDevicesHook())
    return quantized(mtq.INT4_AWQ_CFG, compress=True)(model, run)


def weights(**settings):
    return {"quantizer_name": "*weight_quantizer", "cfg": settings}


def float_weights(model):
    found = {}
    for path, module in model.named_modules():
        if not isinstance(module, QuantModule):
            continue
        for name, weight in module._parameters.items():
            children = module._modules
            quantizer = children.get(f"{name}_quantizer", children.get(f"{name}_weight_quantizer"))
            if experts := children.get(f"{name}_weight_quantizers"):
                values = torch.stack([q(w) for q, w in zip(experts, weight, strict=True)])
            elif quantizer is None:
                continue
            elif weight.ndim == 3 and name != "weight":
                values = quantizer(weight.mT.contiguous()).mT
            else:
                values = quantizer(weight)
            dtype = values.dtype
            if getattr(quantizer, "svdquant_lora_a", None) is not None:
                values = values + quantizer.svdquant_lora_b @ quantizer.svdquant_lora_a
            smoothing = getattr(children.get("input_quantizer"), "pre_quant_scale", None)
            if smoothing is not None:
                values = (values * smoothing).to(dtype)
            was_conv1d = module._dm_attribute_manager._og_cls_all[0] is Conv1D
            found[f"{path}.{name}"] = values.T if was_conv1d else values
    return found


FORMATS = {"fp8": mtq.FP8_DEFAULT_CFG, "int8": mtq.INT8_DEFAULT_CFG, "int4_awq": mtq.INT4_AWQ_CFG}
KV_RULES = mtq.FP8_AFFINE_KV_CFG["quant_cfg"]
if isinstance(KV_RULES, dict):
    KV_RULES = [{"quantizer_name": name, "cfg": cfg} for name, cfg in KV_RULES.items()]
KV_CACHE = recipe(mtq.FP8_DEFAULT_CFG, *KV_RULES)
NVFP4 = getattr(mtq, "W4A16_NVFP4_CFG", None) or recipe(
    mtq.NVFP4_DEFAULT_CFG, {"quantizer_name": "*input_quantizer", "enable": False}
)
PADDED = recipe(mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, weights(num_bits=4, block_sizes={-1: 48}))
SVD = recipe(mtq.INT4_AWQ_CFG, algorithm={"method": "svdquant", "lowrank": 4})

CASES = [
    *(Case(name, quantized(config)) for name, config in FORMATS.items()),
    *(Case(f"{name}_compressed", quantized(config, True)) for name, config in FORMATS.items()),
    Case("smoothquant", quantized(mtq.INT8_SMOOTHQUANT_CFG)),
    Case("int8_convnet", quantized(mtq.INT8_DEFAULT_CFG), CONVNET),
    Case("int8_lstm", quantized(mtq.INT8_DEFAULT_CFG), LSTM),
    Case("fp8_moe", quantized(mtq.FP8_DEFAULT_CFG), MOE),
    Case("int8_gpt2", quantized(mtq.INT8_DEFAULT_CFG), GPT2),
    Case("int4_awq_gpt2_compressed", quantized(mtq.INT4_AWQ_CFG, True), GPT2),
    Case("fp8_t5", quantized(mtq.FP8_DEFAULT_CFG), T5),
    Case("fp8_kv_cache", quantized(KV_CACHE), LLAMA_BF16),
    Case(
        "fp8_kv_cache_gptj",
        quantized(KV_CACHE),
        Architecture(gptj, LLAMA.run, library="transformers"),
    ),
    Case("int4_padded", quantized(PADDED), MLP),
    Case("w4a8_sequential", quantized(mtq.W4A8_AWQ_BETA_CFG), MLP),
    Case("int8_mse", quantized(recipe(mtq.INT8_DEFAULT_CFG, algorithm="mse")), MLP),
    Case("svdquant", quantized(SVD), MLP, float_limit="file"),
    Case("nvfp4_compressed", quantized(NVFP4, True), MLP),
    Case("edited", edited, MLP),
    Case("dispatched", dispatched, GPT2),
]
