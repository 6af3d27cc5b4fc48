"""The verbs that turn a live model into floats."""

import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from quantkeep.adapters.diffusers_switches import remove_casting
from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import join
from quantkeep.errors import QuantkeepError, UsageError
from quantkeep.models.attachments import adopt, tensor_tables, unwrap
from quantkeep.models.config import update_config
from quantkeep.models.floats import float_nodes
from quantkeep.models.groups import require_own_weights
from quantkeep.models.pipelines import Models, gathered, handed_back
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.models.source import from_model, from_nodes, from_state
from quantkeep.models.strip import require_strippable, strip
from quantkeep.models.walk import Node, claim_modules
from quantkeep.quant.casts import outer_dtype
from quantkeep.tensors.memory import is_wide_float
from quantkeep.tensors.saver import PLAIN
from quantkeep.versions import blaming_old_libraries
from quantkeep.weights.source import refuse_loose
from quantkeep.weights.weight import Weight, materialize
from quantkeep.writers.floats import require_float_dtype


class _NoSuchName(QuantkeepError, AttributeError):
    pass


class _NoParameter(QuantkeepError, TypeError):
    pass


@blaming_old_libraries()
def dequantize(
    model: nn.Module, *, dtype: torch.dtype | None = None, strict: bool = False
) -> nn.Module:
    """Turn a quantized model into the float one, in place, and return it.

    Each weight becomes exactly what its library's forward used. Smoothing scales are folded in and
    LoRA adapters merged. Use the return value: a PEFT wrapper gives way to the model inside it.

    Args:
        model: A model of any library that has an adapter, or a diffusers pipeline of such.
        dtype: The dtype of all float tensors. By default each has that of the float model.
        strict: Raise, instead of warning, where calibrated activation scales would be lost.

    >>> from torchao.quantization import Int8WeightOnlyConfig, quantize_
    >>> model = nn.Sequential(nn.Linear(8, 8))
    >>> quantize_(model, Int8WeightOnlyConfig())
    >>> type(dequantize(model)[0].weight)
    <class 'torch.nn.parameter.Parameter'>
    """
    given, model = model, _as_module(model)
    require_float_dtype(dtype := dtype or outer_dtype(model))
    require_own_weights(model, "dequantize")
    registry = Registry()
    nodes = claim_modules(model, registry)
    require_strippable(nodes, registry)
    source = from_nodes(nodes, registry).check_floats(strict)
    held = _held_tensors(nodes)
    made: dict[Hashable, torch.Tensor] = {}
    for key, weight in source.weights.items():
        if weight.identity not in made:
            made[weight.identity] = _float_tensor(weight, held.get(key), dtype)
    with rolled_back_on_error(model):
        values = {key: made[weight.identity] for key, weight in source.weights.items()}
        model = strip(model, nodes, registry, values)
        update_config(unwrap(model))
    remove_casting(model)
    return handed_back(given, model)


def _as_module(item: object) -> nn.Module:
    if not isinstance(module := gathered(item), nn.Module):
        raise UsageError(f"Expected a module or a pipeline, but got a {type(item).__name__}.")
    return module


def _held_tensors(nodes: list[Node]) -> dict[str, torch.Tensor]:
    return {
        join(node.float_path, name): tensor
        for node in float_nodes(nodes)
        for table in tensor_tables(node.module)
        for name, tensor in table.items()
        if tensor is not None
    }


def _float_tensor(weight: Weight, old: Any, dtype: torch.dtype | None) -> torch.Tensor:
    value = materialize(replace(weight, turned=False), dtype)  # A Linear stays a Linear.
    if type(old) in PLAIN and (old.data_ptr(), old.dtype) == (value.data_ptr(), value.dtype):
        return old
    # Libraries keep packed weights in buffers too, but in a float model those are parameters.
    if type(old) is torch.Tensor and callable(weight.base) and old.dtype == weight.dtype:
        return value
    return nn.Parameter(value, requires_grad=old is not None and old.requires_grad)


