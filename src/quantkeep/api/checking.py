"""``check``: whether the serving runtimes will load a checkpoint, and compute what it says."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from quantkeep.api.reports import model_path
from quantkeep.container.hub import locate
from quantkeep.container.layers import layer_reports
from quantkeep.container.manifest import join
from quantkeep.container.pipelines import Component, find_pipeline
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.errors import (
    CorruptCheckpointError,
    QuantkeepError,
    UnsupportedError,
    masked,
    unforeseen,
)
from quantkeep.formats.architecture import PLAIN_TYPES, from_names
from quantkeep.formats.compressed_tensors_config import Groups
from quantkeep.formats.detect import described, foreign_config, is_gguf
from quantkeep.formats.gguf_header import read_contents
from quantkeep.formats.loose import Stored
from quantkeep.formats.protocol import StoredFiles
from quantkeep.loaders.opening import open_stored
from quantkeep.runtimes import diffusers, objections, runtime_named, takers
from quantkeep.runtimes.schemes import config_of, is_quantized
from quantkeep.runtimes.served import Objection, Served, no_loader

_NO_TRANSFORMERS = (
    "Transformers is not installed, so the names that it gives this model's layers were guessed, "
    "and what its classes demand was not checked."
)
_OTHER_NAMES = (
    "The config's targets do not use the names in the files, so quantkeep itself cannot decode "
    "these layers, and checked only the names and shapes of their tensors."
)


@dataclass(frozen=True)
class CheckReport:
    """What ``check`` found."""

    path: str
    format: str
    """What selects a runtime's loader, such as the config's ``quant_method``."""
    runtimes: dict[str, str]
    """Those that were asked, each with the version that its rules were read from."""
    objections: tuple[Objection, ...]
    caveats: tuple[str, ...] = ()
    """What could not be checked here."""
    models: dict[str, "CheckReport"] = field(default_factory=dict)
    """For a pipeline, each model's own report. The other fields then cover them all."""


def check(path: StrPath, *, runtime: str | None = None, revision: str | None = None) -> CheckReport:
    """Say whether a runtime will load a checkpoint, and compute what the files say.

    The rules come from the runtimes' loaders. They read the config, the headers and a few scales,
    and need neither a GPU nor the runtime. The checkpoint may be any tool's. A model of diffusers,
    and each one in a pipeline, is put before its own library's loader.

    Args:
        runtime: ``"transformers"``, ``"vllm"``, ``"sglang"``, ``"gptqmodel"``, ``"llama.cpp"`` or
            ``"mlx"``. By default, all that have a loader for the format. That none has is an
            objection too.

    Example:
        >>> import torch, quantkeep as qk
        >>> qk.save({"weight": torch.ones(2, 2)}, "bare.safetensors")
        >>> qk.check("bare.safetensors", runtime="vllm").objections[0].remedy
        'Save the model itself, or open the folder that has its config.'
    """
    asked = [] if runtime is None else [runtime_named(runtime).name]
    located = locate(path, revision, download=False, pipeline="whole")
    if not (pipeline := find_pipeline(located)):
        return _check(located, masked(path), asked)
    pipeline.warn_of_absent()

    def check_model(model: Component) -> CheckReport:
        return _check(model.path, model_path(path, model.name), asked, "transformers")

    models = pipeline.each(check_model)
    found = tuple(
        replace(objection, layers=tuple(join(name, x) for x in objection.layers) or (name,))
        for name, report in models.items()
        for objection in report.objections
    )
    versions = {name: x for report in models.values() for name, x in report.runtimes.items()}
    caveats = dict.fromkeys(caveat for report in models.values() for caveat in report.caveats)
    return CheckReport(masked(path), "pipeline", versions, found, tuple(caveats), models)


def _check(located: Path, path: str, asked: list[str], usual: str | None = None) -> CheckReport:
    checkpoint, damage = open_stored(located), None
    if StoredFiles(checkpoint).method == "quark":
        raise UnsupportedError(
            f"{checkpoint.path} is in Quark's format, for which there are no serving rules. "
            "`quantkeep convert --to compressed-tensors` gives one that has some."
        )
    try:
        weights = described(checkpoint)
    except CorruptCheckpointError as error:  # The rules may say more of why than a reader can.
        weights, damage = checkpoint, error
    try:
        served = (
            _as_gguf(checkpoint)
            if is_gguf(checkpoint.files[0])
            else _as_served(checkpoint, weights)
        )
        if not asked and (method := diffusers.format_of(served)):
            found = diffusers.objections(served)
            if damage and not found:
                raise damage
            return CheckReport(path, method, {diffusers.NAME: diffusers.VERSION}, tuple(found))
        asked = asked or ([usual] if usual else takers(served))
        found = [objection for name in asked for objection in objections(name, served)]
    except QuantkeepError:
        raise
    except ValueError as error:
        cause = f"{checkpoint.path}: its quantization settings are not valid ({error})."
        raise damage or CorruptCheckpointError(cause) from error
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise damage or unforeseen(f"{checkpoint.path} cannot be checked", error) from error
    if not asked:
        fault, layers = no_loader(served)
        found = [Objection(None, tuple(layers), *fault)]
    caveats = []
    if damage and not found:
        if not _names_layers_otherwise(served):
            raise damage
        caveats.append(_OTHER_NAMES)
    if served.architecture.modules is None and served.format == "compressed-tensors":
        caveats.append(_NO_TRANSFORMERS)
    versions = {name: runtime_named(name).version for name in asked}
    return CheckReport(path, served.format, versions, tuple(found), tuple(caveats))


def _names_layers_otherwise(served: Served) -> bool:
    """Our reader goes by the names in the files, and runtimes know others too."""
    if served.format != "compressed-tensors":
        return False
    groups = Groups(served.derived(config_of).settings, "the config")
    return any(is_quantized(x) and not groups.candidates(k) for k, x in served.layers.items())


def _as_gguf(checkpoint: Checkpoint) -> Served:
    """Only the first part of a split file has the settings."""
    shards = {shard.path: shard for shard in checkpoint.shards}.values()
    parts = [read_contents(checkpoint.whole_view(shard), shard.path) for shard in shards]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return Served.of_gguf(replace(parts[0], tensors=tensors))


def _as_served(checkpoint: Checkpoint, weights: Checkpoint) -> Served:
    files = StoredFiles(checkpoint)
    entries = {key: checkpoint.entry(key) for key in checkpoint.homes}
    tensors = {key: Stored(entry.dtype, entry.shape) for key, entry in entries.items()}
    checkpoint.fetch(key for key in tensors if key.endswith(("global_scale", "weight_scale_2")))
    # Where no reader has put a layer's tensors together, its packed ones give its name.
    shapes = {x.name.replace(".weight_packed", ".weight"): x.shape for x in layer_reports(weights)}
    if files.config.get("model_type", "") in ("", *PLAIN_TYPES):
        architecture = from_names(files.config, shapes)
    else:  # Importing torch takes most of the time of a check.
        from quantkeep.models.architecture import architecture_of

        architecture = architecture_of(foreign_config(files.config), shapes, checkpoint)
    return Served(files.config, tensors, files.data, architecture, side_json=files.side_json)
