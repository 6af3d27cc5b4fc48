import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from hqq.models.hf.base import AutoHQQHFModel
from hqq.utils.patching import prepare_for_inference
from torch import nn

from tests.cases import Case
from tests.support.architectures import GPT2, LLAMA_BF16, MLP


def quantized(nbits, del_orig=True, **options):
    def quantize(model, run):
        config = BaseQuantizeConfig(nbits=nbits, **options)
        for path, module in list(model.named_modules()):
            if type(module) is nn.Linear and path != "lm_head":
                layer = HQQLinear(module, config, del_orig, module.weight.dtype, device="cpu")
                model.set_submodule(path, layer)
        return model

    return quantize


def in_place_of_conv1d(model, run):
    mlp, config = model.transformer.h[0].mlp, BaseQuantizeConfig(nbits=4)
    weight = mlp.c_fc.weight.detach().T
    mlp.c_fc = HQQLinear.from_weights(weight, mlp.c_fc.bias, config, weight.dtype, "cpu")
    return model


def whole_model(model, run):
    AutoHQQHFModel.quantize_model(model, BaseQuantizeConfig(nbits=4), torch.bfloat16, "cpu")
    return model


def for_inference(model, run):
    prepare_for_inference(whole_model(model, run))
    return model


def float_weights(model):
    modules = model.named_modules()
    return {f"{name}.weight": m.dequantize() for name, m in modules if isinstance(m, HQQLinear)}


CASES = [
    Case("4bit", quantized(4)),
    Case("3bit", quantized(3)),
    Case("3bit_axis0", quantized(3, axis=0), MLP),
    Case("8bit_per_channel", quantized(8, group_size=None), MLP),
    Case("2bit_viewed_as_float", quantized(2, view_as_float=True), MLP),
    Case("1bit_keeping_the_original", quantized(1, del_orig=False), MLP),
    Case("4bit_gpt2", in_place_of_conv1d, GPT2, turned=("c_fc.weight",)),
    Case("prepared_for_inference", for_inference, LLAMA_BF16),
]
