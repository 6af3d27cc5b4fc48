"""Ranges and codes by the C kernel. ``weights.schemes`` defines both, and gives the same bits."""

from contextlib import suppress

import torch

from quantkeep.weights.kernels import decode

with suppress(ImportError):  # Then ``takes`` is false.
    from quantkeep.weights.kernels import _kernel

_KINDS = {"int8": 0, "int4": 1, "fp8": 2, "mxfp4": 3, "nvfp4": 3, "nf4": 4}


def takes(groups: torch.Tensor) -> bool:
    return bool(decode.WIDTH) and groups.dtype in decode.FLOATS and decode.is_ordinary(groups)


def ranges(groups: torch.Tensor, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor]:
    groups = groups.resolve_neg().contiguous()
    low, high = (groups.new_empty(groups.shape[:-1], dtype=torch.float32) for _ in range(2))
    _kernel.ranges(decode.WIDTH, _described(groups), low.data_ptr(), high.data_ptr())
    if symmetric:
        high = high.maximum(-low)
        return -high, high
    return low, high


def codes(
    scheme: str,
    groups: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    midpoints: torch.Tensor,
) -> torch.Tensor:
    """The values must be finite. The kernel trusts its addresses, so each grid is made whole."""
    groups, shape = groups.resolve_neg().contiguous(), groups.shape[:-1]
    scale = scale.to("cpu", torch.float32).expand(shape).contiguous()
    zero = None if zero is None else zero.to("cpu", torch.int8).expand(shape).contiguous()
    out = groups.new_empty(groups.shape, dtype=torch.uint8)
    addresses = tuple(0 if x is None else x.data_ptr() for x in (scale, zero, midpoints, out))
    _kernel.encode(decode.WIDTH, _described(groups), _KINDS[scheme], addresses)
    return out


def _described(groups: torch.Tensor) -> tuple[int, int, int, int]:
    count = groups.shape[:-1].numel()
    return groups.data_ptr(), decode.FLOATS[groups.dtype], count, groups.shape[-1]
