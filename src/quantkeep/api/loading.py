"""``load``, ``load_state_dict`` and ``load_extra``."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from torch import nn

from quantkeep.container.hub import locate
from quantkeep.container.manifest import join
from quantkeep.container.pipelines import Pipeline, find_pipeline
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.remote import is_remote
from quantkeep.container.system import collector_paused
from quantkeep.errors import (
    UnsupportedError,
    UsageError,
    listing,
)
from quantkeep.loaders.folder import restore_folder
from quantkeep.loaders.opening import open_pickled, open_stored
from quantkeep.loaders.pipeline import restore_pipeline
from quantkeep.loaders.state import (
    decode_extra,
    decode_state,
)
from quantkeep.models.parallel import for_this_rank, is_sharded, spans_ranks
from quantkeep.models.pipelines import is_live_pipeline
from quantkeep.models.placement import Device
from quantkeep.progress import Progress
from quantkeep.tensors.types import Trusted

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _LoadOptions(TypedDict, total=False):
    device: Device | None
    device_map: Device | Mapping[str, Device] | None
    max_memory: Mapping[int | str, int | str] | None
    strict: bool
    verify: bool
    trusted: Iterable[Trusted]
    portable: bool
    mmap: bool
    revision: str | None
    progress: Progress


@overload
def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    with_extra: Literal[False] = False,
    **options: "Unpack[_LoadOptions]",
) -> nn.Module: ...
@overload
def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    with_extra: Literal[True],
    into: Mapping[str, Any] | None = None,
    **options: "Unpack[_LoadOptions]",
) -> tuple[nn.Module, dict[str, Any]]: ...
def load(
    path: StrPath,
    model: nn.Module | None = None,
    *,
    device: Device | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    strict: bool = True,
    verify: bool = True,
    trusted: Iterable[Trusted] = (),
    portable: bool = False,
    mmap: bool = False,
    with_extra: bool = False,
    into: Mapping[str, Any] | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> nn.Module | tuple[nn.Module, dict[str, Any]]:
    """Restore a model as it was saved: quantized, tied, and with its dtypes and training flags.

    Use the return value, since some libraries replace the root module. If this raises, ``model``
    is unchanged. The model owns its memory, so nothing that happens to the files can touch it.

    Args:
        path: A folder, a ``.safetensors`` file, a URL or a hub id. A diffusers pipeline's folder
            gives the pipeline, and ``model`` is then a pipeline too, if there is one.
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
        trusted: Tensor subclasses, dataclasses, named tuples and enums that no adapter knows,
            and the functions that an FX graph calls, where the model does not supply them.
        portable: Run the weights as ``QuantizedTensor``, still packed and without their library.
            This opens other tools' checkpoints too. Activations stay floats, with a warning.
        mmap: Map the weights from local files, copy-on-write, instead of reading them. The files
            must then not be changed in place while the model is in use.
        with_extra: Return the model and what ``load_extra`` would, both of one save. Two calls
            could fall either side of another job's save.
        into: With ``with_extra`` and a sharded model, as in ``load_extra``.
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
    if not (model is None or isinstance(model, nn.Module) or is_live_pipeline(model)):
        raise UsageError(
            f"load takes a path and then a module, but got a {type(model).__name__}. "
            "For a state dict, use load_state_dict."
        )
    if device is not None and device_map is not None:
        raise UsageError("Give device or device_map, not both.")
    if into is not None and not with_extra:
        raise UsageError("into is for the extra, and so needs with_extra=True.")
    trusted = tuple(trusted)
    if isinstance(model, nn.Module) and (is_sharded(model) or spans_ranks(into)):
        if device is not None or device_map is not None or portable:
            raise UsageError("A sharded model takes no device, device_map or portable.")
        options = {"strict": strict, "verify": verify, "progress": progress}
        wanted = (into or {}) if with_extra else None
        both = _sharded().load_model(path, revision, model, trusted, wanted, **options)
        return both if with_extra else both[0]
    if spans_ranks(into):
        raise UsageError("To fill sharded tensors, pass the model that they belong to.")
    settings: dict[str, Any] = {
        "device": device,
        "device_map": device_map,
        "max_memory": max_memory,
        "strict": strict,
        "verify": verify,
        "trusted": trusted,
        "portable": portable,
        "progress": progress,
    }
    pipeline = find_pipeline(located := locate(path, revision, pipeline="whole"))
    _require_same_kind(located, pipeline, model)
    # The extra comes first, so that its failure leaves the model as it was.
    if pipeline:
        extra = _pipeline_extra(pipeline, trusted, progress) if with_extra else {}
        restored = restore_pipeline(
            pipeline, model, lambda folder: _mapped(open_stored(folder), mmap), **settings
        )
    else:
        checkpoint = open_stored(located, inner=True)
        with collector_paused():
            extra = decode_extra(for_this_rank(checkpoint), trusted, progress) if with_extra else {}
        restored = restore_folder(_mapped(checkpoint, mmap), model, **settings)
    return (restored, extra) if with_extra else restored


