"""``save``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.api import sources
from quantkeep.api.exporting import plan_export, require_float_dtype
from quantkeep.api.plans import Plan, guard, write_plan
from quantkeep.container.header import METADATA_KEY
from quantkeep.container.layout import as_path, parse_size
from quantkeep.container.manifest import Manifest, StateRecord, Wrapper, join
from quantkeep.container.reader import StrPath
from quantkeep.container.system import collector_paused
from quantkeep.container.writer import Blob
from quantkeep.errors import UsageError
from quantkeep.models import blueprint
from quantkeep.models.capture import capture, own_tensors, state_keys
from quantkeep.models.floats import FloatView, float_view
from quantkeep.models.offloaded import find_absent
from quantkeep.models.parallel import spans_ranks
from quantkeep.models.survey import Node, float_root, survey
from quantkeep.progress import Progress
from quantkeep.tensors.encoder import Absent, Encoder
from quantkeep.tensors.memory import watch_versions
from quantkeep.tensors.pieces import Piece


def save(
    model_or_state_dict: nn.Module | Mapping[str, Any],
    path: StrPath,
    *,
    max_shard_size: int | str = "5GB",
    extra: Mapping[str, Any] | None = None,
    durable: bool = True,
    dequantize: bool = False,
    dtype: torch.dtype | None = None,
    strict: bool = False,
    collective: bool | None = None,
    progress: Progress = False,
) -> None:
    """Save a model or a state dict exactly, without pickle, replacing any checkpoint at ``path``.

    The model is left unchanged. Whenever the save fails or is killed, the old checkpoint or the
    new one is there, whole.

    Args:
        model_or_state_dict: A module, quantized or not, or a mapping with string keys.
        path: A folder, or one file if it ends in ``.safetensors``. Either may be a URL.
        max_shard_size: The most tensor bytes in each of a folder's files.
        extra: More state to commit with the weights, such as an optimizer's. See ``load_extra``.
        durable: Wait until the disk has the data. Without that, a save still survives a killed
            process, but not a power cut.
        dequantize: Write the float model instead, as an ordinary checkpoint that any tool opens.
        dtype: With ``dequantize``, the dtype of all float tensors.
        strict: With ``dequantize``, raise where calibrated activation scales would be lost.
        collective: Whether every rank makes this call, and each writes its own part to one file.
            That is the default for DDP and for anything that holds a ``DTensor``.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Something could not be restored exactly. Nothing has been written.
            Or another thread changed a tensor meanwhile, and the old checkpoint stays.
        StorageError: The disk is full, or refused a write.

    >>> save(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    """
    limit = parse_size(max_shard_size)
    require_float_dtype(dtype)
    if dtype is not None and not dequantize:
        raise UsageError("dtype needs dequantize=True, since an exact save casts nothing.")
    if dequantize and extra is not None:
        raise UsageError("A float export holds only the model's weights. Save extra separately.")
    if collective is None:
        collective = spans_ranks(model_or_state_dict, extra) and not dequantize
    if collective:
        if dequantize:
            raise UsageError("Ranks cannot export floats together. Save, then convert the result.")
        from quantkeep.api.ranks.saving import save_together

        return save_together(model_or_state_dict, extra, path, durable, progress)
    with collector_paused():
        if not dequantize:
            plan = plan_save(model_or_state_dict, extra)
        else:
            plan = plan_floats(model_or_state_dict, dtype, strict)
        write_plan(plan, as_path(path), limit, durable=durable, progress=progress)
    return None


def plan_floats(
    source: nn.Module | Mapping[str, Any], dtype: torch.dtype | None = None, strict: bool = False
) -> Plan:
    if isinstance(source, nn.Module):
        weights = sources.from_model(source)
        tensors = {**dict(source.named_parameters()), **dict(source.named_buffers())}
    else:
        weights, tensors = sources.from_state(source), dict(source)
    plan = plan_export(weights.admit(strict), dtype)
    return replace(plan, require_unchanged=watch_versions(tensors))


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
    absent: Absent | None = None,
    pieces: Mapping[int, Piece] | None = None,
) -> Plan:
    state = dict(source)
    for key in state:
        if not isinstance(key, str):
            raise UsageError(f"A state dict's keys must be strings, but one is {key!r}.")
    registry = Registry()
    encoder = Encoder(registry, state, absent)
    encoder.pieces.update(pieces or {})
    values, layers = {}, {}
    calibrated: list[str] = []
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and key != METADATA_KEY:
            if (name := encoder.add_as(value, key)) != key:
                values[key] = {"tensor": name}
            if name in encoder.records and (layer := encoder.describe(value)):
                layers[key] = layer
                calibrated += [key] * layer.activations
        else:
            values[key] = encoder.value(value, key)
    if layers:
        encoder.learn_float_dtype(state.values())
    records = {key: encoder.layer(layer, key) for key, layer in layers.items()}
    metadata = encoder.value(getattr(source, "_metadata", None), "_metadata")
    manifest = Manifest(
        state=StateRecord(list(state), values, metadata), layers=records, calibrated=calibrated
    )
    blobs = _finish(manifest, encoder, registry, extra)
    packed = [key for key in state if key in layers or _is_wrapper(manifest, key)]
    return _plan(manifest, list(map(guard, packed)), blobs, encoder, {})


def _plan_model(model: nn.Module, extra: dict[str, Any] | None) -> Plan:
    registry = Registry()
    nodes = survey(model, registry)
    keys = state_keys(nodes)
    encoder = Encoder(registry, keys, find_absent(model))
    view = float_view(nodes, encoder)
    captured = capture(nodes, encoder, registry)
    manifest = Manifest(modules=captured.modules, layers=captured.layers)
    if captured.layers or any(node.claims for node in nodes):
        _record_floats(manifest, view, encoder)
    root = float_root(nodes)
    manifest.blueprint = blueprint.draw_blueprint(root)
    blobs = _finish(manifest, encoder, registry, extra)
    guarded = captured.quantized | {key for key in keys if _is_wrapper(manifest, key)}
    decoys = list(map(guard, sorted(guarded)))
    manifest.quantized = quantized = bool(guarded) or any(node.rebuilt for node in nodes)
    if manifest.blueprint and not quantized and not encoder.pieces:
        decoys += _copies(nodes, root, encoder)
    side_files = blueprint.config_files(manifest.blueprint, quantized)
    return _plan(manifest, decoys, blobs, encoder, side_files)


def _record_floats(manifest: Manifest, view: FloatView, encoder: Encoder) -> None:
    manifest.floats = {
        key: encoder.add(entry, f"{key}.value") if isinstance(entry, torch.Tensor) else None
        for key, entry in view.entries.items()
    }
    manifest.updates = {
        key: [encoder.layer(update, f"{key}.update") for update in updates]
        for key, updates in view.updates.items()
    }
    manifest.calibrated, manifest.turned = view.calibrated, sorted(view.turned)


def _finish(
    manifest: Manifest, encoder: Encoder, registry: Registry, extra: dict[str, Any] | None
) -> list[Blob]:
    with encoder.adding_personal():
        manifest.extra = encoder.value(extra, "extra")
    blobs = encoder.finish()
    manifest.tensors, manifest.libraries = encoder.records, registry.versions()
    return blobs


def _is_wrapper(manifest: Manifest, key: str) -> bool:
    return isinstance(manifest.tensors.get(key), Wrapper)


def _copies(nodes: list[Node], root: nn.Module, encoder: Encoder) -> list[Blob]:
    """Plain transformers would draw random values for a shared weight that no config declares."""
    stored = set(encoder.dense)
    for target, source in blueprint.declared_ties(root):
        if source in stored:
            stored.add(target)
    return [
        encoder.blob(key, tensor)
        for node in nodes
        for name, tensor in own_tensors(node.module).items()
        if (key := join(node.path, name)) not in stored
    ]


def _plan(
    manifest: Manifest,
    decoys: list[Blob],
    blobs: list[Blob],
    encoder: Encoder,
    files: Mapping[str, bytes],
) -> Plan:
    manifest.decoys = [blob.key for blob in decoys]
    shared = {key: piece.spare for key, piece in encoder.chunks.items() if piece.shared}
    own = frozenset(encoder.chunks.keys() - shared.keys())
    watch = watch_versions(encoder.dense | {k: p.local for k, p in encoder.chunks.items()})
    return Plan(
        manifest, decoys + blobs, dict(files), shared, own, frozenset(encoder.personal), watch
    )
