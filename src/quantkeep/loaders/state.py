"""Reading a state dict, or a checkpoint's ``extra``."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import model_state
from quantkeep.container.reader import Checkpoint
from quantkeep.container.references import Dependencies
from quantkeep.models.placement import Device, as_device
from quantkeep.progress import Progress
from quantkeep.tensors.loader import CPU, TensorLoader, read_ahead
from quantkeep.tensors.types import Trusted

Provided = Mapping[str, Tensor]
"""By name, the sharded tensors that stand for saved ones. They are filled in another step."""
NONE_PROVIDED: Provided = MappingProxyType({})


def decode_state(
    checkpoint: Checkpoint,
    device: Device | None,
    verify: bool,
    trusted: Iterable[Trusted],
    progress: Progress,
    provided: Provided = NONE_PROVIDED,
) -> dict[str, Any]:
    target = CPU if device is None else as_device(device)
    state = checkpoint.manifest.state or model_state(checkpoint.manifest)
    needs = Dependencies(checkpoint, provided).add_values([*state.values.values(), state.metadata])
    needs.add_tensors(key for key in state.keys if key not in state.values)
    loader = _loader(needs, trusted, verify, progress, target)
    loader.provide(provided)
    loaded = {
        key: loader.value(state.values[key], repr(key), target)
        if key in state.values
        else loader.tensor(key, target)
        for key in state.keys
    }
    if checkpoint.manifest.modules:
        # As Module.state_dict does. Wrapper subclasses need not support detach, so they stay.
        return {k: v.detach() if type(v) is nn.Parameter else v for k, v in loaded.items()}
    if state.metadata is None:
        return loaded
    ordered = OrderedDict(loaded)
    ordered._metadata = loader.value(state.metadata, "_metadata")  # type: ignore[attr-defined]
    return ordered


def decode_extra(
    checkpoint: Checkpoint,
    trusted: Iterable[Trusted],
    progress: Progress,
    provided: Provided = NONE_PROVIDED,
) -> dict[str, Any]:
    extra = checkpoint.manifest.extra
    needs = Dependencies(checkpoint, provided).add_values([extra])
    loader = _loader(needs, trusted, True, progress, CPU, for_model=True)
    loader.provide(provided)
    found = {} if extra is None else loader.value(extra, "extra")
    if not isinstance(found, dict):
        raise checkpoint.corrupt("its extra is not a dict")
    return found


def _loader(
    needs: Dependencies,
    trusted: Iterable[Trusted],
    verify: bool,
    progress: Progress,
    target: torch.device,
    for_model: bool = False,
) -> TensorLoader:
    registry = audited(needs, trusted)
    ready = read_ahead(needs.checkpoint, needs.keys, verify, progress, keep=target == CPU)
    drift = registry.drift()
    return TensorLoader(needs.checkpoint, registry, for_model=for_model, drift=drift, ready=ready)


def audited(
    needs: Dependencies, trusted: Iterable[Trusted], module_tags: Collection[str] = ()
) -> Registry:
    registry = Registry(trusted, needs.checkpoint.manifest.libraries)
    registry.audit(needs.checkpoint.path, needs.tensor_tags, needs.object_tags, module_tags)
    return registry
