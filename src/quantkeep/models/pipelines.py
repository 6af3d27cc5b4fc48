"""A live diffusers pipeline, seen as one module with its models for children."""

import sys
from typing import Any

from torch import nn

from quantkeep.container.pipelines import numbered


class Models(nn.ModuleDict):
    """Each child is a whole model, with a config and an architecture of its own."""


def is_live_pipeline(item: object) -> bool:
    home = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return home is not None and isinstance(item, home.DiffusionPipeline)


def components_of(pipeline: Any) -> dict[str, Any]:
    """By their folders. ``pipeline.components`` raises for many a pipeline that runs."""
    found: dict[str, Any] = {}
    for name, value in pipeline.config.items():
        is_part = isinstance(value, tuple | list) and len(value) == 2 and not name.startswith("_")
        if not is_part or isinstance(part := getattr(pipeline, name, None), tuple | list | None):
            continue
        if type(part).__name__.startswith("MultiControlNet"):
            found |= dict(zip(numbered(name), part.nets, strict=False))
        else:
            found[name] = part
    return found


def gathered(item: Any) -> Any:
    """Return a pipeline's ``Models``, and anything else as it is."""
    if not is_live_pipeline(item):
        return item
    return Models({k: x for k, x in components_of(item).items() if isinstance(x, nn.Module)})


def handed_back(item: Any, result: nn.Module) -> Any:
    """Undo ``gathered`` after a change, which may have replaced a model."""
    if not isinstance(result, Models):
        return result
    for name, old in components_of(item).items():
        if name in result and result[name] is not old:
            item.register_modules(**{name: result[name]})
    return item
