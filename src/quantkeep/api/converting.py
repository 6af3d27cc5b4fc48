"""From one checkpoint to another: ``convert``, and the command's other writers."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from quantkeep.api.carrying import with_belongings
from quantkeep.container.checksums import Watch, verify_checksums
from quantkeep.container.layout import as_path, is_single_file, parse_size, require_writable_format
from quantkeep.container.origins import require_apart
from quantkeep.container.reader import StrPath
from quantkeep.container.remote import reporting
from quantkeep.container.system import collector_paused
from quantkeep.errors import QuantkeepError, UnsupportedError, UsageError
from quantkeep.loaders.source import open_source
from quantkeep.progress import Progress
from quantkeep.quant.inputs import dynamic_inputs
from quantkeep.quant.selection import Patterns, Selection
from quantkeep.runtimes import runtime_named
from quantkeep.versions import blaming_old_libraries
from quantkeep.weights.schemes import find_scheme
from quantkeep.weights.source import Source
from quantkeep.writers import planner_for, quantized
from quantkeep.writers.floats import require_float_dtype
from quantkeep.writers.plan import ConvertReport, Options, Plan, write_plan


def convert(
    src: StrPath,
    dst: StrPath,
    *,
    to: str,
    dtype: torch.dtype | None = None,
    allow_lossy: bool = False,
    runtime: str | None = None,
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
        runtime: ``"transformers"``, ``"vllm"`` or ``"sglang"``: the only one that must load the
            result and get it right. Without it, none may get it silently wrong.
        max_shard_size: The most tensor bytes in each file.
        revision: The branch, tag or commit of a hub id.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Lists the layers that would lose something, with the reason.

    >>> torch.save({"bias": torch.ones(2)}, "legacy.pt")
    >>> convert("legacy.pt", "checkpoint", to="quantkeep").kept
    ('bias',)
    """
    planner, options = planner_for(to), Options(dtype, allow_lossy, runtime)
    require_float_dtype(dtype)
    return _run(src, dst, planner, options, max_shard_size, revision, progress)


def quantize_checkpoint(
    src: StrPath,
    dst: StrPath,
    scheme: str,
    *,
    group_size: int | None = None,
    exclude: Patterns = None,
    include_head: bool = False,
    include: Patterns = None,
    activations: str | None = None,
    to: str = "quantkeep",
    allow_lossy: bool = False,
    runtime: str | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> ConvertReport:
    """Do what ``quantize`` does from file to file, a few rows at a time."""
    found, selection = find_scheme(scheme, group_size), Selection(exclude, include, include_head)
    job = quantized.Job(found, selection, dynamic_inputs(found) if activations else None)
    target = planner_for(to)

    def planner(source: Source, options: Options) -> Plan:
        if to == "quantkeep":
            return quantized.plan(source, job)
        return target(quantized.rounded(source, job), options)

    return _run(src, dst, planner, Options(None, allow_lossy, runtime), "5GB", revision, progress)


@collector_paused()
@blaming_old_libraries()
def _run(
    src: StrPath,
    dst: StrPath,
    planner: Callable[[Source, Options], Plan],
    options: Options,
    max_shard_size: int | str,
    revision: str | None,
    progress: Progress,
) -> ConvertReport:
    """Open, plan, check, and only then write."""
    limit, dst = parse_size(max_shard_size), as_path(dst)
    with reporting("save", dst):
        require_writable_format(dst)
    if options.runtime is not None:
        runtime_named(options.runtime)
    source = open_source(src, revision, everything=True)
    with reporting("save", dst):
        require_apart(source.path, source.files, dst)
        options = replace(options, single_file=is_single_file(dst))
    plan = planner(source, options)
    if options.runtime and not plan.served:
        raise UsageError(f"{options.runtime} cannot load quantkeep's layout. Choose a target.")
    if not (plan.report.converted or source.is_quantized):
        _refuse_swapped(source.path, dst)
    if source.checkpoint:
        plan = replace(plan, require_unchanged=Watch(source.checkpoint).require_unchanged)
        verify_checksums(source.checkpoint, progress=progress)
    with reporting("read", source.path):
        plan = with_belongings(plan, source, dst, options.single_file)
        size = sum(file.stat().st_size for file in source.files)
    written = write_plan(plan, dst, limit, progress=progress)
    return replace(plan.report, size_before=size, size_after=written)


def _refuse_swapped(src: Path, dst: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_quantized = open_source(dst).is_quantized
    except QuantkeepError as error:
        is_quantized = isinstance(error, UnsupportedError)  # By a method that we cannot read.
    if is_quantized:
        raise UsageError(
            f"{src} holds only floats, and they would replace the quantized checkpoint in {dst}. "
            "The source comes first. If that is what you meant, remove the destination."
        )
