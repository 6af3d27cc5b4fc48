"""Reports as text for a terminal."""

import json
import math
import platform
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec
from humanize import naturalsize
from tabulate import tabulate

import quantkeep
from quantkeep import versions
from quantkeep.api.reports import InspectReport, VerifyReport
from quantkeep.container.layers import LayerReport
from quantkeep.container.side_files import WEIGHTS, matches
from quantkeep.errors import listing, masked

if TYPE_CHECKING:
    from quantkeep.api.checking import CheckReport
    from quantkeep.api.comparing import DiffReport, LayerDiff
    from quantkeep.api.outputs import OutputDiff
    from quantkeep.writers.plan import ConvertReport

_WORST = 20
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def printable(text: str) -> str:
    """Escape what a terminal would obey, since names come from a stranger's file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inspection(report: InspectReport, every: bool) -> str:
    rows = [("layer", "scheme", "shape", "size", "bits/weight", "")]
    rows += [
        (
            layer.name,
            layer.scheme,
            _shape(layer.shape),
            naturalsize(layer.nbytes),
            _bits(layer.bits_per_weight),
            f"tied to {layer.tied_to}" if layer.tied_to else "",
        )
        for layer in (report.layers if every else _folded(report.layers))
    ]
    rows.append(_total("total", report))
    if report.models:
        rows[-1:-1] = [("",) * 6, *(_total(name, own) for name, own in report.models.items())]
    origin = "written by another tool"
    if report.format_version is not None:
        libraries = ", ".join(f"{name} {version}" for name, version in report.libraries.items())
        origin = f"quantkeep format {report.format_version}, saved with {libraries}"
    lines = [printable(f"{report.path}: {_counted(len(report.files), 'file')}, {origin}"), ""]
    lines += _table(rows, right=(3, 4))
    if report.other_bytes:
        lines.append(f"other state: {naturalsize(report.other_bytes)}")
    return "\n".join(lines)


def _total(title: str, report: InspectReport) -> tuple[str, str, str, str, str, str]:
    return (
        f"{title}: {_counted(len(report.layers), 'layer')}",
        f"{sum(layer.quantized for layer in report.layers)} quantized",
        _counted(report.weights, "weight"),
        naturalsize(report.nbytes),
        _bits(report.bits_per_weight),
        "",
    )


def verification(report: VerifyReport) -> str:
    if report.models:
        return "\n".join(map(verification, report.models.values()))
    extent = f"{_counted(report.tensors, 'tensor')} in {_counted(report.files, 'file')}"
    verdict = (
        "OK, every checksum matches"
        if report.checksummed
        else "structure OK. Another tool wrote it without checksums, so only the structure "
        "could be checked"
    )
    if report.edited:
        verdict = f"the weights are whole, but {listing(report.edited)} changed after the save"
    return printable(f"{report.path}: {verdict} ({extent}, {naturalsize(report.nbytes)})")


def verdicts(report: "CheckReport") -> str:
    if report.models:
        return "\n".join(map(verdicts, report.models.values()))
    lines = [f"{report.path}: {report.format}"]
    titles: dict[str | None, str] = {name: f"{name} {x}" for name, x in report.runtimes.items()}
    for runtime, title in (titles or {None: "every runtime"}).items():
        found = [objection for objection in report.objections if objection.runtime == runtime]
        lines.append(f"{title}: {_counted(len(found), 'objection') if found else 'OK'}")
        for objection in found:
            outcome = "WRONG OUTPUTS, with no error" if objection.silent else "does not load"
            kinds = Counter(map(kind_of, objection.layers))
            single = {kind_of(name): name for name in objection.layers}
            names = [single[kind] if n == 1 else f"{kind} (x{n})" for kind, n in kinds.items()]
            lines.append(f"  {outcome}: {objection.cause}")
            lines += [f"    layers: {listing(names, 4)}"] * bool(names)
            lines.append(f"    remedy: {objection.remedy}")
    return "\n".join(map(printable, [*lines, *report.caveats]))


def conversion(destination: str, verb: str, report: "ConvertReport") -> str:
    lines = [f"{masked(destination)}: {_outcome(verb, report)}"]
    lines += [f"  {name}: {_outcome(verb, own)}" for name, own in report.models.items()]
    lines += [f"merged the adapter into {report.base}"] * bool(report.base)
    # A tokenizer and the like go without saying.
    notable = [n for n in report.carried if "/" in n or matches(n, WEIGHTS)]
    notable = [name for name in notable if name.partition("/")[0] not in report.models]
    if tops := dict.fromkeys("".join(name.partition("/")[:2]) for name in notable):
        lines.append(f"carried over {listing(tops)}")
    if report.left_out:
        lines.append(f"left out {listing(report.left_out)}")
    if report.dropped:
        lines.append(f"dropped the activation quantization of {listing(report.dropped)}")
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.losses.items():
        if name not in report.dropped:
            by_reason.setdefault(reason, []).append(name)
    lines += [f"{listing(names, 3)}: {reason}" for reason, names in by_reason.items()]
    if worst := sorted(report.errors.items(), key=lambda item: -item[1]):
        lines.append(f"{_counted(len(worst), 'weight')} changed, the worst by at most:")
        lines += _table([(f"  {key}", f"{error:.3g}") for key, error in worst[:_WORST]], right=(1,))
    return "\n".join(map(printable, [*lines, *report.notes]))


def _outcome(verb: str, report: "ConvertReport") -> str:
    converted = _counted(len(report.converted), "weight")
    sizes = f"{naturalsize(report.size_before)} -> {naturalsize(report.size_after)}"
    return f"{verb} {converted} and kept {_counted(len(report.kept), 'tensor')}, {sizes}"


def comparison(report: "DiffReport", every: bool) -> str:
    changed = [layer for layer in report.layers if layer.max_error]
    lines = [
        f"only in {path}: {listing(names, len(names) if every else 8)}"
        for path, names in zip(report.paths, (report.missing, report.extra), strict=True)
        if names
    ]
    if (path := report.activations_only_in) and not report.outputs:
        lines.append(f"only {path} quantizes activations, so its outputs may differ")
    schemes = Counter(layer.schemes for layer in report.layers if len(set(layer.schemes)) > 1)
    lines += [f"{a} -> {b}: {_counted(count, 'tensor')}" for (a, b), count in schemes.items()]
    shown = changed if every else changed[:_WORST]
    rows = [
        (layer.name, " -> ".join(dict.fromkeys(layer.schemes)), *_errors(layer)) for layer in shown
    ]
    if rows:
        lines += ["", *_table([("layer", "scheme", "max error", "SNR"), *rows], right=(2, 3))]
        lines += [f"and {len(changed) - len(shown):,} more (--all)"] * (len(shown) < len(changed))
        lines.append("")
    lines += [f"{name}: {_agreement(own)}" for name, own in report.models.items()]
    lines.append(_agreement(report))
    if outputs := report.outputs:
        extent = f"{_counted(outputs.tokens, 'token')}, in windows of {outputs.window:,}"
        lines += ["", f"on the text ({outputs.task}: {extent})"]
        lines += [f"  {line}" for line in _table(output_figures(outputs), right=())]
        sides = zip(report.paths, outputs.activations_run, outputs.activations_not_run, strict=True)
        for path, run, others in sides:
            lines += [f"{path} ran with quantized inputs in {_counted(run, 'layer')}"] * bool(run)
            if others:
                lines.append(
                    f"{path} also quantizes the activations of {listing(others, 3)}. That could "
                    "not be run, so these figures leave its cost out"
                )
    return "\n".join(map(printable, lines)).strip()


def _agreement(report: "DiffReport") -> str:
    changed = sum(bool(layer.max_error) for layer in report.layers)
    verdict = f"{changed:,} of" if changed else "the values are equal in all"
    return f"{verdict} {_counted(report.compared, 'shared tensor')}{' differ' * bool(changed)}"


def output_figures(outputs: "OutputDiff") -> list[tuple[str, str]]:
    return [
        ("KL divergence", f"{outputs.kl_divergence:.4g}"),
        ("top-1 agreement", f"{outputs.top1_agreement:.1%}"),
        ("perplexity", " -> ".join(f"{value:.5g}" for value in outputs.perplexities)),
    ]


def _errors(layer: "LayerDiff") -> tuple[str, str]:
    if layer.shapes[0] != layer.shapes[1]:
        return " -> ".join(map(_shape, layer.shapes)), "-"
    return f"{layer.max_error:.3g}", f"{layer.snr_db:.1f} dB" if math.isfinite(
        layer.snr_db
    ) else "-"


def as_json(report: object) -> str:
    """Keys keep their order, text is ASCII, and a number that is not finite is null."""
    return json.dumps(msgspec.json.decode(msgspec.json.encode(report)), indent=2)


def kind_of(name: str) -> str:
    """A name with ``*`` for each index."""
    return _INDEX.sub("*", name)


def _folded(layers: Sequence[LayerReport]) -> Iterator[LayerReport]:
    """Merge the layers that differ only in their indices."""
    alike: dict[object, list[LayerReport]] = {}
    for layer in layers:
        key = (kind_of(layer.name), layer.scheme, layer.shape, layer.nbytes, layer.tied_to)
        alike.setdefault(key, []).append(layer)
    for first, *rest in alike.values():
        name = f"{kind_of(first.name)} (x{len(rest) + 1})" if rest else first.name
        yield replace(first, name=name, nbytes=first.nbytes * (len(rest) + 1))


def environment() -> str:
    rows = [("library", "installed", "supported", "")]
    rows += [
        (
            name,
            versions.installed_version(name) or "-",
            versions.supported(name),
            versions.standing(name),
        )
        for name in versions.WINDOWS
    ]
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return "\n".join([f"quantkeep {quantkeep.__version__}, {system}", *_table(rows, ())])


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    sides = ["right" if at in right else "left" for at in range(len(cells[0]))]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True).splitlines()


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _bits(bits: float | None) -> str:
    return "-" if bits is None else f"{bits:.2f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
