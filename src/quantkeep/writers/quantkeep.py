"""Planning an exact save of a model or a state dict, in quantkeep's own format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.header import METADATA_KEY
from quantkeep.container.manifest import Manifest, StateRecord, Wrapper, join
from quantkeep.container.writer import Blob
from quantkeep.errors import UsageError
from quantkeep.models.capture import capture, own_tensors, state_keys
from quantkeep.models.config import config_files, config_of, declared_ties
from quantkeep.models.floats import FloatView, float_view
from quantkeep.models.offloaded import find_deferred
from quantkeep.models.walk import Node, claim_modules, float_root
from quantkeep.tensors.memory import watch_versions
from quantkeep.tensors.pieces import Piece
from quantkeep.tensors.saver import Deferred, TensorSaver
from quantkeep.versions import blaming_old_libraries
from quantkeep.writers.plan import Plan, guard


def plan_save(source: object, extra: Mapping[str, Any] | None = None) -> Plan:
    if not (extra is None or isinstance(extra, Mapping)):
        raise UsageError(f"extra must be a dict, not a {type(extra).__name__}.")
    extra = None if extra is None else dict(extra)
    if isinstance(source, nn.Module):
        return _plan_model(source, extra)
    if isinstance(source, Mapping):
        return plan_state(source, extra)
    raise UsageError(
        f"save takes a module or a state dict and then a path, but got a {type(source).__name__}."
    )


def plan_state(
    source: Mapping[str, Any],
    extra: dict[str, Any] | None,
    deferred: Deferred | None = None,
    pieces: Mapping[int, Piece] | None = None,
) -> Plan:
    state = dict(source)
    for key in state:
        if not isinstance(key, str):
            raise UsageError(f"A state dict's keys must be strings, but one is {key!r}.")
    registry = Registry()
    saver = TensorSaver(registry, state, deferred)
    saver.pieces.update(pieces or {})
    values, layers = {}, {}
    calibrated: list[str] = []
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and key != METADATA_KEY:
            if (name := saver.add_as(value, key)) != key:
                values[key] = {"tensor": name}
            if name in saver.records and (layer := saver.describe(value)):
                layers[key] = layer
                calibrated += [key] * layer.activations
        else:
            values[key] = saver.value(value, key)
    if layers:
        saver.learn_float_dtype(state.values())
    records = {key: saver.layer(layer, key) for key, layer in layers.items()}
    metadata = saver.value(getattr(source, "_metadata", None), "_metadata")
    manifest = Manifest(
        state=StateRecord(list(state), values, metadata), layers=records, calibrated=calibrated
    )
    blobs = _finish(manifest, saver, registry, extra)
    packed = [key for key in state if key in layers or _is_wrapper(manifest, key)]
    return _plan(manifest, list(map(guard, packed)), blobs, saver, {})


@blaming_old_libraries(refusals=True)
def _plan_model(model: nn.Module, extra: dict[str, Any] | None) -> Plan:
    registry = Registry()
    nodes = claim_modules(model, registry)
    keys = state_keys(nodes)
    saver = TensorSaver(registry, keys, find_deferred(model))
    view = float_view(nodes, saver)
    captured = capture(nodes, saver, registry)
    manifest = Manifest(modules=captured.modules, layers=captured.layers)
    if captured.layers or any(node.claims for node in nodes):
        _record_floats(manifest, view, saver)
    root = float_root(nodes)
    manifest.model_config = config_of(root)
    blobs = _finish(manifest, saver, registry, extra)
    guarded = captured.quantized | {key for key in keys if _is_wrapper(manifest, key)}
    decoys = list(map(guard, sorted(guarded)))
    manifest.quantized = quantized = bool(guarded) or any(node.rebuilt for node in nodes)
    if manifest.model_config and not quantized and not saver.pieces:
        decoys += _copies(nodes, root, saver)
    side_files = config_files(manifest.model_config, quantized)
    return _plan(manifest, decoys, blobs, saver, side_files)


def _record_floats(manifest: Manifest, view: FloatView, saver: TensorSaver) -> None:
    manifest.floats = {
        key: saver.add(entry, f"{key}.value") if isinstance(entry, torch.Tensor) else None
        for key, entry in view.entries.items()
    }
    manifest.updates = {
        key: [saver.layer(update, f"{key}.update") for update in updates]
        for key, updates in view.updates.items()
    }
    manifest.calibrated, manifest.turned = view.calibrated, sorted(view.turned)


def _finish(
    manifest: Manifest, saver: TensorSaver, registry: Registry, extra: dict[str, Any] | None
) -> list[Blob]:
    with saver.adding_personal():
        manifest.extra = saver.value(extra, "extra")
    blobs = saver.finish()
    manifest.tensors, manifest.libraries = saver.records, registry.versions()
    return blobs


def _is_wrapper(manifest: Manifest, key: str) -> bool:
    return isinstance(manifest.tensors.get(key), Wrapper)


def _copies(nodes: list[Node], root: nn.Module, saver: TensorSaver) -> list[Blob]:
    """Plain transformers would draw random values for a shared weight that no config declares."""
    stored = set(saver.dense)
    for target, source in declared_ties(root):
        if source in stored:
            stored.add(target)
    return [
        saver.blob(key, tensor)
        for node in nodes
        for name, tensor in own_tensors(node.module).items()
        if (key := join(node.path, name)) not in stored
    ]


def _plan(
    manifest: Manifest,
    decoys: list[Blob],
    blobs: list[Blob],
    saver: TensorSaver,
    files: Mapping[str, bytes],
) -> Plan:
    manifest.decoys = [blob.key for blob in decoys]
    shared = {key: piece.spare for key, piece in saver.chunks.items() if piece.shared}
    own = frozenset(saver.chunks.keys() - shared.keys())
    watch = watch_versions(saver.dense | {k: p.local for k, p in saver.chunks.items()})
    return Plan(
        manifest, decoys + blobs, dict(files), shared, own, frozenset(saver.personal), watch
    )
