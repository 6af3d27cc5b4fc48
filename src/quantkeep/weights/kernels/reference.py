"""Computing the values of some rows, in torch."""

from collections.abc import Callable

import torch

from quantkeep.weights.description import Affine, Codes


def evaluate(affine: Affine) -> torch.Tensor:
    """Return the rows in the compute dtype. This is the definition that the C kernel must equal."""
    codes, compute = affine.codes, affine.compute
    values = (
        codes.values().to(compute) if isinstance(codes, Codes) else codes.to(compute, copy=True)
    )
    steps: list[tuple[Callable[..., torch.Tensor], torch.Tensor | None]] = [
        (torch.Tensor.sub_, affine.zero),
        (torch.Tensor.div_ if affine.divide else torch.Tensor.mul_, affine.scale),
        (torch.Tensor.add_, affine.offset),
    ]
    values = values.contiguous()
    for operation, operand in steps:
        if operand is not None:
            operation(*_aligned(values, operand.to(compute), affine))
    return values if affine.post is None else values.mul_(affine.post)


def _aligned(
    values: torch.Tensor, grid: torch.Tensor, affine: Affine
) -> tuple[torch.Tensor, torch.Tensor]:
    """View the values and a grid so that they broadcast."""
    (rows, columns), (tall, wide) = values.shape, affine.block
    if len(grid) > 1 and tall > 1:
        grid = grid.repeat_interleave(tall, 0)[:rows]
    if affine.group_index is not None:
        return values, grid[:, affine.group_index.long()]
    if columns % wide == 0:
        return values.view(rows, columns // wide, wide), grid[:, :, None]
    return values, grid.repeat_interleave(min(wide, columns), 1)[:, :columns]
