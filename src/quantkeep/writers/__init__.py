"""From weights to a plan of files, with one module for each target. This file needs no torch."""

import importlib
from typing import Any

from quantkeep.errors import UsageError, listing

TARGETS = {
    "float": "floats",
    "compressed-tensors": "compressed_tensors.checkpoint",
    "quantkeep": "copy",
    "gguf": "gguf.checkpoint",
    "mlx": "mlx",
    "awq": "awq",
    "gptq": "gptq",
    "bitsandbytes": "bitsandbytes",
    "comfy-fp8": "comfy",
}
"""The values of ``to``, each with the module that has its ``plan(source, options) -> Plan``."""


def planner_for(target: str) -> Any:
    if target not in TARGETS:
        raise UsageError(f"Cannot convert to {target!r}. The targets are {listing(TARGETS, 20)}.")
    return importlib.import_module(f"{__name__}.{TARGETS[target]}").plan
