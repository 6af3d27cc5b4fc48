"""4-bit quantization-aware training on scikit-learn's digits, stopped halfway and resumed."""

import copy
import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

import quantkeep as qk

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)
TRAINING = 1300


def network():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, 8), nn.MaxPool2d(2), *block(8, 8), nn.Flatten(), nn.Linear(128, 10)
    )


def train(model, optimizer, steps):
    model.train()
    for _ in range(steps):
        batch = torch.randint(TRAINING, (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model):
    return (model.eval()(images[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean().item()


torch.manual_seed(0)
floats = network()
train(floats, torch.optim.Adam(floats.parameters(), 3e-3), 600)

four_bits = {
    "scheme": "int4",
    "activations": qk.TensorQuantizer("int4", symmetric=False, calibrator="moving_average"),
    "calibrate": lambda model: model(images[:256]),
}
rounded = qk.quantize(copy.deepcopy(floats), **four_bits)
model = qk.fake_quantize(copy.deepcopy(floats), **four_bits)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
train(model, optimizer, 150)

with tempfile.TemporaryDirectory() as folder:
    state = {"optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
    qk.save(model, folder, extra=state)
    train(model, optimizer, 150)

    resumed, state = qk.load(folder, network()), qk.load_extra(folder)
    optimizer = torch.optim.Adam(resumed.parameters())
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])
    train(resumed, optimizer, 150)

pairs = zip(model.state_dict().values(), resumed.state_dict().values(), strict=True)
print("resumed exactly:", all(torch.equal(*pair) for pair in pairs))
print(f"float: {accuracy(floats):.1%}")
print(f"post-training quantization: {accuracy(rounded):.1%}")
print(f"quantization-aware training: {accuracy(qk.freeze(resumed)):.1%}")
