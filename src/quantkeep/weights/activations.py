"""How a layer quantizes its input, in one form for all libraries: that of compressed-tensors."""

import math
from typing import Any, NamedTuple

from quantkeep.formats.activation import Activation, InputKind, recorded_input
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.weight import Weight, blame


class Input(NamedTuple):
    args: dict[str, Any]
    values: dict[str, float]
    """The calibrated numbers, by the names of their tensors."""
    role: str = ""
    """The part that the scale came from."""


def activation_of(weight: Weight) -> InputKind:
    with blame(weight):
        return recorded_input(weight.base.attributes) if isinstance(weight.base, Encoded) else None


def input_of(weight: Weight) -> Input | None:
    """Return ``None`` for an input that is left as it is, or that this form cannot express."""
    found = activation_of(weight)
    if not isinstance(found, Activation) or not isinstance(weight.base, Encoded):
        return None
    args = {key: getattr(found, key) for key in ("type", "symmetric", "dynamic", "strategy")}
    args |= {"num_bits": found.bits, "group_size": found.group_size}
    with blame(weight):
        held = weight.base.parts
        value = {k.removeprefix("activation_"): held[k].item() for k in held if "activation_" in k}
        role = next((f"activation_{name}" for name in value if name != "zero_point"), "")
        if found.exponents:
            return Input(args | {"scale_dtype": "torch.uint8"}, {})
        if found.dynamic and value:
            # NVFP4. Its global scale maps the largest input to the largest E4M3 times E2M1.
            if (divisor := value.get("divisor")) is None:
                outer = value["scale"] if "scale" in value else value["amax"] / 448 / 6
                divisor = 1 / outer if outer and math.isfinite(outer) else math.nan
            args |= {"strategy": "tensor_group", "dynamic": "local"}
            args |= {"scale_dtype": "torch.float8_e4m3fn"}
            return Input(args, {"input_global_scale": divisor}, role)
        if found.dynamic:
            return Input(args, {})
        kind = (found.type, found.bits)
        largest = {("float", 8): 448, ("float", 4): 6}.get(kind, 2 ** (found.bits - 1) - 1)
        values = {"input_scale": value["scale"] if "scale" in value else value["amax"] / largest}
        if not found.symmetric:
            values["input_zero_point"] = value["zero_point"]
        return Input(args, values, role)
