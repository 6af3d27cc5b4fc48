"""gpt-oss: experts in MXFP4, as ``[experts, outputs, inputs / 32, 16]`` bytes with their scales."""

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.checks import float_dtype
from quantkeep.formats.protocol import Found, StoredFiles

METHODS: tuple[str, ...] = ("mxfp4",)

_TRANSPOSED = {"_": True, ".": False}
"""By what precedes ``blocks``: transformers' experts are inputs by outputs, and OpenAI's not."""


def read(files: StoredFiles) -> Found:
    stems = [
        key[: -len("blocks")]
        for key in files.checkpoint.homes
        if key.endswith(("_blocks", ".blocks", "_scales", ".scales")) and _is_part(files, key)
    ]
    if not stems:
        return Found()
    dtype = float_dtype(files, "bfloat16")
    return Found({stem[:-1]: _layer(files, stem, dtype) for stem in dict.fromkeys(stems)})


def _is_part(files: StoredFiles, key: str) -> bool:
    entry = files.entry(key)
    if files.method in METHODS:
        return entry.dtype == "U8" or key.endswith(("proj_blocks", "proj_scales"))
    if key.endswith("scales"):
        return entry.dtype == "U8" and key.endswith(("proj_scales", "_weight.scales"))
    return entry.dtype == "U8" and len(entry.shape) == 4 and entry.shape[-1] == 16


def _layer(files: StoredFiles, stem: str, dtype: str) -> LayerRecord:
    blocks, scales = f"{stem}blocks", f"{stem}scales"
    stored = files.entry(blocks, None, "U8").shape
    if len(stored) < 3 or stored[-1] != 16 or 0 in stored:
        raise files.error(blocks, f"has shape {list(stored)}, which is not blocks of 16 bytes")
    if stem[:-1] in files:
        raise files.error(blocks, f"holds the codes of {stem[:-1]!r}, which is stored as well")
    *stack, outputs, groups, _ = stored
    match files.config:
        case {
            "model_type": "gpt_oss",
            "num_local_experts": int(experts),
            "hidden_size": int(hidden),
            "intermediate_size": int(inner),
        } if stem.endswith("_proj_"):
            sides = (hidden, inner) if stem.endswith("down_proj_") else (2 * inner, hidden)
            files.entry(blocks, (experts, sides[0], sides[1] // 32, 16))
    files.entry(scales, stored[:-1], "U8", "F8_E8M0")
    transposed = _TRANSPOSED[stem[-1]]
    shape = (*stack, groups * 32, outputs) if transposed else (*stack, outputs, groups * 32)
    parts = {"blocks": blocks, "scales": scales}
    return LayerRecord("mxfp4", dtype, shape, parts, "mxfp4.blocks", {"transposed": transposed})
