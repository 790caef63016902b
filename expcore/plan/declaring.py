"""Finds the files that DVC must be told of, and edits their lines in the deps of prepare-run.

All else in dvc.yaml stays as it is.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from expcore.config.edges import TRAINED
from expcore.config.params import parse_params
from expcore.config.variants import BASE
from expcore.config.yaml12 import parse_yaml, to_yaml, yaml_reader
from expcore.dvc.internals import dvc_root, locked_outputs, locked_params, read_lock
from expcore.dvc.pipeline import DATA_LINE, PARAMS, PIPELINE, USED_BY
from expcore.errors import UserError, listing
from expcore.plan.digests import combined, scan
from expcore.plan.inputs import Inputs, all_inputs
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import OUTPUTS, PLAN, PLANS, PREPARE, RUN_FOLDERS, VARIANT_RUNS
from expcore.plan.used_files import (
    EVALUATION,
    TEST_SET,
    Exemptions,
    chosen_by_params,
    claimed_paths,
    evaluation_dependencies,
    evaluation_paths,
    spelled_paths,
    training_paths,
)
from expcore.runs.metadata import Plan
from expcore.util.atomic import keep_out_of_git, write_bytes
from expcore.util.executed import OUTDATED
from expcore.util.paths import overlaps, within, within_any
from expcore.util.records import read_json, write_json
from expcore.util.written import WrittenFiles

_SHIPPED_LINES = ("code", "data.path", "evaluate.path")
# The run itself finds out whether it reads a file of these kinds, so a path that goes unused needs no line.
_NEVER_COMPILED = (".py", ".svg", ".pdf", ".html", ".log")
_OPENED_BY_PYTHON = (
    *_NEVER_COMPILED,
    *(".png", ".jpg", ".jpeg", ".gif"),
    *(".csv", ".tsv", ".txt", ".md", ".json", ".jsonl", ".yaml", ".yml", ".toml"),
    *(".pt", ".pth", ".ckpt", ".pkl", ".npy", ".npz"),
)
_COMPILED_READERS = {"pyarrow", "polars", "duckdb", "tokenizers", "sentencepiece", "cv2", "torchvision"}
_MOST_LINES = 4  # More files than this, under one top folder, get one line for the folder that holds them.


@dataclass(frozen=True)
class Line:
    """One line in the deps of prepare-run."""

    path: str
    user: str | None = None
    """Who uses the path, for the line's comment. With no user, it counts for every training."""

    def __str__(self) -> str:
        spelled = self.path if self.path.startswith("${") else to_yaml([self.path], width=10_000)[2:].strip()
        return f"- {spelled}" + (f"  {USED_BY} {self.user}" if self.user else "")

    @property
    def news(self) -> str:
        return f"dvc.yaml: the deps of prepare-run now have `{self}`."

    @property
    def advice(self) -> str:
        advice = f"Add `{self}` to the deps of prepare-run in dvc.yaml, or run `expcore doctor --fix`."
        is_data = not (self.path.startswith("${") or self.path.endswith(".py"))
        return advice + f" If your own code writes {self.path}, list it in .dvcignore instead." * is_data


def _add_line(project: Project, line: Line) -> Project:
    """Add a line, or add its user to the path's line. Return the project as it then is."""
    text, deps = _read_deps(project)
    if deps.flow_style:
        raise UserError(f"dvc.yaml: give each dep of prepare-run a line of its own, and add `{line}`.")
    own = next((dep for dep in deps.value if project.relative(dep.value) == line.path), None)
    start = (own or deps.value[-1]).end_mark.index
    end = start + len(re.split(r"\r?\n", text[start:], maxsplit=1)[0])
    if own is None:
        added = ("\r\n" if "\r\n" in text else "\n") + " " * deps.start_mark.column + str(line)
    elif line.user in (None, *project.users.get(line.path, ())):
        return project
    else:
        added = f", {line.user}" if line.path in project.users else f"  {USED_BY} {line.user}"
    return _write_pipeline(project, text[:end] + added + text[end:])


def _remove_line(project: Project, path: str) -> Project:
    text, deps = _read_deps(project)
    own = next(dep for dep in deps.value if project.relative(dep.value) == path)
    lines = text.splitlines(keepends=True)
    return _write_pipeline(project, "".join(lines[: own.start_mark.line] + lines[own.end_mark.line + 1 :]))


