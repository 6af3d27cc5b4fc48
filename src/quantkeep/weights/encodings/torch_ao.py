"""Torch's own quantized tensors, its fake quantizers, and the graphs that FX and pt2e convert."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from quantkeep.weights.description import (
    FLOAT8,
    FLOATS,
    Affine,
    Codes,
    Description,
    byte_codes,
    integers,
    tiled,
    unscaled,
)
from quantkeep.weights.encodings import Encoded

Rows = Callable[[int, int], torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]

_QUANTIZED = {"qint8": torch.qint8, "quint8": torch.quint8, "qint32": torch.qint32}
_CODE_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)
_SCAN_VALUES = 1 << 20


def _matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0] if shape else 1), math.prod(shape[1:])


def _axis(encoded: Encoded, shape: tuple[int, ...]) -> int | None:
    axis = encoded.attributes.get("axis")
    if axis is not None and not (type(axis) is int and 0 <= axis < len(shape)):
        raise ValueError(f"the shape {list(shape)} has no axis {axis!r}")
    return axis


def _weight(encoded: Encoded) -> torch.Tensor:
    return torch.atleast_1d(encoded.part("weight", encoded.shape, *FLOATS, *FLOAT8))


def _computed(values: Rows, like: torch.Tensor, dtype: torch.dtype) -> Description:
    """Describe rows that need no more arithmetic."""
    rows, columns = _matrix(tuple(like.shape))
    return Description(
        rows, columns, lambda a, b: unscaled(values(a, b).reshape(b - a, columns), dtype)
    )


def _narrow_codes(
    codes: torch.Tensor, bits: int, rows: int, columns: int
) -> Callable[[int, int], Codes]:
    per_byte = 8 // bits
    if codes.dtype != torch.uint8 or codes.shape != (-(-rows * columns // per_byte),):
        raise ValueError(f"its {bits}-bit codes are {codes.dtype} {list(codes.shape)}")

    def read(start: int, stop: int) -> Codes:
        first, last = start * columns, stop * columns
        data = codes[first // per_byte : -(-last // per_byte)]
        if bits == 4 and columns % 2 == 0:
            return Codes(data.view(stop - start, columns // 2), integers(4), "low")
        fields = torch.stack([data >> shift for shift in range(0, 8, bits)], -1).flatten()
        return Codes(fields[first % per_byte :][: last - first].view(-1, columns), integers(bits))

    return read


def affine(encoded: Encoded) -> Description:
    """Integer codes: ``(codes - zero_point) * scale``, in the scale's dtype.

    Parts: ``weight.codes``, and with an ``axis`` also ``weight.scale`` and optionally
    ``weight.zero_point``, each with one value for each index along it.

    Attributes: ``axis``, or else ``scale`` and ``zero_point`` as numbers, which act in float32.
    ``bits`` of 4 or 2 says that the codes are one run of bytes, each filled from its low bits.
    ``integer_difference`` says that 32-bit codes lose their zero point before they become floats.
    """
    parts, attributes = encoded.parts, encoded.attributes
    codes = encoded.part("weight.codes", None, *_CODE_DTYPES)
    bits = None if attributes.get("bits") is None else encoded.choice("bits", (2, 4))
    if bits is None and codes.numel() != math.prod(encoded.shape):
        raise ValueError(f"its codes have the shape {list(codes.shape)}")
    # The axis counts the codes' dimensions, of which a packed 1-d convolution has one more.
    shape = encoded.shape if bits else tuple(codes.shape)
    (rows, columns), axis = _matrix(shape), _axis(encoded, shape)
    block = max(rows, 1), max(columns, 1)
    if axis is None:
        scale = torch.full((1,), attributes["scale"], dtype=torch.float32, device=codes.device)
        zero = torch.full((1,), attributes["zero_point"], device=codes.device)
    else:
        scale = encoded.part("weight.scale", shape[axis], torch.float32, torch.float64)
        zero = torch.zeros_like(scale, dtype=torch.int64)
        if "weight.zero_point" in set(parts):
            zero = encoded.part("weight.zero_point", shape[axis])
        if axis == 0:
            block = 1, block[1]
        else:
            block = block[0], math.prod(shape[axis + 1 :])
            scale, zero = (grid.repeat(math.prod(shape[1:axis])) for grid in (scale, zero))

    def whole(start: int, stop: int) -> torch.Tensor:
        return torch.atleast_1d(codes)[start:stop].reshape(stop - start, columns)

    if codes.itemsize > 1:
        exact = bool(attributes.get("integer_difference"))
        wide = tiled(whole, (rows, columns), block, scale, scale.dtype, zero=zero)
        return Description(rows, columns, lambda *span: _wide(wide.read(*span), exact), wide.step)
    # A short code times a float32 is exact in float64, so one float32 rounding gives the same bits.
    if not zero.is_floating_point() and torch.equal(scale.float().double(), scale.double()):
        scale = scale.float()
    read = _narrow_codes(codes, bits, rows, columns) if bits else lambda *s: byte_codes(whole(*s))
    return tiled(read, (rows, columns), block, scale, scale.dtype, zero=zero)


def _wide(rows: Affine, exact: bool) -> Affine:
    """Subtract in a dtype of its own, since a float32 cannot hold every 32-bit code."""
    assert isinstance(rows.codes, torch.Tensor)
    assert rows.zero is not None
    dtype = torch.float64 if exact else torch.float32
    zero = rows.zero.repeat_interleave(rows.block[1], 1)
    return Affine(rows.codes.to(dtype) - zero.to(dtype), rows.block, rows.scale, rows.compute)


def cast(encoded: Encoded) -> Description:
    """A weight that is kept in another float dtype, such as float16. Part: ``weight``."""
    weight = _weight(encoded)
    return _computed(lambda start, stop: weight[start:stop], weight, encoded.dtype)


def _channels(pair: Pair, axis: int | None, start: int, stop: int) -> Pair:
    return (pair[0][start:stop], pair[1][start:stop]) if axis == 0 else pair


def rounded(encoded: Encoded) -> Description:
    """A float weight that each forward turns into a quantized tensor and back.

    Parts: ``weight``, ``scale`` and ``zero_point``.
    Attributes: ``codes`` (``qint8``, ``quint8`` or ``qint32``), and ``axis`` if it is per channel.
    """
    weight, axis = _weight(encoded), _axis(encoded, encoded.shape)
    dtype = _QUANTIZED[encoded.choice("codes", _QUANTIZED)]
    count = 1 if axis is None else weight.size(axis)
    scale, zero = (encoded.part(role, count) for role in ("scale", "zero_point"))

    def values(start: int, stop: int) -> torch.Tensor:
        rows = weight[start:stop]
        if axis is None:
            return torch.quantize_per_tensor(rows, float(scale), int(zero), dtype).dequantize()
        pair = _channels((scale, zero), axis, start, stop)
        return torch.quantize_per_channel(rows, *pair, axis, dtype).dequantize()

    return _computed(values, weight, torch.float32)


def _extremes(rows: Rows, weight: torch.Tensor, axis: int | None) -> torch.Tensor:
    """Return each channel's least and greatest value: all that an observer takes from a weight."""
    step = max(1, _SCAN_VALUES // max(1, weight[0].numel()))
    found = []
    for start in range(0, len(weight), step):
        some = rows(start, start + step)
        some = some[None] if axis is None else some.movedim(axis, 0)
        found.append(torch.stack(some.reshape(len(some), -1).aminmax(dim=1), 1))
    return torch.stack(torch.cat(found, 0 if axis == 0 else 1).aminmax(dim=1), 1)


def _fused_step(
    parts: Mapping[str, torch.Tensor], settings: Mapping[str, Any], seen: torch.Tensor
) -> Pair:
    """The fused operator derives its scales from its range on every call, observing or not."""
    state = [parts[role].clone() for role in ("minimum", "maximum", "scale", "zero_point")]
    per_channel = settings.get("axis") is not None
    torch.fused_moving_avg_obs_fake_quant(
        *(seen, parts["observing"], parts["enabled"], state[0], state[1], state[2], state[3]),
        *(settings["averaging"], settings["quant_min"], settings["quant_max"], 0, per_channel),
        settings["range"] == "symmetric",
    )
    return state[2], state[3]


def _observer_step(
    parts: Mapping[str, torch.Tensor], settings: Mapping[str, Any], seen: torch.Tensor
) -> Pair:
    """Repeat a min-max observer's ``forward`` and ``calculate_qparams``, in torch's own order."""
    low, high, eps = parts["minimum"].flatten(), parts["maximum"].flatten(), parts["eps"]
    least, greatest = seen.to(low.dtype).unbind(1)
    if not low.numel() or bool(((low == math.inf) & (high == -math.inf)).all()):
        low, high = least, greatest
    elif (rate := settings["averaging"]) is None:
        low, high = low.minimum(least), high.maximum(greatest)
    else:
        low, high = low + rate * (least - low), high + rate * (greatest - high)
    first, last = settings["quant_min"], settings["quant_max"]
    below, above = low.clamp(max=0), high.clamp(min=0)
    if settings["range"] == "symmetric":
        scale = (above.maximum(-below) / ((last - first) / 2)).maximum(eps)
        zero = torch.full_like(scale, settings["center"], dtype=torch.int64)
    elif settings["range"] == "unanchored":
        scale = (high - low) / float(last - first)
        scale = scale.where(scale > eps, 1.0)
        zero = -low / scale
    else:
        scale = ((above - below) / float(last - first)).maximum(eps)
        zero = (first - (below / scale).round().int()).clamp(first, last)
    return scale.to(parts["scale"].dtype), zero.to(parts["zero_point"].dtype)


def fake(encoded: Encoded) -> Description:
    """The weight that a fake quantizer's next forward gives.

    While a quantizer observes, it moves its range towards the weight's before it rounds.

    Parts: ``weight``. A quantizer adds ``scale``, ``zero_point``, the flags ``enabled`` and
    ``observing``, and its observer's ``minimum``, ``maximum`` and ``eps``. A batch norm adds
    ``gain`` and ``variance``, and each row is first multiplied by ``gain / sqrt(variance + eps)``.

    Attributes of a quantizer: ``quant_min``, ``quant_max``, ``axis`` if it is per channel,
    ``fused`` for torch's one-operator form, ``averaging`` (null for a range that only grows), and
    ``range``: ``affine``, ``symmetric`` around the code ``center``, or ``unanchored``, which need
    not hold zero. Of a batch norm: ``norm_eps``, and ``unfold`` to divide its factor out again.
    """
    parts, settings = dict(encoded.parts), encoded.attributes
    weight, axis = _weight(encoded), _axis(encoded, encoded.shape)
    factor = None
    if "gain" in parts:
        gain, variance = (encoded.part(role, len(weight)) for role in ("gain", "variance"))
        factor = gain / (variance + settings["norm_eps"]).sqrt()
        factor = factor.view(-1, *[1] * (weight.ndim - 1))

    def folded(start: int, stop: int) -> torch.Tensor:
        return weight[start:stop] if factor is None else weight[start:stop] * factor[start:stop]

    enabled = "enabled" in parts and bool(parts["enabled"])
    count, lock = 1 if axis is None else weight.size(axis), threading.Lock()
    if enabled:
        encoded.choice("range", ("affine", "symmetric", "unanchored"))
        # The fused operator trusts these sizes. An observer that has seen nothing has none.
        fresh = not parts["minimum"].numel() and not parts["maximum"].numel()
        for role in () if fresh else ("minimum", "maximum"):
            encoded.part(role, count)
        if settings["fused"] and not fresh:
            for role in ("scale", "zero_point"):
                encoded.part(role, count)

    @cache
    def scales() -> Pair:
        if not (settings["fused"] or parts["observing"]):
            return encoded.part("scale", count), encoded.part("zero_point", count)
        step = _fused_step if settings["fused"] else _observer_step
        scale, zero = step(parts, settings, _extremes(folded, weight, axis))
        return scale.reshape(count), zero.reshape(count)

    def values(start: int, stop: int) -> torch.Tensor:
        if not enabled:
            return weight[start:stop] if settings.get("unfold") else folded(start, stop)
        with lock:
            pair = _channels(scales(), axis, start, stop)
        rows, bounds = folded(start, stop), (settings["quant_min"], settings["quant_max"])
        if axis is None:
            rows = torch.fake_quantize_per_tensor_affine(rows, *pair, *bounds)
        else:
            rows = torch.fake_quantize_per_channel_affine(rows, *pair, axis, *bounds)
        if factor is None or not settings.get("unfold"):
            return rows
        return (rows / factor[start:stop]).where(factor[start:stop] != 0, weight[start:stop])

    computed = _computed(values, weight, encoded.dtype)
    whole = enabled and not parts["zero_point"].is_floating_point()
    if not whole or axis or settings.get("unfold") or encoded.dtype != torch.float32:
        return computed

    def read(start: int, stop: int) -> Affine:
        """The same values as codes, which other formats can take over."""
        rows = values(start, stop).reshape(stop - start, -1)
        scale, zero = (t.float().reshape(-1, 1) for t in _channels(scales(), axis, start, stop))
        block = (len(rows) if axis is None else 1, rows.shape[1])
        return Affine((rows / scale).round_().add_(zero), block, scale, torch.float32, zero)

    bits = int(settings["quant_max"] - settings["quant_min"]).bit_length()
    return replace(computed, read=read, bits=bits)


def folded_bias(encoded: Encoded, shift: torch.Tensor, first: int) -> torch.Tensor:
    """Update a batch norm's bias to that of the layer which the norm is folded into.

    Parts: the norm's ``gain``, ``mean`` and ``variance``, and the layer's ``bias`` if it has one.
    Attribute: ``norm_eps``.
    """
    count, span = math.prod(encoded.shape), slice(first, first + len(shift))
    parts = {role: encoded.part(role, count)[span] for role in encoded.parts}
    centered = parts.get("bias", 0) - parts["mean"]
    inverse = (parts["variance"] + encoded.attributes["norm_eps"]).rsqrt()
    return centered * inverse * parts["gain"] + shift


ENCODINGS = {
    "torch_ao.affine": affine,
    "torch_ao.cast": cast,
    "torch_ao.rounded": rounded,
    "torch_ao.fake": fake,
    "torch_ao.folded_bias": folded_bias,
}
