"""Makes the plan, which fingerprints all that can change the weights, and checks that it is current."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from expcore.config.schema import shortened
from expcore.config.targets import key_orders, reordered
from expcore.config.values import diff, differences
from expcore.config.variants import BASE
from expcore.dvc.pipeline import PARAMS, PIPELINE
from expcore.errors import UserError, listing
from expcore.plan.digests import combined, digests, scan, text_digest
from expcore.plan.graph import own_seeds, parents_of
from expcore.plan.project import Project, files_under
from expcore.plan.reach import possible_digests
from expcore.plan.run_id import EVALUATE, PLAN, PREPARE, TRAIN, RunId, Stage, training_plan_folder
from expcore.plan.source import NOTES
from expcore.plan.used_files import UsedFiles
from expcore.runs.metadata import Frozen, Plan, Provenance
from expcore.util.executed import executed_files
from expcore.util.layout import LOCAL
from expcore.util.paths import within
from expcore.util.records import plain
from expcore.util.secrets import redact_settings
from expcore.util.written import WrittenFiles

_MOST_LISTED = 200  # A dependency with more files has one digest in the plan.


class Inputs:
    """A snapshot of a configuration's params and files, with the plan that follows from them."""

    def __init__(
        self, project: Project, absent: Sequence[str] = (), known: dict[str, "Inputs"] | None = None
    ) -> None:
        """Hash the inputs but for the `absent` dependencies, which this machine lacks.

        `known` has the inputs of other configurations, read at the same time, and gains those of the parents.
        """
        self.project, known = project, {} if known is None else known
        for name, parent in (parents := parents_of(project, TRAIN, EVALUATE)).items():
            known[name] = known.get(name) or Inputs(parent, absent, known)
        self.parents = {name: known[name] for name in parents}
        self.data = project.data_path
        self._loaded: Counter[str] | None = None
        sections, values = project.params.training(), project.stage(PREPARE).other_params()
        config = canonical(sections)
        self.used = used = UsedFiles(project, {**config, **values}, absent)
        self.reads_params = any(PARAMS in source.texts for source in used.sources.values())
        if self.reads_params:  # The code may read any key.
            written = project.pipeline.written
            values |= {f"{PARAMS}:{key}": written[key] for key in written if str(key).startswith("x-")}
        inputs: dict[str, str] = {}
        under = {path: files_under(path, used.training) for path in {*used.dependencies, self.data or ""}}
        whole = {dependency: _one_digest(dependency, files) for dependency, files in under.items()}
        for dependency in sorted(used.dependencies):
            files = under[dependency]
            is_listed = len(files) <= _MOST_LISTED or (used.code and not used.code.optional.isdisjoint(files))
            inputs |= sorted(files.items()) if is_listed else {dependency: whole[dependency]}
        inputs |= value_digests(values | command_of(project, TRAIN))
        fingerprints = {name: known[name].plan.fingerprint for name in parents_of(project, TRAIN)}
        built_on = {"parents": fingerprints} if fingerprints else {}
        self.plan: Plan = Plan(
            fingerprint=combined({"config": shortened(config), "inputs": inputs, **built_on}),
            config=plain(redact_settings(config)),
            inputs=inputs,
            data=whole[self.data] if self.data else "",
        ).model_copy(update=built_on)
        if orders := key_orders(sections, lambda target: False):
            self.plan.key_orders = orders

    @property
    def plan_file(self) -> Plan:
        """Return the plan as prepare-run writes it. The seeds are no part of a fingerprint."""
        seeds = own_seeds(self.project, TRAIN)
        return self.plan.model_copy(update={"seeds": seeds}) if seeds else self.plan

    def matches(self, plan: Plan | None) -> bool:
        """Tell whether a stored plan is that of these inputs."""
        return plan is not None and plan.fingerprint == self.plan.fingerprint

    def is_prepared(self) -> bool:
        """Tell whether the plan on which DVC makes the training depend matches, also in its seeds."""
        plan = read_plan(self.project.root, self.project.variant)
        return plan is not None and self.matches(plan) and plan.seeds == self.plan_file.seeds

    def require_prepared(self) -> None:
        if not self.is_prepared():
            self.require(read_plan(self.project.root, self.project.variant), "prepare-run")
            raise self._stale("The seeds have changed since prepare-run.")

    def require(self, plan: Plan | None, made: str) -> None:
        """Fail, in a way that plain `dvc repro` fixes, unless `plan` is that of these inputs."""
        if not self.matches(plan):
            changes = f" ({listing(describe_changes(plan, self.plan))})" if plan else ""
            raise self._stale(f"The inputs have changed since {made}{changes}.")

    def require_trained(self, folder: Path) -> Provenance:
        """Fail unless the run in `folder` was trained from these inputs, and return its provenance."""
        if (provenance := Provenance.find(folder)) is None:
            raise UserError(
                f"{self.project.relative(folder)} holds no trained run. Run `dvc repro`, or `dvc pull`."
            )
        self.require(provenance.plan, f"run {self._run(provenance)} was trained")
        self.require_same_order(provenance, "retrain with `dvc repro -f`")
        return provenance

    def require_same_order(self, provenance: Provenance, how_to_retrain: str) -> None:
        if keys := reordered(provenance.key_orders or {}, self.project.params.training()):
            raise UserError(
                f"params.yaml: the keys of {listing(keys)} are in another order than when run "
                f"{self._run(provenance)} was trained. Its target can see that, and DVC cannot. Restore "
                f"the order, or {how_to_retrain}."
            )

    def mark_loaded(self) -> None:
        """Check that nothing was edited while it was being read. Later edits to loaded code do no harm."""
        self.require_unchanged()
        self._loaded = executed_files()

    def require_unchanged(self, *, any_file: bool = False) -> None:
        """Fail if this process may have read a file that was not as planned, or if `any_file` has changed."""
        try:
            edited, gone, rewritten = self.used.watched.changes()
        except UserError as error:
            if self.project.is_copy:  # DVC deletes a killed experiment's copy while its stage still saves.
                return
            raise self._stale(str(error)) from None
        changed = [*edited, *rewritten, *([] if self.project.is_copy else gone)]
        if changed:
            own = WrittenFiles(self.project.root).among(set(changed) - self.used.training.keys())
            changed = [path for path in changed if path not in own]
        if not any_file:
            changed = [path for path in changed if self._matters(path, is_rewritten=path in rewritten)]
        if changed and self._loaded is not None:
            imported_since = set(map(self.project.relative, executed_files() - self._loaded))
            changed = [path for path in changed if path in imported_since or self._may_be_read_later(path)]
        if changed:
            raise self._stale(
                f"{listing(sorted(changed))} changed while this stage ran, so nothing is recorded. Earlier "
                "checkpoints are kept: with the files as they were it continues from them, and "
                "`expcore adopt` carries them over to an edit. If your own code writes there, list the path "
                "in .dvcignore."
            )

    def _matters(self, path: str, *, is_rewritten: bool) -> bool:
        """Tell whether a change can affect this stage. Code outside the plan is caught if it runs."""
        used = self.used
        if used.code is None or used.is_foreign(path):
            return not used.is_foreign(path)
        if is_rewritten:
            return path in used.training or path not in used.watched.digests
        if path in used.training:
            file = self.project.root / path
            return not path.endswith(".py") or used.training[path] not in possible_digests(file)
        evaluation = self.project.relative(self.project.params.evaluate.path)
        return within(path, self.data) or not (path.endswith((".py", *NOTES)) or within(path, evaluation))

    def _run(self, provenance: Provenance) -> RunId:
        return RunId(variant=self.project.variant, seed=provenance.seed)

    def _may_be_read_later(self, path: str) -> bool:
        if self.used.code and path in self.used.training:
            return not path.endswith(".py") or within(path, self.data)
        code = self.project.relative(self.project.params.code)
        is_new_beside_code = path not in self.used.watched.digests and within(path, code)
        return not (path.endswith((".py", ".ipynb", ".md")) or is_new_beside_code) or within(path, self.data)

    def _stale(self, what: str) -> UserError:
        return stale_plan(self.project.root, what)


