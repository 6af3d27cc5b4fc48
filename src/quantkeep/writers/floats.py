"""Writing float weights as an ordinary Hugging Face checkpoint."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import Manifest, ModelConfig, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.formats.architecture import untied
from quantkeep.models.code import warn_of_patches
from quantkeep.models.config import config_files
from quantkeep.models.published import published
from quantkeep.models.source import from_model, from_state
from quantkeep.tensors.memory import CODE_BY_DTYPE, dtype_name, watch_versions
from quantkeep.tensors.saver import to_blob
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, stream
from quantkeep.writers.plan import ConvertReport, Options, Plan
from quantkeep.writers.serving import servable

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def require_float_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise UsageError(f"dtype must be a float dtype such as torch.bfloat16, not {dtype!r}.")


def plan(source: Source, options: Options) -> Plan:
    source, dtype = published(source), options.dtype
    source.check_floats(strict=not options.allow_lossy)
    warn_of_patches(source.patched)
    recorded, omitted = true_ties(source.model_config, source.weights)
    kept = [weight for key, weight in source.weights.items() if key not in omitted]
    dtypes = (w.dtype_for(dtype or source.running_dtype(w.key)) for w in kept)
    first = next((each for each in dtypes if each in FLOAT_DTYPES), None)
    recorded = with_dtype(recorded, first, everywhere=dtype is not None)
    state = StateRecord(list(source.weights), {key: {"tensor": to} for key, to in omitted.items()})
    manifest = Manifest(Registry().versions(), state=state, model_config=recorded)
    blobs = [float_blob(weight, dtype or _widened(weight, source), source) for weight in kept]
    plain = {key: None for key, weight in source.weights.items() if weight.is_plain}
    decoded = tuple(key for key in source.weights if key not in plain)
    report = ConvertReport(decoded, tuple(plain), tuple(source.calibrated))
    planned = Plan(manifest, blobs, dict(config_files(recorded, quantized=False)), report=report)
    return servable(planned, source.architecture, options.runtime) if options.runtime else planned


def _widened(weight: Weight, source: Source) -> torch.dtype | None:
    """A model's layers take the dtype that they will run in, where that loses no bit."""
    if source.model_config is None or not source.model_config.class_name:
        return None
    running = source.running_dtype(weight.key)
    return running if running.itemsize > weight.dtype.itemsize else None


def with_dtype(
    recorded: ModelConfig | None, dtype: torch.dtype | None, everywhere: bool
) -> ModelConfig | None:
    """Name the dtype that transformers loads in, and with ``everywhere`` that of each sub-model."""
    if recorded is None or recorded.library != "transformers" or dtype is None:
        return recorded
    config = _with(recorded.config, "dtype", dtype_name(dtype)) if everywhere else recorded.config
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    return msgspec.structs.replace(recorded, config=config | {"dtype": dtype_name(dtype)})


def float_blob(weight: Weight, dtype: torch.dtype | None, source: Source) -> Blob:
    like = torch.empty(weight.float_shape, dtype=weight.dtype_for(dtype), device="meta")
    if like.dtype not in CODE_BY_DTYPE:
        raise UnsupportedError(f"Safetensors cannot hold {weight.key!r}, of {like.dtype}.")
    return to_blob(weight.key, like, partial(stream, weight, dtype, source.release))


def true_ties(
    recorded: ModelConfig | None, weights: dict[str, Weight]
) -> tuple[ModelConfig | None, dict[str, str]]:
    """Return a config whose ties hold, and the keys that a loader will tie by itself."""
    if recorded is None:
        return None, {}
    identities: dict[str, Hashable] = {key: weight.identity for key, weight in weights.items()}
    ties = {target: source for target, source in recorded.ties.items() if target in weights}
    if all(identities[target] == identities.get(source) for target, source in ties.items()):
        return recorded, ties
    return msgspec.structs.replace(recorded, config=untied(recorded.config), ties={}), {}


def _with(config: Any, key: str, value: object) -> Any:
    """Set a key wherever the config and its sub-configs have it."""
    if not isinstance(config, dict):
        return config
    return {k: value if k == key else _with(item, key, value) for k, item in config.items()}


def plan_floats(
    source: nn.Module | Mapping[str, Any], dtype: torch.dtype | None = None, strict: bool = False
) -> Plan:
    if isinstance(source, nn.Module):
        weights = from_model(source)
        tensors = {**dict(source.named_parameters()), **dict(source.named_buffers())}
    else:
        weights, tensors = from_state(source), dict(source)
    planned = plan(weights, Options(dtype, allow_lossy=not strict))
    return replace(planned, require_unchanged=watch_versions(tensors))
