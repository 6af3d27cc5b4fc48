"""Qconfigs as data.

A qconfig is a pair of observer constructors: classes, or partials of constructors. ``prepare`` adds
a closure to each partial, which looks up the device of the module that the qconfig belongs to.
See ``_add_module_to_qconfig_obs_ctr`` in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/ao/quantization/qconfig.py
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from quantkeep.adapters.protocol import Claim, ModuleType
from quantkeep.adapters.torch_ao.observers import OBSERVERS
from quantkeep.adapters.upstream import Name, Upstream, key_of
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import ValueType, require_known

_ao = Upstream("torch.ao.quantization.qconfig", "torch.ao.quantization.observer")
_WRAPPER = _ao["_PartialWrapper"]
_QCONFIGS = {name: _ao[name] for name in ("QConfig", "QConfigDynamic")}
_DEVICE = "factory_kwargs"


# The codec finds a value type by the value's class. For classes and for plain partials that would
# take in every other library's too, so these two records stand in for them.


class _Class(NamedTuple):
    name: str


class _Partial(NamedTuple):
    call: partial[Any]


@cache
def _keywords() -> set[str]:
    classes = filter(None, (row.find() for row in OBSERVERS.values()))
    return {name for cls in classes for name in inspect.signature(cls.__init__).parameters} - {
        "self"
    }


def _storable(value: Any) -> Any:
    if not callable(value) or _WRAPPER.is_class_of(value):
        return value
    if type(value) is partial:
        return _Partial(value)
    if value is nn.Identity or key_of(value, OBSERVERS):
        return _Class(value.__name__)
    raise UnsupportedError(
        f"A qconfig makes its observers with {getattr(value, '__qualname__', value)!r}, which is "
        "code and cannot be stored. Use torch.ao's own observers, set up through with_args, or "
        "convert the model before saving."
    )


def _class(name: str) -> type:
    require_known([name], [*OBSERVERS, "Identity"], "An observer class")
    return nn.Identity if name == "Identity" else OBSERVERS[name].resolve()


def _encode_partial(call: partial[Any]) -> dict[str, Any]:
    state = {
        "target": _storable(call.func),
        "arguments": [_storable(value) for value in call.args],
        "keywords": {name: _storable(value) for name, value in call.keywords.items()},
    }
    if unknown := sorted(call.keywords.keys() - _keywords()):
        raise UnsupportedError(
            f"A qconfig passes {unknown[0]!r} to an observer, and none of torch.ao's takes that. "
            "Remove the argument."
        )
    return state


def _decode_partial(state: dict[str, Any]) -> partial[Any]:
    require_known(state["keywords"], _keywords(), "An observer's argument")
    return partial(state["target"], *state["arguments"], **state["keywords"])


def _device_lookup(module: nn.Module) -> Callable[[], Any]:
    """Have torch make its closure for a module. It tries the constructor, so pass a cheap one."""
    probe = _ao._PartialWrapper(partial(dict))
    bound = _ao._add_module_to_qconfig_obs_ctr(_ao.QConfig(probe, None), module)
    return bound.activation.callable_args[_DEVICE]


@cache
def _unbound() -> Callable[[], Any]:
    """Finds no device, and so leaves new observers on the default one."""
    return _device_lookup(nn.Module())


class _DeviceOf(NamedTuple):
    """Does the work of torch's closure, and can be pickled. A parameter moves with its module."""

    parameter: nn.Parameter | None

    def __call__(self) -> dict[str, Any] | None:
        return None if self.parameter is None else {"device": self.parameter.device}


def _is_device_lookup(function: Any) -> bool:
    return type(function) is _DeviceOf or getattr(function, "__code__", None) is _unbound().__code__


def replace_closure(value: Any, owner: nn.Module) -> None:
    """If this is an observer constructor with torch's closure, make it one that pickles."""
    if _WRAPPER.is_class_of(value) and _is_device_lookup(value.callable_args.get(_DEVICE)):
        lookup = _DeviceOf(next(owner.parameters(), None))
        value.callable_args = value.callable_args | {_DEVICE: lookup}


def _encode_wrapper(wrapper: Any) -> dict[str, Any]:
    for name, function in wrapper.callable_args.items():
        if name != _DEVICE or not _is_device_lookup(function):
            raise UnsupportedError(
                f"A qconfig computes {name!r} through with_callable_args, and functions cannot be "
                "stored. Pass the value through with_args, or convert the model before saving."
            )
    return _encode_partial(wrapper.p) | {"follows_device": bool(wrapper.callable_args)}


def _decode_wrapper(state: dict[str, Any]) -> Any:
    wrapper = _ao._PartialWrapper(_decode_partial(state))
    return (
        wrapper.with_callable_args(**{_DEVICE: _unbound()}) if state["follows_device"] else wrapper
    )


def _pair(name: str, cls: Name) -> ValueType:
    return ValueType(
        f"torch_ao.{name}",
        cls,
        lambda qconfig: [_storable(side) for side in qconfig],
        lambda sides: cls.resolve()(*sides),
    )


def _bound(constructor: Any, module: nn.Module) -> Any:
    if _WRAPPER.is_class_of(constructor) and constructor.callable_args:
        return constructor.with_callable_args(**{_DEVICE: _device_lookup(module)})
    return constructor


def _is_qconfig(value: Any) -> bool:
    """``None`` counts: it is how a module opts out of its parent's qconfig."""
    return value is None or key_of(type(value), _QCONFIGS) is not None


def _capture(module: nn.Module) -> Claim | None:
    qconfig = vars(module).get("qconfig", NotImplemented)
    return Claim(qconfig, ["qconfig"]) if _is_qconfig(qconfig) else None


def _check(qconfig: Any) -> None:
    if not _is_qconfig(qconfig):
        raise ValueError(f"its qconfig is a {type(qconfig).__name__}")


def _finish(qconfig: Any, module: nn.Module) -> None:
    vars(module)["qconfig"] = qconfig and qconfig._make(_bound(side, module) for side in qconfig)


TYPES: list[ValueType | ModuleType] = [
    ValueType("torch_ao.observer_class", _Class, lambda it: it.name, _class),
    ValueType("torch_ao.partial", _Partial, lambda it: _encode_partial(it.call), _decode_partial),
    ValueType("torch_ao.with_args", _WRAPPER, _encode_wrapper, _decode_wrapper),
    *(_pair(name, cls) for name, cls in _QCONFIGS.items()),
    ModuleType("torch_ao.qconfig", _capture, finish=_finish, check=_check),
]
