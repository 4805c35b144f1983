"""Verdicts on gradients whose decay is known by construction."""

import numpy as np
import pytest

from sidecar.readers import open_run
from sidecar.readers._data import series, source
from sidecar.readers._diagnosis.measures import sites as site_measures
from tests.readers.synthetic import Builder, Signal, decaying, judge


@pytest.mark.parametrize(
    ("decay", "length", "verdict", "horizon", "reached", "truncation"),
    [
        (0.9, 100, "vanishing", 44, True, 88),  # 0.9**43 = 0.0108, 0.9**44 = 0.0097
        (0.9, 20, "vanishing", 20, False, None),
        (0.99, 100, "stable", 100, False, None),
        (0.99, 1000, "vanishing", 459, True, 918),
        (1.0, 100, "stable", 100, False, None),
        (1.01, 100, "stable", 100, False, None),
        (1.01, 1000, "exploding", 1000, False, 463),
        (1.1, 100, "exploding", 100, False, 49),  # 1.1**49 = 107
    ],
)
def test_thresholds(tmp_path, decay, length, verdict, horizon, reached, truncation):
    site = judge(tmp_path, Signal("rnn", "h", decaying(decay, length)))
    assert site.decay == pytest.approx(decay, rel=1e-9)
    found = site.verdict, site.horizon, site.horizon_reached, site.truncation
    assert found == (verdict, horizon, reached, truncation)


@pytest.mark.parametrize("scale", [1e-30, 1e-60, 1e30])
def test_the_size_of_the_gradient_does_not_matter(tmp_path, scale):
    site = judge(tmp_path, Signal("rnn", "h", decaying(0.8, scale=scale)))
    assert (site.decay, site.horizon) == (pytest.approx(0.8), 21)


def test_decay_is_the_rate_up_to_the_horizon(tmp_path):
    lags = np.arange(100.0)
    curve = 0.65 ** np.minimum(lags, 11) * 0.94 ** np.maximum(lags - 11, 0)
    site = judge(tmp_path, Signal("rnn", "reach.h", curve[:, None, None]))
    assert (site.decay, site.horizon, site.truncation) == (pytest.approx(0.65), 11, 22)


def test_a_gradient_that_is_cut_off_has_the_rate_that_it_had_before(tmp_path):
    grad = np.concatenate([np.zeros((20, 2, 3)), decaying(0.99, 30)])
    site = judge(tmp_path, Signal("rnn", "h", grad))
    assert (site.decay, site.horizon, site.truncation) == (pytest.approx(0.99), 30, None)


@pytest.mark.parametrize("decay", [3.0, 0.0])
def test_an_origin_near_underflow_neither_explodes_nor_forgets_at_once(tmp_path, decay):
    site = judge(tmp_path, Signal("rnn", "h", decaying(decay, 30, scale=1e-25)))
    assert site.verdict == "unknown" and "near underflow" in site.reason


def test_an_output_that_no_later_call_reads_gets_no_verdict(tmp_path):
    site = judge(tmp_path, Signal("cell", "reach.output", decaying(0.0)[::-1]))
    assert site.verdict == "unknown" and "does not carry the recurrence" in site.reason


def test_the_verdict_goes_to_the_loop_around_a_module(tmp_path):
    with Builder(tmp_path) as run:
        loop = Signal("rnn.loop0", "h", decaying(1.0))
        parts = [Signal(site, "output", decaying(0.5)) for site in ("rnn.u", "other")]
        run.record(0, loop, *parts)
    verdicts = {site.site: site.verdict for site in open_run(tmp_path).diagnose().sites}
    assert verdicts == {"rnn.loop0": "stable", "rnn.u": "unknown", "other": "vanishing"}


def test_a_tail_stuck_in_float32_underflow_is_left_out(tmp_path):
    grad = np.maximum(decaying(0.6, 500), 1.4e-45)
    assert judge(tmp_path, Signal("rnn", "h", grad)).decay == pytest.approx(0.6)


def test_a_gradient_that_stops_at_once_has_decay_zero(tmp_path):
    site = judge(tmp_path, Signal("rnn", "h", decaying(0.0)))
    assert (site.decay, site.horizon, site.verdict) == (0, 1, "vanishing")


def test_the_whole_state_of_an_lstm_is_h_and_c(tmp_path):
    h, c = decaying(0.5), decaying(0.9, scale=0.1)
    whole = np.hypot(h, c)[::-1, 0, 0]
    site = judge(tmp_path, Signal("rnn", "h", h), Signal("rnn", "c", c, enters=()))
    assert site.decay == pytest.approx((whole[22] / whole[0]) ** (1 / 22))
    assert site.horizon == np.argmax(whole < 0.01 * whole[0]) == 22


