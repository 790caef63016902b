"""Imports torch and the code of a run into the local executor's fork server.

It runs no tensor operation, no code of the project and nothing on a GPU, so a fork starts from what a new
process would have after its imports.
"""

# ruff: noqa: F401

from contextlib import suppress

from expcore.config.schema import Params
from expcore.errors import UserError
from expcore.launch.process import import_torch, paused_gc, thread_count
from expcore.plan.project import Project
from expcore.plan.run_id import PREPARE
from expcore.util.records import RecordFile


def preload(params: Params) -> None:
    import_torch(thread_count(params), params.train)
    with paused_gc():
        import pathspec
        import torch

        import expcore.data.tables.reader
        import expcore.evaluation.outputs
        import expcore.pipeline.job
        import expcore.pipeline.training

        for record in RecordFile.__subclasses__():  # Each builds its validator on first use.
            record.model_rebuild()
        # The first optimizer imports the compiler, which is as slow. Only `import torch` leaves a GPU alone.
        if params.train.device == "cpu" or not torch.backends.cuda.is_built():
            import torch._dynamo


with suppress(UserError):
    try:
        if (_project := Project.here()).params.runtime.executor is None:
            preload(_project.params)
            _project.stage(PREPARE)  # The workers inherit both YAML files parsed.
    except KeyboardInterrupt:
        raise SystemExit from None
