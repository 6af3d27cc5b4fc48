"""optimum-quanto's weights, frozen or not. Every step rounds to the scale's dtype."""

import math
from collections.abc import Sequence

import torch

from quantkeep.formats.quanto import BITS, BYTES
from quantkeep.tensors import int4_layout
from quantkeep.tensors.memory import DTYPE_BY_CODE
from quantkeep.weights.description import (
    FLOATS,
    Affine,
    Codes,
    Description,
    byte_codes,
    integers,
    tiled,
)
from quantkeep.weights.encodings import Encoded, whole_blocks

_BYTE_TYPES = {qtype.removeprefix("q"): DTYPE_BY_CODE[code] for qtype, code in BYTES.items()}


def qbytes(encoded: Encoded) -> Description:
    """``_data * _scale``.

    ``weight._data`` is int8 or an 8-bit float in the weight's shape. ``weight._scale`` is one
    value, or varies along the first or the last dimension alone.
    """
    data = encoded.part("weight._data", encoded.shape, *_BYTE_TYPES.values())
    scale = encoded.part("weight._scale")
    (block, grid), shape = _grid(scale, data.shape), (len(data), math.prod(data.shape[1:]))
    return tiled(
        lambda a, b: byte_codes(data[a:b].reshape(b - a, -1)), shape, block, grid, scale.dtype
    )


def qbits(encoded: Encoded) -> Description:
    """``code * _scale - _shift``, or ``(code - _shift) * _scale`` if the shift is an integer.

    The codes are the weight's in order, with one group to a row, or else in its own shape. Their
    rows are cut into ``8 / bits`` slabs, of which the last may be short. ``weight._data._data``
    holds one code of each slab in a byte, the first slab's in the low bits. ``weight._scale`` and
    ``weight._shift`` vary along the first or the last dimension of the codes.
    """
    bits, data = encoded.choice("bits", BITS.values()), encoded.part("weight._data._data")
    scale = encoded.part("weight._scale")
    shift = encoded.part("weight._shift", scale.shape)
    columns = math.prod(data.shape[1:])
    rows, rest = divmod(math.prod(encoded.shape), columns)
    slab = -(-rows * bits // 8)
    if rest or len(data) != slab or data.dtype != torch.uint8:
        raise ValueError(f"_data does not hold {math.prod(encoded.shape)} codes of {bits} bits")
    (block, scales), (_, shifts) = (_grid(t, (rows, *data.shape[1:])) for t in (scale, shift))

    def read(start: int, stop: int) -> Affine:
        field, first = divmod(start, slab)
        packed = data[first : first + stop - start].reshape(-1, columns)
        codes = Codes(packed, integers(bits), shift=field * bits)
        some = slice(start, stop) if len(scales) > 1 else slice(None)
        if shift.is_floating_point():
            return Affine(codes, block, scales[some], scale.dtype, offset=-shifts[some])
        return Affine(codes, block, scales[some], scale.dtype, zero=shifts[some])

    return Description(rows, columns, read, breaks=tuple(range(slab, rows, slab)))


def tinygemm(encoded: Encoded) -> Description:
    """``code * scale - (8 * scale - midpoint)``.

    ``weight._data`` is ``[N, K / 2]`` bytes in the ``int4_layout`` that ``block_rows`` and
    ``halves`` give. ``weight._scale_shift`` is ``[K / group_size, N, 2]``, with the midpoint, the
    value of code 8, second.
    """
    (rows, columns), group = encoded.shape, encoded.attributes["group_size"]
    layout = int4_layout.recorded(encoded.attributes["block_rows"], encoded.attributes["halves"])
    _, groups = whole_blocks(encoded.shape, (1, group))
    data = encoded.part("weight._data", rows * columns // 2, torch.uint8).view(rows, columns // 2)
    pairs = encoded.part("weight._scale_shift", (groups, rows, 2))

    def read(start: int, stop: int) -> Affine:
        codes = Codes(int4_layout.unpack(data[start:stop], layout), integers(4))
        scale, midpoint = pairs[:, start:stop].permute(2, 1, 0)
        return Affine(codes, (1, group), scale, pairs.dtype, offset=-(8 * scale - midpoint))

    return Description(rows, columns, read, step=layout.block)


def fake_absmax(encoded: Encoded) -> Description:
    """The float ``weight``, rounded to the 8-bit ``code_type``.

    Each row is scaled so that its largest magnitude becomes the type's largest value.
    """
    weight = encoded.part("weight", encoded.shape, *FLOATS)
    dtype = _BYTE_TYPES[encoded.choice("code_type", _BYTE_TYPES)]
    columns = math.prod(weight.shape[1:])
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)

    def read(start: int, stop: int) -> Affine:
        values = weight[start:stop].reshape(-1, columns)
        scale = values.abs().amax(1, keepdim=True) / limits.max
        steps = values / scale if dtype.is_floating_point else (values / scale).round_()
        codes = byte_codes(steps.clamp_(limits.min, limits.max).to(dtype))
        return Affine(codes, (1, columns), scale, weight.dtype)

    return Description(len(weight), columns, read)


def fake_minmax(encoded: Encoded) -> Description:
    """The float ``weight``, rounded to ``2 ** bits`` levels from each group's minimum to maximum.

    A ``group_size`` of null makes each row a group. With ``midpoint``, the shift goes through the
    form that ``tinygemm`` stores, which rounds it twice more.
    """
    weight = encoded.part("weight", encoded.shape, *FLOATS)
    bits = encoded.choice("bits", BITS.values())
    columns, grouped = math.prod(weight.shape[1:]), encoded.attributes["group_size"]
    group, top = columns if grouped is None else grouped, (1 << bits) - 1
    # quanto takes the range of a weight that is all one group over every dimension but the last.
    single = whole_blocks((len(weight), columns), (1, group)) == [1, 1]
    width, across = (grouped or weight.shape[-1], 0) if single else (group, 1)
    midpoint = encoded.attributes["midpoint"]

    def read(start: int, stop: int) -> Affine:
        values = weight[start:stop].reshape(-1, width)
        least = values.amin(across, keepdim=True)
        scale, shift = (values.amax(across, keepdim=True) - least) / top, -least
        steps = ((values + shift) / scale).round_().clamp_(0, top).to(torch.uint8)
        if midpoint:
            shift = 8 * scale - (8 * scale - shift)
        if single:
            scale, shift = scale.expand_as(values), shift.expand_as(values)
        steps, scale, offset = (t.reshape(stop - start, -1) for t in (steps, scale, -shift))
        block = (1, 1 if single else group)
        return Affine(Codes(steps, integers(bits)), block, scale, weight.dtype, offset=offset)

    return Description(len(weight), columns, read)


def _grid(values: torch.Tensor, shape: Sequence[int]) -> tuple[tuple[int, int], torch.Tensor]:
    """The block and the grid of values that broadcast over codes of this shape."""
    rows, columns, ones = shape[0], math.prod(shape[1:]), (1,) * (len(shape) - 1)
    if values.shape == (rows, *ones):
        return (1, columns), values.reshape(rows, 1)
    if values.numel() == 1:
        return (rows, columns), values.reshape(1, 1)
    if values.shape == (*ones, shape[-1]):
        return (rows, 1), values.expand(1, *shape[1:]).reshape(1, columns)
    raise ValueError(f"scales of {list(values.shape)} do not fit codes of {list(shape)}")


ENCODINGS = {
    "quanto.bytes": qbytes,
    "quanto.bits": qbits,
    "quanto.tinygemm": tinygemm,
    "quanto.fake_absmax": fake_absmax,
    "quanto.fake_minmax": fake_minmax,
}
