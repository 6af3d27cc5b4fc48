"""Planning a checkpoint in the format of compressed-tensors."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, listing, warn
from quantkeep.formats.architecture import is_embedding, path_of
from quantkeep.models.experts import unstacked
from quantkeep.models.published import published
from quantkeep.tensors.memory import CODE_BY_DTYPE, bytes_of
from quantkeep.tensors.saver import to_blob
from quantkeep.weights.activations import activation_of, input_of
from quantkeep.weights.batches import Batch, batched
from quantkeep.weights.compare import difference
from quantkeep.weights.description import Affine
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.scales import bad_scale
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe, float_runs
from quantkeep.writers.choices import DROPPED, refusal
from quantkeep.writers.compressed_tensors.cache import cache_of
from quantkeep.writers.compressed_tensors.config import quantization_config, scheme_of
from quantkeep.writers.compressed_tensors.layouts import (
    Layout,
    Part,
    Runs,
    UnfitError,
    by_row,
    constant,
    decoded,
    harmonized,
    own_runs,
    parts_of,
    requantized,
    with_a_kernel,
    with_own_codes,
)
from quantkeep.writers.floats import float_blob, true_ties, with_dtype
from quantkeep.writers.plan import ConvertReport, Options, Plan, folder_plan
from quantkeep.writers.serving import servable

_HELD_VALUES = 1 << 21
"""A layer up to this size is read once for all its parts."""
_HELD_BATCHES = 16


class _Choice(NamedTuple):
    """How one quantized weight is written. Without a matrix, it is written as floats."""

    matrix: Runs | None = None
    layout: Layout | None = None
    loss: str | None = None
    keeps_inputs: bool = False
    """Whether the layer still takes the input that its activation scales were made for."""
    batch: Batch | None = None
    """What it is packed with in one go, if it is small and keeps its codes."""
    place: int = 0


_Packer = Callable[[Batch, Layout, bool], dict[str, memoryview]]


def plan(source: Source, options: Options) -> Plan:
    options.require_folder("compressed-tensors")
    source, dtype = unstacked(published(source, restack=False)), options.dtype
    architecture, choices = source.architecture, _choices(source)
    layers = {
        key: (
            choice.matrix,
            choice.layout,
            _inputs(source.weights[key]) if choice.keeps_inputs else None,
        )
        for key, choice in choices.items()
        if choice.matrix and choice.layout
    }
    served = {key for key, (_, _, inputs) in layers.items() if inputs}
    attention = cache_of(source)
    served |= attention.whole
    dropped = [
        *(path for path in source.calibrated if not {path, f"{path}.weight"} & served),
        *(
            key.removesuffix(".weight")
            for key, weight in source.weights.items()
            if key not in served and activation_of(weight)
        ),
    ]
    losses = dict.fromkeys(dropped, DROPPED)
    losses |= {key: choice.loss for key, choice in choices.items() if choice.loss}
    if losses and not options.allow_lossy:
        raise refusal("compressed-tensors", losses)
    if not layers:
        raise UnsupportedError(
            "compressed-tensors can hold no weight of this checkpoint packed. It packs only linear "
            "layers: quantize some first, or convert the checkpoint to float."
        )
    if stacks := sorted(
        key
        for key in architecture.stacks & source.weights.keys()
        if not source.weights[key].is_plain
    ):
        warn(
            f"Transformers loads this model's experts only as whole stacks, which the format "
            f"cannot pack. So {listing(stacks, 3)} keep their values, and take the room of floats."
        )

    # A loader can tie only weights that are not packed.
    tied = (
        {*source.model_config.ties, *source.model_config.ties.values()}
        if source.model_config
        else ()
    )
    apart = {
        k: replace(w, identity=k) if k in layers else w
        for k, w in source.weights.items()
        if k in tied
    }
    recorded, omitted = true_ties(source.model_config, apart)
    blobs, schemes, errors = [], {}, {}
    # Transformers cannot start a model whose initializer looks for the weight of a packed layer.
    is_read = any(path_of(key) in architecture.initialized for key in layers)
    in_words = not (is_read and options.runtime in (None, "transformers"))
    plain_scheme = cache(partial(scheme_of, inputs=None, in_words=in_words))
    packer = lru_cache(_HELD_BATCHES)(partial(_packed, source.release))
    for key, weight in source.weights.items():
        if key not in layers:
            blobs += [] if key in omitted else [float_blob(weight, dtype, source)]
            continue
        (matrix, layout, inputs), module = layers[key], key.removesuffix(".weight")
        scheme = scheme_of(layout, inputs[0], in_words) if inputs else plain_scheme(layout)
        schemes[module], packed = scheme, scheme["format"] == "pack-quantized"
        for name, part in (parts_of(layout, packed) | (inputs[1] if inputs else {})).items():
            data = part.data or _Bytes(packer, choices[key], packed, name)
            code, nbytes = CODE_BY_DTYPE[part.dtype], math.prod(part.shape) * part.dtype.itemsize
            blobs.append(Blob(f"{module}.{name}", code, part.shape, nbytes, data))
        if not layout.identical:
            written = decoded(matrix, layout, weight.dtype)
            errors[key] = difference(float_runs(weight, None, source.release), written).largest
    blobs += [to_blob(key, x, partial(bytes_of, x)) for key, x in attention.tensors.items()]

    usual = Counter(source.weights[key].dtype for key in layers).most_common(1)[0][0]
    if any(layout.element == "fp4" for _, layout, _ in layers.values()):
        usual = torch.bfloat16  # Compressed-tensors decodes FP4 to nothing else.
    recorded = with_dtype(recorded, dtype or usual, everywhere=True)
    settings = quantization_config(schemes, architecture)
    settings |= {"kv_cache_scheme": attention.scheme} if attention.scheme else {}
    changed = {key: error for key, error in errors.items() if error}
    kept = tuple(key for key in source.weights if key not in layers)
    report = ConvertReport(tuple(layers), kept, tuple(dict.fromkeys(dropped)), changed, losses)
    planned = folder_plan(blobs, recorded, {"quantization_config": settings}, report)
    return servable(planned, architecture, options.runtime)


def _choices(source: Source) -> dict[str, _Choice]:
    architecture, together = source.architecture, _batched_choices(source)
    choices = {key: together.get(key) or _choose(x, source) for key, x in source.weights.items()}
    layouts = {key: choice.layout for key, choice in choices.items() if choice.layout}
    for key, layout in layouts.items():
        if not activation_of(source.weights[key]):
            layouts[key] = with_a_kernel(layout, architecture.is_expert(key))
    by_width: dict[object, list[Layout]] = {}
    for layout in dict.fromkeys(layouts.values()):
        by_width.setdefault((layout.element, layout.bits), []).append(layout)
    final = {a: b for old in by_width.values() for a, b in zip(old, harmonized(old), strict=True)}
    return choices | {key: choices[key]._replace(layout=final[x]) for key, x in layouts.items()}


def _batched_choices(source: Source) -> dict[str, _Choice]:
    """Choose for small layers that keep their codes, as ``_choose`` would for each."""
    usual = (
        weight
        for key, weight in source.weights.items()
        if key.endswith(".weight") and not _stays_float(key, source)
    )
    choices = {}
    for batch, whole in batched(usual, source.release):
        with suppress(UnfitError), blame(whole), torch.no_grad():
            description = describe(whole)
            if description.first.group_index is not None:
                continue
            layouts = with_own_codes(whole, description, lambda: None, len(batch.members))
            for place, (weight, layout) in enumerate(zip(batch.members, layouts, strict=True)):
                choices[weight.key] = _own_choice(source, layout, batch, place)
    return choices


@dataclass(frozen=True, slots=True)
class _OwnRuns:
    weight: Weight
    release: Callable[[], None]

    def __call__(self, with_codes: bool) -> Iterator[Affine]:
        return own_runs(self.weight, self.release, with_codes)


def _own_choice(source: Source, layout: Layout, batch: Batch, place: int = 0) -> _Choice:
    loss = "its zero points are not whole numbers, so they are rounded"
    matrix = _OwnRuns(batch.members[place], source.release)
    held = batch if math.prod(layout.shape) <= _HELD_VALUES else None
    return _Choice(matrix, layout, loss if layout.rounds_zeros else None, True, held, place)


def _stays_float(key: str, source: Source) -> bool:
    module, architecture = path_of(key), source.architecture
    # Transformers cannot load these packed, and floats hold the same values. It would cut the words
    # of a layer that it rearranges as if they were weights.
    if module in architecture.embeddings or module in architecture.recut or is_embedding(module):
        return True
    # No runtime loads these packed, and refusing would bar the whole model.
    is_other = module in architecture.convolutions or key in architecture.stacks
    return is_other and source.model_config is not None


def _choose(weight: Weight, source: Source) -> _Choice:
    try:
        source.check(weight)
        if not isinstance(weight.base, Encoded) or 0 in weight.shape:
            return _Choice()
        with blame(weight), torch.no_grad():
            return _choose_for_codes(weight, source)
    finally:
        source.release()


def _choose_for_codes(weight: Weight, source: Source) -> _Choice:
    description = describe(weight)
    first, smoothing = description.first, description.input_scale
    if isinstance(first.codes, torch.Tensor) and isinstance(first.scale, torch.Tensor):
        unscaled = first.zero is None and first.offset is None and first.scale.numel() == 1
        if unscaled and first.codes.itemsize > 1 and first.scale.item() == 1:
            return _Choice()  # It has no codes to keep.
    if _stays_float(weight.key, source):
        return _Choice()
    is_linear = len(weight.shape) == 2 and not (weight.turned or description.transposed)
    if not (is_linear and weight.key.endswith(".weight")):
        return _Choice(loss="only linear layers are packed, so it becomes floats")
    keeps_inputs = smoothing is None or bool((smoothing == 1).all())
    try:
        if not keeps_inputs:
            raise UnfitError("it has smoothing scales")
        if weight.updates:
            raise UnfitError("it has an adapter to merge")
        if first.group_index is not None:
            raise UnfitError("its groups are not runs of neighbours, as after activation order")
        (layout,) = with_own_codes(weight, description, source.release)
    except UnfitError as cause:
        matrix, layout = requantized(weight, source.release)
        return _Choice(matrix, layout, f"{cause}, so it is rounded to int8", keeps_inputs)
    return _own_choice(source, layout, Batch([weight]))


def _inputs(weight: Weight) -> tuple[dict[str, Any], dict[str, Part]] | None:
    """Return the config and the tensors of a layer's input, if the format can express it."""
    if (found := input_of(weight)) is None:
        return None
    for value in found.values.values():
        if not math.isfinite(value):
            raise bad_scale(weight, found.role, "not finite")
    return found.args, {
        name: constant([int(value)], torch.int8)
        if name == "input_zero_point"
        else constant([value], torch.float32)
        for name, value in found.values.items()
    }


@dataclass(frozen=True, slots=True)
class _Bytes:
    """Makes one part of a layer. A plan holds one for each tensor, and a partial is far larger."""

    packer: _Packer
    choice: _Choice
    packed: bool
    name: str

    def __call__(self) -> Iterator[memoryview]:
        matrix, layout, _, _, batch, place = self.choice
        assert matrix
        assert layout
        if batch and (len(batch.members) == 1 or by_row(layout)):
            data = self.packer(batch, layout, self.packed)[self.name]
            size = len(data) // len(batch.members)
            yield data[place * size : (place + 1) * size]
        else:
            for run in parts_of(layout, self.packed)[self.name].runs(matrix):
                yield from bytes_of(run)


def _packed(
    release: Callable[[], None], batch: Batch, layout: Layout, packed: bool
) -> dict[str, memoryview]:
    """Make each part for all the members at once, in this layout."""
    whole = batch.whole()
    runs = list(own_runs(whole, lambda: None, True))
    made = {
        name: memoryview(
            b"".join(x for run in part.runs(lambda _: iter(runs)) for x in bytes_of(run))
        )
        for name, part in parts_of(replace(layout, shape=whole.shape), packed).items()
    }
    release()
    return made
