"""The ``quantization_config`` that transformers, vLLM and SGLang all read as it is meant."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from quantkeep.formats.architecture import Architecture
from quantkeep.runtimes.names import fused_name, mixture_of, spellings
from quantkeep.writers.compressed_tensors.layouts import Layout

Scheme = dict[str, Any]
_EXPERT = re.compile(r".*\.\d+\..*experts\.\d+\.\w+$")
_IN_BLOCK = re.compile(r"(.*?\.)(\d+)(\.(?:.*\.)?)(\w+)")
"""What precedes a block's number, that number, what leads on to a layer, and its last name."""
_FLOAT_EXPERTS = {
    "targets": ["re:no experts are quantized"],
    "format": "naive-quantized",
    "weights": {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"},
    "input_activations": None,
}
"""A group that has no layer. Transformers decodes all that it stacks or rearranges by the first
group with a pattern for experts, and only its decoder for FP8 lets floats through."""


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
    texts = {at: json.dumps(x) for at, x in {id(x): x for x in schemes.values()}.items()}
    for path, scheme in schemes.items():
        groups.setdefault(texts[id(scheme)], []).append(path)
    described = [
        json.loads(scheme) | {"targets": _names(paths, architecture)}
        for scheme, paths in groups.items()
    ]
    formats = {scheme["format"] for scheme in described}
    floats = (architecture.linears | architecture.routers | architecture.stacks) - schemes.keys()
    if (architecture.merged or architecture.recut) and architecture.merged <= floats:
        described.append(_FLOAT_EXPERTS)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": scheme for at, scheme in enumerate(described)},
        # SGLang raises for a linear layer that is in neither list.
        "ignore": _names(sorted(floats), architecture),
    }


def _names(paths: Sequence[str], architecture: Architecture) -> list[str]:
    """Spell these layers in every way that some runtime asks about them.

    Whole mixtures get patterns, as there may be 100,000 experts. A fused name shares a pattern with
    a real layer, since transformers complains of each target that matches nothing.
    """
    mixture = partial(mixture_of, architecture)
    in_part = {*map(mixture, architecture.linears.difference(paths)), None}
    whole = {path: None for path in paths if mixture(path) not in in_part and _EXPERT.match(path)}
    # Servers ask about the first expert alone, and rename only what is no pattern.
    plain = [path for path in paths if path not in whole or ".experts.0." in path]
    names = dict.fromkeys(spellings(architecture, plain))
    patterned = [name for path in whole for name in (path, architecture.module_of(path))]
    for path in plain:
        fused = fused_name(path) or ""
        if fused in names and fused not in architecture.linears and _IN_BLOCK.fullmatch(path):
            del names[fused]
            patterned += [path, fused]
    return [*names, *_patterns(patterned)]


def _patterns(names: Iterable[str]) -> Iterator[str]:
    """Give one pattern to names that differ only in their block, their expert and their end."""
    ends: dict[tuple[str, str, str], dict[str, None]] = {}
    for found in filter(None, map(_IN_BLOCK.fullmatch, names)):
        after = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(found[3]))
        ends.setdefault((re.escape(found[1]), found[2], after), {})[found[4]] = None
    blocks: dict[tuple[str, str, str], list[str]] = {}
    for (before, number, after), lasts in ends.items():
        blocks.setdefault((before, after, "|".join(lasts)), []).append(number)
    for (before, after, last), numbers in blocks.items():
        yield f"re:{before}({'|'.join(numbers)}){after}({last})$"
