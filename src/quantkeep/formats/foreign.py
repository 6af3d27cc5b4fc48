"""Opening any checkpoint: choosing its readers, and refusing what they leave unexplained."""

import importlib
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.manifest import Blueprint
from quantkeep.container.reader import Checkpoint, open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.errors import CorruptCheckpointError, QuantkeepError, UnsupportedError, listing
from quantkeep.formats.store import Found, Shapes, Store, without_quantization
from quantkeep.formats.traits import FLOAT8

# Each module has METHODS, the values of quant_method that it answers to, and read(store). Files
# often have no config, so all are asked, and each takes only the tensors that it recognizes.
_READERS = (
    "compressed_tensors",
    "modelopt",
    "gptq",
    "awq",
    "fp8",
    "mxfp4",
    "bitsandbytes",
    "torchao",
    "quanto",
    "hqq",
    "comfy",
)
_SCALES = re.compile(
    r"(^|\.)(weight_scale\w*|weight_global_scale|weight_zero_point|weight_g_idx|scale_weight"
    r"|qzeros|g_idx|SCB|weight\.(nested_)?absmax|weight\._scale|weight\._shift|_weight_scale"
    r"|\w*weight_quantizer\._amax|weight_fake_quant\.scale)$"
)
_CODES = re.compile(r"(^|\.)(qweight|weight_packed|W_q|weight\._data(\._data)?|_weight_qdata)$")
_CODE_DTYPES = ("I8", "U8", "I32", "U32", "F4")


def open_any(located: Path) -> Checkpoint:
    """Open a checkpoint of any readable format, without describing its layers yet."""
    if located.suffix.lower() == ".gguf" and located.is_file():
        from quantkeep.formats.gguf import open_gguf

        return open_gguf(located)
    checkpoint = open_checkpoint(located)
    check_references(checkpoint)
    return checkpoint


def described(checkpoint: Checkpoint, shapes: Shapes = lambda config: {}) -> Checkpoint:
    """Give a checkpoint of bare tensors a manifest that says which of them make up which weight."""
    manifest = checkpoint.manifest
    if manifest.state is None or manifest.floats is not None or manifest.layers:
        return checkpoint
    store = Store(checkpoint, shapes)
    found = _read(store)
    taken = found.used | {key for layer in found.layers.values() for key in layer.parts.values()}
    _refuse_leftovers(store, [key for key in checkpoint.homes if key not in taken])
    if checkpoint.sealed and not found.layers:
        return checkpoint

    # Each weight takes the place of its first part, so that the model's order is kept.
    owners = {part: key for key, layer in found.layers.items() for part in layer.parts.values()}
    floats: dict[str, str | None] = {}
    for key in manifest.state.keys:
        if key in owners:
            floats[owners[key]] = None
        elif key not in taken:
            floats[key] = key
    manifest = msgspec.structs.replace(
        manifest,
        layers=found.layers,
        floats=floats | dict.fromkeys(found.layers),
        calibrated=found.calibrated,
        turned=found.turned,
        blueprint=blueprint_of(store.config, found.layers),
    )
    return replace(checkpoint, manifest=manifest)


def _read(store: Store) -> Found:
    readers = [importlib.import_module(f"quantkeep.formats.{name}") for name in _READERS]
    if store.method not in (None, "quantkeep"):
        known = sorted(method for reader in readers for method in reader.METHODS)
        readers = [reader for reader in readers if store.method in reader.METHODS]
        if not readers:
            raise UnsupportedError(
                f"{store.checkpoint.path} is quantized with the unknown method {store.method!r}. "
                f"The known ones are {listing(known, 20)}."
            )
    for reader in readers:
        try:
            found: Found = reader.read(store)
        except QuantkeepError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise CorruptCheckpointError(
                f"{store.checkpoint.path}: its {reader.__name__.rpartition('.')[2]} settings are "
                f"not valid ({type(error).__name__}: {error})."
            ) from error
        if found.layers or found.used:
            return found
    return Found()


def _refuse_leftovers(store: Store, keys: list[str]) -> None:
    for key in keys:
        entry = store.entry(key)
        # Without a method, 8-bit floats are a storage dtype, as in many diffusion checkpoints.
        packed = _CODE_DTYPES + (tuple(FLOAT8) if store.method else ())
        matrix = f".{key}".endswith(".weight") and len(entry.shape) > 1
        if _CODES.search(key) or (matrix and entry.dtype in packed):
            raise store.error(
                key, "holds codes, but no scale or setting that decodes them is there"
            )
    for key in keys:
        if _SCALES.search(key):
            raise store.error(key, "is a scale that no quantized weight uses")


def blueprint_of(config: dict[str, Any], quantized: Collection[str] = ()) -> Blueprint | None:
    """Describe the float model of another tool's config."""
    if not config:
        return None
    config = without_local_paths(without_quantization(config))
    if "_class_name" in config:
        return Blueprint("diffusers", str(config["_class_name"]), config)
    if "lm_head.weight" in quantized:  # A head that was quantized is tied no longer.
        config["tie_word_embeddings"] = False
    match config:
        case {"architectures": [str(name), *_]}:
            return Blueprint("transformers", name, config)
    return Blueprint("transformers", "", config)


def is_quantization_key(key: str) -> bool:
    """Whether some library stores codes or scales under such a key."""
    return bool(_CODES.search(key) or _SCALES.search(key))
