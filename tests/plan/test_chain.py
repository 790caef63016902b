"""No order of stages puts one evaluation's metrics beside other weights, params or evaluation code."""

import shutil

import pytest

from expcore import UserError
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.summarize import summarize_seeds
from expcore.pipeline.train import train_seed


def retrain(space):
    space.set({"optimizer.params.lr": 0.01})
    with space.entered():
        prepare_run()
        for seed in (0, 1):
            train_seed(seed)


def swap(name):
    return lambda space: shutil.copyfile(space / name.format(1), space / name.format(0))


CHANGES = {
    "it had another plan, it scored other weights": retrain,
    "the evaluate section has changed": lambda space: space.set({"evaluate.batch_size": 3}),
    "project/evaluation.py: edited": lambda space: space.append("project/evaluation.py", "NOISE = 3\n"),
    "its metrics.json was edited": swap("runs/eval/{}/metrics.json"),
    "it did not finish": lambda space: (space / "runs/eval/0/evaluation.json").unlink(),
    "model.safetensors is not the file that this run trained": swap("runs/train/{}/model.safetensors"),
}


@pytest.mark.parametrize("message", CHANGES)
def test_summarize_refuses_a_broken_link_and_leaves_the_results(tiny, message):
    tiny.set({"seeds": [0, 1]})
    tiny.stages()
    before = (tiny / "results/record.json").read_bytes()
    CHANGES[message](tiny)
    with tiny.entered(), pytest.raises(UserError, match=message):
        summarize_seeds()
    assert (tiny / "results/record.json").read_bytes() == before


def test_evaluate_refuses_weights_that_the_run_did_not_train(tiny):
    tiny.set({"seeds": [0, 1]})
    tiny.stages()
    swap("runs/train/{}/model.safetensors")(tiny)
    with tiny.entered(), pytest.raises(UserError, match="is not the file that this run trained"):
        evaluate_seed(0)


def test_what_dvc_takes_for_no_change_is_none(tiny):
    tiny.write("project/evaluation.py", "def more(task, data, directory, a, b):\n    return {}\n")
    tiny.set({"evaluate.target": "project.evaluation.more", "evaluate.params": {"a": 1, "b": 2}})
    table = tiny.stages()
    tiny.set({"evaluate.params": {"b": 2, "a": 1}})
    with tiny.entered():
        assert summarize_seeds() == table
