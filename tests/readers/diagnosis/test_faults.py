"""Planted NaNs, spikes, odd ranks and losses, and what the diagnosis says of each."""

import json

import numpy as np
import pytest

from sidecar.readers import open_run
from sidecar.readers._diagnosis.measures import stats
from sidecar.terms.spikes import SpikeDetector
from tests.readers.synthetic import Builder, Signal, decaying

CALM = Signal("rnn", "h", decaying(0.9, 30, batch=4))
EVERYWHERE = slice(None)
ODDS = [0.995, 0.003, 0.002]


def spoilt(site, gradient=EVERYWHERE, forward=None, name="h", sample=3):
    grad = CALM.grad.copy()
    grad[gradient, sample] = np.nan
    return Signal(site, name, grad, forward=forward and (forward, sample))


def after(t):
    return slice(t, None)


def up_to(t):
    return slice(t + 1)


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        pytest.param(
            [spoilt("rnn.l0", forward=after(17)), spoilt("rnn.l1", forward=after(17))],
            ("rnn.l0", 17, "forward"),
            id="an input poisons a stack",
        ),
        pytest.param(
            [spoilt("rnn.l0"), spoilt("rnn.l1", forward=after(17))],
            ("rnn.l1", 17, "forward"),
            id="the forward state outranks a lower layer's gradient",
        ),
        pytest.param(
            [spoilt("rnn.l0_reverse", forward=up_to(17)), spoilt("rnn.l1", forward=EVERYWHERE)],
            ("rnn.l0_reverse", 17, "forward"),
            id="a reverse layer",
        ),
        pytest.param(
            [spoilt("encoder", forward=after(1)), spoilt("decoder", forward=EVERYWHERE)],
            ("encoder", 1, "forward"),
            id="a decoder inherits it",
        ),
        pytest.param(
            [spoilt("lower", forward=after(18)), spoilt("upper", forward=after(17))],
            ("upper", 17, "forward"),
            id="fed back through a loop",
        ),
        pytest.param(
            [spoilt("rnn.l0", up_to(17)), spoilt("rnn.l1", up_to(17))],
            ("rnn.l1", 17, "backward"),
            id="the gradient comes down a stack",
        ),
        pytest.param(
            [spoilt("rnn.l0"), spoilt("rnn.l1_reverse", after(17))],
            ("rnn.l1_reverse", 17, "backward"),
            id="the gradient of a reverse layer",
        ),
        pytest.param(
            [spoilt("rnn", up_to(16)), spoilt("rnn", up_to(17), name="c")],
            ("rnn", 17, "backward"),
            id="c before h",
        ),
        pytest.param(
            [spoilt("rnn", up_to(17), name="gate.f")], ("rnn", 17, "backward"), id="no state"
        ),
    ],
)
def test_the_origin_of_a_nan(tmp_path, signals, expected):
    with Builder(tmp_path, world_size=2) as run:
        for step in range(4):
            run.record(step, *([spoilt("rnn")] if step == 3 else [CALM]))
            run.record(step, *(signals if step >= 2 else [CALM]), rank=1)
    origin = open_run(tmp_path).diagnose().first_nonfinite
    assert (origin.site, origin.t, origin.phase) == expected
    assert (origin.step, origin.rank, origin.sample, origin.ranks) == (2, 1, 3, (1,))
    assert origin.exact and "--every 1" not in repr(open_run(tmp_path).diagnose())


@pytest.mark.parametrize("gap", ["not chosen", "dropped on another rank"])
def test_an_unrecorded_step_just_before_makes_the_origin_uncertain(tmp_path, gap):
    with Builder(tmp_path, world_size=2) as run:
        if gap != "not chosen":
            run.record(9, CALM)
            run.drop(9, rank=1)
        run.record(10, spoilt("rnn"))
    diagnosis = open_run(tmp_path).diagnose()
    assert not diagnosis.first_nonfinite.exact
    assert "--every 1" in diagnosis.findings[0].text


def test_of_two_models_the_first_nan_is_the_earlier_in_time(tmp_path):
    with Builder(tmp_path) as run:
        run.record(0, CALM, model="Generator")
        run.record(50, spoilt("rnn"), model="Critic")
        run.record(10, spoilt("rnn"), model="Generator")
    assert open_run(tmp_path).diagnose().first_nonfinite.model == "Critic"


