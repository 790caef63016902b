"""Sorts the files that prepare-run depends on into one configuration's inputs to training and evaluation.

A path is claimed if any configuration's params name it, if its line in dvc.yaml says who uses it, or if the
evaluation's code spells it out. A claimed path counts only for those that name or use it. Every other
dependency counts for every training. What a run wrote for itself never counts.
"""

import glob
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os.path import exists, isdir, normpath  # Unlike pathlib's, these take any text, however long.
from pathlib import Path, PurePosixPath
from typing import Any

from expcore.config.values import leaves
from expcore.dvc.internals import LOCK, dvc_root
from expcore.dvc.pipeline import PARAMS, PIPELINE
from expcore.plan.digests import IgnoreRules, WatchedFiles
from expcore.plan.graph import rebuilt_sections
from expcore.plan.project import Project, files_under, state_folder
from expcore.plan.reach import TrackedCode, python_sources
from expcore.plan.run_id import EVALUATE, PLAN, PLANS, PREPARE, TRAIN
from expcore.plan.source import NOTES, Source
from expcore.util.paths import within, within_any
from expcore.util.secrets import is_private_file
from expcore.util.written import WrittenFiles

EVALUATION = "evaluation"
"""A user that a line's comment in dvc.yaml may name, beside params.yaml and source files."""
TEST_SET = "evaluate.data"
"""The user of a further test set. Its line counts for no training, also once the key is gone."""
_PATH_KEY = re.compile(r"(path|dir|directory|root|folder|file|pretrained|checkpoint)s?(\[\d+\])*$", re.I)


class UsedFiles:
    """The digests of a configuration's files, as they stood when this was made."""

    def __init__(self, project: Project, params: Mapping[str, Any], absent: Sequence[str]) -> None:
        """`params` are those that training reads. The `absent` dependencies are left out."""
        self._project, self._absent = project, absent
        self._evaluate_path = project.relative(project.params.evaluate.path)
        self._claimed, self._own = claimed_paths(project), list(training_paths(project))
        by_imports = project.params.train.track_code == "imports"

        # The code comes first, since it can name further files.
        first = [*self._dependencies(), *project.stage(PREPARE).params_files()]
        self.watched = WatchedFiles(project.root, first, None if by_imports else self._evaluate_path)
        self.evaluation_watched = WatchedFiles(project.root, self._present([self._evaluate_path]))
        self.code = TrackedCode(project, first, self.watched.digests) if by_imports else None
        self.notes: Sequence[str] = ()
        """Sentences that say why more code counts than its imports show."""
        if self.code:
            reaches = (
                self.code.for_training({**params, **rebuilt_sections(project, TRAIN)}),
                self.code.for_evaluation(rebuilt_sections(project, EVALUATE)),
            )
            trains, evaluates = (reach.digests for reach in reaches)
            self.notes, raw = [note for reach in reaches for note in reach.notes], self.watched.digests
        else:
            trains, evaluates = dict(self.watched.digests), dict(self.evaluation_watched.digests)
            raw = trains | evaluates
        self.sources = python_sources(project, {path: raw[path] for path in trains})
        self.evaluation_sources = python_sources(
            project, {path: raw[path] for path in evaluates.keys() - trains}
        )
        """The Python files that only evaluation reaches."""

        spelled = spelled_paths(project, self.evaluation_sources).keys()
        self._claimed |= {path for path in spelled if not path.endswith(".py")}
        self._claimed -= {project.relative(project.params.code)}
        by_code = used_by_code(project, self._claimed - {self._evaluate_path}, self.sources)
        by_code |= chosen_by_params(
            project, [path for path, users in project.users.items() if PARAMS in users]
        )
        self._own += by_code
        self.dependencies = self._dependencies()
        """The paths in which training's files lie."""
        added = [path for path in self.dependencies if not within_any(path, first)]
        self.watched.add(added)
        notes = [path for path in by_code if path in project.users and path.endswith(NOTES)]
        trains |= {
            path: digest
            for name in [*added, *notes]
            for path, digest in files_under(name, self.watched.digests).items()
        }
        self._foreign = [
            path
            for path in self._claimed - {self._evaluate_path}
            if path in first or within_any(path, [line for line in first if line not in self._claimed])
        ]
        written = WrittenFiles(project.root)
        unused = written.among(trains)
        unused |= {
            path for name in self._foreign for path in files_under(name, trains) if self.is_foreign(path)
        }
        self.training = {path: digest for path, digest in trains.items() if path not in unused}

        self.evaluation_data = self._evaluation_data(spelled)
        self.evaluation_watched.add(self.evaluation_data)
        for name in self.evaluation_data:
            data = files_under(name, self.evaluation_watched.digests)
            evaluates = {path: data[path] for path in data.keys() - self.training.keys()} | evaluates
        unused = written.among(evaluates)
        self.evaluation = {
            path: digest
            for path, digest in sorted(evaluates.items())
            if self.training.get(path) != digest and path not in unused
        }
        """The digests of the files that prepare-run watches for evaluation alone."""

    def is_foreign(self, path: str) -> bool:
        """Tell whether a watched file counts only for other configurations, or for evaluation."""
        is_code = path.endswith(".py") and within_any(path, self.dependencies)
        return within_any(path, self._foreign) and not (is_code or within_any(path, self._own))

    def _dependencies(self) -> list[str]:
        """List the deps that count for this training: the unclaimed ones, and those that it uses."""
        shared = [path for path in self._project.dependencies(PREPARE) if path not in self._claimed]
        own = declared_parts(self._project, [*self._own, self._evaluate_path])
        return self._present(shared + [path for path in own if not within_any(path, shared)])

    def _evaluation_data(self, spelled: Iterable[str]) -> list[str]:
        """List the deps of prepare-run, other than code, that this configuration's evaluation uses."""
        project = self._project
        paths = [*evaluation_paths(project), *spelled]
        paths += [path for path, users in project.users.items() if EVALUATION in users]
        paths += used_by_code(project, self._claimed, self.evaluation_sources)
        data = [path for path in paths if not (within(path, self._evaluate_path) or path.endswith(".py"))]
        listed = project.dependencies(EVALUATE.name_for(project.variant))
        return self._present(path for path in declared_parts(project, data) if path not in listed)

    def _present(self, paths: Iterable[str]) -> list[str]:
        return [path for path in dict.fromkeys(paths) if not within_any(path, self._absent)]


