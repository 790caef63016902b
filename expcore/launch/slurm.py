"""Provides the executor that queues a study's runs under SLURM, and attaches to those that are queued."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count

from expcore.dvc.internals import EXPERIMENT
from expcore.errors import EXIT_STOPPED, UserError, listing
from expcore.launch.cluster import ClusterExecutor, J, require_package
from expcore.launch.slurm_arrays import QueueFull, group, submit_array
from expcore.launch.slurm_commands import site, slurm
from expcore.launch.slurm_queue import (
    Listed,
    Sent,
    cancel,
    end_trials,
    read_queue,
    remove_ended,
    sent_tasks,
    tidy,
)
from expcore.launch.submissions import TaskOutcome, own_submissions, submitting
from expcore.plan.trials import current_trial
from expcore.util.text import counted

log = logging.getLogger("expcore")

_FILES_SECONDS = 0.2
_QUEUE_SECONDS = (5, 60)
"""squeue is asked at intervals of a twentieth of the time so far, within these bounds."""
_LIMIT_SECONDS = 600  # A limit on queued jobs may be a group's, and so change.


class SlurmExecutor(ClusterExecutor[J]):
    """Queues every job at once, with children after their parents. The jobs outlive this process."""

    def _open(self) -> None:
        require_package("submitit", "slurm")
        self._sent: dict[str, Sent] = {}
        self._too_early: set[tuple[str, int]] = set()  # These jobs began while a parent had no job.
        self._array_numbers, self._limit = count(), (0, 0.0)
        self._began = self._files_due = self._queue_read = time.monotonic()
        self._resources.callback(self._close)
        self._catch_up(is_first=True)

    @property
    def unsent(self) -> list[str]:
        """List the attempts that wait for room under the site's limit on queued jobs."""
        return [name for name in self._requests if name not in self._sent and not self._is_lost(name)]

    def detach(self) -> int | None:
        """Say what is left. Return a failed job's exit code, or else 0, or None if all have succeeded."""
        self._show_states()
        if unsent := self.unsent:
            log.warning(
                "%s found no room in the queue. Run this again as others end.", counted(len(unsent), "run")
            )
        return None if self._has_succeeded else min(filter(None, self._codes.values()), default=0)

    @property
    def _has_succeeded(self) -> bool:
        return all(self._codes.get(name) == 0 for name in self._requests)

    def _catch_up(self, *, is_first: bool = False) -> None:
        """Take over what other commands have sent, and submit the rest as far as there is room."""
        with submitting():
            self._queue = dict(read_queue())
            earlier = sent_tasks(own_submissions())
            wanted = self._requests.keys() - self._sent.keys()
            self._attach([sent for sent in earlier if sent.task.attempt in wanted])
            self._collect(has_queue=True)
            if is_first:
                self._mention([sent for sent in earlier if sent.task.attempt not in self._requests])
                remove_ended(self._queue)
            self._send()

    def _attach(self, tasks: Sequence[Sent]) -> None:
        """Follow the jobs that are active, or whose success or failure no command has taken in yet."""
        for sent in tasks:
            if (own := sent.submission.outcome(sent.task)) and own.is_reported:
                continue
            if sent.is_active(self._queue):
                if sent.is_whole(self._queue):
                    self._sent[sent.task.attempt] = sent
                else:
                    self._withdraw([sent])
            elif (outcome := sent.outcome(self._queue)).code != EXIT_STOPPED and (
                outcome.code or sent.task.own_attempt.finished
            ):
                self._sent.setdefault(sent.task.attempt, sent)
            else:
                sent.report(outcome)
                if outcome.code:
                    log.info("Run %s %s. It is submitted again.", sent.task.run, outcome.reason)
        for submission in {sent.submission for sent in tasks if self._sent.get(sent.task.attempt) is sent}:
            self._resources.enter_context(submission.used())
            self.has_attached = True

    def _mention(self, others: Iterable[Sent]) -> None:
        runs = [sent.task.run for sent in others if sent.is_active(self._queue) and not sent.task.is_trial]
        if runs and not current_trial():
            log.info(
                "SLURM still has run %s with earlier inputs. `expcore cancel --outdated` ends those.",
                listing(runs),
            )

    def _send(self) -> None:
        """Submit all that fits. If the queue has no room for an array, halves of it are tried."""
        for name in self._requests:  # A waiting child would not wait for its parent's new job.
            if (sent := self._sent.get(name)) and not self._has_sent_parents(name):
                if self._is_pending(sent):
                    self._withdraw([self._sent.pop(name)])
                else:
                    self._too_early.add((sent.name, sent.index))
        for names in group(self.unsent, self._requests, self._needs):
            size = site().largest_array
            while names := [
                name for name in names if name not in self._sent and self._has_sent_parents(name)
            ]:
                queued = sum(listed.is_active for listed in self._queue.values())
                limit = self._limit[0] if time.monotonic() < self._limit[1] else site().most_jobs // 2
                if (size := min(size, len(names), limit - queued)) <= 0:
                    return
                try:
                    self._send_array(names[:size])
                except QueueFull:
                    if size == 1:
                        if not queued:
                            raise
                        self._limit = queued, time.monotonic() + _LIMIT_SECONDS
                        log.info("This site lets you queue %d jobs. The rest follow as those end.", queued)
                    size //= 2

    def _send_array(self, names: Sequence[str]) -> None:
        submission, record = self._submission(site().name)
        label = f"expcore-{submission.folder.name}-{next(self._array_numbers)}"
        requests = [self._requests[name] for name in names]
        parents = {self._sent[parent].listed(self._queue) for name in names for parent in self._needs[name]}
        after = sorted(listed.id for listed in parents if listed and listed.is_active)
        record.arrays[label] = [request.task for request in requests]
        record.write(submission.folder)  # After a kill, the next command finds the jobs by this name.
        for request in requests:
            submission.set_outcome(request.task, None)
        try:
            ids = submit_array(submission, record, label, requests, after)
        except UserError as error:
            if not isinstance(error, QueueFull):  # After a timeout, the array may be queued all the same.
                with suppress(UserError):
                    slurm("scancel", f"--name={label}")
            del record.arrays[label]
            record.write(submission.folder)
            raise
        for index, (request, job) in enumerate(zip(requests, ids, strict=True)):
            self._sent[request.task.attempt] = Sent(submission, label, index, request.task, len(ids) == 1)
            self._queue[label, index] = Listed(job, "PENDING", "None")
        runs, job = listing(request.task.run for request in requests), ids[0].partition("_")[0]
        log.info("Submitted run %s as job %s. The logs are in %s", runs, job, submission.folder / label)

    def _update(self) -> None:
        now = time.monotonic()
        if self._is_stopping:
            self._codes = dict.fromkeys(self._futures, EXIT_STOPPED) | self._codes
        elif now >= self._files_due:
            interval = min(max(_QUEUE_SECONDS[0], (now - self._began) / 20), _QUEUE_SECONDS[1])
            has_queue = now >= self._queue_read + interval and self._read_queue()
            self._collect(has_queue=has_queue)
            if has_queue:
                self._show_states()
                if self.unsent:
                    try:
                        self._catch_up()
                    except UserError as error:  # The jobs that are queued must still be followed.
                        if len(self._codes) == len(self._sent):
                            raise
                        log.warning("%s", error)
            self._files_due = time.monotonic() + _FILES_SECONDS

    def _read_queue(self) -> bool:
        """Ask squeue. A busy controller may not answer, which says nothing of the jobs."""
        self._queue_read = time.monotonic()
        with suppress(UserError):
            self._queue = dict(read_queue())
            return True
        return False

    def _collect(self, *, has_queue: bool) -> None:
        """End the jobs that have succeeded, and with a fresh answer from squeue those that have not."""
        waiting = {
            name: self._sent[name]
            for name in self._requests
            if name in self._sent and name not in self._codes
        }
        ended = {
            name
            for folder in {sent.submission for sent in waiting.values()}
            for name in folder.ended_attempts()
        }
        for name, sent in waiting.items():
            outcome = sent.submission.outcome(sent.task) if name in ended else None
            if outcome is None or outcome.code:
                if not has_queue or sent.is_active(self._queue):
                    continue
                outcome = sent.outcome(self._queue)
            sent.report(outcome)
            if outcome.code != EXIT_STOPPED:
                self._end(name, outcome, sent.log)
            elif (
                outcome.can_continue
                or (sent.name, sent.index) in self._too_early
                or not self._has_sent_parents(name)
            ):
                del self._sent[name]  # It could not requeue itself, or has begun before such a parent's end.
            elif any(map(self._codes.get, self._needs[name])):
                self._codes[name] = outcome.code  # Its parent's failure is the cause.
            else:
                self._end(name, outcome, sent.log)

    def _show_states(self) -> None:
        states = []
        for name in self._sent.keys() - self._codes.keys():
            listed = self._sent[name].listed(self._queue) or Listed("", "ENDING", "")
            has_reason = listed.state == "PENDING" and listed.reason != "None"
            states.append(f"pending ({listed.reason})" if has_reason else listed.state.lower())
        self._show_progress([*sorted(states), *["not yet submitted"] * len(self.unsent)])

    def _close(self) -> None:
        """Withdraw the jobs that can no longer succeed, and a stopped sweep's, whose copy will be gone."""
        if self._is_stopping and current_trial():
            with suppress(UserError):
                end_trials([os.environ[EXPERIMENT]])
            return
        self._withdraw([sent for name, sent in self._sent.items() if self._is_lost(name)])
        if self._is_stopping:
            log.info("The jobs go on. `expcore repro` attaches again, and `expcore cancel` ends them.")
        elif self._has_succeeded:
            tidy()

    def _withdraw(self, tasks: Sequence[Sent]) -> None:
        with suppress(UserError):
            for sent in cancel(tasks, self._queue):
                sent.report(TaskOutcome(code=EXIT_STOPPED))

    def _is_lost(self, name: str) -> bool:
        """Tell whether a job needs one that has failed, and so has never been asked for."""
        if name in self._futures:
            return False
        return any(self._codes.get(parent) or self._is_lost(parent) for parent in self._needs[name])

    def _has_sent_parents(self, name: str) -> bool:
        return all(parent in self._sent for parent in self._needs[name])

    def _is_pending(self, sent: Sent) -> bool:
        listed = sent.listed(self._queue)
        return listed is not None and listed.state == "PENDING"
