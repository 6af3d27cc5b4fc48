"""A saved layer says how its input is quantized, and points at the library's own scales."""

import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from compressed_tensors.quantization import disable_quantization
from torch import nn
from torchao import quantization as q
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs
from torchao.quantization import qat
from torchao.quantization.qat import IntxFakeQuantizeConfig as Intx
from torchao.quantization.quantize_.workflows import (
    Float8Tensor,
    Int8Tensor,
    QuantizeTensorToFloat8Kwargs,
    QuantizeTensorToInt8Kwargs,
)

import quantkeep as qk
from quantkeep.adapters.registry import Registry
from quantkeep.container.reader import open_checkpoint
from quantkeep.tensors.loader import TensorLoader
from tests.cases import compressed_tensors
from tests.cases.modelopt import recipe

pytestmark = pytest.mark.filterwarnings("ignore")


def inputs(kind, bits, strategy, *, dynamic=True, symmetric=True, **more):
    fields = {"type": kind, "bits": bits, "symmetric": symmetric, "dynamic": dynamic}
    return fields | {"strategy": strategy} | more


STATIC_INT8 = inputs("int", 8, "tensor", dynamic=False)
STATIC_FP8 = inputs("float", 8, "tensor", dynamic=False)
ASYMMETRIC = inputs("int", 8, "token", symmetric=False)
NVFP4 = inputs("float", 4, "group", group_size=16)
MXFP8 = inputs("float", 8, "group", group_size=32, exponents=True)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 32))


def check(model, folder, activation, **parts):
    qk.save(model, folder, durable=False)
    checkpoint = open_checkpoint(folder)
    layer = checkpoint.manifest.layers["0.weight"]
    assert layer.attributes.get("activation") == activation
    names = {k.removeprefix("activation_"): v for k, v in layer.parts.items() if "activation_" in k}
    assert names.keys() == parts.keys()
    for role, name in names.items():
        assert TensorLoader(checkpoint, Registry()).tensor(name).equal(parts[role])
    assert not any(
        "activation_scale" in key or "activation_amax" in key for key in checkpoint.homes
    )
    if layer.encoding:
        qk.convert(folder, folder / "floats", to="float", allow_lossy=True)


def on(name, **settings):
    return recipe(mtq.INT8_DEFAULT_CFG, {"quantizer_name": f"*{name}_quantizer", "cfg": settings})


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (mtq.INT8_DEFAULT_CFG, STATIC_INT8),
        (mtq.INT8_SMOOTHQUANT_CFG, STATIC_INT8),
        (mtq.FP8_DEFAULT_CFG, STATIC_FP8),
        (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, inputs("float", 8, "token")),
        (mtq.NVFP4_DEFAULT_CFG, NVFP4),
        (mtq.MXFP8_DEFAULT_CFG, MXFP8),
        (mtq.INT4_AWQ_CFG, None),
        (on("input", num_bits=8, type="dynamic"), inputs("int", 8, "tensor")),
        (on("input", num_bits=8, axis=-1), None),
        (on("input", num_bits=8, narrow_range=True), None),
        (on("input", num_bits=8, axis=-1, type="dynamic"), "other"),
        (on("output", num_bits=8), None),
        (on("output", num_bits=8, type="dynamic"), "other"),
    ],
)
def test_modelopt(model, tmp_path, config, activation):
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(torch.randn(2, 4, 128)))
    static = activation in (STATIC_INT8, STATIC_FP8, NVFP4)
    check(model, tmp_path, activation, **{"amax": model[0].input_quantizer.amax} if static else {})


def test_modelopt_tokens_after_a_forward(model, tmp_path):
    mtq.quantize(model, copy.deepcopy(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG))
    model(torch.randn(2, 4, 128))
    check(model, tmp_path, inputs("float", 8, "token"))


@pytest.mark.parametrize("state", [compressed_tensors.frozen, compressed_tensors.compressed])
@pytest.mark.parametrize(
    ("preset", "activation", "parts"),
    [
        ("W4A16", None, {}),
        ("W8A8", inputs("int", 8, "token"), {}),
        ("FP8", STATIC_FP8, {"scale": "input_scale"}),
        ("NVFP4", NVFP4, {"divisor": "input_global_scale"}),
        ("MXFP8", MXFP8, {}),
    ],
)
def test_compressed_tensors(model, tmp_path, state, preset, activation, parts):
    state(preset)(model, None)
    check(model, tmp_path, activation, **{k: model[0]._parameters[v] for k, v in parts.items()})


