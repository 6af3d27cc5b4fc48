"""Decoding rows into a buffer: by the C kernel where that applies, and else by torch."""

import torch

from quantkeep.quant.description import Affine, Codes, integers
from quantkeep.quant.evaluate import evaluate, grid_of

try:
    from quantkeep.quant import _kernel

    WIDTH = _kernel.widest()
except ImportError:
    WIDTH = 0
"""How many floats the C kernel takes at once, or 0 without it."""

_FLOATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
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
    count = len(codes.table)
    fits = count in (2, 4, 8, 16, 32, 64, 128, 256) and count << codes.shift <= 256
    if data.dtype != torch.uint8 or not data.is_cpu or not fits or min(tall, wide) < 1:
        raise ValueError("the codes are not bytes that their table can decode")
    if codes.pairs and count != 16:
        raise ValueError("pairs of codes need a table of 16 values")

    grids = [
        None if item is None else grid_of(item, affine.compute).to("cpu", torch.float32)
        for item in (affine.scale, affine.zero, affine.offset)
    ]
    if all(grid is None or len(grid) == 1 for grid in grids):
        tall = max(tall, rows)
    shape = (-(-rows // tall), -(-columns // wide))
    grids = [None if grid is None else grid.expand(shape).contiguous() for grid in grids]

    table = codes.table.to("cpu", affine.compute).float().contiguous()
    if count < 16:
        table = torch.nn.functional.pad(table, (0, 16 - count))
    meaning = 1 if codes.table is integers(8, signed=True) else 2 if _is_bytes(codes) else 0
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


def _is_bytes(codes: Codes) -> bool:
    return codes.table is integers(8, signed=False) or codes.table is integers(8)
