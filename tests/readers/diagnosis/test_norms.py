"""Samples, sequences and outputs of unlike sizes, none of which may pass for decay or growth."""

import numpy as np
import pytest

from tests.readers.synthetic import Signal, decaying, judge


def reach(lengths, norms, name="reach.h"):
    """`norms` is by steps back and sample."""
    present = np.arange(len(norms))[:, None] < lengths
    return Signal("rnn", name, norms[..., None], present)


@pytest.mark.parametrize("mean", [False, True])
def test_growth_in_each_samples_first_timesteps_does_not_add_up_to_an_explosion(tmp_path, mean):
    lengths = np.linspace(10, 150, 16).round()
    from_start = lengths - np.arange(150)[:, None]
    norms = (1 + 4 * 0.8 ** np.abs(from_start)) / (lengths if mean else 1)
    site = judge(tmp_path, reach(lengths, norms))
    assert (site.verdict, site.decay) == ("stable", pytest.approx(1, abs=0.005))


@pytest.mark.parametrize("size", [lambda n: 1 / n, lambda n: np.where(n < 3, 500, 1)])
def test_very_short_samples_with_large_gradients_do_not_shorten_the_horizon(tmp_path, size):
    lengths = np.array([1, 2, 60, 80])
    site = judge(tmp_path, reach(lengths, 0.9 ** np.arange(80)[:, None] * size(lengths)))
    assert (site.decay, site.horizon) == (pytest.approx(0.9), 44)


def test_the_fall_of_h_at_the_first_step_back_is_kept_when_a_sample_ends_there(tmp_path):
    lengths = np.array([1, 60, 80])
    c = 0.9 ** np.arange(80)[:, None] / lengths
    h = np.concatenate([10 * c[:1], c[1:]])
    site = judge(tmp_path, reach(lengths, h), reach(lengths, c, "reach.c"))
    assert site.horizon == 26  # 0.9**26 * sqrt(2 / 101) = 0.0091


def test_a_mean_over_each_sample_is_undone_even_if_one_ends_at_every_timestep(tmp_path):
    lengths = np.arange(1, 101)
    site = judge(tmp_path, reach(lengths, np.ones((100, 1)) / lengths))
    assert (site.decay, site.verdict) == (pytest.approx(1), "stable")


def test_a_short_sequence_with_a_large_gradient_hides_no_long_one(tmp_path):
    short = Signal("rnn", "h", decaying(0.9, 3, scale=1000))
    grad = decaying(0.9, 80)
    grad[:40] *= 0.5  # a kink, so that no estimate is exact by being straight
    assert judge(tmp_path, short, Signal("rnn", "h", grad, sequence=1)).horizon == 40


def test_an_output_that_only_the_loss_reads_is_not_state(tmp_path):
    logits = Signal("cell", "reach.output.0", decaying(0.0, scale=1000)[::-1])
    site = judge(tmp_path, logits, Signal("cell", "reach.output.1", decaying(1.0)))
    assert (site.verdict, site.horizon, site.signals) == ("stable", 60, ("reach.output.1",))
