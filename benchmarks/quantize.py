"""The built-in quantizer on SmolLM2-135M, beside torchao and bitsandbytes."""

import copy
from functools import partial

import bitsandbytes as bnb
import torch
import transformers
from torch import nn
from torchao import quantization as q
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import quantkeep as qk
from benchmarks.files import large
from benchmarks.measure import cost, in_new_process, medians, report
from quantkeep.api.converting import quantize_checkpoint

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def body(model):
    return [module for module in model.model.modules() if isinstance(module, nn.Linear)]


def with_torchao(config, model):
    q.quantize_(model.model, config)
    return model


def with_mxfp4(model):
    """torchao has no weight-only config for this, so its tensor is used directly."""
    for layer in body(model):
        layer.unpack = MXTensor.to_mx(layer.weight.data, torch.float4_e2m1fn_x2, 32).dequantize
    return model


def with_nf4(model):
    for layer in body(model):
        packed = bnb.functional.quantize_4bit(layer.weight.data, quant_type="nf4")
        layer.unpack = partial(bnb.functional.dequantize_4bit, *packed)
    return model


def runnable(model):
    for layer in body(model):
        if hasattr(layer, "unpack"):
            layer.weight.data = layer.unpack().bfloat16()
    return model


PEERS = {
    "int8": partial(with_torchao, q.Int8WeightOnlyConfig()),
    "int4": partial(with_torchao, PrototypeInt4WeightOnlyConfig(group_size=64)),
    "fp8": partial(with_torchao, q.Float8WeightOnlyConfig()),
    "nf4": with_nf4,
    "mxfp4": with_mxfp4,
    "nvfp4": partial(with_torchao, NVFP4WeightOnlyConfig()),
}
INTX = q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(64), q.MappingType.ASYMMETRIC)


def tokens():
    """Eight runs of 256 tokens of English that every Python has: its own help topics."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name].split()[:400]) for name in sorted(topics)[:16])
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return ids[0, :2048].view(8, 256)


def compare(scheme, peer, floats, batch, expected):
    made, fresh = {}, {}

    def run(name, function):
        made[name] = function(fresh.pop(name))

    contenders = {
        "quantkeep": partial(run, "quantkeep", lambda model: qk.quantize(model, scheme)),
        "peer": partial(run, "peer", peer),
    }
    times = medians(contenders, 3, lambda name: fresh.update({name: copy.deepcopy(floats)}))
    report(f"{scheme}, quantizing", times)
    if expected is not None:
        runnable(made["peer"])
        ours, theirs = ((made[x](batch).logits.float() - expected).norm() for x in contenders)
        print(f"{scheme}, logit error: {ours / expected.norm():.4f}, {ours / theirs:.3f}x the peer's")
    if scheme not in ("nf4", "mxfp4"):
        forwards(scheme, made, batch)
    if scheme.startswith("int"):
        qk.use_packed_kernels(made["quantkeep"])
        forwards(f"{scheme} on packed kernels", made, batch)


def forwards(label, models, batch):
    for length, rounds in ((1, 15), (128, 3)):
        runs = {name: partial(model, batch[:1, :length]) for name, model in models.items()}
        report(f"{label}, forward of {length} tokens", medians(runs, rounds))


def widened(model, scale):
    """The same architecture with random weights, and about ``scale`` times as many in each layer."""
    config, factor = copy.deepcopy(model.config), round(scale**0.5)
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"):
        setattr(config, name, getattr(config, name) * factor)
    config.num_hidden_layers = config.num_hidden_layers * scale // factor**2
    return transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()


def file_cost(source, destination):
    return cost(lambda: quantize_checkpoint(source, destination, "int4"))


@torch.no_grad()
def main(root, scale=1):
    floats, batch = transformers.AutoModelForCausalLM.from_pretrained(NAME), tokens()
    if scale == 1:
        expected = copy.deepcopy(floats).float()(batch).logits
    else:
        floats, expected = widened(floats, scale), None
    for scheme, peer in PEERS.items():
        compare(scheme, peer, floats, batch, expected)
    print("int4 beside torchao's integer zero points, in place of its int4 kernel:")
    compare("int4", partial(with_torchao, INTX), floats, batch, expected)
    qk.save(large(0.3 * scale), root / "float", durable=False)
    used = in_new_process(file_cost, str(root / "float"), str(root / "packed"))
    print(f"quantizing {0.3 * scale:g} GB from file to file: {used}")
