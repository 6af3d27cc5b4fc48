"""One small Llama in each scheme, saved as its own tool would, with that tool's float weights."""

import shutil
from functools import partial

import gguf
import torch
from safetensors.torch import load_file

import quantkeep as qk
from tests.formats import gptq_support
from tests.support import digest
from tests.support.texts import tokenizer
from tests.writers.models import language_model

SIZES = {"num_hidden_layers": 1, "vocab_size": 64, "mlp_bias": False, "attention_bias": False}


def _linears(model, kind=torch.nn.Linear):
    named = model.model.named_modules(prefix="model")
    return {f"{path}.weight": layer for path, layer in named if isinstance(layer, kind)}


def _saved(model, weights):
    qk.save(model, "source", tokenizer=tokenizer())
    return weights


def builtin(scheme, dtype=torch.bfloat16, **options):
    model = qk.quantize(language_model("llama", dtype, **SIZES), scheme, **options)
    return _saved(model, {key: x.weight.dequantize() for key, x in _linears(model).items()})


def ggml(scheme):
    """Trained, and never frozen. The expected weights are llama.cpp's own rounding."""
    model, kind = language_model("llama", **SIZES), gguf.GGMLQuantizationType[scheme.upper()]
    floats = {key: x.weight.detach().float().numpy() for key, x in _linears(model).items()}
    rounded = {key: gguf.dequantize(gguf.quantize(x, kind), kind) for key, x in floats.items()}
    weights = {key: torch.from_numpy(x).bfloat16() for key, x in rounded.items()}
    return _saved(qk.fake_quantize(model, scheme), weights)


def torchao(bits):
    from torchao import quantization as ao

    model = language_model("llama", **SIZES)
    grouped = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model.model, grouped if bits == 4 else ao.Int8WeightOnlyConfig())
    return _saved(model, {k: x.weight.dequantize().bfloat16() for k, x in _linears(model).items()})


def bitsandbytes(kind):
    from bitsandbytes import functional
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    language_model("llama", **SIZES).save_pretrained("float")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**{"load_in_8bit": True} if kind == "int8" else four)
    model = AutoModelForCausalLM.from_pretrained("float", quantization_config=config)
    model.save_pretrained("source")
    tokenizer().save_pretrained("source")
    layers = _linears(model).items()
    return {key: bitsandbytes_weight(functional, x.weight).bfloat16() for key, x in layers}


def bitsandbytes_weight(functional, weight):
    if weight.dtype == torch.int8:
        return functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return functional.dequantize_4bit(weight.data, weight.quant_state)


def quanto():
    from optimum import quanto

    model = language_model("llama", **SIZES | {"hidden_size": 96, "intermediate_size": 96 * 2})
    quanto.quantize(model, weights=quanto.qint4, exclude="lm_head")
    quanto.freeze(model)
    return _saved(model, {key: x.weight.dequantize() for key, x in _linears(model).items()})


def hqq():
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    model = language_model("llama", **SIZES)
    for key, layer in _linears(model).items():
        packed = HQQLinear(layer, BaseQuantizeConfig(4, 64), True, torch.bfloat16, "cpu")
        model.set_submodule(key.removesuffix(".weight"), packed)
    return _saved(model, {key: x.dequantize() for key, x in _linears(model, HQQLinear).items()})


def fixture(name):
    """Our decoder's weights stand for GPTQModel's, once they have its digests."""
    shutil.copytree(gptq_support.FIXTURES / name, "source")
    tokenizer(text="ab", size=8).save_pretrained("source")
    qk.convert("source", "float", to="float")
    floats, expected = load_file("float/model.safetensors"), gptq_support.expected(name)
    assert {key: digest(floats[key]) for key in expected} == expected
    return {key: floats[key] for key in expected}


SOURCES = {
    "Built-in `q4_0`": partial(ggml, "q4_0"),
    "Built-in `q8_0`": partial(ggml, "q8_0"),
    "Built-in `int4`, with zero points": partial(builtin, "int4"),
    "The same of a float32 model": partial(builtin, "int4", torch.float32),
    "Built-in `nf4`": partial(builtin, "nf4"),
    "Built-in `fp8`": partial(builtin, "fp8"),
    "Built-in `mxfp4`": partial(builtin, "mxfp4"),
    "Built-in `nvfp4`": partial(builtin, "nvfp4"),
    "torchao int4, symmetric, groups of 32": partial(torchao, 4),
    "torchao int8 by row": partial(torchao, 8),
    "GPTQ, symmetric": partial(fixture, "gptq/llama"),
    "GPTQ, activation order, mixed widths": partial(fixture, "gptq/ordered_v2"),
    "AWQ": partial(fixture, "awq/llama"),
    "bitsandbytes NF4": partial(bitsandbytes, "nf4"),
    "bitsandbytes FP4": partial(bitsandbytes, "fp4"),
    "bitsandbytes int8": partial(bitsandbytes, "int8"),
    "quanto int4": quanto,
    "HQQ 4-bit": hqq,
}
