"""Loading into tensors that are sharded already."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.futures import Future

from quantkeep.adapters.registry import Registry
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.manifest import Manifest, Value, join, model_state, places
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.system import collector_paused
from quantkeep.distributed.filling import Filler
from quantkeep.distributed.outcomes import finished, first_cause
from quantkeep.distributed.reader import StorageReader, identity_of
from quantkeep.errors import ModelMismatchError, listing
from quantkeep.loaders.model import restore_model
from quantkeep.loaders.state import decode_extra, decode_state
from quantkeep.models import parallel
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.tensors.pieces import is_distributed, piece_of
from quantkeep.tensors.types import Trusted

_Targets = dict[str, torch.Tensor]


def load_model(
    path: StrPath,
    revision: str | None,
    model: nn.Module,
    trusted: Iterable[Trusted],
    into: Mapping[str, Any] | None,
    **options: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Restore all but the sharded tensors as one process would, and then fill those in place.

    The extra is read only with an ``into``, which may be empty.
    """
    parallel.reshard(model)
    slots, flags = parallel.sharded_slots(model), []

    def find(manifest: Manifest) -> _Targets:
        targets: _Targets = {}
        for keys, name in _saved_slots(manifest):
            for tensor in (slots[key] for key in keys if key in slots):
                targets.setdefault(name, tensor)
                if manifest.modules and (record := manifest.tensors.get(name)):
                    flags.append((tensor, record.requires_grad))
        return dict(_paired(manifest.extra, into)) | targets

    def build(checkpoint: Checkpoint, targets: _Targets) -> tuple[nn.Module, dict[str, Any]]:
        if any(tensor.is_meta for tensor in targets.values()):
            raise ModelMismatchError("The shards have no memory. Call to_empty on the model first.")
        extra = {}
        if into is not None:
            extra = decode_extra(checkpoint, trusted, options["progress"], targets)
        holders = parallel.sharded_holders(model)
        restored = restore_model(checkpoint, model, trusted=trusted, provided=targets, **options)
        if lost := holders.keys() - parallel.sharded_holders(restored).keys():
            raise ModelMismatchError(
                f"Loading {path} replaces the sharded {listing(sorted(holders[k] for k in lost))}. "
                "Load first, and shard the result."
            )
        return restored, extra

    with rolled_back_on_error(model):
        both = _together(path, revision, trusted, options["verify"] or bool(into), find, build)
    for tensor, trains in flags:
        tensor.requires_grad_(trains)
    return both


def load_state(
    path: StrPath,
    revision: str | None,
    into: Mapping[str, Any],
    trusted: Iterable[Trusted],
    **options: Any,
) -> dict[str, Any]:
    def find(manifest: Manifest) -> _Targets:
        saved = (manifest.state or model_state(manifest)).entries()
        return {
            name: t
            for key in saved.keys() & into.keys()
            for name, t in _paired(saved[key], into[key])
        }

    def build(checkpoint: Checkpoint, targets: _Targets) -> dict[str, Any]:
        return decode_state(checkpoint, trusted=trusted, provided=targets, **options)

    return _together(path, revision, trusted, options["verify"], find, build)


def load_extra(
    path: StrPath,
    revision: str | None,
    into: Mapping[str, Any],
    trusted: Iterable[Trusted],
    **options: Any,
) -> dict[str, Any]:
    def find(manifest: Manifest) -> _Targets:
        return dict(_paired(manifest.extra, into))

    def build(checkpoint: Checkpoint, targets: _Targets) -> dict[str, Any]:
        return decode_extra(checkpoint, trusted=trusted, provided=targets, **options)

    return _together(path, revision, trusted, True, find, build)


def _saved_slots(manifest: Manifest) -> Iterator[tuple[set[str], str]]:
    """Yield the keys that each saved tensor may have in the model to load into."""
    for key, value in manifest.state.entries().items() if manifest.state else ():
        match value:
            case {"tensor": str(name)}:
                yield {key}, name
    for place in places(manifest.modules):
        for local, held in (place.record.parameters | place.record.buffers).items():
            if held is not None:
                yield {join(place.path, local), join(place.float_path, local)}, held


def _paired(saved: Value, live: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Find the sharded tensors that stand where saved ones do."""
    match saved:
        case {"tensor": str(name)} if is_distributed(live):
            yield name, live
        case {"dict": list(items)} | {"ordered": list(items)} if isinstance(live, Mapping):
            for key, item in zip(items[::2], items[1::2], strict=False):
                if isinstance(key, str | int) and key in live:
                    yield from _paired(item, live[key])
        case list(items) | {"tuple": list(items)} if isinstance(live, list | tuple):
            for pair in zip(items, live, strict=False):
                yield from _paired(*pair)


@collector_paused()
def _together(
    path: StrPath,
    revision: str | None,
    trusted: Iterable[Trusted],
    verify: bool,
    find: Callable[[Manifest], _Targets],
    build: Callable[[Checkpoint, _Targets], Any],
) -> Any:
    """Prepare inside DCP's first step, so that no rank fills a tensor unless all of them can."""
    results = []

    def prepare() -> Filler:
        checkpoint = parallel.for_this_rank(open_checkpoint(locate(path, revision)))
        filler = Filler(checkpoint, Registry(trusted, checkpoint.manifest.libraries))
        targets = find(checkpoint.manifest)
        # Building runs FSDP2's load hooks, which may move a shard to new memory.
        results.append(build(checkpoint, targets))
        for name, tensor in targets.items():
            filler.add(name, piece_of(tensor, name))
        if verify:
            verify_checksums(checkpoint, filler.keys())
        return filler

    with first_cause(f"load {path}"):
        dcp.load({}, storage_reader=_Reader(path, prepare))
    return results[0]


class _Reader(StorageReader):
    def __init__(self, path: StrPath, prepare: Callable[[], Filler]) -> None:
        super().__init__(path)
        self._prepare = prepare

    def read_metadata(self) -> dcp.Metadata:
        return dcp.Metadata({})

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        self._filler = self._prepare()
        return dcp.LoadPlan([], storage_data=identity_of(self._filler.checkpoint))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        self._filler.run()
        return finished(None)
