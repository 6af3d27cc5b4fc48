"""Measuring how two streams of values differ."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

_PIECE_VALUES = 1 << 18


class Difference(NamedTuple):
    largest: float
    """The largest absolute difference. It is infinite where only one side is NaN."""
    signal: float
    """The sum of the first side's finite squares."""
    noise: float


def difference(first: Iterable[torch.Tensor], second: Iterable[torch.Tensor]) -> Difference:
    """Compare as many values on each side, however they are cut into runs."""
    largest = signal = noise = 0.0
    for a, b in _aligned(first, second):
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
        counted = not (a.is_floating_point() or b.is_floating_point() or wide.is_complex)
        x, y = a.to(wide), b.to(wide)
        signal += x.abs().nan_to_num_(0, 0).square_().sum().item()
        if counted:  # Large integers that differ can round to one float.
            gap = (x - y).abs_().clamp_(min=1).masked_fill_(a.long() == b.long(), 0)
        elif x.equal(y):
            continue
        else:
            same = (x == y) | (x.isnan() & y.isnan())
            gap = (x - y).abs().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
        largest, noise = max(largest, gap.max().item()), noise + gap.square_().sum().item()
    return Difference(largest, signal, noise)


def gaps(first: Iterable[torch.Tensor], second: Iterable[torch.Tensor]) -> Iterator[float]:
    """Yield the largest difference in each piece of finite floats, for a caller that may stop."""
    for a, b in _aligned(first, second):
        yield 0.0 if a.equal(b) else (a.double() - b).abs_().max().item()


def _aligned(
    first: Iterable[torch.Tensor], second: Iterable[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    others, rest = (run.reshape(-1) for run in second if run.numel()), torch.empty(0)
    for run in first:
        values = run.reshape(-1)
        while len(values):
            rest = rest if len(rest) else next(others)
            count = min(len(values), len(rest), _PIECE_VALUES)
            yield values[:count], rest[:count]
            values, rest = values[count:], rest[count:]
