"""The layout of torch's CPU int4 kernel, which depends on the processor.

Rows are taken ``block`` at a time. A block is stored column by column, two rows to a byte. In a
full block with ``halves``, row i shares its byte with row i + block / 2. Otherwise, and in a short
last block, it shares it with row i + 1. The earlier row is in the low bits.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from quantkeep.errors import UnsupportedError


class Int4Layout(NamedTuple):
    block: int
    halves: bool


LAYOUTS = [Int4Layout(block, halves) for block in (64, 32, 16) for halves in (True, False)]


@cache
def native_layout() -> Int4Layout:
    """Find this machine's layout by watching the kernel pack a known matrix."""
    seeded = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (208, 32), generator=seeded, dtype=torch.int32, device="cpu")
    packed = _pack(codes)
    for layout in LAYOUTS:
        if torch.equal(unpack(packed, layout), codes.to(torch.uint8)):
            return layout
    raise UnsupportedError(
        "This processor packs CPU int4 weights in an unknown layout, which another machine could "
        "decode wrongly. Use an unpacked int4 format."
    )


def unpack(packed: torch.Tensor, layout: Int4Layout) -> torch.Tensor:
    """Turn ``[N, K / 2]`` bytes into ``[N, K]`` codes."""
    rows, columns = packed.shape[0], packed.shape[1] * 2
    full = rows - rows % layout.block
    decoded = []
    for part, block, halves in ((packed[:full], *layout), (packed[full:], rows - full, False)):
        if len(part):
            # Transposing is the slow step, so it is done on the bytes, which are half as many.
            data = part.reshape(-1, columns, block // 2).transpose(1, 2).contiguous()
            nibbles = torch.stack([data & 15, data >> 4], dim=1 if halves else 2)
            decoded.append(nibbles.view(-1, columns))
    return decoded[0] if len(decoded) == 1 else torch.cat(decoded)


def native_attributes() -> dict[str, Any]:
    """This machine's layout, as an encoding records it."""
    layout = native_layout()
    return {"block_rows": layout.block, "halves": layout.halves}


def recorded(block: Any, halves: Any) -> Int4Layout:
    if (block, halves) not in LAYOUTS:
        raise ValueError(f"{(block, halves)!r} is not a CPU int4 layout")
    return Int4Layout(int(block), bool(halves))


def to_native(packed: torch.Tensor, saved: Any) -> torch.Tensor:
    """Repack bytes from the layout that a checkpoint recorded, if this machine has another."""
    layout = recorded(*saved)
    if packed.is_meta or layout == native_layout():
        return packed
    if not packed.is_cpu:
        raise ValueError("weights packed for the CPU can only be loaded on the CPU")
    return _pack(unpack(packed, layout).to(torch.int32))


def _pack(codes: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
