"""Turns the stale runs into jobs, and opens the executor that `runtime.executor` names for them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from expcore.commands.repro.survey import Step
from expcore.dvc.internals import EXPERIMENT
from expcore.errors import UserError
from expcore.executors import Slurm, executor_settings
from expcore.launch.cluster import ClusterExecutor
from expcore.launch.dask import DaskExecutor
from expcore.launch.local import LocalExecutor
from expcore.launch.process import usable_cores
from expcore.launch.slurm import SlurmExecutor
from expcore.launch.submissions import ClusterTask, Request
from expcore.pipeline import worker
from expcore.pipeline.job import Job
from expcore.pipeline.sharing import equal_run, read_equal
from expcore.plan.attempts import Attempt
from expcore.plan.graph import parent_runs
from expcore.plan.inputs import read_plan
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, RunId

Graph = Mapping[Job, Sequence[Job]]


def job_graph(project: Project, steps: Sequence[Step]) -> Graph:
    """Map each run's job to the jobs that train its parents, or a run that it will share."""
    experiment, equal, jobs = os.environ.get(EXPERIMENT), read_equal(project.root), dict[RunId, Job]()
    for step in steps:
        job = jobs.get(step.run) or Job(project.root, step.run, (), experiment)
        jobs[step.run] = replace(job, stages=(*job.stages, step.stage))
    training = {run: job for run, job in jobs.items() if TRAIN in job.stages}

    def needs(job: Job) -> list[Job]:
        own, seed = project.select(job.run.variant), job.run.seed
        shared = equal_run(own, seed, equal) if job.run in training else None
        return [
            training[run]
            for run in (*parent_runs(own, seed, *job.stages).values(), shared)
            if run in training
        ]

    return {job: needs(job) for job in jobs.values()}


def attempt_of(job: Job) -> Attempt:
    """Return a job's attempt under the plan that prepare-run has written."""
    if (plan := read_plan(job.folder, job.run.variant)) is None:
        raise UserError("The inputs have changed since prepare-run. Run the command again.")
    return Attempt.of(plan, job.run)


def open_executor(project: Project, graph: Graph, workers: int) -> LocalExecutor | ClusterExecutor[Job]:
    if project.params.runtime.executor is None:
        return LocalExecutor(_share_cores(project, [job.run for job in graph], workers))
    requests = {job: _request(project.select(job.run.variant), job) for job in graph}
    return (SlurmExecutor if uses_slurm(project) else DaskExecutor)(project, requests, graph)


def uses_slurm(project: Project) -> bool:
    spec = project.params.runtime.executor
    return spec is not None and isinstance(executor_settings(spec), Slurm)


def _request(project: Project, job: Job) -> Request:
    train, runtime = project.params.train, project.params.runtime
    assert runtime.executor is not None
    nodes, processes = runtime.nodes, train.processes
    there = replace(job, folder=Path(), trains_parents=False)
    task = ClusterTask(
        run=str(job.run),
        attempt=attempt_of(job).name,
        arguments=["-m", worker.__name__, there.to_json()],
        time_limit=runtime.time_limit,
    )
    cpus = processes // nodes * ((1 if train.threads == "auto" else train.threads) + runtime.workers)
    devices = processes // nodes * (train.device != "cpu")
    gpus = devices * (train.device == "cuda")
    return Request(task, executor_settings(runtime.executor), nodes, devices, cpus, gpus)


def _share_cores(project: Project, runs: list[RunId], jobs: int) -> list[list[int]]:
    """Give each job its own cores, or none where confining it would crowd it or change what `auto` counts."""
    jobs, cores, variants = min(jobs, len(runs)), usable_cores(), {run.variant for run in runs}
    share = len(cores) // jobs
    trains = [project.select(variant).params.train for variant in variants]
    if any(train.threads == "auto" or share < train.threads * train.processes for train in trains):
        return [[]] * jobs
    return [cores[job * share : (job + 1) * share] for job in range(jobs)]
