"""compressed-tensors. Parts have the names that the library gives them in modules and in files.

All but ``dense`` share these:

- The attribute ``block``, the rows and columns that share a scale. The last blocks may be short.
- ``weight_scale``, one for each block. As ``uint8`` it holds ``e``, for ``2 ** (e - 127)`` in
  bfloat16.
- ``weight_global_scale``, an optional scalar that divides the scales.
- ``weight_zero_point``, optional, one for each block.
- ``weight_g_idx``, optional, each column's group. It means nothing while it holds a -1.

A value is ``(code - zero) * (scale / global)``, computed in the dtype of that quotient. A weight of
three dimensions is a stack of matrices. Its parts have three too, unless all matrices share them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from quantkeep.formats.checks import is_count
from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import E2M1, Affine, Codes, Description, Element, byte_codes
from quantkeep.weights.encodings import Encoded, Encoding, require_part

_POWERS_OF_TWO = torch.tensor(
    [2.0 ** (e - 127) for e in range(256)], dtype=torch.float64, device="cpu"
)
_E2M3 = torch.tensor(
    [
        sign * (8 * (e > 0) + m) / 8 * 2 ** max(e - 1, 0)
        for sign in (1.0, -1.0)
        for e in range(4)
        for m in range(8)
    ],
    dtype=torch.float32,
    device="cpu",
)
_BYTES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class _Grids:
    """The scales and zero points of a weight."""

    shape: tuple[int, int]
    block: tuple[int, int]
    scale: torch.Tensor
    divisor: torch.Tensor | None
    zero: Callable[[int, int], torch.Tensor] | None
    """Gives some rows of the grid."""
    scale_dtype: torch.dtype | None
    """What the scales are cast to before anything else."""
    groups: torch.Tensor | None
    """Each column's group, where groups are not runs of neighbours."""

    def cut(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        first, last = start // self.block[0], -(-stop // self.block[0])
        scale = self.scale[first:last]
        if scale.dtype == torch.uint8:
            scale = _POWERS_OF_TWO.to(scale.device, torch.bfloat16)[scale.int()]
        scale = scale.to(self.scale_dtype or scale.dtype)
        if self.divisor is not None:
            scale = scale / self.divisor
        return scale, self.zero(first, last) if self.zero else None

    def describe(self, codes: Callable[..., Codes | torch.Tensor]) -> Description:
        """``codes`` receives a start, a stop, and the scales and zero points between them."""

        def read(start: int, stop: int) -> Affine:
            scale, zero = self.cut(start, stop)
            found = codes(start, stop, scale, zero)
            return Affine(found, self.block, scale, scale.dtype, zero, group_index=self.groups)

        step = self.block[0] if len(self.scale) > 1 else 1
        return Description(*self.shape, read, step=step, divisor=self.divisor)


def _grids(
    encoded: Encoded, *, zero_bits: int | None = None, scale_dtype: torch.dtype | None = None
) -> _Grids:
    (rows, columns), (tall, wide) = encoded.shape, encoded.attributes["block"]
    if not (is_count(tall) and is_count(wide)):
        raise ValueError(f"the block is {[tall, wide]}")
    grid = (-(-rows // tall), -(-columns // wide))
    scale = _grid(encoded.parts["weight_scale"], "weight_scale", grid)
    wide_float = scale.is_floating_point() and (scale.itemsize > 1 or scale_dtype is not None)
    if not wide_float and scale.dtype != torch.uint8:
        raise ValueError(f"weight_scale is {scale.dtype}")
    # It keeps its own shape, since one without dimensions does not widen the scales.
    divisor = encoded.parts.get("weight_global_scale")
    if divisor is not None and (divisor.numel() != 1 or divisor.ndim > 2):
        raise ValueError(f"weight_global_scale has the shape {list(divisor.shape)}")
    zero: Callable[[int, int], torch.Tensor] | None = None
    if (points := encoded.parts.get("weight_zero_point")) is not None:
        if zero_bits is None:
            zero = partial(_rows, _grid(points, "weight_zero_point", grid))
        else:
            words = -(-grid[0] * zero_bits // 32)
            require_part(points, "weight_zero_point", (words, grid[1]), torch.int32)
            zero = partial(_packed_zeros, points, zero_bits)
    groups = _groups(encoded.parts.get("weight_g_idx"), columns, wide)
    return _Grids((rows, columns), (tall, wide), scale, divisor, zero, scale_dtype, groups)


def _groups(index: torch.Tensor | None, columns: int, size: int) -> torch.Tensor | None:
    if index is None or (require_part(index, "weight_g_idx", (columns,)) == -1).any():
        return None
    ordered = torch.arange(columns, dtype=index.dtype, device=index.device) // size
    if not index.sort().values.equal(ordered):
        raise ValueError(f"weight_g_idx does not put {size} columns in each group")
    return None if index.equal(ordered) else index


def _grid(part: torch.Tensor, role: str, grid: tuple[int, int]) -> torch.Tensor:
    return require_part(part.view(1, 1) if part.numel() == 1 else part, role, grid)


def _rows(part: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return part[start:stop]


def _bits(encoded: Encoded, most: int) -> int:
    bits = encoded.attributes["bits"]
    if type(bits) is not int or not 1 <= bits <= most:
        raise ValueError(f"codes cannot have {bits!r} bits")
    return bits


# Compressed weights.


def _packed_zeros(words: torch.Tensor, bits: int, start: int, stop: int) -> torch.Tensor:
    # Every run of ``bits`` words holds 32 whole codes.
    first = start // 32
    runs = words[first * bits : -(-stop // 32) * bits]
    return bit_stream(runs.T, bits, stop - first * 32).values()[:, start % 32 :].T.contiguous()


def packed(encoded: Encoded) -> Description:
    """``pack-quantized``: signed integers of 1 to 8 ``bits``.

    Each row of ``weight_packed``, ``int32``, is a stream of ``code + 2 ** (bits - 1)`` that starts
    at the lowest bit and runs across words. With the attribute ``packed_zero``, each *column* of
    ``weight_zero_point`` is such a stream.
    """
    bits = _bits(encoded, 8)
    grids = _grids(encoded, zero_bits=bits if encoded.attributes.get("packed_zero") else None)
    rows, columns = grids.shape
    shape = (rows, -(-columns * bits // 32))
    words = require_part(encoded.parts["weight_packed"], "weight_packed", shape, torch.int32)
    return grids.describe(lambda start, stop, *_: bit_stream(words[start:stop], bits, columns))


def unpacked(encoded: Encoded) -> Description:
    """``int-``, ``float-``, ``naive-`` and ``mxfp8-quantized``: ``weight`` holds the codes."""
    grids = _grids(encoded)
    codes = require_part(encoded.parts["weight"], "weight", grids.shape)
    if codes.dtype in _BYTES:
        return grids.describe(lambda start, stop, *_: byte_codes(codes[start:stop]))
    return grids.describe(lambda start, stop, *_: codes[start:stop])


def fp4(encoded: Encoded) -> Description:
    """``nvfp4-`` and ``mxfp4-pack-quantized``.

    ``weight_packed``, ``uint8``, holds two E2M1 codes in a byte, the earlier in the low half.
    Scales are first cast to bfloat16. There are no zero points.
    """
    grids = _grids(encoded, scale_dtype=torch.bfloat16)
    rows, columns = grids.shape
    if columns % 2 or grids.zero:
        raise ValueError("FP4 takes an even number of columns and no zero points")
    shape = (rows, columns // 2)
    data = require_part(encoded.parts["weight_packed"], "weight_packed", shape, torch.uint8)
    return grids.describe(lambda start, stop, *_: Codes(data[start:stop], E2M1, pairs="low"))


def fp6(encoded: Encoded) -> Description:
    """``mxfp6-pack-quantized``.

    Each row of ``weight_packed``, ``uint8``, is a stream of E2M3 codes that starts at the lowest
    bit. Scales are first cast to bfloat16. There are no zero points.
    """
    grids = _grids(encoded, scale_dtype=torch.bfloat16)
    rows, columns = grids.shape
    if columns % 4 or grids.zero:
        raise ValueError("FP6 takes a multiple of four columns and no zero points")
    shape = (rows, columns // 4 * 3)
    data = require_part(encoded.parts["weight_packed"], "weight_packed", shape, torch.uint8)
    return grids.describe(
        lambda start, stop, *_: Codes(bit_stream(data[start:stop], 6, columns).data, _E2M3)
    )


# Float weights.


def _nearest(values: torch.Tensor, spacing: float) -> torch.Tensor:
    """Round magnitudes to a float with two exponent bits, given its spacing below 2."""
    size = values.abs()
    step = torch.where(size < 2, spacing, torch.where(size < 4, 2 * spacing, 4 * spacing))
    return ((size / step).round() * step).to(values.dtype)


_FLOATS: dict[int, tuple[float, Callable[[torch.Tensor], torch.Tensor]]] = {
    # The library's two small floats differ in what they make of a negative zero.
    4: (6.0, lambda values: _nearest(values, 0.5) * values.sign()),
    6: (7.5, lambda values: _nearest(values, 0.125).copysign(values)),
    8: (448.0, lambda values: values.to(torch.float8_e4m3fn).to(values.dtype)),
}
_SMALL_FLOATS: dict[int, Element] = {4: "fp4", 8: "fp8"}


def fake(encoded: Encoded) -> Description:
    """A float ``weight`` that each forward rounds: ``code = round(weight / scale + zero)``.

    The attribute ``type`` is ``"int"``, for signed integers of ``bits``, or ``"float"``, for E2M1,
    E2M3 or E4M3 at 4, 6 or 8 ``bits``. Codes are clamped to that range, and ties go to even.
    """
    grids, bits, kind = _grids(encoded), _bits(encoded, 32), encoded.attributes["type"]
    weight = require_part(encoded.parts["weight"], "weight", grids.shape)
    rounded: Callable[[torch.Tensor], torch.Tensor]
    if kind == "int":
        low, high, rounded = -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1, torch.round
    elif kind == "float" and bits in _FLOATS:
        high, rounded = _FLOATS[bits]
        low = -high
    else:
        raise ValueError(f"there is no type {kind!r} of {bits} bits")
    (tall, wide), columns = grids.block, grids.shape[1]

    def spread(grid: torch.Tensor, rows: int) -> torch.Tensor:
        if len(grid) > 1 and tall > 1:
            grid = grid.repeat_interleave(tall, 0)[:rows]
        if grids.groups is not None:
            return grid[:, grids.groups.long()]
        return grid.repeat_interleave(wide, 1)[:, :columns] if grid.shape[1] > 1 else grid

    def codes(
        start: int, stop: int, scale: torch.Tensor, zero: torch.Tensor | None
    ) -> torch.Tensor:
        scaled = weight[start:stop] / spread(scale, stop - start)
        if zero is not None:
            scaled += spread(zero.to(weight.dtype), stop - start)
        return rounded(scaled.clamp_(*torch.tensor([low, high], device=scaled.device)))

    element: Element = "int" if kind == "int" else _SMALL_FLOATS.get(bits, "other")
    return replace(grids.describe(codes), element=element, bits=bits)


def dense(encoded: Encoded) -> Description:
    """A float ``weight`` that the forward uses as it is: decompressed, or with rounding off."""
    rows, columns = encoded.shape
    weight = require_part(encoded.parts["weight"], "weight", (rows, columns))
    one, block = weight.new_ones(1, 1), (max(rows, 1), max(columns, 1))
    return Description(
        rows, columns, lambda start, stop: Affine(weight[start:stop], block, one, weight.dtype)
    )


def _stacked(describe: Encoding) -> Encoding:
    def decode(encoded: Encoded) -> Description:
        if len(encoded.shape) != 3:
            return describe(encoded)
        (count, rows, columns), parts = encoded.shape, dict(encoded.parts)
        if any(part.ndim == 3 and len(part) != count for part in parts.values()):
            raise ValueError(f"the parts are not stacks of {count}")

        def matrix(index: int) -> Description:
            own = {role: part[index] if part.ndim == 3 else part for role, part in parts.items()}
            return describe(replace(encoded, parts=own, shape=(rows, columns)))

        def read(start: int, stop: int) -> Affine:
            return matrix(start // rows).read(start % rows, start % rows + stop - start)

        if (first := matrix(0)).step != 1:
            raise ValueError("a stack cannot have blocks of several rows")
        breaks = tuple(range(rows, count * rows, rows))
        return replace(first, rows=count * rows, read=read, breaks=breaks, divisor=None)

    return decode


ENCODINGS: dict[str, Encoding] = {
    "compressed_tensors.packed": _stacked(packed),
    "compressed_tensors.unpacked": _stacked(unpacked),
    "compressed_tensors.fp4": _stacked(fp4),
    "compressed_tensors.fp6": _stacked(fp6),
    "compressed_tensors.fake": _stacked(fake),
    "compressed_tensors.dense": _stacked(dense),
}
