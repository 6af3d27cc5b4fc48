import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs
from torchao.prototype.safetensors.safetensors_support import (
    flatten_tensor_state_dict,
    unflatten_tensor_state_dict,
)
from torchao.quantization.granularity import PerAxis, PerBlock, PerGroup, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import (
    QuantizeTensorToFloat8Kwargs,
    QuantizeTensorToInt8Kwargs,
)

import quantkeep as qk
from tests.formats.state_files import (
    assert_reads,
    assert_refused,
    edited,
    floats_of,
    live_schemes,
    manifest_of,
    schemes,
    write,
)
from tests.support.architectures import LLAMA_BF16

FIXTURES = Path(__file__).parent / "fixtures" / "torchao"
ASYMMETRIC = ao.MappingType.ASYMMETRIC
int8 = partial(ao.Int8Tensor.from_hp, granularity=PerRow())
intx = partial(ao.IntxUnpackedToInt8Tensor.from_hp, block_size=[1, 32], target_dtype=torch.int4)
float8 = ao.Float8Tensor.from_hp
mx = partial(MXTensor.to_mx, elem_dtype=torch.float4_e2m1fn_x2)
nvfp4 = partial(NVFP4Tensor.to_nvfp4, per_tensor_scale=torch.tensor(0.003))

WEIGHTS = {
    "int8": int8,
    "int8 tensor": partial(int8, granularity=PerTensor()),
    "int8 asymmetric groups": partial(int8, granularity=PerGroup(32), mapping_type=ASYMMETRIC),
    "int4": intx,
    "int3 asymmetric": partial(intx, target_dtype=torch.int3, mapping_type=ASYMMETRIC),
    "float8": float8,
    "float8 tensor": partial(float8, granularity=PerTensor(), float8_dtype=torch.float8_e5m2),
    "float8 blocks": partial(float8, granularity=PerBlock([128, 128])),
    "mxfp4": mx,
    "mxfp6": partial(mx, elem_dtype="fp6_e3m2"),
    "mxfp8 swizzled": partial(mx, elem_dtype=torch.float8_e4m3fn, is_swizzled_scales=True),
    "nvfp4": nvfp4,
    "nvfp4 swizzled": partial(nvfp4, per_tensor_scale=None, is_swizzled_scales=True),
}


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def saved(weight, **options):
    tensors, metadata = flatten_tensor_state_dict({"0.weight": weight, "0.bias": torch.ones(2)})
    return write(tensors, metadata=metadata, **options)


def expected(weight):
    return {"0.weight": weight.dequantize(), "0.bias": torch.ones(2)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WEIGHTS)
def test_each_class_against_the_library_s_loader(name, dtype):
    weight = WEIGHTS[name](random(128, 256, dtype=dtype))
    loaded = unflatten_tensor_state_dict(*flatten_tensor_state_dict({"0.weight": weight}))[0]
    source = saved(weight, shards=3)
    assert_reads(source, expected(loaded["0.weight"]))
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    assert schemes(source) == live_schemes(model)


@pytest.mark.parametrize(
    "quantize",
    [int8, float8, mx, nvfp4, partial(intx, block_size=[1, 1, 32])],
    ids=["int8", "float8", "mx", "nvfp4", "intx"],
)
def test_a_stack_of_experts(quantize):
    weight = quantize(random(3, 8, 64))
    tensors, metadata = flatten_tensor_state_dict({"mlp.experts.up_proj": weight})
    assert_reads(write(tensors, metadata=metadata), {"mlp.experts.up_proj": weight.dequantize()})


def test_smoothing_is_folded_into_the_weight():
    smoothing = random(64).abs()
    weight = int8(random(8, 64), act_pre_scale=smoothing)
    assert torch.equal(floats_of(saved(weight))["0.weight"], weight.dequantize() * smoothing)


def test_plain_int4():
    floats = floats_of(FIXTURES / "int4.safetensors")
    faked = load_file(FIXTURES / "int4_expected.safetensors")
    assert floats.keys() == faked.keys()
    assert torch.equal(floats["matrix.weight"], faked["matrix.weight"])
    assert torch.equal(floats["experts.up"], faked["experts.up"])
    # The oracle keeps its scales in float32, and a step is about 0.3.
    torch.testing.assert_close(floats["half.weight"], faked["half.weight"], atol=0.02, rtol=0)
    assert schemes(FIXTURES / "int4.safetensors")["experts.up"] == ("int4 g32", (3, 4, 64))


@pytest.mark.parametrize(
    ("config", "embeddings"),
    [
        (ao.Int8DynamicActivationInt8WeightConfig(), False),
        (ao.Float8WeightOnlyConfig(), False),
        (ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)), False),
        (ao.IntxWeightOnlyConfig(torch.int8, PerAxis(0)), True),
    ],
    ids=["int8", "float8", "int4", "embeddings"],
)
def test_what_transformers_saves(config, embeddings):
    LLAMA_BF16.build().save_pretrained("original")
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantization = transformers.TorchAoConfig(config, include_input_output_embeddings=embeddings)
    model = load("original", quantization_config=quantization)
    model.save_pretrained("source", max_shard_size="60kB")
    state = load("source").state_dict()
    weights = {key: value.dequantize() for key, value in state.items() if hasattr(value, "qdata")}
    assert len(weights) >= 14

    qk.convert("source", "kept", to="quantkeep")
    for source in ("source", "kept"):
        qk.convert(source, "floats", to="float")
        floats = load("floats").state_dict()
        assert all(torch.equal(floats[key], value) for key, value in (state | weights).items())


