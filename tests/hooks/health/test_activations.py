"""Saturated gates and dead units, against the gates of a loop unrolled by hand."""

import pytest
import torch
from torch import nn

from sidecar.hooks._base.private_nodes import RELU, SIGMOID, TANH, activation_output
from tests.hooks.health.rig import checked
from tests.hooks.models import CellLoop, Elman
from tests.hooks.oracle import Net, Tape, build, unroll


def flat_share(tape, site):
    """The share of gates whose slope, by autograd, is under 1% of that at zero."""
    flat = []
    for (name, signal), by_timestep in tape.tensors.items():
        if name == site and signal.startswith("gate."):
            sums = torch.stack(list(by_timestep.values())).detach().requires_grad_()
            is_tanh = signal[-1] in "gnh"
            (slopes,) = torch.autograd.grad(
                (sums.tanh() if is_tanh else sums.sigmoid()).sum(), sums
            )
            flat.append(slopes < 0.01 * (1 if is_tanh else 0.25))
    return torch.stack(flat).float().mean().item()


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH"])
@pytest.mark.parametrize("gain", [1, 12])
def test_saturation_of_a_stack_in_both_directions(mode, gain, device):
    model, tape = Net(rnn=build(mode, 6, 16, num_layers=2, bidirectional=True)), Tape()
    for name, weight in model.named_parameters():
        weight.data *= gain if "_ih" in name else min(gain, 3)
    x = 2 * torch.randn(8, 8, 6)
    unroll(model.rnn, x, tape)
    with checked(model.to(device)) as checks:
        model.rnn(x.to(device))[0].sum().backward()
    for site in ("rnn.l0", "rnn.l0_reverse", "rnn.l1", "rnn.l1_reverse"):
        expected = flat_share(tape, site)
        assert (expected > 0.2) == (gain > 1)
        assert checks[0].value(site, "saturated") == pytest.approx(expected, abs=0.04)
    assert checks[0].value("rnn.l0", "input_size") == pytest.approx(2, rel=0.15)


def test_padding_does_not_hide_saturation():
    model, x = CellLoop.like(nn.LSTM(2, 8)), torch.full((20, 4, 2), 1e5)
    x[5:] = 0
    with checked(model) as checks:
        model(x)[0].sum().backward()
    assert checks[0].value("cell", "saturated") > 0.99


def test_dead_units(device):
    model = Net(rnn=nn.RNN(2, 8, nonlinearity="relu"))
    model.rnn.bias_ih_l0.data = torch.tensor([-50.0] * 3 + [1.0] * 5)
    with checked(model.to(device)) as checks:
        model.rnn(torch.randn(6, 4, 2).to(device))[0].sum().backward()
    assert checks[0].value("rnn.l0", "dead") == 3 / 8


class Rectified(Elman):
    def forward(self, x, h):
        return self.inner(torch.cat([x, h], -1)).relu()


@pytest.mark.parametrize(("kind", "measure"), [(Elman, "saturated"), (Rectified, "dead")])
def test_a_custom_cell(kind, measure, device):
    model, h = Net(cell=kind()), torch.zeros(4, 4, device=device)
    model.cell.inner.bias.data = torch.tensor([-50.0, -50.0, -50.0, 0.5])
    with checked(model.to(device)) as checks:
        for x_t in torch.randn(6, 4, 2).to(device):
            h = model.cell(x_t, h)
        h.sum().backward()
    assert checks[0].value("cell", measure) == 0.75


@pytest.mark.parametrize(("name", "node"), [("sigmoid", SIGMOID), ("tanh", TANH), ("relu", RELU)])
def test_torch_still_keeps_the_output_of_an_activation(name, node):
    output = getattr(torch, name)(torch.randn(3, requires_grad=True))
    assert output.grad_fn.name() == node and activation_output(output.grad_fn).equal(output)
