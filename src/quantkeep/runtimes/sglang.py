"""The rules of SGLang."""

from quantkeep.runtimes.served import Runtime

RUNTIME = Runtime("sglang", "0.5.23", {"float": (), "compressed-tensors": ()})
