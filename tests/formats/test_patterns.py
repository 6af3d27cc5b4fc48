"""Layer patterns: the matches of ``re``, in bounded time."""

import re

import pytest
import regex
import torch
from hypothesis import example, given, settings, strategies as st

import quantkeep as qk
from tests.formats.folders import schemes, write_folder
from tests.support import run_python

PIECES = [
    "a",
    "b",
    "ab",
    "1",
    ".",
    r"\.",
    ".*",
    "$",
    "^",
    "|",
    "(a|b)",
    r"\d+",
    "[|(]",
    "a?",
    "b{2}",
]
NAME = "model.layers.0.mlp.down_proj"


def folder_with(targets, ignore=(), names=(NAME,)):
    group = {"targets": targets, "weights": {"num_bits": 8, "strategy": "tensor"}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    tensors = {f"{name}.weight": torch.ones(2, 2, dtype=torch.int8) for name in names}
    tensors |= {f"{name}.weight_scale": torch.ones(1) for name in names}
    return write_folder(tensors, {"quantization_config": config | {"ignore": [*ignore]}})


@settings(max_examples=1500)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=5),
    st.text("ab1._", max_size=6),
    st.booleans(),
)
@example([r"a\.", "a.", r".*\.b$"], "a", False)
@example([r".*\.b$", r"\.a."], "_.a.b", True)
def test_the_first_match_is_that_of_re(patterns, name, anywhere):
    from quantkeep.formats.patterns import Patterns

    match = re.search if anywhere else re.match
    expected = next((at for at, pattern in enumerate(patterns) if match(pattern, name)), None)
    assert Patterns(patterns, anywhere=anywhere).first(name) == expected


@pytest.mark.parametrize("pattern", [".*" * 30 + "x", r"(\w+\.)+up_proj", r"(q|k)+_proj"])
def test_a_pattern_is_judged_by_its_time_and_not_by_its_looks(pattern):
    folder = folder_with(["Linear"], [f"re:{pattern}"])
    program = "import quantkeep, sys; print(quantkeep.inspect(sys.argv[1]).layers[0].scheme)"
    assert run_python("-W", "error", "-c", program, folder).strip() == "int8 per-tensor"


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ([rf"re:(.?){{30}}\1[xy]{at}?" for at in range(500)], "past the time limit"),
        (["re:(?:(?:a{1000}){1000}){1000}"], "past the limit of 30,000 characters"),
        (["re:(?R)"], "no regular expression"),
    ],
)
def test_patterns_past_a_limit_are_refused(ignore, message):
    with pytest.raises(qk.CorruptCheckpointError, match=message):
        qk.convert(folder_with(["Linear"], ignore), "floats", to="float")


def test_a_pattern_for_each_layer_is_not_tried_on_every_layer(monkeypatch):
    names = [f"model.layers.{at // 50}.experts.{at % 50}.up_proj" for at in range(2000)]
    targets = [f"re:.*{name[6:-7]}(gate|up)_proj$" for name in names]
    ignore = [f"re:{name[:-7]}down.*" for name in names]
    calls, compile_ = [], regex.compile

    class Counted:
        def __init__(self, *arguments):
            self.compiled = compile_(*arguments)

        def match(self, *arguments, **options):
            calls.append(arguments)
            return self.compiled.match(*arguments, **options)

    monkeypatch.setattr(regex, "compile", Counted)
    assert len(schemes(folder_with(targets, ignore, names))) == len(names)
    assert len(names) <= len(calls) <= 2 * len(names)
