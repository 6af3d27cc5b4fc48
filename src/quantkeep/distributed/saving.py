"""``save``, as every rank calls it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn

from quantkeep.container.manifest import Manifest
from quantkeep.container.reader import StrPath
from quantkeep.container.sharding import group_blobs
from quantkeep.container.system import collector_paused
from quantkeep.container.writer import digest_of
from quantkeep.distributed.extras import name_by_contents
from quantkeep.distributed.merging import Witness
from quantkeep.distributed.outcomes import first_cause
from quantkeep.distributed.writer import Share, StorageWriter
from quantkeep.models import parallel
from quantkeep.progress import Progress
from quantkeep.writers.plan import Plan
from quantkeep.writers.quantkeep import plan_save


@collector_paused()
def save_together(
    source: object,
    extra: Mapping[str, Any] | None,
    path: StrPath,
    durable: bool,
    progress: Progress,
) -> None:
    planner = _Planner(source, extra)
    writer = _Writer(path, durable=durable, progress=progress)
    writer.planner = planner
    try:
        with first_cause(f"save {path}"):
            alone = not parallel.in_process_group()
            dcp.save({}, storage_writer=writer, planner=planner, no_dist=alone)
    finally:
        writer._abandon()


class _Planner(dcp.DefaultSavePlanner):
    """Shows DCP only what several ranks hold, for it to give each to the first of them.

    The other chunks need no decision, and sending thousands of them around would take most of a
    save. Planning happens inside DCP's first step, so that one rank's refusal reaches them all.
    """

    def __init__(self, source: object, extra: Mapping[str, Any] | None) -> None:
        super().__init__(False, False, dedup_save_to_lowest_rank=True)
        self._source, self._extra = source, extra

    def create_local_plan(self) -> dcp.SavePlan:
        if isinstance(self._source, nn.Module):
            parallel.reshard(self._source)
        self.planned, self._named = name_by_contents(plan_save(self._source, self._extra))
        self.state_dict = {b.key: None for b in self.planned.blobs if b.key not in self.planned.own}
        return super().create_local_plan()

    def share(self, plan: dcp.SavePlan) -> Share:
        planned = self.planned
        kept = planned.own | {item.index.fqn for item in plan.items}
        free, loose = _buffers(planned.manifest)
        loose = loose if parallel.broadcasts_buffers(self._source) else set()
        witnesses = {
            blob.key: Witness(digest_of(blob), blob.key not in loose)
            for blob in planned.blobs
            if blob.nbytes and blob.key not in planned.own and blob.key not in free
            if blob.key not in self._named
        }
        return Share(replace(planned, blobs=[b for b in planned.blobs if b.key in kept]), witnesses)


def _buffers(manifest: Manifest) -> tuple[set[str | None], set[str | None]]:
    """Return the buffers of plain modules, such as a norm's statistics, and of quantized ones."""
    plain: set[str | None] = set()
    quantized: set[str | None] = set()
    for record in manifest.modules:
        (quantized if record.adapters else plain).update(record.buffers.values())
    return plain, quantized


class _Writer(StorageWriter):
    planner: _Planner

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return replace(plan, storage_data=len(group_blobs(self.planner.planned.blobs)))

    def _coordinators_plan(self) -> Plan:
        return self.planner.planned

    def _share(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Share:
        return self.planner.share(plan)
