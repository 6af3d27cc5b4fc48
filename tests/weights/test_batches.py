"""Small layers convert in batches, to the bytes that they would have one by one."""

from pathlib import Path

import pytest
import torch
from torch import nn

import quantkeep as qk
from quantkeep.api.converting import quantize_checkpoint
from quantkeep.weights import batches
from quantkeep.writers import quantized
from quantkeep.writers.compressed_tensors import checkpoint
from tests.formats.folders import write_folder
from tests.formats.gptq_support import FIXTURES

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_as_one_by_one(source, **options):
    """Return how many layers went through a batch of several."""
    joined, whole = set(), batches.Batch.whole

    def watched(batch):
        result = whole(batch)
        joined.update(weight.key for weight in batch.members if len(batch.members) > 1)
        return result

    options |= {"to": "compressed-tensors", "allow_lossy": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches.Batch, "whole", watched)
        report = qk.convert(source, "together", **options)
        patch.setattr(batches, "_VALUES", 0)
        patch.setattr(checkpoint, "_HELD_VALUES", 0)
        assert qk.convert(source, "apart", **options) == report
    assert files("together") == files("apart")
    return len(joined)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq_folder(count, columns=64, change=lambda at, layer: None):
    torch.manual_seed(0)
    tensors = {}
    for at in range(count):
        rows, groups = (16, 24)[at % 2], columns // 32
        layer = {"qweight": words(columns, rows // 8), "qzeros": words(groups, rows // 8)}
        layer["scales"] = torch.rand(groups, rows).half()
        change(at, layer)
        tensors |= {f"model.layers.{at}.mlp.up_proj.{role}": x for role, x in layer.items()}
    return write_folder(tensors, {"dtype": "float16", "quantization_config": AWQ})


@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
@pytest.mark.parametrize("name", ["awq/llama", "awq/symmetric", "awq/auto_round", "gptq/llama"])
def test_other_tools_files(name):
    assert assert_as_one_by_one(FIXTURES / name)


@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("ordered", [False, True])
def test_each_width_of_gptq(bits, version, ordered):
    torch.manual_seed(0)
    tensors, groups = {}, torch.arange(64, dtype=torch.int32) // 32
    for at in range(4):
        layer = {"qweight": words(2 * bits, 32), "qzeros": words(2, bits)}
        layer["scales"] = torch.rand(2, 32).half()
        layer["g_idx"] = groups[torch.randperm(64)] if ordered else groups
        tensors |= {f"model.layers.{at}.mlp.up_proj.{role}": x for role, x in layer.items()}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
    settings |= {"checkpoint_format": version, "desc_act": ordered}
    folder = write_folder(tensors, {"dtype": "float16", "quantization_config": settings})
    assert assert_as_one_by_one(folder) == (0 if ordered else 4)


@pytest.mark.parametrize("columns", [32, 64])
def test_neighbours_that_need_other_layouts(columns):
    def change(at, layer):
        if at % 3 == 0:
            layer["qzeros"].view(torch.uint8).fill_(0x88 if at % 2 else 0x77)
        if at % 5 == 0:
            layer["scales"].fill_(0.5)

    assert assert_as_one_by_one(awq_folder(300, columns, change), max_shard_size="50kB") == 300


@pytest.mark.parametrize("rows", [1, 6, 16])
@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "mxfp4", "nvfp4"])
def test_the_built_in_schemes(scheme, rows):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, rows, dtype=torch.bfloat16) for _ in range(5)))
    for layer in model:  # NVFP4 joins only under one global scale.
        layer.weight.data[0, 0] = 1
    model[1].weight.data.fill_(1)
    qk.save(qk.quantize(model, scheme), "saved")
    assert assert_as_one_by_one("saved") == 5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_fault_names_its_own_layer(value):
    def change(at, layer):
        layer["scales"][1, 3] = value if at == 7 else 1

    with pytest.raises(qk.CorruptCheckpointError, match=r"layers\.7\.mlp\.up_proj\.scales"):
        qk.convert(awq_folder(12, change=change), "out", to="compressed-tensors")
    assert not Path("out").exists()


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_a_layer_that_is_rounded_once_has_the_parts_of_one_that_streams(scheme, monkeypatch):
    qk.save(nn.Sequential(*(nn.Linear(128, 16) for _ in range(3))), "floats")
    quantize_checkpoint("floats", "held", scheme)
    monkeypatch.setattr(quantized, "_HELD_VALUES", 0)
    quantize_checkpoint("floats", "streamed", scheme)
    assert files("held") == files("streamed")
