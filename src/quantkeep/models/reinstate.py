"""The last step of a restore: plain attributes come back, and the skeleton's code is checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantkeep.adapters import diffusers_switches as switches, transformers_switches
from quantkeep.adapters.libraries import own_class
from quantkeep.container.manifest import ModuleRecord, Place, Value, named_values, places
from quantkeep.errors import ModelMismatchError, listing, warn
from quantkeep.models import attributes, code
from quantkeep.models.attachments import unwrap
from quantkeep.models.choices import Choices, is_size
from quantkeep.models.library_state import describe
from quantkeep.models.parallel import in_process_group, is_sharded
from quantkeep.models.restore import Placement
from quantkeep.tensors.loader import TensorLoader


@dataclass(frozen=True)
class Reinstatement:
    records: list[ModuleRecord]
    loader: TensorLoader
    placement: Placement
    choices: Choices
    portable: bool
    """Whether the model is the float one, without what libraries had wrapped it in."""
    strict: bool

    def prepare(self, skeleton: nn.Module) -> None:
        """Give the skeleton the layers that the saved model had gained by a switch."""
        for place in self._places():
            with self.loader.blame(describe(place.path)):
                fused = named_values(place.record.attributes).get(switches.FUSED) is True
                if not (fused or switches.UNFUSED in place.record.code):
                    continue
                if (module := _find(skeleton, place.float_path, place.record)) is not None:
                    (switches.fuse_projections if fused else switches.remember_processors)(module)

    def finish(self, model: nn.Module, fits: bool) -> None:
        """``fits`` is False if parts of the skeleton were kept, whose sizes must stay true."""
        setter = _Setter(self, fits, is_sharded(model), {}, {})
        problems: list[str] = []
        for place in self._places():
            path = place.float_path if self.portable else place.path
            if (module := _find(model, path, None if fits else place.record)) is not None:
                with self.loader.blame(describe(place.path)):
                    needed = self._switch_on(module, place.record.code)
                    found = [*setter.set_all(module, place)]
                    if needed:
                        found += code.missing_code(module, needed)
                problems += [f"{describe(place.path)} {problem}" for problem in found]
        if setter.checkpointed:
            with self.loader.blame("gradient checkpointing"):
                switches.enable_checkpointing(model, setter.checkpointed)
                transformers_switches.reinstate(model, setter.checkpointed)
        if problems:
            self._report(problems)

    def _switch_on(self, module: nn.Module, saved: code.Code) -> code.Code:
        """Supply the code that is diffusers' own, and return all that the module must have."""
        for name in saved.get(switches.PROCESSOR, [])[:1]:
            switches.set_processor(module, name)
        hooks = saved.get(switches.HOOKS, [])
        if hooks and self.portable:  # Its weights cast themselves.
            return saved | {switches.HOOKS: [x for x in hooks if not switches.is_casting(x)]}
        switches.add_casting(module, hooks)
        return saved

    def _places(self) -> Iterator[Place]:
        seen: set[int] = set()
        for place in places(self.records):
            record = place.record
            if (record.attributes or record.rank_attributes or record.code) and (
                place.position not in seen
            ):
                seen.add(place.position)
                yield place

    def _report(self, problems: list[str]) -> None:
        message = (
            f"{self.loader.checkpoint.path} was saved with code that a checkpoint cannot hold, "
            f"and this model does not have it: {listing(problems, 5)}."
        )
        if self.strict:
            raise ModelMismatchError(
                f"{message} Pass a model that has the same code, or strict=False to load without."
            )
        warn(f"{message} Its outputs may differ.")


@dataclass(frozen=True)
class _Setter:
    job: Reinstatement
    fits: bool
    sharded: bool
    shared: dict[int, tuple[Any, Any]]
    """By id, each of the skeleton's lists and dicts, with the one that takes its place."""
    checkpointed: dict[int, dict[str, Any]]
    """By a module's id, what it had of gradient checkpointing."""

    def set_all(self, module: nn.Module, place: Place) -> Iterator[str]:
        """Set the saved attributes, and yield what keeps one from being set."""
        own = vars(module)
        for name, stored in _of_this_rank(place.record).items():
            old = own.get(name)
            saved = self.job.loader.value(stored, repr(name), self._device(old, place))
            attributes.check_attribute(type(module), name, saved)
            if name in transformers_switches.ATTRIBUTES:
                self.checkpointed.setdefault(id(module), {})[name] = saved
            elif code.is_code(module, name, old) and not isinstance(old, torch.Tensor):
                if attributes.is_plain(saved):
                    yield f"has code as {name!r} where none was saved"
                else:
                    self._set(module, name, saved)
            elif not (name in own and self._keeps(place, name, old, saved)):
                self._set(module, name, saved)

    def _device(self, old: Any, place: Place) -> torch.device:
        """Moving a module leaves such a tensor where it is, and so does a restore."""
        real = (tensor.device for tensor in attributes.tensors_in(old) if not tensor.is_meta)
        return next(real, None) or self.job.placement(place.float_path)

    def _keeps(self, place: Place, name: str, old: Any, saved: Any) -> bool:
        if any(tensor.is_meta for tensor in attributes.tensors_in(old)):
            return False
        if not self.fits and _sizes(old) != _sizes(saved):
            return True
        return self.job.choices(place.float_path, name) or (self.sharded and is_size(name, old))

    def _set(self, module: nn.Module, name: str, saved: Any) -> None:
        own = vars(module)
        tables = (module._parameters, module._buffers, module._modules)
        if any(name in table for table in tables):
            return
        if not attributes.may_hold_state(type(module), name):
            return
        old = own.get(name)
        try:
            new = attributes.filled(saved, old)
        except LookupError:
            return
        if isinstance(old, list | dict | set):
            # Modules that shared a list go on sharing one, and a config keeps its own.
            if attributes.same(old, new):
                return
            earlier = self.shared.setdefault(id(old), (old, new))[1]
            new = earlier if attributes.same(earlier, new) else new
        own[name] = new


def _sizes(value: Any) -> list[Any]:
    found = (
        leaf for leaf in attributes.leaves(value) if type(leaf) is int or hasattr(leaf, "shape")
    )
    return [getattr(leaf, "shape", leaf) for leaf in found]


def _of_this_rank(record: ModuleRecord) -> dict[str, Value]:
    """A lone process gets the first rank's values. Other numbers of ranks keep their own."""
    first = named_values(record.attributes)
    if not (record.rank_attributes and in_process_group()):
        return first
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    others = [named_values(value) for value in record.rank_attributes]
    if size in (1, len(others) + 1):
        return first | others[rank - 1] if rank else first
    return {name: v for name, v in first.items() if not any(name in own for own in others)}


def _find(model: nn.Module, path: str, like: ModuleRecord | None) -> nn.Module | None:
    module = unwrap(model)
    for name in path.split(".") if path else ():
        if (child := module._modules.get(name)) is None:
            return None
        module = unwrap(child)
    return module if like is None or own_class(type(module)).__name__ == like.class_name else None
