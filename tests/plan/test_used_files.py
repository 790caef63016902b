"""A file that a run reads, or that its params name, is an input of that configuration and stage alone."""

import pytest

import expcore
from expcore import UserError
from expcore.commands.doctor import find_problems, fix_problems
from expcore.config.yaml12 import read_yaml
from expcore.pipeline.prepare import prepare_run

READERS = """
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import expcore
from project import zoo


def named(file=None, **others):
    return zoo.network()


def computed(name):
    return zoo.network(width=int(Path("data", name.lower() + os.extsep + "txt").read_text()))


def in_threads(folder):
    with ThreadPoolExecutor() as pool:
        list(pool.map(Path.read_bytes, Path("data", folder).rglob("*" + os.extsep + "bin")))
    return zoo.network()


def listed(folder):
    return zoo.network(width=sum(int(path.read_text()) for path in Path(folder + "s").glob("*")))


def configured(file):
    network = zoo.network()
    network.scale = os.environ.get("SCALE") or Path(file or "data/scale" + os.extsep + "txt").read_text()
    return network


def lazily_cached(path):
    class Rows(torch.utils.data.Subset):
        def __getitems__(self, indices):
            cached(path, "python", ["cache", "a.txt"])
            return super().__getitems__(indices)

    data = zoo.blobs(path)
    data.train = Rows(data.train, range(len(data.train)))
    return data


def taught(seed):
    return expcore.load(os.path.join("runs", "train", str(seed))).model


def cached(path, how, name):
    cache = Path(*name)
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        if how == "torch":
            torch.save(torch.ones(1), cache)
        else:
            cache.with_name("draft").write_text("1")
            cache.with_name("draft").rename(cache)
    cache.read_bytes()
    return zoo.blobs(path)


class Illustrated(zoo.Classifier):
    def artifacts(self, directory):
        Path("data", "font" + os.extsep + "txt").read_text()
"""
SCORES = "def scores(task, data, directory, file=None):\n    return {}\n"


@pytest.fixture
def space(tiny):
    tiny.write("project/readers.py", READERS)
    tiny.write("project/evaluation.py", SCORES)
    tiny.write("data/scale.txt", "4")
    tiny.set({"variants": {"other": {"model": {"target": "project.zoo.network", "params": {"width": 3}}}}})
    return tiny


def plans(space):
    """Each configuration's plans for training and for evaluation."""
    with space.entered():
        prepare_run()
    found = {
        f"{path.parent.name} {path.stem}": path.read_bytes() for path in space.root.glob("runs/plans/*/*")
    }
    return found | {"base plan": (space / "runs/plan.json").read_bytes()}


def affected(space, change):
    before = plans(space)
    change()
    after = plans(space)
    return sorted(name for name in before.keys() & after.keys() if before[name] != after[name])


def edit(space, name):
    return lambda: space.append(name, "1")


def fix(space):
    with space.entered():
        return fix_problems()


def add_line(space, line):
    text = (space / "dvc.yaml").read_text()
    space.write("dvc.yaml", text.replace("      - ${code}\n", f"      - ${{code}}\n      - {line}\n"))


def named(file):
    return {"target": "project.readers.named", "params": {"file": file}}


@pytest.mark.parametrize(
    ("changes", "key", "stale"),
    [
        ({"model": named("data/scale.txt")}, "model.params.file", ["base plan"]),
        ({"model": named({"files": ["./data/scale.txt"]})}, r"model.params.file.files\[0\]", ["base plan"]),
        ({"variants.other.model": named("data/scale.txt")}, "variants.other.model", ["other plan"]),
        (
            {"evaluate.target": "project.evaluation.scores", "evaluate.params": {"file": "data/scale.txt"}},
            "evaluate.params.file",
            ["base evaluation", "other evaluation"],
        ),
    ],
)
def test_a_named_file_is_refused_until_dvc_is_told_and_then_counts_alone(space, changes, key, stale):
    space.set(changes)
    with pytest.raises(UserError, match=rf"{key}.*data/scale.txt is no dependency.*doctor --fix"):
        plans(space)
    before = (space / "dvc.yaml").read_text()
    assert len(fix(space)) == 1
    assert (space / "dvc.yaml").read_text().replace(
        "      - data/scale.txt  # used by params.yaml\n", ""
    ) == before
    assert affected(space, edit(space, "data/scale.txt")) == stale
    assert fix(space) == []


