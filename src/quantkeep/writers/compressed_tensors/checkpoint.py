"""Planning a checkpoint in the format of compressed-tensors."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError, listing
from quantkeep.formats.architecture import is_embedding
from quantkeep.models.config import config_files
from quantkeep.tensors.memory import CODE_BY_DTYPE, bytes_of
from quantkeep.weights.activations import activation_of, input_of
from quantkeep.weights.compare import difference
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.regroup import first_rows
from quantkeep.weights.scales import bad_scale
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe, float_runs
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
    with_own_codes,
)
from quantkeep.writers.floats import float_blob, true_ties, with_dtype
from quantkeep.writers.plan import ConvertReport, Options, Plan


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
    dtype = options.dtype
    choices = _choices(source)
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
            "compressed-tensors can hold no weight of this checkpoint packed. Quantize it first, "
            "or convert it to float."
        )

    # A loader can tie only weights that are not packed.
    apart = {k: replace(w, identity=k) if k in layers else w for k, w in source.weights.items()}
    recorded, omitted = true_ties(source.model_config, apart)
    blobs, groups, errors = [], dict[str, list[str]](), {}
    for key, weight in source.weights.items():
        if key not in layers:
            blobs += [] if key in omitted else [float_blob(weight, dtype, source)]
            continue
        (matrix, layout, inputs), module = layers[key], key.removesuffix(".weight")
        scheme = _scheme(layout, inputs and inputs[0])
        groups.setdefault(json.dumps(scheme), []).append(module)
        parts = parts_of(matrix, layout, scheme["format"] == "pack-quantized")
        parts |= inputs[1] if inputs else {}
        blobs += [_blob(f"{module}.{name}", part) for name, part in parts.items()]
        if not layout.identical:
            written = decoded(matrix, layout, weight.dtype)
            errors[key] = difference(float_runs(weight, None, source.release), written).largest

    usual = Counter(source.weights[key].dtype for key in layers).most_common(1)[0][0]
    recorded = with_dtype(recorded, dtype or usual, everywhere=True)
    files = config_files(recorded, quantized=False)
    config = (recorded.config if recorded else {}) | {"quantization_config": _config(groups)}
    files["config.json"] = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
    state = StateRecord([blob.key for blob in blobs])
    manifest = Manifest(Registry().versions(), state=state, model_config=recorded)
    changed = {key: error for key, error in errors.items() if error}
    kept = tuple(key for key in source.weights if key not in layers)
    report = ConvertReport(tuple(layers), kept, tuple(dict.fromkeys(dropped)), changed, losses)
    return Plan(manifest, blobs, dict(files), report=report)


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
    if (module := weight.key.removesuffix(".weight")) in source.embeddings or is_embedding(module):
        return _Choice()  # Transformers cannot load a packed one, and floats hold the same values.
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


def _scheme(layout: Layout, inputs: dict[str, Any] | None) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "type": "int" if layout.element == "int" else "float",
        "num_bits": layout.bits,
        "symmetric": layout.symmetric,
        "dynamic": False,
        "strategy": layout.strategy,
    }
    if layout.strategy == "block":
        weights["block_structure"] = list(layout.block)
    elif layout.strategy.endswith("group"):
        weights["group_size"] = layout.block[1]
    if layout.scale_dtype.itemsize == 1:
        weights["scale_dtype"] = str(layout.scale_dtype)
    return {"format": _format(layout, inputs), "weights": weights, "input_activations": inputs}


def _format(layout: Layout, inputs: dict[str, Any] | None) -> str:
    """Choose as the library would, since servers go by the pair of format and scheme."""
    kind = (inputs["type"], inputs["num_bits"]) if inputs else (None, None)
    powers = layout.scale_dtype == torch.uint8
    if layout.element == "fp4":
        return "mxfp4-pack-quantized" if powers else "nvfp4-pack-quantized"
    if layout.element == "fp8":
        plain = "float-quantized" if kind == ("float", 8) else "naive-quantized"
        return "mxfp8-quantized" if powers else plain
    if kind[0] == "float":
        return "naive-quantized"
    return "int-quantized" if layout.bits == 8 and kind == ("int", 8) else "pack-quantized"


def _config(groups: dict[str, list[str]]) -> dict[str, Any]:
    schemes = [json.loads(scheme) | {"targets": modules} for scheme, modules in groups.items()]
    formats = {scheme["format"] for scheme in schemes}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": scheme for at, scheme in enumerate(schemes)},
        "ignore": [],
    }


def _blob(key: str, part: Part) -> Blob:
    nbytes = torch.Size(part.shape).numel() * part.dtype.itemsize
    return Blob(key, CODE_BY_DTYPE[part.dtype], part.shape, nbytes, partial(_bytes, part))


def _bytes(part: Part) -> Iterator[memoryview]:
    for run in part.runs():
        yield from bytes_of(run)
