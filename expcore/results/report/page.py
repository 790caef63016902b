"""Gathers what the report shows of each result, and fills in the page's template."""

import base64
import io
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from expcore import __version__
from expcore.config.variants import BASE
from expcore.errors import listing
from expcore.results.compare.command import (
    comparison_table,
    differences_table,
    footnotes,
    params_table,
)
from expcore.results.compare.comparison import all_metrics, compare, warnings
from expcore.results.report.mistakes import worst_mistakes
from expcore.results.revisions import Result, Revision, commit_of, read_file, split_name
from expcore.results.run_files import Files, RunFiles
from expcore.results.staleness import load_current
from expcore.results.summary.curves import Curves, chart, line_style
from expcore.results.summary.plots import CONFUSION, CURVES, Confusion, parse_confusions, parse_curves
from expcore.results.summary.scores import parameters_table, score_caveats, seeds_table
from expcore.runs.metadata import Provenance
from expcore.util.atomic import write_text
from expcore.util.git import git
from expcore.util.secrets import redact
from expcore.util.text import Table, counted, interval, number, setting

_MOST_CLASSES = 30
_MOST_MISTAKES = 15
_MOST_IMAGES = 12
_LONGEST_SIDE = 720
_SMALL_SIDE = 240  # Smaller images, such as digits, are enlarged by a whole factor.
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def write_report(root: Path, names: Sequence[str], output: Path, *, anyway: bool = False) -> None:
    """Write the page for `names`, or for the workspace and its variants. All are compared with the first."""
    base, *others = results = load_current(root, names, anyway=anyway)
    sections = [_section(root, index, each) for index, each in enumerate(results)]
    compared = compare(base, others, anyway=anyway)
    caveats = [f"{each.name}: {note}" for each in results for note in score_caveats(each.summary)]
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    templates.filters.update(number=number, interval=interval, setting=setting, counted=counted)
    page = templates.get_template("page.html").render(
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
    revision, name, summary = result.revision, result.name, result.summary
    curves, confusions = (read_file(root, revision, path) for path in (CURVES, CONFUSION))
    files, commit = RunFiles(root, result), revision.commit
    trained, evaluated = files.trained(summary.seeds[0]), files.evaluated(summary.seeds[0])
    if commit is None and git("status", "--porcelain", "--", ".", cwd=root) == "":
        commit = commit_of(root, "HEAD")
    images, notes = _samples(trained, evaluated)
    if not (trained or evaluated):
        notes.append("Its runs are not on this machine, so any images are left out. `dvc pull` fetches them.")
    return {
        "name": name,
        "summary": summary,
        "style": Markup(line_style(index)),
        "curves": parse_curves(curves, name) if curves else {},
        "confusions": parse_confusions(confusions, name) if confusions else {},
        "worst": worst_mistakes(evaluated),
        "samples": images,
        "sample_notes": notes,
        "seeds": seeds_table(summary),
        "parameters": parameters_table(summary),
        "facts": _facts(result, commit, files),
        "commands": _commands(revision, commit),
    }


def _charts(curves: Sequence[Curves]) -> list[Markup]:
    names = dict.fromkeys(name for each in curves for name in each)
    return [
        Markup(chart(name, {index: each[name] for index, each in enumerate(curves) if name in each}))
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
    notes = (
        [f"These are the first {_MOST_IMAGES} of {len(chosen)} images."] if len(chosen) > _MOST_IMAGES else []
    )
    return shown, notes + ([f"Not readable as images: {listing(unreadable)}."] if unreadable else [])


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
    record = result.summary.record
    environments = [run.environment for run in record.runs]
    runs = []
    for seed in result.summary.seeds:
        with suppress(KeyError, OSError, ValueError):  # The cache may lack the file, or hold a damaged one.
            path = files.trained(seed)[Provenance.FILE]
            runs.append(Provenance.model_validate_json(path.read_bytes()))
    seconds = sum(run.seconds for run in runs)

    def environment(*keys: str) -> str:
        return _each(", ".join(str(each[key]) for key in keys if each.get(key)) for each in environments)

    rows = {
        "commit": commit or "not committed",
        "started from": result.revision.baseline or "",
        "repository": _each(run.git.remote for run in runs if run.git),
        "seeds": ", ".join(map(str, result.summary.seeds)),
        "steps": _each(f"{run.steps:,}" for run in record.runs),
        "data": f"{record.params.get('data.path')} ({record.data[:16]})" if record.data else "",
        "examples": ", ".join(f"{size:,} {split}" for split, size in record.sizes.items() if size),
        "weights (SHA-256)": listing((run.weights[:12] for run in record.runs), 10),
        "first started": min((start.time for run in runs for start in run.starts), default=""),
        "training time": f"{seconds:,.1f} s over all seeds" if seconds else "",
        "host": _each(run.host for run in runs),
        "device": environment("device", "gpu"),
        "CUDA, cuDNN": environment("cuda", "cudnn"),
        "CPU": environment("cpu", "cpu_capability"),
        "threads, processes": environment("threads", "processes"),
        "Python": environment("python", "system"),
        "packages": _each(
            ", ".join(f"{name} {version}" for name, version in each.get("packages", {}).items())
            for each in environments
        ),
    }
    return {name: value for name, value in rows.items() if value}


def _each(values: Iterable[str | None]) -> str:
    return "; ".join(dict.fromkeys(value for value in values if value))
