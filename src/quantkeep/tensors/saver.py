"""Turning tensors into manifest records and blobs to store."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from quantkeep.container.chunks import chunk_key
from quantkeep.container.header import METADATA_KEY
from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import (
    Chunked,
    Dense,
    Inline,
    LayerRecord,
    TensorRecord,
    Value,
    View,
    Wrapper,
)
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import (
    CODE_BY_DTYPE,
    Pieces,
    borrow,
    dtype_name,
    is_dense,
    is_wide_float,
    lies_in_order,
    pieces,
)
from quantkeep.tensors.native import QUANTIZED, QUANTIZED_DTYPES
from quantkeep.tensors.overlap import find_overlaps
from quantkeep.tensors.pieces import Cut, Piece, is_distributed, part_piece, piece_of
from quantkeep.tensors.types import TensorType, Types
from quantkeep.tensors.values import encode_value

PLAIN = (torch.Tensor, nn.Parameter)
_INLINE_BYTES = 64 << 10
_INLINE_BUDGET = 1 << 20


@dataclass(frozen=True)
class Deferred:
    """Tensors whose values are kept somewhere else, by ``id``."""

    substitutes: dict[int, torch.Tensor] = field(default_factory=dict)
    """The tensor to save in its place."""
    readers: dict[int, Callable[[], Iterable[memoryview]]] = field(default_factory=dict)
    """What yields its bytes."""
    fetchers: dict[int, Callable[[], torch.Tensor]] = field(default_factory=dict)
    """What returns its values."""
    releases: set[Callable[[], None]] = field(default_factory=set)

    def release(self) -> None:
        """Give back the memory that reading has mapped."""
        for release in self.releases:
            release()


class TensorSaver:
    """Collects one checkpoint's tensors. Nothing is copied, and no tensor is changed."""

    def __init__(
        self, types: Types, reserved: Iterable[str] = (), deferred: Deferred | None = None
    ) -> None:
        """``reserved`` names go only to the tensors that ask for them through ``add_as``."""
        self.types = types
        self.float_dtype = torch.float32
        """The dtype of a layer that does not remember its own."""
        self._deferred = deferred or Deferred()
        self.records: dict[str, TensorRecord] = {}
        self.dense: dict[str, torch.Tensor] = {}
        self._taken = {METADATA_KEY, *reserved}
        # Holding each tensor keeps its id from passing to another.
        self._seen: dict[int, tuple[str, torch.Tensor]] = {}
        self._small: list[str] = []
        self._held: list[torch.Tensor] = []
        self.pieces: dict[int, Piece] = {}
        """By ``id``, the tensors that are one rank's box of a larger one."""
        self.chunks: dict[str, Piece] = {}
        """By key, the plain boxes that this rank holds."""
        self.personal: set[str] = set()
        """The names that were added for ``extra`` and for plain attributes."""

    @contextmanager
    def adding_personal(self) -> Iterator[None]:
        before = set(self._taken)
        yield
        self.personal |= self._taken - before

    def value(self, value: Any, name: str) -> Value:
        return encode_value(value, name, self)

    def add(self, tensor: torch.Tensor, name: str, depth: int = 0) -> str:
        """Add a tensor under this name or a free one like it, unless it is here already."""
        seen = self._seen.get(id(self.real(tensor)))
        return seen[0] if seen else self.add_as(tensor, self.unique(name), depth)

    def add_as(self, tensor: torch.Tensor, name: str, depth: int = 0) -> str:
        """Add a tensor under a reserved name. One that is here already keeps its first name."""
        tensor = self.real(tensor)
        if seen := self._seen.get(id(tensor)):
            return seen[0]
        if piece := self._piece(tensor, name):
            self._add_piece(piece, name, _flags(tensor), depth)
        elif type(tensor) in PLAIN and tensor.dtype not in QUANTIZED_DTYPES:
            if id(tensor) not in self._deferred.readers:
                _check_storable(tensor, name)
            self.dense[name] = tensor
        else:
            self.records[name] = self._wrapper(tensor, name, depth)
        self._seen[id(tensor)] = name, tensor
        return name

    def _piece(self, tensor: torch.Tensor, name: str) -> Piece | None:
        if type(tensor) not in PLAIN and id(tensor) not in self.pieces and is_distributed(tensor):
            self.pieces[id(tensor)] = piece_of(tensor, name)
            self._held.append(tensor)
        return self.pieces.get(id(tensor))

    def _add_piece(self, piece: Piece, name: str, flags: dict[str, Any], depth: int) -> None:
        local, dtype = piece.local, dtype_name(piece.local.dtype)
        if type(local) in PLAIN:
            _check_storable(local, name)
            whole = local.shape == piece.shape
            if local.numel() or whole:
                self.chunks[name if whole else chunk_key(name, piece.offsets)] = piece
            self.records[name] = Dense(**flags) if whole else Chunked(dtype, piece.shape, **flags)
            return
        tensor_type, cut = self._cut(piece, name)
        parts = {}
        for key, part in tensor_type.take_apart(local)[0].items():
            self.pieces[id(part)] = part_piece(piece, part, cut.blocks.get(key), name)
            parts[key] = self.add(part, f"{name}.{key}", depth + 1)
        context = encode_value(cut.context, f"{name}.context", self, depth + 1)
        strides = torch.empty(piece.shape, device="meta").stride()
        self.records[name] = Wrapper(
            tensor_type.tag, dtype, piece.shape, strides, parts, context, **flags
        )

    def _cut(self, piece: Piece, name: str) -> tuple[TensorType, Cut]:
        tensor_type = self.tensor_type(piece.local)
        if tensor_type and piece.local.shape == piece.shape:
            return tensor_type, Cut({}, tensor_type.take_apart(piece.local)[1])
        if not (
            tensor_type and tensor_type.cut and (cut := tensor_type.cut(piece.local, piece.shape))
        ):
            raise UnsupportedError(
                f"{name!r} is a sharded {type(piece.local).__name__}, whose parts cannot be placed "
                "in the whole tensor. Gather it, or shard it along its first dimension."
            )
        return tensor_type, cut

    def add_unlisted(self, tensor: torch.Tensor, name: str) -> str:
        """Add a tensor that other tools should not see, where it is small enough to hide."""
        known = id(self.real(tensor)) in self._seen or tensor.is_meta
        name = self.add(tensor, name)
        if not known:
            self._small.append(name)
        return name

    def learn_float_dtype(self, tensors: Iterable[object]) -> None:
        """Take it from the largest plain float tensor. Norms and adapters are often wider."""
        floats = [
            tensor
            for tensor in tensors
            if isinstance(tensor, torch.Tensor) and type(tensor) in PLAIN
            if is_wide_float(tensor.dtype)
        ]
        if floats:
            self.float_dtype = max(floats, key=torch.Tensor.numel).dtype

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._deferred.substitutes.get(id(tensor), tensor)

    def blob(self, key: str, tensor: torch.Tensor) -> Blob:
        tensor = self.real(tensor)
        return to_blob(key, tensor, self._deferred.readers.get(id(tensor)))

    def unique(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def tensor_type(self, tensor: torch.Tensor) -> TensorType | None:
        if type(tensor) in PLAIN:
            return QUANTIZED if tensor.dtype in QUANTIZED_DTYPES else None
        if is_distributed(tensor):
            return self.tensor_type(tensor._local_tensor)  # type: ignore[attr-defined]
        return self.types.for_tensor(type(tensor))

    def describe(self, tensor: torch.Tensor) -> Layer | None:
        if piece := self._piece(tensor, "a weight"):
            return self._describe_piece(piece, tensor)
        tensor_type = self.tensor_type(tensor)
        return (
            tensor_type.describe(self.real(tensor))
            if tensor_type and tensor_type.describe
            else None
        )

    def _describe_piece(self, piece: Piece, tensor: torch.Tensor) -> Layer | None:
        tensor_type = self.tensor_type(piece.local)
        layer = tensor_type.describe(piece.local) if tensor_type and tensor_type.describe else None
        if layer is None:
            return None
        cut = (
            tensor_type and tensor_type.cut and tensor_type.cut(piece.local, piece.shape)
        ) or Cut({}, None)
        return replace(
            layer,
            shape=piece.shape,
            parts={k: tensor if part is piece.local else part for k, part in layer.parts.items()},
            attributes={**layer.attributes, **(cut.attributes or {})},
            dequantize=None,
        )

    def layer(self, layer: Layer, key: str) -> LayerRecord:
        parts = {role: self.add(part, f"{key}.{role}") for role, part in layer.parts.items()}
        dtype, shape = dtype_name(layer.dtype or self.float_dtype), tuple(layer.shape)
        return LayerRecord(
            layer.scheme, dtype, shape, parts, layer.encoding, dict(layer.attributes)
        )

    def finish(self) -> list[Blob]:
        """Settle which tensors share memory, and return those whose bytes must be written."""
        for members, base, start, end in list(find_overlaps(self.dense)):
            if base is None:
                first = self.dense[members[0].name]
                whole = first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())
                base = self.add(whole[start:end], f"{members[0].name}.storage")
                if members[0].name in self.personal:
                    self.personal.add(base)
            for name, position, _ in members:
                if name != base:
                    tensor = self.dense.pop(name)
                    offset = (position - start) // tensor.itemsize
                    alias = _layout(tensor) == _layout(self.dense[base])
                    self.records[name] = View(base, **_geometry(tensor), offset=offset, alias=alias)
        self._inline_small()
        for name, tensor in self.dense.items():
            strides = _notable_strides(tensor)
            if strides or tensor.requires_grad or type(tensor) is nn.Parameter:
                self.records[name] = Dense(strides, **_flags(tensor))
        blobs = [self.blob(name, tensor) for name, tensor in self.dense.items()]
        return blobs + [to_blob(key, piece.local) for key, piece in self.chunks.items()]

    def _inline_small(self) -> None:
        budget = _INLINE_BUDGET
        for name in self._small:
            tensor = self.dense.get(name)
            if tensor is None or tensor.nbytes > min(budget, _INLINE_BYTES):
                continue
            if tensor.is_contiguous():
                budget -= tensor.nbytes
                data = b"".join(pieces(self.dense.pop(name)))
                dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
                self.records[name] = Inline(dtype, shape, data, **_flags(tensor))

    def _wrapper(self, tensor: torch.Tensor, name: str, depth: int) -> Wrapper:
        cls = type(tensor)
        if depth >= MAX_NESTING:
            raise UnsupportedError(f"{name[:200]!r} is nested past the limit of {MAX_NESTING}.")
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"{name!r} is not initialized. Run the lazy module once first.")
        tensor_type = self.tensor_type(tensor)
        if tensor_type is None:
            raise UnsupportedError(
                f"{name!r} is a {cls.__module__}.{cls.__qualname__}, which no adapter covers. "
                "Dequantize it, register an adapter, or define __tensor_flatten__ on your class."
            )
        inner, context = tensor_type.take_apart(tensor)
        parts = {key: self.add(part, f"{name}.{key}", depth + 1) for key, part in inner.items()}
        context = encode_value(context, f"{name}.context", self, depth + 1)
        return Wrapper(tensor_type.tag, **_geometry(tensor), parts=parts, context=context)


