"""The built-in schemes: how a range becomes a scale, and a value its nearest code."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from quantkeep.errors import UsageError, listing
from quantkeep.weights.description import E2M1, Affine, Codes, floats, integers, on_device
from quantkeep.weights.kernels.decode import values_of

E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX, _HALF_MAX = 448.0, 6.0, 65504.0
NVFP4_RANGE = _E4M3_MAX * _E2M1_MAX
_EXPONENT_BITS, _ONE_BITS = 0x7F800000, 0x3F800000
# The quantiles of a normal distribution that QLoRA defines, scaled to end at one.
_NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    dtype=torch.float32,
    device="cpu",
)
NF4_MIDPOINTS = (_NF4[1:] + _NF4[:-1]) / 2


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    largest: float
    """The value of the largest code."""
    table: torch.Tensor = field(compare=False, repr=False)
    group_size: int | None = None
    """How many values along a row share a scale. ``None`` is the whole row."""
    symmetric: bool = True
    ggml: bool = False
    """Whether it rounds as llama.cpp does: by each group's own values, with float16 scales."""

    @property
    def has_own_groups(self) -> bool:
        return self.ggml or self.table is E2M1

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", 8, 127, integers(8, signed=True)),
        Scheme("int4", 4, 7, integers(4, bias=8), 64, symmetric=False),
        Scheme("fp8", 8, _E4M3_MAX, floats(E4M3)),
        Scheme("nf4", 4, 1, _NF4, 64),
        Scheme("mxfp4", 4, _E2M1_MAX, E2M1, 32),
        Scheme("nvfp4", 4, _E2M1_MAX, E2M1, 16),
        Scheme("q4_0", 4, 7, integers(4, bias=8), 32, ggml=True),
        Scheme("q8_0", 8, 127, integers(8, signed=True), 32, ggml=True),
    )
}


def find_scheme(name: object, group_size: int | None = None) -> Scheme:
    """Look a scheme up. A ``group_size`` of ``None`` is its usual one, and -1 a whole row."""
    if not isinstance(name, str) or name not in SCHEMES:
        raise UsageError(f"There is no scheme {name!r}. The known ones are {listing(SCHEMES)}.")
    scheme = SCHEMES[name]
    if group_size is None:
        return scheme
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise UsageError(f"group_size must be positive, or -1 for whole rows, not {group_size!r}.")
    if scheme.has_own_groups and group_size != scheme.group_size:
        raise UsageError(f"{name} always has groups of {scheme.group_size}. Leave group_size out.")
    return replace(scheme, group_size=None if group_size == -1 else group_size)


class Grids(NamedTuple):
    """What is stored beside the codes. Each grid is rows by groups, or has one row for all."""

    scale: torch.Tensor
    """In the weight's dtype. For MXFP4 it is an E8M0 byte, and for NVFP4 it is E4M3."""
    zero: torch.Tensor | None = None
    divisor: torch.Tensor | None = None
    """One float32 that divides NVFP4's scales."""
    unrounded: torch.Tensor | None = None
    """The scales that llama.cpp finds codes by, before it makes them float16. Never stored."""

    def parts(self) -> dict[str, torch.Tensor]:
        stored = zip(("scale", "zero", "divisor"), self, strict=False)
        return {role: grid for role, grid in stored if grid is not None}

    def multipliers(self) -> torch.Tensor:
        if self.scale.dtype == torch.uint8:
            return values_of(Codes(self.scale, floats(torch.float8_e8m0fnu)))
        if self.divisor is not None:
            return values_of(Codes(self.scale.view(torch.uint8), floats(E4M3))).div_(self.divisor)
        return self.scale

    def rows(self, index: slice | torch.Tensor) -> "Grids":
        if len(self.scale) == 1:
            return self
        return Grids(
            self.scale[index], None if self.zero is None else self.zero[index], self.divisor
        )


def in_groups(rows: torch.Tensor, size: int | None) -> torch.Tensor:
    """View a matrix as rows by groups by values, with zeros to fill a short last group."""
    size = min(size or rows.shape[1], rows.shape[1])
    short = -rows.shape[1] % size
    return (pad(rows, (0, short)) if short else rows).reshape(rows.shape[0], -1, size)


