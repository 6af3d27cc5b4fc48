"""Putting a weight's codes into the form that a weight-only runtime reads.

Such runtimes differ in little but their widths, their group sizes and how they place a group's
levels. A ``Form`` says that, and ``fitted`` gives a matrix in it, for a writer to pack.

Mirroring a group reverses its codes and negates its scale, which changes no value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import torch

from quantkeep.weights import schemes
from quantkeep.weights.description import E2M1, Affine, Codes, Element, floats, integers
from quantkeep.weights.regroup import as_matrix, matrix_runs
from quantkeep.weights.schemes import E4M3, Scheme
from quantkeep.weights.weight import Weight, describe, float_runs

E8M0 = torch.float8_e8m0fnu
_ROUNDED_VALUES = 1 << 19


@dataclass(frozen=True)
class Form:
    name: str
    kind: Literal["symmetric", "zero", "offset", "table"]
    """With unsigned codes ``u``: ``(u - 2 ** (bits - 1)) * scale``, ``(u - zero) * scale``,
    ``u * scale + offset``, or ``table[u] * scale``."""
    bits: int
    group: int
    dtype: torch.dtype
    """Of the scales and offsets. E4M3 scales have one more factor for the whole matrix."""
    table: torch.Tensor | None = field(default=None, compare=False)
    post: float | None = None
    """A factor that the runtime applies to every value."""
    scattered: bool = False
    """Whether it holds each column's group, as activation order needs."""
    adds_offset: bool = False
    """Whether the runtime computes symmetric codes too as ``u * scale + offset``."""


MXFP4 = Form("mxfp4", "table", 4, 32, E8M0, E2M1)
NVFP4 = Form("nvfp4", "table", 4, 16, E4M3, E2M1)
MXFP8 = Form("mxfp8", "table", 8, 32, E8M0, floats(E4M3))


class Matrix(NamedTuple):
    """A weight's own rows, and what is true of all of them."""

    runs: Callable[[bool], Iterator[Affine]]
    """Given ``False``, the codes may have no data."""
    columns: int
    wide: int
    """The neighbours that share a scale."""
    element: Element
    bits: int
    table: torch.Tensor | None
    bounds: tuple[int, int] | None
    """The least and the greatest code, if all are integers."""
    compute: torch.dtype
    scattered: bool = False
    divisor: float = 1.0
    """What NVFP4's block scales were divided by."""
    rounds_once: bool = False
    """Whether each value is a code times a scale, rounded only to the weight's dtype."""

    def takes_groups_of(self, size: int) -> bool:
        if self.scattered:
            return size == self.wide
        return self.columns % size == 0 and (self.wide >= self.columns or self.wide % size == 0)


def matrix_of(weight: Weight, release: Callable[[], None]) -> Matrix:
    """This reads the codes only where their table does not bound them."""
    found = as_matrix(describe(weight), weight.shape)
    first, runs = found.first, partial(matrix_runs, weight, release)
    table = first.codes.table if isinstance(first.codes, Codes) else None
    bounds = None
    if found.element == "int" and table is not None and len(table) <= 1 << (found.bits or 8):
        bounds = int(table.min()), int(table.max())
    elif found.element == "int":
        bounds = _bounds(runs)
    folds = first.divide or first.post is not None or first.offset is not None
    folds |= first.zero is not None and not first.zero.float().frac().eq(0).all()
    dtypes = {first.compute, found.through or weight.dtype}
    return Matrix(
        runs,
        found.columns,
        first.block[1],
        found.element or "other",
        found.bits or 8,
        table,
        bounds,
        first.compute,
        first.group_index is not None,
        1.0 if found.divisor is None else found.divisor.item() or 1.0,
        not folds and dtypes <= {weight.dtype, torch.float32},
    )


def _bounds(runs: Callable[[bool], Iterator[Affine]]) -> tuple[int, int] | None:
    ends: list[float] = []
    for rows in runs(True):
        codes = rows.codes
        if isinstance(codes, Codes) and codes.table is integers(8, signed=True):
            codes = codes.data.view(torch.int8)
        elif not (codes := rows.code_values()).equal(codes.round()):
            return None
        ends += (end.item() for end in codes.aminmax())
    return (int(min(ends)), int(max(ends))) if max(map(abs, ends)) <= 256 else None


