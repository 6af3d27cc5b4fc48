"""gpt-oss's MXFP4, against transformers. Its writer needs Triton, so torchao makes the codes."""

import pytest
import torch
import transformers
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantkeep as qk
from tests.formats.folders import digests, floats_of, schemes, write_folder

METHOD = {"quantization_config": {"quant_method": "mxfp4"}}
KEY = "experts.down_proj"


def quantize(key, dense):
    scales, codes = to_mx(dense.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
    blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
    return {f"{key}_blocks": blocks, f"{key}_scales": scales.view(torch.uint8)}


def experts(*shape):
    return quantize(KEY, torch.randn(shape, generator=torch.Generator().manual_seed(0)))


def test_gpt_oss_has_the_weights_that_transformers_loads():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 32, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=4, dtype="bfloat16")
    torch.manual_seed(0)
    tensors = {}
    for key, value in transformers.GptOssForCausalLM(config).bfloat16().state_dict().items():
        tensors |= quantize(key, value) if key.endswith("_proj") else {key: value}
    folder = write_folder(tensors, config.to_dict() | METHOD, sharded=True)
    asked = transformers.Mxfp4Config(dequantize=True)
    expected = transformers.GptOssForCausalLM.from_pretrained(folder, quantization_config=asked)

    assert digests(floats_of(folder)) == digests(expected.state_dict())
    layers = {layer.name: layer for layer in qk.inspect(folder).layers if layer.quantized}
    layer = layers["model.layers.0.mlp.experts.gate_up_proj"]
    assert (layer.scheme, layer.shape, layer.bits_per_weight) == ("mxfp4", (4, 64, 192), 4.25)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_code_and_exponent(dtype):
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(3, 85, 1, 1)
    scales = torch.arange(255, dtype=torch.uint8).view(3, 85, 1).repeat(1, 1, 16)
    tensors = {f"{KEY}_blocks": blocks, f"{KEY}_scales": scales}
    expected = convert_moe_packed_tensors(blocks, scales, dtype=getattr(torch, dtype))
    folder = write_folder(tensors, METHOD | {"dtype": dtype})
    assert digests(floats_of(folder)) == digests({KEY: expected})


def test_a_large_stack_without_a_config_and_its_quantkeep_copy():
    tensors = experts(3, 1024, 520)
    folder = write_folder(tensors)
    qk.convert(folder, "copy", to="quantkeep")
    expected = digests({KEY: convert_moe_packed_tensors(*tensors.values())})
    assert digests(floats_of(folder)) == digests(floats_of("copy")) == expected
    assert schemes("copy") == {KEY: "mxfp4"}


def test_openai_s_own_layout_is_not_transposed():
    blocks, scales = experts(2, 64, 8).values()
    folder = write_folder({"mlp.mlp1_weight.blocks": blocks, "mlp.mlp1_weight.scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales).mT
    assert digests(floats_of(folder)) == digests({"mlp.mlp1_weight": expected})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{KEY}_scales": None}, "down_proj_scales' is missing"),
        ({f"{KEY}_blocks": None}, "down_proj_blocks' is missing"),
        ({f"{KEY}_scales": torch.ones(2, 8, 1).byte()}, r"scales' has shape \[2, 8, 1\]"),
        ({f"{KEY}_scales": torch.ones(2, 8, 2)}, "scales' has dtype F32"),
        ({f"{KEY}_blocks": torch.ones(2, 8, 32).byte()}, "not blocks of 16 bytes"),
        ({KEY: torch.ones(2, 64, 8)}, "stored as well"),
        (experts(3, 64, 8), r"where the config implies \[2, 8, 2, 16\]"),
    ],
)
def test_bad_input_is_refused(changes, message):
    tensors = {k: v for k, v in (experts(2, 64, 8) | changes).items() if v is not None}
    sizes = {"num_local_experts": 2, "hidden_size": 8, "intermediate_size": 64}
    with pytest.raises(qk.CorruptCheckpointError, match=message):
        floats_of(write_folder(tensors, METHOD | sizes | {"model_type": "gpt_oss"}))
