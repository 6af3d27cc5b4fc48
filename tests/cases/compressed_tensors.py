from dataclasses import replace

import torch
from accelerate.hooks import remove_hook_from_module
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationStatus,
    apply_quantization_config,
    disable_quantization,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.architectures import LLAMA, LLAMA_BF16, MLP
from tests.cases import Case


def calibrate(module):
    """The library has no observers, so weights get min-max scales and activations fixed ones."""
    for name, parameter in module.named_parameters(recurse=False):
        if name.endswith("_scale"):
            parameter.data.fill_(0.02)
    if args := module.quantization_scheme.weights:
        weight, options = module.weight.detach(), {}
        if hasattr(module, "weight_global_scale"):
            options["global_scale"] = generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data.copy_(options["global_scale"])
        groups = weight.reshape(*module.weight_scale.shape, -1)
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args, **options)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero_point)
    module.quantization_status = QuantizationStatus.FROZEN


def frozen(preset, targets=("Linear",), **options):
    def quantize(model, run):
        groups = {preset: list(targets)}
        config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **options)
        apply_quantization_config(model, config, show_progress=False)
        for module in model.modules():
            if hasattr(module, "quantization_scheme"):
                calibrate(module)
        return model

    return quantize


def compressed(preset, **options):
    def quantize(model, run):
        frozen(preset, **options)(model, run)
        ModelCompressor.from_pretrained_model(model).compress_model(model)
        return model

    return quantize


def decompressed(model, run):
    with torch.no_grad():
        run(compressed("W4A16")(model, run))
    return model


def disabled(model, run):
    return frozen("W8A8")(model, run).apply(disable_quantization)


def unhooked(architecture):
    """Decompressing removes accelerate's hooks, which breaks the root's in mid-call."""
    return replace(architecture, run=lambda model: architecture.run(remove_hook_from_module(model)))


PRESETS = ["W4A16", "W8A8", "FP8"]

CASES = [
    *(Case(f"{name.lower()}_frozen", frozen(name)) for name in PRESETS),
    *(Case(f"{name.lower()}_compressed", compressed(name), unhooked(LLAMA)) for name in PRESETS),
    Case("w4a16_after_a_forward", decompressed),
    Case("w4a16_asymmetric", compressed("W4A16_ASYM"), unhooked(MLP)),
    Case("w8a8_disabled", disabled, MLP),
    Case("nvfp4_compressed", compressed("NVFP4A16"), unhooked(LLAMA_BF16)),
    Case(
        "embedding_and_kv_cache",
        compressed("W8A16", targets=["Embedding"], kv_cache_scheme=QuantizationArgs(type="float")),
        unhooked(LLAMA_BF16),
    ),
]
