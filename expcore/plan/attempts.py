"""Keeps work in progress: a run's folder for each plan and run, outside the outputs that DVC deletes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from expcore.dvc.internals import EXPERIMENT, dvc_root, locked_output, main_root, read_lock
from expcore.errors import UserError
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import TRAIN, UNUSED, RunId, Stage
from expcore.plan.stage_watch import new_watch
from expcore.plan.trials import current_trial
from expcore.runs.folder import LOCK_WAIT, Files, files_in, is_run, write_status
from expcore.runs.metadata import Plan, RunStatus
from expcore.util import executed, layout
from expcore.util.atomic import PARTIAL, keep_out_of_git, link_or_copy, remove, write_text, writing
from expcore.util.locks import is_locked, try_lock
from expcore.util.records import RecordFile
from expcore.util.written import read_lines

EVALUATED = "evaluated"
"""The folder of an attempt into which its run is evaluated."""
PROGRESS = "scored"
"""The folder of an attempt with the batches that an unfinished evaluation has scored."""
START = "start"
"""The folder of an attempt with the parents that it needs only to begin."""
NOTES = (executed.FILES, executed.VARIABLES)
"""The files in which the run-time check notes what training used."""


class AttemptRecord(RecordFile):
    FILE = "attempt.json"
    seed: int
    variant: str | None = None
    seeds: list[int] | None = None
    """The seeds in params.yaml, by which the live page tells how much of a result is left."""
    project: str
    workspace: str | None = None
    """The top of its repository, since several can share a state folder."""
    in_copy: bool | None = None
    """Whether a queued or temporary experiment ran it."""
    experiment: str | None
    job: str | None
    threads: int
    plan: Plan
    lock_at_delivery: str | None = None
    """The output's hash in dvc.lock when the attempt was delivered. Before that it is unset."""

    @property
    def run(self) -> RunId:
        return RunId.from_record(self.variant, self.seed)

    @property
    def ran_in_copy(self) -> bool:
        return self.experiment is not None if self.in_copy is None else self.in_copy

    @property
    def delivered(self) -> bool:
        return "lock_at_delivery" in self.model_fields_set


_NOT_OUTPUTS = (
    *(AttemptRecord.FILE, EVALUATED, PROGRESS, START, *NOTES),
    *(layout.CHECKPOINTS, layout.LOCK, layout.LOGGED),
)


