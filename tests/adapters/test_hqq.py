import json

import pytest
import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from hqq.models.hf.base import AutoHQQHFModel
from torch import nn

import quantkeep as qk
from quantkeep.errors import QuantkeepError, UnsupportedError, UntrustedError
from tests.cases.hqq import quantized, whole_model
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import LLAMA_BF16, MLP


@pytest.fixture
def saved(tmp_path):
    model = quantized(3)(MLP.build(), MLP.run)
    qk.save(model, tmp_path / "model.safetensors", durable=False)
    return model, tmp_path / "model.safetensors"


def replacing(old, new):
    def change(manifest):
        text = json.dumps(manifest)
        assert old in text
        manifest.update(json.loads(text.replace(old, new)))

    return change


def test_a_restored_layer_works_with_hqqs_own_state_dict(saved):
    model, path = saved
    restored = qk.load(path, MLP.build(seed=1, device="meta"))
    layer = HQQLinear(None, None, compute_dtype=torch.float32, device="cpu")
    layer.load_state_dict(restored[0].state_dict())
    assert torch.equal(layer.dequantize(), model[0].dequantize())
    assert restored[0].device == "cpu"


def test_a_restored_model_works_with_hqqs_own_saver(tmp_path):
    model = whole_model(LLAMA_BF16.build(), None)
    qk.save(model, tmp_path / "ours", durable=False)
    restored = qk.load(tmp_path / "ours")
    assert restored.hqq_quantized
    restored.base_class.save_quantized(restored, str(tmp_path / "theirs"))
    again = AutoHQQHFModel.from_quantized(str(tmp_path / "theirs"), torch.bfloat16, "cpu")
    path = "model.layers.0.mlp.up_proj"
    assert torch.equal(*(m.get_submodule(path).dequantize() for m in (model, again)))


def test_a_layer_that_is_not_quantized_yet_is_refused(tmp_path):
    layer = HQQLinear(nn.Linear(64, 64), BaseQuantizeConfig(), device="cpu", initialize=False)
    with pytest.raises(UnsupportedError, match="initialize"):
        qk.save(nn.Sequential(layer), tmp_path)


def test_a_forward_of_the_users_own_is_named(saved, tmp_path):
    saved[0][0].forward = lambda x: x
    qk.save(saved[0], tmp_path / "other")
    with pytest.raises(qk.ModelMismatchError, match="forward"):
        qk.load(tmp_path / "other", MLP.build(seed=1))


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"in_gpu"', '"matmul"', UntrustedError),
        ('"3bit_32"', '"other"', UntrustedError),
        ('"group_size", 64', '"group_size", 32', QuantkeepError),
        ('"nbits", 3', '"nbits", 4', QuantkeepError),
    ],
)
def test_a_bad_manifest_leaves_the_skeleton_unchanged(saved, old, new, error):
    edit_manifest(saved[1], replacing(old, new))
    skeleton = MLP.build(seed=1)
    before = fingerprint(skeleton)
    with pytest.raises(error):
        qk.load(saved[1], skeleton)
    assert fingerprint(skeleton) == before
