from functools import partial

import bitsandbytes as bnb
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.cases import Case
from tests.support.architectures import GPT2, LLAMA_BF16, MLP, T5

NF4 = partial(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=False)
FP4 = partial(bnb.nn.Linear4bit, quant_type="fp4", compress_statistics=False)
INT8 = partial(bnb.nn.Linear8bitLt, has_fp16_weights=False, threshold=6.0)
CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def filled(new, weight, bias=None):
    """Moving a layer to a device is what quantizes it."""
    new.weight.data = weight.detach().clone()
    if bias is not None:
        new.bias = bias
    return new.to("cpu").eval()


def quantized(linear, embedding=None, *, used=False, marked=True):
    def quantize(model, run):
        for name, old in list(model.named_modules()):
            # T5 casts its activations to the dtype of wo's weight, so that one must stay float.
            if isinstance(old, nn.Linear | Conv1D) and not name.endswith(("lm_head", ".wo")):
                weight = old.weight.T if isinstance(old, Conv1D) else old.weight
                new = linear(weight.shape[1], weight.shape[0], old.bias is not None)
                if marked and isinstance(old, Conv1D):
                    new.source_cls = Conv1D  # As transformers marks it.
                model.set_submodule(name, filled(new, weight, old.bias))
            elif embedding and isinstance(old, nn.Embedding):
                model.set_submodule(name, filled(embedding(*old.weight.shape), old.weight))
        if used:
            with torch.no_grad():
                run(model)
        return model

    return quantize


def fake_int8(*arguments):
    """Its gradient has no CPU kernel."""
    return bnb.nn.Linear8bitLt(*arguments, has_fp16_weights=True).requires_grad_(False)


def float_weight(module):
    weight, functional = module.weight, bnb.functional
    if isinstance(module, bnb.nn.Embedding8bit):
        return module(torch.arange(module.num_embeddings))
    if isinstance(weight, bnb.nn.Params4bit):
        value = functional.dequantize_4bit(weight.data, weight.quant_state)
        if weight.quant_type == "fp4":  # Its kernels disagree about the sign of the second zero.
            value = value + 0.0
    elif weight.is_floating_point():
        codes, scales, _ = functional.int8_vectorwise_quant(weight.data.half())
        value = functional.int8_vectorwise_dequant(codes, scales)
    else:
        scales = module.state.SCB if weight.SCB is None else weight.SCB
        value = functional.int8_vectorwise_dequant(weight.data, scales)
    return value.T if getattr(module, "source_cls", None) is Conv1D else value


def float_weights(model):
    dtype = next(p.dtype for p in model.parameters() if type(p) is nn.Parameter)
    return {
        f"{name}.weight": float_weight(module).to(dtype)
        for name, module in model.named_modules()
        if isinstance(module._parameters.get("weight"), bnb.nn.Params4bit | bnb.nn.Int8Params)
    }


CASES = [
    Case("nf4", quantized(NF4)),
    Case("fp4", quantized(FP4)),
    Case("nf4_double", quantized(bnb.nn.LinearNF4)),
    Case("int8", quantized(INT8), weight_only=False),
    Case("int8_bf16", quantized(INT8), LLAMA_BF16, weight_only=False),
    Case("int8_used", quantized(INT8, used=True), weight_only=False),
    Case("int8_float_weights", quantized(fake_int8, used=True), MLP, weight_only=False),
    Case("nf4_bf16_storage", quantized(partial(NF4, quant_storage=torch.bfloat16)), LLAMA_BF16),
    Case(
        "fp4_bf16_compute",
        quantized(partial(FP4, compute_dtype=torch.bfloat16)),
        MLP,
        weight_only=False,
    ),
    Case("nf4_gpt2", quantized(NF4, bnb.nn.EmbeddingNF4), GPT2),
    Case("int8_gpt2", quantized(INT8, bnb.nn.Embedding8bit), GPT2, weight_only=False),
    Case("nf4_gpt2_unmarked", quantized(NF4, marked=False), GPT2, turned=CONV1D),
    Case("fp4_t5", quantized(bnb.nn.LinearFP4), T5),
    Case(
        "stable_embedding",
        quantized(NF4, bnb.nn.StableEmbedding),
        float_keys=False,
        float_limit="place",
    ),
]
