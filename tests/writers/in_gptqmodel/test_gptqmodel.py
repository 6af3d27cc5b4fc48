"""GPTQ and AWQ exports, loaded by transformers into GPTQModel's layers."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AwqConfig, GPT2Config, GPTQConfig

import quantkeep as qk
from tests.writers import readers
from tests.writers.models import gap, language_model, tokenizer
from tests.writers.sources import SOURCES

IDS = torch.arange(3, 43)[None]


def loaded(folder):
    """Its other backends repack the weights, and round as they do."""
    config = (
        AwqConfig(backend="torch_awq") if folder.endswith("awq") else GPTQConfig(4, backend="torch")
    )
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


def by_its_own_loader(folder):
    from gptqmodel import GPTQModel

    backend = "torch_awq" if folder.endswith("awq") else "torch"
    return GPTQModel.load(folder, backend=backend, device="cpu", dtype=torch.float16)


def gap_from(served, model):
    return gap(served(IDS).logits[0], qk.dequantize(model).float()(IDS).logits[0])


def test_who_loads_experts():
    """GPTQModel's own loader changes transformers' classes for good, so this comes before it."""
    models = {name: qk.quantize(language_model(name), "q4_0") for name in ("qwen3_moe", "mixtral")}
    for name, target in product(models, ("awq", "gptq")):
        qk.save(models[name], "source", tokenizer=tokenizer())
        with pytest.raises(qk.UnsupportedError, match=r"In transformers.*right in vllm"):
            qk.convert("source", folder := f"{name}/{target}", to=target)
        qk.convert("source", folder, to=target, runtime="vllm")
        found = {x.runtime: x.silent for x in qk.check(folder).objections}
        assert found == {"transformers": True} | (
            {"gptqmodel": target == "awq"} if name == "mixtral" else {}
        )
        with pytest.raises(AssertionError, match="missing_keys"):
            loaded(folder)
    for target in ("awq", "gptq"):
        assert gap_from(by_its_own_loader(f"qwen3_moe/{target}"), models["qwen3_moe"]) < 0.02
    assert not gap_from(by_its_own_loader("mixtral/awq"), models["mixtral"]) < 0.08
    with pytest.raises(ValueError, match="Missing required"):
        by_its_own_loader("mixtral/gptq")


@pytest.mark.parametrize("target", ["awq", "gptq"])
@pytest.mark.parametrize(
    ("name", "exclude"),
    [("llama", None), ("qwen3", "*.down_proj"), ("llama-tied", "model.layers.1.mlp")],
)
def test_a_model_computes_what_its_source_does(target, name, exclude):
    model = qk.quantize(language_model(name), "int4", group_size=32, exclude=exclude)
    qk.save(model, "source", tokenizer=tokenizer())
    assert not qk.convert("source", target, to=target, runtime="transformers").errors
    assert gap_from(loaded(target), model) < 0.02
    assert gap_from(by_its_own_loader(target), model) < 0.02


@pytest.mark.parametrize(
    ("runtime", "setting"),
    [("transformers", "modules_in_block_to_quantize"), ("gptqmodel", "dynamic")],
)
def test_check_knows_which_list_each_loader_reads(runtime, setting):
    model = qk.quantize(language_model("llama"), "q4_0", exclude="model.layers.1.mlp")
    qk.save(model, "source", tokenizer=tokenizer())
    qk.convert("source", "gptq", to="gptq")
    config = json.loads(Path("gptq/config.json").read_text())
    del config["quantization_config"][setting]
    Path("gptq/config.json").write_text(json.dumps(config))
    (found,) = qk.check("gptq").objections
    assert (found.runtime, len(found.layers)) == (runtime, 3)
    with pytest.raises(AssertionError if found.silent else ValueError, match=r"(?i)missing"):
        (by_its_own_loader if runtime == "gptqmodel" else loaded)("gptq")


def test_gpt2s_layers_are_turned():
    config = GPT2Config(vocab_size=640, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    model = qk.quantize(AutoModelForCausalLM.from_config(config).half().eval(), "q4_0")
    qk.save(model, "source", tokenizer=tokenizer())
    with pytest.warns(qk.QuantkeepWarning, match="Its initializer"):
        qk.convert("source", "gptq", to="gptq")
    with pytest.raises(AttributeError, match="normal_"):
        loaded("gptq")
    assert gap_from(by_its_own_loader("gptq"), model) < 0.01
