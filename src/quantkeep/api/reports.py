"""``inspect`` and ``verify``: what a checkpoint holds, and whether it is whole."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.layers import LayerReport, layer_reports
from quantkeep.container.manifest import Manifest, StateRecord, join
from quantkeep.container.pipelines import MODEL_INDEX, find_pipeline, verify_settings
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.container.remote import file_name, reporting
from quantkeep.container.side_files import verify_side_files
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    CorruptCheckpointError,
    UnsupportedError,
    masked,
    warn,
)
from quantkeep.formats.detect import described
from quantkeep.loaders.opening import open_stored
from quantkeep.progress import Progress


@dataclass(frozen=True)
class InspectReport:
    """What ``inspect`` found."""

    path: str
    format_version: int | None
    """``None`` where another tool wrote the files."""
    libraries: dict[str, str]
    files: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    weights: int
    """Logical values in all layers, tied ones counted once."""
    nbytes: int
    """Bytes in all layers."""
    bits_per_weight: float | None
    other_bytes: int
    """Stored bytes outside the layers, such as ``extra``."""
    models: dict[str, "InspectReport"] = field(default_factory=dict)
    """For a pipeline, each model's own report. The other fields then cover them all."""


@dataclass(frozen=True)
class VerifyReport:
    """What ``verify`` checked."""

    path: str
    files: int
    tensors: int
    nbytes: int
    checksummed: bool
    """False for another tool's files, where only the structure could be checked."""
    edited: tuple[str, ...] = ()
    """The files that were saved beside the weights, such as a config, and have changed since."""
    models: dict[str, "VerifyReport"] = field(default_factory=dict)
    """For a pipeline, each model's own report. The other fields then cover them all."""


def verify(
    path: StrPath, *, revision: str | None = None, progress: Progress = False
) -> VerifyReport:
    """Check a checkpoint's structure and every stored byte. Safetensors need no torch for it.

    Raises ``CorruptCheckpointError`` or ``CheckpointNotFoundError`` with the file and the tensor
    at fault, also for a file that was saved beside the weights and is now missing or unparsable.
    One that only differs may be an edit, and is named in the report.
    Checksums detect corruption, not tampering.
    """
    located = locate(path, revision, everything=True, pipeline="whole")
    if not (pipeline := find_pipeline(located)):
        return _verify(located, masked(path), progress)
    verify_settings(pipeline)
    models = pipeline.each(lambda x: _verify(x.path, model_path(path, x.name), progress))
    return VerifyReport(
        path=masked(path),
        files=sum(report.files for report in models.values()),
        tensors=sum(report.tensors for report in models.values()),
        nbytes=sum(report.nbytes for report in models.values()),
        checksummed=all(report.checksummed for report in models.values()),
        edited=tuple(f"{name}/{file}" for name, x in models.items() for file in x.edited),
        models=models,
    )


def model_path(pipeline: StrPath, name: str) -> str:
    """Where a report says that a pipeline's model is."""
    return f"{masked(pipeline).removesuffix(MODEL_INDEX).rstrip('/') or '.'}/{name}"


def _verify(located: Path, path: str, progress: Progress) -> VerifyReport:
    checkpoint = open_stored(located)
    with reporting("read", checkpoint.path):
        edited = verify_side_files(checkpoint) if checkpoint.path.is_dir() else ()
    verify_checksums(checkpoint, progress=progress)
    return VerifyReport(
        path=path,
        files=len(checkpoint.files),
        tensors=len(checkpoint.homes),
        nbytes=_stored_bytes(checkpoint),
        checksummed=checkpoint.sealed,
        edited=edited,
    )


@collector_paused()
def inspect(path: StrPath, *, revision: str | None = None) -> InspectReport:
    """List a checkpoint's layers from its headers alone.

    Torch is imported only to read a file of ``torch.save``, whose tensors are mapped and not read.
    """
    located = locate(path, revision, download=False, pipeline="whole")
    if not (pipeline := find_pipeline(located)):
        return _inspect(located, masked(path))
    pipeline.warn_of_absent()
    models = pipeline.each(lambda model: _inspect(model.path, model_path(path, model.name)))
    weights = sum(report.weights for report in models.values())
    nbytes = sum(report.nbytes for report in models.values())
    return InspectReport(
        path=masked(path),
        format_version=max(filter(None, (x.format_version for x in models.values())), default=None),
        libraries={name: v for report in models.values() for name, v in report.libraries.items()},
        files=tuple(f"{name}/{file}" for name, report in models.items() for file in report.files),
        layers=tuple(
            replace(x, name=join(name, x.name), tied_to=x.tied_to and join(name, x.tied_to))
            for name, report in models.items()
            for x in report.layers
        ),
        weights=weights,
        nbytes=nbytes,
        bits_per_weight=8 * nbytes / weights if weights else None,
        other_bytes=sum(report.other_bytes for report in models.values()),
        models=models,
    )


def _inspect(located: Path, path: str) -> InspectReport:
    checkpoint = open_stored(located)
    try:
        checkpoint = described(checkpoint)
    except (CorruptCheckpointError, UnsupportedError) as error:
        message = f"{error} Tensors are listed as they are stored."
        warn(message)
    layers = tuple(layer_reports(checkpoint))
    if not (layers or checkpoint.sealed):  # A trainer's file has its tensors in inner dicts.
        flat = Manifest(state=StateRecord(list(checkpoint.homes)))
        layers = tuple(layer_reports(replace(checkpoint, manifest=flat)))
    weights = sum(math.prod(layer.shape) for layer in layers if layer.tied_to is None)
    nbytes = sum(layer.nbytes for layer in layers)
    return InspectReport(
        path=path,
        format_version=seal.version if (seal := checkpoint.shards[0].header.seal) else None,
        libraries=checkpoint.manifest.libraries,
        files=tuple(map(file_name, checkpoint.files)),
        layers=layers,
        weights=weights,
        nbytes=nbytes,
        bits_per_weight=8 * nbytes / weights if weights else None,
        other_bytes=_stored_bytes(checkpoint) - nbytes,
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    if checkpoint.sealed:  # Such a file has no gaps, and may have many entries.
        return sum(shard.file.size - shard.header.size for shard in checkpoint.shards)
    return sum(e.nbytes for shard in checkpoint.shards for e in shard.header.entries.values())
