"""Files that compressed-tensors wrote, against what it reads from them."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from safetensors.torch import load_file, save_file
from torch import nn

import quantkeep as qk
from quantkeep.formats.detect import described, open_any
from tests.cases.compressed_tensors import calibrate, float_weights
from tests.support import digest
from tests.support.architectures import llama


def small(dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(40, 128), "up": nn.Linear(128, 72), "down": nn.Linear(256, 136)}
    return nn.ModuleDict(layers | {"lm_head": nn.Linear(128, 8)}).to(dtype)


def scheme(*targets, inputs=None, outputs=None, **weights):
    return QuantizationScheme(
        targets=list(targets or ["Linear"]),
        weights=QuantizationArgs(**weights),
        input_activations=inputs,
        output_activations=outputs,
    )


def preset(name, *targets):
    return preset_name_to_scheme(name, list(targets or ["Linear"]))


def write(folder, *schemes, model=None, compress=True, **options):
    """Return the library's own float weights."""
    model = small() if model is None else model
    groups = {f"group_{index}": group for index, group in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **options)
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    if compress == "and back":
        compressor.decompress_model(model)
    folder.mkdir(exist_ok=True)
    save_file(
        {k: v.contiguous().clone() for k, v in model.state_dict().items()},
        folder / "model.safetensors",
    )
    compressor.update_config(folder)
    return float_weights(model)


def check(folder, expected):
    report = qk.convert(folder, folder / "out", to="float", allow_lossy=True)
    state = qk.load_state_dict(folder / "out")
    assert set(report.converted) == set(expected) != set()
    assert all(key.endswith((".weight", ".bias")) for key in state)
    assert {k: digest(state[k]) for k in expected} == {k: digest(v) for k, v in expected.items()}
    return report


def layers(folder):
    return described(open_any(folder)).manifest.layers


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, changes):
    state = copy.deepcopy(load_file(folder / "model.safetensors")) | changes
    save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")


pytestmark = pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_integers(tmp_path, bits, symmetric):
    model = small([torch.float32, torch.float16, torch.bfloat16][bits % 3])
    groups = [
        scheme("up", num_bits=bits, symmetric=symmetric, group_size=32),
        scheme("down", num_bits=bits, symmetric=symmetric, strategy="channel"),
        scheme("embed", num_bits=bits, symmetric=symmetric, strategy="tensor"),
    ]
    check(tmp_path, write(tmp_path, *groups, model=model))


@pytest.mark.parametrize("compress", [True, False, "and back"])
@pytest.mark.parametrize(
    "name", ["W4A16_ASYM", "W8A8", "W4A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"]
)
def test_presets(tmp_path, name, compress):
    check(tmp_path, write(tmp_path, preset(name), compress=compress))


@pytest.mark.parametrize("compress", [True, False])
def test_names_come_before_patterns_and_classes(tmp_path, compress):
    groups = [
        preset("W8A8"),
        scheme("Embedding", num_bits=3, strategy="channel"),
        preset("FP8_DYNAMIC", "re:.*mlp.*proj$"),
        preset("W4A16", "model.layers.0.mlp.up_proj"),
    ]
    model = llama(num_hidden_layers=1, tie_word_embeddings=False)
    expected = write(tmp_path, *groups, model=model, compress=compress)
    check(tmp_path, expected)

    def as_given(config):  # Saving rewrites targets, and older versions did not.
        config["config_groups"] = {str(at): g.model_dump() for at, g in enumerate(groups)}

    edit_config(tmp_path, as_given)
    check(tmp_path, expected)
    schemes = {layer.name: layer.scheme for layer in qk.inspect(tmp_path).layers}
    assert schemes["model.layers.0.mlp.up_proj.weight"].endswith("int4 g128")
    assert schemes["model.layers.0.mlp.down_proj.weight"].endswith("float8 per-channel")
    assert schemes["lm_head.weight"] == "float32"


def test_stacked_experts(tmp_path):
    group = scheme(num_bits=4, symmetric=False, group_size=32)
    write(tmp_path, group)
    codec = BaseCompressor.get_value_from_registry("pack-quantized")
    state = {
        "weight": torch.randn(3, 20, 64),
        "weight_scale": torch.rand(3, 20, 2) + 0.1,
        "weight_zero_point": torch.randint(-8, 8, (3, 20, 2), dtype=torch.int8),
    }
    packed = codec.compress(state, group)
    save_file({f"experts.{k}": v for k, v in packed.items()}, tmp_path / "model.safetensors")
    check(tmp_path, {"experts.weight": codec.decompress(packed, group)["weight"]})


@pytest.mark.parametrize("status", ["compressed", "frozen"])
def test_activation_order_of_old_files(tmp_path, status):
    fixtures = Path(__file__).parent / "fixtures" / "compressed_tensors"
    shutil.copytree(fixtures / status, tmp_path, dirs_exist_ok=True)
    expected = load_file(fixtures / "expected.data")
    # Packed integers have no negative zero, which adding zero takes away.
    check(tmp_path, {k: v + 0 if status == "compressed" else v for k, v in expected.items()})


def test_parts_in_other_shards_and_an_untidy_config(tmp_path):
    expected = write(tmp_path, preset("W4A16_ASYM"))
    state, homes = load_file(tmp_path / "model.safetensors"), {}
    for at in range(3):
        shard = dict(list(state.items())[at::3])
        save_file(shard, tmp_path / (name := f"model-0000{at + 1}-of-00003.safetensors"))
        homes |= dict.fromkeys(shard, name)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    text = (tmp_path / "config.json").read_text().replace("\n", "\r\n")
    for word in ("compressed-tensors", "pack-quantized", '"group"', '"int"'):
        text = text.replace(word, word.upper())
    text = text.replace('"num_bits"', '"novel": 1, "num_bits"')
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    check(tmp_path, expected)


