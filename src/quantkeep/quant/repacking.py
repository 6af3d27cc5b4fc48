"""Rounding new values in the way of a weight that is already quantized."""

import math
from dataclasses import replace

import msgspec
import torch

from quantkeep.errors import UnsupportedError
from quantkeep.quant.packed import QuantizedTensor, is_switched, parts_of, recipe_of, use_kernels
from quantkeep.quant.packing import as_rows, joined_rows, pack
from quantkeep.quant.recipe import Recipe
from quantkeep.tensors.layer import Rewrite
from quantkeep.weights import schemes
from quantkeep.weights.composed import COMPOSED
from quantkeep.weights.description import Codes
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.quantkeep import ROWS, geometry_of
from quantkeep.weights.joined import STACK, TURNED, WINDOW, WOVEN, base_of, member_of, window_of
from quantkeep.weights.labels import facts_of
from quantkeep.weights.regroup import as_matrix
from quantkeep.weights.schemes import SCHEMES, Scheme
from quantkeep.weights.weight import Weight, describe

REMEDY = "Use dequantize, which merges too, and quantize the result"


def repack(old: QuantizedTensor, new: Rewrite) -> QuantizedTensor:
    """Keep the scheme, the groups, the casts, and what the recipe says of inputs and kernels."""
    (outer, window), parts = recipe_of(old), parts_of(old)
    if window:
        raise UnsupportedError("it is a view of another weight")
    base, turned = outer, False
    if outer.encoding == COMPOSED:
        base = msgspec.structs.replace(outer, **outer.attributes["base"])
        base, turned = base.reshaped(tuple(base.shape)), outer.attributes["turned"]
    weight = base.weight(parts)
    values = (new.values.T if turned else new.values).to(weight.dtype)
    if base.encoding:
        packed = _pack_as(weight, values, new.growth)
        recipe, parts = recipe_of(packed)[0], parts_of(packed)
        inputs = {key: value for key, value in base.attributes.items() if key == "activation"}
        recipe = msgspec.structs.replace(recipe, attributes=recipe.attributes | inputs)
    else:
        recipe = Recipe(base.scheme, base.dtype, base.shape, ("weight",), "", {})
        parts = [values.contiguous()]
    result = QuantizedTensor(parts, recipe.composed(old.dtype, turned=turned).text)
    if is_switched(old):
        use_kernels(result)
    return result


def _pack_as(weight: Weight, values: torch.Tensor, growth: int | None) -> QuantizedTensor:
    encoded = weight.base
    assert isinstance(encoded, Encoded)
    if encoded.encoding == STACK:
        runs, start, rows = [], 0, values.flatten(0, -2)
        for fields in encoded.attributes["members"]:
            shape, count = tuple(fields["shape"]), math.prod(fields["shape"][:-1])
            member = replace(weight, shape=shape, base=window_of(encoded, start, shape))
            runs.append((_pack_as(member, rows[start : start + count].view(shape), None), 0, count))
            start += count
        return joined_rows(runs, weight.shape)
    found, scheme = describe(weight), _scheme_of(weight)
    if found.transposed and values.ndim > 2:
        matrices = [pack(matrix, scheme, True, weight.key) for matrix in values.flatten(0, -3)]
        return joined_rows([(matrix, 0, len(matrix)) for matrix in matrices], weight.shape)
    rows = as_rows(values, found.transposed)
    whole = len(rows) > 1 and facts_of(weight.scheme).per_tensor
    divisor = None if growth is None or found.divisor is None else found.divisor / growth
    if not whole and divisor is None:
        return pack(values, scheme, found.transposed, weight.key)
    groups = rows.reshape(1, 1, -1) if whole else schemes.in_groups(rows, scheme.group_size)
    overall = None if divisor is None else schemes.NVFP4_RANGE / divisor
    low, high = schemes.ranges(groups, scheme.symmetric)
    grids = schemes.grids_for(scheme, low, high, values.dtype, overall)
    if divisor is not None:  # Dividing twice may have moved its last bit.
        grids = grids._replace(divisor=divisor.float().reshape(1))
    return pack(values, scheme, found.transposed, weight.key, grids)


def _scheme_of(weight: Weight) -> Scheme:
    """Another tool's weight takes the built-in scheme that has its kind of codes and its groups."""
    encoded = weight.base
    assert isinstance(encoded, Encoded)
    while encoded.encoding in (WINDOW, TURNED, STACK, WOVEN):
        encoded = member_of(encoded, 0) if "members" in encoded.attributes else base_of(encoded)
    if encoded.encoding == ROWS:
        return geometry_of(encoded)[0]
    if encoded.encoding == "gguf.blocks" and encoded.attributes["type"].lower() in SCHEMES:
        return SCHEMES[encoded.attributes["type"].lower()]
    found = describe(replace(weight, base=encoded, shape=encoded.shape))
    columns = encoded.shape[-2] if found.transposed else math.prod(encoded.shape[1:])
    matrix = as_matrix(found, (math.prod(encoded.shape) // columns, columns))
    first, size = matrix.first, matrix.first.block[1]
    name = {"int": f"int{matrix.bits}", "fp4": {16: "nvfp4", 32: "mxfp4"}.get(size), "fp8": "fp8"}
    chosen = name.get(matrix.element or "")
    if isinstance(first.codes, Codes) and first.codes.table.cpu().equal(SCHEMES["nf4"].table):
        chosen = "nf4"
    if chosen not in SCHEMES:
        raise UnsupportedError(f"no built-in scheme has the codes of {weight.scheme}. {REMEDY}")
    scheme = SCHEMES[chosen]
    centred = not scheme.is_integer or (first.zero is None and first.offset is None)
    whole_rows = size >= columns and matrix.element != "fp4"
    return replace(scheme, group_size=None if whole_rows else size, symmetric=centred)
