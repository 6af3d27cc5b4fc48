"""Asking the serving runtimes about a plan, before anything is written."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from quantkeep.container.swap import CONFIG
from quantkeep.errors import UnsupportedError, listing, warn
from quantkeep.formats.architecture import Architecture
from quantkeep.formats.loose import Stored
from quantkeep.runtimes import objections, takers
from quantkeep.runtimes.served import Fault, Objection, Served
from quantkeep.writers.plan import Plan


def servable(
    plan: Plan, architecture: Architecture, runtime: str | None, tolerated: Sequence[Fault] = ()
) -> Plan:
    """Apply ``require_served`` to a folder. What is ``tolerated`` and found is reported."""
    found = require_served(_as_served(plan, architecture), runtime, tolerated)
    losses = {CONFIG: " ".join(x.cause for x in found).rstrip(".")} if found else {}
    return replace(
        plan, served=True, report=replace(plan.report, losses=plan.report.losses | losses)
    )


def require_served(
    served: Served, runtime: str | None, tolerated: Sequence[Fault] = ()
) -> list[Objection]:
    """Refuse what any runtime would get silently wrong, and warn of what one would not load.

    A named ``runtime`` is the only one that counts, and it must load the result too.
    """
    found = {name: objections(name, served) for name in takers(served)}
    every = [item for items in found.values() for item in items]
    barring = objections(runtime, served) if runtime else [item for item in every if item.silent]
    allowed = [item for item in barring if item.cause in (fault.cause for fault in tolerated)]
    if barring := [item for item in barring if item not in allowed]:
        right = [name for name, items in found.items() if not items]
        way = f" It is right in {listing(right)}: name one with runtime= (--runtime)."
        raise UnsupportedError(
            f"The result would not be served as it is. {_said(barring)}{way if right else ''}"
        )
    if every and not runtime:
        message = f"Not every runtime will load the result. {_said(every)}"
        warn(message)
    return allowed


def _as_served(plan: Plan, architecture: Architecture) -> Served:
    config = plan.side_files.get(CONFIG)
    by_key = cache(lambda: {blob.key: blob for blob in plan.blobs})

    def read(key: str) -> bytes:
        data = by_key()[key].data
        return bytes(data) if isinstance(data, memoryview) else b"".join(map(bytes, data()))

    stored = cache(Stored)  # Most tensors share theirs with many others.
    tensors = {blob.key: stored(blob.dtype, blob.shape) for blob in plan.blobs}
    settings = json.loads(config) if isinstance(config, bytes) else {}
    return Served(settings, tensors, read, architecture)


def _said(found: Sequence[Objection]) -> str:
    return " ".join(
        f"In {x.runtime}{', for ' * bool(x.layers)}{listing(x.layers, 3)}: {x.cause} {x.remedy}"
        for x in found
    )
