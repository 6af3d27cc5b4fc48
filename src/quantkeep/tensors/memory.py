"""Moving between tensors and raw bytes, without a copy wherever that is possible."""

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from quantkeep.container import system
from quantkeep.container.dtypes import DTYPES
from quantkeep.container.writer import BATCH_BYTES, changed_while_saving

DTYPE_BY_NAME = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPE_BY_CODE = {
    code: DTYPE_BY_NAME[dtype.name] for code, dtype in DTYPES.items() if dtype.name in DTYPE_BY_NAME
}
CODE_BY_DTYPE = {dtype: code for code, dtype in DTYPE_BY_CODE.items()}

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_wide_float(dtype: torch.dtype) -> bool:
    """Whether a weight can have it. Floats of one byte are codes."""
    return dtype.is_floating_point and dtype.itemsize > 1


def lies_in_order(tensor: torch.Tensor) -> bool:
    """Whether its memory can be written out as it is."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def borrow(tensor: torch.Tensor) -> memoryview:
    """View the bytes of a contiguous CPU tensor. The view keeps the tensor alive."""
    if not (size := tensor.nbytes):
        return memoryview(b"")
    array = (ctypes.c_char * size).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def huge_empty(
    shape: int | Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Allocate on huge pages. Filling fresh memory is mostly page faults otherwise."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        system.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def pieces(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield any tensor's bytes in row-major order, copying only a little at a time."""
    tensor = tensor.detach()
    if tensor.nbytes <= BATCH_BYTES:
        yield borrow(tensor) if lies_in_order(tensor) or not tensor.nbytes else _copied(tensor)
    elif len(tensor) == 1:
        yield from pieces(tensor[0])
    else:
        for rows in tensor.split(max(1, BATCH_BYTES * len(tensor) // tensor.nbytes)):
            yield from pieces(rows)


@dataclass(frozen=True, eq=False)
class Pieces:
    """A blob's data that shows its tensor, for whoever can copy that in one step."""

    tensor: torch.Tensor

    def __call__(self) -> Iterator[memoryview]:
        return pieces(self.tensor)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy from CUDA that does not block lands in pinned memory, which torch uses again."""
    copy = tensor.detach().to("cpu", copy=True, non_blocking=tensor.is_cuda)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return copy


def _copied(tensor: torch.Tensor) -> memoryview:
    source = as_integers(tensor.resolve_conj().resolve_neg())
    if source.is_cuda:
        return borrow(host_copy(source.contiguous()))
    # glibc cannot reuse torch's aligned blocks for others of their size, so the heap would grow.
    memory = bytearray(tensor.nbytes)
    torch.frombuffer(memory, dtype=source.dtype).view(source.shape).copy_(source)
    return memoryview(memory)


def bytes_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Like ``pieces``, but in one piece where that needs no copy."""
    yield from [borrow(tensor)] if lies_in_order(tensor) else pieces(tensor)


def watch_versions(tensors: Mapping[str, torch.Tensor]) -> Callable[[], None]:
    """Return a check that none was changed in place since, as by a thread that goes on training."""
    with torch._C.DisableTorchFunctionSubclass():
        versions = {key: t._version for key, t in tensors.items() if not t.is_inference()}

    def require_unchanged() -> None:
        with torch._C.DisableTorchFunctionSubclass():
            for key, version in versions.items():
                if tensors[key]._version != version:
                    raise changed_while_saving(f"Tensor {key!r}")

    return require_unchanged


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Copying is defined, and keeps every bit, for integers. For some rare dtypes it is not."""
    return tensor.view(_SAME_WIDTH[tensor.itemsize])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their span once each, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return math.prod(shape) > 0
