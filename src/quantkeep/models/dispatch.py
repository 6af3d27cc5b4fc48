"""Spreading a restored model over devices, with offloaded layers served from its own files.

Accelerate cannot write most quantized tensors to its own store, and the checkpoint is one already.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import infer_auto_device_map
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import check_device_map, find_device, get_balanced_memory, send_to_device
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.checksums import Watch
from quantkeep.container.layers import layer_reports
from quantkeep.container.manifest import ModuleRecord, Place, View, join, places
from quantkeep.container.reader import Checkpoint
from quantkeep.container.references import Dependencies
from quantkeep.errors import UsageError, listing
from quantkeep.models.attachments import attach_accelerate, detach_hooks, unwrap
from quantkeep.models.mapped import MappedWatch
from quantkeep.models.placement import Device, as_device, lookup, nearest
from quantkeep.models.restore import Placement
from quantkeep.models.walk import children
from quantkeep.tensors.loader import CPU, TensorLoader

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_META = torch.device("meta")


@dataclass(frozen=True)
class DevicePlan:
    device_map: dict[str, Any]
    main: torch.device
    """Where offloaded modules run."""

    def is_offloaded(self, path: str) -> bool:
        place = lookup(self.device_map, path, "cpu")
        return place == "disk" or (self.main != CPU and str(place) == "cpu")

    def with_disk_mapped(self, checkpoint: Checkpoint) -> Checkpoint:
        """Map the weights that only modules on the disk use, so that the restore reads none."""
        manifest = checkpoint.manifest
        uses = [
            (place.float_path, name, local in place.record.parameters)
            for place in ([] if manifest.state else places(manifest.modules))
            for local, name in (place.record.parameters | place.record.buffers).items()
        ]
        for key, value in manifest.state.entries().items() if manifest.state else ():
            match value:
                case {"tensor": str(name)}:
                    uses.append((key, name, True))
        names: dict[bool, list[str | None]] = {True: [], False: []}
        for path, used, is_weight in uses:
            names[is_weight and lookup(self.device_map, path, "cpu") == "disk"].append(used)
        on_disk, resident = (
            Dependencies(checkpoint).add_tensors(names[k]).keys for k in (True, False)
        )
        return checkpoint if checkpoint.mapped else checkpoint.mapping(on_disk - resident)

    @property
    def placement(self) -> Placement:
        return nearest(
            {k: CPU if v == "disk" else as_device(v) for k, v in self.device_map.items()}
        )


def plan_devices(
    skeleton: nn.Module,
    checkpoint: Checkpoint,
    device_map: Device | Mapping[str, Device],
    max_memory: Mapping[Any, Any] | None,
) -> DevicePlan:
    skeleton = unwrap(skeleton)
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        chosen = _infer(skeleton, checkpoint, device_map, max_memory and dict(max_memory))
    else:
        chosen = dict(device_map) if isinstance(device_map, Mapping) else {"": device_map}
        paths = {path for path, _ in skeleton.named_modules(remove_duplicate=False)}
        if unknown := chosen.keys() - paths:
            raise UsageError(
                f"device_map names {listing(map(repr, unknown))}, which are no modules."
            )
        try:
            check_device_map(skeleton, chosen)
        except ValueError as error:
            raise UsageError(str(error)) from None
    devices = [as_device(place) for place in chosen.values() if place != "disk"]
    return DevicePlan(chosen, next((device for device in devices if device != CPU), CPU))


class _Unsplit(nn.Module):
    pass


def _infer(
    skeleton: nn.Module, checkpoint: Checkpoint, strategy: str, max_memory: Any
) -> dict[str, Any]:
    """Accelerate sizes a packed tensor by its logical shape, so show it the true bytes instead."""
    unsplit = {n for m in skeleton.modules() for n in getattr(m, "_no_split_modules", None) or ()}
    twins: dict[str, nn.Module] = {}
    for path, module in skeleton.named_modules(remove_duplicate=False):
        twins[path] = _Unsplit() if type(module).__name__ in unsplit else nn.Module()
        if path:
            parent, _, name = path.rpartition(".")
            twins[parent]._modules[name] = twins[path]
    weights: dict[str, nn.Parameter] = {}
    for at, layer in enumerate(layer_reports(checkpoint)):
        size = nn.Parameter(torch.empty(layer.nbytes, dtype=torch.uint8, device=_META), False)
        weights[layer.name] = weights.get(layer.tied_to or "", size)
        lookup(twins, layer.name, twins[""])._parameters[f"weight {at}"] = weights[layer.name]
    options: dict[str, Any] = {"no_split_module_classes": [_Unsplit.__name__]}
    if strategy != "sequential":
        low_zero = strategy == "balanced_low_0"
        max_memory = get_balanced_memory(twins[""], max_memory, low_zero=low_zero, **options)
    inferred = infer_auto_device_map(twins[""], max_memory, **options)
    return {key if key in twins else key.rpartition(".")[0]: at for key, at in inferred.items()}


class FileWeights(Mapping[str, torch.Tensor]):
    """One module's offloaded tensors, built anew from the checkpoint's files when asked for."""

    def __init__(self, files: Checkpoint, registry: Registry, names: dict[str, str]) -> None:
        self._owned, self._mapped = files.mapping(()), files
        self._registry, self._names = registry, names
        self._watch = Watch(files, Dependencies(files).add_tensors(names.values()).keys)

    def on(self, device: torch.device, local: str) -> torch.Tensor:
        """A copy, for a forward."""
        loader = TensorLoader(self._owned, self._registry, for_model=True)
        return loader.tensor(self._names[local], device)

    def __getitem__(self, local: str) -> torch.Tensor:
        """A view, for a save, which takes all its weights apart before it reads the first."""
        self._watch.require_unchanged()
        return TensorLoader(self._mapped, self._registry, for_model=True).tensor(self._names[local])

    def release(self) -> None:
        """Readers of views call this after each piece."""
        self._mapped.release()
        self._watch.require_unchanged()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __deepcopy__(self, memo: object) -> "FileWeights":
        return self


class FileHook(AlignDevicesHook):  # type: ignore[misc]
    """Swaps whole tensors in and out. Accelerate's own way would recast or requantize them."""

    def __init__(self, weights: FileWeights, placeholders: dict[str, Any], **options: Any) -> None:
        super().__init__(offload=True, weights_map=weights, place_submodules=True, **options)
        self._placeholders = placeholders
        self._loaded: list[str] = []

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module

    def _load(self, module: nn.Module, device: torch.device) -> None:
        for key, placeholder in self._placeholders.items():
            table, local = _slot(module, key)
            if local in table and table[local] is placeholder:
                tensor = self.weights_map.on(device, key)
                if type(tensor) is nn.Parameter:  # Follow what was done to the placeholder.
                    tensor = nn.Parameter(tensor.to(placeholder.dtype), placeholder.requires_grad)
                table[local] = tensor
                self._loaded.append(key)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        device = self.execution_device
        self.input_device = find_device([args, kwargs]) if self.io_same_device else None
        self._load(module, torch.device(device))
        return send_to_device(args, device), send_to_device(
            kwargs, device, skip_keys=self.skip_keys
        )

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        while self._loaded:
            table, local = _slot(module, key := self._loaded.pop())
            table[local] = self._placeholders[key]
        if self.input_device is None:
            return output
        return send_to_device(output, self.input_device, skip_keys=self.skip_keys)

    def detach_hook(self, module: nn.Module) -> nn.Module:
        """The weights come back for good."""
        self._load(module, CPU)
        self._placeholders, self._loaded, self.offload = {}, [], False
        return module


