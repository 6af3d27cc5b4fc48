"""Writing float weights as an ordinary Hugging Face checkpoint."""

import fnmatch
import os
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from quantkeep.adapters.registry import Registry
from quantkeep.api.plans import Plan, write_plan
from quantkeep.api.sources import Source, from_checkpoint
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.layout import parse_size
from quantkeep.container.manifest import Blueprint, Manifest, StateRecord
from quantkeep.container.reader import Checkpoint, StrPath, open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.models.blueprint import config_files
from quantkeep.progress import Progress
from quantkeep.quant.weights import Weight, stream
from quantkeep.tensors.encoder import to_blob
from quantkeep.tensors.memory import CODE_BY_DTYPE, dtype_name

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NOT_COPIED = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.index.json", "*.index.*.json", ".*"),
    *("adapter_config.json", "hf_quant_config.json", "quantize_config.json", "recipe.yaml"),
    *("quantization_config.json", "quantization_map.json", "quanto_qmap.json", "quant_config.json"),
)
"""Weights, and files that describe weights which the export does not have."""


def require_float_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise UsageError(f"dtype must be a float dtype such as torch.bfloat16, not {dtype!r}.")


def export_checkpoint(
    src: StrPath,
    dst: StrPath,
    *,
    dtype: torch.dtype | None = None,
    strict: bool = False,
    revision: str | None = None,
    progress: Progress = False,
) -> None:
    """Stream a checkpoint into a float one. The source is only read."""
    require_float_dtype(dtype)
    checkpoint = open_checkpoint(locate(src, revision, everything=True))
    require_apart(checkpoint, Path(dst))
    check_references(checkpoint)
    if not checkpoint.sealed:
        raise UnsupportedError(
            f"{src} was written by another tool, so quantkeep cannot tell what is quantized in it. "
            "Load it with that tool, and pass the model to quantkeep.save with dequantize=True."
        )
    plan = plan_export(from_checkpoint(checkpoint).admit(strict), dtype)
    verify_checksums(checkpoint, keep=False, progress=progress)
    plan.side_files.update(side_files(checkpoint, skipped=plan.side_files.keys() & {"config.json"}))
    write_plan(plan, Path(dst), parse_size("5GB"), progress=progress)


def require_apart(checkpoint: Checkpoint, dst: Path) -> None:
    used = [checkpoint.path, *(shard.path for shard in checkpoint.shards)]
    used.append(checkpoint.shards[0].path.parent)
    if dst.exists() and any(os.path.samefile(dst, path) for path in used):
        raise UsageError(f"{dst} is where the source is. Choose another destination.")


def side_files(checkpoint: Checkpoint, skipped: set[str]) -> dict[str, Path]:
    """The tokenizer and whatever else lies beside a folder's weights."""
    found = sorted(checkpoint.path.iterdir()) if checkpoint.path.is_dir() else []
    return {
        path.name: path
        for path in found
        if path.is_file() and path.name not in skipped
        if not any(fnmatch.fnmatch(path.name, pattern) for pattern in _NOT_COPIED)
    }


def plan_export(source: Source, dtype: torch.dtype | None) -> Plan:
    drawn, omitted = true_ties(source.blueprint, source.weights)
    kept = [weight for key, weight in source.weights.items() if key not in omitted]
    dtypes = (w.dtype_for(dtype) for w in kept if w.dtype in FLOAT_DTYPES)
    if drawn and drawn.library == "transformers" and (first := next(dtypes, None)):
        config = _with(drawn.config, "dtype", dtype_name(dtype)) if dtype else drawn.config
        drawn = msgspec.structs.replace(drawn, config=config | {"dtype": dtype_name(first)})
    state = StateRecord(list(source.weights), {key: {"tensor": to} for key, to in omitted.items()})
    manifest = Manifest(Registry().versions(), state=state, blueprint=drawn)
    blobs = [float_blob(weight, dtype, source) for weight in kept]
    return Plan(manifest, blobs, dict(config_files(drawn, quantized=False)))


def float_blob(weight: Weight, dtype: torch.dtype | None, source: Source) -> Blob:
    like = torch.empty(weight.shape, dtype=weight.dtype_for(dtype), device="meta")
    if like.dtype not in CODE_BY_DTYPE:
        raise UnsupportedError(f"Safetensors cannot hold {weight.key!r}, of {like.dtype}.")
    return to_blob(weight.key, like, partial(stream, weight, dtype, source.release))


def true_ties(
    drawn: Blueprint | None, weights: dict[str, Weight]
) -> tuple[Blueprint | None, dict[str, str]]:
    """Return a config whose ties hold, and the keys that a loader will tie by itself."""
    if drawn is None:
        return None, {}
    identities: dict[str, Hashable] = {key: weight.identity for key, weight in weights.items()}
    ties = {target: source for target, source in drawn.ties.items() if target in weights}
    if all(identities[target] == identities.get(source) for target, source in ties.items()):
        return drawn, ties
    config = _with(drawn.config, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
    return msgspec.structs.replace(drawn, config=config, ties={}), {}


def _with(config: Any, key: str, value: object) -> Any:
    """Set a key wherever the config and its sub-configs have it."""
    if not isinstance(config, dict):
        return config
    return {k: value if k == key else _with(item, key, value) for k, item in config.items()}
