"""``load``, ``load_state_dict`` and ``load_extra``."""

import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from quantkeep.adapters.registry import Registry
from quantkeep.api.portable import as_portable
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.manifest import Blueprint, model_state
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.references import Reach
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    LibraryError,
    ModelMismatchError,
    QuantkeepWarning,
    UnsupportedError,
    UsageError,
    listing,
)
from quantkeep.formats.foreign import described, open_any
from quantkeep.formats.store import Store
from quantkeep.models import blueprint
from quantkeep.models.assign import records_for
from quantkeep.models.attachments import unwrap
from quantkeep.models.parallel import is_sharded, spans_ranks
from quantkeep.models.placement import Device, as_device, skeleton_placement
from quantkeep.models.restore import restore
from quantkeep.progress import Progress
from quantkeep.tensors.decoder import CPU, Decoder

Provided = Mapping[str, Tensor]
"""By name, the sharded tensors that stand for saved ones. They are filled in another step."""
_NONE: Provided = MappingProxyType({})


def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    device: Device | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    strict: bool = True,
    verify: bool = True,
    trusted: Iterable[type] = (),
    portable: bool = False,
    revision: str | None = None,
    progress: Progress = False,
) -> nn.Module:
    """Restore a model as it was saved: quantized, tied, and with its dtypes and training flags.

    Use the return value, since some libraries replace the root module. If this raises, ``model``
    is unchanged. Weights are mapped copy-on-write, so training them leaves the files alone.

    Args:
        path: A folder, a ``.safetensors`` file, a URL or a hub id.
        model: The float architecture, with any weights or on the meta device. Without it, the
            model is built from the saved transformers or diffusers config. If it is sharded, every
            rank makes this call, and reads only its own part.
        device: Where to put the tensors. By default, where ``model`` has its own, or on the CPU.
        device_map: ``"auto"`` or a map from modules to devices, as in accelerate. Modules on
            ``"disk"`` are read from the checkpoint's own files at each forward.
        max_memory: The bytes that ``"auto"`` may use on each device.
        strict: Refuse a model that differs from the saved one. ``False`` loads what fits, and
            warns about the rest.
        verify: Check every tensor against its checksum first.
        trusted: Tensor subclasses, dataclasses, named tuples and enums that no adapter knows.
        portable: Run the weights as ``QuantizedTensor``, still packed and without their library.
            This opens other tools' checkpoints too. Activations stay floats, with a warning.
        revision: The branch, tag or commit of a hub id.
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
    if device is not None and device_map is not None:
        raise UsageError("Give device or device_map, not both.")
    if model is not None and is_sharded(model):
        if device is not None or device_map is not None or portable:
            raise UsageError("A sharded model takes no device, device_map or portable.")
        options = {"strict": strict, "verify": verify, "progress": progress}
        return _sharded().load_model(path, revision, model, trusted, **options)
    checkpoint = open_any(locate(path, revision), spare=device_map is not None)
    return restore_model(
        checkpoint,
        model,
        device=device,
        device_map=device_map,
        max_memory=max_memory,
        strict=strict,
        verify=verify,
        trusted=trusted,
        portable=portable,
        progress=progress,
    )


def load_state_dict(
    path: StrPath,
    *,
    device: Device | None = None,
    verify: bool = True,
    trusted: Iterable[type] = (),
    into: Mapping[str, Any] | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> dict[str, Any]:
    """Return a saved state dict, or a saved model's parameters and persistent buffers.

    Tensor subclasses are rebuilt, and memory is shared as it was. Any safetensors file opens. The
    arguments are those of ``load``, and ``into`` is as in ``load_extra``.

    >>> import torch
    >>> from quantkeep import save
    >>> save({"bias": torch.ones(2), "step": 3}, "state.safetensors")
    >>> dict(load_state_dict("state.safetensors"))
    {'bias': tensor([1., 1.]), 'step': 3}
    """
    options: dict[str, Any] = {"device": device, "verify": verify, "progress": progress}
    if spans_ranks(into):
        return _sharded().load_state(path, revision, into, trusted, **options)
    with collector_paused():
        return decode_state(open_checkpoint(locate(path, revision)), trusted=trusted, **options)


def load_extra(
    path: StrPath,
    *,
    trusted: Iterable[type] = (),
    into: Mapping[str, Any] | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> dict[str, Any]:
    """Return what ``save`` got as ``extra``, verified and on the CPU, or ``{}`` if it got none.

    Tensors come whole. For sharded state, every rank passes ``into``, a dict of the same structure.
    Each ``DTensor`` in it is filled with this rank's part, and takes that place in the result.

    >>> from quantkeep import save
    >>> save(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    >>> load_extra("checkpoint")
    {'step': 100}
    """
    with collector_paused():
        if spans_ranks(into):
            return _sharded().load_extra(path, revision, into, trusted, progress=progress)
        return decode_extra(open_checkpoint(locate(path, revision)), trusted, progress)


def _sharded() -> Any:
    from quantkeep.api.ranks import loading

    return loading


def decode_state(
    checkpoint: Checkpoint,
    device: Device | None,
    verify: bool,
    trusted: Iterable[type],
    progress: Progress,
    provided: Provided = _NONE,
) -> dict[str, Any]:
    target = CPU if device is None else as_device(device)
    state = checkpoint.manifest.state or model_state(checkpoint.manifest)
    reach = Reach(checkpoint, provided).add_values([*state.values.values(), state.metadata])
    reach.add_tensors(key for key in state.keys if key not in state.values)
    decoder = _decoder(reach, trusted, verify, progress)
    decoder.provide(provided)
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


def decode_extra(
    checkpoint: Checkpoint, trusted: Iterable[type], progress: Progress, provided: Provided = _NONE
) -> dict[str, Any]:
    extra = checkpoint.manifest.extra
    decoder = _decoder(
        Reach(checkpoint, provided).add_values([extra]), trusted, True, progress, True
    )
    decoder.provide(provided)
    found = {} if extra is None else decoder.value(extra, "extra")
    if not isinstance(found, dict):
        raise checkpoint.corrupt("its extra is not a dict")
    return found


@collector_paused()
def restore_model(
    checkpoint: Checkpoint,
    model: nn.Module | None,
    *,
    device: Device | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    strict: bool = True,
    verify: bool = True,
    trusted: Iterable[type] = (),
    portable: bool = False,
    progress: Progress = False,
    provided: Provided = _NONE,
) -> nn.Module:
    """Do the work of ``load``. With a device map, the checkpoint must have spare mappings."""
    if max_memory is not None and not isinstance(device_map, str):
        raise UsageError("max_memory only applies to a device_map such as 'auto'.")
    hidden: dict[str, str] = {}
    if portable:
        checkpoint, hidden = as_portable(described(checkpoint, blueprint.weight_shapes))
    elif checkpoint.manifest.state and (
        checkpoint.manifest.floats or Store(checkpoint).method not in (None, "quantkeep")
    ):
        raise UnsupportedError(
            f"{checkpoint.path} holds another tool's quantized weights. Pass portable=True, or "
            "load it with that tool."
        )
    manifest = checkpoint.manifest
    reach = Reach(checkpoint, provided).add_model().add_tensors(hidden.values())
    registry = _audit(reach, trusted, {tag for r in manifest.modules for tag in r.adapters})
    if model is None:
        model = _build_model(checkpoint)
    elif strict:
        blueprint.require_same_config(unwrap(model), manifest.blueprint, checkpoint.path)
    plan = None
    if device_map is not None:
        plan = _dispatcher().plan_devices(model, checkpoint, device_map, max_memory)
    if verify:
        verify_checksums(checkpoint, reach.keys, keep=plan is None, progress=progress)

    decoder = Decoder(checkpoint, registry, for_model=True, drift=registry.drift())
    decoder.provide(provided)
    placement = plan.placement if plan else skeleton_placement(model, device)
    records = manifest.modules
    if manifest.state is not None:
        records, leftovers = records_for(model, manifest.state, decoder, placement, hidden)
        _report_leftovers(checkpoint, leftovers, strict)
    model = restore(model, records, decoder, registry, placement, strict)
    if plan:
        _dispatcher().dispatch(model, records, plan, checkpoint.on_spare_mappings(), registry)
    return model


def _dispatcher() -> Any:
    try:
        from quantkeep.models import dispatch
    except ImportError as error:
        raise LibraryError(
            "A device_map needs accelerate. Run `pip install accelerate`."
        ) from error
    return dispatch


def _build_model(checkpoint: Checkpoint) -> nn.Module:
    if saved := checkpoint.manifest.blueprint:
        if checkpoint.manifest.state:
            return blueprint.build_skeleton(saved, checkpoint.path, buffers=True).eval()
        return blueprint.build_skeleton(saved, checkpoint.path)
    config = {} if checkpoint.sealed else Store(checkpoint).config
    match config:
        case {"architectures": [str(name), *_]}:
            found = Blueprint("transformers", name, config)
            return blueprint.build_skeleton(found, checkpoint.path, buffers=True).eval()
    raise UsageError(
        f"{checkpoint.path} has no transformers or diffusers config to build a model from. "
        "Pass a float model to load into, or use load_state_dict."
    )


def _report_leftovers(checkpoint: Checkpoint, keys: list[str], strict: bool) -> None:
    message = (
        f"{checkpoint.path} holds {listing(map(repr, keys))}, which this model has no place for."
    )
    if keys and strict:
        raise ModelMismatchError(f"{message} Pass strict=False to load the rest.")
    if keys:
        warnings.warn(message, QuantkeepWarning, stacklevel=5)


def _audit(reach: Reach, trusted: Iterable[type], module_tags: Collection[str] = ()) -> Registry:
    registry = Registry(trusted, reach.checkpoint.manifest.libraries)
    registry.audit(reach.checkpoint.path, reach.tensor_tags, reach.object_tags, module_tags)
    return registry


def _decoder(
    reach: Reach, trusted: Iterable[type], verify: bool, progress: Progress, for_model: bool = False
) -> Decoder:
    registry = _audit(reach, trusted)
    if verify:
        verify_checksums(reach.checkpoint, reach.keys, keep=True, progress=progress)
    return Decoder(reach.checkpoint, registry, for_model=for_model, drift=registry.drift())
