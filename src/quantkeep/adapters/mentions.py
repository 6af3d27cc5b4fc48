"""What the code of a module's class does with attribute names."""

import dis
import inspect
import types
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from quantkeep.adapters.libraries import by_class

_FRAMEWORKS = ("torch.", "transformers.", "diffusers.", "huggingface_hub.", "peft.")
_ARCHITECTURES = ("transformers.models.", "diffusers.models.")
_BASES = ("diffusers.models.modeling_utils", "diffusers.models.cache_utils")


@by_class
def mentioned_by(cls: type) -> frozenset[str]:
    """Every attribute name that the methods of a module class mention."""
    return _union(cls.__mro__, _mentions) | {"forward"}


@by_class
def mentioned_by_framework(cls: type) -> frozenset[str]:
    """The names that only a library's base classes mention, and not the architecture itself."""
    own = [base for base in cls.__mro__ if not _is_framework(base.__module__)]
    return _union(cls.__mro__, _mentions) - _union(own, _mentions)


@by_class
def assigned_by_constructors(cls: type) -> frozenset[str]:
    codes = _codes(vars(base).get("__init__") for base in cls.__mro__)
    steps = (step for code in codes for step in dis.get_instructions(code))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


@by_class
def read_after_construction(cls: type) -> frozenset[str]:
    """The names that methods other than constructors read, with no default to fall back on."""
    bases = cls.__mro__[: cls.__mro__.index(nn.Module)]
    methods = [x for base in bases for name, x in vars(base).items() if name != "__init__"]
    steps = (step for code in _codes(methods) for step in dis.get_instructions(code))
    return frozenset(x.argval for x in steps if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))


@by_class
def scratch_of(cls: type) -> frozenset[str]:
    """The names that a forward assigns, and whose earlier values the class never reads."""
    assigned: set[str] = set()
    read: set[str] = set()
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for code in _codes(vars(base).values()):
            read.update(_strings(code))
            certain: set[str] = set()
            branch_end = 0
            for step in dis.get_instructions(code):
                if step.opcode in dis.hasjrel:
                    branch_end = max(branch_end, step.argval)
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in certain:
                    read.add(step.argval)
                elif step.opname == "STORE_ATTR" and code.co_name == "forward":
                    assigned.add(step.argval)
                    if step.offset >= branch_end:
                        certain.add(step.argval)
    return frozenset(assigned - read)


def _is_framework(home: str) -> bool:
    return home in _BASES or (home.startswith(_FRAMEWORKS) and not home.startswith(_ARCHITECTURES))


def _union(classes: Iterable[type], names: Callable[[type], frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*(names(cls) for cls in classes if cls not in (nn.Module, object)))


@by_class
def _mentions(cls: type) -> frozenset[str]:
    codes = _codes(vars(cls).values())
    return frozenset(name for code in codes for name in (*code.co_names, *_strings(code)))


def _strings(code: types.CodeType) -> list[str]:
    """As getattr and hasattr take them."""
    return [constant for constant in code.co_consts if isinstance(constant, str)]


def _codes(members: Iterable[object]) -> Iterator[types.CodeType]:
    for member in members:
        function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
        if isinstance(function, types.FunctionType):
            yield from nested_code(function.__code__)
            inner = inspect.unwrap(function)
            if inner is not function and isinstance(inner, types.FunctionType):
                yield from nested_code(inner.__code__)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
