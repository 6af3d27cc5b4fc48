"""What ``save_pretrained`` writes under ModelOpt's ``enable_huggingface_checkpointing``.

The weights are floats, or the codes of ``mtq.compress``, and each quantizer's buffers lie beside
them. ``modelopt_state.pth`` lists the steps that were applied, with each quantizer's settings.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantkeep.container.layers import geometry_of
from quantkeep.container.manifest import LayerRecord, View, join
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.activation import OTHER, Activation, InputKind, input_attributes
from quantkeep.formats.checks import ANY_FLOAT, unsupported
from quantkeep.formats.modelopt_names import STORED_AS, Names
from quantkeep.formats.pickled import is_tensor, kind_of
from quantkeep.formats.protocol import FLOAT_NAMES, Found, StoredFiles

_REMEDY = (
    "Load the model with ModelOpt, and pass it to quantkeep.save with dequantize=True, or to "
    "export_hf_checkpoint"
)
_STEPS = re.compile(r"(auto_|real_)?quantize|\w*_calibrate|kd_loss|export_student")
"""Those that leave a model's weights to its quantizers. Sparsity, for one, adds masks."""
_OF_A_WEIGHT = re.compile(r"(?:(.+)\.)?(?:(\w+)_weight|(weight\w*))_quantizers?(?:\.\d+)?")
"""It gives the module and the parameter. A list has one for each expert, or for each stage."""
_SCALES = ("_amax", "_global_amax", "_scale", "_double_scale", "_pre_quant_scale")
_PACKINGS = {"FP8QTensor": "fp8", "INT8QTensor": "int8", "INT4QTensor": "int4"}
_PACKINGS |= {"NVFP4QTensor": "nvfp4"}


def broadcast_block(shape: Sequence[int], grid: Sequence[int]) -> list[int] | None:
    """Return the block of scales that broadcast over a weight, if each one's rows are a run."""
    *leading, last = [1] * (len(shape) - len(grid)) + list(grid)
    varying = max((i + 1 for i, size in enumerate(leading) if size > 1), default=0)
    if len(grid) > len(shape) or leading[:varying] != list(shape[:varying]):
        return None
    tall = math.prod(shape[varying:-1])
    return [tall, shape[-1] if last == 1 else 1] if last in (1, shape[-1]) else None


