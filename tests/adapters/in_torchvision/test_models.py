"""FX QAT of torchvision's own models. ``make test-vision`` runs this.

transformers imports torchvision wherever it finds it, so the other tests' environment has none.
"""

import sys
import types
from functools import partial

import pytest
import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

import quantkeep as qk
from tests.support import fingerprint

# PyPI's torchvision is built for CUDA, so beside a CPU build of torch it lacks the detection
# operators that this module describes. These models use none.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

from torchvision.models import convnext, efficientnet, swin_transformer as swin  # noqa: E402
from torchvision.ops import stochastic_depth  # noqa: E402


def efficient():
    blocks = [
        efficientnet.FusedMBConvConfig(1, 3, 1, 8, 8, 1),
        efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2),
    ]
    return efficientnet.EfficientNet(blocks, 0.2, 0.5, num_classes=4, last_channel=16)


def next_():
    blocks = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(blocks, 0.5, layer_scale=0.5, num_classes=4)


SWIN = partial(
    swin.SwinTransformer,
    [4, 4],
    8,
    [2, 1],
    [2, 2],
    [2, 2],
    stochastic_depth_prob=0.5,
    num_classes=4,
)
MODELS = {
    "efficientnet": efficient,
    "convnext": next_,
    "swin": SWIN,
    "swin_v2": partial(
        SWIN, block=swin.SwinTransformerBlockV2, downsample_layer=swin.PatchMergingV2
    ),
}
IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def run(model):
    torch.manual_seed(0)
    return model(IMAGES)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run(model).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model


def restored(model, make):
    qk.save(model, "model", durable=False)
    with torch.device("meta"):
        skeleton = make()
    return qk.load("model", skeleton)


def assert_same(model, other):
    assert other.code == model.code
    assert fingerprint(other) == fingerprint(model)
    assert torch.equal(run(other), run(model))


@pytest.mark.parametrize("name", MODELS)
def test_qat_saves_resumes_and_converts(name):
    make = MODELS[name]
    model = train(quantize_fx.prepare_qat_fx(make(), get_default_qat_qconfig_mapping(), (IMAGES,)))
    assert stochastic_depth in {node.target for node in model.graph.nodes}
    other = restored(model, make)
    assert_same(train(model), train(other))
    with pytest.warns(qk.QuantkeepWarning, match="activation scales"):
        assert qk.convert("model", "floats", to="float", allow_lossy=True).converted
    converted = quantize_fx.convert_fx(model.eval())
    assert_same(converted, quantize_fx.convert_fx(other.eval()))
    assert_same(converted, restored(converted, make))
