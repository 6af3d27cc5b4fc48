"""Models as auto-round tunes them, packs them and loads them."""

import gc
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from auto_round import AutoRound
from auto_round.utils.device_manager import CpuARDevice
from transformers import conversion_mapping
from transformers.models.qwen3_moe import modeling_qwen3_moe

from tests.cases import Case
from tests.support.architectures import GPT2, LLAMA_BF16, MIXTRAL, QWEN3_MOE, tokens
from tests.support.texts import tokenizer

# Without native bfloat16 the library would cast each model, and so test something else.
CpuARDevice.supports_bf16 = lambda self: True
gc.freeze()  # It collects after every step, and would go through all that is imported.


@contextmanager
def patches_undone():
    """To load a mixture, the library changes transformers' classes and tables for good."""
    conversion_mapping.get_checkpoint_conversion_mapping("mixtral")  # It builds the tables.
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache)
        )
        for module in (conversion_mapping, modeling_qwen3_moe):
            stack.callback(vars(module).update, dict(vars(module)))
        yield


def tuner(model, scheme, **options):
    """Without ``iters`` it rounds to nearest, which leaves the same kind of model sooner."""
    quick = {} if "iters" in options else {"iters": 0, "disable_opt_rtn": True}
    return AutoRound(
        model,
        tokenizer(),
        scheme=scheme,
        dataset=list(tokens().split(1)),
        nsamples=2,
        seqlen=16,
        batch_size=1,
        device_map="cpu",
        enable_torch_compile=False,
        **quick | options,
    )


def tuned(scheme, **options):
    return lambda model, run: tuner(model, scheme, **options).quantize()[0]


def exported(scheme, form="auto_round", load=False, **options):
    def quantize(model, run):
        (job := tuner(model, scheme, **options)).quantize()
        with tempfile.TemporaryDirectory() as folder:
            model, saved = job.save_quantized(folder, format=form, return_folders=True)
            return type(model).from_pretrained(saved, device_map="cpu") if load else model

    return quantize


def loaded(scheme, form="auto_round", **options):
    return patches_undone()(exported(scheme, form, load=True, **options))


def float_weight(module):
    if hasattr(module, "dequant_weight_online"):
        return module.dequant_weight_online()
    if hasattr(module, "qweight"):
        width = getattr(module, "infeatures", None) or module.in_features
        with mock.patch("torch.matmul", wraps=torch.matmul) as product:
            module(torch.zeros(1, 1, width, dtype=module.scales.dtype))
        return product.call_args.args[1].T
    return module.weight


def float_weights(model):
    return {
        f"{path.removesuffix('.orig_layer')}.weight": float_weight(module).to(torch.bfloat16)
        for path, module in model.named_modules()
        if vars(module).keys() & {"bits", "w_bit"} or hasattr(module, "qdq_input")
    }


def case(name, quantize, architecture=LLAMA_BF16, **options):
    return Case(name, quantize, architecture.to(torch.bfloat16), **options)


OWN = {"quantized": False}
INPUTS = {"weight_only": False}
STACKS = {"float_keys": False, "float_limit": "place"}

CASES = [
    case("tuned", tuned("W4A16", iters=2), **OWN),
    case("tuned_asymmetric", tuned("W3A16", sym=False, group_size=32), **OWN),
    case("tuned_gpt2", tuned("W8A16", group_size=-1), GPT2, **OWN),
    case("tuned_mxfp4", tuned("MXFP4"), **INPUTS),
    case("tuned_nvfp4", tuned("NVFP4"), **INPUTS),
    case("tuned_fp8", tuned("FP8_STATIC"), **INPUTS),
    case("tuned_fp8_block", tuned("FP8_BLOCK"), **INPUTS),
    case("tuned_int8", tuned("INT8"), **INPUTS),
    case("tuned_experts", tuned("W4A16"), MIXTRAL, **STACKS),
    case("packed", exported("W4A16"), **OWN),
    case("packed_asymmetric", exported("W2A16", sym=False), **OWN),
    case("packed_awq", exported("W4A16", "auto_awq", sym=False), **OWN),
    case("loaded", loaded("W3A16")),
    case("loaded_5_bits", loaded("W4A16", bits=5, sym=False), float_limit="file"),
    case("loaded_mxfp4", loaded("MXFP4"), **INPUTS),
    case("loaded_mxfp8", loaded("MXFP8"), **INPUTS),
    case("loaded_nvfp4", loaded("NVFP4"), **INPUTS),
    case("loaded_fp8", loaded("FP8_STATIC"), **INPUTS),
    case("loaded_fake", loaded("MXFP4", "fake"), **INPUTS),
    case("loaded_experts", loaded("W4A16"), MIXTRAL, **STACKS),
    case("loaded_blocks", loaded("W4A16"), QWEN3_MOE, **STACKS),
]
