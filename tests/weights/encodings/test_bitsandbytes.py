from dataclasses import replace
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantkeep as qk
from quantkeep.weights.encodings import Encoded, find_encoding
from tests.cases.bitsandbytes import FP4, INT8, NF4, fake_int8, filled, float_weight, float_weights
from tests.support import digest

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYERS = {"nf4": NF4, "fp4": FP4, "double": bnb.nn.LinearNF4, "int8": INT8, "fake": fake_int8}


@pytest.fixture(autouse=True)
def _eager():
    """The library compiles its fallback for each odd shape, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def build(linear, shape, dtype=torch.float32):
    torch.manual_seed(0)
    weight = torch.randn(shape).to(dtype)
    weight[len(weight) // 2] = 0
    layer = filled(linear(shape[1], shape[0], False), weight)
    return nn.Sequential(layer, nn.LayerNorm(shape[0], dtype=dtype))


def assert_exported(model, expected, folder):
    qk.save(model, folder / "float", dequantize=True, durable=False)
    for state in (qk.dequantized_state_dict(model), qk.load_state_dict(folder / "float")):
        assert digest(state["0.weight"]) == digest(expected.contiguous())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 7), (3, 192), (151, 131)])
def test_any_shape_and_dtype(name, dtype, shape, tmp_path):
    model = build(LAYERS[name], shape, dtype)
    assert_exported(model, float_weights(model)["0.weight"], tmp_path)


@pytest.mark.parametrize(
    ("name", "shape"), [("double", (1451, 1449)), ("double", (1901, 1152)), ("int8", (1451, 1449))]
)
def test_a_weight_of_several_chunks(name, shape, tmp_path):
    model = build(LAYERS[name], shape, torch.bfloat16)
    assert_exported(model, float_weights(model)["0.weight"], tmp_path)


@pytest.mark.parametrize("size", [32, 128, 4096])
def test_other_block_sizes(size):
    model = build(NF4, (3, 4096))
    model[0].weight = bnb.nn.Params4bit(torch.randn(3, 4096), blocksize=size).to("cpu")
    # The library's kernels disagree about the sign of FP4's second zero.
    assert torch.equal(qk.dequantized_state_dict(model)["0.weight"], float_weight(model[0]))


def test_blocks_that_run_across_rows(tmp_path):
    """The library's AVX-512 kernel takes wrong scales for this shape, but not for one long row."""
    model = build(NF4, (8, 96))
    data, state = model[0].weight.data, model[0].weight.quant_state
    flat = torch.ops.bitsandbytes.dequantize_4bit(
        data, state.absmax, 64, "nf4", (1, 768), state.dtype
    )
    assert_exported(model, flat.view(8, 96), tmp_path)


@pytest.mark.parametrize("name", LAYERS)
def test_a_conv1d_comes_back(name, tmp_path):
    model = build(LAYERS[name], (5, 7))
    model[0].source_cls, model[0].bias = Conv1D, nn.Parameter(torch.randn(5))
    assert_exported(model, float_weights(model)["0.weight"], tmp_path)
    layer = qk.dequantize(model)[0]
    assert type(layer) is Conv1D
    assert layer(torch.ones(2, 7)).shape == (2, 5)


def test_a_repacked_weight_has_its_rounded_scales(tmp_path):
    model = build(NF4, (64, 128))
    weight = model[0].weight
    state = weight.quant_state
    state.absmax = state.absmax.bfloat16().float()
    expected = float_weight(model[0])
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, state)
    assert_exported(model, expected, tmp_path)


def test_cached_codes_win_over_a_float_weight_that_changed(tmp_path):
    model = build(fake_int8, (8, 16))
    model(torch.ones(2, 16))
    expected = float_weight(model[0])
    model[0].weight.data.mul_(2)
    assert_exported(model, expected, tmp_path)
    assert torch.equal(qk.dequantized_state_dict(model.train())["0.weight"], expected * 2)


def test_an_unquantized_4bit_layer_is_refused():
    with pytest.raises(qk.UnsupportedError, match="Params4bit"):
        qk.dequantized_state_dict(NF4(8, 8))


def test_parts_that_do_not_fit_are_refused():
    parts = {
        "weight.data": torch.zeros(64, 1, dtype=torch.uint8),
        "weight.absmax": torch.ones(2),
        "weight.quant_map": torch.ones(16),
    }
    good = Encoded("bitsandbytes.4bit", parts, {"block_size": 64}, (2, 64), torch.float32)
    decode, changed = find_encoding(good.encoding), partial(replace, good)
    decode(good)
    damaged = [changed(parts=parts | {role: part[1:]}) for role, part in parts.items()]
    for encoded in [*damaged, changed(attributes={"block_size": 0}), changed(shape=(3, 64))]:
        with pytest.raises(ValueError, match="not"):
            decode(encoded)
