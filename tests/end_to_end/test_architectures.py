"""Each kind of architecture through quantizing, loading and exporting, judged by transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as q

import quantkeep as qk
from quantkeep.cli.main import main
from tests.support import files_of, sweep
from tests.support.sweep import build, command, output, plainly_loaded, reference

DOZEN = [
    ("causal", "llama"),
    ("causal", "gpt_neox"),  # Its head is renamed.
    ("causal", "ctrl"),  # Its embedding is called "w".
    ("causal", "mixtral"),  # Its experts are renamed and stacked.
    ("causal", "deepseek_v3"),
    ("causal", "llama4_text"),  # Its files hold stacks, of inputs by outputs.
    ("causal", "mamba"),  # It has convolutions.
    ("image-text", "llava"),
    ("image-text", "qwen3_vl"),
    ("seq2seq", "t5"),  # Its initializer reads its layers' weights.
    ("masked", "bert"),
    ("image", "vit"),
]
MIXTURES = ["mixtral", "qwen3_moe", "llama4_text", "gpt_oss"]
SERVED = ["--to", "compressed-tensors"]
HERE = Path()


def packed(model_type, *flags, kind="causal", dtype=torch.float32):
    model = build(kind, model_type).to(dtype)
    model.save_pretrained("float")
    command("quantize", "float", "packed", *(flags or ["--scheme", "int8"]))
    return model


def quantized_keys(state):
    return {key for key, value in state.items() if isinstance(value, qk.QuantizedTensor)}


def settings_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(("kind", "model_type"), DOZEN)
def test_every_route_is_right(kind, model_type):
    found = sweep.outcomes(kind, build(kind, model_type), HERE)
    assert {route: outcome for route, (outcome, _) in found.items()} == dict.fromkeys(
        sweep.ROUTES, "right"
    ), found


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [*DOZEN, *(("causal", name) for name in ("gpt_oss", "cohere", "biogpt", "rwkv", "gpt2"))],
)
def test_files_and_live_models_get_the_same_weights(kind, model_type):
    live = qk.quantize(packed(model_type, "--scheme", "nvfp4", kind=kind), "nvfp4").state_dict()
    loaded = qk.load("packed").state_dict()
    assert quantized_keys(loaded) == quantized_keys(live)
    assert all(torch.equal(loaded[key] + 0, value + 0) for key, value in live.items())


def test_a_saved_models_classes_say_what_is_a_layer():
    model = nn.Sequential(nn.Embedding(8, 64), nn.LayerNorm((8, 64)), nn.Linear(64, 64))
    qk.save(model, "float")
    command("quantize", "float", "packed", "--scheme", "int8")
    assert quantized_keys(qk.load_state_dict("packed")) == {"2.weight"}


def test_a_lora_is_no_model_to_quantize(capsys):
    import peft

    peft.get_peft_model(build("causal", "llama"), peft.LoraConfig()).save_pretrained("lora")
    assert main(["quantize", "lora", "packed", "--scheme", "int8"]) == 1
    assert "LoRA adapter" in capsys.readouterr().err
    assert not Path("packed").exists()


def test_routers_and_towers_stay_floats_unless_asked_for():
    model = qk.quantize(build("image-text", "llava"), "int8")
    assert all("language_model" in key for key in quantized_keys(model.state_dict()))
    model = qk.quantize(build("image-text", "llava"), "int8", include="vision_tower")
    assert any("vision_tower" in key for key in quantized_keys(model.state_dict()))
    model = qk.quantize(build("causal", "llama4_text"), "int8")
    assert not any("router" in key for key in quantized_keys(model.state_dict()))


@pytest.mark.parametrize("model_type", MIXTURES)
@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_a_live_mixture_is_saved_restored_and_exported(model_type, scheme):
    (model := build("causal", model_type)).save_pretrained("float")
    wanted = output("causal", qk.quantize(model, scheme))
    assert sum("experts" in key for key in quantized_keys(model.state_dict())) == 4
    qk.save(model, "saved")
    assert torch.equal(output("causal", qk.load("saved")), wanted)
    assert torch.equal(output("causal", qk.load("saved", portable=True)), wanted)

    qk.save(model, "live", dequantize=True)
    qk.convert("saved", "stored", to="float")
    for folder in ("live", "stored"):
        keys = load_file(f"{folder}/model.safetensors").keys()
        assert keys == load_file("float/model.safetensors").keys()
        assert error(output("causal", plainly_loaded(model, folder)), wanted) < 1e-5
    assert error(output("causal", qk.dequantize(model)), wanted) < 1e-5


@pytest.mark.parametrize(("kind", "model_type"), [("causal", "mixtral"), ("image-text", "llava")])
@pytest.mark.filterwarnings("ignore:Not every runtime")
def test_another_librarys_model_is_exported_under_the_published_names(kind, model_type):
    (model := build(kind, model_type)).save_pretrained("float")
    q.quantize_(model.model, q.Int8WeightOnlyConfig())
    qk.save(model, "export", dequantize=True)
    keys = load_file("export/model.safetensors").keys()
    assert keys == load_file("float/model.safetensors").keys()
    qk.save(model, "saved")
    qk.convert("saved", "served", to="compressed-tensors")
    wanted = output(kind, plainly_loaded(model, "export"))
    assert error(output(kind, plainly_loaded(model, "served")), wanted) < 1e-5


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_served_experts_come_back(model_type):
    model = packed(model_type)
    command("convert", "packed", "served", *SERVED)
    wanted = output("causal", reference(model, HERE))
    assert error(output("causal", qk.load("served", portable=True)), wanted) < 1e-5
    command("dequantize", "served", "export")
    assert error(output("causal", plainly_loaded(model, "export")), wanted) < 1e-5
    assert qk.diff("packed", "served").equal


def test_stacks_that_the_format_cannot_pack_keep_their_values():
    model = packed("gpt_oss")
    with pytest.warns(qk.QuantkeepWarning, match=r"experts\.gate_up_proj.*room of floats"):
        qk.convert("packed", "served", to="compressed-tensors", runtime="transformers")
    wanted = output("causal", reference(model, HERE))
    assert error(output("causal", plainly_loaded(model, "served")), wanted) < 1e-5


def test_a_config_that_holds_infinity_is_built_again():
    model = build("causal", "nemotron_h")
    qk.save(model, "saved")
    assert list(qk.load("saved").config.time_step_limit) == [0, math.inf]
    qk.load("saved", build("causal", "nemotron_h"))


def test_names_are_never_guessed_for_a_model_that_is_renamed_and_cannot_be_built():
    build("causal", "mixtral").save_pretrained("float")
    config = json.loads(Path("float/config.json").read_text()) | {"architectures": ["Unknown"]}
    Path("float/config.json").write_text(json.dumps(config))
    command("quantize", "float", "packed", "--scheme", "int8")
    with pytest.raises(qk.LibraryError, match="under another name"):
        qk.convert("packed", "served", to="compressed-tensors")


def test_nvfp4_experts_need_a_runtime_that_reads_their_global_scales():
    packed("mixtral", "--scheme", "nvfp4", dtype=torch.bfloat16)
    with pytest.raises(qk.UnsupportedError, match=r"In transformers.*experts.*right in .*vllm"):
        qk.convert("packed", "served", to="compressed-tensors")
    assert not Path("served").exists()
    assert qk.convert("packed", "served", to="compressed-tensors", runtime="vllm").converted


def global_scales(folder, *layers):
    stored = load_file(f"{folder}/model.safetensors")
    return {stored[f"model.layers.1.{layer}_proj.weight_global_scale"].item() for layer in layers}


@pytest.mark.parametrize("route", ["file", "quantize", "fake_quantize", "freeze"])
@pytest.mark.filterwarnings("ignore:Not every runtime")
def test_fused_layers_share_one_global_scale(route):
    model = packed("llama", "--scheme", "nvfp4", dtype=torch.bfloat16)
    if route == "quantize":
        qk.save(qk.quantize(model, "nvfp4"), "packed")
    elif route != "file":
        qk.fake_quantize(model, "nvfp4").train()
        model.model.layers[1].self_attn.k_proj.weight.data *= 3  # As training might.
        output("causal", model)
        qk.save(qk.freeze(model.eval()) if route == "freeze" else model.eval(), "packed")
    qk.convert("packed", "served", to="compressed-tensors")
    assert len(global_scales("served", "self_attn.q", "self_attn.k", "self_attn.v")) == 1
    assert len(global_scales("served", "mlp.gate", "mlp.up")) == 1
    assert len(global_scales("served", "mlp.up", "mlp.down")) == 2


def test_a_fused_group_that_is_partly_packed_is_not_written_in_silence():
    packed("llama", "--scheme", "int8", "--exclude", "*.v_proj")
    with pytest.warns(qk.QuantkeepWarning, match=r"In vllm.*self_attn"):
        qk.convert("packed", "served", to="compressed-tensors")
    with pytest.raises(qk.UnsupportedError, match="right in transformers"):
        qk.convert("packed", "again", to="compressed-tensors", runtime="vllm")
    qk.convert("packed", "again", to="compressed-tensors", runtime="transformers")
    assert files_of("again") == files_of("served")


def test_every_float_layer_is_ignored():
    model = packed("llama", "--scheme", "int8", "--exclude", "*.down_proj")
    qk.convert("packed", "served", to="compressed-tensors")
    linears = {path for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    floats = {path for path in linears if path.endswith(("down_proj", "lm_head"))}
    assert set(settings_of("served")["ignore"]) & linears == floats


def test_one_scale_for_a_tensor_of_integers_is_repeated_for_each_row():
    model = build("causal", "llama")
    q.quantize_(model.model, q.Int8WeightOnlyConfig(granularity=q.PerTensor(), version=2))
    qk.save(model, "saved")
    assert not qk.convert("saved", "served", to="compressed-tensors").errors
    assert settings_of("served")["config_groups"]["group_0"]["weights"]["strategy"] == "channel"
    assert qk.diff("saved", "served").equal


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.filterwarnings("ignore:Not every runtime")
def test_fp4_runs_whatever_the_float_models_dtype(scheme, dtype):
    model = packed("llama", "--scheme", scheme, dtype=dtype)
    qk.convert("packed", "served", to="compressed-tensors")
    wanted = output("causal", reference(model, HERE))
    assert error(output("causal", plainly_loaded(model, "served")), wanted) < 0.03


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_dynamic_activations_are_run_saved_and_served(scheme):
    model = packed("llama", "--scheme", scheme, "--activations", "dynamic")
    weights_only = output("causal", reference(model, HERE))
    wanted = output("causal", qk.quantize(model, scheme, activations="dynamic"))
    loaded = qk.load("packed")
    assert torch.equal(output("causal", loaded), wanted)
    assert error(wanted, weights_only) > 1e-3

    qk.save(loaded, "again")
    for source in ("packed", "again"):
        qk.convert(source, "served", to="compressed-tensors")
        (group,) = settings_of("served")["config_groups"].values()
        inputs = group["input_activations"]
        assert (inputs["strategy"], inputs["dynamic"], inputs["num_bits"]) == ("token", True, 8)
    # The library takes 127.5 steps for int8 where vLLM's kernel and ours take 127.
    found = output("causal", plainly_loaded(model, "served"))
    assert error(found, wanted) < (2 if scheme == "int8" else 0.5) * error(weights_only, wanted)


def test_dynamic_activations_need_an_8_bit_scheme(capsys):
    assert main(["quantize", "a", "b", "--scheme", "int4", "--activations", "dynamic"]) == 2
    assert "fp8 and int8" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "llama4_text"])
@pytest.mark.parametrize(
    "flags", [["fp8", "--activations", "dynamic"], ["nvfp4"]], ids=["fp8", "nvfp4"]
)
def test_one_pass_writes_what_two_would(model_type, flags):
    packed(model_type, "--scheme", *flags, dtype=torch.bfloat16)
    command("convert", "packed", "twice", *SERVED, "--runtime", "vllm")
    for _ in range(2):  # The second run replaces its own result.
        command("quantize", "float", "once", "--scheme", *flags, *SERVED, "--runtime", "vllm")
    assert files_of("once") == files_of("twice")


def test_a_runtime_is_for_formats_that_runtimes_load():
    packed("llama")
    with pytest.raises(qk.UsageError, match="cannot load quantkeep's layout"):
        qk.convert("packed", "copy", to="quantkeep", runtime="vllm")
    with pytest.raises(qk.UsageError, match="transformers, vllm"):
        qk.convert("packed", "export", to="float", runtime="tgi")


def test_the_caches_scales_are_carried():
    (model := build("causal", "llama").bfloat16()).save_pretrained("fp8")
    stored, scales = load_file("fp8/model.safetensors"), {}
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        stored[key] = stored[key].to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = torch.ones(1, 1)
    for at, name in enumerate(f"{block}.self_attn.{side}" for block in "01" for side in "kv"):
        scales[f"model.layers.{name}_scale"] = torch.tensor(0.25 * (at + 1))
    save_file(stored | scales, "fp8/model.safetensors")
    model.config.quantization_config = transformers.FineGrainedFP8Config().to_dict()
    model.config.save_pretrained("fp8")

    for source, result in (("fp8", "served"), ("served", "again")):
        report = qk.convert(source, result, to="compressed-tensors", runtime="transformers")
        assert (report.dropped, report.losses) == ((), {})
        assert settings_of(result)["kv_cache_scheme"]["type"] == "float"
        loaded = plainly_loaded(model, result)
        assert all(loaded.get_parameter(key) == value for key, value in scales.items())
