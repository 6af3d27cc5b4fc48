"""What users pass to from_pretrained, and what they edit in config.json.

Where only quantkeep can save a state, the library loads the floats with the same options, and the
result is quantized in the same way.
"""

import copy
import logging

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM

import quantkeep as qk
from tests.cases import compressed_tensors, modelopt, pretrained
from tests.integrations.flows import (
    BY_HAND,
    assert_alike,
    base,
    by_torchao,
    edit,
    load,
    logits,
    nf4,
    off_and_on,
    quantized,
    save_off_and_on,
    switched,
)
from tests.integrations.test_layouts import llava, mixtral
from tests.support import digest, fingerprint
from tests.support.architectures import GPT2, LLAMA, T5, tokens

pytestmark = pytest.mark.usefixtures("without_repacking")

ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e3}
OPTIONS = {
    "rope": {"rope_parameters": ROPE, "max_position_embeddings": 8},
    "epsilon": {"rms_norm_eps": 0.1},
    "activation": {"hidden_act": "relu"},
    "fewer_layers": {"num_hidden_layers": 1},
    "heads": {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64},
}
LOADERS = [AutoModelForCausalLM, LlamaForCausalLM]
HEADS = [AutoModelForSequenceClassification, transformers.LlamaForSequenceClassification]


def body(model):
    return fingerprint(model.base_model)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization_config": nf4()},
        {"dtype": torch.bfloat16},
        OPTIONS["rope"],
        {"vocab_size": 130, "ignore_mismatched_sizes": True},
        *({"cls": cls, "num_labels": 3, "pad_token_id": 0} for cls in HEADS),
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_librarys_layout_takes_them_as_ever(options):
    save_off_and_on(quantized())
    off, on = off_and_on(lambda folder: load(folder, **copy.deepcopy(options)))
    assert fingerprint(on) == fingerprint(off)
    assert_alike(on, off)


def test_edits_hold_in_the_librarys_layout():
    save_off_and_on(quantized())
    for folder in ("off", "on"):
        edit(f"{folder}/config.json", eos_token_id=9, **OPTIONS["rope"])
    models = [*off_and_on(load), *off_and_on(lambda at: load(at, LlamaForCausalLM)), qk.load("on")]
    assert {model.config.eos_token_id for model in models} == {9}
    assert models[-1].config.quantization_config.bnb_4bit_quant_type == "nf4"
    assert_alike(*models)


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("quantize", BY_HAND)
def test_overrides_and_edits(quantize, name):
    changes = OPTIONS[name]
    (model := quantize(load(base()))).save_pretrained("out")
    expected = quantize(load("base", **copy.deepcopy(changes)))
    assert not torch.equal(logits(expected), logits(model))
    assert_alike(expected, *(load("out", cls, **copy.deepcopy(changes)) for cls in LOADERS))
    edit("out/config.json", eos_token_id=9, **changes)
    models = [*(load("out", cls) for cls in LOADERS), qk.load("out")]
    assert {model.config.eos_token_id for model in models} == {9}
    models[0].save_pretrained("again")
    assert_alike(expected, *models, qk.load("again"))


