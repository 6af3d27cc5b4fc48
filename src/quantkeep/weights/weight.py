"""A float weight that is computed when it is asked for, whole or a few rows at a time."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from quantkeep.container import system
from quantkeep.container.threads import Pool
from quantkeep.errors import (
    CorruptCheckpointError,
    FailedCheckError,
    QuantkeepError,
    UnsupportedError,
    unforeseen,
)
from quantkeep.tensors.memory import bytes_of, huge_empty, is_wide_float
from quantkeep.weights.description import FLOAT8, Description
from quantkeep.weights.encodings import Encoded, find_encoding
from quantkeep.weights.kernels import decode as kernel
from quantkeep.weights.labels import facts_of

_PIECE_VALUES = 1 << 20
"""How much is in flight while streaming."""
_TASK_VALUES = 1 << (22 if kernel.WIDTH else 19)
"""How much one thread decodes at a time. Torch needs its steps to stay in the cache, while the C
kernel would spend less on so small a task than Python does."""
_DEVICE_TASK_VALUES = 1 << 24
"""An accelerator has no cache to fit, and pays for each operation. This only bounds its memory."""
_WIDTH_IN_LABEL = (
    "torchao.int8",
    "compressed_tensors.unpacked",
    "quantkeep.composed",
    "joined.window",
)
"""The first two keep a code in each byte, however narrow, and the others may hold either."""


@dataclass(frozen=True, slots=True)
class Weight:
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The float model's dtype. A weight is decoded to this first, as its library would."""
    base: Encoded | Callable[[], torch.Tensor]
    identity: Hashable
    """Equal for tied weights."""
    updates: tuple[Encoded, ...] = ()
    turned: bool = False
    """Whether the float model holds the transpose of all this."""
    scheme: str = ""
    """The label of a quantized weight."""
    path: str = ""
    """The checkpoint that holds it. A live weight has none, so no file is blamed for it."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The name that each part has there."""

    @property
    def is_plain(self) -> bool:
        """Whether it has no codes that a decoder reads."""
        return not isinstance(self.base, Encoded)

    @property
    def float_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.turned else self.shape

    def dtype_for(self, dtype: torch.dtype | None) -> torch.dtype:
        """Only floats follow an override. Counters and masks keep their type."""
        is_float = is_wide_float(self.dtype) or self.dtype in FLOAT8
        return dtype if dtype is not None and is_float else self.dtype


def describe(weight: Weight) -> Description:
    """Describe the base of a weight that has an encoding."""
    assert isinstance(weight.base, Encoded)
    description: Description = _decoder(weight, weight.base.encoding)(weight.base)
    if description.bits is None and weight.base.encoding in _WIDTH_IN_LABEL:
        return replace(description, bits=facts_of(weight.scheme).bits)
    return description


def check(weight: Weight) -> None:
    """Refuse a weight that cannot be decoded, before any work is done."""
    with blame(weight):
        for update in weight.updates:
            _decoder(weight, update.encoding)
        if isinstance(weight.base, Encoded):
            description = describe(weight)
            if description.rows * description.columns < math.prod(weight.shape):
                raise ValueError(f"its codes are too few for the shape {list(weight.shape)}")


@torch.no_grad()
def fill(out: torch.Tensor, weight: Weight) -> None:
    """Give a tensor of its shape the weight's values, with no copy between if it can take them."""
    if isinstance(weight.base, Encoded) and not (weight.updates or weight.turned):
        with blame(weight):
            found = describe(weight)
            parts = weight.base.parts.values()
            if (
                out.is_contiguous()
                and out.numel() == found.rows * found.columns
                and out.dtype == weight.dtype == (found.through or weight.dtype)
                and not found.transposed
                and all(part.device == out.device for part in parts)
            ):
                _decode(found, weight.shape, 0, found.rows, out.view(-1))
                return
    out.copy_(materialize(weight))


@torch.no_grad()
def materialize(weight: Weight, dtype: torch.dtype | None = None) -> torch.Tensor:
    with blame(weight):
        if isinstance(weight.base, Encoded):
            description = describe(weight)
            device = next(iter(weight.base.parts.values())).device
            size = description.rows * description.columns
            buffer = huge_empty(size, description.through or weight.dtype, device)
            values = _decode(description, weight.shape, 0, description.rows, buffer)
            values = values.to(weight.dtype).contiguous()
        else:
            values = weight.base().detach()
        values = _finished(weight, values, 0, dtype)
        return values.T.contiguous() if weight.turned else values


def stream(
    weight: Weight, dtype: torch.dtype | None, release: Callable[[], None]
) -> Iterator[memoryview]:
    """Yield a weight's bytes."""
    for values in float_runs(weight, dtype, release):
        yield from bytes_of(values)


