"""A planned checkpoint, and writing it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from quantkeep.container.commit import commit_checkpoint
from quantkeep.container.layout import assign_shards, known_heads
from quantkeep.container.manifest import Manifest, encode_manifest
from quantkeep.container.writer import Blob
from quantkeep.errors import UsageError
from quantkeep.models import blueprint
from quantkeep.progress import Progress


@dataclass(frozen=True)
class Plan:
    """All that a save will write."""

    manifest: Manifest
    blobs: list[Blob]
    side_files: dict[str, bytes | Path] = field(default_factory=dict)


def guard(key: str) -> Blob:
    """Other loaders pass over a missing weight with a warning, but stop at a misshapen one."""
    return Blob(key, "F32", (0,), 0, memoryview(b""))


def write_plan(
    plan: Plan,
    path: Path,
    shard_limit: int,
    *,
    durable: bool = True,
    progress: Progress = False,
    variant: str | None = None,
) -> None:
    drawn = plan.manifest.blueprint
    names = blueprint.file_names(drawn.library if drawn else None, variant)
    rivals = list(itertools.takewhile(names.single.__ne__, known_heads(variant)))
    if drawn and not plan.manifest.quantized:
        rivals.append("adapter_config.json")  # Transformers would put that adapter on top.
    for head in rivals:
        if (path / head).exists():
            raise UsageError(
                f"{path / head} would make loaders return another model. Remove it, or save "
                "to another folder."
            )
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
