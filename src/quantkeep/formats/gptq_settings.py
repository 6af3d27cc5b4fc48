"""The settings of GPTQ and AWQ checkpoints, which the same tools write in the same places."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from quantkeep.errors import CorruptCheckpointError, UnsupportedError
from quantkeep.formats.patterns import Patterns
from quantkeep.formats.protocol import StoredFiles

_FILES = ("quantization_config.json", "quant_config.json", "quantize_config.json")
_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "checkpoint_format": "format",
    "method": "quant_method",
}
_AUTO_ROUND = {
    "auto": ("gptq", "gptq"),
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:gptq": ("gptq", "gptq"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round:auto_awq": ("awq", "gemm"),
    "auto_round:awq": ("awq", "gemm"),
}
"""The family and the layout that each ``packing_format`` stands for."""
ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")
_EXCLUDED = {"bits": 16}

REMEDY = "Restore the config that was saved with the weights"
OTHER_EXPORT = "Export the model as plain GPTQ or as AWQ GEMM with the tool that made it"


Overrides = Callable[[str], dict[str, Any]]
"""Gives the settings of the first pattern that matches a module."""


def _overrides(patterns: list[tuple[str, Any]], *, anywhere: bool) -> Overrides:
    settings = [_canonical(own) for _, own in patterns]
    matcher = Patterns((pattern for pattern, _ in patterns), anywhere=anywhere)
    return lambda module: {} if (at := matcher.first(module)) is None else settings[at]


def dynamic_overrides(settings: Mapping[str, Any]) -> Overrides:
    """GPTQModel's ``dynamic``, where a pattern that starts with ``-:`` leaves layers out."""
    if not isinstance(dynamic := settings.get("dynamic") or {}, dict):
        raise ValueError(f"dynamic is {dynamic!r}, not settings by pattern")
    patterns = [
        (key[2:], _EXCLUDED) if key.startswith("-:") else (key.removeprefix("+:"), value)
        for key, value in dynamic.items()
    ]
    return _overrides(patterns, anywhere=False)


@dataclass(frozen=True)
class Settings:
    family: str
    """``"gptq"``, ``"awq"``, or some other method that a side file names."""
    layout: str
    common: Mapping[str, Any]
    named: Mapping[str, Mapping[str, Any]]
    overrides: Overrides

    def merged(self, prefix: str) -> dict[str, Any]:
        module = prefix.removesuffix(".")
        own = self.named[module] if module in self.named else self.overrides(module)
        return {**self.common, **own}

    def of(self, files: StoredFiles, prefix: str, widths: tuple[int, ...]) -> dict[str, Any]:
        """Return one layer's settings, with ``bits`` and ``group_size`` checked."""
        settings, key = self.merged(prefix), f"{prefix}qweight"
        for name in ("bits", "group_size"):
            if name not in settings:
                raise files.error(
                    key,
                    f"holds codes, but no config gives their {name}. Open the folder that has "
                    "their config.json or quantize_config.json",
                )
        bits, group = settings["bits"], settings["group_size"]
        if type(bits) is int and bits >= 16:
            raise files.error(key, f"holds codes, but the config leaves its layer out. {REMEDY}")
        if bits not in widths:
            known = ", ".join(map(str, widths))
            raise unsupported(files, key, f"{bits!r} bits, where {self.family} is read at {known}")
        if type(group) is not int or (group < 1 and group != -1):
            raise files.error(key, f"cannot have the group size {group!r}. {REMEDY}")
        if not _name(settings.get("data_type", "int")).startswith(("int", "rtn_int")):
            raise unsupported(files, key, f"the data type {settings['data_type']!r}")
        if settings.get("act_bits", 16) <= 8 or settings.get("activation"):
            raise unsupported(files, key, "quantized activations, which take a kernel of their own")
        for name in ROTATIONS:
            if settings.get(name):
                raise unsupported(files, key, f"a {name!r} setting, so its inputs need rotating")
        return settings | {"bits": int(bits)}


def unsupported(files: StoredFiles, key: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"{files.checkpoint.path}: tensor {key!r} has {what}. {OTHER_EXPORT}.")


def read_settings(files: StoredFiles, modules: list[str]) -> Settings:
    """Join ``config.json``, which wins, with the files that older tools write instead."""
    sources = [*map(_canonical, map(files.side_json, _FILES)), _canonical(files.quantization)]
    common = {name: value for source in sources for name, value in source.items()}
    # Shapes would betray a wrong width or group size, but not a wrong version.
    if {_name(source.get("format")) for source in sources} >= {"gptq", "gptq_v2"}:
        raise CorruptCheckpointError(
            f"{files.checkpoint.path}: its config files disagree on whether the format is gptq or "
            f"gptq_v2. {REMEDY}."
        )
    family, layout = _packing(common)
    if "extra_config" in common:
        # A key is a module's name, or else a pattern to search for.
        extra, names = common["extra_config"], {prefix.removesuffix(".") for prefix in modules}
        named = {key: _canonical(value) for key, value in extra.items() if key in names}
        patterns = [(k, v) for k, v in extra.items() if k not in names and v]
        patterns = [(k, v) for k, v in patterns if f"{k}.weight" not in files]
        return Settings(family, layout, common, named, _overrides(patterns, anywhere=True))
    return Settings(family, layout, common, {}, dynamic_overrides(common))


def _packing(common: Mapping[str, Any]) -> tuple[str, str]:
    # AutoAWQ's quant_config.json and AutoGPTQ's quantize_config.json name no method.
    method = _name(common.get("quant_method", "awq" if "zero_point" in common else "gptq"))
    if method == "auto_round":
        packing = _name(common.get("packing_format", "auto"))
        return _AUTO_ROUND.get(packing, ("gptq", packing))
    if method == "awq":
        names = [_name(common.get(field, "gemm")) for field in ("version", "format")]
        names += ["llm-awq"] if _name(common.get("backend")) in ("llm_awq", "llmawq") else []
        return method, next((name for name in names if name != "gemm"), "gemm")
    marlin = common.get("is_marlin_format")
    return method, "marlin" if marlin else _name(common.get("format", "gptq"))


def _name(value: Any) -> str:
    """Some tools save an enum as ``Class.MEMBER``."""
    return str(value).strip().lower().replace("-", "_").rpartition(".")[2]


def _canonical(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {_SYNONYMS.get(k, k): value for k, value in settings.items() if value is not None}
