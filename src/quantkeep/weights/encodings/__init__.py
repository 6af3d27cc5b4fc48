"""One decoder for each packing. None imports the library whose packing it reads.

An encoding is a stable name, ``family.kind``. With it go *parts*, plain tensors by role, and
*attributes*, JSON data. Checkpoints record all three, so a name keeps its meaning for good.

Whatever its encoding, a layer can also say how its input is quantized: see ``formats.activation``.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from quantkeep.errors import listing
from quantkeep.formats.checks import is_count, positive
from quantkeep.weights.description import Description

WIDEN = "widen"
"""With this attribute, the part ``weight`` is cast to the layer's dtype before it is rounded."""


@dataclass(frozen=True)
class Encoded:
    """One weight as a library or a file format holds it.

    Parts and attributes may come from a stranger's file. A decoder takes them through these
    methods, or checks them itself, and says what does not fit with a ``ValueError``.
    """

    encoding: str
    parts: Mapping[str, torch.Tensor]
    attributes: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @cached_property
    def derived(self) -> dict[str, Any]:
        """For what a decoder works out from the attributes, and needs again."""
        return {}

    def part(
        self, role: str, size: int | Sequence[int] | None = None, *dtypes: torch.dtype
    ) -> torch.Tensor:
        """Fetch a part that has this shape, or as a vector one that has this many values."""
        if (part := self.parts.get(role)) is None:
            raise ValueError(f"{role} is missing")
        if role == "weight" and self.attributes.get(WIDEN):
            part = part.to(self.dtype)
        if dtypes and part.dtype not in dtypes:
            raise ValueError(f"{role} is {part.dtype}, not {listing(dtypes)}")
        if isinstance(size, int):
            if part.numel() != size:
                raise ValueError(f"{role} has {part.numel()} values, not {size}")
            return part.reshape(size)
        if size is not None and part.shape != tuple(size):
            raise ValueError(f"{role} has the shape {list(part.shape)}, not {list(size)}")
        return part

    def choice(self, name: str, known: Collection[Any]) -> Any:
        """Return an attribute that is one of these names or integers."""
        if type(value := self.attributes.get(name)) not in (int, str) or value not in known:
            raise ValueError(f"{name} is {value!r}, not one of {listing(known)}")
        return value

    def count(self, name: str) -> int:
        return positive(self.attributes.get(name), name)


class FetchedParts(Mapping[str, torch.Tensor]):
    """Parts that are fetched on first use, and let go with the description that used them."""

    __slots__ = ("_fetch", "_parts")

    def __init__(
        self, parts: Mapping[str, Any], fetch: Callable[[Any], torch.Tensor] = lambda get: get()
    ) -> None:
        """``parts`` has what ``fetch`` takes for each role, or else a function."""
        self._parts, self._fetch = parts, fetch

    def __getitem__(self, role: str) -> torch.Tensor:
        return self._fetch(self._parts[role])

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


Encoding = Callable[[Encoded], Description]
Update = Callable[[Encoded, torch.Tensor, int], torch.Tensor]
"""Changes some rows of a float weight, given the index of the first, and returns them."""

_FAMILIES = {f"{m.name}.": f"encodings.{m.name}" for m in pkgutil.iter_modules(__path__)}
"""Each module here has the names that start with its own. No other name leads to an import."""
_COMPOSITES = {"quantkeep.composed": "composed", "joined.": "joined"}
"""The start of a name, and its module in ``weights``.

A weight that is made of other weights is decoded with ``weights.weight``, which imports this
folder. So such decoders lie beside that module, and nothing in here imports it.
"""


@lru_cache(maxsize=256)
def find_encoding(name: str) -> Any:
    """Return the decoder or the update of that name, or ``None``."""
    for start, home in (_COMPOSITES | _FAMILIES).items():
        if name.startswith(start):
            return importlib.import_module(f"quantkeep.weights.{home}").ENCODINGS.get(name)
    return None


def transposable(describe: Encoding) -> Encoding:
    """Give a decoder the attribute ``transposed``: the parts hold the float matrix's transpose."""

    def decode(encoded: Encoded) -> Description:
        if not encoded.attributes.get("transposed"):
            return describe(encoded)
        rows, columns = encoded.shape
        return replace(describe(replace(encoded, shape=(columns, rows))), transposed=True)

    return decode


def block_of(attributes: Mapping[str, Any]) -> tuple[int, int]:
    """The attribute ``block``: the rows and columns that share a scale."""
    tall, wide = attributes["block"]
    return positive(tall, "a block's height"), positive(wide, "a block's width")


def whole_blocks(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    """Count the blocks along each dimension, where none may be short."""
    sizes = list(zip(shape, block, strict=True))
    if any(not is_count(step) or size % step for size, step in sizes):
        raise ValueError(f"blocks of {list(block)} do not tile {list(shape)}")
    return [size // step for size, step in sizes]