def test_reach_may_overflow_where_the_real_gradient_does_not(tmp_path):
    with Builder(tmp_path) as run:
        run.record(0, CALM, spoilt("rnn", after(20), name="reach.h"))
    assert open_run(tmp_path).diagnose().first_nonfinite is None


def test_a_scalers_overflow_is_no_fault_no_spike_and_no_verdict(tmp_path):
    burst = Signal("rnn", "h", spoilt("rnn", up_to(9)).grad * 1e4)
    with Builder(tmp_path) as run:
        for step, signal in enumerate([burst, CALM, CALM, CALM, burst]):
            run.record(step, signal, loss_scale=65536.0)
    diagnosis = open_run(tmp_path).diagnose()
    assert (diagnosis.first_nonfinite, diagnosis.spikes, diagnosis.overflows) == (None, (), 2)
    assert (diagnosis.sites[0].step, diagnosis.sites[0].verdict) == (3, "vanishing")


def test_a_scaler_excuses_no_forward_nan(tmp_path):
    with Builder(tmp_path) as run:
        run.record(0, spoilt("rnn", forward=after(5)), loss_scale=65536.0)
    assert open_run(tmp_path).diagnose().first_nonfinite.t == 5


def test_overflows_that_outlast_the_scale_are_a_fault_from_their_start(tmp_path):
    with Builder(tmp_path) as run:
        for step, scale in enumerate([32.0, 16.0, 16.0, 8.0, 4.0, 2.0, 1.0]):
            run.record(step, CALM if step == 1 else spoilt("rnn"), loss_scale=scale)
    diagnosis = open_run(tmp_path).diagnose()
    assert (diagnosis.first_nonfinite.step, diagnosis.overflows) == (2, 1)


@pytest.mark.parametrize("spans", [2048, 10])
def test_a_spike_is_named_with_its_rank_and_sample(tmp_path, monkeypatch, spans):
    monkeypatch.setattr(stats, "_SPANS", spans)  # 10 is a run that has outgrown its spans
    with Builder(tmp_path, world_size=2) as run:
        for step in range(40):
            for rank in (0, 1):
                grad = CALM.grad * (3 if step == 10 else 1)
                if (step, rank) == (26, 1):
                    grad[12, 2] = 200
                run.record(step, Signal("a", "h", grad), Signal("b", "h", grad + 1), rank=rank)
    diagnosis = open_run(tmp_path).diagnose()
    (spike,) = diagnosis.spikes
    assert (spike.step, spike.rank, spike.site, spike.t, spike.sample) == (26, 1, "a", 12, 2)
    assert spike.factor == pytest.approx(100, rel=1e-3)  # 200 * sqrt(3) against sqrt(4 * 3)
    assert "step 26: rank 1, a, sample 2, timestep 12" in repr(diagnosis)
    assert not diagnosis.odd_ranks


@pytest.mark.parametrize(
    ("scales", "expected"),
    [([1, 20], {1: 20}), ([1, 1, 0.1, 1], {2: 0.1}), ([1, 1.5, 2, 1], {}), ([1], {})],
)
def test_a_rank_that_stands_out(tmp_path, scales, expected):
    with Builder(tmp_path, world_size=len(scales)) as run:
        for step in range(5):
            for rank, scale in enumerate(scales):
                run.record(step, Signal("rnn", "h", CALM.grad * scale / 2**step), rank=rank)
    found = {odd.rank: odd.factor for odd in open_run(tmp_path).diagnose().odd_ranks}
    assert found == pytest.approx(expected)


def test_a_rank_lost_early_does_not_stand_out_for_having_seen_larger_gradients(tmp_path):
    with Builder(tmp_path, world_size=2) as run:
        for step in range(12):
            for rank in (0, 1) if step < 3 else (0,):
                run.record(step, Signal("rnn", "h", CALM.grad / 3**step), rank=rank)
    assert not open_run(tmp_path).diagnose().odd_ranks


