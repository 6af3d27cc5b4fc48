"""How long ``quantkeep inspect`` takes, beside importing torch."""

import subprocess
import sys

import transformers

import quantkeep as qk
from benchmarks.measure import medians, report


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main(root):
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    qk.save(qk.quantize(model, "int4"), root)
    contenders = {
        "quantkeep": python("-m", "quantkeep", "inspect", root),
        "import torch": python("-c", "import torch"),
    }
    report("inspect", medians(contenders))
