"""``StorageWriter``: each rank writes one shard, and the coordinator commits them all."""

import copy
import io
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.utils._python_dispatch import transform_subclass
from xxhash import xxh3_64_hexdigest

from quantkeep.api.plans import Plan, guard, head_names
from quantkeep.api.ranks.merging import Witness, check_replicas, merge_manifests
from quantkeep.api.ranks.outcomes import finished
from quantkeep.api.saving import plan_state
from quantkeep.container import remote
from quantkeep.container.chunks import find_chunks
from quantkeep.container.commit import (
    Draft,
    index_of,
    is_single_file,
    replacing,
    require_few_enough,
)
from quantkeep.container.header import Entry
from quantkeep.container.layout import as_path
from quantkeep.container.manifest import Chunked, Manifest, encode_manifest
from quantkeep.container.reader import StrPath
from quantkeep.container.system import collector_paused
from quantkeep.container.writer import Blob, digest_of, plan_shard, write_shards
from quantkeep.errors import QuantkeepWarning, UnsupportedError, UsageError, listing
from quantkeep.progress import Progress, track
from quantkeep.tensors.encoder import PLAIN
from quantkeep.tensors.pieces import Piece


class Share(NamedTuple):
    """One rank's part in a save."""

    plan: Plan
    """With only the blobs that this rank writes."""
    witnesses: dict[str, Witness]


class _Order(NamedTuple):
    """What the coordinator tells a rank."""

    name: str
    number: int
    total: int
    stamp: str


class _Receipt(NamedTuple):
    manifest: str
    entries: dict[str, tuple[str, tuple[int, ...], int]]
    """Each stored key's dtype, shape and size."""
    checksum: str
    witnesses: dict[str, Witness]


