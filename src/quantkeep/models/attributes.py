"""Which plain attributes of a module are its state, and putting them on another module."""

import inspect
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from quantkeep.adapters import transformers_switches
from quantkeep.adapters.diffusers_switches import CHECKPOINTING
from quantkeep.adapters.libraries import by_class, class_libraries, libraries_in
from quantkeep.adapters.mentions import (
    mentioned_by,
    mentioned_by_framework,
    scratch_of,
)
from quantkeep.errors import UntrustedError
from quantkeep.models.attachments import MODULE_BASICS, own_attributes
from quantkeep.models.torch_modules import settings_of
from quantkeep.tensors.memory import CODE_BY_DTYPE
from quantkeep.tensors.saver import PLAIN

GAP = ""
"""Stands inside a stored value for an item that stays the skeleton's. No other text is stored."""

_ATOMS = frozenset({type(None), bool, int, float, complex, torch.dtype, torch.Size})
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_DEPTH = 16
_KEY = re.compile(r"[\w .+-]{0,200}")
"""A key of a dict that is neither a path nor a device."""

_RESERVED = MODULE_BASICS | set(dir(nn.Module))
_OF_THE_PROCESS = re.compile(
    r"__.*|_?(is_)?hf_.*|.*(fsdp|dynamo|accelerate|hooks_installed).*"
    r"|_(old|original)_forward.*|_diffusers_hook|_gradient_checkpointing_func"
    r"|_?(use_kernels|kernel_config|[tp]p_size|is_hooked|parallel_config|require_\w+_sync)"
    r"|(.*_)?(rank|world_size|devices?|gpus?|pid)(_(ids?|index|idx|map))?"
    r"|_?is_(main|master|local_main)(_process)?"
    r"|is_loaded_in_[48]bit"  # An adapter claims these while they are true.
)
"""Where a model runs, and the marks that tools leave beside hooks that are not stored."""
_DERIVED = frozenset({"in_features", "out_features", "activation_relu_or_gelu"})
_OF_THE_LAST_INPUT = frozenset(
    {
        *("rope_deltas", "_prefill_len", "_cached_decode_position_ids", "last_hidden_state"),
        *("conv1d_state", "recurrent_states", "generated_audio_codes", "attention_bias_cache"),
        *("attention_map", "attn_gradients", "causal_cache", "prev_features", "_freqs_cache"),
        *("_feat_map", "_enc_feat_map", "_conv_idx", "_enc_conv_idx"),
    }
)
"""What models of transformers and diffusers keep from one step of a generation to the next."""


@dataclass(frozen=True)
class Surroundings:
    """What the rest of a model says about one module's attributes."""

    mentioned: Collection[str]
    """The names that any of its classes mention."""
    registered: Collection[int]
    """The ids of its parameters and buffers."""


def plain_attributes(
    module: nn.Module, attributes: Mapping[str, Any], around: Surroundings
) -> dict[str, Any]:
    """Select the ``attributes`` that a checkpoint holds, with gaps for what it cannot."""
    selected = transformers_switches.recorded(module)
    for name, value in attributes.items():
        if type(value) is str or not may_hold_state(type(module), name):
            continue
        value = _stored(value, around.registered, ())
        if not (_is_gap(value) or _is_leftover(module, name, value, around)):
            selected[name] = value
    # Attributes are made in whatever order a forward or a restore comes to them.
    return dict(sorted(selected.items()))


def may_hold_state(cls: type, name: object) -> bool:
    verdicts = _verdicts(cls)
    if name not in verdicts:
        verdicts[name] = isinstance(name, str) and _may_hold_state(cls, name)
    return verdicts[name]


@by_class
def _verdicts(cls: type) -> dict[object, bool]:
    return {}


def _may_hold_state(cls: type, name: str) -> bool:
    return not (
        name in _RESERVED
        or not _KEY.fullmatch(name)
        or _OF_THE_PROCESS.fullmatch(name)
        or not all(is_plain(vars(base).get(name)) for base in cls.__mro__)
        or (
            name in _OF_THE_LAST_INPUT
            and cls.__module__.startswith(("transformers.", "diffusers."))
        )
        or (name.startswith("_") and name in mentioned_by_framework(cls))
        or (name in _DERIVED and name in mentioned_by_framework(cls))
    )


def _is_leftover(module: nn.Module, name: str, value: Any, around: Surroundings) -> bool:
    if name == CHECKPOINTING:
        return value is not True
    if value is None or type(value) is bool:
        # A tool's private mark would tell it that its work on the next model is done already.
        return name.startswith("_") and name not in around.mentioned
    tensors = [] if type(value) in _ATOMS else list(tensors_in(value))
    if not tensors:
        return False
    if f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters:
        return True  # Pruning and the weight norms compute it before each forward.
    if name in scratch_of(type(module)):
        return True
    return name not in around.mentioned and any(t.grad_fn is not None for t in tensors)


