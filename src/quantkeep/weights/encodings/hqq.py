"""HQQ: groups with a fractional zero, packed in slabs of rows."""

import math
from dataclasses import replace

import torch

from quantkeep.formats.checks import is_count
from quantkeep.formats.hqq import CODES_PER_WORD
from quantkeep.weights.description import FLOATS, Codes, Description, integers, tiled
from quantkeep.weights.encodings import Encoded, Encoding, whole_blocks


def _grouping(encoded: Encoded) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the shape of the unpacked codes, and that of one group within it."""
    rows, columns = encoded.shape
    size, axis = encoded.attributes["group_size"], encoded.attributes["axis"]
    if size is None:
        return (rows, columns), (rows, columns)
    if not is_count(size) or rows * columns % size or axis not in (0, 1):
        raise ValueError(f"{rows * columns} values have no groups of {size!r} on axis {axis!r}")
    groups = rows * columns // size
    return ((groups, size), (1, size)) if axis == 1 else ((size, groups), (size, 1))


def _decode_slabs(encoded: Encoded) -> Description:
    """``(code - zero) * scale``, in the dtype of ``scale``.

    The weight is viewed as ``[-1, group_size]`` for ``axis`` 1, where each row is a group, and as
    ``[group_size, -1]`` for ``axis`` 0, where each column is. With no ``group_size`` it keeps its
    shape and is one group. ``scale`` and ``zero`` have a value for each group.

    The view's rows are cut into equal slabs, and ``W_q`` lays these over each other, the first in
    the highest bits. ``bits`` is the width of a field: 8, 4, 2 or 1 in a byte, or 3 for ten slabs
    in the low 30 bits of an int32, with rows of padding at the end. ``W_q`` may be typed as floats.
    HQQ defines this in ``hqq/core/bitpack.py``.
    """
    bits = encoded.choice("bits", CODES_PER_WORD)
    shape, block = _grouping(encoded)
    words, word = encoded.part("W_q"), torch.int32 if bits == 3 else torch.uint8
    if words.is_floating_point():
        words = words.view(word)
    height = -(-shape[0] // CODES_PER_WORD[bits])
    if words.dtype != word or words.shape != (height, shape[1]):
        raise ValueError(f"W_q does not hold {list(shape)} codes of {bits} bits")
    groups = math.prod(whole_blocks(shape, block))
    scale, zero = encoded.part("scale", groups, *FLOATS), encoded.part("zero", groups)

    def codes(start: int, stop: int) -> Codes:
        slab, first = divmod(start, height)
        rows, shift = words[first : first + stop - start], bits * (CODES_PER_WORD[bits] - 1 - slab)
        if bits == 3:  # These fields lie across bytes.
            rows, shift = (rows >> shift).bitwise_and_(7).to(torch.uint8), 0
        return Codes(rows, integers(bits), shift=shift)

    description = tiled(codes, shape, block, scale, scale.dtype, zero=zero)
    return replace(description, breaks=tuple(range(height, shape[0], height)))


ENCODINGS: dict[str, Encoding] = {"hqq.slabs": _decode_slabs}
