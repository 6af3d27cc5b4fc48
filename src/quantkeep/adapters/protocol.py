"""What an adapter is made of."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.mentions import mentioned_by
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.types import (
    Named,
    TensorType,
    ValueType,
    field_names,
    is_class,
    record_type,
    require_known,
    resolved,
)

_OF_EVERY_MODULE = frozenset(dir(nn.Module()))
_DATA = (type(None), bool, int, float, torch.dtype, torch.qscheme, torch.Tensor)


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
    cls: type | Named | None = None
    """The class that ``rebuild`` makes, if it is always the same. A load looks for it first."""
    requantize: Callable[[Any, str, Rewrite], None] | None = None
    """Gives the weight of this name new values. It replaces tensors, and writes into none."""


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


def replace_tensor(module: nn.Module, name: str, new: torch.Tensor) -> None:
    """Put a tensor in another's place, as a parameter if that was one. Its ties end."""
    for held in (module._parameters, module._buffers, vars(module)):
        # The offloading cache of compressed-tensors would write into the old one.
        table: Any = getattr(held, "offloaded_values", held)
        if (old := table.get(name)) is not None:
            is_parameter = isinstance(old, nn.Parameter)
            table[name] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            return
    raise KeyError(name)


def present(holder: Any, names: Collection[str]) -> dict[str, Any]:
    """Return those of the attributes that an instance has, in the order that they are stored in."""
    return {name: vars(holder)[name] for name in names if name in vars(holder)}


def asked(cls: type, held: Mapping[str, Any]) -> list[str]:
    """Name the attributes that a class's code mentions, and that can only be data to it.

    A library may pass text to ``getattr`` or ``import``, so none is stored unless it is listed.
    """
    return sorted(
        name
        for name in mentioned_by(cls).intersection(held) - _OF_EVERY_MODULE
        if _is_data(held[name]) and all(_is_data(vars(base).get(name)) for base in cls.__mro__)
    )


def _is_data(value: Any, depth: int = 4) -> bool:
    if depth and isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_data(item, depth - 1) for item in items)
    return isinstance(value, _DATA)


def module_class(
    tag: str,
    cls: type[nn.Module] | Named,
    attributes: Collection[str] | re.Pattern[str],
    *,
    ignored: Collection[str] = (),
    layers: Callable[[Any], Mapping[str, Layer]] | None = None,
    transparent: Collection[str] = (),
    more: Callable[[Any], Mapping[str, Any]] | None = None,
    strip: Callable[[Any], nn.Module | None] | None = None,
    check: Callable[[Any], None] | None = None,
    setup: Callable[[Any, Any, Any], None] | None = None,
    finish: Callable[[Any, Any], None] | None = None,
) -> ModuleType:
    """Describe a class whose whole state is its tensors, its children and its attributes.

    Those that hold plain data and that its code mentions need no listing. ``attributes`` names the
    others, or is a pattern for them: text, objects, and state that only outside code knows.
    ``ignored`` ones, such as caches, are dropped.
    ``more`` returns further fields of the ``Claim``. ``check`` adds to the check of the names, and
    ``setup`` receives the state, the new module and the skeleton's. Subclasses are not claimed.
    """

    def among(held: Mapping[str, Any]) -> Collection[str]:
        listed = attributes
        if isinstance(listed, re.Pattern):
            listed = sorted(filter(listed.fullmatch, map(str, held)))
        return [*listed, *(x for x in asked(resolved(cls), held) if x not in ignored)]

    def capture(module: nn.Module) -> Claim | None:
        if not is_class(type(module), cls):
            return None
        names, found = among(vars(module)), layers(module) if layers else {}
        claim = Claim(present(module, names), [*names, *ignored], (), found, transparent)
        fields = dict(more(module)) if more else {}
        return replace(claim, state=claim.state | fields.pop("state", {}), **fields)

    def check_all(state: dict[str, Any]) -> None:
        require_known(state, among(state), f"An attribute of {tag}")
        if check:
            check(state)

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        module: nn.Module = blank(resolved(cls))
        vars(module).update({name: state[name] for name in among(state) if name in state})
        if setup:
            setup(state, module, skeleton)
        return module

    return ModuleType(tag, capture, rebuild, finish, check_all, strip=strip, cls=cls)


def extended_class(
    tag: str,
    cls: Named,
    attributes: Collection[str],
    claim_rest: Callable[[Any], Claim],
    setup: Callable[[Any, Any, Any], None] = lambda state, module, skeleton: None,
    check: Callable[[Any], None] = lambda state: None,
    **steps: Any,
) -> ModuleType:
    """A ``module_class`` that stores more: ``{"attributes": ..., **claim_rest(module).state}``.

    ``steps`` are further fields of the ``ModuleType``.
    """
    plain: Any = module_class(tag, cls, attributes)

    def capture(module: nn.Module) -> Claim | None:
        if (claim := plain.capture(module)) is None:
            return None
        rest = claim_rest(module)
        state = dict(rest.state or {})
        own = {k: v for k, v in claim.state.items() if k in attributes or k not in rest.attributes}
        state = {"attributes": own | state.pop("attributes", {})} | state
        return replace(rest, state=state, attributes=[*claim.attributes, *rest.attributes])

    def check_all(state: dict[str, Any]) -> None:
        plain.check(state["attributes"])
        check(state)

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        setup(state, module := plain.rebuild(state["attributes"], skeleton), skeleton)
        return module

    return ModuleType(tag, capture, rebuild, check=check_all, cls=cls, **steps)


def object_class(tag: str, cls: Named, attributes: Collection[str] | None = None) -> ValueType:
    """The twin of ``module_class`` for other objects, which also passes the constructor over.

    Without ``attributes``, the class is a dataclass, and each of its fields is stored.
    """

    def decode(state: dict[str, Any]) -> Any:
        make = cls.resolve()
        names = field_names(make) if attributes is None else attributes
        require_known(state, names, f"An attribute of {make.__name__}")
        item = object.__new__(make)
        if attributes is None:  # A field that is newer than the checkpoint has its default.
            state = {k: getattr(make, k) for k in names if k not in state} | state
        vars(item).update({k: state[k] for k in names if k in state})
        return item

    if attributes is None:
        return replace(record_type(tag, cls), decode=decode)
    return ValueType(tag, cls, lambda item: present(item, attributes), decode)