@pytest.mark.parametrize("value", ["data/more", "data/more/*.bin", "data/more/{seed}.bin"])
def test_a_named_folder_or_pattern_gets_the_folders_line(space, value):
    space.write("data/more/0.bin", "a")
    space.set({"model": named(value)})
    assert "`- data/more  # used by params.yaml`" in fix(space)[0]
    assert affected(space, lambda: space.write("data/more/1.bin", "b")) == ["base plan"]


@pytest.mark.parametrize(
    "value", ["data", "runs/samples", "results/figures", ".", "é" * 200, "s3://a/b", "/"]
)
def test_text_that_names_no_input_is_not_refused(space, value):
    space.set({"model": {"target": "project.readers.named", "params": {"column": value}}})
    assert "base plan" in plans(space)


def test_a_name_that_yaml_must_quote_gets_a_line_that_dvc_reads(space):
    space.write("data/a: b #1.txt", "1")
    space.write("dvc.yaml", (space / "dvc.yaml").read_text().replace("\n", "\r\n"))
    space.set({"model": named("data/a: b #1.txt")})
    fix(space)
    assert "data/a: b #1.txt" in read_yaml(space / "dvc.yaml")["stages"]["prepare-run"]["deps"]
    assert b"\n" not in (space / "dvc.yaml").read_bytes().replace(b"\r\n", b"")
    assert affected(space, edit(space, "data/a: b #1.txt")) == ["base plan"]


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ('FILE = "data/start.safetensors"', "data/start.safetensors"),
        ('FILE = Path("data") / "start.safetensors"', "data/start.safetensors"),
        ('def later():\n    from pyarrow import csv\n    csv.read_csv("data/scale.txt")', "data/scale.txt"),
    ],
)
def test_a_file_that_compiled_code_may_read_counts_where_the_code_spells_it_out(space, code, file):
    space.write(file, "1")
    space.append("project/readers.py", f"{code}\n")
    space.set({"model": named(None)})
    with pytest.raises(UserError, match=rf"project/readers\.py names {file}, which is no dependency"):
        plans(space)
    fix(space)
    assert affected(space, edit(space, file)) == ["base plan"]


def test_a_default_path_that_no_run_reads_needs_no_line(space):
    space.append("project/readers.py", 'def unused(file="data/scale.txt"):\n    return open(file)\n')
    space.set({"model": named(None)})
    space.stages()
    assert fix(space) == []


@pytest.mark.parametrize("track_code", ["imports", "folder"])
def test_a_read_under_a_computed_name_stops_the_run_before_its_first_step(space, track_code):
    model = {"target": "project.readers.computed", "params": {"name": "SCALE"}}
    space.set({"model": model, "train.track_code": track_code})
    with pytest.raises(UserError, match=r"Run 0 read data/scale\.txt.*# used by project/readers\.py"):
        space.stages()
    assert [(each["status"], each["step"]) for each in space.attempts()] == [("failed", 0)]
    with space.entered():
        assert any("data/scale.txt" in problem for problem in find_problems())
    fix(space)
    space.stages()
    reached = ["base plan"] + ["other plan"] * (track_code == "folder")
    assert affected(space, edit(space, "data/scale.txt")) == reached


def test_a_file_that_an_argument_chooses_counts_for_that_configuration_alone(space):
    space.write("data/wide.txt", "5")
    model = {"target": "project.readers.computed", "params": {"name": "scale"}}
    space.set({"model": model, "variants.other.model": {"params": {"name": "wide"}}})
    for name in ("scale", "wide"):
        with pytest.raises(UserError, match=rf"data/{name}\.txt  # used by params\.yaml"):
            space.stages()
        fix(space)
    space.stages()
    assert affected(space, edit(space, "data/wide.txt")) == ["other plan"]
    assert affected(space, edit(space, "data/scale.txt")) == ["base plan"]


def test_a_new_file_in_a_folder_that_the_code_lists_retrains(space):
    space.write("shards/a.txt", "2")
    space.set({"model": {"target": "project.readers.listed", "params": {"folder": "shard"}}})
    with pytest.raises(UserError, match="Add `- shards  # used by project/readers"):
        space.stages()
    fix(space)
    space.stages()
    assert affected(space, lambda: space.write("shards/b.txt", "2")) == ["base plan"]


def test_the_line_of_a_file_that_is_gone_is_removed_unless_it_is_still_named(space):
    before = (space / "dvc.yaml").read_text()
    space.set({"variants.gone": {"model": named("data/scale.txt")}})
    fix(space)
    (space / "data/scale.txt").unlink()
    assert fix(space) == []
    space.set({"variants": {}})
    assert "data/scale.txt is gone" in fix(space)[0]
    assert (space / "dvc.yaml").read_text() == before


