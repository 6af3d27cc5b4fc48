"""Files that MLX and mlx-lm wrote, against what they read from them."""

import json
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkeep as qk
from tests.formats.folders import digests, floats_of, schemes, write_folder
from tests.formats.mlx_files import DTYPES, TOKENS, to_torch, vision_config, write_model
from tests.formats.routes import assert_every_route
from tests.formats.state_files import assert_refused, edited

FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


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


HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
DELTA |= {f"linear_{name}_head_dim": 32 for name in ("key", "value")}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
EVERY_SECOND = {"full_attention_interval": 2}
GEMMA4 = {"vocab_size_per_layer_input": 128, "global_head_dim": 32, "enable_moe_block": True}
GEMMA4 |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GRANITE = HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_d_head": 32}
GRANITE |= {"position_embedding_type": "rope"}
NAMED = {"layer_types": ["mamba", "attention"], "rope_theta": 1e4, "time_step_limit": (0, 1e9)}
MODELS = {
    "llama": ("llama",),
    "mixtral": ("mixtral",),
    "qwen3_moe": ("qwen3_moe",),
    "deepseek_v3": ("deepseek_v3", {"qk_nope_head_dim": 32}),
    "gpt_oss": ("gpt_oss",),
    "gpt2": ("gpt2", {"n_inner": 256}, {"n_ctx": 1024}),
    "gpt_neox": (
        "gpt_neox",
        {"intermediate_size": 256},
        {"rotary_emb_base": 1e4, "rotary_pct": 0.25},
    ),
    "apertus": ("apertus", {}, {"mlp_bias": False, "post_norm": False, "qk_norm": True}),
    "laguna": ("laguna",),
    "granitemoe": ("granitemoe",),
    "granite 4": ("granitemoehybrid", GRANITE, NAMED),
    "dense granite 4": ("granitemoehybrid", GRANITE | {"num_local_experts": 0}, NAMED),
    "qwen3_next": ("qwen3_next", DELTA, EVERY_SECOND),
    "qwen3_5": ("qwen3_5", DELTA, EVERY_SECOND),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA, EVERY_SECOND),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}, {"norm_topk_prob": True, "tie_word_embeddings": False}),
    "qwen2_5_vl": ("qwen2_5_vl",),
    "gemma3": ("gemma3", SLIDING, {"sliding_window_pattern": 2, "rope_theta": 1e6}),
    "gemma4": ("gemma4", GEMMA4, {"global_head_dim": 32}),
    "llama4": (
        "llama4",
        {"num_experts_per_tok": 1, "num_hidden_layers": 4},
        {"attention_bias": False, "rope_scaling": None},
    ),
    "mistral3": ("mistral3",),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_mlx_lm_s_logits(name):
    expected = write_model(*MODELS[name], group_size=32, bits=4)
    qk.convert("mlx", "floats", to="float")
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(
        "floats", output_loading_info=True
    )
    assert not any(report.values())
    assert "quantization" not in Path("floats/config.json").read_text()
    for model in (plain, qk.load("mlx", portable=True)):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=2e-3, rtol=1e-3)


def test_floats_are_put_back_too():
    expected = write_model(*MODELS["qwen3_next"])
    qk.convert("mlx", "floats", to="float")
    plain = transformers.AutoModelForCausalLM.from_pretrained("floats")
    torch.testing.assert_close(plain(TOKENS).logits, expected, atol=2e-3, rtol=1e-3)


WITH_TOWERS = json.loads((Path(__file__).parent / "fixtures/mlx_vlm/shapes.json").read_text())


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_transformers_has_a_place_for_each_tensor_of_mlx_vlm(name):
    tensors = {key: mx.zeros(shape) for key, shape in WITH_TOWERS[name].items()}
    qk.convert(
        write(tensors, {"bits": 4, "group_size": 64}, **vision_config(name)), "floats", to="float"
    )
    auto = transformers.AutoModelForImageTextToText
    assert not any(auto.from_pretrained("floats", output_loading_info=True)[1].values())


@pytest.mark.parametrize(("model_type", "name"), [("falcon_h1", "a"), ("novel", "vision_tower.a")])
def test_a_model_that_is_not_put_back_is_warned_of(model_type, name):
    tensors, expected = quantized(name)
    folder = write(tensors, {"bits": 4, "group_size": 64}, model_type=model_type)
    with pytest.warns(qk.QuantkeepWarning, match="keep MLX's names and layout"):
        assert digests(floats_of(folder)) == digests(expected)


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
