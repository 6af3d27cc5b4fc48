"""Writing ComfyUI's scaled FP8: one file, with one scale for each linear layer.

A layer ``L`` has ``L.weight`` of 8-bit floats, the float32 scalar ``L.weight_scale``, and JSON in
the bytes of ``L.comfy_quant``. Its value is the product of the first two, each cast to the dtype
that the model runs in. Without ``L.input_scale`` ComfyUI would round inputs at a scale of one, so
the JSON then asks for a product of floats. No other kind of layer reads a scale.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.formats.activation import STATIC_FP8
from quantkeep.formats.architecture import Architecture, path_of
from quantkeep.models.architecture import architecture_of
from quantkeep.models.code import warn_of_patches
from quantkeep.quant.selection import Selection
from quantkeep.tensors.memory import bytes_of, dtype_name, is_wide_float
from quantkeep.tensors.saver import to_blob
from quantkeep.weights.activations import activation_of, input_of
from quantkeep.weights.description import FLOAT8, Codes, floats
from quantkeep.weights.regroup import as_matrix, matrix_runs
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe, float_runs, materialize
from quantkeep.writers.choices import DROPPED, refusal
from quantkeep.writers.comfy_keys import ROOT, Rows, Tensors, renamed
from quantkeep.writers.floats import float_blob
from quantkeep.writers.plan import ConvertReport, Options, Plan

TARGET = "comfy-fp8"
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_LARGEST = 448
_ROUNDED_TO_LARGEST = 464
"""Half a step above it."""


class _Scale(NamedTuple):
    kind: torch.dtype
    value: float


def plan(source: Source, options: Options, selection: Selection | None = None) -> Plan:
    """To round is a loss, unless there is a ``selection`` of the floats to round."""
    if options.runtime:
        raise UsageError(f"{TARGET} is for ComfyUI, and not for {options.runtime}.")
    if any(re.search(r"lora[_.]|^lo(kr|ha)_|\.lokr_", key) for key in source.weights):
        raise UnsupportedError(f"{source.path} holds a LoRA, which ComfyUI loads as it is.")
    for weight in source.weights.values():
        source.check(weight)
    known = renamed(source)
    tensors = known or {key: [Rows(weight)] for key, weight in source.weights.items()}
    layers, losses, errors = {}, dict[str, str](), dict[str, float]()
    calibrated = dict.fromkeys(source.calibrated)
    for key in _chosen(source, tensors, bool(known), selection):
        own = _own_scale(tensors[key], source)
        if isinstance(own, str):
            losses[key], own = f"{own}, so it is rounded again", None
        elif not (own or selection or all(x.weight.dtype in FLOAT8 for x in tensors[key])):
            losses[key] = "it holds floats, which are rounded to FP8"
        if (inputs := _input_scale(tensors[key])) is not None:
            for rows in tensors[key]:
                calibrated.pop(path_of(rows.weight.key), None)
        layers[key] = _Layer(key, tensors[key], source, options.dtype, own, inputs, errors)
    losses = dict.fromkeys(calibrated, DROPPED) | losses
    if losses and not options.allow_lossy:
        raise refusal(TARGET, losses)
    warn_of_patches(source.patched)
    blobs = []
    for key, parts in tensors.items():
        blobs += layers[key].blobs() if key in layers else [_floats(key, parts, source, options)]
    kept = tuple(key for key in tensors if key not in layers)
    report = ConvertReport(tuple(layers), kept, tuple(calibrated), errors, losses)
    state = StateRecord([blob.key for blob in blobs])
    return Plan(Manifest(Registry().versions(), state=state), blobs, report=report)


# Which layers.


def _chosen(
    source: Source, tensors: Tensors, is_known: bool, selection: Selection | None
) -> list[str]:
    """A quantized source has chosen already, and what it left as floats stays so."""
    matrices = {
        key: weight
        for key, weight in source.weights.items()
        if key.endswith(".weight") and len(weight.shape) == 2 and 0 not in weight.shape
        if is_wide_float(weight.dtype) or weight.dtype in FLOAT8
    }
    linears = set(matrices) if is_known else _linears(source) & matrices.keys()
    packed = {key for key in linears if not matrices[key].is_plain}
    rule, wanted = (any, packed) if packed else (all, linears)
    if selection:
        paths, others = [*map(path_of, sorted(linears))], map(path_of, source.weights)
        rule, wanted = all, {f"{x}.weight" for x in selection.among(paths, Architecture(), others)}
    chosen = [k for k, parts in tensors.items() if rule(x.weight.key in wanted for x in parts)]
    if not chosen:
        raise UnsupportedError(
            f"{source.path} has no linear layer of a diffusion model, and ComfyUI reads a scale "
            "for no other. Convert it to float."
        )
    return chosen


def _linears(source: Source) -> set[str]:
    """A scale that ComfyUI does not read would spoil the model, so in doubt a layer is none."""
    shapes = {key: weight.float_shape for key, weight in source.weights.items()}
    found = architecture_of(source.model_config, shapes, source.checkpoint).linears
    if any(key.startswith(ROOT) for key in shapes):  # The VAE and the text encoders lie beside it.
        found = frozenset(path for path in found if path.startswith(ROOT))
    is_guess = not (
        source.model_config or (source.checkpoint and source.checkpoint.manifest.modules)
    )
    return {
        f"{path}.weight"
        for path in found
        # An embedding may have any name, but it has no bias, and lies in no block.
        if not is_guess or f"{path}.bias" in shapes or re.search(r"(^|\.)\d+(\.|$)", path)
    }


# Scales.


def _own_scale(parts: Sequence[Rows], source: Source) -> _Scale | str | None:
    """Return the scale that keeps a layer's codes, or why there is none, or ``None`` for floats."""
    weights = [rows.weight for rows in parts]
    if all(weight.is_plain for weight in weights):
        return None
    if any(weight.updates for weight in weights):
        return "it has an adapter to merge"
    scales = {None if weight.is_plain else _one_scale(weight, source) for weight in weights}
    if None in scales:
        return "it is not FP8 with one scale for the tensor"
    return scales.pop() if len(scales) == 1 else "it joins layers whose scales differ"


