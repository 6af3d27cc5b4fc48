"""Merging LoRA and DoRA against PEFT's own merge."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantkeep as qk
from tests.cases import bitsandbytes, compressed_tensors
from tests.cases.peft import config, float_weights
from tests.support import digest

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYERS = {
    "linear": lambda: nn.Linear(37, 19),
    "transposed": lambda: Conv1D(19, 37),
    "embedding": lambda: nn.Embedding(37, 19),
    "conv1d": lambda: nn.Conv1d(5, 7, 3),
    "conv2d": lambda: nn.Conv2d(5, 7, (3, 2)),
    "pointwise": lambda: nn.Conv2d(5, 7, 1),
    "conv3d": lambda: nn.Conv3d(5, 7, 2),
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 10, 6))
        self.down = nn.Parameter(torch.randn(3, 6, 5))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def adapted(layer, targets=("0",), upcast=True, **options):
    settings = config(list(targets), r=3, fan_in_fan_out=isinstance(layer, Conv1D), **options)
    model = peft.get_peft_model(nn.Sequential(layer), settings, autocast_adapter_dtype=upcast)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.rand_like(parameter) + 0.5)
    return model


def digests(state):
    return {key: digest(value.detach().contiguous()) for key, value in state.items()}


def require_exact(model):
    expected = digests(copy.deepcopy(model).merge_and_unload().state_dict())
    assert digests(qk.dequantized_state_dict(model)) == expected
    assert digests(qk.dequantize(model).state_dict()) == expected


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", LAYERS)
def test_layers(kind, dtype, upcast, dora):
    require_exact(adapted(LAYERS[kind]().to(dtype), upcast=upcast, use_dora=dora))


@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts(dtype, upcast):
    require_exact(adapted(Experts().to(dtype), [], upcast, target_parameters=["0.up", "0.down"]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bias(dtype):
    require_exact(adapted(nn.Linear(9, 5, dtype=dtype), lora_bias=True))


def test_narrow_adapters_over_bitsandbytes():
    base = bitsandbytes.quantized(bitsandbytes.NF4)(
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).bfloat16(), None
    )
    base.is_loaded_in_4bit = True
    model = peft.get_peft_model(base, config(["0"], r=3)).to(torch.bfloat16)
    state, expected = qk.dequantized_state_dict(model), float_weights(model)
    assert digest(state["0.weight"]) == digest(expected["0.weight"])


def two_adapters(**options):
    model = adapted(nn.Linear(9, 5))
    model.add_adapter("other", config(["0"], **options))
    model.base_model.set_adapter(["default", "other"])
    return model.eval()


def test_only_what_is_not_yet_merged_is_added():
    model = two_adapters()
    model.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="merged"):
        require_exact(model)


def test_dora_after_another_adapter_takes_its_norm_from_the_base():
    model, inputs = two_adapters(use_dora=True), torch.randn(4, 9)
    expected = copy.deepcopy(model).merge_and_unload()(inputs)
    torch.testing.assert_close(qk.dequantize(model)(inputs), expected)


def test_a_large_weight_streams(tmp_path):
    base = nn.Sequential(nn.Linear(1024, 2101, dtype=torch.bfloat16))
    base = compressed_tensors.frozen("W4A16")(base, None)
    model = peft.get_peft_model(base, config(["0"], use_dora=True))
    qk.save(model, tmp_path, dequantize=True, durable=False)
    assert digests(qk.load_state_dict(tmp_path)) == digests(float_weights(model))


def disabled_but_merged():
    model = adapted(nn.Linear(9, 5))
    model.merge_adapter()
    model.base_model.disable_adapter_layers()
    return model


def quantized_copy():
    base = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 4))
    base = compressed_tensors.frozen("FP8")(base, None)
    return peft.get_peft_model(base, config(["0"], modules_to_save=["1"]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        disabled_but_merged,
        quantized_copy,
        lambda: adapted(nn.Conv2d(6, 6, 3, groups=3)),
        lambda: adapted(nn.Linear(9, 5, bias=False), lora_bias=True),
        lambda: compressed_tensors.frozen("FP8")(adapted(nn.Linear(9, 5)), None),
    ],
)
def test_what_cannot_be_merged_saves_but_does_not_dequantize(build, tmp_path):
    model = build()
    qk.save(model, tmp_path, durable=False)
    with pytest.raises(qk.UnsupportedError, match="it has a"):
        qk.dequantize(model)
