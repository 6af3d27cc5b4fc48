"""The weights of torchao's quantization-aware training.

Each is a matrix whose rows are whole groups of ``group_size`` values. A ``scale`` or ``zero_point``
part has one value for each group. Mixed dtypes promote as they do in torch, and each step rounds.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.description import FLOATS, Affine, Description, byte_codes
from quantkeep.weights.encodings import Encoded, whole_blocks

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
DTYPES = {dtype_name(dtype): dtype for dtype in (*FLOATS, *_INTEGERS)}
"""What the attributes ``scale_dtype`` and ``zero_point_dtype`` may name."""


def _weight(encoded: Encoded, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    group = encoded.count("group_size")
    whole_blocks(encoded.shape, (1, group))
    return encoded.part("weight", encoded.shape, dtype), group


def _grids(encoded: Encoded, group: int) -> list[torch.Tensor]:
    rows, groups = whole_blocks(encoded.shape, (1, group))
    return [
        encoded.part(role, rows * groups).view(rows, groups) for role in ("scale", "zero_point")
    ]


def _choose(groups: torch.Tensor, rule: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the scales and zero points that a quantizer would find for these groups."""
    levels, precision = 2 ** rule["bits"], DTYPES[rule["scale_dtype"]]
    if rule["symmetric"]:
        scale = (groups.abs().amax(-1) / ((levels - 1) / 2)).clamp(min=rule["eps"])
        zero = torch.zeros_like(scale)
    else:
        # The middle of the range in the weight's units, although it is then added to the codes.
        least = groups.amin(-1)
        scale = ((groups.amax(-1) - least) / float(levels - 1)).clamp(min=rule["eps"])
        zero = least + scale * (levels / 2)
    return [scale.to(precision), zero.to(precision).to(DTYPES[rule["zero_point_dtype"]])]


def _scaled(
    codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, dtype: torch.dtype
) -> Affine:
    """The difference rounds to the weight's dtype, even where the product is wider."""
    block, compute = (1, codes.shape[-1]), torch.promote_types(dtype, scale.dtype)
    codes, zero = codes.to(dtype), zero.to(dtype)
    if compute != dtype:
        steps = codes - zero[..., None]
        if not steps.to(compute).equal(codes.to(compute) - zero[..., None]):
            return Affine(steps.flatten(1), block, scale, compute)
    # Kept apart from their zero points, codes fit the bits that they were made for.
    return Affine(codes.flatten(1), block, scale, compute, zero)


def _fake(encoded: Encoded) -> Description:
    """``(clamp(round(weight * (1 / scale)) + zero_point, *range) - zero_point) * scale``.

    Without the parts ``scale`` and ``zero_point``, the attribute ``dynamic`` says how they follow
    from the weight. It holds ``bits``, ``symmetric``, ``eps`` (the least scale), ``scale_dtype``
    and ``zero_point_dtype``.
    """
    weight, group = _weight(encoded, encoded.dtype)
    (low, high), rule = encoded.attributes["range"], encoded.attributes.get("dynamic")
    grids = _grids(encoded, group) if rule is None else []
    if rule is not None and (
        rule["bits"] not in range(1, 9)
        or not {rule["scale_dtype"], rule["zero_point_dtype"]} <= DTYPES.keys()
    ):
        raise ValueError(f"the rule {rule!r} is unknown")

    def read(start: int, stop: int) -> Affine:
        groups = weight[start:stop].reshape(stop - start, -1, group)
        found = _choose(groups, rule) if rule else [grid[start:stop] for grid in grids]
        scale, zero = (grid.to(groups.device) for grid in found)
        codes = (groups * scale.reciprocal()[..., None]).round_() + zero[..., None]
        return _scaled(codes.clamp_(low, high), scale, zero, encoded.dtype)

    return Description(len(weight), weight.shape[1], read, bits=int(high - low).bit_length())


def _fake_int4(encoded: Encoded) -> Description:
    """The float ``weight`` on 16 even steps from each group's least value to its greatest.

    In float32, ``(clamp(round((w - least) / scale), 0, 15) - 8) * scale + (least + scale * 8)``.
    """
    weight, group = _weight(encoded, encoded.dtype)

    def read(start: int, stop: int) -> Affine:
        groups = weight[start:stop].float().reshape(stop - start, -1, group)
        least = groups.amin(-1)
        scale = (groups.amax(-1) - least).clamp(min=1e-6) / 15
        codes = ((groups - least[..., None]) / scale[..., None]).round_().clamp_(0, 15).sub_(8)
        return Affine(codes.flatten(1), (1, group), scale, torch.float32, offset=least + scale * 8)

    return Description(len(weight), weight.shape[1], read, bits=4)


def _fake_float8(encoded: Encoded) -> Description:
    """``e4m3(clamp(weight / scale, -448, 448)) * scale`` in float32, without ``group_size``.

    The scale is ``clamp(amax, *bounds) / 448`` in the weight's dtype, where a bound may be null.
    ``amax`` is the largest magnitude of each row with ``per_row``, and else of the whole weight.
    """
    weight = encoded.part("weight", encoded.shape, encoded.dtype)
    least, most = encoded.attributes["bounds"]
    (rows, columns), per_row = weight.shape, encoded.attributes["per_row"]

    @cache
    def overall() -> torch.Tensor:
        return torch.stack(weight.aminmax()).abs().amax().view(1, 1)

    def read(start: int, stop: int) -> Affine:
        amax = weight[start:stop].abs().amax(-1, keepdim=True) if per_row else overall()
        if least is not None or most is not None:
            amax = amax.clamp(least, most)
        scale = (amax / 448.0).float()
        codes = (weight[start:stop].float() / scale).clamp_(-448, 448).to(torch.float8_e4m3fn)
        block = (1 if per_row else rows, columns)
        return Affine(byte_codes(codes.contiguous()), block, scale, torch.float32)

    return Description(rows, columns, read)


def _converted(encoded: Encoded) -> Description:
    """``(weight - zero_point) * scale``, where ``weight`` holds one 4-bit code in each int8."""
    weight, group = _weight(encoded, torch.int8)
    scales, zeros = _grids(encoded, group)

    def read(start: int, stop: int) -> Affine:
        codes, scale, zero = weight[start:stop], scales[start:stop], zeros[start:stop]
        if scale.dtype == encoded.dtype:
            return Affine(byte_codes(codes), (1, group), scale, encoded.dtype, zero)
        return _scaled(codes.reshape(len(codes), -1, group), scale, zero, encoded.dtype)

    return Description(len(weight), weight.shape[1], read, bits=4)


ENCODINGS = {
    "torchao_qat.fake": _fake,
    "torchao_qat.fake_int4": _fake_int4,
    "torchao_qat.fake_float8": _fake_float8,
    "torchao_qat.converted": _converted,
}
