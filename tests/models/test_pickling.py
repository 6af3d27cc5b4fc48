import copy
import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx

import quantkeep as qk
from tests.cases import fx, torch_ao, torchao_qat, torchao_tensors
from tests.support import digest, fingerprint
from tests.support.architectures import CONVNET

CASES = {
    f"{module.__name__.rpartition('.')[2]}-{case.name}": case
    for module in (torch_ao, fx, torchao_tensors, torchao_qat)
    for case in module.CASES
    # Making these takes long, and they are graphs of the same kind as "pt2e".
    if case.name not in ("pt2e_llama", "pt2e_qat")
}
CONVERTERS = {"torch_ao-qat": tq.convert, "fx-prepared_qat": convert_fx}


def output(name, model):
    with torch.no_grad():
        return digest(CASES[name].architecture.run(model))


@pytest.mark.parametrize("name", CASES)
def test_copies_equal_the_original(name):
    model = CASES[name].build()
    before = fingerprint(model)
    assert qk.make_picklable(model) is model
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    copies.append(pickle.loads(pickle.dumps(copy.deepcopy(copies[0]))))
    assert [fingerprint(item) for item in [model, *copies]] == [before] * 4
    qk.save(model, "saved", durable=False)
    assert len({output(name, item) for item in [model, *copies]}) == 1


def go_on(models):
    """Train and convert the models that can be, and run them all."""
    for name, convert in CONVERTERS.items():
        models[name] = convert(torch_ao.train(models[name], CONVNET.run).eval())
    return {name: output(name, model) for name, model in models.items()}


def test_a_spawned_process_trains_and_converts_with_the_same_results():
    names = [
        *CONVERTERS,
        "torch_ao-static",
        "torch_ao-dynamic",
        "fx-converted",
        "fx-pt2e",
        "torchao_qat-static",
    ]
    names += ["torchao_tensors-int8", "torchao_tensors-float8"]
    sent = {name: qk.make_picklable(CASES[name].build()) for name in names}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.apply_async(go_on, [sent]).get(timeout=120)
    assert results == go_on({name: CASES[name].build() for name in names})


def test_offenders_are_found_by_path_with_the_reason():
    found = {item.path: item.reason for item in qk.find_unpicklable(CASES["torch_ao-qat"].build())}
    assert "local object" in found["module.fc.qconfig.weight.callable_args['factory_kwargs']"]
    assert qk.find_unpicklable(CONVNET.build()) == []


def test_what_cannot_be_mended_is_named():
    model = CASES["torch_ao-qat"].build()
    model.module.fc.options = {"cycle": model, "scale": [1, lambda x: x]}
    with pytest.raises(qk.UnsupportedError, match=r"pickled: module\.fc\.options\['scale'\]\[1\]"):
        qk.make_picklable(model)


class Observer(tq.MinMaxObserver):
    pass


def test_a_users_own_observer_pickles():
    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = tq.QConfig(Observer.with_args(), tq.default_weight_observer)
    model = pickle.loads(pickle.dumps(qk.make_picklable(tq.prepare(model))))
    assert isinstance(model[0].qconfig.activation(), Observer)
