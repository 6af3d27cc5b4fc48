"""compressed-tensors, as llm-compressor writes it and vLLM serves it.

A module's tensors tell its packing, and its config group tells the bits and the blocks. The
``format`` and the status are not relied on for that, since old files often have them wrong.
"""

from typing import Any

from quantkeep.container.manifest import LayerRecord, join
from quantkeep.errors import CorruptCheckpointError
from quantkeep.formats import sparse
from quantkeep.formats.checks import ANY_FLOAT, require_grid
from quantkeep.formats.compressed_tensors_config import Args, Group, Groups, activation, word
from quantkeep.formats.protocol import Found, StoredFiles

METHODS = ("compressed-tensors", "sparseml")
CODE_KEYS = "weight_packed|bitmask"
SCALE_KEYS = r"weight_scale\w*|weight_global_scale|weight_zero_point|weight_g_idx"

_FLOAT8 = ("F8_E4M3", "F8_E5M2")
_INTEGERS = ("I8", "I16", "I32")
_NUMBERS = ("U8", *_INTEGERS, *_FLOAT8, *ANY_FLOAT)
_SIDES = ("input", "output", "q", "k", "v")
_QPARAMS = ("scale", "global_scale", "zero_point")
_NAMES = {f"{side}_{name}" for side in ("weight", *_SIDES) for name in _QPARAMS}
_NAMES |= {"weight_packed", "weight_shape", "weight_g_idx"}

_Keys = dict[str, str]
"""A module's stored keys, by their names in the module."""


def read(files: StoredFiles) -> Found:
    # Early versions nested one config in another.
    config = files.quantization | (files.quantization.get("quantization_config") or {})
    is_named = config.keys() & {"config_groups", "sparsity_config"} and "quant_algo" not in config
    if files.method not in METHODS and not is_named:
        return Found()
    groups, found = Groups(config, files.checkpoint.path), Found()
    status = word(config.get("quantization_status"))
    cached = bool(config.get("kv_cache_scheme")) or any(not g.weights for g in groups.all)
    for module, keys in _modules(files, sparse.is_sparse(config)).items():
        group = None
        if is_sparse := not keys.keys().isdisjoint(sparse.NAMES[:2]):
            found.used.update(keys[name] for name in sparse.NAMES if name in keys)
        if "weight_scale" in keys or "weight_packed" in keys:
            key = join(module, "weight")
            group, found.layers[key] = _first_fit(files, module, keys, groups, status)
            found.used.update(k for name, k in keys.items() if name.startswith("weight"))
            if files.is_conv1d(key):
                found.turned.append(key)
        else:
            if is_sparse:
                found.layers[join(module, "weight")] = _pruned(files, module)
            if any(name.startswith(("input", "output")) for name in keys):
                group = next((g for g in groups.candidates(module) if not g.weights), None)
        if _take_activations(files, keys, group, cached, found.used):
            found.calibrated.append(module)
    return found


def _pruned(files: StoredFiles, module: str) -> LayerRecord:
    shape, parts = sparse.sparse_weight(files, module)
    if files.entry(parts["compressed"]).dtype not in ANY_FLOAT:
        raise files.error(parts["compressed"], "holds codes, but its weight_scale is missing")
    dtype = files.dtype_of(parts["compressed"])
    return LayerRecord(f"sparse {dtype}", dtype, shape, parts, "compressed_tensors.dense")


def _modules(files: StoredFiles, is_sparse: bool) -> dict[str, _Keys]:
    modules: dict[str, _Keys] = {}
    for key in files.checkpoint.homes:
        module, _, name = key.rpartition(".")
        if name in _NAMES or (is_sparse and name in sparse.NAMES):
            modules.setdefault(module, {})[name] = key
    return modules


