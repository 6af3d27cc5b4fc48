"""An intercepted call, and the questions that every handler asks."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from quantkeep.adapters.libraries import LIBRARIES, libraries_in, library_of
from quantkeep.adapters.registry import Registry
from quantkeep.container.layout import known_heads
from quantkeep.container.manifest import Manifest
from quantkeep.container.reader import open_checkpoint
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.attachments import all_tensors
from quantkeep.models.library_state import find_library_state
from quantkeep.tensors.saver import PLAIN
from quantkeep.tensors.types import Trusted

_NOT_QUANTIZERS = {"peft", "fx"}
_GO_BETWEENS = ("quantkeep", "transformers", "diffusers", "peft", "accelerate", "huggingface_hub")


class Checkpointing(NamedTuple):
    """How the ``Trainer``'s checkpoints are written."""

    background: bool = False
    reuse: bool = False


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    trusted: tuple[Trusted, ...]
    checkpointing: Checkpointing

    @property
    def receiver(self) -> Any:
        """The instance or the class."""
        return self.args[0]

    def proceed(self) -> Any:
        """Let the library handle it."""
        return self.function(*self.args, **self.kwargs)

    def again(self, **changes: Any) -> Any:
        """Let the library handle it, with some arguments changed."""
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        rest = bound.arguments.setdefault("kwargs", {})
        for name, value in changes.items():
            (bound.arguments if name in bound.signature.parameters else rest)[name] = value
        return self.function(*bound.args, **bound.kwargs)

    def default(self, name: str) -> Any:
        return getattr(inspect.signature(self.function).parameters.get(name), "default", None)

    def is_from_a_tool(self) -> bool:
        """Whether this is a step in a quantization library's own save, which has its own loader."""
        frame: Any = sys._getframe()
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
            frame = frame.f_back
        caller = frame and library_of(frame.f_globals.get("__name__"))
        tools = {caller, *libraries_in(self.function)} - {None, *_GO_BETWEENS}
        if tools == {"modelopt"}:  # It wraps the saves of all models, and sees only to its own.
            modules = getattr(self.receiver, "model", self.receiver).modules()
            return any(s.library in tools for m in modules for s in find_library_state(m))
        return bool(tools)

    def options(self) -> dict[str, Any]:
        """Return by name the arguments that the caller gave, without the receiver."""
        signature = inspect.signature(self.function)
        given = dict([*signature.bind(*self.args, **self.kwargs).arguments.items()][1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(name, {})
        return given


def refuse_options(options: Mapping[str, Any], method: str) -> None:
    """Whatever is left and asks for something cannot be honoured."""
    unset: tuple[object, ...] = (None, False, (), {})
    asked = [
        name
        for name, value in options.items()
        if not any(type(value) is type(default) and value == default for default in unset)
    ]
    if asked:
        raise UnsupportedError(
            f"{method} cannot honour {listing(asked)} for a quantized checkpoint, which holds the "
            "model exactly as it was. Leave that out."
        )


def is_quantized(model: nn.Module) -> bool:
    """Whether the model has anything that a plain state dict would lose."""
    registered = Registry().module_types
    return any(
        any(left.library not in _NOT_QUANTIZERS for left in find_library_state(module))
        or any(_is_special(tensor) for tensor in all_tensors(module).values())
        or any(kind.capture(module) for kind in registered)
        for module in model.modules()
    )


def _is_special(tensor: Any) -> bool:
    # The libraries gather sharded tensors themselves.
    return type(tensor) not in PLAIN and not type(tensor).__module__.startswith("torch.distributed")


def holds_model(path: Path) -> bool:
    """Whether quantkeep wrote a model there that only quantkeep loads. Damage is an error."""
    heads = [path / name for name in known_heads()] if path.is_dir() else [path]
    return any(head.exists() for head in heads) and needs_quantkeep(open_checkpoint(path).manifest)


def needs_quantkeep(manifest: Manifest) -> bool:
    """A registered adapter may restore a mere hook, which leaves every weight a float."""
    tags = {tag for record in manifest.modules for tag in record.adapters}
    return manifest.quantized or any(tag.partition(".")[0] not in LIBRARIES for tag in tags)
