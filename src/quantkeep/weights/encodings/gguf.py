"""GGUF's blocks, and undoing what llama.cpp's converter did to a weight.

A block holds its scale beside its codes, and all arithmetic is in float32. The simple blocks
are read here. The others are decoded by the ``gguf`` package, a few rows at a time.
The layouts are the ``block_*`` structs of
https://github.com/ggml-org/llama.cpp/blob/master/ggml/src/ggml-common.h
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from quantkeep.errors import UnsupportedError
from quantkeep.formats.checks import positive
from quantkeep.formats.gguf_header import gguf_package
from quantkeep.weights.description import (
    E2M1,
    Affine,
    Codes,
    Description,
    floats,
    integers,
    unscaled,
)
from quantkeep.weights.encodings import Encoded, Encoding, Update, whole_blocks
from quantkeep.weights.encodings.fp8 import scale_values
from quantkeep.weights.kernels.reference import evaluate

_BLOCK = 32
_UE4M3 = floats(torch.float8_e4m3fn).abs()
_UE4M3[0x7F], _UE4M3[0xFF] = 0, 480  # GGML has no NaN, and passes over the sign.


def _half(blocks: torch.Tensor, at: int) -> torch.Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16).flatten(1)


def _nibbles(blocks: torch.Tensor) -> torch.Tensor:
    """Of a block's last 16 bytes, byte ``j`` holds code ``j`` low and code ``j + 16`` high."""
    packed = blocks[..., -16:]
    return torch.cat([packed & 15, packed >> 4], -1).flatten(1)


def _integers(bits: int, has_offset: bool, blocks: torch.Tensor) -> Affine:
    """A float16 scale, a float16 offset or none, 32 fifth bits or none, and the nibbles."""
    codes = _nibbles(blocks)
    if bits == 5:
        positions = torch.arange(8, dtype=torch.uint8, device=blocks.device)
        codes |= ((blocks[..., -20:-16, None] >> positions & 1) << 4).flatten(1)
    table = integers(bits) if has_offset else integers(bits, bias=1 << (bits - 1))
    offset = _half(blocks, 2) if has_offset else None
    return Affine(Codes(codes, table), (1, _BLOCK), _half(blocks, 0), torch.float32, offset=offset)


def _bytes(blocks: torch.Tensor) -> Affine:
    """A float16 scale and 32 signed bytes."""
    codes = Codes(blocks[..., 2:].flatten(1), integers(8, signed=True))
    return Affine(codes, (1, _BLOCK), _half(blocks, 0), torch.float32)


def _mxfp4(blocks: torch.Tensor) -> Affine:
    """An E8M0 scale and the nibbles, which are E2M1 except that code 8 is a positive zero."""
    codes = _nibbles(blocks)
    codes.masked_fill_(codes == 8, 0)
    return Affine(Codes(codes, E2M1), (1, _BLOCK), scale_values(blocks[..., 0]), torch.float32)


def _nvfp4(blocks: torch.Tensor) -> Affine:
    """Four unsigned E4M3 scales, and for each 8 bytes that hold codes ``j`` and ``j + 8``."""
    packed = blocks[..., 4:].unflatten(-1, (4, 8))
    codes = torch.cat([packed & 15, packed >> 4], -1).flatten(1)
    codes.masked_fill_(codes == 8, 0)
    scales = Codes(blocks[..., :4].flatten(1), _UE4M3).values()
    return Affine(Codes(codes, E2M1), (1, 16), scales, torch.float32)


_Reader = tuple[int, int, Callable[[torch.Tensor], Affine]]
"""The values and the bytes in a block, and what reads ``[rows, blocks, bytes]``."""
_NATIVE: dict[str, _Reader] = {
    "Q4_0": (_BLOCK, 18, partial(_integers, 4, False)),
    "Q4_1": (_BLOCK, 20, partial(_integers, 4, True)),
    "Q5_0": (_BLOCK, 22, partial(_integers, 5, False)),
    "Q5_1": (_BLOCK, 24, partial(_integers, 5, True)),
    "Q8_0": (_BLOCK, 34, _bytes),
    "MXFP4": (_BLOCK, 17, _mxfp4),
    "NVFP4": (64, 36, _nvfp4),
}


