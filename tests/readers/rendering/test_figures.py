"""The numbers in the figures, against the gradients that were recorded."""

import numpy as np
import pytest

from sidecar.readers import compare, open_run
from tests.readers.commands import eventful_run
from tests.readers.synthetic import Builder, Signal, decaying

NORMS = np.linalg.norm(decaying(0.9), axis=(1, 2))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return open_run(eventful_run(tmp_path_factory.mktemp("run"), ["rnn.l0", "<b>"]))


def test_the_heatmap_is_the_log_of_the_aggregate_with_nans_marked(run):
    values, marks = run.plot("heatmap", site="rnn.l0").data
    expected = run.aggregate("rnn.l0", "h").pivot(index="t", columns="step", values="l2")
    np.testing.assert_allclose(values.z[:, :5], np.log10(expected)[[0, 1, 2, 3, 4]], atol=1e-6)
    assert list(values.x) == list(range(6))
    assert (marks.z[:, 5] == 1).all() and np.isnan(marks.z[:, :5]).all()


def test_curves(run):
    np.testing.assert_allclose(run.plot("decay").data[0].y, 0.9 ** np.arange(60))
    shares, horizon = run.plot("horizon").data
    np.testing.assert_allclose(10 ** shares.z[:, 0], 0.9 ** np.arange(60), rtol=1e-5)
    assert horizon.y == (44, 44, 44, 44, 44, None)
    np.testing.assert_allclose(run.plot("gates").data[0].y, NORMS * np.sqrt(2) / 2)
    np.testing.assert_allclose(run.plot("params").data[0].y, NORMS)
    np.testing.assert_allclose(run.plot("ranks").data[1].y[:5], NORMS[-1] * np.r_[1, 1, 1, 50, 1])
    assert run.plot("events").data[0].y == ("not_captured",)


def test_a_title_names_its_site_as_text(run):
    assert run.plot(site="<b>").layout.title.text.startswith("&lt;b&gt;: ")


def test_a_long_sequence_is_binned_without_losing_its_peak_and_restarts_do_not_overlap(tmp_path):
    grad = np.ones((3000, 1, 1))
    grad[1234] = 1000
    with Builder(tmp_path) as builder:
        builder.record(0, Signal("rnn", "h", grad))
        builder.record(0, Signal("rnn", "h", grad[:100]), attempt=1)
    (cells,) = open_run(tmp_path).plot().data
    row = cells.z[:, 0].argmax()
    assert len(cells.z) <= 256 and cells.z[row, 0] == 3
    assert cells.y[row] <= 1234 < cells.y[row + 1]
    assert (np.isfinite(cells.z[:, 1]) == (cells.y < 100)).all()
    assert cells.x == ("0:0", "1:0")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, np.nan, 1e-300, 1e300])
def test_a_gradient_with_nothing_to_draw_gives_an_empty_figure(tmp_path, value):
    with Builder(tmp_path, world_size=2) as builder, np.errstate(all="ignore"):
        signals = [Signal("rnn", name, np.full((5, 1, 1), value)) for name in ("h", "gate.f")]
        for rank in (0, 1):
            builder.record(0, *signals, rank=rank)
    run = open_run(tmp_path)
    assert run.diagnose().to_dict()["sites"][0]["verdict"] == "unknown"
    assert run.plot("heatmap").data[0].z.shape == (5, 1)
    assert np.isnan(run.plot("gates").data[0].y).all()


