"""Parses the arguments of the commands that read results and use trained models."""

import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from expcore.errors import EXIT_MISTAKE, UserError, listing, suggestion
from expcore.util import text

_RUN = "A run such as wide-0 or HEAD:wide-0, a variant, a DVC experiment or a git revision."
_RESULTS = "Variants such as wide or HEAD:wide, DVC experiments, git revisions or `workspace`."
T = TypeVar("T")
Names = Annotated[
    list[str] | None, typer.Argument(help=f"{_RESULTS} By default, the workspace and its variants.")
]
Seed = Annotated[list[int] | None, typer.Option(help="By default, the first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
AsMarkdown = Annotated[bool, typer.Option("--md", help="Print Markdown.")]
Anyway = Annotated[
    bool,
    typer.Option(
        "--anyway", help="Go on despite stale results or differing environments, and mark the output."
    ),
]


def verify(
    revision: Annotated[
        str, typer.Argument(metavar="NAME", help=f"{_RUN} A bare run or variant is HEAD's.")
    ] = "HEAD",
    exact: Annotated[
        bool, typer.Option("--exact", help="Accept only identical results and a current dvc.lock.")
    ] = False,
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Check the records, the first steps and the weights, with no rerun."),
    ] = False,
    steps: Annotated[
        int | None, typer.Option(min=1, help="The steps that --quick replays. By default, 100.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="cpu|cuda|mps", help="By default, the results' own, or else the CPU."),
    ] = None,
    seeds: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="Rerun only these seeds, such as 0,2.")
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=X", help="How far a metric or pattern may move. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also append a Markdown summary to this file.")
    ] = None,
) -> None:
    """Rerun a revision from nothing, and check that its committed results come out again.

    Exits with 0 if they do, 1 if they differ or are stale, and 2 if it could not run.

    Example: expcore verify HEAD --seeds 0 --tolerance test/accuracy=0.005
    """
    with _failing_with_2():
        from expcore.commands.verify.findings import parse_tolerances
        from expcore.commands.verify.full import verify_fully
        from expcore.commands.verify.quick import verify_quickly
        from expcore.commands.verify.rerun import DEVICES, Options, open_rerun

        _one_format(as_json, as_markdown)
        if summary and (summary.is_dir() or not summary.parent.is_dir()):
            raise UserError(f"--summary: cannot write {summary}. Name a file in a folder that exists.")
        if device not in (None, *DEVICES):
            raise UserError(f"--device: there is no device {device!r}.{suggestion(device, DEVICES)}")
        if quick and exact:
            raise UserError("--exact needs a full rerun. Give --quick or --exact, not both.")
        if steps and not quick:
            raise UserError("--steps is for --quick. A full rerun takes every step.")
        options = Options(
            seeds=_parse_seeds(seeds) if seeds else None,
            tolerances=parse_tolerances(tolerance or ()),
            device=device,
            show=lambda line: print(line, file=sys.stderr, flush=True),
        )
        with open_rerun(project_folder(), revision, options) as rerun:
            outcome = verify_quickly(rerun, steps or 100) if quick else verify_fully(rerun, exact=exact)
        show(outcome.to_dict(), outcome.to_blocks(), as_json, as_markdown)
        if summary:
            outcome.append_to(summary)
    if not outcome.passed:
        raise typer.Exit(1)


def compare(
    names: Annotated[list[str] | None, typer.Argument(metavar="[BASE OTHER...]", help=_RESULTS)] = None,
    every_commit: Annotated[
        bool, typer.Option("--all", help="Rank the experiments of every commit, not only of HEAD.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="The metric to rank by, or the only one to show, such as val/accuracy."),
    ] = None,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
    anyway: Anyway = False,
) -> None:
    """Say whether experiments differ by more than the luck of their seeds and examples.

    With no names, ranks the experiments on HEAD. With one, compares the workspace with it.

    Example: expcore compare HEAD wider-net lower-lr
    """
    from expcore.results.compare import compare_named, rank

    _one_format(as_json, as_markdown)
    if names and every_commit:
        raise UserError("--all ranks every experiment, so it takes no names. Give one or the other.")
    root, only = project_folder(), _once("--metric", metric)
    if names:
        answer = compare_named(root, names, only, anyway=anyway)
    else:
        answer = rank(root, only, every_commit=every_commit, anyway=anyway)
    show(*answer, as_json, as_markdown)


def report(
    names: Names = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    metric: Annotated[
        list[str] | None, typer.Option(help="A curve to draw in an SVG or PDF figure. Repeatable.")
    ] = None,
    anyway: Anyway = False,
) -> None:
    """Write one HTML file with tables, curves, samples and provenance, which needs no network.

    Names after the first are compared with it. An output that ends in .svg or .pdf gets only the curves, as a
    figure for a paper.

    Example: expcore report HEAD lower-lr -o lower-lr.html
    """
    from expcore.results.report import FIGURE_SUFFIXES, write_figure, write_report

    if output.is_dir():
        raise UserError(f"--output: {output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.suffix.lower() in FIGURE_SUFFIXES:
        write_figure(project_folder(), names or [], metric or [], output, anyway=anyway)
    elif metric:
        raise UserError(
            "--metric chooses the curves of a figure. Give an --output that ends in .svg or .pdf."
        )
    else:
        write_report(project_folder(), names or [], output, anyway=anyway)
    print(f"Wrote {output}")


def table(
    names: Names = None,
    rows: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help="Axes or params, as a,b, that choose the row. By default, name."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help="Those that choose the column. By default, the metrics."),
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="A metric for the cells, such as test/accuracy. Repeatable.")
    ] = None,
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="text|md|latex|csv", help="By default, that of the output's name."),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Show a key or value as other text. Repeatable."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")] = None,
    anyway: Anyway = False,
) -> None:
    """Lay out variants or experiments as a table for a paper, with the best on each dataset marked.

    Example: expcore table --rows method --columns dataset --metric test/accuracy -o paper/table.tex
    """
    from expcore.results.staleness import load_current
    from expcore.results.table import make_grid
    from expcore.results.table_formats import FORMATS
    from expcore.util.atomic import write_text

    suffix = output.suffix.lower() if output else ""
    form = form or {".tex": "latex", ".md": "md", ".csv": "csv"}.get(suffix, "text")
    if form not in FORMATS:
        raise UserError(f"--format: there is no format {form!r}.{suggestion(form, FORMATS)}")
    if output and output.is_dir():
        raise UserError(f"--output: {output} is a folder. Name a file, such as {output / 'table.tex'}.")
    found = load_current(project_folder(), names or [], anyway=anyway)
    grid = make_grid(
        found, _words(rows), _words(columns), metric, label or [], anyway=anyway, named=bool(names)
    )
    _warn(grid.warnings)
    if output is None:
        print(FORMATS[form](grid), end="")
    else:
        write_text(output, FORMATS[form](grid))
        print(f"Wrote {output}")


