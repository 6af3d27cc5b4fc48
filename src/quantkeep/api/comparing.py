"""``diff``."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from quantkeep.api.outputs import OutputDiff, plan_trial, read_text, run_trial
from quantkeep.api.reports import model_path
from quantkeep.container.checksums import Watch, verify_checksums
from quantkeep.container.hub import locate
from quantkeep.container.manifest import Inline, StateRecord, Value, join
from quantkeep.container.pipelines import Pipeline, find_pipeline, naming
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.container.references import Dependencies
from quantkeep.container.swap import read_json
from quantkeep.container.system import collector_paused
from quantkeep.errors import UsageError, listing, masked
from quantkeep.loaders.beyond_weights import (
    APART,
    SAME,
    Gap,
    activation_gap,
    activations,
    config_differences,
    gap_of,
    other_differences,
)
from quantkeep.loaders.source import from_checkpoint, open_source
from quantkeep.models.published import published
from quantkeep.progress import Progress, track
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs


@dataclass(frozen=True)
class LayerDiff:
    """A tensor, value or setting that both checkpoints have, with other values or another scheme.

    A module's activation scales are one entry, named as in ``"fc (activations)"``.
    """

    name: str
    position: int
    """Its place among the shared names, with indices in rising order."""
    schemes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    max_error: float
    """The largest absolute difference. It is infinite where the two cannot be compared."""
    snr_db: float
    """The first side's power over that of the difference. It is infinite for equal values."""


@dataclass(frozen=True)
class DiffReport:
    """What ``diff`` found."""

    paths: tuple[str, str]
    equal: bool
    """Whether both have the same tensors with the same values, in whatever schemes, and agree in
    all else that both hold."""
    compared: int
    missing: tuple[str, ...]
    """The tensors that only the first has."""
    extra: tuple[str, ...]
    layers: tuple[LayerDiff, ...]
    """The worst first."""
    activations_only_in: str | None = None
    """The path of the one side that quantizes activations, where the other has none to compare."""
    outputs: OutputDiff | None = None
    """How their predictions differ, if there was a text. It has no bearing on ``equal``."""
    models: dict[str, "DiffReport"] = field(default_factory=dict)
    """For pipelines, the report of each model that both have. The other fields cover them all."""


def diff(
    a: StrPath,
    b: StrPath,
    *,
    text: StrPath | None = None,
    window: int | None = None,
    progress: Progress = False,
) -> DiffReport:
    """Compare two checkpoints of any readable formats by their dequantized values, streaming.

    Activation scales, config settings and non-persistent buffers are compared where both sides
    hold them. ``extra`` is no part of the model, and is not compared. Two pipelines are compared
    model by model, and by their schedulers' settings.

    Args:
        a: The reference, such as the float model.
        b: The other checkpoint.
        text: A text, or the path of one. Both models are run on it, on the CPU in float32, with
            the tokenizer of either. The report's ``outputs`` then compares their predictions.
        window: The tokens that are run at once: 512, or the models' context if that is less.
        progress: ``True`` for a bar, or a function of the bytes done and the bytes in all.

    >>> import torch
    >>> from quantkeep import save
    >>> save({"bias": torch.ones(2)}, "a")
    >>> save({"bias": torch.tensor([1.0, 1.5])}, "b")
    >>> diff("a", "b").layers[0].max_error
    0.5
    """
    if window is not None and (text is None or type(window) is not int or window < 2):
        raise UsageError(f"A window needs a text, and at least 2 tokens. It is {window!r}.")
    content = None if text is None else read_text(text)
    paths = masked(a), masked(b)
    located = [locate(path, tokenizer=content is not None, pipeline="whole") for path in (a, b)]
    ours, theirs = map(find_pipeline, located)
    if not (either := ours or theirs):
        return _diff(paths, located, progress, content, window)
    if not (ours and theirs) or content is not None:
        raise UsageError(
            f"{paths[not ours]} holds a pipeline, which is compared only with another, and on no "
            f"text. Give the path of one of its models: {listing(either.models)}."
        )
    return _diff_pipelines(paths, ours, theirs, progress)


def _diff(
    paths: tuple[str, str],
    located: list[Path],
    progress: Progress,
    content: str | None = None,
    window: int | None = None,
) -> DiffReport:
    first, second = (_open(source, progress) for source in _alike([*map(open_source, located)]))
    sources = first[0], second[0]
    watches = [Watch(side.checkpoint) for side in sources if side.checkpoint]
    trial = None if content is None else plan_trial(sources, content, window)
    report = _compare(paths, *first, *second, progress)
    outputs = run_trial(trial, progress) if trial else None
    for watch in watches:
        watch.require_unchanged()
    return replace(report, outputs=outputs)


def _diff_pipelines(
    paths: tuple[str, str], ours: Pipeline, theirs: Pipeline, progress: Progress
) -> DiffReport:
    models, layers, compared = {}, list[LayerDiff](), 0
    for name in (name for name in ours.models if name in theirs.models):
        shown = model_path(paths[0], name), model_path(paths[1], name)
        with naming(name):
            report = _diff(shown, [ours.models[name].path, theirs.models[name].path], progress)
        layers += [
            replace(x, name=join(name, x.name), position=compared + x.position)
            for x in report.layers
        ]
        models[name], compared = report, compared + report.compared
    for name in config_differences(_settings(ours), _settings(theirs), ""):
        layers.append(LayerDiff(name[1:], compared, ("value", "value"), ((), ()), *APART))
        compared += 1
    ours.require_unchanged()
    theirs.require_unchanged()
    missing = [name for name in ours.components if name not in theirs.components]
    missing += [join(name, key) for name, report in models.items() for key in report.missing]
    extra = [name for name in theirs.components if name not in ours.components]
    extra += [join(name, key) for name, report in models.items() for key in report.extra]
    equal = not (missing or extra or any(layer.max_error for layer in layers))
    layers.sort(key=lambda layer: layer.snr_db)
    lone = next(filter(None, (report.activations_only_in for report in models.values())), None)
    return DiffReport(
        paths, equal, compared, (*missing,), (*extra,), (*layers,), lone, None, models
    )


