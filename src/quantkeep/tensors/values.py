"""The codec for values that are not tensors: plain JSON, with one-key objects for the rest."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from typing import Any, Protocol

import numpy as np
import torch

from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import Value
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.memory import DTYPE_BY_NAME, dtype_name
from quantkeep.tensors.types import Types

_MAPPINGS: dict[type, str] = {
    dict: "dict",
    defaultdict: "dict",
    OrderedDict: "ordered",
    Counter: "counter",
}
_SYMBOLS = {
    str(symbol).removeprefix("torch."): symbol
    for symbol in vars(torch).values()
    if isinstance(symbol, torch.qscheme | torch.layout | torch.memory_format)
}


class TensorSink(Protocol):
    types: Types

    def add(self, tensor: torch.Tensor, name: str, depth: int = 0) -> str: ...


class TensorSource(Protocol):
    types: Types

    def tensor(self, name: str, device: torch.device) -> torch.Tensor: ...


def encode_value(value: Any, name: str, sink: TensorSink, depth: int = 0) -> Value:
    """Turn a value into JSON data. Tensors in it go to ``sink``, under names made from ``name``."""
    if depth > MAX_NESTING:
        raise UnsupportedError(
            f"{name[:200]!r} contains itself, or is nested past the limit of {MAX_NESTING}."
        )

    def item(inner: Any, key: object) -> Value:
        return encode_value(inner, f"{name}.{key}", sink, depth + 1)

    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if cls is torch.torch_version.TorchVersion:
        return str(value)
    if cls is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": sink.add(value, name, depth)}
    if cls in (list, tuple):
        items = [item(inner, at) for at, inner in enumerate(value)]
        return items if cls is list else {"tuple": items}
    if cls in _MAPPINGS:
        pairs = ((item(key, "key"), item(inner, key)) for key, inner in value.items())
        return {_MAPPINGS[cls]: [half for pair in pairs for half in pair]}
    if cls is set:
        return {"set": sorted((item(inner, "item") for inner in value), key=repr)}
    if (simple := _encode_simple(value)) is not None:
        return simple
    if (
        cls is np.ndarray or isinstance(value, np.generic)
    ) and value.dtype.char in "?bhilqBHILQefdFD":
        native = np.array(value, dtype=value.dtype.newbyteorder("="))
        return {"array" if cls is np.ndarray else "scalar": sink.add(torch.tensor(native), name)}
    if value_type := sink.types.for_value(cls):
        return {
            "object": [
                value_type.tag,
                encode_value(value_type.encode(value), name, sink, depth + 1),
            ]
        }
    raise UnsupportedError(
        f"{name!r} holds a {cls.__module__}.{cls.__qualname__}, which cannot be stored without "
        "pickle. Replace it with tensors, plain data or a dataclass, or register an adapter for it."
    )


def _encode_simple(value: Any) -> Value:
    match value:
        case torch.dtype():
            return {"dtype": dtype_name(value)}
        case torch.Size():
            return {"size": list(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.qscheme() | torch.layout() | torch.memory_format():
            return {"symbol": str(value).removeprefix("torch.")}
        case bytes() if type(value) is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        case complex() if type(value) is complex:
            return {"complex": [repr(value.real), repr(value.imag)]}
    return None


def decode_value(value: Value, source: TensorSource, device: torch.device) -> Any:
    """Reverse ``encode_value``. The caller has audited the value's tags and its depth."""
    if isinstance(value, list):
        return [decode_value(item, source, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    match kind, body:
        case "tensor", str():
            return source.tensor(body, device)
        case (("array" | "scalar"), str()):
            array = source.tensor(body, torch.device("cpu")).numpy()
            return array if kind == "array" else array[()]
        case (("tuple" | "set"), list()):
            items = decode_value(body, source, device)
            return tuple(items) if kind == "tuple" else set(items)
        case (("dict" | "ordered" | "counter"), list()):
            items = decode_value(body, source, device)
            mapping = dict(zip(items[::2], items[1::2], strict=True))
            return {"dict": dict, "ordered": OrderedDict, "counter": Counter}[kind](mapping)
        case "object", [str(tag), payload]:
            return source.types.value_type(tag).decode(decode_value(payload, source, device))
        case "float", str():
            return float(body)
        case "dtype", str():
            return DTYPE_BY_NAME[body]
        case "symbol", str():
            return _SYMBOLS[body]
        case "size", list():
            return torch.Size(body)
        case "device", str():
            return torch.device(body)
        case "bytes", str():
            return base64.b64decode(body, validate=True)
        case "complex", [str(real), str(imaginary)]:
            return complex(float(real), float(imaginary))
    raise ValueError(f"{kind!r} is not a kind of value, or has the wrong contents")
