"""A continued run, and one that is adopted to a greater length, end in the bytes of a run from nothing."""

import pytest
import torch

from expcore import UserError
from expcore.checkpoint.states import differing_settings
from expcore.commands.adopt import adopt
from expcore.commands.check.command import check
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.train import train_seed

WSD = "expcore.schedules.WarmupStableDecay"
TRUNK = {"target": WSD, "params": {"warmup": 3, "decay": 0}}
STEPS = {"train.epochs": None, "train.steps": 10}  # An epoch has 6 steps.
SCHEDULE_FREE = {"target": "schedulefree.AdamWScheduleFree", "params": {"lr": 0.05, "warmup_steps": 3}}
TENSOR_RATE = {"target": "torch.tensor", "params": {"data": 0.05}}
PLATEAU = {
    "target": "torch.optim.lr_scheduler.ReduceLROnPlateau",
    "params": {"patience": 0, "threshold": 0.9},
}
KEEPS_RATE = """
class KeepsRate(Classifier):
    def objectives(self):
        rate = vars(self).setdefault("rate", torch.tensor(0.05))
        return {"loss": ([{"params": self.parameters(), "lr": rate}], self.loss)}
"""


def trained(space, name, *, evaluated=True):
    folder = space / f"runs/variants/{name}/train/0"
    files = [folder / "model.safetensors", folder / "history.csv", *folder.glob("snapshots/*")]
    files += [space / f"results/variants/{name}/seeds.csv"] if evaluated else []
    return {path.name: path.read_bytes() for path in files}


def first_step(space, name):
    return space.json(f"runs/variants/{name}/train/0/provenance.json")["starts"][-1]["step"]


def with_longer(space, base, changes):
    longer = {**changes, "train": {**changes["train"], "continue_from": "base"}}
    space.set({**base, "variants": {"longer": longer, "fresh": changes}})


@pytest.mark.parametrize(
    ("base", "changes", "step"),
    [
        ({}, {"train": {"epochs": 4}}, 18),
        (
            {**STEPS, "train.log_every": 4, "train.ema": {}, "train.keep_every": 5},
            {"train": {"steps": 15}},
            10,
        ),
        ({**STEPS, "scheduler": TRUNK}, {"train": {"steps": 14}, "scheduler": {"params": {"decay": 4}}}, 10),
        ({**STEPS, "scheduler": PLATEAU}, {"train": {"epochs": 4}}, 10),
        (
            {**STEPS, "data.target": "project.zoo.streams", "train.shuffle_buffer": 5},
            {"train": {"steps": 15}},
            10,
        ),
        ({"optimizer": SCHEDULE_FREE}, {"train": {"epochs": 4}}, 18),
        (
            {**STEPS, "optimizer": SCHEDULE_FREE, "scheduler": TRUNK},
            {"train": {"steps": 14}, "scheduler": {"params": {"decay": 4}}},
            10,
        ),
        (
            {**STEPS, "optimizer.params.lr": TENSOR_RATE, "scheduler": TRUNK},
            {"train": {"steps": 14}, "scheduler": {"params": {"decay": 4}}},
            10,
        ),
    ],
    ids=[
        "epochs",
        "mid-epoch",
        "decay",
        "plateau",
        "stream",
        "schedule-free",
        "schedule-free decay",
        "tensor",
    ],
)
def test_a_continued_run_equals_one_from_nothing(tiny, base, changes, step):
    with_longer(tiny, base, changes)
    tiny.stages()
    assert (first_step(tiny, "longer"), first_step(tiny, "fresh")) == (step, 0)
    assert trained(tiny, "longer") == trained(tiny, "fresh")


@pytest.mark.dvc
def test_a_continued_run_on_two_processes_equals_one_from_nothing(tiny):
    changes = {"train": {"steps": 14}, "scheduler": {"params": {"decay": 4}}}
    with_longer(tiny, {**STEPS, "scheduler": TRUNK, "train.processes": 2}, changes)
    with tiny.entered():
        prepare_run()
        for variant in (None, "longer", "fresh"):
            train_seed(0, variant)
    assert (first_step(tiny, "longer"), first_step(tiny, "fresh")) == (10, 0)
    assert trained(tiny, "longer", evaluated=False) == trained(tiny, "fresh", evaluated=False)


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        ({"lr": torch.tensor(0.1)}, {"lr": torch.tensor(0.1)}, False),
        ({"lr": torch.tensor(0.1)}, {"lr": torch.tensor(0.2)}, True),
        ({"lr": torch.tensor(0.1)}, {"lr": 0.1}, True),
        ({"betas": (torch.tensor(0.9), 0.99)}, {"betas": (torch.tensor(0.9), 0.99)}, False),
        ({"betas": (0.9, 0.99)}, {"betas": (0.8, 0.99)}, True),
        ({"momentum": 0.9}, {"momentum": 0.8}, True),
        ({}, {"max_lr": 1.0}, True),
        ({"params": [1], "scale": lambda: 1}, {"params": [2], "scale": lambda: 1}, False),
    ],
)
def test_two_schedules_are_compared_in_every_setting(first, second, differ):
    assert list(differing_settings(first, second)) == (list(second) if differ else [])


