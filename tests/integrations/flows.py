"""What the tests of everyday flows share. With the switch off, the libraries are as they came."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import quantkeep as qk
from tests.support.architectures import LLAMA, llama, tokens


@contextmanager
def switched(on):
    if on:
        qk.enable_huggingface_checkpointing()
    try:
        yield
    finally:
        qk.disable_huggingface_checkpointing()


def off_and_on(flow):
    """Run a flow twice, each time with a folder of its own, and return both results."""
    results = []
    for folder in ("off", "on"):
        torch.manual_seed(0)
        with switched(folder == "on"):
            results.append(flow(folder))
    return results


def save_off_and_on(model, **options):
    off_and_on(lambda folder: model.save_pretrained(folder, **options))


def nf4(**settings):
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)


def load(folder, cls=AutoModelForCausalLM, **options):
    return cls.from_pretrained(folder, **{"device_map": "cpu"} | options)


def base():
    if not Path("base").exists():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            llama(tie_word_embeddings=False).save_pretrained("base")
    return os.path.abspath("base")  # Once it is deleted, no library takes this for a hub id.


def quantized(config=None):
    return load(base(), quantization_config=config or nf4())


def by_torchao(model):
    quantize_(model.base_model, Int8WeightOnlyConfig())
    return model


def by_quanto(model):
    quanto.quantize(model.base_model, weights="qint8")
    quanto.freeze(model)
    return model.eval()


BY_HAND = [by_torchao, by_quanto, lambda model: qk.quantize(model, "int4")]


def lora(**options):
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**settings | options)


@torch.no_grad()
def trained(model):
    """Most adapters start as no change at all, which would hide their loss."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


@torch.no_grad()
def logits(model, length=None):
    return LLAMA.run(model) if length is None else model(tokens()[:, :length]).logits


def assert_alike(*models):
    first, *others = map(logits, models)
    assert all(other.dtype == first.dtype and torch.equal(other, first) for other in others)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))
