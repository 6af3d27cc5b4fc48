"""GGUF exports in llama.cpp's own programs, which ``make test`` installs from conda-forge."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from transformers import AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

import quantkeep as qk
from tests.support import ROOT, run_python
from tests.writers.models import (
    ARCHITECTURES,
    BYTE_LEVEL,
    MIXED,
    PROSE,
    SENTENCEPIECE,
    gap,
    language_model,
    tokenizer,
)

PROGRAMS = Path(sys.prefix, "llama.cpp", "bin")
CONTEXT = 64
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(program, *arguments, text=""):
    command = [PROGRAMS / f"llama-{program}", "-m", "model.gguf", *map(str, arguments)]
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout.decode(errors="replace")


def tokens(text):
    return json.loads(
        run("tokenize", "--stdin", "--ids", "--no-escape", "--log-disable", text=text)
    )


def gap_from(model):
    """Its file has 20 bytes, the ids, and for each later position a step, a floor and counts."""
    Path("text").write_text(PROSE)
    sizes = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-t", 1, "--no-warmup")
    run("perplexity", "-f", "text", *sizes, "--kl-divergence-base", "logits")
    data = Path("logits").read_bytes()
    (size,) = struct.unpack_from("<i", data, 12)
    ids = torch.tensor(struct.unpack_from(f"<{CONTEXT}i", data, 20))
    ids[0] = tokenizer().bos_token_id
    rows = numpy.frombuffer(data, "u2", offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    step, floor = rows[:, :4].copy().view("f4").T[..., None]
    with torch.no_grad():
        expected = model(ids[None]).logits[0, CONTEXT // 2 : -1]
    return gap(torch.tensor(rows[:, 4 : 4 + size] * step + floor), expected)


def convert(model, kind="gpt-2", **options):
    qk.save(model, "source", tokenizer=tokenizer(kind))
    return qk.convert("source", "model.gguf", **options)


def types():
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_has_the_logits_of_transformers(name):
    model = qk.quantize(language_model(name), "q4_0")
    assert not convert(model).errors
    assert "Q4_0" in types()
    assert qk.check("model.gguf", runtime="llama.cpp").objections == ()
    assert gap_from(qk.dequantize(model).float()) < 0.03


@pytest.mark.parametrize(
    ("name", "scheme", "dtype", "kind"),
    [
        ("llama", None, torch.float32, "F32"),
        ("qwen2_moe", None, torch.float16, "F16"),
        ("llama", "int4", torch.bfloat16, "Q4_1"),
        ("llama", "int4", torch.float16, "Q5_0"),
        ("gemma3", "int8", torch.bfloat16, "Q8_0"),
        ("mixtral", "mxfp4", torch.bfloat16, "MXFP4"),
        ("llama3", "nvfp4", torch.bfloat16, "NVFP4"),
        ("mixtral", "nvfp4", torch.bfloat16, "NVFP4"),
        ("qwen3", "nvfp4", torch.bfloat16, "NVFP4"),
        ("qwen3_moe", "nvfp4", torch.bfloat16, "NVFP4"),
    ],
)
def test_each_type_runs(name, scheme, dtype, kind):
    model = language_model(name, dtype)
    assert not convert(qk.quantize(model, scheme) if scheme else model).losses
    assert kind in types()
    assert gap_from(qk.dequantize(model).float()) < (0.03 if scheme else 0.003)


def test_a_bias_is_never_under_a_second_scale():
    model = qk.quantize(language_model("llama"), "nvfp4")
    assert {key.split(".")[3] for key in convert(model, allow_lossy=True).losses} == {"mlp"}
    assert types() >= {"NVFP4", "Q8_0"}
    assert gap_from(qk.dequantize(model).float()) < 0.03


def test_yarn_keeps_an_attention_factor_of_its_own():
    rope = ARCHITECTURES["qwen2"][1]["rope_parameters"] | {"attention_factor": 1.6}
    convert(model := language_model("qwen2", torch.float32, rope_parameters=rope))
    assert gap_from(model) < 0.003


def test_the_judge_sees_a_wrong_setting():
    convert(language_model("llama", torch.float32))
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    assert gap_from(language_model("llama", torch.float32, rope_parameters=rope)) > 0.08


def test_gemma_3_leaves_its_tower_behind_only_if_allowed():
    text = language_model("gemma3", torch.float32)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
    tower = sizes | {"num_attention_heads": 2, "patch_size": 16}
    config = Gemma3Config(
        text_config=text.config.to_dict(), vision_config=tower, mm_tokens_per_image=4
    )
    model = Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    with pytest.raises(qk.UnsupportedError, match=r"vision_tower.*only the language model"):
        convert(model)
    convert(model, allow_lossy=True)
    assert gap_from(text) < 0.003


@pytest.mark.parametrize("kind", [*BYTE_LEVEL, *SENTENCEPIECE])
def test_text_gets_the_tokens_of_the_source(kind):
    convert(language_model("llama", num_hidden_layers=1), kind)
    assert tokens(MIXED + PROSE) == tokenizer(kind)(MIXED + PROSE)["input_ids"]


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_published_tokenizer_by_its_hub_id(name):
    qk.save(language_model("llama", vocab_size=50304, num_hidden_layers=1), "source")
    qk.convert("source", "model.gguf", tokenizer=name)
    text = f"{MIXED}<|im_start|>{PROSE}<|endoftext|>"
    assert tokens(text) == AutoTokenizer.from_pretrained(name)(text)["input_ids"]


def test_the_example_trains_exports_and_chats():
    """One step stands for the example's twenty."""
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    output = run_python(ROOT / "examples" / "llama_cpp.py", 1, PATH=path)
    assert "210 of 210 weights are the trained ones" in output
    assert "Paris" in output
