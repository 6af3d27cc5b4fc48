"""Writing float weights as an ordinary Hugging Face checkpoint."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import msgspec
import torch

from quantkeep.adapters.registry import Registry
from quantkeep.api.plans import Plan
from quantkeep.api.sources import Source
from quantkeep.container.manifest import Blueprint, Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.models.blueprint import config_files
from quantkeep.models.code import warn_of_patches
from quantkeep.quant.weights import Weight, stream
from quantkeep.tensors.encoder import to_blob
from quantkeep.tensors.memory import CODE_BY_DTYPE, dtype_name

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def require_float_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise UsageError(f"dtype must be a float dtype such as torch.bfloat16, not {dtype!r}.")


def plan_export(source: Source, dtype: torch.dtype | None) -> Plan:
    warn_of_patches(source.patched)
    drawn, omitted = true_ties(source.blueprint, source.weights)
    kept = [weight for key, weight in source.weights.items() if key not in omitted]
    dtypes = (w.dtype_for(dtype) for w in kept if w.dtype in FLOAT_DTYPES)
    drawn = with_dtype(drawn, next(dtypes, None), everywhere=dtype is not None)
    state = StateRecord(list(source.weights), {key: {"tensor": to} for key, to in omitted.items()})
    manifest = Manifest(Registry().versions(), state=state, blueprint=drawn)
    blobs = [float_blob(weight, dtype, source) for weight in kept]
    return Plan(manifest, blobs, dict(config_files(drawn, quantized=False)))


def with_dtype(
    drawn: Blueprint | None, dtype: torch.dtype | None, everywhere: bool
) -> Blueprint | None:
    """Name the dtype that transformers loads in, and with ``everywhere`` that of each sub-model."""
    if drawn is None or drawn.library != "transformers" or dtype is None:
        return drawn
    config = _with(drawn.config, "dtype", dtype_name(dtype)) if everywhere else drawn.config
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    return msgspec.structs.replace(drawn, config=config | {"dtype": dtype_name(dtype)})


def float_blob(weight: Weight, dtype: torch.dtype | None, source: Source) -> Blob:
    shape = weight.shape[::-1] if weight.turned else weight.shape
    like = torch.empty(shape, dtype=weight.dtype_for(dtype), device="meta")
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