def ranges(groups: torch.Tensor, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each group's least and greatest value, in float32. A range always holds zero."""
    if symmetric:
        high = groups.abs().amax(-1).float()
        return -high, high
    return groups.amin(-1).float().clamp(max=0), groups.amax(-1).float().clamp(min=0)


def grids_for(
    scheme: Scheme,
    low: torch.Tensor,
    high: torch.Tensor,
    dtype: torch.dtype,
    overall: torch.Tensor | None = None,
    groups: torch.Tensor | None = None,
) -> Grids:
    """``overall`` is the whole tensor's largest magnitude, where these are only some rows.

    llama.cpp's schemes need the ``groups`` themselves, and take no range from elsewhere.
    """
    if scheme.ggml:
        assert groups is not None
        # Q4_0 gives the first value of the largest magnitude, of either sign, the code -8.
        peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0].float()
        exact = (peak / -8 if scheme.bits == 4 else peak.abs() / 127).clamp(-_HALF_MAX, _HALF_MAX)
        return Grids(exact.half(), unrounded=exact)
    if scheme.name == "mxfp4":
        # From 7/4 of a power of two upward, clipping to 6/4 costs more than the coarser step.
        exponent = (high.contiguous().view(torch.int32) + (1 << 21)) >> 23
        return Grids((exponent - 2).clamp(1, 252).to(torch.uint8))
    if scheme.name == "nvfp4":
        scale, divisor = nvfp4_scales(high, overall)
        return Grids(scale.to(E4M3), None, divisor)
    steps = (1 << scheme.bits) - 1
    exact = high / scheme.largest if scheme.symmetric else high / steps - low / steps
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps if dtype == torch.float16 else torch.finfo().tiny
    scale = exact.clamp(min=least).to(dtype)
    if scheme.symmetric:
        return Grids(scale)
    zero = (-low / scale.float()).round().clamp(0, steps) - (1 << (scheme.bits - 1))
    return Grids(scale, zero.to(torch.int8))


def nvfp4_scales(
    high: torch.Tensor, overall: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each group's scale before it is rounded to E4M3, and what divides them all."""
    overall = high.max() if overall is None else overall
    divisor = NVFP4_RANGE / torch.where(overall > 1e-30, overall, 1.0)
    return (high * divisor / _E2M1_MAX).clamp(2.0**-9, _E4M3_MAX), divisor.reshape(1)


def encode(scheme: Scheme, groups: torch.Tensor, grids: Grids) -> torch.Tensor:
    """Return the nearest code to each value, one in each byte. Values past the range saturate."""
    if grids.unrounded is not None:
        return _ggml_codes(scheme, groups, grids.unrounded)
    scaled = groups.to(torch.float32, copy=True).div_(grids.multipliers().float()[..., None])
    if scheme.is_integer:
        scaled.round_()
        if grids.zero is not None:
            scaled += grids.zero.float()[..., None]
        codes = scaled.clamp_(-scheme.largest - 1, scheme.largest).to(torch.int8).view(torch.uint8)
        return codes if scheme.bits == 8 else codes.add_(8)
    if scheme.name == "fp8":
        return scaled.clamp_(-_E4M3_MAX, _E4M3_MAX).to(E4M3).view(torch.uint8)
    if scheme.name == "nf4":
        midpoints = on_device(NF4_MIDPOINTS, scaled.device)
        return torch.bucketize(scaled.contiguous(), midpoints, out_int32=True).to(torch.uint8)
    return e2m1_codes(scaled)


def _ggml_codes(scheme: Scheme, groups: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Ties go up at 4 bits, and away from zero at 8."""
    scaled = groups.float() * scale.reciprocal().nan_to_num(0, 0, 0)[..., None]
    if scheme.bits == 4:
        return scaled.add_(8.5).clamp_(0, 15).to(torch.uint8)
    nearest = scaled.trunc() + (2 * (scaled - scaled.trunc())).trunc()
    return nearest.clamp_(-127, 127).to(torch.int8).view(torch.uint8)


def e2m1_codes(values: torch.Tensor) -> torch.Tensor:
    """Round to E2M1, with ties to even."""
    size = values.float().abs().clamp_(max=_E2M1_MAX)
    power = (size.view(torch.int32) & _EXPONENT_BITS).clamp_(min=_ONE_BITS)
    # Added to 2 ** 22 times its power of two, a value rounds to halves of that power, and the
    # lowest bits of the sum count them. Each power above one starts two codes later.
    halves = size.add_((power + (22 << 23)).view(torch.float32)).view(torch.int32)
    codes = halves.add_(power.sub_(_ONE_BITS).bitwise_right_shift_(22)).to(torch.uint8)
    return codes.add_(values.signbit(), alpha=8)


def affine_of(scheme: Scheme, codes: Codes, grids: Grids) -> Affine:
    scale, columns = grids.multipliers(), codes.shape[1]
    compute = torch.float32 if scheme.name == "nf4" or scheme.ggml else scale.dtype
    return Affine(
        codes, (1, min(scheme.group_size or columns, columns)), scale, compute, grids.zero
    )
