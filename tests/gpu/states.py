"""Model states that are made on the device, as users make them, by the libraries at hand.

Those of ``tests/cases`` need transformers and every library, and many exist only on a CPU.
"""

import copy
from importlib.util import find_spec

import torch
from torch import nn

import quantkeep as qk

STATES = {}
"""By name: a function that quantizes a model on its device, and the float model's dtype."""
ABSENT = {}


class Tiny(nn.Module):
    """It has a tied head and a buffer, and sizes that the fast kernels take."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 256)
        self.first = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
        self.second = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256, bias=False))
        self.head = nn.Linear(256, 128, bias=False)
        self.head.weight = self.embed.weight
        self.second.register_buffer("unused", torch.ones(4))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.first(hidden)
        return self.head(hidden + self.second(hidden))


LAYERS = ("first.0", "first.2", "second.1")


def skeleton(name, device, seed=1):
    torch.manual_seed(seed)
    return Tiny().to(device, STATES[name][1]).eval()


def build(name, device):
    return STATES[name][0](skeleton(name, device, seed=0))


def run(model, device=None):
    tokens = torch.randint(128, (2, 16), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(tokens.to(device or model.embed.weight.device))


def add(package, quantize, **settings):
    """Each setting is a dtype and what ``quantize`` takes after the model."""
    try:
        is_installed = find_spec(package) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        ABSENT[package] = "not installed"
        return
    for name, (dtype, *arguments) in settings.items():
        STATES[f"{package}-{name}"] = lambda m, given=arguments: quantize(m, *given) or m, dtype


def swap(model, make):
    for path in LAYERS:
        model.set_submodule(path, make(model.get_submodule(path)))


def builtin(model, verb, scheme):
    verb(model, scheme, exclude=["head"])


def torchao(model, config, *arguments):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, config)(*arguments), is_layer)


def is_layer(module, path):
    return path in LAYERS


def torchao_qat(model):
    from torchao.quantization import qat, quantize_

    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32, is_dynamic=False)
    quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"), is_layer)
    run(model)


def quanto(model, weights):
    from optimum import quanto

    quanto.quantize(model, weights=weights, include=list(LAYERS))
    quanto.freeze(model)


def bitsandbytes(model, cls, options):
    import bitsandbytes

    def make(old):
        sizes = old.in_features, old.out_features, old.bias is not None
        new = getattr(bitsandbytes.nn, cls)(*sizes, **options).to(old.weight.dtype)
        new.load_state_dict(old.state_dict())
        return new.to(old.weight.device).eval()

    swap(model, make)


def hqq(model):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    def make(old):
        where = {"compute_dtype": old.weight.dtype, "device": str(old.weight.device)}
        return HQQLinear(old, BaseQuantizeConfig(nbits=4, group_size=64), **where).eval()

    swap(model, make)


def modelopt(model, recipe):
    import modelopt.torch.quantization as mtq

    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), run)
    mtq.disable_quantizer(model, "head.*")


def compressed_tensors(model):
    from compressed_tensors import quantization

    groups = {"W8A16": ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["head"])
    quantization.apply_quantization_config(model, config)
    for layer in map(model.get_submodule, LAYERS):
        layer.weight_scale.data.fill_(float(layer.weight.detach().abs().max()) / 127)
        layer.quantization_status = quantization.QuantizationStatus.FROZEN


FULL, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16
add("torch", lambda model: None, float=(BRAIN,))
add(
    "quantkeep",
    builtin,
    **{
        name: (BRAIN, qk.quantize, name)
        for name in ("int8", "int4", "fp8", "nf4", "mxfp4", "nvfp4")
    },
    fake_int4=(FULL, qk.fake_quantize, "int4"),
)
add(
    "torchao",
    torchao,
    int8=(BRAIN, "Int8WeightOnlyConfig"),
    float8=(BRAIN, "Float8WeightOnlyConfig"),
    intx=(FULL, "IntxWeightOnlyConfig", torch.int4),
)
add("torchao", torchao_qat, qat=(FULL,))
# On CUDA the last three become AWQ, Marlin and TinyGemm tensors.
add(
    "optimum.quanto",
    quanto,
    int8=(FULL, "qint8"),
    int4=(HALF, "qint4"),
    float8=(HALF, "qfloat8"),
    int4_bfloat16=(BRAIN, "qint4"),
)
add(
    "bitsandbytes",
    bitsandbytes,
    nf4=(BRAIN, "Linear4bit", {"quant_type": "nf4"}),
    int8=(HALF, "Linear8bitLt", {"has_fp16_weights": False}),
)
add("accelerate", None)  # These two have no states, and some tests need them.
add("transformers", None)
add("hqq", hqq, int4=(FULL,))
add("modelopt", modelopt, int8=(FULL, "INT8_DEFAULT_CFG"), fp8=(FULL, "FP8_DEFAULT_CFG"))
add("compressed_tensors", compressed_tensors, w8a16=(FULL,))
