"""A weight as outputs by inputs, with scales along each row, however its source arranged them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from quantkeep.weights.description import Affine, Codes, Description
from quantkeep.weights.kernels.reference import grid_of
from quantkeep.weights.weight import Weight, blame, describe, float_runs

_RUN_VALUES = 1 << 21
_RUN_ROWS = 32
"""Runs start at multiples of this, so that a column of their zero points fills whole words."""


class Rows(NamedTuple):
    """``(codes - zero) * scale``. The grids have a row for each row of codes."""

    codes: Codes | torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None

    def values(self) -> torch.Tensor:
        return self.codes.values() if isinstance(self.codes, Codes) else self.codes.float()


@dataclass(frozen=True)
class Matrix:
    shape: tuple[int, int]
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    compute: torch.dtype
    table: torch.Tensor | None
    """The value of each code, where codes are not values themselves."""
    runs: Callable[[bool], Iterator[Rows]]
    """Yields all the rows. Given ``False``, their codes may have no data."""
    refolded: bool = False
    """Whether divisors, factors or offsets were folded into the scales and zero points."""
    divisor: float | None = None


def as_matrix(weight: Weight, release: Callable[[], None]) -> Matrix:
    """Rearrange a weight of two dimensions that is not transposed, and has no group index."""
    rows, columns = weight.shape
    description = describe(weight)
    first = first_rows(description)
    tall, wide = min(first.block[0], rows), min(first.block[1], description.columns)
    if description.columns != columns:
        tall, wide = 1, math.gcd(wide, description.columns, columns)
    elif first.block[0] > rows and wide < columns:
        tall = first.block[0]

    def runs(with_codes: bool) -> Iterator[Rows]:
        with blame(weight):
            # A description may hold copies, so none is kept between passes.
            for run in _runs(describe(weight), (rows, columns), wide, with_codes):
                yield run
                release()

    return Matrix(
        (rows, columns),
        (tall, wide),
        first.compute,
        first.codes.table if isinstance(first.codes, Codes) else None,
        runs,
        first.divide
        or first.post is not None
        or first.offset is not None
        or description.through not in (None, weight.dtype),
        None if description.divisor is None else description.divisor.item(),
    )


def first_rows(description: Description) -> Affine:
    stop = min(description.step, description.rows, *filter(None, description.breaks))
    return (description.skim or description.read)(0, stop)


def _runs(
    description: Description, shape: tuple[int, int], wide: int, with_codes: bool
) -> Iterator[Rows]:
    (rows, columns), width = shape, description.columns
    unit = math.lcm(_RUN_ROWS * columns, description.step * width)
    size = max(1, _RUN_VALUES // unit) * unit
    read = description.read if with_codes else description.skim or description.read
    for first in range(0, rows * columns, size):
        count = min(size, rows * columns - first) // columns
        start, stop = first // width, min((first + size) // width, description.rows)
        cuts = sorted({start, stop, *(at for at in description.breaks if start < at < stop)})
        pieces = [_by_row(read(*span), wide) for span in itertools.pairwise(cuts)]
        codes, scale, zero = pieces[0] if len(pieces) == 1 else _joined(pieces)
        if width != columns:
            fold = partial(_folded, count=count)
            if isinstance(codes, Codes):
                codes = Codes(fold(codes.indices(), columns), codes.table)
            else:
                codes = fold(codes, columns)
            scale = fold(scale, columns // wide)
            zero = None if zero is None else fold(zero, columns // wide)
        yield Rows(codes, scale, zero)


def _folded(tensor: torch.Tensor, width: int, count: int) -> torch.Tensor:
    return tensor.reshape(-1)[: count * width].view(count, width)


def _by_row(affine: Affine, wide: int) -> Rows:
    (rows, columns), (tall, source_wide) = affine.codes.shape, affine.block
    groups, repeats = -(-columns // wide), min(source_wide, columns) // wide

    def spread(item: torch.Tensor | Affine) -> torch.Tensor:
        grid = grid_of(item, affine.compute)
        if len(grid) > 1 and tall > 1:
            grid = grid.repeat_interleave(tall, 0)[:rows]
        if repeats > 1:
            grid = grid.repeat_interleave(repeats, 1)[:, :groups]
        return grid.expand(rows, groups)

    scale, zero = spread(affine.scale), None if affine.zero is None else spread(affine.zero)
    if affine.divide:
        scale = scale.double().reciprocal().float()
    if affine.offset is not None:
        steps = (spread(affine.offset).float() / scale.float()).nan_to_num(0)
        zero = -steps if zero is None else zero - steps
    if affine.post is not None:
        scale = scale.float() * affine.post
    return Rows(affine.codes, scale, zero)


def _joined(pieces: list[Rows]) -> Rows:
    first = pieces[0].codes
    data = torch.cat([c.indices() if isinstance(c, Codes) else c for c, _, _ in pieces])
    zeros = [zero for _, _, zero in pieces if zero is not None]
    return Rows(
        Codes(data, first.table) if isinstance(first, Codes) else data,
        torch.cat([scale for _, scale, _ in pieces]),
        torch.cat(zeros) if zeros else None,
    )


def requantized(weight: Weight, release: Callable[[], None]) -> Matrix:
    """Round a weight's float values to int8, with a scale for each row."""
    rows, columns = weight.shape

    def runs(with_codes: bool) -> Iterator[Rows]:
        for values in float_runs(weight, None, release):
            largest = values.abs().amax(1, keepdim=True).float()
            scale = (largest / 127).to(weight.dtype).clamp_(min=torch.finfo(weight.dtype).tiny)
            yield Rows((values.float() / scale).round_().clamp_(-127, 127), scale, None)

    return Matrix((rows, columns), (1, columns), weight.dtype, None, runs, refolded=True)