def _read_deps(project: Project) -> tuple[str, Any]:
    """Return the text of dvc.yaml, and the YAML node of the deps of prepare-run."""
    text = project.pipeline.source().decode()
    deps: Any = yaml_reader().compose(text)
    for key in ("stages", PREPARE, "deps"):
        deps = next(value for name, value in deps.value if name.value == key)
    return text, deps


def _write_pipeline(project: Project, text: str) -> Project:
    parse_yaml(text.encode(), PIPELINE)
    if project.draft:
        return replace(project, draft=text.encode())
    write_bytes((project.root / PIPELINE).resolve(), text.encode())
    (project.root / PLAN).unlink(missing_ok=True)  # DVC does not see a comment, so this reruns prepare-run.
    return Project(project.root, project.params)


def require_declared(project: Project, inputs: Sequence[Inputs] = ()) -> None:
    """Fail if DVC does not watch a file that the params name, or that the code of `inputs` uses."""
    for line, problem in _missing_lines(project, inputs):
        raise UserError(f"{problem} {line.advice}")


def require_no_left_over(project: Project) -> None:
    """Fail if a line that only some configuration named would now retrain the others."""
    for line in _left_over(project):
        raise UserError(
            f"dvc.yaml: {line.path} is left over from a variant or a param that is gone, and would now count "
            "for every training. Remove its line from the deps of prepare-run, or run `expcore doctor --fix`."
        )


def declare_inputs(project: Project) -> tuple[Project, list[str]]:
    """Give dvc.yaml each line that it lacks. Return the project with them, and a sentence for each change."""
    project, done = replace(project), []  # The copy reads dvc.yaml anew.
    # DVC cannot fill in data.path if there is no data.
    if not project.params.data and any(dep.value == DATA_LINE for dep in _read_deps(project)[1].value):
        project = _remove_line(project, DATA_LINE)
        done.append(f"dvc.yaml: data is null, so the deps of prepare-run no longer have `- {DATA_LINE}`.")
    for path in _dead_lines(project):
        project = _remove_line(project, path)
        done.append(f"dvc.yaml: {path} is gone, and so is its line in the deps of prepare-run.")
    while True:
        lines = [line for line, _ in _missing_lines(project, ())] + _left_over(project)
        if PARAMS not in project.stage(PREPARE).dependencies():  # Only then does DVC see a new order of keys.
            lines.append(Line(PARAMS))
        if not lines:
            with suppress(UserError):  # An earlier stage may be yet to make a dependency.
                inputs = list(all_inputs(project).values())
                lines = [line for line, _ in _missing_lines(project, inputs)]
        said = {line.news: line for line in lines}
        if not (new := [sentence for sentence in said if sentence not in done]):
            return project, done
        for sentence in new:
            project = _add_line(project, said[sentence])
        done += new


def declare_named(project: Project) -> list[str]:
    """Add only the lines for the paths in these params, which need not be those of params.yaml."""
    lines = [line for line, _ in undeclared_lines(project) if line.user]
    for line in lines:
        _add_line(Project(project.root, project.params), line)
    return [line.news for line in lines]


def refuse_unplanned(inputs: Inputs, files: Mapping[str, str | None], who: str, *, evaluating: bool) -> str:
    """Return the error for a stage that used `files` outside its plan, and store the lines that it needs."""
    if caches := sorted(path for path, reader in files.items() if reader == OUTDATED):
        return (
            f"{who} read {listing(caches)}, which a run wrote before {inputs.data} changed, so nothing is "
            "recorded. Delete it, so that your code writes it anew. If it does not derive from the data, "
            "list it in .dvcignore."
        )
    project, (first, *_) = inputs.project, sorted(files)
    used = f"{who} {'ran' if first.endswith('.py') else 'read'} {listing(sorted(files))}"
    if within_any(first, OUTPUTS):
        return f"{used}, so nothing is recorded. {_output_advice(first)}"
    problem = f"{used}, which its plan does not hold, so nothing is recorded."
    lines = _lines_for(project, {path: EVALUATION if evaluating else user for path, user in files.items()})
    if lines:
        with suppress(UserError):
            keep_out_of_git(state_folder())
            write_json(_notes(inputs), [vars(line) for line in lines], sync=False)
        return f"{problem} {lines[0].advice}"
    if inputs.used.code is None or not first.endswith(".py"):
        return f"{problem} An edit under evaluate.path never retrains, so move what training needs out of it."
    importer = project.params.evaluate.path if evaluating else "a module that it imports"
    return (
        f'{problem} Import it, or spell out its name, with a line such as `USES = "{Path(first).name}"` in '
        f"{importer}. Or set train.track_code to folder."
    )


