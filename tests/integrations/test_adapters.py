"""PEFT over a quantized base: its own files stay as they are, and the base lies beside them."""

import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import quantkeep as qk
from tests.integrations.flows import (
    assert_alike,
    base,
    by_torchao,
    edit,
    load,
    logits,
    lora,
    nf4,
    off_and_on,
    quantized,
    save_off_and_on,
    switched,
    trained,
)
from tests.support import files_of, fingerprint
from tests.support.architectures import llama, tokens

pytestmark = pytest.mark.usefixtures("without_repacking")

TASK = {"task_type": "CAUSAL_LM"}
LAYERS = TASK | {"target_modules": ["q_proj", "v_proj"]}
PROMPT = TASK | {"num_virtual_tokens": 4}
METHODS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True, modules_to_save=["lm_head"]),
    "trainable_tokens": lambda: lora(trainable_token_indices=[1, 2, 3]),
    "alora": lambda: lora(alora_invocation_tokens=tokens()[0, 3:5].tolist()),
    "ia3": lambda: peft.IA3Config(**TASK),
    "vera": lambda: peft.VeraConfig(r=4, **LAYERS),
    "adalora": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=4, **LAYERS),
    "oft": lambda: peft.OFTConfig(oft_block_size=8, **LAYERS),
    "road": lambda: peft.RoadConfig(**LAYERS),
    "randlora": lambda: peft.RandLoraConfig(r=4, **LAYERS),
    "layer_norms": lambda: peft.LNTuningConfig(**TASK),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
    "p_tuning": lambda: peft.PromptEncoderConfig(encoder_hidden_size=16, **PROMPT),
}


def adapted(method="lora", model=None):
    return trained(peft.get_peft_model(model or quantized(), METHODS[method]()))


def without_model(folder):
    return {name: data for name, data in files_of(folder).items() if not name.startswith("_")}


def assert_same_adapter_files():
    assert without_model("on") == files_of("off")
    assert not [name for name in os.listdir("on") if name.startswith(".")]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_saves_for_plain_peft_and_opens_alone(method):
    model = adapted(method)
    save_off_and_on(model)
    assert_same_adapter_files()
    expected = peft.PeftModel.from_pretrained(quantized(), "on")
    torch.testing.assert_close(logits(expected), logits(model))
    auto = peft.AutoPeftModelForCausalLM
    assert_alike(expected, *off_and_on(lambda at: load(at, auto, quantization_config=nf4())))
    shutil.rmtree("base")
    with switched(True):
        assert_alike(expected, qk.load("on"), load("on"), load("on", auto))


def test_transformers_puts_the_adapter_on_the_base_that_it_names():
    save_off_and_on(model := adapted())
    off, on = off_and_on(lambda folder: load(folder, quantization_config=nf4()))
    assert fingerprint(on) == fingerprint(off)
    assert_alike(model, on, load("on", quantization_config=nf4()))
    # This is how a QLoRA is merged into the floats.
    auto = peft.AutoPeftModelForCausalLM
    assert_alike(*off_and_on(lambda folder: load(folder, auto).merge_and_unload()))
    with switched(True):
        assert fingerprint(load("on")) == fingerprint(model)
        assert fingerprint(load("on", LlamaForCausalLM)) == fingerprint(model)


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_add_adapter(method):
    model = quantized()
    model.add_adapter(METHODS[method]())
    save_off_and_on(trained(model))
    assert_same_adapter_files()
    assert_alike(model, peft.PeftModel.from_pretrained(quantized(), "on"), qk.load("on"))


@pytest.mark.parametrize("method", ["lora", "ia3"])
@pytest.mark.parametrize("chosen", [None, ["other"]])
def test_several_adapters(method, chosen):
    model = adapted(method)
    model.add_adapter("other", METHODS[method]())
    model.set_adapter("other")
    trained(model)
    save_off_and_on(model, selected_adapters=chosen)
    assert_same_adapter_files()
    again = qk.load("on")
    assert list(again.peft_config) == (chosen or ["default", "other"])
    again.set_adapter("other")
    assert_alike(model, again, peft.PeftModel.from_pretrained(quantized(), "on/other"))


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_a_base_that_only_quantkeep_can_save(method):
    (model := adapted(method, by_torchao(load(base())))).save_pretrained("on")
    assert_alike(model, load("on"), qk.load("on"))
    qk.convert("on", "copy", to="quantkeep")
    assert_alike(model, qk.load("copy"), load("copy"))


