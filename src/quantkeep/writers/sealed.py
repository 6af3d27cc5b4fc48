"""Planning a checkpoint of the very tensors that a library's own save wrote.

They keep their keys, so the folder opens wherever the library's does. The manifest of an exact save
is pointed at them by their bytes, which needs no knowledge of how the library names its parts.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import msgspec
from xxhash import xxh3_64_hexdigest

from quantkeep.adapters.registry import Registry
from quantkeep.container.dtypes import DTYPES
from quantkeep.container.manifest import (
    Chunked,
    Dense,
    Inline,
    LayerRecord,
    Manifest,
    Value,
    View,
    Wrapper,
)
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.container.swap import CONFIG
from quantkeep.container.writer import BATCH_BYTES, Blob, bytes_in, digest_of
from quantkeep.formats.detect import foreign_config
from quantkeep.writers.plan import Plan

_INLINE_BYTES = 8 << 20
"""With Base64, this keeps a header well under the hub's limit."""
_changed = msgspec.structs.replace
_Form = tuple[str, tuple[int, ...], int]
"""A dtype, a shape and a size in bytes."""


def plan_bare(written: Checkpoint) -> Plan:
    """Add only checksums, so that the library remains the one to load it."""
    homes = sorted(written.homes.items(), key=lambda item: _in_layer_order(item[0]))
    blobs = [
        Blob(key, entry.dtype, entry.shape, entry.nbytes, partial(_read, shard, key))
        for key, shard in homes
        for entry in [shard.header.entries[key]]
    ]
    manifest = _changed(
        written.manifest,
        libraries=Registry().versions(),
        by_library=True,
        model_config=foreign_config(written.side_json(CONFIG)),
    )
    found = {k: v for shard in written.shards for k, v in shard.header.metadata.items()}
    return Plan(manifest, blobs, metadata={k: found[k] for k in sorted(found) if k != "format"})


def plan_exact(bare: Plan, exact: Plan) -> Plan | None:
    """Return ``None`` where the library has rearranged or left out more than a header can hold."""
    manifest, guards = exact.manifest, set(exact.manifest.decoys)
    own = [blob for blob in exact.blobs if not (blob.key in guards and not blob.nbytes)]
    free = _Free(bare.blobs)
    names, records, room = free.twins(own), dict(manifest.tensors), _INLINE_BYTES
    for blob in (blob for blob in own if blob.key not in names):
        record, dtype = records.get(blob.key, Dense()), DTYPES[blob.dtype].name
        if not isinstance(record, Dense) or record.strides:
            return None
        flags = {"parameter": record.parameter, "requires_grad": record.requires_grad}
        data = blob.data if isinstance(blob.data, memoryview) else _gathered(blob)
        if pieces := free.pieces(blob, data):
            records[blob.key] = Chunked(dtype, blob.shape, pieces, **flags)
        elif (room := room - blob.nbytes) >= 0:
            records[blob.key] = Inline(dtype, blob.shape, bytes(data), **flags)
        else:
            return None
    keys = [blob.key for blob in bare.blobs]
    for name in records.keys() & keys - names.keys():
        names[name] = f"{name} (whole)"
    unused = [key for key in keys if key not in free.taken]
    manifest = _changed(manifest, tensors=records, decoys=unused, by_library=True)
    return replace(bare, manifest=_renamed(manifest, lambda name: names.get(name, name)))


def _in_layer_order(key: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)


def _read(shard: Shard, key: str) -> Iterator[memoryview]:
    start, end = shard.span(key)
    buffer = memoryview(bytearray(min(BATCH_BYTES, end - start)))
    for at in range(start, end, BATCH_BYTES):
        shard.file.read_into(piece := buffer[: end - at], at)
        yield piece


def _gathered(blob: Blob) -> memoryview:
    return memoryview(b"".join(map(bytes, bytes_in(blob))))


class _Free:
    """The library's tensors by their contents. Two that shared a key would load as one."""

    def __init__(self, blobs: list[Blob]) -> None:
        self.taken: set[str] = set()
        self._keys: dict[_Form, dict[str, dict[str, None]]] = {}
        for blob in reversed(blobs):
            self._like(blob)[blob.key] = None

    def _like(self, blob: Blob) -> dict[str, None]:
        by_digest = self._keys.setdefault((blob.dtype, tuple(blob.shape), blob.nbytes), {})
        return by_digest.setdefault(digest_of(blob), {})

    def twins(self, own: list[Blob]) -> dict[str, str]:
        """Give each tensor a key with the same bytes, and its own key if that will do."""
        choices = {blob.key: self._like(blob) for blob in own}
        names = {key: key for key, keys in choices.items() if keys.pop(key, True) is None}
        names |= {k: keys.popitem()[0] for k, keys in choices.items() if keys and k not in names}
        self.taken.update(names.values())
        return names

    def pieces(self, blob: Blob, data: memoryview) -> list[str]:
        """Find the matrices that a stack was cut into, as a layer's experts are."""
        for (dtype, shape, size), by_digest in self._keys.items():
            is_cut = dtype == blob.dtype and len(shape) == 2 <= len(blob.shape) and size < len(data)
            if not (is_cut and size and shape[1] == blob.shape[-1]) or blob.shape[-2] % shape[0]:
                continue
            found: dict[str, dict[str, None]] = {}
            for at in range(0, len(data), size):
                keys = by_digest.get(xxh3_64_hexdigest(data[at : at + size]), {})
                if (key := next((k for k in reversed(keys) if k not in found), None)) is None:
                    break
                found[key] = keys
            else:
                for key, keys in found.items():
                    del keys[key]
                self.taken.update(found)
                return list(found)
        return []


def _renamed(manifest: Manifest, new: Callable[[str], str]) -> Manifest:
    def named(table: Mapping[str, str | None]) -> dict[str, str | None]:
        return {key: name and new(name) for key, name in table.items()}

    def value(stored: Value) -> Value:
        if isinstance(stored, dict):
            return {
                key: new(item) if key in ("tensor", "array", "scalar") else value(item)
                for key, item in stored.items()
            }
        return list(map(value, stored)) if isinstance(stored, list) else stored

    def layer(record: LayerRecord) -> LayerRecord:
        return _changed(record, parts=named(record.parts))

    tensors = {}
    for name, record in manifest.tensors.items():
        if isinstance(record, Wrapper):
            record = _changed(record, parts=named(record.parts), context=value(record.context))
        elif isinstance(record, View):
            record = _changed(record, base=new(record.base))
        tensors[new(name)] = record
    modules = [
        _changed(
            module,
            parameters=named(module.parameters),
            buffers=named(module.buffers),
            adapters={tag: value(state) for tag, state in module.adapters.items()},
            custom_state=value(module.custom_state),
            attributes=value(module.attributes),
        )
        for module in manifest.modules
    ]
    return _changed(
        manifest,
        tensors=tensors,
        modules=modules,
        layers={key: layer(record) for key, record in manifest.layers.items()},
        floats=manifest.floats and named(manifest.floats),
        updates={key: list(map(layer, found)) for key, found in manifest.updates.items()},
    )
