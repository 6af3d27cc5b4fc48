"""Claiming and rebuilding the modules that fusing, preparing and converting put into a model."""

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import library_of
from quantkeep.adapters.protocol import Claim, ModuleType, blank, module_class
from quantkeep.adapters.torch_ao.classes import ATTRIBUTES, FUSED, RECURRENT_TENSOR, SINGLE, Entry
from quantkeep.adapters.torch_ao.floats import float_fields, stripper
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import ModelMismatchError, UnsupportedError, UntrustedError, listing
from quantkeep.tensors.types import require_known

_SEQUENCE = Upstream("torch.ao.nn.intrinsic.modules.fused")["_FusedModule"]

_GEOMETRY = (
    *("in_features", "out_features", "num_embeddings", "embedding_dim", "embed_dim", "num_heads"),
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    *("input_size", "hidden_size", "num_layers", "bidirectional", "batch_first"),
    *("num_features", "normalized_shape", "num_groups", "num_channels", "num_parameters"),
)
"""Settings that quantizing carries over unchanged, and that a skeleton must therefore share."""

# An RNN gathers these from its parameters again when it next runs.
_RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")

_ADDITIONS = {"operator.add": operator.add, "torch.add": torch.add}


def _geometry(attributes: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: attributes[name] for name in _GEOMETRY if name in attributes}
    return {k: tuple(v) if isinstance(v, list | tuple) else v for k, v in found.items()}


def _require_fit(entry: Entry, saved: Mapping[str, Any], skeleton: nn.Module | None) -> None:
    """These modules are rebuilt whole, so nothing else would notice a skeleton of another kind."""
    if skeleton is not None and _SEQUENCE.is_base_of(skeleton):
        skeleton = skeleton._modules.get("0", skeleton)
    if skeleton is None or entry.origin is None:
        return
    if isinstance(skeleton, nn.modules.lazy.LazyModuleMixin):
        return  # It has no sizes yet.
    cls = type(skeleton)
    if not isinstance(skeleton, entry.origin) and library_of(cls.__module__) is None:
        raise ModelMismatchError(f"is a {cls.__name__} where a {entry.origin.__name__} was saved")
    found = _geometry(vars(skeleton))
    if differing := [
        f"{name}={found[name]!r} where {value!r} was saved"
        for name, value in _geometry(saved).items()
        if found.get(name, value) != value
    ]:
        raise ModelMismatchError(f"has {listing(differing)}")


def _single(entry: Entry) -> ModuleType:
    def check(state: dict[str, Any]) -> None:
        # torch passes these to getattr.
        for names in [state.get("_flat_weights_names", ()), *state.get("_all_weights", ())]:
            if wrong := [repr(name) for name in names if not re.fullmatch(RECURRENT_TENSOR, name)]:
                raise UntrustedError(f"A weight of {entry.tag} cannot be {listing(wrong)}")

    return module_class(
        entry.tag,
        entry.cls,
        ATTRIBUTES,
        ignored=_RECURRENT_CACHES,
        layers=entry.layers,
        more=lambda module: float_fields(entry, module),
        strip=stripper(entry),
        check=check,
        setup=lambda state, module, skeleton: _require_fit(entry, state, skeleton),
    )


def _addition_name(function: Any) -> str:
    for name, known in _ADDITIONS.items():
        if function is known:
            return name
    raise UnsupportedError(
        f"A fused convolution adds with {function!r}, which is code and cannot be stored. Fuse it "
        "with torch.add or operator.add."
    )


def _fused(entry: Entry) -> ModuleType:
    def capture(module: Any) -> Claim | None:
        if not entry.cls.is_class_of(module):
            return None
        state: dict[str, Any] = {"first": _geometry(vars(module._modules["0"]))}
        if "add" in vars(module):
            state["add"] = _addition_name(module.add)
        # Its first child has the keys that it had before fusing, unless a norm has keys beside it.
        alone = "Bn" not in entry.cls.name
        return Claim(state, ["add"], transparent=["0"] if alone else [])

    def check(state: dict[str, Any]) -> None:
        require_known(state, ("first", "add"), f"An attribute of {entry.tag}")
        if "add" in state:
            require_known([state["add"]], _ADDITIONS, "A fused addition")

    def rebuild(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
        _require_fit(entry, state["first"], skeleton)
        module = blank(entry.cls.resolve())
        if "add" in state:
            module.add = _ADDITIONS[state["add"]]
        return module

    return ModuleType(
        entry.tag, capture, rebuild, check=check, strip=lambda module: None, cls=entry.cls
    )


TYPES = [
    *map(_single, SINGLE),
    *map(_fused, FUSED),
    module_class(
        "torch_ao.stub.QuantWrapper",
        Upstream("torch.ao.quantization.stubs")["QuantWrapper"],
        (),
        transparent=["module"],
        more=lambda wrapper: {"internal": ["quant", "dequant"]},
        strip=lambda wrapper: wrapper.module,
    ),
]
