"""Weights on the disk that cannot be swapped in and out, and so stay mapped."""

from typing import Any

from torch import nn

from quantkeep.container.checksums import Watch


class MappedWatch:
    """A forward pre-hook that raises once such weights' file has been overwritten."""

    def __init__(self, watch: Watch | None = None) -> None:
        self._watch = watch

    def __call__(self, *hook_arguments: object) -> None:
        if self._watch:
            self._watch.require_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of the model has weights of its own.


def require_files_unchanged(model: nn.Module) -> None:
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, MappedWatch):
                hook()
