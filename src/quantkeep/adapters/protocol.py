"""What an adapter is made of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import TensorType, ValueType, require_known


@dataclass(frozen=True)
class Claim:
    """An adapter's account of one module.

    Parameters, buffers, children and the training flag are saved for every module, and need no
    mention here.
    """

    state: Any = None
    """What rebuilds the module: plain data, tensors and instances of value types."""
    attributes: Collection[str] = ()
    """The instance attributes that the adapter restores, or knows to be safe to drop."""
    hooks: Collection[int] = ()
    """The ids of the hooks that the adapter restores, or knows to be safe to drop."""
    layers: Mapping[str, Layer] = field(default_factory=dict)
    """Quantized weights by their name in the float module, unless their tensor type tells."""
    transparent: Collection[str] = ()
    """Children that are the float module itself, as the base layer of a LoRA layer is."""
    in_place: bool = False
    """Whether ``rebuild`` converts the skeleton's module, which supplies its other attributes."""

    # The rest says what the float model has in this module's place.
    scaffold: bool = False
    """Whether the float model has no such module at all, as with an observer."""
    internal: Collection[str] = ()
    """The tensors and children that the float model lacks. A layer's parts need no mention."""
    floats: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The float model's tensors that are held in some other way, such as a packed bias."""
    updates: Mapping[str, Sequence[Layer]] = field(default_factory=dict)
    """What to merge into a float weight, by its name."""
    activations: bool = False
    """Whether the module applies calibrated activation scales, which floats cannot hold."""


@dataclass(frozen=True)
class ModuleType:
    """One kind of module that a library makes, or one kind of change that it makes to modules."""

    tag: str
    """The name in checkpoints. It must never change."""
    capture: Callable[[Any], Claim | None]
    """Claims a module or returns ``None``. It must leave the module unchanged."""
    rebuild: Callable[[Any, Any], nn.Module] | None = None
    """Makes the module from its state and the skeleton's module in its place, if it has one.

    Tensors and children are put in afterwards. Without ``rebuild`` the skeleton's module stays, and
    several such types may claim one module.
    """
    finish: Callable[[Any, Any], None] | None = None
    """Receives the state and the module once its tensors and children are in place."""
    check: Callable[[Any], None] | None = None
    """Raises if the state names anything outside the adapter's tables. Runs before any rebuild."""
    link: Callable[[Any], None] | None = None
    """Receives the whole model once, last of all, to join up what several modules share."""
    offloads: bool = True
    """False if the library uses parameters in or below the module outside their own forward."""
    strip: Callable[[Any], nn.Module | None] | None = None
    """Returns the float module for ``dequantize``, or ``None`` after changing this one into it.

    Its children are float already, and its float tensors are put in afterwards. From a module that
    stays, claimed hooks and all that is internal are removed, and so are the claimed attributes of
    a type without ``rebuild``.
    """


@dataclass(frozen=True)
class Adapter:
    """All that quantkeep knows about one library."""

    package: str
    """The name that pip installs it by."""
    types: Sequence[TensorType | ValueType | ModuleType]


def blank(cls: type[nn.Module]) -> Any:
    """Make an empty module of a class without its constructor, and so without any weights."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    return module


def float_module(cls: type[nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Construct a float module for ``strip``, without memory or random numbers for its weights."""
    with torch.device("meta"):
        return cls(*args, **kwargs)


def module_class(
    tag: str,
    cls: type[nn.Module],
    attributes: Collection[str],
    *,
    ignored: Collection[str] = (),
    layers: Callable[[Any], Mapping[str, Layer]] | None = None,
    transparent: Collection[str] = (),
    more: Callable[[Any], Mapping[str, Any]] | None = None,
    strip: Callable[[Any], nn.Module | None] | None = None,
) -> ModuleType:
    """Describe a class whose whole state is its tensors, its children and these attributes.

    ``ignored`` attributes, such as caches, are dropped. ``more`` returns further fields of the
    ``Claim``. Subclasses are not claimed.
    """

    def capture(module: nn.Module) -> Claim | None:
        if type(module) is not cls:
            return None
        state = {name: vars(module)[name] for name in attributes if name in vars(module)}
        found = layers(module) if layers else {}
        rest = more(module) if more else {}
        return Claim(state, [*attributes, *ignored], layers=found, transparent=transparent, **rest)

    def check(state: dict[str, Any]) -> None:
        require_known(state, attributes, f"An attribute of {tag}")

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        module: nn.Module = blank(cls)
        vars(module).update({name: state[name] for name in attributes if name in state})
        return module

    return ModuleType(tag, capture, rebuild, check=check, strip=strip)
