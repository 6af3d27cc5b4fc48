"""Wrappers and hooks stay out of the checkpoint, and stay on the live model."""

import itertools

import pytest
import torch
from optimum import quanto
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import quantkeep as qk
from tests.support import files_of, fingerprint
from tests.support.architectures import MLP

WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "data_parallel": nn.DataParallel,
    "ddp": nn.parallel.DistributedDataParallel,
    "checkpoint": checkpoint_wrapper,
}


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def fake_quantized():
    model = MLP.build()
    quanto.quantize(model, weights="qint8")
    return model


def wrapped(model, names):
    model[0] = checkpoint_wrapper(model[0])
    model[3] = WRAPPERS["compile"](model[3])
    for name in names:
        model = WRAPPERS[name](model)
    return model


@pytest.mark.parametrize("names", itertools.permutations(WRAPPERS, 2), ids="-".join)
def test_wrappers_in_any_order_leave_no_trace_in_the_files(names):
    qk.save(fake_quantized(), "bare", durable=False)
    model = wrapped(fake_quantized(), names)
    before = fingerprint(model)
    qk.save(model, "wrapped", durable=False)
    assert files_of("wrapped") == files_of("bare")
    assert fingerprint(model) == before

    skeleton = wrapped(MLP.build(seed=1), names)
    assert qk.load("bare", skeleton) is skeleton
    assert torch.equal(MLP.run(skeleton), MLP.run(fake_quantized()))


def test_ddp_is_not_left_with_parameters_that_it_does_not_know():
    model = fake_quantized()
    quanto.freeze(model)
    qk.save(model, "frozen")
    with pytest.raises(qk.UnsupportedError, match="Load first"):
        qk.load("frozen", WRAPPERS["ddp"](MLP.build()))


def test_a_users_hook_moves_to_the_module_that_takes_its_place():
    qk.save(fake_quantized(), "saved")
    skeleton, seen = MLP.build(), []
    skeleton[0].register_forward_hook(lambda module, *_: seen.append(type(module)))
    MLP.run(qk.load("saved", skeleton))
    assert seen == [quanto.QLinear]
