import torch
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.qat import MXFakeQuantizeConfig, MXFakeQuantizedLinear
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Int4WeightOnlyConfig,
    Int8DynamicActivationIntxWeightConfig,
    PerGroup,
    qat,
    quantize_,
)
from torchao.quantization.linear_quant_modules import Int8DynActInt4WeightLinear
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from torchao.quantization.qat.embedding import Int4WeightOnlyEmbedding
from torchao.quantization.quant_primitives import dequantize_affine

from tests.cases import Case
from tests.support.architectures import LLAMA_BF16, MLP, features

BASE = Int8DynamicActivationIntxWeightConfig(
    weight_dtype=torch.int4, weight_granularity=PerGroup(32)
)


def int4(**options):
    return IntxFakeQuantizeConfig(torch.int4, group_size=32, **options)


def prepared(base=None, **configs):
    def quantize(model, run):
        quantize_(model, QATConfig(base, **configs, step="prepare"))
        run(model)
        return model

    return quantize


def dynamic(model, run):
    activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    return prepared(activation_config=activations, weight_config=int4())(model, run)


def static(model, run):
    """The weights move on after the scales are fixed, so scales computed afresh would differ."""
    prepared(weight_config=int4(is_dynamic=False))(model, run)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    return model


def partly_disabled(model, run):
    dynamic(model, run)
    model[0].weight_fake_quantizer.enabled = False
    model[3].activation_fake_quantizer.enabled = False
    return model


def range_learning(symmetric):
    def quantize(model, run):
        config = int4(
            is_dynamic=False,
            range_learning=True,
            is_symmetric=symmetric,
            zero_point_precision=torch.float32,
        )
        quantize_(model, QATConfig(weight_config=config, step="prepare"))
        qat.initialize_fake_quantizers(model, (features(),))
        with torch.no_grad():
            model[0].weight_fake_quantizer.scale.mul_(1.25)
        return model

    return quantize


def with_embedding(model, run):
    config = QATConfig(weight_config=int4(), step="prepare")
    quantize_(model, config, lambda module, name: isinstance(module, nn.Embedding | nn.Linear))
    return model


def two_step(convert):
    def quantize(model, run):
        quantizer = qat.ComposableQATQuantizer(
            [
                qat.Int8DynActInt4WeightQATQuantizer(groupsize=32),
                qat.Int4WeightOnlyEmbeddingQATQuantizer(group_size=32),
            ]
        )
        model = quantizer.prepare(model)
        return quantizer.convert(model) if convert else model

    return quantize


def both(config):
    return prepared(activation_config=config, weight_config=config)


def float_weights(model):
    found = {}
    for path, module in model.named_modules():
        if getattr(module, "weight_fake_quantizer", None) is not None:
            values = module.weight_fake_quantizer(module.weight)
        elif isinstance(module, MXFakeQuantizedLinear):
            config = module.weight_config
            packed = MXTensor.to_mx(
                module.weight, config.dtype, config.block_size, config.scaling_mode
            )
            values = packed.dequantize(module.weight.dtype)
        elif isinstance(module, Int4WeightOnlyEmbedding):
            values = module(torch.arange(module.num_embeddings))
        elif isinstance(module, Int8DynActInt4WeightLinear):
            grids = (1, module.groupsize), module.scales, module.zeros
            values = dequantize_affine(
                module.weight, *grids, torch.int8, output_dtype=module.precision
            )
        else:
            continue
        found[f"{path}.weight"] = values
    return found


CASES = [
    Case("dynamic", dynamic, weight_only=False),
    Case("static", static),
    Case("partly_disabled", partly_disabled, MLP, weight_only=False),
    Case("range_learning", range_learning(symmetric=True), MLP),
    Case("range_learning_asymmetric", range_learning(symmetric=False), MLP),
    Case("embedding", with_embedding),
    Case("base_config", prepared(BASE), MLP, weight_only=False),
    Case(
        "base_config_float8",
        prepared(Float8DynamicActivationFloat8WeightConfig()),
        MLP,
        weight_only=False,
    ),
    Case("base_config_int4", prepared(Int4WeightOnlyConfig(group_size=32)), LLAMA_BF16),
    Case("mx", both(MXFakeQuantizeConfig()), MLP, weight_only=False, float_limit="file"),
    Case("two_step", two_step(convert=False), weight_only=False),
    Case("two_step_converted", two_step(convert=True), weight_only=False),
]