def _take_activations(
    files: StoredFiles, keys: _Keys, group: Group | None, cached: bool, used: set[str]
) -> bool:
    """Account for a module's activation scales, and tell whether any is in use."""
    calibrated = False
    for name, key in keys.items():
        side, _, kind = name.partition("_")
        if side not in _SIDES:
            continue
        args = group and {"input": group.inputs, "output": group.outputs}.get(side)
        # The cache's scales are on the attention module or, in old files, on k_proj's output.
        if args or (cached and side != "input"):
            used.add(key)
            calibrated |= kind == "global_scale" or not (args and args.dynamic)
        elif group:
            raise files.error(key, f"is a scale that the config's group {group.name!r} never uses")
    return calibrated


def _first_fit(
    files: StoredFiles, module: str, keys: _Keys, groups: Groups, status: str
) -> tuple[Group, LayerRecord]:
    errors = []
    for group in groups.candidates(module):
        try:
            if group.weights:
                return group, _layer(files, module, keys, group, group.weights, status)
        except CorruptCheckpointError as error:
            errors.append(error)
    key = keys.get("weight_packed") or keys["weight_scale"]
    cause = "belongs to a module that the config ignores or has no group for. Restore its config"
    raise errors[0] if errors else files.error(key, cause)


def _layer(
    files: StoredFiles, module: str, keys: _Keys, group: Group, args: Args, status: str
) -> LayerRecord:
    codes = "weight_packed" if "weight_packed" in keys else "weight"
    parts = {role: join(module, role) for role in (codes, "weight_scale")}
    if codes == "weight" and (keys.keys() & sparse.NAMES[:2]):
        shape, held = sparse.sparse_weight(files, module)
        parts = held | {"weight_scale": parts["weight_scale"]}
        kind, _ = _unpacked(files, parts[codes := "compressed"], group, args, status)
    elif codes == "weight":
        kind, shape = _unpacked(files, parts[codes], group, args, status)
    elif join(module, "weight") in files:
        raise files.error(parts[codes], "stands beside a weight that is not packed")
    else:
        kind, shape = _packed(files, module, args)
    if len(shape) not in (2, 3) or 0 in shape or (len(shape) == 3 and args.block):
        raise files.error(parts[codes], f"stands for {list(shape)}, which {args.label} cannot tile")
    attributes = (
        {} if kind == "dense" else _add_grids(files, module, keys, args, kind, shape, parts)
    )

    if group.inputs and not group.inputs.dynamic:
        files.entry(join(module, "input_scale"))
    if group.inputs and group.inputs.strategy == "tensor_group":
        files.entry(join(module, "input_global_scale"))
    described, roles = activation(group.inputs, group.outputs, keys)
    if "output_scale" in keys and not group.outputs:  # A cache's scale, in an old file.
        described, roles = activation(group.inputs, group.inputs, keys)
    for role, name in roles.items():
        parts[role] = keys[name]
        require_grid(files, keys[name], (1,), *_NUMBERS)
    label = f"fake {args.label}" if kind == "fake" else args.label
    label += ", sparse" * (codes == "compressed")
    dtype = _dtype(files, kind, parts)
    return LayerRecord(
        label, dtype, shape, parts, f"compressed_tensors.{kind}", attributes | described
    )


