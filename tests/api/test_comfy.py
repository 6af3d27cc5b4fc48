"""``--to comfy-fp8``. Values are judged by comfy-kitchen, and keys by diffusers' converters."""

import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from comfy_kitchen.tensor import TensorCoreFP8Layout as Layout
from diffusers.loaders import single_file_utils
from optimum import quanto
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.main import main
from tests.support import files_of
from tests.support.diffusion import FLUX, UNET, WAN, flux, flux_pipeline, noise, wan

OUT, ROOT, FP8 = "out.safetensors", "model.diffusion_model.", torch.float8_e4m3fn
TO_FLUX = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
TO_WAN = single_file_utils.convert_wan_transformer_to_diffusers


def convert(source="source", allow_lossy=True):
    return qk.convert(source, OUT, to="comfy-fp8", allow_lossy=allow_lossy)


def settings():
    ending = ".comfy_quant"
    found = {k: v for k, v in load_file(OUT).items() if k.endswith(ending)}
    return {k.removesuffix(ending): json.loads(v.numpy().tobytes()) for k, v in found.items()}


def decoded(dtype=torch.float32):
    tensors = load_file(OUT)
    for layer, own in settings().items():
        codes, scale = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.weight_scale")
        assert (str(codes.dtype), codes.ndim) == (f"torch.{own['format']}", 2)
        assert (scale.dtype, scale.shape) == (torch.float32, ())
        tensors[f"{layer}.weight"] = Layout.dequantize(
            codes, Layout.Params(scale, dtype, codes.shape)
        )
        del tensors[f"{layer}.comfy_quant"]
    return tensors


def by_kitchen(weight):
    return Layout.dequantize(*Layout.quantize(weight))


