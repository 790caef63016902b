"""`expcore cancel` ends the project's SLURM jobs. Other commands ask here what a cluster has."""

from collections.abc import Sequence
from contextlib import suppress

from expcore.errors import UserError, listing, suggestion
from expcore.launch.slurm_queue import cancel, read_queue, sent_tasks
from expcore.launch.submissions import own_submissions
from expcore.plan.attempts import Attempt
from expcore.plan.inputs import all_inputs
from expcore.plan.project import Project, known_variants
from expcore.plan.run_id import WORKSPACE, RunName


def cancel_jobs(names: Sequence[str], *, outdated: bool) -> str:
    """Cancel the jobs of the named runs or configurations, or all, and return a sentence that says so."""
    tasks = sent_tasks(own_submissions())
    if not tasks:
        return "This project has no jobs under SLURM."
    variants, chosen = known_variants(sent.task.run_id for sent in tasks), set[str]()
    for name in names:
        named = RunName.parse(name, variants)
        own = [
            sent for sent in tasks if named.revision in (None, WORKSPACE) and named.includes(sent.task.run_id)
        ]
        if not own:
            known = {text for sent in tasks for text in (sent.task.run, sent.task.run_id.variant)}
            raise UserError(f"No job is for {name!r}.{suggestion(name, sorted(known))}")
        chosen |= {sent.task.run for sent in own}
    tasks = [sent for sent in tasks if not names or sent.task.run in chosen]
    if outdated:
        inputs = all_inputs(Project.here()).values()
        current = {Attempt.of(own.plan, run).name for own in inputs for run in own.project.runs}
        tasks = [sent for sent in tasks if sent.task.attempt not in current and not sent.task.is_trial]
    if not (cancelled := cancel(tasks, read_queue())):
        return "No such job is queued or running."
    runs = listing((sent.task.run for sent in cancelled), 20)
    return f"Cancelled run {runs}. One that is running saves first, and `expcore repro` continues it."


def queued_attempts() -> set[str]:
    """Name the attempts whose jobs wait or run on a cluster."""
    submissions = own_submissions()
    found = {
        task.attempt
        for submission, record in submissions.items()
        if record.cluster is None and submission.is_used()
        for task in record.arrays.get("dask", ())
        if submission.outcome(task) is None
    }
    tasks = [
        sent
        for sent in sent_tasks(submissions)
        if not (end := sent.submission.outcome(sent.task)) or (end.code and not end.is_reported)
    ]
    with suppress(UserError):  # On a machine with no squeue, all that has not ended counts.
        queue = read_queue() if tasks else {}
        tasks = [sent for sent in tasks if sent.is_active(queue)]
    return found | {sent.task.attempt for sent in tasks}
