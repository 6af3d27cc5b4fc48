"""One decoder for each packing. None imports the library whose packing it reads.

An encoding is a stable name, ``family.kind``. With it go *parts*, plain tensors by role, and
*attributes*, JSON data. Checkpoints record all three, so a name keeps its meaning for good.

Whatever its encoding, a layer can also say how its input is quantized: see ``formats.activation``.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from quantkeep.weights.description import Description


@dataclass(frozen=True)
class Encoded:
    """One weight as a library or a file format holds it."""

    encoding: str
    parts: Mapping[str, torch.Tensor]
    attributes: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype


Encoding = Callable[[Encoded], Description]
Update = Callable[[Encoded, torch.Tensor, int], torch.Tensor]
"""Changes some rows of a float weight, given the index of the first, and returns them."""

_FAMILIES = (
    "awq",
    "bitsandbytes",
    "compressed_tensors",
    "fp8",
    "gguf",
    "gptq",
    "hqq",
    "modelopt",
    "mxfp4",
    "peft",
    "quantkeep",
    "quanto",
    "torch_ao",
    "torchao",
    "torchao_qat",
)
"""Each is a module here, whose ``ENCODINGS`` has the names that start with its own."""
_COMPOSITES = {"quantkeep.composed": "composed"}
"""The start of a name, and its module in ``weights``.

A weight that is made of other weights is decoded with ``weights.weight``, which imports this
folder. So such decoders lie beside that module, and nothing in here imports it.
"""


@lru_cache(maxsize=256)
def find_encoding(name: str) -> Any:
    """Return the decoder or the update of that name, or ``None``."""
    homes = _COMPOSITES | {f"{family}.": f"encodings.{family}" for family in _FAMILIES}
    for start, home in homes.items():
        if name.startswith(start):
            return importlib.import_module(f"quantkeep.weights.{home}").ENCODINGS.get(name)
    return None


def require_part(
    part: torch.Tensor, role: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> torch.Tensor:
    if part.shape != shape:
        raise ValueError(f"{role} has the shape {list(part.shape)}, not {list(shape)}")
    if dtype is not None and part.dtype != dtype:
        raise ValueError(f"{role} is {part.dtype}, not {dtype}")
    return part
