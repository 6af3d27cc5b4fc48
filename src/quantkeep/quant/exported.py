"""The built-in schemes under ``torch.export``: the same bits, from operators that ONNX has.

Elsewhere, rounding and decoding read the bits of floats, for speed. ONNX cannot view memory as
another dtype, and its runtimes have little arithmetic in 16 bits. Tables are computed in the graph,
because ``run_decompositions`` loses any constant that a tensor subclass makes.
"""

import math

import torch

from quantkeep.weights import composed, joined, schemes
from quantkeep.weights.description import E2M1
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.quantkeep import ROWS, geometry_of
from quantkeep.weights.schemes import SCHEMES, Grids, Scheme

_NF4 = SCHEMES["nf4"].table.tolist()


def decoded(encoded: Encoded) -> torch.Tensor | None:
    """Return ``None`` for a weight that another tool packed."""
    found, shape = encoded.attributes, encoded.shape
    if encoded.encoding == ROWS:
        return _rows(encoded)
    if encoded.encoding == joined.STACK:
        inner = [joined.member_of(encoded, at) for at in range(len(found["members"]))]
    elif encoded.encoding in (joined.WINDOW, joined.TURNED):
        inner = [joined.base_of(encoded)]
    elif encoded.encoding == composed.COMPOSED and not found["updates"]:
        inner = [composed.base_of(encoded)]
    else:
        return None
    members = [member for member in map(decoded, inner) if member is not None]
    if len(members) < len(inner):
        return None
    if encoded.encoding == joined.TURNED or found.get("turned"):
        return members[0].mT.to(encoded.dtype).contiguous()
    start = found.get("start", 0)
    rows = torch.cat([member.reshape(-1, shape[-1]) for member in members])
    return rows[start : start + math.prod(shape[:-1])].view(shape).to(encoded.dtype)


def _rows(encoded: Encoded) -> torch.Tensor:
    (scheme, _, columns, _), parts = geometry_of(encoded), encoded.parts
    codes = parts["codes"]
    levels = torch.embedding(_table(scheme, codes.device), codes.int()).flatten(1)[:, :columns]
    grids = Grids(parts["scale"], parts.get("zero"), parts.get("divisor"))
    groups = schemes.in_groups(levels, scheme.group_size)
    values = _scaled(scheme, groups, _multipliers(grids), grids.zero)[:, :columns].to(encoded.dtype)
    return (
        (values.T if encoded.attributes["transposed"] else values).contiguous().view(encoded.shape)
    )


def _table(scheme: Scheme, device: torch.device) -> torch.Tensor:
    """What each byte stands for: one level, or at 4 bits those of its low and its high half."""
    count = 1 << scheme.bits
    codes = torch.arange(count, dtype=torch.float32, device=device)
    if scheme.name == "nf4":
        levels = _nf4(device)
    elif scheme.is_integer or scheme.ggml:
        levels = codes - 8 if scheme.bits == 4 else codes.where(codes < 128, codes - 256)
    else:
        (least, digits), codes = _float_format(scheme), codes[: count // 2]
        exponent = ((codes / 2**digits).floor() - 1).clamp(min=0)
        sizes = (codes - exponent * 2**digits) * 2.0 ** (exponent + (least - digits))
        levels = torch.cat([sizes, -sizes])
    if scheme.bits == 8:
        return levels[:, None]
    return torch.stack([levels.expand(16, 16), levels[:, None].expand(16, 16)], -1).view(256, 2)


def _nf4(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.full((1,), x, dtype=torch.float32, device=device) for x in _NF4])


def _float_format(scheme: Scheme) -> tuple[int, int]:
    """The least normal exponent, and the bits of the mantissa."""
    return (0, 1) if scheme.table is E2M1 else (-6, 3)


def viewed(
    values: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    """Slice and permute where that will do. In ONNX, ``as_strided`` gathers value by value."""
    order = sorted(range(len(shape)), key=lambda at: -strides[at])
    sizes = [shape[at] for at in order]
    if any(
        shape[at] > 1 and strides[at] != math.prod(sizes[n + 1 :]) for n, at in enumerate(order)
    ):
        return values.as_strided(shape, strides, offset)
    run = values.flatten()[offset : offset + math.prod(shape)]
    return run.view(sizes).permute([order.index(at) for at in range(len(shape))])


def rounded(
    scheme: Scheme,
    groups: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    overall: torch.Tensor | None,
) -> torch.Tensor:
    """Return the rows of these groups, with each value at its nearest level."""
    if scheme.name == "mxfp4":
        exponent = _exponent(high, -127)
        exponent = exponent + (high >= 1.75 * 2.0**exponent).float() - 2
        grids = Grids(2.0 ** exponent.clamp(-126, 125))
    elif scheme.name == "nvfp4":
        exact, divisor = schemes.nvfp4_scales(high, overall)
        grids = Grids(_levels(SCHEMES["fp8"], exact, None), None, divisor)
    else:
        grids = schemes.grids_for(scheme, low, high, groups.dtype, overall, groups)
    scale = _multipliers(grids)
    if grids.unrounded is None:
        levels = _levels(scheme, groups.float() / scale.float()[..., None], grids.zero)
    else:
        levels = _ggml_levels(scheme, groups.float(), grids.unrounded[..., None])
    return _scaled(scheme, levels, scale, grids.zero)


def _levels(scheme: Scheme, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
    """What each value's code stands for, before any grid applies."""
    if scheme.is_integer:
        shifted = scaled.round() if zero is None else scaled.round() + zero.float()[..., None]
        return shifted.clamp(-scheme.largest - 1, scheme.largest)
    if scheme.name == "nf4":
        table = _nf4(scaled.device)
        return table[(scaled[..., None] > (table[1:] + table[:-1]) / 2).sum(-1)]
    least, digits = _float_format(scheme)
    scaled = scaled.clamp(-scheme.largest, scheme.largest)
    step = 2.0 ** (_exponent(scaled.abs(), least) - digits)
    return (scaled / step).round() * step


def _ggml_levels(scheme: Scheme, groups: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    inverse = scale.reciprocal()
    scaled = groups * inverse.where(inverse.isfinite(), 0.0)
    if scheme.bits == 4:
        return (scaled + 8.5).clamp(0, 15).floor() - 8
    whole = scaled.abs().floor()
    return (whole + (scaled.abs() - whole >= 0.5).float()).clamp(max=127) * scaled.sign()


def _exponent(sizes: torch.Tensor, least: int) -> torch.Tensor:
    """Next to a power of two it may be off by one. Both callers come to the same either way."""
    return sizes.log2().floor().clamp(min=least)


def _multipliers(grids: Grids) -> torch.Tensor:
    if grids.scale.dtype == torch.uint8:
        return 2.0 ** (grids.scale.float() - 127)
    return grids.scale if grids.divisor is None else grids.scale.float() / grids.divisor


def _scaled(
    scheme: Scheme, levels: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None
) -> torch.Tensor:
    """Where the scheme computes in 16 bits, float32 is exact, and the caller's cast rounds once."""
    wide = torch.promote_types(scale.dtype, torch.float32)
    wide = torch.float32 if scheme.name == "nf4" else wide
    levels = levels if zero is None else levels - zero.float()[..., None]
    return (levels.to(wide) * scale.to(wide)[..., None]).flatten(1)
