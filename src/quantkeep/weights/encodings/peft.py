"""PEFT's LoRA and DoRA, merged into a float weight with the roundings of PEFT's own ``merge``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from quantkeep.weights.encodings import Encoded, Update

_CONVOLUTIONS: dict[int, Callable[..., torch.Tensor]] = {
    3: torch.conv1d,
    4: torch.conv2d,
    5: torch.conv3d,
}


def lora(encoded: Encoded, base: torch.Tensor, first: int) -> torch.Tensor:
    """Add ``b @ a * scaling`` for each adapter in turn.

    The parts of adapter ``i`` are ``a{i}``, ``[rank, in, *kernel]``, and ``b{i}``,
    ``[out, rank, *ones]``. For a stack of experts they are ``[experts * rank, in]`` and
    ``[out, rank * experts]``. DoRA adds ``magnitude{i}``, ``[out]``: each output of the sum is
    multiplied by it, and divided by its norm in the base plus this adapter alone.

    Attributes:
        scalings: One number for each adapter.
        transposed: The weight is ``[in, out]``.
        experts: How many matrices the weight stacks.
        widen: On a CPU, 16-bit factors are multiplied and scaled in float32, and rounded once.
        round_delta: Without DoRA, the product is cast to the weight's dtype before it is added.
        whole: Always true, since a product's rounding depends on how many rows it has.
    """
    attributes, weight = encoded.attributes, base
    for index, scaling in enumerate(attributes["scalings"]):
        a, b = (encoded.parts[f"{role}{index}"].to(base.device) for role in "ab")
        delta = _delta(a, b, scaling, attributes)
        if first or delta.numel() != base.numel() or delta.shape != base.shape[-delta.ndim :]:
            raise ValueError(f"an adapter has the shape {list(delta.shape)}")
        if (magnitude := encoded.parts.get(f"magnitude{index}")) is not None:
            factor = _dora_factor(base + delta, magnitude.to(base.device), attributes["transposed"])
            weight = factor * (weight + delta)
        else:
            weight = weight + (delta.to(base.dtype) if attributes["round_delta"] else delta)
        weight = weight.to(base.dtype)
    return weight


def _delta(
    a: torch.Tensor, b: torch.Tensor, scaling: float, attributes: Mapping[str, Any]
) -> torch.Tensor:
    if (experts := attributes["experts"]) != 1:
        equation = "ore,eri->eio" if attributes["transposed"] else "ore,eri->eoi"
        factors = b.unflatten(1, (-1, experts)), a.unflatten(0, (experts, -1))
        return torch.einsum(equation, *factors).mul_(scaling)
    dtype = b.dtype
    if attributes["widen"] and b.is_cpu and b.itemsize == 2:
        a, b = a.float(), b.float()
    if a.ndim == 2:
        delta = (b @ a).T if attributes["transposed"] else b @ a
    elif a.shape[2:] == (1, 1):
        delta = (b.flatten(1) @ a.flatten(1))[:, :, None, None]
    else:
        # A matrix product would be the same sum, but not in the same order.
        delta = _CONVOLUTIONS[a.ndim](a.transpose(0, 1), b).transpose(0, 1)
    return delta.mul_(scaling).to(dtype)


def _dora_factor(adapted: torch.Tensor, magnitude: torch.Tensor, transposed: bool) -> torch.Tensor:
    by_output = adapted.T if transposed else adapted
    norm = torch.linalg.vector_norm(by_output, dim=tuple(range(1, adapted.ndim)), keepdim=True)
    factor: torch.Tensor = magnitude.reshape(norm.shape) / norm
    return factor.T if transposed else factor


def lora_bias(encoded: Encoded, bias: torch.Tensor, first: int) -> torch.Tensor:
    """Add the part ``bias`` times the attribute ``scaling`` to a bias, which comes ``whole``."""
    extra = encoded.parts["bias"].to(bias.device)
    if first or extra.shape != bias.shape:
        raise ValueError(f"an adapter's bias has the shape {list(extra.shape)}")
    return bias + extra * float(encoded.attributes["scaling"])


ENCODINGS: dict[str, Update] = {"peft.lora": lora, "peft.lora_bias": lora_bias}
