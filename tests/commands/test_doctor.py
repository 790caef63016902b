"""Each problem is made for real, and the fix that doctor names must clear it."""

import json
import os
import re
import shlex
import shutil
import venv

import pytest

from expcore.commands.doctor import find_problems
from expcore.errors import UserError
from expcore.pipeline.prepare import prepare_run
from expcore.plan import health
from expcore.plan.packages import PIN, Release, pin_text
from expcore.plan.project import Project
from tests.harness import replace_unseen, wait_for


@pytest.fixture(autouse=True)
def started(space, command):
    command("init")
    space.write(".dvc/config.local", f"[cache]\ndir = {space.root.with_name('cache')}\n")
    space.commit()


def problems(space):
    with space.entered():
        return find_problems()


def problem(space):
    (found,) = problems(space)
    return found


def follow(space, advice, *beginnings):
    """Run the commands of `advice` that begin so."""
    for beginning in beginnings:
        space.run(*shlex.split(re.search(f"`({beginning}[^`]*)`", advice)[1]))


def stage_warnings(space, caplog):
    caplog.clear()
    with space.entered():
        prepare_run()
    return caplog.messages


def test_a_new_project_is_well_and_the_devices_are_listed(space, command, caplog):
    assert re.fullmatch(r"Devices: cpu.*\nNo problem found.\n", command("doctor"))
    assert stage_warnings(space, caplog) == []


def test_a_gpu_that_is_not_there(space, command):
    space.set({"train.device": "cuda", "runtime.gpus": [99]})
    assert re.search(r"PROBLEM: .* torch .*finds only: cpu", command("doctor", code=1))


def test_an_accent_in_the_path_of_the_cache(space, tmp_path):
    (space / ".dvc/config.local").unlink()
    assert "'ascii' codec" in space.dvc("exp", "run", "--temp", "prepare-run", code=255).output
    follow(space, problem(space).replace("FOLDER", str(tmp_path / "plain")), "dvc cache dir")
    assert problems(space) == []
    space.dvc("exp", "run", "--temp", "prepare-run")


def test_a_stray_pipeline_that_dvc_cannot_read(space):
    space.write("old/dvc.yaml", "stages: {a: {cmd: '${missing}'}}\n")
    assert "old/dvc.yaml" in problem(space)
    space.append(".dvcignore", "/old\n")
    assert problems(space) == []


@pytest.mark.parametrize("left", ["", "schema: '2.0'\nstages:\n  prepare-run:\n    cmd: python\n    deps"])
def test_a_dvc_lock_that_a_kill_left_empty_or_cut_short(space, command, left):
    space.write("dvc.lock", left)
    assert space.dvc("status", code=None).returncode
    assert "expcore doctor --fix" in problem(space)
    assert "It is repaired." in command("doctor", "--fix")
    space.dvc("status")


def test_every_key_that_dvc_needs_is_named_at_once(space, command):
    space.write("params.yaml", "seeds: [0]\ndata: {path: data/digits.csv}\ntrain: {epochs: 1}\n")
    advice = problem(space)
    with pytest.raises(UserError) as refusal:
        command("check")
    assert str(refusal.value) == advice
    added = dict(line.strip().split(": ", 1) for line in advice.splitlines()[1:])
    assert added.keys() == {"code", "evaluate.path"}
    space.set({key: json.loads(value) for key, value in added.items()})
    space.dvc("repro", "prepare-run")


def test_edits_that_a_killed_experiment_left_in_the_stash_stop_the_next_run(space, caplog, monkeypatch):
    monkeypatch.setattr("expcore.plan.health._STASH_SECONDS", 0)
    space.append("project/models.py", "MY_OWN_STASH = 1\n")
    space.git("stash")
    assert stage_warnings(space, caplog) == []
    space.append("project/models.py", "A_DAYS_WORK = 1\n")
    kill = "import os, dvc.repo\nwith dvc.repo.Repo().scm.stash_workspace():\n    os._exit(0)"
    space.run("python", "-c", kill)
    advice = problem(space)
    with pytest.raises(UserError, match=r"left your edits to project/models\.py in git's stash"):
        stage_warnings(space, caplog)
    follow(space, advice, "git stash pop")
    assert "A_DAYS_WORK" in (space / "project/models.py").read_text()
    assert stage_warnings(space, caplog) == problems(space) == []


