"""Stacks of experts: decoded to the keys that the model has, or refused by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch import nn

import quantkeep as qk
from tests.formats.folders import floats_of, write_folder
from tests.support.architectures import LLAMA

SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "qwen": transformers.Qwen3MoeConfig(**SIZES, num_experts=3, moe_intermediate_size=256),
    "mixtral": transformers.MixtralConfig(**SIZES, num_local_experts=3),
    "llama4": transformers.Llama4TextConfig(**SIZES, num_local_experts=3, intermediate_size_mlp=8),
}


def compressed(weight, scheme):
    """Return a layer's tensors, and the values that the library reads from them."""
    args, state = scheme.weights, {"weight": weight}
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["input_global_scale"] = torch.ones(1)
    scale, zero = calculate_qparams(
        groups.amin(2), groups.amax(2), args, state.get("weight_global_scale")
    )
    codec = BaseCompressor.get_value_from_registry(scheme.format)
    packed = codec.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    return packed, codec.decompress(packed, scheme)["weight"]


def matrices(key, value):
    """Llama 4 is published in stacks, which llm-compressor takes apart."""
    if value.ndim == 2:
        return {key: value}
    module, _, name = key.rpartition(".")
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return {
        f"{module}.{at}.{name}.weight": half
        for at, expert in enumerate(value.mT)
        for name, half in zip(names, expert.chunk(len(names)), strict=True)
    }


@pytest.mark.parametrize(
    ("name", "preset", "fuse"),
    [
        ("qwen", "FP8_DYNAMIC", True),
        ("qwen", "W4A16_ASYM", True),
        ("qwen", "NVFP4", False),
        ("qwen", None, True),
        ("mixtral", "W8A16", True),
        ("llama4", "W4A16", True),
    ],
)
def test_the_packers_experts_reach_the_model(name, preset, fuse):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
    model.save_pretrained("float")
    config, stored = json.loads(Path("float/config.json").read_text()), {}
    expected = load_file("float/model.safetensors")
    scheme = preset and preset_name_to_scheme(preset, [])
    for key, value in expected.items():
        if ".experts." not in key or not scheme:
            stored[key] = value
            continue
        scheme.format = infer_module_format(nn.Linear, scheme).value
        for own, matrix in matrices(key, value).items():
            packed, values = compressed(matrix.contiguous(), scheme)
            matrix.copy_(values)
            scheme.targets.append(module := own.removesuffix(".weight"))
            stored |= {f"{module}.{role}": part for role, part in packed.items()}
    reference = type(model).from_pretrained(write_folder(expected, config))
    packer = MoEExpertPacker.from_pretrained(write_folder(stored, config), fuse_gate_up=fuse)
    if scheme:
        settings = QuantizationConfig(config_groups={"a": scheme}, quantization_status="compressed")
        config["quantization_config"] = packer.update_config(settings).model_dump(mode="json")
    folder = write_folder(packer.process(stored), config)

    qk.convert(folder, "sealed", to="quantkeep")
    if preset == "NVFP4":
        with pytest.warns(qk.QuantkeepWarning, match="experts.gate_up_proj"):
            qk.convert("sealed", "out", to="float", allow_lossy=True)
    else:
        qk.convert("sealed", "out", to="float")
    assert any(key.endswith("experts.down_proj") for key in load_file("out/model.safetensors"))
    found = type(model).from_pretrained("out").state_dict()
    torch.testing.assert_close(found, reference.state_dict(), rtol=0, atol=0)
    if preset not in ("NVFP4", "FP8_DYNAMIC"):
        portable = qk.load(folder, portable=True)
        torch.testing.assert_close(LLAMA.run(portable), LLAMA.run(reference))


CODES, FP8 = torch.ones(2, 8, 8).char(), torch.ones(2, 8, 8).to(torch.float8_e4m3fn)
GRID, BLOCKS = torch.ones(2, 8, 1), torch.ones(2, 8, 1, 16).byte()


@pytest.mark.parametrize(
    ("tensors", "method"),
    [
        ({"down_proj": CODES, "down_proj_weight_scale": GRID}, None),
        ({"down_proj_blocks": BLOCKS, "down_proj_scales": GRID.byte()}, "gptq"),
        ({"down_proj": FP8, "w2_weight_scale": GRID}, None),
        ({"w13_weight": FP8, "w13_alpha": GRID}, None),
        ({"down_proj": CODES, "down_proj_step": GRID}, None),
        ({"down_proj": CODES.int()}, None),
        ({"down_proj": FP8}, "fp8"),
    ],
)
def test_a_stack_of_codes_never_passes_for_floats(tensors, method):
    config = {"quantization_config": {"quant_method": method, "bits": 4}} if method else None
    folder = write_folder({f"mlp.experts.{key}": x for key, x in tensors.items()}, config)
    with pytest.raises(qk.QuantkeepError, match=f"'mlp.experts.{next(iter(tensors))}' holds"):
        floats_of(folder)
