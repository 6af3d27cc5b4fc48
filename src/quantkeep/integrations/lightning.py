"""Lightning's checkpoints, through its ``CheckpointIO`` plugin."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.api.loading import load, load_extra, load_state_dict
from quantkeep.api.saving import save
from quantkeep.container.layout import as_path, is_single_file
from quantkeep.container.reader import StrPath, open_checkpoint
from quantkeep.container.remote import is_remote
from quantkeep.container.system import reporting, sync_folder
from quantkeep.errors import UnsupportedError, UsageError, listing, warn
from quantkeep.models.attachments import own_attributes, unwrap
from quantkeep.models.attributes import is_plain
from quantkeep.tensors.storage import leaves, storage_id
from quantkeep.tensors.types import Trusted
from quantkeep.writers.quantkeep import plan_save

_PACKAGES = ("lightning.fabric", "lightning_fabric")
"""Lightning is published as two packages, and each has its own classes."""
_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type")
"""What only ``load_from_checkpoint`` reads. A trainer resumes without it."""
_GENERATORS = "quantkeep_rng_states"


class LightningCheckpointIO:
    """A plugin that makes a Lightning trainer save and resume ``model`` exactly.

    Pass it as ``Trainer(plugins=[LightningCheckpointIO(model)])``. Each checkpoint is a folder that
    ``save`` wrote, with the rest of the trainer's state as its ``extra``, in one commit and without
    pickle. Resuming restores ``model`` in place, whether it is quantized already or still float.

    Args:
        model: The ``LightningModule``. Lightning hands a plugin only its state dict, which lacks
            much of what quantization libraries keep.
        trusted: As in ``load``.
    """

    def __init__(self, model: nn.Module, *, trusted: Iterable[Trusted] = ()) -> None:
        packages = [name for name in _PACKAGES if name in sys.modules]
        if not (packages and isinstance(model, nn.Module) and hasattr(model, "strict_loading")):
            raise UsageError(
                f"LightningCheckpointIO takes a LightningModule, but got a {type(model).__name__}."
            )
        for name in packages:
            import_module(f"{name}.plugins.io").CheckpointIO.register(LightningCheckpointIO)
        self._package = packages[0]
        self._given: Any = unwrap(model)
        self._trusted = tuple(Registry(trusted).trusted)
        self._last: StrPath | None = None

    def save_checkpoint(
        self, checkpoint: Mapping[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        """Save the model itself, unless a hook has made the state dict into something else."""
        model, trainer = self._model, self._given._trainer
        if storage_options is not None:
            raise UsageError("LightningCheckpointIO takes no storage_options.")
        if trainer and type(trainer.strategy.checkpoint_io).__name__ == "AsyncCheckpointIO":
            raise UsageError(
                "AsyncCheckpointIO cannot wrap LightningCheckpointIO, which would then read the "
                "model while it trains. Pass the plugin by itself."
            )
        # A spawned worker hands its result to the main process as a bare state dict.
        extra = _storable(checkpoint) if "state_dict" in checkpoint else {}
        state = extra.pop("state_dict", checkpoint)
        if self._fits_alone and "optimizer_states" in extra:
            extra[_GENERATORS] = self._import("utilities.seed")._collect_rng_states()
        source = model if _same(state, model.state_dict()) else state
        final, last = as_path(path), as_path(self._last or path)
        earlier = last if self._last and last.parent == final.parent and last.is_dir() else None
        with _appearing_whole(final) as target:
            # Only one rank is here.
            save(source, target, extra=extra, collective=False, reuse=earlier)
        self._last = path

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Restore the model, and return the rest. Lightning reads the files that it wrote."""
        model, where = self._model, as_path(path)
        if _is_torch_file(where):
            own = self._import("plugins.io").TorchCheckpointIO()
            return own.load_checkpoint(path, weights_only=weights_only is not False)
        extra, self._last = load_extra(where, trusted=self._trusted), path
        if open_checkpoint(where).manifest.modules:
            with _run_state_kept(model):
                load(where, model, strict=model.strict_loading, trusted=self._trusted)
            _pass_over_once(model)
            state = model.state_dict()
        else:
            state = load_state_dict(where, trusted=self._trusted)
        if (generators := extra.pop(_GENERATORS, None)) and self._fits_alone:
            self._import("utilities.seed")._set_rng_states(generators)
        return extra | {"state_dict": state} if extra else state

    def remove_checkpoint(self, path: StrPath) -> None:
        """Delete a checkpoint, or a link to one."""
        files, name = url_to_fs(str(path))
        if os.path.islink(path):
            os.unlink(path)
        elif files.exists(name):
            files.rm(name, recursive=True)

    def teardown(self) -> None:
        """There is nothing to wait for."""

    @property
    def _model(self) -> Any:
        """The trainer may since have been given another module, as by ``test(other)``."""
        trainer = self._given._trainer
        return trainer.lightning_module if trainer else self._given

    @property
    def _fits_alone(self) -> bool:
        """Only the first rank saves, and its random generators are not the others'."""
        trainer = self._given._trainer
        return bool(trainer) and trainer.state.fn == "fit" and trainer.world_size == 1

    def _import(self, module: str) -> Any:
        return import_module(f"{self._package}.{module}")


