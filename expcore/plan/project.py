"""Reads the project in the working directory: its params, its declared dependencies and its folders."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from expcore.config.axes import Position, position_of
from expcore.config.edges import Edge, find_edges
from expcore.config.params import load_params, require_no_secret, variant_params
from expcore.config.schema import Params
from expcore.config.values import leaves
from expcore.config.variants import BASE
from expcore.config.yaml12 import read_yaml
from expcore.dvc.internals import dvc_root, main_root
from expcore.dvc.pipeline import PARAMS, Pipeline, StageDefinition
from expcore.errors import UserError, suggestion
from expcore.plan.run_id import EVALUATE, PLANS, PREPARE, RunId, Stage
from expcore.runs.metadata import Frozen
from expcore.util.atomic import write_text
from expcore.util.layout import LOCAL
from expcore.util.paths import within

STATE_VARIABLE = "EXPCORE_STATE_DIR"


@dataclass(frozen=True)
class Project:
    """A project as one configuration sees it: the base, or a variant."""

    root: Path
    params: Params
    variant: str = BASE
    variant_of: "Project | None" = None
    """The base, if this is a variant."""
    draft: bytes | None = None
    """What to take for the base's dvc.yaml. Edits then go there, and leave the file alone."""

    @staticmethod
    def here(variant: str = BASE) -> "Project":
        """Validate params.yaml, and make the project's code importable."""
        root = Path.cwd()
        project = Project(root, load_params(root / PARAMS))
        require_no_secret(leaves(read_yaml(root / PARAMS)), f"{PARAMS}: ")
        if str(root) not in sys.path:
            sys.path.insert(0, str(root))
        return project.select(variant)

    @property
    def base(self) -> "Project":
        return self.variant_of or self

    def select(self, variant: str) -> "Project":
        base = self.base
        if variant == BASE:
            return base
        if variant not in base.params.variants:
            raise UserError(
                f"params.yaml has no variant {variant!r}.{suggestion(variant, base.params.variants)}"
            )
        if variant not in base._selected:
            base._selected[variant] = Project(self.root, variant_params(base.params, variant), variant, base)
        return base._selected[variant]

    @cached_property
    def _selected(self) -> dict[str, "Project"]:
        return {}

    @cached_property
    def edges(self) -> list[Edge]:
        """List the keys that name a parent. A parent is listed above its child, so there is no cycle."""
        edges = find_edges(self.params.training() | {"evaluate": self.params.evaluate.model_dump()})
        for key, parent in edges:  # An earlier plan's variant may be gone from params.yaml.
            names, where = [BASE, *self.base.params.variants, self.variant], f"params.yaml: {self.key(key)}"
            if self.variant == BASE:
                raise UserError(
                    f"{where}: the base comes first, so it has no parent. Move this to a variant."
                )
            if parent not in names:
                others = [name for name in names if name != self.variant]
                raise UserError(f"{where}: no configuration is named {parent!r}.{suggestion(parent, others)}")
            if parent == self.variant:
                raise UserError(f"{where}: {parent} cannot build on itself. Name base or a variant above it.")
            if names.index(parent) > names.index(self.variant):
                raise UserError(f"{where}: move {parent} above {self.variant}, so that it is trained first.")
        return edges

    @cached_property
    def configurations(self) -> list["Project"]:
        """List the base, and then each variant."""
        if self.variant_of:
            return self.variant_of.configurations
        return [self, *map(self.select, self.params.variants)]

    @property
    def runs(self) -> list[RunId]:
        """List the runs of this configuration."""
        return [RunId(variant=self.variant, seed=seed) for seed in self.params.seeds]

    @property
    def all_runs(self) -> list[RunId]:
        """List the runs of every configuration."""
        return [run for configuration in self.configurations for run in configuration.runs]

    @cached_property
    def position(self) -> Position:
        """Where this configuration lies on the axes of `presets`."""
        return position_of(self.base.params, self.variant)

    @property
    def unused_runs(self) -> list[RunId]:
        """List the runs that DVC has stages for, and that a variant's own seeds leave out."""
        return [
            RunId(variant=configuration.variant, seed=seed)
            for configuration in self.configurations
            for seed in self.base.params.seeds
            if seed not in configuration.params.seeds
        ]

    @cached_property
    def data_path(self) -> str | None:
        """Return data.path as it counts from the root, or None for a task that makes its own data."""
        return self.relative(self.params.data.path) if self.params.data else None

    def key(self, dotted: str) -> str:
        """Name a key of this configuration in a message."""
        return dotted if self.variant == BASE else f"variants.{self.variant}.{dotted}"

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.variant_of.pipeline if self.variant_of else Pipeline(self.root, self.params, self.draft)

    def stage(self, name: str) -> StageDefinition:
        return self.pipeline.stage(name)

    def dependencies(self, stage: str) -> list[str]:
        """List the deps that dvc.yaml gives a stage for all its runs, but for the plans and params.yaml."""
        paths = dict.fromkeys(self.relative(path) for path in self.stage(stage).dependencies())
        return [path for path in paths if not (within(path, PLANS.as_posix()) or path == PARAMS)]

    @property
    def all_dependencies(self) -> list[str]:
        """The deps of prepare-run and of the base's evaluation."""
        return [*self.dependencies(PREPARE), *self.dependencies(EVALUATE.name)]

    @cached_property
    def users(self) -> dict[str, list[str]]:
        """Map each dependency whose line says who uses it to those users."""
        return {self.relative(path): users for path, users in self.pipeline.users().items()}

    def own_command(self, stage: Stage) -> str | None:
        """Return the command that dvc.yaml gives this configuration's stage, unless it is the shipped one."""
        return self.stage(stage.name_for(self.variant)).own_command(stage.module)

    @property
    def is_copy(self) -> bool:
        """Whether this is a copy in which a queued or temporary experiment runs. DVC deletes it later."""
        # Once it is deleted, the nearest .dvc is the user's own, in which the copy lay.
        return ".dvc" in self.root.parts or self.main_workspace() != self.root.resolve()

    def main_workspace(self) -> Path:
        """Return the project's own folder, which is not `root` in a queued or temporary experiment."""
        return main_root(self.root).resolve() / self.root.relative_to(dvc_root(self.root))

    def relative(self, path: str | Path) -> str:
        """Spell a path with forward slashes, and from the root if it lies there."""
        whole = Path(os.path.normpath(self.root / path))
        if whole.is_relative_to(self.root) or not Path(path).is_absolute():
            return Path(os.path.relpath(whole, self.root)).as_posix()
        origin = self.base.frozen_from  # A plan must come out in a frozen copy as it does in the workspace.
        return (whole.relative_to(origin) if origin and whole.is_relative_to(origin) else whole).as_posix()

    @cached_property
    def frozen_from(self) -> Path | None:
        """The workspace, if this is the frozen copy in which a cluster's jobs run."""
        return Path(frozen.workspace) if (frozen := Frozen.find(self.root / LOCAL)) else None


def known_variants(runs: Iterable[RunId]) -> set[str]:
    """Name the variants of `runs` and of params.yaml, so that `size-0` is read alike with or without work."""
    found = {run.variant for run in runs}
    with suppress(UserError):
        found |= set(Project.here().params.variants)
    return found


def files_under(top: str, files: Mapping[str, str]) -> dict[str, str]:
    folder = top + "/"
    return {path: digest for path, digest in files.items() if path.startswith(folder) or path == top}


def state_folder() -> Path:
    """Return the folder of the work in progress, which lies in the main workspace and never in a copy."""
    return main_root(Path.cwd()) / (os.environ.get(STATE_VARIABLE) or ".expcore")


def keep_folder(folder: Path) -> None:
    """Put a .gitkeep in a folder, since DVC fails on a missing dependency and warns of an empty one."""
    if not (folder / ".gitkeep").exists():
        write_text(folder / ".gitkeep", "", sync=False)
