"""``save`` and ``save_async``."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import nn

from quantkeep.api.pipelines import plan_pipeline
from quantkeep.container.layout import as_path, is_single_file, parse_size
from quantkeep.container.reader import StrPath
from quantkeep.container.system import collector_paused
from quantkeep.errors import UsageError
from quantkeep.loaders.tokenizer import given_files
from quantkeep.models.parallel import spans_ranks
from quantkeep.models.pipelines import gathered, is_live_pipeline
from quantkeep.progress import Progress
from quantkeep.writers.floats import plan_floats, require_float_dtype
from quantkeep.writers.plan import Plan, write_in_background, write_plan
from quantkeep.writers.quantkeep import (
    plan_save,
)


def save(
    model_or_state_dict: nn.Module | Mapping[str, Any],
    path: StrPath,
    *,
    max_shard_size: int | str = "5GB",
    extra: Mapping[str, Any] | None = None,
    durable: bool = True,
    dequantize: bool = False,
    dtype: torch.dtype | None = None,
    strict: bool = False,
    collective: bool | None = None,
    reuse: StrPath | None = None,
    tokenizer: Any = None,
    progress: Progress = False,
) -> None:
    """Save a model or a state dict exactly, without pickle, replacing any checkpoint at ``path``.

    The model is left unchanged. Whenever the save fails or is killed, the old checkpoint or the
    new one is there, whole.

    Args:
        model_or_state_dict: A module, quantized or not, a mapping with string keys, or a
            diffusers pipeline.
        path: A folder, or one file if it ends in ``.safetensors``. Either may be a URL.
        max_shard_size: The most tensor bytes in each of a folder's files.
        extra: More state to commit with the weights, such as an optimizer's. See ``load_extra``.
        durable: Wait until the disk has the data. Without that, a save still survives a killed
            process, but not a power cut.
        dequantize: Write the float model instead, as an ordinary checkpoint that any tool opens.
        dtype: With ``dequantize``, the dtype of all float tensors.
        strict: With ``dequantize``, raise where calibrated activation scales would be lost.
        collective: Whether every rank makes this call, and each writes its own part to one file.
            That is the default for DDP and for anything that holds a ``DTensor``.
        reuse: An earlier checkpoint, which may be ``path`` itself. Files whose tensors have not
            changed are shared with it, by hard link or by a store's own copy. The first such save
            sorts frozen tensors into files of their own, and later ones share those.
        tokenizer: One to commit with the weights: itself, a processor, its folder or its hub id.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Something could not be restored exactly. Nothing has been written.
            Or another thread changed a tensor meanwhile, and the old checkpoint stays.
        StorageError: The disk is full, or refused a write.

    >>> save(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    """
    job = _Job(path, extra, max_shard_size, durable, collective, reuse, tokenizer, progress)
    _save(model_or_state_dict, job, _Export(dequantize, dtype, strict), in_background=False)


def save_async(
    model_or_state_dict: nn.Module | Mapping[str, Any],
    path: StrPath,
    *,
    max_shard_size: int | str = "5GB",
    extra: Mapping[str, Any] | None = None,
    durable: bool = True,
    dequantize: bool = False,
    dtype: torch.dtype | None = None,
    strict: bool = False,
    collective: bool | None = None,
    reuse: StrPath | None = None,
    tokenizer: Any = None,
    progress: Progress = False,
) -> Future[None]:
    """Like ``save``, but return as soon as the state is copied, and write it in the background.

    The checkpoint holds the state at the time of the call. The memory for the copy is kept for the
    next call, which first waits for this save, as any other save does. So does the process's exit.

    Refusals are raised here. A failure of the write is logged, and raised by the future's
    ``result``. If nobody has asked by then, the next call raises it instead of saving.

    >>> pending = save_async(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    >>> pending.result()
    """
    job = _Job(path, extra, max_shard_size, durable, collective, reuse, tokenizer, progress)
    return _save(model_or_state_dict, job, _Export(dequantize, dtype, strict), in_background=True)


class _Job(NamedTuple):
    path: StrPath
    extra: Mapping[str, Any] | None
    max_shard_size: int | str
    durable: bool
    collective: bool | None
    reuse: StrPath | None
    tokenizer: Any
    progress: Progress


class _Export(NamedTuple):
    dequantize: bool
    dtype: torch.dtype | None
    strict: bool

    def plan(self, source: Any, extra: Any) -> Plan:
        if self.dequantize:
            return plan_floats(source, self.dtype, self.strict)
        return plan_save(source, extra)


def _save(item: Any, job: _Job, export: _Export, in_background: bool) -> Any:
    path, extra, max_shard_size, durable, collective, reuse, tokenizer, progress = job
    limit, earlier = parse_size(max_shard_size), None if reuse is None else as_path(reuse)
    _check_export(export.dequantize, export.dtype, extra, collective)
    if is_live_pipeline(item):
        _check_pipeline(item, extra, tokenizer, collective)
        with collector_paused():
            whole = plan_pipeline(item, as_path(path), export.plan, extra)
            return (whole.start if in_background else whole.write)(
                limit, durable, progress, earlier
            )
    files = _tokenizer_files(tokenizer, path)
    if _is_collective(collective, export.dequantize, item, extra):
        from quantkeep.distributed.saving import save_together, start_together

        together = start_together if in_background else save_together
        return together(item, extra, path, durable, progress, earlier, files)
    with collector_paused():
        plan = export.plan(item, extra)
        plan.side_files.update(files)
        write = write_in_background if in_background else write_plan
        return write(plan, as_path(path), limit, durable=durable, progress=progress, reuse=earlier)


def _check_pipeline(pipeline: Any, extra: object, tokenizer: Any, collective: bool | None) -> None:
    if tokenizer is not None:
        raise UsageError("A pipeline is saved with its own tokenizers. Leave tokenizer out.")
    if _is_collective(collective, False, gathered(pipeline), extra):
        raise UsageError(
            "Ranks save one model together, and not a pipeline. Save the model that trains, or "
            "with DDP let one rank save the pipeline, with collective=False."
        )


def _tokenizer_files(tokenizer: Any, path: StrPath) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    if is_single_file(as_path(path)):
        raise UsageError(f"{path} is one file, with no place for a tokenizer. Give a folder.")
    return given_files(tokenizer)


def _check_export(dequantize: bool, dtype: object, extra: object, collective: bool | None) -> None:
    require_float_dtype(dtype)
    if dtype is not None and not dequantize:
        raise UsageError("dtype needs dequantize=True, since an exact save casts nothing.")
    if dequantize and extra is not None:
        raise UsageError("A float export holds only the model's weights. Save extra separately.")
    if dequantize and collective:
        raise UsageError("Ranks cannot export floats together. Save, then convert the result.")


def _is_collective(asked: bool | None, dequantize: bool, *sources: object) -> bool:
    return not dequantize and spans_ranks(*sources) if asked is None else asked
