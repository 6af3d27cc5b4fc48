"""An adapter for a small library of one's own, whose layers keep only the signs of a weight."""

import tempfile

import torch
from torch import nn

import quantkeep as qk
from quantkeep.adapters import Adapter, Layer, module_class, register_adapter


class SignLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("positive", linear.weight > 0)
        self.scale = linear.weight.abs().mean().item()  # State that no state dict holds.
        self.register_parameter("bias", linear.bias)

    def forward(self, x):
        return nn.functional.linear(x, self.scale * (2 * self.positive - 1), self.bias)


def layers(module):
    parts = {"codes": module.positive}
    return {"weight": Layer("1-bit", module.positive.shape, torch.float32, parts)}


register_adapter(
    "signs",
    Adapter("signs", [module_class("signs.linear", SignLinear, ["scale"], layers=layers)]),
)

model = nn.Sequential(SignLinear(nn.Linear(8, 4)), nn.ReLU())
with tempfile.TemporaryDirectory() as folder:
    qk.save(model, folder)
    restored = qk.load(folder, nn.Sequential(nn.Linear(8, 4, device="meta"), nn.ReLU()))
    print(qk.inspect(folder).layers[0].scheme)

x = torch.randn(2, 8)
print("identical:", torch.equal(restored(x), model(x)))
