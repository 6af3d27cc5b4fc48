"""Small diffusers models, each with fixed inputs."""

import diffusers
import torch

from tests.support.architectures import Architecture


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def unet(width=32):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(width, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
    )


def _run_flux(model):
    inputs = noise(1, 16, 4), noise(1, 8, 32), noise(1, 32), torch.ones(1)
    return model(*inputs, img_ids=noise(16, 3), txt_ids=noise(8, 3)).sample


UNET = Architecture(unet, lambda model: model(noise(1, 4, 8, 8), 3, noise(1, 5, 32)).sample)
FLUX = Architecture(flux, _run_flux)
