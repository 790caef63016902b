"""No command shows results that the workspace, or their commit, has moved on from."""

import json
import shutil

import pytest

from expcore import Experiment, UserError
from expcore.commands.ui.catalog import Catalog
from tests import zoo
from tests.harness import Workspace, replace_unseen
from tests.results.fakes import run_command

COMMANDS = {
    "table": ["table", "--format", "latex"],
    "csv": ["table", "--format", "csv"],
    "compare": ["compare", "workspace", "workspace:wide"],
    "report": ["report", "-o", "out.html"],
    "figure": ["report", "-o", "out.svg"],
}
EDITS = {
    "project/zoo.py: edited": lambda space: space.append("project/zoo.py", "VALUE = 1\n"),
    "data/digits.csv: edited": lambda space: replace_unseen(space / "data/digits.csv", "0,0", "0,1"),
    "project/evaluation.py: edited": lambda space: space.append("project/evaluation.py", "VALUE = 1\n"),
    "train.epochs: 3 -> 4": lambda space: space.set({"train.epochs": 4}),
    "evaluate.batch_size: 256 -> 4": lambda space: space.set({"evaluate.batch_size": 4}),
    "notes.bin: no dependency": lambda space: (
        space.write("notes.bin", "1"),
        space.set({"model.params.file": "notes.bin"}),
    ),
    "no results for seed 1": lambda space: space.set({"seeds": [0, 1]}),
    "train-wrapper.cmd: added": lambda space: space.write(
        "dvc.yaml",
        (space / "dvc.yaml").read_text().replace("cmd: python -m stages.train_wrapper --s", "cmd: A=1 &"),
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    changes = zoo.PROJECT | {"variants": {"wide": {"model": {"params": {"width": 9}}}}}
    space = Workspace.create(tmp_path_factory.mktemp("stale") / "project", changes)
    space.stages()
    space.commit()
    return space


@pytest.fixture
def space(trained, tmp_path):
    copy = trained.copy(tmp_path / "copy")
    assert run_command(copy.root, "table").exit_code == 0
    return copy


@pytest.mark.parametrize("cause", EDITS)
def test_each_kind_of_change_is_refused_by_name(space, cause):
    EDITS[cause](space)
    with pytest.raises(UserError, match=r"are stale.*`expcore repro`.*--anyway") as refusal:
        run_command(space.root, "table")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_refuses_and_with_anyway_marks_its_output(space, name):
    def output(*options):
        printed = run_command(space.root, *COMMANDS[name], *options).stdout
        text = "".join(path.read_text() for path in space.root.glob("out.*")) or printed
        return "".join(line for line in text.lower().splitlines() if not line.startswith("%"))

    assert "stale" not in output("--anyway")
    space.set({"train.epochs": 4})
    with pytest.raises(UserError, match="are stale"):
        output()
    assert "stale" in output("--anyway")


def test_an_edit_that_reaches_no_run_leaves_the_results_current(space):
    space.append("project/zoo.py", "# A comment.\n")
    space.write("project/unused.py", "VALUE = 1\n")
    space.set({"runtime.workers": 1, "variants.wide.model.params.width": 10})
    assert run_command(space.root, "table", "workspace").exit_code == 0
    with pytest.raises(UserError, match="workspace:wide are stale"):
        run_command(space.root, "table")


def test_a_clone_without_the_data_or_the_runs_gives_the_same_answer(space):
    before = run_command(space.root, *COMMANDS["compare"], "--json").stdout
    shutil.rmtree(space / "runs")
    (space / "data/digits.csv").unlink()
    assert run_command(space.root, *COMMANDS["compare"], "--json").stdout == before
    space.append("project/zoo.py", "VALUE = 1\n")
    with pytest.raises(UserError, match=r"project/zoo\.py: edited"):
        run_command(space.root, "table")


@pytest.mark.parametrize("cause", ["project/zoo.py: edited", "train.epochs: 3 -> 4"])
def test_a_commit_that_was_not_reproduced_is_refused(space, cause):
    EDITS[cause](space)
    space.commit()
    assert run_command(space.root, "table", "HEAD~1").exit_code == 0
    with pytest.raises(UserError, match="HEAD are stale"):
        run_command(space.root, "compare", "HEAD~1", "HEAD")
    answer = json.loads(run_command(space.root, "compare", "HEAD~1", "HEAD", "--anyway", "--json").stdout)
    assert answer["stale"] == {"HEAD": [cause]}


@pytest.mark.dvc
def test_an_experiment_that_was_saved_with_no_run_is_refused(space):
    space.set({"train.epochs": 4})
    space.dvc("exp", "save", "--name", "unrun")
    with pytest.raises(UserError, match=r"unrun are stale \(train.epochs: 3 -> 4"):
        run_command(space.root, "compare", "HEAD", "unrun")


def test_the_page_withholds_a_stale_rows_numbers(space):
    def workspace(catalog):
        return next(row for row in catalog.table()["rows"] if row["name"] == "workspace")

    with space.entered():
        catalog = Catalog(space.root)
        current = workspace(catalog)
        space.append("project/zoo.py", "VALUE = 1\n")
        stale, shown = workspace(Catalog(space.root)), workspace(Catalog(space.root, anyway=True))
        assert (current["status"], stale["status"], shown["status"]) == ("finished", "stale", "stale")
        assert (stale["metrics"], shown["metrics"]) == ({}, current["metrics"])
        assert "project/zoo.py: edited" in stale["note"]
        compared = Catalog(space.root).answer("/api/compare", {"row": ["HEAD", "workspace"]})
        assert (compared["compared"], compared["left_out"]) == (["HEAD"], {"workspace": stale["note"]})
        assert Experiment().stale == ["project/zoo.py: edited"]


@pytest.mark.dvc
def test_an_edit_to_an_earlier_stage_is_refused(tiny):
    tiny.write("make.py", "open('data/made.txt', 'w').write('1')\n")
    stage = "stages:\n  make: {cmd: python make.py, deps: [make.py], outs: [data/made.txt]}\n"
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace("stages:\n", stage, 1))
    tiny.set({"data.path": "data/made.txt"})
    tiny.dvc("repro", "prepare-run")
    tiny.stages()
    assert run_command(tiny.root, "table").exit_code == 0
    tiny.append("make.py", "print()\n")
    with pytest.raises(UserError, match=r"the stage make: make\.py edited"):
        run_command(tiny.root, "table")
