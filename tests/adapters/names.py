"""Every class and function that the adapters name."""

import ast
import importlib
import inspect
import pkgutil

from quantkeep import adapters
from quantkeep.adapters import upstream

MODULES = [
    module.name for module in pkgutil.walk_packages(adapters.__path__, "quantkeep.adapters.")
]


def spelled_in(module):
    """Find ``home.name`` and ``home["name"]``, which inside a function no import would check."""
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        match node:
            case ast.Attribute(ast.Name(home), name) | ast.Subscript(
                ast.Name(home), ast.Constant(name)
            ) if isinstance(vars(module).get(home), upstream.Upstream):
                yield vars(module)[home][name]


def rows_of(tools):
    """The ``tools``, llm-compressor and auto-round, patch transformers when they are imported."""
    rows = {row for name in MODULES for row in spelled_in(importlib.import_module(name))}
    rows = rows.union(*upstream._namesakes.values())
    return {
        row for row in rows if row.places[0].startswith(("llmcompressor", "auto_round")) == tools
    }
