"""Block, row and tensor FP8, against transformers and compressed-tensors."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from transformers.integrations import finegrained_fp8

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from quantkeep.formats.detect import described
from tests.formats.folders import digests, floats_of, schemes, write_folder
from tests.support.architectures import LLAMA


def quantize(key, weight, block, **options):
    settings = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    writer = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=settings))
    return writer.convert({key: weight})


def dequantize(codes, scale, dtype=torch.bfloat16):
    return finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scale, dtype)


def config(dtype="bfloat16", **settings):
    return {"dtype": dtype, "quantization_config": {"quant_method": "fp8"} | settings}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def layer_of(folder, key="a.weight"):
    return described(open_checkpoint(folder)).manifest.layers[key]


@pytest.mark.parametrize(
    ("dtype", "block", "scale_fmt"),
    [
        (torch.bfloat16, [128, 128], "float"),
        (torch.float32, [32, 64], "float"),
        (torch.float16, [128, 128], "ue8m0"),
    ],
)
def test_a_model_has_the_weights_that_transformers_loads(dtype, block, scale_fmt):
    model, tensors = LLAMA.to(dtype).build(), {}
    for key, value in model.named_parameters():
        value = value.detach()
        linear = key.endswith("proj.weight")
        tensors |= quantize(key, value, block, scale_fmt=scale_fmt) if linear else {key: value}
    settings = config(str(dtype)[6:], weight_block_size=block, scale_fmt=scale_fmt)
    folder = write_folder(tensors, model.config.to_dict() | settings, sharded=True)
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    expected = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=asked)

    report = qk.convert(folder, "floats", to="float")
    loaded = transformers.LlamaForCausalLM.from_pretrained("floats")
    assert digests(loaded.state_dict()) == digests(expected.state_dict())
    assert schemes(folder) == dict.fromkeys(report.converted, f"fp8 e4m3 {block[0]}x{block[1]}")
    assert len(report.converted) == 14


@pytest.mark.parametrize("shape", [(192, 256), (576, 200), (5, 7), (1100, 1000)])
def test_short_last_blocks_follow_the_config(shape):
    whole = quantize("a.weight", randn(*(-(-side // 128) * 128 for side in shape)), [128, 128])
    codes, scale = whole["a.weight"][: shape[0], : shape[1]], whole["a.weight_scale_inv"]
    folder = write_folder(whole | {"a.weight": codes}, config(weight_block_size=[128, 128]))
    expected = FP8BlockDequantizer()._create_dequantized_weight(codes, scale)
    assert digests(floats_of(folder)) == digests({"a.weight": expected})


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("rows", [64, 48, 33])
def test_each_expert_of_a_stack_has_its_own_blocks(rows, scale_fmt):
    key = "experts.down_proj"
    whole = quantize(key, randn(3, 64, 96), [32, 32], scale_fmt=scale_fmt)
    folder = write_folder(whole | {key: whole[key][:, :rows]}, config(weight_block_size=[32, 32]))
    expected = dequantize(*whole.values())[:, :rows]
    assert digests(floats_of(folder)) == digests({key: expected})


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_scale_for_a_tensor_under_each_name(name, shape):
    codes, scale = quantize("a.weight", randn(200, 136), None).values()
    scale = scale.bfloat16()
    folder = write_folder({"a.weight": codes, f"a.{name}": scale.view(shape)}, config("float32"))
    expected = dequantize(codes, scale, torch.float32)
    assert digests(floats_of(folder)) == digests({"a.weight": expected})
    assert schemes(folder) == {"a.weight": "fp8 e4m3 tensor"}


@pytest.mark.parametrize(
    ("method", "key", "shape", "block"),
    [
        ("fbgemm_fp8", "a.weight", (24, 40), [1, 40]),
        ("fbgemm_fp8", "experts.down_proj", (3, 24, 40), [1, 40]),
        ("fbgemm_fp8", "experts.gate_up_proj", (3, 24, 40), [24, 1]),
        ("fp8", "experts.down_proj", (3, 24, 40), [24, 40]),
        ("fp8", "experts.gate_up_proj", (3, 24, 40), [12, 40]),
    ],
)
def test_scales_for_rows_and_for_experts(method, key, shape, block):
    codes, scale = quantize(key, randn(*shape), block).values()
    settings = config(quant_method=method, activation_scale_ub=1200.0)
    folder = write_folder({key: codes, f"{key}_scale": scale}, settings)
    assert digests(floats_of(folder)) == digests({key: dequantize(codes, scale)})
    assert layer_of(folder, key).attributes["activation"]["strategy"] == "token"


def test_mxfp8_keeps_its_exponents_in_bytes():
    codes, scale = quantize("a.weight", randn(8, 96), [1, 32], scale_fmt="ue8m0").values()
    tensors = {"a.weight": codes, "a.weight_scale_inv": scale.view(torch.uint8)}
    folder = write_folder(tensors, config(quant_method="mxfp8"))
    assert digests(floats_of(folder)) == digests({"a.weight": dequantize(*tensors.values())})


def test_fp4_experts_lie_beside_fp8_layers():
    codes = (randn(8, 48) * 60).to(torch.int8)
    scale = torch.arange(110, 134, dtype=torch.uint8).view(8, 3).view(torch.float8_e8m0fnu)
    dense = quantize("a.weight", randn(128, 256), [128, 128])
    tensors = dense | {"w1.weight": codes, "w1.scale": scale}
    folder = write_folder(tensors, config(weight_block_size=[128, 128], expert_dtype="fp4"))
    expected = {"a.weight": dequantize(*dense.values()), "w1.weight": dequantize(codes, scale)}
    assert digests(floats_of(folder)) == digests(expected)


@pytest.mark.parametrize("name", ["input_scale", "act_scale"])
def test_static_scales_are_recorded_and_never_lost_silently(name):
    tensors = quantize("a.weight", randn(8, 32), None)
    tensors |= {f"a.{name}": torch.tensor(0.5), "attention.k_scale": torch.tensor(0.1)}
    folder = write_folder(tensors, config(activation_scheme="static"))
    layer = layer_of(folder)
    assert layer.parts["activation_scale"] == f"a.{name}"
    assert not layer.attributes["activation"]["dynamic"]
    with pytest.raises(qk.UnsupportedError, match="activation scales of a, attention"):
        floats_of(folder)
    with pytest.warns(qk.QuantkeepWarning, match="left out"):
        assert list(floats_of(folder, allow_lossy=True)) == ["a.weight"]


def test_an_untidy_config_and_a_quantkeep_copy_read_alike():
    tensors = quantize("a.weight", randn(256, 256), [128, 128])
    folder = write_folder(tensors)
    settings = config(quant_method="FP8", activation_scheme="Dynamic", fmt="e4m3", unknown=[1])
    text = json.dumps(settings, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    qk.convert(folder, "copy", to="quantkeep")
    expected = digests({"a.weight": dequantize(*tensors.values())})
    assert digests(floats_of(folder)) == digests(floats_of("copy")) == expected
    assert layer_of(folder).attributes["activation"]["group_size"] == 128


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"a.weight_scale_inv": None}, {}, "'a.weight' holds FP8 codes, but its scale is missing"),
        ({"a.weight": None}, {}, "'a.weight_scale_inv' is a scale that no FP8 weight uses"),
        ({"a.weight": randn(256, 256)}, {}, "is a scale that no FP8 weight uses"),
        ({"a.weight": randn(256, 256).char()}, {}, "'a.weight' has dtype I8"),
        ({"a.weight_scale_inv": torch.ones(2, 2).int()}, {}, "has dtype I32"),
        ({}, {"weight_block_size": [64, 64]}, r"shape \[2, 2\] where the config implies \[4, 4\]"),
        ({"a.weight_scale_inv": torch.ones(())}, {"weight_block_size": [128, 128]}, "implies"),
        ({}, {"weight_block_size": [0, 128]}, "not two positive integers"),
        ({}, {"weight_block_size": "128"}, "not two positive integers"),
        ({}, {"weight_block_size": None}, "takes a block size"),
        ({}, None, "takes a block size"),
        ({}, {"activation_scheme": "static"}, "'a.weight' has no activation scale"),
        ({}, {"activation_scheme": "other"}, "activation_scheme 'other'"),
    ],
)
def test_bad_input_is_refused(changes, settings, message):
    tensors = quantize("a.weight", randn(256, 256), [128, 128]) | changes
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    folder = write_folder(tensors, None if settings is None else config(**settings))
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.convert(folder, "floats", to="float")
    assert not Path("floats").exists()
