import numpy as np
import pytest

from expcore.commands.verify.findings import Tolerances, changed_means
from expcore.results.summary import ResultRecord, Summary

RECORD = ResultRecord({"loss": "min"}, {}, {}, None, {}, (), ())


def drawn(random, seeds, shift=0.0):
    """Six metrics whose spread is as large as their mean, so that no tolerance for rounding helps."""
    scores = {f"split{n}/loss": dict(enumerate(random.normal(1 + shift, 1, seeds))) for n in range(6)}
    return Summary(tuple(range(seeds)), scores, RECORD)


def alarms(seeds, shift):
    random = np.random.RandomState(0)
    reruns = (
        changed_means(drawn(random, seeds), drawn(random, seeds, shift), Tolerances()) for _ in range(1000)
    )
    return np.mean([not all(each.within for each in changed) for changed in reruns])


@pytest.mark.parametrize("seeds", [3, 10])
def test_another_draw_is_rarely_an_alarm_and_a_shift_nearly_always(seeds):
    assert 0.005 < alarms(seeds, 0) < 0.035
    assert alarms(seeds, 6) > 0.99


def test_one_seed_on_each_side_cannot_be_judged():
    random = np.random.RandomState(0)
    assert changed_means(drawn(random, 1), drawn(random, 1), Tolerances()) is None
