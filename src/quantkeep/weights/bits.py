"""Rows of small codes laid end to end, from the lowest bit and across bytes."""

import torch
from torch.nn.functional import pad

from quantkeep.weights.description import Codes, integers


def bit_stream(words: torch.Tensor, bits: int, count: int) -> Codes:
    """Read the first codes of each row of words or bytes, each less ``2 ** (bits - 1)``."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    table = integers(bits, bias=1 << (bits - 1))
    if bits == 8:
        return Codes(data[:, :count], table)
    if bits == 4 and count % 2 == 0:
        return Codes(data[:, : count // 2], table, pairs="low")
    # Every run of ``bits`` bytes holds eight whole codes.
    runs = pad(data, (0, -data.shape[1] % bits)).view(len(data), -1, bits)
    fields = []
    for position in range(0, 8 * bits, bits):
        byte, shift = divmod(position, 8)
        field = runs[..., byte] >> shift
        fields.append(field | (runs[..., byte + 1] << (8 - shift)) if shift + bits > 8 else field)
    return Codes(torch.stack(fields, -1).flatten(1)[:, :count], table)


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack each row of ``uint8`` codes into the fewest bytes."""
    if bits == 8:
        return codes
    if bits == 4:
        # As a 16-bit number, a pair needs one shift, and no strided access.
        pairs = (pad(codes, (0, 1)) if codes.shape[1] % 2 else codes).reshape(-1).view(torch.int16)
        return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8).view(len(codes), -1)
    fields = pad(codes, (0, -codes.shape[1] % 8)).reshape(len(codes), -1, 8)
    runs = fields.new_zeros(*fields.shape[:2], bits)
    for at in range(8):
        byte, shift = divmod(at * bits, 8)
        runs[..., byte] |= fields[..., at] << shift
        if shift + bits > 8:
            runs[..., byte + 1] |= fields[..., at] >> (8 - shift)
    return runs.flatten(1)[:, : -(-codes.shape[1] * bits // 8)]
