"""Evaluates a run's weights into its attempt, and records what the evaluation used."""

import logging
import math
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from expcore.errors import UserError, listing
from expcore.launch.process import collecting_rarely, import_torch
from expcore.pipeline.scripts import is_shipped
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, START, PlannedRun
from expcore.plan.declaring import refuse_unplanned
from expcore.plan.graph import rebuilt_sections
from expcore.plan.packages import used_packages
from expcore.plan.parents import changed_parent, describe_parent, link_parents
from expcore.plan.run_id import EVALUATE, RunId
from expcore.plan.stage_watch import require_same_variables, watching
from expcore.runs.metadata import Provenance
from expcore.util.atomic import keep_out_of_git, remove, writing
from expcore.util.records import read_json, write_json
from expcore.util.written import WrittenFiles, loading

log = logging.getLogger("expcore")


def evaluate_attempt(run: PlannedRun, *, deliver: bool, ahead: bool, batches: int | None) -> None:
    """Evaluate a run, unless its attempt has that evaluation already. Call this with the attempt held.

    To `deliver` is to score the weights in runs/, which DVC has recorded, and to link the result beside them.
    `ahead` says that this process has not run the evaluate stage's script.
    """
    root, attempt = run.project.root, run.attempt
    trained = attempt.folder if attempt.finished and not deliver else root / run.id.train_folder
    if not has_evaluation(run, trained):
        began = time.monotonic()
        _evaluate(run, trained, attempt.folder / EVALUATED, ahead, batches)
        if batches is None:
            keep_out_of_git(root / ".expcore")
            write_json(_time_file(root, run.id), time.monotonic() - began, sync=False)
    if deliver:
        attempt.deliver_evaluation(root / run.id.eval_folder)


def has_evaluation(run: PlannedRun, trained: Path) -> bool:
    """Tell whether the attempt has an evaluation of the weights in `trained`, with the current inputs."""
    plan, weights = chain.evaluation_plan(run.inputs), run.inputs.require_trained(trained).weights
    expected = chain.expected_evaluation(plan, run.inputs.plan.fingerprint, weights or "")
    if chain.evaluation_mismatches(folder := run.attempt.folder / EVALUATED, expected):
        return False
    used = chain.EvaluationRecord.read(folder).parents or {}
    return run.parents is not None or changed_parent(run.inputs, run.id.seed, EVALUATE, used) is None


def last_seconds(root: Path, run: RunId) -> float | None:
    """Return how long the run's last evaluation in this workspace took. Its record has no time."""
    return float(read_json(path)) if (path := _time_file(root, run)).exists() else None


def log_metrics(folder: Path) -> None:
    for split, metrics in read_json(folder / chain.METRICS).items():
        values = (f"{name} {math.nan if value is None else value:.4g}" for name, value in metrics.items())
        log.info("%s: %s", split, ", ".join(values))


def _time_file(root: Path, run: RunId) -> Path:
    return root / ".expcore/evaluation-seconds" / f"{run}.json"


def _evaluate(run: PlannedRun, trained: Path, output: Path, ahead: bool, batches: int | None) -> None:
    project, inputs, provenance = run.project, run.inputs, Provenance.read(trained)
    (files, changed), plan = chain.watch_evaluation(inputs), chain.evaluation_plan(inputs)
    if ahead and not is_shipped(project, EVALUATE):  # Any later edit to the script is among the changes.
        raise UserError(f"The evaluate stage or its script changed while run {run.id} trained. Run it again.")
    record = chain.expected_evaluation(plan, inputs.plan.fingerprint, chain.weights_digest(trained))
    chain.require_weights(run.id, provenance, record.weights)
    import_torch(provenance.environment["threads"], project.params.train)
    from expcore.evaluation.outputs import write_evaluation
    from expcore.launch.gpus import claim_device
    from expcore.util.ranks import Ranks

    with writing(output):
        remove(output)
    with (
        TemporaryDirectory(prefix="expcore-evaluate-") as notes,
        claim_device(project.params, Ranks()) as device,
    ):
        watch = run.new_watch(Path(notes), plan.inputs, [trained, output])
        if parents := link_parents(run, EVALUATE, run.attempt.folder / START):
            record.parents = {name: describe_parent(folder) for name, folder in parents.items()}

        def require_planned() -> None:
            if unplanned := watch.unplanned():
                problem = refuse_unplanned(inputs, unplanned, "The evaluation", evaluating=True)
                raise UserError(f"{problem} The trained weights stay.")
            require_same_variables(provenance.variables, watch.variables(), run.id)

        def on_loaded() -> None:
            loads.close()
            inputs.mark_loaded()
            require_planned()

        with watching(watch, project, EVALUATE), collecting_rarely(), ExitStack() as loads:
            loads.enter_context(loading(project.root))
            try:
                evaluation = write_evaluation(
                    trained, output, project.params, device, parents, batches, on_loaded
                )
            except Exception:  # A variable may be why the weights do not fit.
                require_same_variables(provenance.variables, watch.variables(), run.id)
                raise
        require_planned()
        record.variables = watch.variables()
    inputs.require_unchanged()
    changed = changed.union(*files.changes())
    if changed := changed - WrittenFiles(project.root).among(changed):
        raise UserError(
            f"{listing(sorted(changed))} changed while this stage ran, so nothing is recorded. Run the "
            "command again. If your own code writes there, take its line out of dvc.yaml, and list it in "
            ".dvcignore."
        )
    record.examples, record.blocks = evaluation.examples, evaluation.blocks
    sections = project.params.evaluate.model_dump() | rebuilt_sections(project, EVALUATE)
    record.packages = used_packages(inputs.used.evaluation_sources, sections)
    chain.seal_evaluation(output, record)
