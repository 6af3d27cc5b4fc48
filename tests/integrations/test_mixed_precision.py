"""Training as people do it: in bfloat16, with gradient checkpointing, and resumed."""

import datasets
import peft as peft_library
import pytest
import torch
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import quantkeep as qk
from tests.cases import modelopt, peft, torchao_qat
from tests.support import fingerprint
from tests.support.architectures import LLAMA, tokens
from tests.support.texts import tokenizer

SETTINGS = {
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}
ROWS = [{"input_ids": row.roll(at).tolist()} for at in range(4) for row in tokens()]


def case(module, name):
    return next(case for case in module.CASES if case.name == name)


def by_trainer(model, folder, **options):
    settings = TrainingArguments(folder, bf16=True, **SETTINGS, **options)
    return Trainer(
        model, settings, train_dataset=[row | {"labels": row["input_ids"]} for row in ROWS]
    )


def by_trl(model, folder, **options):
    rows, settings = datasets.Dataset.from_list(ROWS), SFTConfig(folder, **SETTINGS)
    return SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer(), **options)


def qlora_by_trl(folder):
    lora = peft_library.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")
    return by_trl(peft.NF4(LLAMA.build(), None), folder, peft_config=lora)


REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}
RUNS = {
    "trl_qlora": qlora_by_trl,
    "trl_qat": lambda folder: by_trl(case(modelopt, "int8").build(), folder),
    "trainer_qlora": lambda folder: by_trainer(case(peft, "nf4").build(), folder, **REENTRANT),
    "trainer_qat": lambda folder: by_trainer(
        case(torchao_qat, "static").build(), folder, gradient_checkpointing=True
    ),
}


def outcome(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model.is_gradient_checkpointing
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, fingerprint(trainer.model)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.usefixtures("integration")
def test_a_run_resumes_bit_for_bit(name):
    expected = outcome(RUNS[name]("straight"))
    assert outcome(RUNS[name]("resumed"), "straight/checkpoint-2") == expected


def test_the_switch_changes_nothing_in_a_run_of_trl(request):
    expected = outcome(qlora_by_trl("off"))
    request.getfixturevalue("integration")
    trainer = qlora_by_trl("on")
    assert outcome(trainer) == expected
    # The checkpoint opens without TRL, whose forward only computes the loss in another way.
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    assert torch.equal(LLAMA.run(qk.load("on/checkpoint-4").eval()), LLAMA.run(model))
