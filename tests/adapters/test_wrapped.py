"""Functions from ``torch.fx.wrap``: where a load takes them from, and where it never does."""

import copy
import sys
import types

import pytest
import torch
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

import quantkeep as qk
from tests.adapters.test_fx import graph_calling, replace_in_manifest
from tests.support import fingerprint

DATA = torch.linspace(-2, 2, 16).view(2, 8)
PATH = "model.safetensors"


@torch.fx.wrap
def clipped(x, limit):
    return x / x.abs().max() if x.abs().max() > limit else x


@torch.fx.wrap
def unrelated(x, limit):
    pytest.fail("A file chose a function that its skeleton never calls")


def module_of(name, source):
    exec(f"import torch\n{source}", vars(module := types.ModuleType(name)))
    return module


ops = module_of("ops", "@torch.fx.wrap\ndef signed(x):\n    return x if x.sum() > 0 else -x")


def helper(x):
    return ops.signed(x)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)


class Net(Plain):
    @torch.enable_grad()
    def forward(self, x):
        return self.finish(clipped(self.fc(x), limit=0.5))

    def finish(self, x):
        return helper(x)


@pytest.fixture
def model():
    mapping = get_default_qat_qconfig_mapping().set_object_type(clipped, None)
    model = quantize_fx.prepare_qat_fx(Net(), mapping, (DATA,))
    model(DATA)
    qk.save(model, PATH, durable=False)
    return model


@pytest.mark.parametrize(
    "load",
    [
        lambda model: qk.load(PATH, Net()),
        lambda model: qk.load(PATH, copy.deepcopy(model)),
        lambda model: qk.load(PATH, Plain(), trusted=[clipped, ops.signed]),
    ],
    ids=["skeleton", "prepared skeleton", "trusted"],
)
def test_a_graph_comes_back_and_converts(model, load):
    other = load(model)
    assert (other.code, fingerprint(other)) == (model.code, fingerprint(model))
    mapping = other.meta["_observed_graph_module_attrs"].qconfig_mapping
    assert clipped in mapping.object_type_qconfigs
    assert torch.equal(quantize_fx.convert_fx(other)(DATA), quantize_fx.convert_fx(model)(DATA))


def test_one_error_names_all_that_is_missing(model):
    before = fingerprint(skeleton := Plain())
    with pytest.raises(qk.UntrustedError, match=r"\.clipped', 'ops\.signed'.*trusted="):
        qk.load(PATH, skeleton)
    assert fingerprint(skeleton) == before


def test_the_weights_need_no_function(model):
    assert "fc.weight" in qk.load_state_dict(PATH)
    with pytest.warns(qk.QuantkeepWarning, match="activation scales"):
        report = qk.convert(PATH, "floats", to="float", allow_lossy=True)
    assert report.converted == ("fc.weight",)


@pytest.mark.parametrize("name", [f"{__name__}:unrelated", f"{__name__}:helper", "on_disk:other"])
def test_a_name_reaches_nothing_that_the_skeleton_does_not_wrap_and_call(
    model, name, tmp_path, monkeypatch
):
    (tmp_path / "on_disk.py").write_text("def other(x, limit): return x")
    monkeypatch.syspath_prepend(tmp_path)
    replace_in_manifest(PATH, f"{__name__}:clipped", name)
    with pytest.raises(qk.UntrustedError, match=name.partition(":")[2]):
        qk.load(PATH, Net())
    assert "on_disk" not in sys.modules


def test_a_function_may_have_moved_to_another_module(model):
    replace_in_manifest(PATH, f"{__name__}:clipped", "__main__:clipped")
    assert torch.equal(qk.load(PATH, Net())(DATA), model(DATA))


def test_namesakes_are_never_guessed_between():
    first, second = (lambda x: x + 1), (lambda x: x + 2)
    first.__name__ = second.__name__ = "shift"
    model = graph_calling("call_function", first)
    (node,) = model.graph.find_nodes(op="call_function", target=first)
    node.meta["is_wrapped"] = True
    model.recompile()
    qk.save(model, PATH, durable=False)
    assert torch.equal(qk.load(PATH, nn.Module(), trusted=[first])(DATA), DATA + 1)
    with pytest.raises(qk.UntrustedError, match="only function of that name"):
        qk.load(PATH, nn.Module(), trusted=[first, second])
    with model.graph.inserting_after(node):
        model.graph.call_function(second, (node,)).meta["is_wrapped"] = True
    model.recompile()
    with pytest.raises(qk.UnsupportedError, match="two functions"):
        qk.save(model, PATH)
