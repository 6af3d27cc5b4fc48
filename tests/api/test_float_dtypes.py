"""The dtypes of a float export, where its source has several."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantkeep as qk
from quantkeep.cli.main import main
from tests.formats.folders import floats_of, write_folder
from tests.support import ROOT
from tests.support.architectures import LLAMA


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_decoded_layers_take_the_dtype_of_the_rest_of_the_model(method, dtype):
    fixture = ROOT / "tests/formats/fixtures" / method / "llama"
    state = {
        key: x.to(torch.half if key.endswith("scales") else dtype) if x.is_floating_point() else x
        for key, x in load_file(fixture / "model.safetensors").items()
    }
    folder = write_folder(state, json.loads((fixture / "config.json").read_text()))
    qk.convert(folder, "out", to="float")
    qk.convert(folder, "wide", to="float", dtype=torch.float32)
    reference = AutoModelForCausalLM.from_pretrained("wide", dtype=dtype)
    for model in (qk.load("out"), AutoModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(LLAMA.run(model), LLAMA.run(reference))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_unscaled_fp8_follows_dtype(dtype):
    state = {"a.weight": torch.linspace(-400, 400, 16).view(4, 4).to(dtype)}
    save_file(state, "m.safetensors")
    assert main(["dequantize", "m.safetensors", "out", "--dtype", "bfloat16"]) == 0
    qk.save(state, "live", dequantize=True, dtype=torch.bfloat16)
    for folder in ("out", "live"):
        found = qk.load_state_dict(folder)["a.weight"]
        torch.testing.assert_close(found, state["a.weight"].bfloat16(), rtol=0, atol=0)
    assert floats_of("m.safetensors")["a.weight"].dtype == dtype
