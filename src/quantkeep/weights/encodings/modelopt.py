"""NVIDIA ModelOpt's weights: fake-quantized, packed by ``mtq.compress``, or exported.

The matrix is the weight as ModelOpt holds it, with the last dimension as its columns. A ``block``
is the rows and columns that share a scale. The last block each way may be short, and scales lie in
row-major order. Every encoding here also takes:

- the part ``input_scale``, if the layer multiplies its input by a ``pre_quant_scale``;
- the attribute ``transposed``, true if the float weight is the transpose, as a ``Conv1D``'s is.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkeep.weights.description import (
    E2M1,
    FLOAT8,
    FLOATS,
    Affine,
    Codes,
    Description,
    byte_codes,
    grid_shape,
    integers,
    tiled,
    unscaled,
)
from quantkeep.weights.encodings import Encoded, Encoding, block_of, transposable, whole_blocks
from quantkeep.weights.kernels.reference import evaluate
from quantkeep.weights.schemes import in_groups

_E4M3_MAX = 448.0
# Up to these, ModelOpt takes an amax for zero.
_INTEGER_FLOOR, _E4M3_FLOOR = 2.0**-24, _E4M3_MAX / torch.finfo(torch.float32).max
_E2M1 = E2M1 + 0.0  # ModelOpt's table has no negative zero.

_Shape = tuple[int, int]


def _grid(encoded: Encoded, role: str, shape: _Shape, block: _Shape) -> torch.Tensor:
    grid = grid_shape(shape, block)
    return encoded.part(role, math.prod(grid), *FLOATS, *FLOAT8).view(grid)


def _quantize(values: torch.Tensor, amax: torch.Tensor | None, stage: Mapping[str, Any]) -> Affine:
    """Quantize some rows. ``amax`` has a row for each of them, or one for all."""
    blocks = in_groups(values.float(), block_of(stage)[1])
    columns, wide = values.shape[1], blocks.shape[2]
    amax = blocks.abs().amax(-1) if amax is None else amax.float().expand(len(values), -1)
    if stage["element"] == "e4m3":
        factor = torch.where(amax <= _E4M3_FLOOR, 1.0, amax).reciprocal() * _E4M3_MAX
        scaled = (blocks * factor[..., None]).clamp_(-_E4M3_MAX, _E4M3_MAX).flatten(1)
        codes = byte_codes(scaled[:, :columns].to(torch.float8_e4m3fn).contiguous())
        return Affine(codes, (1, wide), factor.reciprocal(), torch.float32)
    high = 2.0 ** (stage["bits"] - 1) - 1
    low = -high if stage["narrow"] else -high - 1
    # A number over a tensor would multiply by a reciprocal, which moves some codes.
    factor, empty = torch.full_like(amax, high) / amax, amax <= _INTEGER_FLOOR
    scaled = (blocks * factor.masked_fill(empty, 0)[..., None]).round_().clamp_(low, high)
    divisor = factor.masked_fill(empty, 1)
    return Affine(scaled.flatten(1)[:, :columns], (1, wide), divisor, torch.float32, divide=True)


def _fake(encoded: Encoded, shape: _Shape) -> Description:
    """The float ``weight``, put through each of ``stages`` and rounded to its dtype after each.

    The rows form ``slabs`` equal runs, one for each expert, with blocks of their own. Stage ``t``
    of slab ``s`` has the part ``amax.s.t``. A block of one row may lack it, and then takes its own
    largest magnitude. A stage has a ``block`` and an ``element``, and computes in float32:

    - ``"int"``: ``k = high / amax`` and ``clamp(round(w * k), -high - 1, high) / k``, where
      ``high = 2 ** (bits - 1) - 1``. ``narrow`` leaves out the lowest code.
    - ``"e4m3"``: ``k = (1 / amax) * 448`` and ``e4m3(clamp(w * k, -448, 448)) * (1 / k)``.
    """
    (rows, columns), slabs, stages = shape, encoded.count("slabs"), encoded.attributes["stages"]
    weight = encoded.part("weight", None, encoded.dtype)
    if weight.numel() != rows * columns or rows % slabs:
        raise ValueError(f"weight is not {slabs} slabs with {rows} rows of {columns} in all")
    weight, height, roles = weight.reshape(shape), rows // slabs, set(encoded.parts)
    grids: dict[_Shape, torch.Tensor] = {}
    for index, stage in enumerate(stages):
        if stage["element"] != "e4m3" and (
            stage["element"] != "int" or stage["bits"] not in range(2, 25)
        ):
            raise ValueError(f"the stage {stage!r} is unknown")
        block = block_of(stage)
        for slab in range(slabs):
            if (role := f"amax.{slab}.{index}") in roles:
                grids[slab, index] = _grid(encoded, role, (height, columns), block)
            elif block[0] != 1:
                raise ValueError(f"{role} is missing")

    def read(start: int, stop: int) -> Affine:
        values, (slab, first) = weight[start:stop], divmod(start, height)
        affine = unscaled(values, encoded.dtype)
        for index, stage in enumerate(stages):
            if index:
                values = evaluate(affine).to(encoded.dtype)
            if (amax := grids.get((slab, index))) is not None and len(amax) > 1:
                lines = torch.arange(first, first + len(values), device=amax.device)
                amax = amax[lines // stage["block"][0]]
            affine = _quantize(values, amax if amax is None else amax.to(values.device), stage)
        return affine

    bits = stages[-1]["bits"] if stages and stages[-1]["element"] == "int" else None
    return Description(rows, columns, read, breaks=tuple(range(height, rows, height)), bits=bits)


def _bytes(element: torch.dtype, encoded: Encoded, shape: _Shape) -> Description:
    """``weight.data``, which may be padded, times a ``scale`` for each ``block``.

    E4M3 is multiplied in the weight's dtype, and int8 in float32.
    """
    compute = encoded.dtype if element.is_floating_point else torch.float32
    data, block = encoded.part("weight.data", None, element), block_of(encoded.attributes)
    data = data.reshape(-1, data.shape[-1])
    padded = tuple(-(-size // step) * step for size, step in zip(shape, block, strict=True))
    if data.shape not in (shape, padded):
        raise ValueError(f"weight.data has shape {list(data.shape)}, not {list(shape)}")
    scale = _grid(encoded, "scale", shape, block).to(data.device)
    return tiled(lambda a, b: byte_codes(data[a:b, : shape[1]]), shape, block, scale, compute)


def _nibbles(encoded: Encoded, shape: _Shape) -> tuple[torch.Tensor, _Shape, _Shape]:
    """Return the bytes, the matrix and the block, for groups that run on across rows."""
    data = encoded.part("weight.data", None, torch.uint8)
    group = encoded.count("group_size")
    if shape[1] % group:
        shape = (-(-math.prod(shape) // group), group)
    if group % 2 or data.numel() * 2 != math.prod(shape):
        raise ValueError(f"weight.data does not hold {math.prod(shape)} codes in groups of {group}")
    return data.reshape(shape[0], shape[1] // 2), shape, (1, group)


def _int4(encoded: Encoded, shape: _Shape) -> Description:
    """``(code - 8) / scale`` in the scale's dtype, with a ``scale`` for each ``group_size`` codes.

    ``weight.data`` holds the flattened weight, padded to whole groups, high half of a byte first.
    """
    data, shape, block = _nibbles(encoded, shape)
    scale = _grid(encoded, "scale", shape, block).to(data.device)
    table = integers(4, bias=8)
    return tiled(
        lambda a, b: Codes(data[a:b], table, "high"), shape, block, scale, scale.dtype, divide=True
    )


def _int4_rows(encoded: Encoded, shape: _Shape) -> Description:
    """``code * scale`` in float32, with a ``scale`` for each ``group_size`` codes of a row.

    A row of ``weight.data`` holds two rows of two's complement codes, the earlier in the low half.
    """
    data = encoded.part("weight.data", whole_blocks(shape, (2, 1)), torch.uint8)
    table, block = integers(4, signed=True), (1, encoded.count("group_size"))

    def codes(start: int, stop: int) -> Codes:
        pairs = data[start // 2 : (stop + 1) // 2]
        rows = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1)
        return Codes(rows[start % 2 :][: stop - start], table)

    return tiled(codes, shape, block, _grid(encoded, "scale", shape, block), torch.float32)


def _nvfp4(encoded: Encoded, shape: _Shape) -> Description:
    """``e2m1(code) * (scale * global_scale)`` in float32, where code 8 is a positive zero.

    ``weight.data`` holds the low half of a byte first. ``scale`` has an e4m3 value for each
    ``group_size`` codes, and ``global_scale`` is one float32.
    """
    data, shape, block = _nibbles(encoded, shape)
    scale = encoded.part("scale", math.prod(shape) // block[1], torch.float8_e4m3fn).view(
        shape[0], -1
    )
    outer = encoded.part("global_scale", 1, torch.float32).reshape(())

    def read(start: int, stop: int) -> Affine:
        scales = (scale[start:stop].float() * outer).to(data.device)
        return Affine(Codes(data[start:stop], _E2M1, "low"), block, scales, torch.float32)

    return Description(*shape, read, divisor=1 / outer)


def _encoding(describe: Callable[[Encoded, _Shape], Description]) -> Encoding:
    def decode(encoded: Encoded) -> Description:
        (*leading, columns), smoothing = encoded.shape, encoded.parts.get("input_scale")
        if smoothing is not None:
            smoothing = encoded.part("input_scale", 1 if smoothing.numel() == 1 else columns)
        return replace(describe(encoded, (math.prod(leading), columns)), input_scale=smoothing)

    return transposable(decode)


ENCODINGS = {
    "modelopt.fake": _encoding(_fake),
    "modelopt.fp8": _encoding(partial(_bytes, torch.float8_e4m3fn)),
    "modelopt.int8": _encoding(partial(_bytes, torch.int8)),
    "modelopt.int4": _encoding(_int4),
    "modelopt.int4_rows": _encoding(_int4_rows),
    "modelopt.nvfp4": _encoding(_nvfp4),
}
