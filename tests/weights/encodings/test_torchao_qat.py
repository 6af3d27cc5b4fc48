"""torchao's fake-quantized weights decode to what their forward uses."""

import pytest
import torch
from torch import nn
from torchao.prototype.qat import NVFP4FakeQuantizeConfig, nvfp4
from torchao.quantization import PerRow, PerTensor, qat, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig as Intx
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig
from torchao.quantization.quant_primitives import TorchAODType, ZeroPointDomain

import quantkeep as qk
from tests.cases.torchao_qat import float_weights
from tests.support import digest, fingerprint

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ASYMMETRIC = {"group_size": 6, "is_symmetric": False}
CONFIGS = {
    "int4": Intx(torch.int4, group_size=6),
    "int2_eps": Intx(TorchAODType.INT2, group_size=15, eps=0.1),
    "int8_rows": Intx(torch.int8, "per_channel"),
    "narrow_scales": Intx(torch.int8, group_size=10, scale_precision=torch.bfloat16),
    "own_scales": Intx(torch.int4, group_size=10, scale_precision=None),
    "asymmetric": Intx(torch.uint4, **ASYMMETRIC),
    "float_zeros": Intx(torch.int8, **ASYMMETRIC, zero_point_precision=torch.float32),
    "static": Intx(torch.int4, **ASYMMETRIC, is_dynamic=False),
    "min_max": Int4WeightFakeQuantizeConfig(6, torch.bfloat16),
    "float8_rows": qat.Float8FakeQuantizeConfig(granularity=PerRow(), hp_value_lb=1e-3),
    "float8_bounded": qat.Float8FakeQuantizeConfig(granularity=PerTensor(), hp_value_ub=0.1),
    "float8_tensor": qat.Float8FakeQuantizeConfig(granularity=PerTensor()),
}
LIVE_ONLY = {
    "float_domain": Intx(torch.uint4, **ASYMMETRIC, zero_point_domain=ZeroPointDomain.FLOAT),
    "per_token": Intx(torch.int8, "per_token", is_symmetric=False, is_dynamic=False),
    "int4_after_fp8": Int4WeightFakeQuantizeConfig(6, torch.float8_e4m3fn),
}


def prepared(config, dtype=torch.float32, shape=(30, 7), activations=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(*shape, dtype=dtype))
    model[0].weight.data[2] = 0
    quantize_(model, qat.QATConfig(activation_config=activations, weight_config=config))
    return model


@torch.no_grad()
def check(model, folder=None):
    before = fingerprint(model)
    found = [qk.dequantized_state_dict(model)["0.weight"]]
    assert fingerprint(model) == before
    if folder:
        qk.save(model, folder, durable=False)
        qk.convert(folder, folder.with_suffix(".float"), to="float", allow_lossy=True)
        found.append(qk.load_state_dict(folder.with_suffix(".float"))["0.weight"])
    assert {*map(digest, found)} == {digest(float_weights(model)["0.weight"])}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_fake(name, dtype, tmp_path):
    model = prepared(CONFIGS[name], dtype)
    check(model, tmp_path / "fresh")
    model[0].weight.data *= 1.5
    check(model, tmp_path / "trained")


@pytest.mark.parametrize("name", LIVE_ONLY)
def test_live_only(name):
    check(prepared(LIVE_ONLY[name]))


def test_nvfp4_gives_the_weight_of_its_forward(monkeypatch):
    # The real product needs a GPU.
    monkeypatch.setattr(nvfp4, "_addmm_nvfp4_dispatch", lambda x, w, *_: w.t().dequantize(x.dtype))
    config = NVFP4FakeQuantizeConfig(use_per_tensor_scale=True)
    model = prepared(config, shape=(32, 16), activations=config)
    used = model(torch.randn(16, 32))
    assert torch.equal(qk.dequantized_state_dict(model)["0.weight"], used)


@pytest.mark.parametrize("scales", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_converted(dtype, scales, tmp_path):
    torch.manual_seed(0)
    quantizer = qat.Int8DynActInt4WeightQATQuantizer(6, precision=dtype, scales_precision=scales)
    model = quantizer.convert(quantizer.prepare(nn.Sequential(nn.Linear(30, 7, dtype=dtype))))
    check(model, tmp_path / "saved")


def test_static_activation_scales_are_reported():
    model = prepared(CONFIGS["int4"], activations=LIVE_ONLY["per_token"])
    model(torch.randn(3, 30))
    with pytest.warns(qk.QuantkeepWarning, match="activation scales"):
        qk.dequantized_state_dict(model)


@pytest.mark.parametrize("name", ["int4", "static"])
@torch.no_grad()
def test_a_weight_of_many_chunks(name, tmp_path):
    model = prepared(CONFIGS[name], torch.bfloat16, (1026, 2051))
    expected = float_weights(model)["0.weight"]
    qk.save(model, tmp_path / "float", dequantize=True, durable=False)
    assert digest(qk.load_state_dict(tmp_path / "float")["0.weight"]) == digest(expected)
