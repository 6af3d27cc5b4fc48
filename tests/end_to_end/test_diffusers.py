"""Diffusers' classes, restored with no skeleton. ``make sweep-diffusers`` tries them all."""

import diffusers
import pytest
import safetensors.torch
import torch
from diffusers.pipelines.deepfloyd_if.watermark import IFWatermarker
from diffusers.pipelines.stable_diffusion.stable_unclip_image_normalizer import (
    StableUnCLIPImageNormalizer,
)

import quantkeep as qk
from tests.support import diffusers_sweep as sweep, fingerprint
from tests.support.diffusion import WAN, noise


@pytest.mark.parametrize("quantize", [sweep.with_quanto, sweep.with_torchao])
@pytest.mark.parametrize(
    "name",
    [
        "QwenImageTransformer2DModel",
        "WanTransformer3DModel",
        "SD3Transformer2DModel",
        "LTXVideoTransformer3DModel",
    ],
)
def test_a_class_restores_exactly(name, quantize):
    cls = getattr(diffusers, name)
    quantize(model := sweep.build(cls))
    assert sweep.outcome(model, sweep.inputs_for(cls), "saved") == ("exact", "run")


def test_a_class_that_only_a_pipeline_has():
    qk.save(saved := StableUnCLIPImageNormalizer(8), "saved")
    assert fingerprint(qk.load("saved")) == fingerprint(saved)


def test_a_class_that_registers_no_config():
    qk.save(saved := IFWatermarker(), "saved")
    assert fingerprint(qk.load("saved")) == fingerprint(saved)


def test_a_load_draws_no_random_numbers():
    qk.save(WAN.build(), "saved")
    before = torch.get_rng_state()
    qk.load("saved")
    assert torch.equal(torch.get_rng_state(), before)


def test_diffusers_own_folder_loads_with_the_old_names_of_attention():
    saved = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).eval()
    saved.save_pretrained("vae")
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    state = saved.state_dict()
    for new, name in old.items():
        state = {key.replace(new, name): value for key, value in state.items()}
    safetensors.torch.save_file(state, "vae/diffusion_pytorch_model.safetensors")
    assert torch.equal(qk.load("vae")(noise(1, 3, 8, 8)).sample, saved(noise(1, 3, 8, 8)).sample)


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("quantize", [sweep.with_quanto, sweep.with_torchao])
def test_a_model_that_keeps_some_parameters_wide_loads_in_its_own_dtype(quantize):
    load = diffusers.WanTransformer3DModel.from_pretrained
    WAN.build().save_pretrained("float")
    quantize(saved := load("float", torch_dtype=torch.bfloat16))
    saved.eval().save_pretrained("saved")
    model = load("saved", torch_dtype=torch.bfloat16)
    assert fingerprint(model) == fingerprint(saved)
    assert torch.equal(WAN.run(model), WAN.run(saved))
