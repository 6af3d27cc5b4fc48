"""A GGUF file, opened as a checkpoint whose manifest describes the float model.

A float tensor that needs no change is stored under its key in that model. Every other has its
type added, as in ``lm_head.weight.q6_k``, so that no loader can take it for the weight itself.
"""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantkeep.container import remote
from quantkeep.container.dtypes import DTYPES
from quantkeep.container.files import Opener
from quantkeep.container.header import Entry, Header
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import LayerRecord, Manifest, ModelConfig, StateRecord
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.errors import UnsupportedError, listing, warn
from quantkeep.formats.checks import is_count
from quantkeep.formats.gguf_header import Array, Contents, Tensor, damaged, read_contents, shortest
from quantkeep.formats.gguf_models import (
    ARCHITECTURES,
    ROPE_TENSORS,
    Model,
    Target,
    find_model,
    without_fusion,
)

_SPLIT = re.compile(r"-\d{5}-of-(?!00001)\d{5}$")
_MAX_ROPE_BYTES = 1 << 16


def open_gguf(path: Path) -> Checkpoint:
    """Map a GGUF file and describe its weights. Tensor bytes are not read yet."""
    if _SPLIT.search(path.stem):
        raise _split(path)
    with remote.reporting("read", path):
        if not (file := Opener()(path)).size:
            raise damaged(path, "it is empty")
        file.fetch([(0, file.size)])  # A GGUF header does not say how long it is.
        memory = file.map().memory
    contents = read_contents(memory, path)
    if contents.metadata.get("split.count", 0) not in (0, 1):
        raise _split(path)
    _refuse_outer_scales(contents)
    contents = without_fusion(contents)
    model = find_model(contents, partial(_numbers, contents, memory))
    entries, manifest = _describe(contents, model)
    shard = Shard(file, Header(contents.size, entries, {}, None))
    _warn_of_names(contents, model)
    return Checkpoint(path, [shard], dict.fromkeys(entries, shard), manifest)


def _split(path: Path) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`."
    )


def _refuse_outer_scales(contents: Contents) -> None:
    """llama.cpp multiplies a layer's output by these, so its blocks alone are not its weight."""
    for name in contents.tensors:
        weight = contents.tensors.get(f"{name.removesuffix('.scale')}.weight")
        if name.endswith(".scale") and weight and weight.type not in DTYPES:
            raise UnsupportedError(
                f"{contents.path}: tensor {name!r} is a second scale over {weight.type} blocks, "
                "which is not read. Convert the checkpoint that this file was made from."
            )


def _numbers(contents: Contents, memory: memoryview, name: str) -> list[float]:
    tensor = contents.tensors.get(name)
    if tensor and tensor.type == "F32" and tensor.nbytes <= _MAX_ROPE_BYTES:
        values = struct.unpack_from(f"<{tensor.nbytes // 4}f", memory, contents.size + tensor.start)
        if all(0 < value < math.inf for value in values):
            return list(map(shortest, values))
    raise damaged(contents.path, f"tensor {name!r} is not a short list of positive float32 values")


def _warn_of_names(contents: Contents, model: Model | None) -> None:
    if model is None:
        named = contents.metadata.get("general.architecture")
        kind = contents.metadata.get("general.type", "model")
        message = (
            f"{contents.path} is a GGUF {kind} of the architecture {named!r}, so its tensors keep "
            "GGUF's names and layout, and it has no config. Hugging Face names are restored for "
            f"models of {listing(ARCHITECTURES, 20)}."
        )
    elif others := [n for n in contents.tensors if n not in ROPE_TENSORS and not model.target(n)]:
        message = (
            f"{contents.path} has tensors that {model.architecture.class_name} lacks, which keep "
            f"GGUF's names: {listing(others)}."
        )
    else:
        return
    warn(message)


def _original_shape(contents: Contents, name: str) -> tuple[int, ...] | None:
    """ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks, and records what it was."""
    setting = f"comfy.gguf.orig_shape.{name}"
    match contents.metadata.get(setting):
        case None:
            return None
        case Array(numbers=tuple(shape)) if all(map(is_count, shape)):
            if math.prod(shape) == math.prod(contents.tensors[name].shape):
                return shape
    count = math.prod(contents.tensors[name].shape)
    raise damaged(contents.path, f"{setting} is no shape for the {count:,} values of {name!r}")


def _weights(contents: Contents, model: Model | None) -> Iterator[tuple[Target, Tensor]]:
    """Yield the tensors of the float model. Each expert is a run of its stack's bytes."""
    for name, tensor in contents.tensors.items():
        target = (model and model.target(name)) or Target(name)
        if not target.stacked:
            yield replace(target, shape=target.shape or _original_shape(contents, name)), tensor
            continue
        size = tensor.nbytes // tensor.shape[0]
        for number in range(tensor.shape[0]):
            expert = Tensor(tensor.type, tensor.shape[1:], tensor.start + number * size, size)
            yield replace(target, key=target.key.format(number)), expert


def _describe(contents: Contents, model: Model | None) -> tuple[dict[str, Entry], Manifest]:
    entries: dict[str, Entry] = {}
    floats: dict[str, str | None] = {}
    manifest = Manifest(floats=floats)
    for target, tensor in _weights(contents, model):
        key, shape, plain = target.key, target.shape or tensor.shape, tensor.type in DTYPES
        unchanged = plain and not target.head and not target.raised
        stored = key if unchanged else f"{key}.{tensor.type.lower()}"
        if any(name in entries or name in floats for name in (key, stored)):
            raise damaged(contents.path, f"two of its tensors would be named {key!r}")
        if len(entries) == MAX_TENSORS:
            raise damaged(contents.path, f"it is past the limit of {MAX_TENSORS:,} tensors")
        span = (tensor.start, tensor.start + tensor.nbytes)
        dtype = DTYPES[tensor.type].name if plain else "float32"
        head: dict[str, Any] = {"head": target.head} if target.head else {}
        record = partial(LayerRecord, dtype=dtype, shape=shape)
        updates = []
        if plain:
            entries[stored] = Entry(tensor.type, shape, span)
            if not (model and key in ROPE_TENSORS):
                floats[key] = stored
            if head:
                parts = {"stored": stored}
                updates.append(
                    record("row order", parts=parts, encoding="gguf.reorder", attributes=head)
                )
        else:
            *rows, columns = tensor.shape
            width = tensor.nbytes // math.prod(rows)
            entries[stored], floats[key] = Entry("U8", (*rows, width), span), None
            manifest.layers[key] = record(
                f"gguf {tensor.type}",
                parts={"blocks": stored},
                encoding="gguf.blocks",
                attributes={"type": tensor.type}
                | head
                | ({"columns": columns} if columns != shape[-1] else {}),
            )
        if target.raised:
            updates.append(record("less one", parts={}, encoding="gguf.decrement"))
        if updates:
            manifest.updates[key] = updates
    manifest.state = StateRecord(list(entries))
    if model:
        manifest.model_config = ModelConfig(
            "transformers", model.architecture.class_name, model.config
        )
    return entries, manifest