def test_a_figure_that_evaluation_rewrites_needs_no_line_in_a_clone(space):
    space.write("figures/roc.svg", "old")
    space.write(
        "project/evaluation.py", SCORES.replace("return", "open('figures/roc.svg', 'w').close()\n    return")
    )
    space.set({"evaluate.target": "project.evaluation.scores"})
    space.stages()
    assert (fix(space), (space / "figures/roc.svg").read_text()) == ([], "")


@pytest.mark.parametrize("file", [None, "data/scale.txt"])
def test_a_model_is_never_built_from_another_file_or_variable(space, file, monkeypatch):
    space.set({"model": {"target": "project.readers.configured", "params": {"file": file}}, "variants": {}})
    add_line(space, "data/scale.txt")
    space.stages()
    space.git("add", "-f", "data/scale.txt")
    space.commit()
    with space.entered():
        assert expcore.load("runs/train/0").model.scale == "4"
        monkeypatch.setenv("SCALE", "7")
        with pytest.raises(UserError, match="trained with SCALE unset"):
            expcore.Experiment().load()
        monkeypatch.delenv("SCALE")
        space.write("data/scale.txt", "5")
        with pytest.raises(UserError, match=r"built from data/scale\.txt, which has changed"):
            expcore.load("runs/train/0")
        assert expcore.load("runs/train/0", anyway=True).model.scale == "5"
        if file:
            assert expcore.Experiment().load().model.scale == "4"


def test_a_note_among_the_code_counts_once_a_run_has_read_it(space):
    space.write("project/prompt.md", "a")
    space.append("project/readers.py", "Path('project', 'prompt' + os.extsep + 'md').read_text()\n")
    space.set({"model": named(None)})
    with pytest.raises(UserError, match=r"read project/prompt\.md"):
        space.stages()
    fix(space)
    space.stages()
    assert affected(space, edit(space, "project/prompt.md")) == ["base plan"]


def test_many_files_read_in_threads_get_one_line(space):
    for index in range(6):
        space.write(f"data/parts/{index % 2}/{index}.bin", "a")
    space.set({"model": {"target": "project.readers.in_threads", "params": {"folder": "parts"}}})
    with pytest.raises(UserError, match=r"Add `- data/parts  # used by params\.yaml` to the deps"):
        space.stages()


def test_a_file_that_only_evaluation_reads_retrains_nothing(space):
    space.write("data/font.txt", "a")
    space.set({"task.target": "project.readers.Illustrated"})
    before = plans(space)
    with pytest.raises(UserError, match=r"The evaluation read data/font\.txt.*# used by evaluation"):
        space.stages()
    fix(space)
    space.stages()
    assert plans(space)["base plan"] == before["base plan"]
    assert affected(space, edit(space, "data/font.txt")) == ["base evaluation", "other evaluation"]


@pytest.mark.parametrize("file", ["project/prompts.txt", "data/scale.txt"])
def test_a_file_that_evaluation_spells_out_retrains_nothing_wherever_it_is_listed(space, file):
    space.write(file, "a")
    space.append("project/evaluation.py", f"FILE = {file!r}\n")
    add_line(space, "data/scale.txt")
    assert affected(space, edit(space, file)) == ["base evaluation", "other evaluation"]


def test_a_line_that_nothing_names_counts_for_every_training(space):
    add_line(space, "data/scale.txt")
    assert affected(space, edit(space, "data/scale.txt")) == ["base plan", "other plan"]


def test_the_line_of_a_removed_variant_retrains_nothing(space):
    space.set({"variants.gone": {"data": {"path": "data/scale.txt"}}})
    fix(space)
    assert affected(space, lambda: space.set({"variants": {"other": {}}})) == ["other plan"]
    assert affected(space, edit(space, "data/scale.txt")) == []


@pytest.mark.dvc
def test_a_left_over_line_with_no_comment_stops_before_it_retrains(space):
    add_line(space, "data/scale.txt")
    space.set({"variants": {"gone": {"data": {"path": "data/scale.txt"}}}})
    space.dvc("repro", "prepare-run")
    before = (space / "runs/plan.json").read_bytes()
    space.set({"variants": {}})
    assert "data/scale.txt is left over" in space.dvc("repro", "prepare-run", code=255).output
    fix(space)
    assert plans(space)["base plan"] == before


