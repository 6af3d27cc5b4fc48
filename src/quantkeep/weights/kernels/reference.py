"""Computing the values of some rows, in torch."""

from collections.abc import Callable

import torch

from quantkeep.weights.description import Affine, Codes


def evaluate(affine: Affine) -> torch.Tensor:
    """Return the rows in the compute dtype. This is the definition that the C kernel must equal."""
    codes, compute = affine.codes, affine.compute
    values = codes.values() if isinstance(codes, Codes) else codes
    # The steps work in place, so values that are the source's own memory are copied.
    values = values.to(compute, copy=values is codes).contiguous()
    scaling = torch.Tensor.div_ if affine.divide else torch.Tensor.mul_
    operations: list[Callable[..., object]] = [torch.Tensor.sub_, scaling, torch.Tensor.add_]
    for operation, grid in zip(operations, (affine.zero, affine.scale, affine.offset), strict=True):
        if grid is not None:
            operation(*aligned(values, grid.to(compute), affine.block, affine.group_index))
    return values if affine.post is None else values.mul_(affine.post)


def aligned(
    values: torch.Tensor, grid: torch.Tensor, block: tuple[int, int], groups: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """View the values and a grid so that they broadcast."""
    (rows, columns), (tall, wide) = values.shape, block
    if len(grid) > 1 and tall > 1:
        grid = grid.repeat_interleave(tall, 0)[:rows]
    if groups is not None:
        return values, grid[:, groups.long()]
    if columns % wide == 0:
        return values.view(rows, columns // wide, wide), grid[:, :, None]
    return values, grid.repeat_interleave(min(wide, columns), 1)[:, :columns]
