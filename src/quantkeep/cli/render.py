"""Reports as text for a terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantkeep.api.reports import InspectReport, VerifyReport
from quantkeep.errors import listing

if TYPE_CHECKING:
    from quantkeep.api.converting import ConvertReport


def printable(text: str) -> str:
    """Escape what a terminal would obey, since names come from a stranger's file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def inspection(report: InspectReport) -> str:
    rows = [("layer", "scheme", "shape", "size", "bits/weight", "")]
    rows += [
        (
            layer.name,
            layer.scheme,
            _shape(layer.shape),
            size(layer.nbytes),
            _bits(layer.bits_per_weight),
            f"tied to {layer.tied_to}" if layer.tied_to else "",
        )
        for layer in report.layers
    ]
    quantized = sum(layer.quantized for layer in report.layers)
    rows.append(
        (
            f"total: {_counted(len(report.layers), 'layer')}",
            f"{quantized} quantized",
            _counted(report.weights, "weight"),
            size(report.nbytes),
            _bits(report.bits_per_weight),
            "",
        )
    )
    origin = "safetensors from another tool"
    if report.format_version is not None:
        libraries = ", ".join(f"{name} {version}" for name, version in report.libraries.items())
        origin = f"quantkeep format {report.format_version}, saved with {libraries}"
    lines = [printable(f"{report.path}: {_counted(len(report.files), 'file')}, {origin}"), ""]
    lines += _table(rows, right=(3, 4))
    if report.other_bytes:
        lines.append(f"other state: {size(report.other_bytes)}")
    return "\n".join(lines)


def verification(report: VerifyReport) -> str:
    extent = f"{_counted(report.tensors, 'tensor')} in {_counted(report.files, 'file')}"
    verdict = (
        "OK, every checksum matches"
        if report.checksummed
        else "structure OK. Another tool wrote it without checksums, so only the structure "
        "could be checked"
    )
    return printable(f"{report.path}: {verdict} ({extent}, {size(report.nbytes)})")


def conversion(destination: str, report: "ConvertReport") -> str:
    converted, kept = (
        _counted(len(report.converted), "weight"),
        _counted(len(report.kept), "tensor"),
    )
    lines = [f"{destination}: converted {converted} and kept {kept}"]
    if report.dropped:
        lines.append(f"dropped the activation scales of {listing(report.dropped)}")
    lines += [
        f"{name}: {reason}" for name, reason in report.losses.items() if name not in report.dropped
    ]
    worst = sorted(report.errors.items(), key=lambda item: -item[1])
    if worst:
        lines.append(f"{_counted(len(worst), 'weight')} changed, each by at most:")
        lines += _table([(f"  {key}", f"{error:.3g}") for key, error in worst], right=(1,))
    return "\n".join(map(printable, lines))


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if at in right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _bits(bits: float | None) -> str:
    return "-" if bits is None else f"{bits:.2f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
