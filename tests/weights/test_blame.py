"""Only a failed check blames a file, and a live model has no file to blame."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import quantkeep as qk
from quantkeep.formats import gptq
from quantkeep.models.source import from_model
from quantkeep.tensors import loader
from quantkeep.weights import schemes
from quantkeep.weights.weight import check
from tests.formats.gptq_support import FIXTURES


def packed():
    return qk.quantize(nn.Sequential(nn.Linear(64, 8)), "int4")


@pytest.mark.parametrize("cast", [False, True], ids=["rows", "composed"])
@pytest.mark.parametrize(
    ("path", "error"), [("", qk.UnsupportedError), ("saved", qk.CorruptCheckpointError)]
)
def test_a_failed_check_blames_the_file_if_there_is_one(cast, path, error):
    weight = from_model(packed().half() if cast else packed()).weights["0.weight"]
    parts = {role: part for role, part in weight.base.parts.items() if role != "scale"}
    with pytest.raises(error, match=f"^{path}.*'0.weight'.*scale is missing"):
        check(replace(weight, base=replace(weight.base, parts=parts), path=path))


def test_a_live_model_with_a_nan_scale_is_not_called_corrupt():
    model = packed()
    from_model(model).weights["0.weight"].base.parts["scale"][0] = torch.nan
    with pytest.raises(qk.UnsupportedError, match="NaN"):
        qk.dequantized_state_dict(model)


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        (schemes, "affine_of", lambda: dict(qk.dequantized_state_dict(packed()))),
        (schemes, "affine_of", lambda: qk.convert("saved.safetensors", "floats", to="float")),
        (loader, "_with_flags", lambda: qk.load_state_dict("saved.safetensors")),
        (gptq, "read", lambda: qk.convert(FIXTURES / "gptq/llama", "floats", to="float")),
        (torch, "load", lambda: qk.convert("saved.pt", "floats", to="float")),
    ],
    ids=["live", "decoder", "loader", "reader", "torch.load"],
)
def test_any_other_failure_may_be_a_bug_and_keeps_its_cause(module, name, call, monkeypatch):
    qk.save(packed(), "saved.safetensors", durable=False)
    torch.save({"weight": torch.ones(2)}, "saved.pt")
    bug = TypeError("a slip")

    def broken(*args, **kwargs):
        raise bug

    monkeypatch.setattr(module, name, broken)
    with pytest.raises(qk.QuantkeepError, match=r"a slip.*may be a bug") as caught:
        call()
    assert type(caught.value) is qk.QuantkeepError
    assert caught.value.__cause__ is bug


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kept", [0, 30, 5000, 20_000, -100])
def test_a_cut_file_of_torch_save_is_corrupt(zipped, kept):
    path = Path("saved.pt")
    torch.save({"weight": torch.ones(30_000)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(qk.CorruptCheckpointError, match="not a readable state dict"):
        qk.convert(path, "floats", to="float")
