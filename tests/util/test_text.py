import pytest

from expcore.util import text
from expcore.util.text import format_duration


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0.0s"),
        (0.00002, "0.020ms"),
        (0.0123, "12ms"),
        (0.9999, "1.0s"),
        (59.97, "1m 00s"),
        (-187, "-3m 07s"),
        (3599.6, "1h 00m 00s"),
        (183_615, "2d 03h 00m 15s"),
        (float("inf"), "?"),
    ],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


def test_a_ranking_fits_the_terminal(monkeypatch):
    table = text.Table(
        ["name", "p", "params"], [["first-one", "0.01", "a.b=1, c.d=0.002, e=3"]], optional=["p"]
    )
    monkeypatch.setenv("COLUMNS", "38")
    assert text.as_text([table]).splitlines()[1] == "first-one  0.01  a.b=1, c.d=0.002, e=3"
    monkeypatch.setenv("COLUMNS", "28")
    assert text.as_text([table]).splitlines()[1:] == ["first-one  a.b=1, c.d=0.002,", "           e=3"]
