"""Following a manifest's references without building anything."""

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import Chunked, Inline, Manifest, Value, View, Wrapper
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import CorruptCheckpointError, listing


@dataclass
class Dependencies:
    """All that some values and tensors depend on."""

    checkpoint: Checkpoint
    skipped: Container[str] = ()
    """The tensors that are not followed."""
    keys: set[str] = field(default_factory=set)
    """Stored tensors."""
    with_chunks: bool = True
    """Whether ``keys`` has the chunks of the ``records`` that have some."""
    records: set[str] = field(default_factory=set)
    tensor_tags: set[str] = field(default_factory=set)
    object_tags: set[str] = field(default_factory=set)
    _heights: dict[str, int] = field(default_factory=dict)

    def add_tensors(self, names: Iterable[str | None]) -> "Dependencies":
        wanted = {name for name in names if name is not None and name not in self.skipped}
        records, homes = self.checkpoint.manifest.tensors, self.checkpoint.homes
        plain = {name for name in wanted if name not in records and name in homes}
        self.keys |= plain
        for name in sorted(wanted - plain):
            self._tensor(name, 0)
        return self

    def add_values(self, values: Iterable[Value]) -> "Dependencies":
        for value in values:
            self._value(value, 0)
        return self

    def add_model(self) -> "Dependencies":
        """Add the state dict or the modules."""
        manifest = self.checkpoint.manifest
        if state := manifest.state:
            self.add_tensors(key for key in state.keys if key not in state.values)
            self.add_values([*state.values.values(), state.metadata])
        for record in manifest.modules:
            self.add_values([*record.adapters.values(), record.settings])
            self.add_values([record.custom_state, record.attributes, *record.rank_attributes])
        return self.add_tensors(_module_tensors(manifest))

    def _limit(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise CorruptCheckpointError(
                f"{self.checkpoint.path}: a value is nested past the limit of {MAX_NESTING}."
            )

    def _tensor(self, name: str, depth: int) -> int:
        """Return the depth of nesting below a tensor. A cycle runs into the limit."""
        self._limit(depth + self._heights.get(name, 0))
        if name in self.skipped:
            return 0
        if name in self._heights:
            return self._heights[name]
        record = self.checkpoint.manifest.tensors.get(name)
        below = []
        if isinstance(record, Wrapper):
            self.tensor_tags.add(record.type)
            below = [self._tensor(part, depth + 1) for part in record.parts.values()]
            below.append(self._value(record.context, depth + 1))
        elif isinstance(record, View):
            below = [self._tensor(record.base, depth + 1)]
        elif isinstance(record, Chunked):
            chunks = self.checkpoint.chunks[name] if self.with_chunks else []
            self.keys.update(chunk.key for chunk in chunks)
        elif not isinstance(record, Inline):
            self.checkpoint.entry(name)
            self.keys.add(name)
        if record is not None:
            self.records.add(name)
        self._heights[name] = 1 + max(below, default=-1)
        return self._heights[name]

    def _value(self, value: Value, depth: int) -> int:
        self._limit(depth)
        match value:
            case list(items) | {"tuple": list(items)} | {"set": list(items)}:
                pass
            case {"dict": list(items)} | {"ordered": list(items)} | {"counter": list(items)}:
                pass
            case {"tensor": str(name)} | {"array": str(name)} | {"scalar": str(name)}:
                return self._tensor(name, depth)
            case {"object": [str(tag), payload]}:
                self.object_tags.add(tag)
                items = [payload]
            case _:
                return 0
        return 1 + max((self._value(item, depth + 1) for item in items), default=-1)


def _module_tensors(manifest: Manifest) -> Iterable[str | None]:
    for record in manifest.modules:
        yield from record.parameters.values()
        yield from record.buffers.values()


def check_references(checkpoint: Checkpoint) -> None:
    """Check that every reference leads to a tensor, and that no stored tensor is left over."""
    manifest = checkpoint.manifest
    needs = Dependencies(checkpoint, with_chunks=False).add_model().add_values([manifest.extra])
    needs.add_values(v for rank in manifest.ranks for v in (*rank.extra, *rank.state.values()))
    layers = itertools.chain(manifest.layers.values(), *manifest.updates.values())
    needs.add_tensors(name for layer in layers for name in layer.parts.values())
    needs.add_tensors((manifest.floats or {}).values())
    unused = (chunks for name, chunks in checkpoint.chunks.items() if name not in needs.records)
    stored = checkpoint.unchunked.keys() | {chunk.key for chunks in unused for chunk in chunks}
    if leftovers := stored - needs.keys - set(manifest.decoys):
        raise checkpoint.corrupt(f"nothing in the manifest uses {listing(sorted(leftovers))}")
