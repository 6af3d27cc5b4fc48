"""Save and restore any quantized PyTorch model: exactly, without pickle, never half-written.

The names in ``__all__``, here and in ``adapters`` and ``distributed``, are the public surface.
Those that need torch import it on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from quantkeep.api.reports import InspectReport, VerifyReport, inspect, verify
from quantkeep.container.layers import LayerReport
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LibraryError,
    ModelMismatchError,
    QuantkeepError,
    QuantkeepWarning,
    StorageError,
    UnsupportedError,
    UntrustedError,
    UsageError,
)

if TYPE_CHECKING:
    from quantkeep.api.comparing import DiffReport, LayerDiff, diff
    from quantkeep.api.converting import ConvertReport, convert
    from quantkeep.api.dequantizing import (
        dequantize,
        dequantize_on_save,
        dequantize_parameter,
        dequantized_state_dict,
    )
    from quantkeep.api.loading import load, load_extra, load_state_dict
    from quantkeep.api.quantizing import fake_quantize, freeze, quantize
    from quantkeep.api.saving import save
    from quantkeep.integrations.switch import (
        disable_huggingface_checkpointing,
        enable_huggingface_checkpointing,
    )
    from quantkeep.models.pickling import make_picklable
    from quantkeep.models.unpicklable import Unpicklable, find_unpicklable
    from quantkeep.quant.packed import QuantizedTensor
    from quantkeep.quant.quantizer import TensorQuantizer
    from quantkeep.tensors.storage import ShardSplit, split_into_shards, storage_id, storage_size

__version__ = "0.1.0"

__all__ = [
    "CheckpointNotFoundError",
    "ConvertReport",
    "CorruptCheckpointError",
    "DiffReport",
    "InspectReport",
    "LayerDiff",
    "LayerReport",
    "LibraryError",
    "ModelMismatchError",
    "QuantizedTensor",
    "QuantkeepError",
    "QuantkeepWarning",
    "ShardSplit",
    "StorageError",
    "TensorQuantizer",
    "Unpicklable",
    "UnsupportedError",
    "UntrustedError",
    "UsageError",
    "VerifyReport",
    "convert",
    "dequantize",
    "dequantize_on_save",
    "dequantize_parameter",
    "dequantized_state_dict",
    "diff",
    "disable_huggingface_checkpointing",
    "enable_huggingface_checkpointing",
    "fake_quantize",
    "find_unpicklable",
    "freeze",
    "inspect",
    "load",
    "load_extra",
    "load_state_dict",
    "make_picklable",
    "quantize",
    "save",
    "split_into_shards",
    "storage_id",
    "storage_size",
    "verify",
]

_LAZY = {
    "api.comparing": ("DiffReport", "LayerDiff", "diff"),
    "api.converting": ("ConvertReport", "convert"),
    "api.dequantizing": (
        "dequantize",
        "dequantize_on_save",
        "dequantize_parameter",
        "dequantized_state_dict",
    ),
    "api.loading": ("load", "load_extra", "load_state_dict"),
    "api.quantizing": ("fake_quantize", "freeze", "quantize"),
    "api.saving": ("save",),
    "integrations.switch": (
        "disable_huggingface_checkpointing",
        "enable_huggingface_checkpointing",
    ),
    "models.pickling": ("make_picklable",),
    "models.unpicklable": ("Unpicklable", "find_unpicklable"),
    "quant.packed": ("QuantizedTensor",),
    "quant.quantizer": ("TensorQuantizer",),
    "tensors.storage": ("ShardSplit", "split_into_shards", "storage_id", "storage_size"),
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
