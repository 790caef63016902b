"""Copies a run's scalars and images to TensorBoard."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from expcore.errors import UserError
from expcore.util.atomic import link_or_copy, writing

FOLDER = "tensorboard"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError(
            "runtime.tensorboard is true, but TensorBoard is not installed. "
            "Run `pip install tensorboard`, or set it to false."
        )


class TensorBoardLogger:
    """Writes event files. Each checkpoint holds their sizes, so a resume cuts off the steps it repeats."""

    def __init__(self, run_folder: Path, saved: Mapping[str, int] | None, mirror: Path | None) -> None:
        """`mirror` gets links to the event files, so they have a readable name and outlast the attempt."""
        self._folder, self._mirror = run_folder / FOLDER, mirror
        self._writer: Any = None
        self._rewound = saved is not None
        if saved is None:
            return
        with writing(self._folder):
            for path in self._files():
                if path.name in saved:
                    os.truncate(path, min(saved[path.name], path.stat().st_size))
                else:
                    path.unlink()

    def add_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            writer = self._open(row["step"])
            for name, value in row.items():
                if name != "step":
                    writer.add_scalar(name, value, row["step"])

    def add_image(self, name: str, pixels: Any, step: int) -> None:
        self._open(step).add_image(name, pixels, step, dataformats="HWC")

    def state_dict(self) -> dict[str, int]:
        if self._writer is not None:
            with writing(self._folder):
                self._writer.flush()
            self._link_files()
        return {path.name: path.stat().st_size for path in self._files()}

    def close(self) -> None:
        if self._writer is not None:
            with writing(self._folder):
                self._writer.close()
            self._link_files()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("events.out.tfevents.*"))

    def _link_files(self) -> None:
        """Where the disk has no hard links, the mirror is a copy that each checkpoint renews."""
        if self._mirror is None:
            return
        with writing(self._mirror):
            self._mirror.mkdir(parents=True, exist_ok=True)
            for path in self._mirror.iterdir():
                if not ((self._folder / path.name).exists() and path.samefile(self._folder / path.name)):
                    path.unlink()
            for path in self._files():
                if not (self._mirror / path.name).exists():
                    link_or_copy(path, self._mirror / path.name)

    def _open(self, step: int) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # With no checkpoint to cut back to, have TensorBoard itself drop the steps that come again.
            purge = step if self._files() and not self._rewound else None
            with writing(self._folder):
                self._writer = SummaryWriter(str(self._folder), purge_step=purge, flush_secs=10)
            self._link_files()
        return self._writer
