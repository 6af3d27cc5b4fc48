"""The neutral description of a quantized weight.

    value = ((codes - zero) * scale + offset) * post

Operands are cast to the compute dtype and every step rounds to it, which is what makes a result
equal a library's own, bit for bit. One last cast gives the weight's dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

Element = Literal["int", "fp8", "fp4", "other"]
"""What codes stand for: integers, E4M3, E2M1, or any other table, such as NF4's."""


@dataclass(frozen=True)
class Codes:
    """A matrix of small codes, still packed in bytes, and the value of each code."""

    data: torch.Tensor
    """``uint8``, with a row for each row of codes."""
    table: torch.Tensor
    """``float32``, with ``2 ** bits`` entries."""
    pairs: Literal["low", "high"] | None = None
    """For two 4-bit codes in a byte, the half that holds the earlier column."""
    shift: int = 0
    """For one code in a byte, the position of its lowest bit."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] * (2 if self.pairs else 1)

    def indices(self) -> torch.Tensor:
        if self.pairs is None:
            return (self.data >> self.shift) & (len(self.table) - 1)
        low, high = self.data & 15, self.data >> 4
        return torch.stack([low, high] if self.pairs == "low" else [high, low], -1).flatten(1)

    def values(self) -> torch.Tensor:
        indices = self.indices()
        table = self.table.to(indices.device)
        return table.index_select(0, indices.flatten().int()).view(indices.shape)


@dataclass(frozen=True)
class Affine:
    """Some rows of a weight. Each grid is 2-D, with one value for each block of codes."""

    codes: Codes | torch.Tensor
    """A 2-D tensor holds the values themselves."""
    block: tuple[int, int]
    """Rows and columns. The last block each way may be short."""
    scale: torch.Tensor
    compute: torch.dtype
    zero: torch.Tensor | None = None
    offset: torch.Tensor | None = None
    divide: bool = False
    """Divide by the scale instead."""
    post: float | None = None
    group_index: torch.Tensor | None = None
    """Each column's column in the grids, where blocks are not runs of neighbours."""

    def code_values(self) -> torch.Tensor:
        """What the codes stand for before any grid applies, in float32."""
        return self.codes.values() if isinstance(self.codes, Codes) else self.codes.float()


@dataclass(frozen=True)
class Description:
    """A weight seen as a matrix, whose rows can be read a few at a time.

    The matrix, read row by row, is the weight's values in order. Padding at its end is dropped.
    """

    rows: int
    columns: int
    read: Callable[[int, int], Affine]
    """Gives the rows from a start to a stop, touching only the memory that they need."""
    step: int = 1
    """Each start is a multiple of this."""
    breaks: tuple[int, ...] = ()
    """Rows that no read goes across, such as those where the packing changes its bit position."""
    transposed: bool = False
    """The matrix holds the weight with its last two dimensions swapped."""
    input_scale: torch.Tensor | None = None
    """Smoothing that multiplies the layer's input, and so each column before any transposing."""
    through: torch.dtype | None = None
    """What the values are cast to before the weight's own dtype."""
    divisor: torch.Tensor | None = None
    """For NVFP4, what each block's E4M3 scale was divided by. The scales already include it."""
    skim: Callable[[int, int], Affine] | None = None
    """A ``read`` whose codes have no data, where unpacking them takes time."""
    element: Element | None = None
    """A decoder states this only where its codes have no table, and are not integers."""
    bits: int | None = None
    """A decoder states the codes' width only where they have no table, or use a part of it."""


def integers(bits: int, *, signed: bool = False, bias: int = 0) -> torch.Tensor:
    """The one table of unsigned codes less ``bias``, or of two's complement codes."""
    return _integers(bits, signed, bias)


@cache
def _integers(bits: int, signed: bool, bias: int) -> torch.Tensor:
    codes = torch.arange(1 << bits, device="cpu")
    return (codes - bias - (codes >> (bits - 1) << bits if signed else 0)).float()


@cache
def floats(dtype: torch.dtype) -> torch.Tensor:
    """The table of an 8-bit float type, NaN codes included."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


E2M1 = torch.tensor(
    [sign * v for sign in (1, -1) for v in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)],
    dtype=torch.float32,
    device="cpu",
)


def byte_codes(data: torch.Tensor) -> Codes:
    """The codes of a matrix of int8, uint8 or 8-bit floats."""
    if data.is_floating_point():
        return Codes(data.view(torch.uint8), floats(data.dtype))
    return Codes(data.view(torch.uint8), integers(8, signed=data.dtype == torch.int8))


def tiled(
    codes: Callable[[int, int], Codes | torch.Tensor],
    shape: tuple[int, int],
    block: tuple[int, int],
    scale: torch.Tensor,
    compute: torch.dtype,
    *,
    zero: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    divide: bool = False,
    post: float | None = None,
) -> Description:
    """Describe the usual case: rows of codes, and whole grids in row-major order."""
    rows, columns = shape
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    scales, zeros, offsets = (t if t is None else t.reshape(grid) for t in (scale, zero, offset))
    # One block of all the rows serves any of them, so it sets no step.
    shared = grid[0] == 1

    def read(start: int, stop: int) -> Affine:
        part = slice(None) if shared else slice(start // block[0], -(-stop // block[0]))
        cut = [t if t is None else t[part] for t in (zeros, offsets)]
        assert scales is not None
        return Affine(
            codes(start, stop), block, scales[part], compute, cut[0], cut[1], divide, post
        )

    return Description(rows, columns, read, step=1 if shared else block[0])