def rounded(
    weight: Weight, scheme: Scheme, dtype: torch.dtype, release: Callable[[], None]
) -> Matrix:
    """Quantize a weight's float values afresh, with scales of this dtype."""
    columns = weight.shape[1]

    def runs(with_codes: bool) -> Iterator[Affine]:
        for run in float_runs(weight, None, release):
            for values in run.split(max(1, _ROUNDED_VALUES // columns)):
                groups = schemes.in_groups(values, scheme.group_size)
                low, high = schemes.ranges(groups, scheme.symmetric)
                grids = schemes.grids_for(scheme, low, high, dtype, groups=groups)
                codes = schemes.encode(scheme, groups, grids).flatten(1)
                yield schemes.affine_of(scheme, Codes(codes, scheme.table), grids)

    table, wide = scheme.table, scheme.group_size or columns
    bounds = (int(table.min()), int(table.max())) if table.equal(table.round()) else None
    element: Element = "int" if bounds else "other"
    return Matrix(runs, columns, wide, element, scheme.bits, table, bounds, dtype)


class _Placed(NamedTuple):
    """Some rows' grids in a form. A code ``c`` becomes ``add + c``, or mirrored ``add - c``."""

    scale: torch.Tensor
    rounds: str | None
    """What had to be rounded."""
    add: torch.Tensor | int = 0
    mirrored: torch.Tensor | None = None
    zero: torch.Tensor | None = None
    offset: torch.Tensor | None = None


def roundings(matrix: Matrix, form: Form) -> set[str] | None:
    """Say which grids the form would round, or return ``None`` if it cannot hold the codes."""
    if not matrix.takes_groups_of(form.group) or (matrix.scattered and not form.scattered):
        return None
    if not (has_table(matrix, form.table) if form.table is not None else matrix.bounds):
        return None
    found = set()
    for rows in matrix.runs(False):
        if (placed := _place(rows, matrix, form)) is None:
            return None
        found |= {placed.rounds} if placed.rounds else set()
    return found


def is_identical(matrix: Matrix, form: Form) -> bool:
    """Whether a form that rounds no grid is known to decode to the source's own bits."""
    same_table = form.table is None or matrix.table is None or matrix.table.equal(form.table)
    if form.table is not None and matrix.element == "other":
        same_table = same_table and matrix.compute == torch.float32
    # A product with a 16-bit scale is exact in float32, and one with a wider scale rounds.
    rounds_sum = form.dtype == torch.float32 and (form.kind == "offset" or form.adds_offset)
    rounds_again = rounds_sum or form.dtype == E4M3 or form.post is not None
    return matrix.rounds_once and same_table and not rounds_again


def has_table(matrix: Matrix, table: torch.Tensor) -> bool:
    if matrix.element != "other" or matrix.table is None:
        return table is {"fp4": E2M1, "fp8": floats(E4M3)}.get(matrix.element)
    # Some libraries keep NF4's levels in 16 bits.
    return len(matrix.table) == len(table) == 16 and matrix.table.allclose(table, 2**-8, 0)


def _post(matrix: Matrix, form: Form) -> float | None:
    return 1 / matrix.divisor if form.dtype == E4M3 else form.post


def _place(rows: Affine, matrix: Matrix, form: Form) -> _Placed | None:
    exact = rows.scale
    if rows.divide or rows.post != _post(matrix, form):
        exact = exact.double().reciprocal() if rows.divide else exact.double()
        exact = exact * (rows.post or 1) / (_post(matrix, form) or 1)
    scale, held = _stored(exact, form.dtype)
    if not scale.isfinite().all():
        return None
    rounds = None if held.all() else "scales"
    if form.kind == "table":
        is_bare = all(grid is None or not grid.any() for grid in (rows.zero, rows.offset))
        return (
            _Placed(scale, rounds)
            if is_bare and not (rounds and form.dtype.itemsize == 1)
            else None
        )
    assert matrix.bounds is not None
    place = {"symmetric": _symmetric, "zero": _with_zero, "offset": _with_offset}[form.kind]
    placed = place(_Placed(scale, rounds), rows, exact, form, *matrix.bounds)
    return None if placed and matrix.scattered and not isinstance(placed.add, int) else placed


def _stored(exact: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a grid as the form holds it, in float32, and where that is as good as the source's."""
    stored = exact.to(dtype).float()
    if dtype == E4M3:  # The source may have rounded its product with the global scale.
        return stored, stored.isclose(exact.float(), 2**-7, 0) & (stored >= 0)
    return stored, stored.isfinite() if dtype == torch.float32 else stored == exact


def _steps(rows: Affine, scale: torch.Tensor, middle: int) -> torch.Tensor | None:
    """The code whose value is zero. In a group of zeros any is, so that takes the ``middle``."""
    if rows.offset is None:
        return None if rows.zero is None else rows.zero.float()
    offset = rows.offset.double()
    steps = (0 if rows.zero is None else rows.zero.double()) - offset / scale
    return steps.masked_fill_((scale == 0) & (offset == 0), middle)


def _symmetric(
    placed: _Placed, rows: Affine, exact: torch.Tensor, form: Form, low: int, high: int
) -> _Placed | None:
    half = 1 << (form.bits - 1)
    if (zero := _steps(rows, exact, (low + high + 1) // 2)) is None:
        if -half <= low and high < half:
            return placed._replace(add=half)
        zero = torch.zeros_like(placed.scale)
    mirrored = high - zero >= half
    least = torch.where(mirrored, zero - high, low - zero)
    if not (zero.equal(zero.round()) and least.min() >= -half and least.max() + high - low < half):
        return None
    add = torch.where(mirrored, half + zero, half - zero)
    return _mirroring(placed._replace(add=add), mirrored)


def _with_zero(
    placed: _Placed, rows: Affine, exact: torch.Tensor, form: Form, low: int, high: int
) -> _Placed | None:
    top = (1 << form.bits) - 1
    if high - low > top:
        return None
    add = min(max((top + 1) // 2, -low), top - high)
    zero = _steps(rows, exact, (low + high + 1) // 2)
    zero = add + (torch.zeros_like(placed.scale) if zero is None else zero)
    nearest = zero.round().clamp_(0, top)
    if not (zero - nearest).abs().max() <= 0.5:  # All of such a group would move.
        return None
    rounds = placed.rounds if nearest.equal(zero) else "zero points"
    return placed._replace(rounds=rounds, add=add, zero=nearest.float())


def _with_offset(
    placed: _Placed, rows: Affine, exact: torch.Tensor, form: Form, low: int, high: int
) -> _Placed | None:
    top, step = (1 << form.bits) - 1, exact.double()
    if high - low > top:
        return None
    bottom = step * (low if rows.zero is None else low - rows.zero.double())
    bottom = bottom if rows.offset is None else bottom + rows.offset
    offset, held = _stored(bottom, form.dtype)
    placed = placed._replace(add=-low, offset=offset)
    if not held.all():
        upper, upper_held = _stored(bottom + top * step, form.dtype)
        mirrored = upper_held & ~held
        rounds = placed.rounds or (None if (held | mirrored).all() else "offsets")
        add, offset = torch.where(mirrored, top + low, -low), upper.where(mirrored, offset)
        placed = _mirroring(placed._replace(rounds=rounds, add=add, offset=offset), mirrored)
    return placed if offset.isfinite().all() else None


def _mirroring(placed: _Placed, mirrored: torch.Tensor) -> _Placed:
    if not mirrored.any():
        return placed
    return placed._replace(scale=placed.scale.where(~mirrored, -placed.scale), mirrored=mirrored)


def fitted(matrix: Matrix, form: Form, with_codes: bool = True) -> Iterator[Affine]:
    """Yield the rows as the runtime will compute them, with one unsigned code in each byte.

    The grids are float32, and hold only values of the form's dtype.
    """
    table, half = form.table, (1 << (form.bits - 1)) * (form.kind == "symmetric")
    if table is None:
        table = integers(form.bits, bias=0 if form.adds_offset else half)
    repeats, groups = min(matrix.wide, matrix.columns) // form.group, matrix.columns // form.group

    def spread(grid: torch.Tensor) -> torch.Tensor:
        return grid.repeat_interleave(repeats, 1)[:, :groups] if repeats > 1 else grid

    for rows in matrix.runs(with_codes):
        placed = _place(rows, matrix, form)
        assert placed is not None
        codes = torch.empty(rows.codes.shape, dtype=torch.uint8, device="meta")
        if with_codes and form.table is not None:
            codes = _table_codes(rows, form)
        elif with_codes:
            codes = _moved(rows, placed, spread)
        if half and form.adds_offset:
            placed = placed._replace(offset=placed.scale * -half)
        zero, offset = (None if x is None else spread(x) for x in (placed.zero, placed.offset))
        yield Affine(
            Codes(codes, table),
            (1, form.group),
            spread(placed.scale),
            torch.float32,
            zero,
            offset,
            post=_post(matrix, form),
            group_index=rows.group_index,
        )


def _table_codes(rows: Affine, form: Form) -> torch.Tensor:
    if isinstance(rows.codes, Codes):
        return _indices(rows.codes)
    is_fp4 = form.table is E2M1
    return schemes.e2m1_codes(rows.codes) if is_fp4 else rows.codes.to(E4M3).view(torch.uint8)


def _indices(codes: Codes) -> torch.Tensor:
    if codes.pairs != "low":
        return codes.indices()
    # As a 16-bit number, a pair comes apart with one shift, and no strided access.
    pairs = codes.data.to(torch.int16, memory_format=torch.contiguous_format)
    return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)


def _moved(
    rows: Affine, placed: _Placed, spread: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Bytes wrap around, so sums need no wider type."""
    codes, first = rows.codes, 0
    if not isinstance(codes, Codes):
        data = codes.to(torch.int16).to(torch.uint8)
    elif (codes.table.to(torch.int16).diff() % 256 == 1).all():
        data, first = _indices(codes), int(codes.table[0])
    else:
        data = replace(codes, table=codes.table.to(torch.int16).to(torch.uint8)).values()
    if isinstance(placed.add, int):
        return data + shift if (shift := (placed.add + first) % 256) else data
    add = spread(placed.add).to(torch.int16)[..., None]
    groups = data.reshape(len(data), add.shape[1], -1)
    if placed.mirrored is not None:
        sign = 1 - 2 * spread(placed.mirrored).to(torch.int16)[..., None]
        groups, first = groups * sign.to(torch.uint8), sign * first  # type: ignore[assignment]
    return (groups + (add + first).to(torch.uint8)).flatten(1)
