import json
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkeep as qk
from tests.writers.models import ARCHITECTURES, gap, language_model, tokenizer
from tests.writers.readers import in_mlx

IDS = torch.arange(3, 43)[None]


def gap_from(model):
    logits = numpy.array(in_mlx("mlx")(mx.array(IDS.numpy())))
    return gap(torch.tensor(logits[0]), qk.dequantize(model).float()(IDS).logits[0].detach())


def convert(model, **options):
    qk.save(model, "source", tokenizer=tokenizer())
    return qk.convert("source", "mlx", to="mlx", **options)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_has_the_logits_of_transformers(name):
    window = {"sliding_window": 512} if name in ("mistral", "gemma2") else {}
    model = qk.quantize(language_model(name, **window), "int4", group_size=32)
    assert not convert(model).errors
    assert qk.check("mlx").runtimes.keys() == {"mlx"}
    assert gap_from(model) < 0.01


def test_layers_keep_settings_of_their_own_and_the_folder_generates():
    model = qk.quantize(language_model("qwen3"), "int8", exclude="*.mlp", include_head=True)
    qk.quantize(model.model.layers[0].mlp, "mxfp4")
    convert(model)
    settings = json.loads(Path("mlx/config.json").read_text())["quantization"]
    assert settings["bits"] == 8
    assert settings["model.layers.0.mlp.up_proj"]["mode"] == "mxfp4"
    loaded, words = mlx_lm.load("mlx")
    assert mlx_lm.generate(loaded, words, "the object", max_tokens=2)
    assert gap_from(model) < 0.01


def test_its_own_folder_keeps_its_tensors():
    convert(language_model("qwen3_moe"))
    mlx_lm.convert("mlx", "theirs", quantize=True, q_group_size=32)
    assert not qk.convert("theirs", "ours", to="mlx").errors
    theirs, ours = (mx.load(f"{name}/model.safetensors") for name in ("theirs", "ours"))
    assert [key for key in theirs if not mx.array_equal(theirs[key], ours[key])] == []


def test_a_float_mixture_loads_in_transformers_too():
    convert(model := language_model("qwen3_moe", torch.float32))
    assert gap_from(model) < 1e-4
    again = AutoModelForCausalLM.from_pretrained("mlx", attn_implementation="eager")
    assert torch.equal(again(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_window_that_it_would_ignore_needs_consent(name):
    model = language_model(name, torch.float32, sliding_window=8)
    with pytest.raises(qk.UnsupportedError, match="ignores this model's sliding window"):
        convert(model)
    assert "window" in convert(model, allow_lossy=True).losses["config.json"]
    assert gap_from(model) > 0.08


YARN = ARCHITECTURES["qwen2"][1]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", YARN, "yarn rope scaling"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3", {"attention_bias": True}, "attention biases"),
    ],
)
def test_what_it_would_compute_otherwise_is_refused(name, changes, cause):
    with pytest.raises(qk.UnsupportedError, match=cause):
        convert(language_model(name, **changes), allow_lossy=True)
    assert not Path("mlx").exists()


def test_check_knows_that_it_misreads_the_rope_of_transformers():
    model = language_model("llama", torch.float32)
    model.save_pretrained("mlx")
    assert "mlx" not in qk.check("mlx").runtimes
    (objection,) = qk.check("mlx", runtime="mlx").objections
    assert objection.silent
    assert gap_from(model) > 0.08
