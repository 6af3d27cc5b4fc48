"""Codes never become weights without their scales, by a guessed convention or by a bad scale."""

import json
import math
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.main import main
from tests.formats import gguf_files
from tests.formats.folders import digests, floats_of, write_folder

FIXTURES = Path(__file__).parent / "fixtures"
TARGETS = ("float", "compressed-tensors", "quantkeep")
FP8 = torch.linspace(-400, 400, 512).view(16, 32).to(torch.float8_e4m3fn)
INT8 = torch.arange(512).view(16, 32).to(torch.int8)


def gptqmodel(name, dtype="bfloat16", **changes):
    settings = json.loads((FIXTURES / "fp8" / name / "quantize_config.json").read_text())
    tensors = load_file(FIXTURES / "fp8" / name / "model.safetensors")
    return tensors, {"dtype": dtype, "quantization_config": settings | changes}


def assert_every_verb_refuses(path, message, portable=True):
    calls = [lambda: qk.diff(path, path)]
    calls += [lambda to=to: qk.convert(path, "out", to=to) for to in TARGETS]
    calls += [lambda: qk.load(path, nn.Linear(1, 1), portable=True)] * portable
    for call in calls:
        with pytest.raises(qk.QuantkeepError, match=message):
            call()
    assert main(["dequantize", str(path), "out"]) == 1
    assert main(["quantize", str(path), "out", "--scheme", "int8"]) == 1
    assert not Path("out").exists()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["tensor", "row", "block", "dynamic"])
def test_gptqmodel_s_scales_divide(name, dtype):
    expected = json.loads((FIXTURES / "fp8/expected.json").read_text())[f"{name} {dtype}"]
    folder = write_folder(*gptqmodel(name, dtype))
    floats = floats_of(folder)
    assert digests(floats) == expected
    qk.convert(folder, "copy", to="quantkeep")
    assert digests(floats_of("copy")) == expected
    qk.convert(folder, "served", to="compressed-tensors", allow_lossy=True)
    torch.testing.assert_close(floats_of("served"), floats, atol=0.01, rtol=0.02)


def test_gptqmodel_s_own_file_of_settings_is_enough():
    expected = json.loads((FIXTURES / "fp8/expected.json").read_text())["dynamic bfloat16"]
    assert digests(floats_of(FIXTURES / "fp8/dynamic")) == expected


def test_a_divisor_too_large_for_float16_does_not_make_zeros():
    tensors, config = gptqmodel("row", "float16")
    assert max(scale.max() for key, scale in tensors.items() if "scale" in key) > 65504
    expected = floats_of(write_folder(*gptqmodel("row", "float32")), dtype=torch.float16)
    assert digests(floats_of(write_folder(tensors, config))) == digests(expected)


def test_without_a_config_a_scale_that_may_divide_is_refused():
    assert_every_verb_refuses(write_folder(gptqmodel("tensor")[0]), "scale_inv' may multiply")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        ({"weight_scale_method": "column"}, "weight_scale_method"),
        ({"scale_fmt": "log2"}, "scale_fmt"),
        ({"scale_mode": "reciprocal"}, "scale_mode"),
        ({"dynamic": {".*up": {"weight_scale_semantics": "direct"}}}, "weight_scale_semantics"),
    ],
)
def test_an_unknown_convention_is_refused_by_name(changes, name):
    assert_every_verb_refuses(write_folder(*gptqmodel("row", **changes)), f"sets {name} to")


def test_an_unknown_convention_is_refused_for_other_methods_too():
    config = json.loads((FIXTURES / "gptq/llama/config.json").read_text())
    config["quantization_config"]["scale_semantics"] = "inverse"
    folder = write_folder(load_file(FIXTURES / "gptq/llama/model.safetensors"), config)
    assert_every_verb_refuses(folder, "sets scale_semantics to")


@pytest.mark.parametrize(
    ("key", "codes", "name", "shape"),
    [
        ("wo.weight", FP8, "wo.qscale_weight", ()),
        ("wo.weight", FP8, "wo.scale", (1, 1)),
        ("wo.weight", FP8, "wo.alpha", (16,)),
        ("wo.weight", FP8, "scales.wo", (16,)),
        ("wo.weight", FP8, "wo.weight_quantizer.scale", ()),
        ("wo.weight", INT8, "wo.scales", (16,)),
        ("wo.kernel", INT8, "wo.absmax", (16,)),
        ("experts.w13", FP8, "experts.w13_scale", (16, 1)),
    ],
)
def test_codes_beside_a_scale_of_any_name_are_refused(key, codes, name, shape):
    state, message = {key: codes, name: torch.full(shape, 0.01)}, f"'{key}' holds codes.*'{name}'"
    save_file(state, "consolidated.safetensors")
    assert_every_verb_refuses("consolidated.safetensors", message)
    torch.save(state, "model.pth")
    assert_every_verb_refuses("model.pth", message, portable=False)
    with pytest.raises(qk.UnsupportedError, match=message):
        qk.save(state, "out", dequantize=True)
    qk.save(state | qk.quantize(nn.Linear(8, 8), "int8").state_dict(prefix="other."), "mixed")
    with pytest.raises(qk.UnsupportedError, match=message):
        qk.convert("mixed", "out", to="float")
    assert digests({key: qk.load_state_dict("mixed")[key]}) == digests({key: codes})


