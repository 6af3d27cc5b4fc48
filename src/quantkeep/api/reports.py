"""``inspect`` and ``verify``: what a checkpoint holds, and whether it is whole."""

import math
from dataclasses import dataclass, replace

from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.layers import LayerReport, layer_reports
from quantkeep.container.manifest import Manifest, StateRecord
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


def verify(
    path: StrPath, *, revision: str | None = None, progress: Progress = False
) -> VerifyReport:
    """Check a checkpoint's structure and every stored byte. Safetensors need no torch for it.

    Raises ``CorruptCheckpointError`` or ``CheckpointNotFoundError`` with the file and the tensor
    at fault, also for a file that was saved beside the weights and is now missing or unparsable.
    One that only differs may be an edit, and is named in the report.
    Checksums detect corruption, not tampering.
    """
    checkpoint = open_stored(locate(path, revision, everything=True))
    with reporting("read", checkpoint.path):
        edited = verify_side_files(checkpoint) if checkpoint.path.is_dir() else ()
    verify_checksums(checkpoint, progress=progress)
    return VerifyReport(
        path=masked(path),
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
    checkpoint = open_stored(locate(path, revision, download=False))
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
        path=masked(path),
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
