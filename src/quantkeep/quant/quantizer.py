"""``TensorQuantizer``: fake quantization, and the calibration of its ranges."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.errors import UsageError, listing
from quantkeep.quant import exported
from quantkeep.weights import schemes
from quantkeep.weights.description import Codes
from quantkeep.weights.kernels.reference import evaluate
from quantkeep.weights.schemes import Grids, Scheme

CALIBRATORS = ("max", "percentile", "moving_average")
SETTINGS = (
    *("scheme", "axis", "group_size", "symmetric", "dynamic"),
    *("calibrator", "percentile", "momentum"),
)
SWITCHES = ("enabled", "calibrating", "frozen", "name")
_RANGE = ("amax", "amin")
_SEEN = ("_seen_high", "_seen_low", "_histogram")
_BINS = 1 << 18
"""One for each exponent and first ten bits of a float32's magnitude, so accurate to 0.1%."""

_Range = tuple[torch.Tensor, torch.Tensor]


class TensorQuantizer(nn.Module):
    """Rounds a tensor to a scheme's levels and returns it as floats.

    Gradients pass straight through inside the range, and are zero outside it. Its whole state is
    buffers and plain attributes.

    Args:
        scheme: ``int8``, ``int4``, ``fp8``, ``nf4``, ``mxfp4``, ``nvfp4``, ``q4_0`` or ``q8_0``.
            The last two are llama.cpp's, and always dynamic.
        axis: The dimension with a range for each index. Without it, the tensor has one range.
        group_size: Give each run of this many values a range: within each index of ``axis``, or
            else along the last dimension. -1 is all of them. The last four have their own.
        symmetric: ``False`` adds a zero point to an integer scheme, and ``amin`` to the range.
        dynamic: Take the range from each input, so that no calibration is needed.
        calibrator: ``"max"``, ``"percentile"`` of the magnitudes, or ``"moving_average"``. The last
            also goes on following its inputs in training mode, until ``freeze_range``.
        percentile: With one range it is over all batches, and else the largest of any batch.
        momentum: The share of each batch in a moving average.

    >>> quantizer = TensorQuantizer("int8")
    >>> quantizer.enable_calib()
    >>> _ = quantizer(torch.tensor([0.5, -127.0]))
    >>> quantizer.load_calib_amax()
    >>> quantizer.amax, quantizer(torch.tensor([1.4, 200.0]))
    (tensor(127.), tensor([  1., 127.]))
    """

    amax: torch.Tensor | None
    """The top of each range: one value, one for each channel, or channels by groups."""
    amin: torch.Tensor | None
    _seen_high: torch.Tensor | None
    _seen_low: torch.Tensor | None
    _histogram: torch.Tensor | None

    def __init__(
        self,
        scheme: str = "int8",
        *,
        axis: int | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        dynamic: bool = False,
        calibrator: str = "max",
        percentile: float = 99.99,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        found = schemes.find_scheme(scheme, group_size)
        if calibrator not in CALIBRATORS:
            raise UsageError(f"{calibrator!r} is not a calibrator. Use {listing(CALIBRATORS)}.")
        if not (symmetric or found.is_integer):
            raise UsageError(f"{scheme} has no zero point, so it is always symmetric.")
        if not (0 < percentile <= 100 and 0 < momentum <= 1):
            raise UsageError("percentile must be in (0, 100], and momentum in (0, 1].")
        if found.ggml and calibrator == "percentile":
            raise UsageError(f"{scheme} takes each group's whole range, and no percentile of it.")
        self.scheme, self.axis, self.symmetric = scheme, axis, symmetric
        self.dynamic = dynamic or found.ggml
        self.group_size = found.group_size if found.has_own_groups else group_size
        self.calibrator, self.percentile, self.momentum = calibrator, percentile, momentum
        self.enabled, self.calibrating, self.frozen = True, False, False
        self.name = ""
        """Where it is in the model, for messages."""
        for name in _RANGE + _SEEN:
            self.register_buffer(name, None, persistent=name in _RANGE)

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        """Pass inputs through untouched."""
        self.enabled = False

    def freeze_range(self) -> None:
        """Stop a moving average from following its inputs."""
        self.frozen = True

    def unfreeze_range(self) -> None:
        self.frozen = False

    def enable_calib(self) -> None:
        """Start afresh to observe inputs, which pass through unrounded meanwhile."""
        self.calibrating = True
        self._seen_high = self._seen_low = self._histogram = None

    def disable_calib(self) -> None:
        """Stop observing. ``load_calib_amax`` can still take what was seen."""
        self.calibrating = False

    def load_calib_amax(self) -> None:
        """End the calibration, and take the range from what it saw."""
        low, high = self._seen_low, self._seen_high
        if low is None or high is None:
            raise UsageError(f"Calibration never reached {self._title}. Run data through it first.")
        if self._histogram is not None:
            counts = self._histogram.cumsum(0)
            rank = math.ceil(counts[-1].item() * self.percentile / 100)
            bound = (((counts < rank).sum().int() + 1) << 13).view(torch.float32)
            low, high = low.clamp(min=-bound), high.clamp(max=bound)
        if not (high + low).isfinite().all():
            raise UsageError(f"{self._title} saw NaN or infinite values. Check the data.")
        self._set_range(low, high)
        self.enable_calib()
        self.disable_calib()

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.enabled or not tensor.numel():
            return tensor
        rows, scheme = self._rows(tensor), scheme_of(self)
        groups = schemes.in_groups(rows, scheme.group_size)
        if self.calibrating and not self.dynamic:
            self._observe(groups.detach())
        if self.calibrating:
            return tensor
        low, high = self._range_for(groups.detach())
        is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        round_all = exported.rounded if is_traced else _rounded
        rounded = round_all(scheme, groups.detach(), low, high, _ceiling(self, high))
        # This is zero, but it carries the gradient, and any NaN that rounding would hide.
        inside = groups.clamp(low.to(rows.dtype)[..., None], high.to(rows.dtype)[..., None])
        passed = (inside.detach() - inside).flatten(1)[:, : rows.shape[1]]
        result = rounded[:, : rows.shape[1]].to(tensor.dtype) - passed
        if self.axis is None:
            return result.view(tensor.shape)
        return result.view(tensor.movedim(self.axis, 0).shape).movedim(0, self.axis).contiguous()

    @property
    def _title(self) -> str:
        return f"the quantizer {self.name!r}" if self.name else "this quantizer"

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.axis is not None:
            return tensor.movedim(self.axis, 0).reshape(tensor.shape[self.axis], -1)
        return tensor.reshape(-1, tensor.shape[-1] if self.group_size else tensor.numel())

    def _batch_range(self, groups: torch.Tensor) -> _Range:
        low, high = schemes.ranges(groups, self.symmetric)
        if self.calibrator != "percentile" or (high.numel() == 1 and not self.dynamic):
            return low, high
        rank = math.ceil(groups.shape[-1] * self.percentile / 100)
        bound = groups.abs().float().topk(groups.shape[-1] - rank + 1).values[..., -1]
        return low.clamp(min=-bound), high.clamp(max=bound)

    def _observe(self, groups: torch.Tensor) -> None:
        low, high = self._batch_range(groups)
        if self.calibrator == "percentile" and high.numel() == 1:
            bins = groups.abs().float().flatten().view(torch.int32) >> 13
            counts = bins.bincount(minlength=_BINS)
            self._histogram = counts if self._histogram is None else self._histogram + counts
        if self._seen_low is not None and self._seen_high is not None:
            self._require_shape(self._seen_high, high.shape)
            if self.calibrator == "moving_average":
                low, high = self._averaged((self._seen_low, self._seen_high), (low, high))
            else:
                low, high = low.minimum(self._seen_low), high.maximum(self._seen_high)
        self._seen_low, self._seen_high = low, high

    def _averaged(self, old: _Range, new: _Range) -> _Range:
        return old[0].float().lerp(new[0], self.momentum), old[1].float().lerp(
            new[1], self.momentum
        )

    def _range_for(self, groups: torch.Tensor) -> _Range:
        if self.dynamic:
            return self._batch_range(groups)
        if follows(self):
            found = self._batch_range(groups)
            if self.amax is not None:
                old = self._stored_range(groups.shape[:2], groups.device)
                # One batch that overflows must not spoil the range for good.
                sound = (found[0] + found[1]).isfinite()
                low, high = self._averaged(old, found)
                found = low.where(sound, old[0]), high.where(sound, old[1])
            self._set_range(*found)
        return self._stored_range(groups.shape[:2], groups.device)

    def _stored_range(self, shape: torch.Size, device: torch.device) -> _Range:
        if self.amax is None or not (self.symmetric or self.amin is not None):
            raise UsageError(f"There is no range in {self._title}. Calibrate it, or disable it.")
        self._require_shape(self.amax, shape)
        high = self.amax.to(device, torch.float32).reshape(shape)
        return -high if self.amin is None else self.amin.to(high).reshape(shape), high

    def _require_shape(self, held: torch.Tensor, shape: torch.Size) -> None:
        if held.numel() != shape.numel():
            raise UsageError(
                f"There are {held.numel()} ranges in {self._title}, and this input needs "
                f"{shape.numel()}. Inputs that change shape need dynamic=True."
            )

    def _set_range(self, low: torch.Tensor, high: torch.Tensor) -> None:
        shape = high.shape if self.group_size else () if self.axis is None else (-1,)
        self.amax, self.amin = high.reshape(shape), None if self.symmetric else low.reshape(shape)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        for name in _RANGE:  # One that is not calibrated yet has nothing to copy into.
            if self._buffers[name] is None and prefix + name in state:
                self._buffers[name] = torch.empty_like(state[prefix + name])
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        shown = {name: vars(self)[name] for name in ("axis", "group_size", "dynamic")}
        extras = [f"{k}={v}" for k, v in shown.items() if v is not None and v is not False]
        return ", ".join([self.scheme, *extras, *["disabled"] * (not self.enabled)])


def _rounded(
    scheme: Scheme,
    groups: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    overall: torch.Tensor | None,
) -> torch.Tensor:
    grids = schemes.grids_for(scheme, low, high, groups.dtype, overall, groups)
    codes = schemes.encode(scheme, groups, grids).flatten(1)
    return evaluate(schemes.affine_of(scheme, Codes(codes, scheme.table), grids))


def scheme_of(quantizer: TensorQuantizer) -> Scheme:
    size = None if quantizer.group_size == -1 else quantizer.group_size
    found = schemes.SCHEMES[quantizer.scheme]
    return replace(found, group_size=size, symmetric=quantizer.symmetric)


def follows(quantizer: TensorQuantizer) -> bool:
    """Whether the next forward moves the range."""
    return quantizer.training and quantizer.calibrator == "moving_average" and not quantizer.frozen


@contextmanager
def unmoved(quantizer: TensorQuantizer) -> Iterator[None]:
    """Undo whatever a look at the next forward does to the range."""
    kept = dict(quantizer._buffers)
    try:
        yield
    finally:
        quantizer._buffers.update(kept)


def next_grids(quantizer: TensorQuantizer, tensor: torch.Tensor) -> Grids:
    """Return what the next forward would round this tensor by."""
    scheme = scheme_of(quantizer)
    groups = schemes.in_groups(quantizer._rows(tensor.detach()), scheme.group_size)
    with unmoved(quantizer):
        low, high = quantizer._range_for(groups)
    return schemes.grids_for(scheme, low, high, tensor.dtype, _ceiling(quantizer, high), groups)


def _ceiling(quantizer: TensorQuantizer, like: torch.Tensor) -> torch.Tensor | None:
    """The magnitude that sets NVFP4's global scale, where several weights must share one."""
    ceiling = quantizer._buffers.get("ceiling")
    return None if ceiling is None else ceiling.to(like)
