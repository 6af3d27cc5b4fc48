"""Turning a skeleton into the saved model: check the records, then rebuild from the root.

Each saved module has one of three origins. An adapter *rebuilds* it. It is a standard torch module
that a library *added*, and is built from its settings. Or the skeleton's module is *kept*, and gets
the saved tensors. Whatever does not fit is noted, and the walk goes on, so that one error can name
it all and ``strict=False`` can load the rest.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from quantkeep.adapters.constructors import complete
from quantkeep.adapters.libraries import class_libraries, own_class
from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import LayerRecord, ModuleRecord, Place, join, places
from quantkeep.errors import (
    LibraryError,
    ModelMismatchError,
    UnsupportedError,
    UntrustedError,
    listing,
    warn,
)
from quantkeep.models import attachments, patches
from quantkeep.models.attachments import unwrap
from quantkeep.models.attributes import carry_unsaved
from quantkeep.models.library_state import describe
from quantkeep.models.mismatches import (
    child_problems,
    dataless_tensors,
    option_problems,
    shape_problems,
    structure_problems,
)
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.models.torch_modules import (
    STANDARD,
    build_standard,
    check_settings,
    differing_settings,
)
from quantkeep.tensors.loader import TensorLoader

Placement = Callable[[str], torch.device]
"""Gives the device for a module, by its path in the float model."""


class Steps(Protocol):
    """What goes before and after the modules are restored, and is undone with them."""

    def prepare(self, skeleton: nn.Module) -> None: ...
    def finish(self, model: nn.Module, fits: bool) -> None: ...


def restore(
    skeleton: nn.Module,
    records: list[ModuleRecord],
    loader: TensorLoader,
    registry: Registry,
    placement: Placement,
    strict: bool,
    steps: Steps,
) -> nn.Module:
    """Return the restored model. If this raises, the skeleton is as it was."""
    job = _Restore(records, loader, registry, placement, strict)
    where = loader.checkpoint.path
    with rolled_back_on_error(skeleton):
        parallel = _parallel_parameters(skeleton)
        steps.prepare(skeleton)
        job.hooks = {id(module): _detached_hook(module) for module in skeleton.modules()}
        model = job.visit(Place("", "", 0, records[0]), skeleton, parent_is_new=False)
        if job.problems:
            message = f"{where} does not fit this model: {listing(job.problems, 5)}."
            if strict or model is None:
                raise ModelMismatchError(
                    f"{message} Pass the float architecture that was saved, or strict=False to "
                    "load what fits."
                )
            warn(message)
        if model is not None:
            _redirect_references(model, job.successors)
            steps.finish(model, fits=not job.problems)
        if model is None or (dataless := _dataless(model, placement)):
            raise ModelMismatchError(
                f"{where} has no data for the meta tensors {listing(dataless)}. Build the model "
                "on a real device, or register them as buffers and save again."
            )
        if parallel != _parallel_parameters(model):
            raise UnsupportedError(
                f"Loading {where} replaces parameters that DistributedDataParallel keeps track "
                "of. Load first, and wrap the result."
            )
        for tag in dict.fromkeys(tag for record in records for tag in record.adapters):
            if link := registry.module_type(tag).link:
                with loader.blame(f"the state of {tag}"):
                    link(model)
        for place, module, drift in job.drifted:
            if lacking := complete(module):
                raise LibraryError(
                    f"{where} lacks {listing(map(repr, lacking))}, which {describe(place.path)} "
                    f"({type(module).__name__}) now needs. {drift}"
                )
        for module, hook in job.reattach:
            attachments.attach_accelerate(module, hook)
    return model


class _Restore:
    def __init__(
        self,
        records: list[ModuleRecord],
        loader: TensorLoader,
        registry: Registry,
        placement: Placement,
        strict: bool,
    ) -> None:
        self.records, self.loader, self.registry = records, loader, registry
        self.placement, self.strict = placement, strict
        self.problems: list[str] = []
        self.successors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id, each of the skeleton's tensors with the one that took its place."""
        self.hooks: dict[int, Any] = {}
        """Accelerate's, by their module's id. They are off until the last tensor is in."""
        self.reattach: list[tuple[nn.Module, Any]] = []
        self.drifted: list[tuple[Place, nn.Module, str]] = []
        """The modules rebuilt under another version of their library, with words for that."""
        self._restored: dict[int, nn.Module] = {}
        """By position, so that a module which was shared is shared again."""
        self._used: set[int] = set()
        """The ids of the skeleton's modules and parameters that hold saved state by now."""
        self._parameters: dict[int, torch.Tensor] = {}
        self._layers: dict[str, dict[str, LayerRecord]] = {}
        for key, layer in loader.checkpoint.manifest.layers.items():
            path, _, name = key.rpartition(".")
            self._layers.setdefault(path, {})[name] = layer
        # Fusing leaves an Identity where a module was, and can give a convolution a bias.
        self._fused = any(
            tag.startswith(("torch_ao.", "fx.")) for r in records for tag in r.adapters
        )
        self._states: dict[int, dict[str, Any]] = {}
        self._settings: dict[int, dict[str, Any] | None] = {}
        for place in places(records):
            if place.position not in self._states:
                self._audit(place)

    def _audit(self, place: Place) -> None:
        record, what = place.record, describe(place.path)
        device = self.placement(place.float_path)
        states = {tag: self.loader.value(v, what, device) for tag, v in record.adapters.items()}
        settings = self.loader.value(record.settings, what)
        with self.loader.blame(what):
            for name in [*record.parameters, *record.buffers, *record.children]:
                if not name or "." in name:
                    raise UntrustedError(f"{name!r} cannot name a tensor or a child")
            for tag, state in states.items():
                if check := self.registry.module_type(tag).check:
                    check(state)
            if settings is not None:
                check_settings(record.class_name, settings)
        self._states[place.position], self._settings[place.position] = states, settings

    def _note(self, place: Place, problems: Iterable[str]) -> bool:
        found = [f"{describe(place.path)} {problem}" for problem in problems]
        self.problems += found
        return bool(found)

    def visit(self, place: Place, outer: nn.Module | None, parent_is_new: bool) -> nn.Module | None:
        """Restore one module, given the skeleton's module in its place."""
        old = None if outer is None else unwrap(outer)
        module = self._restored.get(place.position)
        if module is None:
            module = self._restore(place, old, parent_is_new)
            if module is None:
                return outer
            self._restored[place.position] = module
        return module if outer is None else attachments.rewrap(outer, module)

    def _restore(
        self, place: Place, old: nn.Module | None, parent_is_new: bool
    ) -> nn.Module | None:
        """Return ``None``, after noting why, where the skeleton's module must stay as it is."""
        record, what = place.record, describe(place.path)
        device = self.placement(place.float_path)
        tensors = {
            key: self.loader.tensor(name, device)
            for key, name in (record.parameters | record.buffers).items()
            if name is not None
        }
        if old is None and not parent_is_new:
            self._note_missing(place)
            return None
        wraps = _wraps(record, old)
        replaced = None if wraps else old
        previous = {} if replaced is None else attachments.all_tensors(replaced)
        if replaced is not None and not self._shapes_fit(place, replaced, tensors):
            return None
        patch = patches.lift(replaced) if replaced is not None and record.adapters else None
        with self.loader.blame(what):
            module = self._module(place, old, parent_is_new)
        if module is None:
            if patch:
                vars(replaced).update(patch.attributes)
            return None
        self._install(module, record, tensors, previous, kept=module is old)
        self.successors |= {id(t): (t, tensors[k]) for k, t in previous.items() if k in tensors}
        self._children(place, module, old, wraps)
        with self.loader.blame(what):
            self._finish(place, module, device)
        if replaced is not None:
            self._hand_over(replaced, module)
            patches.put_back(patch, module, place.path)
        return module

    def _note_missing(self, place: Place) -> None:
        self._note(place, [f"({place.record.class_name}) is missing"])

    def _shapes_fit(self, place: Place, old: nn.Module, tensors: dict[str, torch.Tensor]) -> bool:
        if self._note(place, shape_problems(old, tensors, self._layers.get(place.float_path, {}))):
            return False
        if not self._fused:
            self._note(place, option_problems(old, place.record))
        return True

    def _hand_over(self, old: nn.Module, new: nn.Module) -> None:
        """What the user and accelerate attached to a module goes to the one in its place."""
        if old is not new:
            attachments.copy_user_hooks(old, new)
            carry_unsaved(old, new)
        if (hook := self.hooks.pop(id(old), None)) is not None:
            self.reattach.append((new, hook))

    def _module(self, place: Place, old: nn.Module | None, parent_is_new: bool) -> nn.Module | None:
        for tag, state in self._states[place.position].items():
            if rebuild := self.registry.module_type(tag).rebuild:
                drift = self.registry.drift(tag)
                module = self._rebuilt(place, old, partial(rebuild, state), bool(drift))
                if module is not None and module is not old and drift:
                    self.drifted.append((place, module, drift))
                return module
        settings = self._settings[place.position]
        if settings is not None and self._was_added(place.record, old, parent_is_new):
            return build_standard(place.record.class_name, settings)
        return self._kept(place, old)

    def _rebuilt(
        self,
        place: Place,
        old: nn.Module | None,
        rebuild: Callable[[Any], nn.Module],
        drifted: bool,
    ) -> nn.Module | None:
        before = set(() if old is None else old._modules)
        try:
            module = rebuild(old)
        except ModelMismatchError as error:
            self._note(place, [str(error)])
            return None
        if module is not old:
            return module
        # The adapter converted the skeleton's module in place.
        newer = self._newer_children(place, module, before) if drifted else []
        self._note(place, child_problems(module, place.record, newer))
        return module if self._take(place, module) else None

    def _newer_children(self, place: Place, module: nn.Module, before: set[str]) -> list[str]:
        """Name those that a newer library adds. If it renamed a calibrated one, there are none."""
        children = place.record.children.items()
        orphans = (at for name, at in children if at is not None and name not in module._modules)
        if any(self.records[at].buffers or self.records[at].parameters for at in orphans):
            return []
        added = ((name, child) for name, child in module._modules.items() if name not in before)
        return [name for name, child in added if class_libraries(type(child))]

    def _was_added(self, record: ModuleRecord, old: nn.Module | None, parent_is_new: bool) -> bool:
        """Such as a LoRA layer's dropout, or the Identity that fusing left for a norm."""
        by_library = parent_is_new or (self._fused and record.class_name == "Identity")
        skeleton_has_it = _has_class(old, record) and id(old) not in self._used
        return by_library and record.class_name in STANDARD and not skeleton_has_it

    def _kept(self, place: Place, old: nn.Module | None) -> nn.Module | None:
        if old is None:
            self._note_missing(place)
        if old is None or not self._take(place, old):
            return None
        record, settings = place.record, self._settings[place.position] or {}
        vars(old).pop("qconfig", None)  # Classes often set one. The saved one comes back, if any.
        if not _has_class(old, record):
            self._note(place, [f"is a {type(old).__name__} where a {record.class_name} was saved"])
        self._note(place, (f"has {setting}" for setting in differing_settings(old, settings)))
        self._note(place, structure_problems(old, record, self._layers.get(place.float_path, {})))
        return old

    def _take(self, place: Place, module: nn.Module) -> bool:
        """A skeleton's module can hold the state of only one saved module."""
        if id(module) in self._used:
            self._note(place, ["is shared with another place, and was saved apart from it"])
            return False
        self._used.add(id(module))
        return True

    def _install(
        self,
        module: nn.Module,
        record: ModuleRecord,
        tensors: dict[str, torch.Tensor],
        previous: dict[str, Any],
        kept: bool,
    ) -> None:
        """Give the module its tensors, in the order in which they were saved."""
        for name in record.parameters:
            if name in tensors:
                tensors[name] = self._parameter(tensors[name], previous.get(name))
        saved = record.parameters | record.buffers
        # An adapter's module has just what was saved. Any other keeps what only it has.
        keeps_rest = kept and not record.adapters
        tables: list[tuple[dict[str, Any], dict[str, str | None]]] = [
            (module._parameters, record.parameters),
            (module._buffers, record.buffers),
        ]
        for table, names in tables:
            rest = {name: t for name, t in table.items() if keeps_rest and name not in saved}
            table.clear()
            table.update({name: tensors.get(name) for name in names} | rest)
        module._non_persistent_buffers_set -= saved.keys()
        module._non_persistent_buffers_set |= set(record.non_persistent)
        for name in saved:
            # A plain tensor or None under the same name would hide the registered one.
            if isinstance(vars(module).get(name, ""), torch.Tensor | None):
                del vars(module)[name]
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        module.training = record.training

    def _parameter(self, new: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
        """Fill the skeleton's own parameter where that can be done, since optimizers hold it."""
        key = id(new)
        if key not in self._parameters:
            self._parameters[key] = new = _as_parameter(new, old)
            if (
                type(new) is type(old) is nn.Parameter
                and id(old) not in self._used
                and (old.shape, old.device) == (new.shape, new.device)
                and old.is_floating_point()
                and new.is_floating_point()
            ):
                self._used.add(id(old))
                old.grad, old.data, old.requires_grad = None, new.data, new.requires_grad
                self._parameters[key] = old
        return self._parameters[key]

    def _children(
        self, place: Place, module: nn.Module, old: nn.Module | None, wraps: bool
    ) -> None:
        record = place.record
        offered = {} if old is None or wraps else dict(old._modules)
        offered |= {name: child for name, child in module._modules.items() if name not in offered}
        restored: dict[str, nn.Module | None] = {}
        for name, position in record.children.items():
            if position is None:
                restored[name] = None if self.strict else offered.get(name)
                continue
            through = name in record.transparent
            float_path = place.float_path if through else join(place.float_path, name)
            below = Place(join(place.path, name), float_path, position, self.records[position])
            outer = old if through and wraps else offered.get(name)
            # A library adds observers and quantizers to a module that stays, but never weights.
            added = outer is None and record.adapters and float_path not in self._layers
            is_new = not through and (module is not old or bool(added and below.record.adapters))
            if (child := self.visit(below, outer, is_new)) is not None:
                restored[name] = child
        rest = {k: v for k, v in module._modules.items() if module is old and k not in restored}
        module._modules.clear()
        module._modules.update(restored | rest)

    def _finish(self, place: Place, module: nn.Module, device: torch.device) -> None:
        if self.problems and self.strict:
            return  # The load fails anyway, and an adapter would only trip over what is missing.
        if place.record.custom_state is not None:
            entries = self.loader.value(place.record.custom_state, describe(place.path), device)
            errors: list[str] = []
            module._load_from_state_dict(entries, "", {}, False, [], [], errors)
            self._note(place, errors)
        for hook in attachments.user_hooks(module, "_load_state_dict_post_hooks"):
            hook(module, nn.modules.module._IncompatibleKeys([], []))
        for tag, state in self._states[place.position].items():
            if finish := self.registry.module_type(tag).finish:
                finish(state, module)


def _as_parameter(tensor: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    """A state dict holds bare tensors, so the skeleton says whether they train."""
    if isinstance(tensor, nn.Parameter) or not isinstance(old, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, old.requires_grad and type(tensor) is torch.Tensor)


def _wraps(record: ModuleRecord, old: nn.Module | None) -> bool:
    """Whether the saved module takes the skeleton's as a child, as a LoRA layer takes its base.

    It does not if the skeleton has been wrapped in the same way already.
    """
    is_wrapped = (
        old is not None
        and class_libraries(type(old))
        and all(name in old._modules for name in record.transparent)
    )
    return bool(record.transparent) and not is_wrapped


def _has_class(module: nn.Module | None, record: ModuleRecord) -> bool:
    """A lazy module changes its class on its first forward."""
    name = own_class(type(module)).__name__
    return module is not None and name.removeprefix("Lazy") == record.class_name.removeprefix(
        "Lazy"
    )


def _detached_hook(module: nn.Module) -> Any:
    if attachments.offloading_hooks(module):
        raise UnsupportedError(
            "This model is offloaded, so its hooks would put their own weights over the loaded "
            "ones. Load into a model on the meta device, with a device_map."
        )
    return attachments.detach_hooks(module)


def _redirect_references(
    model: nn.Module, successors: dict[int, tuple[torch.Tensor, torch.Tensor]]
) -> None:
    """A class may also keep its tensors in plain attributes, lists and dicts."""

    def successor(item: Any) -> Any:
        return successors[id(item)][1] if id(item) in successors else item

    for module in model.modules():
        for name, value in attachments.own_attributes(module).items():
            if type(value) is dict and any(id(item) in successors for item in value.values()):
                value.update({key: successor(item) for key, item in value.items()})
            elif type(value) in (list, tuple) and any(id(item) in successors for item in value):
                vars(module)[name] = type(value)(map(successor, value))
            elif id(value) in successors:
                vars(module)[name] = successor(value)


def _parallel_parameters(model: nn.Module) -> set[int]:
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel)
        for parameter in module.parameters()
        if parameter.requires_grad
    }


def _dataless(model: nn.Module, placement: Placement) -> list[str]:
    return [
        repr(join(path, name))
        for path, module in model.named_modules()
        for name in dataless_tensors(module)
        if placement(path).type != "meta"
    ]
