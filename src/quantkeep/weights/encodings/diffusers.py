"""GGUF's blocks as diffusers decodes them, which is in float16 where llama.cpp has float32.

A K-quant has 256 values in a block. Its runs of 16 or 32 each have a small integer for a scale, and
some another for an offset, which the block's own float16 numbers multiply. The layouts are in
https://github.com/ggml-org/llama.cpp/blob/master/ggml/src/ggml-common.h
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from quantkeep.weights.description import Affine, Codes, Description, integers
from quantkeep.weights.encodings import Encoded, Encoding
from quantkeep.weights.encodings.gguf import blocks, stored_blocks

_SIMPLE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_TABLE = torch.tensor(_IQ4, dtype=torch.float32, device="cpu")


def _fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each run of bytes gives all its lowest fields, then all its next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(-3)


def _times(half: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return (half.contiguous().view(torch.float16) * steps).flatten(1)


def _affine(
    codes: torch.Tensor, table: torch.Tensor, scale: torch.Tensor, least: torch.Tensor | None = None
) -> Affine:
    found = Codes(codes.flatten(1), table)
    block, offset = (1, found.shape[1] // scale.shape[1]), None if least is None else -least
    return Affine(found, block, scale, torch.float16, offset=offset)


def _q2(data: torch.Tensor) -> Affine:
    steps, codes, scale, least = data.split([16, 64, 2, 2], -1)
    grids = _times(scale, steps & 15), _times(least, steps >> 4)
    return _affine(_fields(codes, 2, 32), integers(2), *grids)


def _q3(data: torch.Tensor) -> Affine:
    high, low, low_steps, high_steps, scale = data.split([32, 64, 8, 4, 2], -1)
    steps = _fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return _affine(codes, integers(3, bias=4), _times(scale, steps.char() - 32))


def _q4_or_q5(bits: int, data: torch.Tensor) -> Affine:
    scale, least, first, second, rest, high, low = data.split(
        [2, 2, 4, 4, 4, 32 * (bits - 4), 128], -1
    )
    codes = _fields(low, 4, 32) | (_fields(high, 1, 32) << 4 if bits == 5 else 0)
    # The first four numbers of 6 bits have a byte each, whose top bits belong to the other four.
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], -1)
    leasts = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], -1)
    return _affine(codes, integers(bits), _times(scale, scales), _times(least, leasts))


def _q6(data: torch.Tensor) -> Affine:
    low, high, steps, scale = data.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _affine(codes, integers(6, bias=32), _times(scale, steps.view(torch.int8)))


def _iq4_xs(data: torch.Tensor) -> Affine:
    """Its table is float32, and so only the scales round."""
    scale, high, low, codes = data.split([2, 2, 4, 128], -1)
    steps = (_fields(low, 4, 1) | _fields(high, 2, 1) << 4).char() - 32
    found = _affine(_fields(codes, 4, 16), _IQ4_TABLE, _times(scale, steps).float())
    return replace(found, compute=torch.float32)


_K_QUANTS: dict[str, tuple[int, Callable[[torch.Tensor], Affine]]] = {
    "Q2_K": (84, _q2),
    "Q3_K": (110, _q3),
    "Q4_K": (144, partial(_q4_or_q5, 4)),
    "Q5_K": (176, partial(_q4_or_q5, 5)),
    "Q6_K": (210, _q6),
    "IQ4_XS": (136, _iq4_xs),
}


def gguf(encoded: Encoded) -> Description:
    """As ``gguf.blocks``, with the attribute ``type`` and the blocks in ``weight.data``."""
    encoded = replace(encoded, parts={"blocks": encoded.part("weight.data")})
    if (name := encoded.attributes["type"]) in _K_QUANTS:
        size, decode = _K_QUANTS[name]
        data = stored_blocks(encoded, 256, size)
        return Description(len(data), data.shape[1] * 256, lambda a, b: decode(data[a:b]))
    wide = blocks(encoded)
    if name not in _SIMPLE:
        return wide
    return replace(wide, read=lambda *span: replace(wide.read(*span), compute=torch.float16))


ENCODINGS: dict[str, Encoding] = {"diffusers.gguf": gguf}
