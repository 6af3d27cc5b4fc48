"""The size and scheme of each layer, from headers and the manifest alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantkeep.container.chunks import whole_bytes
from quantkeep.container.dtypes import DTYPES
from quantkeep.container.manifest import (
    Chunked,
    Dense,
    Manifest,
    View,
    Wrapper,
    join,
    persistent_tensors,
    places,
)
from quantkeep.container.reader import Checkpoint
from quantkeep.container.references import Dependencies

_BITS = {dtype.name: dtype.bits for dtype in DTYPES.values()}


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


def _named_tensors(manifest: Manifest) -> Iterator[tuple[str, str | None]]:
    """Yield each key with its tensor's name, or with ``None`` where a layer describes it."""
    if manifest.state and manifest.floats is not None:  # Another tool's weights, described.
        yield from manifest.floats.items()
    elif state := manifest.state:
        for key, value in state.entries().items():
            match value:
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
            if (layer := manifest.layers.get(key)) is None:
                raise checkpoint.corrupt(f"the manifest does not describe {key!r}")
            scheme, shape, names = layer.scheme, layer.shape, list(layer.parts.values())
        else:
            (scheme, shape), names = geometry_of(checkpoint, name), [name]
        # A reader's views divide a stored tensor among layers, which does not tie them.
        shares = _shares(manifest, names) if manifest.state and manifest.floats else {}
        names = [name for name in names if name not in shares]
        if len(names) == 1 and not isinstance(
            manifest.tensors.get(names[0]), Wrapper | View | Chunked
        ):
            stored, cut = [name for name in names if name in checkpoint.homes], []
        else:
            needs = Dependencies(checkpoint, with_chunks=False).add_tensors(names)
            stored, cut = sorted(needs.keys), sorted(needs.records)
        sizes = {part: checkpoint.entry(part).nbytes for part in stored} | shares
        for part in cut:
            if isinstance(record := manifest.tensors[part], Chunked) and 0 not in record.shape:
                sizes[part] = whole_bytes(record)
        tied_to = owners.get(max(sizes, key=sizes.__getitem__)) if sizes else None
        nbytes = sum(size for part, size in sizes.items() if owners.setdefault(part, key) == key)
        count = math.prod(shape)
        bits = 8 * sum(sizes.values()) / count if count and tied_to is None else None
        yield LayerReport(key, scheme, name is None, shape, nbytes, bits, tied_to)


def _shares(manifest: Manifest, names: list[str]) -> dict[str, int]:
    return {
        name: math.prod(view.shape) * _BITS[view.dtype] // 8
        for name in names
        if isinstance(view := manifest.tensors.get(name), View)
        if not view.alias and view.dtype in _BITS
    }


def geometry_of(checkpoint: Checkpoint, name: str) -> tuple[str, tuple[int, ...]]:
    record = checkpoint.manifest.tensors.get(name)
    if record is None or isinstance(record, Dense):
        entry = checkpoint.entry(name)
        return DTYPES[entry.dtype].name, entry.shape
    if isinstance(record, Wrapper):
        return record.type.rpartition(".")[2], record.shape
    return record.dtype, record.shape
