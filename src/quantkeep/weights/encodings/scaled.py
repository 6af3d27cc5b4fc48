"""Rows of codes with a scale for each block: the plain layout that many tools share."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from quantkeep.tensors.memory import DTYPE_BY_NAME
from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import (
    E2M1,
    FLOAT8,
    FLOATS,
    Affine,
    Codes,
    Description,
    floats,
    grid_shape,
    integers,
    on_device,
    small_floats,
    unscaled,
)
from quantkeep.weights.encodings import Encoded, Encoding, block_of
from quantkeep.weights.encodings.fp8 import scale_values
from quantkeep.weights.kernels.reference import evaluate

Rows = Callable[[int, int], torch.Tensor]

_TABLES = {
    "int4": integers(4, signed=True),
    "int8": integers(8, signed=True),
    "e2m1": E2M1,
    "e2m3": small_floats(2, 3),
    "e3m2": small_floats(3, 2),
    "e4m3": floats(torch.float8_e4m3fn),
    "e5m2": floats(torch.float8_e5m2),
    "sign4": torch.cat([integers(3), -integers(3)]),
}
"""``sign4`` has a sign bit above three bits of magnitude."""
_NVFP4_LARGEST = 448.0 * 6.0


def unswizzled(scales: torch.Tensor, rows: int, columns: int) -> Rows:
    """Read a grid that is padded to tiles of 128 by 4, which are stored in row-major order.

    A tile holds its rows in the order 0, 32, 64, 96, 1, 33, ... This is cuBLAS's layout of block
    scales, which torchao makes with ``to_blocked``.
    """
    tall, wide = grid_shape((rows, columns), (128, 4))
    if scales.numel() != tall * wide * 512:
        raise ValueError(f"scale has {scales.numel()} values, not {tall * wide * 512}")
    tiles = scales.reshape(tall, wide, 32, 4, 4)

    def read(start: int, stop: int) -> torch.Tensor:
        grid = tiles[start // 128 : -(-stop // 128)].permute(0, 3, 2, 1, 4).reshape(-1, wide * 4)
        return grid[start % 128 :][: stop - start, :columns]

    return read


def _scales(encoded: Encoded, grid: tuple[int, int]) -> Rows:
    scale = encoded.part("scale")
    if scale.itemsize > 1:
        whole = scale_values(encoded.part("scale", math.prod(grid))).view(grid)
        return lambda start, stop: whole[start:stop]
    if encoded.attributes.get("e5m3"):
        table = small_floats(5, 3)[:256].clone()
        table[-1] = math.nan
    else:
        table = floats(scale.dtype if scale.dtype in FLOAT8 else torch.float8_e8m0fnu)
    if encoded.attributes.get("swizzled"):
        cut = unswizzled(scale.view(torch.uint8), *grid)
        return lambda start, stop: Codes(cut(start, stop), table).values()
    data = encoded.part("scale", math.prod(grid)).view(torch.uint8).view(grid)
    return lambda start, stop: Codes(data[start:stop], table).values()


def rows_of(encoded: Encoded) -> Description:
    """``code * scale``, with a grid of scales in row-major order.

    Parts:
        codes: One-byte values. Each row is a stream of codes that starts at the lowest bit. Rows
            and columns beyond the weight's are padding, which the grid covers too.
        scale: Floats of any width, or ``uint8`` for E8M0.
        global_scale: Optional. It multiplies the scales first, and there is one for the weight or
            one for each of its matrices. ``global_amax`` is the same times 448 times 6.
        input_scale: Optional smoothing of the layer's input.

    Attributes:
        element: What the codes are, such as ``int4`` or ``e2m1``.
        block: The rows and columns that share a scale.
        compute: The dtype of the arithmetic, if it is not float32.
        high_first: A byte's earlier code is in its high half.
        swizzled: The scales lie in cuBLAS's tiles.
        e5m3: The scales are unsigned bytes with five bits of exponent.
        factor: A power of two that multiplies every scale.
        rotation: See ``rotated``.
    """
    settings, table = encoded.attributes, _TABLES[encoded.choice("element", _TABLES)]
    bits, block = (len(table) - 1).bit_length(), block_of(settings)
    rows, columns = math.prod(encoded.shape[:-1]), encoded.shape[-1]
    if (data := encoded.part("codes")).itemsize != 1 or data.ndim < 2:
        raise ValueError("codes is not a matrix of bytes")
    data = data.view(torch.uint8).flatten(0, -2)
    if len(data) < rows or data.shape[1] * 8 < columns * bits:
        raise ValueError(f"codes is too small for {rows} rows of {columns} codes of {bits} bits")
    grid = grid_shape((len(data), data.shape[1] * 8 // bits), block)
    across, scales = -(-columns // block[1]), _scales(encoded, grid)
    compute = DTYPE_BY_NAME[settings.get("compute", "float32")]
    outer = _outer(encoded, compute)
    height = rows if outer is None or len(outer) == 1 else encoded.shape[-2]

    def codes(start: int, stop: int) -> Codes:
        if settings.get("high_first"):
            pairs = Codes(data[start:stop, : -(-columns // 2)], table, "high")
            return Codes(pairs.indices()[:, :columns], table) if columns % 2 else pairs
        return replace(bit_stream(data[start:stop], bits, columns), table=table)

    def read(start: int, stop: int) -> Affine:
        first, last = start // block[0], -(-stop // block[0])
        scale = scales(first, last)[:, :across].to(compute)
        if outer is not None:
            scale = scale * outer[start // height]
        if "factor" in settings:
            scale = scale * settings["factor"]
        return Affine(codes(start, stop), block, scale, compute)

    found = Description(
        rows,
        columns,
        read,
        step=block[0] if grid[0] > 1 else 1,
        breaks=tuple(range(height, rows, height)),
        divisor=1 / outer[0].float() if outer is not None and len(outer) == 1 else None,
    )
    return with_inputs(encoded, found)


def _outer(encoded: Encoded, compute: torch.dtype) -> torch.Tensor | None:
    for role in {"global_scale", "global_amax"}.intersection(encoded.parts):
        count = 1 if encoded.parts[role].numel() == 1 else math.prod(encoded.shape[:-2])
        values = encoded.part(role, count, *FLOATS)
        return (values / _NVFP4_LARGEST if role == "global_amax" else values).to(compute)
    return None


def with_inputs(encoded: Encoded, found: Description) -> Description:
    """Fold in what the layer does to its input: the part ``input_scale``, and a ``rotation``."""
    if "rotation" in encoded.attributes:
        found = rotated(found, encoded.count("rotation"))
    if "input_scale" in encoded.parts:
        found = replace(found, input_scale=encoded.part("input_scale", found.columns, *FLOATS))
    return found


@cache
def _hadamard(size: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        matrix = base = (1 - 2 * torch.eye(4, device="cpu").flip(0)).to(dtype)
        while len(matrix) < size:
            matrix = torch.kron(matrix, base)
        return matrix / math.sqrt(size)


def rotated(inner: Description, size: int) -> Description:
    """ConvRot: each run of ``size`` columns times a Hadamard matrix, which is its own inverse.

    That is the Kronecker power of the 4 by 4 matrix of ones whose antidiagonal is -1, scaled to
    keep lengths. The product is in the dtype that the values come ``through``, or in float32.
    """
    if size not in (4**power for power in range(1, 7)) or inner.columns % size:
        raise ValueError(f"rows of {inner.columns} cannot be rotated in runs of {size}")
    dtype = inner.through or torch.float32

    def read(start: int, stop: int) -> Affine:
        runs = evaluate(inner.read(start, stop)).to(dtype).view(stop - start, -1, size)
        matrix = on_device(_hadamard(size, dtype), runs.device)
        with torch.autocast("cpu" if runs.is_meta else runs.device.type, enabled=False):
            return unscaled((runs @ matrix.T).flatten(1), dtype)

    return Description(inner.rows, inner.columns, read, inner.step, inner.breaks)


ENCODINGS: dict[str, Encoding] = {"scaled.rows": rows_of}
