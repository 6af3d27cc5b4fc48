"""Naming the tensors of ``extra`` and of plain attributes after their contents.

Then what the ranks agree on has one name and is stored once, and what differs is stored for each,
though no rank knows what the others hold.
"""

import itertools
from dataclasses import replace
from functools import cache

import msgspec
from xxhash import xxh3_64_hexdigest

from quantkeep.container.manifest import Chunked, TensorRecord, Value, View, Wrapper
from quantkeep.container.writer import digest_of
from quantkeep.writers.plan import Plan


def name_by_contents(plan: Plan) -> tuple[Plan, frozenset[str]]:
    """Also return the new keys, which need no comparing."""
    records, blobs = plan.manifest.tensors, {blob.key: blob for blob in plan.blobs}
    # The model's own views and layers may use such a tensor too.
    needed = {r.base for k, r in records.items() if isinstance(r, View) and k not in plan.personal}
    layers = itertools.chain(plan.manifest.layers.values(), *plan.manifest.updates.values())
    needed.update(name for layer in layers for name in layer.parts.values())
    renamed: dict[str, TensorRecord] = {}

    def in_value(value: Value) -> Value:
        match value:
            case {"tensor": str()} | {"array": str()} | {"scalar": str()}:
                return {kind: new_name(name) for kind, name in value.items()}
            case dict():
                return {kind: in_value(body) for kind, body in value.items()}
            case list():
                return list(map(in_value, value))
        return value

    @cache
    def new_name(name: str) -> str:
        record = records.get(name)
        if name not in plan.personal or name in needed or isinstance(record, Chunked):
            return name
        if isinstance(record, Wrapper):
            parts = {role: new_name(part) for role, part in record.parts.items()}
            record = msgspec.structs.replace(record, parts=parts, context=in_value(record.context))
        elif isinstance(record, View):
            record = msgspec.structs.replace(record, base=new_name(record.base))
        stored = (blob.dtype, blob.shape, digest_of(blob)) if (blob := blobs.get(name)) else None
        name = f"{name}#{xxh3_64_hexdigest(msgspec.json.encode([record, stored]))}"
        if record is not None:
            renamed[name] = record
        return name

    extra = in_value(plan.manifest.extra)
    modules = [
        msgspec.structs.replace(record, attributes=in_value(record.attributes))
        for record in plan.manifest.modules
    ]
    moved = {name: new for name in sorted(plan.personal) if (new := new_name(name)) != name}
    tensors = {name: record for name, record in records.items() if name not in moved} | renamed
    changed = replace(
        plan,
        manifest=msgspec.structs.replace(
            plan.manifest, extra=extra, modules=modules, tensors=tensors
        ),
        blobs=[blob._replace(key=moved.get(blob.key, blob.key)) for blob in plan.blobs],
        own=plan.own - moved.keys(),
    )
    return changed, frozenset(moved.values())
