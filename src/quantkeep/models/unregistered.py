"""Recording what modules hold beside their parameters, buffers and children."""

from dataclasses import dataclass, field

import torch

from quantkeep.adapters.mentions import mentioned_by
from quantkeep.container.manifest import Inline, ModuleRecord, join, named_values
from quantkeep.models.attachments import all_tensors
from quantkeep.models.attributes import Surroundings, plain_attributes
from quantkeep.models.choices import is_size
from quantkeep.models.code import code_of
from quantkeep.models.config import library_of_model
from quantkeep.models.walk import Node, unclaimed
from quantkeep.tensors.memory import dtype_name, pieces
from quantkeep.tensors.saver import PLAIN, TensorSaver
from quantkeep.tensors.types import Types
from quantkeep.tensors.values import encode_value

_HIDDEN_BYTES = 8 << 20
"""With Base64, this keeps a header well under the hub's limit."""


def add_unregistered(
    nodes: list[Node], records: list[ModuleRecord], saver: TensorSaver, opens_elsewhere: bool
) -> None:
    """Give each record its module's plain attributes, and the names of its code."""
    classes = {type(node.module) for node in nodes}
    tensors = [tensor for node in nodes for tensor in all_tensors(node.module).values()]
    around = Surroundings(frozenset().union(*map(mentioned_by, classes)), set(map(id, tensors)))
    hides = opens_elsewhere and library_of_model(nodes[0].module) is not None
    sink = _Sink(saver, saver.types, _HIDDEN_BYTES if hides else 0)
    if hides:
        sink.storages.update(_storage(tensor) for tensor in tensors if type(tensor) in PLAIN)
    for node, record in zip(nodes, records, strict=True):
        attributes = unclaimed(node)
        for name in named_values(record.settings):
            attributes.pop(name, None)
        record.code = code_of(node.module, attributes, around.mentioned)
        if not attributes:
            continue
        items = [
            half
            for name, value in plain_attributes(node.module, attributes, around).items()
            if not (saver.pieces and is_size(name, value))
            for half in (name, encode_value(value, join(node.path, name), sink))
        ]
        record.attributes = {"dict": items} if items else None


@dataclass
class _Sink:
    """Keeps tensors in the manifest while there is room, where no loader takes them for weights."""

    saver: TensorSaver
    types: Types
    room: int
    storages: set[int] = field(default_factory=set)
    """The memory that other tensors use. A window on it must stay one."""
    added: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict)

    def add(self, tensor: torch.Tensor, name: str, depth: int = 0) -> str:
        if id(tensor) not in self.added:
            value = tensor if tensor.grad_fn is None else tensor.detach()
            self.added[id(tensor)] = self._add(value, name), tensor
        return self.added[id(tensor)][0]

    def _add(self, tensor: torch.Tensor, name: str) -> str:
        fits = 0 < tensor.nbytes <= self.room and tensor.is_contiguous()
        if not fits or _storage(tensor) in self.storages:
            return self.saver.add_unlisted(tensor, name)
        self.room -= tensor.nbytes
        name = self.saver.unique(name)
        self.saver.records[name] = Inline(
            dtype_name(tensor.dtype),
            tuple(tensor.shape),
            b"".join(pieces(tensor)),
            parameter=isinstance(tensor, torch.nn.Parameter),
            requires_grad=tensor.requires_grad,
        )
        return name


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
