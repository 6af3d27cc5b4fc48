"""Planning a checkpoint in the format of compressed-tensors."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.errors import QuantkeepWarning, UnsupportedError, UsageError, listing
from quantkeep.formats.architecture import is_embedding, path_of
from quantkeep.models.config import config_files
from quantkeep.models.experts import unstacked
from quantkeep.models.published import published
from quantkeep.tensors.memory import CODE_BY_DTYPE, bytes_of
from quantkeep.tensors.saver import to_blob
from quantkeep.weights.activations import activation_of, input_of
from quantkeep.weights.compare import difference
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.regroup import first_rows
from quantkeep.weights.scales import bad_scale
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe, float_runs
from quantkeep.writers.compressed_tensors.cache import cache_of
from quantkeep.writers.compressed_tensors.config import quantization_config, scheme_of
from quantkeep.writers.compressed_tensors.layouts import (
    Layout,
    Part,
    Runs,
    UnfitError,
    constant,
    decoded,
    harmonized,
    parts_of,
    requantized,
    with_a_kernel,
    with_own_codes,
)
from quantkeep.writers.floats import float_blob, true_ties, with_dtype
from quantkeep.writers.plan import ConvertReport, Options, Plan
from quantkeep.writers.serving import servable


@dataclass(frozen=True)
class _Choice:
    """How one quantized weight is written. Without a matrix, it is written as floats."""

    matrix: Runs | None = None
    layout: Layout | None = None
    loss: str | None = None
    keeps_inputs: bool = False
    """Whether the layer still takes the input that its activation scales were made for."""


def plan(source: Source, options: Options) -> Plan:
    if options.single_file:
        raise UsageError("compressed-tensors needs a config.json, so give a folder to write to.")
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
    cache = cache_of(source)
    served |= cache.whole
    dropped = [
        *(path for path in source.calibrated if not {path, f"{path}.weight"} & served),
        *(
            key.removesuffix(".weight")
            for key, weight in source.weights.items()
            if key not in served and activation_of(weight)
        ),
    ]
    losses = dict.fromkeys(dropped, "its activation quantization cannot be carried over")
    losses |= {key: choice.loss for key, choice in choices.items() if choice.loss}
    if losses and not options.allow_lossy:
        raise _refusal(losses)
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
        warnings.warn(
            f"Transformers loads this model's experts only as whole stacks, which the format "
            f"cannot pack. So {listing(stacks, 3)} keep their values, and take the room of floats.",
            QuantkeepWarning,
            stacklevel=5,
        )

    # A loader can tie only weights that are not packed.
    apart = {k: replace(w, identity=k) if k in layers else w for k, w in source.weights.items()}
    recorded, omitted = true_ties(source.model_config, apart)
    blobs, schemes, errors = [], {}, {}
    # Transformers cannot start a model whose initializer looks for the weight of a packed layer.
    is_read = any(path_of(key) in architecture.initialized for key in layers)
    in_words = not (is_read and options.runtime in (None, "transformers"))
    for key, weight in source.weights.items():
        if key not in layers:
            blobs += [] if key in omitted else [float_blob(weight, dtype, source)]
            continue
        (matrix, layout, inputs), module = layers[key], key.removesuffix(".weight")
        scheme = schemes[module] = scheme_of(layout, inputs and inputs[0], in_words)
        parts = parts_of(matrix, layout, scheme["format"] == "pack-quantized")
        parts |= inputs[1] if inputs else {}
        blobs += [_blob(f"{module}.{name}", part) for name, part in parts.items()]
        if not layout.identical:
            written = decoded(matrix, layout, weight.dtype)
            errors[key] = difference(float_runs(weight, None, source.release), written).largest
    blobs += [to_blob(key, x, partial(bytes_of, x)) for key, x in cache.tensors.items()]

    usual = Counter(source.weights[key].dtype for key in layers).most_common(1)[0][0]
    if any(layout.element == "fp4" for _, layout, _ in layers.values()):
        usual = torch.bfloat16  # Compressed-tensors decodes FP4 to nothing else.
    recorded = with_dtype(recorded, dtype or usual, everywhere=True)
    files = config_files(recorded, quantized=False)
    settings = quantization_config(schemes, architecture)
    settings |= {"kv_cache_scheme": cache.scheme} if cache.scheme else {}
    config = (recorded.config if recorded else {}) | {"quantization_config": settings}
    files["config.json"] = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
    state = StateRecord([blob.key for blob in blobs])
    manifest = Manifest(Registry().versions(), state=state, model_config=recorded)
    changed = {key: error for key, error in errors.items() if error}
    kept = tuple(key for key in source.weights if key not in layers)
    report = ConvertReport(tuple(layers), kept, tuple(dict.fromkeys(dropped)), changed, losses)
    return servable(
        Plan(manifest, blobs, dict(files), report=report), architecture, options.runtime
    )


def _refusal(losses: dict[str, str]) -> UnsupportedError:
    by_reason: dict[str, list[str]] = {}
    for name, reason in losses.items():
        by_reason.setdefault(reason, []).append(repr(name))
    causes = " ".join(f"{listing(names)}: {reason}." for reason, names in by_reason.items())
    return UnsupportedError(
        f"compressed-tensors cannot hold every layer as it is. {causes} To go on and measure the "
        "error, allow a lossy conversion (--allow-lossy)."
    )


def _choices(source: Source) -> dict[str, _Choice]:
    choices = {key: _choose(weight, source) for key, weight in source.weights.items()}
    for key, choice in choices.items():
        if choice.layout and not activation_of(source.weights[key]):
            is_expert = source.architecture.is_expert(key)
            choices[key] = replace(choice, layout=with_a_kernel(choice.layout, is_expert))
    by_width: dict[object, dict[str, Layout]] = {}
    for key, choice in choices.items():
        if layout := choice.layout:
            by_width.setdefault((layout.element, layout.bits), {})[key] = layout
    for layouts in by_width.values():
        for key, layout in zip(layouts, harmonized([*layouts.values()]), strict=True):
            choices[key] = replace(choices[key], layout=layout)
    return choices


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
    first, smoothing = first_rows(description), description.input_scale
    if isinstance(first.codes, torch.Tensor) and isinstance(first.scale, torch.Tensor):
        unscaled = first.zero is None and first.offset is None and first.scale.numel() == 1
        if unscaled and first.codes.itemsize > 1 and first.scale.item() == 1:
            return _Choice()  # It has no codes to keep.
    module, architecture = path_of(weight.key), source.architecture
    is_stack = weight.key in architecture.stacks
    # Transformers cannot load these packed, and floats hold the same values. It would cut the words
    # of a layer that it rearranges as if they were weights.
    if module in architecture.embeddings or module in architecture.recut or is_embedding(module):
        return _Choice()
    if source.model_config and (module in architecture.convolutions or is_stack):
        return _Choice()  # No runtime loads them packed, and refusing would bar the whole model.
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
        matrix, layout = with_own_codes(weight, source.release)
    except UnfitError as cause:
        matrix, layout = requantized(weight, source.release)
        return _Choice(matrix, layout, f"{cause}, so it is rounded to int8", keeps_inputs)
    loss = "its zero points are not whole numbers, so they are rounded"
    return _Choice(matrix, layout, loss if layout.rounds_zeros else None, keeps_inputs)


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


def _blob(key: str, part: Part) -> Blob:
    nbytes = torch.Size(part.shape).numel() * part.dtype.itemsize
    return Blob(key, CODE_BY_DTYPE[part.dtype], part.shape, nbytes, partial(_bytes, part))


def _bytes(part: Part) -> Iterator[memoryview]:
    for run in part.runs():
        yield from bytes_of(run)