def test_a_reverse_site_goes_back_toward_larger_t(tmp_path):
    site = judge(tmp_path, Signal("rnn.l0_reverse", "h", decaying(0.9)[::-1], enters=(0,)))
    assert site.decay == pytest.approx(0.9)


def test_the_origin_is_the_last_timestep_with_a_gradient(tmp_path):
    grad = np.concatenate([decaying(0.9), np.zeros((20, 2, 3))])
    site = judge(tmp_path, Signal("rnn", "h", grad, enters=(59,)))
    assert (site.decay, site.horizon) == (pytest.approx(0.9), 44)


def test_sequences_line_up_at_their_own_origins(tmp_path):
    signals = [Signal("rnn", "h", decaying(0.9, n), sequence=i) for i, n in enumerate([30, 70])]
    assert judge(tmp_path, *signals).decay == pytest.approx(0.9)


def test_reach_is_fitted_per_sample_present_and_preferred(tmp_path):
    mask = np.arange(100)[:, None] < np.linspace(10, 100, 32)
    reach = Signal("rnn", "reach.h", decaying(1.0, 100, batch=32), mask)
    site = judge(tmp_path, Signal("rnn", "h", decaying(0.5, 100, batch=32)), reach)
    assert (site.decay, site.signals) == (pytest.approx(1.0), ("reach.h",))


@pytest.mark.parametrize(
    ("signal", "reason"),
    [
        (Signal("rnn", "h", decaying(1.0), enters=tuple(range(60))), "--signals state,reach"),
        (Signal("rnn", "h", decaying(1.0), enters=(30, 59)), "--signals state,reach"),
        (Signal("rnn", "h", decaying(1.0), enters=None), "--signals state,reach"),
        (Signal("rnn", "h", decaying(1.0), np.arange(60)[:, None] < [9, 60]), "differ in length"),
        (Signal("rnn", "gate.f", decaying(1.0)), "--signals state,reach"),
        (Signal("rnn", "h", decaying(1.0, scale=0)), "zero at every timestep"),
        (Signal("rnn", "reach.h", decaying(1.0, scale=0)), "zero at every timestep"),
        (Signal("rnn", "h", decaying(1.0, length=2)), "fewer than 3"),
        (Signal("rnn", "h", decaying(1.0, scale=np.nan)), "not finite"),
    ],
)
def test_what_cannot_be_judged_is_unknown_and_says_why(tmp_path, signal, reason):
    site = judge(tmp_path, signal)
    assert (site.verdict, site.decay, site.horizon) == ("unknown", None, None)
    assert reason in site.reason and site.reason in repr(open_run(tmp_path).diagnose())


@pytest.mark.parametrize("batch", [4, 32, 128])
@pytest.mark.parametrize("decay", [0.9, 1.0, 1.1])
@pytest.mark.parametrize("size", [np.reciprocal, lambda n: 1.1**n], ids=["mean", "growing"])
def test_samples_whose_gradient_depends_on_their_length_do_not_bend_the_fit(
    tmp_path, batch, decay, size
):
    lengths = np.random.default_rng(0).integers(10, 101, batch).astype(float)
    grad = decaying(decay, 100, batch)[::-1] * size(lengths)[:, None]
    reach = Signal("rnn", "reach.h", grad, np.arange(100)[:, None] < lengths)
    assert judge(tmp_path, reach).decay == pytest.approx(decay, rel=1e-3)


def test_ranks_of_different_lengths_are_not_equal_lengths(tmp_path):
    with Builder(tmp_path, world_size=2) as run:
        for rank, length in enumerate([30, 60]):
            run.record(0, Signal("rnn", "h", decaying(0.5, length)), rank=rank)
    assert open_run(tmp_path).diagnose().sites[0].verdict == "unknown"


def test_what_precedes_an_overflow_still_shows_the_explosion(tmp_path):
    grad = decaying(2.0, 200)
    site = judge(tmp_path, Signal("rnn", "h", np.where(grad > 3e38, np.inf, grad)))
    assert (site.verdict, site.decay) == ("exploding", pytest.approx(2.0))


def test_a_gradient_whose_square_overflows_counts_as_not_finite(tmp_path):
    with np.errstate(all="ignore"):
        site = judge(tmp_path, Signal("rnn", "h", decaying(1.0, scale=1e300)))
    assert site.reason == "the gradient is not finite"


