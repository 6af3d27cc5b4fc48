"""Stand-ins for the tensors that torch's own pickling gets wrong."""

import pickle
import weakref
from typing import Any

import torch
from torch import nn

from quantkeep.tensors.storage import inner_tensors, leaves
from quantkeep.tensors.types import Flat


def carried(value: Any) -> Any:
    """Put carriers in the place of such tensors, inside plain containers too."""
    if type(value) is dict:
        return {key: carried(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(carried, value))
    return _carriers.setdefault(id(value), _Carrier(value)) if needs_carrier(value) else value


def needs_carrier(value: Any) -> bool:
    return _is_packed(value) or _has_narrow_floats(value)


def _is_packed(value: Any) -> bool:
    """Multiprocessing sends a qint8 tensor's memory, and leaves its scales behind."""
    return isinstance(value, torch.ScriptObject) or (
        type(value) is torch.Tensor and value.is_quantized
    )


def _has_narrow_floats(value: Any) -> bool:
    """Torch pickles 8-bit and 4-bit floats, and then cannot read them back."""
    found = leaves(value) if isinstance(value, torch.Tensor) else ()
    return any(leaf.is_floating_point() and leaf.itemsize == 1 for leaf in found)


class _Carrier:
    """Unpickles as the value that it holds."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        value = self.value
        if _is_packed(value):
            return pickle.loads, (pickle.dumps(value),)
        parts = inner_tensors(value)
        flags = isinstance(value, nn.Parameter), value.requires_grad
        if parts is None:
            return _arrived, (value.detach().view(torch.uint8), value.dtype, *flags)
        context = value.__tensor_flatten__()[1]
        flat = Flat(carried(parts), context, value.shape, value.stride(), value.dtype)
        return _arrived, (flat, type(value), *flags)


# While a pickler remembers a carrier, a tied tensor gets the same one.
_carriers: weakref.WeakValueDictionary[int, _Carrier] = weakref.WeakValueDictionary()


def _arrived(data: Any, kind: Any, parameter: bool, requires_grad: bool) -> torch.Tensor:
    if isinstance(data, Flat):
        tensor = kind.__tensor_unflatten__(data.parts, data.context, data.shape, data.strides)
    else:
        tensor = data.view(kind)
    return nn.Parameter(tensor, requires_grad) if parameter else tensor
