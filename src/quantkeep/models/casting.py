"""Diffusers' layerwise casting: a weight rests in one dtype, and its layer computes in another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from quantkeep.adapters.diffusers_switches import compute_dtype
from quantkeep.weights.description import FLOAT8
from quantkeep.weights.encodings import Encoded, FetchedParts
from quantkeep.weights.weight import Weight


def as_computed(
    weights: dict[str, Weight], hooks: Iterable[tuple[str, Sequence[str]]]
) -> dict[str, Weight]:
    """Give each weight the dtype that its forward sees, given the hooks' names by float path.

    A LoRA that is merged in the resting dtype would be rounded away.
    """
    dtypes = {path: dtype for path, names in hooks if (dtype := compute_dtype(names))}
    for key, weight in weights.items() if dtypes else ():
        path = key
        while path and path not in dtypes:
            path = path.rpartition(".")[0]
        if path in dtypes and (weight.is_plain or weight.dtype in FLOAT8):
            weights[key] = _widened(weight, weight.dtype_for(dtypes[path]))
    return weights


def _widened(weight: Weight, dtype: torch.dtype) -> Weight:
    if not isinstance(base := weight.base, Encoded):
        return replace(weight, dtype=dtype)

    def fetch(role: str) -> torch.Tensor:
        """A fake-quantized layer rounds its float weight, after the hook has cast that."""
        return base.parts[role].to(dtype) if role == "weight" else base.parts[role]

    parts = FetchedParts({role: role for role in base.parts}, fetch)
    return replace(weight, dtype=dtype, base=replace(base, dtype=dtype, parts=parts))