def undeclared_lines(project: Project) -> Iterator[tuple[Line, str]]:
    """Yield a line, and the reason for it, for each unwatched path in this configuration's params."""
    declared, unseen = project.dependencies(PREPARE), _Unseen(project)
    named = {project.relative(project.params.code): "code"} | training_paths(project)
    for path, key in (evaluation_paths(project) | named).items():
        where = f"params.yaml: {project.key(key)}: {path}"
        if within_any(path, RUN_FOLDERS):
            raise UserError(f"{where} is an output. {_output_advice(path, key)}")
        if ".params." not in key:  # An argument may be no path at all.
            is_missing = not within_any(path, declared) and (project.root / path).exists()
        else:
            is_missing = unseen.has_file(path, [] if path in named else evaluation_dependencies(project))
        if is_missing:
            is_shipped = key in _SHIPPED_LINES and project.variant == BASE
            user = TEST_SET if key.startswith(f"{TEST_SET}.") else PARAMS
            line = Line(f"${{{key}}}") if is_shipped else Line(path, user)
            yield line, f"{where} is no dependency, so a change to it would rerun nothing."


def _missing_lines(project: Project, inputs: Sequence[Inputs]) -> Iterator[tuple[Line, str]]:
    """Yield each line that dvc.yaml lacks, with the reason for it."""
    for configuration in project.configurations:
        yield from undeclared_lines(configuration)
    declared, unseen = project.dependencies(PREPARE), _Unseen(project)
    searched = set()
    for own in inputs:
        for sources, user in ((own.used.sources, None), (own.used.evaluation_sources, EVALUATION)):
            more = evaluation_dependencies(own.project) if user else []
            if (search := (tuple(sources), user, *more)) in searched:  # Most variants run the same code.
                continue
            searched.add(search)
            imported = {name.partition(".")[0] for source in sources.values() for name in source.modules}
            left_to_the_run = _OPENED_BY_PYTHON if imported.isdisjoint(_COMPILED_READERS) else _NEVER_COMPILED
            for path, source in spelled_paths(own.project, sources).items():
                if not path.endswith(left_to_the_run) and unseen.has_file(path, more):
                    problem = f"{source} names {path}, which is no dependency, so a change to it would rerun"
                    yield Line(path, user or source), f"{problem} nothing."
        for line in _noted_lines(own):
            has_line = line.path in declared and line.user in (None, *project.users.get(line.path, ()))
            if not has_line and unseen.has_input(line.path):
                yield line, f"A run has used {line.path}, which its plan does not hold."
        for link in sorted(own.used.watched.linked_folders - set(declared)):
            user = PARAMS if within_any(link, training_paths(own.project)) else None
            yield Line(link, user), f"DVC does not follow the link {link}, so a change there would go unseen."


class _Unseen:
    """Finds the user's files in the repository that DVC does not watch."""

    def __init__(self, project: Project) -> None:
        self._root, self._declared = project.root, project.dependencies(PREPARE)
        self._is_exempt, self._written = Exemptions.of(project), WrittenFiles(project.root)

    def has_file(self, path: str, more: Sequence[str]) -> bool:
        """Tell whether there is an unwatched file at or under `path`. `more` are watched too."""
        declared, whole = [*self._declared, *more], Path(os.path.normpath(self._root / path))
        if within_any(path, declared) or overlaps(path, OUTPUTS):
            return False
        return whole.is_relative_to(dvc_root(self._root)) and self.has_input(path, declared)

    def has_input(self, path: str, without: Sequence[str] = ()) -> bool:
        """Tell whether `path` has a file that can be an input, other than those `without`."""
        return os.path.exists(self._root / path) and any(  # noqa: PTH110 - A text may be too long for a path.
            not (within_any(name, without) or self._is_exempt(name) or self._written.may_include(name))
            for name in scan(self._root, path)
        )