def _by_package(name: str) -> _Reader:
    gguf = gguf_package(f"Decoding GGUF's {name}")
    try:
        kind = gguf.GGMLQuantizationType[name]
        count, size = gguf.GGML_QUANT_SIZES[kind]
    except KeyError:
        raise _undecodable(name) from None

    def decode(blocks: torch.Tensor) -> Affine:
        try:
            decoded = gguf.quants.dequantize(blocks.flatten(1).cpu().numpy(), kind)
        except NotImplementedError:
            raise _undecodable(name) from None
        return unscaled(torch.from_numpy(decoded).to(blocks.device), torch.float32)

    # This finds a type without a decoder while planning. It also fills the tables that some types
    # build on first use, before several threads would.
    decode(torch.zeros(1, 1, size, dtype=torch.uint8, device="cpu"))
    return count, size, decode


def _undecodable(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"The installed gguf package cannot decode the type {name}. Upgrade it, or change the type "
        "with llama-quantize."
    )


def _rows(stored: torch.Tensor, head: int | None, start: int, stop: int) -> torch.Tensor:
    """Read rows in transformers' order. GGUF interleaves the two halves of a head's rows."""
    if head is None:
        return stored[start:stop]
    if type(head) is not int or head < 2 or head % 2 or len(stored) % head:
        raise ValueError(f"{len(stored)} rows are not whole heads of {head!r}")
    rows = torch.arange(start, stop, device=stored.device)
    within, half = rows % head, head // 2
    return stored.index_select(0, rows - within + within % half * 2 + within // half)


def stored_blocks(encoded: Encoded, count: int, size: int) -> torch.Tensor:
    """Return ``[rows, blocks, bytes]``, for blocks of so many values and bytes."""
    columns = positive(encoded.attributes.get("columns", encoded.shape[-1]), "columns")
    rows = math.prod(encoded.shape) // columns
    (across,) = whole_blocks([columns], [count])
    return encoded.part("blocks", rows * across * size, torch.uint8).view(rows, across, size)


def blocks(encoded: Encoded) -> Description:
    """``blocks``, ``uint8``, holds each row's blocks as a GGUF file does.

    Attributes:
        type: GGML's name for the blocks, such as ``"Q4_K"``.
        head: If rows are interleaved for rotary embeddings, the rows in an attention head.
        columns: The values in a stored row, if the weight was reshaped to fill whole blocks.
        scales: What multiplies all the values: one number, or one for each matrix of a stack.
    """
    name, head = encoded.attributes["type"], encoded.attributes.get("head")
    count, size, decode = _NATIVE.get(name) or _by_package(name)
    data = stored_blocks(encoded, count, size)
    rows, columns = len(data), data.shape[1] * count
    _rows(data, head, 0, 0)
    scales = encoded.attributes.get("scales") or [None]
    (height,) = whole_blocks([rows], [len(scales)])

    def read(start: int, stop: int) -> Affine:
        return replace(decode(_rows(data, head, start, stop)), post=scales[start // height])

    is_global = name == "NVFP4" and len(scales) == 1
    divisor = torch.tensor([1 / (scales[0] or 1)], device="cpu") if is_global else None
    return Description(
        rows, columns, read, breaks=tuple(range(height, rows, height)), divisor=divisor
    )


_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S"), (0, 2)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), (-2, None)),
    "Q2_K": (-4, None),
}
"""The bytes of a block that hold its float16 scale, and its offset if it has one."""


def block_scales(encoded: Encoded, nbytes: int) -> Iterator[torch.Tensor]:
    """Yield the scales in each run of about so many bytes. Rare types give their values instead."""
    name = encoded.attributes["type"]
    try:
        _, size, decode = _NATIVE.get(name) or _by_package(name)
    except UnsupportedError:
        return  # Such a weight can be copied, and nothing else.
    for run in encoded.parts["blocks"].reshape(-1, size).split(nbytes // size):
        if name in _HALVES:
            yield run[:, slice(*_HALVES[name])].view(torch.float16).contiguous()
        elif name == "MXFP4":
            yield run[:, 0].view(torch.float8_e8m0fnu)
        elif name != "NVFP4":
            yield from (evaluate(decode(piece[None])) for piece in run.split(4096))


def reorder(encoded: Encoded, values: torch.Tensor, first: int) -> torch.Tensor:
    """Take the rows of a float tensor from ``stored``, where each ``head`` is interleaved."""
    return _rows(encoded.parts["stored"], encoded.attributes["head"], first, first + len(values))


def decrement(encoded: Encoded, values: torch.Tensor, first: int) -> torch.Tensor:
    """Subtract one. Gemma's norms multiply by ``1 + weight``, and GGUF holds that sum."""
    return values - 1


ENCODINGS: dict[str, Encoding | Update] = {
    "gguf.blocks": blocks,
    "gguf.reorder": reorder,
    "gguf.decrement": decrement,
}
