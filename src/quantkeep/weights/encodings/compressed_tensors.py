"""compressed-tensors. Parts have the names that the library gives them in modules and in files.

All but ``dense`` share these:

- The attribute ``block``, the rows and columns that share a scale. The last blocks may be short.
- ``weight_scale``, one for each block. As ``uint8`` it holds ``e``, for ``2 ** (e - 127)`` in
  bfloat16.
- ``weight_global_scale``, an optional scalar that divides the scales.
- ``weight_zero_point``, optional, one for each block.
- ``weight_g_idx``, optional, each column's group. It means nothing while it holds a -1.

Where an encoding has a ``weight``, a pruned one has ``compressed`` and ``bitmask`` in its place.

A value is ``(code - zero) * (scale / global)``, computed in the dtype of that quotient. A weight of
three dimensions is a stack of matrices. Its parts have three too, unless all matrices share them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkeep.tensors.memory import as_integers
from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import (
    FLOATS,
    Affine,
    Codes,
    Description,
    Element,
    byte_codes,
    grid_shape,
    on_device,
    small_floats,
    unscaled,
)
from quantkeep.weights.encodings import Encoded, Encoding, block_of
from quantkeep.weights.kernels.reference import aligned

_POWERS_OF_TWO = torch.tensor(
    [2.0 ** (e - 127) for e in range(256)], dtype=torch.float64, device="cpu"
).bfloat16()
_ONES = torch.tensor([byte.bit_count() for byte in range(256)], dtype=torch.uint8, device="cpu")
_BYTES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


_Coder = Callable[..., Codes | torch.Tensor]
"""Gives the codes of a slice of rows. It also gets their scales, zero points and group index."""


def _describe(
    encoded: Encoded, coder: _Coder, zero_bits: int | None = None, cast: torch.dtype | None = None
) -> Description:
    """``zero_bits`` is the width of packed zero points. Scales are first ``cast``, if at all."""
    (rows, columns), block, roles = encoded.shape, block_of(encoded.attributes), set(encoded.parts)
    grid = grid_shape(encoded.shape, block)
    scales = _grid(encoded, "weight_scale", grid)
    if scales.dtype not in (torch.uint8, *FLOATS) and not (cast and scales.is_floating_point()):
        raise ValueError(f"weight_scale is {scales.dtype}")
    # It keeps its own shape, since one without dimensions does not widen the scales.
    divisor = encoded.parts.get("weight_global_scale")
    if divisor is not None and (divisor.numel() != 1 or divisor.ndim > 2):
        raise ValueError(f"weight_global_scale has the shape {list(divisor.shape)}")
    zeros = None
    if "weight_zero_point" in roles and zero_bits:
        words = (-(-grid[0] * zero_bits // 32), grid[1])
        zeros = encoded.part("weight_zero_point", words, torch.int32)
    elif "weight_zero_point" in roles:
        zeros = _grid(encoded, "weight_zero_point", grid)
    groups = _groups(encoded, columns, block[1]) if "weight_g_idx" in roles else None

    def read(start: int, stop: int) -> Affine:
        first, last = start // block[0], -(-stop // block[0])
        scale, zero = scales[first:last], None
        if scale.dtype == torch.uint8:
            scale = on_device(_POWERS_OF_TWO, scale.device)[scale.int()]
        scale = scale.to(cast or scale.dtype)
        if divisor is not None:
            scale = scale / divisor
        if zeros is not None:
            zero = _packed_zeros(zeros, zero_bits, first, last) if zero_bits else zeros[first:last]
        codes = coder(slice(start, stop), scale, zero, groups)
        return Affine(codes, block, scale, scale.dtype, zero, group_index=groups)

    return Description(rows, columns, read, step=block[0] if grid[0] > 1 else 1, divisor=divisor)


def _groups(encoded: Encoded, columns: int, size: int) -> torch.Tensor | None:
    if ((index := encoded.part("weight_g_idx", (columns,))) == -1).any():
        return None
    ordered = torch.arange(columns, dtype=index.dtype, device=index.device) // size
    if not index.sort().values.equal(ordered):
        raise ValueError(f"weight_g_idx does not put {size} columns in each group")
    return None if index.equal(ordered) else index


def _grid(encoded: Encoded, role: str, grid: tuple[int, int]) -> torch.Tensor:
    """One value for the whole weight may have any shape."""
    return encoded.part(role, 1).view(1, 1) if grid == (1, 1) else encoded.part(role, grid)


def _weight(encoded: Encoded) -> tuple[Callable[[slice], torch.Tensor], torch.dtype]:
    """Return what reads rows of ``weight``, and its dtype.

    Each row of ``bitmask`` is a stream of bits from the lowest. ``compressed`` has the values of
    the places where they are set, in order, and the others are zeros.
    """
    if "bitmask" not in encoded.parts:
        return (weight := encoded.part("weight", encoded.shape)).__getitem__, weight.dtype
    rows, columns = encoded.shape
    mask = encoded.part("bitmask", (rows, -(-columns // 8)), torch.uint8)
    values, ones = encoded.part("compressed").reshape(-1), on_device(_ONES, mask.device)
    runs = mask.split(max(1, (1 << 20) // mask.shape[1]))
    starts = [0, *torch.cat([ones[run.int()].sum(1) for run in runs]).cumsum(0).tolist()]
    if starts[-1] != len(values) or (columns % 8 and (mask[:, -1] >> columns % 8).any()):
        raise ValueError(f"bitmask does not have a place for each of {len(values)} values")

    def read(some: slice) -> torch.Tensor:
        places = bit_stream(mask[some], 1, columns).indices().bool()
        held = as_integers(values[starts[some.start] : starts[some.stop]])
        return held.new_zeros(places.shape).masked_scatter_(places, held).view(values.dtype)

    return read, values.dtype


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
    (rows, columns), bits = encoded.shape, encoded.choice("bits", range(1, 9))
    words = encoded.part("weight_packed", (rows, -(-columns * bits // 32)), torch.int32)
    zero_bits = bits if encoded.attributes.get("packed_zero") else None
    return _describe(encoded, lambda some, *_: bit_stream(words[some], bits, columns), zero_bits)


def unpacked(encoded: Encoded) -> Description:
    """``int-``, ``float-``, ``naive-`` and ``mxfp8-quantized``: ``weight`` holds the codes."""
    codes, dtype = _weight(encoded)
    if dtype in _BYTES:
        return _describe(encoded, lambda some, *_: byte_codes(codes(some)))
    return _describe(encoded, lambda some, *_: codes(some))


def _small_floats(bits: int, encoded: Encoded) -> Description:
    """``nvfp4-``, ``mxfp4-`` and ``mxfp6-pack-quantized``.

    Each row of ``weight_packed``, ``uint8``, is a stream of E2M1 or E2M3 codes that starts at the
    lowest bit. Scales are first cast to bfloat16. There are no zero points.
    """
    (rows, columns), table = encoded.shape, small_floats(2, bits - 3)
    if columns * bits % 8 or "weight_zero_point" in set(encoded.parts):
        raise ValueError(f"FP{bits} takes rows of whole bytes and no zero points")
    data = encoded.part("weight_packed", (rows, columns * bits // 8), torch.uint8)

    def codes(some: slice, *grids: object) -> Codes:
        return replace(bit_stream(data[some], bits, columns), table=table)

    return _describe(encoded, codes, cast=torch.bfloat16)


# Float weights.


def _nearest(values: torch.Tensor, spacing: float) -> torch.Tensor:
    """Round magnitudes to a float with two exponent bits, given its spacing below 2."""
    size = values.abs()
    step = torch.where(size < 2, spacing, torch.where(size < 4, 2 * spacing, 4 * spacing))
    return ((size / step).round() * step).to(values.dtype)


_Rounding = tuple[Element, float, Callable[[torch.Tensor], torch.Tensor]]
"""A kind of code, its largest value, and how to round to it."""
_FLOATS: dict[int, _Rounding] = {
    # The library's two small floats differ in what they make of a negative zero.
    4: ("fp4", 6.0, lambda values: _nearest(values, 0.5) * values.sign()),
    6: ("other", 7.5, lambda values: _nearest(values, 0.125).copysign(values)),
    8: ("fp8", 448.0, lambda values: values.to(torch.float8_e4m3fn).to(values.dtype)),
}


def fake(encoded: Encoded) -> Description:
    """A float ``weight`` that each forward rounds: ``code = round(weight / scale + zero)``.

    The attribute ``type`` is ``"int"``, for signed integers of ``bits``, or ``"float"``, for E2M1,
    E2M3 or E4M3 at 4, 6 or 8 ``bits``. Codes are clamped to that range, and ties go to even.
    """
    integer = encoded.choice("type", ("int", "float")) == "int"
    bits = encoded.choice("bits", range(1, 33) if integer else _FLOATS)
    weight, dtype = _weight(encoded)
    whole: _Rounding = ("int", 2.0 ** (bits - 1) - 1, torch.round)
    element, high, rounded = whole if integer else _FLOATS[bits]
    low = -high - 1 if integer else -high
    block, columns = block_of(encoded.attributes), encoded.shape[1]

    def codes(
        some: slice, scale: torch.Tensor, zero: torch.Tensor | None, groups: Any
    ) -> torch.Tensor:
        values = weight(some).contiguous()
        scaled = torch.div(*aligned(values, scale, block, groups)).reshape(-1, columns)
        if zero is not None:
            torch.Tensor.add_(*aligned(scaled, zero.to(dtype), block, groups))
        return rounded(
            scaled.clamp_(*(torch.full((), x, device=scaled.device) for x in (low, high)))
        )

    return replace(_describe(encoded, codes), element=element, bits=bits)


def dense(encoded: Encoded) -> Description:
    """A float ``weight`` that the forward uses as it is: decompressed, or with rounding off."""
    (rows, columns), (weight, dtype) = encoded.shape, _weight(encoded)
    return Description(rows, columns, lambda *span: unscaled(weight(slice(*span)), dtype))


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
    "compressed_tensors.fp4": _stacked(partial(_small_floats, 4)),
    "compressed_tensors.fp6": _stacked(partial(_small_floats, 6)),
    "compressed_tensors.fake": _stacked(fake),
    "compressed_tensors.dense": _stacked(dense),
}
