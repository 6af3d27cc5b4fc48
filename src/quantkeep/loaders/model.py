"""Restoring a model from an open checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.container.references import Dependencies
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    LibraryError,
    ModelMismatchError,
    UnsupportedError,
    UntrustedError,
    UsageError,
    listing,
    warn,
)
from quantkeep.formats.detect import described
from quantkeep.formats.protocol import StoredFiles
from quantkeep.loaders.portable import as_portable
from quantkeep.loaders.renamed import in_model_names
from quantkeep.loaders.state import NONE_PROVIDED, Provided, audited
from quantkeep.models.assign import records_for
from quantkeep.models.attachments import unwrap
from quantkeep.models.choices import Choices, choices_of, no_choices
from quantkeep.models.config import build_skeleton, library_of_model, weight_shapes
from quantkeep.models.groups import require_own_weights
from quantkeep.models.placement import Device, skeleton_placement
from quantkeep.models.reinstate import Reinstatement
from quantkeep.models.restore import restore
from quantkeep.models.room import making_room
from quantkeep.models.same_config import require_same_config
from quantkeep.models.upgrade import add_buffers, other_version, upgraded
from quantkeep.progress import Progress
from quantkeep.quant.inputs import quantize_recorded_inputs
from quantkeep.tensors.loader import CPU, TensorLoader, read_ahead
from quantkeep.tensors.types import Trusted
from quantkeep.versions import blaming_old_libraries


@collector_paused()
@blaming_old_libraries()
def restore_model(
    checkpoint: Checkpoint,
    model: nn.Module | None,
    *,
    device: Device | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    strict: bool = True,
    verify: bool = True,
    trusted: Iterable[Trusted] = (),
    portable: bool = False,
    progress: Progress = False,
    provided: Provided = NONE_PROVIDED,
    pretrained: bool = False,
    same_config: bool = True,
) -> nn.Module:
    """Do the work of ``load``.

    For ``from_pretrained``, the config may differ as the user asked, and missing code is a warning,
    since the user has no way to supply any.
    """
    if max_memory is not None and not isinstance(device_map, str):
        raise UsageError("max_memory only applies to a device_map such as 'auto'.")
    if model is not None:
        require_own_weights(model, "load into")
    hidden: dict[str, str] = {}
    saved = checkpoint.manifest.modules
    if portable:
        shapes = partial(weight_shapes, checkpoint)
        checkpoint, hidden = as_portable(described(checkpoint, shapes))
    elif checkpoint.manifest.state and (
        any(key != name for key, name in (checkpoint.manifest.floats or {}).items())
        or checkpoint.manifest.turned
        or checkpoint.pickled
        or StoredFiles(checkpoint).method not in (None, "quantkeep")
    ):
        raise UnsupportedError(
            f"{checkpoint.path} holds another tool's quantized weights. Pass portable=True, or "
            "load it with that tool."
        )
    manifest = checkpoint.manifest
    needs = Dependencies(checkpoint, provided).add_model().add_tensors(hidden.values())
    if portable:
        needs.add_values(v for r in saved for v in (r.attributes, *r.rank_attributes))
    with _offering_portable(checkpoint):
        registry = audited(needs, trusted, {tag for r in manifest.modules for tag in r.adapters})
    choices: Choices = no_choices
    is_built = model is None
    if model is None:
        model = _build_model(checkpoint)
    else:
        if strict and same_config and not pretrained:
            require_same_config(unwrap(model), checkpoint)
        if any(record.attributes for record in saved):
            choices = choices_of(model, checkpoint)
    registry.functions.skeleton = model
    is_foreign = bool(saved and other_version(checkpoint))
    if is_foreign and not portable:
        with _offering_portable(checkpoint):
            checkpoint = upgraded(checkpoint, unwrap(model))
        manifest, saved = checkpoint.manifest, checkpoint.manifest.modules
    if is_foreign and library_of_model(unwrap(model)):
        add_buffers(unwrap(model), checkpoint, hidden)
    plan = None
    if device_map is not None:
        plan = _dispatcher().plan_devices(model, checkpoint, device_map, max_memory)
        checkpoint = plan.with_disk_mapped(checkpoint)
    placement = plan.placement if plan else skeleton_placement(model, device)
    # A load that leaves tensors out, or sends them elsewhere, may have no room for them all.
    keep = strict and all(placement(path) == CPU for path, _ in unwrap(model).named_modules())
    ready = read_ahead(checkpoint, needs.keys, verify, progress, keep)

    new_loader = partial(
        TensorLoader, checkpoint, registry, for_model=True, drift=registry.drift(), ready=ready
    )
    (loader := new_loader()).provide(provided)
    steps = Reinstatement(saved, loader, placement, choices, portable, strict and not pretrained)
    records, made = manifest.modules, dict[str, Tensor]()
    with making_room(model, None if strict else manifest, loader.forget):
        if (state := manifest.state) is not None:
            if not saved or is_foreign:
                state, made = in_model_names(
                    unwrap(model), state, new_loader, placement, bool(saved)
                )
                loader.provide(made)
            records, leftovers = records_for(model, state, loader, placement, hidden)
            _report_leftovers(checkpoint, leftovers, strict)
        with _offering_portable(checkpoint):
            model = restore(model, records, loader, registry, placement, strict, steps)
    if state is not None and not portable:
        quantize_recorded_inputs(model)
    if is_built and not (saved or portable or plan):
        _unmix_halves(model)
    if plan:
        for record in records if made else ():  # No file holds these as they are, so they stay.
            record.parameters = {
                k: name for k, name in record.parameters.items() if name not in made
            }
        _dispatcher().dispatch(model, records, plan, checkpoint, registry)
    return model


@contextmanager
def _offering_portable(checkpoint: Checkpoint) -> Iterator[None]:
    """What the installed libraries cannot rebuild, quantkeep's own decoders may still read."""
    try:
        yield
    except (LibraryError, UntrustedError, ModelMismatchError) as error:
        manifest = checkpoint.manifest
        layers = [*manifest.layers.values(), *(x for xs in manifest.updates.values() for x in xs)]
        by_version = isinstance(error, LibraryError) or Registry((), manifest.libraries).drift()
        if by_version and manifest.modules and all(layer.encoding for layer in layers):
            error.args = (f"{error} Or pass portable=True, to load just the weights.",)
            if isinstance(error, ImportError):
                error.msg = error.args[0]
        raise


