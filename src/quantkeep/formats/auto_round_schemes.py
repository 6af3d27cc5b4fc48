"""What the settings of a layer mean, under the names that auto-round's schemes have for them."""

import re
from collections.abc import Mapping
from typing import Any

from quantkeep.formats.activation import OTHER, Activation, InputKind, in_groups

_KINDS = {
    "int": r"int\d*(_a?sym)?",
    "fp8": r"(block_)?fp8?(_sym|_e4m3)?",
    "mxfp": r"mx_fp(4|8|4e2m1|8e4m3)?(_rceil)?",
    "nvfp4": r"nv_fp4?(_with_static_gs)?",
}
_STRATEGIES = {0: "tensor", -1: "token"}


def kind_of(data_type: Any, bits: int) -> str | None:
    """Name the grid. A data type is spelled as the user did, or as the function that was chosen."""
    name = re.sub(r"^(opt_)?rtn_", "", str(data_type))
    kind = next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name)), None)
    return (
        kind if bits in {"fp8": [8], "mxfp": [4, 8], "nvfp4": [4]}.get(kind or "", [bits]) else None
    )


def inputs_of(settings: Mapping[str, Any], calibrated: bool) -> InputKind:
    """``calibrated`` says whether the layer has the one number that a static scale takes."""
    bits, size = settings["act_bits"], settings["act_group_size"]
    kind, dynamic = kind_of(settings["act_data_type"], bits), settings["act_dynamic"]
    if kind == "mxfp":
        return in_groups(bits, size, exponents=True)
    if kind == "nvfp4":
        return in_groups(bits, size) if calibrated else OTHER
    if kind is None or dynamic == calibrated or not (dynamic or settings["act_sym"]):
        return OTHER
    strategy = _STRATEGIES.get(size, "group") if dynamic else "tensor"
    symmetric, group = kind == "fp8" or settings["act_sym"], size if strategy == "group" else None
    return Activation(
        "int" if kind == "int" else "float", bits, symmetric, dynamic, strategy, group
    )
