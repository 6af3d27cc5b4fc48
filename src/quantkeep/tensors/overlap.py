"""Finding tensors whose memory overlaps, so that it is stored once and shared again on load."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from quantkeep.tensors.memory import is_dense, span


class Extent(NamedTuple):
    """A tensor's first byte in its storage, and the byte after its last."""

    name: str
    start: int
    end: int


class Overlap(NamedTuple):
    members: list[Extent]
    base: str | None
    """A member that covers all the others, if there is one."""
    start: int
    end: int


def find_overlaps(tensors: Mapping[str, torch.Tensor]) -> Iterator[Overlap]:
    """Group overlapping tensors. Disjoint slices of one storage stay apart."""
    by_storage: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        by_storage.setdefault(torch._C._storage_id(tensor), []).append(name)  # type: ignore[attr-defined]
    for names in by_storage.values():
        if len(names) > 1:
            extents = [_extent(name, tensors[name]) for name in names if _can_share(tensors[name])]
            for members in _clusters(extents):
                if len(members) > 1:
                    yield _overlap(members, tensors)


def _can_share(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _extent(name: str, tensor: torch.Tensor) -> Extent:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return Extent(name, start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize)


def _clusters(extents: list[Extent]) -> list[list[Extent]]:
    clusters: list[list[Extent]] = []
    reached = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        if extent.start >= reached:
            clusters.append([])
        clusters[-1].append(extent)
        reached = max(reached, extent.end)
    return clusters


def _overlap(members: list[Extent], tensors: Mapping[str, torch.Tensor]) -> Overlap:
    # Every member's offset must be a whole number of its own elements.
    widest = max(tensors[member.name].itemsize for member in members)
    start = members[0].start // widest * widest
    end = max(member.end for member in members)
    for name, first, last in members:
        if (first, last) == (start, end) and is_dense(tensors[name].shape, tensors[name].stride()):
            return Overlap(members, name, start, end)
    return Overlap(members, None, start, end)
