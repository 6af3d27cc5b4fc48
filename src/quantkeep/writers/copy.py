"""Planning a copy of a checkpoint in quantkeep's format, with every tensor in one piece."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Dense, Manifest, View, model_state
from quantkeep.container.reader import Checkpoint
from quantkeep.container.writer import Blob, slices
from quantkeep.errors import UsageError
from quantkeep.formats.detect import is_gguf
from quantkeep.models.config import config_files
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import bytes_of
from quantkeep.tensors.saver import to_blob
from quantkeep.weights.scales import check_scales
from quantkeep.weights.source import Source
from quantkeep.writers.plan import Options, Plan, as_it_is, guard


def plan(source: Source, options: Options) -> Plan:
    """Store the same tensors, with checksums and a description of each quantized weight."""
    if options.dtype is not None:
        raise UsageError("Converting to quantkeep keeps every tensor as it is. Leave dtype out.")
    source = source.whole() if source.whole else source
    for weight in source.stored_layers():
        check_scales(weight, source.release)
        source.release()
    assert source.checkpoint is not None
    planned = _copy(source.checkpoint)
    planned.manifest.model_config = source.model_config
    return replace(planned, report=as_it_is(planned.manifest), keeps_layout=True)


def _copy(checkpoint: Checkpoint) -> Plan:
    manifest = checkpoint.manifest
    chunks = {} if manifest.by_library else checkpoint.chunks  # The library wants its pieces.
    pieces = {chunk.key for own in chunks.values() for chunk in own}
    blobs = [
        Blob(key, entry.dtype, entry.shape, entry.nbytes, partial(_stored, checkpoint, [key]))
        for shard in checkpoint.shards
        for key, entry in shard.header.entries.items()
        if key not in pieces and key not in chunks
    ]
    blobs += [_joined(checkpoint, name) for name in chunks]
    decoys = [key for key in manifest.decoys if key not in chunks]
    # The config of a safetensors folder is copied, so that the tool that wrote it still opens it.
    configs: dict[str, bytes | Path] = {}
    added: list[Blob] = []
    if is_gguf(checkpoint.path):
        added = [guard(key) for key in manifest.floats or () if key not in checkpoint.homes]
        configs |= config_files(manifest.model_config, quantized=True)
    elif not checkpoint.sealed:
        added = _absent_keys(checkpoint, {blob.key: blob for blob in blobs})
    elif chunks:
        added = _undeclared_ties(manifest, {blob.key: blob for blob in blobs})
    records = {
        name: Dense(parameter=r.parameter, requires_grad=r.requires_grad) if name in chunks else r
        for name, r in manifest.tensors.items()
    }
    manifest = msgspec.structs.replace(
        manifest,
        libraries=manifest.libraries or Registry().versions(),
        tensors=records,
        decoys=decoys + [blob.key for blob in added],
        shards=[],
    )
    return Plan(manifest, blobs + added, configs)


def _absent_keys(checkpoint: Checkpoint, blobs: dict[str, Blob]) -> list[Blob]:
    """Other loaders would draw random values for the subclasses and ties of ``torch.save``."""
    manifest = checkpoint.manifest
    wrapped = (key for key in (*checkpoint.pickled, *manifest.tensors) if key not in blobs)
    added = [guard(key) for key in wrapped if key in manifest.layers]
    if (recorded := manifest.model_config) is None:
        return added
    declared = ["lm_head.weight"] * bool(recorded.config.get("tie_word_embeddings"))
    return added + [
        blobs[record.base]._replace(key=key)
        for key, record in manifest.tensors.items()
        if isinstance(record, View) and record.alias and key not in declared
    ]


def _stored(checkpoint: Checkpoint, keys: list[str]) -> Iterator[memoryview]:
    for key in keys:
        for piece in slices(checkpoint.view(key)):
            yield piece
            checkpoint.release()


def _joined(checkpoint: Checkpoint, name: str) -> Blob:
    def assembled() -> Iterator[memoryview]:
        yield from bytes_of(TensorLoader(checkpoint, Registry()).tensor(name).detach())

    like = TensorLoader(checkpoint, Registry()).tensor(name, torch.device("meta"))
    chunks = sorted(checkpoint.chunks[name], key=lambda chunk: chunk.offsets)
    if any(chunk.shape[1:] != like.shape[1:] for chunk in chunks):
        return to_blob(name, like, assembled)
    return to_blob(name, like, partial(_stored, checkpoint, [chunk.key for chunk in chunks]))


def _undeclared_ties(manifest: Manifest, blobs: dict[str, Blob]) -> list[Blob]:
    """Plain transformers would draw random values for a shared weight that no config declares."""
    if manifest.model_config is None or manifest.quantized:
        return []
    tied = {*manifest.model_config.ties, *manifest.model_config.ties.values()}
    return [
        blobs[value["tensor"]]._replace(key=key)
        for key, value in model_state(manifest).values.items()
        if key not in blobs and key not in tied and isinstance(value, dict)
        if value.get("tensor") in blobs
    ]
