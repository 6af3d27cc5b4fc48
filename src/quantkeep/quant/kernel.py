"""Decoding rows into a buffer."""

import torch

from quantkeep.quant.description import Affine
from quantkeep.quant.evaluate import evaluate


def decode_into(affine: Affine, out: torch.Tensor) -> None:
    out.copy_(evaluate(affine))
