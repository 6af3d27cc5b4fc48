"""One line makes save_pretrained and from_pretrained exact for a ModelOpt model."""

import tempfile

import modelopt.torch.quantization as mtq
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkeep as qk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

qk.enable_huggingface_checkpointing()

batch = AutoTokenizer.from_pretrained(NAME)("A little text to calibrate on.", return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(NAME, device_map="auto")
batch = batch.to(model.device)
model = mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda model: model(**batch))

with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
    model.save_pretrained(first)
    again = AutoModelForCausalLM.from_pretrained(first, device_map="auto")
    again.save_pretrained(second)
    again = AutoModelForCausalLM.from_pretrained(second, device_map="auto")
    with torch.no_grad():
        print("identical:", torch.equal(again(**batch).logits, model(**batch).logits))
