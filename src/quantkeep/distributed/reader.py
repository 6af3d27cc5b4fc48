"""``StorageReader``: each rank verifies and reads only the chunks that it needs."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from quantkeep.adapters.registry import Registry
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.manifest import Value, Wrapper, model_state
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.references import Dependencies, check_references
from quantkeep.container.system import collector_paused
from quantkeep.distributed.filling import Filler, metadata_of
from quantkeep.distributed.outcomes import finished
from quantkeep.errors import QuantkeepError, StorageError
from quantkeep.models.parallel import for_this_rank
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import DTYPE_BY_NAME
from quantkeep.tensors.pieces import Piece
from quantkeep.tensors.saver import PLAIN
from quantkeep.tensors.types import Trusted


class StorageReader(dcp.StorageReader):
    """Lets ``dcp.load`` read any quantkeep checkpoint, on any number of ranks.

    A rank checks all that it needs against the checksums before it changes any tensor.

    Args:
        path: A folder, a file or a URL. ``checkpoint_id`` may give it instead.
        verify: Check what is read against its checksums.
        trusted: As in ``load``.

    >>> from quantkeep import save
    >>> save({"bias": torch.ones(2)}, "checkpoint")
    >>> state = {"bias": torch.empty(2)}
    >>> dcp.load(state, storage_reader=StorageReader("checkpoint"), no_dist=True)
    >>> state
    {'bias': tensor([1., 1.])}
    """

    def __init__(
        self, path: StrPath | None = None, *, verify: bool = True, trusted: Iterable[Trusted] = ()
    ) -> None:
        self._path: Any = path
        self._verify, self._trusted = verify, list(trusted)
        self._failure: QuantkeepError | None = None

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return True

    @collector_paused()
    def read_metadata(self) -> dcp.Metadata:
        try:
            self._failure = None
            return self._metadata(for_this_rank(open_checkpoint(locate(self._path))))
        except QuantkeepError as error:
            self._failure = error  # From here DCP would turn it into an assertion.
            return dcp.Metadata({})

    def _metadata(self, checkpoint: Checkpoint) -> dcp.Metadata:
        check_references(checkpoint)
        manifest = checkpoint.manifest
        state = manifest.state or model_state(manifest)
        self._registry = Registry(self._trusted, manifest.libraries)
        self._filler = filler = Filler(checkpoint, self._registry)
        paths = {}
        self._values: dict[str, Value] = {}
        for key, value in state.entries().items():
            for steps, leaf in _flattened(value):
                flat = ".".join(map(str, (key, *steps)))
                paths[flat], self._values[flat] = (*state.paths.get(key, [key]), *steps), leaf
        found: dict[str, Any] = {}
        for key, value in self._values.items():
            match value:
                case {"tensor": str(name)}:
                    dtype, shape = filler.geometry(name)
                    found[key] = metadata_of(filler.chunks(name), shape, DTYPE_BY_NAME[dtype])
                case _:
                    found[key] = dcp.BytesStorageMetadata()
        return dcp.Metadata(found, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure:
            raise self._failure

    @collector_paused()
    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        checkpoint, names = (
            self._filler.checkpoint,
            map(self._source, filter(_is_tensor, plan.items)),
        )
        # Which chunks a packed tensor needs is known only once the planner gives out its target.
        needs = Dependencies(checkpoint).add_tensors(
            name for name in names if not self._is_packed(name)
        )
        needs.add_values(self._values[i.storage_index.fqn] for i in plan.items if not _is_tensor(i))
        self._registry.audit(checkpoint.path, needs.tensor_tags, needs.object_tags, ())
        self._verified = needs.keys
        if self._verify:
            verify_checksums(checkpoint, self._verified)
        return replace(plan, storage_data=identity_of(checkpoint))

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise StorageError(f"The ranks opened different saves of {self._path}. Load it again.")
        return plans

    @collector_paused()
    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        filler, targets = self._filler, []
        for item in filter(_is_tensor, plan.items):
            name = self._values[item.storage_index.fqn]["tensor"]
            if self._is_packed(name) and isinstance(planner, dcp.DefaultLoadPlanner):
                target = planner.lookup_tensor(item.dest_index)
            else:
                target = planner.resolve_tensor(item)
            if self._is_packed(name) or type(target) not in PLAIN:
                filler.add(name, Piece(target, (*item.storage_offsets,), filler.geometry(name)[1]))
            else:
                filler.copy(self._source(item), (*item.storage_offsets,), target.detach())
            targets.append((item, target))
        if self._verify:
            verify_checksums(filler.checkpoint, filler.keys() - self._verified)
        filler.run()
        for item, target in targets:
            planner.commit_tensor(item, target)
        loader = TensorLoader(filler.checkpoint, self._registry)
        for item in plan.items:
            if not _is_tensor(item):
                # A planner takes values only as torch.save writes them. These bytes are our own.
                key, data = item.storage_index.fqn, io.BytesIO()
                torch.save(loader.value(self._values[key], repr(key)), data)
                data.seek(0)
                planner.load_bytes(item, data)
        return finished(None)

    def _is_packed(self, name: str) -> bool:
        return isinstance(self._filler.checkpoint.manifest.tensors.get(name), Wrapper)

    def _source(self, item: ReadItem) -> str:
        name = self._values[item.storage_index.fqn]["tensor"]
        chunks = self._filler.checkpoint.chunks.get(name)
        return chunks[item.storage_index.index or 0].key if chunks else name


def _flattened(value: Value) -> Iterator[tuple[tuple[str | int, ...], Value]]:
    """Take a nested value apart as DCP does: every dict, and the lists that hold tensors."""
    steps: Iterable[tuple[str | int, Value]]
    match value:
        case {"dict": list(items)} | {"ordered": list(items)} | {"counter": list(items)}:
            steps = zip(map(str, items[::2]), items[1::2], strict=False)
        case list() if _is_nested(value):
            steps = enumerate(value)
        case _:
            yield (), value
            return
    for step, item in steps:
        yield from (((step, *below), leaf) for below, leaf in _flattened(item))


def _is_nested(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_is_nested, value))
    return isinstance(value, dict) and bool(value.keys() & {"tensor", "dict", "ordered", "counter"})


def _is_tensor(item: ReadItem) -> bool:
    return item.type is LoadItemType.TENSOR


def identity_of(checkpoint: Checkpoint) -> tuple[str | None, ...]:
    return tuple(shard.header.checksum for shard in checkpoint.shards[:2])
