"""Quantizing from one checkpoint to another, without ever holding a model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.architecture import path_of
from quantkeep.models.config import config_files
from quantkeep.models.published import published
from quantkeep.quant import packing
from quantkeep.quant.selection import Selection
from quantkeep.tensors.memory import bytes_of, is_wide_float
from quantkeep.tensors.saver import Deferred
from quantkeep.weights.schemes import Scheme
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs, materialize, stream
from quantkeep.writers.floats import true_ties
from quantkeep.writers.plan import Options, Plan, as_it_is
from quantkeep.writers.quantkeep import plan_state


def plan(source: Source, options: Options, scheme: Scheme, selection: Selection) -> Plan:
    """Plan a state dict of ``QuantizedTensor``, whose parts are made as they are written."""
    _require_floats(source)
    source = published(source)
    weights, architecture = source.weights, source.architecture
    layers = architecture.layers
    keys = {
        path: key
        for key, weight in weights.items()
        if (path := key if key in architecture.stacks else path_of(key)) in layers
        if is_wide_float(weight.dtype) and 0 not in weight.shape and len(weight.shape) > 1
    }
    chosen = {
        keys[path]: path for path in selection.among(keys, architecture, map(path_of, weights))
    }
    overall = packing.shared_magnitudes(
        scheme, chosen.values(), lambda path: float_runs(weights[keys[path]], None, source.release)
    )
    deferred, made, state = Deferred(), dict[object, torch.Tensor](), {}
    for key, weight in weights.items():
        identity, path = (weight.identity, key in chosen), chosen.get(key, "")
        pack = partial(_packed, scheme, path in architecture.transposed, source, deferred)
        if identity not in made and path in architecture.stacks:
            made[identity] = packing.stacked([pack(x, None) for x in _experts(weight)])
        elif identity not in made and key in chosen:
            made[identity] = pack(weight, partial(overall, path))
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


def _require_floats(source: Source) -> None:
    if packed := [repr(key) for key, weight in source.weights.items() if not weight.is_plain]:
        raise UnsupportedError(
            f"{listing(packed)} are quantized already. Dequantize the checkpoint first."
        )
    if source.model_config is None and any("lora_" in key for key in source.weights):
        raise UnsupportedError(
            f"{source.path} holds a LoRA adapter, and not a model. Quantize its base model, and "
            "load the adapter over that."
        )


def _experts(stack: Weight) -> Iterator[Weight]:
    for at in range(stack.shape[0]):
        yield replace(stack, shape=stack.shape[1:], base=lambda at=at: materialize(stack)[at])  # type: ignore[misc]


def _packed(
    scheme: Scheme,
    transposed: bool,
    source: Source,
    deferred: Deferred,
    weight: Weight,
    shared: Callable[[], torch.Tensor | None] | None,
) -> torch.Tensor:
    def rows() -> Iterator[torch.Tensor]:
        runs = [materialize(weight)] if transposed else float_runs(weight, None, source.release)
        yield from (packing.as_rows(run, transposed) for run in runs)
        source.release()

    overall = shared or partial(packing.shared_magnitudes(scheme, (), lambda _: rows()), "")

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
