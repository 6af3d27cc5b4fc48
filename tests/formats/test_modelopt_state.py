"""Folders that ModelOpt's ``save_pretrained`` wrote, against the weights that it computes with."""

from dataclasses import replace
from pathlib import Path

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkeep as qk
from tests.cases import modelopt
from tests.formats.state_files import assert_reads, assert_refused, edited, schemes, write
from tests.support.architectures import LLAMA, MLP, llama

CASES = {case.name: case for case in modelopt.CASES}
SMALL = replace(LLAMA, make=lambda: llama(num_hidden_layers=1))


def saved(model):
    """Write the two files as ModelOpt's patch does, without leaving the patch in the process."""
    config = model.config.to_dict() if hasattr(model, "config") else None
    if config:
        config["architectures"] = [type(model).__name__]
    folder = write(model.state_dict(), config)
    torch.save(mto.modelopt_state(model), folder / "modelopt_state.pth")
    return folder


def expected_of(model):
    plain = {key: value for key, value in model.state_dict().items() if "_quantizer" not in key}
    with torch.no_grad():
        return plain | modelopt.float_weights(model)


@pytest.mark.parametrize(
    "name",
    [
        *("fp8", "int8", "int4_awq", "fp8_compressed", "int8_compressed", "int4_awq_compressed"),
        *("smoothquant", "int8_convnet", "int8_lstm", "int8_gpt2", "int4_padded"),
        *("w4a8_sequential", "nvfp4_compressed", "edited"),
    ],
)
def test_the_weights_are_modelopt_s(name):
    case = CASES[name]
    model = (replace(case, architecture=MLP) if case.architecture is LLAMA else case).build()
    assert_reads(folder := saved(model), expected_of(model), allow_lossy=True)
    assert not Path("floats/modelopt_state.pth").exists()
    qk.save(model, "live")
    assert qk.diff(folder, "live").equal


def test_a_transformers_folder():
    model = replace(CASES["fp8_kv_cache"], architecture=SMALL).build()
    folder = saved(model)
    assert schemes(folder)["model.layers.0.mlp.up_proj.weight"][0] == "fake fp8 per-tensor"
    assert_refused(folder, r"calibrated activation scales of .*self_attn\b")
    assert_reads(folder, expected_of(model), allow_lossy=True)
    with pytest.raises(qk.UnsupportedError, match="portable=True"):
        qk.load(folder)
    with pytest.warns(qk.QuantkeepWarning, match="only the weights"):
        portable = qk.load(folder, portable=True)
    assert torch.equal(LLAMA.run(portable), LLAMA.run(qk.load("floats")))
    qk.convert(folder, "new", to="quantkeep")
    assert qk.diff("new", folder).equal


def test_stacked_experts():
    model = CASES["fp8_moe"].build()
    qk.save(model, "live")
    assert schemes(saved(model)) == schemes("live")
    Path("source/config.json").unlink()
    assert_reads("source", expected_of(model), allow_lossy=True)


def test_what_cannot_be_repeated_is_refused_with_a_remedy():
    remedy = ".*Load the model with ModelOpt"
    assert_refused(saved(CASES["svdquant"].build()), "'0.weight_quantizer' keeps .*lora_a" + remedy)
    model = mtq.quantize(MLP.build(), mtq.W4A16_NVFP4_CFG)
    assert_refused(saved(model), "'0.weight_quantizer' has a block format" + remedy)
    folder = saved(CASES["edited"].build())
    state = torch.load(folder / "modelopt_state.pth")
    weights = folder / "model.safetensors"
    save_file(edited(load_file(weights), {"0.weight_quantizer._amax": None}), weights)
    assert_refused(folder, "_amax' is in modelopt_state.pth but not among the weights" + remedy)
    state["modelopt_state_dict"].append(("sparse_magnitude", {}))
    torch.save(state, folder / "modelopt_state.pth")
    assert_refused(folder, "step 'sparse_magnitude'" + remedy)
