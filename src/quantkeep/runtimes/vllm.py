"""The rules of vLLM."""

from quantkeep.runtimes.served import Runtime

RUNTIME = Runtime("vllm", "0.33.0", {"float": (), "compressed-tensors": ()})
