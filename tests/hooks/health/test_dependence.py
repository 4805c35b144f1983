"""The dependence test, against the same test written out in numpy."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.hooks.health.rig import checked, dependence
from tests.hooks.models import CellLoop, Elman
from tests.hooks.oracle import Net


def array(tensor):
    return tensor.detach().cpu().numpy()


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("reads_final_state", [False, True])
def test_both_directions_and_any_lengths(is_packed, reads_final_state, device):
    model = Net(rnn=nn.GRU(3, 5, bidirectional=True)).to(device)
    x = torch.randn(9, 20, 3) * torch.tensor([1, 10, 100]) + 5
    lengths = [9, *torch.randint(2, 10, (19,)).tolist()] if is_packed else [9] * 20
    errors = torch.randn(2, 20, 5) + x[1, :, :1]
    given = pack_padded_sequence(x.to(device), lengths, enforce_sorted=False)
    with checked(model) as checks:
        output, final = model.rnn(given if is_packed else x.to(device))
        if not reads_final_state:
            output = pad_packed_sequence(output)[0] if is_packed else output
            final = torch.stack((output[[n - 1 for n in lengths], range(20), :5], output[0, :, 5:]))
        (final * errors.to(device)).sum().backward()
    for k, (site, order) in enumerate({"rnn.l0": -1, "rnn.l0_reverse": 1}.items()):
        inputs = [array(x)[:length, b][::order] for b, length in enumerate(lengths)]
        expected = dependence(inputs, array(errors[k]), array(final[k]))
        np.testing.assert_allclose(checks[0].values_of(site, "dependence"), expected, atol=2e-3)
        assert checks[0].value(site, "length") == pytest.approx(np.mean(lengths))


def test_each_sample_of_a_padded_cell_loop_counts_from_its_own_origin():
    model, x = CellLoop.like(nn.GRU(2, 4)), torch.randn(8, 16, 2)
    lengths, errors = torch.randint(3, 9, (16,)), torch.randn(16, 4)
    with checked(model) as checks:
        states = model(x)[0][lengths - 1, range(16)]
        (states * errors).sum().backward()
    inputs = [array(x)[:length, b][::-1] for b, length in enumerate(lengths)]
    expected = dependence(inputs, array(errors), array(states))
    found = checks[0].values_of("cell", "dependence")
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-4)


def test_the_outputs_of_a_custom_cell_stand_for_its_inputs():
    model, errors, states = Net(cell=Elman()), torch.randn(16, 4), [torch.zeros(16, 4)]
    with checked(model) as checks:
        for x_t in torch.randn(6, 16, 2):
            states.append(model.cell(x_t, states[-1]))
        (states[-1] * errors).sum().backward()
    inputs = list(array(torch.stack(states[:0:-1], 1)))
    expected = dependence(inputs, array(errors), array(states[-1]))
    np.testing.assert_allclose(checks[0].values_of("cell", "dependence"), expected, atol=1e-4)


def test_a_wide_layer_keeps_a_dependence_through_its_projections():
    model, x = Net(rnn=nn.LSTM(200, 150)), torch.randn(12, 40, 4) @ torch.randn(4, 200)
    with checked(model) as checks:
        (model.rnn(x)[0][-1] * x[2, :, :150]).sum().backward()
    found = checks[0].values_of("rnn.l0", "dependence")
    assert found[9] > 0.8 and np.abs(np.delete(found, 9)).max() < 0.2


def test_a_lag_that_differs_between_samples_shows_in_the_tails():
    model, x = Net(rnn=nn.RNN(2, 8)), torch.zeros(64, 64, 2)
    x[..., 0] = torch.rand(64, 64)
    x[torch.randint(30, (64,)), range(64), 1] = 1
    with checked(model) as checks:
        (model.rnn(x)[0][-1, :, 0] * (x.prod(2).sum(0) - 0.5)).sum().backward()
    assert checks[0].values_of("rnn.l0", "dependence").max() < 0.15
    assert checks[0].values_of("rnn.l0", "dependence.tail")[32] > 0.3


@pytest.mark.parametrize(("stride", "is_carried"), [(6, True), (4, True), (6, False)])
def test_inputs_from_before_the_window(stride, is_carried, device):
    """Windows of 6, which may overlap. The error is the input 13 timesteps back."""
    model, stream = Net(rnn=nn.GRU(2, 8)).to(device), torch.randn(200, 24, 2).to(device)
    state = None
    with checked(model) as checks:
        for end in range(20, 20 + 21 * stride, stride):
            errors = stream[end - 14].repeat(1, 4)
            last = model.rnn(stream[end - 6 : end], state)[0][-1]
            (last * errors).sum().backward()
            with torch.no_grad():
                state = model.rnn(stream[end - 6 : end - 6 + stride], state)[1]
            state = state if is_carried else torch.randn_like(state)
    found = checks[2].values_of("rnn.l0", "dependence")
    lags = int(np.isfinite(found).sum())
    assert (
        lags == (6 + 9 * stride if is_carried else 6) and checks[2].value("rnn.l0", "window") == 6
    )
    inputs = list(array(stream[end - lags : end].flip(0).transpose(0, 1)))
    np.testing.assert_allclose(
        found[:lags], dependence(inputs, array(errors), array(last)), 0, 2e-3
    )
    assert not is_carried or found[13] > 0.9


def test_small_batches_are_pooled_over_checks():
    model, x, errors = Net(rnn=nn.GRU(2, 4)), torch.randn(31, 5, 2, 2), torch.randn(31, 2, 4)
    with checked(model) as checks:
        for batch, error in zip(x, errors, strict=True):
            (model.rnn(batch)[0][-1] * error).sum().backward()
    assert [("rnn.l0", "dependence") in check for check in checks] == [False, True, False, True]
    pooled = torch.cat(list(x[::10]), 1)
    inputs = list(array(pooled.flip(0).transpose(0, 1)))
    expected = dependence(inputs, array(errors[::10].flatten(0, 1)), array(model.rnn(pooled)[1][0]))
    np.testing.assert_allclose(checks[3].values_of("rnn.l0", "dependence"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("draw", "share"),
    [
        (lambda x: torch.randn_like(x), 0),
        (lambda x: x[:, torch.randperm(16)], 1),
        (lambda x: torch.cat((x[:, :4], torch.randn(30, 12, 1)), 1), 0.25),
        (lambda x: x[:, torch.arange(16) % 2], 0),
    ],
    ids=["new", "shuffled", "some", "two kinds"],
)
def test_repeated_samples(draw, share):
    model, x = Net(rnn=nn.LSTM(1, 4)), torch.randn(30, 16, 1)
    with checked(model) as checks:
        for _ in range(11):
            model.rnn(draw(x))[0][-1].sum().backward()
    assert checks[1].value("rnn.l0", "repeated") == share


def test_pooling_brings_the_same_error_to_every_timestep():
    model, errors = Net(rnn=nn.LSTM(1, 4)), torch.randn(10, 32, 4)
    for weights, is_same in ((errors[:1], True), (errors, False)):
        with checked(model) as checks:
            (model.rnn(torch.randn(10, 32, 1))[0] * weights).sum().backward()
        likeness = checks[0].values_of("rnn.l0", "arriving.likeness")[1:]
        np.testing.assert_allclose(likeness, is_same, atol=0.2)
        np.testing.assert_allclose(checks[0].values_of("rnn.l0", "arriving"), 1, atol=0.4)
