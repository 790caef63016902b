"""The sweep's file, and its decisions, with no training."""

import shlex

import pytest
from dvc.utils.hydra import apply_overrides

from expcore.commands.sweep import snapshot
from expcore.commands.sweep.ledger import Ledger
from expcore.commands.sweep.spec import SweepFile, overrides, read_sweep_file, sweep_name, with_real_ranges
from expcore.config.params import load_params
from expcore.config.yaml12 import parse_yaml, read_yaml
from expcore.errors import UserError
from expcore.plan.trials import Sweep
from expcore.runs.metadata import TaskRecord

SPACE = "space: {optimizer.params.lr: {low: 1e-4, high: 1e-1, log: true}, train.batch_size: [8, 16]}\n"


def read(folder, text):
    (folder / "lr.yaml").write_text(text)
    return read_sweep_file(folder / "lr.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"trials: 2\nmetric: test/loss\n{SPACE}", "metric must be a validation metric, such as val/loss"),
        (f"trails: 2\n{SPACE}", "unknown key trails. Did you mean 'trials'"),
        (f"trials: 1000000\n{SPACE}", "trials must be less than or equal to 10000"),
        (f"trials: 2\nconfirm: [0, 5]\n{SPACE}", "confirm has the seed 0"),
        ("trials: 2\nspace: {}", "space is empty"),
        ("trials: 2\nspace: {seeds: [1]}", "space.seeds: a sweep changes only what training reads"),
        ("trials: 2\nspace: {train.epochs: []}", "must be a dotted key with a list of choices"),
        ("trials: 2\nspace: {train: {epochs: [1]}}", "must be a dotted key with a list of choices"),
        (
            "trials: 2\nspace: {train.epochs: {low: 3, high: 1}}",
            "space.train.epochs needs a low that is less",
        ),
        ("trials: 2\nspace: {train.epochs: {low: 0, high: 1, log: true}}", "low must be above 0"),
        ("trials: 2\nspace: {train.epochs: {low: a, high: 1}}", "space.train.epochs.low must be a number"),
        ("trials: 2\nspace: {train.ema: [{decay: 0.9}]}", "has a mapping as a choice"),
        ("trials: 2\nspace: {train.clip_norm: [.nan]}", "DVC cannot record"),
        ("trials: 2\nspace: {train.ema: [null], train.ema.decay: [0.9]}", "holds train.ema.decay"),
        ("- 1", "must be a mapping"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=f"lr.yaml.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("train.bach_size: [8]", "unknown key train.bach_size. Did you mean 'batch_size'"),
        ("train.batch_size: [8, 0]", "train.batch_size=0.*could not run"),
        ("model.params.widht: [8]", "widht.*width"),
        ("data.path: [data/digits.csv, data/other.csv]", "data/other.csv does not exist"),
        ("train.epochs.low: [1]", "train.epochs is no mapping"),
    ],
)
def test_a_space_that_cannot_run_is_refused_before_any_trial(tiny, space, message):
    with tiny.entered(), pytest.raises(UserError, match=message):
        snapshot.corners(tiny.root, read(tiny.root, f"trials: 2\nspace: {{{space}}}"), "lr.yaml")


def test_each_file_among_the_choices_gets_its_line(tiny):
    for name in "ab":
        tiny.write(f"data/{name}.csv", name)
    spec = read(
        tiny.root, "metric: val/loss\ntrials: 2\nspace: {model.params.hidden: [data/a.csv, data/b.csv]}"
    )
    tiny.set({"model": {"target": "expcore.models.MLP"}})
    with tiny.entered():
        assert {"data/a.csv", "data/b.csv"} <= snapshot.describe(tiny.root, spec, "sweep.yaml").inputs.keys()


def test_a_change_that_a_trial_could_see_is_noticed_and_no_other(tiny):
    tiny.set({"train.track_code": "imports"})
    tiny.write("project/other.py", "from project.zoo import network\n")
    targets = "[project.zoo.network, project.other.network]"
    text = f"trials: 2\nspace: {{optimizer.params.lr: [0.1, 0.2], model.target: {targets}}}"

    def described(text):
        with tiny.entered():
            return snapshot.describe(tiny.root, read(tiny.root, text), "lr.yaml")

    then = described(text)
    tiny.append("project/zoo.py", "# A comment.\n")
    tiny.set({"optimizer.params.lr": 0.7, "seeds": [5, 6], "runtime.workers": 1})
    assert snapshot.changes(then, described(text.replace("trials: 2", "trials: 9\nconfirm: [7]"))) == []
    tiny.append("project/other.py", "WIDTH = 2\n")
    tiny.append("data/digits.csv", "\n")
    tiny.set({"train.epochs": 4})
    assert snapshot.changes(then, described(text.replace("0.2]", "0.3]"))) == [
        "space.optimizer.params.lr: [0.1, 0.2] -> [0.1, 0.3]",
        "train.epochs: 3 -> 4",
        "data/digits.csv: edited",
        "project/other.py: edited",
    ]


