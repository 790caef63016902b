"""evaluate scores one run's weights, and removes the attempt that DVC has now recorded."""

import logging
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from expcore.errors import UserError, listing
from expcore.launch.process import collecting_rarely, import_torch
from expcore.launch.stage_script import dispatch
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, PlannedRun, link_files
from expcore.plan.declaring import refuse_unplanned
from expcore.plan.health import require_own_command
from expcore.plan.inputs import Inputs
from expcore.plan.packages import used_packages
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, RunId
from expcore.plan.stage_watch import new_watch, require_same_variables, watching
from expcore.runs.log import show_on_console
from expcore.runs.metadata import Provenance
from expcore.util.atomic import remove, writing
from expcore.util.written import WrittenFiles, loading

log = logging.getLogger("expcore")


def evaluate_seed(seed: int, variant: str | None = None) -> None:
    dispatch(EVALUATE, RunId.from_record(variant, seed), evaluate_run)


def evaluate_run(run_id: RunId) -> None:
    run = _start(run_id)
    trained, output = run.project.root / run_id.train_folder, run.project.root / run_id.eval_folder
    weights = run.inputs.require_trained(trained).weights
    done, plan = run.attempt.folder / EVALUATED, chain.evaluation_plan(run.inputs)
    chain.require_prepared(run.inputs)
    expected = chain.expected_evaluation(plan, run.inputs.plan.fingerprint, weights or "")
    if reusable := not chain.evaluation_mismatches(done, expected):
        link_files(done, [path.relative_to(done) for path in done.rglob("*") if path.is_file()], output)
    if not run.project.is_copy:  # If a later stage fails in a copy, only the attempt is left to adopt.
        run.attempt.release()
    if not reusable:
        _evaluate(run, trained, output)


def evaluate_attempt(run_id: RunId) -> None:
    """Evaluate a finished attempt before DVC has it. `evaluate_run` then takes the result from there."""
    run = _start(run_id)
    with run.attempt.held():
        if not run.attempt.finished:
            raise UserError(f"The inputs have changed since run {run_id} was trained.")
        _evaluate(run, run.attempt.folder, run.attempt.folder / EVALUATED)


def _start(run_id: RunId) -> PlannedRun:
    project = Project.here(run_id.variant)
    show_on_console(project.params.runtime.verbosity)
    require_own_command(project, EVALUATE)
    return PlannedRun.of(run_id, project)


def _evaluate(run: PlannedRun, trained: Path, output: Path) -> None:
    project, inputs, provenance = run.project, run.inputs, Provenance.read(trained)
    files, plan = chain.watch_evaluation(inputs), chain.evaluation_plan(inputs)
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
        watch = new_watch(inputs, Path(notes), plan.inputs, [trained, output])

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
                evaluation = write_evaluation(trained, output, project.params, device, on_loaded=on_loaded)
            except Exception:  # A variable may be why the weights do not fit.
                require_same_variables(provenance.variables, watch.variables(), run.id)
                raise
        require_planned()
        record.variables = watch.variables()
    # DVC records the params and files as they are when the stage ends.
    inputs.require_unchanged()
    changed = [path for paths in files.changes() for path in paths]
    if changed := sorted(set(changed) - WrittenFiles(project.root).among(changed)):
        raise UserError(
            f"{listing(changed)} changed while this stage ran, so nothing is recorded. Run `dvc repro` "
            "again. If your own code writes there, take its line out of dvc.yaml, and list it in .dvcignore."
        )
    if chain.evaluation_plan(Inputs(Project.here(project.variant))) != plan:
        raise UserError(
            "The evaluate section, or its code, changed while this stage ran, so nothing is recorded. "
            "Run `dvc repro` again."
        )
    record.examples, record.blocks = evaluation.examples, evaluation.blocks
    record.packages = used_packages(inputs.used.evaluation_sources, project.params.evaluate.model_dump())
    chain.seal_evaluation(output, record)
    for split, values in evaluation.metrics.items():
        log.info("%s: %s", split, ", ".join(f"{name} {value:.4g}" for name, value in values.items()))
