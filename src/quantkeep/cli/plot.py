"""Drawing a diff: a grid of depth by kind of layer, for each stack of blocks."""

import io
import math
import os
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quantkeep.cli.render import output_figures, printable
from quantkeep.container import system
from quantkeep.errors import LibraryError, UsageError

if TYPE_CHECKING:
    from quantkeep.api.comparing import DiffReport, LayerDiff

_FORMATS = (".png", ".svg", ".pdf")
_DEPTH = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_ONE_OF_MANY = re.compile(r"(s\.|expert_)\d+(?![^.])")
_NAMED = 5
_MOST_PANELS, _MOST_ROWS, _MOST_DEPTH = 12, 48, 256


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

    # Names come from a stranger's file, so none is read as markup.
    plain = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with matplotlib.rc_context(plain), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore")
        figure_of(report).savefig(image := io.BytesIO(), format=Path(path).suffix.lower()[1:])
    staged = Path(path).with_name(f".{Path(path).name}.new")
    with system.reporting(f"write {path}"):
        try:
            staged.write_bytes(image.getvalue())
            os.replace(staged, path)
        finally:
            staged.unlink(missing_ok=True)


class _Place(NamedTuple):
    stack: str | None
    """What precedes the block's number, or ``None`` for a tensor outside any numbered block."""
    kind: str
    depth: int


_Cells = dict[_Place, list["LayerDiff"]]
"""The tensors at each place, the worst first."""


def _place_of(name: str) -> _Place:
    """The first number is the depth. Later ones merge where they count a list, as of experts."""
    name = name.removesuffix(".weight")
    if (number := _DEPTH.search(name)) is None:
        return _Place(None, name, 0)
    stack, kind = name[: number.start()], name[number.end() + 1 :]
    return _Place(stack, _ONE_OF_MANY.sub(r"\1*", kind) or "weight", int(number[0]))


