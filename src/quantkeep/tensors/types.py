"""The tables that say which classes a checkpoint may name, and how each is taken apart."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from quantkeep.errors import UntrustedError, listing
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.pieces import Cut
from quantkeep.tensors.storage import inner_tensors

Trusted = Callable[..., Any]
"""A class that no adapter knows, or a function that an FX graph calls."""


class Named(Protocol):
    """A library's class by its name, which is imported only when it is needed."""

    def resolve(self) -> Any: ...
    def matches(self, live: Any) -> bool: ...


def resolved(cls: type | Named) -> Any:
    return cls if isinstance(cls, type) else cls.resolve()


def is_class(live: type, cls: type | Named) -> bool:
    return live is cls if isinstance(cls, type) else cls.matches(live)


class Flat(NamedTuple):
    """A tensor subclass in pieces, with the outer tensor's geometry."""

    parts: dict[str, Any]
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorType:
    """One tensor subclass. By default it goes through its own ``__tensor_flatten__``."""

    tag: str
    """The name in checkpoints. It must never change."""
    cls: type | Named
    check: Callable[[Flat], None] | None = None
    """Raises ``ValueError`` if the parts do not fit each other. Runs before ``unflatten``."""
    describe: Callable[[Any], Layer | None] | None = None
    flatten: Callable[[Any], tuple[Mapping[str, torch.Tensor], Any]] | None = None
    """Returns the inner tensors by name, and a context of plain data."""
    unflatten: Callable[[Flat], torch.Tensor] | None = None
    cut: Callable[[Any, tuple[int, ...]], Cut | None] | None = None
    """Receives one rank's shard and the whole shape. Without it, the type cannot be sharded."""
    requantize: Callable[[Any, Rewrite], torch.Tensor] | None = None
    """Returns new values in the scheme of a tensor, which it must leave unchanged."""

    def take_apart(self, tensor: Any) -> tuple[Mapping[str, torch.Tensor], Any]:
        if self.flatten:
            return self.flatten(tensor)
        return inner_tensors(tensor) or {}, tensor.__tensor_flatten__()[1]

    def put_together(self, flat: Flat) -> torch.Tensor:
        if self.check:
            self.check(flat)
        if self.unflatten:
            return self.unflatten(flat)
        cls = resolved(self.cls)
        return cls.__tensor_unflatten__(flat.parts, flat.context, flat.shape, flat.strides)


@dataclass(frozen=True)
class ValueType:
    """One class whose instances are not tensors: a config, an enum, a record."""

    tag: str
    """The name in checkpoints. It must never change."""
    cls: type | Named
    encode: Callable[[Any], Any]
    """Returns plain data, which may hold tensors and instances of other value types."""
    decode: Callable[[Any], Any]


class Types(Protocol):
    """Finds types by class when saving, and by tag when loading."""

    def for_tensor(self, cls: type) -> TensorType | None: ...
    def for_value(self, cls: type) -> ValueType | None: ...
    def tensor_type(self, tag: str) -> TensorType: ...
    def value_type(self, tag: str) -> ValueType: ...


def require_known(names: Collection[Any], known: Collection[str], what: str) -> None:
    """Refuse names from a checkpoint that a table lacks."""
    if unknown := [repr(name) for name in names if name not in known]:
        raise UntrustedError(f"{what} cannot be {listing(unknown)}")


def require_tensor(
    tensor: Any, what: str, shape: Collection[int] | None = None, *dtypes: torch.dtype
) -> None:
    """Raise ``ValueError`` unless this is a tensor of that shape and one of those dtypes."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{what} is missing")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{what} has shape {list(tensor.shape)}, not {list(shape)}")
    if dtypes and tensor.dtype not in dtypes:
        raise ValueError(f"{what} has dtype {tensor.dtype}, not {listing(dtypes)}")


def enum_type(tag: str, cls: type[enum.Enum] | Named) -> ValueType:
    """Store an enum's members by name."""

    def decode(name: str) -> enum.Enum:
        require_known([name], resolved(cls).__members__, f"A member of {tag}")
        return resolved(cls)[name]

    return ValueType(tag, cls, lambda member: member.name, decode)


def field_names(cls: Any) -> Collection[str]:
    return (
        [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls._fields
    )


def record_type(tag: str, cls: Any) -> ValueType:
    """Store a dataclass or a named tuple by its fields, and rebuild it by its constructor."""

    def encode(record: Any) -> dict[str, Any]:
        return {name: getattr(record, name) for name in field_names(type(record))}

    def decode(values: dict[str, Any]) -> Any:
        make: Any = resolved(cls)
        require_known(values, field_names(make), f"A field of {tag}")
        fields = dataclasses.fields(make) if dataclasses.is_dataclass(make) else ()
        derived = [field.name for field in fields if not field.init]
        record = make(**{name: value for name, value in values.items() if name not in derived})
        for name in derived:
            object.__setattr__(record, name, values[name])
        return record

    return ValueType(tag, cls, encode, decode)


def natural_value_type(tag: str, cls: type) -> ValueType | None:
    """Return the type for an enum, a dataclass or a named tuple, and ``None`` for the rest."""
    if issubclass(cls, enum.Enum):
        return enum_type(tag, cls)
    if dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return record_type(tag, cls)
    return None
