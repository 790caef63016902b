"""Provides the executor that runs each job in a fresh process on a worker of the user's Dask cluster."""

import logging
import math
import os
import platform
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from expcore.config.values import diff
from expcore.errors import EXIT_MISTAKE, EXIT_STOPPED, UserError, listing
from expcore.executors import Dask
from expcore.launch.cluster import ClusterExecutor, J, require_package
from expcore.launch.slurm_queue import tidy
from expcore.launch.submissions import ClusterTask, Request, Submission, TaskOutcome, run_process, submitting
from expcore.plan.inputs import all_inputs
from expcore.plan.packages import used_packages
from expcore.runs.modules import installed_versions
from expcore.util.atomic import write_text

log = logging.getLogger("expcore")

_STOP = "stop"
_POLL_SECONDS = 0.1
_SET_BY_DASK = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MALLOC_TRIM_THRESHOLD_",
    "PYTHONHASHSEED",
)
"""The variables that Dask gives its workers. A run gets the user's own values instead."""


class DaskExecutor(ClusterExecutor[J]):
    """Hands each job to Dask once it is asked for. Dask gives a lost worker's job to another."""

    def _open(self) -> None:
        require_package("distributed", "dask")
        self._running: dict[str, Any] = {}
        self._due, self._unfit = 0.0, set[str]()
        self._client = self._connect()
        tidy()
        with submitting():
            self._sent, record = self._submission(None)
            record.arrays["dask"] = [request.task for request in self._requests.values()]
            record.write(self._sent.folder)
        self._resources.callback(self._close)
        self._versions = self._needed_versions()
        answers = self._client.run(unfitness, str(self._sent.folder), self._versions, on_error="return")
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        self._gpus = any("GPU" in worker["resources"] for worker in workers.values())
        for request in self._requests.values() if workers else ():
            if not any(
                _covers(worker["resources"], self._resources_of(request)) for worker in workers.values()
            ):
                raise UserError(
                    f"Run {request.task.run} needs the resources {self._resources_of(request)}, which no "
                    "Dask worker has. Start one with --resources, or change the executor's `resources`."
                )
        for address, answer in answers.items():
            if answer is not None:
                problem = answer if isinstance(answer, str) else f"cannot import expcore ({answer!r})"
                name = workers.get(address, {}).get("name", address)
                raise UserError(
                    f"The Dask worker {name} at {address} {problem}. Fix that, or stop that worker."
                )

    def _connect(self) -> Any:
        from distributed import Client

        settings = next(iter(self._requests.values())).settings
        assert isinstance(settings, Dask)
        if (
            settings.scheduler_file and not Path(settings.scheduler_file).exists()
        ):  # Dask would wait for ever.
            raise UserError(
                f"runtime.executor: {settings.scheduler_file} does not exist. Start the scheduler."
            )
        try:
            client = Client(settings.address, scheduler_file=settings.scheduler_file, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise UserError(
                f"runtime.executor: cannot reach Dask's scheduler: {error}. Start it first."
            ) from None
        return self._resources.enter_context(client)

    def _needed_versions(self) -> dict[str, str | None]:
        names = {"expcore", "numpy", "torch"}
        for inputs in all_inputs(self._project).values():
            sections = inputs.project.params.training() | {
                "evaluate": inputs.project.params.evaluate.model_dump()
            }
            names |= used_packages(inputs.used.sources | inputs.used.evaluation_sources, sections).keys()
        return versions_of(names)

    def _update(self) -> None:
        if time.monotonic() < self._due and not self._is_stopping:
            return
        self._due = time.monotonic() + _POLL_SECONDS
        if self._is_stopping and not (self._sent.folder / _STOP).exists():
            write_text(self._sent.folder / _STOP, "")
        for name in [name for name in self._futures if name not in self._codes]:
            future = self._running.get(name)
            if future is not None and future.done():
                self._take_result(name)
            elif self._is_stopping:
                if not self._sent.is_used(name):  # One that has begun is waited for, until it has saved.
                    self._codes[name] = EXIT_STOPPED
            elif future is None:
                self._running[name] = self._send(name)
        left = self._requests.keys() - self._codes.keys()
        self._show_progress(["not finished"] * len(left))

    def _resources_of(self, request: Request) -> dict[str, float]:
        assert isinstance(request.settings, Dask)
        wanted = {"GPU": request.devices * self._gpus, **request.settings.resources}
        return {kind: amount for kind, amount in wanted.items() if amount}

    def _send(self, name: str) -> Any:
        request, (submission, record) = self._requests[name], self._submission(None)
        variables = {key: os.environ.get(key) for key in _SET_BY_DASK} | record.variables
        arguments = (
            str(submission.folder),
            record.code,
            variables,
            request.task.model_dump_json(),
            self._versions,
        )
        return self._client.submit(
            run_on_worker,
            *arguments,
            key=f"expcore-{request.task.run}-{uuid.uuid4().hex[:8]}",
            resources=self._resources_of(request) or None,
            workers=self._fit_workers() if self._unfit else None,
        )

    def _fit_workers(self) -> list[str]:
        return sorted(self._client.nthreads().keys() - self._unfit)

    def _take_result(self, name: str) -> None:
        """End a job, unless an unfit worker has refused it, and another can take it."""
        try:
            answer = self._running.pop(name).result()
        except Exception as error:  # Dask gives up after several lost workers, or has lost its scheduler.
            answer = {
                "code": 1,
                "reason": f"failed in Dask with {type(error).__name__}: {error}".rstrip(". "),
            }
        if address := answer.pop("refused_by", None):
            if address not in self._unfit:
                self._unfit.add(address)
                log.error(
                    "Run %s %s. That worker gets no more runs.",
                    self._requests[name].task.run,
                    answer["reason"],
                )
            if self._fit_workers():
                return
        self._end(name, TaskOutcome.model_validate(answer), _log_file(self._sent, name))

    def _close(self) -> None:
        if not self._running and not any(self._codes.values()):
            self._sent.remove()
        else:
            with suppress(UserError):
                write_text(self._sent.folder / _STOP, "")


def _covers(declared: Mapping[str, float], wanted: Mapping[str, float]) -> bool:
    return all(declared.get(kind, 0) >= amount for kind, amount in wanted.items())


def versions_of(names: Iterable[str]) -> dict[str, str | None]:
    # A worker may have torch's build for GPUs, and the login node that for CPUs.
    releases = {name: version.partition("+")[0] for name, version in installed_versions().items()}
    python = ".".join(platform.python_version_tuple()[:2])
    return {name: releases.get(canonicalize_name(name)) for name in sorted(names)} | {"python": python}


def unfitness(submission: str, versions: Mapping[str, str | None]) -> str | None:
    """Say why this worker cannot do the project's runs, if it cannot."""
    if not os.access(submission, os.R_OK | os.W_OK):
        return f"cannot read and write {submission}, and so does not share the project's file system"
    changes = [
        f"{name} {there or 'missing'}, not {here}"
        for name, (here, there) in diff(versions, versions_of(versions)).items()
    ]
    return f"has other packages than this command ({listing(changes)})" if changes else None


def run_on_worker(
    submission: str,
    code: str,
    variables: Mapping[str, str | None],
    content: str,
    versions: Mapping[str, str | None],
) -> dict[str, Any]:
    """Do a task in a fresh process, and return its outcome. That process saves and ends if this one dies."""
    from distributed import get_worker

    task, sent, worker = ClusterTask.model_validate_json(content), Submission(Path(submission)), get_worker()
    if problem := unfitness(submission, versions):  # This worker may have joined since the start.
        reason = f"was refused, since the Dask worker {worker.name} {problem}"
        return {"code": EXIT_MISTAKE, "reason": reason, "refused_by": worker.address}
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    stop, output = sent.folder / _STOP, _log_file(sent, task.attempt)
    output.parent.mkdir(exist_ok=True)
    with sent.used(task.attempt), output.open("a", buffering=1, encoding="utf-8") as file:
        file.write(f"On the Dask worker {worker.name}.\n")
        if stop.exists():
            return TaskOutcome(code=EXIT_STOPPED).model_dump()
        outcome = run_process(task, code, environment, file, lambda: math.inf if stop.exists() else None)
        sent.set_outcome(task, outcome)
    return outcome.model_dump()


def _log_file(submission: Submission, attempt: str) -> Path:
    return submission.folder / "logs" / f"{attempt}.log"
