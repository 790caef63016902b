"""Tables, summaries and frames of studies with presets."""

from dataclasses import replace

import pytest

from expcore import Experiment, UserError
from expcore.commands.ui.rows import Row, table_json
from expcore.config.axes import Position
from expcore.config.targets import default_arguments
from expcore.results.revisions import Result, Revision
from expcore.results.settings import differing_values
from expcore.results.study import study_blocks
from expcore.results.summary import NO_RECORD, SeedRecord, Summary
from expcore.results.table import make_grid
from expcore.util.text import as_text
from tests.results.fakes import run_command

METRIC = "test/accuracy"


def result(name, dataset, method, values, own=(), metric=METRIC, params=None, defaults=None):
    seeds = tuple(range(len(values)))
    record = replace(
        NO_RECORD,
        goals={"accuracy": "max", "error": "min"},
        params={
            "data.path": f"{dataset}.csv",
            "model.target": method,
            **dict.fromkeys(own, 1),
            **(params or {}),
        },
        data=dataset,
        examples={"test": {"all": dataset}},
        runs=[SeedRecord(seed, name, 1, 1, {}, (), (), blocks={}) for seed in seeds],
        defaults=defaults or {},
        position=Position({"dataset": dataset, "method": method}, list(own)),
    )
    summary = Summary(seeds, {metric: dict(enumerate(values))}, record, name)
    return Result(Revision("workspace").select(name), summary)


GRID = [
    result("base", "digits", "mlp", [0.97, 0.98, 0.975]),
    result("linear", "digits", "linear", [0.95, 0.99, 0.96]),
    result("spirals-linear", "spirals", "linear", [0.60, 0.62, 0.61]),
    result("spirals-mlp", "spirals", "mlp", [0.80, 0.81, 0.83]),
]
OUTSIDE = [
    result("pretrain", "spirals", "mlp", [0.3], ["task.target"], "test/error"),
    result("longer", "digits", "mlp", [0.99, 0.991, 0.993], ["train.epochs"]),
    result("other", "digits", None, [0.5, 0.6, 0.7], ["model.target"]),
]


def grid(results, rows, columns="", named=False):
    return make_grid(results, rows.split(), columns.split(), None, [], named=named)


def marks(table):
    return [[cell and cell.mark for cell in cells] for cells in table.rows.values()]


@pytest.mark.parametrize(
    ("rows", "columns", "expected", "within"),
    [
        ("method", "dataset", [["best", "best"], ["tied", None]], "column"),
        ("model.target", "data.path", [["best", "best"], ["tied", None]], "column"),
        ("dataset", "method", [["best", "tied"], ["best", None]], "row"),
        ("dataset method", "", [["best"], ["tied"], [None], ["best"]], "dataset"),
    ],
)
def test_the_best_is_marked_on_each_dataset(rows, columns, expected, within):
    table = grid(GRID, rows, columns)
    assert (marks(table), table.warnings) == (expected, [])
    assert f"The best of each {within} is tested" in table.caption


def test_configurations_outside_the_grid_are_left_out_by_name():
    table = grid([*GRID, *OUTSIDE], "method", "dataset")
    assert table.rows == grid(GRID, "method", "dataset").rows
    assert "Outside the grid, and left out: pretrain, longer, other." in table.caption
    assert len(grid([*GRID, *OUTSIDE], "name", "dataset").rows) == 7


def test_a_named_result_is_never_left_out():
    with pytest.raises(UserError, match=r"base and longer fall into one cell .* differ in train\.epochs"):
        grid([*GRID, OUTSIDE[1]], "method", "dataset", named=True)


def test_a_cell_with_changes_of_its_own_says_so():
    assert "longer also changes train.epochs." in grid([*GRID[1:], OUTSIDE[1]], "method", "dataset").caption


