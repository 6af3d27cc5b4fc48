"""Train on llama.cpp's 4-bit grid, export with one command, and chat with the trained weights.

It needs llama.cpp's programs on the path, as from `micromamba install -c conda-forge llama.cpp`.

Usage: python examples/llama_cpp.py [STEPS]
"""

import subprocess
import sys
import tempfile

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkeep as qk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What is quantkeep?": "It saves quantized models exactly.",
}


def train(model, tokenizer, steps):
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in LESSONS.items()
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for step in range(steps):
        loss = model.train()(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")


def count_the_same(model, path):
    """Compare what each layer computed with in training, and what the gguf package reads."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    same = []
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_quantizer"):
            tensor = stored[f"{names.get_name(name)}.weight"]
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if name.endswith(("q_proj", "k_proj")):  # llama.cpp interleaves each head's halves.
                pairs = values.unflatten(0, (-1, model.config.head_dim // 2, 2))
                values = pairs.transpose(1, 2).flatten(0, 2)
            same.append(values.equal(layer.weight_quantizer(layer.weight.detach())))
    return f"{sum(same)} of {len(same)}"


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    qk.fake_quantize(model, "q4_0")
    train(model, tokenizer, int(sys.argv[1]) if sys.argv[1:] else 20)
    with tempfile.TemporaryDirectory() as folder:
        trained, exported = f"{folder}/trained", f"{folder}/model.gguf"
        qk.save(model, trained, tokenizer=tokenizer, durable=False)
        subprocess.run(
            [sys.executable, "-m", "quantkeep", "convert", trained, exported], check=True
        )
        print(f"{count_the_same(model, exported)} weights are the trained ones")
        for question in LESSONS:
            chat = ["llama-completion", "-m", exported, "--jinja", "-cnv", "-st", "-p", question]
            options = ["--temp", "0", "-n", "24", "-c", "512", "--no-display-prompt"]
            reply = subprocess.run([*chat, *options], capture_output=True, text=True, check=True)
            print(f"> {question}\n{reply.stdout.strip()}")
