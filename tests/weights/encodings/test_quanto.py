"""quanto's encodings give quanto's own floats, frozen or not."""

import warnings

import pytest
import torch
from optimum import quanto
from torch import nn

import quantkeep as qk
from tests.support import digest

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
QTYPES = ["qint8", "qint4", "qint2", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]
LAYERS = {
    "odd": lambda: nn.Linear(33, 7),
    "grouped": lambda: nn.Linear(288, 5, bias=False),
    "tinygemm": lambda: nn.Linear(256, 80),
    "one_row": lambda: nn.Linear(33, 1),
    "one_grouped_row": lambda: nn.Linear(192, 1),
    "conv": lambda: nn.Conv2d(32, 6, (3, 4), 2, 1, groups=2, padding_mode="reflect"),
    "one_filter": lambda: nn.Conv2d(3, 1, 3),
    "channels_last": lambda: nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last),
}


def quantized(layer, qtype, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Sequential(layer()).to(dtype)
    quanto.quantize(model, weights=qtype, **options)
    return model


def same(found, expected):
    return digest(found.contiguous()) == digest(expected.contiguous())


@torch.no_grad()
def assert_exact(model, folder=None):
    """Compare before and after freezing, and through the streaming export if given a folder."""
    for stage in ("fake", "frozen"):
        if folder:
            qk.save(model, folder / stage, dequantize=True, durable=False)
        state = qk.load_state_dict(folder / stage) if folder else qk.dequantized_state_dict(model)
        assert same(state["0.weight"], model[0].qweight.dequantize()), stage
        quanto.freeze(model)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("layer", LAYERS)
def test_floats_are_quantos(layer, qtype, dtype):
    assert_exact(quantized(LAYERS[layer], qtype, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("qtype", QTYPES[:3])
def test_constant_rows(qtype, dtype):
    model = quantized(LAYERS["tinygemm"], qtype, dtype)
    model[0].weight.data[:3] = torch.tensor([[0.0], [-0.0], [0.5]])
    assert_exact(model)


@pytest.mark.parametrize(
    ("qtype", "rows", "columns"),
    [("qint8", 2101, 1000), ("qint2", 2001, 1056), ("qint4", 8208, 256)],
)
def test_large_weights_cross_chunks(qtype, rows, columns, tmp_path):
    assert_exact(quantized(lambda: nn.Linear(columns, rows), qtype, torch.bfloat16), tmp_path)


@pytest.mark.parametrize("zeropoint", [False, True])
@pytest.mark.parametrize("group", [None, 4])
@pytest.mark.parametrize("axis", [0, -1])
def test_other_axes_and_integer_shifts(axis, group, zeropoint):
    values = torch.randn(12, 20, generator=torch.Generator().manual_seed(0))
    scale, shift = quanto.MaxOptimizer()(values, quanto.qint4, axis, group, zeropoint)
    weight = quanto.quantize_weight(values, quanto.qint4, axis, scale, shift, group)
    model = nn.ParameterDict({"w": nn.Parameter(weight, requires_grad=False)})
    assert same(qk.dequantized_state_dict(model)["w"], weight.dequantize())


@pytest.mark.parametrize("layer", ["one_row", "one_filter", "conv"])
def test_restored_layers_become_the_float_ones(layer, tmp_path):
    model = quantized(LAYERS[layer], "qint4")
    quanto.freeze(model)
    qk.save(model, tmp_path / "saved", durable=False)
    skeleton = nn.Sequential(LAYERS[layer]())
    expected = repr(skeleton)
    restored = qk.dequantize(qk.load(tmp_path / "saved", skeleton))
    assert repr(restored) == expected
    assert same(restored[0].weight.detach(), model[0].weight.dequantize())


def test_only_activation_scales_in_use_are_reported():
    model = quantized(LAYERS["conv"], "qint8", activations="qint8")
    with pytest.warns(qk.QuantkeepWarning, match="activation scales"):
        qk.dequantized_state_dict(model)
    model[0].disable_output_quantization()
    with warnings.catch_warnings(action="error"):
        assert qk.dequantized_state_dict(model).keys() == {"0.weight", "0.bias"}
