"""The ``quantization_config`` that transformers, vLLM and SGLang all read as it is meant."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from quantkeep.formats.architecture import Architecture
from quantkeep.writers.compressed_tensors.layouts import Layout

Scheme = dict[str, Any]
_EXPERT = re.compile(r"(.*\.)(\d+)(\.[\w.]*experts\.)\d+\.(\w+)")
"""What precedes a block's number, that number, what leads on to the experts, and the matrix."""
_USUAL_MATRICES = ("gate_proj", "up_proj", "down_proj")


def scheme_of(layout: Layout, inputs: dict[str, Any] | None, in_words: bool = True) -> Scheme:
    """Without ``in_words``, each integer takes a byte, so that the layer still has a ``weight``."""
    weights: dict[str, Any] = {
        "type": "int" if layout.element == "int" else "float",
        "num_bits": layout.bits,
        "symmetric": layout.symmetric,
        "dynamic": False,
        "strategy": layout.strategy,
    }
    if layout.strategy == "block":
        weights["block_structure"] = list(layout.block)
    elif layout.strategy.endswith("group"):
        weights["group_size"] = layout.block[1]
    if layout.scale_dtype.itemsize == 1:
        weights["scale_dtype"] = str(layout.scale_dtype)
    form = _format(layout, inputs)
    form = "naive-quantized" if form == "pack-quantized" and not in_words else form
    return {"format": form, "weights": weights, "input_activations": inputs}


def _format(layout: Layout, inputs: dict[str, Any] | None) -> str:
    """Choose as the library would, since servers go by the pair of format and scheme."""
    kind = (inputs["type"], inputs["num_bits"]) if inputs else (None, None)
    powers = layout.scale_dtype == torch.uint8
    if layout.element == "fp4":
        return "mxfp4-pack-quantized" if powers else "nvfp4-pack-quantized"
    if layout.element == "fp8":
        plain = "float-quantized" if kind == ("float", 8) else "naive-quantized"
        return "mxfp8-quantized" if powers else plain
    if kind[0] == "float":
        return "naive-quantized"
    return "int-quantized" if layout.bits == 8 and kind == ("int", 8) else "pack-quantized"


def quantization_config(
    schemes: Mapping[str, Scheme], architecture: Architecture
) -> dict[str, Any]:
    """``schemes`` has each packed layer, by its path on disk."""
    groups: dict[str, list[str]] = {}
    for path, scheme in schemes.items():
        groups.setdefault(json.dumps(scheme), []).append(path)
    described = [
        json.loads(scheme) | {"targets": _names(paths, architecture)}
        for scheme, paths in groups.items()
    ]
    formats = {scheme["format"] for scheme in described}
    floats = (architecture.linears | architecture.routers | architecture.stacks) - schemes.keys()
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": scheme for at, scheme in enumerate(described)},
        # SGLang raises for a linear layer that is in neither list.
        "ignore": _names(sorted(floats), architecture),
    }


def _names(paths: Sequence[str], architecture: Architecture) -> list[str]:
    """Servers start from a layer's name on disk, and transformers from its own, so both are given.

    Whole mixtures get one pattern, as there may be 100,000 experts. Servers ask about the first
    expert alone, some by the usual names of its matrices, and they rename only what is no pattern.
    """
    mixed = {_mixture(path) for path in architecture.linears.difference(paths)} | {None}
    names: dict[str, None] = {}
    blocks: dict[tuple[str, str], dict[str, None]] = {}
    matrices = dict.fromkeys(_USUAL_MATRICES)
    for path in paths:
        for name in (path, architecture.module_of(path)):
            if _mixture(path) not in mixed and (found := _EXPERT.fullmatch(name)):
                before, number, after, matrix = found.groups()
                blocks.setdefault((before, after), {})[number] = matrices[matrix] = None
            else:
                names[name] = None
    for (before, after), numbers in blocks.items():
        which, parts = "|".join(numbers), "|".join(matrices)
        names[rf"re:{re.escape(before)}({which}){re.escape(after)}\d+\.({parts})$"] = None
        names |= {f"{before}{n}{after}0.{matrix}": None for n in numbers for matrix in matrices}
    return list(names)


def _mixture(path: str) -> tuple[str, ...] | None:
    found = _EXPERT.fullmatch(path)
    return found.groups()[:3] if found else None
