"""It pins older libraries than the project does, so these run over those."""

import tempfile

import datasets
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SmoothQuantModifier, SpinQuantModifier

from tests.cases import Case, auto_round, compressed_tensors
from tests.support.architectures import LLAMA, LLAMA4, LLAMA_BF16, LLAVA, MIXTRAL, tokens
from tests.support.texts import tokenizer

LINEARS = {"targets": "Linear", "ignore": ["lm_head", "re:.*router"]}


def by_oneshot(*modifiers, saved=False):
    """Each modifier is a function that makes one, since they can be used only once."""

    def quantize(model, run):
        rows = {
            "input_ids": tokens().tolist(),
            "attention_mask": torch.ones_like(tokens()).tolist(),
        }
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)  # The library reads it again from where it was.
            model.config.name_or_path = model.name_or_path = folder
            model = oneshot(
                model=model,
                recipe=[make() for make in modifiers],
                dataset=datasets.Dataset.from_dict(rows),
                processor=tokenizer(),
                num_calibration_samples=2,
                shuffle_calibration_samples=False,
                max_seq_length=16,
            )
            if saved:
                model.save_pretrained(f"{folder}/saved")
        model.config.name_or_path = model.name_or_path = ""
        return model

    return quantize


def rounded(scheme, **options):
    return lambda: QuantizationModifier(scheme=scheme, **LINEARS, **options)


def gptq(scheme):
    return lambda: GPTQModifier(scheme=scheme, **LINEARS)


def tuned():
    return AutoRoundModifier(
        scheme="W4A16", iters=1, batch_size=1, enable_torch_compile=False, **LINEARS
    )


def attention():
    inputs = QuantizationArgs(type="float")
    scheme = QuantizationScheme(targets=["LlamaAttention"], input_activations=inputs)
    return QuantizationModifier(config_groups={"attention": scheme})


def beside_a_tower():
    ignore = ["lm_head", "re:.*vision_tower.*", "re:.*projector.*"]
    cache = {"type": "float"}
    return QuantizationModifier(
        scheme="FP8", targets="Linear", ignore=ignore, kv_cache_scheme=cache
    )


def spin(*rotations):
    return lambda: SpinQuantModifier(rotations=list(rotations), transform_type="hadamard")


def quip():
    return QuIPModifier(rotations=["v", "u"], transform_type="random-matrix", ignore=["lm_head"])


float_weights = compressed_tensors.float_weights

# Its save_pretrained compresses the model in place, and writes the library's own layout.
OWN = {"quantized": False}
INPUTS = {"weight_only": False, **OWN}
COMPRESSED = compressed_tensors.unhooked
STACKS = auto_round.STACKS | INPUTS

CASES = [
    Case("w4a16", by_oneshot(rounded("W4A16")), **OWN),
    Case("w8a8", by_oneshot(rounded("W8A8")), **INPUTS),
    Case("fp8_kv_cache", by_oneshot(rounded("FP8", kv_cache_scheme={"type": "float"})), **INPUTS),
    Case("fp8_block", by_oneshot(rounded("FP8_BLOCK")), **INPUTS),
    Case("nvfp4", by_oneshot(rounded("NVFP4")), LLAMA_BF16, **INPUTS),
    Case("gptq", by_oneshot(gptq("W4A16")), **OWN),
    Case("gptq_saved", by_oneshot(gptq("W4A16_ASYM"), saved=True), COMPRESSED(LLAMA), **OWN),
    Case("smoothquant", by_oneshot(SmoothQuantModifier, gptq("W8A8")), **INPUTS),
    Case("auto_round", by_oneshot(tuned), LLAMA_BF16, **OWN),
    Case("attention", by_oneshot(attention), **INPUTS),
    Case("rotations_fused", by_oneshot(spin("R1", "R2"), rounded("W4A16")), **OWN),
    Case(
        "rotations_online",
        by_oneshot(spin("R1", "R2", "R3", "R4"), rounded("W4A16")),
        float_limit="all",
        **OWN,
    ),
    Case(
        "quip_saved",
        by_oneshot(quip, rounded("W8A16"), saved=True),
        COMPRESSED(LLAMA),
        float_limit="all",
        **OWN,
    ),
    Case("experts", by_oneshot(rounded("FP8_DYNAMIC")), MIXTRAL, **STACKS),
    Case("experts_llama4", by_oneshot(rounded("W4A16")), LLAMA4, **STACKS),
    Case("vision_language", by_oneshot(beside_a_tower), LLAVA, **INPUTS),
    Case("experts_saved", by_oneshot(rounded("W4A16"), saved=True), COMPRESSED(MIXTRAL), **STACKS),
]
