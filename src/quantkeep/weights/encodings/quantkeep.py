"""The built-in quantizer's weights.

``rows`` and ``fake`` see a weight as a matrix of its first dimension by all the others, or with the
attribute ``transposed`` as the transpose of its two dimensions. ``scheme`` names one of
``weights.schemes``, and ``group_size`` is null for whole rows. A row's last group may be short.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from quantkeep.weights import schemes
from quantkeep.weights.description import Affine, Codes, Description
from quantkeep.weights.encodings import Encoded, Encoding
from quantkeep.weights.schemes import Grids, Scheme

ROWS, FAKE = "quantkeep.rows", "quantkeep.fake"


def attributes_of(scheme: Scheme, transposed: bool) -> dict[str, Any]:
    return {
        "scheme": scheme.name,
        "group_size": scheme.group_size,
        "symmetric": scheme.symmetric,
        "transposed": transposed,
    }


def geometry_of(encoded: Encoded) -> tuple[Scheme, int, int, int]:
    """Return the scheme, and the count of rows, columns and groups."""
    found, shape = encoded.attributes, encoded.shape
    name = encoded.choice("scheme", schemes.SCHEMES)
    scheme = replace(schemes.SCHEMES[name], symmetric=found["symmetric"] is True)
    size = None if found["group_size"] is None else encoded.count("group_size")
    columns, rows = shape if found["transposed"] else (math.prod(shape[1:]), shape[0])
    return replace(scheme, group_size=size), rows, columns, -(-columns // (size or columns))


def rows(encoded: Encoded) -> Description:
    """``(table[codes] - zero) * scale``, in the dtype of the scales, or else in float32.

    The second holds for NF4, and for llama.cpp's schemes, whose scales are float16.

    ``codes`` is ``uint8``. Two 4-bit codes share a byte, the earlier in the low half, and each row
    starts a new byte. ``scale`` and the optional ``zero`` have a value for each group, or one for
    all. MXFP4's scales are E8M0 bytes, and NVFP4's are E4M3 over the float32 ``divisor``.
    """
    scheme, count, columns, groups = geometry_of(encoded)
    parts, paired = encoded.parts, scheme.bits == 4
    data = encoded.part("codes", (count, -(-columns // (1 + paired))), torch.uint8)
    grids = Grids(encoded.part("scale"), parts.get("zero"), parts.get("divisor"))
    shape = (1, 1) if grids.scale.numel() == 1 else (count, groups)
    encoded.part("scale", shape)
    if not scheme.symmetric or grids.zero is not None:
        encoded.part("zero", shape, torch.int8)
    if scheme.name == "nvfp4" or grids.divisor is not None:
        encoded.part("divisor", (1,), torch.float32)

    def read(start: int, stop: int) -> Affine:
        codes = Codes(data[start:stop], scheme.table, "low" if paired else None)
        if codes.shape[1] != columns:
            codes = Codes(codes.indices()[:, :columns], scheme.table)
        return schemes.affine_of(scheme, codes, grids.rows(slice(start, stop)))

    transposed = bool(encoded.attributes["transposed"])
    joins = not transposed and shape == (count, groups)
    return Description(
        count, columns, read, transposed=transposed, divisor=grids.divisor, joins=joins
    )


def fake(encoded: Encoded) -> Description:
    """A float ``weight``, rounded to what ``rows`` would hold.

    ``amax``, and ``amin`` unless it is ``symmetric``, bound each group or the whole weight. Without
    them the ranges are the weight's own, and with ``whole`` there is one range for all of it.
    A ``ceiling`` sets NVFP4's global scale in the place of the largest range.
    """
    scheme, count, columns, groups = geometry_of(encoded)
    parts, transposed = dict(encoded.parts), bool(encoded.attributes["transposed"])
    weight = encoded.part("weight", encoded.shape, encoded.dtype)
    matrix = weight.T if transposed else weight.reshape(count, columns)
    whole, fixed, overall = encoded.attributes["whole"], None, None
    if scheme.ggml and (whole or "amax" in parts):
        raise ValueError(f"{scheme.name} takes no range but each group's own")
    if "amax" in parts:
        high = parts["amax"].float().reshape((1, 1) if whole else (count, groups))
        fixed = -high if scheme.symmetric else parts["amin"].float().reshape(high.shape), high
    elif whole or scheme.name == "nvfp4":
        extremes = schemes.ranges(torch.stack(weight.aminmax()).view(1, 1, 2), scheme.symmetric)
        fixed, overall = extremes if whole else None, extremes[1]
    ceiling = parts["ceiling"].float().reshape(()) if "ceiling" in parts else None
    overall = overall if ceiling is None else ceiling
    grids = fixed and schemes.grids_for(scheme, *fixed, encoded.dtype, ceiling)

    def read(start: int, stop: int) -> Affine:
        values = schemes.in_groups(matrix[start:stop], scheme.group_size)
        if grids:
            own = grids.rows(slice(start, stop))
        else:
            low, high = schemes.ranges(values, scheme.symmetric)
            own = schemes.grids_for(scheme, low, high, encoded.dtype, overall, values)
        codes = schemes.encode(scheme, values, own).flatten(1)[:, :columns]
        return schemes.affine_of(scheme, Codes(codes, scheme.table), own)

    divisor = grids.divisor if grids else None
    if overall is not None and not grids:
        divisor = schemes.grids_for(scheme, -overall, overall, encoded.dtype).divisor
    return Description(count, columns, read, transposed=transposed, divisor=divisor)


ENCODINGS: dict[str, Encoding] = {ROWS: rows, FAKE: fake}
