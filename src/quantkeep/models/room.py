"""Keeping a model that is on an accelerator from being there twice while it is loaded into."""

import gc
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from quantkeep.container.manifest import Manifest, model_state
from quantkeep.models.attachments import unwrap
from quantkeep.tensors.storage import leaves

_SMALL_BYTES = 4096


def is_scarce(tensor: torch.Tensor) -> bool:
    """Whether its memory is an accelerator's."""
    return not (tensor.is_cpu or tensor.is_meta)


@contextmanager
def making_room(
    skeleton: nn.Module, only: Manifest | None, forget: Callable[[], None]
) -> Iterator[None]:
    """Let the skeleton's values wait on the host, since a failed load must put them back.

    Its tensors keep their identity, shape and device, over one element each. One that the load does
    not fill, and that is still held by anyone, gets its values back. Whatever else views the old
    memory keeps it.

    Args:
        only: Where a load may leave some weights as they are, what says which it replaces.
        forget: Frees what the block has loaded.
    """
    # A tensor that the load replaces, and that nobody else holds, drops out of this.
    waiting = WeakIdKeyDictionary()
    try:
        _set_aside(_with_twins(skeleton, _movable(skeleton, only)), waiting)
        yield
    except BaseException as error:
        if waiting:  # The device may have no room for the old values beside the new.
            forget()
            _clear_frames(error)
        _bring_back(list(waiting), waiting)
        raise
    if _unfilled(waiting):
        gc.collect()  # A module that was replaced may lie in a cycle.
    _bring_back(_unfilled(waiting), waiting)


class _Aside(NamedTuple):
    values: torch.Tensor
    """On the host, with the same bytes as the storage had."""
    stub: torch.Tensor
    offset: Any
    strides: tuple[int, ...]


def _set_aside(groups: list[list[torch.Tensor]], waiting: WeakIdKeyDictionary) -> None:
    for twins in groups:
        values = twins[0].data.to("cpu", copy=True)
        for tensor in twins:
            stub = tensor.data.new_empty(1).expand(tensor.shape)
            waiting[tensor] = _Aside(values, stub, tensor.storage_offset(), tensor.stride())
            tensor.data = stub


def _bring_back(tensors: list[torch.Tensor], waiting: WeakIdKeyDictionary) -> None:
    storages: dict[int, torch.UntypedStorage] = {}
    for tensor in tensors:
        values, stub, offset, strides = waiting[tensor]
        if id(values) not in storages:
            storages[id(values)] = values.to(stub.device).untyped_storage()
        tensor.data = stub.new_empty(0).set_(storages[id(values)], offset, stub.shape, strides)


def _unfilled(waiting: WeakIdKeyDictionary) -> list[torch.Tensor]:
    return [x for x, aside in waiting.items() if x.data.data_ptr() == aside.stub.data_ptr()]


def _leaves(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield from ((key, leaf) for leaf in leaves(tensor))


def _movable(skeleton: nn.Module, only: Manifest | None) -> list[torch.Tensor]:
    """Those with a storage to themselves, so that putting them back undoes no sharing."""
    skeleton = unwrap(skeleton)
    found = {id(leaf): (key, leaf) for key, leaf in _leaves(skeleton) if is_scarce(leaf)}
    plain = [
        (key, leaf)
        for key, leaf in found.values()
        if type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if leaf.layout is torch.strided and not (leaf.is_quantized or nn.parameter.is_lazy(leaf))
    ]
    if not plain:
        return []
    users = Counter(leaf.untyped_storage().data_ptr() for _, leaf in plain)
    unsaved = {
        id(module._buffers.get(name))
        for module in skeleton.modules()
        for name in module._non_persistent_buffers_set
    }
    keys = None if only is None else {*(only.state or model_state(only)).keys, *only.layers}
    return [
        leaf
        for key, leaf in plain
        if id(leaf) not in unsaved and (keys is None or key in keys)
        if _SMALL_BYTES <= leaf.nbytes == leaf.untyped_storage().nbytes()
        if users[leaf.untyped_storage().data_ptr()] == 1
    ]


def _with_twins(skeleton: nn.Module, tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """A view's base holds its memory too, and so does bitsandbytes' second name for int8 codes."""
    groups = {tensor.untyped_storage().data_ptr(): {id(tensor): tensor} for tensor in tensors}
    holders = [*tensors, *(x for module in skeleton.modules() for x in vars(module).values())]
    held = (x for holder in holders for x in getattr(holder, "__dict__", {}).values())
    for item in chain((tensor._base for tensor in tensors), held) if tensors else ():
        if type(item) is torch.Tensor and item.layout is torch.strided:
            groups.get(item.untyped_storage().data_ptr(), {})[id(item)] = item
    return [list(twins.values()) for twins in groups.values()]


def _clear_frames(error: BaseException | None) -> None:
    """A traceback holds its functions' variables, and with them the tensors that were loaded."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
