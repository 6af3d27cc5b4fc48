"""``save``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantkeep.container.layout import as_path, parse_size
from quantkeep.container.reader import StrPath
from quantkeep.container.system import collector_paused
from quantkeep.errors import UsageError
from quantkeep.models.parallel import spans_ranks
from quantkeep.progress import Progress
from quantkeep.writers.floats import plan_floats, require_float_dtype
from quantkeep.writers.plan import write_plan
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
    progress: Progress = False,
) -> None:
    """Save a model or a state dict exactly, without pickle, replacing any checkpoint at ``path``.

    The model is left unchanged. Whenever the save fails or is killed, the old checkpoint or the
    new one is there, whole.

    Args:
        model_or_state_dict: A module, quantized or not, or a mapping with string keys.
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
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    Raises:
        UnsupportedError: Something could not be restored exactly. Nothing has been written.
            Or another thread changed a tensor meanwhile, and the old checkpoint stays.
        StorageError: The disk is full, or refused a write.

    >>> save(nn.Linear(4, 4), "checkpoint", extra={"step": 100})
    """
    limit = parse_size(max_shard_size)
    require_float_dtype(dtype)
    if dtype is not None and not dequantize:
        raise UsageError("dtype needs dequantize=True, since an exact save casts nothing.")
    if dequantize and extra is not None:
        raise UsageError("A float export holds only the model's weights. Save extra separately.")
    if collective is None:
        collective = spans_ranks(model_or_state_dict, extra) and not dequantize
    if collective:
        if dequantize:
            raise UsageError("Ranks cannot export floats together. Save, then convert the result.")
        from quantkeep.distributed.saving import save_together

        return save_together(model_or_state_dict, extra, path, durable, progress)
    with collector_paused():
        if not dequantize:
            plan = plan_save(model_or_state_dict, extra)
        else:
            plan = plan_floats(model_or_state_dict, dtype, strict)
        write_plan(plan, as_path(path), limit, durable=durable, progress=progress)
    return None
