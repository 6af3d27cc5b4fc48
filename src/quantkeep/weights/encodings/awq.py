"""AWQ. Its formula is GPTQ's, so rows are rearranged into GPTQ's streams and described as such."""

import torch

from quantkeep.weights.description import Description, on_device
from quantkeep.weights.encodings import Encoded, Encoding
from quantkeep.weights.encodings.gptq import all_fields_are, columns_of, describe, group_count

_SHIFTS = torch.tensor((0, 16, 4, 20, 8, 24, 12, 28), dtype=torch.int32, device="cpu")
"""Where each of eight neighbouring outputs lies in their word."""


def _streams(words: torch.Tensor) -> torch.Tensor:
    """Turn ``[K, n]`` words of eight outputs into ``[8 * n, K / 8]`` words of eight inputs."""
    count = words.shape[1]
    # This copies even where it adds nothing, so the swaps below leave the source alone.
    words = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % 8))
    # Eight inputs' words are a square of nibbles. Swapping its corners at three sizes transposes
    # it, many times faster than moving each nibble.
    squares = words.reshape(-1, 8 * count).T.contiguous().view(8, -1)
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.view(4 // size, 2, -1).unbind(1)
        swapped = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower.bitwise_xor_(swapped)
        upper.bitwise_xor_(swapped.bitwise_left_shift_(4 * size))
    return squares.view(2, 4, count, -1).permute(2, 1, 0, 3).reshape(8 * count, -1)


def gemm(encoded: Encoded) -> Description:
    """Unsigned 4-bit integers, in groups of ``group_size`` inputs.

    ``qweight``, ``int32``, has a row for each input. From the lowest, a word's nibbles hold the
    outputs 0, 2, 4, 6, 1, 3, 5 and 7. ``scales`` has a row for each group, and so has ``qzeros``,
    which is packed like the codes. AutoAWQ defines it, in ``awq/utils/packing_utils.py``.
    """
    rows, columns = encoded.shape
    if rows % 8:
        raise ValueError(f"{rows} outputs do not fill whole words")
    count = rows // 8
    cut = columns_of(encoded.part("qweight", (columns, count), torch.int32))
    points = encoded.part("qzeros", (group_count(encoded), count), torch.int32)
    shifts = on_device(_SHIFTS, points.device)[:, None]

    def words(start: int, stop: int) -> torch.Tensor:
        return _streams(cut(start // 8, -(-stop // 8)))[start % 8 :][: stop - start]

    def zeros(start: int, stop: int) -> torch.Tensor:
        fields = points[:, start // 8 : -(-stop // 8)].T.contiguous()[:, None] >> shifts
        return (fields.flatten(0, 1)[start % 8 :][: stop - start] & 15).to(torch.int16) - 8

    return describe(encoded, 4, words, None if all_fields_are(8, 4, points) else zeros)


ENCODINGS: dict[str, Encoding] = {"awq.gemm": gemm}
