import pytest
import torch
from torchao.prototype.qat import NVFP4FakeQuantizeConfig
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.qat import IntxFakeQuantizer, QATConfig

import quantkeep as qk
from quantkeep.errors import UnsupportedError, UntrustedError
from tests.cases import torchao_qat as cases
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import MLP

CASES = {case.name: case for case in cases.CASES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def pair(name, path):
    model = CASES[name].build()
    qk.save(model, path, durable=False)
    return model, qk.load(path, MLP.build(seed=1))


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("base_config", cases.BASE),
        ("range_learning", IntxWeightOnlyConfig(torch.int4, PerGroup(32))),
    ],
)
def test_converts_as_the_original_does(path, name, base):
    model, restored = pair(name, path)
    for each in (model, restored):
        quantize_(each, QATConfig(base, step="convert"))
    assert fingerprint(restored) == fingerprint(model)
    assert torch.equal(MLP.run(restored), MLP.run(model))


@pytest.mark.parametrize("name", ["base_config", "partly_disabled", "range_learning_asymmetric"])
def test_trains_on_exactly(path, name):
    model, restored = pair(name, path)
    for each in (model, restored):
        optimizer = torch.optim.AdamW(each.parameters(), lr=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            MLP.run(each).square().mean().backward()
            optimizer.step()
    assert fingerprint(restored) == fingerprint(model)


def test_resuming_keeps_the_learned_scales_in_the_optimizer(path):
    model, resumed = pair("range_learning_asymmetric", path)
    held = list(resumed.parameters())
    with torch.no_grad():
        resumed[0].weight_fake_quantizer.scale.zero_()
    qk.load(path, resumed)
    assert list(map(id, resumed.parameters())) == list(map(id, held))
    assert fingerprint(resumed) == fingerprint(model)


def test_dynamic_scales_of_the_last_batch_are_not_stored(path):
    model, _ = pair("base_config", path)
    before = path.read_bytes()
    model(torch.ones(7, 128))
    qk.save(model, path, durable=False)
    assert path.read_bytes() == before


def test_a_config_edited_past_its_constructor_is_kept(path):
    model = CASES["range_learning"].build()
    model[0].weight_fake_quantizer.config.is_dynamic = True
    qk.save(model, path, durable=False)
    restored = qk.load(path, MLP.build(seed=1))
    assert restored[0].weight_fake_quantizer.config == model[0].weight_fake_quantizer.config


def test_nvfp4_state_is_restored(path):
    """Its forward has no CPU kernel, so outputs are not compared."""
    model, config = MLP.build(), NVFP4FakeQuantizeConfig(use_per_tensor_scale=False)
    quantize_(model, QATConfig(activation_config=config, weight_config=config, step="prepare"))
    qk.save(model, path, durable=False)
    restored = qk.load(path, MLP.build(seed=1))
    assert fingerprint(restored) == fingerprint(model)
    assert restored[0].weight_config == restored[0].activation_config == config


def test_refuses_a_custom_quantizer(path):
    class Noisy(IntxFakeQuantizer):
        pass

    model = CASES["base_config"].build()
    model[0].weight_fake_quantizer = Noisy(cases.int4())
    with pytest.raises(UnsupportedError, match="Noisy"):
        qk.save(model, path)
    assert not path.exists()


@pytest.mark.parametrize("known", ["_scale_eps", "range_learning"])
def test_refuses_unknown_names(path, known):
    def rename(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if item == known:
                value[key] = "forward"
            elif isinstance(item, dict | list):
                rename(item)

    pair("base_config", path)
    edit_manifest(path, rename)
    skeleton = MLP.build(seed=1)
    before = fingerprint(skeleton)
    with pytest.raises(UntrustedError, match="'forward'"):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