@dataclass(frozen=True)
class Attempt:
    folder: Path

    @staticmethod
    def of(plan: Plan, run: RunId) -> "Attempt":
        """Return the attempt at a run under a plan. A sweep's trial has its own, since pruning removes it."""
        suffix = f"@{trial.name}" if (trial := current_trial(run.variant)) else ""
        return Attempt(state_folder() / "attempts" / (run.attempt_name(plan.fingerprint) + suffix))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def trial(self) -> str | None:
        return self.name.partition("@")[2] or None

    @property
    def record(self) -> AttemptRecord:
        return AttemptRecord.read(self.folder)

    @property
    def live(self) -> bool:
        # The ranks of a launcher that was killed hold only the run's own lock.
        return is_locked(self._lock) or is_locked(self.folder / layout.LOCK)

    @property
    def finished(self) -> bool:
        return is_run(self.folder) and RunStatus.read(self.folder).status == "finished"

    @property
    def step(self) -> int:
        """The newest step that is saved."""
        saved = layout.newest_checkpoint_step(self.folder)
        return RunStatus.read(self.folder).step if self.finished else saved

    @property
    def has_work(self) -> bool:
        return self.finished or bool(layout.saved_checkpoints(self.folder))

    @property
    def evaluation_saves(self) -> int:
        """Count the files that an unfinished evaluation has saved."""
        return len(list(self.folder.glob(f"{PROGRESS}/*/[!.]*")))

    @property
    def has_notes(self) -> bool:
        """Tell whether training has used a file outside its plan."""
        return any(read_lines(self.folder / executed.FILES))

    @property
    def parents(self) -> dict[str, Path]:
        """Map each parent's name to the copy of its run."""
        return layout.stored_parents(self.folder, START) | layout.stored_parents(self.folder)

    @property
    def updated(self) -> float:
        return max((status.st_mtime for status in self._file_statuses()), default=0.0)

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self._file_statuses())

    def begin(self, plan: Plan, run: RunId, threads: int, seeds: Sequence[int] = ()) -> None:
        """Mark the attempt as running, and clear it if it has no saved work."""
        if not self.has_work:
            self.clear()
        write_status(self.folder, "running")
        AttemptRecord(
            seed=run.seed,
            variant=run.recorded_variant,
            seeds=list(seeds),
            project=project_name(),
            workspace=str(main_root(Path.cwd()).resolve()),
            in_copy=EXPERIMENT in os.environ
            and dvc_root(Path.cwd()).resolve() != main_root(Path.cwd()).resolve(),
            experiment=os.environ.get(EXPERIMENT),
            job=os.environ.get("SLURM_JOB_ID"),
            threads=threads,
            plan=plan,
        ).write(self.folder)

    def clear(self) -> None:
        """Remove all but the attempt's own records and its log."""
        kept = (AttemptRecord.FILE, layout.STATUS, layout.LOG, layout.LOCK, layout.LOGGED)
        with writing(self.folder):
            for path in self.folder.glob("*"):
                if path.name not in kept:
                    remove(path)

    def update(self, **fields: object) -> None:
        self.record.model_copy(update=fields).write(self.folder)

    @contextmanager
    def held(self, seconds: float = LOCK_WAIT) -> Iterator[None]:
        keep_out_of_git(state_folder())
        lock = try_lock(self._lock, seconds)
        try:
            inner = lock and self.folder.exists() and try_lock(self.folder / layout.LOCK, seconds)
            if lock is None or inner is None:
                raise Busy(
                    f"Another process is already training the attempt {self.name}. Wait for it, or stop it: "
                    "`expcore attempts` lists what is running."
                )
            if inner:
                inner.release()
            yield
        finally:
            if lock is not None:
                lock.release()

    def outputs(self) -> Files:
        """List the files of the run's trained folder. Readers check the provenance, so it comes last."""
        files = files_in(self.folder)
        names = [
            name
            for name in files
            if name.partition("/")[0] not in _NOT_OUTPUTS and not name.endswith(PARTIAL)
        ]
        return {name: files[name] for name in sorted(names, key=lambda name: name == layout.PROVENANCE)}

    def is_recorded(self, root: Path) -> bool:
        """Tell whether the dvc.lock under `root` has taken the outputs in since they were delivered."""
        record = self.record
        if not record.delivered:
            return False
        md5, size = locked_output(read_lock(root), record.run.stage_name(TRAIN))
        own_size = sum(path.stat().st_size for path in self.outputs().values())
        return md5 != record.lock_at_delivery and size == own_size

    def deliver_training(self, root: Path, lock: bytes | None) -> None:
        """Link the outputs into runs/. The attempt keeps its links until DVC has recorded them.

        `lock` is the content of dvc.lock, by whose later change `is_recorded` knows that it has.
        """
        run = self.record.run
        self.update(lock_at_delivery=locked_output(lock, run.stage_name(TRAIN))[0])
        with writing(self.folder):
            remove(self.folder / layout.CHECKPOINTS)
        _link_files(self.outputs(), root / run.train_folder)

    def deliver_evaluation(self, destination: Path) -> None:
        _link_files(files_in(self.folder / EVALUATED), destination)

    def release(self, *, keep_training: bool = False, keep_progress: bool = True) -> None:
        """Remove what DVC has recorded, so that `dvc repro -f` does the work again."""
        if self.folder.exists() and not (keep_progress and self.evaluation_saves):
            with suppress(Busy), self.held(0), writing(self.folder):
                remove(self.folder / EVALUATED)
                record = AttemptRecord.find(self.folder)
                if record is None or (self.finished and record.delivered and not keep_training):
                    self.discard()

    def discard(self) -> None:
        """Delete the attempt. Call this while holding it."""
        # It is renamed first, so that a kill leaves no half attempt under a name that would be continued.
        doomed = self.folder.with_name(f".{self.name}.removed")
        with writing(self.folder):
            remove(doomed)
            self.folder.rename(doomed)
            remove(doomed)

    def set_aside(self) -> Path | None:
        """Free the folder, and return the numbered one that keeps any work. Call this while holding it."""
        with writing(self.folder):
            if not self.has_work:
                remove(self.folder)
                return None
            names = (self.folder.with_name(f"{self.name}.{number}") for number in count(1))
            return self.folder.rename(next(name for name in names if not name.exists()))

    @property
    def _lock(self) -> Path:
        return self.folder.parent.parent / "locks" / f"{self.name}.lock"

    def _file_statuses(self) -> Iterator[os.stat_result]:
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):  # a live attempt's files come and go
                if path.name != layout.LOCK and path.is_file():
                    yield path.stat()


class Busy(UserError):
    """Raised when another process has locked the attempt."""