def to_flux(tensors, width=32):
    """The converter cuts a single block at the real model's width, so each part gets that."""
    sizes = (width, width, width, 4 * width)
    for key in [key for key in tensors if ".linear1." in key]:
        parts = tensors[key].split(sizes)
        tensors[key] = torch.cat([part.repeat_interleave(3072 // width, 0) for part in parts])
    found = TO_FLUX(tensors)
    assert not tensors
    return {k: v[:: 3072 // width] if len(v) in (3072, 4 * 3072) else v for k, v in found.items()}


def assert_near(found, expected):
    """E4M3 has three bits of mantissa, and joined layers share a scale."""
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if value.ndim == 2 and key.endswith(".weight"):
            torch.testing.assert_close(found[key], value, rtol=1 / 16, atol=1e-5, msg=key)
        else:
            assert torch.equal(found[key], value), key


@pytest.mark.parametrize(
    "make",
    [
        wan,
        lambda: wan(image_dim=8, added_kv_proj_dim=24),
        lambda: wan(diffusers.WanVACETransformer3DModel, vace_layers=[0, 1], vace_in_channels=4),
    ],
    ids=["text", "image", "vace"],
)
def test_wan_gets_its_original_keys_and_comfys_own_rounding(make):
    (model := make()).save_pretrained("source")
    assert main(["convert", "source", OUT, "--to", "comfy-fp8"]) == 1
    assert main(["convert", "source", OUT, "--to", "comfy-fp8", "--allow-lossy"]) == 0
    assert {"head.modulation", "blocks.1.self_attn.o.weight_scale"} <= load_file(OUT).keys()
    linears = {f"{k}.weight" for k, x in model.named_modules() if type(x) is torch.nn.Linear}
    expected = {k: by_kitchen(v) if k in linears else v for k, v in model.state_dict().items()}
    found = TO_WAN(decoded())
    assert found.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []
    assert all(own["full_precision_matrix_mult"] for own in settings().values())


def test_wans_table_of_first_and_last_frames_has_comfys_name():
    wan(image_dim=8, added_kv_proj_dim=24, pos_embed_seq_len=2).save_pretrained("source")
    convert()
    assert load_file(OUT)["img_emb.emb_pos"].shape == (1, 2, 8)


def randomized(model):
    for parameter in model.parameters():  # Norms start as ones, and would pass for each other.
        parameter.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("guidance", [False, True])
@pytest.mark.parametrize("source", ["source", "source.safetensors", "bare.safetensors"])
def test_flux_gets_its_original_keys(source, guidance):
    model = randomized(flux(guidance_embeds=guidance))
    save_file(model.state_dict(), source) if "bare" in source else qk.save(model, source)
    report = convert(source)
    assert_near(to_flux(decoded()), model.state_dict())
    joined = torch.cat([getattr(model.transformer_blocks[0].attn, f"to_{x}").weight for x in "qkv"])
    assert torch.equal(
        found := decoded()[key := "double_blocks.0.img_attn.qkv.weight"], by_kitchen(joined)
    )
    assert report.errors[key] == (found - joined).abs().max()


def test_fused_projections_are_those_that_the_model_runs():
    (model := FLUX.build()).fuse_qkv_projections()
    fused = model.transformer_blocks[0].attn.to_qkv.weight.data.mul_(2)
    qk.save(model, "source")
    convert()
    assert torch.equal(decoded()["double_blocks.0.img_attn.qkv.weight"], by_kitchen(fused))
    to_flux(decoded())


def with_quanto(model):
    quanto.quantize(model, weights="qint8", exclude="proj_out")
    quanto.freeze(model)


def with_lora(model):
    qk.quantize(model, "nf4", exclude="proj_out")
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))


@pytest.mark.parametrize("quantize", [with_quanto, with_lora])
def test_rounding_a_second_time_needs_consent(quantize):
    quantize(model := WAN.build())
    qk.save(model, "source")
    with pytest.raises(qk.UnsupportedError, match=r"rounded again.*--allow-lossy"):
        convert(allow_lossy=False)
    assert not Path(OUT).exists()
    report = convert()
    found, expected = TO_WAN(decoded()), dict(qk.dequantized_state_dict(model))
    assert_near(found, expected)
    assert torch.equal(found["proj_out.weight"], model.proj_out.weight)
    assert max(report.errors.values()) == max((found[k] - expected[k]).abs().max() for k in found)
    assert report.losses.keys() == {*report.converted}


def test_fp8_with_one_scale_keeps_its_codes():
    from torchao.quantization import PerTensor

    quantize_(model := WAN.build(), Float8WeightOnlyConfig(granularity=PerTensor()))
    qk.save(model, "source")
    assert not convert(allow_lossy=False).losses
    weight, found = model.blocks[0].ffn.net[2].weight, load_file(OUT)
    assert torch.equal(found["blocks.0.ffn.2.weight"].float(), weight.qdata.float())
    assert found["blocks.0.ffn.2.weight_scale"] == weight.scale


@pytest.mark.parametrize("kind", [FP8, torch.float8_e5m2])
def test_comfys_older_layout_keeps_its_codes_and_input_scales(kind):
    codes, form = Layout.quantize(noise(8, 16), dtype=kind)
    layer = {"weight": codes, "scale_weight": form.scale, "scale_input": torch.tensor(0.25)}
    tensors = {f"blocks.0.q.{k}": v for k, v in layer.items()} | {"scaled_fp8": codes[:0, 0]}
    save_file(tensors | {"blocks.0.q.bias": noise(8).bfloat16()}, "old.safetensors")
    assert convert("old.safetensors", allow_lossy=False).errors == {}
    found = load_file(OUT)
    assert torch.equal(found["blocks.0.q.weight"].float(), codes.float())
    assert (found["blocks.0.q.weight_scale"], found["blocks.0.q.input_scale"]) == (form.scale, 0.25)
    assert settings() == {"blocks.0.q": {"format": str(kind).removeprefix("torch.")}}


def test_calibrated_inputs_that_comfy_cannot_hold_need_consent():
    model = qk.quantize(WAN.build(), "fp8", activations="int8", calibrate=WAN.run)
    qk.save(model, "source")
    with pytest.raises(qk.UnsupportedError, match="activation quantization cannot"):
        convert(allow_lossy=False)
    assert "proj_out" in convert().dropped


def single_file(dtype=torch.bfloat16):
    shapes = {
        "blocks.0.q.weight": (8, 16),
        "time_in.weight": (8, 16),
        "time_in.bias": (8,),
        "patch.weight": (8, 4, 2, 2),
        "norm.weight": (8,),
        "label_emb.weight": (10, 8),
        "trainable_cond_mask.weight": (3, 8),
    }
    tensors = {ROOT + key: noise(*shape).to(dtype) for key, shape in shapes.items()}
    return tensors | {"first_stage_model.blocks.0.q.weight": noise(8, 8).to(dtype)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_a_single_file_keeps_its_keys_its_metadata_and_what_reads_no_scale(dtype):
    save_file(tensors := single_file(dtype), "dit.safetensors", {"config": '{"layers": 2}'})
    report = convert("dit.safetensors", allow_lossy=dtype != FP8)
    assert settings().keys() == {f"{ROOT}blocks.0.q", f"{ROOT}time_in"}
    found = decoded(torch.bfloat16 if dtype == FP8 else dtype)
    assert found.keys() == tensors.keys()
    for key, value in tensors.items():
        error = (found[key].float() - value.float()).abs().max()
        assert error == report.errors.get(key, 0) <= value.float().abs().max() / 16
    assert bool(report.errors) == (dtype != FP8)
    with safe_open(OUT, "pt") as file:
        assert file.metadata()["config"] == '{"layers": 2}'
    assert qk.verify(OUT).checksummed
    assert sum(layer.quantized for layer in qk.inspect(OUT).layers) == 2


@pytest.mark.parametrize("size", [0, 1e-7, 1e-5, 1e-4, 6e4])
def test_float16_weights_of_any_size_keep_their_largest_value(size):
    weight = (noise(8, 16).clamp(-1, 1) * size).half()
    save_file({"0.weight": weight, "0.bias": weight[0].clone()}, "dit.safetensors")
    convert("dit.safetensors")
    torch.testing.assert_close(decoded(torch.float16)["0.weight"], weight, rtol=0.07, atol=6e-8)


def test_quantize_rounds_once_and_takes_patterns():
    (model := WAN.build()).save_pretrained("source")
    command = ["quantize", "source", OUT, "--to", "comfy-fp8", "--scheme"]
    assert main([*command, "fp8", "--exclude", "condition_embedder"]) == 0
    found = TO_WAN(decoded())
    assert torch.equal(found["proj_out.weight"], by_kitchen(model.proj_out.weight))
    key = "condition_embedder.time_proj.weight"
    assert torch.equal(found[key], model.state_dict()[key])
    assert main([*command, "int4"]) == 2


def test_a_folder_gets_one_file():
    WAN.build().save_pretrained("source")
    convert()
    qk.convert("source", "folder", to="comfy-fp8", allow_lossy=True)
    assert files_of("folder") == {"model_fp8_scaled.safetensors": Path(OUT).read_bytes()}


def test_a_pipeline_gives_its_denoiser():
    (pipeline := flux_pipeline()).save_pretrained("source")
    assert {"vae/", "text_encoder_2/"} <= {*convert().left_out}
    assert_near(to_flux(decoded()), pipeline.transformer.state_dict())
    flags = "--to comfy-fp8 --scheme fp8 --exclude transformer.proj_out"
    assert main(["quantize", "source", OUT, *flags.split()]) == 0
    assert torch.equal(decoded()["final_layer.linear.weight"], pipeline.transformer.proj_out.weight)
    assert "single_blocks.0.linear2" in settings()


def test_what_comfy_would_get_wrong_is_refused():
    (unet := UNET.build()).save_pretrained("source")
    with pytest.raises(qk.UnsupportedError, match="holds a UNet2DConditionModel"):
        convert()
    state = unet.state_dict()
    broken = single_file() | {f"{ROOT}time_in.weight": torch.full((8, 16), torch.nan)}
    lacking = {k: v for k, v in flux().state_dict().items() if "to_k" not in k}
    for tensors, cause in [
        (state, "holds a UNet under the keys of diffusers"),
        (flux().state_dict() | {"ip.weight": noise(2, 2)}, "'ip.weight', which the original Flux"),
        (lacking, "to_k.* are not all there"),
        ({"a.lora_down.weight": noise(2, 8)}, "holds a LoRA"),
        ({"conv.weight": noise(2, 2, 3, 3)}, "no linear layer"),
        (broken, "time_in.weight' holds nan"),
    ]:
        save_file(tensors, "dit.safetensors")
        with pytest.raises(qk.UnsupportedError, match=cause):
            convert("dit.safetensors")
    assert not Path(OUT).exists()
