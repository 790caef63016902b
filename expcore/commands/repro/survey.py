"""Finds what each run needs: to be trained, evaluated or restored. `expcore repro --dry` prints that."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from expcore.dvc.stages import Stages, Status, open_stages
from expcore.errors import UserError, listing
from expcore.pipeline.checks import check_project
from expcore.pipeline.evaluation import last_seconds
from expcore.pipeline.prepare import plan_files, stale_cause
from expcore.pipeline.scripts import is_shipped, only_dvc_runs
from expcore.pipeline.sharing import equal_run, equal_trainings
from expcore.plan.attempts import Attempt
from expcore.plan.declaring import declare_inputs
from expcore.plan.graph import parent_runs
from expcore.plan.inputs import Inputs, all_inputs, read_plan
from expcore.plan.parents import is_trained, outdated_stages
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, PREPARE, TRAIN, RunId, Stage
from expcore.runs.metadata import Provenance
from expcore.util.records import to_json
from expcore.util.text import Block, Table, counted, format_duration


@dataclass(frozen=True)
class Step:
    """One stage of one run."""

    run: RunId
    stage: Stage
    status: Status
    in_job: bool
    """Whether a job can do it. Otherwise DVC runs it after the jobs."""
    in_bulk: bool
    """Whether it can be recorded without DVC running its script."""

    @property
    def name(self) -> str:
        return self.run.stage_name(self.stage)


def run_names(steps: Iterable[Step]) -> str:
    return listing(dict.fromkeys(str(step.run) for step in steps), 20)


def stages_before_runs(project: Project, stages: Stages) -> set[str]:
    """Return prepare-run and every other stage that the runs need and that needs no run."""
    names = [
        run.stage_name(stage)
        for run in (*project.all_runs, *project.unused_runs)
        for stage in (TRAIN, EVALUATE)
    ]
    return stages.upstream([PREPARE, *names]) - stages.downstream(names)


def survey(project: Project, stages: Stages) -> Iterator[Step]:
    """Yield the training and the evaluation of each run, but none that waits for a stage of the user's."""
    before, trained = stages_before_runs(project, stages), set[RunId]()  # once the jobs have ended
    for configuration in project.configurations:
        ways = {
            stage: (not only_dvc_runs(configuration, stage), is_shipped(configuration, stage))
            for stage in (TRAIN, EVALUATE)
        }
        for run in configuration.runs:
            training: Step | None = None
            for stage, (in_job, in_bulk) in ways.items():
                name = run.stage_name(stage)
                if name not in stages or not stages.needs(name) - {run.stage_name(TRAIN)} <= before:
                    break
                in_bulk &= stages.is_plain(name)
                in_job &= trained.issuperset(parent_runs(configuration, run.seed, stage).values())
                if training and training.status == Status.STALE and not stages.is_frozen(name):
                    in_job, in_bulk = in_job and training.in_job, in_bulk and training.in_bulk
                    yield Step(run, stage, Status.STALE, in_job, in_bulk)
                else:
                    yield (training := Step(run, stage, stages.status(name), in_job, in_bulk))
                    if stage == TRAIN and (in_job or training.status != Status.STALE):
                        trained.add(run)


def dry_run(project: Project) -> list[Block]:
    """Describe what `expcore repro` would do with each run, why, and how long that took last time."""
    with open_stages(project.root) as stages:
        earlier = stages_before_runs(project, stages) - {PREPARE}
        stale = [name for name in stages if name in earlier and stages.status(name) != Status.CURRENT]
        notes: list[Block] = []
        if stale:
            notes.append(f"DVC first updates {listing(stale)}, which may make more runs stale.")
        try:
            project, edits = declare_inputs(replace(project, draft=project.pipeline.source()))
            if edits:
                notes.append("`expcore repro` first updates the deps of prepare-run in dvc.yaml.")
            check_project(project)
            inputs = all_inputs(project)
        except UserError as error:
            if not stale:
                raise
            return [*notes, f"Until then the runs cannot be planned: {error}"]
        for own in inputs.values():
            for path, plan in plan_files(own).items():
                stages.expect(path, to_json(plan.model_dump()).encode())
        steps: dict[RunId, list[Step]] = {run: [] for run in project.all_runs}
        for step in survey(project, stages):
            steps[step.run].append(step)
    equal, outdated = equal_trainings(inputs.values()), outdated_stages(project)
    rows = [(run, *_forecast(inputs[run.variant], run, own, equal, outdated)) for run, own in steps.items()]
    cells = [
        [str(run), action, why, "-" if seconds is None else format_duration(seconds)]
        for run, action, why, seconds in rows
    ]
    work = [seconds for _, action, _, seconds in rows if action not in ("nothing", "restore")]
    total = f"{counted(len(work), 'run')} of {len(rows)} would train or be evaluated."
    if known := [seconds for seconds in work if seconds is not None]:
        total += f" Last time, {len(known)} of them took {format_duration(sum(known))} in all."
    return [Table(["run", "would", "why", "last time"], cells), *notes, total]


def _forecast(
    inputs: Inputs,
    run: RunId,
    steps: list[Step],
    equal: Mapping[str, list[str]],
    outdated: Mapping[str, RunId],
) -> tuple[str, str, float | None]:
    """Return what would be done with a run, the reason, and the seconds that it took last time."""
    root, evaluation = inputs.project.root, last_seconds(inputs.project.root, run)
    retrained = [
        outdated[step.name] for step in steps if step.name in outdated and step.status == Status.CURRENT
    ]
    statuses = [Status.STALE if retrained and step.name in outdated else step.status for step in steps]
    if statuses == [Status.CURRENT] * 2:
        return "nothing", "up to date", None
    why = "its outputs are missing or edited, or its stage in dvc.yaml has changed"
    provenance = None
    with suppress(UserError):  # A damaged record is an edited output.
        provenance = Provenance.find(root / run.train_folder)
        if cause := stale_cause(inputs, run):
            why = cause[1]
        elif retrained:
            why = f"run {retrained[0]} has other weights"
        elif provenance is None:
            why = f"{run.train_folder.as_posix()} does not exist"
    if statuses[:1] == [Status.STALE]:
        attempt = Attempt.of(inputs.plan, run)
        if attempt.finished:
            return "evaluate", f"{why}; its attempt is trained", evaluation
        if other := None if attempt.has_work else equal_run(inputs.project, run.seed, equal):
            return "evaluate", f"{why}; shares the training of run {other}", evaluation
        stored = read_plan(root, run.variant)
        if (
            stored
            and stored.seeds != inputs.plan_file.seeds
            and is_trained(inputs, run.seed, root / run.train_folder)
        ):
            return "restore, evaluate", "its seeds, or a parent's, have changed", evaluation
        why += f"; continues from step {attempt.step}" if attempt.has_work else ""
        return "train", why, provenance.seconds + (evaluation or 0) if provenance else None
    if len(steps) < 2:
        return "wait", "a stage of your own comes first", None
    if statuses[1] == Status.STALE:
        return "restore, evaluate" if statuses[0] == Status.CACHED else "evaluate", why, evaluation
    return "restore", why, None
