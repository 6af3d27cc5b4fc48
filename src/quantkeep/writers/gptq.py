"""Planning a GPTQ checkpoint. ``weights/encodings/gptq.py`` has the layout."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkeep.container.writer import Blob
from quantkeep.formats.architecture import Architecture, path_of
from quantkeep.runtimes.names import spellings
from quantkeep.weights.bits import pack_bits
from quantkeep.weights.description import Affine, Codes
from quantkeep.weights.schemes import SCHEMES
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight
from quantkeep.writers import linears
from quantkeep.writers.choices import Choice, Chooser, Fallback
from quantkeep.writers.forms import Form, Matrix
from quantkeep.writers.plan import Options, Plan, made_blob

_GROUPS = (128, 64, 32, 16)
_IN_BLOCK = re.compile(r"(.*?)\.\d+\.(.*)")


def plan(source: Source, options: Options) -> Plan:
    chooser = linears.chooser_for(source, options, "gptq")
    architecture, weights = chooser.source.architecture, linears.packable(chooser, conv1d=True)
    # Transformers replaces the layers of one list of blocks, and no others.
    places = {key: _IN_BLOCK.fullmatch(architecture.module_of(path_of(key))) for key in weights}
    counts = Counter(found[1] for found in places.values() if found)
    blocks = max(counts, key=counts.__getitem__, default="")
    weights = {k: x for k, x in weights.items() if (found := places[k]) and found[1] == blocks}
    own = linears.matrices(chooser, weights.values())
    bits = _width(own, all_fit=len(own) == len(weights))
    is_by_row = bool(own) and all(matrix.wide >= matrix.columns for matrix in own)
    group = None if is_by_row else common_group(own)
    choices = {}
    for key, weight in weights.items():
        form = Form(f"int{bits}", "symmetric", bits, group or weight.shape[1], torch.float16)
        if choice := choose(chooser, key, weight, replace(form, scattered=True), 32):
            choices[key] = choice
    symmetric = all(choice.form.kind == "symmetric" for choice in choices.values())
    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group or -1,
        "sym": symmetric,
        "desc_act": any(choice.matrices[0].scattered for choice in choices.values()),
        # The first version stores each zero point less one, and so has no place for a 0.
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
        "block_name_to_quantize": blocks,
        **_layer_lists(architecture, blocks, list(choices)),
    }
    return linears.linear_plan(chooser, options, choices, partial(_packed, symmetric), settings)


def _width(matrices: Sequence[Matrix], all_fit: bool) -> int:
    """All layers have one. Values that must be rounded afresh get at least four bits."""
    spans = [x.bounds[1] - x.bounds[0] if x.bounds else (1 << x.bits) - 1 for x in matrices]
    all_fit = all_fit and all(matrix.bounds for matrix in matrices)
    widest = max(spans, default=15)
    return next((n for n in ((2, 3, 4) if all_fit else (4,)) if widest < 1 << n), 8)


def common_group(matrices: Sequence[Matrix]) -> int:
    """The largest group that serves as many layers as any does, with their scales repeated."""
    integers = [matrix for matrix in matrices if matrix.bounds]
    if not integers:
        return 32
    return max(_GROUPS, key=lambda size: sum(x.takes_groups_of(size) for x in integers))


def choose(chooser: Chooser, key: str, weight: Weight, form: Form, unit: int) -> Choice | None:
    """``form`` is the symmetric one, and both sides of a matrix must be multiples of ``unit``."""
    if any(size % unit for size in weight.shape):
        chooser.lose([key], f"its sides are no multiples of {unit}, so it becomes floats")
        return None
    scheme = replace(SCHEMES.get(form.name, SCHEMES["int4"]), group_size=form.group, symmetric=True)
    fallback = Fallback(scheme, form) if scheme.bits == form.bits else None
    return chooser.choose([weight], (form, replace(form, kind="zero")), fallback)


def _layer_lists(architecture: Architecture, blocks: str, keys: list[str]) -> dict[str, Any]:
    """Transformers and vLLM go by the packed layers' names, and other loaders by the floats'."""
    inside = {
        path: found[2]
        for path in sorted(architecture.layers)
        if (found := _IN_BLOCK.fullmatch(architecture.module_of(path))) and found[1] == blocks
    }
    packed = set(map(path_of, keys))
    floats = [path for path in inside if path not in packed]
    # A name within a block stands for that layer of every block.
    mixed = {inside[path] for path in floats}
    listed = [inside[path] for path in inside if inside[path] not in mixed]
    listed += spellings(architecture, [x for x in inside if x in packed and inside[x] in mixed])
    return {"modules_in_block_to_quantize": [list(dict.fromkeys(listed))]} | exclusions(
        spellings(architecture, floats)
    )


def exclusions(names: Sequence[str]) -> dict[str, Any]:
    return {"dynamic": {f"-:^{re.escape(name)}$": {} for name in names}} if names else {}


def by_input(
    choice: Choice, make: Callable[[Affine], torch.Tensor], with_codes: bool
) -> torch.Tensor:
    """Make a tensor whose columns are the outputs. A file needs all of it before its first row."""
    return torch.cat([run.T for run in choice.mapped(make, with_codes)], 1)


def codes_of(run: Affine) -> torch.Tensor:
    assert isinstance(run.codes, Codes)
    return run.codes.data


def zeros_of(bits: int, run: Affine) -> torch.Tensor:
    zero = torch.full_like(run.scale, 1 << (bits - 1)) if run.zero is None else run.zero
    return zero.to(torch.uint8)


def words_of(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_bits(codes.contiguous(), bits).contiguous().view(torch.int32)


def scales_blob(path: str, choice: Choice) -> Blob:
    rows, columns = choice.weights[0].shape
    shape = (-(-columns // choice.form.group), rows)
    scales = partial(by_input, choice, lambda run: run.scale.half(), False)
    return made_blob(f"{path}.scales", torch.float16, shape, lambda: [scales()])


def _packed(symmetric: bool, path: str, choice: Choice) -> list[Blob]:
    (rows, columns), bits, group = choice.weights[0].shape, choice.form.bits, choice.form.group

    def codes() -> Iterator[torch.Tensor]:
        yield by_input(choice, lambda run: words_of(codes_of(run), bits), True)

    def zeros() -> Iterator[torch.Tensor]:
        yield words_of(by_input(choice, partial(zeros_of, bits), False) - int(symmetric), bits)

    def groups() -> Iterator[torch.Tensor]:
        index = next(choice.runs(False)).group_index
        yield (torch.arange(columns) // group if index is None else index).int()

    scales = scales_blob(path, choice)
    return [
        made_blob(f"{path}.qweight", torch.int32, (columns * bits // 32, rows), codes),
        made_blob(f"{path}.qzeros", torch.int32, (scales.shape[0], rows * bits // 32), zeros),
        scales,
        made_blob(f"{path}.g_idx", torch.int32, (columns,), groups),
    ]
