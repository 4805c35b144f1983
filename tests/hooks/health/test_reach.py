"""A check's `reach`, against plain autograd on a loop unrolled by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn

from sidecar.hooks._health import reach as health_reach
from sidecar.hooks._health import sites, windows
from tests.hooks.health.rig import checked
from tests.hooks.models import CellLoop, Elman, Stepped
from tests.hooks.oracle import Case, Net, Tape, cases, reach


def expected_reach(case):
    """By site: the mean share that is left at each lag, and the samples that have that lag."""
    tape = Tape()
    case.unrolled_loss(tape).backward(retain_graph=True)
    for site in dict.fromkeys(site for site, _ in tape.tensors):
        states = torch.cat(list(reach(tape, site, case.lengths).values()), 2)
        norms = states.norm(dim=2).numpy()
        with np.errstate(invalid="ignore"):
            yield site, np.nan_to_num(norms / norms[0]).sum(1)


def summed(check, site, lags):
    """The sum of the samples' shares, in which a sample that has run out counts as 0."""
    found = np.zeros(lags)
    if (site, "reach") in check:
        rows = np.nan_to_num(check.values_of(site, "reach")) * check.samples_of(site, "reach")
        found[: len(rows)] = rows
    return found


@settings(max_examples=20)
@given(cases)
def test_every_form_of_a_fused_module(case):
    case.make()
    with checked(case.net) as checks:
        case.fused_loss().backward()
    for site, expected in expected_reach(case):
        np.testing.assert_allclose(summed(checks[0], site, case.steps), expected, 1e-5, 1e-12)


@pytest.mark.parametrize("layout", ["time", "unsorted"])
def test_in_float32_on_each_device(layout, device):
    case = Case("LSTM", 2, both=True, layout=layout, loss="everything")
    with checked(case.make(torch.float32, device).net) as checks:
        case.fused_loss().backward()
    for site, expected in expected_reach(case.make()):
        np.testing.assert_allclose(summed(checks[0], site, case.steps), expected, 1e-3)


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH"])
@pytest.mark.parametrize("form", ["cells", "masked cells", "stepped"])
def test_loops_over_a_builtin(mode, form, monkeypatch):
    monkeypatch.setattr(sites, "_CALLS_AT_ONCE", 2)
    case = Case(mode, layout="unsorted" if form == "masked cells" else "time").make()
    model = Stepped(case.net.rnn) if form == "stepped" else CellLoop.like(case.net.rnn)
    with checked(model) as checks:
        case._loss(*model(case.x, None, case.lengths)).backward()
    ((_, expected),) = expected_reach(case)
    site = "rnn.l0" if form == "stepped" else "cell"
    np.testing.assert_allclose(summed(checks[0], site, case.steps), expected, 1e-5)


def test_a_custom_cell(device):
    model, x = Net(cell=Elman()).to(device), torch.randn(7, 3, 2).to(device)

    def states():
        found = [x.new_zeros(3, 4)]
        for x_t in x:
            found.append(model.cell(x_t, found[-1]))
        return found[1:]

    with checked(model) as checks:
        torch.stack(states()).square().sum().backward()
    again = states()
    norms = torch.stack(torch.autograd.grad(again[-1].square().sum(), again)).norm(dim=2).flip(0)
    expected = (norms / norms[0]).mean(1).cpu()
    np.testing.assert_allclose(checks[0].values_of("cell", "reach"), expected, 1e-3)


def linear_recurrence(factor, steps, scale=1.0):
    """The reach of a layer whose gradient is multiplied by `factor` at each timestep."""
    model = Net(rnn=nn.RNN(1, 4, bias=False))
    model.rnn.weight_hh_l0.data = factor * torch.eye(4)
    with checked(model) as checks:
        (model.rnn(torch.zeros(steps, 2, 1))[0][-1].sum() * scale).backward()
    return checks[0].values_of("rnn.l0", "reach")


def test_an_overflow_reads_as_the_largest_growth():
    found = linear_recurrence(8.0, 60)
    np.testing.assert_allclose(found[:30], 8.0 ** np.arange(30), 1e-5)
    np.testing.assert_allclose(found[45:], 1e36, 1e-5)


def test_an_origin_near_underflow_gives_no_curve():
    assert np.isnan(linear_recurrence(0.5, 10, scale=1e-30)).all()


def test_a_long_sequence_is_checked_at_its_end(monkeypatch):
    for module in (health_reach, sites, windows):
        monkeypatch.setattr(module, "MOST_TIMESTEPS", 4)
    case = Case("LSTM", steps=11).make()
    with checked(case.net) as checks:
        case.fused_loss().backward()
    ((site, expected),) = expected_reach(case)
    np.testing.assert_allclose(checks[0].values_of(site, "reach"), expected[:4] / 3, 1e-5)


def test_the_samples_of_a_large_batch_take_turns():
    model, x = Net(rnn=nn.GRU(1, 128)), torch.randn(4, 8, 1)
    with checked(model) as checks:
        for _ in range(11):
            model.rnn(x)[0][-1, 1::2].sum().backward()
    assert [check.samples_of("rnn.l0", "reach")[0] for check in checks] == [0, 4]


def test_a_custom_loop_is_followed_at_its_end_and_in_every_third_check(monkeypatch):
    monkeypatch.setattr(sites, "MOST_TIMESTEPS", 3)
    model = Net(cell=Elman())
    with checked(model) as checks:
        for _ in range(61):
            h = torch.zeros(2, 4)
            for x_t in torch.randn(5, 2, 2):
                h = model.cell(x_t, h)
            h.sum().backward()
    assert [len(check.get(("cell", "reach"), ())) for check in checks] == [3, 3, 3, 3, 0, 0, 3]
