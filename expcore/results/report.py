"""Does `expcore report`: fills in report.html, or draws the curves as a figure for a paper.

The figure is Matplotlib's, since a paper needs a PDF with embedded fonts.

A curve has at most 240 points, and its band spans every finite value of every seed. A confusion matrix of
over 30 classes becomes a list of the commonest mistakes. Up to 12 images come from the first seed.
"""

import base64
import io
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path, PurePosixPath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from expcore import __version__
from expcore.config.variants import BASE
from expcore.errors import UserError, listing, suggestion
from expcore.evaluation.mistakes import worst_mistakes
from expcore.results.compare import comparison_table, differences_table, footnotes, params_table
from expcore.results.placing import short_name
from expcore.results.plots import (
    COLOURS,
    Confusion,
    Curves,
    chart,
    is_logarithmic,
    line_style,
    load_confusions,
    load_curves,
)
from expcore.results.revisions import Result, Revision, RunFiles, commit_of, split_name
from expcore.results.staleness import load_current
from expcore.results.summary import parameters_table, score_caveats, seeds_table
from expcore.results.verdicts import all_metrics, compare, warnings
from expcore.runs.folder import Files
from expcore.util.atomic import replacing, write_text
from expcore.util.git import git
from expcore.util.secrets import redact
from expcore.util.text import Table, counted, interval, number, printable, setting

_MOST_CLASSES = 30
_MOST_MISTAKES = 15
_MOST_IMAGES = 12
_LONGEST_SIDE = 720
_SMALL_SIDE = 240  # Smaller images, such as digits, are enlarged by a whole factor.
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_MOST_WORST = 10

