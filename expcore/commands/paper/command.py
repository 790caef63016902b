"""Runs `expcore paper` from top to bottom."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from expcore.commands.paper.answers import Answer, PaperResults, answer_all
from expcore.commands.paper.output import (
    HEADER,
    PaperRecord,
    recorded_runs,
    recorded_values,
    source_digests,
    values_text,
)
from expcore.commands.paper.reading import VALUES, read_paper
from expcore.errors import UserError, suggestion
from expcore.results.comparability import evaluation_changes
from expcore.results.placing import short_name
from expcore.results.staleness import require_current, stale_notes, with_staleness
from expcore.results.summary import shared_parent_notes, training_caveats
from expcore.results.verdicts import describe_test
from expcore.util.atomic import write_text
from expcore.util.text import counted, printable


@dataclass(frozen=True)
class PaperOutcome:
    summary: str
    warnings: Sequence[str]
    failures: Sequence[str]
    """A message for each claim that does not hold."""


def write_paper(root: Path, files: Sequence[Path], *, anyway: bool = False) -> PaperOutcome:
    """Write expcore.tex and its record beside `files`. Refuse stale results, and write nothing then."""
    files = [_main_file(file) for file in files]
    folder = _folder_of(files)
    paper = read_paper(root, files)
    results = PaperResults.load(root, paper.requests)
    used = with_staleness(root, list(results.found.values()))
    if not anyway:
        require_current(used)
    results = replace(results, found=dict(zip(results.found, used, strict=True)))
    answers = answer_all(paper.requests, results, anyway=anyway)

    record = PaperRecord(
        files=[file.name for file in files],
        project=Path(os.path.relpath(root.resolve(), folder.resolve())).as_posix(),
        values=recorded_values(answers),
        runs=recorded_runs(root, results.found, folder),
    )
    # Even after a mistake, since the last expcore.tex would build as if all were well.
    write_text(folder / VALUES, values_text(paper, answers, source_digests(root, results.found, folder)))
    record.write(folder)
    problems = list(dict.fromkeys(printable(answer.problem) for answer in answers if answer.problem))
    if any(answer.mistake for answer in answers):
        raise UserError("\n".join([*problems, *map(printable, paper.notes)]))
    warnings = [*paper.notes, *stale_notes(used), *shared_parent_notes(result.summary for result in used)]
    warnings += [f"{short_name(own)}: {note}" for own in used for note in training_caveats(own.summary)]
    warnings += [
        f"{answer.request.where}: the two evaluations differ ({', '.join(changes)})."
        for answer in answers
        if len(answer.results) == 2 and (changes := evaluation_changes(*answer.results))
    ]
    return PaperOutcome(_summary(folder / VALUES, answers), list(dict.fromkeys(warnings)), problems)


def _main_file(file: Path) -> Path:
    for path in (Path(f"{file}.tex"), file):
        if path.is_file():
            if path.name == VALUES:
                raise UserError(f"{VALUES} is the file that this command writes. Name the paper's main file.")
            return path
    nearby = (file if file.is_dir() else file.parent).glob("*.tex")
    raise UserError(f"There is no file {file}.{suggestion(file, sorted(set(map(str, nearby)) - {VALUES}))}")


def _folder_of(files: Sequence[Path]) -> Path:
    folder = files[0].parent
    if any(not file.parent.samefile(folder) for file in files):
        raise UserError(
            f"Files that share one {VALUES} must lie in one folder. Give each folder its command."
        )
    if (folder / VALUES).exists() and HEADER.encode() not in (folder / VALUES).read_bytes():
        raise UserError(f"{folder / VALUES} was not written by expcore, and would be overwritten. Rename it.")
    return folder


def _summary(path: Path, answers: Sequence[Answer]) -> str:
    distinct = {answer.request: answer for answer in answers}.values()
    rows = [answer.comparison for answer in distinct if answer.comparison]
    text = (
        f"Wrote {path}, with {counted(len(distinct) - len(rows), 'value')} and {counted(len(rows), 'claim')}."
    )
    if marked := sum(bool(answer.draft) for answer in distinct):
        text += f" It is a draft, in which --anyway has marked {marked} of them."
    if failed := sum(bool(answer.failure) for answer in distinct):
        text += f" LaTeX will stop at it, because of {counted(failed, 'failed claim')}."
    elif rows and not marked:
        text += " Every claim holds."
    return f"{text}\n{describe_test(rows, 'claims')}" if rows else text
