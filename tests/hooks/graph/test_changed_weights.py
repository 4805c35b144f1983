"""Weights that are updated through `.data` while a graph is alive: as autograd does, or refused."""

import contextlib

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.readers import open_run
from tests.hooks.oracle import MODES, Net, build, build_cell, close


def subtract(weight):
    weight.data -= 0.5 * weight.grad


def assign(weight):
    weight.data = weight.data - 0.5 * weight.grad


def make(mode, kind, dtype):
    torch.manual_seed(0)
    rnn = build(mode, 3, 4) if kind == "fused" else build_cell(mode, 3, 4)
    return Net(rnn=rnn).to(dtype), torch.randn(4, 5, 2, 3, dtype=dtype)


def train(net, batches, update, states=None):
    """Never detaches the state. `states` gets each of a cell's, with the last pass's gradient."""
    state = None
    for x in batches:
        if isinstance(net.rnn, nn.RNNBase):
            y, state = net.rnn(x, state)
        else:
            outputs = []
            for row in x:
                state = net.rnn(row, state)
                outputs.append(state[0] if isinstance(state, tuple) else state)
                if states is not None:
                    k = len(states)
                    states.append(None)
                    outputs[-1].register_hook(lambda grad, k=k: states.__setitem__(k, grad))
            y = torch.stack(outputs)
        net.zero_grad()
        (y - 1).square().mean().backward(retain_graph=True)
        for weight in net.parameters():
            update(weight)
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def true_states(mode, dtype, update):
    states = []
    train(*make(mode, "cell", dtype), update, states)
    return torch.stack(states)


@pytest.mark.parametrize("signals", ["state", "state,gates"], ids=["read", "replayed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["fused", "cell"])
@pytest.mark.parametrize("mode", MODES)
def test_the_gradients_are_those_of_a_plain_loop(mode, kind, dtype, signals):
    net, batches = make(mode, kind, dtype)
    with capture(net, signals=signals) as grads:
        trained = train(net, batches, subtract)
    assert torch.equal(trained, train(*make(mode, kind, dtype), subtract))
    site = "rnn.l0" if kind == "fused" else "rnn"
    for ours, true in zip(grads[site, "h"], true_states(mode, dtype, subtract), strict=True):
        close(ours, true, 1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("update", [subtract, assign])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["fused", "cell"])
@pytest.mark.parametrize("mode", MODES)
def test_a_clamp_that_never_binds_changes_nothing(mode, kind, dtype, update):
    net, batches = make(mode, kind, dtype)
    with steer(net, clamp("rnn", "h", 1e9)):
        steered = train(net, batches, update)
    plain = train(*make(mode, kind, dtype), update)
    close(steered, plain, 2e-6 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("kind", ["fused", "cell"])
def test_watch_stores_what_autograd_computed(tmp_path, kind):
    net, batches = make("GRU", kind, torch.float64)
    with watch(net, out=tmp_path, every=1, signals="state,gates"):
        train(net, batches, subtract)
    stats = open_run(tmp_path).stats().query("step == 3 and signal == 'h'").sort_values("t")
    true = true_states("GRU", torch.float64, subtract).norm(dim=(1, 2))
    close(torch.tensor(stats.l2.to_numpy()), true, 1e-6)


def change_inside_a_loop(net, x, changes):
    h = None
    for row in x:
        h = net.rnn(row, h)
        if changes:
            net.rnn.weight_hh.data *= 1.1
    net.zero_grad()
    h.sum().backward()
    return net.rnn.weight_hh.grad


def test_a_change_that_begins_late_is_refused_and_then_followed():
    """Calls that were trusted to share their weights did not, and the old values are gone."""
    (net, batches), (plain, _) = (make("GRU", "cell", torch.float64) for _ in range(2))
    with steer(net, clamp("rnn", "h", 1e9)):
        change_inside_a_loop(net, batches[0], False)
        with pytest.raises(RuntimeError, match=r"changed through \.data"):
            change_inside_a_loop(net, batches[1], True)
        plain.load_state_dict(net.state_dict())
        found = change_inside_a_loop(net, batches[2], True)
    close(found, change_inside_a_loop(plain, batches[2], True))


def test_a_second_order_pass_under_rules_is_refused():
    net, batches = make("GRU", "fused", torch.float64)
    with steer(net, clamp("rnn", "h", 1e9)):
        loss = net.rnn(batches[0])[0].sum()
        net.rnn.weight_hh_l0.data *= 2
        with pytest.raises(RuntimeError, match=r"changed through \.data"):
            torch.autograd.grad(loss, list(net.parameters()), create_graph=True)


def test_a_change_between_forward_and_backward_on_each_device(device):
    def gradient(steered):
        net, batches = make("LSTM", "cell", torch.float32)
        net.to(device)
        with steer(net, clamp("rnn", "h", 1e9)) if steered else contextlib.nullcontext():
            state = None
            for row in batches[0].to(device):
                state = net.rnn(row, state)
            net.rnn.weight_hh.data *= 2
            state[0].sum().backward()
        return net.rnn.weight_ih.grad

    close(gradient(True), gradient(False), 1e-5)