def dispatch(
    model: nn.Module,
    records: list[ModuleRecord],
    plan: DevicePlan,
    files: Checkpoint,
    registry: Registry,
) -> None:
    """Offload what the plan says, and add hooks that move inputs to each module's device."""
    model = unwrap(model)
    vars(model)["hf_device_map"] = plan.device_map
    if len(set(map(str, plan.device_map.values()))) == 1 and not plan.is_offloaded(""):
        return
    units = _units(model, records, files, registry)
    # A tensor stays mapped where it shares memory with one that is not offloaded.
    views = {name: r.base for name, r in files.manifest.tensors.items() if isinstance(r, View)}
    kept = {*views, *views.values()}
    for unit in units:
        if not (unit.offloads and plan.is_offloaded(unit.place.float_path)):
            kept.update(unit.parameters.values())

    _watch_mapped(model, units, kept, files, plan)
    # Releasing these mappings takes nothing from the tensors that the model keeps.
    files = files.mapping()
    meta = TensorLoader(files, registry)
    skip_keys = getattr(model, "_skip_keys_device_placement", None)
    homes = {
        name: plan.placement(unit.place.float_path)
        for unit in reversed(units)
        for name in unit.parameters.values()
        if not plan.is_offloaded(unit.place.float_path)
    }
    mover = _Mover(files.mapping(()), registry)
    for unit in {id(unit.module): unit for unit in units}.values():
        place, module, parameters = unit.place, unit.module, unit.parameters
        device, path = _runs_on(unit, plan, homes, kept), place.float_path
        names = {key: name for key, name in parameters.items() if name not in kept}
        if device == CPU and lookup(plan.device_map, path, "cpu") != "disk":
            names = {}
        placeholders = {key: meta.parameter(name, _META) for key, name in names.items()}
        for key, placeholder in placeholders.items():
            table, local = _slot(module, key)
            table[local] = placeholder
        # Layers side by side may run on different devices, so each answers where it was asked.
        returns = plan.main != CPU and bool(parameters or unit.pinned or not place.path)
        options = {"execution_device": device, "skip_keys": skip_keys, "io_same_device": returns}
        if plan.main != CPU:
            mover.settle(unit, device, names)
        if names:
            hook = FileHook(FileWeights(files, registry, names), placeholders, **options)
        elif plan.main == CPU or not (returns or path in plan.device_map):
            continue
        elif unit.pinned and not unit.offloads:  # compressed-tensors removes accelerate's hooks.
            _Detour(device, skip_keys).attach(module)
            continue
        else:
            hook = AlignDevicesHook(**options)
        detach_hooks(module)
        attach_accelerate(module, hook)