def figure_of(report: "DiffReport") -> Any:
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

    changed = [layer for layer in report.layers if layer.max_error]
    cells: _Cells = {}
    for layer in changed:
        cells.setdefault(_place_of(layer.name), []).append(layer)
    panels, hidden = _panels(cells)
    heights = [len(kinds) + 0.5 for kinds in panels.values()]
    worst = [layers[0] for layers in cells.values() if math.isfinite(layers[0].snr_db)][:_NAMED]
    height = 1 + 0.28 * sum(heights) + 0.65 * len(panels) + 0.2 * len(worst)
    figure = Figure((11, height), dpi=130, layout="constrained")
    figure.suptitle(_heading(report, len(changed), hidden), x=0.01, ha="left", fontsize=10)
    if not panels:
        return figure
    errors = sorted(e for layers in cells.values() if math.isfinite(e := _percent(layers[0])))
    # Layers often differ by little, so the colours span their errors, and do not start at zero.
    low, high = (errors[len(errors) // 10], errors[-1]) if errors else (0, 1)
    colours = colormaps["YlOrRd"].with_extremes(over="black", bad="#EEEEEE")
    scale = ScalarMappable(Normalize(low if low < high else 0, high or 1), colours)
    every = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    ranks = {layer.name: str(rank) for rank, layer in enumerate(worst, 1)}
    for axes, (stack, kinds) in zip(every, panels.items(), strict=True):
        own = {p: layers for p, layers in cells.items() if p.stack == stack and p.kind in kinds}
        (_draw_bars if stack is None else _draw_grid)(axes, kinds, own, scale, ranks)
        most = Counter[str]()
        for place, layers in own.items():
            most[place.kind] = max(most[place.kind], len(layers))
        labels = [_short(k, 45) + f" (worst of {most[k]})" * (most[k] > 1) for k in kinds]
        axes.set_yticks(range(len(kinds)), labels)
        axes.set_ylim(len(kinds) - 0.5, -0.5)
        axes.set_title(
            "not in a numbered block" if stack is None else f"{_short(stack)}N",
            loc="left",
            fontsize=9,
            fontweight="bold",
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    if errors:
        bar = figure.colorbar(scale, ax=every, fraction=0.03, pad=0.015, aspect=6 * height)
        bar.set_label("error, % of the weight (RMS)")
    lines = [f"{ranks[x.name]}   {_percent(x):.3g}%   {_short(x.name, 110)}" for x in worst]
    figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=9, linespacing=1.4)
    return figure


def _panels(cells: _Cells) -> tuple[dict[str | None, list[str]], int]:
    """Return the rows of each stack, and how many better ones had no room."""
    every = dict.fromkeys((place.stack, place.kind) for place in cells)
    stacks = list(dict.fromkeys(stack for stack, _ in every))[:_MOST_PANELS]
    rows = [row for row in every if row[0] in stacks][:_MOST_ROWS]
    panels: dict[str | None, list[str]] = {}
    for stack, kind in sorted(rows, key=lambda row: (row[0] is None, row[0] or "", row[1])):
        panels.setdefault(stack, []).append(kind)
    return panels, len(every) - len(rows)


def _draw_grid(
    axes: Any, kinds: list[str], cells: _Cells, scale: Any, ranks: dict[str, str]
) -> None:
    depths = sorted({place.depth for place in cells})
    depths = list(range(depths[-1] + 1)) if depths[-1] < _MOST_DEPTH else depths
    columns = {depth: at for at, depth in enumerate(depths)}
    grid = [[math.nan] * len(depths) for _ in kinds]
    for place, (layer, *_) in cells.items():
        x, y = columns[place.depth], kinds.index(place.kind)
        grid[y][x] = min(_percent(layer), 2 * scale.norm.vmax)
        if mark := ranks.get(layer.name, "" if math.isfinite(layer.snr_db) else "x"):
            ink = "white" if scale.norm(grid[y][x]) > 0.6 else "black"
            axes.text(x, y, mark, color=ink, ha="center", va="center", fontweight="bold")
    gaps = {"edgecolors": "white", "linewidth": 1 if len(depths) <= 100 else 0}
    edges = ([at - 0.5 for at in range(len(side) + 1)] for side in (depths, kinds))
    axes.pcolormesh(*edges, grid, cmap=scale.cmap, norm=scale.norm, **gaps)
    step = -(-len(depths) // 32)
    axes.set_xticks(range(0, len(depths), step), map(str, depths[::step]))


def _draw_bars(
    axes: Any, kinds: list[str], cells: _Cells, scale: Any, ranks: dict[str, str]
) -> None:
    top = scale.norm.vmax
    for place, (layer, *_) in cells.items():
        error, y = _percent(layer), kinds.index(place.kind)
        axes.barh(y, min(error, top), color=scale.to_rgba(min(error, 2 * top)), edgecolor="#BBBBBB")
        text = f"{error:.3g}%" if math.isfinite(error) else "not comparable"
        text += f"  ({ranks[layer.name]})" if layer.name in ranks else ""
        axes.text(min(error, top), y, f" {text}", va="center")
    axes.set(xlim=(0, 1.2 * top), xticks=[])


def _heading(report: "DiffReport", changed: int, hidden: int) -> str:
    notes = [f"{changed:,} of {report.compared:,} tensors differ"]
    if not changed:
        notes = [f"The values are equal in all {report.compared:,} shared tensors"]
    if lone := len(report.missing) + len(report.extra):
        notes.append(f"{lone:,} are on one side only")
    if hidden:
        notes.append(f"{hidden:,} rows with smaller errors are not shown")
    lines = [
        f"{_short(report.paths[1])} against {_short(report.paths[0])}",
        ", and ".join(notes) + ".",
    ]
    if changed:
        lines[1] += " Grey is equal or absent."
    if any(layer.snr_db == -math.inf for layer in report.layers):
        lines[1] += " Black cannot be compared."
    if report.outputs:
        lines.append(", ".join(" ".join(row) for row in output_figures(report.outputs)))
    return "\n".join(lines)


def _percent(layer: "LayerDiff") -> float:
    return 100 * 10 ** min(-layer.snr_db / 20, 100) if math.isfinite(layer.snr_db) else math.inf


def _short(text: str, most: int = 60) -> str:
    text = printable(text)
    return text if len(text) <= most else "..." + text[3 - most :]
