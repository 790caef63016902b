import pytest
import torch
from torch import nn

from expcore import Run, UserError
from expcore.checkpoint.store import read_checkpoint
from expcore.util.layout import saved_checkpoints


def mostly_frozen():
    return nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 2))


def files(folder):
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*.pt")}


def test_frozen_tensors_are_written_once_even_across_a_resume(tmp_path):
    seen = []
    for last in (3, 6):
        with Run(tmp_path / "a", resume=True, runtime={"checkpoint_steps": 1}) as run:
            model = mostly_frozen()
            run.track(model=model)
            for _ in run.steps(last):
                model[1].bias.data += 1
        seen.append({name: entry for name, entry in files(tmp_path).items() if entry[0] > 50_000})
    assert len(seen[0]) == 1
    assert seen[0] == seen[1]
    torch.testing.assert_close(
        read_checkpoint(run.latest_checkpoint)["states"]["model"], dict(model.state_dict())
    )


def test_a_frozen_tensor_that_changes_after_all_is_saved(tmp_path):
    model = mostly_frozen()
    with Run(tmp_path / "a") as run:
        run.track(model=model)
        for step in (1, 2, 3):
            model[0].weight.data[5, 5] = step
            run.save(step)
    saved = [
        read_checkpoint(path)["states"]["model"]["0.weight"][5, 5] for path in saved_checkpoints(run.folder)
    ]
    assert saved == [2, 3]


def test_a_checkpoint_holds_the_state_at_the_call_though_training_goes_on(tmp_path):
    state = torch.zeros(2_000_000)
    with Run(tmp_path / "a") as run:
        run.track(state=state)
        run.save(1)
        state += 1
        run.load(state=state)
    assert not state.any()


def test_a_checkpoint_from_a_later_release_is_refused_not_taken_for_damaged(tmp_path):
    torch.save({"format": 2}, tmp_path / "step-1.pt")
    with pytest.raises(UserError, match=r"has format 2.*Upgrade expcore"):
        read_checkpoint(tmp_path / "step-1.pt")
