"""From a float model to one that transformers and vLLM serve, in FP8 with calibrated inputs."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkeep as qk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Paris lies on the Seine, and has been the capital of France for most of its history.",
    "To reverse a list in Python, call its reverse method or take the slice [::-1].",
]

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")


def calibrate(model):
    for text in TEXTS:
        model(**tokenizer(text, return_tensors="pt"))


model = AutoModelForCausalLM.from_pretrained(NAME)
qk.fake_quantize(model, "fp8", activations="fp8", calibrate=calibrate)

with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    first, second, frozen, served = (Path(scratch, str(step)) for step in range(4))
    expected = model(**prompt).logits
    qk.save(model, first)

    # With this little memory, some layers stay on disk.
    model = qk.load(first, device_map="auto", max_memory={"cpu": "150MB"})
    qk.save(model, second)
    qk.freeze(model)
    print("identical after freezing:", torch.equal(model(**prompt).logits, expected))

    qk.save(model, frozen)
    qk.convert(frozen, served, to="compressed-tensors")
    plain = AutoModelForCausalLM.from_pretrained(served)
    print(tokenizer.decode(plain.generate(**prompt, max_new_tokens=6, do_sample=False)[0]))
