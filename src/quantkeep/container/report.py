"""``inspect`` and ``verify``: what a checkpoint holds, and whether it is whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantkeep.container.checksums import verify_checksums
from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import FORMAT_VERSION
from quantkeep.container.hub import locate
from quantkeep.container.manifest import (
    Dense,
    Manifest,
    View,
    Wrapper,
    join,
    persistent_tensors,
    places,
)
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.references import Reach, check_references
from quantkeep.progress import Progress


@dataclass(frozen=True)
class LayerReport:
    """One weight or buffer, with all the tensors that encode it."""

    name: str
    scheme: str
    """The quantization scheme, or the dtype of a plain tensor."""
    quantized: bool
    shape: tuple[int, ...]
    """The logical shape, however the values are packed."""
    nbytes: int
    """Stored bytes that no earlier layer has counted."""
    bits_per_weight: float | None
    """Scales and zero points included. ``None`` for an empty or a tied tensor."""
    tied_to: str | None
    """The earlier layer whose memory it shares."""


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


def verify(
    path: StrPath, *, revision: str | None = None, progress: Progress = False
) -> VerifyReport:
    """Check a checkpoint's structure and every stored byte, without importing torch.

    Raises ``CorruptCheckpointError`` or ``CheckpointNotFoundError`` with the file and the tensor
    at fault. Checksums detect corruption, not tampering.
    """
    checkpoint = open_checkpoint(locate(path, revision))
    check_references(checkpoint)
    verify_checksums(checkpoint, keep=False, progress=progress)
    return VerifyReport(
        path=str(path),
        files=len(checkpoint.shards),
        tensors=len(checkpoint.homes),
        nbytes=_stored_bytes(checkpoint),
        checksummed=checkpoint.sealed,
    )


def inspect(path: StrPath, *, revision: str | None = None) -> InspectReport:
    """List a checkpoint's layers from its headers alone, without importing torch."""
    checkpoint = open_checkpoint(locate(path, revision))
    check_references(checkpoint)
    layers = tuple(layer_reports(checkpoint))
    weights = sum(math.prod(layer.shape) for layer in layers if layer.tied_to is None)
    nbytes = sum(layer.nbytes for layer in layers)
    return InspectReport(
        path=str(path),
        format_version=FORMAT_VERSION if checkpoint.sealed else None,
        libraries=checkpoint.manifest.libraries,
        files=tuple(shard.path.name for shard in checkpoint.shards),
        layers=layers,
        weights=weights,
        nbytes=nbytes,
        bits_per_weight=8 * nbytes / weights if weights else None,
        other_bytes=_stored_bytes(checkpoint) - nbytes,
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(len(shard.memory) - shard.header.size for shard in checkpoint.shards)


def _named_tensors(manifest: Manifest) -> Iterator[tuple[str, str | None]]:
    """Yield each key with its tensor's name, or with ``None`` where a layer describes it."""
    if state := manifest.state:
        for key in state.keys:
            match state.values.get(key, {"tensor": key}):
                case {"tensor": str(name)}:
                    yield key, None if key in manifest.layers else name
    parts = {name for layer in manifest.layers.values() for name in layer.parts.values()}
    owned: dict[str, list[str]] = {}
    for key in manifest.layers:
        owned.setdefault(key.rpartition(".")[0], []).append(key)
    for place in places(manifest.modules):
        for key in owned.pop(place.float_path, []):
            yield key, None
        for local, name in persistent_tensors(place.record).items():
            key = join(place.float_path, local)
            if key not in manifest.layers and name not in parts:
                yield key, name


def layer_reports(checkpoint: Checkpoint) -> Iterator[LayerReport]:
    manifest = checkpoint.manifest
    owners: dict[str, str] = {}
    for key, name in _named_tensors(manifest):
        if name is None:
            layer = manifest.layers[key]
            scheme, shape, names = layer.scheme, layer.shape, list(layer.parts.values())
        else:
            (scheme, shape), names = _describe(checkpoint, name), [name]
        if len(names) == 1 and not isinstance(manifest.tensors.get(names[0]), Wrapper | View):
            stored = [name for name in names if name in checkpoint.homes]
        else:
            stored = sorted(Reach(checkpoint).add_tensors(names).keys)
        sizes = {part: checkpoint.entry(part).nbytes for part in stored}
        tied_to = owners.get(max(sizes, key=sizes.__getitem__)) if sizes else None
        nbytes = sum(size for part, size in sizes.items() if owners.setdefault(part, key) == key)
        count = math.prod(shape)
        bits = 8 * sum(sizes.values()) / count if count and tied_to is None else None
        yield LayerReport(key, scheme, name is None, shape, nbytes, bits, tied_to)


def _describe(checkpoint: Checkpoint, name: str) -> tuple[str, tuple[int, ...]]:
    record = checkpoint.manifest.tensors.get(name)
    if record is None or isinstance(record, Dense):
        entry = checkpoint.entry(name)
        return DTYPES[entry.dtype].name, entry.shape
    if isinstance(record, Wrapper):
        return record.type.rpartition(".")[2], record.shape
    return record.dtype, record.shape
