"""What a script does around its loop is kept across a resume, or refused."""

import pytest
import torch

from expcore import Run, UserError
from expcore.runs.metadata import RunStatus


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Crash(Exception):
    pass


def saved(folder):
    count = torch.zeros(())
    return Run(folder, read_only=True).load(count=count), count.item()


@pytest.mark.parametrize("held", [False, True])
def test_a_save_before_break_holds_the_state_at_the_break(held):
    with Run("a") as run:
        run.track(count=(count := torch.zeros(())))
        steps = run.steps(10) if held else None
        for step in steps or run.steps(10):
            count += 1
            if step == 4:
                run.save(keep=True)
                break
        if not held:
            count += 100
    assert saved("a") == (4, 4.0)
    assert len(list((run.folder / "snapshots").iterdir())) == 1


def test_a_save_before_an_error_does_not_store_half_a_step():
    def script():
        with Run("a") as run:
            run.track(count=(count := torch.zeros(())))
            for step in run.steps(10):
                run.save()
                if step == 4:
                    raise Crash
                count += 1

    with pytest.raises(Crash):
        script()
    assert saved("a") == (3, 3.0)


def test_a_loop_that_outlives_its_failed_run_writes_nothing():
    with pytest.raises(Crash), Run("a") as run:
        run.track(count=torch.zeros(()))
        next(steps := run.steps(10))
        raise Crash
    before = (run.folder / "history.csv").stat()
    steps.close()
    assert (run.folder / "history.csv").stat().st_ino == before.st_ino
    assert not (run.folder / "last.pt").exists()


def two_phases(folder, crash_at=None, guarded=False):
    with Run(folder, resume=True, runtime={"checkpoint_steps": 1}) as run:
        run.track(weight=(weight := torch.ones(())))
        for step in run.steps(3):
            weight += 1
            run.log_scalars({"weight": weight})
            if step == crash_at:
                raise Crash
        if run.step == 3 or not guarded:
            weight *= 0.5
        run.log_scalars({"phase": 2})
        for step in run.steps(6):
            if step == crash_at:
                raise Crash
            weight += 1
            run.log_scalars({"weight": weight})
    return weight.item(), (run.folder / "history.csv").read_bytes()


@pytest.mark.parametrize(("crash_at", "guarded"), [(2, False), (2, True), (4, True), (6, True)])
def test_code_between_loops_that_runs_once_resumes_exactly_and_quietly(crash_at, guarded, caplog):
    with pytest.raises(Crash):
        two_phases("a", crash_at, guarded)
    assert two_phases("a", guarded=guarded) == two_phases("b")
    assert "WARNING" not in caplog.text


def test_code_between_loops_that_would_run_twice_is_refused_and_loses_nothing():
    with pytest.raises(Crash):
        two_phases("a", 6)
    with pytest.raises(UserError, match="changed weight after the checkpoint of step 5 was restored"):
        two_phases("a")
    assert two_phases("a", guarded=True) == two_phases("b")


def counting(until, stop_at=None, config=None, held=False):
    with Run("a", resume=True, config=config, runtime={"checkpoint_steps": 3}) as run:
        run.track(count=(count := torch.zeros(())))
        steps = run.steps(until) if held else None
        for step in steps or run.steps(until):
            count += 1
            run.log_scalars({"count": count})
            if step == stop_at:
                break
        run.log_scalars({"final": count})
    return run


@pytest.mark.parametrize("held", [False, True])
def test_break_keeps_the_last_state_and_a_second_run_breaks_there_too(held):
    for _ in range(2):
        run = counting(10, stop_at=5, held=held)
        assert saved("a") == (5, 5.0)
        assert [row["count"] for row in run.history()] == [1, 2, 3, 4, 5]
    assert Run("a", read_only=True).load(step=5, count=torch.zeros(())) == 5
    counting(10)
    assert saved("a") == (10, 10.0)


