"""Decoding rows into a buffer: by the C kernel where that applies, and else by torch."""

import torch

from quantkeep.weights.description import Affine, Codes, grid_shape, integers
from quantkeep.weights.kernels.reference import evaluate

try:
    from quantkeep.weights.kernels import _kernel

    WIDTH = _kernel.widest()
except ImportError:
    WIDTH = 0
"""How many floats the C kernel takes at once, or 0 without it."""

_FLOATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_INT8, _UINT8 = integers(8, signed=True), integers(8)
_PAIRS = {None: 0, "low": 1, "high": 2}


def decode_into(affine: Affine, out: torch.Tensor) -> None:
    """Fill a contiguous matrix. Either way gives the same bits."""
    codes = affine.codes
    if tuple(codes.shape) != tuple(out.shape):
        raise ValueError(f"there are {list(codes.shape)} codes for {list(out.shape)} values")
    if (
        WIDTH
        and isinstance(codes, Codes)
        and out.is_cpu
        and affine.group_index is None
        and affine.compute in _FLOATS
        and out.dtype in _FLOATS
    ):
        _decode_in_c(affine, codes, out)
    else:
        out.copy_(evaluate(affine))


def _decode_in_c(affine: Affine, codes: Codes, out: torch.Tensor) -> None:
    """The kernel trusts its addresses, so every size is checked here."""
    (rows, columns), (tall, wide) = out.shape, affine.block
    data = codes.data if codes.data.stride(1) == 1 else codes.data.contiguous()
    count = codes.table.shape[0]
    fits = count in (2, 4, 8, 16, 32, 64, 128, 256) and count << codes.shift <= 256
    if data.dtype != torch.uint8 or not data.is_cpu or not fits or min(tall, wide) < 1:
        raise ValueError("the codes are not bytes that their table can decode")
    if codes.pairs and count != 16:
        raise ValueError("pairs of codes need a table of 16 values")

    grids = [
        _float_grid(item, affine.compute) for item in (affine.scale, affine.zero, affine.offset)
    ]
    if all(grid is None or grid.shape[0] == 1 for grid in grids):
        tall = max(tall, rows)
    shape = grid_shape(out.shape, (tall, wide))
    grids = [
        grid if grid is None else (grid if grid.shape == shape else grid.expand(shape)).contiguous()
        for grid in grids
    ]
    table, meaning = _prepared(codes.table, affine.compute)
    tensors = (data, table, *grids, out)
    _kernel.decode(
        WIDTH,
        tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        (rows, columns, data.stride(0)),
        (tall, wide, shape[1]),
        (_PAIRS[codes.pairs], codes.shift, count - 1, meaning),
        (
            _FLOATS[affine.compute],
            _FLOATS[out.dtype],
            affine.divide,
            affine.post is not None,
            affine.post or 0.0,
        ),
    )


def _float_grid(item: torch.Tensor | None, compute: torch.dtype) -> torch.Tensor | None:
    if item is None:
        return None
    # Every float type holds a byte's values, so those need no rounding on the way.
    grid = item if item.dtype in (torch.int8, torch.uint8) else item.to(compute)
    return grid.float() if grid.is_cpu else grid.to("cpu", torch.float32)


def _prepared(table: torch.Tensor, compute: torch.dtype) -> tuple[torch.Tensor, int]:
    """Return the table as the kernel takes it, and whether it is that of int8 or of uint8."""
    if table is _INT8 or table is _UINT8:
        return table, 1 if table is _INT8 else 2
    table = table.to("cpu", compute).float().contiguous()
    short = (16 if len(table) <= 16 else 256) - len(table)
    return torch.nn.functional.pad(table, (0, short)) if short else table, 0