def to_blob(
    key: str, tensor: torch.Tensor, reader: Callable[[], Iterable[memoryview]] | None = None
) -> Blob:
    code, shape = CODE_BY_DTYPE[tensor.dtype], tuple(tensor.shape)
    if code == "F4":
        shape = (*shape[:-1], shape[-1] * 2)
    if reader:
        return Blob(key, code, shape, tensor.nbytes, reader)
    if lies_in_order(tensor):
        return Blob(key, code, shape, tensor.nbytes, borrow(tensor))
    return Blob(key, code, shape, tensor.nbytes, Pieces(tensor))


def _check_storable(tensor: torch.Tensor, name: str) -> None:
    if tensor.is_meta:
        raise UnsupportedError(
            f"{name!r} is a meta tensor, which has no data. Load or initialize it before saving."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(f"{name!r} is sparse or nested. Make it dense before saving.")
    code = CODE_BY_DTYPE.get(tensor.dtype)
    if code is None or (code == "F4" and not tensor.ndim):
        raise UnsupportedError(
            f"Safetensors cannot hold {name!r}, a {tensor.ndim}-d tensor of {tensor.dtype}. "
            "View it as another dtype before saving."
        )
    if not tensor.data_ptr() and tensor.numel():
        raise UnsupportedError(f"The memory of {name!r} was freed. Gather it before saving.")


def _notable_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Kernels are chosen by memory order, so exact outputs need it kept."""
    strides = tensor.stride()
    # A 1x1 convolution's weight is contiguous even when it is channels-last.
    if tensor.is_contiguous() and (not strides or strides[-1] == 1):
        return None
    if is_dense(tensor.shape, strides):
        return strides
    # A slice keeps the order of its dimensions, and loses its gaps.
    return _notable_strides(torch.empty_like(tensor, device="meta")) if tensor.numel() else None


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _flags(tensor: torch.Tensor) -> dict[str, Any]:
    return {"parameter": isinstance(tensor, nn.Parameter), "requires_grad": tensor.requires_grad}


def _geometry(tensor: torch.Tensor) -> dict[str, Any]:
    shape, strides = tuple(tensor.shape), tensor.stride()
    return {"dtype": dtype_name(tensor.dtype), "shape": shape, "strides": strides, **_flags(tensor)}