def _one_scale(weight: Weight, source: Source) -> _Scale | None:
    with blame(weight):
        found = describe(weight)
        first = found.first
        if isinstance(first.codes, Codes) and first.codes.table is floats(_E5M2):
            kind = _E5M2
        elif as_matrix(found, weight.shape).element == "fp8":
            kind = _E4M3
        else:
            return None
        if any(x is not None for x in (first.zero, first.offset, first.post, found.input_scale)):
            return None
        scale = first.scale.flatten()[0]
        runs = matrix_runs(weight, source.release, with_codes=False)
        if not (scale > 0 and all((x.scale == scale.to(x.scale.dtype)).all() for x in runs)):
            return None
        return _Scale(kind, (1 / scale.float() if first.divide else scale.float()).item())


def _input_scale(parts: Sequence[Rows]) -> float | None:
    """ComfyUI rounds inputs to FP8 by one calibrated scale. Joined layers have the same input."""
    scales = set()
    for weight in (rows.weight for rows in parts):
        found = input_of(weight) if activation_of(weight) == STATIC_FP8 else None
        scales.add(None if found is None or weight.updates else found.values["input_scale"])
    scale = scales.pop() if len(scales) == 1 else None
    return scale if scale and 0 < scale < math.inf else None


# Tensors.


@dataclass(frozen=True)
class _Layer:
    """It is read when it is written: once for its scale, and once for its codes and their error."""

    key: str
    parts: Sequence[Rows]
    source: Source
    asked: torch.dtype | None
    own: _Scale | None
    input_scale: float | None
    errors: dict[str, float]

    @cached_property
    def dtype(self) -> torch.dtype:
        dtype = self.asked or self.source.running_dtype(self.parts[0].weight.key)
        return torch.bfloat16 if dtype in FLOAT8 else dtype

    @cached_property
    def kind(self) -> torch.dtype:
        is_wide = all(rows.weight.dtype == _E5M2 for rows in self.parts)
        return self.own.kind if self.own else _E5M2 if is_wide else _E4M3

    @cached_property
    def scale(self) -> torch.Tensor:
        if self.own:
            return torch.tensor(self.own.value, dtype=torch.float32)
        largest, is_fp8 = 0.0, True
        for values in _runs(self.parts, torch.float32, self.source):
            if not math.isfinite(peak := values.abs().max().item()):
                raise UnsupportedError(
                    f"{self.source.path}: {self.key!r} holds {peak}, and has no scale. Get a sound "
                    "copy of the model."
                )
            largest = max(largest, peak)
            is_fp8 = is_fp8 and values.equal(values.to(self.kind).float())
        if is_fp8:  # As in a file that was cast to FP8 with no scales.
            return torch.ones((), dtype=torch.float32)
        # ComfyUI's own, which loses nothing in its cast. Float16 may be too coarse for that.
        scale = torch.tensor(largest, dtype=self.dtype) / _LARGEST
        if scale.item() * _ROUNDED_TO_LARGEST < largest:
            scale = scale.nextafter(scale.new_ones(()))
        return scale.float()

    def _codes(self) -> Iterator[memoryview]:
        scale, limit, worst = self.scale, torch.finfo(self.kind).max, 0.0
        for values in _runs(self.parts, torch.float32, self.source):
            codes = (values * (1 / scale)).nan_to_num_(0).clamp_(-limit, limit).to(self.kind)
            seen = codes.to(self.dtype).mul_(scale.to(self.dtype))
            worst = max(worst, (seen.float() - values).abs_().max().item())
            yield from bytes_of(codes)
        if worst:
            self.errors[self.key] = worst

    def blobs(self) -> list[Blob]:
        settings: dict[str, object] = {"format": dtype_name(self.kind)}
        if self.input_scale is None:
            settings["full_precision_matrix_mult"] = True
        text, path = json.dumps(settings).encode(), path_of(self.key)
        scalar = torch.empty((), dtype=torch.float32, device="meta")
        blobs = [
            to_blob(self.key, _like(self.parts, self.kind), self._codes),
            to_blob(f"{path}.weight_scale", scalar, lambda: bytes_of(self.scale)),
            Blob(f"{path}.comfy_quant", "U8", (len(text),), len(text), memoryview(text)),
        ]
        if self.input_scale is not None:
            inputs = torch.tensor(self.input_scale, dtype=torch.float32)
            blobs.append(to_blob(f"{path}.input_scale", inputs))
        return blobs


def _floats(key: str, parts: Sequence[Rows], source: Source, options: Options) -> Blob:
    first = parts[0].weight
    if len(parts) == parts[0].among == 1:
        return float_blob(first, options.dtype, source)._replace(key=key)
    dtypes = {rows.weight.dtype_for(options.dtype) for rows in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return to_blob(key, _like(parts, dtype), partial(_bytes, parts, dtype, source))


def _like(parts: Sequence[Rows], dtype: torch.dtype) -> torch.Tensor:
    shape = sum(rows.shape[0] for rows in parts), *parts[0].shape[1:]
    return torch.empty(shape, dtype=dtype, device="meta")


def _runs(parts: Sequence[Rows], dtype: torch.dtype, source: Source) -> Iterator[torch.Tensor]:
    for weight, at, count in parts:
        if count == 1:
            yield from float_runs(weight, dtype, source.release)
        else:
            yield materialize(weight, dtype).chunk(count)[at]
            source.release()


def _bytes(parts: Sequence[Rows], dtype: torch.dtype, source: Source) -> Iterator[memoryview]:
    for values in _runs(parts, dtype, source):
        yield from bytes_of(values)
