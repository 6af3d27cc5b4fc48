"""Mixtures whose files hold stacks of experts, where quantized files have a layer for each matrix.

Transformers' tables do not relate the two forms, so this one does, for the usual names.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from quantkeep.adapters.auto_round.tables import unpatched
from quantkeep.adapters.upstream import Upstream
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.joined import turned, window_of
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, materialize

_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The layers in each stack, in the order of its outputs."""
_UNSTACKED_TYPES = ("llama4", "llama4_text")
"""Transformers gives these a layer for each matrix when it loads a quantized file."""


def is_turned(experts: Any) -> bool:
    """Whether a module's stacks are inputs by outputs. Transformers marks most that are."""
    return getattr(experts, "is_transposed", type(experts).__name__.startswith("Llama4"))


def conversions(model: Any, **options: bool) -> list[Any]:
    """Transformers' tables for a model. Before it had any, only a few models renamed their keys."""
    tables = Upstream("transformers.conversion_mapping")["get_model_conversion_mapping"]
    if tables.find() or getattr(model, "_checkpoint_conversion_mapping", None):
        return unpatched(tables.resolve(), model)(model, **options)
    return []


def keeps_stacks(model: Any) -> bool:
    """Whether ``save_pretrained`` writes stacks whole, and ``from_pretrained`` expects them so."""
    patterns = (p for x in conversions(model) for p in x.source_patterns)
    return not any("experts.*" in pattern.replace("\\", "") for pattern in patterns)


def stacking_converters(model: Any) -> Iterator[Any]:
    """Yield converters in transformers' form, from a layer for each matrix to a model's stacks."""
    loading = Upstream("transformers.core_model_loading")
    holders = [
        module
        for path, module in model.named_modules()
        if path.endswith(".experts") and module._parameters.keys() == _MATRICES.keys()
        if getattr(module, "is_concatenated", True)
    ]
    if len(orientations := set(map(is_turned, holders))) != 1 or not keeps_stacks(model):
        return
    for stack, layers in _MATRICES.items():
        steps = [loading.MergeModulelist(dim=0)] + [loading.Concatenate(dim=1)] * (len(layers) > 1)
        steps += [loading.Transpose(1, 2)] * (orientations == {True})
        sources = [f".experts.*.{layer}.weight" for layer in layers]
        yield loading.WeightConverter(sources, f".experts.{stack}", steps)


def layers_in(stack: str, count: int) -> list[str]:
    """Give the usual keys of the layers in a stack of so many experts, in the order of its rows."""
    parent, _, name = stack.rpartition(".")
    layers = _MATRICES.get(name, ())
    return [f"{parent}.{expert}.{layer}.weight" for expert in range(count) for layer in layers]


def unstacked(source: Source) -> Source:
    """Give each expert layers of its own, where transformers wants them in a quantized file."""
    config, old = source.model_config.config if source.model_config else {}, source.architecture
    if config.get("model_type") not in _UNSTACKED_TYPES or not old.stacks:
        return source
    weights, modules = {}, {}
    for key, weight in source.weights.items():
        if key not in old.stacks:
            weights[key] = weight
            continue
        for layer in _layers_of(weight):
            weights[layer.key], path = layer, layer.key.removesuffix(".weight")
            modules[path] = re.sub(r"\w+$", "", old.module_of(key)) + ".".join(path.split(".")[-2:])
    new = replace(
        old,
        linears=old.linears.union(modules),
        stacks=frozenset(),
        transposed=old.transposed - old.stacks,
        modules={**(old.modules or {}), **modules},
    )
    return replace(source, find_weights=lambda: weights, find_architecture=lambda: new)


def _layers_of(stack: Weight) -> Iterator[Weight]:
    """Cut up a stack of experts by inputs by outputs."""
    (parent, _, name), (count, inputs, outputs) = stack.key.rpartition("."), stack.shape
    height = outputs // len(_MATRICES[name])
    for expert in range(count):
        for at, layer in enumerate(_MATRICES[name]):
            key, first = f"{parent}.{expert}.{layer}.weight", at * height

            def values(expert: int = expert, first: int = first) -> torch.Tensor:
                return materialize(stack)[expert].T[first : first + height].contiguous()

            made = replace(stack, key=key, shape=(height, inputs), identity=key)
            if isinstance(stack.base, Encoded) and not stack.updates:
                matrix = turned(window_of(stack.base, expert * inputs, (inputs, outputs)))
                yield replace(made, base=window_of(matrix, first, made.shape))
            else:
                yield replace(made, base=values, updates=(), scheme="")
