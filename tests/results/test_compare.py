import json

import pytest
from scipy import stats

from expcore.errors import UserError
from tests.results.fakes import (
    CONFIG,
    commit,
    new_repository,
    run_command,
    save_experiment,
    summarize,
    write_results,
    write_seed,
)

pytestmark = pytest.mark.dvc

BASE, GAIN, NOISE = [0.80, 0.82, 0.84], [0.90, 0.921, 0.939], [0.83, 0.81, 0.85]


def with_rate(lr):
    return {**CONFIG, "optimizer": {"params": {"lr": lr}}}


@pytest.fixture
def root(tmp_path):
    root = new_repository(tmp_path)
    write_results(root, BASE)
    commit(root)
    return root


def add(root, name, accuracies, **options):
    write_results(root, accuracies, **options)
    save_experiment(root, name)


def compared(root, *args):
    return json.loads(run_command(root, "compare", "--json", *args).stdout)


def row(answer, name, metric="val/accuracy"):
    return next(each for each in answer["comparisons"] if (each["name"], each["metric"]) == (name, metric))


def test_verdicts_follow_the_goals_after_holms_correction(root):
    add(root, "gain", GAIN, config=with_rate(0.1))
    add(root, "noise", NOISE)
    answer = compared(root, "HEAD", "gain", "noise")
    gain, expected = row(answer, "gain"), stats.ttest_rel(GAIN, BASE)
    assert gain["difference"] == pytest.approx(0.1)
    assert gain["ci95"] == pytest.approx(list(expected.confidence_interval()))
    assert [gain["p"], gain["p_adjusted"]] == pytest.approx([expected.pvalue, 2 * expected.pvalue])
    verdicts = [
        row(answer, "gain", each)["verdict"] for each in ("val/accuracy", "val/loss", "test/accuracy")
    ]
    assert verdicts == ["better", "better", "worse"]
    assert row(answer, "noise")["verdict"] == "inconclusive"
    assert row(answer, "noise")["seeds_needed"] > 3
    assert answer["params"] == {"gain": {"optimizer.params.lr": [0.01, 0.1]}, "noise": {}}
    assert answer["warnings"] == []
    assert "inconclusive (needs about" in run_command(root, "compare", "HEAD", "noise").stdout


def test_seeds_pair_by_number_and_other_seeds_get_welchs_test(root):
    write_results(root, GAIN)
    summarize(root, [2, 0, 1])
    assert row(compared(root, "HEAD"), "workspace")["p"] == pytest.approx(stats.ttest_rel(GAIN, BASE).pvalue)
    write_results(root, GAIN, first_seed=1)
    expected = stats.ttest_ind(GAIN, BASE, equal_var=False).pvalue
    assert row(compared(root, "HEAD"), "workspace")["p"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("accuracies", "words"),
    [
        ([0.9], "One seed cannot"),
        (BASE, "Every seed ties"),
        ([0.9, 0.92, 0.94], "Every seed differs by +0.1000"),
        ([0.9, None, 0.9401], "no finite value for seed 1"),
        ([None, None, None], "no finite value for seeds 0, 1, 2"),
    ],
)
def test_what_cannot_be_judged_is_said_in_words(root, accuracies, words):
    write_results(root, accuracies)
    assert row(compared(root, "HEAD", "workspace"), "workspace")["verdict"] == "inconclusive"
    text = run_command(root, "compare", "HEAD", "workspace").stdout
    assert words in text
    assert "no difference" not in text.lower()


def test_a_missing_metric_and_an_unknown_direction(root):
    for name, values in [("old", BASE), ("new", GAIN)]:
        for seed, value in enumerate(values):
            write_seed(root, seed, {"val": {"odd": value, name: 1}})
        summarize(root, [0, 1, 2])
        save_experiment(root, name)
    answer = compared(root, "old", "new")
    assert row(answer, "new", "val/old")["note"] == "new does not report this metric."
    odd = row(answer, "new", "val/odd")
    assert odd["verdict"] == "inconclusive"
    assert "higher by more than chance explains" in odd["note"]
    assert "not in Task.goals" in odd["note"]


