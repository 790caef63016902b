"""Writes the text of expcore.tex, and defines the record of where each of its values came from."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from expcore.commands.paper.answers import Answer
from expcore.commands.paper.reading import ARGUMENTS, Manuscript, PaperRequest
from expcore.errors import UserError
from expcore.plan.run_id import RunId, result_path
from expcore.results.revisions import Result, RunFiles
from expcore.results.summary import RECORD, SEEDS
from expcore.util.latex import escape_latex
from expcore.util.records import Record, RecordFile

HEADER = "% Written by `expcore paper`. Do not edit it."


def values_text(
    paper: Manuscript, answers: Sequence[Answer], sources: Mapping[str, str] | None = None
) -> str:
    """Return expcore.tex. If a claim fails or a request is mistaken, LaTeX stops where it reads the file."""
    lines = [HEADER, Path(__file__).with_name("macros.tex").read_text("utf-8").rstrip()]
    for kind in ARGUMENTS:
        if kind not in paper.taken:
            is_used = f"\\{kind}" in paper.commands
            lines.append(rf"\expcoreRequire{{{kind}}}" if is_used else rf"\expcoreOffer{{{kind}}}")
    if any(answer.draft for answer in answers):
        lines.append(r"\PackageWarningNoLine{expcore}{This is a draft, with stale or unchecked results}")
    values = tex_values(answers)
    values |= {key.replace(r"\_", "_"): value for key, value in values.items()}  # as a bookmark spells it
    lines += [rf"\expcoreSet{{{key}}}{{{value}}}" for key, value in sorted(values.items())]
    lines += [rf"\expcoreSource{{{path}}}{{{digest}}}" for path, digest in sorted((sources or {}).items())]
    problems = (_as_message(answer.problem) for answer in answers if answer.problem)
    lines += [rf"\expcoreError{{{problem}}}" for problem in problems]
    return "\n".join(lines) + "\n"


def source_digests(root: Path, variants: Iterable[str], folder: Path) -> dict[str, str]:
    """Map the files of these variants' results, as seen from `folder`, to the MD5 that LaTeX can compute."""
    digests = {}
    for variant, name in product(variants, (SEEDS, RECORD)):
        file = root.resolve() / result_path(name, variant)
        # With ./ in front, TeX searches no other folder.
        path = f"./{Path(os.path.relpath(file, folder.resolve())).as_posix()}"
        if file.is_file() and re.fullmatch(r"[\w./+=-]+", path, re.ASCII):
            digests[path] = hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest().upper()
    return digests


def tex_values(answers: Sequence[Answer]) -> dict[str, str]:
    """Map the key of each answered request to the LaTeX that it stands for."""
    values: dict[str, str] = {}
    for answer in filter(lambda answer: not answer.mistake, answers):
        key, value = tex_key(answer.request), _value(answer)
        if values.setdefault(key, value) != value:
            raise UserError(f"{answer.request.where}: two names differ only in spaces, in {key}. Rename one.")
    return values


def stored_values(text: str) -> dict[str, str]:
    """Read back what `tex_values` gave an expcore.tex."""
    return dict(re.findall(r"(?m)^\s*\\expcoreSet\{(\S*?[^\\]\})\}\{(.*)\}\s*$", text))


def tex_key(request: PaperRequest) -> str:
    arguments = "".join(f"{{{argument}}}" for argument in request.arguments)
    return f"{request.kind}[{request.options}]{arguments}".replace(" ", "")


def _value(answer: Answer) -> str:
    if answer.request.kind == "claim":
        mark = "fails" if answer.failure else answer.draft
        return rf"\expcoreMark{{{mark}}}{{claim}}" if mark else r"\expcoreHolds"
    value = answer.latex
    # A PDF bookmark takes plain text, and any Unicode.
    plain = "".join(escape_latex(part) if part.isascii() else part for part in answer.text)
    if plain != value:
        value = rf"\expcoreShow{{{value}}}{{{plain}}}"
    return rf"\expcoreMark{{{answer.draft}}}{{{value}}}" if answer.draft else value


def _as_message(text: str) -> str:
    """Keep only what LaTeX can take into an error's text."""
    text = text.replace("±", "+-").replace("%", " percent").translate(str.maketrans("{}", "()", "\\"))
    return re.sub(r"[^ -~]|[#^]", "?", text).removesuffix(".")


class PaperRun(Record):
    weights: str
    """The SHA-256 of model.safetensors."""
    commit: str | None = None
    """The commit that was checked out for training, or None if no record of that was at hand."""
    uncommitted_edits: bool | None = None


class PaperValue(Record):
    value: str
    where: list[str]
    runs: list[str]
    draft: str | None = None
    holds: bool | None = None


class PaperRecord(RecordFile):
    """Says which runs gave each number and claim of the paper beside it."""

    FILE = "expcore-record.json"
    files: list[str]
    project: str
    """The project's folder, relative to the paper's."""
    values: dict[str, PaperValue]
    runs: dict[str, PaperRun]


def recorded_values(answers: Sequence[Answer]) -> dict[str, PaperValue]:
    values: dict[str, PaperValue] = {}
    for answer in filter(lambda answer: not answer.mistake, answers):
        more: dict[str, Any] = {"draft": answer.draft} if answer.draft else {}
        more |= {"holds": not answer.failure} if answer.comparison else {}
        runs = [str(run) for result in answer.results for run in result.summary.run_ids]
        value = values.setdefault(
            str(answer.request), PaperValue(value=answer.text, where=[], runs=runs, **more)
        )
        value.where = list(dict.fromkeys([*value.where, answer.request.where]))
    return values


def weights_of(results: Sequence[Result]) -> dict[str, str]:
    """Map the name of each run of these results to the digest of its weights."""
    return {
        str(RunId(variant=result.revision.variant, seed=run.seed)): run.weights
        for result in results
        for run in result.summary.record.runs
    }


def recorded_runs(root: Path, results: Mapping[str, Result], folder: Path) -> dict[str, PaperRun]:
    """Describe each run. A clone may lack runs/, so the same weights keep the commit of the last record."""
    earlier: dict[str, PaperRun] = {}
    with suppress(UserError):
        earlier = PaperRecord.read(folder).runs
    files = {name: RunFiles(root, result) for name, result in results.items()}
    runs = {}
    for name, weights in weights_of(list(results.values())).items():
        run, known = RunId.parse(name), earlier.get(name)
        runs[name] = known if known and known.weights == weights else PaperRun(weights=weights, commit=None)
        provenance = files[run.variant].provenance(run.seed)
        if provenance and (git := provenance.git):
            runs[name] = PaperRun(weights=weights, commit=git.commit, uncommitted_edits=git.dirty)
    return runs
