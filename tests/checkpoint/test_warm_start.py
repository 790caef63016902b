import argparse
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from expcore import Task, UserError, warm_start
from expcore.checkpoint.store import CheckpointStore
from expcore.checkpoint.weights import save_weights
from expcore.util.layout import HISTORY


def network(classes=2):
    return nn.Sequential(
        OrderedDict(body=nn.Linear(2, 3), norm=nn.BatchNorm1d(3), head=nn.Linear(3, classes))
    )


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def optimizer_state(module):
    return torch.optim.SGD(module.parameters(), lr=0.1).state_dict()


def with_average(model, average):
    ema = {"initted": torch.tensor(True), "step": torch.tensor(9)}
    ema |= prefixed("online_model.", model) | prefixed("ema_model.", average)
    return {"step": 9, "model": model.state_dict(), "ema": ema, "opt": optimizer_state(model)}


def checkpoint(**states):
    return {"format": 1, "step": 3, "shared": {}, "states": states}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="misleading.safetensors", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


LAYOUTS = {
    "bare": lambda model: model.state_dict(),
    "wrapped": lambda model: prefixed("module._orig_mod.", model) | {"module.total_ops": torch.zeros(1)},
    "task": lambda model: prefixed("model.", model),
    "epoch": lambda model: {
        "epoch": 5,
        "state_dict": prefixed("module.", model),
        "optimizer": optimizer_state(model),
    },
    "ema": lambda model: with_average(model, network()),
    "networks": lambda model: (
        {name: each.state_dict() for name, each in model.named_children()}
        | {"optimizer": optimizer_state(model), "iter_step": 7}
    ),
    "bystanders": lambda model: {
        "net": model.state_dict(),
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
        "curve": np.arange(3),
        "loss": torch.tensor(0.1),
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_fits_a_task_or_a_bare_model(saved, layout, zipped):
    source, task, model = network(), Task(network()), network()
    path = saved(LAYOUTS[layout](source), _use_new_zipfile_serialization=zipped)
    warm_start(task, path)
    warm_start(model, str(path))
    assert_same(task.model, source)
    assert_same(model, source)


def test_safetensors_is_told_by_content(tmp_path):
    source, task = network(), Task(network())
    save_weights(tmp_path / "weights.pth", source.state_dict())
    warm_start(task, tmp_path / "weights.pth")
    assert_same(task.model, source)


def test_networks_go_to_the_tasks_children_and_any_passed_over_are_named(saved, caplog):
    caplog.set_level("WARNING", "expcore")  # An earlier run in this process may have lowered the level.
    source, target, small = Task(network()), Task(network()), Task(network())
    source.critic, target.critic = nn.Linear(1, 1), nn.Linear(1, 1)
    path = saved({"model": source.model.state_dict(), "critic": source.critic.state_dict(), "iter_step": 1})
    caplog.set_level("WARNING", "expcore")
    warm_start(target, path)
    assert_same(target, source)
    assert not caplog.messages
    warm_start(small, path)
    assert caplog.messages[-1].endswith(": critic.")


def test_a_task_that_holds_more_than_the_file_is_told_so(saved, caplog):
    task = Task(network())
    task.critic = nn.Linear(1, 1)
    with pytest.raises(UserError, match=r"Missing: critic\.weight"):
        warm_start(task, saved(Task(network()).state_dict()))
    warm_start(task, saved(network().state_dict()))
    assert "critic.weight" in caplog.text


@pytest.mark.parametrize("options", [{"ema": True}, {"part": "ema"}, {"part": "ema.ema_model"}])
def test_the_average_is_taken_when_asked_for(saved, options):
    average, task = network(), Task(network())
    warm_start(task, saved(with_average(network(), average)), **options)
    assert_same(task.model, average)


def test_asking_for_an_absent_average_is_an_error(saved):
    with pytest.raises(UserError, match="no separate EMA"):
        warm_start(network(), saved({"state_dict": network().state_dict()}), ema=True)


@pytest.mark.parametrize("part", ["body", "state_dict.body"])
def test_a_part_is_an_entry_or_a_prefix(saved, part):
    source, layer = network(), nn.Linear(2, 3)
    path = saved({"epoch": 1, "state_dict": prefixed("module.", source)})
    warm_start(layer, path, part=part)
    assert_same(layer, source.body)
    with pytest.raises(UserError, match="no part 'bodi'"):
        warm_start(layer, path, part="bodi")


@pytest.mark.parametrize("exclude", [["head.*"], "model.head.*", ["head"]])
def test_excluded_weights_keep_their_values_and_are_not_missed(saved, exclude):
    source, task = network(), Task(network(classes=5))
    head = task.model.head.weight.clone()
    warm_start(task, saved(prefixed("module.", source)), exclude=exclude)
    assert_same(task.model.body, source.body)
    assert torch.equal(task.model.head.weight, head)


def test_a_misfit_needs_partial_which_lists_it(saved, caplog):
    source, task = network(), Task(network(classes=5))
    path = saved(source.state_dict() | {"spare": torch.ones(1)})
    with pytest.raises(UserError, match="partial: true"):
        warm_start(task, path)
    assert not torch.equal(task.model.body.weight, source.body.weight)
    assert warm_start(task, path, partial=True).mismatched == ("head.weight", "head.bias")
    assert_same(task.model.body, source.body)
    assert "Left over: spare. Of another shape: head.weight" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"other": torch.ones(1)}, {"partial": True}, "Nothing in"),
        (network().state_dict(), {"exclude": ["*"]}, "Nothing in"),
        (network().state_dict(), {"exclude": ["haed.*"]}, "names nothing"),
        ({"epoch": 3}, {}, "contains no weights"),
        ({}, {}, "contains no weights"),
        (torch.ones(2), {}, "contains no weights"),
        ({"body._extra_state": np.float32(1)}, {"partial": True}, "trust: true"),
    ],
)
def test_loading_nothing_or_less_than_was_meant_is_an_error(saved, content, options, message):
    with pytest.raises(UserError, match=message):
        warm_start(Task(network()), saved(content), **options)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_run_only_when_trusted(saved, tmp_path, zipped):
    source, task = network(), Task(network())
    content = {"trap": Trap(tmp_path / "ran"), "model": source}
    path = saved(content, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="trust: true"):
        warm_start(task, path)
    assert not (tmp_path / "ran").exists()
    warm_start(task, path, trust=True)
    assert_same(task.model, source)


