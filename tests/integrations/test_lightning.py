import os
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO

import quantkeep as qk
from tests.cases import peft, torch_ao, torchao_qat
from tests.support import digest, fingerprint
from tests.support.architectures import MLP


def case(module, name):
    return next(case for case in module.CASES if case.name == name)


STATES = {
    "mlp": (MLP, lambda model, run: qk.fake_quantize(model, "int8")),
    # Its layers refuse their own state dict.
    "qlora": (case(peft, "nf4").architecture, peft.lora(peft.NF4, task_type="CAUSAL_LM")),
    **{
        name: (state.architecture, state.quantize)
        for name, state in [("torchao", case(torchao_qat, "static")), ("ao", case(torch_ao, "qat"))]
    },
}


class Task(lightning.LightningModule):
    def __init__(self, name, quantized=True, **settings):
        super().__init__()
        self.save_hyperparameters()
        self.architecture, quantize = STATES[name]
        net = self.architecture.build()
        self.net = (quantize(net, self.architecture.run) if quantized else net).train()
        self.mean, self.seen = torchmetrics.MeanMetric(), []

    def loss(self, batch):
        return (self.architecture.run(self.net).float() - batch).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.seen.append(batch)
        self.mean.update(batch)
        self.log("mean", self.mean)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]


def fit(
    task, epochs=2, resume=None, callbacks=(), plugin=True, keep=None, shuffle=False, **options
):
    keep = keep or {"save_top_k": -1, "save_on_train_epoch_end": False}
    checkpoints = ModelCheckpoint("run", "{epoch}", enable_version_counter=False, **keep)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[checkpoints, *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"plugins": [qk.LightningCheckpointIO(task)] * plugin} | options,
    )
    batches = torch.utils.data.DataLoader([0.5, -1.0, 2.0], shuffle=shuffle)
    trainer.fit(task, batches, batches, ckpt_path=resume)
    return trainer


@pytest.mark.usefixtures("without_repacking")
@pytest.mark.parametrize(
    ("name", "quantized", "precision"),
    [
        ("qlora", True, "bf16-mixed"),
        ("qlora", False, "32-true"),
        ("torchao", True, "32-true"),
        ("torchao", False, "bf16-mixed"),
    ],
)
def test_lightning_resumes_bit_for_bit(name, quantized, precision):
    fit(straight := Task(name), precision=precision)
    assert qk.verify("run/epoch=0.ckpt").checksummed
    fit(resumed := Task(name, quantized), resume="run/epoch=0.ckpt", precision=precision)
    assert fingerprint(resumed) == fingerprint(straight)
    assert "load_state_dict" not in vars(resumed)


def test_what_validation_left_in_the_module_does_not_come_back():
    fit(straight := Task("ao"))
    task = Task("ao")
    qk.LightningCheckpointIO(task).load_checkpoint("run/epoch=0.ckpt")
    assert all(module.training for module in task.modules())
    assert (task.seen, task.mean.update_count, task.mean.weight) == ([], 0, 0)
    fit(resumed := Task("ao"), resume="run/epoch=0.ckpt")
    assert fingerprint(resumed) == fingerprint(straight)


def test_a_checkpoint_opens_without_a_trainer():
    fit(task := Task("torchao"), epochs=1, keep={"save_on_train_epoch_end": True})
    restored = qk.load("run/epoch=0.ckpt", Task("torchao", quantized=False))
    assert fingerprint(restored.net) == fingerprint(task.net)
    assert qk.load_extra("run/epoch=0.ckpt")["hyper_parameters"]["name"] == "torchao"


@pytest.mark.parametrize("last", [True, "link"])
def test_old_checkpoints_go_and_the_last_one_resumes(last):
    keep = {"save_last": last}
    fit(straight := Task("ao"), epochs=3, keep=keep)
    assert sorted(os.listdir("run")) == ["epoch=2.ckpt", "last.ckpt"]
    trainer = fit(resumed := Task("ao"), epochs=3, resume="last", keep=keep)
    assert trainer.global_step == 9
    assert fingerprint(resumed) == fingerprint(straight)


def test_a_run_that_began_without_the_plugin_goes_on_with_it():
    keep = {"save_last": True}
    fit(straight := Task("ao"), plugin=False, keep=keep)
    fit(Task("ao"), epochs=1, plugin=False, keep=keep)
    fit(resumed := Task("ao"), resume="run/last.ckpt", keep=keep)
    assert fingerprint(resumed) == fingerprint(straight)
    assert qk.load_extra("run/last.ckpt")["global_step"] == 6


