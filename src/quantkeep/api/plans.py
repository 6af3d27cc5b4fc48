"""A planned checkpoint, and writing it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from quantkeep.container.commit import commit_checkpoint
from quantkeep.container.layout import Names, assign_shards, known_heads
from quantkeep.container.manifest import Manifest, encode_manifest
from quantkeep.container.remote import reporting
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.models import blueprint
from quantkeep.progress import Progress


@dataclass(frozen=True)
class Plan:
    """All that a save will write."""

    manifest: Manifest
    blobs: list[Blob]
    side_files: dict[str, bytes | Path] = field(default_factory=dict)
    shared: dict[str, bool] = field(default_factory=dict)
    """The chunks that other ranks may hold too, each with whether an earlier box has it."""
    own: frozenset[str] = frozenset()
    """The chunks that only this rank holds."""


def guard(key: str) -> Blob:
    """Other loaders pass over a missing weight with a warning, but stop at a misshapen one."""
    return Blob(key, "F32", (0,), 0, memoryview(b""))


def head_names(manifest: Manifest, path: Path, variant: str | None = None) -> Names:
    """Name the files, unless the folder has one that loaders would take in their place."""
    drawn = manifest.blueprint
    names = blueprint.file_names(drawn.library if drawn else None, variant)
    rivals = list(itertools.takewhile(names.single.__ne__, known_heads(variant)))
    if drawn and not manifest.quantized:
        rivals.append("adapter_config.json")  # Transformers would put that adapter on top.
    with reporting("save", path):
        found = [path / name for name in rivals if (path / name).exists()]
    if found:
        raise UsageError(
            f"{found[0]} would make loaders return another model. Remove it, or save to another "
            "folder."
        )
    return names


def write_plan(
    plan: Plan,
    path: Path,
    shard_limit: int,
    *,
    durable: bool = True,
    progress: Progress = False,
    variant: str | None = None,
) -> None:
    if plan.own:
        raise UnsupportedError("This rank holds only shards. Call quantkeep.save on every rank.")
    names = head_names(plan.manifest, path, variant)
    numbers = assign_shards((blob.nbytes for blob in plan.blobs), shard_limit)
    groups: list[list[Blob]] = [[] for _ in range(max(numbers, default=0) + 1)]
    for number, blob in zip(numbers, plan.blobs, strict=True):
        groups[number].append(blob)
    commit_checkpoint(
        path,
        groups,
        encode_manifest(plan.manifest),
        names=names,
        side_files=plan.side_files,
        durable=durable,
        progress=progress,
    )
