"""From one checkpoint to another: ``convert``, and the command's other writers."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantkeep.api.carrying import with_belongings
from quantkeep.api.pipelines import convert_pipeline, denoiser_of, require_folder
from quantkeep.container.checksums import Watch, verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.layout import (
    SUFFIX,
    as_path,
    is_single_file,
    names_gguf,
    parse_size,
    require_writable_format,
)
from quantkeep.container.origins import require_apart
from quantkeep.container.pipelines import Pipeline, find_pipeline, is_delicate, naming
from quantkeep.container.reader import StrPath
from quantkeep.container.remote import reporting
from quantkeep.container.side_files import ADAPTER_CONFIG, has_vocabulary
from quantkeep.container.swap import read_json
from quantkeep.container.system import collector_paused
from quantkeep.errors import QuantkeepError, UnsupportedError, UsageError, listing, masked, warn
from quantkeep.formats.architecture import path_of
from quantkeep.loaders import lora, tokenizer as tokenizers
from quantkeep.loaders.source import open_source
from quantkeep.models.published import published
from quantkeep.progress import Progress
from quantkeep.quant.inputs import dynamic_inputs
from quantkeep.quant.selection import NOTHING_CHOSEN, NothingChosen, Patterns, Selection
from quantkeep.runtimes import diffusers, runtime_named
from quantkeep.versions import blaming_old_libraries
from quantkeep.weights.schemes import find_scheme
from quantkeep.weights.source import Source
from quantkeep.writers import TARGETS, planner_for, quantized
from quantkeep.writers.floats import require_float_dtype
from quantkeep.writers.plan import ConvertReport, Options, Plan, write_plan

_COMFY = "comfy-fp8"
_WITHOUT_ADAPTERS = ("gguf", "mlx", _COMFY)
"""The targets whose runtimes would pass over PEFT's files, and run the base alone."""


_Planner = Callable[..., Plan]
"""Takes a source and the options, and where it rounds floats a selection too."""


class _Job(NamedTuple):
    src: StrPath
    dst: Path
    to: str
    revision: str | None
    tokenizer: Any
    base: StrPath | None = None
    shard_limit: int = 5 * 10**9
    selection: Selection | None = None
    """Of the layers to round."""


