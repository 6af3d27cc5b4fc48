import copy
import functools
import json
import operator

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import intrinsic
from torch.ao.nn.quantized import dynamic as nnqd, reference
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import quantkeep as qk
from quantkeep.errors import (
    CorruptCheckpointError,
    ModelMismatchError,
    QuantkeepWarning,
    UnsupportedError,
    UntrustedError,
)
from tests.cases.torch_ao import (
    CASES,
    CONVNET_GROUPS,
    RESIDUAL,
    RESIDUAL_GROUPS,
    Residual,
    calibrated,
    converted,
    dynamic,
    train,
    trained,
)
from tests.support import digest, edit_manifest, fingerprint
from tests.support.architectures import CONVNET, MLP, Architecture, features, tokens

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def saved(name, path):
    model = BY_NAME[name].build()
    qk.save(model, path, durable=False)
    return model, BY_NAME[name].architecture


def restored(model, path, skeleton):
    qk.save(model, path, durable=False)
    return qk.load(path, skeleton)


def assert_same(model, other, run):
    assert fingerprint(other) == fingerprint(model)
    assert digest(run(other)) == digest(run(model))


def replace_in_manifest(path, old, new):
    def change(manifest):
        text = json.dumps(manifest)
        assert old in text
        manifest.update(json.loads(text.replace(old, new)))

    edit_manifest(path, change)


@pytest.mark.parametrize("name", ["static_prepared", "attention_prepared", "qat", "qat_frozen"])
def test_work_goes_on_as_on_the_original(name, path):
    model, architecture = saved(name, path)
    other, before = qk.load(path, architecture.build(1, "meta")), path.read_bytes()
    for each in (model, other):
        train(each, architecture.run) if "qat" in name else architecture.run(each)
    assert_same(model, other, architecture.run)
    assert_same(tq.convert(model.eval()), tq.convert(other.eval()), architecture.run)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", BY_NAME)
def test_every_attribute_comes_back_and_saves_the_same_bytes(name, path, tmp_path):
    model, architecture = saved(name, path)
    other = qk.load(path, architecture.build(1))
    assert repr(other).count("\n") == repr(model).count("\n")
    assert list(other.state_dict()) == list(model.state_dict())
    for old, new in zip(model.modules(), other.modules(), strict=True):
        assert type(new) is type(old)
        if type(old).__module__.startswith("torch.ao."):
            assert vars(new).keys() == vars(old).keys()
    qk.save(other, tmp_path / "again.safetensors", durable=False)
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()


def test_a_model_with_only_qconfigs_prepares_as_the_original(path):
    model = tq.fuse_modules(RESIDUAL.build(), RESIDUAL_GROUPS)
    weight = functools.partial(tq.MinMaxObserver, dtype=torch.qint8)
    model.qconfig = tq.QConfig(tq.MovingAverageMinMaxObserver, weight)
    model.head.qconfig = None
    other = restored(model, path, RESIDUAL.build(1))
    assert other.head.qconfig is None
    assert_same(tq.prepare(model), tq.prepare(other), RESIDUAL.run)


def test_a_qconfig_follows_the_device_of_its_module(path):
    saved("static_prepared", path)
    model = qk.load(path, RESIDUAL.build(1)).to("meta")
    assert model.conv.qconfig.weight().eps.is_meta


def test_learnable_scales_keep_learning(path):
    learnable = _LearnableFakeQuantize.with_args(observer=tq.MovingAverageMinMaxObserver)
    model = trained(qconfig=tq.QConfig(learnable, learnable))(MLP.build(), MLP.run)
    model[0].weight_fake_quant.enable_param_learning()
    other = restored(model, path, MLP.build(1))
    assert_same(train(model, MLP.run), train(other, MLP.run), MLP.run)


@pytest.mark.parametrize(
    ("name", "fuse"),
    [
        ("static_prepared", tq.fuse_modules),
        ("static_residual", tq.fuse_modules),
        ("qat_frozen", tq.fuse_modules_qat),
        ("qat_converted", tq.fuse_modules_qat),
    ],
)
def test_a_fused_skeleton_serves_too(name, fuse, path):
    model, _ = saved(name, path)
    skeleton = RESIDUAL.build(1).train(fuse is tq.fuse_modules_qat)
    assert_same(model, qk.load(path, fuse(skeleton, RESIDUAL_GROUPS)), RESIDUAL.run)


