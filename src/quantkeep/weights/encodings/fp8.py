"""8-bit floats with a scale for each block, row or tensor."""

import math

import torch

from quantkeep.tensors.memory import is_wide_float
from quantkeep.weights.description import FLOAT8, Affine, Codes, Description, byte_codes, floats
from quantkeep.weights.encodings import Encoded, Encoding, block_of


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """Some rows of scales. A byte, as E8M0 or as ``uint8``, holds ``e`` for ``2 ** (e - 127)``."""
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return Codes(scale.view(torch.uint8), floats(torch.float8_e8m0fnu)).values()
    if not is_wide_float(scale.dtype):
        raise ValueError(f"the scale cannot be {scale.dtype}")
    return scale


def scaled(encoded: Encoded, divide: bool = False) -> Description:
    """``weight`` holds the codes, and ``scale`` a row-major grid for each of its matrices.

    The optional ``input_scale`` is smoothing of the layer's input.

    Attributes:
        block: The rows and columns that share a scale. The last blocks of each matrix may be
            short. Without it, the whole tensor has one scale.
        narrow: Codes and scales are cast to the weight's dtype and multiplied there, and not in
            float32.
    """
    weight, block = encoded.part("weight", encoded.shape, *FLOAT8), encoded.attributes.get("block")
    data = weight.flatten(0, -2) if block else weight.flatten(1)
    rows, columns = data.shape
    height = weight.shape[-2] if block else rows
    tall, wide = block_of({"block": block or (rows, columns)})
    bands, across = -(-height // tall), -(-columns // wide)
    grid = encoded.part("scale", rows // height * bands * across).view(-1, across)
    scale_values(grid[:1])
    narrow = encoded.attributes.get("narrow") or (divide and _fits(grid, encoded.dtype))
    compute = encoded.dtype if narrow else torch.float32
    # In a stack, a short band would put the next matrix's blocks out of step, so bands are split.
    step = tall if rows == height else math.gcd(tall, height)

    def read(start: int, stop: int) -> Affine:
        if len(grid) == 1:
            cut = grid
        elif step == tall:
            cut = grid[start // tall : -(-stop // tall)]
        else:
            firsts = torch.arange(start, stop, step, device=grid.device)
            cut = grid.index_select(0, firsts // height * bands + firsts % height // tall)
        codes = byte_codes(data[start:stop])
        return Affine(codes, (step, wide), scale_values(cut), compute, divide=divide)

    smoothing = encoded.part("input_scale", columns) if "input_scale" in encoded.parts else None
    return Description(rows, columns, read, step if len(grid) > 1 else 1, input_scale=smoothing)


def divided(encoded: Encoded) -> Description:
    """The parts and the ``block`` of ``scaled``, but the scale divides, in the weight's dtype.

    Where a scale overflows float16, which would make zeros of its block, all is done in float32.
    """
    return scaled(encoded, divide=True)


def _fits(scale: torch.Tensor, dtype: torch.dtype) -> bool:
    return dtype != torch.float16 or scale.is_meta or bool(scale.to(dtype).isfinite().all())


ENCODINGS: dict[str, Encoding] = {"fp8.scaled": scaled, "fp8.divided": divided}
