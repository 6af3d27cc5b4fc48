"""Keeping a tensor subclass out of TorchScript's files.

Its writer copies a tensor's storage without asking the class, and a wrapper's storage has no
memory. The file then holds zeros, or the process crashes. Neither compiling nor writing calls any
method of the tensor, so the check has to go in front of the writer.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from quantkeep.errors import UnsupportedError

_JIT: Any = torch._C
_WRITERS = ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")
_ONNX_STATE = ("torch.onnx._internal.torchscript_exporter._globals", "torch.onnx._globals")


def is_writing_onnx() -> bool:
    """Unlike ``is_in_onnx_export``, this is only for ``dynamo=False``, and imports nothing."""
    return any(
        name in sys.modules and sys.modules[name].GLOBALS.in_onnx_export for name in _ONNX_STATE
    )


def refuse_in_torchscript_files(cls: type[torch.Tensor]) -> None:
    """Compiled code still runs in memory, and whatever holds no such tensor is saved as ever."""
    for owner in (_JIT.ScriptModule, _JIT.ScriptFunction):
        for name in _WRITERS:
            if write := getattr(owner, name, None):
                setattr(owner, name, _checked(write, cls))


def _checked(write: Callable[..., Any], cls: type[torch.Tensor]) -> Callable[..., Any]:
    @functools.wraps(write)
    def checked(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        for name, value in _held(compiled):
            if any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                raise UnsupportedError(
                    f"A TorchScript file cannot hold {name}, a {cls.__name__}. Call "
                    "quantkeep.dequantize on the model before compiling it, or use quantkeep.save."
                )
        return write(compiled, *args, **kwargs)

    return checked


def _held(compiled: Any) -> Iterator[tuple[str, object]]:
    if isinstance(compiled, _JIT.ScriptFunction):
        graphs = [compiled.graph]
    else:
        found = _JIT._jit_debug_module_iterators(compiled)
        yield from ((repr(name), value) for name, value in found["named_attributes_r"])
        modules = (module for _, module in found["named_modules"])
        graphs = [m._get_method(name).graph for m in modules for name in m._method_names()]
    # Tracing and freezing make constants of tensors.
    for graph in graphs:
        for node in graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                yield "a constant", node.t("value")
