"""What diffusion trainers do: group offloading, LoRA files and variants."""

import shutil

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from optimum import quanto

import quantkeep as qk
from tests.support import files_of, fingerprint
from tests.support.architectures import LLAMA


def unet(**changes):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(block_out_channels=(32,), **blocks | changes).eval()


def denoise(model):
    return model(torch.ones(1, 3, 8, 8), 1).sample


def flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).eval()


def offloaded(model, level="leaf_level", folder="off"):
    blocks = {"num_blocks_per_group": 1} if level == "block_level" else {}
    model.enable_group_offload(
        torch.device("cpu"), offload_type=level, offload_to_disk_path=folder, **blocks
    )
    return model


def assert_equal(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("folder", [None, "off"])
@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_a_group_offloaded_model_gives_its_real_weights(level, folder):
    model, expected = offloaded(unet(), level, folder), unet().state_dict()
    for options in ({}, {"dequantize": True}):
        qk.save(model, "saved", **options)
        assert_equal(qk.load_state_dict("saved"), expected)
        torch.testing.assert_close(denoise(model), denoise(unet()))
    lazy = qk.dequantized_state_dict(model)
    denoise(model)
    assert_equal(lazy, expected)
    with qk.dequantize_on_save(model):
        assert_equal(model.state_dict(), expected)


def test_a_fake_quantized_model_gives_its_real_weights_from_disk():
    expected = qk.dequantized_state_dict(qk.fake_quantize(unet(), "int8"))
    model = offloaded(qk.fake_quantize(unet(), "int8"), "block_level")
    assert_equal(qk.dequantized_state_dict(model), expected)


@pytest.mark.parametrize(
    "verb",
    [
        lambda model: qk.quantize(model, "int8"),
        lambda model: qk.fake_quantize(model, "int8"),
        lambda model: qk.load("saved", model),
        qk.dequantize,
    ],
    ids=["quantize", "fake_quantize", "load", "dequantize"],
)
def test_a_change_that_the_files_would_undo_is_refused(verb):
    qk.save(unet(), "saved")
    verb(offloaded(unet(), folder=None))
    model = offloaded(unet())
    with pytest.raises(qk.UnsupportedError, match="group offloading"):
        verb(model)
    torch.testing.assert_close(denoise(model), denoise(unet()))


def test_a_lost_offload_file_is_named():
    model = offloaded(unet())
    shutil.rmtree("off")
    with pytest.raises(qk.UnsupportedError, match=r"off.group_\w+\.safetensors"):
        qk.save(model, "saved")


def test_on_save_leaves_a_lora_to_its_own_file():
    model = flux()
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
    weight = model.transformer_blocks[0].attn.to_q.weight.dequantize().detach()
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    model.save_lora_adapter("without")
    with qk.dequantize_on_save(model):
        model.save_lora_adapter("with")
        state = model.state_dict()
    name = "pytorch_lora_weights.safetensors"
    assert_equal(*(safetensors.torch.load_file(f"{to}/{name}") for to in ("with", "without")))
    assert torch.equal(state["transformer_blocks.0.attn.to_q.base_layer.weight"], weight)


def test_on_save_gives_the_keys_of_the_float_peft_model():
    def adapt(model):
        targets = ["q_proj", "embed_tokens"]
        config = peft.LoraConfig(target_modules=targets, modules_to_save=["norm"], use_dora=True)
        return peft.get_peft_model(model, config)

    model = qk.quantize(adapt(LLAMA.build()), "int8", exclude="*lora*")
    floats = adapt(LLAMA.build(seed=1))
    with qk.dequantize_on_save(model):
        floats.load_state_dict(model.state_dict())
    torch.testing.assert_close(LLAMA.run(floats), LLAMA.run(model))


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("variants", [(None, "int8"), ("fp32", None), ("fp32", "int8")])
def test_a_quantized_variant_leaves_the_float_model_loadable(variants):
    load = diffusers.FluxTransformer2DModel.from_pretrained
    flux().save_pretrained("saved", variant=variants[0])
    model = qk.quantize(flux(), "int8")
    model.save_pretrained("saved", variant=variants[1])
    assert fingerprint(load("saved", variant=variants[1])) == fingerprint(model)
    assert_equal(load("saved", variant=variants[0]).state_dict(), flux().state_dict())
    qk.disable_huggingface_checkpointing()
    assert_equal(load("saved", variant=variants[0]).state_dict(), flux().state_dict())
    with pytest.raises(ValueError, match="shape"):
        load("saved", variant=variants[1])


@pytest.mark.usefixtures("integration")
def test_a_variant_of_another_config_is_refused():
    unet().save_pretrained("saved")
    before = files_of("saved")
    with pytest.raises(qk.UsageError, match="center_input_sample"):
        qk.quantize(unet(center_input_sample=True), "int8").save_pretrained("saved", variant="int8")
    assert files_of("saved") == before
