"""Making quantized models survive pickle and deepcopy.

Adapters already know how to turn a library's closures, bound methods and graphs into data and
back. A module that needs it gets its own ``__reduce_ex__``, which goes through them.
"""

import copy
import types
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from quantkeep.adapters.protocol import Claim
from quantkeep.adapters.registry import Registry
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.attachments import HOOK_TABLES, MODULE_BASICS, PICKLING_METHODS, all_tensors
from quantkeep.models.pickled_tensors import carried, needs_carrier
from quantkeep.models.pipelines import gathered
from quantkeep.models.unpicklable import find_unpicklable, rehearse
from quantkeep.models.walk import activate_adapters

_Model = TypeVar("_Model", bound=nn.Module)


def make_picklable(model: _Model) -> _Model:
    """Let a torch.ao or torchao model through pickle, deepcopy and multiprocessing.

    It works in place and returns the model, which computes, trains and converts as before. Call
    it again on what ``prepare`` or ``convert`` returns. For files, use ``save``.

    Raises:
        UnsupportedError: Names what still cannot be pickled, such as a lambda of your own.

    >>> import pickle
    >>> from torch.ao.quantization import get_default_qat_qconfig, prepare_qat
    >>> model = nn.Sequential(nn.Linear(4, 4))
    >>> model.qconfig = get_default_qat_qconfig()
    >>> data = pickle.dumps(make_picklable(prepare_qat(model)))
    """
    given, model = model, gathered(model)
    registry = Registry()
    by_module = activate_adapters(model, registry)
    if any(left.library == "torch_ao" for found in by_module.values() for left in found):
        _replace_closures(model)
    for module in model.modules():
        tags = tuple(
            kind.tag
            for kind in registry.module_types
            if _may_need_help(module) and (claim := kind.capture(module))
            if _needs_adapter(module, claim, rebuilds=kind.rebuild is not None)
        )
        if tags or any(map(needs_carrier, (all_tensors(module) | vars(module)).values())):
            _equip(module, tags)
    if offenders := find_unpicklable(model):
        raise UnsupportedError(
            f"These cannot be pickled: {listing(offenders)}. Remove them, or use functions and "
            "classes that are defined at the top of a module."
        )
    return given


def _replace_closures(model: nn.Module) -> None:
    from quantkeep.adapters.torch_ao.qconfigs import replace_closure

    for module in model.modules():

        def visit(item: Any, owner: nn.Module = module) -> bool:
            replace_closure(item, owner)
            return isinstance(item, nn.Module | torch.Tensor)

        for name, value in vars(module).items():
            if name not in MODULE_BASICS:
                rehearse([value], visit)


def _pickles_itself(module: nn.Module) -> bool:
    """Such classes lose something on the way: a graph's metadata, or a module's hook tables."""
    cls = type(module)
    return cls.__getstate__ is not nn.Module.__getstate__ or cls.__reduce__ is not object.__reduce__


def _breaks_pickle(value: Any) -> bool:
    # A bound method pickles as its name, and the class has none of that name.
    return isinstance(value, types.MethodType) or bool(
        rehearse([value], lambda item: isinstance(item, nn.Module))
    )


def _may_need_help(module: nn.Module) -> bool:
    own = (value for name, value in vars(module).items() if name not in MODULE_BASICS)
    return _pickles_itself(module) or any(callable(value) for value in own)


def _needs_adapter(module: nn.Module, claim: Claim, rebuilds: bool) -> bool:
    if rebuilds and (claim.in_place or _pickles_itself(module)):
        return not claim.in_place
    held = vars(module)
    return any(_breaks_pickle(held[name]) for name in claim.attributes if name in held)


def _equip(module: nn.Module, tags: tuple[str, ...]) -> None:
    # Pickle and copy look these up on the instance.
    vars(module)["__reduce_ex__"] = partial(_reduce, module, tags)
    vars(module)["__deepcopy__"] = partial(_deepcopy, module, tags)


def _reduce(module: nn.Module, tags: tuple[str, ...], protocol: int) -> tuple[Any, ...]:
    registry = Registry()
    claims = {tag: claim for tag in tags if (claim := registry.module_type(tag).capture(module))}
    dropped = {name for claim in claims.values() for name in claim.attributes} - MODULE_BASICS
    dropped |= {*PICKLING_METHODS, "_compiled_call_impl"}
    hooks = {key for claim in claims.values() for key in claim.hooks}
    rest = {name: value for name, value in vars(module).items() if name not in dropped}
    for table in HOOK_TABLES:
        rest[table] = {key: hook for key, hook in rest[table].items() if key not in hooks}
    rest |= {name: carried(rest[name]) for name in ("_parameters", "_buffers")}
    rest |= {name: carried(value) for name, value in rest.items() if needs_carrier(value)}
    rebuilt = any(registry.module_type(tag).rebuild for tag in claims)
    states = {tag: carried(claim.state) for tag, claim in claims.items()}
    return _shell, (None if rebuilt else type(module), states), rest


def _deepcopy(module: nn.Module, tags: tuple[str, ...], memo: dict[int, Any]) -> nn.Module:
    _, arguments, rest = _reduce(module, tags, 4)
    memo[id(module)] = shell = _shell(*copy.deepcopy(arguments, memo))
    shell.__setstate__(copy.deepcopy(rest, memo))
    return shell


def _shell(cls: Any, states: dict[str, Any]) -> nn.Module:
    """Make the module first and fill it afterwards, since its contents may refer back to it."""
    registry = Registry()
    kinds = {tag: registry.module_type(tag) for tag in states}
    made = [kind.rebuild(states[tag], None) for tag, kind in kinds.items() if kind.rebuild]
    module = made[0] if made else object.__new__(cls)
    if not made:
        nn.Module.__init__(module)

    def fill(rest: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        for name, value in rest.items():
            if name in HOOK_TABLES:
                vars(module)[name].update(value)
            else:
                vars(module)[name] = value
        for tag, kind in kinds.items():
            if kind.finish:
                kind.finish(states[tag], module)
        _equip(module, tuple(states))

    vars(module)["__setstate__"] = fill
    return module
