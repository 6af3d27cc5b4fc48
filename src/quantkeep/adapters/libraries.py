"""The quantization libraries that quantkeep recognizes, with an adapter or without one."""

import functools
import types
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from torch import nn

SCALARS = (type(None), bool, int, float, str)
_Result = TypeVar("_Result")


class Library(NamedTuple):
    package: str
    """The name that pip installs it by."""
    modules: tuple[str, ...]
    """Where its classes and functions are defined."""
    adapter: str | None = None
    """The module of this package whose ``ADAPTER`` covers it."""
    optional: bool = False
    """Whether some of its models restore without it, so that only a missing name refuses one."""
    marks: tuple[str, ...] = ()
    """Plain attributes that together show its work on a module which has nothing else of it."""


# A key begins every tag of its adapter, and so never changes. The longest module name wins.
LIBRARIES = {
    "torchao": Library("torchao", ("torchao",), "torchao.tensors"),
    "torchao_qat": Library(
        "torchao",
        (
            "torchao.quantization.qat",
            "torchao.prototype.qat",
            "torchao.quantization.linear_quant_modules",
        ),
        "torchao.qat",
    ),
    "torchao_pt2e": Library("torchao", ("torchao.quantization.pt2e",), "torchao.pt2e"),
    "quanto": Library("optimum-quanto", ("optimum.quanto",), "quanto"),
    "modelopt": Library("nvidia-modelopt", ("modelopt",), "modelopt"),
    "torch_ao": Library("torch", ("torch.ao", "torch.quantization"), "torch_ao"),
    "fx": Library("torch", ("torch.fx", "torch.export"), "fx"),
    "bitsandbytes": Library("bitsandbytes", ("bitsandbytes",), "bitsandbytes"),
    "hqq": Library("hqq", ("hqq",), "hqq"),
    "compressed_tensors": Library(
        "compressed-tensors", ("compressed_tensors",), "compressed_tensors"
    ),
    "llmcompressor": Library("llmcompressor", ("llmcompressor",), "llmcompressor", optional=True),
    "auto_round": Library(
        "auto-round",
        ("auto_round", "auto_round_extension"),
        "auto_round",
        optional=True,
        marks=("act_bits", "bits", "data_type", "group_size", "scale_dtype"),
    ),
    "peft": Library("peft", ("peft",), "peft"),
    "transformers": Library(
        "transformers",
        ("transformers.quantizers", "transformers.utils.quantization_config"),
        "transformers",
    ),
    "diffusers": Library("diffusers", ("diffusers.quantizers",), "diffusers"),
    "quantkeep": Library(
        "quantkeep",
        tuple(f"quantkeep.quant.{name}" for name in ("packed", "quantizer", "fake", "casts")),
        "builtin",
    ),
    # Known only so that their models are refused, instead of being taken for a user's own classes.
    "aimet": Library("aimet-torch", ("aimet_torch",)),
    "aqlm": Library("aqlm", ("aqlm",)),
    "auto_gptq": Library("auto-gptq", ("auto_gptq",)),
    "awq": Library("autoawq", ("awq",)),
    "brevitas": Library("brevitas", ("brevitas",)),
    "gptqmodel": Library("gptqmodel", ("gptqmodel",)),
    "neural_compressor": Library("neural-compressor", ("neural_compressor",)),
    "nncf": Library("nncf", ("nncf",)),
    "pytorch_quantization": Library("pytorch-quantization", ("pytorch_quantization",)),
    "quark": Library("amd-quark", ("quark",)),
}

_BY_MODULE = {module: name for name, library in LIBRARIES.items() for module in library.modules}


@cache
def library_of(module_name: object) -> str | None:
    """Name the library that a ``__module__`` belongs to."""
    name = module_name if isinstance(module_name, str) else ""
    while name and name not in _BY_MODULE:
        name = name.rpartition(".")[0]
    return _BY_MODULE.get(name)


def by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    """Cache a fact about classes. Libraries make classes at run time, so the cache is bounded."""
    return functools.lru_cache(maxsize=4096)(function)


@by_class
def class_libraries(cls: type) -> frozenset[str]:
    """Name the libraries that a class and its bases come from."""
    return frozenset(filter(None, (library_of(base.__module__) for base in cls.__mro__)))


def own_class(cls: type) -> type:
    """FSDP2 gives each module that it shards a subclass, which is no part of the architecture."""
    sharded = len(cls.__bases__) == 2 and cls.__bases__[0].__name__ == "FSDPModule"
    return cls.__bases__[1] if sharded else cls


def qualified(cls: type) -> str:
    """Name a class alike in all processes. A spawned one imports the script as ``__mp_main__``."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def libraries_in(value: Any, depth: int = 3) -> set[str]:
    """Name the libraries that a value, or anything just inside it, comes from."""
    inside: Iterable[Any] = ()
    if isinstance(value, type):
        return set(class_libraries(value))
    if isinstance(value, types.FunctionType):
        # The globals tell where it was written. functools.wraps rewrites __module__.
        return set(filter(None, [library_of(value.__globals__.get("__name__"))]))
    if isinstance(value, types.MethodType):
        inside = [value.__func__]
    elif isinstance(value, functools.partial):
        inside = [value.func]
    elif isinstance(value, nn.modules.module._WrappedHook):
        inside = [value.hook]
    elif isinstance(value, dict):
        inside = value.values()
    elif isinstance(value, list | tuple | set):
        inside = value
    found = set(class_libraries(type(value)))
    for item in inside if depth else ():
        if type(item) not in SCALARS:
            found |= libraries_in(item, depth - 1)
    return found
