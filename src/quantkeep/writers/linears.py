"""What GPTQ, AWQ and bitsandbytes share: packed linear layers in transformers' folder."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from quantkeep.container.writer import Blob
from quantkeep.errors import UnsupportedError
from quantkeep.formats.architecture import path_of
from quantkeep.models.code import warn_of_patches
from quantkeep.models.experts import unstacked
from quantkeep.models.published import published
from quantkeep.runtimes.names import spellings
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.joined import turned
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe
from quantkeep.writers.choices import Choice, Chooser
from quantkeep.writers.floats import float_blob, true_ties, with_dtype
from quantkeep.writers.forms import Matrix
from quantkeep.writers.plan import Options, Plan, folder_plan
from quantkeep.writers.serving import servable


def chooser_for(source: Source, options: Options, target: str) -> Chooser:
    options.require_folder(target)
    if source.model_config is None:
        raise UnsupportedError(
            f"{source.path} has no config, which {target}'s loaders need. Save the model itself, "
            "or open the folder that has its config.json."
        )
    warn_of_patches(source.patched)
    return Chooser(unstacked(published(source, restack=False)), target)


def packable(chooser: Chooser, conv1d: bool) -> dict[str, Weight]:
    """Find the quantized layers that loaders replace, each as outputs by inputs.

    The others keep their values, as floats.
    """
    found, layers = {}, chooser.source.architecture
    never = layers.heads | layers.routers | layers.recut | layers.wide
    for key, weight in chooser.source.weights.items():
        path = path_of(key)
        if weight.is_plain or 0 in weight.shape or path in never:
            continue
        if path in layers.linears:
            found[key] = weight
        elif path in layers.transposed - layers.stacks:
            if conv1d and (linear := _by_output(weight)):
                found[key] = linear
            else:
                chooser.lose([key], "it is a Conv1D that cannot be packed, so it becomes floats")
    return found


def _by_output(weight: Weight) -> Weight | None:
    if weight.turned:
        return replace(weight, turned=False)
    assert isinstance(weight.base, Encoded)
    with blame(weight):
        if weight.updates or not describe(weight).transposed:
            return None
    return replace(weight, base=turned(weight.base), shape=weight.shape[::-1])


def matrices(chooser: Chooser, weights: Iterable[Weight]) -> list[Matrix]:
    return [found for found in map(chooser.matrix, weights) if isinstance(found, Matrix)]


def float_layers(chooser: Chooser, packed: Iterable[str]) -> list[str]:
    """Name the layers that stay floats, as every runtime does."""
    layers = chooser.source.architecture
    others = (layers.linears | layers.transposed | layers.recut) - {*map(path_of, packed)}
    return spellings(layers, sorted(others))


def linear_plan(
    chooser: Chooser,
    options: Options,
    choices: Mapping[str, Choice],
    pack: Callable[[str, Choice], list[Blob]],
    quantization: dict[str, Any],
) -> Plan:
    source, report = chooser.source, chooser.report(options.allow_lossy)
    if not choices:
        raise UnsupportedError(
            f"{chooser.target} can hold no weight of this checkpoint packed. It packs only linear "
            "layers: quantize some first, or convert the checkpoint to float."
        )
    # A loader can tie only weights that are not packed.
    apart = {k: replace(x, identity=k) if k in choices else x for k, x in source.weights.items()}
    recorded, omitted = true_ties(source.model_config, apart)
    blobs: list[Blob] = []
    for key, weight in source.weights.items():
        if key in choices:
            blobs += pack(path_of(key), choices[key])
        elif key not in omitted:
            blobs.append(float_blob(weight, options.dtype, source))
    dtype = options.dtype or source.running_dtype(next(iter(choices)))
    recorded = with_dtype(recorded, dtype, everywhere=True)
    planned = folder_plan(blobs, recorded, {"quantization_config": quantization}, report)
    return servable(planned, source.architecture, options.runtime)