def _settings(pipeline: Pipeline) -> dict[str, object]:
    """The pipeline's own, and its schedulers'. Tokenizers are not compared, as for one model."""
    found = {key: x for key, x in pipeline.index.items() if not isinstance(x, list)}
    for name, part in pipeline.components.items():
        if not part.is_model and (config := read_json(part.path / "scheduler_config.json")):
            found[name] = config | {"class": part.class_name}
    return found


@collector_paused()
def _compare(
    paths: tuple[str, str],
    first: Source,
    first_values: dict[str, Value],
    second: Source,
    second_values: dict[str, Value],
    progress: Progress,
) -> DiffReport:
    old, new = _with_ties(first, second), _with_ties(second, first)
    shared = sorted(old.keys() & new.keys(), key=_natural)
    layers = []
    with track(progress, "Comparing", sum(_nbytes(old[key]) for key in shared)) as advance:
        for position, key in enumerate(shared):
            pair = old[key], new[key]
            error, snr = _measure(*pair, first, second)
            schemes = _scheme(pair[0]), _scheme(pair[1])
            if error or schemes[0] != schemes[1]:
                layers.append(
                    LayerDiff(
                        key, position, schemes, (_shape(pair[0]), _shape(pair[1])), error, snr
                    )
                )
            advance(_nbytes(pair[0]))
    values = [key for key in first_values if key in second_values]
    others = [(key, first_values[key] != second_values[key]) for key in values]
    others += other_differences(first, second)
    gaps = [(name, "value", APART if differs else SAME) for name, differs in others]
    ours, theirs = activations(first), activations(second)
    for module in ours | theirs if ours and theirs else ():
        gap = activation_gap(ours.get(module), theirs.get(module))
        gaps.append((f"{module} (activations)".strip(), "scales", gap))
    layers += [
        LayerDiff(name, at, (kind, kind), ((), ()), *gap)
        for at, (name, kind, gap) in enumerate(gaps, len(shared))
        if gap != SAME
    ]
    lone = None if bool(ours) == bool(theirs) else paths[not ours]
    missing = (
        *(k for k in old if k not in new),
        *(k for k in first_values if k not in second_values),
    )
    extra = (
        *(k for k in new if k not in old),
        *(k for k in second_values if k not in first_values),
    )
    equal = not (missing or extra or any(layer.max_error for layer in layers))
    layers.sort(key=lambda layer: layer.snr_db)
    return DiffReport(paths, equal, len(shared) + len(gaps), missing, extra, (*layers,), lone)


def _alike(sources: list[Source]) -> list[Source]:
    """A trainer's file is compared whole with its like, and by its state dict with a model."""
    states = (x.checkpoint.manifest.state if x.checkpoint else None for x in sources)
    if all(x.whole or (state and state.values) for x, state in zip(sources, states, strict=True)):
        return [source.whole() if source.whole else source for source in sources]
    return sources


@collector_paused()
def _open(source: Source, progress: Progress) -> tuple[Source, dict[str, Value]]:
    assert source.checkpoint is not None
    verify_checksums(source.checkpoint, progress=progress)
    checkpoint, values = _without_values(source.checkpoint)
    return published(from_checkpoint(checkpoint)), values


def _without_values(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Value]]:
    """Set a state dict's other values aside, and give the tensors inside them keys of their own."""
    if (state := checkpoint.manifest.state) is None or checkpoint.manifest.floats is not None:
        return checkpoint, {}
    values = {k: v for k, v in state.values.items() if not (isinstance(v, dict) and "tensor" in v)}
    needs, records = (
        Dependencies(checkpoint).add_values(values.values()),
        checkpoint.manifest.tensors,
    )
    inside = sorted(needs.keys | {name for name in needs.records if type(records[name]) is Inline})
    keys = [key for key in dict.fromkeys(state.keys + inside) if key not in values]
    manifest = msgspec.structs.replace(checkpoint.manifest, state=StateRecord(keys, state.values))
    return replace(checkpoint, manifest=manifest), values


def _with_ties(source: Source, other: Source) -> dict[str, Weight]:
    """Other tools leave out a head that their config ties."""
    weights, recorded = source.weights, source.model_config
    if not (recorded and other.model_config) or recorded.config.get("tie_word_embeddings") is False:
        return weights
    ties = other.model_config.ties or {"lm_head.weight": "model.embed_tokens.weight"}
    wanted = [key for key in ties if key in other.weights and key not in weights]
    return weights | {key: weights[ties[key]] for key in wanted if ties[key] in weights}


def _measure(old: Weight, new: Weight, first: Source, second: Source) -> Gap:
    if _shape(old) != _shape(new):
        return APART
    first.check(old)
    second.check(new)
    return gap_of(float_runs(old, None, first.release), float_runs(new, None, second.release))


def _natural(key: str) -> list[tuple[int, str]]:
    """Files often list layer 10 before layer 2."""
    return [(len(word) * word.isdigit(), word) for word in key.split(".")]


def _shape(weight: Weight) -> tuple[int, ...]:
    return weight.shape[::-1] if weight.turned else weight.shape


def _scheme(weight: Weight) -> str:
    return weight.scheme or dtype_name(weight.dtype)


def _nbytes(weight: Weight) -> int:
    return math.prod(weight.shape) * weight.dtype.itemsize
