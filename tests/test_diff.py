import json
import math
from pathlib import Path

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.utils import compute_error

import quantkeep as qk
from quantkeep.cli.main import main
from tests.architectures import LLAMA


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
