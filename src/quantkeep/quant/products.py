"""Multiplying by integer weights with torch's own packed matrix products, on the CPU.

Both kernels have vector code only for bfloat16, and take ten times as long as decoding in any other
dtype. So inputs and scales are rounded to bfloat16, whatever the layer's dtype.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from quantkeep.quant.recipe import decode, parse
from quantkeep.weights.description import Affine, Codes
from quantkeep.weights.regroup import as_matrix
from quantkeep.weights.weight import blame, describe

_FEW_TOKENS = 12
"""The kernels unpack the weight again for every four tokens. Past this, once is cheaper."""
_FEW_TO_WIDEN = 32
"""The same, where the values must also be widened to float32."""
_WIDENED_VALUES = 1 << 21
_GROUPS = (256, 128, 64, 32)
_LANES = 16
"""The int8 kernel reads whole vectors of inputs, and the int4 kernel writes such of outputs."""
_ALIGNMENT = 32
"""The kernels' loads fault on less."""


class _Operands(NamedTuple):
    codes: torch.Tensor | int
    """A number is that of a part which serves as it is. Holding it would keep the cache's key."""
    grids: torch.Tensor
    group: int
    """Zero for int8, which has a scale for each row."""
    transposed: bool
    order: torch.Tensor | None = None
    """The inputs, sorted by their group."""


_PREPARED = WeakKeyDictionary[torch.UntypedStorage, dict[object, _Operands | None]]()
"""By the memory of a weight's first part, so that all its views share them, and no copy does."""


def operands_of(parts: Sequence[torch.Tensor], text: str) -> _Operands | None:
    """Pack a weight for its kernel, once. ``None`` means that no kernel takes it."""
    if type(parts[0]) is not torch.Tensor or not parts[0].is_cpu:
        return None
    known = _PREPARED.setdefault(parts[0].untyped_storage(), {})
    key = (text, *map(torch.Tensor.data_ptr, parts))
    if key not in known:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            known[key] = _prepare(parts, text)
    return known[key]


def forget(parts: Iterable[torch.Tensor]) -> None:
    """Drop what was packed from these parts, which are about to change."""
    for part in parts:
        if type(part) is torch.Tensor:
            _PREPARED.pop(part.untyped_storage(), None)


def product(
    inputs: torch.Tensor, parts: list[torch.Tensor], text: str, turned: bool
) -> torch.Tensor:
    """Return the matrix ``inputs`` times the weight, or if ``turned`` times its transpose."""
    if type(inputs) is torch.Tensor and type(parts[0]) is torch.Tensor and not inputs.is_meta:
        return _product(inputs, parts, text, turned)
    return torch.ops.quantkeep.product(inputs, parts, text, turned)  # It is being traced.


def _product(
    inputs: torch.Tensor, parts: list[torch.Tensor], text: str, turned: bool
) -> torch.Tensor:
    tokens, dtype = inputs.shape[0], inputs.dtype
    pays = tokens <= _FEW_TOKENS or (tokens <= _FEW_TO_WIDEN and _is_emulated(dtype))
    found = operands_of(parts, text) if tokens and pays else None
    if found is None or found.transposed == turned:
        values = decode(parts, text)
        return _dense(inputs, values.T if turned else values)
    codes, grids, group, _, order = found
    rows = inputs if order is None else inputs.index_select(1, order)
    if dtype != torch.bfloat16 or not rows.is_contiguous() or rows.data_ptr() % _ALIGNMENT:
        rows = rows.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
    codes = parts[codes].view(torch.int8) if isinstance(codes, int) else codes
    if group:
        result = torch._weight_int4pack_mm_for_cpu(rows, codes, group, grids)
    else:
        result = torch._weight_int8pack_mm(rows, codes, grids)
    return result if dtype == torch.bfloat16 else result.to(dtype)