FIGURE_SUFFIXES = (".svg", ".pdf")
_PANEL = (3.3, 2.4)  # These inches fill one column of a two-column paper.
_LINES = ("-", "--", ":")
# Publishers refuse Type 3 fonts. The salt and the absent dates make the same curves give the same bytes.
_STYLE = {"font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "expcore", "text.parse_math": False}
_METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def write_report(root: Path, names: Sequence[str], output: Path, *, anyway: bool = False) -> None:
    """Write the page for `names`, or for the workspace and its variants. All are compared with the first."""
    base, *others = results = load_current(root, names, anyway=anyway)
    sections = [_section(root, index, result) for index, result in enumerate(results)]
    compared = compare(base, others, anyway=anyway)
    caveats = [f"{result.name}: {note}" for result in results for note in score_caveats(result.summary)]
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    templates.filters.update(number=number, interval=interval, setting=setting, counted=counted)
    page = templates.get_template("report.html").render(
        project=root.resolve().name,
        version=__version__,
        sections=sections,
        warnings=[*warnings(base, others, anyway=anyway), *caveats],
        metrics=all_metrics(results),
        comparisons=[
            (other.name, rows, comparison_table(base, other, rows), footnotes(rows))
            for other in others
            if (rows := compared[other.name])
        ],
        params=params_table(results),
        differences=[differences_table(base, other) for other in others],
        charts=_charts([section["curves"] for section in sections]),
        most_classes=_MOST_CLASSES,
        mistakes=_mistakes,
    )
    write_text(output, page)


def _section(root: Path, index: int, result: Result) -> dict[str, Any]:
    revision, summary = result.revision, result.summary
    files, commit = RunFiles(root, result), revision.commit
    trained, evaluated = files.trained(summary.seeds[0]), files.evaluated(summary.seeds[0])
    if commit is None and git("status", "--porcelain", "--", ".", cwd=root) == "":
        commit = commit_of(root, "HEAD")
    images, notes = _samples(trained, evaluated)
    if not (trained or evaluated):
        notes.append("Its runs are not on this machine, so any images are left out. `dvc pull` fetches them.")
    return {
        "name": result.name,
        "summary": summary,
        "style": Markup(line_style(index)),
        "curves": load_curves(root, revision),
        "confusions": load_confusions(root, revision),
        "worst": worst_mistakes(evaluated, _MOST_WORST),
        "samples": images,
        "sample_notes": notes,
        "seeds": seeds_table(summary),
        "parameters": parameters_table(summary),
        "facts": _facts(result, commit, files),
        "commands": _commands(revision, commit),
    }


def _charts(curves: Sequence[Curves]) -> list[Markup]:
    names = dict.fromkeys(name for own in curves for name in own)
    return [
        Markup(chart(name, {index: own[name] for index, own in enumerate(curves) if name in own}))
        for name in names
    ]


def _mistakes(confusion: Confusion) -> Table:
    wrong = [(pair, count) for pair, count in confusion.counts.items() if pair[0] != pair[1]]
    commonest = sorted(wrong, key=lambda cell: -cell[1])[:_MOST_MISTAKES]
    return Table(["actual", "predicted", "count"], [[*pair, f"{count:,}"] for pair, count in commonest])


def _samples(trained: Files, evaluated: Files) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a run's artifacts and the last of each logged image, with notes on any that are left out."""
    artifacts = _images(evaluated, "artifacts/")
    logged = _images(trained, "images/")
    latest = {PurePosixPath(name).parent: (name, path) for name, path in logged}
    chosen = [*latest.values(), *artifacts]
    shown, unreadable = [], []
    for name, path in chosen[:_MOST_IMAGES]:
        try:
            shown.append(_sample(name, path))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            unreadable.append(name)
    notes = []
    if len(chosen) > _MOST_IMAGES:
        notes.append(f"These are the first {_MOST_IMAGES} of {len(chosen)} images.")
    if unreadable:
        notes.append(f"Not readable as images: {listing(unreadable)}.")
    return shown, notes


def _images(files: Mapping[str, Path], folder: str) -> list[tuple[str, Path]]:
    return sorted(
        (name.removeprefix(folder), path)
        for name, path in files.items()
        if name.startswith(folder) and name.lower().endswith(_SUFFIXES)
    )


def _sample(name: str, path: Path) -> dict[str, Any]:
    with Image.open(path, formats=("PNG", "JPEG", "GIF", "WEBP")) as original:
        image = original.convert("RGBA")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    content = io.BytesIO()
    image.save(content, "PNG")
    scale = max(1, _SMALL_SIDE // max(image.size))
    return {"name": name, "png": base64.b64encode(content.getvalue()).decode(), "width": image.width * scale}


def _commands(revision: Revision, commit: str | None) -> list[tuple[str, str]]:
    """List the purpose and the text of each command that reproduces a revision."""
    if commit is None:
        return [("Rerun this workspace, which has uncommitted changes", "dvc repro --force")]
    variant = "" if revision.variant == BASE else f":{revision.variant}"
    restore = f"git checkout {commit[:12]}"
    if revision.baseline:
        experiment = shlex.quote(split_name(revision.name)[0])
        restore = f"git checkout {revision.baseline[:12]} && dvc exp apply {experiment}"
    return [
        ("Rerun it in a temporary folder and check the metrics", f"expcore verify {commit[:12]}{variant}"),
        ("Rerun it in the workspace", f"{restore} && dvc repro --force --pull"),
    ]


def _facts(result: Result, commit: str | None, files: RunFiles) -> dict[str, str]:
    """Return the page's lines of provenance."""
    record = result.summary.record
    environments = [run.environment for run in record.runs]
    runs = list(filter(None, map(files.provenance, result.summary.seeds)))
    seconds = sum(run.seconds for run in runs)

    def environment(*keys: str) -> str:
        return _distinct(
            ", ".join(str(found[key]) for key in keys if found.get(key)) for found in environments
        )

    rows = {
        "commit": commit or "not committed",
        "started from": result.revision.baseline or "",
        "repository": _distinct(run.git.remote for run in runs if run.git),
        "seeds": ", ".join(map(str, result.summary.seeds)),
        "steps": _distinct(f"{run.steps:,}" for run in record.runs),
        "data": f"{record.params.get('data.path')} ({record.data[:16]})" if record.data else "",
        "examples": ", ".join(f"{size:,} {split}" for split, size in record.sizes.items() if size),
        "weights (SHA-256)": listing((run.weights[:12] for run in record.runs), 10),
        "first started": min((start.time for run in runs for start in run.starts), default=""),
        "training time": f"{seconds:,.1f} s over all seeds" if seconds else "",
        "host": _distinct(run.host for run in runs),
        "device": environment("device", "gpu"),
        "CUDA, cuDNN": environment("cuda", "cudnn"),
        "CPU": environment("cpu", "cpu_capability"),
        "threads, processes": environment("threads", "processes"),
        "Python": environment("python", "system"),
        "packages": _distinct(
            ", ".join(f"{name} {version}" for name, version in found.get("packages", {}).items())
            for found in environments
        ),
    }
    return {name: value for name, value in rows.items() if value}


def _distinct(values: Iterable[str | None]) -> str:
    return "; ".join(dict.fromkeys(value for value in values if value))


def write_figure(
    root: Path, names: Sequence[str], metrics: Sequence[str], output: Path, *, anyway: bool = False
) -> None:
    """Draw a panel for each metric, or by default for the two losses."""
    results = load_current(root, names, anyway=anyway)
    curves = {short_name(result): load_curves(root, result.revision) for result in results}
    known = list(dict.fromkeys(metric for own in curves.values() for metric in own))
    for metric in metrics:
        if metric not in known:
            raise UserError(f"--metric: no history has {metric!r}.{suggestion(metric, known)}")
    if not known:
        raise UserError("Nothing was logged in these runs, so there is no curve to draw.")
    stale = [short_name(result) for result in results if result.stale]
    panels = metrics or [loss for loss in ("train/loss", "val/loss") if loss in known] or known[:1]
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
            series = [own.get(metric, []) for own in curves.values()]
            for index, (name, points) in enumerate(zip(curves, series, strict=True)):
                if points:
                    lap, colour = divmod(index, len(COLOURS))
                    steps, means, lows, highs = zip(*map(astuple, points), strict=True)
                    style = ("o" if len(points) == 1 else "") + _LINES[lap % len(_LINES)]
                    axes.fill_between(steps, lows, highs, color=COLOURS[colour], alpha=0.16, linewidth=0)
                    (lines[name],) = axes.plot(steps, means, style, color=COLOURS[colour], linewidth=1)
            if is_logarithmic(metric, [point for points in series for point in points]):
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
