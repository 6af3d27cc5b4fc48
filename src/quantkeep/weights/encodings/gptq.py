"""GPTQ. Parts have the names that they have in files, where outputs run along the columns.

A value is ``(code - zero) * scale``, computed in the dtype of the scales. Codes and zero points are
described less ``2 ** (bits - 1)``, and zero points are left out where that makes them all 0.
"""

import math
import threading
from collections.abc import Callable
from functools import cache, partial

import torch

from quantkeep.formats.gptq import ALL_WIDTHS, VERSIONS
from quantkeep.weights.bits import bit_stream
from quantkeep.weights.description import FLOATS, Affine, Codes, Description, integers, on_device
from quantkeep.weights.encodings import Encoded, Encoding

_BAND_BYTES = 4 << 20

Rows = Callable[[int, int], torch.Tensor]


def columns_of(part: torch.Tensor) -> Rows:
    """Read runs of a matrix's columns, in order for the most part.

    A few columns touch every page of the matrix, and streaming drops those pages after each piece.
    So a wide band of columns is copied at once, and the next runs are cut from it.
    """
    width = _BAND_BYTES // (part.shape[0] * part.itemsize)
    first, band, lock = 0, part[:, :0], threading.Lock()

    def read(start: int, stop: int) -> torch.Tensor:
        nonlocal first, band
        if start == 0:  # This may be the only run that is wanted.
            return part[:, :stop]
        with lock:
            if start < first or stop > first + band.shape[1]:
                first, band = start, part[:, :0]
                band = part[:, start : max(stop, start + width)].clone()
            return band[:, start - first : stop - first]

    return read


def describe(
    encoded: Encoded,
    bits: int,
    words: Rows,
    zeros: Rows | None,
    group_index: torch.Tensor | None = None,
) -> Description:
    """``words`` gives some rows as bit streams, and ``zeros`` their zero points."""
    (rows, columns), size = encoded.shape, encoded.attributes["group_size"]
    scales = encoded.part("scales", (group_count(encoded), rows), *FLOATS)

    def read(start: int, stop: int, skim: bool = False) -> Affine:
        if skim:
            data = torch.empty(stop - start, columns, dtype=torch.uint8, device="meta")
            codes = Codes(data, integers(bits, bias=1 << (bits - 1)))
        else:
            codes = bit_stream(words(start, stop), bits, columns)
        scale, zero = scales[:, start:stop].T.contiguous(), zeros(start, stop) if zeros else None
        return Affine(codes, (1, size), scale, scales.dtype, zero, group_index=group_index)

    # Zero points must fill their words. Those that belie the config are for ``_zeros`` to judge.
    joins = rows * bits % 32 == 0 and not (zeros and encoded.attributes.get("symmetric"))
    return Description(rows, columns, read, skim=partial(read, skim=True), joins=joins)


def group_count(encoded: Encoded) -> int:
    return -(-encoded.shape[1] // encoded.count("group_size"))


def _filled(value: int, bits: int, like: torch.Tensor) -> torch.Tensor:
    """The fewest words that hold a whole number of fields, all of this value."""
    return on_device(_repeated(value, bits, like.itemsize), like.device).view(like.dtype)


@cache
def _repeated(value: int, bits: int, word: int) -> torch.Tensor:
    size = word * (bits // math.gcd(bits, 8))
    stream = sum(value << shift for shift in range(0, 8 * size, bits))
    return torch.tensor(list(stream.to_bytes(size, "little")), dtype=torch.uint8, device="cpu")


def all_fields_are(value: int, bits: int, words: torch.Tensor) -> bool:
    pattern = _filled(value, bits, words)
    if words.shape[1] % len(pattern):
        return False
    runs = words.reshape(-1, len(pattern))
    return torch.equal(runs[0], pattern) and torch.equal(runs, pattern.expand_as(runs))


def _zeros(encoded: Encoded, bits: int, words: torch.Tensor) -> Rows | None:
    version, middle = encoded.choice("version", VERSIONS.values()), 1 << (bits - 1)
    stored, other = (middle - 1, middle) if version == 1 else (middle, middle - 1)
    if all_fields_are(stored, bits, words):
        return None
    if encoded.attributes.get("symmetric") and all_fields_are(other, bits, words):
        raise ValueError(
            f"the config says symmetric GPTQ v{version}, but qzeros holds the zero points of "
            f"v{3 - version}; set checkpoint_format to {'gptq_v2' if version == 1 else 'gptq'}"
        )
    ones, word = _filled(1, bits, words), 8 * words.itemsize

    def read(start: int, stop: int) -> torch.Tensor:
        # Every run of ``bits`` words holds as many whole fields as a word has bits.
        first = start // word
        runs = words[:, first * bits : -(-stop // word) * bits]
        if version == 1 and not 8 % bits:
            runs = runs + ones
        zeros = bit_stream(runs, bits, stop - first * word).indices()[:, start % word :]
        if version == 1 and 8 % bits:
            zeros = (zeros + 1) & (2 * middle - 1)
        return zeros.T.contiguous().to(torch.int16) - middle

    return read


def _group_index(encoded: Encoded) -> torch.Tensor | None:
    if "g_idx" not in encoded.parts:
        return None
    columns, groups = encoded.shape[1], group_count(encoded)
    index = encoded.part("g_idx", (columns,)).long()
    in_order = torch.arange(columns, device=index.device) // encoded.attributes["group_size"]
    if torch.equal(index, in_order):
        return None
    if not torch.equal(index.unique(), torch.arange(groups, device=index.device)):
        raise ValueError(f"g_idx does not name exactly the groups 0 to {groups - 1}")
    return index


def packed(encoded: Encoded) -> Description:
    """Unsigned integers of 2 to 8 ``bits``, in groups of ``group_size`` inputs.

    Each column of ``qweight`` is one output's codes, as a stream that starts at the lowest bit and
    runs across words. ``scales`` has a row for each group, and so has ``qzeros``, where each row
    is such a stream. ``g_idx``, which is optional, gives the group of each input.

    ``version`` 1 stores each zero point less one. At 2, 4 and 8 bits, the ones are taken from a
    whole word at once, so a 0 borrows from the next field. At other widths it wraps by itself.
    """
    (rows, columns), bits = encoded.shape, encoded.choice("bits", ALL_WIDTHS)
    kind = encoded.part("qweight", None, torch.int32, torch.int16, torch.int8).dtype
    word = 8 * kind.itemsize
    codes = encoded.part("qweight", (-(-columns * bits // word), rows))
    zeros = encoded.part("qzeros", (group_count(encoded), -(-rows * bits // word)), kind)
    cut = columns_of(codes)
    return describe(
        encoded,
        bits,
        # torch transposes in tiles only from a contiguous matrix.
        lambda start, stop: cut(start, stop).contiguous().T,
        _zeros(encoded, bits, zeros),
        _group_index(encoded),
    )


ENCODINGS: dict[str, Encoding] = {"gptq.packed": packed}
