"""The attributes that a skeleton sets differently on purpose, and so keeps."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import QuantkeepError
from quantkeep.models.attachments import own_attributes, unwrap
from quantkeep.models.attributes import is_plain, leaves
from quantkeep.models.config import build_skeleton, config_of
from quantkeep.models.walk import walk

Choices = Callable[[str, str], bool]
"""Tells, by a module's path in the float model and an attribute's name, whether it is kept."""

_OF_TRAINING = re.compile(
    r".*(dropout|pdrop|layerdrop|drop_(p|prob|rate|path)).*|.*_token_id|padding_idx|use_cache"
)
_SIZE = re.compile(r"(.*_)?(n?heads?|dims?|size|features|channels|groups)(_.*)?")
_INCIDENTAL = ("dtype", "architectures", "transformers_version", "_diffusers_version")


def is_size(name: str, value: Any) -> bool:
    """Tensor parallelism has users divide these by the number of ranks."""
    return type(value) is int and bool(_SIZE.fullmatch(name))


def no_choices(path: str, name: str) -> bool:
    return False


def choices_of(skeleton: nn.Module, checkpoint: Checkpoint) -> Choices:
    """Find what follows from a config that differs, by building the saved one beside it.

    Without two configs to compare, what only matters to training is known by its name.
    """
    saved = checkpoint.manifest.model_config
    try:
        recorded = config_of(unwrap(skeleton))
        if saved is None or recorded is None:
            return _by_name
        if _essence(recorded) == _essence(saved):
            return no_choices
        reference = dict(walk(build_skeleton(saved, checkpoint.path, False, checkpoint)))
    except QuantkeepError:
        return _by_name
    differing = {
        (path, name)
        for path, module in walk(skeleton)
        if path in reference
        for name, value in own_attributes(module).items()
        if is_plain(value) and _outline(value) != _outline(vars(reference[path]).get(name, value))
    }
    return lambda path, name: (path, name) in differing


def _by_name(path: str, name: str) -> bool:
    return bool(_OF_TRAINING.fullmatch(name))


def _essence(recorded: ModelConfig) -> object:
    return {
        k: v for k, v in recorded.config.items() if k not in _INCIDENTAL
    }, recorded.implementations


def _outline(value: Any) -> list[str]:
    """The saved config's model is on the meta device, so its tensors have only shapes."""
    return [repr(x.shape if isinstance(x, torch.Tensor) else x) for x in leaves(value)]