def float_runs(
    weight: Weight, dtype: torch.dtype | None, release: Callable[[], None]
) -> Iterator[torch.Tensor]:
    """Yield runs along the first dimension, and ``release`` the source's pages after each."""
    whole = (
        weight.turned
        or not weight.shape
        or any(update.attributes.get("whole") for update in weight.updates)
    )
    with blame(weight):
        for first, values in [(0, None)] if whole or 0 in weight.shape else chunks(weight):
            with torch.no_grad():
                if values is None:
                    values = materialize(weight, dtype)
                else:
                    values = _finished(weight, values, first, dtype)
            yield values
            release()


def chunks(weight: Weight, within: range | None = None) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the base's runs along the first dimension, each with the index of its first row.

    An encoded weight can be asked for only the runs that reach ``within`` some rows.
    """
    row = math.prod(weight.shape[1:])
    if not isinstance(weight.base, Encoded):
        count = max(1, _PIECE_VALUES // row)
        yield from zip(itertools.count(0, count), weight.base().detach().split(count))
        return
    description = describe(weight)
    # A run holds whole rows of the weight, whole steps, and whole matrices if they are transposed.
    matrix = weight.shape[-2] * weight.shape[-1] if description.transposed else 1
    unit = math.lcm(row, matrix, description.step * description.columns)
    count = min(max(1, _PIECE_VALUES // unit) * unit // description.columns, description.rows)
    device = next(iter(weight.base.parts.values())).device
    for start in range(0, description.rows, count):
        first, stop = start * description.columns // row, min(start + count, description.rows)
        length = min((stop - start) * description.columns // row, weight.shape[0] - first)
        if length > 0 and (within is None or within.start - length < first < within.stop):
            dtype = description.through or weight.dtype
            buffer = torch.empty(count * description.columns, dtype=dtype, device=device)
            values = _decode(description, (length, *weight.shape[1:]), start, stop, buffer)
            yield first, values.to(weight.dtype)


def _decode(
    description: Description, shape: tuple[int, ...], start: int, stop: int, buffer: torch.Tensor
) -> torch.Tensor:
    """Decode these rows of the matrix into the buffer, and view them in the weight's ``shape``."""
    columns = description.columns
    size = _TASK_VALUES if buffer.is_cpu else _DEVICE_TASK_VALUES
    count = max(1, size // (description.step * max(1, columns))) * description.step
    cuts = {*range(start, stop, count), stop, *(b for b in description.breaks if start < b < stop)}
    tasks = list(itertools.pairwise(sorted(cuts))) if columns else []
    matrix = buffer[: (stop - start) * columns].view(stop - start, columns)

    @torch.no_grad()
    def work(task: tuple[int, int]) -> None:
        kernel.decode_into(description.read(*task), matrix[task[0] - start : task[1] - start])

    # Starting threads takes longer than decoding one streamed piece.
    if len(tasks) > 1 and matrix.numel() > 2 * _PIECE_VALUES and buffer.is_cpu:
        with Pool(system.worker_count(), "decode") as pool:
            list(pool.map(work, tasks))
    else:
        list(map(work, tasks))
    stored = (*shape[:-2], shape[-1], shape[-2]) if description.transposed else shape
    values = buffer[: math.prod(shape)].view(stored)
    if description.input_scale is not None:
        values.copy_(values * description.input_scale)
    return values.mT if description.transposed else values


def _finished(
    weight: Weight, values: torch.Tensor, first: int, dtype: torch.dtype | None
) -> torch.Tensor:
    values = values.to(weight.dtype)  # A plain weight may rest in a narrower one.
    for update in weight.updates:
        values = _decoder(weight, update.encoding)(update, values, first).to(weight.dtype)
    cast = values.to(weight.dtype_for(dtype))
    if cast.dtype != values.dtype and torch.finfo(cast.dtype).max < torch.finfo(values.dtype).max:
        overflowed = cast.isinf() & values.isfinite()
        if overflowed.any():
            raise UnsupportedError(
                f"{weight.key!r} holds {values[overflowed][0].item():g}, which overflows "
                f"{cast.dtype}. Choose a wider dtype."
            )
    return cast


def _decoder(weight: Weight, encoding: str) -> Callable[..., Any]:
    if (decoder := find_encoding(encoding)) is None:
        raise UnsupportedError(
            f"{weight.key!r} has the unknown encoding {encoding!r}. Upgrade quantkeep."
        )
    return decoder


def failed_check(weight: Weight, message: str) -> QuantkeepError:
    if weight.path:
        return CorruptCheckpointError(f"{weight.path}: {message}")
    return FailedCheckError(message)


@contextmanager
def blame(weight: Weight) -> Iterator[None]:
    """Name the weight in whatever decoding raises. Only a failed check blames its file."""
    try:
        yield
    except FailedCheckError as error:  # It is a member's, which does not know the file.
        if not weight.path:
            raise
        raise failed_check(weight, str(error)) from error
    except (QuantkeepError, MemoryError, torch.OutOfMemoryError):
        raise
    except ValueError as error:
        cause = f"its parts and settings do not fit each other ({error})"
        raise failed_check(weight, f"Cannot decode {weight.key!r}: {cause}.") from error
    except Exception as error:
        raise unforeseen(f"Cannot decode {weight.key!r}", error) from error
