"""Checkpoints that older libraries saved restore under the pinned ones."""

import re

import pytest
import torch

import quantkeep as qk
from tests.stacks.upgrades import FROZEN, TO_FREEZE, case_of, read
from tests.support import digest, fingerprint

SAVED = {name: FROZEN / at / f"{name}.safetensors" for at in TO_FREEZE for name in TO_FREEZE[at]}
DROPPED = [name for name in SAVED if re.search("torchao.*(int8(?!_second)|affine)|ordered", name)]
"""They hold an AffineQuantizedTensor, or groups in activation order."""
JOINED = ["builtin-int8.mixtral"]
"""Transformers 5 stacks the experts."""


@pytest.mark.filterwarnings("ignore:.*activation:quantkeep.QuantkeepWarning")
@pytest.mark.parametrize("name", SAVED)
def test_it_computes_what_it_did(name):
    way = "portable" if name in DROPPED + JOINED else "restored"
    assert read(case_of(name), SAVED[name]) == way


@pytest.mark.parametrize("name", DROPPED)
def test_a_dropped_type_is_named_and_leaves_the_skeleton_alone(name):
    before = fingerprint(skeleton := case_of(name).architecture.build())
    with pytest.raises(qk.LibraryError, match=r"has dropped it.*==0\.1.*portable=True"):
        qk.load(SAVED[name], skeleton)
    assert fingerprint(skeleton) == before


@pytest.mark.parametrize("name", ["builtin-int8.llama", "builtin-int8.vit", "quanto-qint8.clip"])
def test_it_builds_its_own_model_and_saves_again(name):
    architecture, model = case_of(name).architecture, qk.load(SAVED[name])
    torch.testing.assert_close(architecture.run(model), qk.load_extra(SAVED[name])["output"])
    qk.save(model, "again")
    assert fingerprint(qk.load("again")) == fingerprint(model)


def test_a_file_gives_the_floats_of_the_version_that_saved_it():
    """That torchao multiplied NVFP4's scales in bfloat16."""
    qk.convert(path := SAVED["torchao_tensors-nvfp4.llama"], "floats", to="float")
    found = {digest(value) for value in qk.load_state_dict("floats").values()}
    assert sorted(found) == qk.load_extra(path)["weights"]


def test_a_users_own_class_is_not_taken_for_a_renamed_one(monkeypatch):
    architecture = case_of("builtin-int8.llama").architecture
    mlp = (model := architecture.build()).model.layers[0].mlp
    mlp.__class__ = type("LlamaHalvedMLP", (type(mlp),), {"__module__": __name__})
    qk.save(model, "saved")
    monkeypatch.setattr("quantkeep.models.upgrade.installed_version", lambda name: "99.0")
    with pytest.raises(qk.ModelMismatchError, match="LlamaHalvedMLP"):
        qk.load("saved", architecture.build())


def test_another_architecture_is_still_refused():
    skeleton = case_of("builtin-int8.llama").architecture.build()
    skeleton.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(qk.ModelMismatchError, match="act_fn"):
        qk.load(SAVED["builtin-int8.llama"], skeleton)
