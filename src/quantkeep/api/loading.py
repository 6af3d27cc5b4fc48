"""``load``, ``load_state_dict`` and ``load_extra``."""

import json
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.manifest import Blueprint, StateRecord, join, persistent_tensors, places
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.references import Reach, check_references
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    ModelMismatchError,
    QuantkeepWarning,
    UnsupportedError,
    UsageError,
    listing,
)
from quantkeep.models import blueprint
from quantkeep.models.assign import records_for
from quantkeep.models.attachments import unwrap
from quantkeep.models.placement import Device, as_device, skeleton_placement
from quantkeep.models.restore import Placement, restore
from quantkeep.progress import Progress
from quantkeep.tensors.decoder import CPU, Decoder


def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    device: Device | None = None,
    strict: bool = True,
    verify: bool = True,
    trusted: Iterable[type] = (),
    progress: Progress = False,
) -> nn.Module:
    """Restore a model as it was saved: quantized, tied, and with its dtypes and training flags.

    Use the return value, since some libraries replace the root module. If this raises, ``model``
    is unchanged. Weights are mapped copy-on-write, so training them leaves the files alone.

    Args:
        path: A folder or a ``.safetensors`` file.
        model: The float architecture, with any weights or on the meta device. Without it, the
            model is built from the saved transformers or diffusers config.
        device: Where to put the tensors. By default, where ``model`` has its own, or on the CPU.
        strict: Refuse a model that differs from the saved one. ``False`` loads what fits, and
            warns about the rest.
        verify: Check every tensor against its checksum first.
        trusted: Tensor subclasses, dataclasses, named tuples and enums that no adapter knows.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        CorruptCheckpointError: A file is damaged, or belongs to another save.
        ModelMismatchError: ``model`` is another architecture.
        UntrustedError: The checkpoint names a class that is not in ``trusted``.
        LibraryError: Its quantization library is missing, or too different.

    >>> from quantkeep import save
    >>> save(nn.Linear(4, 4), "checkpoint")
    >>> load("checkpoint", nn.Linear(4, 4, device="meta")).weight.device
    device(type='cpu')
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise UsageError(
            f"load takes a path and then a module, but got a {type(model).__name__}. "
            "For a state dict, use load_state_dict."
        )
    with collector_paused():
        checkpoint = open_checkpoint(path)
        decoder, registry = open_model(checkpoint, trusted, verify, progress)
        if model is None:
            model = build_model(checkpoint)
        elif strict:
            blueprint.require_same_config(unwrap(model), checkpoint.manifest.blueprint, path)
        return fill_model(model, decoder, registry, skeleton_placement(model, device), strict)


def load_state_dict(
    path: StrPath,
    *,
    device: Device | None = None,
    verify: bool = True,
    trusted: Iterable[type] = (),
    progress: Progress = False,
) -> dict[str, Any]:
    """Return a saved state dict, or a saved model's parameters and persistent buffers.

    Tensor subclasses are rebuilt, and memory is shared as it was. Any safetensors file opens. The
    arguments are those of ``load``.

    >>> from quantkeep import save
    >>> save({"bias": torch.ones(2), "step": 3}, "state.safetensors")
    >>> dict(load_state_dict("state.safetensors"))
    {'bias': tensor([1., 1.]), 'step': 3}
    """
    target = CPU if device is None else as_device(device)
    with collector_paused():
        checkpoint = open_checkpoint(path)
        state = checkpoint.manifest.state or _model_state(checkpoint)
        reach = Reach(checkpoint).add_values([*state.values.values(), state.metadata])
        reach.add_tensors(key for key in state.keys if key not in state.values)
        decoder, _ = _audited(reach, trusted, verify, progress)
        loaded = {
            key: decoder.value(state.values[key], repr(key), target)
            if key in state.values
            else decoder.tensor(key, target)
            for key in state.keys
        }
    if checkpoint.manifest.modules:
        # As Module.state_dict does. Wrapper subclasses need not support detach, so they stay.
        return {k: v.detach() if type(v) is nn.Parameter else v for k, v in loaded.items()}
    if state.metadata is None:
        return loaded
    ordered = OrderedDict(loaded)
    ordered._metadata = decoder.value(state.metadata, "_metadata")  # type: ignore[attr-defined]
    return ordered


def load_extra(
    path: StrPath, *, trusted: Iterable[type] = (), progress: Progress = False
) -> dict[str, Any]:
    """Return what ``save`` got as ``extra``, verified and on the CPU, or ``{}`` if it got none.

    >>> from quantkeep import save
    >>> save(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    >>> load_extra("checkpoint")
    {'step': 100}
    """
    with collector_paused():
        checkpoint = open_checkpoint(path)
        extra = checkpoint.manifest.extra
        decoder, _ = _audited(Reach(checkpoint).add_values([extra]), trusted, True, progress, True)
        return decoder.value(extra, "extra") or {}


def open_model(
    checkpoint: Checkpoint, trusted: Iterable[type], verify: bool, progress: Progress
) -> tuple[Decoder, Registry]:
    """Check everything that restoring the model will touch."""
    check_references(checkpoint)
    if not checkpoint.sealed and "quantization_config" in _foreign_config(checkpoint):
        raise UnsupportedError(
            f"{checkpoint.path} is another tool's quantized checkpoint. Load it with that tool, "
            "and save the model with quantkeep."
        )
    tags = {tag for record in checkpoint.manifest.modules for tag in record.adapters}
    return _audited(Reach(checkpoint).add_model(), trusted, verify, progress, True, tags)


def build_model(checkpoint: Checkpoint) -> nn.Module:
    if saved := checkpoint.manifest.blueprint:
        return blueprint.build_skeleton(saved, checkpoint.path)
    config = {} if checkpoint.sealed else _foreign_config(checkpoint)
    match config:
        case {"architectures": [str(name), *_]}:
            # Other tools do not store non-persistent buffers, so those must be computed.
            found = Blueprint("transformers", name, config)
            return blueprint.build_skeleton(found, checkpoint.path, "cpu").eval()
    raise UsageError(
        f"{checkpoint.path} has no transformers or diffusers config to build a model from. "
        "Pass a float model to load into, or use load_state_dict."
    )


def fill_model(
    model: nn.Module, decoder: Decoder, registry: Registry, placement: Placement, strict: bool
) -> nn.Module:
    manifest = decoder.checkpoint.manifest
    records = manifest.modules
    if manifest.state is not None:
        records, leftovers = records_for(model, manifest.state, decoder, placement)
        if leftovers:
            message = (
                f"{decoder.checkpoint.path} holds {listing(map(repr, leftovers))}, which this "
                "model has no place for."
            )
            if strict:
                raise ModelMismatchError(f"{message} Pass strict=False to load the rest.")
            warnings.warn(message, QuantkeepWarning, stacklevel=3)
    return restore(model, records, decoder, registry, placement, strict)


def _audited(
    reach: Reach,
    trusted: Iterable[type],
    verify: bool,
    progress: Progress,
    for_model: bool = False,
    module_tags: Iterable[str] = (),
) -> tuple[Decoder, Registry]:
    checkpoint = reach.checkpoint
    registry = Registry(trusted, checkpoint.manifest.libraries)
    registry.audit(checkpoint.path, reach.tensor_tags, reach.object_tags, set(module_tags))
    if verify:
        verify_checksums(checkpoint, reach.keys, keep=True, progress=progress)
    return Decoder(checkpoint, registry, for_model=for_model, drift=registry.drift()), registry


def _model_state(checkpoint: Checkpoint) -> StateRecord:
    values = {}
    for place in places(checkpoint.manifest.modules):
        for local, name in persistent_tensors(place.record).items():
            values[join(place.path, local)] = {"tensor": name}
        match place.record.custom_state:
            case {"dict": list(items)}:
                for local, value in zip(items[::2], items[1::2], strict=False):
                    values[join(place.path, str(local))] = value
    return StateRecord(list(values), values)


def _foreign_config(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        config = json.loads((checkpoint.shards[0].path.parent / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
