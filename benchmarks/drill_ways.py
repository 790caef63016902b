"""The ways in which the crash drill runs a pipeline, and what a user does after a kill under each."""

import json
import shutil
import sys
from contextlib import suppress
from typing import Any

import psutil

from expcore.dvc.internals import abandoned_queue_tasks, experiment_refs
from tests.harness import Workspace, is_gone, wait_for

_MARK = "DRILL_PROJECT"
_REPRODUCE = """
from expcore.commands.repro.command import reproduce
from expcore.runs.log import show_on_console
show_on_console()
exit(reproduce(2))
"""


# Most of a short run is the import of torch, so each kill waits for a cue first: (cue, most seconds after).
NEW_CHECKPOINT = "a new checkpoint"
Cues = list[tuple[str, float]]
_STAGE_CUES = [
    ("", 3.0),
    *[(NEW_CHECKPOINT, 0.4)] * 6,
    ("Trained ", 0.05),
    ("Trained |finished attempt", 0.6),
]
_STAGE_CUES += [("Running stage 'evaluate", 1.0), ("Running stage 'summarize", 1.0)]
_BLIND_CUES = [("", 6.0), *[(NEW_CHECKPOINT, 0.4)] * 3, (NEW_CHECKPOINT, 2.0), (NEW_CHECKPOINT, 5.0)]


class Repro:
    """Runs `dvc repro`, whose log names each stage as it begins, so that a kill can aim at one."""

    command: tuple[str, ...] = ("dvc", "repro")
    cues: Cues = _STAGE_CUES
    names_stages = True

    def start(self, space: Workspace) -> Any:
        return space.start(*self.command, env={_MARK: str(space.root)})

    def kill(self, space: Workspace, process: Any) -> None:
        space.kill(process)

    def recover(self, space: Workspace) -> None:
        """Nothing is needed."""

    def finish(self, space: Workspace) -> dict[str, bytes]:
        space.run(*self.command)
        return space.outcome()

    def reset(self, space: Workspace) -> None:
        for name in ("runs", "results", ".expcore", ".dvc/cache"):
            shutil.rmtree(space / name, ignore_errors=True)
        (space / "dvc.lock").unlink(missing_ok=True)
        for ref in space.git("for-each-ref", "--format=%(refname)", "refs/exps").split():
            space.git("update-ref", "-d", ref)
        space.git("reset", "--quiet", "--hard")


class SideBySide(Repro):
    command, names_stages = ("expcore", "repro", "-j", "2"), False
    cues = _BLIND_CUES


class Recording(Repro):
    """Runs `expcore repro` without its fork server, which a study that is already trained does not need."""

    command = (sys.executable, "-c", _REPRODUCE)


class ExpRun(Repro):
    command = ("dvc", "exp", "run")

    def recover(self, space: Workspace) -> None:
        for lock in space.root.glob(".git/**/*.lock"):
            lock.unlink()
        space.git("checkout", "--quiet", "main")
        space.git("reset", "--quiet")


class Queue(ExpRun):
    command, names_stages = ("sh", "-c", "dvc exp run --queue && dvc exp run --run-all"), False
    cues = _BLIND_CUES

    def kill(self, space: Workspace, process: Any) -> None:
        """The queue's worker has left its parent, so it is found by the variable that `start` gave it."""
        space.kill(process)
        while started := _started_for(space):
            for each in started:
                with suppress(psutil.Error):
                    each.kill()
            wait_for(lambda: all(map(is_gone, started)))

    def recover(self, space: Workspace) -> None:
        super().recover(space)
        if tasks := abandoned_queue_tasks(space.root):
            space.dvc("queue", "kill", *tasks, code=None)
        space.dvc("queue", "remove", "--all", code=None)

    def finish(self, space: Workspace) -> dict[str, bytes]:
        process = self.start(space)
        assert process.wait() == 0, process.log.read_text()
        self.kill(space, process)
        space.dvc("exp", "apply", experiment_refs(space.root)[0][0])
        return space.outcome()


class Sweep(Repro):
    command, names_stages = ("expcore", "sweep", "../lr.yaml", "--json"), False
    cues = _BLIND_CUES

    def start(self, space: Workspace) -> Any:
        self._write(space)
        return super().start(space)

    def finish(self, space: Workspace) -> dict[str, bytes]:
        self._write(space)
        printed = space.run(*self.command).stdout
        found = {"trials": printed.encode()}
        for name, commit, _ in experiment_refs(space.root):  # The record holds the weights' digests.
            found[name] = space.git("rev-parse", f"{commit}:results").encode()
        assert any(trial["state"] == "pruned" for trial in json.loads(printed)["trials"])
        return found

    def _write(self, space: Workspace) -> None:
        space.write(
            "../lr.yaml", "trials: 8\nspace: {optimizer.params.lr: {low: 1e-4, high: 0.3, log: true}}\n"
        )


def _started_for(space: Workspace) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if (each.info["environ"] or {}).get(_MARK) == str(space.root)]
