"""From one checkpoint to another: ``convert``, and the command's other writers."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from quantkeep.api.compressing import plan_compressed_tensors
from quantkeep.api.copying import plan_copy
from quantkeep.api.exporting import plan_export, require_float_dtype
from quantkeep.api.file_quantizing import plan_quantized
from quantkeep.api.opening import Opened, open_source
from quantkeep.api.plans import Plan, write_plan
from quantkeep.api.saving import plan_save
from quantkeep.api.selection import Patterns
from quantkeep.api.sources import Source
from quantkeep.container.checksums import Watch, verify_checksums
from quantkeep.container.layout import as_path, is_single_file, parse_size
from quantkeep.container.manifest import Manifest, model_state
from quantkeep.container.origins import require_apart, travelling
from quantkeep.container.reader import StrPath
from quantkeep.container.remote import is_remote, reporting
from quantkeep.container.swap import CONFIG
from quantkeep.container.system import Access, collector_paused
from quantkeep.errors import QuantkeepError, UnsupportedError, UsageError, listing
from quantkeep.progress import Progress
from quantkeep.quant.schemes import find_scheme

TARGETS = ("float", "compressed-tensors", "quantkeep")


@dataclass(frozen=True)
class ConvertReport:
    """What ``convert`` did."""

    converted: tuple[str, ...]
    """The quantized weights that were written in the target's form."""
    kept: tuple[str, ...]
    """The tensors that were carried over."""
    dropped: tuple[str, ...]
    """The modules whose activation scales the target does not hold."""
    errors: dict[str, float] = field(default_factory=dict)
    """The largest absolute change in each weight whose values changed."""
    losses: dict[str, str] = field(default_factory=dict)
    """For each layer that needed ``allow_lossy``, the reason."""


def convert(
    src: StrPath,
    dst: StrPath,
    *,
    to: str,
    dtype: torch.dtype | None = None,
    allow_lossy: bool = False,
    max_shard_size: int | str = "5GB",
    revision: str | None = None,
    progress: Progress = False,
) -> ConvertReport:
    """Write a checkpoint in another format, streaming, and without requantizing.

    The whole job is planned before anything is written, and the source is only read.

    Args:
        src: A checkpoint of quantkeep or of another tool: a folder, a file or a hub id.
        dst: A folder, or for ``float`` and ``quantkeep`` also a ``.safetensors`` file.
        to: ``"float"``, ``"compressed-tensors"`` or ``"quantkeep"``.
        dtype: The dtype of float tensors. Codes and scales are never cast.
        allow_lossy: Go on where the target cannot hold a layer exactly, and report the error.
        max_shard_size: The most tensor bytes in each file.
        revision: The branch, tag or commit of a hub id.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Lists the layers that would lose something, with the reason.

    >>> torch.save({"bias": torch.ones(2)}, "legacy.pt")
    >>> convert("legacy.pt", "checkpoint", to="quantkeep").kept
    ('bias',)
    """
    if to not in TARGETS:
        raise UsageError(f"Cannot convert to {to!r}. The targets are {listing(TARGETS)}.")
    if dtype is not None and to == "quantkeep":
        raise UsageError("Converting to quantkeep keeps every tensor as it is. Leave dtype out.")
    require_float_dtype(dtype)
    limit, dst = parse_size(max_shard_size), as_path(dst)
    with collector_paused():
        opened = _open(src, dst, revision)
        if to == "quantkeep":
            plan, report = _to_quantkeep(opened)
        elif to == "float":
            plan, report = _to_float(opened.source(), dtype, strict=not allow_lossy)
        else:
            plan, report = _to_compressed_tensors(opened.source(), dst, dtype, allow_lossy)
        _write(plan, opened, dst, limit, progress, keeps_layout=to == "quantkeep")
    return report


def export_checkpoint(
    src: StrPath,
    dst: StrPath,
    *,
    dtype: torch.dtype | None = None,
    strict: bool = False,
    revision: str | None = None,
    progress: Progress = False,
) -> ConvertReport:
    """Convert to floats as ``dequantize`` does: lost activation scales are a warning by default."""
    with collector_paused():
        opened = _open(src, as_path(dst), revision)
        plan, report = _to_float(opened.source(), dtype, strict)
        _write(plan, opened, as_path(dst), parse_size("5GB"), progress)
    return report


