"""The demo, and the real architectures that the small test models stand for."""

import ast
import copy
import re
import runpy

import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.main import main
from tests.support import ROOT, run_python
from tests.support.architectures import LLAMA, images, tokens
from tests.support.texts import tokenizer


def test_the_demo_without_a_hub(tmp_path):
    output = run_python(ROOT / "examples" / "demo.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    for expected in ("out of reach", "identical, bit for bit", "in plain transformers"):
        assert expected in output


def test_fp8_from_calibration_to_plain_transformers():
    output = run_python(ROOT / "examples" / "fp8.py")
    assert "identical after freezing: True" in output
    assert "Thursday" in output


def test_training_on_digits():
    output = run_python(ROOT / "examples" / "digits.py")
    assert "resumed exactly: True" in output
    floats, _, trained = map(float, re.findall(r"([\d.]+)%", output))
    assert min(floats, trained) > 90


def test_qlora_is_killed_and_resumes():
    """The example's own model takes a minute, so this is a small one."""
    LLAMA.build().save_pretrained("base")
    tokenizer().save_pretrained("base")
    output = run_python(ROOT / "examples" / "qlora.py", "base")
    assert "same losses: True" in output
    assert len(set(ast.literal_eval(re.search(r"resumed: +(.*)", output)[1]))) == 4


def test_a_diffusion_lora_from_the_cache_to_comfyui(capsys):
    runpy.run_path(str(ROOT / "examples" / "diffusion.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "cached vae: 32.0 bits" in output
    assert "killed in step 4, with 3 steps saved\nresumed exactly: True" in output
    assert "the keys are diffusers' own again: True" in output
    reported, found = map(float, re.search(r"([\d.]+) reported, ([\d.]+)", output).groups())
    assert 0 < reported == found < 0.02


def test_the_whole_trip_from_the_command_line():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert main(["quantize", name, "packed", "--scheme", "int8"]) == 0
    assert main(["convert", "packed", "served", "--to", "compressed-tensors"]) == 0
    assert main(["dequantize", "served", "floats"]) == 0
    assert main(["diff", "packed", "floats"]) == 0
    for folder in ("served", "floats"):
        generate = transformers.pipeline("text-generation", folder)
        (result,) = generate("The capital of France is", max_new_tokens=3, do_sample=False)
        assert "Paris" in result["generated_text"]


MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, {"input_ids": tokens()}),
    "google-t5/t5-small": (
        transformers.AutoModelForSeq2SeqLM,
        {"input_ids": tokens(), "decoder_input_ids": tokens()},
    ),
    "microsoft/resnet-50": (
        transformers.AutoModelForImageClassification,
        {"pixel_values": images()},
    ),
}


def with_torchao(model, run):
    quantize_(model, Int8WeightOnlyConfig())


def with_quanto(model, run):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)


def with_modelopt(model, run):
    mtq.quantize(model, copy.deepcopy(mtq.INT8_DEFAULT_CFG), run)


def with_torch_ao(model, run):
    torch.ao.quantization.quantize_dynamic(model, inplace=True)


@pytest.mark.parametrize("quantize", [with_torchao, with_quanto, with_modelopt, with_torch_ao])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_real_model(name, quantize):
    loader, inputs = MODELS[name]
    model = loader.from_pretrained(name)
    for parameter in model.parameters():  # Kernels round otherwise on a file's unaligned memory.
        parameter.data = parameter.data.clone()
    quantize(model, lambda model: model(**inputs))
    qk.save(model, "saved", durable=False)
    assert torch.equal(qk.load("saved")(**inputs).logits, model(**inputs).logits)
