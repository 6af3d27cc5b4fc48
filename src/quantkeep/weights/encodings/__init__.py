"""One decoder for each packing. None imports the library whose packing it reads.

An encoding is a stable name, ``family.kind``. With it go *parts*, plain tensors by role, and
*attributes*, JSON data. Checkpoints record all three, so a name keeps its meaning for good.

Whatever its encoding, a layer can say how its input is quantized. The attribute ``activation`` has
``type`` (``"int"`` or ``"float"``), ``bits``, ``symmetric``, ``dynamic`` and ``strategy``
(``"tensor"``, ``"token"``, or ``"group"`` with a ``group_size``). A static input has the part
``activation_scale``, which multiplies codes, or ``activation_amax``, the value of the largest code.
An asymmetric one adds ``activation_zero_point``, for signed codes. NVFP4 is a dynamic group whose
static part is its global scale, given in one of these two ways or as ``activation_divisor``. The
attribute is left out where it would not account for all of the module's calibrated scales. It is
the string ``"other"`` where activations are quantized dynamically in a way that it cannot express.
The MX formats, whose scales are powers of two, add ``exponents``, which is true.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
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


class FetchedParts(Mapping[str, torch.Tensor]):
    """Parts that are fetched on first use, and let go with the description that used them."""

    def __init__(self, parts: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        self._parts = parts

    def __getitem__(self, role: str) -> torch.Tensor:
        return self._parts[role]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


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
    "joined",
    "modelopt",
    "mxfp4",
    "peft",
    "quantkeep",
    "quanto",
    "torch_ao",
    "torchao",
    "torchao_qat",
)


@lru_cache(maxsize=256)
def find_encoding(name: str) -> Any:
    """Return the decoder or the update of that name, or ``None``."""
    for family in _FAMILIES:
        if name.startswith(f"{family}."):
            return importlib.import_module(f"{__name__}.{family}").ENCODINGS.get(name)
    return None


def require_part(
    part: torch.Tensor, role: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> torch.Tensor:
    if part.shape != shape:
        raise ValueError(f"{role} has the shape {list(part.shape)}, not {list(shape)}")
    if dtype is not None and part.dtype != dtype:
        raise ValueError(f"{role} is {part.dtype}, not {dtype}")
    return part
