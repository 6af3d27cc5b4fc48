"""Files that MLX and mlx-lm wrote, against what they read from them."""

import json
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx_lm import utils as mlx_lm
from safetensors.torch import load_file

import quantkeep as qk
from tests.formats.folders import digests, floats_of, schemes, write_folder
from tests.formats.routes import assert_every_route
from tests.formats.state_files import assert_refused, edited
from tests.support import sweep

DTYPES = {mx.bfloat16: torch.bfloat16, mx.float16: torch.float16, mx.float32: torch.float32}
FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


def to_torch(array):
    return torch.from_numpy(np.array(array.astype(mx.float32))).to(DTYPES[array.dtype])


def quantized(name, shape=(6, 256), dtype=mx.bfloat16, **settings):
    """Return a module's tensors, and its weight as MLX reads them."""
    mx.random.seed(len(name))
    parts = mx.quantize(mx.random.normal(shape).astype(dtype), **settings)
    tensors = dict(zip(("weight", "scales", "biases"), parts, strict=False))
    weight = to_torch(mx.dequantize(*parts, **settings, dtype=dtype))
    return {f"{name}.{role}": x for role, x in tensors.items()}, {f"{name}.weight": weight}


def write(tensors, settings, **config):
    folder = Path(tempfile.mkdtemp(dir="."))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    config |= {"quantization": settings, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mixed(layers, dtype):
    tensors = {"norm.weight": mx.ones(3, dtype)}
    expected = {"norm.weight": to_torch(tensors["norm.weight"])}
    for name, settings in layers.items():
        own, weight = quantized(name, dtype=dtype, **settings)
        tensors, expected = tensors | own, expected | weight
    return tensors, expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_width_group_size_and_mode(dtype):
    layers = {
        f"b{bits}g{size}": {"bits": bits, "group_size": size}
        for bits, size in zip((2, 3, 4, 5, 6, 8), (32, 64, 128) * 2, strict=True)
    }
    layers |= {x: {"mode": x, "bits": b, "group_size": g} for x, (b, g) in FLOAT_MODES.items()}
    tensors, expected = mixed(layers | {"usual": {"bits": 8, "group_size": 32}}, dtype)
    folder = write(tensors, {"bits": 8, "group_size": 32} | layers)
    assert_every_route(folder, expected)
    assert schemes(folder).items() >= {("b3g64.weight", "int3 g64"), ("nvfp4.weight", "nvfp4")}


def test_float_modes_need_no_entry_and_keep_their_codes_in_compressed_tensors():
    tensors, expected = mixed({mode: {"mode": mode} for mode in FLOAT_MODES}, mx.bfloat16)
    folder = write(tensors, {"mode": "MXFP4", "bits": 4, "group_size": 32})
    assert_every_route(folder, expected, packs=True)


def test_an_entry_without_a_mode_is_affine_and_the_source_s_config_is_passed_over():
    tensors, expected = mixed({"a": {"mode": "mxfp4"}, "b": {"bits": 8}}, mx.bfloat16)
    folder = write(tensors, {})
    settings = {"mode": "mxfp4", "bits": 4, "group_size": 32, "b": {"bits": 8}, "norm": False}
    config = {"quantization": settings, "quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_bytes(json.dumps(config).encode("utf-8-sig"))
    assert digests(floats_of(folder)) == digests(expected)
    with pytest.raises(qk.UnsupportedError, match="portable=True"):
        qk.load(folder, torch.nn.Module())


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_symmetric_layers_round_once_if_quantkeep_wrote_them(bits):
    tensors, _ = quantized("a", bits=bits)
    tensors["a.biases"] = tensors["a.scales"] * -(2 ** (bits - 1))
    parts = [tensors[f"a.{role}"] for role in ("weight", "scales", "biases")]
    folder = write(tensors, {"bits": bits, "group_size": 64})
    assert_every_route(folder, {"a.weight": to_torch(mx.dequantize(*parts, bits=bits))}, packs=True)
    parts[1:] = (part.astype(mx.float32) for part in parts[1:])
    qk.save(load_file(folder / "model.safetensors"), "ours")
    shutil.copy(folder / "config.json", "ours")
    once = to_torch(mx.dequantize(*parts, bits=bits)).bfloat16()
    assert floats_of("ours")["a.weight"].equal(once)


@pytest.mark.parametrize("padding", range(4))
def test_experts_come_apart_wherever_their_stack_lies(padding):
    from mlx_lm.models.switch_layers import SwitchLinear

    tensors, whole = quantized("mlp.switch_mlp.up_proj", (11, 4, 64), mx.float32, bits=3)
    expected = {
        f"mlp.experts.{at}.up_proj.weight": x for at, x in enumerate(next(iter(whole.values())))
    }
    down = SwitchLinear(32, 4, 11).to_quantized(16, 4, "nvfp4", global_scale=True)
    tensors |= {f"mlp.switch_mlp.down_proj.{key}": x for key, x in down.parameters().items()}
    for at in range(11):
        options = {"mode": "nvfp4", "global_scale": down.global_scale[at], "dtype": mx.float32}
        weight = mx.dequantize(down.weight[at], down.scales[at], **options)
        expected[f"mlp.experts.{at}.down_proj.weight"] = to_torch(weight)
        expected[f"mlp.experts.{at}.down_proj.bias"] = to_torch(down.bias[at])
    tensors["x" * (1 + padding)], expected["x" * (1 + padding)] = mx.ones(1), torch.ones(1)
    assert_every_route(write(tensors, {"bits": 3, "group_size": 64}, model_type="own"), expected)


def by_mlx_lm(model, name, **settings):
    """Do the steps of ``mlx_lm.convert`` that need no tokenizer. Return MLX's model too."""
    model.save_pretrained("float")
    config = json.loads(Path("float/config.json").read_text())
    loaded, config = mlx_lm.load_model(Path("float"), model_config=as_published(config))
    if settings:
        loaded, config = mlx_lm.quantize_model(loaded, config, **settings)
    mlx_lm.save_model(name, loaded)
    mlx_lm.save_config(config, Path(name, "config.json"))
    return loaded


def as_published(config):
    """Add the older names of settings, which published configs have and mlx-lm reads."""
    rope = config.get("rope_parameters") or {}
    experts = ("num_local_experts", "num_experts", "n_routed_experts")
    older = dict.fromkeys(experts, next(filter(None, map(config.get, experts)), None))
    older |= {"rope_theta": rope.get("rope_theta", 1e4), "head_dim": 32}
    older["partial_rotary_factor"] = rope.get("partial_rotary_factor")
    older["rope_scaling"] = rope if rope.get("rope_type", "default") != "default" else None
    inner = {"text_config": as_published(config["text_config"])} if "text_config" in config else {}
    return config | {k: v for k, v in older.items() if v and config.get(k) is None} | inner


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "mixtral"])
def test_a_model_gives_mlx_lm_s_logits(model_type):
    loaded = by_mlx_lm(sweep.build("causal", model_type), "mlx", group_size=32, bits=4)
    tokens = torch.arange(3, 11)[None]
    expected = to_torch(loaded(mx.array(tokens.numpy())))
    qk.convert("mlx", "floats", to="float")
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(
        "floats", output_loading_info=True
    )
    assert not any(report.values())
    assert "quantization" not in Path("floats/config.json").read_text()
    for model in (plain, qk.load("mlx", portable=True)):
        torch.testing.assert_close(model(tokens).logits, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"a.biases": None}, {}, "'a.biases' is missing"),
        ({"a.biases": torch.full((6, 4), torch.nan)}, {}, "'a.biases' holds a scale that is NaN"),
        ({}, {"bits": 8}, r"'a.scales' has shape \[6, 4\] where the config implies \[6, 2\]"),
        ({}, {"bits": 3}, "no whole groups of 64 codes of 3 bits"),
        ({}, {"bits": "4"}, "cannot be affine with '4' bits"),
        ({}, {"mode": "mxfp4"}, "cannot be mxfp4 with 4 bits in groups of 64"),
        ({}, {"mode": "other"}, "mode 'other'"),
        ({}, {"a": False}, "leaves its layer out"),
        ({}, None, "no config gives their bits"),
    ],
)
def test_bad_input_is_refused(tensors, settings, message):
    state = load_file(write(quantized("a")[0], {}) / "model.safetensors")
    config = {} if settings is None else {"quantization": {"bits": 4, "group_size": 64} | settings}
    assert_refused(write_folder(edited(state, tensors), config), message)
