"""Finding the layout of compressed-tensors that holds a weight's codes, and packing them so."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from quantkeep.errors import UnsupportedError
from quantkeep.tensors.memory import borrow
from quantkeep.weights.bits import pack_bits
from quantkeep.weights.description import E2M1, Affine, Codes, Description, Element, integers
from quantkeep.weights.kernels.reference import evaluate
from quantkeep.weights.regroup import as_matrix, matrix_runs
from quantkeep.weights.schemes import E4M3, e2m1_codes
from quantkeep.weights.weight import Weight, float_runs

_LEAST_GROUP = 8
_UNEVEN = "its codes are not evenly spaced, nor E4M3 or E2M1"
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Runs = Callable[[bool], Iterator[Affine]]
"""Yields all of a weight's rows as ``(codes - zero) * scale``, with grids that have a row for each
row of codes. Given ``False``, the codes may have no data."""


class UnfitError(UnsupportedError):
    """Says why no layout holds a weight's codes."""


@dataclass(frozen=True)
class Layout:
    element: Element
    bits: int
    shape: tuple[int, ...]
    block: tuple[int, int]
    scale_dtype: torch.dtype
    """``uint8`` for powers of two."""
    strategy: str = ""
    divisor: float = 1
    """NVFP4's global scale."""
    symmetric: bool = True
    shift: int = 0
    """What is taken from the source's codes and zero points, to center them on zero."""
    identical: bool = True
    """Whether it is known to decode to the same bits."""
    rounds_zeros: bool = False


