"""diffusers' GGUF layers, against its own decoding. ``cases/pretrained.py`` has a whole model."""

import gguf
import pytest
import torch
from diffusers.quantizers.gguf import utils
from torch import nn

import quantkeep as qk
from tests.formats.folders import digests, floats_of
from tests.formats.test_gguf import K_QUANTS


def layer_of(blocks, kind, dtype):
    weight = utils.GGUFParameter(torch.tensor(blocks), quant_type=kind)
    layer = utils.GGUFLinear(*weight.quant_shape[::-1], compute_dtype=dtype)
    layer.weight = weight
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_type_has_the_library_s_values(dtype):
    stored = {x.tensor_type: x.data for x in gguf.GGUFReader(K_QUANTS).tensors}
    values = torch.randn(3, 512).numpy()
    model = nn.ModuleDict()
    for kind in utils.SUPPORTED_GGUF_QUANT_TYPES:
        blocks = stored[kind] if kind in stored else gguf.quantize(values, kind)
        model[kind.name] = layer_of(blocks, kind, dtype)
    weights = {f"{name}.weight": layer.weight for name, layer in model.items()}
    expected = digests({k: utils.dequantize_gguf_tensor(x).to(dtype) for k, x in weights.items()})
    qk.save(model, "saved")
    assert digests(floats_of("saved")) == digests(qk.dequantized_state_dict(model)) == expected
    assert digests(qk.dequantize(model).state_dict()) == expected


def test_a_scale_that_is_nan_is_refused():
    blocks = gguf.quantize(torch.ones(2, 32).numpy(), kind := gguf.GGMLQuantizationType.Q8_0)
    blocks[1, :2] = 0xFF
    with pytest.raises(qk.QuantkeepError, match="a scale that is NaN"):
        qk.dequantize(nn.Sequential(layer_of(blocks, kind, torch.float32)))
