"""Plain attributes of modules: which come back, and which stay the skeleton's."""

from collections import defaultdict
from pathlib import Path

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn
from torch.nn.utils import prune

import quantkeep as qk
from tests.support import edit_manifest, files_of, fingerprint
from tests.support.architectures import LLAMA, MLP, T5, Architecture, features, llama, tokens
from tests.support.diffusion import FLUX, UNET, unet


def frozen(model):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
    return model


class Head(nn.Module):
    def __init__(self, classes=8, source="nowhere", dropout=0.0):
        super().__init__()
        self.fc = nn.Linear(128, classes)
        self.proj = torch.randn(128, 128)
        self.temperature, self.steps, self.classes = 1.0, 0, classes
        self.source, self.dropout, self.rank = source, dropout, 0
        self.options = {"source": source, "gains": [1.0, torch.rand(1)]}
        self.watched = [self.fc.bias]

    def forward(self, x):
        self.steps += 1
        self.last = self.fc(x @ self.proj).view(-1, self.classes)
        first, second = self.options["gains"]
        return self.last * first * second / self.temperature


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("portable", [False, True])
def test_tensors_and_numbers_come_back_and_strings_stay(device, portable):
    saved = qk.quantize(Head(source="/home/alice/data"), "int8")
    saved.temperature, saved.options["gains"][0] = 0.07, 3.0
    saved.by_file = {"/home/alice/a.png": 1}
    expected = saved(features())
    qk.save(saved, "saved")
    assert not any(b"alice" in data for data in files_of("saved").values())
    with torch.device(device):
        skeleton = Head(source="here")
    model = qk.load("saved", skeleton, portable=portable)
    assert (model.steps, model.source, model.options["source"]) == (1, "here", "here")
    assert model.watched[0] is model.fc.bias
    assert not hasattr(model, "last")
    assert torch.equal(model(features()), expected)


def test_an_attribute_is_no_weight():
    qk.save(Head(), "saved")
    qk.convert("saved", "floats", to="float")
    for folder in ("saved", "floats"):
        assert list(qk.load_state_dict(folder)) == ["fc.weight", "fc.bias"]


def test_every_kind_of_plain_value_comes_back():
    saved, skeleton = MLP.build(), MLP.build()
    values = {"a": (1, None, float("inf")), "b": {3, 4}, "c": torch.bfloat16, "d": np.float32(2)}
    vars(saved).update(values, counts=defaultdict(int, x=2), row=saved[0].weight.detach()[3])
    saved.loop = [1]
    saved.loop.append(saved.loop)
    skeleton.counts = defaultdict(int)
    qk.save(saved, "saved")
    model = qk.load("saved", skeleton)
    assert {name: vars(model)[name] for name in values} == values
    assert (model.counts["x"], model.counts["y"]) == (2, 0)
    assert model.row.data_ptr() == model[0].weight[3].data_ptr()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.state = prune.identity(nn.Linear(128, 128), "weight"), None

    def forward(self, x):
        self.state = self.fc(x if self.state is None else x + self.state)
        return self.state


def test_what_the_next_forward_reads_comes_back_without_its_graph():
    saved = Recurrent()
    saved(features())
    qk.save(saved, "saved")
    assert b"fc.weight\\" not in Path("saved/model.safetensors").read_bytes()
    model = qk.load("saved", Recurrent())
    assert not model.state.requires_grad
    assert torch.equal(model(features()), saved(features()))


def test_a_sparse_attribute_is_compared_since_it_cannot_be_stored():
    def build(seed):
        model = Head()
        model.proj = torch.eye(128).roll(seed, 0).to_sparse()
        return model

    qk.save(build(0), "saved")
    qk.load("saved", build(0))
    with pytest.raises(qk.ModelMismatchError, match="'proj'"):
        qk.load("saved", build(1))


def test_a_skeleton_keeps_its_rank_its_dropout_and_the_sizes_of_what_does_not_fit():
    saved, skeleton = Head(), Head(classes=3, dropout=0.5)
    saved.temperature, skeleton.rank = 0.07, 5
    qk.save(saved, "saved")
    with pytest.warns(qk.QuantkeepWarning, match="'fc' has weight of shape"):
        model = qk.load("saved", skeleton, strict=False)
    assert (model.temperature, model.classes, model.rank, model.dropout) == (0.07, 3, 5, 0.5)


