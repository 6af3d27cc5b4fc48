"""The compressed-tensors decoders against the library's own dequantization."""

import dataclasses

import pytest
import torch
from compressed_tensors.compressors import compress_module
from compressed_tensors.offload import offload_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from torch import nn

import quantkeep as qk
from quantkeep.models.source import from_model
from quantkeep.weights.weight import check
from tests.cases.compressed_tensors import calibrate, float_weight
from tests.support import digest

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).weights


def quantized(args, shape, dtype, form=None, compress=True):
    torch.manual_seed(0)
    layer = nn.Linear(shape[1], shape[0], dtype=dtype)
    layer.weight.data[0, :2] = torch.tensor([-0.0, -1e-6])
    initialize_module_for_quantization(layer, QuantizationScheme(targets=["Linear"], weights=args))
    calibrate(layer)
    if compress:
        compress_module(layer, form)
    return nn.Sequential(layer)


def require_exact(model, encoded=True):
    assert callable(from_model(model).weights["0.weight"].base) != encoded
    state = qk.dequantized_state_dict(model)
    assert set(state) == {"0.weight", "0.bias"}
    assert digest(state["0.weight"]) == digest(float_weight(model[0]).contiguous())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    ("grouping", "shape"),
    [
        ({"strategy": "tensor"}, (5, 7)),
        ({"strategy": "channel"}, (37, 45)),
        ({"strategy": "channel"}, (1, 2)),
        ({"strategy": "group", "group_size": 6}, (70, 42)),
        ({"strategy": "block", "block_structure": [4, 8]}, (10, 24)),
    ],
)
def test_integers(grouping, shape, bits, symmetric):
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, **grouping)
    forms = [(None, False), ("pack-quantized", True), ("int-quantized", True)]
    for turn, (form, compress) in enumerate(forms):
        require_exact(quantized(args, shape, DTYPES[(bits + turn) % 3], form, compress))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP6A16", "MXFP8"]
)
def test_floats(name, dtype, compress):
    require_exact(quantized(preset(name), (131, 160), dtype, compress=compress))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_ties_round_as_in_the_library(bits, dtype):
    args = QuantizationArgs(num_bits=bits, type="float")
    model = quantized(args, (2, 256), dtype, compress=False)
    model[0].weight.data.copy_(torch.arange(-256, 256).view(2, 256) / 32)
    model[0].weight_scale.data.fill_(1)
    require_exact(model)


def test_every_exponent():
    model = quantized(preset("MXFP4"), (255, 32), torch.bfloat16)
    model[0].weight_scale.data.copy_(torch.arange(255).view(255, 1))
    require_exact(model)


def test_scales_wider_than_the_weight():
    model = quantized(preset("W4A16_ASYM"), (9, 256), torch.bfloat16, compress=False)
    model[0].weight_scale.data = model[0].weight_scale.float() * 1.001
    require_exact(model)


@pytest.mark.parametrize(
    ("args", "compress"),
    [
        (QuantizationArgs(num_bits=3, symmetric=False, group_size=100), True),
        (preset("FP8_BLOCK"), False),
        (preset("FP8"), True),
    ],
)
def test_a_large_weight_streams(args, compress, tmp_path):
    model = quantized(args, (2101, 1000), torch.bfloat16, compress=compress)
    qk.save(model, tmp_path, dequantize=True, durable=False)
    expected = float_weight(model[0]).contiguous()
    assert digest(qk.load_state_dict(tmp_path)["0.weight"]) == digest(expected)


def test_the_library_decodes_what_has_no_encoding():
    layer = nn.Linear(128, 16, dtype=torch.bfloat16)
    initialize_module_for_quantization(layer, preset_name_to_scheme("LUTB", ["Linear"]))
    layer.weight_codebook.data.copy_(torch.linspace(-0.1, 0.1, 8))
    layer.weight_scale.data.fill_(127)
    require_exact(nn.Sequential(layer), encoded=False)
    compress_module(layer)
    require_exact(nn.Sequential(layer), encoded=False)
    model = quantized(preset("FP8"), (4, 64), torch.bfloat16, compress=False)
    model[0].weight_scale.data = model[0].weight_scale[0]
    require_exact(model, encoded=False)


def test_an_offloaded_layer_becomes_plain():
    model = quantized(preset("W8A16"), (4, 128), torch.float32, compress=False)
    inputs = torch.randn(3, 128)
    expected = model(inputs)
    offload_module(model[0], "cpu", "cpu")
    model = qk.dequantize(model)
    assert vars(model[0]).keys() == vars(nn.Linear(1, 1)).keys()
    assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize(
    "change", [{"bits": 3}, {"bits": 9}, {"block": [1, 64]}, {"block": [0, 1]}, {"packed_zero": 0}]
)
def test_attributes_that_do_not_fit_are_refused(change):
    model = quantized(preset("W4A16_ASYM"), (16, 256), torch.float32)
    weight = from_model(model).weights["0.weight"]
    base = dataclasses.replace(weight.base, attributes=weight.base.attributes | change)
    with pytest.raises(qk.CorruptCheckpointError, match="do not fit"):
        check(dataclasses.replace(weight, base=base, path="saved"))
