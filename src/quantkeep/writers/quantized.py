"""Quantizing from one checkpoint to another, without ever holding a model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec
import torch

from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.activation import Activation
from quantkeep.formats.architecture import path_of
from quantkeep.models.config import config_files
from quantkeep.models.published import published
from quantkeep.quant import packing
from quantkeep.quant.inputs import with_inputs
from quantkeep.quant.packed import QuantizedTensor, parts_of, recipe_of
from quantkeep.quant.selection import Selection
from quantkeep.tensors.memory import bytes_of, is_wide_float
from quantkeep.tensors.saver import Deferred
from quantkeep.weights.encodings import Encoded, FetchedParts
from quantkeep.weights.schemes import Scheme
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs, materialize, stream
from quantkeep.writers.floats import true_ties
from quantkeep.writers.plan import Plan, as_it_is
from quantkeep.writers.quantkeep import plan_state


class Job(NamedTuple):
    scheme: Scheme
    selection: Selection
    inputs: Activation | None = None


_HELD_VALUES = 1 << 21
"""A layer up to this size is rounded once for all its parts."""
_Parts = dict[str, torch.Tensor]
_Held = Callable[[Callable[[], Iterator[_Parts]]], list[_Parts]]
_Overall = Callable[[], torch.Tensor | None]
"""Gives the magnitude that sets NVFP4's global scale."""
_Pack = Callable[[Weight, bool, _Overall], QuantizedTensor]
"""Rounds one matrix or filter bank, given whether it is transposed."""


def plan(source: Source, job: Job) -> Plan:
    """Plan a state dict of ``QuantizedTensor``, whose parts are made as they are written."""
    source, deferred = _floats(source), Deferred()
    held: _Held = lru_cache(maxsize=1)(lambda runs: list(runs()))
    packed = _packed(source, job, partial(_deferred, job.scheme, source, deferred, held))
    plain, state = dict[object, torch.Tensor](), {}
    for key, weight in source.weights.items():
        if key not in packed and weight.identity not in plain:
            like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            plain[weight.identity] = like
            deferred.readers[id(like)] = partial(stream, weight, None, source.release)
        state[key] = packed[key] if key in packed else plain[weight.identity]
    planned = plan_state(state, None, deferred)
    apart = {key: replace(w, identity=id(state[key])) for key, w in source.weights.items()}
    recorded, _ = true_ties(source.model_config, apart)
    manifest = msgspec.structs.replace(planned.manifest, model_config=recorded, quantized=True)
    files = config_files(manifest.model_config, quantized=True)
    return replace(planned, manifest=manifest, side_files=dict(files), report=as_it_is(manifest))


def rounded(source: Source, job: Job) -> Source:
    """Give another writer the weights that ``plan`` would write, holding one layer at a time."""
    source = _floats(source)
    makers: dict[int, tuple[Callable[[], QuantizedTensor], int]] = {}

    def pack(weight: Weight, transposed: bool, overall: _Overall) -> QuantizedTensor:
        def make() -> QuantizedTensor:
            return packing.pack(
                materialize(weight), job.scheme, transposed, weight.key, None, overall()
            )

        blank = _blank(job.scheme, weight, transposed)
        makers.update({id(part): (make, at) for at, part in enumerate(parts_of(blank))})
        return blank

    @lru_cache(maxsize=1)
    def made(make: Callable[[], QuantizedTensor]) -> list[torch.Tensor]:
        return parts_of(make())

    def fetch(blank: torch.Tensor) -> torch.Tensor:
        make, at = makers[id(blank)]
        return made(make)[at]

    weights = dict(source.weights)
    for key, tensor in _packed(source, job, pack).items():
        recipe = recipe_of(tensor)[0]
        pairs = zip(recipe.roles, parts_of(tensor), strict=True)
        parts = FetchedParts({role: partial(fetch, part) for role, part in pairs})
        base = Encoded(recipe.encoding, parts, recipe.attributes, recipe.shape, tensor.dtype)
        identity = (weights[key].identity, "packed")
        weights[key] = replace(weights[key], base=base, identity=identity, scheme=recipe.scheme)
    return replace(source, find_weights=lambda: weights)


