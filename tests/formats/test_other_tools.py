"""Quark, auto-round's float schemes and sparse compressed-tensors, on files that each one wrote."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

import quantkeep as qk
from tests.formats import test_fp8 as fp8
from tests.formats.folders import digests, floats_of, schemes, write_folder
from tests.formats.made import FIXTURES, names_in, the_tool_s_weights
from tests.formats.routes import assert_every_route
from tests.formats.test_compressed_tensors import edit_config, edit_tensors, layers, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*activation")

DOWN = "model.layers.0.mlp.down_proj"
CASES = [(tool, name) for tool in ("quark", "auto_round", "sparse") for name in names_in(tool)]
WITHOUT_A_LAYOUT = {
    "quark": ("mxfp6_e3m2", "amdfp4", "cache", "fake", "mixed", "int3"),
    "auto_round": ("nvfp4_e5m3", "fp8_block"),
    "sparse": ("floats", "floats_24"),
}
"""What compressed-tensors cannot hold, or no runtime would load."""


@pytest.mark.parametrize(("tool", "name"), CASES)
def test_weights_are_the_tool_s_own(tool, name):
    expected = the_tool_s_weights(tool, name)
    assert_every_route(FIXTURES / tool / name, expected, packs=name not in WITHOUT_A_LAYOUT[tool])


@pytest.mark.parametrize(
    ("source", "scheme", "inputs", "scale"),
    [
        ("quark/fp8", "fp8 e4m3 per-tensor", ("float", 8, False, "tensor"), "input_scale"),
        ("quark/int8", "int8 per-tensor", ("int", 8, False, "tensor"), "input_scale"),
        ("quark/ptpc_fp8", "fp8 e4m3 per-channel", ("float", 8, True, "token"), None),
        ("quark/nvfp4", "fp4 g16, e4m3 scales", ("float", 4, True, "group"), "input_scale_2"),
        ("quark/uint4_wo_32", "uint4 g32", None, None),
        ("auto_round/nvfp4", "nvfp4", ("float", 4, True, "group"), "input_global_scale"),
        ("auto_round/mixed", "mxfp8", ("float", 8, True, "group"), None),
        ("auto_round/fp8_static", "fp8 e4m3 channel", ("float", 8, False, "tensor"), "input_scale"),
        ("auto_round/fpw8a16", "fp8 e4m3 tensor", None, None),
        ("sparse/int8_24", "int8 per-channel, sparse", ("int", 8, True, "token"), None),
    ],
)
def test_descriptions(source, scheme, inputs, scale):
    layer = layers(FIXTURES / source)[f"{DOWN}.weight"]
    found = layer.attributes.get("activation")
    assert schemes(FIXTURES / source)[f"{DOWN}.weight"] == scheme
    assert (found and tuple(found[k] for k in ("type", "bits", "dynamic", "strategy"))) == inputs
    held = [name for role, name in layer.parts.items() if role.startswith("activation")]
    assert held == ([f"{DOWN}.{scale}"] if scale else [])
    if scale:
        with pytest.raises(qk.UnsupportedError, match="activation scales"):
            floats_of(FIXTURES / source)


@pytest.mark.parametrize(
    ("source", "axes"),
    [
        ("quark/uint4_wo_32", {"weight": 1, "weight_scale": 1, "weight_zero_point": 1}),
        ("sparse/floats_24", {"compressed": 0, "bitmask": 0}),
    ],
)
def test_a_weight_that_is_read_in_pieces(source, axes):
    small = load_file(FIXTURES / source / "model.safetensors")
    folder, count = shutil.copytree(FIXTURES / source, "large"), 600
    changes = {f"{DOWN}.{k}": torch.cat([small[f"{DOWN}.{k}"]] * count, x) for k, x in axes.items()}
    changes |= {f"{DOWN}.shape": torch.tensor([32 * count, 64])} if "bitmask" in axes else {}
    edit_tensors(Path(folder), changes)
    expected = floats_of(FIXTURES / source)[f"{DOWN}.weight"].repeat(count, 1)
    assert floats_of(folder)[f"{DOWN}.weight"].equal(expected)


def test_check_knows_that_transformers_passes_over_sparse_weights():
    assert len(qk.check(FIXTURES / "sparse/int8_24", runtime="vllm").objections[0].layers) == 7
    folder = FIXTURES / "sparse/floats_24"
    objections = [x for x in qk.check(folder).objections if "sparse" in x.cause]
    assert {x.runtime: x.silent for x in objections} == {
        "transformers": True,
        "vllm": False,
        "sglang": False,
    }
    _, report = LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert f"{DOWN}.weight" in report["missing_keys"]


def test_check_has_no_rules_for_quark():
    with pytest.raises(qk.UnsupportedError, match="no serving rules"):
        qk.check(FIXTURES / "quark/fp8")


@pytest.mark.parametrize(
    "source", ["quark/int4_wo_32", "quark/mxfp4", "auto_round/mxint4", "sparse/floats"]
)
def test_they_go_on_to_other_targets_unchanged(source):
    report = qk.convert(FIXTURES / source, "mlx", to="mlx", allow_lossy="mx" in source)
    assert all("activation" in reason for reason in report.losses.values())
    assert not any(layer.max_error for layer in qk.diff(FIXTURES / source, "mlx").layers)


def test_quark_s_blocks_and_its_settings_by_class():
    codes, scale = fp8.quantize("a.weight", fp8.randn(64, 96), [32, 32]).values()
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [32, 32]}
    settings = {"quant_method": "Quark", "layer_type_quant_config": {"Linear": {"weight": weight}}}
    folder = write_folder({"a.weight": codes, "a.weight_scale": scale}, fp8.config(**settings))
    assert digests(floats_of(folder)) == digests({"a.weight": fp8.dequantize(codes, scale)})


def weight_of(**changes):
    return lambda config: config["global_quant_config"]["weight"].update(changes)


def scales_in_e5m3(config):
    config["global_quant_config"]["weight"][1]["dtype"] = "fp8_e5m3"


def settings(**changes):
    return lambda config: config.update(changes)


@pytest.mark.parametrize(
    ("source", "tensors", "change", "message"),
    [
        ("quark/fp8", {"weight_scale": None}, None, "weight' holds codes"),
        ("quark/fp8", {"input_scale": None}, None, "input_scale' is missing"),
        ("quark/fp8", {"bias_scale": torch.ones(())}, None, "bias' is quantized"),
        ("quark/fp8", {"input_rotation": torch.eye(4)}, None, "rotates activations"),
        ("quark/fp8", {}, settings(algo_config=[{"r4": True}]), "rotates activations"),
        ("quark/fp8", {}, weight_of(dtype="bfp16"), "is Quark's bfp16 per_tensor"),
        ("quark/fp8", {}, settings(global_quant_config={}), "leaves its layer out"),
        ("quark/nvfp4", {}, scales_in_e5m3, "is Quark's fp4 per_group and then fp8_e5m3"),
        ("quark/nvfp4", {"weight_scale_2": None}, None, "weight_scale_2' is missing"),
        ("quark/uint4_wo_32", {"weight_zero_point": None}, None, "zero_point' is missing"),
        ("quark/uint4_wo_32", {"weight_zero_point": torch.ones(4, 2).int()}, None, "a grid of"),
        ("quark/uint4_wo_32", {}, weight_of(group_size=16), "weight_scale' has shape"),
        ("quark/uint4_wo_32", {}, weight_of(ch_axis=0), "which is not read"),
        ("quark/uint4_wo_32", {}, settings(export={"pack_method": "x"}), "pack_method 'x'"),
        ("auto_round/mxfp8", {}, settings(group_size=16), "weight_scale' has shape"),
        ("auto_round/mxfp8", {}, settings(data_type="novel"), "the data type 'novel'"),
        ("auto_round/mxfp8", {}, settings(rotation_config={"a": 1}), "inputs need rotating"),
        ("auto_round/nvfp4", {"weight_global_scale": None}, None, "global_scale' is missing"),
        ("auto_round/nvfp4", {"weight_scale": None}, None, "weight_packed' holds codes"),
        ("auto_round/fp8_static", {}, settings(group_size=0), "weight_scale' has shape"),
        ("sparse/floats", {"bitmask": torch.zeros(32, 8).byte()}, None, "a place for each"),
        ("sparse/floats", {"bitmask": None}, None, "bitmask' is missing"),
        ("sparse/floats", {"shape": torch.tensor([64, 32])}, None, "bitmask' has shape"),
        ("sparse/floats", {}, settings(sparsity_config={}), "bitmask' holds codes"),
        ("sparse/int8", {"weight_scale": None}, None, "its weight_scale is missing"),
    ],
)
def test_bad_input_is_refused(source, tensors, change, message):
    folder = shutil.copytree(FIXTURES / source, Path("source"))
    edit_tensors(folder, {f"{DOWN}.{name}": value for name, value in tensors.items()})
    if change:
        edit_config(folder, change)
    refused(folder, message)
