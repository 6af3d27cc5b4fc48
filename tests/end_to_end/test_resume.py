"""Three steps, a save, and three more in a new process equal six straight steps."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

import quantkeep as qk
from tests.cases import fx, modelopt, peft, torch_ao, torchao_qat
from tests.support import fingerprint, run_python


def case(module, name):
    return next(case for case in module.CASES if case.name == name)


RUNS = {
    "eager_qat": (case(torch_ao, "qat"), torch.optim.AdamW),
    "fx_qat": (case(fx, "prepared_qat"), torch.optim.AdamW),
    "torchao_qat": (case(torchao_qat, "static"), torch.optim.AdamW),
    "modelopt": (case(modelopt, "int8"), torch.optim.AdamW),
    "qlora": (case(peft, "nf4"), torch.optim.AdamW),
    "optimizer_8bit": (case(torchao_qat, "dynamic"), AdamW8bit),
    "optimizer_4bit": (case(torchao_qat, "base_config"), AdamW4bit),
    "optimizer_fp8": (case(torchao_qat, "base_config"), AdamWFp8),
}


def trainers(name, model):
    optimizer = RUNS[name][1]([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


# torchao compiles its optimizers' step, which takes minutes and changes nothing that is saved.
@torch.compiler.set_stance("force_eager")
def three_steps(name, model, optimizer, scheduler):
    for _ in range(3):
        output = RUNS[name][0].architecture.run(model)
        target = torch.randn_like(output) * random.random() + np.random.rand()
        optimizer.zero_grad()
        (output - target).square().mean().backward()
        optimizer.step()
        scheduler.step()


def resume(name, folder):
    model = qk.load(folder, RUNS[name][0].architecture.build(device="meta"))
    optimizer, scheduler = trainers(name, model)
    extra = qk.load_extra(folder)
    optimizer.load_state_dict(extra["optimizer"])
    scheduler.load_state_dict(extra["scheduler"])
    torch.set_rng_state(extra["torch"])
    random.setstate(extra["python"])
    np.random.set_state(extra["numpy"])
    three_steps(name, model, optimizer, scheduler)
    return fingerprint(model)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, straight = tmp_path_factory.mktemp("resume"), {}
    for name, (state, _) in RUNS.items():
        model = state.build().train()
        optimizer, scheduler = trainers(name, model)
        three_steps(name, model, optimizer, scheduler)
        extra = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        extra |= {"torch": torch.get_rng_state(), "python": random.getstate()}
        qk.save(model, root / name, extra=extra | {"numpy": np.random.get_state()}, durable=False)
        halfway = fingerprint(model)
        three_steps(name, model, optimizer, scheduler)
        straight[name] = fingerprint(model)
        assert straight[name] != halfway
    run_python("-m", "tests.end_to_end.test_resume", root)
    return straight, json.loads((root / "resumed.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_training_resumes_bit_for_bit(results, name):
    straight, resumed = results
    assert resumed[name] == straight[name]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    resumed = {name: resume(name, root / name) for name in RUNS}
    (root / "resumed.json").write_text(json.dumps(resumed))
