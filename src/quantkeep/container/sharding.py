"""Dividing tensors and the manifest among files, so that no header is too large for the hub."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from quantkeep.container.expansion import deflate
from quantkeep.container.header import is_torchaos
from quantkeep.container.layout import assign_shards
from quantkeep.container.writer import Blob, ShardPlan, Twin, plan_shard

_PLAIN_CHARS = 1 << 20
"""A longer manifest is deflated."""
# The hub's parsers refuse a header above 25 MB. These two share that.
_PIECE_CHARS = 10_000_000
_ENTRIES_BYTES = 14_000_000


class Group(NamedTuple):
    """The tensors of a file that holds nothing else."""

    blobs: list[Blob]
    twin: Twin | None = None

    def plan(self, number: int, count: int) -> ShardPlan:
        return plan_shard(self.blobs, number, count)._replace(twin=self.twin)


def plan_shards(
    blobs: Sequence[Blob],
    manifest: str,
    limit: int | None,
    more: int = 0,
    metadata: Mapping[str, str] | None = None,
    set_apart: Callable[[int], tuple[list[Blob], list[Group]]] | None = None,
    compact: bool = False,
) -> list[ShardPlan]:
    """Lay out files of ``limit`` bytes of tensors, or one file. ``more`` follow from elsewhere.

    ``set_apart`` divides the blobs into those that go with the manifest, of which it is told how
    many are needed, and groups that get files of their own. A ``compact`` manifest is deflated
    however short it is.
    """
    deflated = deflate(manifest) if compact or len(manifest) > _PLAIN_CHARS else ""
    # An index lists only the files that hold a key, so each piece needs a tensor beside it.
    pieces = max(1, -(-len(deflated) // _PIECE_CHARS))
    rest, apart = set_apart(pieces) if set_apart else (list(blobs), [])
    groups = [rest] if limit is None else group_blobs(rest, limit, at_least=pieces)
    count = len(groups) + len(apart) + more
    size = max(_PIECE_CHARS, -(-len(deflated) // len(groups)))
    plain = None if deflated else manifest
    return [
        plan_shard(
            group,
            at + 1,
            count,
            None if at else plain,
            deflated[at * size :][:size],
            None if at and not is_torchaos(metadata) else metadata,
        )
        for at, group in enumerate(groups)
    ] + [group.plan(number, count) for number, group in enumerate(apart, len(groups) + 1)]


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