def _left_over(project: Project) -> list[Line]:
    """List the lines with no comment that no params name now, and that some did at the last prepare-run."""
    unclaimed = set(project.dependencies(PREPARE)) - claimed_paths(project)
    earlier: list[Project] = []
    with suppress(UserError):
        params = parse_params(locked_params(read_lock(project.root), PREPARE), PARAMS)
        earlier += Project(project.root, params).configurations
    for file in (project.root / PLANS).glob(f"*/{Plan.FILE}"):  # These outlast only a stage run by hand.
        with suppress(UserError):
            params = parse_params({**Plan.read(file.parent).config, "seeds": [0]}, PARAMS)
            earlier.append(Project(project.root, params, file.parent.name, project.base))
    trainings: dict[str, set[str]] = {}
    for own in earlier:
        with suppress(UserError):  # Its parent may be gone.
            for path in evaluation_paths(own):
                trainings.setdefault(path, set())
            for path in training_paths(own):
                trainings.setdefault(path, set()).add(own.variant)
    now, code = {own.variant for own in project.configurations}, project.relative(project.params.code)
    return [
        Line(path, PARAMS) for path in sorted(unclaimed & trainings.keys() - {code}) if now - trainings[path]
    ]


def _lines_for(project: Project, files: Mapping[str, str | None]) -> list[Line]:
    """Choose the lines for files that a stage used. Code that DVC already watches needs none."""
    declared, evaluation = project.dependencies(PREPARE), project.relative(project.params.evaluate.path)
    lines, groups, claimed = [], defaultdict(list), claimed_paths(project)
    for path, user in sorted(files.items()):
        if within_any(path, OUTPUTS):
            continue
        if not path.endswith(".py") or within_any(path, claimed & set(declared)):
            if not within(path, evaluation):
                groups[path.partition("/")[0], user].append(path)
        elif not within_any(path, declared):
            top = path.partition("/")[0]
            lines.append(Line(top if top.isidentifier() and not within_any(evaluation, [top]) else path))
    for (_, user), paths in groups.items():
        folder = Path(os.path.commonpath(paths)).as_posix()
        is_whole = len(paths) > _MOST_LINES and not any(within(output, folder) for output in OUTPUTS)
        for path in [folder] if is_whole and folder != ".." else paths:
            if user != EVALUATION and chosen_by_params(project, [path]) and path not in declared:
                lines.append(Line(path, PARAMS))
                continue
            # A path that others claim needs a user, and every training reaches the stage's script.
            lines.append(
                Line(path, user or ("stages/train_wrapper.py" if within_any(path, claimed) else None))
            )
    return list(dict.fromkeys(lines))


def _notes(inputs: Inputs) -> Path:
    """Return the file that stores the lines which a run with exactly these inputs was found to need."""
    evaluation = {"params": inputs.project.params.evaluate.model_dump(), **inputs.used.evaluation}
    return state_folder() / "undeclared" / f"{combined({'plan': inputs.plan.fingerprint, **evaluation})}.json"


def _noted_lines(inputs: Inputs) -> list[Line]:
    return [Line(**fields) for fields in read_json(_notes(inputs))] if _notes(inputs).exists() else []


def _dead_lines(project: Project) -> list[str]:
    """List each line with a user whose file is gone, unless the params name it or DVC can bring it back."""
    named = [path for own in project.configurations for path in training_paths(own) | evaluation_paths(own)]
    kept = [*named, *locked_outputs(read_lock(project.root))]
    return [
        path
        for path in project.users
        if not (os.path.lexists(project.root / path) or overlaps(path, kept) or path.startswith(("/", "../")))
        and not any((project.root / f"{place}.dvc").exists() for place in (path, *Path(path).parents))
    ]


def _output_advice(path: str, key: str = "") -> str:
    name = path.split("/")[2] if path.startswith(f"{VARIANT_RUNS.as_posix()}/") else BASE
    edge = f"`{{target: {TRAINED}, params: {{name: {name}}}}}` as an argument, which gives its trained task"
    if key == "train.init.path":
        edge = f"`init: {{from: {name}}}` under train"
    return (
        f"A run cannot follow a change to another's {path}. To build on {name}, write {edge}, in a variant "
        "below it. For a fixed file, copy it to a folder such as pretrained/."
    )