def test_continuing_is_refused_if_the_schedules_would_share_a_tensor(tiny):
    tiny.append("project/zoo.py", KEEPS_RATE)
    changes = {"train": {"epochs": 4}, "scheduler": {"params": {"decay": 8}}}
    base = {"task.target": "project.zoo.KeepsRate", "optimizer.params": {}, "scheduler": TRUNK}
    with_longer(tiny, base, changes)
    with pytest.raises(UserError, match="keeps its lr in a tensor"):
        tiny.stages()


def test_the_parents_last_validation_is_undone_if_it_was_out_of_turn(tiny):
    """The parent's best is its last step, which a longer run never validates. Later steps are all worse."""
    spike = {"target": "torch.optim.lr_scheduler.MultiStepLR", "params": {"milestones": [10], "gamma": 1e4}}
    with_longer(tiny, {**STEPS, "scheduler": spike}, {"train": {"steps": 12}})
    tiny.stages()
    best = [
        tiny.json(f"runs/{top}train/0/provenance.json")["best"]["step"] for top in ("", "variants/longer/")
    ]
    assert best == [10, 6]
    assert trained(tiny, "longer") == trained(tiny, "fresh")


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ({"scheduler": {"target": "expcore.schedules.WarmupCosine"}}, {}, "every rate of a cosine"),
        (
            {},
            {"optimizer": {"params": {"lr": 1}}},
            r"more than their length \(optimizer.params.lr: 0.05 -> 1\)",
        ),
        ({"train.epochs": 9}, {}, "the parent is the longer one"),
        ({"train.loop": {"target": "project.zoo.own_loop"}}, {}, "a loop of your own"),
        ({"train.epochs": None, "train.steps": 25}, {}, "it has taken 25 steps, and this run ends after 24"),
        ({"scheduler": {"target": "expcore.schedules.StepDecay"}}, {}, "gave step 7 the lr 0.005"),
        ({"scheduler": TRUNK}, {"scheduler": {"params": {"decay": 8}}}, "gave step 18 the lr 0.05, and"),
        ({"model.target": "project.zoo.told_network"}, {}, "the model takes total_steps"),
        ({"task.target": "project.zoo.Curious"}, {}, "its code reads train.epochs, train.steps or"),
    ],
    ids=["cosine", "rate", "shorter", "loop", "fewer steps", "fractions", "early decay", "told", "reads"],
)
def test_continuing_is_refused_where_it_would_end_otherwise(tiny, base, changes, message):
    with_longer(tiny, base, {**changes, "train": {"epochs": 4}})
    with pytest.raises(UserError, match=f"variants.longer.train.continue_from: .*{message}"):
        tiny.stages()
    assert not (tiny / "runs/variants/longer").exists()


def test_check_finds_a_schedule_that_cannot_be_continued(tiny):
    with_longer(tiny, {"scheduler": {"target": "expcore.schedules.StepDecay"}}, {"train": {"epochs": 4}})
    with tiny.entered(), pytest.raises(UserError, match="gave step 7 the lr"):
        check(variant="longer", second_process=False, say=lambda line: None)


@pytest.mark.parametrize(
    ("base", "longer"),
    [({"train.log_every": 4}, {"train.epochs": 5}), ({**STEPS, "scheduler": TRUNK}, {"train.steps": 16})],
    ids=["epochs", "steps"],
)
def test_a_run_adopted_to_a_greater_length_gives_the_results_of_a_fresh_one(tiny, base, longer):
    tiny.set(base)
    tiny.stages()
    tiny.set(longer)
    with tiny.entered():
        adopt([])
    assert "more than one version" not in tiny.stages()
    assert tiny.starts()[-1] > 0
    assert tiny.outcome() == tiny.uninterrupted()


def test_an_adoption_keeps_its_caveat_if_the_code_can_read_the_length_from_the_file(tiny):
    tiny.append("project/zoo.py", 'SETTINGS = "params.yaml"\n')
    tiny.stages()
    tiny.set({"train.epochs": 4})
    with tiny.entered():
        adopt([])
    assert "more than one version" in " ".join(tiny.stages().split())


def test_a_run_adopted_to_a_longer_cosine_keeps_its_caveat_and_hands_it_to_its_children(tiny):
    tuned = {"train": {"init": {"from": "base"}, "epochs": 1}}
    tiny.set({"scheduler": {"target": "expcore.schedules.WarmupCosine"}, "variants": {"tuned": tuned}})
    tiny.stages()
    tiny.set({"train.epochs": 4})
    with tiny.entered():
        adopt([])
    table = " ".join(tiny.stages().split())
    assert "at step 18 (train.epochs: 3 -> 4)" in table
    assert "at step 18 (in base, train.epochs: 3 -> 4)" in table
    assert first_step(tiny, "tuned") == 0