@pytest.mark.parametrize(
    ("how", "name"),
    [("torch", ["cache", "a.pt"]), ("python", ["cache", "a.txt"]), ("python", ["data", "own", "a.txt"])],
)
def test_a_cache_that_a_run_writes_is_no_input(space, how, name):
    space.write("data/own/raw.txt", "a")
    data = {"path": "data/own", "target": "project.readers.cached", "params": {"how": how, "name": name}}
    space.set({"data": data, "model": named("/".join(name)), "seeds": [0, 1]})
    assert affected(space, space.stages) == []
    assert fix(space) == []


@pytest.mark.parametrize("target", ["cached", "lazily_cached"])
def test_a_cache_from_before_the_data_changed_is_refused(space, target):
    params = {"how": "python", "name": ["cache", "a.txt"]} if target == "cached" else {}
    space.set({"data.target": f"project.readers.{target}", "data.params": params, "variants": {}})
    space.stages()
    space.append("data/digits.csv", "\n")
    with pytest.raises(UserError, match=r"cache/a\.txt, which a run wrote before data/digits\.csv changed"):
        space.stages()
    (space / "cache/a.txt").unlink()
    space.stages()
    assert set(space.starts()) == {0}


@pytest.mark.dvc
def test_a_cache_among_the_data_is_no_input_of_a_copy_or_a_rerun(space, tmp_path):
    space.write("data/own/raw.txt", "a")
    space.append(".gitignore", "\na.txt\n")
    params = {"how": "python", "name": ["data", "own", "a.txt"]}
    space.set({"data": {"path": "data/own", "target": "project.readers.cached", "params": params}})
    space.set({"variants": {}})
    space.dvc("repro")
    space.dvc("repro")
    space.commit()
    space.expcore("verify")
    assert plans(space.copy(tmp_path / "second")) == plans(space)


def test_a_cache_that_the_user_edits_becomes_an_input(space):
    params = {"how": "python", "name": ["cache", "a.txt"]}
    space.set({"data.target": "project.readers.cached", "data.params": params, "variants": {}})
    space.stages()
    space.write("cache/a.txt", "2")
    space.set({"seeds": [1]})
    with pytest.raises(UserError, match=r"cache/a\.txt.*\.dvcignore"):
        space.stages()
    space.append(".dvcignore", "cache/\n")
    assert space.stages()


@pytest.mark.parametrize(
    "model", [named("runs/train/0"), {"target": "project.readers.taught", "params": {"seed": 0}}]
)
def test_another_runs_output_is_refused_as_an_input(space, model):
    space.set({"variants.other.model": model})
    with pytest.raises(UserError, match=r"runs/train/0.*target: expcore.trained, params: {name: base}"):
        space.stages()
    assert not (space / "runs/variants/other").exists()


def test_code_that_reads_params_yaml_depends_on_the_users_own_keys(space):
    space.append("project/readers.py", 'FILE = "params.yaml"\n')
    space.set({"model": named(None), "x-noise": 1})
    assert affected(space, lambda: space.set({"x-noise": 2})) == ["base plan"]


@pytest.mark.dvc
def test_expcore_repro_adds_each_line_and_dvc_then_follows_the_files(space):
    space.write("data/font.txt", "a")
    space.write("dvc.yaml", (space / "dvc.yaml").read_text().replace("      - params.yaml\n", ""))
    space.set({"model": {"target": "project.readers.computed", "params": {"name": "scale"}}, "variants": {}})
    space.set({"evaluate.target": "project.evaluation.scores", "evaluate.params": {"file": "data/font.txt"}})
    space.expcore("repro")
    deps = read_yaml(space / "dvc.yaml")["stages"]["prepare-run"]["deps"]
    assert {"data/font.txt", "data/scale.txt", "params.yaml"} <= set(deps)
    assert "up to date" in space.dvc("status").output
    space.write("data/scale.txt", "5")
    assert "data/scale.txt" in space.dvc("status").output


@pytest.mark.dvc
def test_a_new_order_of_keys_retrains_under_dvc(space):
    space.append(
        "project/readers.py", "def layered(widths):\n    return zoo.network(*list(widths.values())[:1])\n"
    )
    model = {"target": "project.readers.layered", "params": {"widths": {"a": 4, "b": 8}}}
    space.set({"model": model, "variants": {}})
    space.dvc("repro", "train-wrapper")
    before = space.json("runs/train/0/provenance.json")["weights"]
    space.expcore("clean", "--yes")
    space.set({"model.params.widths": {"b": 8, "a": 4}})
    space.dvc("repro", "train-wrapper")
    assert space.json("runs/train/0/provenance.json")["weights"] != before
