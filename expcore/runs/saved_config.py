"""Writes a run's config.yaml, and never puts new settings on weights that were trained under others."""

import logging
from collections.abc import Iterable
from pathlib import Path

from expcore.config.schema import filled
from expcore.config.values import Config, differences, load_config
from expcore.config.yaml12 import to_yaml
from expcore.errors import UserError, listing
from expcore.runs.metadata import Provenance, RunStatus
from expcore.runs.provenance import ProvenanceWriter
from expcore.util.atomic import write_bytes, write_text
from expcore.util.layout import CONFIG, HISTORY, STATUS, newest_checkpoint_step
from expcore.util.secrets import redact_settings


def read_config(folder: Path, overrides: Iterable[str] = ()) -> Config:
    """Read a run's config.yaml. A pipeline's older run gets the values that it had for keys added since."""
    config, provenance = load_config(folder / CONFIG), Provenance.find(folder)
    return load_config(filled(config) if provenance and provenance.plan else config, overrides)


class SavedConfig:
    """Make this before the run's files change. A trained script takes new settings only with new steps."""

    def __init__(self, folder: Path, config: Config, *, is_script: bool) -> None:
        self._folder, self._settings = folder, redact_settings(config)
        path = folder / CONFIG
        self._changes = differences(read_config(folder), self._settings) if path.exists() else []
        self._step, self._is_finished = 0, False
        self._before: dict[str, bytes] = {}
        if is_script and self._changes:
            status, saved = RunStatus.read(folder), newest_checkpoint_step(folder)
            self._step, self._is_finished = saved, status.status == "finished"
            if self._is_finished and status.step > saved:  # A resume would take its last steps again.
                self._step = status.step
                raise self.refusal()
            names = [name for name in (STATUS, HISTORY) if saved and (folder / name).exists()]
            self._before = {name: (folder / name).read_bytes() for name in names}

    @property
    def is_pending(self) -> bool:
        """Tell whether the new settings still wait for a step to be saved."""
        return bool(self._before)

    def write(self, provenance: ProvenanceWriter) -> None:
        if self._changes:
            logging.getLogger("expcore").warning("Resuming with other settings: %s.", listing(self._changes))
            provenance.note_changes(self._changes)
        write_text(self._folder / CONFIG, to_yaml(self._settings))
        self._before = {}

    def before_checkpoint(self, step: int, provenance: ProvenanceWriter) -> None:
        if self.is_pending:
            if step <= self._step:
                raise self.refusal()
            self.write(provenance)

    def loop_starts(self, last: int) -> None:
        if self.is_pending and self._is_finished and last == self._step:
            raise self.refusal()

    def roll_back(self) -> None:
        """Give a run that saved no new step its status and its history back."""
        for name, content in self._before.items():
            write_bytes(self._folder / name, content)

    def refusal(self) -> UserError:
        return UserError(
            f"{self._folder} was trained up to step {self._step} with other settings "
            f"({listing(self._changes)}), and these add no step to it. Use another folder, or replace=True. "
            "To continue it, give it the settings of its config.yaml."
        )
