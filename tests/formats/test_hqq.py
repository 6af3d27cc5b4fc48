import pytest
import torch
import transformers
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from safetensors.torch import load_file
from torch import nn

import quantkeep as qk
from tests.cases.hqq import float_weights, in_place_of_conv1d, whole_model
from tests.formats.state_files import (
    assert_reads,
    assert_refused,
    edited,
    live_schemes,
    schemes,
    write,
)
from tests.support.architectures import GPT2, LLAMA_BF16


def build(dtype=torch.bfloat16, channel_wise=True, **options):
    torch.manual_seed(0)
    config = BaseQuantizeConfig(**options)
    config["weight_quant_params"]["channel_wise"] = channel_wise
    return nn.Sequential(HQQLinear(nn.Linear(128, 24), config, compute_dtype=dtype, device="cpu"))


def state_of(model):
    """safetensors cannot hold a group_size of None."""
    return edited(model.state_dict(), {})


def expected(model):
    return float_weights(model) | {"0.bias": model[0].bias}


def text(value):
    return torch.tensor(list(value.encode()), dtype=torch.uint8)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("nbits", [8, 6, 5, 4, 3, 2, 1.58, 1])
def test_each_width_against_the_library_s_loader(nbits, axis):
    model = build(nbits=nbits, axis=axis)
    source = write(state_of(model))
    loaded = HQQLinear(None, None, compute_dtype=torch.bfloat16, device="cpu")
    loaded.load_state_dict({k[2:]: v for k, v in load_file(source / "model.safetensors").items()})
    assert_reads(source, expected(nn.Sequential(loaded)))
    assert schemes(source) == live_schemes(model)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"dtype": torch.float32, "view_as_float": True},
        {"nbits": 3, "view_as_float": True},
        {"group_size": None},
        {"group_size": None, "axis": 0},
        {"channel_wise": False},
    ],
    ids=str,
)
def test_other_settings(options):
    model = build(**options)
    source = write(state_of(model), shards=3)
    assert_reads(source, expected(model))
    assert schemes(source) == live_schemes(model)


def test_a_whole_model():
    model = whole_model(LLAMA_BF16.build(), None)
    quantization = {"quant_method": "HQQ", "quant_config": BaseQuantizeConfig(nbits=4), "new": 1}
    config = model.config.to_diff_dict() | {"quantization_config": quantization}
    qk.convert(write(state_of(model), config, shards=2), "floats", to="float")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("floats", dtype=torch.bfloat16)
    weights = float_weights(model)
    assert len(weights) == 14
    assert all(torch.equal(loaded.get_parameter(key), weights[key]) for key in weights)


def test_a_layer_in_place_of_a_conv1d():
    model = in_place_of_conv1d(GPT2.build(), None)
    qk.convert(write(state_of(model), model.config.to_diff_dict()), "floats", to="float")
    ((key, weight),) = float_weights(model).items()
    assert torch.equal(qk.load_state_dict("floats")[key], weight.T)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.W_q": None}, "W_q' is missing"),
        ({"0.scale": None}, "scale' is missing"),
        ({"0.zero": None}, "zero' is missing"),
        ({"0.shape": None}, "shape' is missing"),
        ({"0.group_size": None}, "W_q' has shape"),
        ({"0.weight": torch.ones(2)}, "are the same weight"),
        ({"0.shape": torch.tensor([48, 128])}, "W_q' has shape"),
        ({"0.shape": torch.tensor([-24, -128])}, "no matrix's shape"),
        ({"0.axis": torch.tensor(2)}, "not 0 or 1"),
        ({"0.axis": torch.tensor([1, 1])}, "holds 2 values"),
        ({"0.group_size": torch.tensor(0)}, "does not tile"),
        ({"0.nbits": torch.tensor(2)}, "does not pack as 4bit_u8"),
        ({"0.packing": text("4bit_32")}, "unknown packing '4bit_32'"),
        ({"0.compute_dtype": text("exit()")}, r"computes in 'exit\(\)'"),
        ({"0.zero": torch.ones(48, 1)}, "has dtype F32, not BF16"),
        ({"0.zero_scale": torch.ones(2, 48, 1)}, "offloaded or quantized scales"),
    ],
)
def test_bad_tensors(changes, message):
    assert_refused(write(edited(state_of(build()), changes)), message)


def test_a_config_that_contradicts_its_tensors():
    quantization = {"quant_method": "hqq", "quant_config": BaseQuantizeConfig(nbits=2)}
    source = write(state_of(build()), {"quantization_config": quantization})
    assert_refused(source, "has the nbits 4, but the config says 2")
