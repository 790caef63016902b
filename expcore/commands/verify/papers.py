"""Checks each committed paper's numbers and claims: against the committed results, and against a rerun's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from expcore.commands.paper.answers import Answer, PaperResults, answer_all
from expcore.commands.paper.output import HEADER, PaperRecord, stored_values, tex_key, tex_values, weights_of
from expcore.commands.paper.reading import VALUES, read_paper
from expcore.dvc.checkout import rev_parse
from expcore.errors import UserError, listing
from expcore.util.text import counted

_FIX = "Run `expcore paper`, and commit."


@dataclass(frozen=True)
class PaperCheck:
    folder: str
    """The paper's folder, relative to the repository's."""
    problems: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class CommittedPaper:
    check: PaperCheck
    answers: Sequence[Answer] = ()

    def against_rerun(self, project: Path, *, is_whole: bool) -> PaperCheck:
        """Test the claims on the rerun's results, and list the numbers that would now print otherwise."""
        if self.check.problems or not self.answers:
            return self.check
        if not is_whole:
            note = "A partial rerun cannot compute them again."
            return replace(self.check, notes=[*self.check.notes, note])
        requests = [answer.request for answer in self.answers]
        try:
            answers = answer_all(requests, PaperResults.load(project, requests))
        except UserError as error:
            return replace(self.check, problems=[str(error)])
        moved = {}
        for old, new in zip(self.answers, answers, strict=True):
            if new.request.kind == "result" and new.text != old.text and not new.mistake:
                asked = str(new.request)
                moved[asked] = f"{new.request.where}: {asked} is {old.text}, and {new.text} in the rerun."
        problems = [f"In the rerun, {answer.problem}" for answer in answers if answer.problem]
        notes = [*moved.values()] or ["The rerun gives the same numbers."] * (not problems)
        return replace(self.check, problems=problems, notes=[*self.check.notes, *notes])


def committed_papers(project: Path) -> list[CommittedPaper]:
    """Check the papers in a fresh checkout that take their numbers from `project`."""
    top, papers, unrecorded = Path(rev_parse(project, "--show-toplevel")), [], []
    for folder in sorted({path.parent for name in (VALUES, PaperRecord.FILE) for path in top.rglob(name)}):
        name = folder.relative_to(top).as_posix()
        try:
            if (record := PaperRecord.find(folder)) is None:
                if HEADER.encode() in (folder / VALUES).read_bytes():
                    unrecorded.append((name, folder.resolve().is_relative_to(project.resolve())))
            elif (folder / record.project).resolve() == project.resolve():
                papers.append(_checked(project, folder, name, record))
        except UserError as error:
            papers.append(CommittedPaper(PaperCheck(name, [str(error).replace(f"{top}/", "")])))
    # Beside a paper with a record, one without is taken for a copy, such as that for arXiv.
    has_paper = bool(papers)
    note = f"Its {VALUES} cannot be checked, since {PaperRecord.FILE} is not committed."
    for name, is_own in unrecorded:
        is_problem = is_own and not has_paper
        check = PaperCheck(name, [f"{note} {_FIX}"]) if is_problem else PaperCheck(name, notes=[note])
        papers.append(CommittedPaper(check))
    return papers


def _checked(project: Path, folder: Path, name: str, record: PaperRecord) -> CommittedPaper:
    if absent := [file for file in (*record.files, VALUES) if not (folder / file).is_file()]:
        raise UserError(f"{listing(absent)} is not committed.")
    if any(value.draft for value in record.values.values()):
        raise UserError(f"It is a draft that --anyway made. {_FIX}")
    requests = read_paper(project, [folder / file for file in record.files]).requests
    results = PaperResults.load(project, requests)
    answers = answer_all(requests, results)
    expected, stored = tex_values(answers), stored_values((folder / VALUES).read_text("utf-8", "replace"))
    problems = []
    for answer in {answer.request: answer for answer in answers}.values():
        key, recorded = tex_key(answer.request), record.values.get(str(answer.request))
        asked = f"{answer.request.where}: {answer.request}"
        if answer.problem:
            problems.append(answer.problem)
        elif key not in stored or recorded is None:
            problems.append(f"{asked} is newer than {VALUES} or its record. {_FIX}")
        elif stored[key] != expected[key] or (recorded.value != answer.text and not answer.comparison):
            file = VALUES if stored[key] != expected[key] else PaperRecord.FILE
            problems.append(f"{asked} is {answer.text.rstrip('.')} by the results, but not in {file}. {_FIX}")
    asking = {place.rpartition(":")[0] for value in record.values.values() for place in value.where}
    if absent := sorted(file for file in asking if not (project / file).is_file()):
        problems.append(f"Its record has values for {listing(absent)}, which is not committed. {_FIX}")
    weights = weights_of(list(results.found.values()))
    if other := [run for run in weights if run in record.runs and record.runs[run].weights != weights[run]]:
        problems.append(
            f"Its record names other weights than the results do, for run {listing(other)}. {_FIX}"
        )
    claims = sum(key.startswith("claim") for key in expected)
    amount = f"{counted(len(expected) - claims, 'value')} and {counted(claims, 'claim')}"
    notes = [] if problems else [f"Its {amount} follow from the committed results."]
    return CommittedPaper(PaperCheck(name, problems, notes), answers)
