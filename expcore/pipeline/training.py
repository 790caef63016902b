"""Opens an attempt as a run in this process, and trains it. Import this after `import_torch`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from expcore.config.targets import default_arguments, key_orders, takes_kwargs
from expcore.devices import unused_gpu
from expcore.errors import Stopped
from expcore.launch.gpus import claim_device
from expcore.launch.process import collecting_rarely
from expcore.pipeline.edge_checks import cannot_continue
from expcore.plan.attempts import PlannedRun
from expcore.plan.graph import rebuilt_sections
from expcore.plan.packages import used_packages
from expcore.plan.parents import describe_parents
from expcore.plan.project import state_folder
from expcore.plan.run_id import TRAIN
from expcore.plan.stage_watch import watching
from expcore.plan.trials import current_trial, report_validation
from expcore.runs.context import RunContext
from expcore.runs.factories import offers
from expcore.runs.provenance import DeclaredPaths
from expcore.runs.stopping import StepLimit, Stopper
from expcore.runs.trained import using_parents
from expcore.training.build import build_trainer, open_training
from expcore.training.continuing import NotExact, begin_from
from expcore.training.trainer import Trainer
from expcore.util.paths import within
from expcore.util.ranks import Ranks
from expcore.util.secrets import redact_settings
from expcore.util.written import loading

# expcore may fill these arguments in, so their defaults say nothing about a run.
_SUPPLIED = (*offers({}, 0), "path", "fold", "folds", "fused")


class _EnoughSteps(BaseException):
    """Ends a user's own loop. It is no Exception, since the loop may catch those."""


def train_in_process(
    run: PlannedRun,
    stopper: Stopper,
    not_portable: str | None,
    limit: StepLimit | None = None,
    eval_batches: int | None = None,
    on_built: Callable[[Trainer], None] | None = None,
) -> None:
    """Build the run's trainer, and train to the end. `not_portable` is what `import_torch` returned."""
    inputs, watch, attempt = run.inputs, run.watch, run.attempt
    parent = attempt.parents.get(run.project.params.train.continue_from or "")
    if parent and Ranks.current().rank == 0 and not attempt.has_work:
        begin_from(parent, attempt.folder)
    with watching(watch, run.project, TRAIN), open_attempt(run, stopper) as context:
        context.log.info("Run %s on %s, in the attempt %s.", run.id, context.device, run.attempt.name)
        if (
            context.ranks.rank == 0
            and run.project.params.train.device == "auto"
            and (problem := unused_gpu())
        ):
            context.log.warning("%s", problem)
        if context.device.type != "cpu":
            not_portable = "a GPU has kernels of its own"
        if run.project.params.train.portable and not_portable:
            context.log.warning(
                "train.portable does not apply, since %s. The last bits are this machine's.", not_portable
            )
        with collecting_rarely(), loading(run.project.root):
            try:
                trainer = build_trainer(context, run.project.params, eval_batches)
            except NotExact as obstacle:
                raise cannot_continue(run.project, obstacle) from None
        if context.ranks.rank == 0 and (trial := current_trial(run.id.variant)):
            trainer.after_validation = [
                partial(report_validation, trial, run.id, run.attempt.folder, stopper)
            ]
        if on_built:
            on_built(trainer)
        if context.provenance:
            record, sections = context.provenance.record, run.project.params.training()
            record.key_orders = key_orders(sections, takes_kwargs)
            record.defaults = redact_settings(default_arguments(sections, _SUPPLIED))
            sections |= rebuilt_sections(run.project, TRAIN)
            record.packages = record.packages or used_packages(inputs.used.sources, sections)
            inputs.mark_loaded()
        if any(context.ranks.gather(bool(watch.unplanned()))):
            raise Stopped("Stopped by a file outside the plan.")
        if limit:
            _train_up_to(limit, trainer, stopper)
        else:
            trainer.train()
        trainer.finish()
        if context.provenance:
            context.provenance.record.variables = watch.variables()


def _train_up_to(limit: StepLimit, trainer: Trainer, stopper: Stopper) -> None:
    """Train until the limit. A user's loop that takes no steps from the run counts its optimizer's."""
    loop, updates, deadline = trainer.context.loop, 0, time.monotonic() + limit.seconds

    def on_step(*_: object) -> None:
        if loop.step >= limit.last or (loop.step >= limit.first and time.monotonic() > deadline):
            if limit.finish:
                trainer.should_stop = True
            else:
                stopper.request("the step limit")

    def on_update(*_: object) -> None:
        nonlocal updates
        updates += 1
        if limit.finish and updates >= limit.last and not loop.started:
            raise _EnoughSteps

    trainer.on_step_start = [*trainer.on_step_start, on_step]
    with register_optimizer_step_post_hook(on_update), suppress(_EnoughSteps):
        trainer.train()


@contextmanager
def open_attempt(run: PlannedRun, stopper: Stopper) -> Iterator[RunContext]:
    """Claim a device, and open the attempt's folder as a run with its plan in the provenance."""
    params, inputs, ranks = run.project.params, run.inputs, Ranks.current()
    inside = [
        path for path in inputs.used.dependencies if not path.startswith(("/", "../")) and ":" not in path
    ]
    data = [path for path in inside if within(path, inputs.data)]
    code = [path for path in inside if path not in data]
    declared = DeclaredPaths([*code, "params.yaml"], [*data, "dvc.yaml"], is_temporary=not run.strict)
    options = {"stopper": stopper, "declared": declared, "before_save": inputs.require_unchanged}
    options |= {"name": run.name, "tensorboard_mirror": state_folder() / "tensorboard" / run.name}
    # `adopt` opens a sharded run in one process, and the whole model may fit no GPU.
    needs_cpu = params.train.shard and ranks.size < params.train.processes
    with (
        nullcontext(torch.device("cpu")) if needs_cpu else claim_device(params, ranks) as device,
        open_training(run.attempt.folder, params, run.id.seed, device, ranks, **options) as context,
        using_parents(parents := run.attempt.parents, device),
    ):
        if context.provenance:
            context.provenance.record.plan = inputs.plan
            used = context.provenance.record.parents | describe_parents(run.project, parents)
            context.provenance.record.parents = {
                name: used[name] for name in inputs.plan.parents or () if name in used
            }
            if run.id.recorded_variant:
                context.provenance.record.variant = run.id.variant
            context.provenance.save()
        yield context
