"""Evaluates a run in this process, alone or as one rank, and records what the evaluation used."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from expcore import __version__
from expcore.errors import UserError, listing
from expcore.launch.process import collecting_rarely, import_torch
from expcore.launch.torchrun import EvaluationOrder
from expcore.pipeline.scripts import is_shipped
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, PROGRESS, PlannedRun
from expcore.plan.declaring import refuse_unplanned
from expcore.plan.graph import rebuilt_sections
from expcore.plan.packages import used_packages
from expcore.plan.parents import describe_parent
from expcore.plan.run_id import EVALUATE
from expcore.plan.stage_watch import require_same_variables, watching
from expcore.runs.metadata import Provenance
from expcore.util.executed import VARIABLES, ExecutionWatch, describes_machine
from expcore.util.secrets import recordable_value
from expcore.util.written import WrittenFiles, append_lines, loading

if TYPE_CHECKING:
    import torch

    from expcore.evaluation.progress import SavedProgress
    from expcore.util.ranks import Ranks

Variables = dict[str, list[str | None]]


def evaluate_in_process(
    run: PlannedRun, order: EvaluationOrder, ranks: "Ranks | None" = None, nodes: int = 1
) -> None:
    """Evaluate into the attempt. Rank 0 seals the result, once every rank has found its inputs unchanged."""
    project, inputs, trained = run.project, run.inputs, Path(order.trained)
    output, provenance = run.attempt.folder / EVALUATED, Provenance.read(trained)
    (files, edited), plan = chain.watch_evaluation(inputs), chain.evaluation_plan(inputs)
    if order.ahead and not is_shipped(
        project, EVALUATE
    ):  # Any later edit to the script is among the changes.
        raise UserError(f"The evaluate stage or its script changed while run {run.id} trained. Run it again.")
    record = chain.expected_evaluation(plan, inputs.plan.fingerprint, chain.weights_digest(trained))
    chain.require_weights(run.id, provenance, record.weights)
    if parents := {name: Path(folder) for name, folder in order.parents.items()}:
        record.parents = {name: describe_parent(folder) for name, folder in parents.items()}
    sections = project.params.evaluate.model_dump() | rebuilt_sections(project, EVALUATE)
    import_torch(provenance.environment["threads"], project.params.train)
    from expcore.evaluation.outputs import write_evaluation
    from expcore.launch.gpus import claim_device
    from expcore.util.ranks import Ranks

    ranks, packages = ranks or Ranks(), used_packages(inputs.used.evaluation_sources, sections)
    if any(other != record for other in ranks.gather(record)):
        raise UserError("The evaluation's inputs changed while its processes started. Run the command again.")
    with (
        TemporaryDirectory(prefix="expcore-evaluate-") as notes,
        claim_device(project.params, ranks, nodes) as device,
    ):
        watch, refusals = run.new_watch(Path(notes), plan.inputs, [trained, output]), list[UserError]()

        def require_planned() -> None:
            if unplanned := watch.unplanned():
                problem = refuse_unplanned(inputs, unplanned, "The evaluation", evaluating=True)
                raise UserError(f"{problem} The trained weights stay.")
            require_same_variables(provenance.variables, watch.variables(), run.id)

        def on_loaded() -> None:
            loads.close()
            inputs.mark_loaded()
            require_planned()

        def require_unchanged() -> None:
            inputs.require_unchanged()
            changed = edited.union(*files.changes())
            if changed := changed - WrittenFiles(project.root).among(changed):
                raise UserError(
                    f"{listing(sorted(changed))} changed while this stage ran, so nothing is recorded. Run "
                    "the command again. If your own code writes there, take its line out of dvc.yaml, and "
                    "list it in .dvcignore."
                )

        def may_save() -> None:
            try:
                require_planned()
                require_unchanged()
            except UserError as error:
                refusals.append(error)  # An edit that was undone shows only once.
                raise

        progress = None
        if order.batches is None:
            progress = _progress(run, [record.model_dump(), packages], device, ranks, watch, may_save)
        with watching(watch, project, EVALUATE), collecting_rarely(), ExitStack() as loads:
            loads.enter_context(loading(project.root))
            try:
                evaluation = write_evaluation(
                    trained,
                    output,
                    project.params,
                    device,
                    parents,
                    order.batches,
                    on_loaded,
                    ranks,
                    progress,
                )
            except Exception:  # A variable may be why the weights do not fit.
                require_same_variables(provenance.variables, watch.variables(), run.id)
                raise
        if refusals:
            raise refusals[0]
        require_planned()
        require_unchanged()
        by_rank = ranks.gather(watch.variables())
    if ranks.rank == 0:
        variables = {name: values for own in reversed(by_rank) for name, values in own.items()}
        record.variables = dict(sorted(variables.items()))
        record.examples, record.blocks, record.packages = evaluation.examples, evaluation.blocks, packages
        chain.seal_evaluation(output, record)


def _progress(
    run: PlannedRun,
    used: object,
    device: "torch.device",
    ranks: "Ranks",
    watch: ExecutionWatch,
    may_save: Callable[[], None],
) -> "SavedProgress":
    """Open this rank's saved progress. It counts only for the same inputs, processes and variables."""
    import torch

    from expcore.evaluation.progress import SavedProgress

    key = json.dumps([used, __version__, torch.__version__, device.type, ranks.size], sort_keys=True)

    def notes() -> Variables:
        may_save()
        return watch.variables()

    def accept(read: Mapping[str, list[str | None]]) -> bool:
        now = {name: recordable_value(name, os.environ.get(name)) for name in read}
        if any(values != [now[name]] for name, values in read.items() if not describes_machine(name)):
            return False
        append_lines(watch.notes / VARIABLES, now.items())  # The saved batches may be the only readers.
        return True

    folder = run.attempt.folder / PROGRESS / str(ranks.rank)
    return SavedProgress(folder, run.project.params.runtime.checkpoint_seconds, key, notes, accept)