def all_inputs(project: Project) -> dict[str, Inputs]:
    """Read the inputs of every configuration, by its name."""
    known: dict[str, Inputs] = {}
    for configuration in project.configurations:
        known[configuration.variant] = Inputs(configuration, known=known)
    return known


def command_of(project: Project, stage: Stage) -> dict[str, str]:
    """Return a stage's command as an input, unless it is the shipped one."""
    command = project.own_command(stage)
    return {f"{PIPELINE}:{stage.name_for(project.variant)}.cmd": command} if command else {}


def stale_plan(root: Path, what: str) -> UserError:
    # DVC may have recorded the edited files against the old plans. If one is missing, all are made again.
    if Frozen.find(root / LOCAL) is None:  # Other jobs need the plans of a frozen copy.
        (root / PLAN).unlink(missing_ok=True)
    return UserError(f"{what} Run `dvc repro` again.")


def read_plan(root: Path, variant: str = BASE) -> Plan | None:
    """Read a configuration's plan, or return None if it is missing, damaged or of another version."""
    with suppress(UserError):
        plan = Plan.read(root / training_plan_folder(variant))
        if plan.format == Plan.model_fields["format"].default:
            return plan
    return None


def edited_inputs(root: Path, plan: Plan, paths: Iterable[str], data_path: str | None = None) -> list[str]:
    """List those of the plan's `paths`, and its data, that have other content under `root`."""
    wanted = {path: plan.inputs[path] for path in paths if ":" not in path}
    if data_path is not None:
        data_path = Path(data_path).as_posix()
        wanted = {path: digest for path, digest in wanted.items() if not within(path, data_path)}
    edited = []
    for path, digest in (wanted | ({data_path: plan.data} if data_path else {})).items():
        files = digests(root, scan(root, path)) if (root / path).exists() else {}
        is_same = digest in (files.get(path), _one_digest(path, files))
        if not (is_same or (path.endswith(".py") and digest in possible_digests(root / path))):
            edited.append(path)
    return edited


def describe_changes(old: Plan, new: Plan) -> list[str]:
    before, after = old.parents or {}, new.parents or {}
    parents = [f"its parent {name}" for name in after if before.get(name, after[name]) != after[name]]
    return [*differences(old.config, new.config), *changed_files(old.inputs, new.inputs), *parents]


def changed_files(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [
        f"{path}: {'edited' if path in before and path in after else 'added' if path in after else 'removed'}"
        for path in sorted(diff(before, after))
    ]


def value_digests(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: combined({"value": canonical(values[key])}) for key in sorted(values)}


def _one_digest(dependency: str, files: Mapping[str, str]) -> str:
    """Hash a dependency's files, wherever it lies. They are joined as text, since JSON would be slow."""
    lines = sorted([f"{path[len(dependency) :]}\0{digest}" for path, digest in files.items()])
    return text_digest("\0".join(lines))


def canonical(value: Any) -> Any:
    """Sort each mapping by its keys as text, since DVC sees no change when keys are reordered."""
    if isinstance(value, Mapping):
        return {str(key): canonical(value[key]) for key in sorted(value, key=str)}
    return [canonical(item) for item in value] if isinstance(value, list) else value
