"""Adds and removes lines in the deps of prepare-run. All else in dvc.yaml stays as it is."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from expcore.config.yaml12 import parse_yaml, to_yaml
from expcore.dvc.pipeline import PIPELINE, USED_BY
from expcore.errors import UserError
from expcore.plan.project import Project
from expcore.plan.run_id import PLAN, PREPARE
from expcore.util.atomic import write_bytes


@dataclass(frozen=True)
class Line:
    path: str
    user: str | None = None
    """With no user, the path counts for every training."""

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


def write_line(project: Project, line: Line) -> None:
    """Add a line, or add its user to the path's line."""
    text, deps = _read_deps(project)
    if deps.flow_style:
        raise UserError(f"dvc.yaml: give each dep of prepare-run a line of its own, and add `{line}`.")
    own = next((each for each in deps.value if project.relative(each.value) == line.path), None)
    start = (own or deps.value[-1]).end_mark.index
    end = start + len(re.split(r"\r?\n", text[start:], maxsplit=1)[0])
    if own is None:
        added = ("\r\n" if "\r\n" in text else "\n") + " " * deps.start_mark.column + str(line)
    elif line.user in (None, *project.users.get(line.path, ())):
        return
    else:
        added = f", {line.user}" if line.path in project.users else f"  {USED_BY} {line.user}"
    _write_pipeline(project, text[:end] + added + text[end:])


def remove_line(project: Project, path: str) -> None:
    text, deps = _read_deps(project)
    own = next(each for each in deps.value if project.relative(each.value) == path)
    lines = text.splitlines(keepends=True)
    _write_pipeline(project, "".join(lines[: own.start_mark.line] + lines[own.end_mark.line + 1 :]))


def _read_deps(project: Project) -> tuple[str, Any]:
    """Return the text of dvc.yaml, and the YAML node of the deps of prepare-run."""
    text = (project.root / PIPELINE).read_bytes().decode()
    deps: Any = yaml.compose(text, yaml.SafeLoader)
    for key in ("stages", PREPARE, "deps"):
        deps = next(value for name, value in deps.value if name.value == key)
    return text, deps


def _write_pipeline(project: Project, text: str) -> None:
    parse_yaml(text.encode(), PIPELINE)
    write_bytes((project.root / PIPELINE).resolve(), text.encode())
    (project.root / PLAN).unlink(missing_ok=True)  # DVC does not see a comment, so this reruns prepare-run.
