"""Calls of one module with different weights are different sequences."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize

from sidecar.hooks import capture
from tests.hooks.models import Elman
from tests.hooks.oracle import Net, close


def frozen(module):
    return {name: weight.detach() + 0.1 for name, weight in module.named_parameters()}


def trained(module):
    return {name: weight.requires_grad_() for name, weight in frozen(module).items()}


def lengths(grads, site):
    return [len(grads.mask(site, sequence=k)) for k in range(grads.sequences(site))]


@pytest.fixture(params=["built in", "custom"])
def net(request):
    return Net(cell=nn.GRUCell(2, 4) if request.param == "built in" else Elman()).double()


@pytest.mark.parametrize("other", [frozen, trained])
def test_an_online_and_a_target_network(other):
    net, x = Net(rnn=nn.LSTM(3, 8)), torch.randn(6, 4, 3)
    with capture(net) as grads:
        for _ in range(2):
            online, (h, _) = net.rnn(x)
            zeros = torch.stack([torch.zeros_like(h), h])[0]  # leads back to the online call
            target, _ = functional_call(net.rnn, other(net.rnn), (x, (zeros, zeros)))
            (online - target).square().mean().backward()
            assert lengths(grads, "rnn.l0") == [6, 6]


@pytest.mark.parametrize("other", [frozen, trained])
def test_two_networks_that_take_turns_and_share_a_buffer(net, other):
    weights, both, states = other(net.cell), torch.zeros(2, 3, 4).double(), ([], [])
    with capture(net) as grads:
        for x in torch.randn(5, 3, 2).double():
            states[0].append(net.cell(x, both[0]))
            both = torch.stack([states[0][-1], both[1]])
            states[1].append(functional_call(net.cell, weights, (x, both[1])))
            both = torch.stack([both[0], states[1][-1]])
            for each in states:
                each[-1].retain_grad()
        both.square().sum().backward()
    assert lengths(grads, "cell") == [5, 5]
    for k, each in enumerate(states):
        close(grads[(*grads.keys()[0], k)], torch.stack([h.grad for h in each]))


def loop(call, steps=4, h=None):
    h = torch.zeros(3, 4).double() if h is None else h
    for _ in range(steps):
        h = call(torch.randn(3, 2).double(), h)
    return h


def test_weights_that_are_made_anew_from_the_same_parameters_stay_one_sequence(net):
    def dropped(*args):
        weights = {k: nn.functional.dropout(w, 0.2) for k, w in net.cell.named_parameters()}
        return functional_call(net.cell, weights, args)

    with capture(net) as grads:
        loop(dropped, h=loop(net.cell)).sum().backward()
    assert lengths(grads, "cell") == [8]


def test_parametrized_weights_stay_one_sequence():
    net = Net(cell=nn.GRUCell(2, 4)).double()
    parametrize.register_parametrization(net.cell, "weight_ih", nn.Dropout(0.2))
    with capture(net) as grads:
        loop(net.cell).sum().backward()
    assert lengths(grads, "cell") == [4]


def test_weights_that_share_only_their_first_tensor_with_the_last_call_stay_one_sequence(net):
    weights = dict(list(trained(net.cell).items())[1:])
    with capture(net) as grads:
        h = loop(lambda *args: functional_call(net.cell, weights, args), h=loop(net.cell))
        h.sum().backward()
    assert lengths(grads, "cell") == [8]
