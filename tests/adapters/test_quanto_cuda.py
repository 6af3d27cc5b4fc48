"""quanto's classes for CUDA kernels, made on the CPU by running them without their assertions."""

import inspect
import textwrap

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.weights.awq import packed as awq_packed, qbits as awq
from optimum.quanto.tensor.weights.marlin.fp8 import packed as marlin_packed, qbits as marlin
from torch import nn

import quantkeep as qk
from tests.support import digest


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    for function in (
        *(awq_packed.pack_v2, awq_packed.unpack_v2, awq_packed.AWQPackedTensor.__new__),
        *(awq.AWQWeightQBitsTensor.__new__, marlin.MarlinF8QBytesTensor.__new__),
        marlin_packed.MarlinF8PackedTensor.__new__,
    ):
        source = compile(textwrap.dedent(inspect.getsource(function)), "", "exec", optimize=1)
        monkeypatch.setattr(function, "__code__", next(filter(inspect.iscode, source.co_consts)))


def skeleton():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 128, dtype=torch.float16))


def for_awq(weight):
    geometry = weight.qtype, 0, 128, weight.shape, weight.stride()
    return awq.AWQWeightQBitsTensor(*geometry, weight._data.unpack(), weight._scale, weight._shift)


def for_marlin(weight):
    """Only a kernel packs these, so any bytes stand for its result."""
    words = weight._data.view(torch.int32).reshape(256 // 16, -1)
    data = marlin_packed.MarlinF8PackedTensor(words, weight.shape, weight.stride())
    geometry = weight.qtype, 0, weight.shape, weight.stride()
    return marlin.MarlinF8QBytesTensor(*geometry, data, weight._scale.reshape(1, -1))


@pytest.mark.parametrize(("qtype", "repack"), [("qint4", for_awq), ("qfloat8", for_marlin)])
def test_they_load_as_the_standard_class_where_their_kernel_is_absent(qtype, repack):
    quanto.quantize(model := skeleton(), weights=qtype)
    quanto.freeze(model)
    standard, weight = model[0].weight, repack(model[0].weight)
    model[0]._parameters["weight"] = weight
    expected = digest(weight.dequantize().contiguous())
    qk.save(model, "saved")
    again = qk.load("saved", skeleton())[0].weight
    assert type(again) is type(standard)
    assert getattr(again, "activation_qtype", None) is None
    assert digest(again.dequantize()) == expected
    assert digest(qk.dequantized_state_dict(model)["0.weight"]) == expected
    qk.convert("saved", "floats", to="float")
    assert digest(qk.load_state_dict("floats")["0.weight"]) == expected
