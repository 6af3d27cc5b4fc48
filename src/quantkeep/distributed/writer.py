"""``StorageWriter``: each rank writes one shard, and the coordinator commits them all."""

import copy
import io
import itertools
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.utils._python_dispatch import transform_subclass

from quantkeep.container import remote
from quantkeep.container.chunks import find_chunks
from quantkeep.container.commit import replacing
from quantkeep.container.draft import Draft, require_few_enough
from quantkeep.container.header import Entry
from quantkeep.container.layout import as_path, is_single_file
from quantkeep.container.manifest import Chunked, Manifest, encode_manifest
from quantkeep.container.reader import StrPath
from quantkeep.container.reuse import write_shards
from quantkeep.container.sharding import Group, group_blobs, plan_shards
from quantkeep.container.swap import STAGED
from quantkeep.container.system import Access, collector_paused
from quantkeep.container.writer import Blob, Slot, Written, digest_of, write_file
from quantkeep.distributed.merging import Witness, check_replicas, merge_manifests
from quantkeep.distributed.outcomes import finished
from quantkeep.errors import (
    StorageError,
    UnsupportedError,
    UsageError,
    listing,
    warn,
)
from quantkeep.progress import Progress, track
from quantkeep.tensors.memory import host_copy
from quantkeep.tensors.pieces import Piece
from quantkeep.tensors.saver import PLAIN
from quantkeep.writers.plan import Plan, destination, guard
from quantkeep.writers.quantkeep import plan_state


class Share(NamedTuple):
    """One rank's part in a save."""

    plan: Plan
    """With only the blobs that this rank writes."""
    witnesses: dict[str, Witness]
    groups: list[Group] | None = None
    """Its files, where the rank has laid them out already."""


class _Order(NamedTuple):
    """What the coordinator tells the ranks."""

    names: list[str]
    """Of all the shards."""
    numbers: list[list[int]]
    """The shards that each rank writes."""
    access: Access


class _Ticket(NamedTuple):
    """Where a rank finds the order.

    DCP's plan caching hands a rank the plan of an earlier save, so what travels in a plan must be
    the same in all of them. The order itself lies in the folder, which shows that it is shared.
    """

    file: str
    rank: int


class _Receipt(NamedTuple):
    manifest: str
    shards: list[tuple[Written, dict[str, tuple[str, tuple[int, ...], int]]]]
    """With each stored key's dtype, shape and size."""
    witnesses: dict[str, Witness]


