"""Checks each configuration in a temporary folder, with a second process whose sets have another order."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from expcore.dvc.pipeline import require_tracked_keys
from expcore.launch.local import LocalExecutor, start_fork_server
from expcore.launch.process import import_torch, thread_count
from expcore.pipeline import PRELOAD
from expcore.pipeline.checks import check_project
from expcore.plan.project import Project


def check(
    steps: int = 4,
    batch_size: int = 4,
    *,
    variant: str | None = None,
    second_process: bool = True,
    say: Callable[[str], None] = print,
) -> str | None:
    """Explain the first thing that differs between runs, or return None if all is well."""
    project = Project.here()
    require_tracked_keys(project.root)
    check_project(project)
    configurations = [project.select(variant)] if variant else project.configurations
    if second_process:
        os.environ["PYTHONHASHSEED"] = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        start_fork_server(PRELOAD)
    import_torch(thread_count(project.params), project.params.train)  # as the second process does
    from expcore.commands.check.repeats import compare_trials

    with TemporaryDirectory(prefix="expcore-check-") as scratch:
        for configuration in configurations:
            settings = configuration.params.train
            if project.params.variants:
                say(f"\n== {configuration.variant}")
            if settings.processes > 1:
                say(f"train.processes is {settings.processes}, but this check trains on one process.")
            if settings.compile:
                say("train.compile is on, but this check does not compile.")
            with LocalExecutor([[]], _ignore) as executor:
                try:
                    second = executor if second_process else None
                    if verdict := compare_trials(
                        configuration, Path(scratch), second, steps, batch_size, say
                    ):
                        return verdict
                finally:
                    executor.kill_workers()
    return None


def _ignore(job: object, line: str) -> None:
    """Drop the second process's output, which repeats the first's."""