def described(kind, bits, strategy, symmetric=True, dynamic=True, **more):
    fields = {"type": kind, "bits": bits, "strategy": strategy}
    return fields | {"symmetric": symmetric, "dynamic": dynamic} | more


ONE = torch.full((1, 1), 0.1)
INPUTS = {
    "int8 tokens": (
        partial(int8, act_quant_kwargs=QuantizeTensorToInt8Kwargs(PerRow())),
        described("int", 8, "token"),
        [],
    ),
    "int8 static": (
        partial(
            int8, act_quant_kwargs=QuantizeTensorToInt8Kwargs(PerTensor()), act_quant_scale=ONE
        ),
        described("int", 8, "tensor", dynamic=False),
        ["activation_scale"],
    ),
    "int8 static asymmetric": (
        partial(
            int8,
            act_quant_kwargs=QuantizeTensorToInt8Kwargs(PerTensor(), ASYMMETRIC),
            act_quant_scale=ONE,
            act_quant_zero_point=torch.ones(1, 1, dtype=torch.int8),
        ),
        described("int", 8, "tensor", symmetric=False, dynamic=False),
        ["activation_scale", "activation_zero_point"],
    ),
    "intx": (
        partial(intx, activation_quantization="int8_asym_per_token"),
        described("int", 8, "token", symmetric=False),
        [],
    ),
    "float8 tensor": (
        partial(float8, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=PerTensor())),
        described("float", 8, "tensor"),
        [],
    ),
    "float8 groups": (
        partial(
            float8, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=PerBlock([1, 128]))
        ),
        described("float", 8, "group", group_size=128),
        [],
    ),
    "mxfp4": (
        partial(mx, act_quant_kwargs=QuantizeTensorToMXKwargs(torch.float4_e2m1fn_x2)),
        described("float", 4, "group", group_size=32, exponents=True),
        [],
    ),
    "nvfp4 static": (
        partial(
            nvfp4, act_quant_kwargs=QuantizeTensorToNVFP4Kwargs(), act_per_tensor_scale=ONE[0, 0]
        ),
        described("float", 4, "group", group_size=16),
        ["activation_scale"],
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_input_quantization_is_recorded(name):
    quantize, activation, static = INPUTS[name]
    weight = quantize(random(8, 128))
    source = saved(weight)
    manifest = manifest_of(source)
    layer = manifest.layers["0.weight"]
    assert layer.scheme.endswith(", activations")
    assert layer.attributes["activation"] == activation
    assert [role for role in layer.parts if role.startswith("activation")] == static
    assert manifest.calibrated == (["0"] if static else [])
    assert_reads(source, expected(weight), allow_lossy=bool(static))


def test_a_static_scale_for_each_token_is_calibrated_but_not_described():
    kwargs, scales = QuantizeTensorToInt8Kwargs(PerRow()), torch.ones(4, 1)
    source = saved(int8(random(8, 64), act_quant_kwargs=kwargs, act_quant_scale=scales))
    assert "activation" not in manifest_of(source).layers["0.weight"].attributes
    assert_refused(source, "calibrated activation scales of 0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0._weight_scale": None}, "'0._weight_scale' is missing"),
        ({"0._weight_qdata": None}, "'0._weight_qdata' is missing"),
        ({"0._weight_scale": torch.ones(2, 8)}, r"has shape \[2, 8\]"),
        ({"0._weight_qdata": torch.ones(8, 64)}, "has dtype F32, not I8"),
        ({"0._weight_zero_point": torch.ones(8, 2), "0._weight_scale": torch.ones(8, 2)}, "apart"),
        ({"0.weight": torch.ones(8, 64)}, "both as floats and as codes"),
        ({"1._weight_scale": torch.ones(1)}, "a scale that no quantized weight uses"),
    ],
)
def test_bad_tensors(changes, message):
    tensors, metadata = flatten_tensor_state_dict({"0.weight": intx(random(8, 64))})
    assert_refused(write(edited(tensors, changes), metadata=metadata), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": [1, 16]}, r"where the config implies \[8, 4\]"),
        ({"block_size": [1, 0]}, "has the block_size"),
        ({"dtype": {"_type": "torch.dtype", "_data": "load"}}, "has the dtype 'load'"),
        ({"target_dtype": "uint4"}, "has the target_dtype 'uint4'"),
        ({"_type": "Int2Tensor"}, "unknown class 'Int2Tensor'"),
        ({"_type": "Int4TilePackedTo4dTensor"}, "depends on the kind of GPU"),
        ({"_tensor_data_names": ["qdata", "scale"]}, "zero_point' is not among the parts"),
        ({"_tensor_data_names": ["qdata", "scale", "rotation"]}, "rotation' is an unknown part"),
        ({"_data": 1}, "not torchao's JSON"),
    ],
)
def test_bad_metadata(changes, message):
    tensors, metadata = flatten_tensor_state_dict({"0.weight": intx(random(8, 64))})
    record = json.loads(metadata["0.weight"])
    (record if next(iter(changes)).startswith("_") else record["_data"]).update(changes)
    assert_refused(write(tensors, metadata={"0.weight": json.dumps(record)}), message)


def test_codes_whose_metadata_was_lost():
    tensors, _ = flatten_tensor_state_dict({"mlp.experts.up": int8(random(2, 8, 64))})
    assert_refused(write(tensors), "_up_qdata' holds torchao's codes, but the header's metadata")


def test_an_untidy_config():
    weight = int8(random(8, 64))
    config = {"quantization_config": {"quant_method": "TorchAO", "new": 1}}
    assert_reads(saved(weight, config=config), expected(weight))
