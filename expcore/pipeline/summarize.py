"""summarize aggregates the runs of the base and of each variant, and removes what is no longer listed."""

from dataclasses import replace
from pathlib import Path

from expcore.config.variants import BASE
from expcore.errors import UserError, listing
from expcore.plan import chain
from expcore.plan.attempts import Attempt
from expcore.plan.failures import noting_failure
from expcore.plan.inputs import Inputs, all_inputs
from expcore.plan.parents import forget_outdated, outdated_stages
from expcore.plan.project import Project, keep_folder
from expcore.plan.run_id import SUMMARIZE, VARIANT_RESULTS, VARIANT_RUNS, stored_runs
from expcore.results.study import study_blocks
from expcore.results.summary import Summary
from expcore.results.writing import collect, write_results
from expcore.util.atomic import remove, writing
from expcore.util.secrets import redact_settings


@noting_failure(SUMMARIZE)
def summarize_seeds() -> str:
    """Write results/ for every configuration, and return the final table."""
    project = Project.here()
    inputs = all_inputs(project)
    if outdated := outdated_stages(project):
        forget_outdated(project)
        raise UserError(
            f"{listing(outdated)} used weights that have been replaced, so nothing is recorded. Run `dvc "
            "repro` again, which now reruns that."
        )
    base, *variants = (checked_summary(own.project, own) for own in inputs.values())
    _remove_unlisted(project)
    for summary in variants:
        write_results(project.root, summary)
    table = write_results(project.root, base, study_blocks(base, variants))
    now, then = Project.here().params, project.params
    if any(getattr(now, key) != getattr(then, key) for key in ("seeds", "evaluate", "presets", "variants")):
        raise UserError(
            "seeds, evaluate, presets or variants changed while summarize ran, so nothing is recorded. "
            "Run `dvc repro` again."
        )
    for run in project.all_runs:
        Attempt.of(inputs[run.variant].plan, run).release(keep_progress=False)
    return table


def checked_summary(project: Project, inputs: Inputs) -> Summary:
    """Summarize one configuration, after checking its chain of digests."""
    runs, plan = project.runs, chain.evaluation_plan(inputs)
    provenances = [inputs.require_trained(project.root / run.train_folder) for run in runs]
    summary = collect(project.root, runs, redact_settings(project.params.evaluate.model_dump()))
    for run, provenance, used in zip(runs, provenances, summary.record.runs, strict=True):
        chain.require_weights(run, provenance, used.weights)
        chain.require_evaluation(project.root, run, provenance, used.weights, plan)
    return replace(summary, record=replace(summary.record, position=project.position))


def _remove_unlisted(project: Project) -> None:
    """Remove the runs that params.yaml no longer lists. DVC's run cache can bring them back."""
    root, listed = project.root, {*project.all_runs, *project.unused_runs}
    doomed: list[Path] = []
    for run in stored_runs(root) - listed:
        is_dropped = run.variant not in (BASE, *project.params.variants)
        doomed += [run.train_folder.parents[1]] if is_dropped else [run.train_folder, run.eval_folder]
    for path in [*doomed, VARIANT_RESULTS]:
        with writing(path):
            remove(root / path)
    keep_folder(root / VARIANT_RUNS)
    if not project.params.variants:
        keep_folder(root / VARIANT_RESULTS)
