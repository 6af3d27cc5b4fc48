"""Folders that ModelOpt's ``save_pretrained`` wrote, against the weights that it computes with."""

import copy
from dataclasses import replace
from pathlib import Path

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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


SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TOWER = SIZES | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
RENAMED = {
    "mixtral": SIZES | {"num_local_experts": 2},
    "qwen3_moe": SIZES | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "llava": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": TOWER},
}


@pytest.mark.parametrize("recipe", ["INT8_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
@pytest.mark.parametrize("kind", RENAMED)
def test_weights_that_save_pretrained_renames_and_cuts(kind, recipe):
    def calibrate(model):
        model(torch.arange(100)[None])
        if kind == "llava":
            model.model.get_image_features(torch.randn(1, 3, 16, 16))

    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if kind == "llava" else AutoModelForCausalLM
    plain = auto.from_config(AutoConfig.for_model(kind, **RENAMED[kind])).eval()
    model = mtq.quantize(copy.deepcopy(plain), copy.deepcopy(getattr(mtq, recipe)), calibrate)
    model.save_pretrained("old")
    torch.save(mto.modelopt_state(model), "old/modelopt_state.pth")
    plain.load_state_dict(expected_of(model))
    plain.save_pretrained("expected")
    assert_reads("old", load_file("expected/model.safetensors"), allow_lossy=True)
    qk.convert("old", "new", to="quantkeep")
    assert qk.diff("new", "expected").equal
    with pytest.warns(qk.QuantkeepWarning, match="only the weights"):
        portable = qk.load("old", portable=True)
    torch.testing.assert_close(LLAMA.run(portable), LLAMA.run(plain))


def test_modelopt_s_own_file():
    mto.save(model := replace(CASES["int8"], architecture=MLP).build(), "model.pth")
    assert_reads("model.pth", expected_of(model), allow_lossy=True)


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
