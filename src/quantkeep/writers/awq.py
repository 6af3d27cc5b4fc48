"""Planning an AWQ checkpoint in the GEMM layout, which ``weights/encodings/awq.py`` has."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from quantkeep.container.writer import Blob
from quantkeep.weights.description import Affine
from quantkeep.weights.source import Source
from quantkeep.writers import gptq, linears
from quantkeep.writers.choices import Choice
from quantkeep.writers.forms import Form
from quantkeep.writers.plan import Options, Plan, made_blob


def plan(source: Source, options: Options) -> Plan:
    chooser = linears.chooser_for(source, options, "awq")
    weights = linears.packable(chooser, conv1d=False)
    group = gptq.common_group(linears.matrices(chooser, weights.values()))
    form = Form("int4", "symmetric", 4, group, torch.float16)
    found = {key: gptq.choose(chooser, key, weight, form, 8) for key, weight in weights.items()}
    choices = {key: choice for key, choice in found.items() if choice}
    settings = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": (floats := linears.float_layers(chooser, choices)),
        **gptq.exclusions(floats),
    }
    return linears.linear_plan(chooser, options, choices, _packed, settings)


def _packed(path: str, choice: Choice) -> list[Blob]:
    rows, columns = choice.weights[0].shape

    def words(make: Callable[[Affine], torch.Tensor], with_codes: bool) -> Iterator[torch.Tensor]:
        """From the lowest, a word's nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
        bands, rest = [], None
        for run in choice.mapped(make, with_codes):
            run = run if rest is None else torch.cat([rest, run])
            run, rest = run.tensor_split([len(run) - len(run) % 8])
            outputs = run.unflatten(0, (-1, 2, 2, 2))
            pairs = outputs[:, :, 0] | outputs[:, :, 1] << 4
            bands.append(pairs.transpose(1, 2).flatten(0, 2).T)
        yield torch.cat(bands, 1)

    codes, zeros = (
        partial(words, gptq.codes_of, True),
        partial(words, partial(gptq.zeros_of, 4), False),
    )
    scales = gptq.scales_blob(path, choice)
    return [
        made_blob(f"{path}.qweight", torch.int32, (columns, rows // 8), codes),
        made_blob(f"{path}.qzeros", torch.int32, (scales.shape[0], rows // 8), zeros),
        scales,
    ]
