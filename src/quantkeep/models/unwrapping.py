"""Replacing PEFT's wrappers with what they wrap, and collecting what is then to be merged."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import nn

from quantkeep.adapters.peft import HOST
from quantkeep.adapters.peft_merging import open_wrapper
from quantkeep.container.manifest import join
from quantkeep.errors import UnsupportedError
from quantkeep.models import attachments
from quantkeep.models.code import patched_nodes
from quantkeep.models.library_state import describe
from quantkeep.models.walk import Node, children, walk
from quantkeep.tensors.layer import Layer


@dataclass(frozen=True, eq=False)
class Target:
    """One tensor of a base layer, with what is to be merged into it."""

    path: str
    module: nn.Module
    name: str
    updates: tuple[Layer, ...] = ()
    growth: int | None = None
    """As in ``Rewrite``."""

    @property
    def key(self) -> str:
        return join(self.path, self.name)


@dataclass
class Unwrapping:
    targets: dict[tuple[int, str], Target] = field(default_factory=dict)
    active: dict[str, None] = field(default_factory=dict)
    adapters: dict[str, None] = field(default_factory=dict)
    hosts: list[nn.Module] = field(default_factory=list)
    """The models that held the adapters' configs."""
    _done: dict[int, nn.Module] = field(default_factory=dict)

    def visit(self, outer: nn.Module, path: str) -> nn.Module:
        """Return what takes a module's place. ``path`` is the one that it will have."""
        module = attachments.unwrap(outer)
        if id(module) not in self._done:
            self._done[id(module)] = self._visit(module, path)
        return attachments.rewrap(outer, self._done[id(module)])

    def _visit(self, module: nn.Module, path: str) -> nn.Module:
        with naming(path):
            opened = open_wrapper(module)
            if opened and patched_nodes([Node(path, path, module, {}, False)]):
                raise UnsupportedError(
                    "its forward is patched, and the patch would go with PEFT's wrapper. Remove "
                    "it, and patch the merged layer"
                )
        if opened is None:
            if "peft_config" in vars(module):
                self.hosts.append(module)
            for name in HOST:  # With these, save_pretrained would write only an empty adapter.
                vars(module).pop(name, None)
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = self.visit(child, join(path, name))
            return module
        inner = self.visit(opened.inner, path)
        base = attachments.unwrap(inner)
        attachments.copy_user_hooks(module, base)
        self.active |= dict.fromkeys(opened.active)
        self.adapters |= dict.fromkeys(opened.adapters)
        for name, updates in opened.updates.items():
            target = self.targets.get((id(base), name), Target(path, base, name))
            self.targets[id(base), name] = replace(target, updates=(*target.updates, *updates))
        return inner


def require_unshared(model: nn.Module) -> None:
    """PEFT wraps a layer in only one of its places, and a merge would change it in all."""
    holders, adapted = defaultdict[int, set[int]](set), dict[int, str]()
    for path, module in walk(model):
        for name, child in children(module).items():
            holders[id(child)].add(id(module))
            if name == "base_layer":
                adapted[id(child)] = path
    for key, path in adapted.items():
        if len(holders[key]) > 1:
            with naming(path):
                raise UnsupportedError(
                    "the layer under its adapter also runs elsewhere, without that adapter. Give "
                    "each place a copy of the layer"
                )


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        cause = str(error).removesuffix(".")
        raise UnsupportedError(f"Cannot merge into {describe(path)}: {cause}.") from error
