"""`expcore verify --quick`, and reruns of results from another CPU or device."""

import json
import shutil

import pytest

from expcore.util.kernels import instruction_set
from tests import zoo
from tests.harness import Workspace
from tests.results.fakes import run_command

pytestmark = pytest.mark.dvc


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its data is tracked by DVC. It trains in a process of its own, as the replay does."""
    changes = {**zoo.PROJECT, "seeds": [0, 1], "train.track_code": "imports", "train.epochs": 6}
    space = Workspace.create(tmp_path_factory.mktemp("quick") / "p", changes)
    space.git("rm", "-q", "--cached", "data/digits.csv")
    space.git("commit", "-qm", "Leave the data to DVC")
    space.dvc("add", "data/digits.csv")
    space.expcore("repro", "-j", "2")
    space.commit()
    return space


@pytest.fixture
def space(trained, tmp_path):
    return trained.copy(tmp_path / "p")


def quick(space, *args, code=0):
    return json.loads(space.expcore("verify", "--quick", "--json", *args, code=code).stdout)


def edit(space, name, old, new):
    assert old in (space / name).read_text()
    space.write(name, (space / name).read_text().replace(old, new))


def pretend(space, **environment):
    """Makes the committed results say that another machine made them."""
    record = space.json("results/record.json")
    for run in record["runs"]:
        run["environment"] |= environment
    space.write("results/record.json", json.dumps(record))
    space.dvc("commit", "--force", "summarize")
    space.commit()


def test_a_partial_clone_replays_and_rescores_from_the_remote(space, tmp_path):
    space.dvc("remote", "add", "--default", "store", tmp_path / "store")
    space.dvc("push")
    space.append("project/zoo.py", "# A comment changes no result.\n")
    checked = space.commit()
    space.write("project/zoo.py", "# The clone never fetches the file above.\n")
    space.commit()
    space.git("config", "uploadpack.allowFilter", "true")
    space.git("clone", "-q", "--filter=blob:none", space.root.as_uri(), tmp_path / "clone")
    clone = Workspace(tmp_path / "clone")
    answer = quick(clone, checked, "--steps", "5")
    assert (answer["verdict"], answer["problems"]) == ("consistent", [])
    assert answer["checked"][1:] == [
        "steps 1 to 5 of 36 of run 0, bit for bit",
        "the digests of the stored weights of run 0, 1",
        "the metrics of run 0, scored again from its weights, bit for bit",
    ]
    assert "the steps and the scoring of run 1" in answer["not_checked"]
    assert clone.git("status", "--porcelain", "--ignored") == ""


def test_an_edit_with_no_rerun_is_named(space):
    edit(space, "project/zoo.py", "dropout=0.2", "dropout=0.3")
    edit(space, "results/metrics.json", '"mean": 0.', '"mean": 1.')
    space.set({"optimizer.params.lr": 0.5, "seeds": [0]})
    space.append("data/digits.csv", "\n")
    space.dvc("add", "data/digits.csv")
    space.commit()
    found = " ".join(quick(space, code=1)["problems"])
    for words in (
        "lr: 0.05 -> 0.5",
        "project/zoo.py: edited",
        "data/digits.csv: edited",
        "does not follow",
        "seed 1 no longer listed",
    ):
        assert words in found


def test_swapped_weights_are_caught(space):
    pretend(space, device="cuda")
    (space / "runs/train/1/model.safetensors").unlink()
    shutil.copy(space / "runs/train/0/model.safetensors", space / "runs/train/1")
    space.dvc("commit", "--force")
    space.commit()
    assert quick(space, code=1)["problems"] == ["The stored weights of run 1 are not those of its results."]


@pytest.mark.parametrize(("factor", "verdict"), [(1.001, "consistent"), (1.2, "differs")])
def test_a_gpus_run_is_rescored_within_rounding(space, factor, verdict):
    stored = space.json("runs/eval/0/metrics.json")
    stored["test"]["loss"] *= factor
    space.write("runs/eval/0/metrics.json", json.dumps(stored))
    with space.entered():
        from expcore.plan import chain

        chain.seal_evaluation(space / "runs/eval/0", chain.EvaluationRecord.read(space / "runs/eval/0"))
    space.run("python", "-m", "stages.summarize")
    space.dvc("commit", "--force")
    pretend(space, device="cuda")
    answer = quick(space, "--device", "cpu", code=int(verdict == "differs"))
    assert (answer["verdict"], answer["replayed"]) == (verdict, False)
    assert "draws other random numbers" in answer["not_checked"][0]


def test_a_trace_that_the_code_does_not_give_is_caught(space):
    *_, digest = next(
        line for line in (space / "results/trace.csv").read_text().splitlines() if line.startswith("0,3,")
    ).split(",")
    edit(space, "results/trace.csv", digest, "0" * 12)
    space.dvc("commit", "--force", "summarize")
    space.commit()
    assert "Run 0 departs from its committed trace by step 3" in quick(space, code=1)["problems"][0]


def test_with_neither_data_nor_weights_only_the_records_are_checked(space):
    shutil.rmtree(space / ".dvc/cache")
    (space / "data/digits.csv").unlink()
    answer = quick(space)
    assert (answer["verdict"], answer["checked"]) == (
        "records only",
        ["that the results belong to the committed params and code"],
    )


def test_a_gpus_results_are_judged_by_their_seeds_and_no_hardware_key_stops_the_rerun(tiny):
    tiny.set({"seeds": [0, 1], "train.epochs": 1})
    tiny.stages()
    hardware = {"train.device": "cuda", "train.processes": 2}
    tiny.set(hardware | {"runtime.gpus": [3, 4], "runtime.nodes": 2, "runtime.time_limit": 0.001})
    record = tiny.json("results/record.json")
    record["params"] |= hardware
    for run in record["runs"]:
        run["environment"] |= {"device": "cuda", "packages": {"torch": "1.0.0"}}
    tiny.write("results/record.json", json.dumps(record))
    tiny.commit()
    output = tiny.expcore("verify", "--device", "cpu").stdout
    for words in (": within seed noise", "different random draw", "torch 1.0.0 (now 2."):
        assert words in output


@pytest.mark.skipif(instruction_set() != "AVX512", reason="needs a CPU with AVX-512")
def test_results_of_an_avx2_machine_are_identical_with_no_setting(project):
    avx2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    project.dvc("repro", env=avx2)
    record = project.json("results/record.json")
    record["runs"][0]["kernels"] = {"cpu_model": "6 60", "instructions": "AVX2"}
    project.write("results/record.json", json.dumps(record))
    project.commit()
    assert json.loads(project.expcore("verify", "--json").stdout)["verdict"] == "identical"


def test_the_recorded_packages_in_requirements_form(space):
    whole = run_command(space.root, "requirements", "HEAD").stdout.splitlines()
    assert {f"pytest=={pytest.__version__}"} <= set(whole)
    shutil.rmtree(space / ".dvc/cache")
    few = run_command(space.root, "requirements", "HEAD").stdout.splitlines()
    assert [line.partition("==")[0] for line in few if not line.startswith("#")] == ["numpy", "torch"]
    assert not any(line.startswith("expcore") for line in whole)


def test_a_full_verify_fails_on_stale_results_though_every_number_comes_out_again(space):
    space.append("project/zoo.py", "UNUSED = 1\n")
    space.dvc("commit", "--force")
    space.commit()
    outcome = json.loads(space.expcore("verify", "--json", "--seeds", "0", code=1).stdout)
    assert (outcome["verdict"], outcome["differences"], outcome["other_weights"]) == ("stale", [], [])
    assert outcome["causes"]["stale"] == ["project/zoo.py"]
