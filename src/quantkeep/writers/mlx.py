"""Planning a folder for mlx-lm."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkeep.container.writer import Blob
from quantkeep.formats.architecture import path_of
from quantkeep.formats.gguf_models import layer_kinds
from quantkeep.models.code import warn_of_patches
from quantkeep.models.language import EMBEDDING, HEAD, language_model
from quantkeep.runtimes.mlx import LONG_FACTORS, MODELS, WINDOW
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.bits import pack_bits
from quantkeep.weights.description import Affine, Codes
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.schemes import SCHEMES
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs
from quantkeep.writers import forms
from quantkeep.writers.choices import Choice, Chooser, Fallback
from quantkeep.writers.floats import with_dtype
from quantkeep.writers.forms import Form, Matrix
from quantkeep.writers.plan import Options, Plan, folder_plan, made_blob
from quantkeep.writers.serving import servable

_WIDTHS = (2, 3, 4, 5, 6, 8)
_GROUPS = (128, 64, 32)
_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)\.weight")
_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def plan(source: Source, options: Options) -> Plan:
    options.require_folder("mlx")
    source, config, towers = language_model(source, MODELS, "MLX")
    warn_of_patches(source.patched)
    dtype = options.dtype or source.running_dtype(EMBEDDING)
    chooser = Chooser(source, "mlx")
    chooser.lose(towers, "mlx-lm runs only the language model, so it is left out")
    blobs: list[Blob] = []
    layers: dict[str, Form] = {}
    for key, weights in _tensors(source, config).items():
        shape = (len(weights),) * (".switch_mlp." in key) + weights[0].float_shape
        if len(weights[0].shape) == 2 and (choice := _choose(chooser, weights, dtype)):
            layers[path_of(key)] = choice.form
            blobs += _packed(path_of(key), shape, choice)
        else:
            own = weights[0].dtype_for(options.dtype)
            blobs.append(made_blob(key, own, shape, partial(_floats, source, weights, own)))
    report = chooser.report(options.allow_lossy)
    # MLX rounds its own layers twice, as it did in the source.
    same = {key for key, x in source.weights.items() if _is_its_own(x, dtype)} - {*report.losses}
    report = replace(report, errors={k: x for k, x in report.errors.items() if k not in same})
    if wider := {x.dtype for x in layers.values() if x.table is None} - {dtype}:
        names = " and ".join(sorted(map(dtype_name, wider)))
        note = f"some scales need {names}, so MLX will compute in float32, and more slowly"
        report = replace(report, notes=(note,))
    recorded = with_dtype(source.model_config, dtype, everywhere=True)
    assert recorded is not None
    settings = _settings(recorded.config) | _quantization(layers)
    planned = folder_plan(blobs, recorded, settings, report)
    tolerated = (WINDOW, LONG_FACTORS) if options.allow_lossy else ()
    return servable(planned, source.architecture, options.runtime or "mlx", tolerated)


def _tensors(source: Source, config: dict[str, Any]) -> dict[str, list[Weight]]:
    """Mlx-lm stacks float experts itself, and transformers can then load the folder too."""
    weights = dict(source.weights)
    if config["model_type"] == "qwen2_moe":  # It never ties this one's head.
        weights.setdefault(HEAD, weights[EMBEDDING])
    experts = {key: found for key in weights if (found := _EXPERT.fullmatch(key))}
    if all(weights[key].is_plain for key in experts):
        experts = {}
    tensors = {key: [weight] for key, weight in weights.items() if key not in experts}
    for key, found in sorted(experts.items(), key=lambda item: int(item[1][2])):
        stack = f"{found[1]}.switch_mlp.{_MATRICES.get(found[3], found[3])}.weight"
        tensors.setdefault(stack, []).append(weights[key])
    return tensors


def _is_its_own(weight: Weight, dtype: torch.dtype) -> bool:
    is_affine = isinstance(weight.base, Encoded) and weight.base.encoding == "mlx.affine"
    return is_affine and weight.dtype == dtype


def _choose(chooser: Chooser, weights: Sequence[Weight], dtype: torch.dtype) -> Choice | None:
    found = [chooser.matrix(weight) for weight in weights if not weight.is_plain]
    matrices = [matrix for matrix in found if isinstance(matrix, Matrix)]
    group = next((n for n in _GROUPS if all(x.takes_groups_of(n) for x in matrices)), _GROUPS[-1])
    # Scales of another dtype than the model's make it compute in float32, so those come last.
    dtypes = [dtype, *(x.compute for x in matrices if x.compute.itemsize == 2), torch.float32]
    among = [
        Form("affine", kind, bits, group, own, adds_offset=True)
        for own in dict.fromkeys(dtypes)
        for bits in _WIDTHS
        for kind in ("symmetric", "offset")
    ]
    among += [forms.MXFP4, forms.MXFP8]
    # Its linear layers have no place for NVFP4's global scale.
    among += [forms.NVFP4] * all(matrix.divisor == 1 for matrix in matrices)
    int8 = replace(SCHEMES["int8"], group_size=32)
    return chooser.choose(
        weights, among, Fallback(int8, Form("int8", "symmetric", 8, 32, dtype, adds_offset=True))
    )


def _floats(
    source: Source, weights: Sequence[Weight], dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    return (run for weight in weights for run in float_runs(weight, dtype, source.release))


def _packed(path: str, shape: tuple[int, ...], choice: Choice) -> list[Blob]:
    """``weight`` has each row's codes as a stream from the lowest bit of its words."""
    form, (*rows, columns) = choice.form, shape

    def words(run: Affine) -> torch.Tensor:
        assert isinstance(run.codes, Codes)
        return pack_bits(run.codes.data, form.bits)

    def biases(run: Affine) -> torch.Tensor:
        assert run.offset is not None
        return run.offset.to(form.dtype)

    grid, size = (*rows, columns // form.group), (*rows, columns * form.bits // 32)
    parts = {
        "weight": (torch.uint32, size, words),
        "scales": (
            form.dtype if form.table is None else torch.uint8,
            grid,
            lambda x: x.scale.to(form.dtype),
        ),
    }
    parts |= {"biases": (form.dtype, grid, biases)} if form.table is None else {}
    return [
        made_blob(f"{path}.{name}", dtype, size, partial(choice.mapped, make, name == "weight"))
        for name, (dtype, size, make) in parts.items()
    ]


def _quantization(layers: dict[str, Form]) -> dict[str, Any]:
    def stated(form: Form) -> tuple[int, int, str]:
        return form.group, form.bits, "affine" if form.table is None else form.name

    if not layers:
        return {}
    names, usual = ("group_size", "bits", "mode"), Counter(map(stated, layers.values()))
    first = usual.most_common(1)[0][0]
    settings: dict[str, Any] = dict(zip(names, first, strict=True))
    for path, form in layers.items():
        if stated(form) != first:
            settings[path] = dict(zip(names, stated(form), strict=True))
    return {"quantization": settings, "quantization_config": settings}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Mlx-lm reads the names that transformers 4 had."""
    ropes, layers = config["rope_parameters"], config["num_hidden_layers"]
    rope = dict(ropes.get("full_attention") or ropes)
    found: dict[str, Any] = {"rope_theta": rope.pop("rope_theta")}
    if share := rope.pop("partial_rotary_factor", None):
        found["partial_rotary_factor"] = share
    if (kind := rope.get("rope_type", "default")) != "default":
        found["rope_scaling"] = rope | {"type": kind}
    if local := ropes.get("sliding_attention"):
        kinds = config["layer_types"]
        period = next((n for n in range(1, layers + 1) if layer_kinds(layers, n) == kinds), 1)
        found |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": period}
    if config["model_type"].startswith("qwen") and "num_local_experts" in config:
        found["num_experts"] = config["num_local_experts"]
    return found
