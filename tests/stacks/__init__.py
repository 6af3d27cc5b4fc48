"""Older stacks of the libraries, which ``make stacks`` runs. Each has its pins in a file here."""

import re
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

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
    more: tuple[str, ...] = ()
    """Further tests, besides ``test_files.py`` and the stack's own folder ``in_NAME``."""


STACKS = {
    "recent": Stack(),
    "middle": Stack(("python=3.12", "pytorch=2.10.0=cpu_generic*")),
    "old": Stack(
        ("python=3.10", "pytorch=2.7.1=cpu_generic*"),
        in_window=False,
        more=(
            "tests/cli/test_plot.py",
            "tests/container/test_object_store.py::test_each_save_replaces_the_last",
            "tests/container/test_object_store.py::test_one_large_file",
            "tests/container/test_object_store.py::test_an_interrupted_save_leaves_the_old_checkpoint",
        ),
    ),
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
    """By each package's canonical name."""
    text = "\n".join([*STACKS[name].conda, (HERE / f"{name}.txt").read_text()])
    found = re.findall(r"(?m)^(?:py(?=torch))?([\w.-]+)==?([\w.]+)", text)
    return {canonicalize_name(package): version for package, version in found}
