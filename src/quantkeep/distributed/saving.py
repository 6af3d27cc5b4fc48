"""``save`` and ``save_async``, as every rank calls them."""

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from quantkeep.container import background, remote
from quantkeep.container.commit import rehearse
from quantkeep.container.layout import anchored, as_path
from quantkeep.container.manifest import Manifest, decode_manifest, encode_manifest
from quantkeep.container.reader import StrPath
from quantkeep.container.reuse import part_ways, read_earlier
from quantkeep.container.sharding import Group, group_blobs
from quantkeep.container.system import collector_paused
from quantkeep.container.writer import digest_of
from quantkeep.distributed.extras import name_by_contents
from quantkeep.distributed.merging import Witness
from quantkeep.distributed.outcomes import first_cause, on_all_ranks
from quantkeep.distributed.writer import Share, StorageWriter, without_guards
from quantkeep.models import parallel
from quantkeep.progress import Progress
from quantkeep.writers.plan import Plan, destination, in_its_folder
from quantkeep.writers.quantkeep import plan_save

_own_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@collector_paused()
def save_together(
    source: object,
    extra: Mapping[str, Any] | None,
    path: StrPath,
    durable: bool,
    progress: Progress,
    reuse: Path | None,
    files: Mapping[str, bytes],
) -> None:
    background.wait()
    planner = _Planner(partial(_plan, source, extra, files), source, path, reuse)
    group = dist.group.WORLD if parallel.in_process_group() else None
    _Writer(path, durable=durable, progress=progress).run(planner, group)


@collector_paused()
def start_together(
    source: object,
    extra: Mapping[str, Any] | None,
    path: StrPath,
    durable: bool,
    progress: Progress,
    reuse: Path | None,
    files: Mapping[str, bytes],
) -> Future[None]:
    """No rank starts unless all of them can."""
    with background.turn():
        group = _own_group()
        with on_all_ranks(f"save {path}", group):
            background.raise_unasked()
            folder, plan = anchored(as_path(path)), _plan(source, extra, files)
            writer = _Writer(folder, durable=durable, progress=progress)
            writer.set_up_storage_writer(False)
            manifest = decode_manifest(encode_manifest(plan.manifest), "A rank's plan")
            copy = replace(plan.copied(), manifest=manifest)
            planner = _Planner(lambda: copy, source, folder, reuse and anchored(reuse))
            write: Callable[[], None] = partial(writer.run, planner, group)
            if group is None or group.rank() == 0:
                with remote.reporting("save", folder):
                    target, side = destination(plan, folder, durable)
                    rehearse(target, side)
                write = in_its_folder(target, write)
        return background.start(write, folder)


def _own_group() -> Any:
    """Collectives must come in one order on all ranks, so a thread cannot share training's."""
    if not parallel.in_process_group():
        return None
    if (world := dist.group.WORLD) not in _own_groups:
        _own_groups[world] = dist.new_group(backend="gloo")
    return _own_groups[world]


def _plan(source: object, extra: Mapping[str, Any] | None, files: Mapping[str, bytes]) -> Plan:
    if isinstance(source, nn.Module):
        parallel.reshard(source)
    plan = plan_save(source, extra)
    return replace(plan, side_files={**plan.side_files, **files})


class _Planner(dcp.DefaultSavePlanner):
    """Shows DCP only what several ranks hold, for it to give each to the first of them.

    The other chunks need no decision, and sending thousands of them around would take most of a
    save. Planning happens inside DCP's first step, so that one rank's refusal reaches them all.
    """

    def __init__(
        self, make: Callable[[], Plan], source: object, path: StrPath, reuse: Path | None
    ) -> None:
        super().__init__(False, False, dedup_save_to_lowest_rank=True)
        self._make, self._path, self._reuse = make, path, reuse
        self._broadcasts = parallel.broadcasts_buffers(source)
        self.groups: list[Group] | None = None

    def create_local_plan(self) -> dcp.SavePlan:
        self.planned, self._named = planned, _ = name_by_contents(self._make())
        if self._reuse is not None:
            earlier, blobs = read_earlier(self._reuse, as_path(self._path)), without_guards(planned)
            changed, apart = part_ways(blobs, earlier, sys.maxsize, planned.restless())
            self.groups = [*map(Group, group_blobs(changed)), *apart]
        self.state_dict = {b.key: None for b in planned.blobs if b.key not in planned.own}
        return super().create_local_plan()

    def share(self, plan: dcp.SavePlan) -> Share:
        planned = self.planned
        kept = planned.own | {item.index.fqn for item in plan.items}
        free, loose = _buffers(planned.manifest)
        loose = loose if self._broadcasts else set()
        witnesses = {
            blob.key: Witness(digest_of(blob), blob.key not in loose)
            for blob in planned.blobs
            if blob.nbytes and blob.key not in planned.own and blob.key not in free
            if blob.key not in self._named
        }
        groups = self.groups and [
            group if len(left) == len(group.blobs) else Group(left)
            for group in self.groups
            if (left := [blob for blob in group.blobs if blob.key in kept])
        ]
        blobs = [blob for blob in planned.blobs if blob.key in kept]
        return Share(replace(planned, blobs=blobs), witnesses, groups)


def _buffers(manifest: Manifest) -> tuple[set[str | None], set[str | None]]:
    """Return the buffers of plain modules, such as a norm's statistics, and of quantized ones."""
    plain: set[str | None] = set()
    quantized: set[str | None] = set()
    for record in manifest.modules:
        (quantized if record.adapters else plain).update(record.buffers.values())
    return plain, quantized


class _Writer(StorageWriter):
    planner: _Planner

    def run(self, planner: _Planner, group: Any) -> None:
        self.planner = planner
        try:
            with first_cause(f"save {self._given}"):
                options = {"process_group": group, "no_dist": group is None}
                dcp.save({}, storage_writer=self, planner=planner, **options)
        finally:
            self._abandon()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        planned, groups = self.planner.planned, self.planner.groups
        if groups is None:
            return replace(plan, storage_data=len(group_blobs(planned.blobs)))
        # A file is needed if it holds a chunk of the rank's own, or a key that DCP leaves to it.
        keys = [{blob.key for blob in group.blobs} for group in groups]
        return replace(plan, storage_data=[k if planned.own.isdisjoint(k) else None for k in keys])

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        def counted(plan: dcp.SavePlan) -> dcp.SavePlan:
            if not isinstance(plan.storage_data, list):
                return plan
            left = {item.index.fqn for item in plan.items}
            count = sum(keys is None or not left.isdisjoint(keys) for keys in plan.storage_data)
            return replace(plan, storage_data=max(1, count))

        return super().prepare_global_plan(list(map(counted, plans)))

    def _coordinators_plan(self) -> Plan:
        return self.planner.planned

    def _share(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Share:
        return self.planner.share(plan)
