import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkeep as qk
from quantkeep.errors import ModelMismatchError, UnsupportedError, UntrustedError
from tests.adapters.test_hqq import replacing
from tests.cases.peft import CASES, config, lora
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import CONVNET, LLAMA, MLP, llama, tokens

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def both(name, path):
    case = BY_NAME[name]
    model = case.build()
    qk.save(model, path, durable=False)
    return model, qk.load(path, case.architecture.build(seed=1, device="meta"))


@pytest.mark.parametrize("name", ["nf4", "torchao_int8", "quanto_qint8", "hqq_4bit"])
@pytest.mark.usefixtures("without_repacking")
def test_training_continues(name, path):
    models = both(name, path)
    before = fingerprint(models[1])
    for model in models:
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    assert fingerprint(models[0]) == fingerprint(models[1]) != before


@pytest.mark.parametrize(
    "name", ["nf4", "bitsandbytes_int8", "torchao_int8_pretrained", "hqq_4bit", "several_adapters"]
)
@pytest.mark.usefixtures("without_repacking")
def test_merging_gives_the_same_model_which_saves_again(name, path):
    model, restored = (each.merge_and_unload() for each in both(name, path))
    qk.save(restored, path, durable=False)
    expected = LLAMA.run(model)
    assert torch.equal(LLAMA.run(restored), expected)
    assert torch.equal(LLAMA.run(qk.load(path, LLAMA.build(seed=1))), expected)


def test_a_merged_dora_adapter_unmerges(path):
    model, restored = both("dora_merged", path)
    model.unmerge_adapter()
    restored.unmerge_adapter()
    assert fingerprint(restored) == fingerprint(model)


def test_pefts_own_saver_writes_the_same_adapter(path, tmp_path):
    folders = tmp_path / "original", tmp_path / "restored"
    for model, folder in zip(both("nf4", path), folders, strict=True):
        model.save_pretrained(folder, save_embedding_layers=False)
    first, second = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    first, second = (peft.LoraConfig.from_pretrained(folder) for folder in folders)
    assert second.base_model_name_or_path is None, "a checkpoint holds no local path"
    first.base_model_name_or_path = None
    assert first == second


def test_generating_and_managing_adapters(path):
    outputs = []
    for model in both("several_adapters", path):
        model.set_adapter("other")
        model.delete_adapter("default")
        torch.manual_seed(0)
        model.add_adapter("third", config(["o_proj"]))
        model.set_adapter("third")
        outputs.append(model.generate(input_ids=tokens(), max_new_tokens=2, do_sample=False))
        qk.save(model, path, durable=False)
    assert torch.equal(*outputs)
    assert list(qk.load(path, LLAMA.build()).peft_config) == ["other", "third"]


def test_a_classifier_keeps_its_trained_head(path):
    def build():
        return transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config).eval()

    model = lora(task_type="SEQ_CLS")(build(), None)
    model.score.modules_to_save["default"].weight.data.add_(1)
    qk.save(model, path, durable=False)
    restored = qk.load(path, build())
    assert type(restored) is peft.PeftModelForSequenceClassification
    assert torch.equal(LLAMA.run(restored), LLAMA.run(model))


def test_the_hook_that_lets_gradients_through_is_restored(path):
    def build():
        model = CONVNET.build()
        model.get_input_embeddings = lambda: model.conv
        return model

    qk.save(lora(targets=["fc"])(build(), None), path, durable=False)
    qk.save(qk.load(path, build()), path, durable=False)
    assert qk.load(path, build()).conv(torch.ones(1, 3, 4, 4)).requires_grad


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: peft.IA3Config(task_type="CAUSAL_LM"), "only LoRA"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "only LoRA"),
        (lambda: config(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "only DoRA"),
        (lambda: config(trainable_token_indices=[1]), "TrainableTokens"),
    ],
)
def test_other_methods_are_refused(path, make, message):
    with pytest.raises(UnsupportedError, match=message):
        qk.save(peft.get_peft_model(LLAMA.build(), make()), path)


def test_a_wrapper_left_over_from_unloading_is_refused(path):
    model = lora(targets=["0"])(MLP.build(), None)
    model.merge_and_unload()
    with pytest.raises(UnsupportedError, match="unloaded"):
        qk.save(model, path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"merged_adapters"', '"forward"'),
        ('"targeted_module_names"', '"forward"'),
        ('"special_peft_forward_args"', '"forward"'),
        ('"lora_dropout", 0.0', '"megatron_core", "other"'),
    ],
)
def test_names_outside_the_tables_are_refused(path, old, new):
    qk.save(lora(targets=["0"])(MLP.build(), None), path, durable=False)
    edit_manifest(path, replacing(old, new))
    with pytest.raises(UntrustedError):
        qk.load(path, MLP.build())


def test_a_failed_load_leaves_the_skeleton_unchanged(path):
    qk.save(lora(targets=["0", "3"])(MLP.build(), None), path, durable=False)
    skeleton = MLP.build(seed=1)
    skeleton[3] = torch.nn.Linear(256, 8)
    before = fingerprint(skeleton)
    with pytest.raises(ModelMismatchError, match="shape"):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
    assert not hasattr(skeleton, "peft_config")