@pytest.mark.parametrize(
    ("kind", "site", "message"),
    [
        ("pie", None, "Choose from heatmap, horizon"),
        ("decay", "gru", "no site 'gru'. It has rnn"),
        ("decay", "rnn", "--signals state,reach"),
        ("gates", "rnn", "--signals state,gates"),
        ("params", "rnn", "--signals state,params"),
        ("values", "rnn", "--signals state,values --tensors"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_what_it_needs(tmp_path, kind, site, message):
    with Builder(tmp_path) as builder:
        builder.record(0, Signal("rnn", "h", decaying(1.0), enters=None))
    with pytest.raises(ValueError, match=message):
        open_run(tmp_path).plot(kind, site=site)


@pytest.mark.parametrize("restart", [0, 20], ids=["steps go on", "only updates do"])
def test_a_resumed_job_is_drawn_as_one_run(tmp_path, restart):
    with Builder(tmp_path) as builder:
        for attempt, steps in enumerate([range(30), range(20, 50)]):
            for update in steps:
                step, keys = update - attempt * restart, {"update": update, "attempt": attempt}
                builder.metrics(step, 1.0 + attempt, **keys)
                if step % 5 == 0:
                    builder.record(step, Signal("rnn", "h", decaying(0.9)), **keys)
    run = open_run(tmp_path)
    whole, lost, smoothed = run.plot("loss").data
    assert (list(whole.x), list(whole.y)) == (list(range(50)), [1] * 20 + [2] * 30)
    assert list(lost.x) == list(range(20, 30)) and 1 < smoothed.y[20] < 2
    for kind in ("heatmap", "horizon", "ranks"):
        assert list(run.plot(kind).data[0].x) == list(range(0, 50, 5))


def test_a_long_loss_is_pooled_and_keeps_its_peak_norm(tmp_path):
    with Builder(tmp_path) as builder:
        for step in range(2500):
            builder.metrics(step, float(step), grad_norm=7.0 if step == 1234 else 1.0)
    run = open_run(tmp_path)
    loss, norm = run.plot("loss").data[0], run.plot("grad_norm").data[0]
    np.testing.assert_allclose(loss.y, np.arange(0, 2500, 4) + 1.5)
    assert (norm.x[norm.y.argmax()], norm.y.max()) == (1232, 7)


def test_values_are_drawn_beside_their_gradient_and_no_rank_divides_them(tmp_path):
    constants = np.array([2.0, 50.0, 8.0])
    gate, grad = np.tile(np.exp(-1 / constants), (6, 2, 1)), np.arange(1.0, 37).reshape(6, 2, 3)
    signals = {"h": grad, "value.h": -grad / 40, "value.gate.f": gate}
    with Builder(tmp_path, world_size=2, tensors=True) as builder:
        for rank in (0, 1):
            rows = (Signal("rnn", *each) for each in signals.items())
            builder.record(0, *rows, rank=rank)
    run = open_run(tmp_path)
    np.testing.assert_allclose(run.tensor("rnn", "value.gate.f", step=0)[:, 2:], gate, rtol=1e-6)
    means = run.aggregate("rnn", "value.gate.f")["mean"]
    np.testing.assert_allclose(means, gate.mean((1, 2)), rtol=1e-6)
    values, sizes = run.plot("values").data
    np.testing.assert_allclose(values.z, -grad[:, 0].T / 40, rtol=1e-6)
    np.testing.assert_allclose(10**sizes.z, grad[:, 0].T, rtol=1e-5)
    (alone,) = run.plot("value.gate.f").data
    np.testing.assert_allclose(alone.z, gate[:, 0].T, rtol=1e-6)
    np.testing.assert_allclose(run.plot("time_constants").data[0].y, [50, 8, 2], rtol=1e-4)
    assert "Time constants" in run.report().read_text()
    with pytest.raises(ValueError, match=r"has the signal 'value\.c'"):
        run.plot("value.c")


def test_a_comparison_has_a_line_for_each_run(tmp_path):
    for decay in (0.5, 0.9):
        with Builder(tmp_path / str(decay)) as builder:
            builder.record(0, Signal("rnn", "h", decaying(decay)))
    both = compare(tmp_path / "0.5", tmp_path / "0.9")
    np.testing.assert_allclose([line.y[2] for line in both.plot().data[:2]], [0.25, 0.81])
    for kind, site, message in (
        ("pie", None, "Choose from decay"),
        ("decay", "x", "They have rnn"),
    ):
        with pytest.raises(ValueError, match=message):
            both.plot(kind, site=site)
