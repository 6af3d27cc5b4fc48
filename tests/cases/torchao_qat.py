import torch
from torch import nn
from torchao.prototype.qat import MXFakeQuantizeConfig
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Int4WeightOnlyConfig,
    Int8DynamicActivationIntxWeightConfig,
    PerGroup,
    qat,
    quantize_,
)
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from tests.architectures import LLAMA_BF16, MLP, features
from tests.cases import Case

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


CASES = [
    Case("dynamic", dynamic),
    Case("static", static),
    Case("partly_disabled", partly_disabled, MLP),
    Case("range_learning", range_learning(symmetric=True), MLP),
    Case("range_learning_asymmetric", range_learning(symmetric=False), MLP),
    Case("embedding", with_embedding),
    Case("base_config", prepared(BASE), MLP),
    Case("base_config_float8", prepared(Float8DynamicActivationFloat8WeightConfig()), MLP),
    Case("base_config_int4", prepared(Int4WeightOnlyConfig(group_size=32)), LLAMA_BF16),
    Case("mx", both(MXFakeQuantizeConfig()), MLP),
    Case("two_step", two_step(convert=False)),
    Case("two_step_converted", two_step(convert=True)),
]