def _unmix_halves(model: nn.Module) -> None:
    """An export may keep float16 layers in a bfloat16 model. Cast them, as transformers does."""
    halves, config = {torch.float16, torch.bfloat16}, getattr(model, "config", None)
    found = [p for p in model.parameters() if type(p) is nn.Parameter and p.dtype in halves]
    if (dtype := getattr(config, "dtype", None)) in halves and {p.dtype for p in found} == halves:
        for parameter in found:
            parameter.data = parameter.data.to(dtype)


def _dispatcher() -> Any:
    try:
        from quantkeep.models import dispatch
    except ImportError as error:
        raise LibraryError(
            "A device_map needs accelerate. Run `pip install accelerate`."
        ) from error
    return dispatch


def _build_model(checkpoint: Checkpoint) -> nn.Module:
    if saved := checkpoint.manifest.model_config:
        if checkpoint.manifest.state:
            return build_skeleton(saved, checkpoint.path, True, checkpoint).eval()
        return build_skeleton(saved, checkpoint.path, False, checkpoint)
    config = {} if checkpoint.sealed else StoredFiles(checkpoint).config
    match config:
        case {"_class_name": str(name)}:
            found = ModelConfig("diffusers", name, config)
            return build_skeleton(found, checkpoint.path, True, checkpoint).eval()
        case {"architectures": [str(name), *_]}:
            found = ModelConfig("transformers", name, config)
            return build_skeleton(found, checkpoint.path, True, checkpoint).eval()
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
        warn(message)
