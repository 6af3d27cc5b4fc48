"""Quantize a model with torchao, save it in shards, restore it in a new process, export it."""

import logging
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import quantkeep as qk
from quantkeep.cli.main import main as quantkeep

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"

logging.disable(logging.WARNING)  # As it is imported, torchao lists each GPU kernel that it lacks.
transformers.logging.disable_progress_bar()


def fetch(name):
    """Return the model and its tokenizer, or a small random model if the hub is out of reach."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer
    except (OSError, ValueError):
        print(f"{name} is out of reach. Using a small model with random weights instead.")
        config = transformers.LlamaConfig(
            vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=4
        )
        return transformers.LlamaForCausalLM(config).eval(), None


def restore(folder, tokenizer):
    """This runs in the new process, which knows nothing of how the model was quantized."""
    start = time.perf_counter()
    model = qk.load(folder)
    print(f"Restored and verified in a new process in {time.perf_counter() - start:.2f} s.")
    saved = qk.load_extra(folder)
    with torch.no_grad():
        if not torch.equal(model(saved["prompt"]).logits, saved["logits"]):
            sys.exit("The logits differ.")
    print("The logits are identical, bit for bit.")
    answer(model, saved["prompt"], tokenizer)

    export = folder.with_name("float")
    if quantkeep(["dequantize", str(folder), str(export)]):
        sys.exit(1)
    print("The export, in plain transformers:")
    answer(transformers.AutoModelForCausalLM.from_pretrained(export), saved["prompt"], tokenizer)


def answer(model, prompt, tokenizer):
    reply = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :]
    print(f"> {QUESTION}")
    print(tokenizer.decode(reply, skip_special_tokens=True) if tokenizer else reply.tolist())


def main(name):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, tokenizer = fetch(name)
    prompt = torch.tensor([list(QUESTION.encode())])
    if tokenizer:
        chat = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = prompt["input_ids"]
    quantize_(model.model, Int8WeightOnlyConfig())
    print("Quantized the linear layers to int8 with torchao.")
    with torch.no_grad():
        extra = {"prompt": prompt, "logits": model(prompt).logits}

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "int8"
        start = time.perf_counter()
        qk.save(model, folder, max_shard_size="50MB" if tokenizer else "1MB", extra=extra)
        seconds, report = time.perf_counter() - start, qk.inspect(folder)
        print(
            f"Saved {report.nbytes / 1e6:.0f} MB in {len(report.files)} shards in {seconds:.2f} s, "
            f"at {report.bits_per_weight:.1f} bits per weight.",
            flush=True,
        )
        child = multiprocessing.get_context("spawn").Process(
            target=restore, args=(folder, tokenizer)
        )
        child.start()
        child.join()
    return child.exitcode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else NAME))
