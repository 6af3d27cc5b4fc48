"""The rules of llama.cpp, from ``src/llama-vocab.cpp`` and ``src/models``."""

import re
from collections.abc import Container, Iterator

from quantkeep.runtimes.served import Fault, Finding, Runtime, Served

_SECOND_SCALES = ("llama", "qwen3", "qwen3moe")
"""The architectures that apply the ``.scale`` of every layer. Others load it, and pass it over."""
_WITHOUT_WINDOW = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi3")
_COVERED = (*_WITHOUT_WINDOW, "gemma2", "gemma3")
_AGAIN = "Convert the original model with `quantkeep convert --to gguf`."
_ELSEWHERE = "Serve the model elsewhere, with `quantkeep convert --to compressed-tensors`."


def applies_second_scale(architecture: str, layer: str, keys: Container[str]) -> bool:
    """In an MLP it adds the bias first, and so would scale that too."""
    return architecture in _SECOND_SCALES and not (".ffn_" in layer and f"{layer}.bias" in keys)


def _vocabulary(served: Served) -> Iterator[Finding]:
    model, split = (served.config.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if model is None:
        yield Fault("The file has no tokenizer.", f"{_AGAIN} --tokenizer brings one."), ()
    elif model == "gpt2" and split in (None, "default"):
        cause = "The file does not say how its tokenizer splits text, so a default stands in."
        yield Fault(cause, _AGAIN, silent=True), ()


def _window(served: Served) -> Iterator[Finding]:
    name = served.config.get("general.architecture")
    keys = ("attention.sliding_window", "context_length")
    window, context = (served.config.get(f"{name}.{key}") for key in keys)
    if name in _WITHOUT_WINDOW and window and window < (context or 0):
        cause = f"It ignores this architecture's sliding window of {window:,} tokens."
        yield Fault(cause, f"Run it with -c {window}. {_AGAIN} That caps the context.", True), ()


def _tensors(served: Served) -> Iterator[Finding]:
    if (name := served.config.get("general.architecture")) not in _COVERED:
        return
    for key, tensor in served.tensors.items():
        layer, _, role = key.rpartition(".")
        if tensor.dtype != "F32" and (role == "bias" or layer.endswith("norm")):
            yield Fault("It aborts on norms and biases that are not float32.", _AGAIN), [layer]
        elif (
            role == "scale"
            and ".ffn_" in key
            and not applies_second_scale(name, layer, served.tensors)
        ):
            cause = (
                "It ignores the second scale of these layers, or applies it to their biases too."
            )
            yield Fault(cause, _ELSEWHERE, silent=True), [layer]
        elif role == "bias" and name != "llama" and not re.search(r"attn_[qkv]+$|^output$", layer):
            yield Fault("This architecture has no place for their biases.", _ELSEWHERE), [layer]
    if name == "gemma2" and "output.weight" in served.tensors:
        cause = "It always takes Gemma 2's embedding for its head, and this model has another."
        yield Fault(cause, f"Leave the head tied. {_ELSEWHERE}"), ["output"]
    if name == "qwen2moe" and "output.weight" not in served.tensors:
        yield Fault("It never ties this architecture's head.", _AGAIN), ["output"]


RUNTIME = Runtime("llama.cpp", "b9222", {"gguf": [_vocabulary, _window, _tensors]})
