"""GGUF's block types as forms, and packing rows into them.

The layouts are those that ``weights/encodings/gguf.py`` reads.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from quantkeep.weights.bits import pack_bits
from quantkeep.weights.description import Affine, Codes
from quantkeep.weights.schemes import SCHEMES
from quantkeep.writers import forms
from quantkeep.writers.choices import Fallback
from quantkeep.writers.forms import Form

_Q8_0 = Form("Q8_0", "symmetric", 8, 32, torch.float16)
FORMS = (
    Form("Q4_0", "symmetric", 4, 32, torch.float16),
    Form("Q4_1", "offset", 4, 32, torch.float16),
    Form("Q5_0", "symmetric", 5, 32, torch.float16),
    Form("Q5_1", "offset", 5, 32, torch.float16),
    _Q8_0,
    replace(forms.MXFP4, name="MXFP4"),
)
"""From the smallest to the largest."""
NVFP4 = replace(forms.NVFP4, name="NVFP4")
NVFP4_VALUES = 64
"""Four of its groups make a block."""
FALLBACK = Fallback(SCHEMES["q8_0"], _Q8_0)


def packed(rows: Affine, form: Form) -> torch.Tensor:
    """Return the bytes of each row: for every block, its grids and then its codes."""
    assert isinstance(rows.codes, Codes)
    codes, count = rows.codes.data.contiguous(), len(rows.scale)
    grids = (grid for grid in (rows.scale, rows.offset) if grid is not None)
    fields = [grid.to(form.dtype).contiguous().view(torch.uint8) for grid in grids]
    if form.bits == 8:
        fields.append(codes ^ 128)
    else:
        if form.bits == 5:
            fields.append(pack_bits(codes >> 4, 1))
            codes = codes & 15
        # A group's first half goes in the low nibbles. Eight codes move at once, as one word.
        halves = codes.view(-1).view(torch.int64).view(-1, 2, form.group // 16)
        fields.append((halves[:, 1] << 4).bitwise_or_(halves[:, 0]).view(torch.uint8))
    blocks = codes.numel() // (NVFP4_VALUES if form == NVFP4 else form.group)
    return torch.cat([field.reshape(blocks, -1) for field in fields], 1).view(count, -1)


def interleaved(runs: Iterable[torch.Tensor], head: int) -> Iterator[torch.Tensor]:
    """Reorder each head's rows as ``0, h/2, 1, h/2 + 1, ...``, which llama.cpp rotates in pairs."""
    rest = None
    for run in runs:
        rows = run if rest is None or not len(rest) else torch.cat([rest, run])
        whole = len(rows) - len(rows) % head
        if whole:
            yield rows[:whole].unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        rest = rows[whole:].clone()
