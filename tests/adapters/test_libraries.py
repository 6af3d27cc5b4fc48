"""What holds across adapters: mixtures, completeness, missing libraries and registration."""

import pytest
import torch
from optimum import quanto
from torch import nn
from torchao.float8 import convert_to_float8_training
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.adapters import Adapter, module_class, register_adapter
from tests.support import ROOT, edit_manifest, run_python
from tests.support.architectures import MLP


def int8(path):
    model = MLP.build()
    quantize_(model, Int8WeightOnlyConfig())
    qk.save(model, path)


def test_a_module_that_no_adapter_covers_is_refused_by_name():
    with pytest.raises(qk.UnsupportedError, match=r"module '0' \(Float8Linear\).*of torchao"):
        qk.save(convert_to_float8_training(MLP.build()), "saved")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda model: setattr(model[2], "kind", quanto.qint8),
            "attribute 'kind' of optimum-quanto",
        ),
        (lambda model: model[2].register_forward_hook(model[0].quantize_output), "a hook of"),
        (lambda model: setattr(model[0], "calibration", torch.ones(1)), "attribute 'calibration'"),
    ],
)
def test_stray_quantization_state_is_refused_by_name(change, cause):
    model = MLP.build()
    quanto.quantize(model, weights="qint8")
    model[0].note = "a user's own label is no reason to refuse"
    qk.save(model, "saved")
    change(model)
    with pytest.raises(qk.UnsupportedError, match=cause):
        qk.save(model, "saved")


def test_a_missing_library_is_named_with_the_version_to_install():
    int8("saved")
    code = """
import sys
sys.modules["torchao"] = None
import quantkeep as qk
try:
    qk.load_state_dict("saved")
except qk.LibraryError as error:
    print(error)
"""
    version = qk.inspect("saved").libraries["torchao"]
    assert f"pip install torchao=={version}" in run_python("-c", code)


@pytest.mark.parametrize("change", [{"type": "torchao.removed"}, {"context": {"dict": []}}])
def test_a_library_that_differs_too_much_is_named_with_both_versions(change):
    int8("saved.safetensors")
    installed = qk.inspect("saved.safetensors").libraries["torchao"]

    def from_the_past(manifest):
        manifest["libraries"]["torchao"] = "0.1.0"
        manifest["tensors"]["0.weight"].update(change)

    edit_manifest("saved.safetensors", from_the_past)
    with pytest.raises(qk.QuantkeepError, match=f"torchao 0.1.0, and {installed} is installed"):
        qk.load("saved.safetensors", MLP.build())


def test_parts_that_do_not_fit_are_refused_before_the_library_sees_them():
    int8("saved.safetensors")

    def swap_scales(manifest):
        first, last = (manifest["tensors"][key]["parts"] for key in ("0.weight", "3.weight"))
        first["scale"], last["scale"] = last["scale"], first["scale"]

    edit_manifest("saved.safetensors", swap_scales)
    with pytest.raises(
        qk.CorruptCheckpointError, match=r"'0\.weight'.*scale has 64 values, not 256"
    ):
        qk.load_state_dict("saved.safetensors")


def test_the_adapter_example():
    assert run_python(ROOT / "examples" / "adapter.py") == "1-bit\nidentical: True\n"


def test_an_adapter_cannot_take_anothers_name_or_tags():
    with pytest.raises(qk.UsageError, match="taken"):
        register_adapter("torchao", Adapter("mine", []))
    with pytest.raises(qk.UsageError, match=r"begin with 'mine\.'"):
        register_adapter("mine", Adapter("mine", [module_class("quanto.linear", nn.Linear, [])]))
