"""``check``: whether the serving runtimes will load a checkpoint, and compute what it says."""

from dataclasses import dataclass

from quantkeep.container.hub import locate
from quantkeep.container.layers import layer_reports
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.errors import CorruptCheckpointError, QuantkeepError, masked
from quantkeep.formats.architecture import PLAIN_TYPES, Architecture, from_names
from quantkeep.formats.detect import described, foreign_config, is_gguf, open_any
from quantkeep.formats.loose import Stored
from quantkeep.formats.protocol import StoredFiles
from quantkeep.runtimes import objections, runtime_named, takers
from quantkeep.runtimes.served import Objection, Served, no_loader

_NO_TRANSFORMERS = (
    "Transformers is not installed, so the names that it gives this model's layers were guessed, "
    "and what its classes demand was not checked."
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


def check(path: StrPath, *, runtime: str | None = None, revision: str | None = None) -> CheckReport:
    """Say whether a runtime will load a checkpoint, and compute what the files say.

    The rules come from the runtimes' loaders. They read the config, the headers and a few scales,
    and need neither a GPU nor the runtime. The checkpoint may be any tool's.

    Args:
        runtime: ``"transformers"``, ``"vllm"`` or ``"sglang"``. By default, all that have a loader
            for the format. That none has is an objection too.

    Example:
        >>> import torch, quantkeep as qk
        >>> qk.save({"weight": torch.ones(2, 2)}, "bare.safetensors")
        >>> qk.check("bare.safetensors", runtime="vllm").objections[0].remedy
        'Save the model itself, or open the folder that has its config.'
    """
    asked = [] if runtime is None else [runtime_named(runtime).name]
    checkpoint, damage = open_any(located := locate(path, revision, download=False)), None
    try:
        weights = described(checkpoint)
    except CorruptCheckpointError as error:  # The rules may say more of why than a reader can.
        weights, damage = checkpoint, error
    served = _as_served(checkpoint, weights, "gguf" if is_gguf(located) else "safetensors")
    try:
        asked = asked or takers(served)
        found = [objection for name in asked for objection in objections(name, served)]
    except QuantkeepError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"its quantization settings are not valid ({type(error).__name__}: {error})"
        raise damage or CorruptCheckpointError(f"{checkpoint.path}: {cause}.") from error
    if not asked:
        fault, layers = no_loader(served)
        found = [Objection(None, tuple(layers), *fault)]
    if damage and not found:
        raise damage
    is_guess = served.architecture.modules is None and served.format == "compressed-tensors"
    versions = {name: runtime_named(name).version for name in asked}
    caveats = (_NO_TRANSFORMERS,) * is_guess
    return CheckReport(masked(path), served.format, versions, tuple(found), caveats)


def _as_served(checkpoint: Checkpoint, weights: Checkpoint, container: str) -> Served:
    files = StoredFiles(checkpoint)
    entries = {key: checkpoint.entry(key) for key in checkpoint.homes}
    tensors = {key: Stored(entry.dtype, entry.shape) for key, entry in entries.items()}
    if container == "gguf":
        return Served({}, tensors, files.data, Architecture(), container)
    checkpoint.fetch(key for key in tensors if key.endswith(("global_scale", "weight_scale_2")))
    # Where no reader has put a layer's tensors together, its packed ones give its name.
    shapes = {x.name.replace(".weight_packed", ".weight"): x.shape for x in layer_reports(weights)}
    if files.config.get("model_type", "") in ("", *PLAIN_TYPES):
        architecture = from_names(files.config, shapes)
    else:  # Importing torch takes most of the time of a check.
        from quantkeep.models.architecture import architecture_of

        architecture = architecture_of(foreign_config(files.config), shapes, checkpoint)
    return Served(files.config, tensors, files.data, architecture, side_json=files.side_json)
