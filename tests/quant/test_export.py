"""The built-in quantizer's models through ``torch.export`` and ONNX. onnxruntime is the judge."""

from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import quantkeep as qk
from quantkeep.weights.schemes import SCHEMES


def run_onnx(model, example, *inputs, **options):
    """Export with one example, and run the file on each input."""
    torch.onnx.export(model, (example,), "model.onnx", verbose=False, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", settings, ["CPUExecutionProvider"])
    (name,) = (item.name for item in session.get_inputs())
    return [[*map(torch.from_numpy, session.run(None, {name: x.numpy()}))] for x in inputs]


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(shape[0]))


BATCH = ({0: torch.export.Dim("batch")},)


class Branches(nn.Module):
    """Gives each layer the same input. One export then serves many, as each takes a second."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers.values()]


def assert_exports(layers, example, other, **tolerance):
    model = Branches(layers).eval()
    with torch.no_grad():
        expected = dict(zip(layers, model(other), strict=True))
    program = torch.export.export(model, (example,), dynamic_shapes=BATCH)
    (found,) = run_onnx(program, example, other)
    for outputs in (program.module()(other), found):
        torch.testing.assert_close(dict(zip(layers, outputs, strict=True)), expected, **tolerance)


EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("quantize", [qk.quantize, qk.fake_quantize])
def test_every_scheme_gives_its_weights_bit_for_bit(quantize):
    """The identity reads a weight back. Its rows are odd, and end in a short group."""
    torch.manual_seed(0)
    layers = {name: quantize(nn.Linear(75, 6, bias=False), name) for name in SCHEMES}
    assert_exports(layers, noise(2, 75), torch.eye(75), **EXACTLY)


def test_packed_kernels_give_way_and_the_file_stays_packed():
    model = qk.quantize(nn.Sequential(nn.Linear(512, 512, bias=False)), "int4").eval()
    expected = model(data := noise(3, 512))
    ((found,),) = run_onnx(qk.use_packed_kernels(model), data, data)
    torch.testing.assert_close(found, expected)
    assert sum(path.stat().st_size for path in Path().glob("model.onnx*")) < 0.8 * 512 * 512


@pytest.mark.parametrize("quantize", [qk.quantize, qk.fake_quantize])
def test_the_torchscript_exporter(quantize):
    layers = {name: quantize(nn.Linear(64, 8, bias=False), name) for name in SCHEMES}
    model = Branches(layers | {"twin": quantize(nn.Linear(64, 8, bias=False), "int4")}).eval()
    (found,) = run_onnx(model, noise(64, 64), torch.eye(64), dynamo=False)
    torch.testing.assert_close(found, model(torch.eye(64)), **EXACTLY)
