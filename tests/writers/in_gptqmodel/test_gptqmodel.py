"""GPTQ and AWQ exports, loaded by transformers into GPTQModel's layers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AwqConfig, GPT2Config, GPTQConfig

import quantkeep as qk
from tests.writers import readers
from tests.writers.models import gap, language_model
from tests.writers.sources import SOURCES

IDS = torch.arange(3, 43)[None]


def loaded(folder):
    """Its other backends repack the weights, and round as they do."""
    config = AwqConfig(backend="torch_awq") if folder == "awq" else GPTQConfig(4, backend="torch")
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float16, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


def by_gptqmodel(folder, keys):
    model, found = loaded(folder), {}
    for key in keys:
        layer = model.get_submodule(key.removesuffix(".weight"))
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            found[key] = weight_of(layer).T
        else:
            found[key] = layer.weight
    return found


def weight_of(layer):
    if hasattr(layer, "dequantize_weight"):
        return layer.dequantize_weight()
    from gptqmodel.nn_modules.qlinear.torch_awq import dequantize_gemm

    return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, layer.bits, layer.group_size)


@pytest.mark.parametrize("title", SOURCES)
def test_gptqmodel_returns_what_the_manual_says(title):
    found = readers.verdicts(title, dict.fromkeys(("awq", "gptq"), by_gptqmodel))
    assert found.items() <= readers.documented(title).items()


@pytest.mark.parametrize("target", ["awq", "gptq"])
@pytest.mark.parametrize(
    ("name", "exclude"),
    [
        ("llama", None),
        ("qwen3", "*.down_proj"),
        ("llama-tied", "model.layers.1.mlp"),
        ("qwen3_moe", None),
    ],
)
def test_a_model_computes_what_its_source_does(target, name, exclude):
    model = qk.quantize(language_model(name), "int4", group_size=32, exclude=exclude)
    qk.save(model, "source")
    assert not qk.convert("source", target, to=target, runtime="transformers").errors
    assert gap(loaded(target)(IDS).logits[0], qk.dequantize(model).float()(IDS).logits[0]) < 0.02


def test_gpt2s_layers_are_turned():
    config = GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    model = qk.quantize(AutoModelForCausalLM.from_config(config).half().eval(), "q4_0")
    qk.save(model, "source")
    qk.convert("source", "gptq", to="gptq")
    assert gap(loaded("gptq")(IDS).logits[0], qk.dequantize(model).float()(IDS).logits[0]) < 0.01
