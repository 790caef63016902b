"""compare names all that differs between two results, and judges only those that share their examples."""

import json

import pytest

from tests import zoo
from tests.harness import Workspace
from tests.results.fakes import ENVIRONMENT, run_command, summarize, write_seed

SPLITS = """
from project import zoo

def data(path, noise=0.0, held_out_noise=0.0):
    made = zoo.blobs(path)
    made.train.inputs += noise
    made.test.tensors[0].add_(held_out_noise)
    return made
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    changes = {**zoo.PROJECT, "seeds": [0, 1], "train.epochs": 1, "data.target": "project.splits.data"}
    space = Workspace.create(tmp_path_factory.mktemp("differences") / "p", changes)
    space.write("project/splits.py", SPLITS)
    space.stages()
    space.commit()
    return space


@pytest.fixture
def space(trained, tmp_path):
    return trained.copy(tmp_path / "p")


def compared(space):
    space.stages()
    return json.loads(run_command(space.root, "compare", "HEAD", "--json").stdout)


def judged(answer):
    return {each["metric"].partition("/")[0] for each in answer["comparisons"] if each["comparable"]}


def test_other_training_data_draws_no_warning(space):
    space.set({"data.params.noise": 0.5})
    answer = compared(space)
    assert (answer["warnings"], judged(answer)) == ([], {"val", "test"})


def test_other_test_examples_of_the_same_number_get_no_verdict(space):
    space.set({"data.params.held_out_noise": 0.5})
    answer = compared(space)
    assert judged(answer) == {"val"}
    assert "the metrics of test get no verdict" in answer["warnings"][0]
    assert all(each["p"] is None for each in answer["comparisons"] if not each["comparable"])


def test_an_edit_is_named_by_compare_and_by_the_ranking(space):
    space.append("project/splits.py", "EDITED = True\n")
    space.append("project/evaluation.py", "EDITED = True\n")
    found = {(each["kind"], each["name"]) for each in compared(space)["differences"]["workspace"]}
    assert found == {("input", "project/splits.py"), ("evaluation input", "project/evaluation.py")}
    space.dvc("exp", "save", "-n", "edited")
    assert "project/splits.py" in run_command(space.root, "compare").stdout


def test_a_table_keeps_its_verdicts_when_only_the_scaling_changes(project):
    project.stages()
    project.commit()
    project.set({"data.params.scale": "columns"})
    assert judged(compared(project)) == {"val", "test"}
    project.set({"data.params.split_seed": 1})
    assert judged(compared(project)) == set()


@pytest.mark.parametrize(
    ("field", "values", "named"),
    [
        ("modules", [{"sibling.util": "a" * 64}, {"sibling.util": "b" * 64}], "versions of sibling.util"),
        (
            "installed",
            [{"timm": "1.0", "black": "1"}, {"timm": "1.1", "black": "2"}],
            "versions of timm, which",
        ),
        ("environment", [ENVIRONMENT, ENVIRONMENT | {"threads": 2}], "different environments (threads)"),
    ],
)
def test_seeds_under_different_software_are_averaged_with_a_caveat(tmp_path, field, values, named):
    for seed, value in enumerate(values):
        write_seed(tmp_path, seed, {"val": {"loss": seed}}, imported=["timm"], **{field: value})
    assert named in summarize(tmp_path, [0, 1])
    assert named in (tmp_path / "results/report.md").read_text()
