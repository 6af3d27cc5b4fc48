"""Loading into skeletons: what fits, what is refused, and what stays as it was."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from optimum import quanto
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from tests.support import edit_manifest, files_of, fingerprint, run_python
from tests.support.architectures import CONVNET, LLAMA, MLP, llama, mlp


def int8(model):
    quantize_(model, Int8WeightOnlyConfig())
    return model


def qint4(model):
    quanto.quantize(model, weights="qint4")
    quanto.freeze(model)
    return model


def changed(at, module):
    model = mlp()
    model[at] = module
    return model


@pytest.mark.parametrize("quantize", [lambda model: model, int8, qint4])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: changed(3, nn.Linear(256, 32)), r"'3' has weight of shape \[32, 256\]"),
        (lambda: changed(3, nn.Linear(256, 64, bias=False)), "'3' lacks the saved tensor 'bias'"),
        (lambda: changed(2, nn.GELU()), "'2' is a GELU where a ReLU was saved"),
        (lambda: changed(1, nn.LayerNorm(256, eps=0.1)), "eps=0.1 where 1e-05 was saved"),
        (lambda: mlp().append(nn.Linear(2, 2)), "has the child '4'"),
        (lambda: mlp()[:3], r"'3' \(\w+\) is missing"),
    ],
)
def test_a_wrong_skeleton_is_named_and_left_unchanged(quantize, make, cause):
    qk.save(quantize(MLP.build()), "saved")
    skeleton = make()
    before, parameters = fingerprint(skeleton), list(map(id, skeleton.parameters()))
    with pytest.raises(qk.ModelMismatchError, match=cause):
        qk.load("saved", skeleton)
    assert fingerprint(skeleton) == before
    assert list(map(id, skeleton.parameters())) == parameters


def test_a_config_that_differs_in_no_shape_is_still_refused():
    qk.save(LLAMA.build(), "saved")
    with pytest.raises(qk.ModelMismatchError, match="num_attention_heads=2"):
        qk.load("saved", llama(num_attention_heads=2, num_key_value_heads=2))


def test_without_strict_what_fits_is_loaded():
    saved = int8(MLP.build())
    qk.save(saved, "saved")
    skeleton = changed(3, head := nn.Linear(256, 10))
    weight = head.weight.clone()
    with pytest.warns(qk.QuantkeepWarning, match="'3' has weight of shape"):
        model = qk.load("saved", skeleton, strict=False)
    assert fingerprint(model[0]) == fingerprint(saved[0])
    assert torch.equal(model[3].weight, weight)


@pytest.mark.parametrize("tied", [False, True])
def test_sharing_is_as_it_was_at_save_whatever_the_skeleton_has(tied):
    saved = llama(tie_word_embeddings=tied)
    qk.save(saved, "saved")
    assert fingerprint(qk.load("saved", llama(tie_word_embeddings=not tied))) == fingerprint(saved)


def test_an_optimizer_made_before_the_load_still_holds_the_parameters():
    qk.save(MLP.build(), "saved")
    skeleton = MLP.build(seed=1)
    parameters = list(map(id, skeleton.parameters()))
    assert list(map(id, qk.load("saved", skeleton).parameters())) == parameters


def test_the_skeletons_dtype_casts_nothing():
    saved = int8(MLP.to(torch.bfloat16).build())
    qk.save(saved, "saved")
    assert fingerprint(qk.load("saved", MLP.to(torch.float16).build())) == fingerprint(saved)


def test_a_load_draws_no_random_numbers():
    qk.save(qint4(LLAMA.build()), "saved")
    before = torch.get_rng_state()
    qk.load("saved")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("quantize", [lambda model: model, int8, qint4])
def test_the_same_model_gives_the_same_bytes_even_after_a_restore(quantize, tmp_path):
    model = quantize(LLAMA.build())
    model.config.name_or_path = str(tmp_path)
    qk.save(model, "first", max_shard_size="200KB")
    qk.save(qk.load("first"), "second", max_shard_size="200KB")
    assert files_of("first") == files_of("second")
    assert not any(str(tmp_path).encode() in data for data in files_of("first").values())


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.LSTM(4, 4)
        self.again = self.module
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.register_buffer("table", torch.randn(40_000), persistent=False)
        self.register_buffer("late", None)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        return self.normed(self.again(x)[0]) + self.table[:4]


def test_a_users_own_classes_shared_modules_and_extra_state():
    saved, x = Custom(), torch.randn(3, 4)
    saved.calls, saved.late = 7, torch.ones(2)
    saved.register_forward_hook(lambda module, inputs, output: None)
    qk.save(saved, "saved")
    with torch.device("meta"):
        skeleton = Custom()
    model = qk.load("saved", skeleton)
    assert (model.calls, fingerprint(model)) == (7, fingerprint(saved))
    assert torch.equal(model(x), saved(x))
    assert qk.load_state_dict("saved").keys() == saved.state_dict().keys()


def test_a_meta_tensor_that_the_checkpoint_cannot_fill_is_named():
    qk.save(MLP.build(), "saved")
    skeleton = MLP.build(device="meta")
    skeleton[0].mask = torch.ones(2, device="meta")
    with pytest.raises(qk.ModelMismatchError, match=r"meta tensors '0\.mask'"):
        qk.load("saved", skeleton)
    assert all(parameter.is_meta for parameter in skeleton.parameters())


def test_a_state_dict_loads_into_a_model():
    saved = int8(CONVNET.build())
    qk.save(saved.state_dict(), "saved")
    assert torch.equal(CONVNET.run(qk.load("saved", CONVNET.build(1, "meta"))), CONVNET.run(saved))


def test_a_tie_survives_a_state_dict():
    qk.save(LLAMA.build().state_dict(), "saved")
    model = qk.load("saved", LLAMA.build(seed=1))
    assert fingerprint(model) == fingerprint(LLAMA.build())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"0.weight_scale": torch.ones(1)}, r"'0\.weight_scale', which this model has no place"),
        ({"0.weight": torch.ones(256, 128, dtype=torch.int8)}, "codes cannot stand in"),
    ],
)
def test_another_tools_codes_and_scales_are_not_taken_for_weights(change, cause):
    safetensors.torch.save_file(MLP.build().state_dict() | change, "other.safetensors")
    with pytest.raises(qk.ModelMismatchError, match=cause):
        qk.load("other.safetensors", MLP.build())


def test_a_float_folder_from_transformers_loads():
    LLAMA.build().save_pretrained("saved", max_shard_size="200KB")
    assert torch.equal(LLAMA.run(qk.load("saved")), LLAMA.run(LLAMA.build()))


def test_a_restore_reads_the_manifests_config_and_never_runs_remote_code():
    qk.save(LLAMA.build(), "saved")
    Path("saved/config.json").write_text("{}")
    assert torch.equal(LLAMA.run(qk.load("saved")), LLAMA.run(LLAMA.build()))
    edit_manifest("saved/model.safetensors", lambda m: m["blueprint"].update(class_name="Remote"))
    with pytest.raises(qk.UnsupportedError, match="remote code is never run"):
        qk.load("saved")


PLAIN_TRANSFORMERS = """
import json, sys, torch, transformers
from tests.support.architectures import LLAMA
results = {}
for folder in sys.argv[1:]:
    try:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, notes = load(folder, output_loading_info=True)
        results[folder] = [LLAMA.run(model).tolist(), any(notes.values())]
    except RuntimeError:
        results[folder] = "raised"
assert "quantkeep" not in sys.modules
print(json.dumps(results))
"""


def test_plain_transformers_loads_float_checkpoints_and_raises_on_quantized_ones():
    floats = {"tied": LLAMA.build(), "shared": LLAMA.build(), "untied": LLAMA.build()}
    first, second = floats["shared"].model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    floats["untied"].lm_head.weight = nn.Parameter(torch.randn(128, 128))
    fake = LLAMA.build()
    quanto.quantize(fake, weights="qint4")
    packed = {"torchao": int8(LLAMA.build()), "quanto": qint4(LLAMA.build()), "fake": fake}
    for name, model in (floats | packed).items():
        for _ in range(2):  # The second save has other shard names.
            qk.save(model, name, max_shard_size="400KB", durable=False)
    results = json.loads(run_python("-c", PLAIN_TRANSFORMERS, *floats, *packed))
    for name, model in floats.items():
        assert results[name] == [LLAMA.run(model).tolist(), False]
    assert [results[name] for name in packed] == ["raised"] * 3
