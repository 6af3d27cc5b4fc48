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
from benchmarks.measure import cost, imports_frozen, in_new_process, make_room, medians, report
from quantkeep.container.system import worker_count
from quantkeep.models.source import from_model
from quantkeep.weights.kernels import decode as kernel
from quantkeep.weights.schemes import SCHEMES
from quantkeep.weights.weight import fill

ROWS, COLUMNS = 4096, 14336
INSTRUCTIONS = {16: "AVX-512", 8: "AVX2", 1: "plain C", 0: "torch"}


def layer(rows):
    """Drawing every row would take longer than all that is timed."""
    made = nn.Linear(COLUMNS, 256, bias=False, dtype=torch.bfloat16)
    made.weight.data, made.out_features = made.weight.data.repeat(rows // 256, 1), rows
    return nn.Sequential(made)


# Each of these returns a quantized layer and its library's own way to dequantize it.


def with_torchao(config, rows=ROWS):
    model = layer(rows)
    quantize_(model, config)
    return model, model[0].weight.dequantize


def with_bitsandbytes(rows):
    codes, state = bnb.functional.quantize_4bit(layer(256)[0].weight.data, quant_type="nf4")
    codes, state.absmax = codes.repeat(rows // 256, 1), state.absmax.repeat(rows // 256)
    state.shape = torch.Size([rows, COLUMNS])
    made = bnb.nn.LinearNF4(COLUMNS, rows, bias=False, compress_statistics=False, device="meta")
    made.weight = bnb.nn.Params4bit.from_prequantized(
        codes, state.as_dict(packed=True), device="cpu", module=made
    )
    return nn.Sequential(made), lambda: bnb.functional.dequantize_4bit(codes, state)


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
    report(label, medians(contenders, 3, lambda name: make_room(root / name)))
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
    }
    for width in {kernel.WIDTH: None, min(kernel.WIDTH, 8): None}:
        with mock.patch.object(kernel, "WIDTH", width):
            report(f"{name}, into used memory, {INSTRUCTIONS[width]}", medians(contenders))


def weights(rows, names):
    source, target = torch.ones(2, rows, COLUMNS, dtype=torch.bfloat16)
    for name in names:
        model, theirs = WEIGHTS[name](rows)
        state = qk.dequantized_state_dict(model)
        assert torch.equal(state["0.weight"], theirs())
        contenders = {"quantkeep": lambda state=state: state["0.weight"], "library": theirs}
        report(f"{name}, {rows:,} rows, into new memory", medians(contenders, 5))
        into_used_memory(f"{name}, {rows:,} rows", model, target, source)
    for scheme in SCHEMES:
        model = qk.quantize(layer(rows), scheme)
        into_used_memory(f"{scheme}, {rows:,} rows", model, target, source)


@torch.no_grad()
@imports_frozen()
def main(root: Path, scale=1):
    # At ten times the size, the other libraries would take minutes.
    weights(ROWS * scale, WEIGHTS if scale == 1 else ["bitsandbytes NF4"])
    export(root, scale)
