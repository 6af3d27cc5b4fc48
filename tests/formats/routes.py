"""Every way to read another tool's checkpoint, against the weights that the tool itself gives."""

import json
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import quantkeep as qk
from tests.formats.folders import digests


def skeleton_for(state):
    root = nn.Module()
    for key, value in state.items():
        *path, name = key.split(".")
        module = root
        for step in path:
            if step not in module._modules:
                module.add_module(step, nn.Module())
            module = module._modules[step]
        module.register_parameter(name, nn.Parameter(torch.empty_like(value, device="meta")))
    return root


def assert_every_route(source, expected, *, packs=False, **tolerance):
    """``expected`` has all the float weights. With ``packs``, compressed-tensors keeps the codes.

    Return the folder of the float export.
    """
    out = Path(tempfile.mkdtemp(dir="."))

    def assert_same(state, expected=expected):
        state = {key: value.detach().contiguous() for key, value in state.items()}
        torch.testing.assert_close(state, expected, **tolerance or {"rtol": 0, "atol": 0})
        found, wanted = digests(state), digests(expected)
        assert tolerance or found == wanted, [key for key in found if found[key] != wanted[key]]

    report = qk.inspect(source)
    assert {x.name: x.shape for x in report.layers} == {k: v.shape for k, v in expected.items()}
    assert report.weights == sum(value.numel() for value in expected.values())
    assert report.other_bytes >= 0
    assert qk.verify(source).tensors
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*activation", qk.QuantkeepWarning)
        qk.convert(source, out / "floats", to="float", allow_lossy=True)
        assert_same(qk.load_state_dict(out / "floats"))
        qk.convert(source, out / "copy", to="quantkeep")
        for path in (source, out / "copy"):
            assert not any(layer.max_error for layer in qk.diff(path, out / "floats").layers)
            model = qk.load(path, skeleton_for(expected), portable=True)
            state = _floats(model)  # Layers run in the dtype of the model's own floats.
            assert_same(state, {key: value.to(state[key].dtype) for key, value in expected.items()})
    if (config := out / "floats/config.json").exists():
        assert "quant" not in json.dumps(list(json.loads(config.read_text())))
    if packs:
        with warnings.catch_warnings(action="ignore"):
            made = qk.convert(source, out / "served", to="compressed-tensors", allow_lossy=True)
        assert set(made.converted) == {layer.name for layer in report.layers if layer.quantized}
        assert all("activation" in reason for reason in made.losses.values()), made.losses
        assert all(layer.snr_db > 45 for layer in qk.diff(source, out / "served").layers)
    return out / "floats"


def _floats(model):
    state = model.state_dict().items()
    return {k: v.dequantize() if isinstance(v, qk.QuantizedTensor) else v for k, v in state}