def paper(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE.tex...", help="The paper's main file, and any others in its folder."),
    ],
    anyway: Anyway = False,
) -> None:
    """Give a LaTeX paper its numbers, and check that its claims hold.

    It writes expcore.tex beside the paper, with the values of \\result, \\param and \\claim. Exits with 1 if
    a claim fails.

    Example: expcore paper paper/main.tex
    """
    from expcore.commands.paper.command import write_paper

    outcome = write_paper(project_folder(), files, anyway=anyway)
    _warn(outcome.warnings)
    print(outcome.summary, flush=True)
    if outcome.failures:
        print("\n".join(outcome.failures), file=sys.stderr)
        raise typer.Exit(1)


def requirements(
    name: Annotated[
        str, typer.Argument(help="A variant, a DVC experiment, a git revision or `workspace`.")
    ] = "workspace",
) -> None:
    """Print the package versions that a result was made with, for `pip install -r`.

    Example: expcore requirements HEAD
    """
    from expcore.results.revisions import load_named
    from expcore.results.staleness import requirements_text

    root = project_folder()
    print(requirements_text(root, load_named(root, [name])[0]), end="")


def export(
    name: Annotated[str, typer.Argument(help=_RUN)] = "workspace",
    seed: Seed = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("export"),
    onnx: Annotated[bool, typer.Option("--onnx", help="Write model.onnx too.")] = False,
    anyway: Anyway = False,
) -> None:
    """Write a model that works with neither expcore nor the project's code.

    Example: expcore export HEAD --seed 0 -o digits-model
    """
    from expcore.commands import export as exporting

    written = exporting.export(name, _once("--seed", seed), output, onnx=onnx, anyway=anyway)
    print(f"Wrote {', '.join(written)} in {output}")


def predict(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A table, an image or a folder of images.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV to write.")] = Path(
        "predictions.csv"
    ),
    name: Annotated[list[str] | None, typer.Option(help=f"{_RUN} By default, the workspace.")] = None,
    seed: Seed = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples to read at a time.")] = 256,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps")] = "auto",
    decimal: Annotated[str | None, typer.Option(metavar=".|,", help="The table's decimal mark.")] = None,
    anyway: Anyway = False,
) -> None:
    """Score a table or a folder of images into a CSV.

    Example: expcore predict new-photos -o predictions.csv
    """
    from expcore.commands import predict as predicting

    run, only = _once("--name", name) or "workspace", _once("--seed", seed)
    count = predicting.predict(run, only, source, output, batch_size, device, decimal, anyway=anyway)
    print(f"Wrote {text.counted(count, 'prediction')} to {output}")


def project_folder() -> Path:
    if not Path("dvc.yaml").exists():
        raise UserError("There is no dvc.yaml here. Go to the project's folder.")
    return Path.cwd()


def _one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise UserError("Give --json or --md, not both.")


def show(content: dict[str, Any], blocks: list[text.Block], as_json: bool, as_markdown: bool) -> None:
    from expcore.util.records import to_json

    layout = text.as_markdown if as_markdown else text.as_text
    print(to_json(content).rstrip() if as_json else layout(blocks))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"WARNING: {text.printable(warning)}", file=sys.stderr)


def _once(option: str, values: list[T] | None) -> T | None:
    """Return an option's only value. It is declared as a list, since Click would silently keep the last."""
    if values and len(set(values)) > 1:
        raise UserError(f"{option} takes one value here, not {listing(map(str, values))}. Run once for each.")
    return values[0] if values else None


def _words(options: list[str] | None) -> list[str]:
    """Split the values of a repeatable option at commas and spaces."""
    return " ".join(options or []).replace(",", " ").split()


def _parse_seeds(options: list[str]) -> list[int]:
    words = _words(options)
    if not words or not all(word.isdecimal() for word in words):
        raise UserError(f"--seeds takes whole numbers, such as 0,2, not {' '.join(options)!r}.")
    return list(dict.fromkeys(map(int, words)))


@contextmanager
def _failing_with_2() -> Iterator[None]:
    """Keep exit code 1 for results that differ, and make SIGTERM clean up as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except UserError:
        raise
    except KeyboardInterrupt:
        raise UserError("verify was interrupted, so nothing was verified.") from None
    except Exception as error:
        from expcore.util.secrets import redact

        print(redact(traceback.format_exc()), file=sys.stderr)
        raise typer.Exit(EXIT_MISTAKE) from error
    finally:
        signal.signal(signal.SIGTERM, previous)
