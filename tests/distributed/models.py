"""Small models whose sizes divide unevenly among three and four ranks."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import quantkeep as qk
from tests.support import digest
from tests.support.architectures import LLAMA, features


def mlp(seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(128, 192), nn.LayerNorm(192), nn.Linear(192, 70), nn.Linear(70, 3)]
    return nn.Sequential(*layers).eval()


def calibrate(model):
    model(features())


def with_nf4(model):
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.data, 64, 16), requires_grad=False)
    return model


KINDS = {
    "float": lambda model: model,
    "fake": lambda m: qk.fake_quantize(m, "int4", activations="int8", calibrate=calibrate),
    "packed": lambda m: qk.quantize(m, "int4", activations="int8", calibrate=calibrate),
    "nvfp4": lambda model: qk.quantize(model, "nvfp4"),
    "torchao": with_nf4,
}


def build(kind, seed=0):
    return LLAMA.build(seed) if kind == "llama" else KINDS[kind](mlp(seed))


def sharded(model):
    for layer in model.model.layers if hasattr(model, "model") else list(model)[:3]:
        fully_shard(layer)
    return fully_shard(model)


@torch.no_grad()
def output(model):
    return digest(LLAMA.run(model) if hasattr(model, "model") else model(features()) * 1)