def test_code_in_a_submodule(space):
    library = space.root.with_name("library")
    library.mkdir()
    (library / "nets.py").touch()
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add nets"]):
        space.git("-C", library, *command)
    space.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "project/library")
    space.commit()
    advice = problem(space)
    assert advice.startswith("project/library is a git submodule")
    assert advice in space.dvc("exp", "run", "--temp", "prepare-run", code=255).output


@pytest.mark.dvc
def test_a_queue_whose_worker_was_killed(space):
    space.write("stages/prepare_run.py", "import os, time\nopen(os.environ['BEGAN'], 'w')\ntime.sleep(600)\n")
    space.commit()
    space.dvc("exp", "run", "--queue")
    began = space.root.with_name("began")
    worker = space.start("dvc", "exp", "queue-worker", "worker@localhost", env={"BEGAN": str(began)})
    wait_for(began.exists)
    assert problems(space) == []
    space.kill(worker)
    follow(space, problem(space), "dvc queue kill")
    assert problems(space) == []
    space.dvc("exp", "run", "--run-all")


def test_outside_a_project(space):
    (space / "params.yaml").unlink()
    assert "run `expcore init`" in problem(space)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epoch": 3}, "unknown key train.epoch"),
        ({"data.path": "data/digit.csv"}, "Did you mean 'digits.csv'"),
        ({"model.params": {"cache": "${HOME}"}}, "makes every `dvc exp run -S` fail"),
    ],
)
def test_params(space, changes, message):
    space.set(changes)
    assert message in problem(space)


def test_the_python_of_another_environment(space, tmp_path, monkeypatch):
    venv.create(tmp_path / "other", symlinks=os.name != "nt")
    scripts = tmp_path / "other" / ("Scripts" if os.name == "nt" else "bin")
    monkeypatch.setenv("PATH", str(scripts), prepend=os.pathsep)
    assert "would run outside this environment" in problem(space)


