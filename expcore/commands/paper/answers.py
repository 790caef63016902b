"""Answers a paper's requests: rounds its numbers, shows its settings and tests its claims."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from expcore.commands.paper.reading import VERDICTS, PaperRequest
from expcore.config.variants import BASE
from expcore.errors import UserError, suggestion
from expcore.results.comparability import obstacle
from expcore.results.compare import cells_of
from expcore.results.placing import short_name
from expcore.results.revisions import WORKSPACE, Result, Revision, load_all, with_variants
from expcore.results.statistics import Estimate, clipped
from expcore.results.table import rounded
from expcore.results.verdicts import MetricComparison, compare_pairs
from expcore.util.latex import escape_latex
from expcore.util.secrets import HIDDEN
from expcore.util.text import seed_list, setting

_SHAPES = ("mean", "std", "interval")
_OPTIONS = {"result": ("percent", *_SHAPES, "minus"), "param": ("count",), "claim": ()}
_POWER = re.compile(r"([\d.]+)e([-+]\d+)")


@dataclass(frozen=True)
class Answer:
    request: PaperRequest
    text: str = ""
    """The value as a reader sees it. For a claim, its figures."""
    latex: str = ""
    results: Sequence[Result] = ()
    draft: str | None = None
    """The word that marks a value which only --anyway has allowed."""
    comparison: MetricComparison | None = None
    failure: str | None = None
    """Why the claim does not hold."""
    mistake: str | None = None
    """Why the request has no answer."""

    @property
    def problem(self) -> str | None:
        if self.mistake:
            return f"{self.request.where}: {self.request}: {self.mistake}"
        return self.failure and f"{self.request.where}: {self.request} fails. {self.failure}"


@dataclass(frozen=True)
class PaperResults:
    """The results of the configurations that a paper names."""

    known: Sequence[str]
    found: Mapping[str, Result]

    @staticmethod
    def load(root: Path, requests: Sequence[PaperRequest]) -> "PaperResults":
        known = with_variants(root, Revision(WORKSPACE))
        named = {name for request in requests for name in _names(request)}
        found, problems = load_all(root, [revision for revision in known if revision.variant in named])
        if problems:
            raise UserError(problems[0])
        variants = [revision.variant for revision in known]
        return PaperResults(variants, {result.revision.variant: result for result in found})

    def get(self, name: str, metric: str | None = None) -> Result:
        if name not in self.found:
            raise UserError(f"{name!r} is neither {BASE} nor a variant.{suggestion(name, self.known)}")
        result = self.found[name]
        # `accuracy` is not short for val/accuracy here, since a reader would take it for the test's.
        if metric is not None and metric not in (known := result.summary.scores):
            raise UserError(f"{name} has no metric {metric!r}.{suggestion(metric, known)}")
        return result


def answer_all(
    requests: Sequence[PaperRequest], results: PaperResults, *, anyway: bool = False
) -> list[Answer]:
    """Answer each request, in order. One that cannot be answered gets its `mistake`."""
    answerers = {"result": _result, "param": _param, "claim": _claim}
    answers = []
    for request in requests:
        try:
            answer = answerers[request.kind](request, _options(request), _arguments(request), results)
            answers.append(_marked(answer, anyway))
        except UserError as error:
            answers.append(Answer(request, mistake=str(error)))
    return _with_verdicts(answers, anyway)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([^A-Za-z@])|[{}]", lambda match: match[1] or "", text).strip()


def _given_options(request: PaperRequest) -> dict[str, str]:
    pairs = (option.partition("=") for option in request.options.split(",") if option.strip())
    return {name.strip(): _unescaped(value) for name, _, value in pairs}


def _names(request: PaperRequest) -> list[str]:
    named = request.arguments[::2] if request.kind == "claim" else request.arguments[:1]
    return [*map(_unescaped, named), *_given_options(request).values()]


def _options(request: PaperRequest) -> dict[str, str]:
    options, known = _given_options(request), _OPTIONS[request.kind]
    for name, value in options.items():
        if name not in known:
            raise UserError(f"there is no option {name!r}.{suggestion(name, known)}")
        if bool(value) != (name == "minus"):
            raise UserError("write minus=NAME." if name == "minus" else f"{name} takes no value.")
    if len(shapes := [name for name in _SHAPES if name in options]) > 1:
        raise UserError(f"give only one of {' and '.join(shapes)}.")
    return options


def _arguments(request: PaperRequest) -> list[str]:
    if macro := re.search(r"\\[A-Za-z@]+|(?<!\\)#\d", " ".join([request.options, *request.arguments])):
        raise UserError(rf"cannot tell what {macro[0]} stands for. Write it out, or use \newcommand.")
    return list(map(_unescaped, request.arguments))


def _result(
    request: PaperRequest, options: Mapping[str, str], arguments: list[str], results: PaperResults
) -> Answer:
    name, metric = arguments
    sides = [results.get(own, metric) for own in (name, options.get("minus")) if own is not None]
    for side in sides:
        if failed := side.summary.failed_seeds(metric):
            raise UserError(f"{short_name(side)} has no finite value for {seed_list(failed)}, so no mean.")
        if "percent" in options and side.summary.limits(metric)[1] == 100:
            raise UserError(f"{metric} is a percentage already. Leave out percent.")
    estimate = sides[0].summary.estimate(metric)
    bounds, why = clipped(estimate.ci95, sides[0].summary.limits(metric)), "one seed has no spread."
    if rounded(estimate).std == "0":
        bounds, why = None, "every seed has the same value, so there is no interval."
    if "minus" in options:
        if "std" in options:
            raise UserError("a difference has an interval, and no std.")
        (row,) = compare_pairs([(sides[1], sides[0], metric)], anyway=True)
        stds = [side.summary.estimate(metric).std for side in sides]
        spread = max(filter(None, stds), default=None)
        # Paired seeds can fix a difference far more closely than either mean.
        if spread and row.ci95 and (margin := (row.ci95[1] - row.ci95[0]) / 2):
            spread = min(spread, margin)
        estimate = Estimate(row.difference, spread)
        bounds, why = clipped(row.ci95, (-row.widest, row.widest)), f"there is no interval. {row.note}"

    def shown(number: str) -> str:
        return _times_100(number) if "percent" in options else number

    cell = rounded(estimate)
    if ("interval" in options and bounds is None) or ("std" in options and cell.std is None):
        raise UserError(why)
    if bounds and "interval" in options:
        text = f"[{', '.join(shown(rounded(replace(estimate, mean=bound)).mean) for bound in bounds)}]"
    elif cell.std is None or options.keys() & {"mean", "minus"}:
        text = shown(cell.mean)
    else:
        text = shown(cell.std) if "std" in options else f"{shown(cell.mean)} ± {shown(cell.std)}"
    # A difference of percentages is in points.
    text += "%" * ("percent" in options and "minus" not in options)
    return Answer(request, text, _numbers_latex(text), sides)


def _times_100(number: str) -> str:
    """Move the decimal point, so that a percentage has the digits that a table shows."""
    return format(Decimal(number).scaleb(2), "e" if "e" in number else "f")


def _numbers_latex(text: str) -> str:
    """Typeset numbers for both text and math. The digits stay in the font around them, as in a table."""

    def power(match: re.Match[str]) -> str:
        factor = "" if match[1] == "1" else rf"{match[1]}\times"
        return rf"\ensuremath{{{{{factor}10^{{{int(match[2])}}}}}}}"

    text = re.sub(r"(?<!e)-", r"\\ensuremath{-}", text).replace(" ± ", r"\ensuremath{{{}\pm{}}}")
    return _POWER.sub(power, text).replace("%", r"\%").replace(" ", "~")


def _param(
    request: PaperRequest, options: Mapping[str, str], arguments: list[str], results: PaperResults
) -> Answer:
    name, key = arguments
    result = results.get(name)
    record = result.summary.record
    values = {**record.position.axes, **record.defaults, **record.params, "seeds": list(result.summary.seeds)}
    if key not in values:
        raise UserError(f"{name} has no param {key!r}.{suggestion(key, values)}")
    value = values[key]
    if "count" in options and not isinstance(value, list):
        raise UserError(f"count needs a list, and {key} is {setting(value)}.")
    text = str(len(value)) if "count" in options else setting(value) or '""'
    if HIDDEN in text:
        raise UserError(f"{key} looks like a secret, so its value was not recorded.")
    if type(value) in (int, float) or "count" in options:
        return Answer(request, text, _numbers_latex(text), [result])
    return Answer(request, text, rf"\expcoreText{{{escape_latex(text)}}}", [result])


def _claim(
    request: PaperRequest, options: Mapping[str, str], arguments: list[str], results: PaperResults
) -> Answer:
    name, verdict, other, metric = arguments
    if verdict not in VERDICTS:
        raise UserError(f"a claim says better or worse, not {verdict!r}.")
    return Answer(request, results=[results.get(name, metric), results.get(other, metric)])


def _marked(answer: Answer, anyway: bool) -> Answer:
    reason = obstacle(*answer.results[::-1]) if len(answer.results) == 2 else None
    if reason and not anyway and answer.request.kind != "claim":  # A claim's verdict gives the reason.
        raise UserError(f"there is no difference to show, since {reason}, or give --anyway.")
    is_stale = any(result.stale for result in answer.results)
    return replace(answer, draft="stale" if is_stale else "draft" if reason and anyway else None)


def _with_verdicts(answers: Sequence[Answer], anyway: bool) -> list[Answer]:
    """Test all the claims together. One that is made twice, or from both sides, is one test."""
    claims = {
        index: (answer.results[1], answer.results[0], _unescaped(answer.request.arguments[3]))
        for index, answer in enumerate(answers)
        if answer.request.kind == "claim" and not answer.mistake
    }
    rows = dict(zip(claims, compare_pairs(list(claims.values()), anyway=anyway), strict=True))
    return [_judged(answer, rows[index]) if index in rows else answer for index, answer in enumerate(answers)]


def _judged(answer: Answer, row: MetricComparison) -> Answer:
    cells, claimed = cells_of(answer.results[0], row.metric, row), _unescaped(answer.request.arguments[1])
    means = []
    for result in answer.results:
        cell = rounded(result.summary.estimate(row.metric))
        means.append(f"{short_name(result)} has {' ± '.join(filter(None, (cell.mean, cell.std)))}")
    figures = f"{' and '.join(means)}. The difference is {cells['difference']}"
    if row.test:
        adjusted = f", or {cells['adjusted p']} after Holm's correction over {row.tests} claims"
        figures += f", with a 95% interval of {cells['95% interval']} and p = {cells['p']}"
        figures += adjusted * (row.tests > 1)
    found = f"It is {row.verdict}: " if row.comparable else ""
    failure = None if row.verdict == claimed else f"{found}{figures}. {row.note}".strip()
    return replace(answer, text=f"{figures}.", comparison=row, failure=failure)
