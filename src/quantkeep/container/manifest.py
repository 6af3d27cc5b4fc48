"""The manifest: how stored tensors make up a model. docs/format.md specifies it.

Records refer to a tensor by name. A name means its record in ``Manifest.tensors`` or, where it
has none, the stored tensor with that key. ``Value`` is JSON that the value codec wrote.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from quantkeep.container.header import Count, Shape
from quantkeep.container.limits import MAX_NESTING, MAX_TENSORS
from quantkeep.errors import CorruptCheckpointError, UnsupportedError

Value = Any


class _Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class _TensorRecord(_Record, kw_only=True, tag_field="kind"):
    parameter: bool = False
    requires_grad: bool = False


class Dense(_TensorRecord, tag="dense"):
    """The stored tensor of the same name. It is row-major on disk, whatever its strides."""

    strides: Shape | None = None


class Inline(_TensorRecord, tag="inline"):
    """A small tensor held in the manifest, where other tools do not take it for a weight."""

    dtype: str
    shape: Shape
    data: bytes


class View(_TensorRecord, tag="view"):
    """A window on another tensor's memory. Offset and strides count elements of ``dtype``."""

    base: str
    dtype: str
    shape: Shape
    strides: Shape
    offset: Count = 0
    alias: bool = False
    """Whether it is the whole base over again."""


class Wrapper(_TensorRecord, tag="wrapper"):
    """A tensor subclass, taken apart into inner tensors and plain data."""

    type: str
    dtype: str
    shape: Shape
    strides: Shape
    parts: dict[str, str]
    context: Value = None


class Chunked(_TensorRecord, tag="chunked"):
    """A tensor that ranks wrote in pieces. Each is stored as ``name@`` and its offsets."""

    dtype: str
    shape: Shape
    keys: list[str] = []
    """Or a library cut it up, and the stored tensors with these keys follow each other in it."""


TensorRecord = Dense | Inline | View | Wrapper | Chunked


class ModuleRecord(_Record):
    """One module. Its dicts keep the module's own order."""

    class_name: str
    training: bool = False
    parameters: dict[str, str | None] = {}
    buffers: dict[str, str | None] = {}
    non_persistent: list[str] = []
    children: dict[str, Count | None] = {}
    """Positions in ``Manifest.modules``."""
    transparent: list[str] = []
    """Children that stand where this module stands in the float model."""
    adapters: dict[str, Value] = {}
    """The state of each module type that claimed the module, by tag."""
    settings: Value = None
    """The constructor settings of a standard torch.nn module."""
    custom_state: Value = None
    """What the class adds to its state dict besides parameters and buffers."""
    attributes: Value = None
    """A dict of plain attributes. An empty string stands for an item that was left out."""
    rank_attributes: list[Value] = []
    """Where the ranks differ, the attributes of each after the first that are its own."""
    code: dict[str, list[str]] = {}
    """The names of the hooks and functions that a skeleton must supply, by where they go."""


class LayerRecord(_Record):
    """A quantized weight, described without its library."""

    scheme: str
    dtype: str
    shape: Shape
    parts: dict[str, str]
    encoding: str | None = None
    attributes: dict[str, Any] = {}


class StateRecord(_Record):
    """A state dict. A key that ``values`` lacks holds the tensor of the same name."""

    keys: list[str]
    values: dict[str, Value] = {}
    metadata: Value = None
    paths: dict[str, list[str | int]] = {}
    """Where DCP flattened a nested dict, the steps that lead to each key."""

    def entries(self) -> dict[str, Value]:
        return {key: self.values.get(key, {"tensor": key}) for key in self.keys}


class ModelConfig(_Record):
    """What builds the float model when the caller brings none."""

    library: str
    class_name: str
    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None
    implementations: dict[str, str] = {}
    ties: dict[str, str] = {}
    """The keys that the config ties to other keys."""
    custom_classes: list[str] = []
    """The user's own module classes in it, which no version of the library has renamed."""


class RankRecord(_Record):
    """What one rank saved in the place of the first rank's values."""

    extra: list[Value] = []
    """Keys and values in turn."""
    state: dict[str, Value] = {}


class Manifest(_Record):
    libraries: dict[str, str] = {}
    tensors: dict[str, TensorRecord] = {}
    state: StateRecord | None = None
    modules: list[ModuleRecord] = []
    """The root first."""
    layers: dict[str, LayerRecord] = {}
    """By the weight's key in the float model."""
    floats: dict[str, str | None] | None = None
    """Each key of the float model, with its tensor's name or ``None`` for a layer."""
    updates: dict[str, list[LayerRecord]] = {}
    """What is merged into a float weight."""
    turned: list[str] = []
    """The layers that are transposed from how the float model holds them."""
    calibrated: list[str] = []
    """The modules with activation scales, which a float export loses."""
    decoys: list[str] = []
    """Stored keys that only other tools read: empty guards and copies."""
    extra: Value = None
    ranks: list[RankRecord] = []
    """One for each rank that saved, where they differ."""
    model_config: ModelConfig | None = msgspec.field(default=None, name="blueprint")
    quantized: bool = False
    """Whether this is a model that no float architecture can load as it is."""
    by_library: bool = False
    """Whether the stored tensors are those that transformers or diffusers wrote, under its keys."""
    under_adapter: bool = False
    """Whether this is only the base, and the model has the adapters of PEFT's files on top."""
    shards: list[str] = []
    """Version 1, where ranks wrote them: the header checksum of each shard after the first."""
    files: dict[str, str] = {}
    """The digest of each file that the save put beside the weights."""
    converted: bool = False
    """Whether it was made from another checkpoint, whose files came with it."""