@pytest.mark.usefixtures("integration")
def test_a_skeleton_may_have_the_saved_config_or_the_edited_one():
    (model := by_torchao(load(base()))).save_pretrained("out")
    edit("out/config.json", **OPTIONS["rope"])
    edit("out/generation_config.json", max_new_tokens=3)
    assert_alike(qk.load("out", load("base")), model)
    skeleton = load("base", **copy.deepcopy(OPTIONS["rope"]))
    assert_alike(qk.load("out", skeleton), edited := qk.load("out"))
    assert edited.generation_config.max_new_tokens == 3
    assert load("out", temperature=0.5).generation_config.temperature == 0.5
    edit("out/config.json", intermediate_size=64)
    with pytest.raises(qk.ModelMismatchError, match=r"config.json was edited.*up_proj"):
        qk.load("out")


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("cls", HEADS)
@pytest.mark.parametrize("quantize", BY_HAND)
def test_a_new_head(quantize, cls, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    (model := quantize(load(base()))).save_pretrained("out")
    options = {"num_labels": 3, "pad_token_id": 0, "output_loading_info": True}
    torch.manual_seed(0)
    expected, expected_info = load("base", cls, **options)
    caplog.clear()
    torch.manual_seed(0)
    found, info = load("out", cls, **options)
    assert (body(found), info) == (body(model), expected_info)
    assert "score.weight were not in the checkpoint" in caplog.text
    assert torch.equal(found.score.weight, expected.score.weight)
    found(tokens(), labels=torch.tensor([0, 2])).loss.backward()
    assert found.score.weight.grad.any()
    found.save_pretrained("again")
    assert_alike(found, load("again", cls))
    with pytest.raises(qk.ModelMismatchError, match=r"score.weight.*ignore_mismatched_sizes"):
        load("again", cls, num_labels=5)
    wider = load("again", cls, num_labels=5, ignore_mismatched_sizes=True)
    assert (body(wider), logits(wider).shape) == (body(model), (2, 5))


@pytest.mark.usefixtures("integration")
def test_a_tied_head_comes_from_a_body():
    (inner := qk.quantize(GPT2.build().transformer, "int8")).save_pretrained("body")
    found = load("body")
    assert body(found) == fingerprint(inner)
    assert found.lm_head.weight is found.transformer.wte.weight


def case(module, name):
    return next(case for case in module.CASES if case.name == name).build


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize(
    "make",
    [
        *(lambda quantize=quantize: quantize(load(base())) for quantize in BY_HAND),
        case(modelopt, "int8"),
        case(pretrained, "quanto_int8"),
        lambda: compressed_tensors.frozen("W8A8")(LLAMA.build(), LLAMA.run),
        lambda: qk.quantize(mixtral().eval(), "int8"),
        lambda: qk.quantize(llava().eval(), "int8"),
    ],
)
def test_a_dtype_changes_the_floats_and_nothing_that_is_quantized(make):
    (model := make().eval()).save_pretrained("out")
    found = load("out", type(model), dtype="bfloat16")
    assert found.config.dtype == logits(found).dtype == torch.bfloat16
    assert (logits(found) - logits(model)).norm() < 0.05 * logits(model).norm()
    layers = [
        (a, b)
        for (path, a), b in zip(model.named_modules(), found.modules(), strict=True)
        if path.endswith("o_proj")
    ]
    assert layers
    assert all(fingerprint(a) == fingerprint(b) for a, b in layers)
    found.save_pretrained("again")
    assert_alike(found, load("again", type(model)), qk.load("again"))
    assert logits(load("again", type(model), dtype=torch.float32)).dtype == torch.float32


@pytest.mark.usefixtures("integration")
def test_a_cast_model_dequantizes_to_its_dtype():
    qk.quantize(T5.build(), "int8").save_pretrained("out")
    found = load("out", transformers.AutoModelForSeq2SeqLM, dtype=torch.bfloat16)
    expected = T5.run(found).float()
    assert (T5.run(qk.dequantize(found)) - expected).norm() < 0.05 * expected.norm()


def test_the_same_quantization_config_is_taken():
    model = quantized(transformers.QuantoConfig("int8"))
    with switched(True):
        model.save_pretrained("out")
        with pytest.warns(qk.QuantkeepWarning, match="its own settings"):
            assert_alike(load("out", quantization_config=transformers.QuantoConfig("int8")), model)
        head = load("out", HEADS[0])
    assert head.config.quantization_config.weights == "int8"
    assert body(head) == body(model)


@pytest.mark.usefixtures("integration")
def test_diffusers_takes_them_too():
    (model := qk.quantize(pretrained.DIT.build(), "int8")).save_pretrained("out")
    pretrained.DIT.build().save_pretrained("base")
    cls = type(model)
    expected = qk.quantize(cls.from_pretrained("base", norm_eps=0.5), "int8")
    found = cls.from_pretrained("out", norm_eps=0.5)
    assert found.config.norm_eps == 0.5
    assert torch.equal(pretrained.denoise(found), pretrained.denoise(expected))
    wider = cls.from_pretrained("out", out_channels=8, ignore_mismatched_sizes=True)
    assert pretrained.denoise(wider).shape[1] == 8
    assert digest(wider.proj_out_1.weight) == digest(model.proj_out_1.weight)
    half = cls.from_pretrained("out", torch_dtype=torch.bfloat16)
    latents = torch.ones(1, 4, 8, 8, dtype=torch.bfloat16)
    assert half(latents, torch.tensor([1]), torch.tensor([3])).sample.dtype == torch.bfloat16
