import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from expcore import Run, Task, UserError
from expcore.checkpoint.contents import Contents
from expcore.checkpoint.store import read_checkpoint, write_checkpoint
from expcore.util.ranks import Ranks
from tests import zoo
from tests.training.driving import interrupted, outcome, train_in

Transition = namedtuple("Transition", "state reward")
Phase = Enum("Phase", "EARLY LATE")


@dataclass(frozen=True, slots=True)
class Move:
    square: int


class Replay(deque):
    def __init__(self):
        super().__init__(maxlen=3)
        self.added = 0

    def append(self, item):
        self.added += 1
        super().append(item)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resumed(build, change):
    """What `build` made and `change` changed, and what a resume makes of a second build."""
    with Run("a") as run:
        run.track(thing=(before := build()))
        change(before)
        run.save(1)
    with Run("a", resume=True) as run:
        run.track(thing=(after := build()))
    return before, after


@pytest.mark.parametrize(
    "value",
    [
        np.float32(0.1),
        np.datetime64("2020-01-01"),
        np.dtype("float32"),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None], object),
        np.ones(2, [("state", "f4", 2), ("done", "?")]),
        Transition(np.arange(2), torch.ones(1)),
        Move(3),
        Phase.LATE,
        deque([1, (2, [3])], maxlen=5),
        defaultdict(list, {(0, 1): [2]}),
        OrderedDict(a=Counter("aab")),
        SimpleNamespace(seen=frozenset([1]), left={2}),
        torch.ones(2, requires_grad=True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_training_adds_comes_back_with_its_type(value):
    before, after = resumed(list, lambda things: things.append(value))
    assert repr(after) == repr(before)


@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize(
    ("make", "sample"),
    [
        (np.random.default_rng, lambda source: source.random() + source.spawn(1)[0].random()),
        (lambda: np.random.Generator(np.random.Philox()), lambda source: source.integers(99, dtype="u4")),
        (np.random.RandomState, lambda source: source.randn()),
        (random.Random, lambda source: source.gauss()),
        (torch.Generator, lambda source: torch.rand((), generator=source)),
    ],
)
def test_a_generator_goes_on_where_it_was(make, sample, is_built):
    def change(things):
        things += [] if is_built else [make()]
        sample(things[0])

    before, after = resumed(lambda: [make()] * is_built, change)
    assert sample(after[0]) == sample(before[0])


def test_what_the_code_built_is_filled_in_place_and_what_replaced_it_is_not():
    built = []

    def build():
        built[:] = np.zeros((2, 2)), np.zeros(2), [], Replay()
        grid, start, returns, replay = built
        return {
            "grid": grid,
            "row": grid[1],
            "position": start,
            "logs": {"returns": returns},
            "replay": replay,
        }

    def change(state):
        state["row"] += 1
        state["position"] = state["position"] + 5
        state["logs"]["returns"].append(2.0)
        for number in range(4):
            state["replay"].append(number)

    _, after = resumed(build, change)
    grid, start, returns, replay = built
    assert (grid.sum(), start.sum(), after["position"].sum(), returns) == (2, 0, 10, [2.0])
    assert after["row"].base is grid
    assert (list(replay), replay.added) == ([1, 2, 3], 4)


def test_shared_references_cycles_and_deleted_attributes_survive():
    def change(world):
        world.agent = SimpleNamespace(world=world, trail=[])
        world.trails = [world.agent.trail]
        del world.cache

    _, world = resumed(lambda: SimpleNamespace(cache=1, rule=lambda: 7), change)
    assert world.agent.world is world
    assert world.trails[0] is world.agent.trail
    assert world.rule() == 7
    assert not hasattr(world, "cache")


def test_modules_and_optimizers_in_containers_are_tracked_as_such():
    def build():
        networks = [nn.Linear(2, 1), nn.Linear(2, 1)]
        return {"networks": networks, "optimizer": torch.optim.Adam(networks[1].parameters())}

    def change(agent):
        agent["networks"][0].requires_grad_(False)
        agent["networks"][1](torch.ones(2)).backward()
        agent["optimizer"].step()

    before, after = resumed(build, change)
    assert not after["networks"][0].weight.requires_grad
    torch.testing.assert_close(after["networks"][1].weight, before["networks"][1].weight, rtol=0, atol=0)
    assert after["optimizer"].state[after["networks"][1].weight]["step"] == 1


@pytest.mark.parametrize(
    ("thing", "said"),
    [
        (SimpleNamespace(parts=[threading.Lock()]), r"thing\.parts\[0\]: a lock would have to be pickled"),
        ([threading.Event()], "a Event would have to be pickled"),
        (iter([1]), "would have to be pickled"),
        (3, "Keep it in a dict"),
        (print, "Keep it in a dict"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path(thing, said):
    with Run("a") as run, pytest.raises(UserError, match=said):
        run.track(thing=thing)


@pytest.mark.parametrize("late", [lambda: 1, nn.Linear(1, 1)], ids=["function", "module"])
def test_what_a_resume_could_not_make_is_refused_at_the_save(late):
    with pytest.raises(UserError, match=r"Cannot save thing\.late: a resume could not make"):
        resumed(dict, lambda state: state.update(late=late))


def test_a_container_of_another_size_is_refused():
    sizes = iter([3, 4])
    with pytest.raises(UserError, match="does not fit this deque"):
        resumed(lambda: deque(maxlen=next(sizes)), len)


@pytest.mark.parametrize("name", ["subprocess:Popen", "os:system", "tempfile:_TemporaryFileCloser", "this:x"])
def test_a_checkpoint_cannot_name_a_class_that_is_foreign_to_the_state(name):
    _, layout = Contents("thing", []).read()
    with pytest.raises(ValueError, match=name):
        Contents("thing", []).restore({"value": [{}]}, layout | {"thing[0]": {"is": "object", "class": name}})


def test_a_dict_from_a_checkpoint_with_no_layouts_leaves_what_it_replaces_alone():
    weight = torch.zeros(2)
    with Run("a") as run:
        run.track(state={"best": torch.ones(2)})
        run.save(1)
    checkpoint = read_checkpoint(run.latest_checkpoint)
    del checkpoint["layouts"]
    write_checkpoint(run.latest_checkpoint, checkpoint)
    with Run("a", resume=True) as run:
        run.track(state=(state := {"best": weight}))
    assert (state["best"].sum(), weight.sum()) == (2, 0)


def test_several_processes_may_not_track_a_generator():
    with Run("a") as run:
        run._context.ranks = SimpleNamespace(size=2)
        run.track(counts={"seen": [1]})
        with pytest.raises(UserError, match=r"Cannot track state\.source on several processes"):
            run.track(state={"source": np.random.default_rng(0)})
        run._context.ranks = Ranks()


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_an_environment_goes_on_in_mid_episode(name, mode):
    def build():
        envs = gymnasium.make_vec(name, 2, mode if name == "CartPole-v1" else "sync")
        envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
            gymnasium.wrappers.vector.NormalizeReward(envs)
        )
        envs.reset()
        return envs

    def play(envs):
        return repr([envs.step(envs.action_space.sample())[:4] for _ in range(30)]), envs.spec

    before, after = resumed(build, play)
    assert play(after) == play(before)


class Player(zoo.Classifier):
    def __init__(self, model):
        super().__init__(model)
        self.envs = gymnasium.make_vec(
            "CartPole-v1", 2, "sync", wrappers=[gymnasium.wrappers.RecordEpisodeStatistics]
        )
        self.observations = self.envs.reset(seed=np.random.randint(2**31))[0]
        self.replay, self.helpers = deque(maxlen=5), SimpleNamespace(model=model, task=self)
        self.track("envs", "observations", "replay", "helpers")

    def loss(self, batch):
        for _ in range(7 * self.training):
            self.replay.append(Transition(self.observations, 1.0))
            self.observations = self.envs.step(np.random.randint(2, size=2))[0]
        return super().loss(batch) * (
            1 + self.training * sum(float(seen.state.sum()) for seen in self.replay)
        )


def test_a_task_resumes_with_its_tracked_attributes(tmp_path):
    changes = {"task.target": f"{__name__}.Player"}
    whole, broken = train_in(tmp_path / "a", changes), interrupted(tmp_path / "b", changes, 5, 2)
    assert outcome(whole.folder) == outcome(broken.folder)
    assert [name for name in read_checkpoint(whole.folder / "last.pt")["states"] if "self" in name] == [
        "self"
    ]


def test_a_task_cannot_track_an_attribute_that_it_lacks():
    with pytest.raises(UserError, match="cannot track 'evns'"):
        Task().track("evns")