def test_a_folded_convolution_may_stay_in_float(path):
    model = tq.fuse_modules(RESIDUAL.build(), RESIDUAL_GROUPS)
    assert_same(model, restored(model, path, RESIDUAL.build(1)), RESIDUAL.run)


def _rare():
    return nn.Sequential(
        *(tq.QuantStub(), nn.BatchNorm2d(3), nn.ReLU(), nn.ConvTranspose2d(3, 6, 2, groups=3)),
        *(nn.Conv2d(6, 4, 3, 4), nn.ReLU(), nn.Flatten(2), nn.Conv1d(4, 2, 1), nn.BatchNorm1d(2)),
        *(nn.Flatten(), nn.Linear(32, 8), nn.BatchNorm1d(8), tq.DeQuantStub()),
    )


@pytest.mark.parametrize("engine", torch.backends.quantized.supported_engines)
def test_rarer_fusions_on_each_engine(engine, path, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    rare = Architecture(_rare, CONVNET.run)
    model = tq.fuse_modules(rare.build(), ["1", "2"])
    prepare = trained([["4", "5"], ["7", "8"], ["10", "11"]], tq.default_qat_qconfig)
    model = prepare(model, rare.run)
    assert_same(model, restored(model, path, rare.build(1)), rare.run)
    model = tq.convert(model.eval())
    assert_same(model, restored(model, path, rare.build(1)), rare.run)


def test_embedding_qat(path):
    bag = Architecture(lambda: nn.Sequential(nn.EmbeddingBag(128, 8)), lambda m: m(tokens()))
    mapping = tq.quantization_mappings.get_embedding_qat_module_mappings()
    model = bag.build().train()
    model.qconfig = tq.default_embedding_qat_qconfig
    model = train(tq.prepare_qat(model, mapping), bag.run)
    assert_same(model, restored(model, path, bag.build(1)), bag.run)


def test_dynamic_convolutions(path):
    model = dynamic({nn.Conv2d}, mapping={nn.Conv2d: nnqd.Conv2d})(CONVNET.build(), None)
    assert_same(model, restored(model, path, CONVNET.build(1)), CONVNET.run)


def test_reference_rnns(path):
    lstm = Architecture(lambda: nn.LSTM(128, 4, 2, bidirectional=True), lambda m: m(features())[0])
    model = lstm.build()
    rounding = {"qscheme": torch.per_tensor_affine, "dtype": torch.qint8}
    rounding |= {"scale": 0.01, "zero_point": 0}
    qparams = dict.fromkeys(model._flat_weights_names, rounding) | {"is_decomposed": False}
    model = reference.LSTM.from_float(model, qparams)
    assert_same(model, restored(model, path, lstm.build(1)), lstm.run)
    replace_in_manifest(path, '["weight_ih_l0", ', '["__class__", ')
    with pytest.raises(UntrustedError, match="__class__"):
        qk.load(path, lstm.build(1))


def test_a_fused_addition_comes_from_a_table(path):
    model = intrinsic.ConvAdd2d(nn.Conv2d(3, 3, 1), operator.add)
    assert restored(model, path, nn.Conv2d(3, 3, 1)).add is operator.add
    model.add = lambda x, y: x + y
    with pytest.raises(UnsupportedError, match=r"torch\.add"):
        qk.save(model, path)


def test_the_observer_runs_before_a_users_hook(path):
    saved("qat", path)
    skeleton, seen = CONVNET.build(1), []
    skeleton.fc.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert torch.equal(CONVNET.run(qk.load(path, skeleton)), seen[0])


@pytest.mark.parametrize("engine", torch.backends.quantized.supported_engines)
def test_each_engine(engine, path, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    quantize = converted(calibrated(CONVNET_GROUPS, tq.get_default_qconfig(engine), wrap=True))
    model = quantize(CONVNET.build(), CONVNET.run)
    other = restored(model, path, CONVNET.build(1))
    assert_same(model, other, CONVNET.run)
    assert torch.equal(CONVNET.run(copy.deepcopy(other)), CONVNET.run(model))


def test_weights_keep_their_engine_in_a_process_with_another(path, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    model = dynamic()(MLP.build(), MLP.run)
    qk.save(model, path)
    expected = MLP.run(model)
    monkeypatch.setattr(torch.backends.quantized, "engine", "onednn")
    with pytest.warns(QuantkeepWarning, match="engine = 'qnnpack'"):
        other = qk.load(path, MLP.build(1))
    assert torch.backends.quantized.engine == "onednn"
    assert torch.equal(MLP.run(other), expected)
    qk.save(other, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()


def test_a_packed_weight_is_stored_once(path):
    model = dynamic()(nn.Sequential(nn.Linear(512, 512)), None)
    qk.save(model, path)
    assert path.stat().st_size < 1.1 * 512 * 512


class MyObserver(tq.MinMaxObserver):
    pass


@pytest.mark.parametrize(
    ("observer", "cause"),
    [
        (MyObserver, "MyObserver"),
        (tq.FakeQuantize.with_args(observer=MyObserver), "MyObserver"),
        (lambda: tq.MinMaxObserver(), "lambda"),
        (tq.MinMaxObserver.with_callable_args(eps=lambda: 1e-3), "'eps'"),
        (tq.MinMaxObserver.with_args(colour=1), "'colour'"),
    ],
)
def test_code_in_a_qconfig_is_refused(observer, cause, path):
    model = MLP.build()
    model.qconfig = tq.QConfig(observer, tq.default_weight_observer)
    with pytest.raises(UnsupportedError, match=cause):
        qk.save(model, path)
    assert not path.exists()


def test_a_custom_observer_is_refused_until_it_is_converted_away(path):
    qconfig = tq.QConfig(MyObserver, tq.default_weight_observer)
    model = calibrated(CONVNET_GROUPS, qconfig, wrap=True)(CONVNET.build(), CONVNET.run)
    with pytest.raises(UnsupportedError, match="MyObserver"):
        qk.save(model, path)
    model = tq.convert(model)
    assert_same(model, restored(model, path, CONVNET.build(1)), CONVNET.run)


@pytest.mark.parametrize(
    ("name", "old", "new", "error"),
    [
        ("qat", '"MovingAverageMinMaxObserver"]', '"Sequential"]', UntrustedError),
        ("qat", '"observer", ', '"colour", ', UntrustedError),
        ("qat", '"freeze_bn"', '"forward"', UntrustedError),
        ("qat", '["output"]', '["backward"]', UntrustedError),
        ("static", '"convolution"', '"pooling"', UntrustedError),
        ("static", f'"{torch.backends.quantized.engine}"', '"steam"', UntrustedError),
        ("static", '"convolution"', '"linear"', CorruptCheckpointError),
        ("static", '"groups", 1', '"groups", 0', CorruptCheckpointError),
    ],
)
def test_an_edited_manifest_is_refused(name, old, new, error, path):
    saved(name, path)
    replace_in_manifest(path, old, new)
    skeleton = CONVNET.build(1)
    before = fingerprint(skeleton)
    with pytest.raises(error):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before


def _strided():
    skeleton = Residual()
    skeleton.stem[0].stride = (1, 1)
    return skeleton


def _without_convolution():
    skeleton = Residual()
    skeleton.conv = nn.Identity()
    return skeleton


@pytest.mark.parametrize("name", ["static_prepared", "static_residual", "qat_frozen"])
@pytest.mark.parametrize("make", [lambda: Residual(16), _strided, _without_convolution])
def test_a_wrong_skeleton_is_refused_and_left_alone(name, make, path):
    saved(name, path)
    skeleton = make()
    before = fingerprint(skeleton)
    with pytest.raises(ModelMismatchError):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
    assert not any(hasattr(m, "qconfig") or m._forward_hooks for m in skeleton.modules())
