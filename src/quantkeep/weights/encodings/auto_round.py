"""auto-round. What it packs as GPTQ, AWQ or MX has the encodings of those."""

import math
from dataclasses import replace

import torch

from quantkeep.weights.description import (
    E2M1,
    FLOATS,
    Affine,
    Codes,
    Description,
    Element,
    byte_codes,
    grid_shape,
    tiled,
    unscaled,
)
from quantkeep.weights.encodings import Encoded, Encoding, block_of, transposable
from quantkeep.weights.kernels.reference import aligned, evaluate
from quantkeep.weights.schemes import E4M3, e2m1_codes

_CHECKED_VALUES = 1 << 20
_GRIDS = ("int", "fp8", "mxfp", "nvfp4")


def tuned(encoded: Encoded) -> Description:
    """A float ``weight`` that was rounded once, and that the forward uses as it is.

    With a ``scale`` for each ``block``, it was made as ``(code - zero) * scale`` in float32. Where
    such codes no longer give the weight back, as after more training, it is described as floats.
    The attribute ``grid`` is one of:

    - ``int``: unsigned codes of ``bits``. ``zero`` is a part like ``scale``, or else an attribute.
    - ``fp8``: E4M3 codes.
    - ``mxfp``: E2M1 or E4M3 codes, at 4 or 8 ``bits``. ``scale`` holds exponents of two.
    - ``nvfp4``: E2M1 codes. Each scale is divided by the part ``divisor``, through reciprocals.
    """
    rows, columns = encoded.shape
    turned = encoded.attributes.get("transposed")
    weight = encoded.part("weight", (columns, rows) if turned else (rows, columns), *FLOATS)
    weight = weight.T if turned else weight
    floats = Description(rows, columns, lambda a, b: unscaled(weight[a:b], weight.dtype))
    if "scale" not in encoded.parts:
        return floats
    kind, block = encoded.choice("grid", _GRIDS), block_of(encoded.attributes)
    bits = encoded.choice("bits", range(1, 17) if kind == "int" else (4, 8))
    element: Element = "int" if kind == "int" else "fp4" if bits == 4 else "fp8"
    grid, middle = grid_shape(encoded.shape, block), 1 << (bits - 1)
    scales = encoded.part("scale", grid[0] * grid[1], *FLOATS).view(grid).float()
    scales = scales.exp2() if kind == "mxfp" else scales
    divisor = encoded.part("divisor", 1).float() if "divisor" in encoded.parts else None
    if divisor is not None:
        scales = _reciprocal(_reciprocal(scales * _reciprocal(divisor)))
    zeros = None
    if "zero" in encoded.parts:
        zeros = encoded.part("zero", scales.numel()).view(grid).float() - middle
    elif (zero := encoded.attributes.get("zero", middle)) != middle:
        zeros = torch.full_like(scales, zero - middle)

    def read(start: int, stop: int) -> Affine:
        some = slice(start // block[0], -(-stop // block[0]))
        scale, zero = scales[some], None if zeros is None else zeros[some]
        values = weight[start:stop].float().contiguous()
        codes = torch.div(*aligned(values, scale, block, None)).reshape(-1, columns)
        if zero is not None:
            torch.Tensor.add_(*aligned(codes, zero, block, None))
        codes = _rounded(codes.nan_to_num_(0), element, middle)
        return Affine(codes, block, scale, torch.float32, zero)

    step = block[0] if grid[0] > 1 else 1
    count = max(_CHECKED_VALUES // max(columns * step, 1), 1) * step
    for start in range(0, rows, count):
        values = evaluate(read(start, min(start + count, rows))).to(weight.dtype)
        if not torch.equal(values, weight[start : start + count]):
            return floats
    return replace(floats, read=read, step=step, divisor=divisor, element=element, bits=bits)


def _reciprocal(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values == 0, 0, 1 / values)


def _rounded(values: torch.Tensor, element: Element, middle: int) -> torch.Tensor:
    if element == "fp4":
        return Codes(e2m1_codes(values), E2M1).values()
    if element == "fp8":
        return values.clamp_(-448, 448).to(E4M3).float()
    return values.round_().clamp_(-middle, middle - 1)


def fp8(encoded: Encoded) -> Description:
    """E4M3 codes in ``weight``, of any float dtype, times a ``weight_scale`` for each ``block``."""
    block = block_of(encoded.attributes)
    weight = encoded.part("weight", encoded.shape)
    scale = encoded.part("weight_scale", math.prod(grid_shape(encoded.shape, block)))

    def codes(start: int, stop: int) -> Codes:
        return byte_codes(weight[start:stop].to(E4M3))

    return tiled(codes, (len(weight), weight.shape[1]), block, scale, scale.dtype)


def nvfp4(encoded: Encoded) -> Description:
    """E2M1 codes in ``weight_packed``, the earlier in the low half, in groups of 16.

    In float32, a code is multiplied by the reciprocal of ``weight_global_scale``, and only then by
    its group's ``weight_scale``.
    """
    rows, columns = encoded.shape
    data = encoded.part("weight_packed", (rows, columns // 2), torch.uint8)
    scale = encoded.part("weight_scale", (rows, columns // 16)).float()
    divisor = encoded.part("weight_global_scale", 1).float().cpu()
    table = E2M1 * _reciprocal(divisor)

    def codes(start: int, stop: int) -> Codes:
        return Codes(data[start:stop], table, "low")

    def reordered(start: int, stop: int) -> Affine:
        plain, post = replace(codes(start, stop), table=E2M1), _reciprocal(divisor).item()
        return Affine(plain, (1, 16), scale[start:stop], torch.float32, post=post)

    found = tiled(codes, (rows, columns), (1, 16), scale, torch.float32)
    return replace(found, reordered=reordered, divisor=divisor)


ENCODINGS: dict[str, Encoding] = {
    "auto_round.tuned": transposable(tuned),
    "auto_round.fp8": fp8,
    "auto_round.nvfp4": nvfp4,
}
