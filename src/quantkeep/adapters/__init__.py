"""Teaching quantkeep a quantization library. docs/adapters.md is the guide.

The names in ``__all__`` are public. The modules of this package are not.
"""

from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, module_class
from quantkeep.adapters.registry import register_adapter
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.pieces import Cut
from quantkeep.tensors.types import Flat, TensorType, ValueType, enum_type, record_type

__all__ = [
    "Adapter",
    "Claim",
    "Cut",
    "Flat",
    "Layer",
    "ModuleType",
    "Rewrite",
    "TensorType",
    "ValueType",
    "enum_type",
    "module_class",
    "record_type",
    "register_adapter",
]
