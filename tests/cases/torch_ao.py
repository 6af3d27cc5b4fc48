import copy
from functools import partial

import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic import _FusedModule
from torch.ao.nn.intrinsic.qat import freeze_bn_stats
from torch.ao.nn.quantized import reference
from torch.nn.utils.fusion import fuse_conv_bn_weights

from tests.cases import Case
from tests.support.architectures import CONVNET, MLP, T5, Architecture, features, images, tokens


class Residual(nn.Module):
    """Written for eager quantization: stubs, a functional add, and convolutions without bias."""

    def __init__(self, width=8):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.conv = nn.Conv2d(width, width, 3, padding=1, groups=2, bias=False)
        self.bn = nn.BatchNorm2d(width)
        self.skip = nnq.FloatFunctional()
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 16), nn.ReLU()
        )
        self.gate = nn.Sigmoid()

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = self.skip.add_relu(x, self.bn(self.conv(x)))
        return self.dequant(self.gate(self.head(x)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.bag = nn.Embedding(128, 16), nn.EmbeddingBag(128, 16, mode="sum")
        self.lstm = nn.LSTM(16, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.cells = nn.Sequential(nn.RNNCell(16, 8), nn.GRUCell(8, 8), nn.LSTMCell(8, 4))

    def forward(self, x):
        states = self.gru(self.lstm(self.embedding(x))[0])[0]
        return self.cells(states[:, -1] + self.bag(x))[0]


class Attending(nn.Module):
    """torch.ao replaces both of these modules with trees of its own."""

    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.lstm = nn.LSTM(8, 8)
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.lstm(self.quant(x.view(4, 16, 8)))[0]
        return self.dequant(self.attention(x, x, x)[0])


def assorted():
    return nn.Sequential(
        *(tq.QuantStub(), nn.ConvTranspose2d(3, 4, 3, 2, output_padding=1), nn.BatchNorm2d(4)),
        *(nn.Hardswish(), nn.InstanceNorm2d(4, affine=True), nn.ELU(0.5), nn.GroupNorm(2, 4)),
        *(nn.Unflatten(2, (2, 17)), nn.Conv3d(4, 4, 2), nn.LeakyReLU(0.2), nn.Flatten(2)),
        *(nn.Conv1d(4, 2, 3, 8, 1, padding_mode="reflect"), nn.ConvTranspose1d(2, 2, 2)),
        *(nn.PReLU(), nn.Dropout(), nn.LayerNorm(67), nn.Tanh(), tq.DeQuantStub()),
    )


RESIDUAL = Architecture(Residual, lambda model: model(images()))
RECURRENT = Architecture(Recurrent, lambda model: model(tokens()))
ATTENDING = Architecture(Attending, lambda model: model(features()))
ASSORTED = Architecture(assorted, RESIDUAL.run)

RESIDUAL_GROUPS = [["stem.0", "stem.1", "stem.2"], ["conv", "bn"], ["head.2", "head.3"]]
CONVNET_GROUPS = [["conv", "bn", "relu"]]
EMBEDDINGS = {
    nn.Embedding: tq.float_qparams_weight_only_qconfig,
    nn.EmbeddingBag: tq.float_qparams_weight_only_qconfig_4bit,
}


def dynamic(*specs, **options):
    def quantize(model, run):
        for spec in specs or [None]:
            model = tq.quantize_dynamic(model, spec, **options)
        return model

    return quantize


def calibrated(groups=(), qconfig=None, wrap=False):
    def quantize(model, run):
        model = tq.fuse_modules(model, groups) if groups else model
        model = tq.QuantWrapper(model) if wrap else model
        model.qconfig = qconfig or tq.get_default_qconfig("x86")
        model = tq.prepare(model)
        with torch.no_grad():
            run(model)
        return model

    return quantize


def train(model, run, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        run(model).square().mean().backward()
        optimizer.step()
    return model


def trained(groups=(), qconfig=None, wrap=False):
    def quantize(model, run):
        model = tq.fuse_modules_qat(model.train(), groups) if groups else model.train()
        model = tq.QuantWrapper(model) if wrap else model
        model.qconfig = qconfig or tq.get_default_qat_qconfig("x86")
        return train(tq.prepare_qat(model), run)

    return quantize


def converted(prepare, **options):
    return lambda model, run: tq.convert(prepare(model, run).eval(), **options)


def frozen(model, run):
    model = trained(RESIDUAL_GROUPS, tq.get_default_qat_qconfig("x86", version=0))(model, run)
    model.stem.apply(freeze_bn_stats)
    model.head.apply(tq.disable_observer)
    model.conv.apply(tq.disable_fake_quant)
    return model


def wrapped_leaves(model, run):
    model[0].qconfig = tq.default_qconfig
    model = tq.prepare(tq.add_quant_dequant(model))
    run(model)
    return tq.convert(model)


def references(model, run):
    model.qconfig = tq.get_default_qconfig("x86")
    tq.propagate_qconfig_(model)
    return tq.convert(model, {nn.Conv2d: reference.Conv2d, nn.Linear: reference.Linear})


def llama_qat(model, run):
    for layer in model.model.layers:
        layer.mlp.qconfig = tq.get_default_qat_qconfig("x86")
    return train(tq.prepare_qat(model.train()), run, steps=1).eval()


def _weights(module):
    if isinstance(module, nnq.dynamic.LSTM | nnq.dynamic.GRU | nnq.dynamic.modules.rnn.RNNCellBase):
        return module.get_weight() | module.get_bias()
    if isinstance(module, reference.modules.utils.ReferenceQuantizedModule):
        return {"weight": module.get_weight()}
    if isinstance(module, nnq.PReLU):
        return {"weight": module.weight}
    if hasattr(module, "weight_fake_quant"):
        # A forward moves the observer, so a copy runs it.
        spare, seen = copy.deepcopy(module).eval(), {}
        spare.weight_fake_quant.register_forward_hook(lambda _, __, out: seen.update(weight=out))
        spare(torch.zeros(2, *_input_shape(spare)).to(_input_dtype(spare)))
        if bn := getattr(module, "bn", None):
            statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            seen["bias"] = fuse_conv_bn_weights(module.weight, module.bias, *statistics)[1].data
        return seen
    if callable(getattr(module, "weight", None)):
        bias = module.bias() if hasattr(module, "bias") else None
        return {"weight": module.weight()} | ({} if bias is None else {"bias": bias})
    return {}


def _input_shape(module):
    if hasattr(module, "kernel_size"):
        return module.in_channels, *module.kernel_size
    return [module.weight.shape[1]]


def _input_dtype(module):
    return torch.int64 if hasattr(module, "num_embeddings") else module.weight.dtype


def float_weights(model):
    wrapped = {f"{path}.{_inner(module)}".lstrip(".") for path, module in model.named_modules()}
    found = {}
    for path, module in model.named_modules():
        steps = path.split(".") if path else []
        steps = [step for at, step in enumerate(steps) if ".".join(steps[: at + 1]) not in wrapped]
        for name, value in _weights(module).items():
            value = value.dequantize() if value.is_quantized else value.data
            found[".".join([*steps, name])] = value
    return found


def _inner(module):
    """Name the child that has its parent's place in the float model."""
    if isinstance(module, _FusedModule) and isinstance(module, nn.Sequential):
        return "0"
    return "module" if isinstance(module, tq.QuantWrapper) else None


Dynamic = partial(Case, weight_only=False)
Fused = partial(Case, float_keys=False)
Tree = partial(Case, float_keys=False, float_limit="place")

CASES = [
    Dynamic("dynamic", dynamic()),
    Dynamic("dynamic_embedding", dynamic(EMBEDDINGS | {nn.Linear: tq.per_channel_dynamic_qconfig})),
    Dynamic("dynamic_t5", dynamic(), T5),
    Dynamic("dynamic_float16", dynamic(dtype=torch.float16), MLP),
    Dynamic("dynamic_recurrent", dynamic(None, EMBEDDINGS), RECURRENT),
    Dynamic("dynamic_recurrent_float16", dynamic(dtype=torch.float16), RECURRENT),
    Fused("static", converted(calibrated(CONVNET_GROUPS, wrap=True)), CONVNET),
    Fused("static_prepared", calibrated(RESIDUAL_GROUPS), RESIDUAL),
    Fused("static_residual", converted(calibrated(RESIDUAL_GROUPS, tq.default_qconfig)), RESIDUAL),
    Case("static_assorted", converted(calibrated(qconfig=tq.default_qconfig)), ASSORTED),
    Case("static_leaves", wrapped_leaves, MLP),
    Case("reference", references, CONVNET),
    Tree("attention_prepared", calibrated(qconfig=tq.default_qconfig), ATTENDING),
    Tree("attention", converted(calibrated(qconfig=tq.default_qconfig)), ATTENDING),
    Fused("qat", trained(CONVNET_GROUPS, wrap=True), CONVNET),
    Fused("qat_frozen", frozen, RESIDUAL),
    Fused("qat_converted", converted(trained(RESIDUAL_GROUPS)), RESIDUAL),
    Case("static_unfused", converted(calibrated(wrap=True)), CONVNET),
    Case("qat_unfused", trained(wrap=True), CONVNET),
    Case("qat_llama", llama_qat),
]
