import json
import sys

import pytest
import torch

from expcore import Run
from expcore.runs.git_state import make_patch
from tests.harness import Workspace

TOKEN = "ghp_0123456789abcdef"


@pytest.fixture
def space(tmp_path, monkeypatch):
    space = Workspace(tmp_path / "repo")
    space.write("code/model.py", "one = 1\n")
    monkeypatch.chdir(space.root)
    return space


def record(**options):
    with Run("runs/{time}", **options) as run:
        return run.folder, json.loads((run.folder / "provenance.json").read_text())


def test_no_git_no_commit_and_a_detached_head(space):
    assert record()[1]["git"] is None
    space.git("init", "-q")
    folder, provenance = record()
    assert provenance["git"] == {"commit": None, "branch": "main", "dirty": True, "remote": None}
    assert b"+one = 1" in (folder / "code.patch").read_bytes()
    commit = space.commit()
    space.git("checkout", "-q", "--detach")
    folder, provenance = record()
    assert provenance["git"] == {"commit": commit, "branch": None, "dirty": False, "remote": None}
    assert not (folder / "code.patch").exists()
    assert provenance["environment"]["packages"]["torch"] == torch.__version__
    assert {"dvc", "torch"} <= provenance["installed"].keys()


def test_the_patch_applies_with_staged_new_deleted_and_odd_files(space):
    space.write("code/old.py", "gone\n")
    space.git("init", "-q")
    space.git("config", "diff.noprefix", "true")
    space.commit()
    clone = space.copy(space.root.parent / "clone")
    (space / "code/model.py").write_bytes(b"name = 'caf\xe9'\r\n")
    (space / "code/old.py").unlink()
    (space / "code/né w*.bin").write_bytes(bytes(range(256)))
    space.write("code/staged.py", "two = 2\n")
    space.git("add", "code/staged.py")
    status = space.git("status", "--porcelain")
    patch, left_out = make_patch(space / "code", ["."])
    (clone / "code.patch").write_bytes(patch)
    clone.git("apply", "code.patch")
    ours, theirs = (
        {path.name: path.read_bytes() for path in (each / "code").iterdir()} for each in (space, clone)
    )
    assert ours == theirs
    assert (left_out, space.git("status", "--porcelain")) == ([], status)


def test_no_secret_reaches_an_output(space, monkeypatch):
    monkeypatch.setenv("MY_HUB_TOKEN", TOKEN)
    monkeypatch.setattr(sys, "orig_argv", ["python", "a b.py", "--api-key", "hunter2", "--password=hunter2"])
    space.git("init", "-q")
    space.git("remote", "add", "origin", "https://me:hunter2@example.com/a.git?private_token=hunter2")
    space.write("code/leak.py", f"key = '{TOKEN}'\n")
    space.write("code/settings.py", "api_key = 'sk-hunter2-0123456789'\n")
    space.write("code/link.py", "url = 'https://example.com/a?token=hunter2hunter2hunter2'\n")
    space.write("code/honest.py", "api_key = read_key_from_the_keyring()\n")
    config = {"hf_token": "hunter2", "pad_token": "<pad>", "url": "s3://me:hunter2@bucket/a"}
    with pytest.raises(ValueError, match="refused"), Run("a", config=config) as run:
        run.log.info("using %s", TOKEN)
        raise ValueError(f"refused {TOKEN}")
    written = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file()).decode()
    assert TOKEN not in written
    assert "hunter2" not in written
    for kept in (
        "https://example.com/a.git",
        "python 'a b.py' --api-key",
        "<pad>",
        "+one = 1",
        "+api_key = read_key",
        "code/leak.py",
    ):
        assert kept in written
    assert run.config.hf_token == "hunter2"


def test_a_resume_elsewhere_goes_ahead_and_is_noted(space, caplog):
    folder, provenance = record()
    provenance["environment"]["cpu"] = "Another CPU"
    provenance["installed"]["numpy"] = "1.0"
    (folder / "provenance.json").write_text(json.dumps(provenance))
    Run(folder, resume=True).close()
    changes = json.loads((folder / "provenance.json").read_text())["starts"][1]["changes"]
    assert [change.partition(" ->")[0] for change in changes] == [
        'cpu: "Another CPU"',
        'installed.numpy: "1.0"',
    ]
    assert "Resuming in another environment" in caplog.text
