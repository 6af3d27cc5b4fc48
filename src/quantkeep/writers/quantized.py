"""Quantizing from one checkpoint to another, without ever holding a model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch

from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.architecture import is_conv1d, is_embedding, is_head
from quantkeep.models.config import config_files
from quantkeep.quant import packing
from quantkeep.quant.selection import Patterns, select
from quantkeep.tensors.memory import bytes_of, is_wide_float
from quantkeep.tensors.saver import Deferred
from quantkeep.weights.schemes import Scheme
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs, materialize, stream
from quantkeep.writers.floats import true_ties
from quantkeep.writers.plan import Options, Plan, as_it_is
from quantkeep.writers.quantkeep import plan_state


def plan(
    source: Source, options: Options, scheme: Scheme, exclude: Patterns, include_head: bool
) -> Plan:
    """Plan a state dict of ``QuantizedTensor``, whose parts are made as they are written."""
    weights = source.weights
    if packed := [repr(key) for key, weight in weights.items() if not weight.is_plain]:
        raise UnsupportedError(
            f"{listing(packed)} are quantized already. Dequantize the checkpoint first."
        )
    paths = [key.removesuffix(".weight") for key, w in weights.items() if _is_layer(w, source)]
    heads = () if include_head else [path for path in paths if is_head(path)]
    chosen = {f"{path}.weight" for path in select(paths, exclude, heads)}
    config = source.model_config.config if source.model_config else {}
    deferred, made, state = Deferred(), dict[object, torch.Tensor](), {}
    for key, weight in weights.items():
        identity = (weight.identity, key in chosen)
        if identity not in made and key in chosen:
            made[identity] = _packed(weight, scheme, is_conv1d(config, key), source, deferred)
        elif identity not in made:
            made[identity] = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            deferred.readers[id(made[identity])] = partial(stream, weight, None, source.release)
        state[key] = made[identity]
    planned = plan_state(state, None, deferred)
    apart = {key: replace(weight, identity=id(state[key])) for key, weight in weights.items()}
    manifest = planned.manifest
    manifest.model_config, manifest.quantized = true_ties(source.model_config, apart)[0], True
    files = config_files(manifest.model_config, quantized=True)
    return replace(planned, side_files=dict(files), report=as_it_is(manifest))


def _is_layer(weight: Weight, source: Source) -> bool:
    """A file records no classes, so any matrix or filter bank but an embedding counts."""
    path = weight.key.removesuffix(".weight")
    is_float = is_wide_float(weight.dtype)
    shaped = len(weight.shape) > 1 and 0 not in weight.shape and path != weight.key
    return is_float and shaped and not (is_embedding(path) or path in source.embeddings)


def _packed(
    weight: Weight, scheme: Scheme, transposed: bool, source: Source, deferred: Deferred
) -> torch.Tensor:
    def rows() -> Iterator[torch.Tensor]:
        runs = [materialize(weight)] if transposed else float_runs(weight, None, source.release)
        yield from (packing.as_rows(run, transposed) for run in runs)
        source.release()

    overall = cache(lambda: packing.largest_magnitude(rows()) if scheme.name == "nvfp4" else None)

    def read(role: str) -> Iterator[memoryview]:
        for parts in packing.packed_runs(scheme, rows(), weight.key, overall(), role == "codes"):
            yield from bytes_of(parts[role])
            if role == "divisor":
                return

    like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    count, columns = packing.as_rows(like, transposed).shape
    sample = next(packing.packed_runs(scheme, [torch.zeros(1, columns, dtype=like.dtype)], ""))
    parts = {
        role: like.new_empty((1,) if role == "divisor" else (count, row.shape[1]), dtype=row.dtype)
        for role, row in sample.items()
    }
    deferred.readers.update({id(part): partial(read, role) for role, part in parts.items()})
    return packing.wrap(parts, like, scheme, transposed)
