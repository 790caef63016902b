"""Draws learning curves as an SVG or PDF figure for a paper, with Matplotlib."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from expcore.errors import UserError, listing, suggestion
from expcore.results.revisions import read_file
from expcore.results.staleness import load_current
from expcore.results.summary.curves import COLOURS, Curves, is_logarithmic
from expcore.results.summary.plots import CURVES, parse_curves
from expcore.results.table.grid import short_name
from expcore.util.atomic import replacing
from expcore.util.text import printable

SUFFIXES = (".svg", ".pdf")
_PANEL = (3.3, 2.4)  # These inches fill one column of a two-column paper.
_DASHES = ("-", "--", ":")
# Publishers refuse Type 3 fonts. The salt and the absent dates make the same curves give the same bytes.
_STYLE = {"font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "expcore", "text.parse_math": False}
_METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def write_figure(
    root: Path, names: Sequence[str], metrics: Sequence[str], output: Path, *, anyway: bool = False
) -> None:
    """Draw a panel for each metric, or by default for the two losses."""
    results = load_current(root, names, anyway=anyway)
    curves = {
        short_name(each): parse_curves(read_file(root, each.revision, CURVES) or b"metric\n", each.name)
        for each in results
    }
    known = list(dict.fromkeys(metric for each in curves.values() for metric in each))
    for metric in metrics:
        if metric not in known:
            raise UserError(f"--metric: no history has {metric!r}.{suggestion(metric, known)}")
    if not known:
        raise UserError("Nothing was logged in these runs, so there is no curve to draw.")
    stale = [short_name(each) for each in results if each.stale]
    panels = metrics or [each for each in ("train/loss", "val/loss") if each in known] or known[:1]
    _draw(curves, panels, f"Stale results: {listing(stale)}" if stale else None, output)


def _draw(curves: Mapping[str, Curves], metrics: Sequence[str], mark: str | None, output: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import FuncFormatter, NullFormatter
    except ModuleNotFoundError:
        raise UserError("A figure needs Matplotlib. Install it with `pip install matplotlib`.") from None

    columns = min(len(metrics), 2)
    rows = math.ceil(len(metrics) / columns)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure, lines = Figure((_PANEL[0] * columns, _PANEL[1] * rows), layout="constrained"), {}
        for place, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step", ylabel=printable(metric))
            axes.spines[["top", "right"]].set_visible(False)
            for index, (name, each) in enumerate(curves.items()):
                if points := each.get(metric):
                    lap, colour = divmod(index, len(COLOURS))
                    steps, style = [point.step for point in points], _DASHES[lap % len(_DASHES)]
                    band = [point.low for point in points], [point.high for point in points]
                    axes.fill_between(steps, *band, color=COLOURS[colour], alpha=0.16, linewidth=0)
                    means, marker = [point.mean for point in points], "o" if len(points) == 1 else ""
                    lines[name] = axes.plot(steps, means, marker + style, color=COLOURS[colour], linewidth=1)[
                        0
                    ]
            if is_logarithmic(metric, [point for each in curves.values() for point in each.get(metric, ())]):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                axes.yaxis.set_minor_formatter(NullFormatter())
        if len(lines) > 1:
            labels = [printable(name) for name in lines]
            figure.legend(
                list(lines.values()), labels, loc="outside upper center", ncols=2 * columns, frameon=False
            )
        if mark:
            figure.supxlabel(printable(mark), color="red")
        suffix = output.suffix.lower()
        with replacing(output) as partial:
            figure.savefig(partial, format=suffix[1:], metadata=_METADATA[suffix], bbox_inches="tight")
