import os

import pytest

from expcore.dvc.checkout import check_out
from tests.results.fakes import commit, git, new_repository

pytestmark = pytest.mark.dvc


def test_submodules_and_the_python_path_are_the_revisions_own(tmp_path, tmp_path_factory, monkeypatch):
    root = new_repository(tmp_path)
    library = root / "library"
    library.mkdir()
    git(library, "init", "-q")
    (library / "code.py").write_text("old")
    commit(library)
    revision = commit(root)
    (library / "code.py").write_text("new")
    commit(library)
    (root / "untracked.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(library), str(tmp_path)]))
    project, environment = check_out(root, revision, tmp_path_factory.mktemp("scratch"))
    assert (project / "library/code.py").read_text() == "old"
    assert not (project / "untracked.py").exists()
    assert environment["PYTHONPATH"].split(os.pathsep) == [str(project / "library"), str(tmp_path)]
