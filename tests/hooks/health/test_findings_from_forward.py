"""Trainings whose findings need the forward pass, or the real gradient in place of `reach`."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.readers import open_run


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


class Neurons(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold, self.v = threshold, 0.0

    def forward(self, current):
        self.v = 0.5 * self.v + current
        return Spike.apply(self.v - self.threshold)


def spiking(threshold):
    """The second of three layers has this threshold."""
    layers = [(nn.Linear(8, 8, bias=False), Neurons(each)) for each in (0.1, threshold, 0.1)]
    model = nn.Sequential(*(each for pair in layers for each in pair))

    def loss():
        for neurons in model[1::2]:
            neurons.v = 0.0
        x = torch.randn(16, 8)
        return (sum(model(x) for _ in range(4)) / 4 - (x > 0).float()).square().mean()

    return model, loss


def windowed(window, loss_in_each=False):
    rnn = nn.GRU(1, 4)

    def loss():
        state, losses = None, []
        for part in torch.randn(12, 16, 1).split(window):
            output, state = rnn(part, state)
            state = state.detach()
            losses.append((output[-1] - torch.randn(16, 4)).square().mean())
        return sum(losses) if loss_in_each else losses[-1]

    return rnn, loss


class Cell(nn.Linear):
    def forward(self, x, h):
        return super().forward(torch.cat([x, h], 1)).tanh()


def checkpointed_latch():
    cell = Cell(5, 4)

    def loss():
        inputs, h = torch.randn(30, 32, 1), torch.zeros(32, 4)
        for x in inputs:
            h = checkpoint(cell, x, h, use_reentrant=False)
        return (h - 10 * inputs[0]).square().mean()

    return cell, loss


CASES = {
    "silent": (lambda: spiking(100.0), {"dead"}),
    "firing": (lambda: spiking(0.1), set()),
    "cut": (lambda: windowed(3), {"truncated"}),
    "whole": (lambda: windowed(12), set()),
    "a loss in each window": (lambda: windowed(3, loss_in_each=True), set()),
    "checkpointed": (checkpointed_latch, {"vanishing"}),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("forward")
    with ExitStack() as handles:
        for name, (make, _) in CASES.items():
            torch.manual_seed(0)
            model, loss = make()
            handles.enter_context(watch(model, out=out, name=name))
            optimizer = torch.optim.Adam(model.parameters(), 1e-3)
            for _ in range(21):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
    return open_run(out)


def warnings_of(run, name):
    return [each for each in run.diagnose(model=name).findings if each.level != "note"]


@pytest.mark.parametrize("name", CASES)
def test_each_gets_its_cause_and_no_other(run, name):
    assert {each.code for each in warnings_of(run, name)} == CASES[name][1]


def test_the_first_silent_layer_is_named(run):
    (finding,) = warnings_of(run, "silent")
    assert finding.site == "3" and "5" in finding.evidence["sites"]


def test_neurons_that_fire_get_a_verdict(run):
    sites = run.diagnose(model="firing").sites
    assert any(site.verdict != "unknown" for site in sites)


def test_the_fix_of_a_cut_window_has_the_whole_length(run):
    (finding,) = warnings_of(run, "cut")
    assert "at least 12 timesteps" in finding.fix and finding.evidence["cut_off"] == 9
