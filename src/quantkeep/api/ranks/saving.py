"""``save``, as every rank calls it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn

from quantkeep.api.plans import Plan
from quantkeep.api.ranks.attributes import attribute_tensors
from quantkeep.api.ranks.merging import Witness
from quantkeep.api.ranks.outcomes import first_cause
from quantkeep.api.ranks.writer import Share, StorageWriter
from quantkeep.api.saving import plan_save
from quantkeep.container.manifest import Manifest
from quantkeep.container.reader import StrPath
from quantkeep.container.system import collector_paused
from quantkeep.container.writer import digest_of
from quantkeep.models import parallel
from quantkeep.progress import Progress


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
        self.planned = plan_save(self._source, self._extra)
        self.state_dict = {b.key: None for b in self.planned.blobs if b.key not in self.planned.own}
        return super().create_local_plan()

    def share(self, plan: dcp.SavePlan) -> Share:
        planned = self.planned
        kept = planned.own | {item.index.fqn for item in plan.items}
        free, loose = _buffers(planned.manifest)
        loose = loose if parallel.broadcasts_buffers(self._source) else set()
        loose |= attribute_tensors(planned.manifest)
        witnesses = {
            blob.key: Witness(
                digest_of(blob), not (blob.key in loose or blob.key.startswith("extra."))
            )
            for blob in planned.blobs
            if blob.nbytes and blob.key not in planned.own and blob.key not in free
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

    def _coordinators_plan(self) -> Plan:
        return self.planner.planned

    def _share(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Share:
        return self.planner.share(plan)
