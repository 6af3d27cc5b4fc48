import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkeep as qk
from tests.formats.gptq_support import (
    DOWN,
    FIXTURES,
    assert_reads_as,
    assert_refused,
    edited,
    expected,
    floats,
    scattered,
    stored,
    without_settings,
)
from tests.support import digest

LLAMA = "awq/llama"


@pytest.mark.parametrize("name", [LLAMA, "awq/symmetric", "awq/auto_round"])
def test_weights_equal_gptqmodels(name):
    assert_reads_as(FIXTURES / name, name)


def test_weights_survive_quantkeeps_format():
    qk.convert(FIXTURES / LLAMA, "kept", to="quantkeep")
    assert_reads_as("kept", LLAMA)


def test_parts_in_different_shards():
    assert_reads_as(scattered(LLAMA), LLAMA)


@pytest.mark.parametrize(("times", "columns"), [(400, 96), (1, 100)])
def test_many_pieces_and_a_short_last_group(times, columns):
    weight, state = floats(FIXTURES / LLAMA)[f"{DOWN}.weight"], stored(LLAMA)
    assert digest(weight) == expected(LLAMA)[f"{DOWN}.weight"]
    groups = -(-columns // 32)
    lengths = {f"{DOWN}.qweight": columns, f"{DOWN}.qzeros": groups, f"{DOWN}.scales": groups}
    tensors = {key: state[key][:length].repeat(1, times) for key, length in lengths.items()}
    found = floats(edited(LLAMA, tensors=tensors))[f"{DOWN}.weight"]
    assert digest(found) == digest(weight[:, :columns].repeat(times, 1))


def test_the_float_model_generates():
    qk.convert(FIXTURES / LLAMA, "floats", to="float")
    model, info = AutoModelForCausalLM.from_pretrained("floats", output_loading_info=True)
    assert not any(info.values())
    tokens = model.generate(torch.tensor([[1, 5, 9]]), min_new_tokens=2, max_new_tokens=2)
    assert tokens.shape == (1, 5)


def test_inspect():
    layers = {layer.name: layer for layer in qk.inspect(FIXTURES / LLAMA).layers}
    assert {name for name, layer in layers.items() if layer.quantized} == set(expected(LLAMA))
    layer = layers[f"{DOWN}.weight"]
    assert (layer.scheme, layer.shape, layer.bits_per_weight) == ("int4 g32", (64, 128), 4.625)


def test_settings_from_autoawqs_own_file():
    folder = without_settings(LLAMA)
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_reads_as(folder, LLAMA)


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "AWQ", "version": "GEMM", "novelty": 1}, {"version": None, "format": "gemm"}],
)
def test_other_ways_to_say_the_same(settings):
    assert_reads_as(edited(LLAMA, settings), LLAMA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": "GEMV"}, "qweight' has the layout 'gemv', where only gemm is read"),
        ({"version": "gemv_fast"}, "the layout 'gemv_fast'"),
        ({"format": "marlin"}, "the layout 'marlin'"),
        ({"backend": "llm-awq"}, "the layout 'llm-awq'"),
        ({"bits": 8}, "qweight' has 8 bits"),
        ({"group_size": 64}, r"scales' has shape \[4, 64\] where the config implies \[2, 64\]"),
        ({"quant_method": "gptq"}, "scales' has shape"),
    ],
)
def test_bad_settings(settings, message):
    assert_refused(edited(LLAMA, settings), message)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{DOWN}.scales": None}, "down_proj.scales' is missing"),
        ({f"{DOWN}.qzeros": None}, "down_proj.qzeros' is missing"),
        ({f"{DOWN}.qweight": None}, "down_proj.scales' is a scale that no quantized weight uses"),
        ({f"{DOWN}.g_idx": torch.zeros(128, dtype=torch.int32)}, "g_idx' is a scale that no"),
        ({"model.layers.0.mlp.act.scales": torch.ones(128)}, "act.scales' divides an activation"),
    ],
)
def test_bad_tensors(tensors, message):
    assert_refused(edited(LLAMA, tensors=tensors), message)
