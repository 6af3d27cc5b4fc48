"""The names and literals that a stored graph may put into generated source.

``CodeGen._gen_python_code`` writes them into a string that is then run:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/fx/graph.py
"""

import keyword
import re
from typing import Any

import torch

from quantkeep.errors import UntrustedError

# ASCII only: Python normalizes other identifiers, so two spellings could be one name.
_IDENTIFIER = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")
_PATH_PART = re.compile(r"(?!__)[A-Za-z0-9_][A-Za-z0-9_-]*")
_IN_USE = frozenset({"self", "torch", "pytree", "fx_pytree", "getattr"})
"""What generated source refers to, and a variable must therefore not hide."""
_LITERALS = (
    *(type(None), bool, int, float, complex),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size),
)


def require(condition: object, what: str, value: object) -> None:
    if not condition:
        raise UntrustedError(f"{what} cannot be {value!r:.200}")


def is_identifier(name: Any) -> bool:
    return type(name) is str and bool(_IDENTIFIER.fullmatch(name)) and not keyword.iskeyword(name)


def require_identifier(name: Any, what: str) -> None:
    require(is_identifier(name), what, name)


def require_variable(name: Any, what: str) -> None:
    require(is_identifier(name) and name not in _IN_USE, what, name)


def require_node_name(name: Any) -> None:
    """FX names a node after its target, as in ``__and___1``, and itself avoids its globals."""
    plain = type(name) is str and name.isascii() and name.isidentifier()
    require(plain and name != "self", "A node's name", name)


def require_path(path: Any) -> None:
    plain = type(path) is str and all(map(_PATH_PART.fullmatch, path.split(".")))
    require(plain, "An attribute path", path)


def require_literal(value: Any) -> None:
    """Allow values whose ``repr`` is an expression for that value and nothing more."""
    # FX marks lines with comments, and drops any line on which it finds such a mark.
    plain = type(value) in _LITERALS or (type(value) is str and "#" not in value)
    require(plain, "A literal in a graph", value)
