"""Dequantizing one large weight beside each library, and exporting a checkpoint."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import safetensors.torch
import torch
from compressed_tensors import ModelCompressor, quantization as ct
from compressed_tensors.compressors import PackedQuantizationCompressor
from optimum import quanto
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from benchmarks.measure import cost, in_new_process, make_room, medians, report
from quantkeep.container.system import worker_count
from quantkeep.models.source import from_model
from quantkeep.weights.kernels import decode as kernel
from quantkeep.weights.schemes import SCHEMES
from quantkeep.weights.weight import fill

ROWS, COLUMNS = 4096, 14336
INSTRUCTIONS = {16: "AVX-512", 8: "AVX2", 1: "plain C", 0: "torch"}


def layer(rows):
    return nn.Sequential(nn.Linear(COLUMNS, rows, bias=False, dtype=torch.bfloat16))


# Each of these returns a quantized layer and its library's own way to dequantize it.


def with_torchao(config, rows=ROWS):
    model = layer(rows)
    quantize_(model, config)
    return model, model[0].weight.dequantize


def with_bitsandbytes(rows):
    model = nn.Sequential(bnb.nn.LinearNF4(COLUMNS, rows, bias=False, compress_statistics=False))
    model[0].weight = bnb.nn.Params4bit(
        layer(rows)[0].weight.data, False, quant_type="nf4", compress_statistics=False
    )
    weight = model.to("cpu")[0].weight
    return model, lambda: bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


def with_quanto(rows):
    model = layer(rows)
    # With groups of 128, quanto would unpack by a matrix product, which takes minutes.
    quanto.quantize(model, weights="qint4")
    model[0].weight_group_size = 64
    quanto.freeze(model)
    return model, model[0].weight.dequantize


def with_compressed_tensors(rows):
    model = layer(rows)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"W4A16": ["Linear"]}))
    model[0].weight_scale.data = model[0].weight.detach().view(rows, -1, 128).abs().amax(-1) / 7
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    state, scheme = model[0].state_dict(), model[0].quantization_scheme
    return model, lambda: PackedQuantizationCompressor.decompress(state, scheme)["weight"]


WEIGHTS = {
    "torchao int8": partial(with_torchao, Int8WeightOnlyConfig()),
    "torchao FP8": partial(with_torchao, Float8WeightOnlyConfig()),
    "bitsandbytes NF4": with_bitsandbytes,
    "quanto int4": with_quanto,
    "compressed-tensors int4": with_compressed_tensors,
}


def export_cost(source, destination):
    return cost(lambda: qk.convert(source, destination, to="float", allow_lossy=True))


def export(root, count):
    """Export ``count`` int8 weights of 4096 x 14336, which is 117 MB of floats each."""
    model = nn.ModuleList(with_torchao(Int8WeightOnlyConfig())[0] for _ in range(count))
    qk.save(model, root / "source")

    def by_hand():
        state = {key: value.dequantize() for key, value in model.state_dict().items()}
        safetensors.torch.save_file(state, root / "by hand" / "model.safetensors")

    contenders = {
        "quantkeep": lambda: qk.save(model, root / "quantkeep", dequantize=True, durable=False),
        "by hand": by_hand,
    }
    label = f"export of {count * ROWS * COLUMNS * 2 / 1e6:,.0f} MB"
    report(label, medians(contenders, 5, lambda name: make_room(root / name)))
    used = in_new_process(export_cost, str(root / "source"), str(root / "export"))
    print(f"{label}, from file to file: {used}")


def memcpy(target, source):
    """The C library's, on as many threads as a decode has."""
    pairs = zip(target.chunk(worker_count()), source.chunk(worker_count()), strict=True)
    with ThreadPoolExecutor(worker_count()) as pool:
        for to, part in pairs:
            pool.submit(ctypes.memmove, to.data_ptr(), part.data_ptr(), part.nbytes)


def into_used_memory(name, model, target, source):
    weight = from_model(model).weights["0.weight"]
    contenders = {
        "quantkeep": lambda: fill(target, weight),
        "memcpy": lambda: memcpy(target, source),
        "Tensor.copy_": lambda: target.copy_(source),
    }
    for width in {kernel.WIDTH: None, min(kernel.WIDTH, 8): None}:
        with mock.patch.object(kernel, "WIDTH", width):
            report(f"{name}, into used memory, {INSTRUCTIONS[width]}", medians(contenders))


def weights(rows):
    source, target = torch.ones(2, rows, COLUMNS, dtype=torch.bfloat16)
    for name, prepare in WEIGHTS.items():
        model, theirs = prepare(rows)
        state = qk.dequantized_state_dict(model)
        assert torch.equal(state["0.weight"], theirs())
        contenders = {"quantkeep": lambda state=state: state["0.weight"], "library": theirs}
        report(f"{name}, {rows:,} rows, into new memory", medians(contenders, 5))
        into_used_memory(f"{name}, {rows:,} rows", model, target, source)
    floats = layer(rows)[0].weight
    for scheme in SCHEMES:
        (model := layer(1))[0].weight = floats
        into_used_memory(f"{scheme}, {rows:,} rows", qk.quantize(model, scheme), target, source)


@torch.no_grad()
def main(root: Path, scale=1):
    weights(ROWS * scale)
    export(root, scale)