class Part(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    runs: Callable[[Runs], Iterator[torch.Tensor]]
    data: memoryview | None = None
    """The bytes of one that does not depend on the rows."""


class _Census(NamedTuple):
    """What one pass over a matrix finds."""

    codes: tuple[int, ...]
    """The least and the greatest, if it read them."""
    zeros: tuple[int, ...]
    fractional: bool
    constant: bool
    narrow: bool
    """Whether the scales fit the weight's own dtype."""
    powers: bool


def _census(
    runs: Runs, layout: Layout, with_codes: bool, dtype: torch.dtype, count: int
) -> list[_Census]:
    """Several matrices come as one run, and each gets a census of its own."""
    element, wide, divisor = layout.element, layout.block[1], layout.divisor
    one_group = wide >= layout.shape[1]
    narrows = layout.scale_dtype == torch.float32 and dtype.itemsize == 2
    has_powers = element != "int" and wide == 32
    # Each is a list of observations, which have a number for each matrix.
    codes, zeros, scales, whole, narrow, powers = (list[list[Any]]() for _ in range(6))

    def bounds(values: torch.Tensor) -> list[list[Any]]:
        values = values.reshape(count, -1)
        return [values.amin(1).tolist(), values.amax(1).tolist()]

    def everywhere(mask: torch.Tensor) -> list[bool]:
        return mask.reshape(count, -1).view(torch.uint8).amin(1).tolist()

    for rows in runs(with_codes):
        scale = rows.scale
        scales += bounds(scale) if one_group else []
        narrow += [everywhere(scale.to(dtype).float() == scale)] if narrows else []
        powers += [everywhere(scale.float().frexp().mantissa == 0.5)] if has_powers else []
        if rows.zero is not None:
            nearest = rows.zero.round()
            zeros += bounds(nearest.float().nan_to_num())
            whole.append(everywhere(nearest == rows.zero))
        if with_codes:
            values = rows.code_values()
            codes += bounds(values.nan_to_num())
            if not _rounded(values, element).equal(values):
                raise UnfitError(_UNEVEN)
        if element == "fp4" and not (has_powers and all(map(all, powers))):
            near = _block_scales(scale, divisor).float() / divisor
            if wide != 16 or not torch.allclose(near, scale.float(), 2**-7, 0):
                raise UnfitError("its FP4 scales are neither MXFP4's nor NVFP4's")

    def extremes(seen: list[list[Any]], at: int) -> tuple[int, ...]:
        numbers = [int(each[at]) for each in seen]
        return (min(numbers), max(numbers)) if numbers else ()

    return [
        _Census(
            extremes(codes, at),
            extremes(zeros, at),
            not all(each[at] for each in whole),
            len({each[at] for each in scales}) == 1,
            narrows and all(each[at] for each in narrow),
            has_powers and all(each[at] for each in powers),
        )
        for at in range(count)
    ]


def _rounded(values: torch.Tensor, element: Element) -> torch.Tensor:
    if element == "fp4":
        return Codes(e2m1_codes(values), E2M1).values()
    return values.round() if element == "int" else values.to(E4M3).float()


def own_runs(weight: Weight, release: Callable[[], None], with_codes: bool) -> Iterator[Affine]:
    return map(_folded, matrix_runs(weight, release, with_codes))


def with_own_codes(
    weight: Weight, source: Description, release: Callable[[], None], count: int = 1
) -> list[Layout]:
    """Lay out a linear layer's codes as they are, or raise ``UnfitError``.

    The weight may be a batch's ``whole``, with ``count`` members.
    """
    rows, columns = weight.shape[0] // count, weight.shape[1]
    matrix, tall = as_matrix(source, weight.shape), source.first.block[0]
    first = matrix.first
    if matrix.element is None or matrix.element == "other":
        raise UnfitError(_UNEVEN)
    if source.columns != columns:
        tall = 1
    elif first.block[1] == columns:  # A narrower block keeps its height, even past the last row.
        tall = min(tall, rows)
    folds = first.divide or first.post is not None or first.offset is not None
    rounds_otherwise = matrix.through not in (None, weight.dtype) or first.compute == torch.float64
    layout = Layout(
        matrix.element,
        4 if matrix.element == "fp4" else min(matrix.bits or 8, 8),
        (rows, columns),
        (tall, first.block[1]),
        first.compute,
        divisor=1 if matrix.divisor is None else matrix.divisor.item() or 1,
        identical=not (folds or rounds_otherwise),
    )
    table = first.codes.table if isinstance(first.codes, Codes) else None
    return _layouts(partial(own_runs, weight, release), layout, table, weight.dtype, count)


def requantized(weight: Weight, release: Callable[[], None]) -> tuple[Runs, Layout]:
    """Round a weight's float values to int8, with a scale for each row."""
    block, dtype = (1, weight.shape[1]), weight.dtype

    def runs(with_codes: bool) -> Iterator[Affine]:
        for values in float_runs(weight, None, release):
            largest = values.abs().amax(1, keepdim=True).float()
            scale = (largest / 127).to(dtype).clamp_(min=torch.finfo(dtype).tiny)
            yield Affine((values.float() / scale).round_().clamp_(-127, 127), block, scale, dtype)

    layout = Layout("int", 8, weight.shape, block, dtype, identical=False)
    return runs, _layouts(runs, layout, None, dtype, 1)[0]


def _folded(rows: Affine) -> Affine:
    """The format only subtracts and multiplies. ``c * s + offset`` is ``(c + offset / s) * s``."""
    scale, zero = rows.scale, rows.zero
    if rows.divide:
        scale = scale.double().reciprocal().float()
    if rows.offset is not None:
        steps = (rows.offset.float() / scale.float()).nan_to_num(0)
        zero = -steps if zero is None else zero - steps
    if rows.post is not None:
        scale = scale.float() * rows.post
    return Affine(rows.codes, rows.block, scale, rows.compute, zero)


def _layouts(
    runs: Runs, layout: Layout, table: torch.Tensor | None, dtype: torch.dtype, count: int
) -> list[Layout]:
    """This reads all the scales, and the codes too where their table does not bound them."""
    if table is None or (layout.element == "int" and len(table) > 1 << layout.bits):
        return [_settled(layout, x, dtype) for x in _census(runs, layout, True, dtype, count)]
    codes = tuple(map(int, table.nan_to_num().aminmax()))
    found = _census(runs, layout, False, dtype, count)
    return [_settled(layout, x._replace(codes=codes), dtype) for x in found]


@lru_cache(maxsize=1024)
def _settled(layout: Layout, census: _Census, dtype: torch.dtype) -> Layout:
    """Turn the source's own width, block and compute dtype into a layout that the format has."""
    element, compute, columns = layout.element, layout.scale_dtype, layout.shape[1]
    scale_dtype = dtype if census.narrow else compute
    layout = replace(
        layout, scale_dtype=scale_dtype if scale_dtype in _SCALE_DTYPES else torch.float32
    )
    if element == "int":
        layout = _with_range(layout, census)
    elif any(census.zeros) or census.fractional:
        raise UnfitError("its float codes have zero points")
    elif census.powers and columns % 32 == 0:
        return replace(layout, strategy="group", scale_dtype=torch.uint8, identical=False)
    elif element == "fp4":
        if layout.block[1] != 16 or columns % 16:
            raise UnfitError("its FP4 blocks do not fill its rows")
        return replace(layout, strategy="tensor_group", scale_dtype=E4M3, identical=False)
    return _with_strategy(layout, census.constant)


def _with_range(layout: Layout, census: _Census) -> Layout:
    """Find the least width, and a shift, that put codes and zero points in the signed range.

    Shifting both changes no difference, and a zero point that all blocks share is shifted away.
    """
    codes, zeros, rounds = census.codes, census.zeros or (0,), census.fractional
    bounds, shared = codes if rounds else codes + zeros, len(set(zeros)) == 1 and not rounds
    for bits in range(layout.bits, 9):
        half = 1 << (bits - 1)
        if shared and -half <= min(codes) - zeros[0] and max(codes) - zeros[0] < half:
            return replace(layout, bits=bits, shift=zeros[0])
        for shift in (0, half, min(bounds) + half):
            if -half <= min(bounds) - shift and max(bounds) - shift < half:
                layout = replace(layout, bits=bits, shift=shift, symmetric=False)
                return replace(layout, rounds_zeros=True, identical=False) if rounds else layout
    raise UnfitError("its codes and zero points need more than 8 bits")


def _with_strategy(layout: Layout, constant: bool) -> Layout:
    (rows, columns), (tall, wide) = layout.shape, layout.block
    if wide >= columns and constant and layout.symmetric and rows > 1:
        return replace(layout, strategy="tensor", block=(rows, columns))
    if tall > 1 and layout.symmetric:
        return replace(layout, strategy="block")
    if wide >= columns:
        return replace(layout, strategy="channel", block=(1, columns))
    # Groups must fill a row. Smaller ones that repeat their scales give the same values.
    if (size := math.gcd(wide, columns)) < min(wide, _LEAST_GROUP):
        raise UnfitError(f"its groups of {wide} do not fill its rows of {columns}")
    return replace(layout, strategy="group", block=(1, size))


@lru_cache(maxsize=1024)
def with_a_kernel(layout: Layout, is_expert: bool) -> Layout:
    """Repeat the scales of integer weights with float inputs, where servers need finer ones."""
    if layout.element != "int" or layout.strategy not in ("tensor", "channel"):
        return layout
    columns = layout.block[1]
    if is_expert and (size := math.gcd(columns, 128)) >= 32:
        return replace(layout, strategy="group", block=(1, size))
    return replace(layout, strategy="channel", block=(1, columns))


def harmonized(layouts: list[Layout]) -> list[Layout]:
    """Give layers of one width one layout, where that changes no value.

    When transformers dequantizes as it loads, it reads every layer by the config's first group.
    """
    strategies = {layout.strategy for layout in layouts}
    if any(x.scale_dtype.itemsize == 1 for x in layouts) or "block" in strategies:
        return layouts
    size = math.gcd(*(layout.block[1] for layout in layouts))
    if "group" in strategies and size >= _LEAST_GROUP:
        layouts = [replace(layout, strategy="group", block=(1, size)) for layout in layouts]
    elif strategies == {"tensor", "channel"}:
        layouts = [replace(x, strategy="channel", block=(1, x.block[1])) for x in layouts]
    if all(layout.symmetric for layout in layouts):
        return layouts
    return [replace(x, symmetric=x.strategy == "tensor") for x in layouts]


def _block_scales(scale: torch.Tensor, divisor: float) -> torch.Tensor:
    return (scale.float() * divisor).to(E4M3)


def _regrouped(grid: torch.Tensor, rows: Affine, layout: Layout) -> torch.Tensor:
    repeats = rows.block[1] // layout.block[1]
    if repeats < 2:
        return grid
    return grid.repeat_interleave(repeats, 1)[:, : layout.shape[1] // layout.block[1]]


def _scales(rows: Affine, layout: Layout) -> torch.Tensor:
    scale = _regrouped(rows.scale, rows, layout)
    if layout.scale_dtype == torch.uint8:
        # E8M0 is the exponent plus 127, and frexp gives one more than the exponent.
        return (scale.float().frexp().exponent + 126).to(torch.uint8)
    if layout.scale_dtype == E4M3:
        return _block_scales(scale, layout.divisor)
    return scale.to(layout.scale_dtype)


def _zeros(rows: Affine, layout: Layout) -> torch.Tensor:
    zero = torch.zeros_like(rows.scale) if rows.zero is None else rows.zero
    half = 1 << (layout.bits - 1)
    zero = (zero.float().round() - layout.shift).clamp_(-half, half - 1).to(torch.int8)
    return _regrouped(zero, rows, layout)


def _code_bytes(rows: Affine, layout: Layout, packed: bool) -> torch.Tensor:
    """Packed integers are stored plus ``2 ** (bits - 1)``, and others in two's complement."""
    codes, bits = rows.codes, layout.bits
    if layout.element == "fp8":
        return codes.indices() if isinstance(codes, Codes) else codes.to(E4M3).view(torch.uint8)
    if layout.element == "fp4":
        if isinstance(codes, Codes) and codes.pairs == "low":
            return codes.data
        return pack_bits(codes.indices() if isinstance(codes, Codes) else e2m1_codes(codes), 4)
    bias = (1 << (bits - 1)) * packed - layout.shift
    if not isinstance(codes, Codes):
        stored = (codes.to(torch.int16) + bias).to(torch.uint8)
    elif codes.table.equal(integers((len(codes.table) - 1).bit_length(), bias=bias)):
        if packed and bits == 4 and codes.pairs == "low":
            return codes.data
        stored = codes.indices()
    elif codes.table is integers(8, signed=True):
        stored = codes.data + bias % 256
    else:
        stored = replace(codes, table=(codes.table.to(torch.int16) + bias).to(torch.uint8)).values()
    return pack_bits(stored, bits) if packed else stored


def _words(data: torch.Tensor) -> torch.Tensor:
    short = -data.shape[1] % 4
    return pad(data, (0, short)) if short else data


@lru_cache(maxsize=1024)
def parts_of(layout: Layout, packed: bool) -> dict[str, Part]:
    """Plan a layer's tensors, by their names in the module. Integers may be ``packed`` in words."""
    (rows, columns), (tall, wide), bits = layout.shape, layout.block, layout.bits
    grid = (-(-rows // tall), -(-columns // wide))

    def codes(runs: Runs) -> Iterator[torch.Tensor]:
        for run in runs(True):
            data = _code_bytes(run, layout, packed)
            yield _words(data) if packed else data

    def grids(make: Callable[[Affine, Layout], torch.Tensor], runs: Runs) -> Iterator[torch.Tensor]:
        first = 0
        for run in runs(False):
            yield make(run, layout)[-first % tall :: tall]
            first += len(run.scale)

    def packed_zeros(runs: Runs) -> Iterator[torch.Tensor]:
        for zero in grids(_zeros, runs):
            stored = zero.T.contiguous().view(torch.uint8) + (1 << (bits - 1))
            yield _words(pack_bits(stored, bits)).reshape(-1).view(torch.int32).view(grid[1], -1).T

    scale_shape = (1,) if layout.strategy == "tensor" else grid
    parts = {"weight_scale": Part(layout.scale_dtype, scale_shape, partial(grids, _scales))}
    if layout.element == "fp4":
        parts["weight_packed"] = Part(torch.uint8, (rows, columns // 2), codes)
    elif packed:
        parts["weight_packed"] = Part(torch.int32, (rows, -(-columns * bits // 32)), codes)
        parts["weight_shape"] = constant([rows, columns], torch.int64)
    else:
        parts["weight"] = Part(torch.int8 if layout.element == "int" else E4M3, layout.shape, codes)
    if layout.strategy == "tensor_group":
        parts["weight_global_scale"] = constant([layout.divisor], torch.float32)
    if not layout.symmetric and packed:
        parts["weight_zero_point"] = Part(
            torch.int32, (-(-rows * bits // 32), grid[1]), packed_zeros
        )
    elif not layout.symmetric:
        parts["weight_zero_point"] = Part(torch.int8, grid, partial(grids, _zeros))
    return parts


def by_row(layout: Layout) -> bool:
    """Whether several such layers' parts, end to end, are those of one with all their rows."""
    return layout.block[0] == 1 and layout.shape[0] * layout.bits % 32 == 0


def constant(values: list[float], dtype: torch.dtype) -> Part:
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return Part(dtype, (len(values),), lambda runs: iter([tensor]), borrow(tensor))


def decoded(runs: Runs, layout: Layout, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yield the values that compressed-tensors will make of this layout."""
    for rows in runs(True):
        scale = _scales(rows, layout)
        if scale.dtype == torch.uint8:
            scale = (scale.float() - 127).exp2().bfloat16()
        elif scale.dtype == E4M3:
            scale = scale.float() / layout.divisor
        zero = None if layout.symmetric else _zeros(rows, layout)
        codes = rows.code_values() - layout.shift
        values = evaluate(Affine(codes, (1, layout.block[1]), scale, scale.dtype, zero))
        yield (values.bfloat16() if layout.element == "fp4" else values).to(dtype)
