import pytest

from expcore.errors import Stopped, UserError
from expcore.plan.failures import all_failures, noting_failure
from expcore.plan.run_id import RunId
from expcore.util.processes import Reported

RUN = RunId(seed=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_innermost_note_counts_and_hides_secrets(monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "hunter2hunter2hunter2")
    with pytest.raises(Reported), noting_failure("train-wrapper", RUN):
        with pytest.raises(ValueError, match="hunter2"), noting_failure("evaluate", RUN):
            raise ValueError("hunter2hunter2hunter2 is refused")
        raise Reported(1)
    (note,) = all_failures()
    assert (note.stage, note.seed) == ("evaluate", 1)
    assert note.message.endswith("is refused")
    assert "hunter2" not in note.message + note.text


def test_a_stop_is_no_failure():
    with pytest.raises(Stopped), noting_failure("train-wrapper", RUN):
        raise Stopped("Stopped.")
    assert all_failures() == []


@pytest.mark.parametrize("in_copy", [False, True])
def test_only_an_experiment_in_the_workspace_outdates_its_notes(tmp_path, monkeypatch, in_copy):
    with pytest.raises(UserError), noting_failure("evaluate", RUN):
        raise UserError("No.")
    monkeypatch.setenv("DVC_EXP_NAME", "next")
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    if in_copy:
        (tmp_path / "copy/.dvc").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / "copy")
    with noting_failure("prepare-run"):
        pass
    assert len(all_failures()) == in_copy
