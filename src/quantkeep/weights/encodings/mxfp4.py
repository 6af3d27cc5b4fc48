"""MXFP4 as gpt-oss and DeepSeek store their experts."""

import math

import torch

from quantkeep.weights.description import E2M1, Affine, Codes, Description
from quantkeep.weights.encodings import Encoded, Encoding, whole_blocks
from quantkeep.weights.encodings.fp8 import scale_values

_BLOCK = 32


def blocks(encoded: Encoded) -> Description:
    """``blocks`` holds rows of E2M1 codes, two in a byte with the earlier in the low half.

    ``scales`` has one value for each 32 codes, usually an E8M0 byte. They multiply in float32.
    With the attribute ``transposed``, the rows are the columns of each of the weight's matrices.
    """
    transposed = bool(encoded.attributes.get("transposed"))
    columns = encoded.shape[-2 if transposed else -1]
    rows = math.prod(encoded.shape) // columns
    (groups,) = whole_blocks([columns], [_BLOCK])
    if (packed := encoded.part("blocks")).nbytes * 2 != rows * columns or packed.itemsize != 1:
        raise ValueError(f"blocks does not hold {rows * columns} codes of 4 bits")
    data = packed.view(torch.uint8).reshape(rows, columns // 2)
    scales = encoded.part("scales", rows * groups).view(rows, groups)
    scale_values(scales[:1])

    def read(start: int, stop: int) -> Affine:
        codes = Codes(data[start:stop], E2M1, pairs="low")
        return Affine(codes, (1, _BLOCK), scale_values(scales[start:stop]), torch.float32)

    return Description(rows, columns, read, transposed=transposed)


ENCODINGS: dict[str, Encoding] = {"mxfp4.blocks": blocks}
