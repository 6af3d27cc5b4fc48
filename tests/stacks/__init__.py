"""Older stacks of the libraries, which ``make stacks`` runs. Each has its pins in a file here."""

from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Stack(NamedTuple):
    conda: tuple[str, ...] = ()
    """Its Python and its torch. Without them it lies over the pinned environment."""
    in_window: bool = True
    """Outside the window, a state may also be refused by a ``LibraryError``."""
    own_tool: bool = False
    """Whether its pins are a tool that brings the rest, and quantkeep is installed beside that."""
    cases: str | None = None
    """The states to run, if not all."""


STACKS = {
    "recent": Stack(),
    "middle": Stack(("python=3.12", "pytorch=2.10.0=cpu_generic*")),
    "old": Stack(("python=3.10", "pytorch=2.7.1=cpu_generic*"), in_window=False),
    "llmcompressor": Stack(own_tool=True, cases="compressed_tensors,pretrained"),
}

QUICK = (
    "torchao_tensors-int8_dynamic,torchao_tensors-int8_per_tensor,torchao_tensors-affine_uint3,"
    "torchao_qat-base_config_float8,modelopt-fp8_kv_cache,modelopt-int8_convnet,"
    "compressed_tensors-w8a8_frozen,bitsandbytes-nf4_gpt2,peft-dora_injected_convnet,peft-t5,"
    "pretrained-torchao_by_name,pretrained-quanto_int8,pretrained-diffusers_torchao"
)
"""What CI runs in the recent stack: each adapter whose library differs, where it differs."""


def pins(name):
    lines = (HERE / f"{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))
