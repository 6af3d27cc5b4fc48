"""Diffusers' layerwise casting: a weight rests in one dtype, and its layer computes in another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from quantkeep.adapters.diffusers_switches import cast_dtypes
from quantkeep.quant.recipe import Recipe
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.composed import COMPOSED
from quantkeep.weights.encodings import WIDEN, Encoded
from quantkeep.weights.encodings.quantkeep import FAKE, ROWS
from quantkeep.weights.labels import facts_of
from quantkeep.weights.source import no_float_meaning
from quantkeep.weights.weight import Weight

_IN_ANY_DTYPE = (FAKE, "quanto.fake_absmax", "quanto.fake_minmax")
"""Other fake quantizers' descriptions hold only for the dtype in which they found the weight."""


def as_computed(
    weights: dict[str, Weight], hooks: Iterable[tuple[str, Sequence[str]]]
) -> dict[str, Weight]:
    """Give each weight the dtype that its forward sees, given the hooks' names by float path.

    A LoRA that is merged in the resting dtype would be rounded away.
    """
    casts = {path: dtypes for path, names in hooks if (dtypes := cast_dtypes(names))}
    for key, weight in weights.items() if casts else ():
        path = key
        while path and path not in casts:
            path = path.rpartition(".")[0]
        if path in casts:
            compute, resting = casts[path]
            if weight.dtype != compute and (weight.is_plain or weight.dtype == resting):
                weights[key] = _widened(weight, weight.dtype_for(compute))
    return weights


def only_when_wide(key: str, scheme: str, resting: torch.dtype) -> Exception:
    remedy = "Cast the model to the dtype that it computes in, just before you save"
    return no_float_meaning(key, f"{scheme} that rests in {resting}", remedy)


def _widened(weight: Weight, dtype: torch.dtype) -> Weight:
    """A fake-quantized layer rounds its float weight after the hook has cast that."""
    base = weight.base
    encoding = base.encoding if isinstance(base, Encoded) else None
    if facts_of(weight.scheme).fake and encoding not in (*_IN_ANY_DTYPE, COMPOSED):
        raise only_when_wide(weight.key, weight.scheme, weight.dtype)
    if isinstance(base, Encoded) and encoding == ROWS:  # It decodes first, and is cast then.
        fields = dtype_name(base.dtype), base.shape, (*base.parts,), ROWS, dict(base.attributes)
        cast = Recipe(weight.scheme, *fields).composed(dtype)
        base = replace(base, encoding=cast.encoding, attributes=cast.attributes, dtype=dtype)
    elif isinstance(base, Encoded):
        widen = {WIDEN: True} if encoding in _IN_ANY_DTYPE else {}
        base = replace(base, dtype=dtype, attributes={**base.attributes, **widen})
    return replace(weight, dtype=dtype, base=base)
