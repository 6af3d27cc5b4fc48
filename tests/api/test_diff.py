import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.utils import compute_error

import quantkeep as qk
from quantkeep.cli.main import main
from tests.cases import all_cases
from tests.formats.folders import write_folder
from tests.support.architectures import CONVNET, LLAMA, images


def test_errors_are_the_librarys_own_and_the_worst_comes_first():
    floats, model = LLAMA.build(), LLAMA.build()
    floats.save_pretrained("floats")
    quantize_(model.model, Int8WeightOnlyConfig())
    qk.save(model, "packed", max_shard_size="100KB")
    report = qk.diff("floats", "packed")
    assert (report.equal, report.missing, report.extra, len(report.layers)) == (False, (), (), 14)
    for layer in report.layers:
        old, new = floats.get_parameter(layer.name), model.get_parameter(layer.name).dequantize()
        assert layer.schemes == ("float32", "int8 per-row")
        assert layer.max_error == pytest.approx((old - new).abs().max().item())
        assert layer.snr_db == pytest.approx(compute_error(old, new).item(), abs=1e-3)
    assert list(report.layers) == sorted(report.layers, key=lambda layer: layer.snr_db)


def test_equal_values_in_another_scheme_are_no_difference(capsys):
    qk.save(qk.quantize(LLAMA.build(), "nf4"), "packed")
    qk.convert("packed", "floats", to="float")
    assert main(["diff", "packed", "floats"]) == 0
    assert "nf4 g64 -> float32: 14 tensors" in capsys.readouterr().out


def test_what_cannot_be_measured_is_still_a_difference(capsys):
    nan, large = torch.tensor([math.nan, math.inf]), torch.tensor([2**60])
    same = {"nan": nan, "empty": torch.zeros(0), "flag": torch.tensor(True), "same": [1, 2]}
    first = {"shape": torch.ones(2), "spoilt": torch.ones(2), "large": large, "step": 1, "old": nan}
    second = {"shape": torch.ones(3), "spoilt": nan, "large": large + 1, "step": 2, "new": 0}
    qk.save(same | first | {"nested": [torch.zeros(1)]}, "a")
    torch.save({"nan": nan}, "legacy.pt")
    qk.save(same | second | {"nested": [torch.ones(1)]}, "b")
    assert main(["diff", "a", "b", "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (report["missing"], report["extra"]) == (["old"], ["new"])
    errors = {layer["name"]: layer["max_error"] for layer in report["layers"]}
    assert errors == {"shape": None, "spoilt": None, "step": None, "large": 1, "nested.0": 1}
    assert qk.diff("legacy.pt", "a").compared == 1


def test_names_stay_text_in_the_table_and_the_plot(capsys):
    names = [f"_\x1b[2J$\\frac{{<b>$.{at}.weight" for at in range(2)]
    for folder, value in (("a", 1.0), ("b", 1.1)):
        qk.save({name: torch.full([2], value) for name in names}, folder)
    assert main(["diff", "a", "b", "--plot", "plot.svg"]) == 1
    for text in (capsys.readouterr().out, Path("plot.svg").read_text()):
        assert "\x1b" not in text
        assert "\\x1b[2J$\\frac{" in text
    assert "<b>" not in Path("plot.svg").read_text()
    assert main(["diff", "a", "a", "--plot", "plot.png"]) == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["diff", "a", "b", "--plot", "plot.txt"]) == 2


def calibrated(size, activations="int8"):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(64, 8)), torch.randn(4, 64) * size
    options = {"activations": activations, "calibrate": lambda model: model(data)}
    return qk.freeze(qk.fake_quantize(model, "int8", **options))


def test_two_calibrations_differ_in_every_format(capsys):
    for name, size in (("a", 1), ("b", 0.01)):
        qk.save(calibrated(size), name)
        qk.convert(name, f"{name} served", to="compressed-tensors")
        assert qk.diff(name, f"{name} served").equal
    for pair in (("a", "b"), ("a", "b served"), ("a served", "b served")):
        assert main(["diff", *pair]) == 1
        assert "0 (activations)" in capsys.readouterr().out
    scales = [qk.load_state_dict(f"{name} served")["0.input_scale"] for name in "ab"]
    assert qk.diff("a", "b").layers[0].max_error == pytest.approx((scales[0] - scales[1]).item())


def test_activations_of_another_kind_differ_and_on_one_side_are_mentioned(capsys):
    qk.save(calibrated(1), "a")
    qk.save(calibrated(1, qk.TensorQuantizer("int8", dynamic=True)), "dynamic")
    assert not qk.diff("a", "dynamic").equal
    assert main(["dequantize", "a", "floats"]) == main(["diff", "floats", "a"]) == 0
    assert "only a quantizes activations" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        "quanto-w8a8_convnet",
        "modelopt-int8_convnet",
        "torch_ao-static",
        "torch_ao-qat",
        "fx-converted",
        "fx-pt2e",
    ],
)
def test_each_library_s_calibrations_are_compared(name):
    case = replace(all_cases()[name], architecture=CONVNET)
    for folder, size in (("a", 1), ("again", 1), ("b", 3)):
        model = case.quantize(CONVNET.build(), lambda model, size=size: model(images() * size))
        qk.save(model, folder)
    assert qk.diff("a", "again").equal
    assert any(layer.name.endswith("(activations)") for layer in qk.diff("a", "b").layers)


@pytest.mark.parametrize("name", ["a.input_scale", "attention.k_scale"])
def test_another_tool_s_activation_scales_are_compared(name):
    tensors = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    tensors |= dict.fromkeys(
        ["a.weight_scale", "a.input_scale", "attention.k_scale"], torch.ones(1)
    )
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    first = write_folder(tensors, config)
    assert qk.diff(first, write_folder(tensors, config)).equal
    (layer,) = qk.diff(first, write_folder(tensors | {name: torch.ones(1) * 3}, config)).layers
    assert (layer.name, layer.max_error) == (f"{name.split('.')[0]} (activations)", 2)


def test_all_else_that_both_sides_hold_is_compared():
    model = LLAMA.build()
    qk.save(model, "bare")
    for name, moment in (("a", 1.0), ("again", 1.0), ("b", 2.0)):
        qk.save(model, name, extra={"moments": [torch.tensor([moment])]})
    assert qk.diff("a", "again").equal
    assert qk.diff("a", "bare").equal
    assert qk.diff("a", "b").equal
    model.config.rms_norm_eps *= 2
    model.model.rotary_emb.inv_freq *= 2
    qk.save(model, "other")
    names = {layer.name for layer in qk.diff("bare", "other").layers}
    assert names >= {"config.rms_norm_eps", "model.rotary_emb.inv_freq"}
