"""The weights that torchao's ``quantize_`` makes. Each part's role is ``weight.`` and its name."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from quantkeep.tensors import int4_layout
from quantkeep.weights.description import (
    E2M1,
    FLOAT8,
    FLOATS,
    Affine,
    Codes,
    Description,
    byte_codes,
    floats,
    integers,
    small_floats,
    tiled,
)
from quantkeep.weights.encodings import Encoded, whole_blocks
from quantkeep.weights.encodings.scaled import unswizzled

_Rows = Callable[[int, int], torch.Tensor]


def int8(encoded: Encoded) -> Description:
    """``(qdata - zero_point) * scale``, in the wider of the weight's and the scale's dtypes.

    ``qdata`` is int8 in the weight's shape, also for fewer bits. ``scale`` and the optional
    ``zero_point`` have one value for each ``block``, in row-major order. The optional
    ``act_pre_scale`` multiplies the layer's input. The optional ``bits`` says how few the codes
    need, and changes no value.
    """
    data = encoded.part("weight.qdata", encoded.shape, torch.int8)
    block = encoded.attributes["block"]
    count = math.prod(whole_blocks(encoded.shape, block))
    scale = encoded.part("weight.scale", count, *FLOATS)
    zero = (
        encoded.part("weight.zero_point", count) if "weight.zero_point" in encoded.parts else None
    )
    compute = torch.promote_types(encoded.dtype, scale.dtype)
    return _smoothed(_blocked(data, block, scale, zero, compute), encoded)


def uintx(encoded: Encoded) -> Description:
    """``(code - zero_point) * scale``, with a pair for each ``group_size`` codes of a row.

    A code of ``bits`` is split, low bits first, over ``int4_shard``, ``int2_shard`` and
    ``int1_shard``, as far as needed. Each cuts a row into as many runs as fit in a byte, with the
    first run in the low bits.
    """
    (rows, columns), bits = encoded.shape, encoded.choice("bits", range(1, 8))
    block = (1, encoded.count("group_size"))
    count = math.prod(whole_blocks(encoded.shape, block))
    scale = encoded.part("weight.scale", count, *FLOATS)
    zero = encoded.part("weight.zero_point", count)
    whole_blocks([columns], [8])
    shards = {
        width: encoded.part(f"weight.int{width}_shard", (rows, columns * width // 8), torch.uint8)
        for width in (4, 2, 1)
        if bits & width
    }

    def codes(start: int, stop: int) -> Codes:
        total, shift = torch.zeros(stop - start, columns, dtype=torch.uint8, device=scale.device), 0
        for width, data in shards.items():
            runs = [data[start:stop] >> at & (1 << width) - 1 for at in range(0, 8, width)]
            total |= torch.cat(runs, dim=1) << shift
            shift += width
        return Codes(total, integers(bits))

    compute = torch.promote_types(encoded.dtype, scale.dtype)
    return tiled(codes, (rows, columns), block, scale, compute, zero=zero)


def float8(encoded: Encoded) -> Description:
    """``qdata * scale``, in float32 or wider.

    ``qdata`` is an 8-bit float in the weight's shape. ``scale`` has one value for each ``block``,
    in row-major order.
    """
    data = encoded.part("weight.qdata", encoded.shape, *FLOAT8)
    block = encoded.attributes["block"]
    scale = encoded.part("weight.scale", math.prod(whole_blocks(encoded.shape, block)), *FLOATS)
    return _blocked(data, block, scale, None, torch.promote_types(torch.float32, scale.dtype))


def int4(encoded: Encoded) -> Description:
    """``code * scale + zero_point``, in float32.

    ``qdata`` is ``[..., N, K / 2]`` bytes, with two's complement codes and the earlier in the low
    bits. ``scale`` and ``zero_point`` are ``[..., groups, N]``, and the last group of
    ``group_size`` may be short. The optional ``act_pre_scale`` multiplies the layer's input.
    """
    (*stack, rows, columns), group = encoded.shape, encoded.count("group_size")
    data = encoded.part("weight.qdata", (*stack, rows, columns // 2), torch.int8, torch.uint8)
    grid, split = (*stack, -(-columns // group), rows), len(stack) + 1
    pairs = _rows(data.view(torch.uint8), split)
    scales, offsets = (
        _rows(encoded.part(role, grid, *FLOATS).mT, split)
        for role in ("weight.scale", "weight.zero_point")
    )

    def read(start: int, stop: int) -> Affine:
        codes = Codes(pairs(start, stop), integers(4, signed=True), "low")
        scale, offset = scales(start, stop), offsets(start, stop)
        return Affine(codes, (1, group), scale, torch.float32, offset=offset)

    total = math.prod(stack) * rows
    breaks = tuple(range(rows, total, rows))
    return _smoothed(Description(total, columns, read, breaks=breaks), encoded)


def int4_cpu(encoded: Encoded) -> Description:
    """``(code - 8) * scale + offset``, rounded once, as the CPU kernel's fused operation is.

    ``qdata`` is ``[N, K / 2]`` bytes in the ``int4_layout`` that ``block_rows`` and ``halves``
    give. ``scale_and_zero`` is ``[K / group_size, N, 2]``, with the offset second. The optional
    ``act_pre_scale`` multiplies the layer's input.
    """
    (rows, columns), group = encoded.shape, encoded.attributes["group_size"]
    layout = int4_layout.recorded(encoded.attributes["block_rows"], encoded.attributes["halves"])
    groups = whole_blocks(encoded.shape, (1, group))[1]
    data = encoded.part("weight.qdata", (rows, columns // 2), torch.uint8)
    pairs = encoded.part("weight.scale_and_zero", (groups, rows, 2), *FLOATS)
    # The product of a code and a scale must be exact, so that only the sum rounds.
    compute = torch.float32 if pairs.dtype.itemsize == 2 else torch.float64

    def read(start: int, stop: int) -> Affine:
        codes = Codes(int4_layout.unpack(data[start:stop], layout), integers(4, bias=8))
        scale, offset = pairs[:, start:stop].permute(2, 1, 0)
        return Affine(codes, (1, group), scale, compute, offset=offset)

    return _smoothed(Description(rows, columns, read, step=layout.block), encoded)


def nf4(encoded: Encoded) -> Description:
    """``nf4[code] * (quantized_scalers / quantization_factor + scaler_mean)``, each step rounded.

    ``quantized_data`` holds the flattened weight, two codes to a byte, the earlier in the high
    bits. There is an int8 scaler for each ``block_size`` codes, and a factor for each
    ``scaler_block_size`` scalers.
    """
    block, run = encoded.attributes["block_size"], encoded.attributes["scaler_block_size"]
    (blocks,) = whole_blocks([math.prod(encoded.shape)], [block])
    data = encoded.part("weight.quantized_data", blocks * block // 2, torch.uint8).reshape(
        blocks, -1
    )
    scalers = encoded.part("weight.quantized_scalers", (blocks,), torch.int8)
    factors = encoded.part("weight.quantization_factor", whole_blocks([blocks], [run]), *FLOATS)
    mean = encoded.part("weight.scaler_mean", (), *FLOATS)
    values = encoded.part("weight.nf4", (16,), torch.float32, torch.bfloat16, torch.float16)
    table, compute = values.float(), torch.promote_types(values.dtype, encoded.dtype)

    def read(start: int, stop: int) -> Affine:
        factor = factors[torch.arange(start, stop, device=data.device) // run]
        scale = (scalers[start:stop] / factor).to(encoded.dtype) + mean
        return Affine(Codes(data[start:stop], table, "high"), (1, block), scale[:, None], compute)

    return Description(blocks, block, read)


def mx(encoded: Encoded) -> Description:
    """``element * scale``, both first cast to the weight's dtype.

    ``element`` is ``e4m3`` or ``e5m2``, ``e2m3`` or ``e3m2`` in the low six bits of a byte, or
    ``e2m1`` in pairs with the earlier in the low bits. ``qdata`` holds these, and ``scale`` an e8m0
    for each ``block_size`` of them along the last dimension. With ``transposed``, blocks and pairs
    run along the dimension before it. With ``swizzled``, the scales lie as ``unswizzled`` says.
    """
    table = _ELEMENTS[encoded.choice("element", _ELEMENTS)]
    return _microscaled(encoded, table, torch.float8_e8m0fnu, encoded.dtype, None)


def nvfp4(encoded: Encoded) -> Description:
    """``element * (per_tensor_scale * scale)``, in float32.

    The layout and attributes are those of ``mx`` with e2m1 elements, but ``scale`` is e4m3. The
    optional ``per_tensor_scale`` is one value, or one for each matrix of a stack. With
    ``narrow_scales`` set, that value and its product with a scale are in the weight's dtype.
    """
    outer = encoded.parts.get("weight.per_tensor_scale")
    if outer is not None and outer.numel() not in (1, math.prod(encoded.shape[:-2])):
        raise ValueError(f"per_tensor_scale has {outer.numel()} values")
    return _microscaled(encoded, E2M1, torch.float8_e4m3fn, torch.float32, outer)


def _smoothed(description: Description, encoded: Encoded) -> Description:
    if (scale := encoded.parts.get("weight.act_pre_scale")) is None:
        return description
    if scale.numel() != 1 and not scale.numel() == scale.shape[-1] == encoded.shape[-1]:
        raise ValueError(f"act_pre_scale has the shape {list(scale.shape)}")
    return replace(description, input_scale=scale.reshape(-1))


def _rows(tensor: torch.Tensor, split: int) -> _Rows:
    """Read a tensor as a matrix whose rows run over its first dimensions, whatever its strides."""
    inner, columns = math.prod(tensor.shape[1:split]), math.prod(tensor.shape[split:])

    def read(start: int, stop: int) -> torch.Tensor:
        first, last = start // inner, -(-stop // inner)
        start, stop = start - first * inner, stop - first * inner
        if split == 2 and last == first + 1:
            return tensor[first, start:stop].reshape(-1, columns)
        return tensor[first:last].reshape(-1, columns)[start:stop]

    return read


def _is_run(shape: Sequence[int], block: Sequence[int]) -> bool:
    """Whether each block is a run of neighbours once these dimensions are flattened."""
    first = next((i for i, step in enumerate(block) if step > 1), len(block))
    return list(block[first + 1 :]) == list(shape[first + 1 :])


def _blocked(
    data: torch.Tensor,
    block: Sequence[int],
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    compute: torch.dtype,
) -> Description:
    """Describe bytes in blocks of any number of dimensions."""
    shape = data.shape

    def codes(split: int) -> Callable[[int, int], Codes]:
        rows = _rows(data, split)
        return lambda start, stop: byte_codes(rows(start, stop))

    # A stack of experts is read in rows of one expert, and a convolution in whole filters.
    for split in (2, 1) if len(shape) == 3 else (1,):
        if _is_run(shape[:split], block[:split]) and _is_run(shape[split:], block[split:]):
            matrix = math.prod(shape[:split]), math.prod(shape[split:])
            tile = math.prod(block[:split]), math.prod(block[split:])
            return tiled(codes(split), matrix, tile, scale, compute, zero=zero)

    # A convolution's groups of channels are scattered over its flattened filters.
    grid = whole_blocks(shape[1:], block[1:])
    index = torch.arange(math.prod(grid), device=data.device).view(grid)
    for dimension, step in enumerate(block[1:]):
        index = index.repeat_interleave(step, dimension)
    index, tile = index.flatten(), (block[0], math.prod(block[1:]))
    runs = tiled(codes(1), (shape[0], len(index)), tile, scale, compute, zero=zero)
    return replace(runs, read=lambda *span: replace(runs.read(*span), group_index=index))


_ELEMENTS = {
    "e2m1": E2M1,
    "e2m3": small_floats(2, 3),
    "e3m2": small_floats(3, 2),
    "e4m3": floats(torch.float8_e4m3fn),
    "e5m2": floats(torch.float8_e5m2),
}


def _microscaled(
    encoded: Encoded,
    table: torch.Tensor,
    scale_type: torch.dtype,
    compute: torch.dtype,
    outer: torch.Tensor | None,
) -> Description:
    block, transposed = encoded.attributes["block_size"], bool(encoded.attributes["transposed"])
    shape, paired = list(encoded.shape), len(table) == 16
    data, scales = encoded.part("weight.qdata"), encoded.part("weight.scale", None, scale_type)
    if transposed:
        data, scales, shape = data.mT, scales.mT, [*shape[:-2], shape[-1], shape[-2]]
    rows, columns = math.prod(shape[:-1]), shape[-1]
    (blocks,) = whole_blocks([columns], [block])
    if data.itemsize != 1 or [*data.shape[:-1], data.shape[-1] * (1 + paired)] != shape:
        raise ValueError(f"qdata does not hold the codes of a weight of {list(encoded.shape)}")
    codes = _rows(torch.atleast_2d(data.view(torch.uint8)), max(1, len(shape) - 1))
    swizzled, flat = encoded.attributes["swizzled"], scales.view(torch.uint8)
    if not swizzled and flat.numel() != rows * blocks:
        raise ValueError(f"scale has {flat.numel()} values, not {rows * blocks}")
    grid = unswizzled(flat, rows, blocks) if swizzled else _rows(flat.reshape(rows, blocks), 1)

    def read(start: int, stop: int) -> Affine:
        scale = Codes(grid(start, stop), floats(scale_type)).values()
        if outer is not None and encoded.attributes.get("narrow_scales"):
            scale = (outer.reshape(()) * scale.to(encoded.dtype)).float()
        elif outer is not None:
            owners = torch.arange(start, stop, device=outer.device) // (rows // outer.numel())
            scale = outer.reshape(-1, 1)[owners].float() * scale
        packed = Codes(codes(start, stop), table, "low" if paired else None)
        return Affine(packed, (1, block), scale, compute)

    divisor = 1 / outer.float() if outer is not None and outer.numel() == 1 else None
    return Description(rows, columns, read, transposed=transposed, divisor=divisor)


ENCODINGS = {
    "torchao.int8": int8,
    "torchao.uintx": uintx,
    "torchao.float8": float8,
    "torchao.int4": int4,
    "torchao.int4_cpu": int4_cpu,
    "torchao.nf4": nf4,
    "torchao.mx": mx,
    "torchao.nvfp4": nvfp4,
}