def test_a_variant_that_only_names_the_presets_of_the_base_shares_its_cell():
    twin = result("twin", "digits", "mlp", [0.97, 0.98, 0.975])
    assert grid([*GRID, twin], "method", "dataset") == grid(GRID, "method", "dataset")


def test_a_missing_axis_is_named():
    with pytest.raises(UserError, match=r"They differ in method\. Add that"):
        grid(GRID, "dataset")


def test_the_summary_compares_with_the_like_of_the_base_on_each_dataset():
    base, *variants = (own.summary for own in [*GRID, OUTSIDE[0]])
    blocks = study_blocks(base, variants)
    assert [(*row[:3], row[-1].split()[0]) for row in blocks[1].rows] == [
        ("digits", "base", "3", "reference"),
        ("digits", "linear", "3", "inconclusive"),
        ("spirals", "spirals-mlp", "3", "reference"),
        ("spirals", "spirals-linear", "3", "worse"),
    ]
    assert [row[:3] for row in blocks[3].rows] == [["spirals", "pretrain", "1"]]
    assert not any(
        words in as_text(blocks) for words in ("comparable", "differs", "does not report", "One seed")
    )


def test_an_older_result_takes_a_default_only_from_the_same_target():
    key = "model.params.width"
    wide = result("wide", "digits", "mlp", [1], params={key: 9}, defaults={key: 4})
    assert differing_values([*GRID[:2], wide])[key] == [4, None, 9]
    older = result("wide", "digits", "mlp", [1], params={key: 9})
    assert differing_values([GRID[0], older])[key] == ["default", 9]


def test_the_live_page_shows_axes_and_defaults():
    key = "model.params.width"
    plain = result("plain", "digits", "mlp", [1], defaults={key: 4})
    wide = result("wide", "digits", "wide", [1], params={key: 9, "model.target": "mlp"})
    rows = table_json([Row.of(plain, None), Row.of(wide, None)])["rows"]
    assert [row["params"] for row in rows] == [{"method": "mlp", key: 4}, {"method": "wide", key: 9}]


def test_an_argument_named_target_is_not_imported():
    sections = {"model": {"target": "torch.nn.Dropout", "params": {"target": "torch.nn.ReLU"}}}
    assert default_arguments(sections, ["inplace"]) == {"model.params.p": 0.5}


def test_a_study_records_its_axes_and_defaults_and_a_renamed_preset_only_summarizes(tiny):
    decay = "optimizer.params.weight_decay"
    presets = {"plain": {}, "decayed": {"optimizer": {"params": {"weight_decay": 0.5}}}}
    tiny.set({"seeds": [0], "optimizer": {"target": "torch.optim.AdamW"}, "presets": {"method": presets}})
    tiny.set({"variants": {"a": {"use": {"method": "decayed"}}}})
    tiny.stages()
    tiny.commit()
    assert f"{decay}  0.01" in run_command(tiny.root, "compare", "HEAD", "HEAD:a").stdout
    assert "\n0.01 " in run_command(tiny.root, "table", "--rows", decay).stdout

    plans = {path: path.read_bytes() for path in tiny.root.glob("runs/plans/**/*.json")}
    tiny.set({"presets.method": {"stock": {}, "decayed": presets["decayed"]}})
    with tiny.entered(), pytest.raises(UserError, match=r'presets\.method: "plain" -> "stock"'):
        Experiment("workspace:a", current=True).study()
    tiny.stages()
    assert [path.name for path in plans if path.read_bytes() != plans[path]] == ["axes.json"]
    with tiny.entered():
        old, new = Experiment("HEAD", current=True), Experiment(current=True).study()
        assert (old.variants, list(old.study()["method"])) == (["a"], ["plain", "decayed"])
    assert new.iloc[:, :4].to_dict("list") == {
        "variant": ["base", "a"],
        "seed": [0, 0],
        "method": ["stock", "decayed"],
        decay: [0.01, 0.5],
    }
    assert new["test/loss"][0] == tiny.json("results/metrics.json")["test"]["loss"]["mean"]
