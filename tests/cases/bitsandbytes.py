from functools import partial

import bitsandbytes as bnb
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.architectures import GPT2, LLAMA_BF16, MLP, T5
from tests.cases import Case

NF4 = partial(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=False)
FP4 = partial(bnb.nn.Linear4bit, quant_type="fp4", compress_statistics=False)
INT8 = partial(bnb.nn.Linear8bitLt, has_fp16_weights=False, threshold=6.0)


def filled(new, weight, bias=None):
    """Moving a layer to a device is what quantizes it."""
    new.weight.data = weight.detach().clone()
    if bias is not None:
        new.bias = bias
    return new.to("cpu").eval()


def quantized(linear, embedding=None, *, used=False):
    def quantize(model, run):
        for name, old in list(model.named_modules()):
            # T5 casts its activations to the dtype of wo's weight, so that one must stay float.
            if isinstance(old, nn.Linear | Conv1D) and not name.endswith(("lm_head", ".wo")):
                weight = old.weight.T if isinstance(old, Conv1D) else old.weight
                new = linear(weight.shape[1], weight.shape[0], old.bias is not None)
                model.set_submodule(name, filled(new, weight, old.bias))
            elif embedding and isinstance(old, nn.Embedding):
                model.set_submodule(name, filled(embedding(*old.weight.shape), old.weight))
        if used:
            with torch.no_grad():
                run(model)
        return model

    return quantize


def float_weights(*arguments):
    """Its gradient has no CPU kernel."""
    return bnb.nn.Linear8bitLt(*arguments, has_fp16_weights=True).requires_grad_(False)


CASES = [
    Case("nf4", quantized(NF4)),
    Case("fp4", quantized(FP4)),
    Case("nf4_double", quantized(bnb.nn.LinearNF4)),
    Case("int8", quantized(INT8)),
    Case("int8_used", quantized(INT8, used=True)),
    Case("int8_float_weights", quantized(float_weights, used=True), MLP),
    Case("nf4_bf16_storage", quantized(partial(NF4, quant_storage=torch.bfloat16)), LLAMA_BF16),
    Case("fp4_bf16_compute", quantized(partial(FP4, compute_dtype=torch.bfloat16)), MLP),
    Case("nf4_gpt2", quantized(NF4, bnb.nn.EmbeddingNF4), GPT2),
    Case("int8_gpt2", quantized(INT8, bnb.nn.Embedding8bit), GPT2),
    Case("fp4_t5", quantized(bnb.nn.LinearFP4), T5),
    Case("stable_embedding", quantized(NF4, bnb.nn.StableEmbedding)),
]