def _floats(source: Source) -> Source:
    if packed := [repr(key) for key, weight in source.weights.items() if not weight.is_plain]:
        raise UnsupportedError(
            f"{listing(packed)} are quantized already. Dequantize the checkpoint first."
        )
    if source.model_config is None and any("lora_" in key for key in source.weights):
        raise UnsupportedError(
            f"{source.path} holds a LoRA adapter, and not a model. Quantize its base model, and "
            "load the adapter over that."
        )
    return published(source)


def _packed(source: Source, job: Job, pack: _Pack) -> dict[str, QuantizedTensor]:
    """Choose the layers, and pack each of them, or each expert of a stack."""
    weights, architecture = source.weights, source.architecture
    layers = architecture.layers
    keys = {
        path: key
        for key, weight in weights.items()
        if (path := key if key in architecture.stacks else path_of(key)) in layers
        if is_wide_float(weight.dtype) and 0 not in weight.shape and len(weight.shape) > 1
    }
    chosen = job.selection.among(keys, architecture, map(path_of, weights))
    shared = packing.shared_magnitudes(
        job.scheme, chosen, lambda x: _runs(weights[keys[x]], source)
    )
    made: dict[object, QuantizedTensor] = {}
    for path in chosen:
        weight, turned = weights[keys[path]], path in architecture.transposed
        inputs = None if path in architecture.convolutions else job.inputs
        if weight.identity in made:
            continue
        if path in architecture.stacks:
            experts = (pack(x, turned, _alone(job.scheme, x, source)) for x in _experts(weight))
            made[weight.identity] = packing.stacked([with_inputs(x, inputs) for x in experts])
        else:
            made[weight.identity] = with_inputs(pack(weight, turned, partial(shared, path)), inputs)
    return {keys[path]: made[weights[keys[path]].identity] for path in chosen}


def _runs(weight: Weight, source: Source) -> Iterator[torch.Tensor]:
    return float_runs(weight, None, source.release)


def _alone(scheme: Scheme, weight: Weight, source: Source) -> _Overall:
    return partial(packing.shared_magnitudes(scheme, (), lambda _: _runs(weight, source)), "")


def _experts(stack: Weight) -> Iterator[Weight]:
    def values(at: int) -> torch.Tensor:
        return materialize(stack)[at]

    for at in range(stack.shape[0]):
        yield replace(stack, shape=stack.shape[1:], base=partial(values, at))


def _deferred(
    scheme: Scheme,
    source: Source,
    deferred: Deferred,
    held: _Held,
    weight: Weight,
    transposed: bool,
    overall: _Overall,
) -> QuantizedTensor:
    """Return a packed tensor without data, and tell ``deferred`` how to make each of its parts."""

    def rows() -> Iterator[torch.Tensor]:
        runs = [materialize(weight)] if transposed else _runs(weight, source)
        yield from (packing.as_rows(run, transposed) for run in runs)
        source.release()

    def runs(with_codes: bool = True) -> Iterator[_Parts]:
        return packing.packed_runs(scheme, rows(), weight.key, overall(), with_codes)

    def read(role: str) -> Iterator[memoryview]:
        if role == "divisor":
            yield from bytes_of(next(runs(False))[role])
            return
        is_small = math.prod(weight.shape) <= _HELD_VALUES
        for parts in held(runs) if is_small else runs(role == "codes"):
            yield from bytes_of(parts[role])

    blank = _blank(scheme, weight, transposed)
    parts = zip(recipe_of(blank)[0].roles, parts_of(blank), strict=True)
    deferred.readers.update({id(part): partial(read, role) for role, part in parts})
    return blank


def _blank(scheme: Scheme, weight: Weight, transposed: bool) -> QuantizedTensor:
    text, parts = _form(scheme, weight.shape, weight.dtype, transposed)
    return QuantizedTensor([torch.empty(x, dtype=dtype, device="meta") for x, dtype in parts], text)


@lru_cache(maxsize=256)
def _form(
    scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool
) -> tuple[str, list[tuple[torch.Size, torch.dtype]]]:
    """Round one row to learn the recipe, and the shape and dtype of each part."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    count, columns = packing.as_rows(like, transposed).shape
    sample = next(packing.packed_runs(scheme, [torch.zeros(1, columns, dtype=dtype)], ""))
    parts = {
        role: like.new_empty((1,) if role == "divisor" else (count, row.shape[1]), dtype=row.dtype)
        for role, row in sample.items()
    }
    text = recipe_of(packing.wrap(parts, like, scheme, transposed))[0].text
    return text, [(part.shape, part.dtype) for part in parts.values()]
