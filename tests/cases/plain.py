import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.cases import Case
from tests.support.architectures import CONVNET, GPT2


def two_tensor(model, run):
    for module in model.model.layers.modules():
        if isinstance(module, nn.Linear):
            weight = module.weight.detach()
            module.weight = nn.Parameter(TwoTensor(weight.clone(), weight * 2))
    return model


def float_weights(model):
    return model.state_dict()


CASES = [
    Case("float", lambda model, run: model, quantized=False),
    Case("float_gpt2", lambda model, run: model, GPT2, quantized=False),
    Case("channels_last", lambda model, run: model.to(memory_format=torch.channels_last), CONVNET),
    Case("two_tensor", two_tensor, trusted=(TwoTensor,), float_limit="all"),
]