INT8 = {"type": "int", "bits": 8, "symmetric": True, "dynamic": True, "strategy": "token"}
STATIC = INT8 | {"dynamic": False, "strategy": "tensor"}
FP4 = INT8 | {"type": "float", "bits": 4, "strategy": "group"}
INPUTS = [
    (preset("W4A16"), None, {}),
    (preset("W8A8"), INT8, {}),
    (preset("FP8"), STATIC | {"type": "float"}, {"activation_scale": "input_scale"}),
    (preset("NVFP4"), FP4 | {"group_size": 16}, {"activation_divisor": "input_global_scale"}),
    (preset("MXFP4"), FP4 | {"group_size": 32, "exponents": True}, {}),
    (
        scheme(inputs=QuantizationArgs(symmetric=False)),
        STATIC | {"symmetric": False},
        {"activation_scale": "input_scale", "activation_zero_point": "input_zero_point"},
    ),
    (scheme(outputs=QuantizationArgs(strategy="token", dynamic=True)), "other", {}),
]


@pytest.mark.parametrize(("group", "activation", "roles"), INPUTS)
def test_inputs_are_described(tmp_path, group, activation, roles):
    report = check(tmp_path, write(tmp_path, group))
    layer = layers(tmp_path)["up.weight"]
    assert layer.attributes.get("activation") == activation
    found = {role: key for role, key in layer.parts.items() if role.startswith("activation")}
    assert found == {role: f"up.{name}" for role, name in roles.items()}
    assert set(report.dropped) == ({"up", "down"} if roles else set())


def test_output_scales_leave_the_input_undescribed(tmp_path):
    group = scheme(inputs=QuantizationArgs(), outputs=QuantizationArgs())
    assert set(check(tmp_path, write(tmp_path, group)).dropped) == {"up", "down"}
    assert "activation" not in layers(tmp_path)["up.weight"].attributes


def test_cache_scales_count_as_calibration(tmp_path):
    model, cache = llama(num_hidden_layers=1), QuantizationArgs(type="float")
    expected = write(tmp_path, preset("W4A16"), model=model, kv_cache_scheme=cache)
    with pytest.raises(qk.UnsupportedError, match=r"model\.layers\.0\.self_attn"):
        qk.convert(tmp_path, tmp_path / "out", to="float")
    assert check(tmp_path, expected).dropped == ("model.layers.0.self_attn",)


def refused(folder, message):
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.convert(folder, folder / "out", to="float", allow_lossy=True)
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("W4A16", {"up.weight_scale": None}, "'up.weight_scale' is missing"),
        ("W4A16", {"up.weight_packed": None}, "'up.weight' is missing"),
        ("W4A16", {"up.weight_shape": None}, "'up.weight_shape' is missing"),
        ("W4A16", {"up.weight_shape": torch.tensor([72, 256])}, "'up.weight_packed' has shape"),
        ("W4A16", {"up.weight": torch.ones(72, 128)}, "beside a weight"),
        ("W4A16", {"up.input_scale": torch.ones(1)}, "'up.input_scale' is a scale that"),
        ("W4A16", {"lm_head.weight_scale": torch.ones(8, 1)}, "'lm_head.weight_scale' belongs"),
        ("W4A16", {"up.weight_g_idx": torch.arange(128)}, "weight_g_idx does not put"),
        ("W4A16_ASYM", {"up.weight_zero_point": None}, "'up.weight_zero_point' is missing"),
        ("W8A8", {"up.weight_scale": None}, "'up.weight' holds codes"),
        ("W8A8", {"up.weight": torch.ones(72, 128)}, "'up.weight' has dtype F32"),
        ("FP8", {"up.input_scale": None}, "'up.input_scale' is missing"),
        ("NVFP4", {"up.weight_global_scale": None}, "'up.weight_global_scale' is missing"),
        ("NVFP4", {"up.input_global_scale": None}, "'up.input_global_scale' is missing"),
    ],
)
def test_bad_tensors(tmp_path, name, changes, message):
    write(tmp_path, preset(name))
    edit_tensors(tmp_path, changes)
    refused(tmp_path, message)


ROTATION = {"config_groups": {"r4": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("level", "changes", "message"),
    [
        ("weights", {"num_bits": 8}, "weight_packed' has shape"),
        ("weights", {"group_size": 64}, "weight_scale' has shape"),
        ("weights", {"group_size": 0}, "group_size is 0"),
        ("weights", {"type": "float"}, "weight_packed' has dtype I32"),
        ("weights", {"type": "codebook"}, "the type 'codebook'"),
        ("group", {"format": "marlin-24"}, "the format 'marlin-24'"),
        ("group", {"targets": ["re:("]}, "is no regular expression"),
        ("group", {"targets": [r"re:(.?|.?){40}\d"]}, "nests repetitions"),
        ("group", {"targets": ["up"]}, "'down.weight_packed' belongs"),
        ("config", {"config_groups": {"W4A16": ["Linear"]}}, "only names a preset"),
        ("config", {"sparsity_config": {"format": "sparse-novel"}}, "sparse format"),
        ("config", {"transform_config": ROTATION}, "'r4' rotates activations"),
    ],
)
def test_bad_configs(tmp_path, level, changes, message):
    def change(config):
        group = config["config_groups"]["group_0"]
        {"config": config, "group": group, "weights": group["weights"]}[level].update(changes)

    write(tmp_path, preset("W4A16"))
    edit_config(tmp_path, change)
    refused(tmp_path, message)
