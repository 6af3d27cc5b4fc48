"""ModelOpt's weights decode to what its own quantizers give."""

import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantkeep as qk
from tests.cases.modelopt import float_weights
from tests.support import digest, fingerprint

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
E4M3 = (4, 3)
PACKABLE = {
    "int8_rows": {"num_bits": 8, "axis": 0},
    "int8_columns": {"num_bits": 8, "axis": 1},
    "int8_tiles": {"num_bits": 8, "block_sizes": {-1: 8, -2: 4}},
    "fp8": {"num_bits": E4M3, "axis": None},
    "fp8_rows": {"num_bits": E4M3, "axis": 0},
    "fp8_tiles": {"num_bits": E4M3, "block_sizes": {-1: 8, -2: 4}},
    "int4": {"num_bits": 4, "block_sizes": {-1: 6}},
    "int4_short": {"num_bits": 4, "block_sizes": {-1: 16}},
}
FAKE = PACKABLE | {
    "int3_narrow": {"num_bits": 3, "axis": None, "narrow_range": True},
    "sequence": [PACKABLE["int4_short"], PACKABLE["fp8"]],
}


def dynamic_blocks(bits, size, scale_bits):
    return {
        "num_bits": bits,
        "block_sizes": {-1: size, "type": "dynamic", "scale_bits": scale_bits},
    }


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quantized(layer, settings, compress=False, algorithm="max", smooth=False):
    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": settings},
    ]
    model = mtq.quantize(nn.Sequential(layer), {"quant_cfg": rules, "algorithm": algorithm})
    if smooth:
        smoothing = torch.rand(layer.in_features) + 0.5
        layer.input_quantizer.pre_quant_scale = smoothing.to(layer.weight.dtype)
    if compress:
        mtq.compress(model)
    return model


def linear(dtype):
    layer = nn.Linear(30, 8, dtype=dtype)
    layer.weight.data[2] = 0
    return layer


@torch.no_grad()
def check(model, folder, encoded=True):
    before = fingerprint(model)
    live = qk.dequantized_state_dict(model)["0.weight"]
    assert fingerprint(model) == before
    qk.save(model, folder / "saved", durable=False)
    expected = float_weights(model)["0.weight"].contiguous()
    assert digest(live) == digest(expected)
    if encoded:
        qk.convert(folder / "saved", folder / "float", to="float", allow_lossy=True)
        assert digest(qk.load_state_dict(folder / "float")["0.weight"]) == digest(expected)
    else:
        with pytest.raises(qk.UnsupportedError, match="without its library"):
            qk.convert(folder / "saved", folder / "float", to="float", allow_lossy=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAKE)
def test_fake(name, dtype, tmp_path):
    check(quantized(linear(dtype), FAKE[name], smooth=True), tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PACKABLE)
def test_compressed(name, dtype, tmp_path):
    layer = nn.Linear(30, 8, dtype=dtype)
    check(quantized(layer, PACKABLE[name], compress=True, smooth=True), tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvfp4(dtype, tmp_path):
    settings = dynamic_blocks((2, 1), 16, E4M3)
    check(quantized(nn.Linear(48, 5, dtype=dtype), settings, compress=True), tmp_path)


@pytest.mark.parametrize("name", ["int8_rows", "int4_short", "fp8"])
def test_uncalibrated(name, tmp_path):
    model = quantized(linear(torch.bfloat16), FAKE[name], algorithm=None)
    check(model, tmp_path, encoded=name != "fp8")


@pytest.mark.parametrize("name", ["int8_rows", "int4_short", "fp8", "int8_columns"])
def test_convolutions(name, tmp_path):
    check(quantized(nn.Conv2d(3, 5, (2, 3)), FAKE[name]), tmp_path, name != "int8_columns")


@pytest.mark.parametrize("bits", [(2, 1), E4M3])
def test_microscaled_weights_need_the_library(bits, tmp_path):
    model = quantized(nn.Linear(64, 5), dynamic_blocks(bits, 32, (8, 0)), compress=True)
    check(model, tmp_path, encoded=False)


def test_a_disabled_quantizer_keeps_its_smoothing(tmp_path):
    model = quantized(Conv1D(5, 7), FAKE["fp8"], smooth=True)
    model[0].weight_quantizer.disable()
    check(model, tmp_path)


def test_rotation_is_refused():
    model = quantized(nn.Linear(32, 8), FAKE["fp8"])
    model[0].input_quantizer.set_from_attribute_config({"rotate": True})
    with pytest.raises(qk.UnsupportedError, match="rotated"):
        qk.dequantized_state_dict(model)


@pytest.mark.parametrize(("name", "compress"), [("fp8_tiles", False), ("int4_short", True)])
def test_a_weight_of_many_chunks(name, compress, tmp_path):
    layer = nn.Linear(1040, 2050, dtype=torch.bfloat16)
    model = quantized(layer, FAKE[name], compress, smooth=True)
    qk.save(model, tmp_path / "float", dequantize=True, durable=False)
    with torch.no_grad():
        expected = float_weights(model)["0.weight"].contiguous()
    assert digest(qk.load_state_dict(tmp_path / "float")["0.weight"]) == digest(expected)


@pytest.mark.parametrize("name", ["fp8", "int8_tiles", "int4_short"])
@torch.no_grad()
def test_experts_that_are_quantized_transposed(name):
    config = transformers.GptOssConfig(hidden_size=32, intermediate_size=16, num_local_experts=2)
    experts = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    for parameter in experts.parameters():
        parameter.normal_()
    model = quantized(experts, FAKE[name])
    state = qk.dequantized_state_dict(model)
    with experts.quantize_weight():
        assert digest(state["0.down_proj"]) == digest(experts.down_proj.contiguous())