def convert(
    src: StrPath,
    dst: StrPath,
    *,
    to: str | None = None,
    base: StrPath | None = None,
    tokenizer: Any = None,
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
        src: A checkpoint of quantkeep or of another tool: a folder, a file or a hub id. A
            diffusers pipeline gives a whole pipeline, or for ``comfy-fp8`` its denoiser.
        dst: A folder, a ``.gguf`` file, or for ``float``, ``quantkeep`` and ``comfy-fp8`` a
            ``.safetensors`` file.
        to: ``"float"``, ``"quantkeep"``, ``"compressed-tensors"``, ``"gguf"``, ``"mlx"``,
            ``"awq"``, ``"gptq"``, ``"bitsandbytes"`` or ``"comfy-fp8"``.
            A ``.gguf`` destination needs none.
        base: The model to merge into, where ``src`` is a LoRA that PEFT saved.
        tokenizer: One to take in the place of the source's: itself, its folder or its hub id.
        dtype: The dtype of float tensors. Codes and scales are never cast.
        allow_lossy: Go on where the target cannot hold a layer exactly, and report the error.
        runtime: The only one that must load the result and get it right, as ``check`` names
            it. Without it, none may get it silently wrong.
        max_shard_size: The most tensor bytes in each file.
        revision: The branch, tag or commit of a hub id.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Lists the layers that would lose something, with the reason.

    >>> torch.save({"bias": torch.ones(2)}, "legacy.pt")
    >>> convert("legacy.pt", "checkpoint", to="quantkeep").kept
    ('bias',)
    """
    to, target = _destination(to, as_path(dst), None)
    require_float_dtype(dtype)
    job = _Job(src, target, to, revision, tokenizer, base, parse_size(max_shard_size))
    # No layer is stored as it was, once an adapter is merged into it.
    planner = planner_for("float" if base is not None and to == "quantkeep" else to)
    return _run(job, planner, Options(dtype, allow_lossy, runtime), progress)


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
    to: str | None = None,
    tokenizer: Any = None,
    allow_lossy: bool = False,
    runtime: str | None = None,
    revision: str | None = None,
    progress: Progress = False,
) -> ConvertReport:
    """Do what ``quantize`` does from file to file, a few rows at a time."""
    found, selection = find_scheme(scheme, group_size), Selection(exclude, include, include_head)
    inputs = dynamic_inputs(found) if activations else None
    to, path = _destination(to, as_path(dst), "quantkeep")
    target = planner_for(to)
    if to == _COMFY and (found != find_scheme("fp8", None) or activations):
        raise UsageError(f"{to} holds only the scheme fp8, with no groups and no activations.")

    def planner(source: Source, options: Options, selection: Selection) -> Plan:
        if to == _COMFY:  # It rounds by itself, with one scale for a layer.
            return target(source, options, selection)
        job = quantized.Job(found, selection, inputs)
        if to == "quantkeep":
            return quantized.plan(source, job)
        return target(quantized.rounded(source, job), options)

    job = _Job(src, path, to, revision, tokenizer, selection=selection)
    return _run(job, planner, Options(None, allow_lossy, runtime), progress)


def _destination(to: str | None, dst: Path, usual: str | None) -> tuple[str, Path]:
    """Return the target, and the file or the folder that it makes."""
    with reporting("save", dst):
        if (to := to or ("gguf" if names_gguf(dst) else usual)) is None:
            raise UsageError(
                f"Say what to convert to (--to). The targets are {listing(TARGETS, 20)}."
            )
        if to != "gguf":
            require_writable_format(dst)
            if to == _COMFY and not is_single_file(dst):
                return to, dst / "model_fp8_scaled.safetensors"
        elif not names_gguf(dst):
            if is_single_file(dst) or dst.is_file():
                raise UsageError(f"{dst} is no name for a GGUF. End it in .gguf, or give a folder.")
            return to, dst / "model.gguf"
    return to, dst


@collector_paused()
@blaming_old_libraries()
def _run(job: _Job, planner: _Planner, options: Options, progress: Progress) -> ConvertReport:
    """Open, plan, check, and only then write."""
    if options.runtime is not None:
        runtime_named(options.runtime)
    part: Any = "denoiser" if job.to == _COMFY else "whole"
    path, left_out = locate(job.src, job.revision, everything=True, pipeline=part), list[str]()
    if (pipeline := find_pipeline(path)) and job.base is None:
        if job.to != _COMFY:
            return _run_pipeline(pipeline, job, planner, options, progress)
        denoiser = denoiser_of(pipeline)
        path, left_out = denoiser.path, [f"{x}/" for x in pipeline.components if x != denoiser.name]
    source, adapter = _sources(job, path)
    if pipeline and job.selection:  # Patterns may begin with the model's name.
        if not (own := job.selection.by_model({path.name: _layer_paths(source)}, ())):
            raise NothingChosen(NOTHING_CHOSEN)
        job = job._replace(selection=own[path.name])
    plan = _planned(job, source, adapter, planner, options, progress)
    if not (plan.report.converted or source.is_quantized):
        _refuse_swapped(source.path, job.dst)
    written = write_plan(plan, job.dst, job.shard_limit, progress=progress)
    return replace(plan.report, size_after=written, left_out=(*plan.report.left_out, *left_out))


def _run_pipeline(
    pipeline: Pipeline, job: _Job, planner: _Planner, options: Options, progress: Progress
) -> ConvertReport:
    """A model that has nothing to round, or for a packed target nothing packed, is copied."""
    require_folder(job.dst, pipeline.models)
    if job.tokenizer is not None:
        raise UsageError(f"{pipeline.path} is a pipeline, which keeps its own tokenizers.")
    pipeline.warn_of_absent()
    sources = pipeline.each(lambda model: open_source(model.path))
    chosen: Mapping[str, Selection | None]
    if job.selection:
        spared = [name for name, x in pipeline.models.items() if is_delicate(name, x.class_name)]
        layers = pipeline.each(lambda model: _layer_paths(sources[model.name]))
        chosen = job.selection.by_model(layers, spared)
    else:
        takes_floats = job.to in ("float", "quantkeep")
        chosen = {name: None for name, x in sources.items() if takes_floats or x.is_quantized}
    plans = {}
    for name, selection in chosen.items():
        own = job._replace(dst=job.dst / name, selection=selection)
        with naming(sources[name].path), suppress(NothingChosen):
            plans[name] = _planned(own, sources[name], None, planner, options, progress)
    if not plans:
        raise UsageError(
            NOTHING_CHOSEN
            if job.selection
            else f"{pipeline.path} holds only floats. For {job.to}, use `quantkeep quantize`."
        )
    if not (job.selection or any(source.is_quantized for source in sources.values())):
        for name, source in sources.items():
            _refuse_swapped(source.path, job.dst / name)
    by_diffusers = [name for name in plans if pipeline.models[name].library == "diffusers"]
    if by_diffusers and job.to not in ("float", "quantkeep", *diffusers.METHODS):
        warn(
            f"Diffusers has no loader for {job.to}, and will not load {listing(by_diffusers)}. "
            "Open the result with quantkeep.load and portable=True."
        )
    return convert_pipeline(pipeline, job.dst, plans, job.shard_limit, progress)


def _layer_paths(source: Source) -> list[str]:
    source = published(source)
    return [*dict.fromkeys(map(path_of, source.weights)), *source.architecture.stacks]


def _planned(
    job: _Job,
    source: Source,
    adapter: Source | None,
    planner: _Planner,
    options: Options,
    progress: Progress,
) -> Plan:
    """Plan one model with all that belongs to it, and verify what it will be read from."""
    dst = job.dst
    read = [each for each in (source, adapter) if each and each.checkpoint]
    with reporting("save", dst):
        for each in read:
            require_apart(each.path, each.files, dst)
        options = _with_tokenizer(replace(options, single_file=is_single_file(dst)), job, read)
    planner = partial(planner, selection=job.selection) if job.selection else planner
    plan = planner(lora.merged(adapter, source) if adapter else source, options)
    if options.runtime and not plan.served:
        raise UsageError(f"{options.runtime} cannot load quantkeep's layout. Choose a target.")
    checkpoints = [each.checkpoint for each in read if each.checkpoint]
    watches = list(map(Watch, checkpoints))

    def require_unchanged() -> None:
        for watch in watches:
            watch.require_unchanged()

    for checkpoint in checkpoints:
        verify_checksums(checkpoint, progress=progress)
    with reporting("read", source.path):
        plan = with_belongings(plan, source, dst, options, bool(adapter) or _holds_lora(source))
        size = sum(file.stat().st_size for each in read for file in each.files)
    base = masked(job.base or job.src) if adapter else None
    report = replace(plan.report, size_before=size, base=base)
    return replace(plan, require_unchanged=require_unchanged, report=report)


def _sources(job: _Job, path: Path) -> tuple[Source, Source | None]:
    """Return the model, and the adapter to merge into it."""
    with reporting("read", path):
        file = lora.adapter_file(path)
    if job.base is not None:
        if file is None:
            raise UsageError(
                f"{path} has no {ADAPTER_CONFIG} with its weights, so it is no adapter that PEFT "
                "saved. A model that holds its own LoRA needs no base."
            )
        adapter, source = open_source(file), open_source(job.base, everything=True)
        if source.model_config is None and lora.adapter_file(source.path) in source.files:
            raise UsageError(f"The base {source.path} is an adapter too. Give the whole model.")
        return source, adapter
    source = open_source(path)
    if file and file in source.files and job.to not in ("float", "quantkeep"):
        named = read_json(file.parent / ADAPTER_CONFIG).get("base_model_name_or_path")
        hint = f", which its config calls {named!r}" if named else ""
        raise UsageError(f"{path} holds only an adapter. Give its base (--base){hint}.")
    merges = file and job.to in _WITHOUT_ADAPTERS and not _holds_lora(source)
    return source, open_source(file) if file and merges else None


def _holds_lora(source: Source) -> bool:
    modules = source.checkpoint.manifest.modules if source.checkpoint else []
    return any(tag.startswith("peft.") for record in modules for tag in record.adapters)


def _with_tokenizer(options: Options, job: _Job, read: list[Source]) -> Options:
    """The caller's comes first, and then an adapter's, whose training may have added tokens."""
    source, given = read[0], {}
    if job.tokenizer is not None:
        if job.dst.suffix.lower() == SUFFIX and options.single_file:
            raise UsageError(
                f"{job.dst} is one file, with no place for a tokenizer. Give a folder."
            )
        given = tokenizers.given_files(job.tokenizer)
    elif read[1:] and has_vocabulary(own := tokenizers.files_beside(read[1])):
        given = own

    @cache
    def files() -> Any:
        found = given or tokenizers.files_beside(source)
        return tokenizers.with_description(found, source) if job.to == "gguf" else found

    return replace(options, tokenizer=files, new_tokenizer=bool(given))


def _refuse_swapped(src: Path, dst: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # A GGUF that stands for its folder is not replaced.
            is_quantized = (found := open_source(dst)).path == dst and found.is_quantized
    except QuantkeepError as error:
        is_quantized = isinstance(error, UnsupportedError)  # By a method that we cannot read.
    if is_quantized:
        raise UsageError(
            f"{src} holds only floats, and they would replace the quantized checkpoint in {dst}. "
            "The source comes first. If that is what you meant, remove the destination."
        )
