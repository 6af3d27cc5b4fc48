"""Building tensors and values from a checkpoint's records."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from quantkeep.container.checksums import read_tensors
from quantkeep.container.header import ALIGNMENT, Entry
from quantkeep.container.manifest import Chunked, Inline, TensorRecord, Value, View, Wrapper
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import (
    CorruptCheckpointError,
    FailedCheckError,
    LibraryError,
    QuantkeepError,
    UnsupportedError,
    UntrustedError,
    unforeseen,
)
from quantkeep.progress import Progress
from quantkeep.tensors.memory import (
    DTYPE_BY_CODE,
    DTYPE_BY_NAME,
    as_integers,
    borrow,
    huge_empty,
    is_dense,
    span,
)
from quantkeep.tensors.pieces import window
from quantkeep.tensors.types import Flat, Types
from quantkeep.tensors.values import decode_value

CPU = torch.device("cpu")
_SMALL_BYTES = 4096


def read_ahead(
    checkpoint: Checkpoint, keys: Collection[str], verify: bool, progress: Progress, keep: bool
) -> dict[str, torch.Tensor]:
    """Fetch and verify stored tensors. With ``keep``, return those that a loader would copy.

    That saves a second pass, but holds them all on the CPU at once.
    """
    ready, homes, mapped = {}, checkpoint.homes, checkpoint.mapped
    for key in keys if keep else ():
        entry = homes[key].header.entries[key]
        if key not in mapped and entry.nbytes and (form := _form_of(entry)):
            ready[key] = huge_empty(*form, CPU)
    into = {key: borrow(tensor) for key, tensor in ready.items()}
    read_tensors(checkpoint, keys, into, verify, progress, in_place=keep and mapped is homes)
    return ready


def _form_of(entry: Entry) -> tuple[tuple[int, ...], torch.dtype] | None:
    dtype, shape = DTYPE_BY_CODE.get(entry.dtype), entry.shape
    if entry.dtype == "F4":
        shape = (*shape[:-1], shape[-1] // 2)
    if dtype is None or math.prod(shape) * dtype.itemsize != entry.nbytes:
        return None
    return shape, dtype


class TensorLoader:
    """Gives each name one tensor, so that ties come back as ties."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        types: Types,
        *,
        for_model: bool = False,
        drift: str = "",
        ready: dict[str, torch.Tensor] | None = None,
    ) -> None:
        """A model gets copies even of mapped tensors, if they are misaligned or may be resized.

        ``drift`` says how the installed libraries differ from those that saved, if they do.
        ``ready`` is from ``read_ahead``, and loses each tensor as that is used.
        """
        self.types = types
        self.checkpoint = checkpoint
        self._for_model = for_model
        self._drift = drift
        self._ready = ready or {}
        self._built: dict[str, torch.Tensor] = {}

    @contextmanager
    def blame(self, what: str) -> Iterator[None]:
        """Name the item in whatever rebuilding it raises. Only a failed check blames the file."""
        path = self.checkpoint.path
        try:
            yield
        except UntrustedError as error:
            if str(error).startswith(f"{path}: "):
                raise
            raise UntrustedError(
                f"{path}: refused {what}. {error}. {self._drift}".strip()
            ) from None
        except Exception as error:
            is_clear = isinstance(error, QuantkeepError | MemoryError | torch.OutOfMemoryError)
            if is_clear and not isinstance(error, FailedCheckError):
                raise
            failure = f"{path}: cannot rebuild {what}"
            cause = f"({type(error).__name__}: {error})"
            if self._drift:
                raise LibraryError(f"{failure} {cause}. {self._drift}") from error
            if not isinstance(error, ValueError):
                raise unforeseen(failure, error) from error
            raise CorruptCheckpointError(f"{failure} {cause}. Its record is not valid.") from error

    def value(self, value: Value, what: str, device: torch.device = CPU) -> Any:
        with self.blame(what):
            return decode_value(value, self, device)

    def tensor(self, name: str, device: torch.device = CPU) -> torch.Tensor:
        tensor = self._built.get(name)
        if tensor is None:
            record = self.checkpoint.manifest.tensors.get(name)
            if record is None:
                tensor = self.stored(name, device)
            else:
                with self.blame(f"tensor {name!r}"):
                    tensor = _with_flags(self._build(name, record, device), record)
            self._built[name] = tensor
        return tensor

    def parameter(self, name: str, device: torch.device) -> torch.Tensor:
        """Like ``tensor``, for a name that a state dict may have held as a bare tensor."""
        tensor = self.tensor(name, device)
        if not isinstance(tensor, nn.Parameter):
            self._built[name] = nn.Parameter(tensor, requires_grad=False)
        return self._built[name]

    def _build(self, name: str, record: TensorRecord, device: torch.device) -> torch.Tensor:
        if isinstance(record, Wrapper):
            return self._wrapper(record, device)
        if isinstance(record, View):
            return _view(self.tensor(record.base, device), record)
        if isinstance(record, Inline):
            return _inline(record).to(device)
        if isinstance(record, Chunked):
            return self._assembled(name, record, device)
        stored = self.stored(name, device)
        if record.strides is None:
            return stored
        if not is_dense(stored.shape, record.strides):
            raise ValueError(f"strides {record.strides} do not fit its shape")
        tensor = stored.new_empty_strided(stored.shape, record.strides)
        as_integers(tensor).copy_(as_integers(stored))
        return tensor

    def _assembled(self, name: str, record: Chunked, device: torch.device) -> torch.Tensor:
        chunks = self.checkpoint.chunks[name]
        whole = torch.empty(record.shape, dtype=_plain_dtype(record.dtype), device=device)
        for chunk in [] if whole.is_meta else chunks:
            place = window(as_integers(whole), chunk.offsets, chunk.shape)
            place.copy_(as_integers(self.stored(chunk.key)))
        return whole

    def forget(self) -> None:
        """Let go of every tensor that was built."""
        self._built.clear()

    def provide(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Let these stand for their names. The caller fills them."""
        self._built.update(tensors)

    def stored(self, key: str, device: torch.device = CPU) -> torch.Tensor:
        if (tensor := self._ready.pop(key, None)) is not None:
            return tensor if device is CPU else tensor.to(device)
        shard = self.checkpoint.homes[key]
        entry = shard.header.entries[key]
        if (form := _form_of(entry)) is None:
            raise UnsupportedError(
                f"{shard.path}: torch {torch.__version__} cannot hold tensor {key!r}, of dtype "
                f"{entry.dtype} and shape {list(entry.shape)}."
            )
        (shape, dtype), (start, end) = form, entry.data_offsets
        if start == end or device.type == "meta":
            with self.blame(f"tensor {key!r}"):
                return torch.empty(shape, dtype=dtype, device=device)
        offset, size = shard.header.size + start, end - start
        # A mapped tensor cannot be resized, as observers do to their small buffers.
        awkward = self._for_model and (offset % ALIGNMENT or size < _SMALL_BYTES)
        if key in self.checkpoint.mapped and not (awkward or offset % dtype.itemsize):
            tensor = torch.frombuffer(self.checkpoint.view(key), dtype=dtype)
            if len(shape) != 1:
                tensor.resize_(shape)  # The same count, so this reshapes in place, with no view.
        else:
            tensor = huge_empty(shape, dtype, CPU)
            shard.read_into(borrow(tensor), key)
        return tensor if device is CPU else tensor.to(device)

    def window(self, name: str, record: View) -> torch.Tensor:
        """A view of a mapped tensor, by itself. Of a misaligned one, only that is copied."""
        with self.blame(f"tensor {name!r}"):
            dtype, base = _plain_dtype(record.dtype), record.base
            start, count = record.offset * dtype.itemsize, span(record.shape, record.strides)
            if start + count * dtype.itemsize > self.checkpoint.entry(base).nbytes:
                raise ValueError(f"it reaches past the end of {base!r}")
            if not count:
                return torch.empty(record.shape, dtype=dtype, device=CPU)
            memory = self.checkpoint.view(base)[start : start + count * dtype.itemsize]
            data = torch.frombuffer(memory, dtype=torch.uint8)
            if data.data_ptr() % dtype.itemsize:
                data = data.clone()
            return data.view(dtype).as_strided(record.shape, record.strides)

    def _wrapper(self, record: Wrapper, device: torch.device) -> torch.Tensor:
        parts = {key: self.tensor(part, device) for key, part in record.parts.items()}
        context = decode_value(record.context, self, device)
        shape, dtype = torch.Size(record.shape), DTYPE_BY_NAME[record.dtype]
        flat = Flat(parts, context, shape, record.strides, dtype)
        tensor = self.types.tensor_type(record.type).put_together(flat)
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"its parts make {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}"
            )
        return tensor


def _with_flags(tensor: torch.Tensor, record: TensorRecord) -> torch.Tensor:
    if record.parameter and not isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=record.requires_grad)
    if tensor.requires_grad != record.requires_grad:
        tensor.requires_grad_(record.requires_grad)
    return tensor


def _inline(record: Inline) -> torch.Tensor:
    dtype = _plain_dtype(record.dtype)
    if math.prod(record.shape) * dtype.itemsize != len(record.data):
        raise ValueError("its bytes do not fit its shape")
    tensor = torch.empty(record.shape, dtype=dtype, device=CPU)
    if record.data:
        raw = torch.frombuffer(bytearray(record.data), dtype=torch.uint8)
        tensor.view(-1).view(torch.uint8).copy_(raw)
    return tensor


def _view(base: torch.Tensor, record: View) -> torch.Tensor:
    dtype = _plain_dtype(record.dtype)
    if type(base) not in (torch.Tensor, nn.Parameter):
        raise ValueError("its base is not a plain tensor")
    storage = base.untyped_storage()
    if (record.offset + span(record.shape, record.strides)) * dtype.itemsize > storage.nbytes():
        raise ValueError(f"it reaches past the end of {record.base!r}")
    return base.new_empty(0, dtype=dtype).set_(storage, record.offset, record.shape, record.strides)


def _plain_dtype(name: str) -> torch.dtype:
    if DTYPE_BY_NAME.get(name) not in DTYPE_BY_CODE.values():
        raise ValueError(f"{name} is not a dtype that can be stored")
    return DTYPE_BY_NAME[name]
