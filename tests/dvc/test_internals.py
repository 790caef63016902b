"""Each thing that expcore knows of DVC's inside is checked against what real DVC does."""

import hashlib
import json
from pathlib import Path

import pytest

from expcore.dvc import internals as dvc
from tests.harness import Workspace

pytestmark = pytest.mark.dvc

PIPELINE = """
stages:
  make:
    cmd: python stage.py
    params: [width]
    outs: [runs/made]
  use:
    cmd: cp runs/made/sub/a.txt used.txt
    deps: [runs/made]
    outs: [used.txt]
"""
STAGE = """
import json, os
from pathlib import Path
from expcore.dvc import internals as dvc

Path("runs/made/sub").mkdir(parents=True)
Path("runs/made/sub/a.txt").write_text(Path("params.yaml").read_text())
holders = dvc.rwlock_holders(Path(dvc.RWLOCKS[0]))
seen = {
    "stage": os.environ[dvc.STAGE],
    "experiment": os.environ.get(dvc.EXPERIMENT),
    "in a copy": dvc.dvc_root(Path.cwd()) != dvc.main_root(Path.cwd()),
    "main": str(dvc.main_root(Path.cwd())),
    "dvc holds the lock": holders == {dvc.stage_ancestors()[-1].pid} and dvc.is_dvc(min(holders)),
}
Path(os.environ["SEEN"]).write_text(json.dumps(seen))
"""


@pytest.fixture
def space(tmp_path):
    space = Workspace(tmp_path / "project")
    space.env["SEEN"] = str(tmp_path / "seen.json")
    files = {
        "dvc.yaml": PIPELINE,
        "stage.py": STAGE,
        "params.yaml": "width: 1\n",
        ".gitignore": "/runs\n/used.txt\n",
    }
    for name, text in files.items():
        space.write(name, text)
    space.git("init", "-q")
    space.dvc("init", "-q")
    space.dvc("repro")
    space.commit()
    return space


def seen(space):
    return json.loads(Path(space.env["SEEN"]).read_text())


def test_the_lock_the_cache_and_the_status(space):
    lock = dvc.read_lock(space.root)
    assert dvc.locked_output(lock, "use") == (hashlib.md5(b"width: 1\n").hexdigest(), 9)
    assert dvc.locked_output(lock, "absent") == dvc.locked_output(b"{", "use") == (None, None)
    cached = {
        f"runs/{name}": path for name, path in dvc.files_in_cache(space.root, lock, Path("runs")).items()
    }
    assert {name: path.read_text() for name, path in cached.items()} == {"runs/made/sub/a.txt": "width: 1\n"}
    assert dvc.rwlock_holders(space / dvc.RWLOCKS[0]) == set()

    space.write("params.yaml", "width: 2\n")
    space.write("dvc.yaml", PIPELINE.replace("cp ", "cp -f "))
    space.write("used.txt", "edited")
    assert sorted(dvc.parse_status(space.dvc("status", "--json").output), key=str) == [
        ("make", "deps", "params.yaml", {"width": "modified"}),
        ("use", "command", "", "modified"),
        ("use", "outs", "used.txt", "modified"),
    ]
    assert dvc.broken_links(lock, ["make", "use"]) == []
    assert dvc.locked_dependencies(lock) == ["runs/made"]
    space.dvc("repro", "make")
    assert dvc.broken_links(dvc.read_lock(space.root), ["make", "use"]) == [("use", "runs/made")]
    assert dvc.broken_links(dvc.read_lock(space.root), ["make"]) == []


def test_what_a_stage_sees_and_where_experiments_are_kept(space):
    plain = {"stage": "make", "experiment": None, "in a copy": False, "main": str(space.root)}
    assert seen(space) == plain | {"dvc holds the lock": True}
    head = space.git("rev-parse", "HEAD")
    space.dvc("exp", "run", "--temp", "-n", "wide", "-S", "width=2")
    assert seen(space) == plain | {"experiment": "wide", "in a copy": True, "dvc holds the lock": True}
    [(name, commit, baseline)] = dvc.experiment_refs(space.root)
    assert (name, baseline, space.git("show", f"{commit}:params.yaml")) == ("wide", head, "width: 2")

    space.write("stage.py", f"import os\nos.system('git rev-parse {dvc.EXPERIMENT_BASE} > $SEEN')\nexit(1)")
    space.dvc("exp", "run", "-f", code=255)
    assert Path(space.env["SEEN"]).read_text().strip() == head


def test_another_repository_can_borrow_the_remotes_and_a_cache(space, tmp_path):
    space.dvc("remote", "add", "--local", "--default", "store", "../remote")
    settings = dvc.read_settings(space.root)
    assert settings["cache"]["dir"] == str(space / ".dvc/cache")
    assert dvc.read_settings(tmp_path) is None
    space.dvc("push")
    space.git("clone", "-q", ".", tmp_path / "a/clone")
    clone = Workspace(tmp_path / "a/clone")
    dvc.copy_settings(clone.root, settings, tmp_path / "caché")
    clone.dvc("pull")
    assert (clone / "used.txt").read_text() == "width: 1\n"
    assert list((tmp_path / "caché").rglob("*.dir"))