def _add_grids(
    files: StoredFiles,
    module: str,
    keys: _Keys,
    args: Args,
    kind: str,
    shape: tuple[int, ...],
    parts: _Keys,
) -> dict[str, Any]:
    """Check the scales and what goes with them, add them to the parts, and return attributes."""
    codes = next(iter(parts.values()))
    attributes: dict[str, Any] = {"block": _block(files, codes, shape, args)}
    grid = (
        *shape[:-2],
        *(-(-n // b) for n, b in zip(shape[-2:], attributes["block"], strict=True)),
    )
    small = kind in ("fp4", "fp6")
    scales = ("U8", *ANY_FLOAT, *(_FLOAT8 if small else ()))
    _require_blocks(files, parts["weight_scale"], grid, args, scales)

    if args.strategy == "tensor_group" or "weight_global_scale" in keys:
        parts["weight_global_scale"] = join(module, "weight_global_scale")
        require_grid(files, parts["weight_global_scale"], (1,), *ANY_FLOAT)
    if small and not args.symmetric:
        raise files.error(codes, "is asymmetric in the config, which its format cannot be")
    if not small and (not args.symmetric or "weight_zero_point" in keys):
        key = parts["weight_zero_point"] = join(module, "weight_zero_point")
        if kind == "packed" and files.entry(key).dtype == "I32" and args.strategy != "tensor":
            files.entry(key, (*grid[:-2], -(-grid[-2] * args.bits // 32), grid[-1]))
            attributes["packed_zero"] = True
        else:
            _require_blocks(files, key, grid, args, _NUMBERS)
    if "weight_g_idx" in keys:
        parts["weight_g_idx"] = keys["weight_g_idx"]
        files.entry(keys["weight_g_idx"], shape[-1:], "I32", "I64")
    if kind in ("packed", "fake"):
        attributes["bits"] = args.bits
    if kind == "fake":
        attributes["type"] = args.type
    return attributes


def _packed(files: StoredFiles, module: str, args: Args) -> tuple[str, tuple[int, ...]]:
    key = join(module, "weight_packed")
    if args.type == "int" and args.bits <= 8:
        files.entry(key, None, "I32")
        files.entry(sizes := join(module, "weight_shape"), None, "I64", "I32")
        shape = tuple(files.numbers(sizes))
        if len(shape) < 2 or min(shape) < 0:
            raise files.error(sizes, f"holds {list(shape)}, which is not the shape of a weight")
        files.entry(key, (*shape[:-1], -(-shape[-1] * args.bits // 32)))
        return "packed", shape
    if args.type != "float" or args.bits not in (4, 6):
        raise files.error(key, f"is packed, but the config has {args.label}, which never is")
    shape = files.entry(key, None, "U8").shape
    if not shape or shape[-1] * 8 % args.bits:
        raise files.error(key, f"does not have rows of whole {args.bits}-bit codes")
    return f"fp{args.bits}", (*shape[:-1], shape[-1] * 8 // args.bits)


def _unpacked(
    files: StoredFiles, key: str, group: Group, args: Args, status: str
) -> tuple[str, tuple[int, ...]]:
    entry = files.entry(key)
    if entry.dtype in ANY_FLOAT:
        if status not in ("compressed", "decompressed"):
            return "fake", entry.shape
        # The library rounds nothing once a model has been compressed.
        if status == "decompressed" or group.format in ("dense", "fakequant"):
            return "dense", entry.shape
    files.entry(key, None, *(_INTEGERS if args.type == "int" else _FLOAT8))
    if entry.dtype in ("I16", "I32") and args.bits <= 8:
        raise files.error(key, f"has dtype {entry.dtype} where the config implies I8")
    return "unpacked", entry.shape


def _block(files: StoredFiles, key: str, shape: tuple[int, ...], args: Args) -> list[int]:
    if args.block:
        return list(args.block)
    if args.group_size:
        return [1, args.group_size]
    if args.strategy not in ("tensor", "channel"):
        raise files.error(key, f"has the strategy {args.strategy!r}, which is not one for weights")
    return [shape[-2] if args.strategy == "tensor" else 1, shape[-1]]


def _require_blocks(
    files: StoredFiles, key: str, grid: tuple[int, ...], args: Args, codes: tuple[str, ...]
) -> None:
    if args.strategy == "tensor" and files.entry(key).shape != grid:
        require_grid(files, key, (1,), *codes)
    else:
        files.entry(key, grid, *codes)


def _dtype(files: StoredFiles, kind: str, parts: _Keys) -> str:
    if kind in ("fake", "dense"):
        return files.dtype_of(next(iter(parts.values())))
    if kind in ("fp4", "fp6"):  # The library rounds these to bfloat16, whatever the model's dtype.
        return "bfloat16"
    scale = files.dtype_of(parts["weight_scale"])
    return files.dtype or ("bfloat16" if scale == "uint8" else scale)
