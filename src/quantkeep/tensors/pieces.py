"""One rank's box of a tensor that is spread over several."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from quantkeep.errors import UnsupportedError

Block = tuple[int | None, ...] | int | None
"""How many of a wrapper's values one element of a part stands for.

A tuple goes by dimension, with ``None`` along one that the part does not follow. A number is for a
part that runs over the flattened values, and ``None`` for one that every rank holds whole.
"""


class Piece(NamedTuple):
    local: torch.Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the whole tensor."""
    shared: bool = False
    """Whether other ranks may hold this same box."""
    spare: bool = False
    """Whether it also belongs to a box of its wrapper that begins earlier."""


class Cut(NamedTuple):
    """How a wrapper's parts follow its values."""

    blocks: Mapping[str, Block]
    context: Any
    """As the whole tensor would have it."""
    attributes: Mapping[str, Any] | None = None
    """Its layer's attributes that depend on its shape."""


_boxes: dict[object, tuple[tuple[int, ...], bool]] = {}


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def piece_of(tensor: Any, name: str) -> Piece:
    """Return the box of a ``DTensor`` that this rank holds."""
    spec = tensor._spec
    if spec not in _boxes:
        mesh, placements = tensor.device_mesh, tensor.placements
        if any(place.is_partial() for place in placements) or mesh.get_coordinate() is None:
            raise UnsupportedError(
                f"{name!r} is a partial sum, or is not on this rank. Redistribute it first."
            )
        cuts = math.prod(mesh.size(d) for d, p in enumerate(placements) if not p.is_replicate())
        offsets = tuple(tensor.__create_chunk_list__()[0].offsets)
        _boxes[spec] = offsets, cuts != torch.distributed.get_world_size()
    return Piece(tensor._local_tensor, _boxes[spec][0], tuple(tensor.shape), _boxes[spec][1])


def part_piece(whole: Piece, part: torch.Tensor, block: Block, name: str) -> Piece:
    """Place a part of one rank's wrapper among the same part of all the others."""
    sizes = tuple(whole.local.shape)
    cut = [
        d for d, (size, total) in enumerate(zip(sizes, whole.shape, strict=True)) if size != total
    ]
    spans: Sequence[tuple[int, int, int]] = list(
        zip(whole.offsets, sizes, whole.shape, strict=True)
    )
    blocks = block if isinstance(block, tuple) else (None,) * part.ndim
    if isinstance(block, int):
        row = math.prod(whole.shape[1:])
        if any(cut):
            raise _through(name, "a flattened weight can be cut only along its first dimension")
        first, count, total = spans[0]
        spans, blocks, part = [(first * row, count * row, total * row)], (block,), part.view(-1)
    offsets, shape = [0] * part.ndim, list(part.shape)
    followed = [d for d in cut if d < len(blocks) and blocks[d]]
    for d in followed:
        (start, size, total), step = spans[d], blocks[d] or 1
        ragged = start % step or (size % step and start + size != total)
        if size and (ragged or part.shape[d] != -(-size // step)):
            raise _through(name, f"{start} to {start + size} is not whole blocks of {step} values")
        offsets[d], shape[d] = start // step, -(-total // step)
    spare = any(whole.offsets[d] for d in cut if d not in followed)
    return Piece(
        part, (*offsets,), (*shape,), whole.shared or followed != cut, whole.spare or spare
    )


def _through(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} is sharded through a quantization group or a packed word: {cause}. Choose a "
        "sharding or a group size that fits."
    )


def window(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    if tensor.shape == tuple(sizes):
        return tensor
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]
