from dataclasses import replace

import pytest
import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from torch import nn

import quantkeep as qk
from quantkeep.weights.encodings import Encoded, find_encoding
from tests.support import digest


def build(shape, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = BaseQuantizeConfig(nbits=settings.pop("nbits", 4))
    config["weight_quant_params"] |= {"optimize": False} | settings
    return nn.Sequential(HQQLinear(nn.Linear(*shape[::-1]), config, True, dtype, "cpu"))


def assert_exported(model, folder):
    expected = {"0.weight": digest(model[0].dequantize()), "0.bias": digest(model[0].bias.detach())}
    qk.save(model, folder / "float", dequantize=True, durable=False)
    for state in (qk.dequantized_state_dict(model), qk.load_state_dict(folder / "float")):
        assert {key: digest(value) for key, value in state.items()} == expected


@pytest.mark.parametrize("nbits", [8, 6, 5, 4, 3, 2, 1.58, 1])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_width(nbits, axis, dtype, tmp_path):
    assert_exported(build((56, 72), dtype, nbits=nbits, axis=axis, group_size=24), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"nbits": 3, "group_size": None},
        {"nbits": 3, "group_size": None, "axis": 0},
        {"nbits": 3, "view_as_float": True},
        {"nbits": 4, "view_as_float": True},
        {"nbits": 4, "channel_wise": False, "group_size": None},
    ],
)
def test_other_settings(settings, tmp_path):
    assert_exported(build((28, 96), torch.bfloat16, **settings), tmp_path)


@pytest.mark.parametrize(("nbits", "axis"), [(4, 1), (3, 1), (2, 0)])
def test_a_weight_of_several_chunks(nbits, axis, tmp_path):
    assert_exported(build((1902, 1152), torch.float16, nbits=nbits, axis=axis), tmp_path)


def test_offloaded_scales_are_left_to_the_library(tmp_path):
    model = build((16, 64))
    meta = model[0].meta
    meta["zero_scale"] = torch.stack([meta.pop("zero"), meta.pop("scale")])
    assert_exported(model, tmp_path)


def test_parts_that_do_not_fit_are_refused():
    parts = {"W_q": torch.zeros(2, 8).byte(), "scale": torch.ones(4), "zero": torch.ones(4)}
    attributes = {"bits": 4, "group_size": 8, "axis": 1}
    good = Encoded("hqq.slabs", parts, attributes, (2, 16), torch.float32)
    decode = find_encoding(good.encoding)
    decode(good)
    damaged = [replace(good, parts=parts | {role: part[1:]}) for role, part in parts.items()]
    damaged += [replace(good, attributes=attributes | {name: 5}) for name in attributes]
    for encoded in damaged:
        with pytest.raises(ValueError, match="no"):
            decode(encoded)
