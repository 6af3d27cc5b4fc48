"""bitsandbytes: blocks of 4-bit codes, and rows of int8.

Each encoding takes the attribute ``transposed``, for a layer that stands in for a ``Conv1D``. The
codes then hold the weight with its two dimensions swapped.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from quantkeep.formats.bitsandbytes import BLOCK_SIZES, DTYPES
from quantkeep.tensors.memory import DTYPE_BY_NAME
from quantkeep.weights.description import Affine, Codes, Description, byte_codes
from quantkeep.weights.encodings import Encoded, Encoding, transposable

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ONE_127TH = 0.007874015718698502
"""The float32 nearest to 1/127."""


def _block_scales(encoded: Encoded, blocks: int) -> Callable[[int, int], torch.Tensor]:
    """Return a function that gives the scales of a run of blocks."""
    if "nested_block_size" not in encoded.attributes:
        absmax = encoded.part("weight.absmax", blocks, *_FLOATS)
        return lambda start, stop: absmax[start:stop]
    size = encoded.choice("nested_block_size", BLOCK_SIZES)
    codes = encoded.part("weight.absmax", blocks, torch.uint8)
    table = encoded.part("weight.nested_quant_map", 256, torch.float32)
    outer = encoded.part("weight.nested_absmax", -(-blocks // size), torch.float32)
    if "nested_offset" in encoded.attributes:
        number = encoded.attributes["nested_offset"]
        offset = torch.full((), number, dtype=torch.float32, device=codes.device)
    else:
        offset = encoded.part("weight.nested_offset", 1, *_FLOATS).to(codes.device)
    named = "nested_dtype" in encoded.attributes
    dtype = DTYPE_BY_NAME[encoded.choice("nested_dtype", DTYPES)] if named else torch.float32

    # A read may start inside an outer block. Whole ones would make the pieces far larger.
    def scales(start: int, stop: int) -> torch.Tensor:
        spread = outer[start // size : -(-stop // size), None].expand(-1, size).flatten()
        values = table.index_select(0, codes[start:stop].int())
        return values.mul_(spread[start % size :][: stop - start]).to(dtype).add_(offset)

    return scales


def _decode_4bit(encoded: Encoded) -> Description:
    """NF4 and FP4: ``quant_map[code] * absmax`` in float32.

    ``weight.data`` holds the codes of the flattened weight, two to a byte and the earlier in the
    high half. Its dtype may be any. ``weight.quant_map`` has 16 values, and ``weight.absmax`` one
    for each ``block_size`` codes. Blocks run across rows, and the last may be short.

    With ``nested_block_size``, ``weight.absmax`` is bytes, and a scale is
    ``weight.nested_quant_map[byte] * weight.nested_absmax + weight.nested_offset``. The offset may
    be the attribute ``nested_offset`` instead, and the product and the sum round to the attribute
    ``nested_dtype`` if there is one.
    """
    shape, count = encoded.shape, math.prod(encoded.shape)
    size = encoded.choice("block_size", BLOCK_SIZES)
    data = encoded.part("weight.data").reshape(-1).view(torch.uint8)
    if len(data) != (count + 1) // 2:
        raise ValueError(f"{len(data)} bytes are not the 4-bit codes of {count} values")
    table = encoded.part("weight.quant_map", 16, *_FLOATS).float()
    scales = _block_scales(encoded, -(-count // size))
    columns = shape[-1] if count and shape and shape[-1] % size == 0 else size
    width, blocks = columns // 2, columns // size

    def read(start: int, stop: int) -> Affine:
        rows = data[start * width : stop * width]
        if missing := (stop - start) * width - len(rows):
            rows = torch.nn.functional.pad(rows, (0, missing))
        scale = scales(start * blocks, stop * blocks).view(-1, blocks)
        return Affine(Codes(rows.view(-1, width), table, "high"), (1, size), scale, torch.float32)

    # A short last row is read by itself, so that padding it copies nothing else.
    breaks = (count // columns,) if count % columns else ()
    return Description(-(-count // columns), columns, read, breaks=breaks)


def _linear_rows(codes: Codes, scales: torch.Tensor) -> Affine:
    return Affine(codes, (1, codes.shape[1]), scales, scales.dtype, post=ONE_127TH)


def _decode_int8(encoded: Encoded, embeds: bool = False) -> Description:
    """LLM.int8: ``(code * SCB) * (1 / 127)``, in the dtype of ``SCB``.

    ``SCB`` has each row's largest magnitude. The int8 matrix is ``CB``, or else ``weight.data``.
    An embedding rounds in another order: ``code * (SCB / 127)``.
    """
    (count, columns), role = encoded.shape, "CB" if "CB" in set(encoded.parts) else "weight.data"
    data = encoded.part(role, encoded.shape, torch.int8)
    scales = encoded.part("SCB", count, *_FLOATS)

    def read(start: int, stop: int) -> Affine:
        codes, scale = byte_codes(data[start:stop]), scales[start:stop, None]
        if embeds:
            return Affine(codes, (1, columns), scale / 127.0, scale.dtype)
        return _linear_rows(codes, scale)

    return Description(count, columns, read)


def _decode_fake_int8(encoded: Encoded) -> Description:
    """``weight.data`` is float. It is rounded to float16, and then to ``bitsandbytes.int8``."""
    count, columns = encoded.shape
    weight = encoded.part("weight.data", encoded.shape, *_FLOATS, torch.float64)

    def read(start: int, stop: int) -> Affine:
        rows = weight[start:stop].half().float()
        largest = rows.abs().amax(1, keepdim=True)
        codes = rows.mul_(127.0 / largest).round_().nan_to_num_()  # A row of zeros gives NaN.
        return _linear_rows(byte_codes(codes.to(torch.int8)), largest)

    return Description(count, columns, read)


ENCODINGS: dict[str, Encoding] = {
    "bitsandbytes.4bit": transposable(_decode_4bit),
    "bitsandbytes.int8": transposable(_decode_int8),
    "bitsandbytes.int8_embedding": transposable(partial(_decode_int8, embeds=True)),
    "bitsandbytes.fake_int8": transposable(_decode_fake_int8),
}