def test_without_digests_of_the_examples_other_data_gets_no_verdict(root):
    add(root, "data", GAIN, data="d2")
    add(root, "split", GAIN, config={**CONFIG, "data": {"path": "data.csv", "params": {"val": 0.2}}})
    answer = compared(root, "HEAD", "data", "split")
    assert not any(each["comparable"] for each in answer["comparisons"])
    assert "the content of data.path" in row(answer, "data")["note"]
    assert "data.params.val" in row(answer, "split")["note"]


def test_the_footnote_counts_only_the_candidates_that_were_tested(root):
    add(root, "gain", GAIN)
    add(root, "noise", NOISE)
    add(root, "single", [0.9])
    assert "Holm" not in run_command(root, "compare", "HEAD", "gain", "single").stdout
    text = run_command(root, "compare", "HEAD", "gain", "noise", "single").stdout
    assert text.count("Holm's correction over 2 candidates") == 2
    assert "it covers the seeds alone" in text


def test_an_older_evaluation_gets_a_verdict_only_with_anyway(root):
    write_results(root, GAIN)
    for path in root.glob("runs/eval/*/evaluation.json"):
        path.unlink()
    summarize(root, [0, 1, 2])
    assert "Score it again" in row(compared(root, "HEAD"), "workspace")["note"]
    assert row(compared(root, "HEAD", "--anyway"), "workspace")["verdict"] == "better"


def test_ranks_the_experiments_of_head_by_validation(root):
    add(root, "earlier", [0.99, 0.98, 0.97])
    add(root, "noise", NOISE)
    (root / "notes").write_text("")
    commit(root)
    add(root, "noise", NOISE)
    add(root, "failed", [1.0, None, 1.0])
    add(root, "gain", GAIN, config=with_rate("<b>|"))
    (root / "results/seeds.csv").unlink()
    save_experiment(root, "empty")

    def order(*args):
        return [each["name"].split()[0] for each in compared(root, *args)["ranking"]]

    assert order() == ["gain", "noise", "HEAD", "failed"]
    assert order("--metric", "test/accuracy") == ["HEAD", "noise", "gain", "failed"]
    assert order("--all") == ["earlier", "gain", "noise", "noise", "HEAD", "failed"]
    markdown = run_command(root, "compare", "--md").stdout
    assert "empty has no results/seeds.csv" in markdown
    assert r"optimizer.params.lr=&lt;b&gt;\| |" in markdown
    assert row(compared(root, "earlier", "noise"), "noise")["verdict"] == "worse"

    (root / "notes").unlink()
    commit(root)
    with pytest.raises(UserError, match="several commits"):
        compared(root, "HEAD", "noise")
    with pytest.raises(UserError, match="Add --all"):
        compared(root)


def test_never_ranks_by_test_metrics_unasked(tmp_path):
    root = new_repository(tmp_path)
    commit(root)
    write_seed(root, 0, {"test": {"accuracy": 0.5}})
    summarize(root, [0])
    save_experiment(root, "only")
    with pytest.raises(UserError, match="no validation metrics"):
        compared(root)
    assert compared(root, "--metric", "test/accuracy")["base"] == "only"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["HEAD", "gian"], "Did you mean 'gain'"),
        (["HEAD", "gain", "--metric", "val/acuracy"], "Did you mean 'val/accuracy'"),
        (["HEAD", "--all"], "takes no names"),
        (["--md"], "not both"),
        (["--", "HEAD", "--output=x"], "No commit or DVC experiment"),
    ],
)
def test_mistakes(root, args, message):
    add(root, "gain", GAIN)
    with pytest.raises(UserError, match=message):
        compared(root, *args)