def dequantize_parameter(module: nn.Module, name: str) -> bool:
    """Replace one quantized parameter with its float value. Return False if it was a float already.

    Its device and ``requires_grad`` stay. A module that only works on packed weights, such as one
    of bitsandbytes or compressed-tensors, becomes the float module in place. One of quanto is
    unfrozen.

    Raises:
        AttributeError: The module has nothing of that name.
        TypeError: It is not a parameter.

    >>> dequantize_parameter(nn.Linear(8, 8), "weight")
    False
    """
    *path, local = name.split(".")
    owner: Any = module
    for step in path:
        owner = getattr(owner, step, None)
    absent = _NoSuchName(f"{type(module).__name__} has no attribute {name!r}.")
    if not isinstance(owner, nn.Module):
        raise absent
    owner, old = unwrap(owner), getattr(owner, local, None)
    is_plain = type(old) is nn.Parameter and not old.is_quantized
    if is_plain and is_wide_float(old.dtype):  # type: ignore[union-attr]
        return False
    # Some libraries keep codes in a plain parameter, and some under another name than the weight's.
    if _is_layer(owner, local, old):
        require_own_weights(module, "dequantize")
        adopt(owner, dequantize(owner))
        return True
    if not hasattr(owner, local):
        raise absent
    if not isinstance(old, nn.Parameter):
        raise _NoParameter(f"{name!r} is a {type(old).__name__}, not a parameter.")
    if is_plain:
        tensors = {**owner._parameters, **owner._buffers}
        refuse_loose(tensors, f"The {type(owner).__name__}", "Convert its checkpoint instead")
        return False
    require_own_weights(module, "dequantize")
    weight = from_state({name: old}).check_floats(strict=False).weights[name]
    owner._parameters[local] = nn.Parameter(materialize(weight), old.requires_grad)
    return True


def _is_layer(owner: nn.Module, name: str, held: object) -> bool:
    """Whether an adapter knows a weight of this name, or one that this parameter is a part of."""
    return any(
        key == name or any(held is part for part in layer.parts.values())
        for claim in claim_modules(owner, Registry())[0].claims.values()
        for key, layer in claim.layers.items()
    )


class _FloatState(Mapping[str, torch.Tensor]):
    def __init__(self, weights: dict[str, Weight], dtype: torch.dtype | None) -> None:
        self._weights, self._dtype = weights, dtype

    def __getitem__(self, key: str) -> torch.Tensor:
        return materialize(self._weights[key], self._dtype)

    def __contains__(self, key: object) -> bool:
        return key in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def dequantized_state_dict(
    model: nn.Module, *, dtype: torch.dtype | None = None, strict: bool = False
) -> Mapping[str, torch.Tensor]:
    """Return the float model's state dict, leaving the model as it is.

    Each value is computed when it is read, and is not kept. The arguments are as in ``dequantize``.

    >>> list(dequantized_state_dict(nn.Linear(8, 8)))
    ['weight', 'bias']
    """
    require_float_dtype(dtype := dtype or outer_dtype(_as_module(model)))
    return _FloatState(from_model(_as_module(model)).check_floats(strict).weights, dtype)


def dequantize_on_save(model: nn.Module) -> RemovableHandle:
    """Make ``model.state_dict()`` give floats, until the handle is removed or its block ends.

    Only quantized weights change. LoRA adapters keep their own keys and are not merged, since PEFT
    and diffusers take an adapter's file from the state dict.

    >>> model = nn.Linear(8, 8)
    >>> with dequantize_on_save(model):
    ...     state = model.state_dict()
    """
    whole = _as_module(model)
    first, *rest = map(unwrap, whole.values() if isinstance(whole, Models) else [whole])
    handle = first.register_state_dict_post_hook(_give_floats)
    for other in rest:  # One handle takes the hook off all the models of a pipeline.
        other._state_dict_hooks[handle.id] = _give_floats
    handle.extra_dict_ref = tuple(weakref.ref(other._state_dict_hooks) for other in rest)
    return handle


def saves_floats(model: nn.Module) -> bool:
    return _give_floats in model._state_dict_hooks.values()


def _with_plain_adapters(nodes: list[Node]) -> list[Node]:
    """Take PEFT's wrappers for modules of the float model, so that none is merged or left out."""
    plain: dict[str, Node] = {}
    for node in nodes:
        above, _, name = node.path.rpartition(".")
        float_path = ""
        if node.path:
            parent = plain[above]
            wraps = any(name in claim.transparent for claim in parent.claims.values())
            float_path = parent.float_path if wraps else join(parent.float_path, name)
        claims = {tag: claim for tag, claim in node.claims.items() if not tag.startswith("peft.")}
        plain[node.path] = replace(node, float_path=float_path, claims=claims)
    return list(plain.values())


def _give_floats(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    registry = Registry()
    nodes = _with_plain_adapters(claim_modules(model, registry))
    # PEFT reads the state dict while the adapter that it is loading is still on the meta device.
    weights = from_nodes(nodes, registry, unfilled=True).check_floats(strict=False).weights
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]
    made: dict[Hashable, torch.Tensor] = {}
    for key, weight in weights.items():
        if weight.identity not in made:
            made[weight.identity] = materialize(weight)
        state[prefix + key] = made[weight.identity]
