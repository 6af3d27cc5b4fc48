"""A weight as outputs by inputs, with scales along each row, however its source arranged them.

A decoder describes the matrix that its packing has, which may be the flattened weight in rows of
one group, with breaks between slabs. Writers need the weight's own rows.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from quantkeep.errors import UnsupportedError
from quantkeep.weights.description import E2M1, Affine, Codes, Description, Element, floats
from quantkeep.weights.weight import Weight, blame, describe

_RUN_VALUES = 1 << 21
_RUN_ROWS = 32
"""Runs start at multiples of this, so that a column of their zero points fills whole words."""
_GRIDS = ("scale", "zero", "offset")


def as_matrix(description: Description, shape: tuple[int, ...]) -> Description:
    """Describe the same values in the same order, as a matrix of this shape.

    It has no breaks, and states its ``element`` and ``bits``. Each grid is in the compute dtype,
    with a row for each row of codes. No number changes: offsets, divisors and the group index stay
    as they are, for the writer to keep or to fold.
    """
    if description.reordered:
        description = replace(description, read=description.reordered, reordered=None)
    (rows, columns), width = shape, description.columns
    first = description.first
    wide = min(first.block[1], width)
    if width != columns:
        if first.group_index is not None:
            raise UnsupportedError(f"Scattered groups cannot be cut into rows of {columns}.")
        wide = math.gcd(wide, width, columns)  # No group may straddle a row of either matrix.

    def regrouped(read: Callable[[int, int], Affine], start: int, stop: int) -> Affine:
        low, high = start * columns // width, -(-stop * columns // width)
        cuts = sorted({low, high, *(at for at in description.breaks if low < at < high)})
        pieces = [_by_row(read(*span), wide) for span in itertools.pairwise(cuts)]
        if len(pieces) == 1 and width == columns:
            return pieces[0]
        return _joined(pieces, stop - start, columns)

    table = first.codes.table if isinstance(first.codes, Codes) else None
    return replace(
        description,
        rows=rows,
        columns=columns,
        read=partial(regrouped, description.read),
        skim=description.skim and partial(regrouped, description.skim),
        step=math.lcm(columns, description.step * width) // columns,
        breaks=(),
        element=description.element or _element(table),
        bits=description.bits or (8 if table is None else (len(table) - 1).bit_length()),
    )


def matrix_runs(weight: Weight, release: Callable[[], None], with_codes: bool) -> Iterator[Affine]:
    """Yield all the rows of a weight of two dimensions, as ``as_matrix`` gives them.

    A description may hold copies, so each pass makes its own, and a plan need keep none.
    """
    with blame(weight):
        matrix = as_matrix(describe(weight), weight.shape)
        read = matrix.read if with_codes else matrix.skim or matrix.read
        unit = math.lcm(_RUN_ROWS, matrix.step)
        count = max(1, _RUN_VALUES // (unit * matrix.columns)) * unit
        for start in range(0, matrix.rows, count):
            yield read(start, min(start + count, matrix.rows))
            release()


def _element(table: torch.Tensor | None) -> Element:
    if table is None or table.equal(table.round()):
        return "int"
    if table.equal(E2M1.to(table.device)):
        return "fp4"
    return "fp8" if table is floats(torch.float8_e4m3fn) else "other"


def _by_row(affine: Affine, wide: int) -> Affine:
    (rows, columns), (tall, source_wide) = affine.codes.shape, affine.block
    groups, repeats = -(-columns // wide), min(source_wide, columns) // wide

    def spread(grid: torch.Tensor) -> torch.Tensor:
        grid = grid.to(affine.compute)
        if len(grid) > 1 and tall > 1:
            grid = grid.repeat_interleave(tall, 0)[:rows]
        if repeats > 1:
            grid = grid.repeat_interleave(repeats, 1)[:, :groups]
        return grid.expand(rows, groups)

    zero, offset = (None if item is None else spread(item) for item in (affine.zero, affine.offset))
    return replace(affine, block=(1, wide), scale=spread(affine.scale), zero=zero, offset=offset)


def _joined(pieces: list[Affine], rows: int, columns: int) -> Affine:
    """Lay the pieces end to end, and cut new rows from them. What is left over is padding."""

    def recut(tensors: list[torch.Tensor], width: int) -> torch.Tensor:
        whole = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        return whole.reshape(-1)[: rows * width].view(rows, width)

    first = pieces[0]
    data = [p.codes.indices() if isinstance(p.codes, Codes) else p.codes for p in pieces]
    codes, groups = recut(data, columns), -(-columns // first.block[1])
    scale, zero, offset = ([getattr(piece, name) for piece in pieces] for name in _GRIDS)
    return replace(
        first,
        codes=Codes(codes, first.codes.table) if isinstance(first.codes, Codes) else codes,
        scale=recut(scale, groups),
        zero=None if first.zero is None else recut(zero, groups),
        offset=None if first.offset is None else recut(offset, groups),
    )