class Place(NamedTuple):
    """One appearance of a module in the tree. A shared module has several."""

    path: str
    float_path: str
    position: int
    record: ModuleRecord


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def named_values(value: Value) -> dict[str, Value]:
    """Open a stored dict with names for keys, and leave its values as they are stored."""
    match value:
        case None:
            return {}
        case {"dict": list(items)} if all(isinstance(name, str) for name in items[::2]):
            return dict(zip(items[::2], items[1::2], strict=True))
    raise ValueError("it is not a dict of names")


def encode_manifest(manifest: Manifest) -> str:
    try:
        return msgspec.json.encode(manifest).decode()
    except UnicodeError as error:
        raise UnsupportedError(f"A key or a value is not valid Unicode ({error}).") from None


def decode_manifest(text: str, where: str) -> Manifest:
    """Parse a manifest and check that its modules form a bounded tree."""
    try:
        manifest = msgspec.json.decode(text, type=Manifest)
    except RecursionError:
        raise CorruptCheckpointError(
            f"{where}: the manifest is nested past the limit of {MAX_NESTING}."
        ) from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise CorruptCheckpointError(f"{where}: the manifest is not valid ({error}).") from None
    if (manifest.state is None) == (not manifest.modules):
        raise CorruptCheckpointError(f"{where}: the manifest must hold a model or a state dict.")
    if manifest.modules:
        _check_tree(manifest.modules, where)
    return manifest


def _check_tree(modules: list[ModuleRecord], where: str) -> None:
    # Sizes are memoized, because a few shared modules can unfold into an enormous tree.
    measured: dict[int, tuple[int, int]] = {}

    def measure(position: int, depth: int) -> tuple[int, int]:
        if position >= len(modules):
            raise CorruptCheckpointError(f"{where}: the manifest lacks module {position}.")
        if position not in measured and depth <= MAX_NESTING:
            record = modules[position]
            below = [measure(at, depth + 1) for at in record.children.values() if at is not None]
            own = max(1, len(record.parameters) + len(record.buffers))
            height = 1 + max((height for _, height in below), default=-1)
            measured[position] = own + sum(size for size, _ in below), height
        if depth > MAX_NESTING or depth + measured[position][1] > MAX_NESTING:
            raise CorruptCheckpointError(
                f"{where}: modules are nested past the limit of {MAX_NESTING}."
            )
        return measured[position]

    if measure(0, 0)[0] > MAX_TENSORS:
        raise CorruptCheckpointError(
            f"{where} is past the limit of {MAX_TENSORS:,} modules and tensors."
        )
    if len(measured) != len(modules):
        raise CorruptCheckpointError(f"{where}: the manifest has modules outside the model.")


def places(modules: list[ModuleRecord]) -> Iterator[Place]:
    """Walk the tree in the order of ``state_dict``."""
    pending = [Place("", "", 0, modules[0])] if modules else []
    while pending:
        yield (place := pending.pop())
        path, float_path, _, record = place
        for name, at in reversed(record.children.items()):
            if at is not None:
                below = float_path if name in record.transparent else join(float_path, name)
                pending.append(Place(join(path, name), below, at, modules[at]))


def persistent_tensors(record: ModuleRecord) -> dict[str, str]:
    """Map a module's state dict entries to tensor names."""
    return {
        key: name
        for key, name in (record.parameters | record.buffers).items()
        if name is not None and key not in record.non_persistent
    }


def model_state(manifest: Manifest) -> StateRecord:
    """Return what ``state_dict`` gave for the saved model."""
    values = {}
    for place in places(manifest.modules):
        for local, name in persistent_tensors(place.record).items():
            values[join(place.path, local)] = {"tensor": name}
        match place.record.custom_state:
            case {"dict": list(items)}:
                for local, value in zip(items[::2], items[1::2], strict=False):
                    values[join(place.path, str(local))] = value
    return StateRecord(list(values), values)


def leaf_parts(manifest: Manifest, layer: LayerRecord) -> Mapping[str, str]:
    """Name a layer's plain tensors by role. A wrapper stands for its inner tensors."""
    if manifest.tensors.keys().isdisjoint(layer.parts.values()):
        return layer.parts
    parts, pending = {}, list(layer.parts.items())
    for role, name in pending:
        if isinstance(record := manifest.tensors.get(name), Wrapper):
            pending += [(f"{role}.{inner}", part) for inner, part in record.parts.items()]
        else:
            parts[role] = name
    return parts
