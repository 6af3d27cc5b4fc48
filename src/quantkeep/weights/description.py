"""The neutral description of a quantized weight.

    value = ((codes - zero) * scale + offset) * post

Operands are cast to the compute dtype and every step rounds to it, which is what makes a result
equal a library's own, bit for bit. One last cast gives the weight's dtype.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

Element = Literal["int", "fp8", "fp4", "other"]
"""What codes stand for: integers, E4M3, E2M1, or any other table, such as NF4's."""

_copies = WeakIdKeyDictionary()


def on_device(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a constant to each device once. Every copy makes the host wait for the device."""
    if table.device == device:
        return table
    copies = _copies.setdefault(table, {})
    if device not in copies:
        with torch.inference_mode(False):
            copies[device] = table.to(device)
    return copies[device]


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
        table = on_device(self.table, indices.device)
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
    reordered: Callable[[int, int], Affine] | None = None
    """A ``read`` for writers, where the library's order of products hides a usual kind of code."""
    element: Element | None = None
    """A decoder states this only where its codes have no table, and are not integers."""
    bits: int | None = None
    """A decoder states the codes' width only where they have no table, or use a part of it."""
    joins: bool = True
    """False where these parts could not be laid end to end with their like: see ``batches``."""

    @cached_property
    def first(self) -> Affine:
        """The cheapest read. All others have its table, its kinds of grid and its compute dtype."""
        stop = min(self.step, self.rows, *filter(None, self.breaks))
        return (self.skim or self.read)(0, stop)


FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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


@cache
def small_floats(exponent_bits: int, mantissa_bits: int) -> torch.Tensor:
    """The table of FP4 or FP6: sign, exponent and mantissa, with subnormals but no infinity or NaN.

    The OCP Microscaling Formats specification defines them.
    """
    steps, bias = 1 << mantissa_bits, (1 << (exponent_bits - 1)) - 1
    sizes = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float32, device="cpu")


E2M1 = small_floats(2, 1)


def unscaled(values: torch.Tensor, compute: torch.dtype) -> Affine:
    """Rows that need no more arithmetic."""
    block = max(len(values), 1), max(values.shape[1], 1)
    return Affine(values, block, values.new_ones(1, 1, dtype=compute), compute)


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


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
    divide: bool = False,
) -> Description:
    """Describe the usual case: rows of codes, and whole grids in row-major order."""
    grid = grid_shape(shape, block)
    scales, zeros = scale.reshape(grid), None if zero is None else zero.reshape(grid)
    # One block of all the rows serves any of them, so it sets no step.
    shared = grid[0] == 1

    def read(start: int, stop: int) -> Affine:
        part = slice(None) if shared else slice(start // block[0], -(-stop // block[0]))
        cut = None if zeros is None else zeros[part]
        return Affine(codes(start, stop), block, scales[part], compute, cut, divide=divide)

    return Description(*shape, read, step=1 if shared else block[0])
