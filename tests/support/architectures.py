"""Small float models, each with fixed inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    run: Callable[[nn.Module], torch.Tensor]
    """Runs the fixed inputs through a model and returns its output."""
    dtype: torch.dtype = torch.float32
    library: str | None = None
    """``"transformers"`` or ``"diffusers"``, if that can build the model from a saved config."""

    def build(self, seed=0, device="cpu"):
        torch.manual_seed(seed)
        with torch.device(device):
            return self.make().to(self.dtype).eval()

    def to(self, dtype):
        return replace(self, dtype=dtype)


def tokens():
    return torch.randint(128, (2, 16), generator=torch.Generator().manual_seed(0))


def images():
    return torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def llama(**changes):
    settings = {
        "vocab_size": 128,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=128,
        n_embd=128,
        n_layer=1,
        n_head=4,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def t5():
    config = transformers.T5Config(
        vocab_size=128, d_model=128, d_kv=32, d_ff=256, num_layers=1, num_heads=4
    )
    return transformers.T5ForConditionalGeneration(config)


def mixture(family, kind="", **more):
    sizes = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    config = getattr(transformers, f"{family}{kind}Config")(**sizes, **more, head_dim=32)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def llava():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    with torch.device("meta"):
        text = llama(num_hidden_layers=1, tie_word_embeddings=False).config
    vision = transformers.CLIPVisionConfig(**tower)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    return transformers.LlavaForConditionalGeneration(config)


class ConvNet(nn.Module):
    """Conv-BN-ReLU, then a classifier."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.bn = nn.BatchNorm2d(8)
        self.relu = nn.ReLU()
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.fc = nn.Linear(128, 16)

    def forward(self, x):
        return self.fc(torch.flatten(self.pool(self.relu(self.bn(self.conv(x)))), 1))


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.LayerNorm(256), nn.ReLU(), nn.Linear(256, 64))


def features():
    return torch.randn(4, 128, generator=torch.Generator().manual_seed(0))


LLAMA = Architecture(llama, lambda model: model(tokens()).logits, library="transformers")
LLAMA_BF16 = LLAMA.to(torch.bfloat16)
GPT2 = replace(LLAMA, make=gpt2)
T5 = replace(LLAMA, make=t5, run=lambda model: model(tokens(), decoder_input_ids=tokens()).logits)
MIXTRAL = replace(LLAMA, make=lambda: mixture("Mixtral"))
QWEN3_MOE = replace(LLAMA, make=lambda: mixture("Qwen3Moe"))
# Its forward would send the tokens to the device of an embedding that is offloaded.
LLAMA4 = replace(
    LLAMA,
    make=lambda: mixture("Llama4", "Text", intermediate_size_mlp=256),
    run=lambda model: model(inputs_embeds=model.get_input_embeddings()(tokens())).logits,
)
LLAVA = replace(LLAMA, make=llava)
CONVNET = Architecture(ConvNet, lambda model: model(images()))
MLP = Architecture(mlp, lambda model: model(features()))
