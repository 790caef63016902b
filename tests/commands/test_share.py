"""`expcore push` and `expcore pull`, with the real DVC and remotes in local folders."""

import pytest

from expcore import Experiment
from expcore.commands.share import pull, push
from expcore.errors import UserError
from tests.harness import Workspace

pytestmark = pytest.mark.dvc


def test_a_sweeps_winner_is_shared_through_a_remote_that_was_added_after_it(tiny, tmp_path, monkeypatch):
    for name, value in tiny.env.items():
        monkeypatch.setenv(name, value)
    tiny.write("lr.yaml", "trials: 1\nspace: {optimizer.params.lr: [0.05]}\n")
    assert "`expcore push lr-0`" in tiny.expcore("sweep", "lr.yaml").stdout
    with pytest.raises(UserError, match="dvc remote add -d"):
        push(tiny.root, ["lr-0"], "origin")

    tiny.dvc("remote", "add", "-d", "storage", "../storage")
    tiny.commit()
    tiny.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    tiny.git("remote", "add", "origin", tmp_path / "origin")
    tiny.git("clone", "-q", tmp_path / "origin", tmp_path / "clone")
    clone = Workspace(tmp_path / "clone")
    with pytest.raises(UserError, match="HEAD is no DVC experiment"):
        push(tiny.root, ["HEAD"], "origin")

    tiny.dvc("exp", "push", "origin", "lr-0")
    assert not list(tmp_path.glob("storage/files/md5/*/*")), "DVC no longer needs these commands."
    with pytest.raises(UserError, match=r"lacks the weights of lr-0:0\. Run `expcore push lr-0`"):
        pull(clone.root, ["lr-0"], "origin")
    with pytest.raises(UserError, match="nothing was pushed"):
        push(clone.root, ["lr-0"], "origin")

    tiny.expcore("push", "lr-0")
    clone.expcore("pull", "lr-0")
    with clone.entered():
        assert Experiment("lr-0:0").load().run.config.optimizer.params.lr == 0.05

    ref = clone.git("for-each-ref", "--format=%(refname)", "refs/exps/*/*/lr-0")
    clone.git("update-ref", ref, "HEAD")
    with pytest.raises(UserError, match="origin has another experiment named lr-0"):
        pull(clone.root, ["lr-0"], "origin")
