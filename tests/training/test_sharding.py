"""train.shard on several ranks over gloo, beside runs that do not shard."""

import json
import shutil

import pytest
import torch

from expcore import UserError
from expcore.checkpoint.store import read_checkpoint
from expcore.checkpoint.weights import read_weights
from expcore.runs.folder import files_in
from expcore.runs.units import choose_units
from expcore.util.layout import saved_checkpoints
from tests.training import shard_zoo
from tests.training.driving import column, outcome, train_in, weights
from tests.training.test_ranks import train_on

pytestmark = pytest.mark.dvc

ZOO = "tests.training.shard_zoo"
BASE = shard_zoo.settings()
SHARD = {"train.shard": True}
EVERYTHING = {
    "train.clip_norm": 0.5,
    "train.micro_batches": 2,
    "train.ema": {"decay": 0.8},
    "train.keep_every": 5,
    "scheduler": {"target": "expcore.schedules.WarmupCosine"},
}
ADAPTERS = {"model.params": {"adapter": True}, "train.save": "trainable"}
SGD = {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.1, "momentum": 0.5}}}


def assert_close(run, other, tolerance=1e-4):
    for name in {name for row in other.history() for name in row}:
        assert column(run, name) == pytest.approx(column(other, name), rel=tolerance, abs=1e-6), name
    found, expected = weights(run), weights(other)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, str):
            assert found[name] == value
        else:
            torch.testing.assert_close(found[name], value, rtol=tolerance, atol=tolerance, msg=name)


def final_bytes(folder):
    return outcome(folder) | {
        name: path.read_bytes() for name, path in files_in(folder / "last.shards").items()
    }


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        (2, BASE | EVERYTHING),
        (3, BASE | SGD | {"model.params": {"recompute": True}, "train.shard": ["Block", "LayerNorm"]}),
        (2, BASE | ADAPTERS),
        (2, BASE | {"task.target": f"{ZOO}.Generating", "data.params": {"val": 3}}),
        (2, BASE | SGD | {"task.target": f"{ZOO}.Editing", "train.eval_every": 4}),
        (2, BASE | {"task.target": f"{ZOO}.Routing", "train.shard": "Experts"}),
        (2, BASE | {"model.target": f"{ZOO}.in_place", "optimizer.target": "torch.optim.RMSprop"}),
        (2, BASE | {"task.target": f"{ZOO}.Uneven", "train.micro_batches": 2}),
        (2, SGD | {"task.target": "tests.zoo.Rivals"}),
    ],
)
def test_a_sharded_run_equals_one_with_whole_copies(tmp_path, size, changes):
    copies = train_on(size, tmp_path / "copies", changes | {"train.shard": None})
    sharded = train_on(size, tmp_path / "sharded", SHARD | changes)
    assert_close(sharded, copies)
    snapshots = [sorted(run.folder.glob("snapshots/*")) for run in (sharded, copies)]
    for found, expected in zip(*snapshots, strict=True):
        torch.testing.assert_close(read_weights(found), read_weights(expected), rtol=1e-4, atol=1e-4)


def test_two_shards_give_the_bits_of_ddp(tmp_path):
    ddp, sharded = (
        train_on(2, tmp_path / str(shard), SGD | {"train.shard": shard}) for shard in (None, True)
    )
    assert outcome(sharded.folder)["model.safetensors"] == outcome(ddp.folder)["model.safetensors"]


@pytest.mark.parametrize(
    "changes",
    [
        BASE | SGD | {"train.precision": "bf16", "task.target": f"{ZOO}.Generating"},
        BASE | SGD | {"train.precision": "bf16", "task.target": f"{ZOO}.Uneven"},
        {"optimizer.target": "expcore.muon.MuonWithAdamW", "optimizer.params.lr": 0.003},
    ],
)
def test_work_in_bf16_equals_ddp_up_to_its_rounding(tmp_path, changes):
    copies = train_on(2, tmp_path / "copies", changes)
    sharded = train_on(2, tmp_path / "sharded", changes | SHARD)
    assert column(sharded, "train/loss") == pytest.approx(column(copies, "train/loss"), rel=0.01)
    torch.testing.assert_close(weights(sharded), weights(copies), rtol=0, atol=0.01)