def test_a_refusal_names_the_class_that_needs_trust(saved):
    with pytest.raises(UserError, match=r"a pickled torch\.nn\.modules\.linear\.Linear,"):
        warm_start(network(), saved({"args": argparse.Namespace(), "model": nn.Linear(2, 2)}))


@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")
def test_torchscript_needs_trust(tmp_path):
    torch.jit.script(network()).save(tmp_path / "scripted.pt")
    with pytest.raises(UserError, match="trust: true"):
        warm_start(network(), tmp_path / "scripted.pt")


def test_bad_files_are_named(saved, tmp_path):
    whole = saved(network().state_dict()).read_bytes()
    for content, message in [(whole[:200], "damaged"), (b"", "neither"), (b"some notes", "neither")]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(UserError, match=message):
            warm_start(network(), tmp_path / "bad")
    with pytest.raises(UserError, match="Cannot read"):
        warm_start(network(), tmp_path / "absent")
    with pytest.raises(UserError, match="no checkpoint"):
        warm_start(network(), tmp_path)


def test_a_run_gives_its_selected_weights_and_its_checkpoint_the_last(saved, tmp_path):
    best, last, task = Task(network()), Task(network()), Task(network())
    save_weights(tmp_path / "model.safetensors", best.state_dict())
    path = saved(
        checkpoint(**{"task": last.state_dict(), "optimizer/loss": optimizer_state(last)}), "last.pt"
    )
    warm_start(task, tmp_path)
    assert_same(task, best)
    warm_start(task, path)
    assert_same(task, last)
    with pytest.raises(UserError, match="without EMA"):
        warm_start(task, tmp_path, ema=True)


def test_a_checkpoints_average_covers_tied_names_and_keeps_the_buffers(saved):
    def tied():
        task = Task(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)))
        task.model[2].weight = task.model[0].weight
        return task

    source, target = tied(), tied()
    source(torch.randn(4, 2))
    average = {name: each.detach() + 1 for name, each in source.named_parameters()}
    warm_start(target, saved(checkpoint(task=source.state_dict(), ema=average), "last.pt"), ema=True)
    assert torch.equal(target.model[2].weight, source.model[0].weight + 1)
    assert torch.equal(target.model[1].running_mean, source.model[1].running_mean)


def test_a_scripts_folder_gives_its_latest_checkpoint_with_the_frozen_weights(tmp_path):
    source, target = nn.Linear(600, 600), nn.Linear(600, 600)
    (tmp_path / HISTORY).touch()
    checkpoints = CheckpointStore(tmp_path)
    for step in 9, 10:
        nn.init.constant_(source.bias, step)
        states = {"model": source.state_dict(), "optimizer": optimizer_state(source)}
        checkpoints.save({"step": step, "states": states}, frozen={("model", "weight")})
    checkpoints.writer.wait()
    warm_start(target, tmp_path)
    assert_same(target, source)
