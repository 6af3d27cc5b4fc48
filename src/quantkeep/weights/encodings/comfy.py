"""comfy-kitchen's narrow codes that stand for int8. ComfyUI's other layouts are ``scaled.rows``."""

from dataclasses import replace

import torch

from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import FLOATS, Affine, Codes, Description, integers
from quantkeep.weights.encodings import Encoded, Encoding, whole_blocks
from quantkeep.weights.encodings.scaled import with_inputs
from quantkeep.weights.kernels.reference import evaluate


def grouped(encoded: Encoded) -> Description:
    """``round(code * scale) * row_scale + offset``, then rotated in the weight's dtype.

    A row of ``codes`` is a stream of each code's low four bits, or two of three ``bits``, and then
    a stream of the bits above. They index a ``codebook``, or count from ``-2 ** (bits - 1)``.
    ``scale`` has a value for each ``group_size`` codes, and so has ``offset``, which is optional
    and transposed. The ``rotation`` and ``input_scale`` are those of ``scaled.rows``.
    """
    (rows, columns), bits = encoded.shape, encoded.choice("bits", range(3, 7))
    size, low = encoded.count("group_size"), 2 if bits == 3 else 4
    groups, _ = whole_blocks([columns, columns], [size, 8])
    data = encoded.part("codes", (rows, columns * bits // 8), torch.int8, torch.uint8)
    scales = encoded.part("scale", (rows, groups), *FLOATS, torch.float8_e4m3fn)
    outer = encoded.part("row_scale", rows, *FLOATS)[:, None]
    offsets = encoded.part("offset", (groups, rows)).T if "offset" in encoded.parts else None
    table = integers(bits, bias=1 << (bits - 1))
    if "codebook" in encoded.parts:
        table = encoded.part("codebook", 1 << bits, *FLOATS).float()

    def read(start: int, stop: int) -> Affine:
        lows, highs = data[start:stop].tensor_split([columns * low // 8], 1)
        codes = bit_stream(lows, low, columns).indices()
        if bits > low:
            codes |= bit_stream(highs, bits - low, columns).indices() << low
        steps = evaluate(Affine(Codes(codes, table), (1, size), scales[start:stop], torch.float32))
        whole = steps.round_().clamp_(-127, 127).to(torch.int8)
        scale, offset = outer[start:stop], None if offsets is None else offsets[start:stop]
        return Affine(whole, (1, size), scale.expand(-1, groups), torch.float32, offset=offset)

    return with_inputs(encoded, replace(Description(rows, columns, read), through=encoded.dtype))


ENCODINGS: dict[str, Encoding] = {"comfy.grouped": grouped}