_JOB = secrets.token_hex(8)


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
        self._open: tuple[ExitStack, Draft, _Order] | None = None

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self._given = checkpoint_id or self._given

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        with remote.reporting("save", path := as_path(checkpoint_id)):
            return not is_single_file(path)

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
        # A plan says how many files its rank needs, or else one will do.
        counts = [plan.storage_data if type(plan.storage_data) is int else 1 for plan in plans]
        ends = list(itertools.accumulate(counts, initial=2))
        file = f".{_JOB}{os.getpid():x}{STAGED}"
        with remote.reporting("save", self._path), ExitStack() as stack:
            target, side = destination(self._coordinators_plan(), self._path, self._durable)
            draft = stack.enter_context(replacing(target, ends[-1] - 1, side, [file]))
            numbers = [list(range(*pair)) for pair in itertools.pairwise(ends)]
            order = _Order([slot.path.name for slot in draft.slots], numbers, draft.access)
            if len(plans) > 1:
                write_file(msgspec.json.encode(order), Slot(self._path / file, Access(), False))
            self._open = stack.pop_all(), draft, order
        return [replace(plan, storage_data=_Ticket(file, at)) for at, plan in enumerate(plans)]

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
        (stack, draft, order), self._open = self._open, None
        with remote.reporting("save", self._path), stack, collector_paused():
            receipts = [result.storage_data for (result,) in results]
            for outcome in receipts:
                if isinstance(outcome, BaseException):
                    raise outcome
            manifest, guards = _manifest_of(receipts, len(order.names))
            manifest.files = draft.side.manifest.files
            if manifest.state and isinstance(paths := metadata.planner_data, Mapping):
                manifest.state.paths = {k: list(p) for k, p in paths.items() if len(p) > 1}
            rest = [
                (written, {key: size for key, (_, _, size) in entries.items()})
                for receipt in receipts
                for written, entries in receipt.shards
            ]
            draft.write(plan_shards(guards, encode_manifest(manifest), None, len(rest)), rest=rest)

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

    def _order(self, ticket: object) -> tuple[_Order, list[int]]:
        if not isinstance(ticket, _Ticket):
            raise UsageError(
                "DCP has cached a plan that was made for another storage writer. Use one kind of "
                "writer with enable_plan_caching."
            )
        try:
            order = self._open[2] if self._open else _read_order(self._path / ticket.file)
        except FileNotFoundError:
            raise StorageError(
                f"Rank {ticket.rank} sees another {self._given} than the coordinator does. Nothing "
                "was replaced. Save to a place that all ranks share."
            ) from None
        return order, order.numbers[ticket.rank]

    def _write(self, share: Share, ticket: object) -> _Receipt:
        blobs = without_guards(share.plan)
        total, files = sum(blob.nbytes for blob in blobs), []
        with (
            remote.reporting("save", self._path),
            track(self._progress, "Saving", total) as advance,
        ):
            order, numbers = self._order(ticket)
            groups = share.groups
            if groups is None:
                groups = list(map(Group, group_blobs(blobs) if len(numbers) > 1 else [blobs]))
            for number, group in itertools.zip_longest(numbers, groups):
                if not (group and group.blobs):  # An index lists only the files that hold a key.
                    group = Group([guard(_placeholder(number))])
                slot = Slot(self._path / order.names[number - 1], order.access, self._durable)
                files.append((group.plan(number, len(order.names)), slot))
            shards = [
                (written, {b.key: (b.dtype, b.shape, b.nbytes) for b in plan.blobs})
                for written, (plan, _) in zip(write_shards(files, advance), files, strict=True)
            ]
        share.plan.require_unchanged()
        return _Receipt(encode_manifest(share.plan.manifest), shards, share.witnesses)


def without_guards(plan: Plan) -> list[Blob]:
    """The coordinator writes those."""
    decoys = set(plan.manifest.decoys)
    return [blob for blob in plan.blobs if blob.nbytes or blob.key not in decoys]


def _read_order(path: Path) -> _Order:
    return msgspec.json.decode(path.read_bytes(), type=_Order)


def _snapshot(value: Any) -> Any:
    if type(value) in PLAIN:
        return host_copy(value)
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


def _manifest_of(receipts: list[_Receipt], count: int) -> tuple[Manifest, list[Blob]]:
    differing = check_replicas([receipt.witnesses for receipt in receipts])
    manifest = merge_manifests([receipt.manifest for receipt in receipts])
    shards = [entries for receipt in receipts for _, entries in receipt.shards]
    stored = {key: entry for entries in shards for key, entry in entries.items()}
    require_few_enough(len(stored))
    if len(stored) != sum(map(len, shards)):
        raise UnsupportedError(
            "Two ranks wrote the same tensor. The planner must assign it to one."
        )
    try:
        find_chunks(manifest, ((key, Entry(*x[:2], (0, 0))) for key, x in stored.items()))
    except ValueError as error:
        raise UnsupportedError(f"Cannot save: {error}. Every rank of the mesh must save.") from None
    if differing:
        warn(
            f"The ranks differ in {listing(differing)}. The first rank's were saved, which the "
            "next training step would give to all of them."
        )
    # One guard is enough to keep other loaders from running without the chunked weights.
    chunked = [name for name, record in manifest.tensors.items() if isinstance(record, Chunked)]
    guards = [key for key in manifest.decoys + chunked[:1] if key not in stored] or [
        _placeholder(1)
    ]
    blank = [key for key in map(_placeholder, range(count + 1)) if key in stored]
    manifest.decoys = list(dict.fromkeys([*manifest.decoys, *guards, *blank]))
    return manifest, list(map(guard, guards))