def _dense(inputs: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if not (values.is_cpu and _is_emulated(inputs.dtype)):
        return inputs.mm(values)
    wide, bands = inputs.float(), values.split(max(1, _WIDENED_VALUES // len(values)), 1)
    results = [wide.mm(band.float()).to(inputs.dtype) for band in bands]
    return torch.cat(results, 1) if len(results) > 1 else results[0]


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Without oneDNN's, a product of 16-bit floats takes eight times as long as one in float32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None or not torch.backends.mkldnn.is_available():
        return name is not None
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def _prepare(parts: Sequence[torch.Tensor], text: str) -> _Operands | None:
    weight = parse(text).weight(parts)
    if len(weight.shape) != 2 or 0 in weight.shape:
        return None
    with blame(weight):
        source = describe(weight)
        if source.input_scale is not None:
            return None
        matrix = as_matrix(source, weight.shape[::-1] if source.transposed else weight.shape)
        codes = matrix.first.codes
        if matrix.element != "int" or not (isinstance(codes, Codes) or codes.itemsize == 1):
            return None
        rows = matrix.read(0, matrix.rows)
        values = rows.code_values()
        # Both kernels compute ``code * scale + offset``.
        scale = rows.scale.float().reciprocal() if rows.divide else rows.scale.float()
        offset = torch.zeros_like(scale) if rows.offset is None else rows.offset.float()
        if rows.zero is not None:
            offset = offset - rows.zero.float() * scale
        if rows.post is not None:
            scale, offset = scale * rows.post, offset * rows.post
        rows = replace(rows, scale=scale, offset=offset, zero=None, divide=False, post=None)
        found = _as_int4(rows, values, offset) or _as_int8(rows, values, offset, parts)
    return found and found._replace(transposed=source.transposed)


def _as_int4(rows: Affine, values: torch.Tensor, offset: torch.Tensor) -> _Operands | None:
    (count, columns), wide, order = values.shape, rows.block[1], None
    low, high = (int(bound) for bound in values.aminmax())
    group = next((size for size in _GROUPS if wide % size == columns % size == 0), 0)
    if high - low > 15 or not group or count % _LANES:
        return None
    if rows.group_index is not None:
        groups, order = rows.group_index.long().sort(stable=True)
        if not groups.equal(torch.arange(columns) // wide):
            return None
        values = values[:, order]
    # The kernel's codes run from 0 to 15, and stand for 8 less.
    grids = torch.stack([rows.scale, offset + (low + 8) * rows.scale], -1).bfloat16()
    grids = grids.repeat_interleave(wide // group, 1)[:, : columns // group].transpose(0, 1)
    codes = torch._convert_weight_to_int4pack_for_cpu((values - low).int().contiguous(), 1)
    return _Operands(codes, grids.contiguous(), group, False, order)


def _as_int8(
    rows: Affine, values: torch.Tensor, offset: torch.Tensor, parts: Sequence[torch.Tensor]
) -> _Operands | None:
    codes = values.to(torch.int8).contiguous()
    if rows.scale.shape[1] > 1 or offset.any() or codes.shape[1] % _LANES:
        return None
    if not codes.float().equal(values):
        return None
    own = (
        at
        for at, part in enumerate(parts)
        if part.itemsize == 1 and part.is_contiguous() and not part.data_ptr() % _ALIGNMENT
        if part.view(torch.int8).equal(codes)
    )
    return _Operands(next(own, codes), rows.scale.flatten().bfloat16().clone(), 0, False)


def _product_shape(
    inputs: torch.Tensor, parts: list[torch.Tensor], text: str, turned: bool
) -> torch.Tensor:
    return inputs.new_empty(inputs.shape[0], parse(text).shape[0 if turned else 1])


torch.library.define(
    "quantkeep::product", "(Tensor inputs, Tensor[] parts, str recipe, bool turned) -> Tensor"
)
torch.library.impl("quantkeep::product", "default", _product)
torch.library.register_fake("quantkeep::product", _product_shape)
