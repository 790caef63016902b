import pytest
import torch
from torch import nn

from expcore import Run, UserError
from expcore.checkpoint.store import CheckpointStore, read_checkpoint
from expcore.util.layout import saved_checkpoints
from tests.training.driving import train_in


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


def allocations(monkeypatch):
    """A list that gets the size of each tensor that `empty_like` makes."""
    sizes, original = [], torch.empty_like
    monkeypatch.setattr(
        torch, "empty_like", lambda like, **more: sizes.append(like.nbytes) or original(like, **more)
    )
    return sizes


def test_the_first_checkpoint_uses_buffers_that_were_made_when_its_state_was_tracked(tmp_path, monkeypatch):
    sizes, large = allocations(monkeypatch), torch.rand(2500, 2000)
    state = {"large": large, "tied": large, "alike": large + 1, "turned": (large + 2).T}
    with Run(tmp_path / "a") as run:
        run.track(state=state)
        assert sizes == [large.nbytes] * 3
        run.save(1)
        assert sizes.count(large.nbytes) == 3
    torch.testing.assert_close(
        read_checkpoint(run.latest_checkpoint)["states"]["state"], state, rtol=0, atol=0
    )


def test_a_loop_makes_the_buffers_for_an_optimizers_state_after_its_first_step(tmp_path, monkeypatch):
    sizes, model = allocations(monkeypatch), nn.Linear(30, 20, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with Run(tmp_path / "a") as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(3):
            assert sizes.count(model.weight.nbytes) == (1 if step == 1 else 3)
            model.weight.sum().backward()
            optimizer.step()
    assert sizes.count(model.weight.nbytes) == 3


def test_a_run_that_ends_long_before_its_first_checkpoint_makes_no_buffers(tmp_path, monkeypatch):
    sizes = allocations(monkeypatch)
    train_in(tmp_path, {"train.monitor": None}, {"checkpoint_seconds": 10**6})
    assert not sizes


def test_a_resume_makes_no_buffer_for_a_frozen_tensor_that_is_written(tmp_path, monkeypatch):
    with Run(tmp_path / "a") as run:
        run.track(model=mostly_frozen())
        run.save(1)
    sizes = allocations(monkeypatch)
    with Run(tmp_path / "a", resume=True) as run:
        run.track(model=mostly_frozen())
    assert 0 < sum(sizes) < 10_000


def test_saving_the_best_weights_neither_drops_nor_doubles_the_reserved_buffers(tmp_path, monkeypatch):
    sizes, store = allocations(monkeypatch), CheckpointStore(tmp_path)
    states = {"task": {"weight": torch.rand(9)}, "optimizer": {"moment": torch.rand(9)}}
    for _ in range(2):
        store.save_part("best.pt", {"task": states["task"]}, set())
        store.writer.wait()
        store.reserve(states)
        assert sizes == [36, 36]
