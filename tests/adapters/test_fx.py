"""Graph modules: the libraries' functions after a restore, and what a stored graph may not say."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import quantkeep as qk
from quantkeep.adapters.fx import targets
from quantkeep.container.reader import open_checkpoint
from quantkeep.errors import ModelMismatchError, UnsupportedError, UntrustedError
from tests.cases import fx as cases
from tests.cases.fx import EXPORTED_RESIDUAL, RESIDUAL
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import CONVNET, MLP, Architecture, features, images


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def build(quantize, architecture):
    return quantize(architecture.build(), architecture.run)


def restored(model, architecture, path):
    qk.save(model, path, durable=False)
    return qk.load(path, architecture.build(seed=1, device="meta"))


def assert_same(model, other, architecture):
    assert other.code == model.code
    assert fingerprint(other) == fingerprint(model)
    assert torch.equal(architecture.run(other), architecture.run(model))


def train(model, architecture):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        architecture.run(model).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("architecture", [CONVNET, RESIDUAL], ids=["modules", "functions"])
def test_qat_goes_on_and_converts_as_the_original_does(architecture, path):
    model = build(cases.prepared_qat, architecture)
    other = restored(model, architecture, path)
    train(model, architecture)
    train(other, architecture)
    assert_same(model, other, architecture)
    assert_same(quantize_fx.convert_fx(model), quantize_fx.convert_fx(other), architecture)


def test_converts_with_a_mapping_that_names_a_class_of_the_user(path):
    def mapping(for_block):
        return ao.get_default_qconfig_mapping().set_object_type(cases.Block, for_block)

    model = quantize_fx.prepare_fx(RESIDUAL.build(), mapping(None), (images(),))
    RESIDUAL.run(model)
    other = restored(model, RESIDUAL, path)
    assert_same(
        quantize_fx.convert_fx(model, qconfig_mapping=mapping(None)),
        quantize_fx.convert_fx(other, qconfig_mapping=mapping(None)),
        RESIDUAL,
    )


def test_keeps_untraced_modules_and_preserved_attributes(path):
    model = RESIDUAL.build()
    model.labels = ["cat", "dog"]
    config = PrepareCustomConfig().set_non_traceable_module_classes([cases.Block])
    config.set_preserved_attributes(["labels"])
    model = quantize_fx.prepare_fx(model, ao.get_default_qconfig_mapping(), (images(),), config)
    other = restored(model, RESIDUAL, path)
    assert type(other.block) is cases.Block
    assert copy.deepcopy(other).labels == ["cat", "dog"]
    assert_same(model, other, RESIDUAL)


def test_a_converted_model_keeps_its_state_dict_and_its_bytes(path):
    model = build(cases.converted, RESIDUAL)
    other = restored(model, RESIDUAL, path)
    assert any("_packed_weight" in key for key in model.state_dict())
    assert list(other.state_dict()) == list(model.state_dict())
    qk.save(other, path.with_name("again.safetensors"), durable=False)
    assert path.with_name("again.safetensors").read_bytes() == path.read_bytes()


def test_a_converted_model_can_be_scripted(path):
    model = build(cases.converted, CONVNET)
    scripted = torch.jit.script(restored(model, CONVNET, path))
    assert torch.equal(CONVNET.run(scripted), CONVNET.run(model))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(3, 3, 3))
        self.spread = nn.Parameter(torch.randn(3, 2, 3))
        self.mix = nn.Parameter(torch.randn(4, 256))

    def forward(self, x):
        x = functional.conv1d(x.flatten(2), self.kernel, None, (1,), (0,), (1,), 1)
        x = functional.conv_transpose1d(x, self.spread, None, (1,), (0,), (0,), 1, (1,))
        return functional.linear(x, self.mix, None)


@pytest.mark.parametrize("linear", [ao.default_dynamic_qconfig, ao.float16_dynamic_qconfig])
def test_packed_weights_of_other_kinds(linear, path):
    architecture = Architecture(Functional, CONVNET.run)
    mapping = ao.QConfigMapping().set_global(ao.default_qconfig)
    mapping.set_object_type(functional.linear, linear)
    model = quantize_fx.prepare_fx(architecture.build(), mapping, (images(),))
    architecture.run(model)
    model = quantize_fx.convert_fx(model)
    assert sum(isinstance(value, torch.ScriptObject) for value in vars(model).values()) == 3
    assert_same(model, restored(model, architecture, path), architecture)


def test_pt2e_converts_as_the_original_does(path):
    model = build(cases.exported((images(),), {"scale": 0.5}, convert=False), EXPORTED_RESIDUAL)
    other = restored(model, EXPORTED_RESIDUAL, path)
    with pytest.raises(NotImplementedError, match="move_exported_model_to_train"):
        other.train()
    assert_same(convert_pt2e(model), convert_pt2e(other), EXPORTED_RESIDUAL)


def test_pt2e_qat_goes_on_and_converts_as_the_original_does(path):
    # With a batch norm, each conversion would spend 20 s exporting torchao's patterns.
    model = build(cases.exported((features(),), qat=True, convert=False), MLP)
    other = restored(model, MLP, path)
    assert schemes(path) == dict.fromkeys(["0.weight", "3.weight"], "fake int8 per-channel")
    for node, twin in zip(model.graph.nodes, other.graph.nodes, strict=True):
        assert twin.meta.get("nn_module_stack") == (node.meta.get("nn_module_stack") or None)
    train(model, MLP)
    train(other, MLP)
    other.eval()
    assert not other._exported_training
    assert_same(convert_pt2e(model), convert_pt2e(other), MLP)


def schemes(path):
    return {key: layer.scheme for key, layer in open_checkpoint(path).manifest.layers.items()}


def test_pt2e_keeps_the_guards_on_its_inputs(path):
    batch = 2 * torch.export.Dim("pairs", max=4)
    model = build(cases.exported((images(),), dynamic_shapes=({0: batch},)), CONVNET)
    other = copy.deepcopy(restored(model, CONVNET, path))
    assert set(schemes(path).values()) == {"int8 per-channel"}
    six = torch.randn(6, 3, 16, 16)
    assert torch.equal(other(six), model(six))
    for shape in [(10, 3, 16, 16), (4, 3, 8, 16)]:
        with pytest.raises(AssertionError, match="Guard failed") as expected:
            model(torch.zeros(shape))
        with pytest.raises(AssertionError) as found:
            other(torch.zeros(shape))
        assert str(found.value) == str(expected.value)


def test_guards_in_other_words_are_refused_and_not_dropped(path):
    model = build(cases.exported((images(),)), CONVNET)
    model._guards_fn.forward = lambda x: torch._assert(len(x) == 2, "Check failed: len(x) == 2")
    with pytest.raises(UnsupportedError, match="guards on its inputs"):
        qk.save(model, path)


def test_a_skeleton_of_other_sizes_is_refused_and_left_alone(path):
    qk.save(build(cases.converted, CONVNET), path, durable=False)
    skeleton = CONVNET.build()
    skeleton.fc = nn.Linear(128, 10)
    before = fingerprint(skeleton)
    with pytest.raises(ModelMismatchError, match="fc"):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before


def halve(x):
    return x / 2


def graph_calling(op, target, *arguments):
    graph = torch.fx.Graph()
    graph.output(graph.create_node(op, target, (graph.placeholder("x"), *arguments)))
    return torch.fx.GraphModule(nn.Module(), graph)


def edited():
    model = graph_calling("call_function", torch.relu)
    model.graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.tanh
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: graph_calling("call_function", halve), "halve"),
        (lambda: graph_calling("call_function", torch.ops.aten.from_file.default), "from_file"),
        (lambda: graph_calling("call_method", "numpy"), "numpy"),
        (lambda: graph_calling("call_function", getattr, "grad_fn"), "grad_fn"),
        (lambda: graph_calling("call_function", torch.add, range(3)), "range"),
        (lambda: torch.export.export(nn.ReLU(), (images(),)).module(), "_StatefulGraphModule"),
        (edited, "recompile"),
    ],
)
def test_save_refuses_what_a_load_would_not_rebuild(make, cause, path):
    with pytest.raises(UnsupportedError, match=cause):
        qk.save(make(), path)
    assert not path.exists()


def test_the_tables_hold_nothing_that_reaches_outside_tensors():
    for name in ["from_file", "load", "save", "_print", "set_", "compile", "manual_seed"]:
        assert name not in targets.methods()
        for prefix in ["torch", "torch.ops.aten", "torch.nn.functional", "torch.Tensor"]:
            with pytest.raises(UntrustedError):
                targets.require_function(f"{prefix}.{name}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    models = {
        "traced": build(cases.traced, RESIDUAL),
        "exported": build(cases.exported((images(),), {"scale": 0.5}), EXPORTED_RESIDUAL),
    }
    for name, model in models.items():
        qk.save(model, folder / f"{name}.safetensors", durable=False)
    return {name: (folder / f"{name}.safetensors").read_bytes() for name in models}


def replace_in_manifest(path, old, new):
    def change(manifest):
        text = json.dumps(manifest)
        assert old in text
        manifest.update(json.loads(text.replace(old, new)))

    edit_manifest(path, change)


@pytest.mark.parametrize(
    ("model", "old", "new"),
    [
        ("traced", '"torch.cat"', '"torch.load"'),
        ("traced", '"torch.cat"', '"builtins.eval"'),
        ("traced", '"torch.cat"', '"torch.ops.aten.from_file.default"'),
        ("traced", '"target", "view"', '"target", "__reduce__"'),
        ("traced", '"shape"]', '"__class__"]'),
        ("traced", '"target", "x"', '"target", "x=1"'),
        ("traced", '"target", "x"', '"target", "torch"'),
        ("traced", '"name", "cat"', '"name", "self"'),
        ("traced", '"name", "cat"', '"name", "a;b"'),
        ("traced", '"dim"', '"dim=1,out"'),
        ("traced", '["Tensor"]', '["open"]'),
        ("traced", '"logits"', '"# COUNTER: 1"'),
        ("traced", '"node", "cat"', '"node", "nowhere"'),
        ("traced", '"op", "output"', '"op", "root"'),
        ("traced", '"block.mix"]', '"block.__class__"]'),
        ("traced", '"block.mix"]', '"block.a\\"b"]'),
        ("traced", '"head"', '"to_folder"'),
        ("exported", '["scale"]', '["a\'b"]'),
        ("exported", '["x", "scale"]', '["x=1", "scale"]'),
        ("exported", '"builtins.dict"', '"subprocess.Popen"'),
        ("exported", '".size"', '".numpy"'),
        ("exported", '"refuse"', '"other"'),
    ],
)
def test_load_refuses_names_outside_the_tables_before_building(
    saved, model, old, new, path, monkeypatch
):
    path.write_bytes(saved[model])
    replace_in_manifest(path, old, new)
    monkeypatch.setattr(torch.fx.Graph, "create_node", lambda *_: pytest.fail("built a node"))
    with pytest.raises(UntrustedError):
        qk.load(path, RESIDUAL.build())


@pytest.mark.parametrize("target", ["block.forward", "head.state_dict", "head._parameters"])
def test_load_refuses_a_path_that_leads_to_no_data(saved, target, path):
    path.write_bytes(saved["traced"])
    replace_in_manifest(path, '"target", "head"', f'"target", "{target}"')
    skeleton = RESIDUAL.build()
    before = fingerprint(skeleton)
    with pytest.raises(UntrustedError, match=target.partition(".")[2]):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
