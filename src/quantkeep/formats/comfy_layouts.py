"""The layouts of comfy-kitchen that a layer's ``format`` selects, apart from plain FP8."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.activation import OTHER, Activation, InputKind, in_groups
from quantkeep.formats.checks import FLOATS, positive, require_grid
from quantkeep.formats.gptq import matrix
from quantkeep.formats.protocol import Found, StoredFiles
from quantkeep.formats.records import whole_view


@dataclass(frozen=True)
class Stored:
    """One layer, as its layout gets it."""

    files: StoredFiles
    found: Found
    key: str
    settings: dict[str, Any]
    dtype: str

    @property
    def rotation(self) -> dict[str, Any]:
        size = positive(self.settings.get("convrot_groupsize", 256), "convrot_groupsize")
        return {"rotation": size}

    def scales(self, suffix: str, code: str, *others: str) -> str:
        """Files from before safetensors had these dtypes hold them as bytes."""
        entry = self.files.entry(key := self.key + suffix, None, code, *others, "U8")
        return self.found.add_view(whole_view(key, entry, code)) if entry.dtype == "U8" else key

    def unpadded(self, padded: tuple[int, int], step: int) -> tuple[int, int]:
        """The file does not record a weight's shape, but what else it holds may tell."""
        files, module = self.files, self.key.removesuffix("weight")
        known = files.shapes.get(self.key, padded) if files.config else padded
        rows, columns = (
            math.prod(files.entry(module + name).shape) if module + name in files else size
            for name, size in zip(("bias", "pre_quant_scale"), (known[0], known[-1]), strict=True)
        )
        fits = (
            0 <= whole - size < step for whole, size in zip(padded, (rows, columns), strict=True)
        )
        return (rows, columns) if all(fits) else padded


def _microscaled(layer: Stored, element: str, size: int, scale: str) -> LayerRecord:
    files, key, pairs = layer.files, layer.key, element == "e2m1"
    rows, width = matrix(files, key, "U8" if pairs else "F8_E4M3")
    columns = width * (1 + pairs)
    tiles = -(-rows // 128) * -(-columns // size // 4)
    if columns % size or math.prod(files.entry(f"{key}_scale").shape) != 512 * tiles:
        raise files.error(f"{key}_scale", f"does not hold the swizzled scales of {key!r}")
    parts = {"codes": key, "scale": layer.scales("_scale", scale)}
    attributes = {"element": element, "block": [1, size], "swizzled": True}
    shape, label = layer.unpadded((rows, columns), size), "nvfp4" if pairs else "mxfp8"
    return LayerRecord(label, layer.dtype, shape, parts, "scaled.rows", attributes)


def _nvfp4(layer: Stored) -> LayerRecord:
    record = _microscaled(layer, "e2m1", 16, "F8_E4M3")
    record.parts["global_scale"] = require_grid(layer.files, f"{layer.key}_scale_2", (), *FLOATS)
    record.attributes |= {"high_first": True, "compute": layer.dtype}
    return record


def _integers(layer: Stored, bits: int, rotated: bool) -> LayerRecord:
    files, key = layer.files, layer.key
    rows, width = matrix(files, key, "I8")
    shape, scale = (rows, width * 8 // bits), f"{key}_scale"
    is_single = math.prod(files.entry(scale, None, *FLOATS).shape) == 1
    parts = {"codes": key, "scale": scale if is_single else require_grid(files, scale, (rows,))}
    attributes = {"element": f"int{bits}", "block": [rows if is_single else 1, shape[1]]}
    attributes |= layer.rotation if rotated else {}
    label = f"int{bits} per-{'tensor' if is_single else 'row'}" + ", rotated" * rotated
    return LayerRecord(label, layer.dtype, shape, parts, "scaled.rows", attributes)


def _grouped(layer: Stored) -> LayerRecord:
    files, key = layer.files, layer.key
    size = positive(layer.settings.get("group_size", 16), "group_size")
    (rows, width), groups = matrix(files, key, "I8"), matrix(files, f"{key}_s_rel")[1]
    bits, rest = divmod(8 * width, columns := groups * size)
    if rest or not 3 <= bits <= 6:
        raise files.error(key, f"does not hold {groups} groups of {size} codes of 3 to 6 bits")
    parts = {"codes": key, "scale": layer.scales("_s_rel", "F8_E4M3", *FLOATS)}
    parts["row_scale"] = require_grid(files, f"{key}_s_channel", (rows,), *FLOATS)
    optional = {"codebook": f"{key}_codebook", "offset": f"{key}_correction"}
    parts |= {role: name for role, name in optional.items() if name in files}
    label, attributes = f"int{bits} g{size}, rotated", {"bits": bits, "group_size": size}
    how = (parts, "comfy.grouped", attributes | layer.rotation)
    return LayerRecord(label, layer.dtype, (rows, columns), *how)


LAYOUTS: dict[str, tuple[Callable[[Stored], LayerRecord], InputKind]] = {
    "nvfp4": (_nvfp4, in_groups(4, 16)),
    "mxfp8": (lambda x: _microscaled(x, "e4m3", 32, "F8_E8M0"), in_groups(8, 32, exponents=True)),
    "int8_tensorwise": (
        lambda x: _integers(x, 8, bool(x.settings.get("convrot"))),
        Activation("int", 8, strategy="token"),
    ),
    "convrot_w4a4": (lambda x: _integers(x, 4, True), OTHER),
    "asym_w4a8_int8": (_grouped, OTHER),
    "w6a8_int8": (_grouped, OTHER),
}
"""Each with what its kernel makes of an input that is not rotated."""