@pytest.mark.parametrize("changes", [EVERYTHING | {"model.params": {"dropout": 0.2}}, ADAPTERS])
def test_a_resume_skips_an_unfinished_and_a_damaged_checkpoint_and_changes_no_byte(tmp_path, changes):
    changes, cut = BASE | SHARD | changes | {"train.eval_every": 2}, tmp_path / "cut"
    train_on(2, tmp_path / "whole", changes)
    for step in (3, 5, 7):
        train_on(2, cut, changes, ZOO_TRIP=f"loss:{step}:SIGUSR1", ZOO_RANK="1")
    older, newest = saved_checkpoints(cut)
    assert (older.name, newest.name) == ("step-000000006.shards", "step-000000008.shards")
    unfinished = shutil.copytree(newest, newest.with_stem("step-000000009"))
    (unfinished / "1-of-2.json").unlink()
    damaged = newest / "1-of-2.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")

    train_on(2, cut, changes)
    assert [start["step"] for start in json.loads((cut / "provenance.json").read_text())["starts"]] == [
        0,
        4,
        6,
        6,
    ]
    assert final_bytes(cut) == final_bytes(tmp_path / "whole")
    assert not unfinished.exists()
    assert not list(cut.rglob("*.pt"))


def test_the_final_state_opens_whole_here_and_in_torchs_own_reader(tmp_path):
    from torch.distributed import checkpoint

    run = train_on(3, tmp_path / "run", BASE | SHARD | {"train.monitor": None})
    last = read_checkpoint(run.folder / "last.shards")["states"]
    torch.testing.assert_close(last["task"], weights(run), rtol=0, atol=0)
    assert last["task"]["model.head.weight"] is last["task"]["model.words.weight"]
    assert last["optimizer/loss"]["state"][1]["exp_avg"].shape == (shard_zoo.WORDS, 7)
    assert read_weights(run.folder / "last.shards/2-of-3.safetensors")[
        "states/task/model.words.weight"
    ].shape == (3, 7)
    key = "model.blocks.1.up.weight"
    state = {f"states/task/{key}": torch.zeros(9, 7)}
    reader = checkpoint.HuggingFaceStorageReader(str(run.folder / "last.shards"))
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(state, storage_reader=reader)
    assert torch.equal(state[f"states/task/{key}"], last["task"][key])


def test_a_warm_start_reaches_every_shard(tmp_path):
    first = train_in(tmp_path / "first", BASE)
    changes = BASE | {"train.init": {"path": str(first.folder), "exclude": ["*blocks.1*"]}, "train.epochs": 1}
    assert_close(train_on(2, tmp_path / "sharded", changes | SHARD), train_in(tmp_path / "one", changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.target": f"{ZOO}.Skipping"}, "one reached model.blocks.1 while another reached the end"),
        ({"task.target": f"{ZOO}.Stale"}, "not from an earlier list"),
        ({"task.target": f"{ZOO}.Penalized"}, "differentiates inside"),
        ({"task.target": f"{ZOO}.Reaching"}, "whole only inside"),
        ({"task.target": f"{ZOO}.Decaying"}, "depends on sharded weights"),
        ({"task.target": f"{ZOO}.Saving"}, "only one process's rows"),
        ({"optimizer": {"target": f"{ZOO}.RowWise"}}, "RowWise, which has a state or a step that spans"),
        ({"optimizer": {"target": "torch.optim.Adafactor"}}, "cannot work with Adafactor"),
        ({"optimizer": {"target": "expcore.muon.MuonWithAdamW"}}, "fails on a sharded matrix of 1x3"),
    ],
)
def test_what_would_go_wrong_on_shards_is_refused_before_any_update(tmp_path, changes, message):
    run = train_on(2, tmp_path / "run", BASE | SHARD | changes, refusal=message)
    assert not column(run, "train/loss")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.shard": ["Blok"]}, "no such layer.*Block"),
        ({"train.shard": ["ModuleList"]}, "has no forward"),
        ({"train.shard": 2}, "must be true, null or a list"),
        ({"train.precision": "fp16"}, "bf16 works"),
        ({"train.loop": {"target": "tests.zoo.own_loop"}}, "train.loop"),
        ({"optimizer": {"target": "torch.optim.LBFGS"}}, "LBFGS, which needs a closure"),
        ({"model": {"target": "torch.nn.LazyLinear", "params": {"out_features": 2}}}, "a lazy layer"),
    ],
)
def test_one_process_finds_what_cannot_be_sharded(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path, BASE | SHARD | changes)


def test_the_default_units_are_blocks_and_never_split_a_tied_weight():
    model = shard_zoo.Model()
    assert list(choose_units(model, True, mixed=False)) == ["blocks.1", "blocks.0"]
    assert list(choose_units(model, True, mixed=True))[:2] == ["blocks.1.norm", "blocks.1"]
    assert "words" not in choose_units(model, ["torch.nn.Embedding"], mixed=False)
    model.blocks[0].up.weight = model.blocks[1].up.weight
    assert not choose_units(model, True, mixed=False)
