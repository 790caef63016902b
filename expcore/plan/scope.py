"""Finds the paths that a configuration's params name or its code spells out."""

import glob
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os.path import exists, isdir, normpath  # Unlike pathlib's, these take any text, however long.
from pathlib import Path, PurePosixPath
from typing import Any

from expcore.config.values import leaves
from expcore.dvc.internals import LOCK, dvc_root
from expcore.dvc.pipeline import PARAMS, PIPELINE
from expcore.plan.digests import IgnoreRules
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import EVALUATE, PLAN, PLANS, PREPARE
from expcore.plan.source import Source
from expcore.util.paths import within, within_any
from expcore.util.secrets import is_private_file

EVALUATION = "evaluation"
"""A line's comment names this, params.yaml or a source file as the user of its path."""

_PATH_KEY = re.compile(r"(path|dir|directory|root|folder|file|pretrained|checkpoint)s?(\[\d+\])*$", re.I)


def training_paths(project: Project) -> dict[str, str]:
    """Map each path that the training's params may name to its key. It need not exist."""
    params, init = project.params, project.params.train.init
    named = {project.relative(params.data.path): "data.path"}
    if init:
        named[project.relative(init.folder or init.path)] = "train.init.path"
    return _argument_paths(project, params.training()) | named


def evaluation_paths(project: Project) -> dict[str, str]:
    section = project.params.evaluate
    named = {project.relative(section.path): "evaluate.path"}
    return _argument_paths(project, {"evaluate": section.model_dump()}) | named


def evaluation_dependencies(project: Project) -> list[str]:
    """List evaluate.path, and the deps of the evaluate stage itself."""
    path = project.relative(project.params.evaluate.path)
    return list(dict.fromkeys([path, *project.dependencies(EVALUATE.name_for(project.variant))]))


def claimed_paths(project: Project) -> set[str]:
    """List the paths that any configuration's params name, or that have users in dvc.yaml."""
    if project.pipeline.claimed is None:
        named = {
            path for each in project.configurations for path in training_paths(each) | evaluation_paths(each)
        }
        project.pipeline.claimed = (named | project.users.keys()) - {project.relative(project.params.code)}
    return set(project.pipeline.claimed)


def spelled_paths(project: Project, sources: Mapping[str, Source]) -> dict[str, str]:
    """Map each path that the sources may spell out to its source. A bare name is tried in likely folders."""
    data = PurePosixPath(project.relative(project.params.data.path))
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


def used_by_code(project: Project, paths: Iterable[str], sources: Mapping[str, Source]) -> set[str]:
    """Choose the paths whose names the sources spell out, or that dvc.yaml says one of them uses."""
    names = {PurePosixPath(text).name for source in sources.values() for text in source.texts}
    return {
        path
        for path in paths
        if PurePosixPath(path).name in names or not sources.keys().isdisjoint(project.users.get(path, ()))
    }


def chosen_by_params(project: Project, paths: Iterable[str]) -> set[str]:
    """Choose the paths that an argument names by their stem, as `lang: de` does vocab/de.txt."""
    values = {str(value) for key, value in leaves(project.params.training()) if ".params." in key}
    return {path for path in paths if PurePosixPath(path).stem in values}


def declared_parts(project: Project, paths: Iterable[str]) -> list[str]:
    """List what prepare-run's deps hold of `paths`: each dep within one, and each one within a dep."""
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
