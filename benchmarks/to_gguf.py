"""To GGUF by moving the codes, beside the usual route: dequantize, convert, and quantize again.

``make bench`` installs llama.cpp, its converter and llm-compressor for this.
"""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import quantkeep as qk
from benchmarks.measure import cost, in_new_process, medians, report

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(sys.prefix, "llama.cpp", "bin")
CONVERTER = Path(sys.prefix, "llama.cpp-source", "convert_hf_to_gguf.py")
WINDOW, WINDOWS, SAMPLES = 512, 16, 32
TEXTS = [topics[name] for name in sorted(topics)]


def run(*command, **environment):
    done = subprocess.run([*map(str, command)], env=os.environ | environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode()[-3000:])
    return (done.stdout + done.stderr).decode(errors="replace")


def moved(source, root):
    run(sys.executable, "-m", "quantkeep", "convert", source, root / "moved.gguf")
    return root / "moved.gguf"


def requantized(floats, root):
    """The embedding stays as it is, so that both routes differ only in the linear layers."""
    wide, narrow = root / "wide.gguf", root / "usual.gguf"
    run(sys.executable, CONVERTER, floats, "--outfile", wide, "--outtype", "bf16")
    options = ("--pure", "--token-embedding-type", "bf16", "--output-tensor-type", "bf16")
    run(PROGRAMS / "llama-quantize", *options, wide, narrow, "Q4_0")
    return narrow


def usual(source, root):
    run(sys.executable, "-m", "quantkeep", "dequantize", source, root / "floats")
    return requantized(root / "floats", root)


def convert_cost(source, destination):
    convert = qk.convert
    return cost(lambda: convert(source, destination))


def random_gptq(root, layers):
    """A Llama with TinyLlama's layers, of which 22 make a billion parameters."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=49152, **sizes, num_hidden_layers=1, tie_word_embeddings=True
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    qk.quantize(model, "q4_0")
    model.model.layers.extend(copy.deepcopy(model.model.layers[0]) for _ in range(layers - 1))
    model.config.num_hidden_layers = layers
    qk.save(model, root / "packed", tokenizer=NAME, durable=False)
    qk.convert(root / "packed", root / "gptq", to="gptq")
    return root / "gptq", sum(parameter.numel() for parameter in model.parameters()) / 1e9


def calibrate(folder):
    """This needs llm-compressor's older libraries, and so a process of its own."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer("".join(TEXTS[::2]))["input_ids"][: SAMPLES * WINDOW])
    rows = ids.view(SAMPLES, WINDOW)
    samples = {"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights}
    model = oneshot(
        model=transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16),
        recipe=GPTQModifier(config_groups={"int4": group}, ignore=["lm_head"]),
        dataset=Dataset.from_dict(samples),
        processor=tokenizer,
        num_calibration_samples=SAMPLES,
        max_seq_length=WINDOW,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def perplexity(path):
    (text := path.with_name("text")).write_text("".join(TEXTS[1::2]))
    sizes = ("-c", WINDOW, "--chunks", WINDOWS)
    output = run(PROGRAMS / "llama-perplexity", "-m", path, "-f", text, *sizes)
    return re.search(r"Final estimate: PPL = (.*)", output)[1]


def quality(root):
    code = f"from benchmarks.to_gguf import calibrate; calibrate({str(root / 'calibrated')!r})"
    path = os.pathsep.join([f"{sys.prefix}/tools", os.environ.get("PYTHONPATH", "")])
    run(sys.executable, "-c", code, PYTHONPATH=path)
    qk.convert(NAME, root / "original", to="float")
    for title, make in {
        "floats": lambda: moved(root / "original", root),
        "GPTQ, by moving its codes": lambda: moved(root / "calibrated", root),
        "GPTQ, by the usual route": lambda: usual(root / "calibrated", root),
        "plain Q4_0 of the floats": lambda: requantized(root / "original", root),
    }.items():
        print(f"perplexity in llama.cpp, {title}: {perplexity(make())}", flush=True)


def speed(root):
    for layers in (2, 22):
        source, billions = random_gptq(root, layers)
        used = in_new_process(convert_cost, str(source), str(root / "moved.gguf"))
        print(f"{billions:.2f}B parameters from GPTQ to GGUF: {used}", flush=True)
    routes = {"quantkeep": lambda: moved(source, root), "three steps": lambda: usual(source, root)}
    report("the same, as whole processes", medians(routes, 3, lambda name: os.sync(), False))


def main(root):
    speed(root)
    quality(root)
