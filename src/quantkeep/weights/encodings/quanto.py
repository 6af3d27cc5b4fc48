"""optimum-quanto's weights, frozen or not. Every step rounds to the scale's dtype."""

import math
from collections.abc import Callable, Sequence

import torch

from quantkeep.formats.checks import is_count
from quantkeep.tensors import int4_layout
from quantkeep.weights.description import Affine, Codes, Description, byte_codes, integers
from quantkeep.weights.encodings import Encoded

_BYTE_TYPES = {
    "int8": torch.int8,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e4m3fnuz": torch.float8_e4m3fnuz,
    "float8_e5m2": torch.float8_e5m2,
}


def qbytes(encoded: Encoded) -> Description:
    """``_data * _scale``.

    ``weight._data`` is int8 or an 8-bit float in the weight's shape. ``weight._scale`` is one
    value, or varies along the first or the last dimension alone.
    """
    data, scale = encoded.parts["weight._data"], encoded.parts["weight._scale"]
    if data.shape != tuple(encoded.shape) or data.dtype not in _BYTE_TYPES.values():
        raise ValueError(f"_data is {data.dtype} of the shape {list(data.shape)}")
    block, scales = _grid(scale, data.shape)

    def read(start: int, stop: int) -> Affine:
        codes = byte_codes(data[start:stop].reshape(stop - start, -1))
        return Affine(codes, block, scales(start, stop), scale.dtype)

    return Description(len(data), math.prod(data.shape[1:]), read)


def qbits(encoded: Encoded) -> Description:
    """``code * _scale - _shift``, or ``(code - _shift) * _scale`` if the shift is an integer.

    The codes are the weight's in order, with one group to a row, or else in its own shape. Their
    rows are cut into ``8 / bits`` slabs, of which the last may be short. ``weight._data._data``
    holds one code of each slab in a byte, the first slab's in the low bits. ``weight._scale`` and
    ``weight._shift`` vary along the first or the last dimension of the codes.
    """
    bits, data = _bits(encoded), encoded.parts["weight._data._data"]
    scale, shift = encoded.parts["weight._scale"], encoded.parts["weight._shift"]
    columns = math.prod(data.shape[1:])
    rows, rest = divmod(math.prod(encoded.shape), columns)
    slab = -(-rows * bits // 8)
    if rest or len(data) != slab or data.dtype != torch.uint8:
        raise ValueError(f"_data does not hold {math.prod(encoded.shape)} codes of {bits} bits")
    if scale.shape != shift.shape:
        raise ValueError("_scale and _shift differ in shape")
    block, scales = _grid(scale, (rows, *data.shape[1:]))
    shifts = _grid(shift, (rows, *data.shape[1:]))[1]

    def read(start: int, stop: int) -> Affine:
        field, first = divmod(start, slab)
        packed = data[first : first + stop - start].reshape(-1, columns)
        codes = Codes(packed, integers(bits), shift=field * bits)
        if shift.is_floating_point():
            offset = -shifts(start, stop)
            return Affine(codes, block, scales(start, stop), scale.dtype, offset=offset)
        return Affine(codes, block, scales(start, stop), scale.dtype, zero=shifts(start, stop))

    return Description(rows, columns, read, breaks=tuple(range(slab, rows, slab)))


def tinygemm(encoded: Encoded) -> Description:
    """``code * scale - (8 * scale - midpoint)``.

    ``weight._data`` is ``[N, K / 2]`` bytes in the ``int4_layout`` that ``block_rows`` and
    ``halves`` give. ``weight._scale_shift`` is ``[K / group_size, N, 2]``, with the midpoint, the
    value of code 8, second.
    """
    (rows, columns), group = encoded.shape, encoded.attributes["group_size"]
    layout = int4_layout.recorded(encoded.attributes["block_rows"], encoded.attributes["halves"])
    data, pairs = encoded.parts["weight._data"], encoded.parts["weight._scale_shift"]
    if data.dtype != torch.uint8 or data.numel() * 2 != rows * columns:
        raise ValueError(f"_data does not hold {rows * columns} codes of 4 bits")
    if pairs.shape != (_groups(columns, group), rows, 2):
        raise ValueError(f"_scale_shift has the shape {list(pairs.shape)}")
    data = data.reshape(rows, columns // 2)

    def read(start: int, stop: int) -> Affine:
        codes = Codes(int4_layout.unpack(data[start:stop], layout), integers(4))
        scale, midpoint = pairs[:, start:stop].permute(2, 1, 0)
        return Affine(codes, (1, group), scale, pairs.dtype, offset=-(8 * scale - midpoint))

    return Description(rows, columns, read, step=layout.block)


def fake_absmax(encoded: Encoded) -> Description:
    """The float ``weight``, rounded to the 8-bit ``code_type``.

    Each row is scaled so that its largest magnitude becomes the type's largest value.
    """
    weight, name = _float_weight(encoded), encoded.attributes["code_type"]
    if name not in _BYTE_TYPES:
        raise ValueError(f"{name!r} is not an 8-bit type")
    dtype, columns = _BYTE_TYPES[name], math.prod(weight.shape[1:])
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
    weight, bits = _float_weight(encoded), _bits(encoded)
    columns, grouped = math.prod(weight.shape[1:]), encoded.attributes["group_size"]
    group, top = columns if grouped is None else grouped, (1 << bits) - 1
    # quanto takes the range of a weight that is all one group over every dimension but the last.
    single = len(weight) * _groups(columns, group) == 1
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


def _bits(encoded: Encoded) -> int:
    if (bits := encoded.attributes["bits"]) not in (2, 4):
        raise ValueError(f"quanto has no codes of {bits!r} bits")
    return int(bits)


def _groups(columns: int, group: int) -> int:
    if not is_count(group) or columns % group:
        raise ValueError(f"groups of {group!r} do not tile {columns} columns")
    return columns // group


def _float_weight(encoded: Encoded) -> torch.Tensor:
    weight = encoded.parts["weight"]
    if weight.shape != tuple(encoded.shape) or not weight.is_floating_point():
        raise ValueError(f"the weight is {weight.dtype} of the shape {list(weight.shape)}")
    return weight


def _grid(
    values: torch.Tensor, shape: Sequence[int]
) -> tuple[tuple[int, int], Callable[[int, int], torch.Tensor]]:
    """The block, and a reader of the grid, of values that broadcast over codes of this shape."""
    rows, columns, ones = shape[0], math.prod(shape[1:]), (1,) * (len(shape) - 1)
    if values.shape == (rows, *ones):
        return (1, columns), lambda start, stop: values[start:stop].reshape(-1, 1)
    if values.numel() == 1:
        block, grid = (rows, columns), values.reshape(1, 1)
    elif values.shape == (*ones, shape[-1]):
        block, grid = (rows, 1), values.expand(1, *shape[1:]).reshape(1, columns)
    else:
        raise ValueError(f"scales of {list(values.shape)} do not fit codes of {list(shape)}")
    return block, lambda start, stop: grid


ENCODINGS = {
    "quanto.bytes": qbytes,
    "quanto.bits": qbits,
    "quanto.tinygemm": tinygemm,
    "quanto.fake_absmax": fake_absmax,
    "quanto.fake_minmax": fake_minmax,
}
