"""Planning a bitsandbytes checkpoint. ``weights/encodings/bitsandbytes.py`` has the layouts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkeep.container.writer import Blob
from quantkeep.formats.bitsandbytes import BLOCK_SIZES
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.description import Affine
from quantkeep.weights.encodings.bitsandbytes import ONE_127TH
from quantkeep.weights.schemes import SCHEMES
from quantkeep.weights.source import Source
from quantkeep.writers import forms, linears
from quantkeep.writers.choices import Choice, Fallback
from quantkeep.writers.forms import Form, Matrix
from quantkeep.writers.gptq import codes_of
from quantkeep.writers.plan import Options, Plan, made_blob

_FP4_SIZES = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], dtype=torch.float32, device="cpu") / 12
_TABLES = {"nf4": SCHEMES["nf4"].table, "fp4": torch.cat([_FP4_SIZES, 0 - _FP4_SIZES])}
"""Its kernels have these built in, whatever a file's ``quant_map`` says. This FP4 is not E2M1."""


def plan(source: Source, options: Options) -> Plan:
    chooser = linears.chooser_for(source, options, "bitsandbytes")
    weights, layers = linears.packable(chooser, conv1d=True), chooser.source.architecture
    # Transformers stacks these as it loads them, and bitsandbytes has no layer for a stack.
    stacked = [key for key in weights if key.removesuffix(".weight") in layers.merged]
    chooser.lose(stacked, "transformers loads experts only as stacks, so it becomes floats")
    weights = {key: weights[key] for key in weights if key not in chooser.losses}
    kind, choices = _kind(linears.matrices(chooser, weights.values())), {}
    for key, weight in weights.items():
        among, fallback = _forms(kind, weight.shape[1])
        if choice := chooser.choose([weight], among, fallback):
            choices[key] = choice
    dtype = options.dtype or chooser.source.running_dtype(next(iter(chooser.source.weights)))
    settings: dict[str, Any] = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": kind != "int8",
        "load_in_8bit": kind == "int8",
        "llm_int8_skip_modules": linears.float_layers(chooser, choices),
    }
    if kind != "int8":
        settings |= {"bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": dtype_name(dtype)}
        settings |= {"bnb_4bit_use_double_quant": False, "bnb_4bit_quant_storage": "uint8"}
    pack = _int8 if kind == "int8" else partial(_four_bits, options.dtype)
    return linears.linear_plan(chooser, options, choices, pack, settings)


def _kind(matrices: Sequence[Matrix]) -> str:
    """A model has one. Codes that none holds are rounded to about their own width."""

    def suits(kind: str, matrix: Matrix) -> bool:
        if kind in _TABLES:
            return forms.has_table(matrix, _TABLES[kind])
        return matrix.bits > 4 or bool(matrix.bounds and matrix.wide >= matrix.columns)

    return max((*_TABLES, "int8"), key=lambda kind: sum(suits(kind, x) for x in matrices))


def _forms(kind: str, columns: int) -> tuple[list[Form], Fallback | None]:
    if kind == "int8":
        form = Form(kind, "symmetric", 8, columns, torch.float32, post=ONE_127TH)
        return [form], Fallback(SCHEMES[kind], form)
    # Its blocks run on across rows, so one that divides a row is that row's own.
    sizes = sorted((size for size in BLOCK_SIZES if size >= 32), reverse=True)
    among = [Form(kind, "table", 4, size, torch.float32, _TABLES[kind]) for size in sizes]
    return among, Fallback(SCHEMES[kind], replace(among[0], group=64)) if kind == "nf4" else None


def _constant(key: str, tensor: torch.Tensor) -> Blob:
    return made_blob(key, tensor.dtype, tuple(tensor.shape), lambda: [tensor])


def _four_bits(dtype: torch.dtype | None, path: str, choice: Choice) -> list[Blob]:
    def pairs(run: Affine) -> torch.Tensor:
        codes = codes_of(run)
        return codes[:, ::2] << 4 | codes[:, 1::2]

    form, weight, key = choice.form, choice.weights[0], f"{path}.weight"
    count = weight.shape[0] * weight.shape[1]
    state = {"quant_type": form.name, "blocksize": form.group, "shape": weight.shape}
    text = json.dumps(state | {"dtype": dtype_name(dtype or weight.dtype)}).encode()
    scales = partial(choice.mapped, lambda run: run.scale, False)
    return [
        made_blob(key, torch.uint8, (count // 2, 1), partial(choice.mapped, pairs, True)),
        made_blob(f"{key}.absmax", torch.float32, (count // form.group,), scales),
        _constant(f"{key}.quant_map", _TABLES[form.name]),
        Blob(
            f"{key}.quant_state.bitsandbytes__{form.name}",
            "U8",
            (len(text),),
            len(text),
            memoryview(text),
        ),
    ]


def _int8(path: str, choice: Choice) -> list[Blob]:
    shape = choice.weights[0].shape
    codes = partial(choice.mapped, lambda run: codes_of(run) ^ 128, True)
    scales = partial(choice.mapped, lambda run: run.scale, False)
    return [
        made_blob(f"{path}.weight", torch.int8, shape, codes),
        made_blob(f"{path}.SCB", torch.float32, shape[:1], scales),
        _constant(f"{path}.weight_format", torch.zeros((), dtype=torch.uint8, device="cpu")),
    ]