def _require_same_kind(path: Path, pipeline: Pipeline | None, model: object) -> None:
    if pipeline and isinstance(model, nn.Module):
        raise UsageError(
            f"{path} holds a pipeline, and a {type(model).__name__} is one model. Give the path "
            f"of its subfolder: {listing(pipeline.models)}."
        )
    if not pipeline and is_live_pipeline(model):
        raise UsageError(f"{path} holds no pipeline. Pass the one model that it holds.")


def _pipeline_extra(
    pipeline: Pipeline, trusted: Iterable[Trusted], progress: Progress
) -> dict[str, Any]:
    """It was committed with one of the models."""
    trusted = tuple(trusted)
    found = pipeline.each(lambda model: decode_extra(open_stored(model.path), trusted, progress))
    return next(filter(None, found.values()), {})


def load_state_dict(
    path: StrPath,
    *,
    device: Device | None = None,
    verify: bool = True,
    trusted: Iterable[Trusted] = (),
    into: Mapping[str, Any] | None = None,
    mmap: bool = False,
    revision: str | None = None,
    progress: Progress = False,
) -> dict[str, Any]:
    """Return a saved state dict, or a saved model's parameters and persistent buffers.

    Tensor subclasses are rebuilt, and memory is shared as it was. Any safetensors file opens. The
    arguments are those of ``load``, and ``into`` is as in ``load_extra``. A pipeline's keys begin
    with its models' names.

    >>> import torch
    >>> from quantkeep import save
    >>> save({"bias": torch.ones(2), "step": 3}, "state.safetensors")
    >>> dict(load_state_dict("state.safetensors"))
    {'bias': tensor([1., 1.]), 'step': 3}
    """
    options: dict[str, Any] = {"device": device, "verify": verify, "progress": progress}
    if spans_ranks(into):
        return _sharded().load_state(path, revision, into, trusted, **options)
    trusted = tuple(trusted)

    def state_of(path: Path) -> dict[str, Any]:
        checkpoint = _mapped(for_this_rank(open_pickled(path) or open_checkpoint(path)), mmap)
        if checkpoint.pickled:
            raise UnsupportedError(
                f"{checkpoint.path} holds objects of torchao or ModelOpt, which only their library "
                "rebuilds. Use quantkeep.load with portable=True, or torch.load."
            )
        return decode_state(checkpoint, trusted=trusted, **options)

    with collector_paused():
        if not (pipeline := find_pipeline(located := locate(path, revision, pipeline="whole"))):
            return state_of(located)
        pipeline.warn_of_absent()
        states = pipeline.each(lambda model: state_of(model.path))
        return {join(name, key): x for name, state in states.items() for key, x in state.items()}


def load_extra(
    path: StrPath,
    *,
    trusted: Iterable[Trusted] = (),
    into: Mapping[str, Any] | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> dict[str, Any]:
    """Return what ``save`` got as ``extra``, verified and on the CPU, or ``{}`` if it got none.

    On as many ranks as saved it, each gets its own values, and any other reader gets rank 0's.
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
        if pipeline := find_pipeline(located := locate(path, revision, pipeline="whole")):
            return _pipeline_extra(pipeline, trusted, progress)
        return decode_extra(for_this_rank(open_checkpoint(located)), trusted, progress)


def _mapped(checkpoint: Checkpoint, mmap: bool) -> Checkpoint:
    return checkpoint.mapping() if mmap and not is_remote(checkpoint.path) else checkpoint


def _sharded() -> Any:
    from quantkeep.distributed import loading

    return loading
