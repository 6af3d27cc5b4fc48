"""Small diffusers models, each with fixed inputs."""

import diffusers
import torch
import transformers

from tests.support.architectures import Architecture
from tests.support.texts import tokenizer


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


def flux(**changes):
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
        **changes,
    )


def _run_flux(model):
    inputs = noise(1, 16, 4), noise(1, 8, 32), noise(1, 32), torch.ones(1)
    return model(*inputs, img_ids=noise(16, 3), txt_ids=noise(8, 3)).sample


def wan(cls=diffusers.WanTransformer3DModel, **changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2}
    sizes |= {"in_channels": 4, "out_channels": 4, "text_dim": 16, "rope_max_seq_len": 8}
    return cls(**sizes | changes)


def _run_wan(model):
    inputs = noise(1, 4, 1, 4, 4), torch.ones(1), noise(1, 3, 16)
    return model(*(x.to(model.patch_embedding.bias.dtype) for x in inputs)).sample


def flux_pipeline(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    clip = transformers.CLIPTextConfig(
        vocab_size=64, bos_token_id=0, eos_token_id=1, max_position_embeddings=8, **sizes
    )
    t5 = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer().backend_tokenizer, pad_token="</s>", model_max_length=8
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(8,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
        ).eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=words,
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=words,
        transformer=flux().eval(),
    )


def picture(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 2, "max_sequence_length": 8, "output_type": "pt"}
    seed = torch.Generator().manual_seed(0)
    return pipeline("the fox", height=8, width=8, generator=seed, **options).images


UNET = Architecture(unet, lambda model: model(noise(1, 4, 8, 8), 3, noise(1, 5, 32)).sample)
FLUX = Architecture(flux, _run_flux)
WAN = Architecture(wan, _run_wan)
