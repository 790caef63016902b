from dataclasses import replace

import pytest

from expcore.commands.paper.answers import PaperResults, answer_all
from expcore.commands.paper.output import stored_values, tex_values, values_text
from expcore.commands.paper.reading import read_paper
from expcore.results.table import make_grid
from expcore.results.verdicts import compare
from tests.results.test_grids import result
from tests.tex import document, needs_tex, typeset

PARAMS = {"lr": 3e-05, "decay": 1e-05, "act_fn": "β_1 & 5% #x", "hidden": [8, 4], "token": "***"}
FOUND = {
    own.revision.variant: own
    for own in (
        result("base", "digits", "mlp", [0.70, 0.712, 0.721], params=PARAMS, defaults={"dropout": 0.5}),
        result("wide_net", "digits", "wide", [0.9012, 0.9034, 0.9101]),
        result("near", "digits", "near", [0.712, 0.732, 0.738]),
        result("close", "digits", "close", [0.70031, 0.71233, 0.72132]),
        result("twin", "digits", "twin", [0.71, 0.70, 0.725]),
        result("failed", "digits", "failed", [0.9, None, 0.9]),
        result("tied", "digits", "tied", [0.7, 0.7, 0.7]),
        result("once", "digits", "once", [0.5]),
        result("spirals", "spirals", "mlp", [0.1, 0.11, 0.13]),
        result("points", "digits", "mlp", [70.0, 71.0, 73.0]),
        result("greek", "digits", "mlp", [-2.1e-10, -2.2e-10, -2.4e-10], metric="test/top 1_β"),
    )
}
FOUND["old"] = replace(FOUND["wide_net"], stale=["train.epochs: 1 -> 2"])
_record = FOUND["near"].summary.record
_runs = [replace(run, environment={"packages": {"torch": "1"}}) for run in _record.runs[:1]]
_runs += [replace(run, environment={"packages": {"torch": "2"}}) for run in _record.runs[1:]]
FOUND["mixed"] = replace(
    FOUND["near"], summary=replace(FOUND["near"].summary, record=replace(_record, runs=_runs))
)


def answered(folder, body, preamble="", anyway=False):
    """Writes main.tex and its expcore.tex. `{M}` stands for the usual metric."""
    source = document(f"{preamble}\n\\input{{expcore}}", body).replace("{M}", "{test/accuracy}")
    (folder / "main.tex").write_text(source, encoding="utf-8")
    paper = read_paper(folder, [folder / "main.tex"])
    answers = answer_all(paper.requests, PaperResults(list(FOUND), FOUND), anyway=anyway)
    (folder / "expcore.tex").write_text(values_text(paper, answers), encoding="utf-8")
    return answers


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r"\result{base}{M}", "0.711 ± 0.011"),
        (r"\result[percent]{wide\_net}{M}", "90.49 ± 0.46%"),
        (r"\result[mean, percent]{wide_net}{M}", "90.49%"),
        (r"\result[std]{base}{M}", "0.011"),
        (r"\result[interval]{base}{M}", "[0.685, 0.737]"),
        (r"\result[minus=wide_net]{base}{M}", "-0.194"),
        (r"\result[minus=base,percent,interval]{wide_net}{M}", "[17.8, 21.0]"),
        (r"\result[minus=base]{close}{M}", "0.000320"),
        (r"\result[minus=base,interval]{close}{M}", "[0.000295, 0.000345]"),
        (r"\result[percent]{once}{M}", "50.00%"),
        (r"\param{base}{hidden}", "[8, 4]"),
        (r"\param{base}{dropout}", "0.5"),
        (r"\param[count]{base}{seeds}", "3"),
    ],
)
def test_values(tmp_path, source, text):
    assert [(answer.text, answer.problem) for answer in answered(tmp_path, source)] == [(text, None)]


