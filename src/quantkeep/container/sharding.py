"""Dividing tensors and the manifest among files, so that no header is too large for the hub."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from quantkeep.container.expansion import deflate
from quantkeep.container.layout import assign_shards
from quantkeep.container.writer import Blob, ShardPlan, plan_shard

_PLAIN_CHARS = 1 << 20
"""A longer manifest is deflated."""
# The hub's parsers refuse a header above 25 MB. These two share that.
_PIECE_CHARS = 10_000_000
_ENTRIES_BYTES = 14_000_000


def plan_shards(
    blobs: Sequence[Blob],
    manifest: str,
    limit: int | None,
    more: int = 0,
    metadata: Mapping[str, str] | None = None,
) -> list[ShardPlan]:
    """Lay out files of ``limit`` bytes of tensors, or one file. ``more`` follow from elsewhere."""
    deflated = deflate(manifest) if len(manifest) > _PLAIN_CHARS else ""
    groups = [list(blobs)]
    if limit is not None:
        # An index lists only the files that hold a key, so each piece needs a tensor beside it.
        groups = group_blobs(blobs, limit, at_least=-(-len(deflated) // _PIECE_CHARS))
    size = max(_PIECE_CHARS, -(-len(deflated) // len(groups)))
    plain = None if deflated else manifest
    return [
        plan_shard(
            group,
            at + 1,
            len(groups) + more,
            None if at else plain,
            deflated[at * size :][:size],
            None if at else metadata,
        )
        for at, group in enumerate(groups)
    ]


def group_blobs(
    blobs: Sequence[Blob], limit: int = sys.maxsize, at_least: int = 1
) -> list[list[Blob]]:
    """Keep the order. There are fewer groups than ``at_least`` only where blobs run out."""
    groups = [
        part
        for group in _cut(blobs, [blob.nbytes for blob in blobs], limit)
        for part in _cut(group, list(map(_entry_size, group)), _ENTRIES_BYTES)
    ] or [[]]
    while len(groups) < min(at_least, len(blobs)):
        at = max(range(len(groups)), key=lambda at: len(groups[at]))
        half = len(groups[at]) // 2
        groups[at : at + 1] = groups[at][:half], groups[at][half:]
    return groups


def _cut(blobs: Sequence[Blob], sizes: list[int], limit: int) -> Iterator[list[Blob]]:
    groups: dict[int, list[Blob]] = {}
    for number, blob in zip(assign_shards(sizes, limit), blobs, strict=True):
        groups.setdefault(number, []).append(blob)
    return iter(groups.values())


def _entry_size(blob: Blob) -> int:
    """An upper bound: the key as JSON, the fixed text, the offsets, the digest and the shape."""
    return len(ascii(blob.key)) + 100 + 11 * len(blob.shape)
