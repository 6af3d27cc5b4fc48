"""bitsandbytes, GPTQ and AWQ folders, and ``tokenizer=``."""

import copy
import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    T5Config,
    T5ForConditionalGeneration,
    T5PreTrainedModel,
)

import quantkeep as qk
from tests.support import files_of
from tests.writers.models import MIXED, gap, language_model, tokenizer
from tests.writers.readers import by_gguf

IDS = torch.arange(3, 43)[None]


def gpt2():
    config = GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.usefixtures("without_repacking")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: language_model("llama-tied", torch.float32), {"include_head": True}),
        (lambda: language_model("qwen3", torch.float32), {"exclude": "model.layers.1.mlp"}),
        (lambda: language_model("mixtral", torch.float32), {"exclude": "*.experts"}),
        (gpt2, {}),
    ],
)
def test_plain_transformers_runs_a_bitsandbytes_export(build, options):
    qk.save(model := qk.quantize(build(), "nf4", **options), "source")
    assert not qk.convert("source", "out", to="bitsandbytes").errors
    loaded = AutoModelForCausalLM.from_pretrained("out", attn_implementation="eager")
    assert loaded.is_loaded_in_4bit
    assert gap(loaded(IDS).logits[0], model(IDS).logits[0]) < 1e-4


@pytest.mark.usefixtures("without_repacking")
def test_a_layer_that_transformers_keeps_wide_stays_floats(monkeypatch):
    config = T5Config(vocab_size=64, d_model=64, d_ff=64, d_kv=16, num_heads=4, num_layers=1)
    qk.save(model := qk.quantize(T5ForConditionalGeneration(config).eval(), "nf4"), "source")
    assert not qk.convert("source", "out", to="bitsandbytes").errors
    runs = (T5ForConditionalGeneration.from_pretrained("out"), model)
    assert gap(*(x(IDS, decoder_input_ids=IDS).logits[0] for x in runs)) < 1e-4
    with monkeypatch.context() as patch:
        patch.setattr(T5PreTrainedModel, "_keep_in_fp32_modules", None)
        qk.convert("source", "packed", to="bitsandbytes")
    (objection,) = qk.check("packed", runtime="transformers").objections
    assert (len(objection.layers), objection.silent) == (2, False)
    with pytest.raises(RuntimeError, match="mismatch"):
        T5ForConditionalGeneration.from_pretrained("packed")


def test_bitsandbytes_has_no_layer_for_experts():
    qk.save(model := qk.quantize(language_model("mixtral", torch.float32), "nf4"), "source")
    with pytest.raises(qk.UnsupportedError, match="experts only as stacks"):
        qk.convert("source", "out", to="bitsandbytes")
    assert not qk.convert("source", "out", to="bitsandbytes", allow_lossy=True).errors
    loaded = AutoModelForCausalLM.from_pretrained("out", attn_implementation="eager")
    key = "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(loaded.get_parameter(key), model.get_parameter(key).dequantize())


def test_codes_come_back_through_every_target():
    """Offsets and mirrored groups must turn back into zero points."""
    qk.save(qk.quantize(language_model("llama"), "int4"), "0", tokenizer=tokenizer())
    chain = ["0", "1.gguf", "awq", "mlx", "gptq", "2.gguf"]
    for src, dst in pairwise(chain):
        options = {"to": dst, "runtime": "transformers"} if dst in ("awq", "gptq") else {}
        options = {"to": "mlx"} if dst == "mlx" else options
        assert not qk.convert(src, dst, **options).losses
    keys = qk.convert("0", "1.gguf").converted
    first, last = (by_gguf(name, keys) for name in ("1.gguf", "2.gguf"))
    assert [key for key in keys if first[key].equal(last[key])] == [*keys] != []


def test_servers_rules_apply():
    qk.save(qk.quantize(language_model("llama"), "int4", exclude="*.v_proj"), "source")
    with pytest.warns(qk.QuantkeepWarning, match="sym is False"):
        qk.convert("source", "gptq", to="gptq")
    with pytest.raises(qk.UnsupportedError, match=r"q_proj.*one layer"):
        qk.convert("source", "awq", to="awq", runtime="vllm")


@pytest.mark.parametrize("target", ["awq", "gptq", "bitsandbytes"])
def test_floats_have_no_codes_to_keep(target):
    qk.save(language_model("llama"), "source")
    with pytest.raises(qk.UnsupportedError, match="quantize some first"):
        qk.convert("source", "out", to=target)


@pytest.mark.parametrize("save", [qk.save, lambda *a, **k: qk.save_async(*a, **k).result()])
def test_a_tokenizer_is_committed_with_the_weights(save):
    model = language_model("llama")
    for kind in ("gpt-2", "llama-spm"):
        save(model, "source", tokenizer=tokenizer(kind))
        assert AutoTokenizer.from_pretrained("source")(MIXED) == tokenizer(kind)(MIXED)
    plain = copy.deepcopy(tokenizer())
    plain.chat_template = None
    save(model, "source", tokenizer=plain)
    assert AutoTokenizer.from_pretrained("source").chat_template is None
    Path("source/tokenizer.json").unlink()
    with pytest.raises(qk.CheckpointNotFoundError, match=r"tokenizer\.json"):
        qk.verify("source")
    with pytest.raises(qk.UsageError, match="no place for a tokenizer"):
        save(model, "one.safetensors", tokenizer=tokenizer())
    with pytest.raises(qk.UsageError, match="holds no tokenizer"):
        save(model, "other", tokenizer="source")


def test_a_given_tokenizer_takes_the_place_of_all_the_sources(tmp_path):
    qk.save(language_model("llama"), "source", tokenizer=tokenizer())
    tokenizer("qwen2").save_pretrained("words")
    Path("words/chat_template.jinja").unlink()
    config = Path("words/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"name_or_path": str(tmp_path)}))
    qk.convert("source", "out", to="float", tokenizer="words")
    files = files_of("out")
    assert files["tokenizer.json"] == files_of("words")["tokenizer.json"]
    assert "chat_template.jinja" not in files
    assert str(tmp_path).encode() not in files["tokenizer_config.json"]
