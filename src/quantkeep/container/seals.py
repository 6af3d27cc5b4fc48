"""Checking that a checkpoint's files are those of one save, and taking its manifest from them."""

from collections.abc import Mapping
from pathlib import Path

from quantkeep.container.expansion import check_unfolding, inflate
from quantkeep.container.header import DAMAGE_REMEDY, Header, Seal, split_digests
from quantkeep.container.layout import Index
from quantkeep.container.manifest import Manifest, decode_manifest
from quantkeep.container.remote import file_name
from quantkeep.errors import CorruptCheckpointError


def sealed_manifest(
    head: Path, index: Index | None, headers: Mapping[Path, Header], where: str
) -> Manifest | None:
    """Return ``None`` for another tool's files."""
    seals = {path: header.seal for path, header in headers.items() if header.seal}
    stamp = index.stamp if index else None
    if not seals and stamp is None:
        return None
    for path in headers.keys() - seals.keys():
        raise _stranger(path, head)
    first = min(seals, key=lambda path: seals[path].number)
    seal = seals[first]
    if seal.version == 1:
        for path in (path for path in seals if seals[path].stamp != (stamp or seal.stamp)):
            raise _stranger(path, head)
    if seal.number != 1 or seal.count != len(seals):
        remedy = DAMAGE_REMEDY if index else "Open the folder that holds them all"
        raise CorruptCheckpointError(
            f"{head} gives {len(seals)} of the {seal.count} shards of its save. {remedy}."
        )
    if seal.version == 1:
        return _version_1(head, headers, seals, where)
    if stamp not in (None, headers[first].checksum):
        raise _stranger(first, head)
    ordered = _in_order(head, headers, [headers[first].checksum, *split_digests(seal.others)])
    pieces = "".join(seals[path].deflated or "" for path in ordered)
    return _decoded(inflate(pieces, where) if pieces else seal.manifest or "", where)


def _version_1(
    head: Path, headers: Mapping[Path, Header], seals: Mapping[Path, Seal], where: str
) -> Manifest:
    """Its ranks chose their stamp before they knew their contents, so its manifest lists them."""
    ordered = sorted(seals, key=lambda path: seals[path].number)
    for number, path in enumerate(ordered, start=1):
        if seals[path].number != number:
            raise _stranger(path, head)
    manifest = _decoded(seals[ordered[0]].manifest or "", where)
    if manifest.shards:
        _in_order(head, headers, [headers[ordered[0]].checksum, *manifest.shards])
    return manifest


def _in_order(head: Path, headers: Mapping[Path, Header], listed: list[str | None]) -> list[Path]:
    unclaimed = {checksum: at for at, checksum in enumerate(listed)}
    positions = {}
    for path, header in headers.items():
        if header.checksum not in unclaimed:
            raise _stranger(path, head)
        positions[path] = unclaimed.pop(header.checksum)
    return sorted(positions, key=positions.__getitem__)


def _decoded(text: str, where: str) -> Manifest:
    manifest = decode_manifest(text, where)
    check_unfolding(manifest, len(text), where)
    return manifest


def _stranger(path: Path, head: Path) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{path} is from another save than {file_name(head)}. {DAMAGE_REMEDY}."
    )
