"""Cache a quantized Wan pipeline, train a LoRA over it, resume, and export for ComfyUI.

Usage: python examples/diffusion.py

The pipeline is tiny and its weights are random, so this takes seconds. The check at the end needs
`pip install comfy-kitchen`.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from comfy_kitchen.tensor import TensorCoreFP8Layout
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from peft import LoraConfig
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import quantkeep as qk

STEPS, KILLED = 6, 4
PROMPT = "a fox runs through snow"


def tiny_wan():
    """It stands for `WanPipeline.from_pretrained(...)`."""
    torch.manual_seed(0)
    words = {word: at for at, word in enumerate(["<pad>", *PROMPT.split()])}
    backend = Tokenizer(models.WordLevel(words, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    text = transformers.UMT5Config(vocab_size=8, d_model=32, d_kv=16, d_ff=64, num_layers=1)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 96, "text_dim": 32}
    return diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(num_layers=2, rope_max_seq_len=32, **sizes),
    )


def train(cache, run, killed=None):
    """Start from the cache, or go on where the run's folder says."""
    torch.manual_seed(1)
    if Path(run, "model_index.json").exists():
        pipeline, state = qk.load(run, with_extra=True)
    else:
        pipeline, state = qk.load(cache), {"losses": []}
        pipeline.transformer.requires_grad_(False).train()
        targets = ["to_q", "to_k", "to_v", "to_out.0"]
        pipeline.transformer.add_adapter(LoraConfig(r=4, target_modules=targets, lora_dropout=0.1))
    trained = [p for p in pipeline.transformer.parameters() if p.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr=1e-2), state["losses"]
    if losses:
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
    with torch.no_grad():
        prompt, _ = pipeline.encode_prompt(PROMPT, max_sequence_length=8)
    latents = torch.linspace(-1, 1, 16 * 16).view(1, 16, 1, 4, 4)
    while len(losses) < STEPS:
        noise, time = torch.randn_like(latents), torch.rand(1)
        flow = pipeline.transformer(latents.lerp(noise, time), 1000 * time, prompt).sample
        loss = torch.nn.functional.mse_loss(flow, noise - latents)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) == killed:
            os.kill(os.getpid(), signal.SIGKILL)
        state = {
            "losses": losses,
            "optimizer": optimizer.state_dict(),
            "rng": torch.get_rng_state(),
        }
        qk.save(pipeline, run, extra=state, reuse=run)  # The frozen base is not written again.


def in_a_process(*arguments, status=0):
    method = "fork" if sys.platform == "linux" else "spawn"
    process = multiprocessing.get_context(method).Process(target=train, args=arguments)
    process.start()
    process.join()
    if process.exitcode != status:
        sys.exit(f"The run ended with status {process.exitcode}.")


def as_comfy_reads(file):
    """Decode with ComfyUI's own kernels, and give the result diffusers' keys."""
    tensors = load_file(file)
    for layer in [key.removesuffix(".comfy_quant") for key in tensors if "comfy_quant" in key]:
        assert json.loads(bytes(tensors.pop(f"{layer}.comfy_quant")))["format"] == "float8_e4m3fn"
        codes, scale = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.weight_scale")
        form = TensorCoreFP8Layout.Params(scale, torch.float32, tuple(codes.shape))
        tensors[f"{layer}.weight"] = TensorCoreFP8Layout.dequantize(codes, form)
    return convert_wan_transformer_to_diffusers(tensors)


def main(folder):
    torch.set_num_threads(1)  # Torch's pool of threads does not survive a fork.
    cache, whole, broken = folder / "cache", folder / "whole", folder / "broken"
    qk.save(qk.quantize(tiny_wan(), "fp8"), cache)
    for name, report in qk.inspect(cache).models.items():
        print(f"cached {name}: {report.bits_per_weight:.1f} bits for each weight")

    in_a_process(cache, whole)
    in_a_process(cache, broken, KILLED, status=-signal.SIGKILL)
    print(f"killed in step {KILLED}, with {len(qk.load_extra(broken)['losses'])} steps saved")
    in_a_process(cache, broken)
    losses = [qk.load_extra(run)["losses"] for run in (whole, broken)]
    print("resumed exactly:", losses[0] == losses[1] and qk.diff(whole, broken).equal)

    # The LoRA is merged, and ComfyUI has one scale for each layer, so weights are rounded again.
    report = qk.convert(broken, folder / "wan.safetensors", to="comfy-fp8", allow_lossy=True)
    found = as_comfy_reads(folder / "wan.safetensors")
    merged = qk.dequantized_state_dict(qk.load(broken).transformer)
    print("the keys are diffusers' own again:", found.keys() == merged.keys())
    error = max((found[key] - merged[key]).abs().max().item() for key in merged)
    print(
        f"largest error: {max(report.errors.values()):.6f} reported, {error:.6f} in comfy-kitchen"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