def test_the_printed_overrides_give_the_trials_own_params(project):
    params = {
        "optimizer.params.lr": 1e-05,
        "model.params.sizes": [4, 8],
        "task.params.note": "a b, 'c'",
        "train.clip_norm": None,
    }
    path = project / "params.yaml"
    expected = parse_yaml(
        snapshot.trial_params(path.read_bytes(), SweepFile(trials=1, space={}), params, [0]), "params.yaml"
    )
    apply_overrides(path, shlex.split(shlex.join(overrides(read_yaml(path), params))))
    assert read_yaml(path) == expected
    assert expected["model"]["params"]["sizes"] == [4, 8]


def test_a_name_suits_git(tmp_path):
    assert sweep_name(tmp_path / "my lr..v2 ~.yaml") == "my-lr-v2"


def search(folder, text, goal="min", restart=False):
    """Runs a search whose loss is least at a rate of 0.01. A larger batch validates at smaller steps."""
    folder.mkdir()
    spec, sweep = read(folder, text), Sweep(folder / "lr")
    sweep.folder.mkdir()
    while Ledger(sweep, spec).has_work:
        with Ledger(sweep, spec).next_trial() as trial:
            lr, per_epoch = trial.params["optimizer.params.lr"], 64 // trial.params["train.batch_size"]
            task = TaskRecord(goals={"loss": goal}, info={}, sizes={}, total_steps=5 * per_epoch)
            known, sign = len(trial.validations), 1 if goal == "min" else -1
            for epoch in range(1, min(known + 1, 5) + 1 if restart else 6):
                value = sign * (abs(lr - 0.01) + 1 / epoch)
                Ledger(sweep, spec).judge(trial, epoch * per_epoch, value, task)
            if trial.state == "running" and len(trial.validations) == 5:
                trial.state, trial.value = "complete", value
                sweep.save(trial)
    return sweep


def test_a_search_repeats_however_often_it_is_restarted_and_can_be_extended(tmp_path):
    whole = search(tmp_path / "whole", f"trials: 16\n{SPACE}").search()
    assert search(tmp_path / "restarted", f"trials: 13\n{SPACE}", restart=True).search() == whole[:13]
    assert len({trial.params["optimizer.params.lr"] for trial in whole}) == 16


@pytest.mark.parametrize("goal", ["min", "max"])
def test_pruning_compares_by_validation_number(tmp_path, goal):
    sweep = search(tmp_path / "search", f"trials: 16\n{SPACE}", goal)
    trials = sweep.search()

    def distance(trial):
        return abs(trial.params["optimizer.params.lr"] - 0.01)

    for number, trial in enumerate(trials):
        earlier = sorted(distance(each) for each in trials[:number] if each.state == "complete")
        median = earlier and (earlier[len(earlier) // 2] + earlier[(len(earlier) - 1) // 2]) / 2
        is_weak = len(earlier) >= 5 and distance(trial) > median
        assert (trial.state, len(trial.validations)) == (("pruned", 2) if is_weak else ("complete", 5))
    assert {trial.params["train.batch_size"] for trial in trials if trial.state == "pruned"} == {8, 16}
    assert sweep.best() == min(trials, key=distance)


def test_pruning_can_be_turned_off(tmp_path):
    trials = search(tmp_path / "search", f"trials: 12\nprune: false\n{SPACE}").search()
    assert {trial.state for trial in trials} == {"complete"}


@pytest.mark.parametrize(
    ("space", "trials", "count"),
    [
        ("train.batch_size: [8, 16, 8], train.epochs: {low: 1, high: 7}", 50, 14),
        ("train.batch_size: [8, 16, 32]", 3, 3),
        ("train.epochs: {low: 1, high: 40, log: true}", 45, 40),
        ("train.epochs: {low: 1, high: 30}", 20, 20),
    ],
)
def test_no_params_are_tried_twice_and_a_finite_space_ends(tmp_path, space, trials, count):
    sweep = Sweep(tmp_path / "sweep")
    ledger = Ledger(sweep, read(tmp_path, f"trials: {trials}\nspace: {{{space}}}"))
    while ledger.has_work:
        with ledger.next_trial() as trial:
            trial.state, trial.goal, trial.value = "complete", "min", float(sum(trial.params.values()))
            sweep.save(trial)
    assert len({str(trial.params) for trial in sweep.search()}) == len(sweep.search()) == count


@pytest.mark.parametrize(
    ("key", "high", "is_whole"),
    [
        ("optimizer.params.weight_decay", 1, False),
        ("optimizer.params.weight_decay", 3, False),
        ("optimizer.params.lr", 2, False),
        ("train.clip_norm", 5, False),
        ("model.params.width", 1, False),
        ("model.params.width", 9, True),
        ("train.epochs", 9, True),
    ],
)
def test_whole_ends_give_whole_numbers_only_for_a_param_that_is_one(tiny, key, high, is_whole):
    spec = read(tiny.root, f"trials: 2\nspace: {{{key}: {{low: 0, high: {high}}}}}")
    with tiny.entered():
        assert with_real_ranges(spec, load_params(tiny / "params.yaml")).dimensions[key].is_whole == is_whole
