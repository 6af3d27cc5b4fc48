"""What the picture of a diff shows. Its files and its escaping are tested with ``diff``."""

import math

import pytest

import quantkeep as qk
from quantkeep.cli.plot import figure_of


def drawn(percents):
    layers = [
        qk.LayerDiff(name, at, ("a", "b"), ((), ()), 1.0, -20 * math.log10(percent / 100))
        for at, (name, percent) in enumerate(percents.items())
    ]
    layers.sort(key=lambda layer: layer.snr_db)
    figure = figure_of(qk.DiffReport(("a", "b"), not layers, 9, (), (), (*layers,)))
    return figure, {axes.get_title("left"): axes for axes in figure.axes}


def rows(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_each_stack_has_a_grid_and_a_cell_has_its_worst_expert():
    percents = {f"model.layers.{at}.attn.q.weight": 2 for at in (0, 2)}
    percents |= {f"model.layers.1.experts.{at}.w1.weight": 3 + (at == 40) for at in range(64)}
    percents |= {"visual.blocks.0.fc.weight": 1, "lm_head.weight": 3.5}
    figure, panels = drawn(percents)
    blocks = panels["model.layers.N"]
    assert rows(blocks) == ["attn.q", "experts.*.w1 (worst of 64)"]
    cells = blocks.collections[0].get_array().filled(0).flatten()
    assert list(cells) == pytest.approx([2, 0, 2, 0, 4, 0])
    assert {text.get_text(): text.get_position() for text in blocks.texts}["1"] == (1, 1)
    assert rows(panels["visual.blocks.N"]) == ["fc"]
    assert rows(panels["not in a numbered block"]) == ["lm_head"]
    assert figure.get_supxlabel().startswith(
        "1   4%   model.layers.1.experts.40.w1.weight\n2   3.5%"
    )


def test_a_model_without_blocks_shows_its_worst_layers():
    figure, panels = drawn({f"fc{at}.weight": at for at in range(1, 101)} | {"step": math.inf})
    assert {"step", "fc100", "fc54"} <= set(rows(panels["not in a numbered block"]))
    assert "53 rows with smaller errors are not shown" in figure.get_suptitle()


def test_equal_models_say_so():
    assert "equal in all 9" in drawn({})[0].get_suptitle()
