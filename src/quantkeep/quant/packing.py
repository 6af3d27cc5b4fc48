"""Rounding a float weight to a built-in scheme, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import torch

from quantkeep.errors import UnsupportedError
from quantkeep.formats.architecture import fused_groups
from quantkeep.quant.packed import QuantizedTensor, parts_of, recipe_of
from quantkeep.quant.recipe import Recipe
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights import schemes
from quantkeep.weights.bits import pack_bits
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.quantkeep import ROWS, attributes_of
from quantkeep.weights.joined import stack_of, window_of
from quantkeep.weights.kernels import encode as kernel
from quantkeep.weights.schemes import Grids, Scheme

_RUN_VALUES = 1 << 18
"""Few enough for each step to find the last one's result in the cache."""
_KERNEL_VALUES = 1 << 20
"""The C kernel has only two steps, and would spend less on a short run than Python does."""


def label(scheme: Scheme, whole: bool = False) -> str:
    grouping = f"g{scheme.group_size}" if scheme.group_size else "per-row"
    return f"{scheme.name} {'per-tensor' if whole else grouping}"


def as_rows(weight: torch.Tensor, transposed: bool) -> torch.Tensor:
    return weight.T if transposed else weight.flatten(1)


def require_finite(values: torch.Tensor, key: str) -> None:
    if not (math.isfinite(values) if values.ndim == 0 else values.isfinite().all()):
        raise UnsupportedError(
            f"Cannot quantize {key!r}: it holds NaN or infinite values. Repair it, or exclude it."
        )


def largest_magnitude(runs: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack([torch.stack(run.aminmax()) for run in runs]).abs().amax().float()


def shared_magnitudes(
    scheme: Scheme, paths: Iterable[str], runs_of: Callable[[str], Iterable[torch.Tensor]]
) -> Callable[[str], torch.Tensor | None]:
    """Give the magnitude that sets a layer's global scale, for NVFP4, when it is first needed.

    Servers run a fused group under one such scale, so its layers must have been rounded under one.
    """
    groups = {path: group for group in fused_groups(paths) for path in group}

    @cache
    def largest(group: tuple[str, ...]) -> torch.Tensor:
        return largest_magnitude(run for path in group for run in runs_of(path))

    return lambda path: largest(groups.get(path, (path,))) if scheme.name == "nvfp4" else None


def packed_runs(
    scheme: Scheme,
    runs: Iterable[torch.Tensor],
    key: str,
    overall: torch.Tensor | None = None,
    with_codes: bool = True,
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the parts of some rows at a time, each rounded within its own range."""
    for run in runs:
        in_c = kernel.takes(run)
        for rows in run.split(max(1, (_KERNEL_VALUES if in_c else _RUN_VALUES) // run.shape[1])):
            groups = schemes.in_groups(rows.contiguous() if in_c else rows, scheme.group_size)
            low, high = (kernel.ranges if in_c else schemes.ranges)(groups, scheme.symmetric)
            require_finite((high if scheme.symmetric else high + low).abs().amax(), key)
            grids = schemes.grids_for(scheme, low, high, rows.dtype, overall, groups)
            yield _parts(scheme, groups, rows.shape[1], grids, with_codes)


def _parts(
    scheme: Scheme, groups: torch.Tensor, columns: int, grids: Grids, with_codes: bool = True
) -> dict[str, torch.Tensor]:
    parts = grids.parts()
    if not with_codes:
        return parts
    if kernel.takes(groups) and not scheme.ggml:
        scale = grids.multipliers()
        codes = kernel.codes(scheme.name, groups, scale, grids.zero, schemes.NF4_MIDPOINTS)
    else:
        codes = schemes.encode(scheme, groups, grids)
    return {"codes": pack_bits(codes.flatten(1)[:, :columns], scheme.bits)} | parts


@torch.no_grad()
def pack(
    weight: torch.Tensor,
    scheme: Scheme,
    transposed: bool,
    key: str,
    grids: Grids | None = None,
    overall: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Without ``grids``, each group is rounded within its own range.

    ``overall`` is the largest magnitude among the weights that share NVFP4's global scale.
    """
    rows = as_rows(weight.detach(), transposed)
    if grids is not None:
        require_finite(largest_magnitude([rows]), key)
        runs = [_parts(scheme, schemes.in_groups(rows, scheme.group_size), rows.shape[1], grids)]
    else:
        if overall is None and scheme.name == "nvfp4":
            overall = largest_magnitude([rows])
        runs = list(packed_runs(scheme, [rows], key, overall))
    parts = {
        role: first.contiguous()
        if role == "divisor" or len(runs) == 1
        else torch.cat([run[role] for run in runs]).contiguous()
        for role, first in runs[0].items()
    }
    return wrap(parts, weight, scheme, transposed)


def joined_rows(
    runs: Sequence[tuple[QuantizedTensor, int, int]], shape: tuple[int, ...]
) -> QuantizedTensor:
    """Make one tensor of these runs of other tensors' rows, without copying or decoding any."""
    members = []
    for tensor, start, stop in runs:
        encoded = recipe_of(tensor)[0].weight(parts_of(tensor)).base
        assert isinstance(encoded, Encoded)
        members.append(window_of(encoded, start, (stop - start, shape[-1])))
    whole, first = stack_of(members, shape), runs[0][0]
    roles, attributes = (*whole.parts,), dict(whole.attributes)
    recipe = Recipe(first.scheme, dtype_name(first.dtype), shape, roles, whole.encoding, attributes)
    return QuantizedTensor([*whole.parts.values()], recipe.text)


def stacked(matrices: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Each expert keeps scales of its own, so it can be stored and served apart from the others."""
    return joined_rows([(x, 0, len(x)) for x in matrices], (len(matrices), *matrices[0].shape))


def wrap(
    parts: dict[str, torch.Tensor], like: torch.Tensor, scheme: Scheme, transposed: bool
) -> QuantizedTensor:
    name = label(scheme, whole=len(parts["scale"]) < len(parts["codes"]))
    attributes = attributes_of(scheme, transposed)
    recipe = Recipe(name, dtype_name(like.dtype), (*like.shape,), (*parts,), ROWS, attributes)
    return QuantizedTensor([*parts.values()], recipe.text)
