import csv
import json
import subprocess

import pytest

from expcore import UserError
from tests.results.fakes import CONFIG, commit, new_repository, run_command, save_experiment, write_results
from tests.tex import HAS_TEX, document, needs_tex, typeset

GRID = {"--rows": "data.path", "--columns": "model.target", "--metric": "val/accuracy"}
ODD = r'=50%_{a}&b^~\#$<[x]>--"|*'
CELLS = {
    "a": ("one.csv", "Linear", [0.70, 0.712, 0.721]),
    "b": ("one.csv", "Deep", [0.9012, 0.9034, 0.9101]),
    "c": ("one.csv", ODD, [0.85, 0.95, 0.88]),
    "d": ("two.csv", "Linear", [0.61, 0.62, 0.63]),
    "e": ("two.csv", "Deep", [0.41, None, 0.43]),
}


def add(root, name, path, model, values, **more):
    config = {**CONFIG, "data": {"path": path}, "model": {"target": model}, **more}
    write_results(root, values, config=config, data=path)
    save_experiment(root, name)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = new_repository(tmp_path_factory.mktemp("table"))
    commit(root)
    for name, cell in CELLS.items():
        add(root, name, *cell)
    add(root, "twin", *CELLS["a"], optimizer={"params": {"lr": 0.5}})
    return root


def table(root, *args):
    usual = [f"{option}={value}" for option, value in GRID.items() if option not in args]
    return run_command(root, "table", *CELLS, *usual, *args).stdout


def test_cells_are_rounded_to_their_spread_and_judged_within_their_row(root):
    assert list(csv.reader(table(root, "--format", "csv").splitlines())) == [
        ["data.path", "Linear", "Deep", f"'{ODD}"],
        ["one.csv", "0.711 ± 0.011", "0.9049 ± 0.0046 *", "0.893 ± 0.051 †"],
        ["two.csv", "0.620 ± 0.010", "n/a", ""],
    ]
    assert "| one.csv | 0.711 ± 0.011 | **0.9049 ± 0.0046** | 0.893 ± 0.051 † |" in table(
        root, "--format", "md"
    )
    assert "0.0951 ± 0.0046 *" in table(root, "--metric", "val/loss")


def test_latex_is_escaped(root, tmp_path):
    table(root, "--label", "one.csv=[First]", "-o", str(tmp_path / "paper/table.tex"))
    text = (tmp_path / "paper/table.tex").read_text()
    assert (
        r"{[}First{]} & 0.711 $\pm$ 0.011 & \textbf{0.9049 $\pm$ 0.0046} & 0.893 $\pm$ 0.051$^\dagger$ \\"
        in text
    )
    assert r"=50\%\_\{a\}\&b\textasciicircum{}\textasciitilde{}\textbackslash{}\#\$\textless{}" in text
    if HAS_TEX:
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=tmp_path / "paper", check=True, input=b"")


def test_both_sides_of_a_label_may_contain_an_equals_sign(root):
    labels = ["--label", "Deep=β=0.9", "--label", f"{ODD}=a=b"]
    assert table(root, "--format", "csv", *labels).startswith("data.path,Linear,β=0.9,a=b\n")


@needs_tex
def test_every_greek_letter_compiles(root, tmp_path):
    greek = "".join(chr(code) for code in range(0x386, 0x3CF) if chr(code).isalpha())
    table(root, "--label", f"Deep={greek}ϑϒϕϵ", "--label", "Linear=é λ≤ℓ₂", "-o", str(tmp_path / "table.tex"))
    (tmp_path / "main.tex").write_text(document(r"\usepackage{booktabs}", r"\tiny\input{table}"))
    assert "αβγδ" in typeset(tmp_path)


def test_without_keys_each_name_has_a_row_and_each_metric_a_column(root):
    lines = run_command(root, "table", "a", "d").stdout.splitlines()
    assert lines[0].split() == ["name", "val/loss", "val/accuracy", "test/accuracy"]
    assert [line[0] for line in lines[1:3]] == ["a", "d"]


def test_each_metric_that_is_named_gets_a_column(root):
    options = ["--metric", "test/accuracy", "--metric", "loss", "--format", "csv"]
    assert run_command(root, "table", "a", "d", *options).stdout.startswith("name,test/accuracy,val/loss\n")
    header, first, _ = csv.reader(table(root, *options).splitlines())
    assert header[1:4] == ["Linear, test/accuracy", "Linear, val/loss", "Deep, test/accuracy"]
    assert first[4] == "0.0951 ± 0.0046 *"


@pytest.mark.parametrize("option", ["--rows", "--columns"])
def test_repeated_keys_add_up(root, option):
    assert table(root, option, "model.target", option, "name") == table(root, option, "model.target,name")


@pytest.mark.parametrize(
    "args",
    [
        "compare a b --metric val/loss --metric val/accuracy",
        "export a --seed 0 --seed 1",
        "predict rows.csv --seed 0 --seed 1",
        "predict rows.csv --name a --name b",
    ],
)
def test_a_choice_of_one_is_refused_if_given_twice(root, args):
    with pytest.raises(UserError, match=f"{args.split()[-2]} takes one value here"):
        run_command(root, *args.split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            ["twin"],
            r"a and twin fall into one cell \(one\.csv, Linear\)\. They differ in optimizer\.params\.lr\.",
        ),
        (["--rows", "data.pth"], "Did you mean 'data.path'"),
        (["--metric", "val/acc"], "Did you mean 'val/accuracy'"),
        (["--format", "tex"], "Did you mean 'text'"),
        (["--label", "three.csv=3"], "nothing in the table reads 'three.csv'"),
        (["--label", "one.csv=two.csv"], "two rows the same label"),
        (["--label", "Deep=Linear"], "two columns the same label, 'Linear'"),
        (["--label", "Deep=data.path"], "two columns the same label, 'data.path'"),
        (["--label", "Deep"], "takes the old text and the new"),
    ],
)
def test_mistakes(root, args, message):
    with pytest.raises(UserError, match=message):
        table(root, *args)


@pytest.mark.parametrize(("name", "start"), [("curves.svg", b"<?xml"), ("curves.pdf", b"%PDF")])
def test_a_figure_has_the_same_bytes_each_time(root, tmp_path, name, start):
    drawn = []
    for _ in range(2):
        run_command(root, "report", "a", "b", "--metric", "val/loss", "-o", str(tmp_path / name))
        drawn.append((tmp_path / name).read_bytes())
    assert drawn[0] == drawn[1]
    assert drawn[0].startswith(start)
    assert name.endswith(".pdf") or all(
        f"<!-- {text} -->".encode() in drawn[0] for text in ("a", "b", "val/loss")
    )


def test_no_interval_is_shown_beyond_what_a_metric_can_be(tmp_path):
    root = new_repository(tmp_path)
    printed = write_results(root, [0.9, 0.99])
    assert "[0.3732, 1.000]" in printed
    assert "[0, 0.6268]" in printed
    commit(root)
    write_results(root, [0.2, 0.9])
    assert "[-1.000, +1.000]" in run_command(root, "compare", "HEAD").stdout
    assert json.loads(run_command(root, "compare", "HEAD", "--json").stdout)["comparisons"][0]["ci95"][1] > 1
    run_command(root, "report", "HEAD")
    assert "[0.3732, 1.000]" in (root / "report.html").read_text()
