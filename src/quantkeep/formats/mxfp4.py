"""gpt-oss: experts in MXFP4, as ``[experts, outputs, inputs / 32, 16]`` bytes with their scales."""

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.store import Found, Store
from quantkeep.formats.traits import float_dtype

METHODS: tuple[str, ...] = ("mxfp4",)

_TRANSPOSED = {"_": True, ".": False}
"""By what precedes ``blocks``: transformers' experts are inputs by outputs, and OpenAI's not."""


def read(store: Store) -> Found:
    stems = [
        key[: -len("blocks")]
        for key in store.checkpoint.homes
        if key.endswith(("_blocks", ".blocks", "_scales", ".scales")) and _is_part(store, key)
    ]
    if not stems:
        return Found()
    dtype = float_dtype(store, "bfloat16")
    return Found({stem[:-1]: _layer(store, stem, dtype) for stem in dict.fromkeys(stems)})


def _is_part(store: Store, key: str) -> bool:
    entry = store.entry(key)
    if store.method in METHODS:
        return entry.dtype == "U8" or key.endswith(("proj_blocks", "proj_scales"))
    if key.endswith("scales"):
        return entry.dtype == "U8" and key.endswith(("proj_scales", "_weight.scales"))
    return entry.dtype == "U8" and len(entry.shape) == 4 and entry.shape[-1] == 16


def _layer(store: Store, stem: str, dtype: str) -> LayerRecord:
    blocks, scales = f"{stem}blocks", f"{stem}scales"
    stored = store.entry(blocks, None, "U8").shape
    if len(stored) < 3 or stored[-1] != 16 or 0 in stored:
        raise store.error(blocks, f"has shape {list(stored)}, which is not blocks of 16 bytes")
    if stem[:-1] in store:
        raise store.error(blocks, f"holds the codes of {stem[:-1]!r}, which is stored as well")
    *stack, outputs, groups, _ = stored
    match store.config:
        case {
            "model_type": "gpt_oss",
            "num_local_experts": int(experts),
            "hidden_size": int(hidden),
            "intermediate_size": int(inner),
        } if stem.endswith("_proj_"):
            sides = (hidden, inner) if stem.endswith("down_proj_") else (2 * inner, hidden)
            store.entry(blocks, (experts, sides[0], sides[1] // 32, 16))
    store.entry(scales, stored[:-1], "U8", "F8_E8M0")
    transposed = _TRANSPOSED[stem[-1]]
    shape = (*stack, groups * 32, outputs) if transposed else (*stack, outputs, groups * 32)
    parts = {"blocks": blocks, "scales": scales}
    return LayerRecord("mxfp4", dtype, shape, parts, "mxfp4.blocks", {"transposed": transposed})