def test_a_plain_adapter_over_a_base_in_our_layout():
    with switched(True):
        by_torchao(load(base())).save_pretrained("packed")
        model = adapted(model=load("packed"))
    model.save_pretrained("adapter")
    with switched(True):
        classes = (LlamaForCausalLM, peft.AutoPeftModelForCausalLM)
        assert_alike(model, load("adapter"), *(load("adapter", cls) for cls in classes))


def test_a_later_change_to_pefts_files_holds():
    with switched(True):
        (model := adapted()).save_pretrained("on")
    trained(model).save_pretrained("on")
    edit("on/adapter_config.json", lora_alpha=64)
    expected = load("on")
    with switched(True), pytest.warns(qk.QuantkeepWarning, match="changed after the save"):
        assert_alike(load("on"), expected)
    with pytest.warns(qk.QuantkeepWarning, match="adapter_model.safetensors"):
        qk.load("on")
    with switched(True):
        model.save_pretrained("on")
        assert_alike(load("on"), model)


@pytest.mark.usefixtures("integration")
def test_a_folder_with_the_whole_model_under_the_usual_names_is_replaced():
    qk.save(model := adapted(), "on")
    trained(model).save_pretrained("on")
    assert_alike(
        model, load("on"), qk.load("on"), peft.PeftModel.from_pretrained(quantized(), "on")
    )


@pytest.mark.usefixtures("integration")
def test_a_base_that_has_the_adapter_merged_is_not_saved_under_it():
    (model := adapted("ia3", qk.fake_quantize(load(base()), "int8"))).save_pretrained("on")
    model.merge_adapter()
    with pytest.warns(qk.QuantkeepWarning, match="Only the adapter is saved"):
        model.save_pretrained("on")
    assert without_model("on") == files_of("on")


def train(folder, method, resume=None, **options):
    torch.manual_seed(0)
    rows = [{"input_ids": r.roll(at), "labels": r.roll(at)} for at in range(3) for r in tokens()]
    options |= {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2}
    options |= {"learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    model = peft.get_peft_model(quantized(), METHODS[method]())
    trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{folder}/final")
    return Path(folder, "final/adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_training_in_mixed_precision_saves_and_resumes(method):
    off, on = off_and_on(lambda folder: train(folder, method, bf16=True))
    assert on == off
    for source in ("off", "on"):
        resume = f"{source}/checkpoint-1"
        assert (
            off_and_on(lambda at, r=resume: train(f"{at}-again", method, r, bf16=True)) == [on] * 2
        )


def size_on_disk(*folders):
    files = (file.stat() for folder in folders for file in Path(folder).iterdir())
    return sum({file.st_ino: file.st_size for file in files}.values())


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_run_writes_its_base_once(method):
    llama(hidden_size=256, intermediate_size=512).save_pretrained("base")
    off_and_on(lambda folder: train(folder, method))
    with switched(True):
        train("resumed", method, "on/checkpoint-2")
    first, adapter = "on/checkpoint-1", os.path.getsize("off/final/adapter_model.safetensors")
    assert size_on_disk(first) > 700_000
    for later in ("on/checkpoint-2", "on/checkpoint-3", "on/final", "resumed/checkpoint-3"):
        added = size_on_disk(first, later) - size_on_disk(first)
        assert added < size_on_disk(f"off/{Path(later).name}") + adapter + 25_000
    for name in ("on/checkpoint-1", "on/checkpoint-2", "on/final", "resumed"):
        shutil.rmtree(name)
    expected = peft.PeftModel.from_pretrained(quantized(), "off/checkpoint-3")
    shutil.rmtree("base")
    assert_alike(qk.load("on/checkpoint-3").eval(), expected)


def test_the_accelerator_saves_any_method():
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(adapted("ia3"))
    off_and_on(accelerator.save_state)
    assert load_file("on/model.safetensors").keys() == load_file("off/model.safetensors").keys()
