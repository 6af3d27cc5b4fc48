"""MLX, as mlx-lm and mlx-vlm write it: ``weight`` in uint32 words, beside ``scales``.

The config's ``quantization`` has the settings, and under a module's path those of a module that
differs. A module without scales is a float one. ``mlx_models.py`` then undoes MLX's names.
"""

from typing import Any, NamedTuple

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.activation import OTHER, input_attributes
from quantkeep.formats.architecture import is_embedding
from quantkeep.formats.checks import FLOATS, is_count, require_grid, unsupported, usual_dtype
from quantkeep.formats.protocol import Found, StoredFiles
from quantkeep.formats.records import whole_view

METHODS = ("mlx",)


class Mode(NamedTuple):
    bits: int
    group_size: int
    """With ``bits``, what an affine layer has unless it says otherwise, and the others always."""
    element: str = ""
    scale: str = ""
    """The dtype that the bytes of its scales have."""


MODES = {
    "affine": Mode(4, 64),
    "mxfp4": Mode(4, 32, "e2m1", "F8_E8M0"),
    "mxfp8": Mode(8, 32, "e4m3", "F8_E8M0"),
    "nvfp4": Mode(4, 16, "e2m1", "F8_E4M3"),
}
_REMEDY = "Restore the config that was saved with the weights"


def read(files: StoredFiles) -> Found:
    found = Found()
    if files.method not in METHODS and not (files.method is None and _has_words(files)):
        return found
    dtype = usual_dtype(files, files.dtype or "bfloat16")
    for module in files.ending("scales"):
        found.layers[f"{module}weight"] = _layer(files, module, dtype, found)
    return found


def _has_words(files: StoredFiles) -> bool:
    weights = (f"{module}weight" for module in files.ending("scales"))
    return any(key in files and files.entry(key).dtype == "U32" for key in weights)


def _layer(files: StoredFiles, module: str, dtype: str, found: Found) -> LayerRecord:
    key, scales = f"{module}weight", f"{module}scales"
    words = files.entry(key, None, "U32")
    if len(words.shape) < 2 or 0 in words.shape:
        raise files.error(key, f"has shape {list(words.shape)}, which is not that of a weight")
    name, bits, size = _settings(files, module)
    *rows, width = words.shape
    columns, mode = width * 32 // bits, MODES[name]
    if columns * bits != width * 32 or columns % size:
        raise files.error(key, f"has no whole groups of {size} codes of {bits} bits. {_REMEDY}")
    grid = (*rows, columns // size)

    # MLX does not align its tensors, and bytes can be read from wherever they lie.
    parts = {"codes": found.add_view(whole_view(key, words, "U8"))}
    if name == "affine":
        files.entry(scales, grid, *FLOATS)
        files.entry(f"{module}biases", grid, *FLOATS)
        parts |= {"scale": scales, "offset": f"{module}biases"}
        attributes = {"bits": bits, "group_size": size}
        if files.checkpoint.sealed:  # MLX's own quantizer can make such offsets by chance.
            attributes["may_be_symmetric"] = True
        how = (files.dtype_of(scales), (*rows, columns), parts, "mlx.affine", attributes)
        return LayerRecord(f"int{bits} g{size}", *how)

    entry = files.entry(scales, grid, "U8")
    parts["scale"] = found.add_view(whole_view(scales, entry, mode.scale))
    if f"{module}biases" in files:
        raise files.error(f"{module}biases", f"has no meaning in the mode {name}. {_REMEDY}")
    layer = LayerRecord(name, dtype, (*rows, columns), parts, "scaled.rows")
    layer.attributes |= {"element": mode.element, "block": [1, size]}
    if name == "nvfp4" and (outer := f"{module}global_scale") in files:
        parts["global_amax"] = require_grid(files, outer, (*rows[:-1],), "F32")
    if files.config.get("quantize_activations") and len(rows) == 1:
        layer.attributes |= input_attributes(None if is_embedding(module[:-1]) else OTHER)
    return layer


def _settings(files: StoredFiles, module: str) -> tuple[str, int, int]:
    """Return a module's mode, bits and group size."""
    key, scales = f"{module}weight", files.entry(f"{module}scales")
    own: Any = files.quantization.get(module.removesuffix("."), True)
    if own is False:
        raise files.error(key, f"holds codes, but the config leaves its layer out. {_REMEDY}")
    if not isinstance(own, dict):
        own = files.quantization
        if scales.dtype == "U8" and scales.shape:  # The bits in a group tell these modes apart.
            for name, mode in MODES.items():
                bits = scales.shape[-1] * mode.group_size * mode.bits
                if mode.element and bits == files.entry(key).shape[-1] * 32:
                    return name, mode.bits, mode.group_size
        if "bits" not in own:
            cause = "holds MLX's codes, but no config gives their bits"
            raise files.error(key, f"{cause}. Open the folder that has their config.json")
    name = str(own.get("mode") or "affine").strip().lower()
    if name not in MODES:
        raise unsupported(
            files, key, f"has MLX's mode {name!r}, which is unknown. Upgrade quantkeep"
        )
    mode = MODES[name]
    bits, size = own.get("bits") or mode.bits, own.get("group_size") or mode.group_size
    is_valid = is_count(bits) and is_count(size) and bits <= 8
    if not is_valid or (mode.element and (bits, size) != mode[:2]):
        raise files.error(key, f"cannot be {name} with {bits!r} bits in groups of {size!r}")
    return name, bits, size
