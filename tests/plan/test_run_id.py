import pytest

from expcore.plan.run_id import EVALUATE, TRAIN, RunId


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
