"""Quark's integers. Its floats are ``scaled.rows``."""

import math

import torch

from quantkeep.formats.quark import INTEGERS
from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import FLOATS, Affine, Codes, Description, integers
from quantkeep.weights.encodings import Encoded, Encoding, block_of, whole_blocks
from quantkeep.weights.encodings.gptq import columns_of


def _fields(packed: torch.Tensor, kind: str, reordered: bool) -> torch.Tensor:
    """Give each code in the rows of a matrix a byte of its own."""
    if (bits := INTEGERS[kind]) == 8:
        return packed.to(torch.uint8)
    count = packed.shape[1] * packed.itemsize * 8 // bits
    fields = bit_stream(packed, bits, count).indices()
    if kind == "uint2":
        return fields.unflatten(1, (-1, 4)).flip(2).flatten(1)
    return fields.unflatten(1, (-1, 2, 4)).mT.flatten(1) if bits == 4 and reordered else fields


def _zeros(
    encoded: Encoded, table: torch.Tensor, grid: tuple[int, int], turned: bool
) -> torch.Tensor:
    stored, kind = encoded.part("zero"), encoded.attributes["element"]
    if stored.is_floating_point():
        return encoded.part("zero", math.prod(grid)).view(grid[::-1]).T
    if stored.ndim == 0:
        return Codes(stored.to(torch.uint8).view(1, 1), table).values()
    fields = _fields(torch.atleast_2d(stored), kind, bool(encoded.attributes["reordered"]))
    lines, count = grid[::-1] if turned or stored.ndim == 1 else grid
    if fields.ndim != 2 or len(fields) != lines or not 0 <= fields.shape[1] - count < 8:
        raise ValueError(f"zero does not hold a grid of {list(grid)}")
    values = Codes(fields[:, :count], table).values()
    return values.T if turned or stored.ndim == 1 else values


def whole(encoded: Encoded) -> Description:
    """``(code - zero) * scale`` in float32, and then times any ``global_scale``.

    ``element`` is a key of ``INTEGERS``. Codes are streams from the lowest bit, but ``uint2`` fills
    each byte from the highest, and with ``reordered`` a word of nibbles holds the codes 0, 2, 4, 6,
    1, 3, 5 and 7. ``zero`` is packed alike, or is floats. With ``grouped``, all three parts are
    transposed, except the codes and zero points of ``int3``.
    """
    (rows, columns), kind = encoded.shape, encoded.choice("element", INTEGERS)
    block, bits, reordered = (
        block_of(encoded.attributes),
        INTEGERS[kind],
        encoded.attributes["reordered"],
    )
    table, (tall, wide) = (
        integers(int(kind[-1]), signed=kind[0] == "i"),
        whole_blocks(encoded.shape, block),
    )
    turned, data = bool(encoded.attributes["grouped"]) and kind != "int3", encoded.part("codes")
    word = 8 if bits == 8 else 8 * data.itemsize
    lines, count = (columns, rows) if turned else (rows, columns)
    encoded.part("codes", (lines, -(-count * bits // word)))
    scales = encoded.part("scale", tall * wide, *FLOATS).view(wide, tall).T
    zeros = _zeros(encoded, table, (tall, wide), turned) if "zero" in encoded.parts else None
    zeros = zeros if zeros is not None and zeros.any() else None
    post = encoded.part("global_scale", 1).item() if "global_scale" in encoded.parts else None
    cut, each = columns_of(data), word // bits

    def codes(start: int, stop: int) -> torch.Tensor:
        if not turned:
            return _fields(data[start:stop], kind, reordered)
        fields = _fields(cut(start // each, -(-stop // each)), kind, reordered)
        return fields[:, start % each :][:, : stop - start].T.contiguous()

    def read(start: int, stop: int) -> Affine:
        some = slice(None) if tall == 1 else slice(start, stop)
        found, zero = Codes(codes(start, stop), table), None if zeros is None else zeros[some]
        return Affine(found, block, scales[some], torch.float32, zero, post=post)

    if block[0] not in (1, rows):
        raise ValueError(f"blocks of {block[0]} rows are unknown")
    return Description(rows, columns, read)


ENCODINGS: dict[str, Encoding] = {"quark.integers": whole}
