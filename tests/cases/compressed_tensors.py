import copy
from dataclasses import replace

import torch
from accelerate.hooks import remove_hook_from_module
from compressed_tensors import compressors
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationStatus,
    apply_quantization_config,
    disable_quantization,
    utils,
)
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    generate_gparam,
)

from tests.cases import Case
from tests.support.architectures import LLAMA, LLAMA_BF16, MLP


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
        if args.block_structure:
            tall, wide = args.block_structure
            padded = utils.maybe_pad_tensor_for_block_quant(weight, (tall, wide))
            weight = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall)).transpose(1, 2)
        groups = weight.reshape(*module.weight_scale.shape, -1)
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args, **options)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero_point)
    module.quantization_status = QuantizationStatus.FROZEN


def frozen(preset, targets=("Linear",), **options):
    def quantize(model, run):
        groups = {preset: list(targets)}
        config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **options)
        apply_quantization_config(model, config)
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


def in_activation_order(compress):
    def quantize(model, run):
        args = QuantizationArgs(num_bits=4, group_size=16, actorder="group")
        scheme = {"targets": ["Linear"], "weights": args}
        config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        apply_quantization_config(model, config)
        for module in model.modules():
            if hasattr(module, "quantization_scheme"):
                calibrate(module)
                module.weight_g_idx.data.copy_(torch.randperm(module.in_features) // 16)
        if compress:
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


def float_weight(module):
    status, args = module.quantization_status, module.quantization_scheme.weights
    if status == QuantizationStatus.COMPRESSED:
        module = copy.deepcopy(module)
        compressors.decompress_module(module)
    elif getattr(module, "quantization_enabled", True):
        return forward_quantize(module, module.weight.detach(), "weight", args)
    return module.weight.detach()


def float_weights(model):
    return {
        f"{path}.weight": float_weight(module)
        for path, module in model.named_modules()
        if "quantization_scheme" in vars(module) and module.quantization_scheme.weights
    }


PRESETS = ["W4A16", "W8A8", "FP8"]

CASES = [
    *(Case(f"{name.lower()}_frozen", frozen(name), weight_only="A16" in name) for name in PRESETS),
    *(
        Case(
            f"{name.lower()}_compressed",
            compressed(name),
            unhooked(LLAMA),
            weight_only="A16" in name,
        )
        for name in PRESETS
    ),
    Case("w4a16_after_a_forward", decompressed),
    Case("w4a16_asymmetric", compressed("W4A16_ASYM"), unhooked(MLP)),
    Case("w8a8_disabled", disabled, MLP),
    Case("nvfp4_compressed", compressed("NVFP4A16"), unhooked(LLAMA_BF16)),
    Case("mxfp4_compressed", compressed("MXFP4A16"), unhooked(LLAMA_BF16)),
    Case("fp8_block_compressed", compressed("FP8_BLOCK"), unhooked(MLP), weight_only=False),
    Case(
        "embedding_and_kv_cache",
        compressed("W8A16", targets=["Embedding"], kv_cache_scheme=QuantizationArgs(type="float")),
        unhooked(LLAMA_BF16),
    ),
]

OLDER = [
    Case("ordered_frozen", in_activation_order(False), MLP),
    Case("ordered_compressed", in_activation_order(True), unhooked(MLP)),
]
