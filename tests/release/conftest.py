import tarfile
from pathlib import Path

import pytest

from tests.harness import REPOSITORY, Workspace
from tests.release.checkout import COMMIT

FIRST = "a42d224"


def unpacked(commit, tmp_path_factory):
    folder = tmp_path_factory.mktemp(commit, numbered=True)
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session", params=[FIRST, COMMIT])
def stored(request, tmp_path_factory):
    """The folder of one release's unpacked fixtures, which tests only read."""
    return unpacked(request.param, tmp_path_factory)


@pytest.fixture(scope="session")
def latest(tmp_path_factory):
    return unpacked(COMMIT, tmp_path_factory)


def committed_copy(source, tmp_path):
    """A project of the first release gets the changelog's steps. A later one gets no edit."""
    space = Workspace(source).copy(tmp_path / source.name)
    space.git("init", "-q")
    space.commit()
    if source.parent.name.startswith(FIRST):
        pipeline = (REPOSITORY / "dvc.yaml").read_text()
        space.write("dvc.yaml", pipeline.replace("      - expcore\n", "      - requirements-expcore.txt\n"))
        space.set({"train.track_code": "folder", "train.ema.warmup": False})
    return space


@pytest.fixture
def study(latest, tmp_path):
    """A project with a variant, an export and a sweep."""
    return committed_copy(latest / "study", tmp_path)


@pytest.fixture
def finished(stored, tmp_path):
    """A project that the release ran to its end, with seeds 0 and 1."""
    return committed_copy(stored / "finished", tmp_path)


@pytest.fixture
def killed(stored, tmp_path):
    """The same project, killed while seed 0 trained. Its newest checkpoint is that of step 14 of 18."""
    return committed_copy(stored / "killed", tmp_path)


@pytest.fixture
def script(stored, tmp_path):
    """A script with two runs of 15 steps: finished/, and stopped/ at step 7."""
    return Workspace(stored / "script").copy(tmp_path / "script")