def test_a_changed_attribute_of_a_transformers_module_comes_back(integration):
    saved = frozen(LLAMA.build())
    saved.model.layers[0].self_attn.scaling = 1.0
    qk.save(saved, "saved")
    overridden = type(saved).from_pretrained("saved", attention_dropout=0.25)
    given = qk.load("saved", llama(attention_dropout=0.25, pad_token_id=3))
    for model in (qk.load("saved"), overridden, given):
        assert torch.equal(LLAMA.run(model), LLAMA.run(saved))
    for model in (overridden, given):
        assert model.model.layers[0].self_attn.attention_dropout == 0.25
    assert given.model.padding_idx == 3


def test_plain_transformers_sees_no_key_for_an_attribute():
    saved = LLAMA.build()
    saved.model.table = torch.randn(512, 512)
    qk.save(saved, "saved")
    assert not any(type(saved).from_pretrained("saved", output_loading_info=True)[1].values())
    assert torch.equal(qk.load("saved").model.table, saved.model.table)


def test_a_rebuilt_module_has_the_saved_numbers_and_the_skeletons_strings():
    saved, skeleton = MLP.build(), MLP.build(seed=1)
    saved[0] = bnb.nn.Linear4bit(128, 256, quant_type="nf4").to("cpu")
    saved[0].tag, saved[0].gain = "theirs", 2.0
    skeleton[0].tag, skeleton[0].gain = "mine", 1.0
    qk.save(saved, "saved")
    model = qk.load("saved", skeleton)
    assert (type(model[0]), model[0].tag, model[0].gain) == (bnb.nn.Linear4bit, "mine", 2.0)
    model = qk.dequantize(model)
    assert (type(model[0]), model[0].tag, model[0].gain) == (nn.Linear, "mine", 2.0)


@pytest.mark.parametrize(
    "items",
    [["forward", 1], ["_modules", None], ["__class__", 1], ["train", 1], ["source", "/etc"]],
)
def test_a_file_cannot_set_a_method_a_member_of_module_or_a_string(items):
    qk.save(Head(), "saved.safetensors")
    attributes = {"dict": ["temperature", 2.0, *items]}
    edit_manifest("saved.safetensors", lambda m: m["modules"][0].update(attributes=attributes))
    skeleton = Head()
    with pytest.raises(qk.UntrustedError, match=f"saved.safetensors.*{items[0]}"):
        qk.load("saved.safetensors", skeleton)
    assert skeleton.temperature == 1.0


def test_a_file_cannot_set_a_number_over_what_is_no_plain_data():
    qk.save(Head(), "saved.safetensors")
    attributes = {"dict": ["source", 1, "fc", 1, "_hf_hook", 1, "steps", 4]}
    edit_manifest("saved.safetensors", lambda m: m["modules"][0].update(attributes=attributes))
    model = qk.load("saved.safetensors", Head())
    assert (model.source, type(model.fc), model.steps) == ("nowhere", nn.Linear, 4)
    assert not hasattr(model, "_hf_hook")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_failed_load_leaves_a_diffusers_skeleton_its_config(device):
    qk.save(UNET.build(), "saved")
    with torch.device(device):
        wider, longer = unet(64), unet()
    longer.more = nn.Linear(2, 2)
    for skeleton in (wider, longer):
        before = dict(skeleton.config), fingerprint(skeleton)
        with pytest.raises(qk.ModelMismatchError):
            qk.load("saved", skeleton)
        assert (dict(skeleton.config), fingerprint(skeleton)) == before


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


@pytest.mark.parametrize(
    "architecture",
    [LLAMA, Architecture(mixtral, LLAMA.run), T5, UNET, FLUX],
    ids=["llama", "mixtral", "t5", "unet", "flux"],
)
def test_running_and_training_a_model_leave_nothing_in_its_checkpoint(architecture):
    model = architecture.build()
    if hasattr(model, "generate"):
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
    qk.save(model, "before", durable=False)
    if hasattr(model, "generate"):
        model.generate(tokens(), max_new_tokens=2, output_hidden_states=True, bos_token_id=0)
    architecture.run(model.train()).sum().backward()
    qk.save(model.eval(), "after", durable=False)
    restored = qk.load("after")
    assert torch.equal(architecture.run(restored), architecture.run(model))
    architecture.run(restored.train()).sum().backward()
    qk.save(restored.eval(), "again", durable=False)
    assert files_of("again") == files_of("before")
    if hasattr(model, "generate"):
        inputs = {"decoder_input_ids": tokens()} if architecture is T5 else {}
        outputs = restored(tokens(), output_hidden_states=True, **inputs)
        assert outputs.get("hidden_states") or outputs.decoder_hidden_states