@contextmanager
def _appearing_whole(path: Path) -> Iterator[Path]:
    """Lightning resumes from the newest name that it finds, so no folder may get one early."""
    if is_remote(path) and _is_torch_file(path):
        raise UsageError(f"{path} is Lightning's own file. Save into another folder of the store.")
    if is_remote(path) or is_single_file(path) or path.is_dir():
        yield path
        return
    yield (staged := path.with_name(f".{path.name}.new"))
    with reporting(f"write {path}"):
        path.unlink(missing_ok=True)
        staged.rename(path)
        sync_folder(path.parent)


def _is_torch_file(path: Path) -> bool:
    return not is_single_file(path) and path.is_file()


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def same(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            # Packed parameters cannot be compared, and no hook edits them.
            return type(ours) is type(theirs)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        pairs = zip(leaves(ours), leaves(theirs), strict=False)
        return storage_id(ours) == storage_id(theirs) or all(
            torch.equal(a.cpu(), b.cpu()) for a, b in pairs
        )

    return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)


def _storable(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A run must not die for a hyperparameter that is a path or a config object."""
    extra, lost = dict(checkpoint), []

    def keeps(name: object, value: Any) -> bool:
        try:
            plan_save({}, {"value": value})
        except UnsupportedError:
            lost.append(repr(name))
            return False
        return True

    for key in extra.keys() & _SETTINGS:
        if isinstance(extra[key], Mapping):
            extra[key] = {name: value for name, value in extra[key].items() if keeps(name, value)}
        else:
            del extra[key]
    if lost:
        warn(
            f"The checkpoint leaves out the hyperparameters {listing(lost)}, which would need "
            "pickle. Resuming does not read them."
        )
    return extra


@contextmanager
def _run_state_kept(model: nn.Module) -> Iterator[None]:
    """Lightning saves in the middle of its loops, and resumes from their start.

    By then it has switched to eval mode, and the module and its metrics hold an epoch's running
    totals. None of that comes back from one of its own checkpoints, and none must from these.
    """
    modes = {path: module.training for path, module in model.named_modules()}
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    holders = [model, *(module for module in model.modules() if isinstance(module, metric))]
    before = [(module, own_attributes(module)) for module in holders]
    yield
    for module, attributes in before:
        persistent = {name for name, flag in attributes.get("_persistent", {}).items() if flag}
        for name, value in own_attributes(module).items():
            if name in attributes and name not in persistent and is_plain(value):
                vars(module)[name] = attributes[name]
            elif name not in attributes and is_plain(value):
                del vars(module)[name]
    for path, module in model.named_modules():
        module.training = modes.setdefault(path, modes[path.rpartition(".")[0]])


def _pass_over_once(model: nn.Module) -> None:
    """Lightning next loads the state dict, and some libraries' layers refuse even their own."""

    def load_edits(state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        del vars(model)["load_state_dict"]
        if _same(state, model.state_dict()):
            return nn.modules.module._IncompatibleKeys([], [])
        return model.load_state_dict(state, *args, **kwargs)

    vars(model)["load_state_dict"] = load_edits
