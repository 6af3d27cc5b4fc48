"""Models that transformers or diffusers quantized while loading them."""

import itertools
import tempfile
from dataclasses import replace

import diffusers
import gguf
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from torchao import quantization as q

from tests.cases import Case, lazy, mixtures
from tests.cases.compressed_tensors import float_weights as compressed_weights, unhooked
from tests.cases.torchao_tensors import INTX, int4_cpu
from tests.formats.gguf_files import Type, write as write_gguf
from tests.support.architectures import GPT2, LLAMA, LLAMA_BF16, T5, Architecture
from tests.support.diffusion import FLUX


def dit():
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=8, out_channels=4
    )


def denoise(model):
    latents = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return model(latents, torch.tensor([1, 2]), torch.tensor([3, 4])).sample


DIT = Architecture(dit, denoise, library="diffusers")


def loaded(config_class, *arguments, **settings):
    """Each load gets a new config, since some quantizers write to theirs."""

    def quantize(model, run):
        config = config_class(*arguments, **settings)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return type(model).from_pretrained(
                folder, quantization_config=config, torch_dtype=model.dtype
            )

    return quantize


def compressed_tensors(model, run):
    config = QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().unflatten(1, (-1, 128))
            module.weight_scale.data = groups.abs().amax(-1) / 7
            module.weight_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return type(model).from_pretrained(folder)


def from_gguf(model, run):
    """Each linear layer gets the next type of block."""
    kinds = itertools.cycle(["Q8_0", "Q4_0", "Q5_1", "BF16", "Q4_1", "Q5_0"])
    tensors = {key: value.float().numpy() for key, value in model.state_dict().items()}
    for key, values in tensors.items():
        if values.ndim == 2 and not values.shape[1] % 32:
            tensors[key] = gguf.quantize(values, kind := Type[next(kinds)]), kind
    config = diffusers.GGUFQuantizationConfig(compute_dtype=model.dtype)
    with tempfile.TemporaryDirectory() as folder:
        model.save_config(folder)
        path = write_gguf(f"{folder}/model.gguf", "flux", tensors)
        return type(model).from_single_file(path, config=folder, quantization_config=config)


def reloaded(quantize):
    """A checkpoint that is quantized already takes another path through the quantizer."""

    def reload(model, run):
        with tempfile.TemporaryDirectory() as folder:
            quantize(model, run).save_pretrained(folder)
            return type(model).from_pretrained(folder)

    return reload


def float_weights(model):
    from diffusers.quantizers.gguf.utils import GGUFLinear, dequantize_gguf_tensor

    blocks = {
        f"{path}.weight": dequantize_gguf_tensor(module.weight).to(module.compute_dtype)
        for path, module in model.named_modules()
        if isinstance(module, GGUFLinear)
    }
    return mixtures.float_weights(model) | compressed_weights(model) | blocks


INT8 = q.Int8WeightOnlyConfig()

TORCHAO_INT8 = loaded(transformers.TorchAoConfig, INT8)
NF4 = loaded(transformers.BitsAndBytesConfig, load_in_4bit=True, bnb_4bit_quant_type="nf4")
LLM_INT8 = loaded(transformers.BitsAndBytesConfig, load_in_8bit=True)
BY_NAME = lazy(
    lambda: loaded(
        transformers.TorchAoConfig,
        q.FqnToConfig({"re:.*q_proj": INTX, "re:.*k_proj": None, "_default": INT8}),
    )
)

CASES = [
    Case("torchao_int8", TORCHAO_INT8),
    Case(
        "torchao_int4_cpu",
        lazy(lambda: loaded(transformers.TorchAoConfig, int4_cpu())),
        LLAMA_BF16,
    ),
    Case("bitsandbytes_nf4", NF4),
    Case("bitsandbytes_int8", LLM_INT8, weight_only=False),
    Case("quanto_int8", loaded(transformers.QuantoConfig, "int8")),
    Case("compressed_tensors", compressed_tensors, unhooked(LLAMA)),
    Case("torchao_by_name", BY_NAME),
    Case("torchao_reloaded", reloaded(TORCHAO_INT8)),
    Case("bitsandbytes_nf4_gpt2", reloaded(NF4), GPT2),
    Case("bitsandbytes_int8_t5", LLM_INT8, T5, weight_only=False),
    Case("bitsandbytes_int8_gpt2", LLM_INT8, GPT2, weight_only=False),
    Case("diffusers_torchao", loaded(diffusers.TorchAoConfig, INT8), DIT),
    Case("diffusers_quanto", loaded(diffusers.QuantoConfig, "int8"), DIT),
    Case("diffusers_gguf", from_gguf, replace(FLUX, library="diffusers")),
]