def test_clipping_drops_and_troubles_are_counted_and_told(tmp_path):
    with Builder(tmp_path, world_size=2) as run:
        for step, clipped in enumerate([6, 0]):  # of 12 elements
            run.record(step, CALM, Signal("rnn", "c", CALM.grad, clipped=clipped))
        run.drop(0, count=5, rank=1)
        run.drop(2, count=3, rank=0)
        for _ in range(30):
            run.event("late")
        run.event("not_captured", json.dumps({"site": "jit", "reason": "TorchScript"}))
    diagnosis = open_run(tmp_path).diagnose()
    assert diagnosis.to_dict()["clipped"] == [
        {"model": "Net", "site": "rnn", "signal": "c", "share": 0.25}
    ]
    assert diagnosis.to_dict()["drops"] == [
        {"model": "Net", "reason": "ring_full", "count": 8, "ranks": [0, 1]}
    ]
    assert diagnosis.events == {"late": 30, "not_captured": 1}
    for words in ("25% of rnn c", "Dropped 8", "--on-full block", "30 times", "TorchScript"):
        assert words in repr(diagnosis)


@pytest.mark.parametrize("name", ["gate.f", "param.weight_hh", "reach.h", "h"])
def test_a_nan_without_the_state_asks_for_it(tmp_path, name):
    with Builder(tmp_path) as run:
        run.record(0, spoilt("rnn", name=name))
    assert ("Add state to --signals" in repr(open_run(tmp_path).diagnose())) == (name != "h")


def test_a_restart_from_fresh_weights_is_no_spike(tmp_path):
    with Builder(tmp_path) as run:
        for attempt, scales in enumerate([[1, 1, 1, 1], [30, 30, 30, 900]]):
            for step, scale in enumerate(scales):
                run.record(step, Signal("rnn", "h", CALM.grad * scale), attempt=attempt)
    (spike,) = open_run(tmp_path).diagnose().spikes
    assert (spike.attempt, spike.step, spike.factor) == (1, 3, pytest.approx(30))


def test_a_rank_without_any_gradient_stands_out_and_a_poisoned_one_is_not_called_zero(tmp_path):
    with Builder(tmp_path, world_size=3) as run:
        for rank, scale in enumerate([0, 1, np.nan]):
            run.record(0, Signal("rnn", "h", CALM.grad * scale), rank=rank)
    diagnosis = open_run(tmp_path).diagnose()
    assert [(odd.rank, odd.factor) for odd in diagnosis.odd_ranks] == [(0, 0)]
    assert "Rank 0 stands out: its gradient at rnn is typically zero" in repr(diagnosis)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_give_the_spikes_that_a_rank_would_have_found(tmp_path, seed):
    random = np.random.default_rng(seed)
    norms = np.exp(random.normal(0, 0.5, 3000)) * random.choice([1, 30, 300], 3000, p=ODDS)
    detector = SpikeDetector()
    expected = {step: f for step, n in enumerate(norms) if (f := detector.spike_factor(n, 1.0))}
    with Builder(tmp_path) as run:
        for step, norm in enumerate(norms.tolist()):
            run.metrics(step, 1.0, grad_norm=norm)
        for step in range(20):  # these count only in a run that has no metrics
            run.record(step, Signal("rnn", "h", CALM.grad * (1000 if step == 15 else 1)))
    assert len(expected) > 3
    assert {spike.step: spike.factor for spike in open_run(tmp_path).diagnose().spikes} == expected


@pytest.mark.parametrize("passes", [1, 4])
def test_a_spikes_fix_clips_at_the_usual_norm_of_a_whole_update(tmp_path, passes):
    with Builder(tmp_path) as run:
        run.record(0, CALM)
        for step in range(120):
            update, micro = divmod(step, passes)
            norm = 0.25 * (micro + 1) / passes * (1000 if step == 100 else 1)
            run.metrics(step, 1.0, update, micro, grad_norm=norm)
    (finding,) = [each for each in open_run(tmp_path).diagnose().findings if each.code == "spike"]
    assert finding.fix.endswith(": `nn.utils.clip_grad_norm_(model.parameters(), 0.25)`.")


def test_a_nonfinite_output_event_without_a_step_does_not_stop_the_diagnosis(tmp_path):
    with Builder(tmp_path) as run:
        run.record(0, CALM)
        run.metrics(0, 1.0)
        run.event("nonfinite_output", json.dumps({"model": "Net"}), step=None)
    assert open_run(tmp_path).diagnose().first_nonfinite is None
