"""Sorts the files that prepare-run depends on into one configuration's inputs to training and evaluation.

A path is claimed if any configuration's params name it, if its line in dvc.yaml says who uses it, or if the
evaluation's code spells it out. A claimed path counts only for those that name or use it. Every other
dependency counts for every training. What a run wrote for itself never counts.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from expcore.dvc.pipeline import PARAMS
from expcore.plan import scope
from expcore.plan.code import TrackedCode, python_sources
from expcore.plan.project import Project, files_under
from expcore.plan.run_id import EVALUATE, PREPARE
from expcore.plan.source import NOTES
from expcore.plan.watching import WatchedFiles
from expcore.util.paths import within, within_any
from expcore.util.written import WrittenFiles


class UsedFiles:
    """Holds the digests of a configuration's files, as they stood when this was made."""

    def __init__(self, project: Project, params: Mapping[str, Any], absent: Sequence[str]) -> None:
        """`params` are those that training reads. The `absent` dependencies are left out."""
        self._project, self._absent = project, absent
        self._evaluate_path = project.relative(project.params.evaluate.path)
        self._claimed, self._own = scope.claimed_paths(project), list(scope.training_paths(project))
        by_imports = project.params.train.track_code == "imports"

        # The code comes first, since it can name further files.
        first = [*self._dependencies(), *project.stage(PREPARE).params_files()]
        self.watched = WatchedFiles(project.root, first, None if by_imports else self._evaluate_path)
        self.evaluation_watched = WatchedFiles(project.root, self._present([self._evaluate_path]))
        self.code = TrackedCode(project, first, self.watched.digests) if by_imports else None
        self.notes: Sequence[str] = ()
        """Each of these says why more code counts than its imports show."""
        if self.code:
            reaches = self.code.for_training(params), self.code.for_evaluation()
            trains, evaluates = (dict(reach.digests) for reach in reaches)
            self.notes, raw = [note for reach in reaches for note in reach.notes], self.watched.digests
        else:
            trains, evaluates = dict(self.watched.digests), dict(self.evaluation_watched.digests)
            raw = trains | evaluates
        self.sources = python_sources(project, {path: raw[path] for path in trains})
        self.evaluation_sources = python_sources(
            project, {path: raw[path] for path in evaluates.keys() - trains}
        )
        """These are the Python files that only evaluation reaches."""

        spelled = scope.spelled_paths(project, self.evaluation_sources).keys()
        self._claimed |= {path for path in spelled if not path.endswith(".py")}
        self._claimed -= {project.relative(project.params.code)}
        by_code = scope.used_by_code(project, self._claimed - {self._evaluate_path}, self.sources)
        by_code |= scope.chosen_by_params(
            project, [path for path, users in project.users.items() if PARAMS in users]
        )
        self._own += by_code
        self.dependencies = self._dependencies()
        """These are the paths in which training's files lie."""
        added = [path for path in self.dependencies if not within_any(path, first)]
        self.watched.add(added)
        notes = [path for path in by_code if path in project.users and path.endswith(NOTES)]
        trains |= {
            path: each
            for name in [*added, *notes]
            for path, each in files_under(name, self.watched.digests).items()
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
        """prepare-run watches these files for evaluation alone."""

    def is_foreign(self, path: str) -> bool:
        """Tell whether a watched file counts only for other configurations, or for evaluation."""
        is_code = path.endswith(".py") and within_any(path, self.dependencies)
        return within_any(path, self._foreign) and not (is_code or within_any(path, self._own))

    def _dependencies(self) -> list[str]:
        shared = [path for path in self._project.dependencies(PREPARE) if path not in self._claimed]
        own = scope.declared_parts(self._project, [*self._own, self._evaluate_path])
        return self._present(shared + [path for path in own if not within_any(path, shared)])

    def _evaluation_data(self, spelled: Iterable[str]) -> list[str]:
        project = self._project
        paths = [*scope.evaluation_paths(project), *spelled]
        paths += [path for path, users in project.users.items() if scope.EVALUATION in users]
        paths += scope.used_by_code(project, self._claimed, self.evaluation_sources)
        data = [path for path in paths if not (within(path, self._evaluate_path) or path.endswith(".py"))]
        listed = project.dependencies(EVALUATE.name_for(project.variant))
        return self._present(path for path in scope.declared_parts(project, data) if path not in listed)

    def _present(self, paths: Iterable[str]) -> list[str]:
        return [path for path in dict.fromkeys(paths) if not within_any(path, self._absent)]