def block_of(
    block_sizes: Mapping[Any, Any] | None,
    axis: int | Sequence[int] | None,
    shape: Sequence[int],
    grid: Sequence[int] | None,
) -> list[int] | None:
    """The rows and columns that share a quantizer's scale. ``grid`` is the scales' shape."""
    rank = len(shape)
    sizes = {k % rank: size for k, size in (block_sizes or {}).items() if isinstance(k, int)}
    if not sizes and grid is not None:
        return broadcast_block(shape, grid)
    if not sizes:
        axes = [] if axis is None else [axis] if isinstance(axis, int) else axis
        kept = {k % rank for k in axes}
        return broadcast_block(shape, [n if k in kept else 1 for k, n in enumerate(shape)])
    if None in sizes.values() or (rank != 2 and set(sizes) != {rank - 1}):
        return None
    tall, wide = sizes.get(rank - 2, 1), sizes.get(rank - 1, 1)
    count = -(-math.prod(shape[:-1]) // tall) * -(-shape[-1] // wide)
    return [tall, wide] if grid is None or math.prod(grid) == count else None


def granularity_of(block_sizes: Mapping[Any, Any] | None, axis: object) -> str:
    sizes = block_sizes or {}
    blocks = [str(sizes[k]) for k in sorted(k for k in sizes if isinstance(k, int))]
    if blocks and "None" not in blocks:
        return f"g{blocks[0]}" if len(blocks) == 1 else "block " + "x".join(blocks)
    return "per-tensor" if axis is None and not blocks else "per-row"


@dataclass(frozen=True)
class _Quantizer:
    files: StoredFiles
    name: str
    settings: dict[str, Any]

    @property
    def held(self) -> list[str]:
        """The names of its tensors."""
        listed = self.settings.get("_pytorch_state_metadata", {})
        return [*listed.get("buffers", ()), *listed.get("params", ())]

    def part(self, local: str) -> str | None:
        key = f"{self.name}.{local}"
        if key not in self.files and local in self.held:
            raise _not_in_the_files(self.files, key)
        return key if key in self.files else None

    @property
    def is_on(self) -> bool:
        return not self.settings["_disabled"] and self.settings.get("_if_quant", True)

    @property
    def is_static(self) -> bool:
        is_mx = self.blocks.get("scale_bits") == [8, 0]
        return bool(self.part("_amax") or self.settings.get("_use_constant_amax")) and not is_mx

    @property
    def bits(self) -> Any:
        return self.settings["_num_bits"]

    @property
    def blocks(self) -> dict[Any, Any]:
        return self.settings.get("_block_sizes") or {}

    @property
    def smoothing(self) -> str | None:
        enabled = self.settings.get("_enable_pre_quant_scale", True)
        return self.part("_pre_quant_scale") if enabled else None

    @property
    def rotates(self) -> bool:
        rotate = self.settings.get("_rotate")
        if isinstance(rotate, dict):  # Pydantic keeps a config's fields one level down.
            return bool(rotate.get("__dict__", rotate).get("enable"))
        return bool(rotate)

    @property
    def only_rounds(self) -> bool:
        more = ("backend", "_bias", "_use_constant_amax", "_unsigned", "_lsq")
        return not any(map(self.settings.get, more))

    def block(self, shape: Sequence[int], scale: str | None) -> list[int] | None:
        grid = None if scale is None else self.files.entry(scale, None, *ANY_FLOAT).shape
        return block_of(self.blocks, self.settings.get("_axis"), shape, grid)

    @property
    def granularity(self) -> str:
        return granularity_of(self.blocks, self.settings.get("_axis"))


def read(files: StoredFiles) -> Found:
    quantizers, packed, names = _history(files)
    found, weights = Found(), dict[str, list[_Quantizer]]()
    around: dict[str, list[_Quantizer]] = {}
    for name, quantizer in quantizers.items():
        found.used.update(key for local in quantizer.held if (key := f"{name}.{local}") in files)
        if quantizer.rotates:
            raise _refusal(files, name, "rotates its values, which no float weight can stand for")
        if match := _OF_A_WEIGHT.fullmatch(name):
            weights.setdefault(join(match[1] or "", match[2] or match[3]), []).append(quantizer)
        else:
            module = re.sub(r"\.\d+$", "", name).rpartition(".")[0]
            around.setdefault(module, []).append(quantizer)
    for key, own in weights.items():
        module = key.rpartition(".")[0]
        packing = packed.get(module) if key == join(module, "weight") else None
        found.layers.update(
            _layers(files, key, names.pieces(key), own, around.pop(module, []), packing, found)
        )
    for module, own in around.items():
        if smoothed := [quantizer for quantizer in own if quantizer.smoothing]:
            raise _refusal(files, smoothed[0].name, "smooths what is no linear layer's input")
        found.calibrated.extend([module] * any(q.is_on and q.is_static for q in own))
    for key in files.checkpoint.homes:
        if re.search(r"_quantizers?\.", key) and key not in found.used:
            cause = f"is of no quantizer in {MODELOPT_STATE}, which may be another save's"
            raise unsupported(files, key, f"{cause}. {_REMEDY}")
    return found


def _history(files: StoredFiles) -> tuple[dict[str, _Quantizer], dict[str, Any], Names]:
    """Return each quantizer as the last step left it, and the packing of each compressed module."""
    settings, packed = dict[str, Any](), dict[str, Any]()
    match files.checkpoint.pickled[MODELOPT_STATE]:
        case {"modelopt_state_dict": list(steps)} as state:
            names = Names(state.get(STORED_AS, {}))
        case _:
            raise ValueError(f"{MODELOPT_STATE} has no list of steps")
    for step, record in steps:
        if not _STEPS.fullmatch(step):
            raise UnsupportedError(
                f"{files.checkpoint.path}: its {MODELOPT_STATE} has ModelOpt's step {step!r}, "
                f"which quantkeep cannot repeat. {_REMEDY}."
            )
        metadata = record["metadata"]
        settings = dict(metadata.get("quantizer_state", settings))
        for module, own in metadata.get("real_quantizer_state", {}).items():
            settings[join(module, "weight_quantizer")] = own
        packed |= metadata.get("q_tensor_state", {})
    singles = {
        names.stored(k): own
        for k, own in settings.items()
        if not own.get("is_sequential_quantizer")
    }
    quantizers = {name: _Quantizer(files, name, own) for name, own in singles.items()}
    return quantizers, {names.stored(module): how for module, how in packed.items()}, names


def _layers(
    files: StoredFiles,
    key: str,
    pieces: list[str] | None,
    own: list[_Quantizer],
    around: list[_Quantizer],
    packing: dict[str, Any] | None,
    found: Found,
) -> dict[str, LayerRecord]:
    module = key.rpartition(".")[0]
    active, entry = [q for q in around if q.is_on], join(module, "input_quantizer")
    found.calibrated.extend([module] * any(q.is_static for q in active))
    smoothed = [quantizer for quantizer in (*own, *around) if quantizer.smoothing]
    for quantizer in own:
        inside = [name for name, value in quantizer.settings.items() if is_tensor(value)]
        if more := [name for name in (*quantizer.held, *inside) if name not in _SCALES]:
            raise _refusal(files, quantizer.name, f"keeps {listing(more)}, which are no scales")
    if not (packing or smoothed or any(q.is_on for q in own)):
        return {}
    inputs, parts = _inputs(active, entry)
    if pieces is not None:
        if packing or smoothed or not pieces or "_quantizers." not in own[0].name:
            raise _refusal(files, own[0].name, "has a weight that was rearranged as it was saved")
        return _experts(files, pieces, own, input_attributes(inputs))
    if key not in files and key not in files.checkpoint.manifest.tensors:
        raise _not_in_the_files(files, key)
    layer = _packed(files, key, own[0], packing) if packing else _fake(files, key, own)
    for quantizer in smoothed:
        if quantizer.name != entry or len(layer.shape) != 2:
            raise _refusal(files, quantizer.name, "smooths what is no linear layer's input")
        layer.parts["input_scale"] = str(quantizer.smoothing)
    layer.parts |= parts
    layer.attributes |= input_attributes(inputs)
    return {key: layer}


def _experts(
    files: StoredFiles, pieces: list[str], own: list[_Quantizer], inputs: dict[str, Any]
) -> dict[str, LayerRecord]:
    """A stack has a quantizer for each expert, and the files have an expert's matrices apart."""
    layers, (each, rest) = {}, divmod(len(pieces), len(own))
    if rest:
        raise _refusal(files, own[0].name, "is one of more or fewer than there are experts")
    for at, quantizer in enumerate(own):
        entries = {key: files.entry(key) for key in pieces[at * each : (at + 1) * each]}
        start, rows = 0, sum(entry.shape[0] for entry in entries.values())
        for key, entry in entries.items() if quantizer.is_on else ():
            (tall, columns), parts = entry.shape, {"weight": key}
            stage, amax = _stage(quantizer, (rows, columns)), quantizer.part("_amax")
            if stage["block"][0] not in (1, rows):
                raise _refusal(files, quantizer.name, "has blocks across an expert's matrices")
            if amax and stage["block"][0] == 1:
                dtype, grid = geometry_of(files.checkpoint, amax)
                width = math.prod(grid) // rows
                window = View(amax, dtype, (tall, width), (width, 1), start * width)
                files.checkpoint.manifest.tensors[amax := f"{key}_amax"] = window
            parts |= {"amax.0.0": amax} if amax else {}
            stage["block"][0] = min(stage["block"][0], tall)
            how = parts, "modelopt.fake", {"stages": [stage], "slabs": 1} | inputs
            layers[key] = LayerRecord(_label([quantizer]), files.dtype_of(key), entry.shape, *how)
            start += tall
    return layers


def _label(quantizers: list[_Quantizer]) -> str:
    labels = dict.fromkeys(
        f"{'fp8' if q.bits == [4, 3] else f'int{q.bits}'} {q.granularity}" for q in quantizers
    )
    return "fake " + ", ".join(labels) if labels else "float"


def _fake(files: StoredFiles, key: str, own: list[_Quantizer]) -> LayerRecord:
    dtype, shape = geometry_of(files.checkpoint, key)
    if dtype not in FLOAT_NAMES or len(shape) < 2 or 0 in shape:
        raise files.error(
            key, f"is {dtype} {list(shape)}, where {MODELOPT_STATE} has a float matrix"
        )
    stacked = "_quantizers." in own[0].name
    slabs = [[q] for q in own] if stacked else [own]
    slabs = [[quantizer for quantizer in slab if quantizer.is_on] for slab in slabs]
    stages, *others = [[_stage(q, shape[stacked:]) for q in slab] for slab in slabs]
    # Some stacks are quantized transposed, which makes no difference only to a single scale.
    is_stack = len(shape) == 3 and key.rpartition(".")[2] != "weight"
    unsure = is_stack and not stacked and any(q.granularity != "per-tensor" for q in slabs[0])
    if unsure or any(other != stages for other in others) or (stacked and len(own) != shape[0]):
        raise _refusal(
            files, own[0].name, "quantizes a stack in a way that its settings leave open"
        )
    parts = {"weight": key} | {
        f"amax.{slab}.{index}": amax
        for slab, quantizers in enumerate(slabs)
        for index, quantizer in enumerate(quantizers)
        if (amax := quantizer.part("_amax"))
    }
    attributes = {"stages": stages, "slabs": len(slabs)}
    return LayerRecord(_label(slabs[0]), dtype, shape, parts, "modelopt.fake", attributes)


def _stage(quantizer: _Quantizer, shape: Sequence[int]) -> dict[str, Any]:
    files, name = quantizer.files, quantizer.name
    if quantizer.blocks.get("type") == "dynamic" or quantizer.part("_global_amax"):
        raise _refusal(files, name, "has a block format that only ModelOpt's CUDA kernels compute")
    amax = quantizer.part("_amax")
    block = quantizer.block(shape, amax)
    if quantizer.only_rounds and block and (amax or block[0] == 1):
        if quantizer.bits == [4, 3]:
            return {"element": "e4m3", "block": block}
        if quantizer.bits in range(2, 25):
            narrow = bool(quantizer.settings.get("_narrow_range"))
            return {"element": "int", "bits": quantizer.bits, "narrow": narrow, "block": block}
    raise _refusal(files, name, "does more than scale and round, or was not calibrated")


def _packed(
    files: StoredFiles, key: str, quantizer: _Quantizer, packing: dict[str, Any]
) -> LayerRecord:
    metadata = packing["metadata"]
    shape, cls = tuple(metadata["shape"]), kind_of(metadata["qtensor_class"])
    kind, scale = _PACKINGS.get(cls), quantizer.part("_scale")
    if metadata["dtype"] not in FLOAT_NAMES or scale is None:
        raise files.error(key, f"has no scale, or no float dtype in {MODELOPT_STATE}")
    parts = {"weight.data": key, "scale": scale}
    attributes: dict[str, Any] = {"group_size": quantizer.blocks.get(-1)}
    if kind in ("fp8", "int8"):
        attributes = {"block": quantizer.block(shape, scale)}
    elif kind == "nvfp4":
        parts["global_scale"] = f"{quantizer.name}._double_scale"
        files.entry(parts["global_scale"])
    # TensorRT-LLM's scales are swizzled bytes.
    is_swizzled = kind == "nvfp4" and files.entry(scale).dtype != "F8_E4M3"
    if kind is None or is_swizzled or None in attributes.values():
        raise unsupported(files, key, f"is packed as a {cls} that is not read. {_REMEDY}")
    scheme = f"{kind} {quantizer.granularity}"
    return LayerRecord(scheme, metadata["dtype"], shape, parts, f"modelopt.{kind}", attributes)


def _inputs(active: list[_Quantizer], entry: str) -> tuple[InputKind, dict[str, str]]:
    """Describe an input with one scale or one for each token, and note any other dynamic one."""
    if [quantizer.name for quantizer in active] == [entry] and (first := active[0]).only_rounds:
        integer = type(first.bits) is int and not first.settings.get("_narrow_range")
        if integer or first.bits == [4, 3]:
            found = Activation("int", first.bits) if integer else Activation("float", 8)
            amax, axis = first.part("_amax"), first.settings.get("_axis")
            if first.granularity == "per-tensor":
                return replace(found, dynamic=not amax), {"activation_amax": amax} if amax else {}
            # The first forward turns a block of the whole last dimension into the other axes.
            leading = not first.blocks and isinstance(axis, list) and axis == [*range(len(axis))]
            sizes = {k: size for k, size in first.blocks.items() if isinstance(k, int)}
            if not amax and (leading or sizes == {-1: None}):
                return replace(found, strategy="token"), {}
    return None if all(quantizer.is_static for quantizer in active) else OTHER, {}


def _refusal(files: StoredFiles, quantizer: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{files.checkpoint.path}: ModelOpt's quantizer {quantizer!r} {cause}. {_REMEDY}."
    )


def _not_in_the_files(files: StoredFiles, key: str) -> UnsupportedError:
    cause = f"is in {MODELOPT_STATE} but not among the weights, which may have been renamed"
    return unsupported(files, key, f"{cause} as they were saved. {_REMEDY}")
