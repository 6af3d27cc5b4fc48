"""The pruned weights of compressed-tensors before 0.15: the values that are left, and a mask."""

from collections.abc import Mapping
from typing import Any

from quantkeep.formats.checks import unsupported
from quantkeep.formats.compressed_tensors_config import word
from quantkeep.formats.protocol import StoredFiles

NAMES = ("compressed", "bitmask", "shape", "row_offsets")
"""What a module has in the place of its ``weight``. The offsets follow from the mask."""


def is_sparse(config: Mapping[str, Any]) -> bool:
    return word((config.get("sparsity_config") or {}).get("format", "dense")) != "dense"


def sparse_weight(files: StoredFiles, module: str) -> tuple[tuple[int, ...], dict[str, str]]:
    """Return the weight's shape and its parts."""
    prefix = f"{module}." if module else ""
    values, mask, sizes = (prefix + name for name in NAMES[:3])
    if f"{prefix}weight" in files:
        raise files.error(values, "stands beside a weight that is not sparse")
    files.entry(sizes, None, "I64", "I32")
    if len(shape := files.numbers(sizes)) != 2:
        raise unsupported(files, sizes, f"holds {shape}, and only matrices are read as sparse")
    if min(shape) < 1:
        raise files.error(sizes, f"holds {shape}, which is not the shape of a weight")
    files.entry(mask, (shape[0], -(-shape[1] // 8)), "U8")
    files.entry(values)
    return (shape[0], shape[1]), {"compressed": values, "bitmask": mask}