def training_paths(project: Project) -> dict[str, str]:
    """Map each path that the training's params may name to its key. It need not exist."""
    params = project.params
    named = {project.data_path: "data.path"} if project.data_path else {}
    if init := params.train.init_folder:
        named[project.relative(init)] = "train.init.path"
    return _argument_paths(project, rebuilt_sections(project, TRAIN) | params.training()) | named


def evaluation_paths(project: Project) -> dict[str, str]:
    """Map each path that the evaluation's params may name to its key."""
    section = project.params.evaluate
    named = {project.relative(spec.path): f"evaluate.data.{name}.path" for name, spec in section.data.items()}
    named[project.relative(section.path)] = "evaluate.path"
    sections = rebuilt_sections(project, EVALUATE) | {"evaluate": section.model_dump()}
    return _argument_paths(project, sections) | named


def evaluation_dependencies(project: Project) -> list[str]:
    """List evaluate.path, and the deps of the evaluate stage itself."""
    path = project.relative(project.params.evaluate.path)
    return list(dict.fromkeys([path, *project.dependencies(EVALUATE.name_for(project.variant))]))


def claimed_paths(project: Project) -> set[str]:
    """List the paths that any configuration's params name, or that have users in dvc.yaml."""
    if project.pipeline.claimed is None:
        # Only text can name a path, so one variant stands for all whose changes have the same texts.
        distinct = {
            tuple(leaf for leaf in leaves(changes) if isinstance(leaf[1], str)): name
            for name, changes in project.base.params.variants.items()
        }
        chosen = [project.base, *map(project.select, distinct.values())]
        named = {path for own in chosen for path in training_paths(own) | evaluation_paths(own)}
        project.pipeline.claimed = (named | project.users.keys()) - {project.relative(project.params.code)}
    return set(project.pipeline.claimed)


