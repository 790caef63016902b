"""Sets up the check's temporary folder, and a second process, whose sets have another order."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from expcore.dvc.pipeline import require_tracked_keys
from expcore.errors import ChildFailed
from expcore.launch.process import collecting_rarely, import_torch, thread_count
from expcore.pipeline.checks import check_project
from expcore.plan.project import Project
from expcore.util.written import loading

_SEEN, _OUTPUT = "second.json", "second.log"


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
    for each in [project.select(variant)] if variant else project.configurations:
        if project.params.variants:
            say(f"\n== {each.variant}")
        if (verdict := _check(each, steps, batch_size, second_process, say)) is not None:
            return verdict
    return None


def _check(
    project: Project, steps: int, batch_size: int, second_process: bool, say: Callable[[str], None]
) -> str | None:
    settings, threads = project.params.train, thread_count(project.params)
    if settings.processes > 1:
        say(f"train.processes is {settings.processes}, but this check trains on one process.")
    if settings.compile:
        say("train.compile is on, but this check does not compile.")
    with ExitStack() as held:
        folder = Path(held.enter_context(TemporaryDirectory(prefix="expcore-check-")))
        second = SecondProcess(folder, threads, project.variant) if second_process else None
        if second:
            held.callback(held.enter_context(second.process).kill)
        import_torch(threads)
        from expcore.commands.check.repeats import compare_trials

        with collecting_rarely(), loading(project.root):
            return compare_trials(project, folder, second, steps, batch_size, say)


class SecondProcess:
    """Imports torch at once, which takes longest, and runs none of the user's code until it is told to."""

    def __init__(self, folder: Path, threads: int, variant: str) -> None:
        self._folder = folder
        hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        with (folder / _OUTPUT).open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder), str(threads), variant],
                env={**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONBREAKPOINT": "0"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def begin(self, device: str, steps: int, batch_size: int) -> None:
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            with suppress(BrokenPipeError), self.process.stdin:  # `observations` reports an early end.
                self.process.stdin.write(json.dumps([device, steps, batch_size]).encode())

    def observations(self) -> list[Any]:
        if self.process.wait() != 0:
            output = (self._folder / _OUTPUT).read_text(errors="replace")
            raise ChildFailed(
                f"{output}\nThe same steps failed in a second process (exit code {self.process.returncode})."
            )
        return list(json.loads((self._folder / _SEEN).read_bytes()))


def _serve(folder: Path, threads: int, variant: str) -> None:
    import_torch(threads)
    import torch._dynamo  # The first optimizer would import this.

    from expcore.commands.check.check_run import CheckRun, shrunk

    if not (orders := sys.stdin.read()):
        return
    name, steps, batch_size = json.loads(orders)
    if (device := torch.device(name)).type == "cuda":
        torch.cuda.set_device(device)
    trial = CheckRun(
        folder / "second", shrunk(Project.here(variant).params, steps, batch_size), device, steps
    )
    trial.train()
    trial.evaluate()
    (folder / _SEEN).write_text(json.dumps(trial.seen))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
