"""Copying all that a save will write into one block of memory, which the next save uses again."""

import itertools
import weakref
from collections.abc import Sequence

import torch

from quantkeep.container import system
from quantkeep.container.header import ALIGNMENT
from quantkeep.container.threads import Pool, copy_bytes
from quantkeep.container.writer import Blob, bytes_in
from quantkeep.tensors.memory import Pieces, as_integers, borrow, huge_empty
from quantkeep.weights.kernels.copy import copy_past_cache

_PINNED_FOR = "cuda"
_TASK_BYTES = 32 << 20
_SMALL_BYTES = 256 << 10
"""Less is copied sooner than handed to a thread."""


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = huge_empty(size, torch.uint8, torch.device("cpu"))
        self.is_pinned = False

    def pin(self) -> None:
        """Torch's own pinned memory is rounded up to a power of two, and never given back."""
        runtime, address = torch.cuda.cudart(), self.memory.data_ptr()
        torch.cuda.check_error(runtime.cudaHostRegister(address, self.memory.nbytes, 1))
        weakref.finalize(self, _unpin, self.memory).atexit = False
        self.is_pinned = True


def _unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


_kept: list[_Block] = []


def _block_of(size: int) -> _Block:
    """A little room to spare lets a growing ``extra`` go on using it."""
    if not (_kept and size <= _kept[0].memory.nbytes <= 2 * size + ALIGNMENT):
        _kept.clear()
        with torch.inference_mode(False):
            _kept.append(_Block(size + size // 64 + ALIGNMENT))
    return _kept[0]


@torch.no_grad()
def snapshot(blobs: Sequence[Blob]) -> list[Blob]:
    """Return the blobs with bytes of their own, which are valid until the next call."""
    sizes = (blob.nbytes + -blob.nbytes % ALIGNMENT for blob in blobs)
    *starts, total = itertools.accumulate(sizes, initial=0)
    block = _block_of(total)
    memory, copies, tasks = borrow(block.memory), [], []
    gpus = {b.data.tensor.device for b in blobs if isinstance(b.data, Pieces)}
    gpus = {device for device in gpus if device.type == _PINNED_FOR}
    if gpus and not block.is_pinned:
        block.pin()
    for blob, start in zip(blobs, starts, strict=True):
        own, data = memory[start : start + blob.nbytes], blob.data
        copies.append(blob._replace(data=own))
        if isinstance(data, Pieces) and blob.nbytes:
            source = as_integers(data.tensor.detach().resolve_conj().resolve_neg())
            target = block.memory[start : start + blob.nbytes].view(source.dtype)
            target.view(source.shape).copy_(source, non_blocking=source.is_cuda)
        elif isinstance(data, memoryview) and blob.nbytes >= _SMALL_BYTES:
            cuts = (slice(at, at + _TASK_BYTES) for at in range(0, blob.nbytes, _TASK_BYTES))
            tasks += [(own[cut], data[cut]) for cut in cuts]
        else:
            for piece in bytes_in(blob):
                copy_bytes(own[: len(piece)], piece)
                own = own[len(piece) :]
    with Pool(system.worker_count(), "copy") as pool:
        list(pool.map(lambda task: copy_past_cache(*task), tasks))
    for device in gpus:
        torch.cuda.current_stream(device).synchronize()
    return copies
