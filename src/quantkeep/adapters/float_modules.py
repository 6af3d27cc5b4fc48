"""The float modules that ``strip`` returns. Their weights are put in afterwards."""

from typing import Any

import torch
from torch import nn

from quantkeep.adapters.protocol import present

LINEAR = ("in_features", "out_features")
EMBEDDING = tuple(nn.Embedding.__constants__)


def float_module(cls: type[nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Construct a module without memory or random numbers for its weights."""
    with torch.device("meta"):
        return cls(*args, **kwargs)


def linear_or_embedding(module: Any) -> nn.Module:
    if "num_embeddings" in vars(module):
        return float_module(nn.Embedding, **present(module, EMBEDDING))
    return float_module(nn.Linear, module.in_features, module.out_features, module.bias is not None)
