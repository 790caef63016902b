"""A job in the frozen copy of a project, in this process."""

import pytest

from expcore import UserError
from expcore.launch.freezing import freeze
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.run import RunOptions, execute_run, planned_run
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, RunId
from tests.harness import Workspace

READS = """
from pathlib import Path
from project.zoo import blobs

def data(path, name):
    Path(*name.split("|")).resolve().read_text()
    return blobs(path)
"""
CACHES = """
from pathlib import Path
from project.zoo import blobs

def data(path):
    cache = Path("data") / ("cache" + ".txt")
    cache.read_text() if cache.exists() else cache.write_text("made")
    return blobs(path)
"""


def frozen(space, name="copy"):
    """Freeze the project, and return a function that trains its run there."""
    with space.entered():
        prepare_run()
        root, variables = freeze(Project.here(), space / f".expcore/{name}")

    def train():
        with Workspace(root).entered(), pytest.MonkeyPatch.context() as patch:
            for key, value in variables.items():
                patch.setenv(key, value)
            execute_run(run := planned_run(RunId(seed=0), TRAIN), RunOptions((TRAIN,)))
            return run.attempt

    return train


def test_a_job_ignores_edits_to_code_and_params_and_is_stopped_by_one_to_the_data(tiny):
    train = frozen(tiny)
    assert (tiny / ".expcore/copy/data").is_symlink()
    tiny.write("project/zoo.py", "half an edit (")
    tiny.set({"train.epochs": 1})
    assert train().step == 18
    tiny.append("data/digits.csv", "\n")
    with pytest.raises(UserError, match=r"data/digits\.csv: edited"):
        train()
    assert (tiny / ".expcore/copy/runs/plan.json").exists()


def test_an_undeclared_file_is_noticed_also_by_its_path_in_the_workspace(tiny):
    tiny.write("extra/words.txt", "a")
    tiny.write("project/reading.py", READS)
    tiny.set({"data.target": "project.reading.data", "data.params.name": "extra|words.txt"})
    with pytest.raises(UserError, match=r"read extra/words\.txt, which its plan does not hold"):
        frozen(tiny)()


def test_a_copied_file_cannot_be_read_from_the_workspace_once_it_is_edited(tiny):
    tiny.write("project/words.txt", "a")
    tiny.write("project/reading.py", READS)
    tiny.set({"data.target": "project.reading.data", "data.params.name": f"{tiny.root}|project|words.txt"})
    train = frozen(tiny)
    tiny.write("project/words.txt", "edited")
    with pytest.raises(UserError, match=r"words\.txt by its path in the workspace, where it has changed"):
        train()


def test_a_cache_that_a_job_made_of_earlier_data_is_refused(tiny):
    tiny.write("project/caching.py", CACHES)
    tiny.set({"data.target": "project.caching.data"})
    frozen(tiny)()
    tiny.append("data/digits.csv", "\n")
    with pytest.raises(
        UserError, match=r"data/cache\.txt, which a run wrote before data/digits\.csv changed"
    ):
        frozen(tiny, "second")()
