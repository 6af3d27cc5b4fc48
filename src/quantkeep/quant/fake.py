"""Layers that round their weight, and their input, on each forward."""

from functools import cache
from typing import Any

import torch
from torch import nn

from quantkeep.errors import UnsupportedError
from quantkeep.quant.quantizer import TensorQuantizer


class FakeQuantized(nn.Module):
    """Goes in front of a float layer's class, whose own forward then gets the rounded weight."""

    float_class: type[nn.Module]
    weight: torch.Tensor
    weight_quantizer: TensorQuantizer

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """PEFT makes a convolution's factors by calling the base's class. Those are floats."""
        return cls.float_class(*args, **kwargs) if args or kwargs else object.__new__(cls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A twin holds the rounded weight, so that other threads never see this layer change.
        twin = object.__new__(self.float_class)
        twin.__dict__.update(self.__dict__, weight=self.weight_quantizer(self.weight))
        return self.float_class.forward(twin, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self.float_class,), self.__getstate__()


@cache
def fake_class(cls: Any) -> type[nn.Module]:
    namespace = {"float_class": cls, "__module__": __name__}
    return type(f"FakeQuantized{cls.__name__}", (FakeQuantized, cls), namespace)


def _blank(cls: Any) -> nn.Module:
    return object.__new__(fake_class(cls))


def set_class(layer: nn.Module, cls: type[nn.Module]) -> None:
    """Accelerate keeps the old class's forward on the instance, so that changes too."""
    old, attributes = type(layer).forward, vars(layer)
    object.__setattr__(layer, "__class__", cls)
    for name in ("forward", "_old_forward"):
        if getattr(attributes.get(name), "__func__", None) is old:
            attributes[name] = cls.forward.__get__(layer)


def quantize_input(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A hook, so that it outlasts ``freeze`` and keeps torch's fused paths from skipping it."""
    if args:
        return (layer.input_quantizer(args[0]), *args[1:]), kwargs
    name = next(key for key, value in kwargs.items() if isinstance(value, torch.Tensor))
    return args, kwargs | {name: layer.input_quantizer(kwargs[name])}


def input_hooks(layer: nn.Module) -> list[int]:
    return [key for key, hook in layer._forward_pre_hooks.items() if hook is quantize_input]


def hook_input(layer: nn.Module) -> None:
    if not input_hooks(layer):
        layer.register_forward_pre_hook(quantize_input, with_kwargs=True)


def unhook_input(layer: nn.Module) -> None:
    for key in input_hooks(layer):
        del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]


def is_transposed(layer: nn.Module) -> bool:
    """Whether this is GPT-2's layer, whose weight is inputs by outputs."""
    return any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__)


def packs_by_output(layer: FakeQuantized) -> bool:
    """Whether the weight's ranges lie as packed scales do: one in all, or along each output."""
    quantizer, transposed = layer.weight_quantizer, is_transposed(layer)
    if quantizer.axis is None:
        return not quantizer.group_size or (layer.weight.ndim == 2 and not transposed)
    return quantizer.axis % layer.weight.ndim == int(transposed)


def require_packable(layer: FakeQuantized, key: str) -> None:
    if not packs_by_output(layer):
        raise UnsupportedError(
            f"Cannot pack {key!r}: its ranges must be for the whole tensor or along each output, "
            f"with axis={int(is_transposed(layer))}."
        )
