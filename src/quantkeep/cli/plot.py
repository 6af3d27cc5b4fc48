"""Drawing a diff: the error of each layer, by depth."""

import io
import math
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantkeep.cli.render import kind_of, printable
from quantkeep.container import system
from quantkeep.errors import LibraryError, UsageError

if TYPE_CHECKING:
    from quantkeep.api.comparing import DiffReport, LayerDiff

_FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000", "#F0E442")
_NAMED = 3


def require_drawable(path: str) -> None:
    """Fail before the comparison, which may take long."""
    if Path(path).suffix.lower() not in _FORMATS or not Path(path).parent.is_dir():
        raise UsageError(f"The plot {path} must be a .png, .svg or .pdf in a folder that exists.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise LibraryError("A plot needs matplotlib. Run `pip install quantkeep[plot]`.") from None


def draw(report: "DiffReport", path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Names come from a stranger's file, so none is read as markup.
    plain = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with matplotlib.rc_context(plain), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((11, 4.8), dpi=130, layout="constrained")
        _draw_errors(figure.subplots(), report)
        figure.savefig(image := io.BytesIO(), format=Path(path).suffix.lower()[1:])
    staged = Path(path).with_name(f".{Path(path).name}.new")
    with system.reporting(f"write {path}"):
        try:
            staged.write_bytes(image.getvalue())
            os.replace(staged, path)
        finally:
            staged.unlink(missing_ok=True)


def _percent(layer: "LayerDiff") -> float:
    return 100 * 10 ** (-layer.snr_db / 20)


def _short(text: str, most: int = 60) -> str:
    text = printable(text)
    return text if len(text) <= most else "..." + text[3 - most :]


def _draw_errors(axes: Any, report: "DiffReport") -> None:
    layers = [layer for layer in report.layers if math.isfinite(layer.snr_db)]
    kinds = Counter(kind_of(layer.name) for layer in sorted(layers, key=lambda x: x.position))
    colours = dict(zip((k for k, n in kinds.most_common() if n > 1), _COLOURS, strict=False))
    marks, labels = [], []
    for kind in [*colours, None]:
        found = [
            x
            for x in layers
            if (kind_of(x.name) == kind if kind else kind_of(x.name) not in colours)
        ]
        if found:
            colour = colours.get(kind or "", "#888888")
            x, y = [layer.position for layer in found], list(map(_percent, found))
            axes.vlines(x, 0, y, colour, linewidth=0.8, alpha=0.45)
            marks.append(axes.scatter(x, y, 16, colour, zorder=3))
            labels.append(_short(kind or "other", 45).removesuffix(".weight"))
    top = max(map(_percent, layers), default=1)
    for rank, layer in enumerate(layers[:_NAMED]):
        axes.annotate(
            f"{_short(layer.name)} ({layer.snr_db:.1f} dB)",
            (layer.position, _percent(layer)),
            (layer.position, top * (1.22 - 0.06 * rank)),
            ha="left" if layer.position < report.compared / 2 else "right",
            arrowprops={"arrowstyle": "-", "color": "#999999", "linewidth": 0.6},
        )
    if colours:
        axes.figure.legend(marks, labels, loc="outside right center", frameon=False)
    apart = sum(layer.snr_db == -math.inf for layer in report.layers)
    apart += len(report.missing) + len(report.extra)
    note = f"{len(layers):,} of {report.compared:,} tensors differ by a measurable amount"
    note += f", and {apart:,} cannot be compared" * bool(apart)
    axes.set_title(
        f"{_short(report.paths[1])} against {_short(report.paths[0])}\n{note}", loc="left"
    )
    axes.set(xlabel="tensor, by name and depth", ylabel="RMS error, % of the weight's RMS")
    axes.set(xlim=(-1, max(report.compared, 1)), ylim=(0, top * 1.3))
    axes.spines[["top", "right"]].set_visible(False)