@pytest.mark.parametrize("stop_at", [None, 5])
@pytest.mark.parametrize(
    "rerun",
    [
        lambda stop_at: counting(6, stop_at, {"lr": 2}),
        lambda _: Run("a", resume=True, config={"lr": 2}).close(),
    ],
)
def test_a_finished_run_is_not_relabelled(stop_at, rerun):
    folder = counting(6, stop_at, {"lr": 1}).folder
    before = {name: (folder / name).read_bytes() for name in ("config.yaml", "history.csv", "run.json")}
    with pytest.raises(UserError, match=r"with other settings \(lr: 1 -> 2\)"):
        rerun(stop_at)
    assert {name: (folder / name).read_bytes() for name in before} == before


def test_a_finished_run_takes_new_settings_with_new_steps():
    counting(4, config={"steps": 4})
    folder = counting(8, config={"steps": 8}).folder
    assert (saved("a"), Run("a", read_only=True).config.steps) == ((8, 8.0), 8)
    assert RunStatus.read(folder).status == "finished"
    assert "steps: 4 -> 8" in (folder / "provenance.json").read_text()


def fit(until, tracked, own_loop=False, folder="a"):
    with Run(folder, resume=True) as run:
        model, shift = torch.nn.Linear(1, 1), torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), shift], lr=0.1)
        things = {"model": model, "more": {"shift": shift}, "optimizer": optimizer}
        run.track(**{name: things[name] for name in tracked})
        for step in range(run.step + 1, until + 1) if own_loop else run.steps(until):
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # as an attack's inner loop
            optimizer.zero_grad()
            (model(shift) - 5).square().sum().backward()
            optimizer.step()
            if own_loop:
                run.save(step)
    return shift.item()


@pytest.mark.parametrize(
    ("tracked", "own_loop"),
    [(["optimizer"], False), (["optimizer"], True), (["model", "optimizer"], False), ([], False)],
)
def test_a_resume_that_would_train_fresh_parameters_stops(tracked, own_loop, caplog):
    fit(2, tracked, own_loop)
    assert caplog.text.count("cannot be resumed") == len(tracked[:1])
    with pytest.raises(UserError, match="not tracked, so they would resume untrained"):
        fit(4, tracked, own_loop)
    assert Run("a", read_only=True).step == 2


def test_a_parameter_in_a_tracked_dict_resumes_in_place(caplog):
    tracked = ["model", "more", "optimizer"]
    fit(2, tracked)
    assert fit(4, tracked) == fit(4, tracked, folder="b")
    assert "WARNING" not in caplog.text


def test_a_longer_schedule_holds_after_a_resume():
    def rates(folder, length):
        with Run(folder, resume=True, config={"length": length}) as run:
            optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=length)
            run.track(optimizer=optimizer, scheduler=scheduler)
            for _ in run.steps(length):
                run.log_scalars({"lr": optimizer.param_groups[0]["lr"]})
                optimizer.step()
                scheduler.step()
        return [row["lr"] for row in run.history()]

    rates("a", 3)
    assert rates("a", 8)[3:] == rates("b", 8)[3:]


def test_a_scalar_that_is_logged_again_in_a_step_gives_the_mean_across_a_resume():
    for values in ([10, 200.0], [torch.tensor(30.0)]):
        with Run("a", resume=True) as run:
            for value in values:
                run.log_scalars({"return": value, "same": 7}, step=1)
            run.save(1)
            run.log_scalars({"return": 1.0}, step=2)
    assert run.history() == [{"step": 1, "return": 80.0, "same": 7}, {"step": 2, "return": 1.0}]


def test_a_resumed_script_never_gets_stars_for_a_setting(caplog):
    config = {"lr": 0.1, "hub": {"api_token": "abcdefgh12345678", "name": "digits"}}
    Run("a", config=config).close()
    with Run("a", resume=True) as run:
        assert (run.config.lr, dict(run.config.hub)) == (0.1, {"name": "digits"})
    assert "hub.api_token was hidden" in caplog.text
    with Run("a", resume=True, overrides=["hub.api_token=another"]) as run:
        assert run.config.hub.api_token == "another"
    with Run("a", resume=True, config=config) as run:
        assert run.config.hub.api_token == "abcdefgh12345678"
