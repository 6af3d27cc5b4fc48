"""Small weights of one kind, laid end to end so that they are read as one.

A call into torch takes microseconds however small its tensors, and a weight needs hundreds of them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from quantkeep.errors import QuantkeepError
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.scales import check_scales
from quantkeep.weights.weight import Weight, blame, check, describe

_ROW_AXES = {"awq.gemm": 1, "gptq.packed": 1, "quantkeep.rows": 0}
"""Like weights' 2-D parts, joined along this axis, are those of a weight with all their rows."""
_VALUES = 1 << 20
"""The most in a batch of several."""
_NEIGHBOURS = 256
"""Members lie this close together, so a writer that goes in order has few batches in hand."""


@dataclass(frozen=True, eq=False, slots=True)
class Batch:
    members: Sequence[Weight]

    def whole(self) -> Weight:
        """Return a weight with the rows of all members. Those of several are copied."""
        first = self.members[0]
        if len(self.members) == 1:
            return first
        bases = [x.base for x in self.members if isinstance(x.base, Encoded)]
        with blame(first), torch.no_grad():
            held = [[base.parts[role] for role in bases[0].parts] for base in bases]
            joined = (_joined(x, _ROW_AXES[bases[0].encoding]) for x in zip(*held, strict=True))
            parts = dict(zip(bases[0].parts, joined, strict=True))
        shape = (len(bases) * first.shape[0], first.shape[1])
        return replace(first, shape=shape, base=replace(bases[0], parts=parts, shape=shape))


def _joined(parts: tuple[torch.Tensor, ...], axis: int) -> torch.Tensor:
    if len({(part.shape, part.dtype, part.device) for part in parts}) > 1:
        raise ValueError("its neighbours' parts are of other kinds")
    if parts[0].ndim == 2:
        return torch.cat(parts, axis)
    if not all(map(parts[0].equal, parts)):
        raise ValueError("its neighbours do not share a part that has no rows")
    return parts[0]


def batched(
    weights: Iterable[Weight], release: Callable[[], None]
) -> Iterator[tuple[Batch, Weight]]:
    """Yield sound batches of several of these weights, each with its ``whole``.

    The rest is the caller's to take one at a time, which is also how a fault gets its right name.
    """
    small = [weight for weight in weights if _is_small(weight)]
    for start in range(0, len(small), _NEIGHBOURS):
        kinds: dict[object, list[Weight]] = {}
        for weight in small[start : start + _NEIGHBOURS]:
            kinds.setdefault(_kind_of(weight), []).append(weight)
        for alike in kinds.values():
            count = _VALUES // (alike[0].shape[0] * alike[0].shape[1])
            for at in range(0, len(alike), count):
                if found := _tried(alike[at : at + count]):
                    yield found
                release()


def _is_small(weight: Weight) -> bool:
    if not isinstance(weight.base, Encoded) or weight.base.encoding not in _ROW_AXES:
        return False
    if weight.updates or weight.turned or len(weight.shape) != 2:
        return False
    return 0 < 2 * weight.shape[0] * weight.shape[1] <= _VALUES


def _kind_of(weight: Weight) -> object:
    base = weight.base
    assert isinstance(base, Encoded)
    return (
        base.encoding,
        repr(base.attributes),
        *base.parts,
        weight.shape,
        weight.dtype,
        weight.scheme,
    )


def _tried(members: list[Weight]) -> tuple[Batch, Weight] | None:
    try:
        with blame(members[0]):
            if len(members) < 2 or not describe(members[0]).joins:
                return None
            whole = (batch := Batch(members)).whole()
            check(whole)
            check_scales(whole)
            return (batch, whole) if describe(whole).joins else None
    except QuantkeepError:
        return None