def _stored(value: Any, registered: Collection[int], above: tuple[int, ...]) -> Any:
    cls: Any = type(value)
    if cls in _ATOMS:
        return value
    if cls in PLAIN:
        return value if id(value) not in registered and _is_storable(value) else GAP
    if cls is np.ndarray or isinstance(value, np.generic):
        return value if value.dtype.char in "?bhilqBHILQefdF" else GAP
    if cls is set:
        return value if all(type(item) in _ATOMS for item in value) else GAP
    if len(above) >= _DEPTH or id(value) in above:
        return GAP
    if cls in (list, tuple):
        items = [_stored(item, registered, (*above, id(value))) for item in value]
        result = cls(items)
    elif cls in _MAPPINGS and all(map(_is_key, value)):
        found = {k: _stored(item, registered, (*above, id(value))) for k, item in value.items()}
        items, result = list(found.values()), found if cls is defaultdict else cls(found)
    else:
        return GAP
    return GAP if items and all(map(_is_gap, items)) else result


def _is_storable(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return tensor.dtype in CODE_BY_DTYPE and bool(tensor.data_ptr() or not tensor.numel())


def _is_key(key: object, nested: bool = False) -> bool:
    if type(key) is tuple and not nested:
        return all(_is_key(item, nested=True) for item in key)
    return type(key) in _ATOMS or (type(key) is str and bool(_KEY.fullmatch(key)))


def _is_gap(value: Any) -> bool:
    return type(value) is str and value == GAP


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if depth and type(value) in (list, tuple, set, *_MAPPINGS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, depth - 1)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def _is_data(leaf: Any) -> bool:
    return (
        type(leaf) in _ATOMS
        or type(leaf) in PLAIN
        or isinstance(leaf, np.ndarray | np.number | np.bool_)
    )


def is_plain(value: Any) -> bool:
    return all(map(_is_data, leaves(value)))


def check_attribute(cls: type, name: str, saved: Any) -> None:
    """Refuse what no save writes."""
    members = (vars(base).get(name) for base in cls.__mro__)
    if name in _RESERVED or name.startswith("__") or any(map(inspect.isfunction, members)):
        raise UntrustedError(f"A restored attribute cannot be {name!r}")
    if not all(_is_data(leaf) or _is_gap(leaf) for leaf in leaves(saved)):
        raise UntrustedError(f"The attribute {name!r} cannot hold more than plain data")


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal, with the very same tensors and objects in them."""
    if type(first) is not type(second):
        return False
    if type(first) in _MAPPINGS:
        return same([*first.items()], [*second.items()])
    if type(first) in (list, tuple):
        return first is second or (len(first) == len(second) and all(map(same, first, second)))
    return first is second or (type(first) in (*_ATOMS, str, set) and first == second)


def filled(saved: Any, old: Any) -> Any:
    """Return a stored value with its gaps closed from the skeleton's.

    Raises ``LookupError`` where the skeleton has nothing for a gap, or has more than plain data in
    the place of some.
    """
    if not any(map(_is_gap, leaves(saved))):
        if not is_plain(old):
            raise LookupError
        items = saved
    elif _is_gap(saved):
        return old
    elif isinstance(saved, dict) and type(old) in _MAPPINGS:
        items = type(saved)({key: _filled_at(item, old, key) for key, item in saved.items()})
    elif type(saved) in (list, tuple) and type(old) in (list, tuple):
        by_position = dict(enumerate(old))
        items = type(saved)(_filled_at(item, by_position, at) for at, item in enumerate(saved))
    else:
        raise LookupError
    if type(old) is defaultdict and type(items) is dict:
        return defaultdict(old.default_factory, items)
    return items


def _filled_at(saved: Any, old: Mapping[Any, Any], key: Any) -> Any:
    if _is_gap(saved) and key not in old:
        raise LookupError
    return filled(saved, old.get(key))


def carry_unsaved(old: nn.Module, new: nn.Module) -> None:
    """Carry over what a checkpoint has no say in. Plain data that it lacks was not there."""
    own = own_attributes(old).items()
    carry_attributes(old, new, {k for k, v in own if is_plain(v) and may_hold_state(type(new), k)})


def carry_attributes(old: nn.Module, new: nn.Module, skipped: Collection[str]) -> None:
    """Give a module what a user had put on the one whose place it takes."""
    if isinstance(new, torch.fx.GraphModule):
        return  # It stands for a whole model, and its adapter restores what tracing kept.
    cls = type(old)
    built_in = mentioned_by(cls) if class_libraries(cls) else mentioned_by_framework(cls)
    for name, value in own_attributes(old).items():
        if not (
            name in built_in
            or name in skipped
            or name in mentioned_by(type(new))
            or name in ("_diffusers_hook", "_original_forward", "_is_hf_initialized")
            or name in _DERIVED
            or name in (settings_of(old) or ())
            or hasattr(new, name)
            or isinstance(value, torch.Tensor)
            or getattr(value, "__self__", None) is old
            or libraries_in(value)
        ):
            vars(new)[name] = value