def quantize_checkpoint(
    src: StrPath,
    dst: StrPath,
    scheme: str,
    *,
    group_size: int | None = None,
    exclude: Patterns = None,
    include_head: bool = False,
    revision: str | None = None,
    progress: Progress = False,
) -> ConvertReport:
    """Do what ``quantize`` does from file to file, a few rows at a time."""
    found = find_scheme(scheme, group_size)
    with collector_paused():
        opened = _open(src, as_path(dst), revision)
        plan = plan_quantized(opened.source(), found, exclude, include_head)
        _write(plan, opened, as_path(dst), parse_size("5GB"), progress)
    return ConvertReport(tuple(plan.manifest.layers), _plain_keys(plan.manifest), ())


def _open(src: StrPath, dst: Path, revision: str | None) -> Opened:
    opened = open_source(src, revision, everything=True)
    with reporting("save", dst):
        require_apart(opened.path, opened.files, dst)
    return opened


def _write(
    plan: Plan,
    opened: Opened,
    dst: Path,
    limit: int,
    progress: Progress,
    keeps_layout: bool = False,
) -> None:
    if not (plan.manifest.layers or opened.is_quantized):
        _refuse_swapped(opened.path, dst)
    if opened.checkpoint:
        plan = replace(plan, require_unchanged=Watch(opened.checkpoint).require_unchanged)
        verify_checksums(opened.checkpoint, progress=progress)
    with reporting("read", opened.path):
        copied = travelling(opened.path, opened.files, keeps_layout)
        access = Access().within(file for file in opened.files if not is_remote(file))
    # Of the files that both have, only the config depends on the target.
    config = {name: data for name, data in plan.side_files.items() if name == CONFIG}
    side_files = plan.side_files | copied | config
    plan = replace(plan, side_files=side_files, converted=True, access=access)
    write_plan(plan, dst, limit, progress=progress)


def _refuse_swapped(src: Path, dst: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            quantized = open_source(dst).is_quantized
    except QuantkeepError as error:
        quantized = isinstance(error, UnsupportedError)  # Its method is one that we cannot read.
    if quantized:
        raise UsageError(
            f"{src} holds only floats, and they would replace the quantized checkpoint in {dst}. "
            "The source comes first. If that is what you meant, remove the destination."
        )


def _split(source: Source) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the keys of the quantized weights, and those of the plain tensors."""
    plain = {key: None for key, weight in source.weights.items() if callable(weight.base)}
    return tuple(key for key in source.weights if key not in plain), tuple(plain)


def _to_float(
    source: Source, dtype: torch.dtype | None, strict: bool
) -> tuple[Plan, ConvertReport]:
    plan = plan_export(source.admit(strict), dtype)
    return plan, ConvertReport(*_split(source), tuple(source.calibrated))


def _to_compressed_tensors(
    source: Source, dst: Path, dtype: torch.dtype | None, allow_lossy: bool
) -> tuple[Plan, ConvertReport]:
    with reporting("save", dst):
        is_file = is_single_file(dst)
    if is_file:
        raise UsageError("compressed-tensors needs a config.json, so give a folder to write to.")
    planned = plan_compressed_tensors(source, dtype, allow_lossy)
    kept = tuple(key for key in source.weights if key not in planned.converted)
    report = ConvertReport(planned.converted, kept, planned.dropped, planned.errors, planned.losses)
    return planned.plan, report


def _to_quantkeep(opened: Opened) -> tuple[Plan, ConvertReport]:
    """Store the same tensors, with checksums and a description of each quantized weight."""
    if opened.checkpoint is None:
        assert opened.legacy is not None
        plan = plan_save(opened.legacy.state)
        plan.manifest.blueprint = opened.legacy.blueprint
        return plan, ConvertReport(tuple(plan.manifest.layers), _plain_keys(plan.manifest), ())
    plan = plan_copy(opened.checkpoint)
    return plan, ConvertReport(tuple(plan.manifest.layers), _plain_keys(plan.manifest), ())


def _plain_keys(manifest: Manifest) -> tuple[str, ...]:
    keys = manifest.floats or (manifest.state or model_state(manifest)).keys
    return tuple(key for key in keys if key not in manifest.layers)
