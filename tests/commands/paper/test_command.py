"""`expcore paper` and verify's check of it, on real runs."""

import hashlib
import shutil

import pytest

from expcore import UserError
from expcore.commands.verify.papers import committed_papers
from tests import zoo
from tests.harness import Workspace
from tests.results.fakes import run_command
from tests.tex import document, needs_tex, typeset

PAPER = r"""\input{expcore}
\result{base}{val/loss} \param{slow}{optimizer.params.lr}
\claim{base}{better}{slow}{val/loss}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    variants = {"slow": {"optimizer": {"params": {"lr": 1e-06}}}}
    space = Workspace.create(
        tmp_path_factory.mktemp("paper") / "project", zoo.PROJECT | {"seeds": [0, 1, 2], "variants": variants}
    )
    space.stages()
    space.write("paper/main.tex", PAPER)
    return space


@pytest.fixture
def space(trained, tmp_path):
    return trained.copy(tmp_path / "my projet é")


def paper(space, *args):
    return run_command(space.root, "paper", "paper/main.tex", *args)


def written(space):
    return [(space / "paper" / name).read_bytes() for name in ("expcore.tex", "expcore-record.json")]


def edit(space, name, old, new):
    assert old in (space / name).read_text()
    space.write(name, (space / name).read_text().replace(old, new))


def test_the_record_names_the_runs_their_commit_and_their_weights(space):
    assert "2 values and 1 claim. Every claim holds." in paper(space).stdout
    record = space.json("paper/expcore-record.json")
    assert record["values"][r"\result{base}{val/loss}"]["runs"] == ["0", "1", "2"]
    assert record["runs"]["slow-1"] == {
        "weights": hashlib.sha256(
            (space / "runs/variants/slow/train/1/model.safetensors").read_bytes()
        ).hexdigest(),
        "commit": space.git("rev-parse", "HEAD"),
        "uncommitted_edits": False,
    }


def test_a_later_commit_without_the_runs_gives_the_same_bytes(space):
    paper(space)
    before = written(space)
    space.commit()
    shutil.rmtree(space / "runs")
    assert paper(space).exit_code == 0
    assert written(space) == before


def test_a_failed_claim_exits_with_1_and_replaces_the_good_file(space):
    paper(space)
    edit(space, "paper/main.tex", "better", "worse")
    done = paper(space)
    assert done.exit_code == 1
    assert (
        r"paper/main.tex:3: \claim{base}{worse}{slow}{val/loss} fails. It is better: base has" in done.stderr
    )
    assert rb"\expcoreError{paper/main.tex:3" in written(space)[0]


def test_every_mistake_is_reported_at_once(space):
    space.append("paper/main.tex", "\\result{slwo}{val/loss}\n\\result{slow}{val/los}")
    with pytest.raises(UserError, match=r"tex:4: .*mean 'slow'\?\n.*tex:5: .*mean 'val/loss'"):
        paper(space)


def test_stale_results_are_refused_or_marked(space):
    paper(space)
    before = written(space)
    space.set({"variants.slow.optimizer.params.lr": 0.5})
    with pytest.raises(UserError, match=r"workspace:slow are stale .* --anyway"):
        paper(space)
    assert written(space) == before
    assert "--anyway has marked 2 of them" in paper(space, "--anyway").stdout
    assert "It is a draft" in committed_papers(space.root)[0].check.problems[0]


@needs_tex
def test_latex_stops_once_the_results_have_changed_and_builds_without_them(space):
    space.write("paper/main.tex", document(r"\input{expcore}", r"\result{slow}{val/loss}"))
    paper(space)
    text = typeset(space / "paper")
    shutil.copy(space / "results/seeds.csv", space / "results/variants/slow")
    typeset(space / "paper", error="These values are older than ./../results/variants/slow/seeds.csv")
    shutil.rmtree(space / "results")
    assert typeset(space / "paper") == text


def test_a_stale_variant_that_the_paper_does_not_use_is_no_obstacle(space):
    space.set({"variants.slow.optimizer.params.lr": 0.5, "variants.new": {}})
    space.write("paper/main.tex", r"\input{expcore} \result{base}{val/loss}")
    assert paper(space).exit_code == 0


def test_a_supplement_shares_the_file(space):
    space.write("paper/more.tex", r"\input{expcore} \result{slow}{val/loss}")
    assert "3 values and 1 claim" in paper(space, "paper/more").stdout


def test_a_file_of_the_users_is_not_overwritten(space):
    space.write("paper/expcore.tex", "Mine")
    with pytest.raises(UserError, match="was not written by expcore"):
        paper(space)
    with pytest.raises(UserError, match=r"Did you mean 'paper/main\.tex'"):
        run_command(space.root, "paper", "paper/mian.tex")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("paper/expcore.tex", "{-6}", "{-5}", "is 1e-06 by the results, but not in expcore.tex"),
        ("paper/expcore-record.json", '"1e-06"', '"1e-05"', "but not in expcore-record.json"),
        ("paper/expcore-record.json", '"weights": "', '"weights": "0', "names other weights"),
        ("paper/expcore-record.json", '"files"', "", "is damaged"),
        ("paper/main.tex", r"\result{base}", r"\result{slow}", "is newer than expcore.tex"),
        ("paper/main.tex", "better", "worse", "fails. It is better"),
    ],
)
def test_verify_finds_an_edit(space, name, old, new, message):
    paper(space)
    assert not committed_papers(space.root)[0].check.problems
    edit(space, name, old, new)
    assert message in committed_papers(space.root)[0].check.problems[0]


def test_verify_needs_the_record_except_beside_a_copy(space):
    paper(space)
    space.write("arxiv/expcore.tex", (space / "paper/expcore.tex").read_text())
    assert [bool(own.check.problems) for own in committed_papers(space.root)] == [False, False]
    (space / "paper/expcore-record.json").unlink()
    assert "expcore-record.json is not committed" in committed_papers(space.root)[1].check.problems[0]


def test_verify_needs_each_file_that_asked_for_a_value(space):
    space.append("paper/main.tex", r"\input{part}")
    space.write("paper/part.tex", r"\result{slow}{val/loss}")
    paper(space)
    (space / "paper/part.tex").unlink()
    assert "paper/part.tex, which is not committed" in committed_papers(space.root)[0].check.problems[0]


def test_a_quick_verify_fails_on_an_edited_number(space):
    paper(space)
    edit(space, "paper/expcore.tex", "{-6}", "{-5}")
    space.commit()
    done = space.expcore("verify", "--quick", "--steps", "1", code=1)
    assert "The paper in paper/: differs" in done.stdout
    assert "FAILED" not in done.stdout


def test_verify_tests_the_claims_on_a_whole_rerun(space):
    paper(space)
    (committed,) = committed_papers(space.root)
    shutil.copy(space / "results/seeds.csv", space / "results/variants/slow")
    assert not committed.against_rerun(space.root, is_whole=False).problems
    (problem,) = committed.against_rerun(space.root, is_whole=True).problems
    assert problem.startswith(r"In the rerun, paper/main.tex:3: \claim")
