"""The decoders of torch.ao's weights give torch's own bits."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import intrinsic, qat
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torchao.quantization.pt2e import fake_quantize, observer

import quantkeep as qk
from quantkeep.adapters.torch_ao.fake import fake_layer
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.weight import Weight, materialize
from tests.cases import fx
from tests.support import digest

pytestmark = pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")

SHAPES = [(7,), (5, 3), (6, 34), (3, 5, 2, 7)]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def decoded(tensor):
    holder = nn.Module()
    holder.register_buffer("weight", tensor)
    return qk.dequantized_state_dict(holder)["weight"]


@pytest.mark.parametrize("shape", [(), *SHAPES])
@pytest.mark.parametrize(
    "dtype", [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
)
def test_per_tensor(shape, dtype):
    scale = 1.3e-8 if dtype == torch.qint32 else 0.0713
    tensor = torch.quantize_per_tensor(randn(*shape), scale, 3, dtype)
    assert digest(decoded(tensor)) == digest(tensor.dequantize())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2])
def test_per_channel(shape, dtype):
    for axis, size in enumerate(shape):
        scale = (randn(size).abs() + 0.1) * (1e-7 if dtype == torch.qint32 else 0.05)
        zero = torch.arange(size) % 9
        pairs = [(scale, zero), (scale.double() / 3, zero), (scale, zero + 0.37)]
        choice = {torch.quint4x2: pairs[2:], torch.qint32: pairs[:2]}.get(dtype, pairs)
        for pair in choice:
            tensor = torch.quantize_per_channel(randn(*shape), *pair, axis, dtype)
            assert digest(decoded(tensor)) == digest(tensor.dequantize())


QUANTIZERS = [
    tq.default_fake_quant,
    tq.default_weight_fake_quant,
    tq.default_per_channel_weight_fake_quant,
    tq.default_embedding_fake_quant,
    tq.default_embedding_fake_quant_4bit,
    tq.default_fused_act_fake_quant,
    tq.default_fused_wt_fake_quant,
    tq.default_fused_per_channel_wt_fake_quant,
    tq.FakeQuantize.with_args(observer=tq.PerChannelMinMaxObserver, ch_axis=1),
    tq.FakeQuantize.with_args(observer=tq.MinMaxObserver, qscheme=torch.per_tensor_symmetric),
    tq.default_fused_per_channel_wt_fake_quant.with_args(quant_min=-8, quant_max=7),
    fake_quantize.FakeQuantize,
    lambda: fake_quantize.FakeQuantize(
        observer.PerChannelMinMaxObserver, 0, 15, qscheme=torch.per_channel_symmetric
    ),
    lambda: fake_quantize.FakeQuantize(
        observer.MinMaxObserver, -127, 127, dtype=torch.int8, qscheme=torch.per_tensor_symmetric
    ),
    fake_quantize.FusedMovingAvgObsFakeQuantize,
]


@pytest.mark.parametrize("make", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fake_quantizer_gives_its_next_forward(make, dtype):
    quantizer = make()
    if "Fused" in type(quantizer).__name__:
        dtype = torch.float32  # The fused operator takes no other.
    for step, switch in enumerate([None, None, tq.disable_observer, tq.disable_fake_quant]):
        if switch:
            getattr(quantizer, switch.__name__)()
        weight = (randn(5, 7, 3, seed=step) * (step + 1)).to(dtype)
        layer = fake_layer(weight, quantizer)
        encoded = Encoded(layer.encoding, layer.parts, layer.attributes, weight.shape, dtype)
        found = materialize(Weight("weight", weight.shape, dtype, encoded, None))
        assert digest(found) == digest(quantizer(weight))


@pytest.mark.parametrize(
    "make",
    [tq.default_histogram_fake_quant, lambda: _LearnableFakeQuantize(tq.MinMaxObserver)],
)
def test_other_quantizers_work_only_live(make):
    model = qat.Linear(9, 5, qconfig=tq.QConfig(nn.Identity, lambda **_: make()))
    del model.qconfig
    expected = copy.deepcopy(model.weight_fake_quant)(model.weight)
    assert torch.equal(qk.dequantized_state_dict(model)["weight"], expected)
    assert fake_layer(model.weight, model.weight_fake_quant).encoding is None


def test_large_weights_cross_chunks(tmp_path):
    source = nn.Sequential(nn.Linear(1031, 2053))
    model = tq.quantize_dynamic(source, {nn.Linear: tq.per_channel_dynamic_qconfig})
    model.append(qat.Linear(1031, 2053, qconfig=tq.get_default_qat_qconfig("x86")))
    model.append(qat.Linear(1031, 2053, qconfig=tq.default_qat_qconfig))
    qk.save(model, tmp_path / "out", dequantize=True, durable=False)
    state = qk.load_state_dict(tmp_path / "out")
    assert torch.equal(state["0.weight"], model[0].weight().dequantize())
    for at in (1, 2):
        assert torch.equal(state[f"{at}.weight"], model[at].weight_fake_quant(model[at].weight))


@pytest.mark.parametrize("bias", [False, True])
def test_folding_keeps_the_eval_output(bias):
    fused = intrinsic.ConvBn2d(nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4))
    fused.qconfig = tq.get_default_qat_qconfig("x86")
    model, images = nn.Sequential(intrinsic.qat.ConvBn2d.from_float(fused)), randn(2, 3, 6, 6)
    model(images * 3 + 1)
    expected = copy.deepcopy(model.eval())(images)
    model = qk.dequantize(model)
    assert type(model[0]) is nn.Conv2d
    torch.testing.assert_close(model(images), expected)


def test_a_tied_weight_keeps_both_of_its_uses_through_pt2e():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
    model[1].weight = model[0].weight
    table, ids = model[0].weight.detach().clone(), torch.arange(6)[None]
    graph = fx.exported((ids,))(model, lambda it: it(ids))
    state = qk.dequantized_state_dict(graph)
    assert sorted(state) == ["0.weight", "1.weight"]
    assert torch.equal(state["0.weight"], table)
    assert torch.equal(state["1.weight"], fx.float_weights(graph)["1.weight"])
