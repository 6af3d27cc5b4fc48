"""Carrying the calibrated scales of the KV cache, which belong to attention and to no weight."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import join, named_values, places
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import CorruptCheckpointError
from quantkeep.formats import modelopt
from quantkeep.formats.protocol import StoredFiles
from quantkeep.tensors.loader import TensorLoader
from quantkeep.weights.source import Source

# Servers read these keys without defaults.
_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
_CARRIED = re.compile(
    r"(?P<attention>.+?)\.(?:(?P<projection>[kv])_proj\.(?:[kv]|output)|(?P<own>kv|k|v))"
    r"_(?P<kind>scale|zero_point)"
)
"""ModelOpt and older tools keep them on the projections, and the oldest have one for both."""
_OTHERS = re.compile(r"(.+?)\.(?:\w_proj\.)?(?:q_scale|prob_scale|[kv]_bias)")


class Cache(NamedTuple):
    scheme: dict[str, Any] | None
    tensors: dict[str, torch.Tensor]
    whole: frozenset[str]
    """The attention modules that have no other calibrated scale."""


def cache_of(source: Source) -> Cache:
    checkpoint = source.checkpoint
    if checkpoint is None or not source.calibrated:
        return Cache(None, {}, frozenset())
    is_model = bool(checkpoint.manifest.modules)
    scheme, stored = _of_model(source, checkpoint) if is_model else _of_files(checkpoint)
    tensors, modules = {}, set()
    for found in filter(None, map(_CARRIED.fullmatch, stored if scheme else ())):
        value = TensorLoader(checkpoint, Registry()).tensor(stored[found[0]]).detach()
        if not math.isfinite(value.float().sum().item()):
            raise CorruptCheckpointError(f"{source.path}: the scale {found[0]!r} is not finite.")
        modules.add(found["attention"])
        for side in found["projection"] or found["own"]:
            key = f"{found['attention']}.{side}_{found['kind']}"
            tensors[key] = value.reshape(value.shape or 1).clone()
    modules -= {found[1] for found in filter(None, map(_OTHERS.fullmatch, stored))}
    return Cache(scheme if tensors else None, tensors, frozenset(modules))


class _Scales(NamedTuple):
    scheme: dict[str, Any] | None
    stored: Mapping[str, str]
    """The name of each tensor, by its key."""


def _of_files(checkpoint: Checkpoint) -> _Scales:
    return _Scales(_scheme(StoredFiles(checkpoint)), {key: key for key in checkpoint.homes})


def _of_model(source: Source, checkpoint: Checkpoint) -> _Scales:
    """Of live models, only those of compressed-tensors state their cache's scheme."""
    schemes, stored = [], dict[str, str]()
    for _, path, _, record in places(checkpoint.manifest.modules):
        try:
            state = named_values(record.adapters.get("compressed_tensors.attention"))
            scheme = named_values(state.get("scheme"))
        except ValueError as error:
            raise CorruptCheckpointError(
                f"{source.path}: the cache of {path!r}: {error}."
            ) from None
        if scheme:
            schemes.append(scheme)
            stored |= {
                join(source.renamed.get(path, path), local): name
                for local, name in record.parameters.items()
                if name and not (scheme.get("symmetric") and local.endswith("zero_point"))
            }
    is_shared = bool(schemes) and all(scheme == schemes[0] for scheme in schemes)
    return _Scales(_FP8 | schemes[0] if is_shared else None, stored)


def _scheme(files: StoredFiles) -> dict[str, Any] | None:
    settings = modelopt.settings_of(files) or files.quantization
    stated = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(stated, dict):
        return _FP8 | stated
    is_fp8 = str(stated).upper() == "FP8" if stated else files.method in ("fp8", "fbgemm-fp8")
    return _FP8 if is_fp8 else None