def spelled_paths(project: Project, sources: Mapping[str, Source]) -> dict[str, str]:
    """Map each path that the sources may spell out to its source. A bare name is tried in likely folders."""
    data = PurePosixPath(project.data_path or "")
    found: dict[str, str] = {}
    for name, source in sources.items():
        folders = ["", *(text for text in source.texts if isdir(project.root / text))]
        folders += [] if isdir(project.root / data) else [data.parent.as_posix()]
        for text in source.texts:
            if PurePosixPath(text).suffix:
                found |= {project.relative(Path(folder, text.lstrip("/"))): name for folder in folders}
            if "/" in text.strip("/") and not text.endswith("/"):
                found[project.relative(text)] = name
    return found


def used_by_code(project: Project, paths: Collection[str], sources: Mapping[str, Source]) -> set[str]:
    """Choose the paths whose names the sources spell out, or that dvc.yaml says one of them uses."""
    names = {PurePosixPath(text).name for source in sources.values() for text in source.texts}
    named = {path for path in paths if PurePosixPath(path).name in names}
    # A test set is often named test or test.csv, as a part of training's own data is.
    if test_sets := {path for path in named if _is_test_set(project, path)}:
        named -= test_sets - spelled_paths(project, sources).keys()
    return named | {path for path in paths if not sources.keys().isdisjoint(project.users.get(path, ()))}


def _is_test_set(project: Project, path: str) -> bool:
    if path in project.users:
        return TEST_SET in project.users[path]
    sets = (spec for own in project.configurations for spec in own.params.evaluate.data.values())
    return any(project.relative(spec.path) == path for spec in sets)


def chosen_by_params(project: Project, paths: Iterable[str]) -> set[str]:
    """Choose the paths that an argument names by their stem, as `lang: de` does vocab/de.txt."""
    values = {str(value) for key, value in leaves(project.params.training()) if ".params." in key}
    return {path for path in paths if PurePosixPath(path).stem in values}


def declared_parts(project: Project, paths: Iterable[str]) -> list[str]:
    """List the watched parts of `paths`: each dep of prepare-run within one, and each one within a dep."""
    declared, wanted = project.dependencies(PREPARE), list(paths)
    lines = [line for line in declared if any(within(line, path) for path in wanted)]
    inner = [path for path in wanted if within_any(path, declared) and not within_any(path, lines)]
    return lines + [path for path in inner if exists(project.root / path)]


@dataclass(frozen=True)
class Exemptions:
    """Tells whether a path can be no input: it is hidden, private, listed in .dvcignore, or expcore's own."""

    folders: tuple[str, ...]
    ignored: IgnoreRules

    @staticmethod
    def of(project: Project, *folders: Path) -> "Exemptions":
        own: list[str | Path] = [PARAMS, PIPELINE, LOCK, PLAN, PLANS, ".dvcignore", state_folder(), *folders]
        own += [*project.stage(PREPARE).params_files(), *project.stage(EVALUATE.name).params_files()]
        return Exemptions(
            tuple(map(project.relative, own)), IgnoreRules.of(project.root, dvc_root(project.root))
        )

    def __call__(self, path: str) -> bool:
        *folders, name = path.split("/")
        is_hidden = any(part.startswith(".") and part != ".." for part in folders)
        return is_hidden or within_any(path, self.folders) or is_private_file(name) or self.ignored(path)


def _argument_paths(project: Project, sections: Mapping[str, Any]) -> dict[str, str]:
    """Map each argument of a target that could be a path to its key."""
    found = {}
    for key, text in leaves(sections):
        if ".params." not in key or not isinstance(text, str) or not re.fullmatch(r"[^\0\n]{1,255}", text):
            continue
        if glob.has_magic(text) or "{" in text:  # A pattern names the folder in which it looks.
            text = re.split(r"[*?\[{]", text)[0].rpartition("/")[0] + "/"
        # A word such as `train` is seldom meant as the folder of that name.
        is_word = "/" not in text and not _PATH_KEY.search(key) and isdir(project.root / text)
        path = project.relative(text)
        if not (is_word or "://" in text or project.root.is_relative_to(normpath(project.root / path))):
            found[path] = key
    return found
