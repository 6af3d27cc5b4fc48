"""The built-in quantizer on SmolLM2-135M, beside torchao and bitsandbytes."""

import copy
import re
from functools import partial

import bitsandbytes as bnb
import torch
import transformers
from torch import nn
from torchao import quantization as q
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from transformers.initialization import no_init_weights

import quantkeep as qk
from benchmarks.files import large
from benchmarks.measure import cost, imports_frozen, in_new_process, medians, report
from quantkeep.api.converting import quantize_checkpoint
from quantkeep.weights.schemes import SCHEMES

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("quantkeep", "peer")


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


def values_of(layer):
    if hasattr(layer, "unpack"):
        return layer.unpack()
    if type(layer.weight).__name__ == "Int4OpaqueTensor":  # It can only multiply.
        return layer(torch.eye(layer.in_features, dtype=torch.bfloat16)).T
    return layer.weight.dequantize()


def logits(model, wide, batch):
    """Run a model's weights in float32, so that the error is theirs alone."""
    for layer, twin in zip(body(model), body(wide), strict=True):
        twin.weight.copy_(values_of(layer).bfloat16())
    return wide(batch).logits


INTX = q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(64), q.MappingType.ASYMMETRIC)
PEERS = {
    "int8": partial(with_torchao, q.Int8WeightOnlyConfig()),
    "int4": partial(with_torchao, PrototypeInt4WeightOnlyConfig(group_size=64)),
    "int4, beside integer zero points": partial(with_torchao, INTX),
    "fp8": partial(with_torchao, q.Float8WeightOnlyConfig()),
    "nf4": with_nf4,
    "mxfp4": with_mxfp4,
    "nvfp4": partial(with_torchao, NVFP4WeightOnlyConfig()),
}


def tokens():
    """Eight runs of 256 tokens of English that every Python has: its own help topics."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name].split()[:400]) for name in sorted(topics)[:16])
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return ids[0, :2048].view(8, 256)


def quantized(label, scheme, peer, floats, rounds):
    made, fresh = {}, {}

    def prepare(name):
        made.pop(name, None)
        fresh[name] = copy.deepcopy(floats)

    def run(name, function):
        made[name] = function(fresh.pop(name))

    contenders = {
        "quantkeep": partial(run, "quantkeep", lambda model: qk.quantize(model, scheme)),
        "peer": partial(run, "peer", peer),
    }
    report(f"{label}, quantizing", medians(contenders, rounds, prepare, warm_up=rounds > 1))
    return made


def forwards(label, models, batch, rounds):
    for length, count in ((1, 15), (128, rounds)):
        runs = {name: partial(model, batch[:1, :length]) for name, model in models.items()}
        times = medians(runs, count, warm_up=length == 1)
        report(f"{label}, forward of {length} tokens", times)


def at_usual_size(floats, batch):
    expected = (wide := copy.deepcopy(floats).float())(batch).logits
    for label, peer in PEERS.items():
        scheme = label.partition(",")[0]
        made = quantized(label, scheme, peer, floats, 3)
        ours, theirs = ((logits(made[x], wide, batch) - expected).norm() for x in NAMES)
        error = ours / expected.norm()
        print(f"{label}, logit error: {error:.4f}, {ours / theirs:.3f}x the peer's")
        if scheme.startswith("int"):
            made["unswitched"] = copy.deepcopy(made["quantkeep"])
            qk.use_packed_kernels(made["quantkeep"])
        if scheme not in ("nf4", "mxfp4"):
            forwards(label, made, batch, 3)


def at_larger_size(floats, batch):
    for scheme in SCHEMES:
        made = quantized(scheme, scheme, PEERS[scheme], floats, 1)
        if scheme.startswith("int"):
            qk.use_packed_kernels(made["quantkeep"])
            forwards(scheme, made, batch, 1)
        del made


def widened(model, scale):
    """The same architecture with ``scale`` times the linear weights, which are tiles of its own."""
    config, factor = copy.deepcopy(model.config), int(scale**0.5)
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"):
        setattr(config, name, getattr(config, name) * factor)
    config.num_hidden_layers = config.num_hidden_layers * scale // factor**2
    with no_init_weights():
        larger = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    larger.tie_weights()
    for key, weight in larger.named_parameters():
        tile = model.get_parameter(re.sub(r"\d+", lambda at: str(int(at[0]) % 30), key))
        repeats = [size // own for size, own in zip(weight.shape, tile.shape, strict=True)]
        weight.copy_(tile.repeat(repeats))
    return larger.eval()


def file_cost(source, destination):
    return cost(lambda: quantize_checkpoint(source, destination, "int4"))


@torch.no_grad()
@imports_frozen()
def main(root, scale=1):
    floats, batch = transformers.AutoModelForCausalLM.from_pretrained(NAME), tokens()
    if scale == 1:
        at_usual_size(floats, batch)
    else:
        at_larger_size(widened(floats, scale), batch)
    qk.save(large(0.3 * scale), root / "float", durable=False)
    used = in_new_process(file_cost, str(root / "float"), str(root / "packed"))
    print(f"quantizing {0.3 * scale:g} GB from file to file: {used}")
