"""Provides the executor that queues a study's runs under SLURM, and attaches to those that are queued."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from expcore.errors import EXIT_STOPPED, UserError, listing
from expcore.launch.cluster import ClusterExecutor, J, require_package
from expcore.launch.slurm_arrays import QueueFull, group, largest_array, submit_array
from expcore.launch.slurm_queue import Listed, Sent, cancel, read_queue, remove_ended, sent_tasks, tidy
from expcore.launch.submissions import Outcome, own_submissions, submitting
from expcore.plan.trials import current_trial
from expcore.util.text import counted

log = logging.getLogger("expcore")

_FILES_SECONDS = 0.2
_QUEUE_SECONDS = (5, 60)
"""squeue is asked at intervals of a twentieth of the time so far, within these bounds."""


class SlurmExecutor(ClusterExecutor[J]):
    """Queues every job at once, with children after their parents. The jobs outlive this process."""

    def _open(self) -> None:
        require_package("submitit", "slurm")
        self._sent: dict[str, Sent] = {}
        self._array_numbers, self._room = count(), math.inf
        self._began = self._files_due = self._queue_read = time.monotonic()
        self._resources.callback(self._close)
        with submitting():
            self._queue = dict(read_queue())
            self._attach()
            self._send()

    @property
    def unsent(self) -> list[str]:
        """List the attempts that wait for room under the site's limit on queued jobs."""
        return [name for name in self._requests if name not in self._sent and not self._is_lost(name)]

    def detach(self) -> int:
        """Report the jobs that have failed, and those that go on. Return the exit code of a failure, or 0."""
        self._collect(has_queue=True)
        if unsent := self.unsent:
            log.warning(
                "%s found no room in the queue. Run this again as others end.", counted(len(unsent), "run")
            )
        return min(filter(None, self._codes.values()), default=0)

    def _attach(self) -> None:
        """Take over the jobs of earlier commands, and any failure of theirs that is yet to be reported."""
        earlier = sent_tasks(own_submissions())
        for sent in (sent for sent in earlier if sent.task.attempt in self._requests):
            if sent.is_active(self._queue):
                if not (outcome := sent.submission.outcome(sent.task)) or not outcome.is_reported:
                    self._sent[sent.task.attempt] = sent
            elif not (outcome := sent.outcome(self._queue)).is_reported:
                if outcome.code not in (0, EXIT_STOPPED):
                    self._sent.setdefault(sent.task.attempt, sent)
                    continue
                if outcome.code:
                    log.info("Run %s %s. It is submitted again.", sent.task.run, outcome.reason)
                sent.submission.set_outcome(sent.task, outcome.model_copy(update={"is_reported": True}))
        for name, sent in list(
            self._sent.items()
        ):  # A waiting child would not wait for its parent's new job.
            if self._is_pending(sent) and any(parent not in self._sent for parent in self._needs[name]):
                self._withdraw([self._sent.pop(name)])
        for submission in {sent.submission for sent in self._sent.values()}:
            self._resources.enter_context(submission.used())
        self.has_attached = bool(self._sent)
        others = [
            sent
            for sent in earlier
            if sent.task.attempt not in self._requests and sent.is_active(self._queue)
        ]
        if runs := [sent.task.run for sent in others if not (sent.task.is_trial or current_trial())]:
            message = "SLURM still has run %s with earlier inputs. `expcore cancel --outdated` ends those."
            log.info(message, listing(runs))
        remove_ended(self._queue)

    def _send(self) -> None:
        """Submit all that fits. If the queue has no room for an array, halves of it are tried."""
        for names in group(self.unsent, self._requests, self._needs):
            size = largest_array()
            while names := [name for name in names if name not in self._sent and self._may_be_sent(name)]:
                if (size := int(min(size, len(names), self._room - self._active_count()))) <= 0:
                    return
                try:
                    self._send_array(names[:size])
                except QueueFull:
                    if size == 1:
                        if not (queued := self._active_count()):
                            raise
                        self._room = queued
                        log.info("This site lets you queue %d jobs. The rest follow as those end.", queued)
                    size //= 2

    def _send_array(self, names: Sequence[str]) -> None:
        submission, record = self._submission(is_slurm=True)
        label = f"expcore-{submission.folder.name}-{next(self._array_numbers)}"
        requests = [self._requests[name] for name in names]
        parents = {
            self._sent[parent] for name in names for parent in self._needs[name] if parent in self._sent
        }
        after = sorted(
            listed.id for sent in parents if (listed := sent.listed(self._queue)) and listed.is_active
        )
        record.arrays[label] = [request.task for request in requests]
        record.write(submission.folder)  # After a kill, the next command finds the jobs by this name.
        try:
            ids = submit_array(submission, record, label, requests, after)
        except UserError:
            del record.arrays[label]
            record.write(submission.folder)
            raise
        for index, (name, job) in enumerate(zip(names, ids, strict=True)):
            self._sent[name] = Sent(submission, label, index, self._requests[name].task, len(ids) == 1)
            self._queue[label, index] = Listed(job, "PENDING", "None")
        runs = listing(request.task.run for request in requests)
        log.info(
            "Submitted run %s as job %s. The logs are in %s",
            runs,
            ids[0].partition("_")[0],
            submission.folder / label,
        )

    def _update(self) -> None:
        now = time.monotonic()
        if self._is_stopping:
            self._codes = dict.fromkeys(self._futures, EXIT_STOPPED) | self._codes
        elif now >= self._files_due:
            interval = min(max(_QUEUE_SECONDS[0], (now - self._began) / 20), _QUEUE_SECONDS[1])
            has_queue = False
            if now >= self._queue_read + interval:
                self._queue_read = now
                with suppress(UserError):  # A busy controller may not answer, which says nothing of the jobs.
                    self._queue, has_queue = dict(read_queue()), True
            self._collect(has_queue=has_queue)
            if has_queue and self.unsent:
                self._top_up()
            self._files_due = time.monotonic() + _FILES_SECONDS

    def _top_up(self) -> None:
        with submitting():
            self._queue = dict(read_queue())
            for sent in sent_tasks(own_submissions()):  # Another command may have sent some.
                if sent.task.attempt in self._requests and sent.is_active(self._queue):
                    self._sent.setdefault(sent.task.attempt, sent)
            self._send()

    def _collect(self, *, has_queue: bool) -> None:
        """End the jobs that have succeeded, and with a fresh answer from squeue those that have not."""
        waiting = {name: sent for name, sent in self._sent.items() if name not in self._codes}
        ended = {
            submission: submission.ended_attempts()
            for submission in {sent.submission for sent in waiting.values()}
        }
        for name, sent in waiting.items():
            outcome = sent.submission.outcome(sent.task) if name in ended[sent.submission] else None
            if (outcome is None or outcome.code) and has_queue and not sent.is_active(self._queue):
                outcome = sent.outcome(self._queue)
            elif outcome is None or outcome.code:
                continue
            sent.submission.set_outcome(sent.task, outcome.model_copy(update={"is_reported": True}))
            if outcome.code == EXIT_STOPPED and any(map(self._codes.get, self._needs[name])):
                self._codes[name] = outcome.code  # Its parent's failure is the cause.
            else:
                self._end(name, outcome, sent.log)
        if has_queue:
            states = (self._describe(self._sent[name]) for name in self._sent.keys() - self._codes.keys())
            self._show_progress([*sorted(states), *["not yet submitted"] * len(self.unsent)])

    def _close(self) -> None:
        """Withdraw the jobs that can no longer succeed, and a stopped trial's, which nothing would judge."""
        trials = self._is_stopping
        self._withdraw(
            [
                sent
                for name, sent in self._sent.items()
                if self._is_lost(name) or (trials and sent.task.is_trial)
            ]
        )
        if self._is_stopping and not current_trial():
            log.info("The jobs go on. `expcore repro` attaches again, and `expcore cancel` ends them.")
        if all(self._codes.get(name) == 0 for name in self._requests):
            tidy()

    def _withdraw(self, tasks: Sequence[Sent]) -> None:
        with suppress(UserError):
            for sent in cancel(tasks, self._queue):
                sent.submission.set_outcome(sent.task, Outcome(code=EXIT_STOPPED, is_reported=True))

    def _is_lost(self, name: str) -> bool:
        """Tell whether a job needs one that has failed, and so has never been asked for."""
        if name in self._futures:
            return False
        return any(self._codes.get(parent) or self._is_lost(parent) for parent in self._needs[name])

    def _may_be_sent(self, name: str) -> bool:
        return all(parent in self._sent for parent in self._needs[name])

    def _is_pending(self, sent: Sent) -> bool:
        listed = sent.listed(self._queue)
        return listed is not None and listed.state == "PENDING"

    def _active_count(self) -> int:
        return sum(listed.is_active for listed in self._queue.values())

    def _describe(self, sent: Sent) -> str:
        listed = sent.listed(self._queue) or Listed("", "ENDING", "")
        return (
            f"pending ({listed.reason})"
            if self._is_pending(sent) and listed.reason != "None"
            else listed.state.lower()
        )
