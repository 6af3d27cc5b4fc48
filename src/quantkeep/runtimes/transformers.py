"""The rules of transformers."""

from quantkeep.runtimes.served import Runtime

RUNTIME = Runtime("transformers", "5.27.1", {"float": (), "compressed-tensors": ()})
