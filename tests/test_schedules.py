import io

import numpy as np
import pytest
import torch

from expcore import UserError
from expcore.schedules import StepDecay, WarmupCosine, WarmupStableDecay, divide_learning_rate


def optimizer(*starts):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in starts or [1.0]])


def rates(schedule, ticks, group=0):
    seen = []
    for _ in range(ticks):
        seen.append(float(schedule.optimizer.param_groups[group]["lr"]))
        assert schedule.get_last_lr()[group] == pytest.approx(seen[-1])
        schedule.optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize("warmup", [2, 2.0, 0.4])
def test_warm_up_then_cosine_then_the_floor(warmup):
    schedule = WarmupCosine(optimizer(), 5, warmup=warmup, floor=0.2)
    assert rates(schedule, 7) == pytest.approx([0.5, 1, 1, 0.8, 0.4, 0.2, 0.2])


def test_warm_up_then_a_plateau_then_a_line_to_the_floor():
    schedule = WarmupStableDecay(optimizer(), 7, warmup=2, decay=4, floor=0.2)
    assert rates(schedule, 9) == pytest.approx([0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert rates(WarmupStableDecay(optimizer(), 3, warmup=2, decay=0), 5) == [0.5, 1, 1, 1, 1]
    with pytest.raises(UserError, match="take 6 ticks, and the run has only 5"):
        WarmupStableDecay(optimizer(), 5, warmup=2, decay=4)


def test_the_shortest_runs_still_learn():
    assert rates(WarmupCosine(optimizer(), 1), 1) == rates(WarmupCosine(optimizer(), 1, warmup=0), 1) == [1]


@pytest.mark.parametrize("start", [1.0, torch.tensor(1.0)])
def test_step_decay_stops_at_the_floor(start):
    schedule = StepDecay(optimizer(start), 100, every=0.02, factor=0.5, floor=0.3)
    assert rates(schedule, 6) == pytest.approx([1, 1, 0.5, 0.5, 0.3, 0.3])


@pytest.mark.parametrize("kind", [StepDecay, WarmupCosine])
def test_the_floor_raises_no_group(kind):
    assert max(rates(kind(optimizer(1.0, 0.01), 6, floor=0.1), 6, group=1)) == 0.01


@pytest.mark.parametrize("kind", [StepDecay, WarmupCosine])
def test_a_resumed_schedule_gives_the_same_rates(kind):
    first, second = (kind(optimizer(), np.int64(12), floor=np.float64(0.001)) for _ in range(2))
    rates(first, 5)
    first.divide(4)
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert rates(second, 7) == rates(first, 7)


def test_dividing_respects_the_floor():
    plain = optimizer(1.0, 0.2, 0.01)
    divide_learning_rate(plain, 4, floor=0.1)
    assert [group["lr"] for group in plain.param_groups] == [0.25, 0.1, 0.01]
    schedule = StepDecay(optimizer(), 9, every=9, floor=0.1)
    schedule.divide(4)
    assert rates(schedule, 2) == [0.25, 0.25]
    schedule.divide(4)
    assert rates(schedule, 2) == [0.1, 0.1]


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 2.5}, {"every": "3"}, {"factor": 2}, {"floor": -1}, {"floor": None}]
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(UserError, match=f"StepDecay's {next(iter(options))}"):
        StepDecay(optimizer(), 10, **options)
