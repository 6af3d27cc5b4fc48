"""What data and tensor parallelism have done to a model."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import torch
from torch import nn

from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import join
from quantkeep.container.reader import Checkpoint
from quantkeep.models.attachments import all_tensors
from quantkeep.models.walk import walk
from quantkeep.tensors.pieces import is_distributed


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def for_this_rank(checkpoint: Checkpoint) -> Checkpoint:
    """On as many ranks as saved it, each has its own values. Any other reader gets the first's."""
    manifest, group = checkpoint.manifest, torch.distributed
    if not (in_process_group() and group.get_world_size() == len(manifest.ranks)):
        return checkpoint
    own, extra, state = manifest.ranks[group.get_rank()], manifest.extra, manifest.state
    match extra:
        case {"dict": list(common)}:
            extra = {"dict": common + own.extra}  # The later of two equal keys wins.
    if state:
        state = msgspec.structs.replace(state, values=state.values | own.state)
    return replace(checkpoint, manifest=msgspec.structs.replace(manifest, extra=extra, state=state))


def spans_ranks(*sources: object) -> bool:
    """Whether any of these is replicated by DDP, or has a tensor that ranks share out."""
    return in_process_group() and any(map(_spans, sources))


def _spans(item: object, depth: int = MAX_NESTING) -> bool:
    if isinstance(item, nn.Module):
        several = torch.distributed.get_world_size() > 1
        return any(
            (isinstance(module, nn.parallel.DistributedDataParallel) and several)
            or _is_fsdp(module)
            or any(map(is_distributed, all_tensors(module).values()))
            for module in item.modules()
        )
    if depth and isinstance(item, Mapping | list | tuple):
        inside = item.values() if isinstance(item, Mapping) else item
        return any(_spans(value, depth - 1) for value in inside)
    return is_distributed(item)


def is_sharded(model: nn.Module) -> bool:
    return in_process_group() and (
        any(map(_is_fsdp, model.modules())) or bool(sharded_slots(model))
    )


def sharded_slots(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        join(path, name): tensor
        for path, module in walk(model)
        for name, tensor in all_tensors(module).items()
        if is_distributed(tensor)
    }


def sharded_holders(model: nn.Module) -> dict[tuple[int, int], str]:
    """FSDP2 keeps track of each parameter together with the module that holds it."""
    return {
        (id(module), id(tensor)): repr(join(path, name))
        for path, module in walk(model)
        for name, tensor in all_tensors(module).items()
        if is_distributed(tensor)
    }


def _is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 may still hold whole parameters."""
    for module in model.modules():
        if _is_fsdp(module):
            module.reshard()  # type: ignore[operator]


def broadcasts_buffers(model: object) -> bool:
    """Whether the next training step gives every rank the first one's buffers anyway."""
    return isinstance(model, nn.Module) and any(
        module.training and module.broadcast_buffers
        for module in model.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel)
    )