def test_a_result_has_the_digits_of_its_cell_in_a_table(tmp_path):
    ((cell,),) = make_grid([FOUND["greek"]], [], [], None, []).rows.values()
    assert answered(tmp_path, r"\result{greek}{test/top 1_β}")[0].text == f"{cell.mean} ± {cell.std}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"\result{wide-net}{M}", "Did you mean 'wide_net'?"),
        (r"\result[minus=bsae]{near}{M}", "Did you mean 'base'?"),
        (r"\result{base}{accuracy}", "Did you mean 'test/accuracy'?"),
        (r"\result[precent]{base}{M}", "Did you mean 'percent'?"),
        (r"\result[mean,interval]{base}{M}", "only one of mean and interval"),
        (r"\result[minus]{base}{M}", "write minus=NAME"),
        (r"\result{failed}{M}", "no finite value for seed 1"),
        (r"\result[interval]{tied}{M}", "every seed has the same value"),
        (r"\result[interval]{once}{M}", "one seed has no spread"),
        (r"\result[minus=base,interval]{spirals}{M}", "the held-out examples differ"),
        (r"\result[minus=base]{mixed}{M}", "or give --anyway"),
        (r"\result[percent]{points}{M}", "a percentage already"),
        (r"\foreach \n in {base} {\result{\n}{M}}", r"cannot tell what \n stands for"),
        (r"\param{base}{hiden}", "Did you mean 'hidden'?"),
        (r"\param{base}{token}", "looks like a secret"),
        (r"\claim{near}{beats}{base}{M}", "better or worse, not 'beats'"),
    ],
)
def test_mistakes(tmp_path, source, message):
    (answer,) = answered(tmp_path, source)
    assert message in answer.mistake
    assert answer.problem.startswith("main.tex:5: ")
    assert r"\expcoreError{main.tex:5: " in (tmp_path / "expcore.tex").read_text()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"\claim{base}{better}{wide_net}{M}", "It is worse: base has 0.711 ± 0.011 and wide_net has 0.9049"),
        (r"\claim{twin}{better}{base}{M}", "It is inconclusive"),
        (r"\claim{failed}{better}{base}{M}", "no finite value for seed 1"),
        (r"\claim{once}{worse}{base}{M}", "One seed cannot"),
        (r"\claim{base}{better}{spirals}{M}", "the held-out examples differ"),
        (r"\claim{mixed}{better}{base}{M}", "or give --anyway"),
    ],
)
def test_a_claim_without_its_verdict_fails(tmp_path, source, message):
    assert message in answered(tmp_path, source)[0].failure


def test_holm_runs_over_all_claims_and_counts_a_repeated_one_once(tmp_path):
    narrow = r"\claim{near}{better}{base}{M}"
    answers = answered(tmp_path, rf"{narrow} {narrow} \claim{{base}}{{worse}}{{near}}{{M}}")
    assert [answer.failure for answer in answers] == [None] * 3
    assert [answers[0].comparison] == compare(FOUND["base"], [FOUND["near"]])["workspace:near"]

    more = r"\claim{twin}{better}{base}{M} \claim{near}{better}{twin}{M}"
    assert "after Holm's correction over 3 claims" in answered(tmp_path, narrow + more)[0].failure


def test_the_values_can_be_read_back(tmp_path):
    answers = answered(
        tmp_path, r"\param{base}{act_fn} \result[minus={base}]{old}{M} \claim{near}{better}{base}{M}"
    )
    assert stored_values((tmp_path / "expcore.tex").read_text()) == tex_values(answers)


