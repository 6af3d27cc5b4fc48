"""What each serving runtime makes of a checkpoint, as read from its loader's source. No torch."""

import importlib
from typing import TYPE_CHECKING

from quantkeep.errors import UsageError, listing

if TYPE_CHECKING:
    from quantkeep.runtimes.served import Objection, Runtime, Served

RUNTIMES = {
    "transformers": "transformers",
    "vllm": "vllm",
    "sglang": "sglang",
    "gptqmodel": "gptqmodel",
    "llama.cpp": "llama_cpp",
    "mlx": "mlx",
}
"""The values of ``runtime``, each with the module that has its ``RUNTIME``."""


def runtime_named(name: str) -> "Runtime":
    if name not in RUNTIMES:
        raise UsageError(f"There are no rules for {name!r}. The runtimes are {listing(RUNTIMES)}.")
    return importlib.import_module(f"{__name__}.{RUNTIMES[name]}").RUNTIME


def takers(served: "Served") -> list[str]:
    """Name the runtimes that have a loader for the checkpoint's format."""
    runtimes = map(runtime_named, RUNTIMES)
    return [x.name for x in runtimes if x.takes(served) and served.format not in x.on_request]


def objections(runtime: str, served: "Served") -> "list[Objection]":
    """Say why the runtime would raise or compute something else. The silent reasons come first."""
    return runtime_named(runtime).objections(served)
