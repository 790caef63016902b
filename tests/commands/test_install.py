"""Installs expcore as a user does. Only its dependencies are borrowed from the environment that tests."""

import os
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

import expcore
from expcore.commands.init import SHIPPED, WORKFLOW, template_files
from expcore.config.yaml12 import read_yaml
from expcore.plan.packages import PIN, Release, read_pin
from tests.harness import QUICK, REPOSITORY, Workspace

pytestmark = pytest.mark.dvc

OFFLINE = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_IGNORE_INSTALLED": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one the other way round
    "PIP_NO_CACHE_DIR": "1",
    "PIP_NO_DEPS": "1",
    "PIP_NO_INDEX": "1",
}


def empty_folder(root, environment):
    """A folder whose commands run in a new virtual environment, which lacks expcore."""
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": str(environment), "platbase": str(environment)})
    # A path in a .pth file does not bring that folder's own .pth files, so not the editable install.
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    root.mkdir(parents=True, exist_ok=True)
    space = Workspace(root)
    space.env |= OFFLINE | {"PATH": os.pathsep.join([paths["scripts"], space.env["PATH"]])}
    space.env.pop("PYTHONPATH", None)
    space.library = Path(paths["purelib"], "expcore")
    return space


def written(space):
    return {name: (space / name).read_bytes() for name in template_files(read_pin(space.root))}


def test_a_wheel_starts_a_project_that_runs_and_whose_workflow_installs_it(tmp_path):
    space = empty_folder(tmp_path / "mon projet é", tmp_path / "venv")
    space.run("python", "-m", "pip", "wheel", "--wheel-dir", tmp_path / "dist é", REPOSITORY)
    (wheel,) = (tmp_path / "dist é").iterdir()
    space.run("python", "-m", "pip", "install", wheel)

    assert "names a path on this machine" in space.expcore("init").output
    pinned = read_pin(space.root)
    assert pinned.url.startswith(f"{wheel.as_uri()}#sha256=")
    assert written(space) == template_files(pinned)
    space.commit()
    assert set(space.git("ls-files").splitlines()) == set(template_files(pinned))

    space.set(QUICK | {"train.epochs": 1})
    assert "WARNING" not in space.dvc("repro").output
    assert space.json("results/metrics.json")["test"]["accuracy"]["mean"] > 0.2
    assert space.dvc("status", "--json").stdout.strip() == "{}"
    assert PIN in space.json("runs/plan.json")["inputs"]

    runner = empty_folder(space.root, tmp_path / "runner")
    steps = read_yaml(space / WORKFLOW)["jobs"]["verify"]["steps"]
    runner.run("bash", "-ec", next(step["run"] for step in steps if step.get("name") == "Install"))
    assert (runner.library / "commands/template/dvc.yaml").is_file()


def test_a_git_url_starts_a_project_in_a_subfolder_that_outlives_an_upgrade(tmp_path):
    source = Workspace(tmp_path / "source")
    for name in ("expcore", "pyproject.toml", "README.md", "LICENSE", *SHIPPED):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, source / name)
    source.git("init", "-q")
    old, url = source.commit(), f"git+{source.root.as_uri()}"
    space = empty_folder(tmp_path / "thèse", tmp_path / "venv")
    space.git("init", "-q")
    space.run("python", "-m", "pip", "install", url)

    assert "working-directory to essais/numéro 1" in space.expcore("init", "essais/numéro 1").output
    space.root /= "essais/numéro 1"
    assert not (space / ".git").exists()
    assert read_pin(space.root) == Release(expcore.__version__, f"{url}@{old}")
    assert written(space) == template_files(read_pin(space.root))
    space.set(QUICK | {"train.epochs": 1})
    space.dvc("repro", "prepare-run")

    # The worst upgrade: DVC sees no change, and the recorded plan is no longer one that expcore makes.
    for name, before, after in [
        ("expcore/__init__.py", f'"{expcore.__version__}"', '"99.0"'),
        ("expcore/runs/metadata.py", 'FILE = "plan.json"', 'FILE = "plan.json"; format: int = 2'),
    ]:
        source.write(name, (source / name).read_text().replace(before, after))
    new = source.commit()
    space.run("python", "-m", "pip", "install", "--upgrade", url, env={"PIP_IGNORE_INSTALLED": "0"})
    assert "Run `dvc repro` again" in space.dvc("repro", code=255).output
    assert "expcore init --pin" in space.dvc("repro").output
    assert (space / "results/metrics.json").is_file()

    space.expcore("init", "--pin")
    assert read_pin(space.root) == Release("99.0", f"{url}@{new}")
    assert PIN in space.dvc("status").output