class StorageWriter(dcp.StorageWriter, AsyncStager):
    """Lets ``dcp.save`` and ``dcp.async_save`` write a quantkeep checkpoint.

    Values that are not tensors are stored without pickle, and packed tensors as their parts. The
    old checkpoint stays whole until every rank has written its shard.

    Args:
        path: A folder that all ranks reach, or a URL. ``checkpoint_id`` may give it instead.
        durable: Wait until the disk has the data.
        progress: As in ``save``, for this rank's bytes.

    >>> _ = dcp.save({"step": 3}, storage_writer=StorageWriter("checkpoint"), no_dist=True)
    """

    def __init__(
        self, path: StrPath | None = None, *, durable: bool = True, progress: Progress = False
    ) -> None:
        self._given, self._durable, self._progress = path, durable, progress
        self._open: tuple[ExitStack, Draft, str] | None = None

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self._given = checkpoint_id or self._given

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return not is_single_file(as_path(checkpoint_id))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("A commit needs all ranks, so use_collectives cannot be False.")
        if not self.validate_checkpoint_id(self._path):
            raise UsageError(
                f"Each rank writes a file of its own, so {self._given} must be a folder."
            )

    @property
    def _path(self) -> Path:
        return as_path(self._given)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self._abandon()
        own, count, stack = self._coordinators_plan(), len(plans) + 1, ExitStack()
        names = head_names(own.manifest, self._path)
        draft = stack.enter_context(
            replacing(self._path, names, count, own.side_files, self._durable)
        )
        stamp = xxh3_64_hexdigest(f"{count} shards".encode())
        self._open = stack, draft, stamp
        return [
            replace(plan, storage_data=_Order(draft.paths[number - 1].name, number, count, stamp))
            for number, plan in enumerate(plans, start=2)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        outcome: _Receipt | BaseException
        try:
            with collector_paused():
                outcome = self._write(self._share(plan, planner), plan.storage_data)
        except BaseException as error:
            outcome = error  # Raised here, it would keep the coordinator from cleaning up.
        return finished([WriteResult(MetadataIndex(""), 0, outcome)])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        assert self._open is not None
        (stack, draft, stamp), self._open = self._open, None
        with stack, collector_paused():
            receipts = [result.storage_data for (result,) in results]
            for outcome in receipts:
                if isinstance(outcome, BaseException):
                    raise outcome
            manifest, guards = _manifest_of(receipts)
            first = plan_shard(guards, 1, len(draft.paths), encode_manifest(manifest))
            write_shards([first], draft.paths[:1], durable=self._durable, stamp=stamp)
            total = sum(size for receipt in receipts for _, _, size in receipt.entries.values())
            keys = [first.entries, *(receipt.entries for receipt in receipts)]
            draft.index = index_of(keys, draft.paths, total, stamp)

    # With these, dcp.async_save lets this class take the snapshot. Its own fails on packed tensors.

    def stage(self, state_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        return _snapshot(state_dict)

    def synchronize_staging(self) -> None:
        """A snapshot is complete when ``stage`` returns."""

    def close(self) -> None:
        """No snapshot is kept."""

    def _abandon(self) -> None:
        """Give up a save that lost a rank, and with it the folder's lock."""
        if self._open is not None:
            stack, self._open = self._open[0], None
            stack.__exit__(GeneratorExit, GeneratorExit(), None)

    def _coordinators_plan(self) -> Plan:
        return Plan(Manifest(), [])

    def _share(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Share:
        state, pieces = {}, {}
        for item in plan.items:
            if item.index.fqn in state:
                raise UnsupportedError(f"{item.index.fqn!r} has several shards on one rank.")
            state[item.index.fqn] = value = _resolve(item, planner)
            if (data := item.tensor_data) and data.chunk.sizes != data.size:
                pieces[id(value)] = Piece(value, tuple(data.chunk.offsets), tuple(data.size))
        planned = plan_state(state, None, pieces=pieces)
        shared = [blob for blob in planned.blobs if blob.key in planned.shared]
        witnesses = {blob.key: Witness(digest_of(blob), True) for blob in shared}
        blobs = [blob for blob in planned.blobs if not planned.shared.get(blob.key)]
        return Share(replace(planned, blobs=blobs), witnesses)

    def _write(self, share: Share, order: _Order) -> _Receipt:
        decoys = set(share.plan.manifest.decoys)
        blobs = [blob for blob in share.plan.blobs if blob.nbytes or blob.key not in decoys]
        # An index lists only the files that hold a key.
        blobs = blobs or [guard(_placeholder(order.number))]
        shard, path = plan_shard(blobs, order.number, order.total, None), self._path / order.name
        total = sum(blob.nbytes for blob in blobs)
        with remote.reporting("save", path), track(self._progress, "Saving", total) as advance:
            written = write_shards(
                [shard], [path], durable=self._durable, advance=advance, stamp=order.stamp
            )
        (checksum,) = written.checksums
        entries = {blob.key: (blob.dtype, blob.shape, blob.nbytes) for blob in blobs}
        return _Receipt(encode_manifest(share.plan.manifest), entries, checksum, share.witnesses)


def _snapshot(value: Any) -> Any:
    if type(value) in PLAIN:
        return value.detach().to("cpu", copy=True)
    if hasattr(value, "__tensor_flatten__"):
        # A DTensor lists its mesh among its tensors.
        return transform_subclass(
            value, lambda name, inner: _snapshot(inner) if torch.is_tensor(inner) else inner
        )
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return copy.deepcopy(value)


def _placeholder(number: int) -> str:
    return f"quantkeep.shard.{number}"


def _resolve(item: WriteItem, planner: dcp.SavePlanner) -> Any:
    if item.tensor_data is None and isinstance(planner, dcp.DefaultSavePlanner):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO):
        return torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    return data


def _manifest_of(receipts: list[_Receipt]) -> tuple[Manifest, list[Blob]]:
    differing = check_replicas([receipt.witnesses for receipt in receipts])
    manifest, values = merge_manifests([receipt.manifest for receipt in receipts])
    stored = {key: entry for receipt in receipts for key, entry in receipt.entries.items()}
    require_few_enough(len(stored))
    if len(stored) != sum(len(receipt.entries) for receipt in receipts):
        raise UnsupportedError(
            "Two ranks wrote the same tensor. The planner must assign it to one."
        )
    try:
        find_chunks(manifest, stored, lambda key: Entry(*stored[key][:2], (0, 0)))
    except ValueError as error:
        raise UnsupportedError(f"Cannot save: {error}. Every rank of the mesh must save.") from None
    if differing or values:
        warnings.warn(
            f"The ranks differ in {listing(differing + values)}, and the first rank's value was "
            "saved. For each rank to keep its own, put its number in the key.",
            QuantkeepWarning,
            stacklevel=1,
        )
    # One guard is enough to keep other loaders from running without the chunked weights.
    chunked = [name for name, record in manifest.tensors.items() if isinstance(record, Chunked)]
    guards = [key for key in manifest.decoys + chunked[:1] if key not in stored] or [
        _placeholder(1)
    ]
    blank = [key for key in map(_placeholder, range(len(receipts) + 2)) if key in stored]
    manifest.decoys = list(dict.fromkeys([*manifest.decoys, *guards, *blank]))
    manifest.shards = [receipt.checksum for receipt in receipts]
    return manifest, list(map(guard, guards))
