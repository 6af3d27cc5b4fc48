"""Decoding rows into a buffer: by the C kernel where that applies, and else by torch."""

import torch

from quantkeep.weights.description import Affine, Codes, floats, grid_shape, integers
from quantkeep.weights.kernels.reference import evaluate

try:
    from quantkeep.weights.kernels import _kernel

    WIDTH = _kernel.widest()
except ImportError:
    WIDTH = 0
"""How many floats the C kernel takes at once, or 0 without it."""

FLOATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_MEANINGS = {
    id(integers(8, signed=True)): 1,
    id(integers(8)): 2,
    id(floats(torch.float8_e4m3fn)): 3,
}
"""The tables whose values the kernel computes from a code. Each exists once, and for good."""
_LEAST_CODES = 1 << 13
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
        and affine.compute in FLOATS
        and out.dtype in FLOATS
    ):
        _decode_in_c(affine, codes, out)
    else:
        out.copy_(evaluate(affine))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether C may read it in torch's place: it is in this memory, and nobody is tracing it."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is torch.Tensor
        and tensor.is_cpu
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def values_of(codes: Codes) -> torch.Tensor:
    """``codes.values()`` for a matrix, several times as fast where it is large."""
    if not (WIDTH and is_ordinary(codes.data)) or codes.data.numel() < _LEAST_CODES:
        return codes.values()
    out = torch.empty(codes.shape, dtype=torch.float32, device="cpu")
    _decode_in_c(Affine(codes, codes.shape, out.new_ones(1, 1), torch.float32), codes, out)
    return out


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
            FLOATS[affine.compute],
            FLOATS[out.dtype],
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
    """Return the table as the kernel takes it, and its meaning."""
    if meaning := _MEANINGS.get(id(table)):
        return table, meaning
    table = table.to("cpu", compute).float().contiguous()
    short = (16 if len(table) <= 16 else 256) - len(table)
    return torch.nn.functional.pad(table, (0, short)) if short else table, 0
