"""Experts as compressed-tensors' ``MoEExpertPacker`` leaves them.

It stacks every tensor of every expert, so ``experts.3.up_proj.weight_scale`` becomes row 3 of
``experts.up_proj.weight_scale``, and it may join gate and up. Each expert's tensors are runs of the
stacks' bytes. So the readers are shown those, and their layers are then joined into the stacks that
transformers' models hold: ``experts.gate_up_proj`` and ``experts.down_proj``.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import msgspec

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import LayerRecord, Manifest, StateRecord, View
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import UnsupportedError
from quantkeep.formats import records
from quantkeep.formats.activation import OTHER
from quantkeep.formats.protocol import StoredFiles

_STACK = re.compile(r"(.*\bexperts)\.((?:gate_up|gate|up|down)_proj|w[123])\.weight(_packed)?")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_Stacks = dict[str, dict[str, int]]
"""For each module of experts, its stacked projections, with the number of experts in each."""


def with_stacks(
    files: StoredFiles, describe: Callable[[Checkpoint], Checkpoint]
) -> Manifest | None:
    """Return ``None`` where there are no such experts. ``describe`` reads any other checkpoint."""
    if not (stacks := _find(files)):
        return None
    apart, views = _apart(files, stacks)
    manifest = describe(apart).manifest
    floats, layers, renamed = manifest.floats or {}, dict(manifest.layers), dict[str, str]()
    joined: dict[str, str | None] = {}
    # Llama 4 multiplies from the other side.
    turned = str(files.config.get("model_type")).startswith("llama4")
    for module, projections in stacks.items():
        for key, names in _in_the_model(module, projections).items():
            experts = [
                [f"{module}.{at}.{name}.weight" for name in names]
                for at in range(max(projections.values()))
            ]
            keys = [member for own in experts for member in own]
            if absent := [member for member in keys if member not in floats]:
                raise files.error(absent[0], "is missing from its stack of experts")
            renamed |= dict.fromkeys(keys, key)
            bases = {views[member].base for member in keys if member in views}
            if len(bases) == 1 and not turned and layers.keys().isdisjoint(keys):
                joined[key] = bases.pop()
                continue
            members = [
                [layers.pop(k) if k in layers else records.float_layer(k, views[k]) for k in own]
                for own in experts
            ]
            joined[key], layers[key] = None, _stack(members, turned)
    if rest := [views[key].base for key in floats if key in views and key not in renamed]:
        raise UnsupportedError(
            f"{files.checkpoint.path}: tensor {rest[0]!r} is stacked with the experts, and its "
            "place in the model is not known. Use the checkpoint from before they were packed."
        )
    ordered = {renamed.get(key, key): name for key, name in floats.items()}
    parts = (name for layer in layers.values() for name in layer.parts.values())
    return msgspec.structs.replace(
        manifest,
        state=files.checkpoint.manifest.state,
        tensors={name: views[name] for name in parts if name in views},
        layers=layers,
        floats=ordered | joined,
        calibrated=[*dict.fromkeys(renamed.get(f"{m}.weight", m) for m in manifest.calibrated)],
    )


def _find(files: StoredFiles) -> _Stacks:
    stacks: _Stacks = {}
    for key in () if files.checkpoint.sealed else files.checkpoint.homes:
        if (match := _STACK.fullmatch(key)) and len(shape := files.entry(key).shape) == 3:
            stacks.setdefault(match[1], {})[match[2]] = shape[0]
    # Without that config, only the model can tell that these are not its own keys.
    if stacks and files.method != "compressed-tensors":
        return stacks if any(key.endswith("experts.down_proj") for key in files.shapes) else {}
    return stacks


def _halves(projection: str) -> list[str]:
    return ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]


def _in_the_model(module: str, projections: dict[str, int]) -> dict[str, list[str]]:
    """Give the key of each of the model's stacks, with the matrices of one expert in it."""
    names = {_ROLES.get(name, name): name for stored in projections for name in _halves(stored)}
    found = {}
    if names.keys() >= {"gate_proj", "up_proj"}:
        found[f"{module}.gate_up_proj"] = [names.pop("gate_proj"), names.pop("up_proj")]
    return found | {f"{module}.{role}": [name] for role, name in names.items()}


def _apart(files: StoredFiles, stacks: _Stacks) -> tuple[Checkpoint, dict[str, View]]:
    """Return a checkpoint with each expert's own tensors, and where those lie in the stacks."""
    checkpoint, views, shards = files.checkpoint, dict[str, View](), []
    for shard in checkpoint.shards:
        entries: dict[str, Entry] = {}
        for key, entry in shard.header.entries.items():
            *path, projection, local = "", *key.split(".")
            if projection not in stacks.get(module := ".".join(path[1:]), ()):
                entries[key] = entry
                continue
            count, halves = stacks[module][projection], _halves(projection)
            shape = [*entry.shape[1:]] or [1]
            if entry.shape[:1] != (count,) or shape[0] % len(halves) or not entry.nbytes:
                raise files.error(
                    key, f"has shape {list(entry.shape)}, not that of {count} experts"
                )
            if len(files.checkpoint.homes) + len(views) + 2 * count > MAX_TENSORS:
                raise files.error(key, f"is past the limit of {MAX_TENSORS:,} tensors")
            shape[0] //= len(halves)
            strides = records.row_major(shape)
            names = [f"{module}.{at}.{half}.{local}" for at in range(count) for half in halves]
            size, dtype = entry.nbytes // len(names), DTYPES[entry.dtype].name
            for at, name in enumerate(names):
                if name in checkpoint.homes or name in views:
                    raise files.error(key, f"holds {name!r}, which is stored as well")
                start = entry.data_offsets[0] + at * size
                entries[name] = Entry(entry.dtype, (*shape,), (start, start + size))
                views[name] = View(key, dtype, (*shape,), strides, at * math.prod(shape))
        shards.append(replace(shard, header=replace(shard.header, entries=entries)))
    homes = {key: shard for shard in shards for key in shard.header.entries}
    manifest = Manifest(state=StateRecord(list(homes)))
    return replace(checkpoint, shards=shards, homes=homes, manifest=manifest), views


def _stack(experts: list[list[LayerRecord]], turned: bool) -> LayerRecord:
    first = experts[0][0]
    shape = (sum(matrix.shape[0] for matrix in experts[0]), first.shape[1])
    members = [matrix for own in experts for matrix in own]
    if turned:
        members = [records.turned(records.stacked(own, shape)) for own in experts]
    stack = records.stacked(members, (len(experts), *(shape[::-1] if turned else shape)))
    if "activation" in first.attributes:  # One record cannot hold a scale for each expert.
        is_calibrated = any(role.startswith("activation_") for role in first.parts)
        stack.attributes["activation"] = OTHER if is_calibrated else first.attributes["activation"]
    return stack
