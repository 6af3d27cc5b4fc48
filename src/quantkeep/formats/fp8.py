"""FP8 with a scale for each block, row or tensor: DeepSeek, Qwen, Mistral, AutoFP8 and FBGEMM."""

import math
from typing import Any

from quantkeep.container.manifest import LayerRecord
from quantkeep.errors import CorruptCheckpointError, UnsupportedError
from quantkeep.formats.store import Found, Store
from quantkeep.formats.traits import FLOAT8, FLOATS, float_dtype

METHODS: tuple[str, ...] = ("fp8", "fbgemm-fp8", "mxfp8")

SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")

# What follows the weight's key, and what follows its module's. Despite its name, scale_inv
# multiplies.
_SCALES = ("_scale_inv", "_scale"), ("scale", "qscale_weight")
_INPUT_SCALES = ("_activation_scale",), ("activation_scale", "input_scale", "qscale_act")
_CACHE_SCALES = ("kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale", "output_scale")
_DEFAULT_BLOCKS = {"fp8": [128, 128], "mxfp8": [1, 32]}


def read(store: Store) -> Found:
    keys = store.checkpoint.homes
    # Other formats have a weight_scale too, so without a config only this name tells.
    if store.method not in METHODS and not any(key.endswith("_scale_inv") for key in keys):
        return Found()
    found, dtype, scheme = Found(), float_dtype(store, "bfloat16"), _activation_scheme(store)
    for key in keys:
        code, scale = store.entry(key).dtype, _companion(store, key, _SCALES)
        if code in FLOAT8 and scale:
            layer = _fp8(store, key, scale, dtype)
        elif code in ("I8", "U8", "F4") and scale:
            layer = _fp4(store, key, scale, dtype)
        elif code in FLOAT8 and len(store.entry(key).shape) > 1:
            raise store.error(key, "holds FP8 codes, but its scale is missing")
        else:
            continue
        found.layers[key] = layer
        _describe_input(store, key, layer, scheme, found)

    parts = {part for layer in found.layers.values() for part in layer.parts.values()}
    for key in keys:
        module, _, name = key.rpartition(".")
        if key in parts:
            continue
        if key.endswith(("_scale_inv", ".qscale_weight")):
            raise store.error(key, "is a scale that no FP8 weight uses")
        if name in _CACHE_SCALES:
            found.used.add(key)
            found.calibrated.append(module)
        elif name == "input_scale_ub":  # FBGEMM's copy of a setting in the config.
            found.used.add(key)
    found.calibrated[:] = dict.fromkeys(found.calibrated)
    return found


def float8_input(strategy: str, *, dynamic: bool) -> dict[str, Any]:
    return {"type": "float", "bits": 8, "symmetric": True, "dynamic": dynamic, "strategy": strategy}


def _companion(store: Store, key: str, names: tuple[tuple[str, ...], ...]) -> str | None:
    candidates = [key + suffix for suffix in names[0]]
    if f".{key}".endswith(".weight"):
        candidates += [key.removesuffix("weight") + name for name in names[1]]
    return next((candidate for candidate in candidates if candidate in store), None)


def _fp8(store: Store, key: str, scale: str, dtype: str) -> LayerRecord:
    entry = store.entry(key)
    if len(entry.shape) < 2 or 0 in entry.shape:
        raise store.error(key, f"has a scale, but the shape {list(entry.shape)} is no matrix")
    label, block = _block(store, key, scale)
    parts, attributes = {"weight": key, "scale": scale}, {"block": block} if block else {}
    scheme = f"fp8 {FLOAT8[entry.dtype]} {label}"
    return LayerRecord(scheme, dtype, entry.shape, parts, "fp8.scaled", attributes)


def _block(store: Store, key: str, scale: str) -> tuple[str, list[int] | None]:
    """Return a label, and the rows and columns that share a scale unless all of them do."""
    *stack, rows, columns = store.entry(key).shape
    shape = store.entry(scale, None, *SCALE_DTYPES).shape
    block = store.quantization.get("weight_block_size")
    if block is None:
        # These need no block size: each is a whole tensor, matrix, row or column.
        if math.prod(shape) == 1:
            return "tensor", None
        if shape in ((*stack,), (*stack, 1, 1)):
            return "tensor", [rows, columns]
        if shape == (*stack, 2, 1) and key.endswith("gate_up_proj") and rows % 2 == 0:
            return "tensor", [rows // 2, columns]
        if shape in ((*stack, rows), (*stack, rows, 1)):
            return "channel", [1, columns]
        if shape == (*stack, 1, columns) and store.method == "fbgemm-fp8":
            return "channel", [rows, 1]  # Llama 4's experts are inputs by outputs.
        if "weight_block_size" not in store.quantization:
            block = _DEFAULT_BLOCKS.get(store.method or "")
    match block:
        case [int(tall), int(wide)] if type(tall) is type(wide) is int and min(tall, wide) > 0:
            grid = (*stack, -(-rows // tall), -(-columns // wide))
            if math.prod(grid) > 1 or math.prod(shape) > 1:
                store.entry(scale, grid)
            return f"{tall}x{wide}", [tall, wide]
        case None:
            raise store.error(
                scale,
                f"has shape {list(shape)}, which takes a block size, and a shape cannot tell that. "
                "Give quantization_config.weight_block_size in a config.json beside the weights",
            )
    raise CorruptCheckpointError(
        f"{store.checkpoint.path}: weight_block_size is {block!r}, not two positive integers. "
        "Correct config.json."
    )


def _fp4(store: Store, key: str, scale: str, dtype: str) -> LayerRecord:
    """DeepSeek-V4 keeps its experts in MXFP4."""
    entry = store.entry(key)
    named = store.quantization.get("expert_dtype", store.config.get("expert_dtype"))
    if str(named).lower() != "fp4" or len(entry.shape) < 2 or 0 in entry.shape:
        raise store.error(
            key, f"has dtype {entry.dtype}, which is neither FP8 nor the config's expert_dtype"
        )
    shape = (*entry.shape[:-1], entry.shape[-1] * (1 if entry.dtype == "F4" else 2))
    store.entry(scale, (*shape[:-1], shape[-1] // 32), *SCALE_DTYPES)
    return LayerRecord("mxfp4", dtype, shape, {"blocks": key, "scales": scale}, "mxfp4.blocks")


def _activation_scheme(store: Store) -> str | None:
    if store.method not in METHODS:
        return None
    scheme = str(store.quantization.get("activation_scheme") or "dynamic").lower()
    if scheme not in ("dynamic", "static"):
        raise UnsupportedError(
            f"{store.checkpoint.path} has the activation_scheme {scheme!r}. "
            "The known ones are dynamic and static."
        )
    return scheme


def _describe_input(
    store: Store, key: str, layer: LayerRecord, scheme: str | None, found: Found
) -> None:
    if scale := _companion(store, key, _INPUT_SCALES):
        layer.parts["activation_scale"] = scale
        found.calibrated.append(key.rpartition(".")[0])
        single = math.prod(store.entry(scale, None, *FLOATS).shape) == 1
        if single and f"{key.removesuffix('weight')}output_scale" not in store:
            layer.attributes["activation"] = float8_input("tensor", dynamic=False)
    elif scheme == "static":
        raise store.error(key, "has no activation scale, though activation_scheme is static")
    elif scheme == "dynamic":
        width = layer.attributes.get("block", [0, 0])[1]
        grouped = width and not layer.scheme.endswith(("tensor", "channel"))
        activation = float8_input("group" if grouped else "token", dynamic=True)
        layer.attributes["activation"] = activation | ({"group_size": width} if grouped else {})