def test_nothing_on_the_path(space, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert [re.search("no `(.*?)`", each)[1] for each in problems(space)] == ["python", "dvc", "git"]


def test_no_repository_and_no_commit(space):
    (space / ".git").rename(space.root.with_name("moved"))
    follow(space, problem(space), "git init")
    assert "no commit yet" in problem(space)


def test_no_identity(space, monkeypatch, caplog):
    space.git("config", "--global", "--remove-section", "user")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    advice = problem(space)
    assert stage_warnings(space, caplog) == []
    monkeypatch.setenv("DVC_EXP_NAME", "trial")
    assert stage_warnings(space, caplog) == [advice]
    follow(space, advice, "git config --global user.name", "git config --global user.email")
    assert problems(space) == []


def test_a_shallow_clone(space):
    space.commit()
    space.git("clone", "-q", "--depth=1", space.root.as_uri(), "../shallow")
    space.root = space.root.with_name("shallow")
    follow(space, problem(space), "git fetch")
    assert problems(space) == []


@pytest.mark.dvc
def test_a_killed_experiment(space, command, caplog):
    space.write("stages/prepare_run.py", "import time\nopen('began', 'w').close()\ntime.sleep(600)\n")
    space.commit()
    experiment = space.start("dvc", "exp", "run")
    wait_for((space / "began").exists)
    assert problems(space) == []
    space.kill(experiment)
    advice = problem(space)
    assert stage_warnings(space, caplog) == [advice]
    follow(space, advice, "git switch")
    assert problems(space) == []

    # After a restart, another program can have the process id that the lock names.
    lock = space / ".dvc/tmp/rwlock"
    lock.write_text(lock.read_text().replace(f'"pid": {experiment.pid}', f'"pid": {os.getpid()}'))
    assert "busy" in space.dvc("status", code=1).output
    assert f"names process {os.getpid()}" in problem(space)
    command("doctor", "--fix")
    space.dvc("status")


@pytest.mark.dvc
def test_a_staged_change_that_was_edited_back(space):
    committed = (space / "params.yaml").read_text()
    space.append("params.yaml", "# An experiment's edit\n")
    space.git("add", "params.yaml")
    assert problems(space) == []
    space.write("params.yaml", committed)
    assert "merge conflicts" in space.dvc("exp", "run", "prepare-run", code=255).output
    follow(space, problem(space), "git reset")
    assert problems(space) == []
    space.dvc("exp", "run", "prepare-run")


def test_a_commit_checked_out_on_purpose_is_no_problem(space):
    space.git("switch", "--detach")
    assert problems(space) == []


def test_a_lock_that_is_cut_short(space, command):
    space.write(".dvc/tmp/rwlock", json.dumps({"write": {"runs": {"pid": 1}}})[:-5])
    assert "lock file is damaged" in problem(space)
    command("doctor", "--fix")
    space.dvc("status")


@pytest.mark.parametrize("ignored", [False, True])
def test_code_that_a_queued_run_would_miss(space, ignored, monkeypatch, caplog):
    queued = space.copy(space.root.with_name("queued"))
    space.write("project/réseau.py", "WIDTH = 1\n")
    space.append(".gitignore", "réseau*\n" * ignored)
    advice = problem(space)
    assert "does not track project/réseau.py" in advice
    with monkeypatch.context() as experiment:
        experiment.setenv("DVC_EXP_NAME", "trial")
        experiment.setenv("DVC_ROOT", str(space.root))
        assert stage_warnings(space, caplog) == []
        assert stage_warnings(queued, caplog) == []  # No run reaches it.
        space.append("project/models.py", "import project.réseau\n")
        with pytest.raises(UserError, match=re.escape(advice)):
            stage_warnings(queued, caplog)
    space.git("add", "-f", "project")
    assert problems(space) == []


@pytest.mark.dvc
def test_raw_data_that_an_experiment_would_commit(space, monkeypatch, caplog):
    space.write("data/my scans/1.txt", "private")
    space.set({"data.path": "data/my scans"})
    advice = problem(space)
    monkeypatch.setenv("DVC_EXP_NAME", "trial")
    with pytest.raises(UserError, match=re.escape(advice)):
        stage_warnings(space, caplog)
    follow(space, advice, "dvc add")
    assert "does not track data/my scans.dvc" in problem(space)
    space.git("add", "data")
    assert problems(space) == []


def test_little_disk(space):
    free = shutil.disk_usage(space.root).free
    with space.entered():
        (advice,) = health.little_disk(space.root, least=2 * free)
        assert health.little_disk(space.root, least=free // 2) == []
    assert "expcore clean" in advice


def test_another_release_than_the_pinned_one(space, caplog):
    space.write(PIN, pin_text(Release("0.0.1", "https://example.com/expcore.whl")))
    advice = problem(space)
    assert "pins 0.0.1" in advice
    assert stage_warnings(space, caplog) == [advice]
    with space.entered():
        assert health.before_training(Project.here()) == [advice]


def test_an_edit_that_dvc_cannot_see(space):
    with space.entered():
        prepare_run()
    replace_unseen(space / "project/models.py", "0.2", "0.3")
    assert "project/models.py has new content" in problem(space)
    follow(space, problem(space), "touch")
    assert problems(space) == []


@pytest.mark.parametrize("kind", ["sha256", "reftable"])
def test_a_repository_in_a_format_that_dvc_cannot_use(space, kind):
    if kind == "sha256":
        shutil.rmtree(space / ".git")
        space.git("init", "-q", "--object-format=sha256")
    else:  # This is all that an older git, which cannot make one, sees of it.
        space.git("config", "core.repositoryFormatVersion", "1")
        space.git("config", "extensions.refStorage", "reftable")
    assert any(kind in each and "which DVC cannot use" in each for each in problems(space))