def test_a_state_dict_that_a_callback_replaced_is_what_is_saved():
    states = []
    for plugin in (False, True):
        fit(Task("torchao", False), 1, callbacks=[WeightAveraging()], plugin=plugin)
        load = qk.load_state_dict if plugin else lambda path: torch.load(path)["state_dict"]
        states.append({key: digest(value) for key, value in load("run/epoch=0.ckpt").items()})
    assert states[0] == states[1]


def test_a_state_dict_that_a_hook_edits_is_what_is_loaded():
    class Editing(Task):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.3.bias"] = torch.ones(64)

    fit(Editing("mlp"), epochs=1)
    fit(task := Editing("mlp"), epochs=1, resume="run/epoch=0.ckpt")
    assert task.net[3].bias.eq(1).all()


def test_a_hyperparameter_that_needs_pickle_is_left_out_with_a_warning():
    with pytest.warns(qk.QuantkeepWarning, match="'data'"):
        fit(Task("ao", data=Path("data"), rate=0.1), epochs=1)
    assert qk.load_extra("run/epoch=0.ckpt")["hyper_parameters"]["rate"] == 0.1


def test_the_plugin_takes_only_a_lightning_module():
    with pytest.raises(qk.UsageError, match="LightningModule"):
        qk.LightningCheckpointIO(torch.nn.Linear(1, 1))


class Noisy(Task):
    def training_step(self, batch):
        return self.loss(torch.nn.functional.dropout(batch, 0.3) + torch.rand(()))


@pytest.mark.parametrize("at_the_end", [None, True])
def test_dropout_and_shuffling_go_on_as_they_would_have(at_the_end):
    options = {"keep": {"save_top_k": -1, "save_on_train_epoch_end": at_the_end}, "shuffle": True}
    fit(straight := Noisy("mlp"), 3, **options)
    fit(resumed := Noisy("mlp"), 3, resume="run/epoch=0.ckpt", **options)
    assert fingerprint(resumed) == fingerprint(straight)


def test_the_best_checkpoint_goes_into_the_module_that_is_evaluated():
    trainer = fit(task := Task("ao"), keep={"monitor": "mean"})
    last, other = fingerprint(task), Task("ao", quantized=False)
    trainer.validate(other, torch.utils.data.DataLoader([0.5]), "best", verbose=False)
    assert fingerprint(task) == last
    best = qk.load("run/epoch=0.ckpt", Task("ao", quantized=False))
    assert [*map(digest, other.parameters())] == [*map(digest, best.parameters())]


def test_a_save_that_fails_leaves_no_name_to_resume_from(monkeypatch):
    def write(*args):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", write)
        with pytest.raises(qk.StorageError):
            fit(Task("mlp"), keep={"save_last": True, "save_top_k": 0})
    assert not list(Path("run").glob("[!.]*"))
    fit(Task("mlp"), resume="last", keep={"save_last": True, "save_top_k": 0})
    assert os.listdir("run") == ["last.ckpt"]


@pytest.mark.usefixtures("without_repacking")
def test_later_checkpoints_share_the_frozen_base_and_outlive_the_others():
    fit(task := Task("qlora"), epochs=3)
    files = [file.stat() for file in Path("run/epoch=2.ckpt").iterdir()]
    frozen = sum(p.nbytes for p in task.parameters() if not p.requires_grad)
    assert sum(file.st_size for file in files if file.st_nlink > 1) >= frozen
    qk.LightningCheckpointIO(task).remove_checkpoint("run/epoch=1.ckpt")
    assert qk.verify("run/epoch=2.ckpt").checksummed


def test_a_checkpoint_may_be_one_file(monkeypatch):
    monkeypatch.setattr(ModelCheckpoint, "FILE_EXTENSION", ".safetensors")
    fit(straight := Task("mlp"))
    assert Path("run/epoch=0.safetensors").is_file()
    fit(resumed := Task("mlp", quantized=False), resume="run/epoch=0.safetensors")
    assert fingerprint(resumed) == fingerprint(straight)


def test_a_spawned_workers_result_reaches_the_main_process():
    """These are the calls of Lightning's launcher for ``ddp_spawn`` and ``ddp_notebook``."""
    fit(worker := Task("ao"), epochs=1)
    qk.LightningCheckpointIO(worker).save_checkpoint(worker.state_dict(), ".temp.ckpt")
    main = Task("ao", quantized=False)
    main.load_state_dict(qk.LightningCheckpointIO(main).load_checkpoint(".temp.ckpt"), strict=False)
    assert fingerprint(main.net) == fingerprint(worker.net)


def test_saving_from_lightnings_thread_is_refused():
    plugin = AsyncCheckpointIO(qk.LightningCheckpointIO(task := Task("mlp")))
    with pytest.raises(qk.UsageError, match="AsyncCheckpointIO"):
        fit(task, plugins=[plugin])
