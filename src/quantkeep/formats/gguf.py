"""A GGUF model, opened as a checkpoint whose manifest describes the float model.

A float tensor that needs no change is stored under its key in that model. Every other has its
type added, as in ``lm_head.weight.q6_k``, so that no loader can take it for the weight itself.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry, Header
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import LayerRecord, Manifest, ModelConfig, StateRecord
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.errors import UnsupportedError, listing, warn
from quantkeep.formats.activation import in_groups, input_attributes
from quantkeep.formats.checks import is_count
from quantkeep.formats.gguf_files import Files, open_files
from quantkeep.formats.gguf_header import Array, Contents, Tensor, damaged, shortest
from quantkeep.formats.gguf_models import (
    ARCHITECTURES,
    ROPE_TENSORS,
    Model,
    Target,
    find_model,
    without_fusion,
)

_Entries = dict[str, tuple[int, Entry]]
"""Each with the number of the file that holds it."""


def open_gguf(path: Path) -> Checkpoint:
    """Map a GGUF model's files and describe its weights. Tensor bytes are not read yet."""
    files = open_files(path)
    contents = without_fusion(_with_scales(files))
    model = find_model(contents, partial(_numbers, files))
    entries, manifest = _describe(contents, model)
    shards = [Shard(file, Header(size, {}, {}, None)) for file, size in files.parts]
    for key, (part, entry) in entries.items():
        shards[part].header.entries[key] = entry
    _warn_of_names(contents, model)
    homes = {key: shards[part] for key, (part, _) in entries.items()}
    return Checkpoint(path, shards, homes, manifest)


def _with_scales(files: Files) -> Contents:
    """Give each weight its ``.scale`` and ``.input_scale``, which NVFP4's blocks have no room for.

    Beside floats of an unknown architecture, such a name may mean anything, and stays.
    """
    contents, tensors = files.contents, dict(files.contents.tensors)
    is_known = contents.metadata.get("general.architecture") in ARCHITECTURES
    for name, scale in contents.tensors.items():
        module, _, role = name.rpartition(".")
        weight = tensors.get(key := f"{module}.weight")
        if weight is None or (weight.type in DTYPES and not is_known):
            continue
        if role == "input_scale" and weight.type == "NVFP4":
            _per_matrix(files, name, weight)
            tensors[key] = replace(weight, input_scales=scale)
        elif role == "scale":
            tensors[key] = replace(weight, scales=_per_matrix(files, name, weight))
        else:
            continue
        del tensors[name]
    return replace(contents, tensors=tensors)


def _per_matrix(files: Files, name: str, weight: Tensor) -> tuple[float, ...]:
    values = files.numbers(files.contents.tensors[name])
    if not values or len(weight.shape) < 2 or len(values) not in (1, math.prod(weight.shape[:-2])):
        raise UnsupportedError(
            f"{files.contents.path}: tensor {name!r} is a second scale over {weight.type} blocks, "
            "and not one float32 for each matrix. Convert the checkpoint that it was made from."
        )
    if not all(map(math.isfinite, values)):
        raise damaged(files.contents.path, f"tensor {name!r} holds a scale that is NaN or infinite")
    return values


def _numbers(files: Files, name: str) -> list[float]:
    values = files.numbers(files.contents.tensors.get(name))
    if not values or not all(0 < value < math.inf for value in values):
        cause = f"tensor {name!r} is not a short list of positive float32 values"
        raise damaged(files.contents.path, cause)
    return list(map(shortest, values))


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
        for number in range(tensor.shape[0]):
            yield replace(target, key=target.key.format(number)), _item(tensor, number)


def _item(stack: Tensor, at: int) -> Tensor:
    size, inputs = stack.nbytes // stack.shape[0], stack.input_scales
    if inputs and inputs.nbytes > 4:
        inputs = replace(inputs, start=inputs.start + 4 * at, nbytes=4, shape=(1,))
    scales = stack.scales[at : at + 1] or stack.scales
    start = stack.start + at * size
    return Tensor(stack.type, stack.shape[1:], start, size, stack.part, scales, inputs)


def _entry(tensor: Tensor, dtype: str, shape: tuple[int, ...]) -> tuple[int, Entry]:
    return tensor.part, Entry(dtype, shape, (tensor.start, tensor.start + tensor.nbytes))


def _describe(contents: Contents, model: Model | None) -> tuple[_Entries, Manifest]:
    entries: _Entries = {}
    floats: dict[str, str | None] = {}
    manifest = Manifest(floats=floats)
    for target, tensor in _weights(contents, model):
        key, shape = target.key, target.shape or tensor.shape
        plain = tensor.type in DTYPES and not tensor.scales
        unchanged = plain and not target.head and not target.raised
        stored = key if unchanged else f"{key}.{tensor.type.lower()}"
        if any(name in entries or name in floats for name in (key, stored)):
            raise damaged(contents.path, f"two of its tensors would be named {key!r}")
        if len(entries) >= MAX_TENSORS:
            raise damaged(contents.path, f"it is past the limit of {MAX_TENSORS:,} tensors")
        dtype = DTYPES[tensor.type].name if plain else "float32"
        head: dict[str, Any] = {"head": target.head} if target.head else {}
        record = partial(LayerRecord, dtype=dtype, shape=shape)
        updates = []
        if plain:
            entries[stored] = _entry(tensor, tensor.type, shape)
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
            entries[stored], floats[key] = _entry(tensor, "U8", (*rows, width)), None
            attributes = {"type": tensor.type} | head
            attributes |= {"columns": columns} if columns != shape[-1] else {}
            attributes |= {"scales": [*tensor.scales]} if tensor.scales else {}
            parts = {"blocks": stored}
            if inputs := tensor.input_scales:
                parts["activation_scale"] = f"{stored}.input_scale"
                entries[parts["activation_scale"]] = _entry(inputs, "F32", inputs.shape)
                manifest.calibrated.append(key.removesuffix(".weight"))
                attributes |= input_attributes(in_groups(4, 16) if inputs.nbytes == 4 else None)
            manifest.layers[key] = record(
                f"gguf {tensor.type}", parts=parts, encoding="gguf.blocks", attributes=attributes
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
