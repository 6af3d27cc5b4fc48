"""Torch's standard modules: checked against the skeleton, or built where it has none."""

from typing import Any

from torch import nn

from quantkeep.adapters.libraries import by_class, own_class
from quantkeep.adapters.protocol import blank
from quantkeep.tensors.types import require_known

_FAMILIES = {"activation", "batchnorm", "channelshuffle", "container", "conv", "dropout"}
_FAMILIES |= {"flatten", "instancenorm", "linear", "module", "normalization", "padding"}
_FAMILIES |= {"pixelshuffle", "pooling", "sparse", "upsampling"}

STANDARD: dict[str, type[nn.Module]] = {
    name: cls
    for name, cls in vars(nn).items()
    if isinstance(cls, type)
    and issubclass(cls, nn.Module)
    and cls.__module__.rpartition(".")[2] in _FAMILIES
    and not name.startswith(("Lazy", "Parameter", "Multihead", "Container"))
}

_UNDECLARED = ("transposed", "_reversed_padding_repeated_twice", "ceil_mode", "divisor_override")
_TRAINING_CHOICES = ("p", "inplace", "momentum", "sparse", "scale_grad_by_freq")
"""These leave the function in eval mode alone, so a skeleton may set them as it likes."""


_COMPARED: dict[type, tuple[str, ...]] = {
    nn.MultiheadAttention: ("num_heads", "batch_first", "add_zero_attn"),
    nn.TransformerEncoderLayer: ("norm_first",),
    nn.TransformerDecoderLayer: ("norm_first",),
    **dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), ("mode", "batch_first")),
}
"""Classes that are too involved to build from settings, but are still compared."""
_KNOWN = STANDARD | {cls.__name__: cls for cls in _COMPARED}


@by_class
def _setting_names(cls: type) -> tuple[str, ...]:
    if cls in _COMPARED:
        return _COMPARED[cls]
    declared = [name for base in cls.__mro__ for name in vars(base).get("__constants__", ())]
    return tuple(dict.fromkeys([*declared, *_UNDECLARED]))


def settings_of(module: nn.Module) -> dict[str, Any] | None:
    """Return what a standard module's constructor was given, or ``None`` for other classes."""
    cls, attributes = own_class(type(module)), vars(module)
    if _KNOWN.get(cls.__name__) is not cls:
        return None
    return {name: _plain(attributes[name]) for name in _setting_names(cls) if name in attributes}


def _plain(value: Any) -> Any:
    """Sizes are often worked out with NumPy."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def check_settings(class_name: str, settings: dict[str, Any]) -> None:
    require_known([class_name], _KNOWN, "A standard module")
    require_known(settings, _setting_names(_KNOWN[class_name]), f"A setting of {class_name}")


def build_standard(class_name: str, settings: dict[str, Any]) -> nn.Module:
    module: nn.Module = blank(STANDARD[class_name])
    vars(module).update(settings)
    return module


def differing_settings(module: nn.Module, saved: dict[str, Any]) -> list[str]:
    found = settings_of(module) or {}
    if isinstance(module, nn.Embedding):
        found.pop("padding_idx", None)  # It only holds a gradient back, unlike that of a bag.
    return [
        f"{name}={found[name]!r} where {value!r} was saved"
        for name, value in saved.items()
        if name in found and name not in _TRAINING_CHOICES and _loose(found[name]) != _loose(value)
    ]


def _loose(value: Any) -> Any:
    """A config that went through JSON has lists for tuples."""
    return list(value) if isinstance(value, tuple) else value
