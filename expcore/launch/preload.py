"""The fork server of `expcore repro` imports this, so that its workers need not import torch.

It runs no tensor operation, no code of the project and nothing on a GPU, so a fork starts from what a new
process would have after its imports.
"""

from contextlib import suppress
from importlib import import_module

from expcore.config.schema import TrainParams
from expcore.errors import UserError
from expcore.launch.process import import_torch, paused_gc, thread_count
from expcore.plan.project import Project


def preload(threads: int, train: TrainParams) -> None:
    import_torch(threads, train)
    import torch

    with paused_gc():
        for name in (
            "cli.main",
            "launch.worker",
            "launch.in_process",
            "evaluation.outputs",
            "data.tables.reader",
        ):
            import_module(f"expcore.{name}")
        # The first optimizer imports the compiler, which is as slow. Only `import torch` leaves a GPU alone.
        if train.device == "cpu" or not torch.backends.cuda.is_built():
            import_module("torch._dynamo")


with suppress(UserError):
    try:
        _params = Project.here().params
        preload(thread_count(_params), _params.train)
    except KeyboardInterrupt:
        raise SystemExit from None
