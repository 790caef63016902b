import pytest

from expcore.plan.run_id import EVALUATE, TRAIN, RunId, RunName


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        ("base", "3 runs/train/3 runs/eval/3 train-wrapper@3 evaluate@3 0123456789ab-3 --seed 3"),
        (
            "a-b",
            "a-b-3 runs/variants/a-b/train/3 runs/variants/a-b/eval/3 train-variant@a-b-3 "
            "evaluate-variant@a-b-3 0123456789ab-a-b-3 --variant a-b --seed 3",
        ),
    ],
)
def test_a_run_gives_its_paths_stage_names_and_attempt(variant, names):
    run = RunId(variant=variant, seed=3)
    folders = [run.train_folder.as_posix(), run.eval_folder.as_posix()]
    stages = [run.stage_name(TRAIN), run.stage_name(EVALUATE)]
    attempt = run.attempt_name("0123456789abcdef")
    assert [str(run), *folders, *stages, attempt, *run.stage_arguments()] == names.split()
    assert RunId.parse(str(run)) == run


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("wide", (None, "wide", None)),
        ("wide-3", (None, "wide", 3)),
        ("3", (None, "base", 3)),
        ("base-3", (None, "base", 3)),
        ("wide-64", (None, "wide-64", None)),
        ("wide-64-3", (None, "wide-64", 3)),
        ("lr-7", ("lr-7", None, None)),
        ("HEAD~1", ("HEAD~1", None, None)),
        ("workspace", ("workspace", None, None)),
        ("lr-7:3", ("lr-7", "base", 3)),
        ("HEAD:wide-3", ("HEAD", "wide", 3)),
        ("HEAD:other-3", ("HEAD", "other-3", None)),
    ],
)
def test_a_name_gives_its_revision_variant_and_seed(text, parts):
    assert RunName.parse(text, {"wide", "wide-64", "workspace"}) == RunName(*parts)


@pytest.mark.parametrize("text", ["wide", "wide-0", "0"])
def test_an_experiment_keeps_a_name_that_a_run_has_too(text):
    assert RunName.parse(text, {"wide"}, {text, None}) == RunName(text)