@needs_tex
@pytest.mark.parametrize(
    "packages", ["", r"\usepackage[T1]{fontenc}\usepackage{amsmath,underscore,xcolor}"], ids=["plain", "more"]
)
def test_values_print_in_text_math_titles_captions_and_bookmarks(tmp_path, packages):
    preamble = packages + r"\usepackage{hyperref} \newcommand{\ours}{wide\_net}"
    preamble += r"\newcommand{\acc}[1]{\result[percent]{#1}{M}}"
    body = r"""
        \tableofcontents \listoftables
        \section{At \acc{\ours} with \param{base}{act_fn}\claim{wide_net}{better}{base}{M}}
        \begin{table}[h]
        \caption{Gap \result[minus=wide_net]{base}{M} \claim{wide_net}{better}{base}{M}} \end{table}
        Math $\eta = \param{base}{lr} + \param{base}{decay} + \param{base}{act\_fn} + \result{base}{M}$.

        Lines \result[ mean ]
          { base }{M}, Greek \result[mean]{greek}{test/top 1_β}, \MakeUppercase{loud \acc{base}}.

        \begin{tabular}{l} a \\ \result[interval]{base}{M} \\ \param{base}{hidden} \end{tabular}

        \setbox0\hbox{a \claim{wide_net}{better}{base}{M} b} \setbox2\hbox{a b} \ifdim\wd0=\wd2 No gap.\fi
    """
    answered(tmp_path, body, preamble)
    typeset(tmp_path)
    text = typeset(tmp_path).replace("\N{MINUS SIGN}", "-").replace("\N{MULTIPLICATION SIGN}", "x")
    assert (text.count("At90.49±0.46%withβ"), text.count("Gap-0.194")) == (2, 2)
    for part in ("=3x10-5+10-5+β", "1&5%#x+0.711±0.011.", "Lines0.711,Greek-2.23x10-10,LOUD71.1±1.1%."):
        assert part in text
    assert "a[0.685,0.737][8,4]Nogap." in text
    assert "Token not allowed" not in (tmp_path / "main.log").read_text(errors="replace")
    assert "At 90.49 ± 0.46% with β_1 & 5% #x" in bookmarks(tmp_path)


def bookmarks(folder):
    escaped = (folder / "main.out").read_bytes().split(b"}{")[1]
    return escaped.decode("unicode_escape").encode("latin-1").decode("utf-16")


@needs_tex
@pytest.mark.parametrize(
    "added", [r"\result{near}{test/accuracy}", r"\claim{base}{better}{near}{test/accuracy}"]
)
def test_a_command_that_was_added_later_is_an_error_and_shows(tmp_path, added):
    answered(tmp_path, r"\result{base}{M}")
    (tmp_path / "main.tex").write_text(document(r"\input{expcore}", rf"\section{{Here {added}}}"))
    assert "Here??novalue" in typeset(tmp_path, error="There is no value for")


@needs_tex
def test_a_failed_claim_is_an_error_and_shows(tmp_path):
    answered(tmp_path, r"Here \claim{base}{better}{wide_net}{M}")
    assert "Hereclaimfails" in typeset(tmp_path, error="main.tex:5: claim(base)(better)(wide_net)")


@needs_tex
def test_a_draft_marks_only_what_anyway_allowed(tmp_path):
    body = r"$\result{old}{M}$, \result{base}{M}, \claim{old}{better}{base}{M}, \result[minus=base]{mixed}{M}"
    answered(tmp_path, body, anyway=True)
    assert "0.9049±0.0046stale,0.711±0.011,claimstale,0.016draft" in typeset(tmp_path)


@needs_tex
def test_a_name_that_is_taken_is_left_alone_or_reported(tmp_path):
    own = r"\begin{claim} \expcoreclaim{near}{better}{base}{M} True. \end{claim}"
    answered(tmp_path, own, r"\newtheorem{claim}{Claim}")
    assert "Claim1True." in typeset(tmp_path)
    answered(tmp_path, r"\claim{near}{better}{base}{M}", r"\expandafter\def\csname claim\endcsname{}")
    typeset(tmp_path, error="Write expcoreclaim in its place")


@needs_tex
def test_a_package_may_take_an_unused_name_later_in_the_preamble(tmp_path):
    answered(tmp_path, r"\result[mean]{base}{M}")
    preamble = r"\input{expcore} \newtheorem{claim}{Claim}"  # as thmtools' \declaretheorem does, unseen
    body = r"\begin{claim} \result[mean]{base}{test/accuracy} \end{claim}"
    (tmp_path / "main.tex").write_text(document(preamble, body))
    assert "Claim10.711" in typeset(tmp_path)
