"""Keeps `expcore repro` and the placeholders that DVC runs for it in step, through a scratch folder."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from expcore.errors import Stopped
from expcore.plan.run_id import RunId, Stage
from expcore.util.atomic import writing
from expcore.util.locks import is_locked, try_lock
from expcore.util.secrets import redact

HANDOFF = "EXPCORE_HANDOFF"
"""This variable names the folder to the stages that DVC runs."""


@dataclass(frozen=True)
class Handoff:
    folder: Path

    @staticmethod
    def from_environment() -> "Handoff":
        return Handoff(Path(os.environ[HANDOFF]))

    def variables(self) -> dict[str, str]:
        return {HANDOFF: str(self.folder)}

    @property
    def takes_requests(self) -> bool:
        """This holds during the first pass, in which DVC finds out which runs are stale."""
        return not (self.folder / "requested").exists()

    def end_requests(self) -> None:
        (self.folder / "requested").touch()

    def request(self, run: RunId) -> None:
        self.append("requests", str(run))

    def requested(self) -> list[RunId]:
        return [RunId.parse(line) for line in self.lines("requests")]

    def append(self, name: str, line: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="replace") as file:
            file.write(line + "\n")

    def lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text("utf-8").splitlines() if path.exists() else []

    def mark_pending(self, stage: Stage, run: RunId) -> None:
        (self.folder / run.stage_name(stage)).touch()

    def mark_done(self, stage: Stage, run: RunId) -> None:
        """Call this whether the work succeeded, failed or was left out."""
        (self.folder / run.stage_name(stage)).unlink(missing_ok=True)

    def close(self) -> None:
        """Stop every placeholder that waits, or that starts from now on."""
        (self.folder / "closed").touch()

    def awaited(self) -> list[str]:
        """List the stages whose placeholders have had to wait."""
        return self.lines("awaited")

    def wait_for(self, stage: Stage, run: RunId, only_while: Callable[[], bool] = lambda: True) -> None:
        announced = False
        while is_locked(self.folder / "lock") and not (self.folder / "closed").exists():
            if not ((self.folder / run.stage_name(stage)).exists() and only_while()):
                return
            if not announced:
                self.append("awaited", run.stage_name(stage))
                announced = True
            time.sleep(0.05)
        raise Stopped("The command that trains the runs has stopped.")


def warn(message: str) -> None:
    """Log a warning from prepare-run. `expcore repro` hides that stage's output, so it shows a copy."""
    logging.getLogger("expcore").warning("%s", message)
    if HANDOFF in os.environ:
        Handoff.from_environment().append("warnings", redact(message))


def tell(message: str) -> None:
    """Work as `warn` does, for what is no problem."""
    logging.getLogger("expcore").info("%s", message)
    if HANDOFF in os.environ:
        Handoff.from_environment().append("notes", redact(message))


@contextmanager
def new_handoff(state: Path) -> Iterator[Handoff]:
    locks = state / "locks"  # /tmp may be swept during a long run.
    with writing(locks):
        locks.mkdir(exist_ok=True)
        made = tempfile.TemporaryDirectory(prefix="repro-", dir=locks, ignore_cleanup_errors=True)
    with made as scratch:
        lock = try_lock(Path(scratch) / "lock")  # Even SIGKILL frees it, so no placeholder waits for ever.
        assert lock is not None
        try:
            yield Handoff(Path(scratch))
        finally:
            lock.release()