def test_a_legacy_file_is_held_to_the_same_rules():
    torch.save({"wo.weight": INT8}, "model.pt")
    assert_every_verb_refuses("model.pt", "'wo.weight' holds codes", portable=False)
    torch.save({"wo.weight": FP8}, "pytorch_model.bin")
    Path("config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert_every_verb_refuses(
        "pytorch_model.bin", "'wo.weight' holds FP8 codes, but its scale", portable=False
    )


def test_a_second_scale_beside_a_known_layer_is_refused():
    tensors = {"a.weight": FP8, "a.weight_scale_inv": torch.tensor(0.5), "a.scale2": torch.ones(1)}
    folder = write_folder(tensors, {"quantization_config": {"quant_method": "fp8"}})
    assert_every_verb_refuses(folder, "'a.scale2' is a scale")


def test_plain_fp8_and_a_model_s_own_scales_are_read():
    state = {
        "attn.qkv.weight": FP8,
        "attn.qkv.bias": torch.ones(16),
        "attn.norm.scale": torch.ones(16),
        "attn.scale": torch.ones(()),
        "attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8),
        "block.scale_shift_table": FP8.clone(),
        "text_projection": FP8.clone(),
        "logit_scale": torch.ones(()),
        "router.weight": torch.ones(4, 4),
        "router.scale": torch.ones(4),
        "cast.weight": FP8.clone(),
        "cast.gain": FP8[0].clone(),
    }
    torch.save(state, "model.pt")
    qk.save(state, "saved", dequantize=True)
    for source in (write_folder(state), "model.pt", "saved"):
        assert digests(floats_of(source)) == digests(state)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_among_nvfp4_s_block_scales_is_named(byte):
    scale = torch.full((16, 2), 0x38, dtype=torch.uint8)
    scale[9, 1] = byte
    tensors = {"a.weight": INT8[:, :16].view(torch.uint8), "a.weight_scale_2": torch.ones(())}
    tensors["a.weight_scale"] = scale.view(torch.float8_e4m3fn)
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    assert_every_verb_refuses(write_folder(tensors, config), "'a.weight_scale' holds .* NaN")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["gptq/llama", "awq/llama", "compressed_tensors/compressed"])
def test_a_scale_that_is_not_finite_is_named(name, value):
    tensors = load_file(FIXTURES / name / "model.safetensors")
    key = [key for key in tensors if key.endswith(("scales", "weight_scale"))][-1]
    tensors[key].view(-1)[-1] = value
    folder = write_folder(tensors, json.loads((FIXTURES / name / "config.json").read_text()))
    assert_every_verb_refuses(folder, f"{folder.name}: tensor '{key}' holds a scale")


def test_a_divisor_of_zero_is_named():
    tensors, config = gptqmodel("row")
    tensors["mlp.up.weight_scale_inv"][3] = 0
    assert_every_verb_refuses(write_folder(tensors, config), "up.weight_scale_inv' .* of zero")


@pytest.mark.filterwarnings("ignore:.*keep GGUF's names")
@pytest.mark.parametrize(
    "name",
    [
        "Q4_0",
        "Q4_1",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_XS",
        "IQ2_XS",
        "IQ1_M",
        "TQ1_0",
    ],
)
def test_a_nan_inside_gguf_blocks_is_found_where_the_gguf_package_meets_it(name):
    kind = gguf_files.Type[name]
    size, spoilt = gguf.GGML_QUANT_SIZES[kind][1], 0
    spans = [slice(at, at + 2) for at in (0, 2, size - 4, size - 2)] + [slice(None)]
    for span in spans:
        blocks = np.zeros((3, size), np.uint8)
        blocks[2, span] = 0xFF
        path = gguf_files.write(Path("m.gguf"), "other", {"a.weight": (blocks, kind)})
        if np.isfinite(gguf.dequantize(blocks, kind)).all():
            floats_of(path)
        else:
            spoilt += 1
            assert_every_verb_refuses(path, f"'a.weight.{name.lower()}' holds a scale that is NaN")
    assert spoilt


@pytest.mark.parametrize("scheme", ["int8", "nf4", "mxfp4", "nvfp4", "torchao"])
def test_a_live_model_with_a_nan_scale_is_saved_exactly_but_not_exported(scheme):
    model = nn.Sequential(nn.Linear(64, 8))
    if scheme == "torchao":
        quantize_(model, Int8WeightOnlyConfig())
        scale = model[0].weight.scale
    else:
        scale = qk.quantize(model, scheme)[0].weight._part1
    scale.view(torch.uint8)[-1] = 0xFF
    qk.save(model, "exact")
    restored = qk.load("exact", nn.Sequential(nn.Linear(64, 8)))
    assert digests(restored.state_dict()) == digests(model.state_dict())
    message = "holds a scale that is NaN.*'0.weight'"
    assert_every_verb_refuses("exact", message)
    torch.save(model.state_dict(), "model.pt")
    assert_every_verb_refuses("model.pt", message, portable=False)
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.dequantize(model)