def test_compressed_tensors_switched_off(model, tmp_path):
    compressed_tensors.frozen("FP8")(model, None).apply(disable_quantization)
    check(model, tmp_path, None)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (None, None),
        (Intx(torch.int8, "per_token", is_symmetric=False), ASYMMETRIC),
        (Intx(torch.int8, group_size=32), inputs("int", 8, "group", group_size=32)),
        (Intx(torch.int8, group_size=32, is_symmetric=False), "other"),
        (qat.Float8FakeQuantizeConfig(), inputs("float", 8, "token")),
        (qat.Float8FakeQuantizeConfig(hp_value_ub=5.0), "other"),
    ],
)
def test_qat(model, tmp_path, config, activation):
    weights = Intx(torch.int4, group_size=32)
    q.quantize_(model, qat.QATConfig(activation_config=config, weight_config=weights))
    check(model, tmp_path, activation)


@pytest.mark.parametrize("count", [1, 3])
def test_static_qat(model, tmp_path, count):
    config = Intx(torch.int8, "per_token", is_symmetric=False, is_dynamic=False)
    weights = Intx(torch.int4, group_size=32)
    q.quantize_(model, qat.QATConfig(activation_config=config, weight_config=weights))
    with torch.no_grad():
        model(torch.randn(count, 128))
    found = model[0].activation_fake_quantizer
    parts = {"scale": found.scale, "zero_point": found.zero_point} if count == 1 else {}
    check(model, tmp_path, STATIC_INT8 | {"symmetric": False} if parts else None, **parts)


def test_converted_qat(model, tmp_path):
    quantizer = qat.Int8DynActInt4WeightQATQuantizer(32)
    check(quantizer.convert(quantizer.prepare(model)), tmp_path, ASYMMETRIC)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (q.Int8WeightOnlyConfig(), None),
        (q.Int8DynamicActivationInt8WeightConfig(), inputs("int", 8, "token")),
        (q.Int8DynamicActivationIntxWeightConfig(torch.int4), ASYMMETRIC),
    ],
)
def test_torchao_configs(model, tmp_path, config, activation):
    q.quantize_(model, config)
    check(model, tmp_path, activation)


def holding(model, weight):
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return model


@pytest.mark.parametrize("symmetric", [True, False])
def test_static_int8_tensors(model, tmp_path, symmetric):
    parts = {"scale": torch.full((1, 1), 0.02)}
    if not symmetric:
        parts["zero_point"] = torch.full((1, 1), 3, dtype=torch.int8)
    mapping = q.MappingType.SYMMETRIC if symmetric else q.MappingType.ASYMMETRIC
    weight = Int8Tensor.from_hp(
        model[0].weight.data,
        q.PerRow(),
        act_quant_kwargs=QuantizeTensorToInt8Kwargs(q.PerTensor(), mapping),
        **{f"act_quant_{role}": part for role, part in parts.items()},
    )
    check(holding(model, weight), tmp_path, STATIC_INT8 | {"symmetric": symmetric}, **parts)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"granularity": q.PerTensor()}, inputs("float", 8, "tensor")),
        ({"granularity": q.PerBlock([1, 128])}, inputs("float", 8, "group", group_size=128)),
        ({"float8_dtype": torch.float8_e5m2}, "other"),
    ],
)
def test_float8_tensors(model, tmp_path, settings, activation):
    settings = QuantizeTensorToFloat8Kwargs(**settings)
    weight = Float8Tensor.from_hp(model[0].weight.data, act_quant_kwargs=settings)
    check(holding(model, weight), tmp_path, activation)


def test_mx_tensors(model, tmp_path):
    settings = QuantizeTensorToMXKwargs()
    weight = MXTensor.to_mx(model[0].weight.data, torch.float8_e4m3fn, act_quant_kwargs=settings)
    check(holding(model, weight), tmp_path, MXFP8)


@pytest.mark.parametrize("static", [True, False])
def test_nvfp4_tensors(model, tmp_path, static):
    parts = {"scale": torch.tensor(0.01)} if static else {}
    weight = NVFP4Tensor.to_nvfp4(
        model[0].weight.data,
        act_per_tensor_scale=parts.get("scale"),
        act_quant_kwargs=QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=not static),
    )
    check(holding(model, weight), tmp_path, NVFP4 if static else "other", **parts)
