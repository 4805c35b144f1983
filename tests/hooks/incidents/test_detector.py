"""Which norms are spikes, and how many incidents are stored."""

import random

import pytest

from sidecar.hooks._incidents.budget import Budget
from sidecar.hooks._incidents.detector import AnomalyDetector, StepContext
from sidecar.hooks._incidents.grad_norm import StepMetrics

PLAIN = StepContext(micro=0, has_scaler=False, is_distributed=False, is_chained=False)


def spikes(norms, losses=None):
    detector, losses = AnomalyDetector(), losses or [1.0] * len(norms)
    readings = (
        StepMetrics(loss, norm, norm, None) for norm, loss in zip(norms, losses, strict=True)
    )
    return [step for step, each in enumerate(readings) if detector.judge(each, PLAIN)]


def test_in_a_steady_run_ten_times_the_median_is_a_spike():
    assert spikes([1.0] * 30 + [9.9, 1.0]) == [] and spikes([1.0] * 30 + [10.0, 1.0]) == [30]


def test_the_first_steps_and_steps_without_a_gradient_set_nothing_off():
    assert spikes([1.0] * 5 + [1e6] + [1.0] * 5) == []
    assert spikes([1.0] * 12 + [0.0] * 100 + [2.0]) == []


def test_a_long_tail_is_no_spike_unless_it_is_far_outdone_or_the_loss_jumps():
    generator = random.Random(0)
    tail = [30.0] + [min(generator.lognormvariate(0, 1.5), 30) for _ in range(150)]
    assert spikes([*tail, 300.0]) == []
    assert spikes([*tail, 500.0]) == [151]
    assert spikes([*tail, 100.0], [1.0] * 151 + [5.0]) == [151]


def test_a_spike_does_not_hide_the_next_and_a_new_level_stops_being_one():
    assert spikes(([1.0] * 19 + [1e3]) * 3) == [19, 39, 59]
    assert spikes([1.0] * 50 + [1e3] * 100) == list(range(50, 75))


@pytest.mark.parametrize("gap", [1, 7, 500])
def test_stored_and_counted_add_up_and_are_bounded(gap):
    budget, steps = Budget(), range(0, 1000 * gap, gap)
    stored = sum(budget.admits(step, 20.0) or bool(budget.omit(step)) for step in steps)
    assert stored == {1: 3, 7: 79, 500: 872}[gap]
    assert budget.count_to_report(is_final=True)["count"] == 1000 - stored
    assert budget.admits(1000 * gap, 1e4), "a far steeper spike is always stored"
