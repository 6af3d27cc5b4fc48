"""What a reader is given, and what it gives back."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry
from quantkeep.container.manifest import LayerRecord, View
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import CorruptCheckpointError
from quantkeep.formats.architecture import is_conv1d
from quantkeep.formats.records import name_of

_CONFIG_KEYS = ("quantization_config", "compression_config", "_name_or_path")
_MLX_KEYS = ("quantization", "quantize_activations")
FLOAT_NAMES = ("float32", "float16", "bfloat16", "float64")
_NUMBERS = {"F64": "d", "F32": "f", "F16": "e", "I64": "q", "I32": "i", "I16": "h", "I8": "b"}
_NUMBERS |= {"U64": "Q", "U32": "I", "U16": "H", "U8": "B", "BOOL": "?"}

Shapes = Callable[[dict[str, Any]], Mapping[str, tuple[int, ...]]]
"""Gives the shape of each weight in the architecture of a config, or nothing if it is unknown."""


@dataclass(frozen=True)
class Found:
    """What a reader made of a checkpoint. Every tensor that it does not mention is carried over."""

    layers: dict[str, LayerRecord] = field(default_factory=dict)
    """By the weight's key in the float model. Parts are stored keys, or names of ``views``."""
    used: set[str] = field(default_factory=set)
    """Stored keys that are no layer's part and mean nothing in a float model, such as settings."""
    calibrated: list[str] = field(default_factory=list)
    """The modules with calibrated activation scales."""
    turned: list[str] = field(default_factory=list)
    """The layers that are transposed from how the float model holds them."""
    views: dict[str, View] = field(default_factory=dict)

    def add_view(self, view: View) -> str:
        self.views[name := name_of(view)] = view
        return name

    def stored(self, layer: LayerRecord) -> list[str]:
        """The stored keys that a layer is made of."""
        return [self.views[x].base if x in self.views else x for x in layer.parts.values()]

    @property
    def taken(self) -> set[str]:
        """All the stored keys that are accounted for."""
        return self.used | {key for layer in self.layers.values() for key in self.stored(layer)}


@dataclass(frozen=True)
class StoredFiles:
    checkpoint: Checkpoint
    find_shapes: Shapes = lambda config: {}

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The float model's shapes. Finding them is slow, and ``inspect`` goes without."""
        return self.find_shapes(without_quantization(self.config))

    def is_conv1d(self, key: str) -> bool:
        return is_conv1d(self.config, key)

    def side_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object from beside the weights, or ``{}`` if there is no such file."""
        return self.checkpoint.side_json(name)

    @cached_property
    def has_side_files(self) -> bool:
        """False where the path names one file that its folder's configs are not for."""
        head = self.checkpoint.shards[0].path.name
        described = head.startswith(("model", "diffusion_pytorch_model", "pytorch_model"))
        return described or self.checkpoint.path.is_dir()

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.side_json("config.json") if self.has_side_files else {}

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The config's ``quantization_config``. MLX's own wins, as that one may be its source's."""
        if _is_mlx_s(own := self.config.get("quantization")):
            return own | {"quant_method": "mlx"}
        return quantization_of(self.config)

    @property
    def method(self) -> str | None:
        """Its ``quant_method``, in lower case and with hyphens."""
        method = self.quantization.get("quant_method")
        return None if method is None else str(method).strip().lower().replace("_", "-")

    @property
    def dtype(self) -> str | None:
        """The model's float dtype as its config has it, such as ``"bfloat16"``."""
        named = str(self.config.get("dtype") or self.config.get("torch_dtype"))
        return next((name for name in FLOAT_NAMES if name == named.removeprefix("torch.")), None)

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The metadata of all the shards' headers."""
        return {k: v for shard in self.checkpoint.shards for k, v in shard.header.metadata.items()}

    def __contains__(self, key: str) -> bool:
        return key in self.checkpoint.homes

    def ending(self, suffix: str) -> list[str]:
        """Return what precedes this suffix in each key that has it, the dot included."""
        keys = self.checkpoint.homes
        return [key.removesuffix(suffix) for key in keys if f".{key}".endswith(f".{suffix}")]

    def entry(self, key: str, shape: tuple[int, ...] | None = None, *codes: str) -> Entry:
        """Return a tensor's header, refusing one that is missing or has another shape or dtype."""
        if key not in self:
            raise self.error(key, "is missing, so its layer cannot be decoded")
        entry = self.checkpoint.entry(key)
        if shape is not None and entry.shape != tuple(shape):
            raise self.error(
                key, f"has shape {list(entry.shape)} where the config implies {list(shape)}"
            )
        if codes and entry.dtype not in codes:
            raise self.error(key, f"has dtype {entry.dtype}, not {' or '.join(codes)}")
        return entry

    def dtype_of(self, key: str) -> str:
        return DTYPES[self.entry(key).dtype].name

    def data(self, key: str) -> bytes:
        """The bytes of a small tensor."""
        entry = self.entry(key)
        if entry.nbytes > 1 << 20:
            raise self.error(key, "is too large for the setting that it should hold")
        self.checkpoint.homes[key].read_into(data := memoryview(bytearray(entry.nbytes)), key)
        return bytes(data)

    def numbers(self, key: str) -> list[Any]:
        """The values of a small tensor."""
        code = _NUMBERS[self.entry(key, None, *_NUMBERS).dtype]
        return [value for (value,) in struct.iter_unpack(f"<{code}", self.data(key))]

    def error(self, key: str, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.checkpoint.path}: tensor {key!r} {cause}.")


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and isinstance(holder.get(key), dict):
                return holder[key]
    return {}


def _is_mlx_s(settings: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(settings, dict) and settings.keys() >= {"bits", "group_size"}


def without_quantization(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    stale = _CONFIG_KEYS + _MLX_KEYS * _is_mlx_s(config.get("quantization"))
    return {k: without_quantization(v) for k, v in config.items() if k not in stale}