class _Unit(NamedTuple):
    """A module whose hook brings in these parameters, its own or its descendants'."""

    place: Place
    module: nn.Module
    parameters: dict[str, str]
    offloads: bool
    pinned: bool
    """Whether its library keeps state that would not follow its weights to another device."""
    members: list[nn.Module]


def _runs_on(
    unit: _Unit, plan: DevicePlan, homes: Mapping[str, torch.device], kept: set[str]
) -> torch.device:
    """A unit runs where those of its tensors are that cannot be brought in for each forward."""
    path, names = unit.place.float_path, unit.parameters.values()
    if plan.main == CPU:
        return CPU
    if not (unit.place.path or path in plan.device_map or names):
        return plan.main
    if unit.pinned:
        return plan.placement(path)
    if tied := [homes[name] for name in names if name in homes]:
        return tied[0]
    if not plan.is_offloaded(path):
        return plan.placement(path)
    held = sum(p is not None for member in unit.members for p in member._parameters.values())
    stays = held > len(names) or not kept.isdisjoint(names)
    return CPU if stays and unit.offloads else plan.main


class _Mover:
    """Puts what is not offloaded where its unit runs. A shared tensor stays shared on a device."""

    def __init__(self, files: Checkpoint, registry: Registry) -> None:
        self._loader = partial(TensorLoader, files, registry, for_model=True)
        self._moved: dict[tuple[int, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}

    def settle(self, unit: _Unit, device: torch.device, offloaded: Container[str]) -> None:
        for key, name in unit.parameters.items():
            table, local = _slot(unit.module, key)
            if key not in offloaded and table.get(local) is not None:
                table[local] = self._on(table[local], device, name)
        for member in [] if unit.pinned else unit.members:
            for held in (member._buffers, vars(member)):
                tensors = {k: x for k, x in held.items() if isinstance(x, torch.Tensor)}
                held.update({key: self._on(x, device) for key, x in tensors.items()})
            if isinstance(member, nn.RNNBase):
                member._init_flat_weights()

    def _on(self, tensor: torch.Tensor, device: torch.device, name: str = "") -> torch.Tensor:
        if tensor.device == device:
            return tensor
        if (id(tensor), device) not in self._moved:
            if type(tensor) is nn.Parameter:
                moved: torch.Tensor = nn.Parameter(tensor.to(device), tensor.requires_grad)
            else:  # A library's own `to` may quantize again, or leave its scales behind.
                moved = self._loader().parameter(name, device) if name else tensor.to(device)
            self._moved[id(tensor), device] = tensor, moved
        return self._moved[id(tensor), device][1]


class _Detour:
    """Torch's own hooks, which take a module's inputs to its device and its output back."""

    def __init__(self, device: torch.device, skip_keys: Any) -> None:
        self._device, self._skip_keys, self._origin = device, skip_keys, None

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.there, prepend=True, with_kwargs=True)
        module.register_forward_hook(self.back)

    def there(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._origin = find_device([args, kwargs])
        # The model may have been moved since.
        own = next(module.parameters(recurse=False), None)
        device = self._device if own is None else own.device
        return send_to_device(args, device), send_to_device(kwargs, device, False, self._skip_keys)

    def back(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._origin is None:
            return output
        return send_to_device(output, self._origin, skip_keys=self._skip_keys)


def _watch_mapped(
    model: nn.Module, units: list[_Unit], kept: set[str], files: Checkpoint, plan: DevicePlan
) -> None:
    """The root is watched too, since a library's hook there may read any layer's weights."""
    watched: dict[nn.Module, set[str]] = {}
    for unit in units:
        if lookup(plan.device_map, unit.place.float_path, "cpu") == "disk":
            held = Dependencies(files).add_tensors(kept.intersection(unit.parameters.values()))
            if keys := {key for key in held.keys if key in files.mapped}:
                for module in (model, unit.module):
                    watched.setdefault(module, set()).update(keys)
    for module, keys in watched.items():
        module.register_forward_pre_hook(MappedWatch(Watch(files, keys)), prepend=True)


_READ_BY_OTHERS = (nn.RNNBase, nn.ParameterList, nn.ParameterDict, torch.fx.GraphModule)


def _units(
    model: nn.Module, records: list[ModuleRecord], files: Checkpoint, registry: Registry
) -> list[_Unit]:
    """What stands for one float layer is one unit: its modules read each other's weights."""
    found = list(places(records))
    whole = {key.rpartition(".")[0] for key in files.manifest.layers}
    whole |= {p.float_path for p in found if p.record.parameters and not p.record.children}
    modules: dict[str, nn.Module] = {}
    owners: dict[str, str] = {}
    units: dict[str, _Unit] = {}
    for place in found:
        parent, _, name = place.path.rpartition(".")
        module = children(modules[parent]).get(name) if place.path else model
        modules[place.path] = module = nn.Module() if module is None else module
        above = units[owners[parent]] if place.path else None
        if above is None or not (
            above.place.float_path in whole
            or isinstance(above.module, (nn.MultiheadAttention, torch.fx.GraphModule))
        ):
            inherits = above is None or above.offloads
            above = _Unit(
                place, module, {}, inherits, not inherits and bool(above and above.pinned), []
            )
        above.members.append(module)
        prefix = place.path.removeprefix(above.place.path).lstrip(".")
        above.parameters.update(
            {join(prefix, k): n for k, n in place.record.parameters.items() if n}
        )
        offloads = not isinstance(module, _READ_BY_OTHERS) or module is not above.module
        allowed = all(registry.module_type(tag).offloads for tag in place.record.adapters)
        state = Dependencies(files).add_values(place.record.adapters.values())
        owners[place.path] = above.place.path
        units[above.place.path] = above._replace(
            offloads=above.offloads and offloads and allowed,
            pinned=above.pinned or not allowed or bool(state.keys or state.records),
        )
    return list(units.values())


def _slot(module: nn.Module, key: str) -> tuple[dict[str, Any], str]:
    *path, local = key.split(".")
    for name in path:
        module = unwrap(module._modules[name])
    return module._parameters, local
