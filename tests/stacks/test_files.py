"""Work on files, which every stack must do to the same bits, whatever libraries it has."""

import importlib
import json
import pkgutil

import pytest
import torch

import quantkeep as qk
from quantkeep.cli.main import main
from tests.support import ROOT, digest
from tests.support.architectures import CONVNET, LLAMA

FROZEN = ROOT / "tests" / "frozen" / "v1"
FIXTURES = ROOT / "tests" / "formats" / "fixtures"
# The bits of a LoRA's merge depend on the processor, so its file records no floats.
FILES = [path for path in sorted(FROZEN.glob("*.safetensors")) if "peft" not in path.stem]


def digests(state):
    return {key: digest(value) for key, value in state.items()}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_checkpoint_gives_the_same_floats(path):
    for command in (["inspect"], ["verify"], ["dequantize", "floats"]):
        assert main([command[0], str(path), *command[1:]]) == 0
    expected = json.loads(path.with_suffix(".json").read_text())["floats"]
    assert digests(qk.load_state_dict("floats")) == expected
    assert qk.diff(path, "floats").equal


@pytest.mark.parametrize("name", ["torchao_tensors-int8", "bitsandbytes-nf4", "hqq-4bit"])
def test_a_portable_load(name):
    model = qk.load(FROZEN / f"{name}.safetensors", CONVNET.build(device="meta"), portable=True)
    expected = json.loads((FROZEN / f"{name}.json").read_text())["floats"]
    assert digests(qk.dequantized_state_dict(model)) == expected
    assert CONVNET.run(model).isfinite().all()


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "nf4", "mxfp4", "nvfp4"])
def test_quantizing_files_and_state_dicts(scheme):
    (model := LLAMA.build()).save_pretrained("float")
    assert main(["quantize", "float", "packed", "--scheme", scheme]) == 0
    expected = LLAMA.run(qk.quantize(model, scheme))
    assert torch.equal(LLAMA.run(qk.load("packed")), expected)
    qk.save(model.state_dict(), "state")
    assert digests(qk.load_state_dict("state")) == digests(model.state_dict())


@pytest.mark.parametrize("source", ["gptq/llama", "awq/llama"])
def test_converting_another_tools_folder(source):
    assert main(["convert", str(FIXTURES / source), "served", "--to", "compressed-tensors"]) == 0
    assert qk.diff(FIXTURES / source, "served").equal
    assert qk.load("served", portable=True)(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_reading_gguf():
    assert main(["dequantize", str(FIXTURES / "gguf" / "k_quants.gguf"), "floats"]) == 0
    assert all(tensor.isfinite().all() for tensor in qk.load_state_dict("floats").values())


def test_every_module_imports():
    """The oldest Python lacks names that the newer ones have."""
    for module in pkgutil.walk_packages(qk.__path__, "quantkeep."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def test_a_url():
    qk.save(state := {"weight": torch.arange(4.0)}, "memory://stacks/state")
    assert digests(qk.load_state_dict("memory://stacks/state")) == digests(state)
