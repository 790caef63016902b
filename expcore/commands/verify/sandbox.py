"""Checks a revision out into a temporary folder, and reruns its pipeline there."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from expcore.commands.verify.release import other_release_note
from expcore.config.params import load_params
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc.checkout import check_out, run_quietly
from expcore.dvc.internals import DVC, LOCK, StatusEntry, dvc_root, parse_status
from expcore.errors import UserError
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, VARIANT_RESULTS, stored_runs
from expcore.results.summary import METRICS, RECORD, SEEDS
from expcore.results.writing import collect, write_results
from expcore.runs.log import NO_LOGGERS
from expcore.util.atomic import write_bytes, write_text
from expcore.util.secrets import redact_settings


@dataclass(frozen=True)
class Sandbox:
    scratch: Path
    project: Path
    """This is the checkout's copy of the project folder."""
    environment: Mapping[str, str]

    def dvc(self, *args: str, failure: str, fix: str = "", show: Callable[[str], None] | None = None) -> str:
        """Return the command's output, or raise `failure` with its last lines. `show` gets each line."""
        succeeded, output = run_quietly([*DVC, *args], self.project, self.environment, show)
        if not succeeded:
            last = " ".join([line for line in output.splitlines() if line.strip()][-2:])
            raise UserError(f"{failure} {last}\n{fix}".strip())
        return output

    @property
    def state_folder(self) -> Path:
        return dvc_root(self.project) / ".expcore"

    def python(self, module: str, *args: str, failure: str) -> None:
        succeeded, output = run_quietly([sys.executable, "-m", module, *args], self.project, self.environment)
        if not succeeded:
            raise UserError(f"{failure}\n{output}")

    def reset_runs(self, lock: bytes | None) -> None:
        """Remove every run, and put `lock` in the place of dvc.lock."""
        for run in stored_runs(self.project):
            for folder in (run.train_folder, run.eval_folder):
                shutil.rmtree(self.project / folder, ignore_errors=True)
        if lock is not None:
            write_bytes(self.project / LOCK, lock, sync=False)

    def check_out(self, *sources: str) -> bool:
        return run_quietly([*DVC, "checkout", "--", *sources], self.project, self.environment)[0]

    def status(self) -> list[StatusEntry]:
        failure = "DVC cannot read the revision's pipeline."
        if (status := parse_status(self.dvc("status", "--json", failure=failure))) is None:
            raise UserError(failure)
        return status


@contextmanager
def sandbox(root: Path, commit: str) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="expcore-verify-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        project, environment = check_out(root, commit, scratch)
        yield Sandbox(scratch, project, environment | {NO_LOGGERS: "1"})


def rerun(box: Sandbox, seeds: Sequence[int] | None, show: Callable[[str], None]) -> None:
    if seeds is not None:
        # The plan holds no seed list, so this changes nothing about the seeds that stay.
        params = box.project / "params.yaml"
        write_text(params, to_yaml({**read_yaml(params), "seeds": list(seeds)}))
    _reproduce(box, [], show)


def rerun_only(
    box: Sandbox, variants: Sequence[str], seeds: Sequence[int] | None, show: Callable[[str], None]
) -> None:
    """Rerun some runs of these configurations, and summarize them here, since the stage needs them all."""
    base = Project(box.project, load_params(box.project / "params.yaml"))
    chosen = [each for each in base.configurations if each.variant in variants]
    if not chosen:
        raise UserError(
            f"The revision has results of the variant {variants[0]}, but its params.yaml has none."
        )
    runs = [[run for run in each.runs if seeds is None or run.seed in seeds] for each in chosen]
    _reproduce(box, [run.stage_name(EVALUATE) for own in runs for run in own], show)
    for each, own in zip(chosen, runs, strict=True):
        write_results(
            box.project, collect(box.project, own, redact_settings(each.params.evaluate.model_dump()))
        )


def _reproduce(box: Sandbox, targets: Sequence[str], show: Callable[[str], None]) -> None:
    # Otherwise a stage that is frozen or missing would pass the stored files off as its own.
    box.reset_runs(None)
    for name in (SEEDS, METRICS, RECORD):
        (box.project / name).unlink(missing_ok=True)
    shutil.rmtree(box.project / VARIANT_RESULTS, ignore_errors=True)
    failure = "The rerun failed, so nothing was verified."
    fix = "It has only the committed code, and the data that dvc.yaml lists under deps."
    fix += other_release_note(box.project)
    box.dvc(
        "repro", "--force", "--no-run-cache", "--no-commit", *targets, failure=failure, fix=fix, show=show
    )