def test_a_run_that_turned_to_nan_is_judged_at_its_last_sound_step(tmp_path, monkeypatch):
    monkeypatch.setattr(site_measures, "_FITTED_STEPS", 3)
    with Builder(tmp_path) as run:
        for step in range(20):
            run.record(step, Signal("rnn", "h", decaying(0.8, scale=1 if step < 14 else np.nan)))
    (site,) = open_run(tmp_path).diagnose().sites
    assert (site.step, site.verdict, site.history[-1].verdict) == (13, "vanishing", "unknown")


def test_history_follows_training_across_models_and_restarts(tmp_path):
    with Builder(tmp_path) as run:
        for attempt, step, decay in [(0, 0, 0.5), (0, 10, 0.7), (1, 0, 0.9)]:
            run.record(step, Signal("rnn", "h", decaying(decay)), attempt=attempt)
        run.record(3, Signal("rnn", "h", decaying(1.1)), model="Critic")
    run = open_run(tmp_path)
    net, critic = run.diagnose().sites
    assert [(p.attempt, p.step, p.horizon) for p in net.history] == [
        (0, 0, 7),
        (0, 10, 13),
        (1, 0, 44),
    ]
    assert (net.attempt, net.horizon, critic.model, critic.step) == (1, 44, "Critic", 3)
    assert "Net:rnn forgets after 44 timesteps" in repr(run.diagnose())
    assert "At step 0 of attempt 0 its horizon was 7" in repr(run.diagnose())
    assert [site.horizon for site in run.diagnose(model="Net", attempt=0).sites] == [13]


def test_the_diagnosis_does_not_depend_on_how_rows_are_cut_into_batches(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    with Builder(tmp_path, world_size=3) as run:
        for step in range(8):
            for rank in random.permutation(3).tolist():
                scale = random.uniform(1, 2) * (50 if step == 5 else 1) * (9 if rank == 2 else 1)
                grad = decaying(0.7, 20, scale=scale) * (np.nan if step == 7 else 1)
                run.record(step, *(Signal(s, n, grad) for s in "ab" for n in "hc"), rank=rank)
    whole = open_run(tmp_path).diagnose()
    assert whole.spikes and whole.odd_ranks and whole.first_nonfinite
    monkeypatch.setattr(source, "_BATCH_ROWS", 13)
    monkeypatch.setattr(series, "_ROWS_AT_ONCE", 50)
    assert open_run(tmp_path).diagnose() == whole


@pytest.mark.parametrize(
    ("name", "clipped", "words"),
    [
        ("h", 0, "Start with smaller recurrent weights"),
        ("h", 1, "explodes despite its rules"),
        ("reach.h", 1, "would explode without its rules"),
    ],
)
def test_advice_on_an_explosion_knows_of_rules(tmp_path, name, clipped, words):
    gate = Signal("rnn", "gate.f", decaying(1.0), clipped=clipped)
    grad = decaying(1.1)[::-1] if name == "reach.h" else decaying(1.1)
    judge(tmp_path, Signal("rnn", name, grad), gate)
    assert words in repr(open_run(tmp_path).diagnose())


@pytest.mark.parametrize(
    "last",
    [
        Signal("rnn", "h", decaying(0.8, length=2)),
        # 0 times NaN is NaN, so a poisoned layer above seems to send a loss to every timestep.
        Signal("rnn", "h", np.r_[decaying(np.nan, 59), decaying(1, 1)], enters=tuple(range(60))),
        Signal("rnn", "h", decaying(1, scale=np.nan), np.arange(60)[:, None] < [9, 60]),
    ],
    ids=["stub", "poisoned from above", "poisoned and packed"],
)
def test_a_last_step_that_tells_nothing_does_not_hide_the_verdict(tmp_path, last):
    with Builder(tmp_path) as run:
        run.record(0, Signal("rnn", "h", decaying(0.8)))
        run.record(1, last)
    (site,) = open_run(tmp_path).diagnose().sites
    assert (site.step, site.horizon, site.history[-1].verdict) == (0, 21, "unknown")


def test_a_sequence_can_be_diagnosed_and_drawn_alone(tmp_path):
    judge(tmp_path, Signal("rnn", "h", decaying(0.8)), Signal("rnn", "h", decaying(1), sequence=1))
    run = open_run(tmp_path)
    assert [run.diagnose(sequence=n).sites[0].horizon for n in (0, 1)] == [21, 60]
    np.testing.assert_allclose(run.plot("decay", sequence=0).data[0].y, 0.8 ** np.arange(60))
    with pytest.raises(ValueError, match=r"no such sequence\. It has 0, 1"):
        run.diagnose(sequence=2)
