"""Recognizing codes and scales that no reader has explained, by their names, dtypes and shapes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

_WITHOUT_READER = {"CODE_KEYS": [], "SCALE_KEYS": [r"weight_fake_quant\.scale"]}
"""The keys of torch.ao's training."""
_SCALE = re.compile(r"[a-z]?scal(es?|ers?|ing)\d*|sf|a(bs)?max|[a-z]?zeros?|zp", re.IGNORECASE)
_FILLER = re.compile(
    r"|[a-z]?weights?|kernel|q?data|codes|packed|quant\w*|inv|global|block|factors?|points?|fp8"
)
"""The words in which the keys of codes and of their scales may differ."""
_OF_ACTIVATIONS = re.compile(r"act|in|out|(k|v|kv|q|prob)_scale|scale_input")
_OF_EXPERTS = re.compile(r"expert|moe|_proj|weight", re.IGNORECASE)
_NO_WEIGHT = re.compile(r"bias|mask")
_INTEGERS = ("I8", "U8", "I16", "U16", "I32", "U32", "F4", "F6_E2M3", "F6_E3M2")

_NEAREST = 8
"""One scale is enough to refuse, and trying all would be quadratic in a flat state dict."""
LOOSE_REMEDY = (
    "Open the folder that has its config, or load the model with the tool that wrote it and save "
    "that with quantkeep"
)


class Stored(NamedTuple):
    dtype: str
    """As safetensors names it."""
    shape: tuple[int, ...]


def is_scale_name(name: str) -> bool:
    return any(map(_SCALE.fullmatch, re.split(r"[._]", name)))


def find_loose(
    tensors: Mapping[str, Stored],
    readers: list[ModuleType],
    quantized: bool,
    decoded: Iterable[str] = (),
) -> Iterator[tuple[str, str]]:
    """Yield each tensor that cannot pass as it is into a float model, with the reason.

    Args:
        tensors: Those that are no part of a described weight.
        readers: All of them, for the keys that their formats have.
        quantized: Whether a config says so. Otherwise 8-bit floats without a scale are a storage
            dtype, as in many diffusion checkpoints.
        decoded: The keys of the described weights.
    """
    known_codes, known_scales = (_known(readers, kind) for kind in ("CODE_KEYS", "SCALE_KEYS"))
    matrices = {
        key: tensor
        for key, tensor in tensors.items()
        if len(tensor.shape) > 1 and (tensor.dtype in _INTEGERS or tensor.dtype.startswith("F8"))
        if not _NO_WEIGHT.search(_name(key))
    }
    scales = _scales_of(matrices, tensors) if matrices else {}
    for key, tensor in tensors.items():
        is_weight = key in matrices and _is_weight(key, tensor.shape)
        if key in scales:
            yield key, f"holds codes, and {scales[key]!r} is a scale that no config explains"
        elif known_codes.search(key) or (is_weight and (quantized or tensor.dtype in _INTEGERS)):
            yield key, "holds codes, but no scale or setting that decodes them is there"
    layers = {_module(key) for key in decoded if _name(key) == "weight"}
    for key in tensors:
        beside = _module(key) in layers and not _OF_ACTIVATIONS.match(_name(key))
        if known_scales.search(key) or (beside and is_scale_name(_name(key))):
            yield key, "is a scale that no quantized weight uses"


def _known(readers: list[ModuleType], kind: str) -> re.Pattern[str]:
    ends = [getattr(reader, kind) for reader in readers if hasattr(reader, kind)]
    return re.compile(rf"(^|\.)({'|'.join(ends + _WITHOUT_READER[kind])})$")


def _scales_of(matrices: Mapping[str, Stored], tensors: Mapping[str, Stored]) -> dict[str, str]:
    """Find a scale for each matrix that has one: by their keys, or as a neighbour in its module."""
    by_stem: dict[tuple[str, ...], list[str]] = {}
    by_module: dict[str, list[str]] = {}
    named: dict[str, list[str]] = {}
    for key in tensors:
        if is_scale_name(key):
            by_stem.setdefault(_stem(key), []).append(key)
        if is_scale_name(_name(key)):
            named.setdefault(_module(key), []).append(key)
        elif not _NO_WEIGHT.search(_name(key)):
            by_module.setdefault(_module(key), []).append(key)
    found = {}
    for key, (dtype, shape) in matrices.items():
        near = by_stem.get(_stem(key), [])[:_NEAREST]
        # A module with other matrices may have scales of its own, such as CLIP's logit_scale.
        if _is_weight(key, shape) or dtype in _INTEGERS:
            near += named.get(_module(key), [])[:_NEAREST]
        if _is_weight(key, shape):
            others = by_module.get(_module(key), [])[: 4 * _NEAREST]
            near += [k for k in others if math.prod(tensors[k].shape) < math.prod(shape)]
        # Where a whole model was cast to 8-bit floats, its own scales were too.
        if scale := next((k for k in near if k != key and _apart(tensors[k].dtype, dtype)), None):
            found[key] = scale
    return found


def _is_weight(key: str, shape: tuple[int, ...]) -> bool:
    """A stack of experts may have any name."""
    is_stack = len(shape) > 2 and _OF_EXPERTS.search(key) and not is_scale_name(_name(key))
    return _name(key) == "weight" or bool(is_stack)


def _apart(scale: str, codes: str) -> bool:
    return scale != codes or codes in _INTEGERS


def _stem(key: str) -> tuple[str, ...]:
    words = re.split(r"[._]", key)
    return tuple(word for word in words if not (_FILLER.fullmatch(word) or _SCALE.fullmatch(word)))


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _name(key: str) -> str:
    return key.rpartition(".")[2]
