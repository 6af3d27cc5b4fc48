"""One decoder for each packing. None imports the library whose packing it reads.

An encoding is a stable name, ``family.kind``. With it go *parts*, plain tensors by role, and
*attributes*, JSON data. Checkpoints record all three, so a name keeps its meaning for good.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantkeep.quant.description import Description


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
    "bitsandbytes",
    "compressed_tensors",
    "hqq",
    "modelopt",
    "peft",
    "quanto",
    "torch_ao",
    "torchao",
    "torchao_qat",
)


def find_encoding(name: str) -> Any:
    """Return the decoder or the update of that name, or ``None``."""
    for family in _FAMILIES:
        if name.startswith(f"{family}."):
            return importlib.import_module(f"{__name__}.{family}").ENCODINGS.get(name)
    return None
