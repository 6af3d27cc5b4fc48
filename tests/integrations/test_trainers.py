from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from transformers import Trainer, TrainingArguments

import quantkeep as qk
from quantkeep.container import background, system
from tests.cases import fx, modelopt, peft, torch_ao, torchao_qat
from tests.support import fingerprint
from tests.support.architectures import CONVNET, images, tokens

pytestmark = pytest.mark.usefixtures("integration")


def case(module, name):
    return next(case for case in module.CASES if case.name == name)


class Scored(nn.Module):
    """A model that is not from transformers, with a graph module inside."""

    def __init__(self):
        super().__init__()
        mapping = get_default_qat_qconfig_mapping()
        self.net = prepare_qat_fx(CONVNET.build().train(), mapping, (images(),))

    def forward(self, input_ids, labels):
        return {"loss": self.net(images() * input_ids.float().mean() / 64).square().mean()}


MODELS = {
    "modelopt": case(modelopt, "int8").build,
    "torchao_qat": case(torchao_qat, "static").build,
    "torch_ao": case(torch_ao, "qat_llama").build,
    "qlora": case(peft, "nf4").build,
    "own_class": Scored,
}


def trainer(name, folder, save_steps=2, **options):
    rows = [
        {"input_ids": row.roll(at), "labels": row.roll(at)} for at in range(4) for row in tokens()
    ]
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        save_steps=save_steps,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return Trainer(MODELS[name](), arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("name", MODELS)
def test_the_trainer_resumes_bit_for_bit(name):
    straight = trainer(name, "straight")
    straight.train()
    assert qk.verify("straight/checkpoint-2").checksummed
    resumed = trainer(name, "resumed")
    resumed.train(resume_from_checkpoint="straight/checkpoint-2")
    assert fingerprint(resumed.model) == fingerprint(straight.model)


def test_the_trainers_checkpoints_are_written_in_the_background_and_shared(monkeypatch):
    started, start = [], background.start
    monkeypatch.setattr(background, "start", lambda *given: started.append(1) or start(*given))
    qk.enable_huggingface_checkpointing(background=True, reuse=True)
    straight = trainer("qlora", "straight", save_steps=1, save_total_limit=3)
    straight.train()
    assert len(started) == 4
    links = {
        path.stat().st_nlink for path in Path("straight/checkpoint-4").glob("_quantized_model-*")
    }
    assert max(links) == 3
    # With room for one checkpoint, the Trainer would delete the only whole one.
    resumed = trainer("qlora", "resumed", save_total_limit=1)
    resumed.train(resume_from_checkpoint="straight/checkpoint-3")
    resumed.save_model("final")
    assert len(started) == 4
    assert fingerprint(resumed.model) == fingerprint(straight.model)


def test_a_failure_in_the_background_stops_the_trainer(monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    qk.enable_huggingface_checkpointing(background=True)
    monkeypatch.setattr(system, "reserve", fail)
    with pytest.raises(qk.StorageError, match="No space left"):
        trainer("own_class", "run", save_steps=4).train()


def test_the_trainer_loads_the_best_model_at_the_end():
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    run = trainer("modelopt", "run", load_best_model_at_end=True, greater_is_better=True, **options)
    run.train()
    assert run.state.best_model_checkpoint.endswith("checkpoint-2")
    assert fingerprint(run.model) == fingerprint(qk.load("run/checkpoint-2"))


@pytest.mark.parametrize("state", [case(torch_ao, "qat"), case(fx, "prepared_qat")])
def test_the_accelerator_saves_and_loads_its_state(state):
    accelerator = Accelerator(cpu=True)
    models = [nn.Linear(16, 1), state.build()]
    optimizer = torch.optim.AdamW([p for model in models for p in model.parameters()], lr=0.01)
    head, model, optimizer = accelerator.prepare(*models, optimizer)

    def steps():
        for _ in range(2):
            optimizer.zero_grad()
            accelerator.backward(head(CONVNET.run(model)).square().mean())
            optimizer.step()
        return fingerprint(model) + fingerprint(head)

    steps()
    accelerator.save_state("state")
    expected = steps()
    accelerator.load_state("state")
    assert steps() == expected
