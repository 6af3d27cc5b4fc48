"""MLX's affine mode. Its others are ``scaled.rows``."""

import math
from dataclasses import replace

import torch

from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import FLOATS, Affine, Description, integers
from quantkeep.weights.encodings import Encoded, Encoding, whole_blocks


def affine(encoded: Encoded) -> Description:
    """``code * scale + offset`` in the dtype of the scales, for each ``group_size`` codes.

    Each row of ``codes``, ``uint8``, is a stream of unsigned codes of ``bits`` that starts at the
    lowest bit. MLX has no other way to store a symmetric weight than with offsets of
    ``-2 ** (bits - 1) * scale``. With ``may_be_symmetric``, such a one is described as what it was,
    and so rounds only once.
    """
    rows, columns = math.prod(encoded.shape[:-1]), encoded.shape[-1]
    bits, size = encoded.choice("bits", range(1, 9)), encoded.count("group_size")
    (groups,) = whole_blocks([columns], [size])
    data = encoded.part("codes", rows * -(-columns * bits // 8), torch.uint8).view(rows, -1)
    scales, offsets = (
        encoded.part(role, rows * groups, *FLOATS).view(rows, groups)
        for role in ("scale", "offset")
    )
    # The first row settles it for nearly every weight that is not.
    runs = (slice(1), *(slice(at, at + 4096) for at in range(0, rows, 4096)))
    symmetric = encoded.attributes.get("may_be_symmetric") and all(
        torch.equal(scales[some].float() * -(1 << (bits - 1)), offsets[some].float())
        for some in (() if scales.is_meta else runs)
    )

    def read(start: int, stop: int) -> Affine:
        codes, scale = bit_stream(data[start:stop], bits, columns), scales[start:stop]
        if symmetric:
            return Affine(codes, (1, size), scale, scale.dtype)
        codes = replace(codes, table=integers(bits))
        return Affine(codes, (1, size), scale, scale.dtype, offset=offsets[start:stop])

    return Description(rows, columns, read)


ENCODINGS: dict[str, Encoding] = {"mlx.affine": affine}