@dataclass(frozen=True)
class PlannedRun:
    """Joins a run to the project, the inputs and the attempt that a stage works with."""

    id: RunId
    project: Project
    inputs: Inputs
    attempt: Attempt
    strict: bool = True
    """Whether the run may use only the files in its plan. Those of `expcore check` may use any."""
    parents: Mapping[str, Path] | None = None
    """Runs to take for the parents, unchecked. Without the one to continue, training starts at step 1."""

    @property
    def name(self) -> str:
        """The run's name in TensorBoard and other trackers, such as lower-lr/wide/seed-0."""
        parts = [os.environ.get(EXPERIMENT) or "workspace", self.id.recorded_variant, f"seed-{self.id.seed}"]
        return "/".join(filter(None, parts))

    @cached_property
    def watch(self) -> executed.ExecutionWatch:
        """The check on which files training uses."""
        return self.new_watch(self.attempt.folder)

    def new_watch(
        self, notes: Path, more: Iterable[str] = (), own: Iterable[Path] = ()
    ) -> executed.ExecutionWatch:
        watch = new_watch(self.inputs, notes, more, own)
        return watch if self.strict else replace(watch, is_exempt=lambda path: True)

    @staticmethod
    def of(run: RunId, project: Project) -> "PlannedRun":
        inputs = Inputs(project)
        return PlannedRun(run, project, inputs, Attempt.of(inputs.plan, run))


def attempt_records(pattern: str = "[!.]*") -> dict[Attempt, AttemptRecord]:
    """Read this project's attempts from the oldest to the newest, or outside a project the repository's."""
    top, found = main_root(Path.cwd()).resolve(), {}
    # A state folder inside the repository is its own, even after the repository was moved or copied.
    is_own_folder = state_folder().resolve().is_relative_to(top)
    for attempt in _stored_attempts(pattern):
        with suppress(UserError):  # Another process may be removing it.
            record = attempt.record
            in_project = record.project == project_name() or not Path("params.yaml").exists()
            if in_project and (is_own_folder or record.workspace in (None, str(top))):
                found[attempt] = record
    return {attempt: found[attempt] for attempt in sorted(found, key=lambda attempt: attempt.updated)}


def all_attempts(pattern: str = "[!.]*") -> list[Attempt]:
    return list(attempt_records(pattern))


def _stored_attempts(pattern: str = "[!.]*") -> list[Attempt]:
    records = (state_folder() / "attempts").glob(f"{pattern}/{AttemptRecord.FILE}")
    return [Attempt(path.parent) for path in records]


def attempts_of(run: RunId) -> list[Attempt]:
    """List this project's attempts at a run, from the oldest to the newest."""
    records = attempt_records(run.attempt_name("?" * 12) + "*")
    return [attempt for attempt, record in records.items() if record.run == run]


def other_work(plan: Plan, run: RunId) -> list[Attempt]:
    """List the attempts at a run that have saved work under another plan. A sweep's trials stand apart."""
    own = Attempt.of(plan, run)
    return [
        attempt
        for attempt in attempts_of(run)
        if attempt != own and not (own.trial or attempt.trial) and attempt.has_work
    ]


def project_name() -> str:
    """Return the project's path in its DVC repository, whose projects share one folder of attempts."""
    return Path.cwd().relative_to(dvc_root(Path.cwd())).as_posix()


def _link_files(files: Files, destination: Path) -> None:
    """Replace the folder `destination` by one with these files, linked or else copied."""
    with writing(destination):
        remove(destination)
        for name, path in files.items():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path, destination / name)


def mark_unused(root: Path, run: RunId, stage: Stage) -> None:
    """Write the output of a stage whose seed its variant leaves out."""
    with writing(folder := root / run.output(stage)):
        remove(folder)
    write_text(folder / UNUSED, "This variant's seeds in params.yaml leave this one out.\n", sync=False)


def remove_leftovers() -> None:
    """Remove what a kill left of an attempt's removal or adoption, of a launch, or of a re-evaluation."""
    for path in (state_folder() / "attempts").glob(".*.*"):
        with suppress(Busy), Attempt(path.with_name(path.stem[1:])).held(0), writing(path):
            remove(path)
    if not any(attempt.live for attempt in _stored_attempts()):
        remove(state_folder() / "launches")
    for progress in list((state_folder() / "attempts").glob(f"[!.]*/{PROGRESS}")):
        if not (progress.parent / AttemptRecord.FILE).exists():  # Such an attempt is in no list.
            Attempt(progress.parent).release(keep_progress=False)
