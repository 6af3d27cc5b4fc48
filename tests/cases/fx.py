import copy
from functools import partial

import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.nn import functional
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from tests.cases import Case, torch_ao
from tests.support.architectures import CONVNET, MLP, Architecture, features, images, llama, tokens


class Block(nn.Module):
    """A residual block whose weights go through functional calls."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 8, 3, 3) / 8)
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)
        self.shift = nn.Parameter(torch.randn(8))
        self.gain = torch.linspace(1, 2, 8, device="cpu")

    def forward(self, x):
        x = functional.relu(functional.conv2d(x, self.kernel, None, (1, 1), (1, 1), (1, 1), 1) + x)
        return functional.linear(x.mean((2, 3)), self.mix, self.shift) * self.gain


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.block = Block()
        self.head = nn.Linear(16, 4)

    def forward(self, x: torch.Tensor, scale: float = 0.5):
        y = self.block(self.stem(x)[..., 1:, :-1])
        y = torch.cat([y, y.view(x.shape[0], -1).sigmoid()], dim=1)
        return {"logits": self.head(y), "scale": scale}


RESIDUAL = Architecture(Residual, lambda model: model(images())["logits"])
EXPORTED_RESIDUAL = Architecture(Residual, lambda model: model(images(), scale=0.5)["logits"])
NESTED = Architecture(lambda: nn.Sequential(CONVNET.make(), nn.Linear(16, 4)), CONVNET.run)
EXPORTED_LLAMA = Architecture(
    lambda: llama(use_cache=False, num_hidden_layers=1), lambda model: model(tokens()).logits
)


def traced(model, run):
    return torch.fx.symbolic_trace(model)


def prepared(model, run):
    model = quantize_fx.prepare_fx(model, ao.get_default_qconfig_mapping(), (images(),))
    run(model)
    return model


def prepared_qat(model, run):
    mapping = ao.get_default_qat_qconfig_mapping()
    model = quantize_fx.prepare_qat_fx(model.train(), mapping, (images(),))
    run(model)
    return model


def converted(model, run):
    return quantize_fx.convert_fx(prepared(model, run))


def reference(model, run):
    return quantize_fx.convert_to_reference_fx(prepared(model, run))


def dynamic(model, run):
    mapping = ao.QConfigMapping().set_global(ao.default_dynamic_qconfig)
    return quantize_fx.convert_fx(quantize_fx.prepare_fx(model, mapping, (features(),)))


def converted_child(model, run):
    model[0] = converted(model[0], run)
    return model


def exported(args, kwargs=None, *, qat=False, convert=True, dynamic_shapes=None):
    def quantize(model, run):
        config = x86.get_default_x86_inductor_quantization_config(is_qat=qat)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        program = torch.export.export(model.train(qat), args, kwargs, dynamic_shapes=dynamic_shapes)
        prepare = quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e
        model = prepare(program.module(), quantizer)
        run(model)
        if qat:
            pt2e.allow_exported_model_train_eval(model)
        return quantize_pt2e.convert_pt2e(model) if convert else model

    return quantize


class _Constants(torch.fx.Interpreter):
    """Runs the nodes that depend on no input, on a copy."""

    def __init__(self, module):
        super().__init__(module, garbage_collect_values=False)
        for node in module.graph.nodes:
            inputs = node.all_input_nodes
            if node.op == "get_attr" or (inputs and all(n in self.env for n in inputs)):
                self.env[node] = self.run_node(node)

    def call_module(self, target, args, kwargs):
        return copy.deepcopy(self.fetch_attr(target))(*args, **kwargs)


def _graph_weights(module):
    values, found = _Constants(module).env, {}
    for node, value in values.items():
        if isinstance(value, torch.ScriptObject):
            found[node.target] = value.unpack()[0].dequantize()
        elif node.op != "get_attr" and (users := [n for n in node.users if n not in values]):
            source = node
            while source.op != "get_attr":
                source = source.args[0]
            if source.target.startswith("_frozen_param"):
                *_, (path, _) = users[0].meta["nn_module_stack"].values()
                found[f"{path}.weight"] = value
            elif node.op == "call_module" and node.args[0].op != "get_attr":
                found[source.target] = value / values[node.args[0].args[1]]
            elif node.op == "call_module" or "quantize" in str(node.target):
                found[source.target] = value.data.dequantize()
    return found


def float_weights(model):
    found = torch_ao.float_weights(model)
    for path, module in model.named_modules():
        if isinstance(module, torch.fx.GraphModule):
            found |= {f"{path}.{k}".lstrip("."): v for k, v in _graph_weights(module).items()}
    return found


Graph = partial(Case, weight_only=False, float_limit="place")
Fused = partial(Graph, float_keys=False)

CASES = [
    Fused("traced", traced, RESIDUAL),
    Fused("prepared", prepared, CONVNET),
    Fused("prepared_qat", prepared_qat, CONVNET),
    Fused("converted", converted, CONVNET),
    Fused("converted_functional", converted, RESIDUAL),
    Fused("converted_child", converted_child, NESTED),
    Fused("reference", reference, RESIDUAL),
    Graph("dynamic", dynamic, MLP),
    Fused("pt2e", exported((images(),)), CONVNET),
    Fused("pt2e_prepared", exported((images(),), {"scale": 0.5}, convert=False), EXPORTED_RESIDUAL),
    Graph("pt2e_prepared_qat", exported((images(),), qat=True, convert=False), CONVNET),
    Fused("pt2e_qat", exported((images(),), qat=True), CONVNET),
    Fused("pt2e_llama", exported((tokens(),)), EXPORTED_LLAMA),
]
