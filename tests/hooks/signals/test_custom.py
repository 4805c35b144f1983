"""Modules that are not built in, taps and bare tensors."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.func import functional_call

from sidecar.hooks import capture, tap
from tests.hooks.models import Elman
from tests.hooks.oracle import Net, Tape, close


def noted(tape, module, t, *inputs):
    """One call with copies of the parameters and inputs, whose gradients are this call's alone."""
    weights = {name: tape("cell", f"param.{name}", t, p) for name, p in module.named_parameters()}
    inputs = [tape("cell", f"input.{k}", t, x) for k, x in enumerate(inputs)]
    return functional_call(module, weights, tuple(inputs))


class ConvLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, x, h, c):
        i, f, g, o = self.conv(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


def test_a_convolutional_lstm_is_found_without_being_named(device):
    net = Net(cell=ConvLstm()).to(device, torch.float64)
    x = torch.randn(4, 2, 1, 5, 5, dtype=torch.float64, device=device, requires_grad=True)
    start = [x.new_zeros(2, 2, 5, 5).requires_grad_() for _ in "hc"]
    with capture(net, signals="all") as grads:
        state, loss = start, 0
        for x_t in x:
            state = net.cell(x_t, *state)
            loss = loss + state[0].square().sum()
        loss.backward()
    tape, state, loss = Tape(), start, 0
    for t, x_t in enumerate(x):
        state = noted(tape, net.cell, t, x_t, *state)
        for k, part in enumerate(state):
            part.register_hook(lambda g, t=t, k=k: tape.seen["out", k].update({t: g}))
        loss = loss + state[0].square().sum()
    loss.backward()
    expected = tape.grads()
    for k in range(2):
        expected["cell", f"output.{k}"] = torch.stack([tape.seen["out", k][t] for t in range(4)])
    assert set(grads) == set(expected)
    for key, values in expected.items():
        close(grads[key], values, what=str(key))


@dataclass
class Memory:
    h: torch.Tensor
    steps: int = 0


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.query = nn.GRUCell(4, 4), nn.Linear(4, 4)

    def forward(self, word, *, memory=None, keys):
        h = word * 0 if memory is None else memory["state"].h
        weights = (keys @ self.query(h)[..., None]).softmax(1)
        return {"state": Memory(self.cell(word + (weights * keys).sum(1), h))}, weights


def test_nested_and_keyword_tensors_keep_their_numbers_when_the_first_state_is_none():
    net = Net(decoder=Attending()).double()
    words = torch.randn(3, 2, 4).double().requires_grad_()
    keys = [torch.randn(2, 5, 4).double().requires_grad_() for _ in words]
    memory, states = None, []
    with capture(net, signals="all") as grads:
        for word, key in zip(words, keys, strict=True):
            memory, _ = net.decoder(keys=key, word=word, memory=memory)
            states.append(memory["state"].h)
            states[-1].retain_grad()
        states[-1].sum().backward()
    assert {site for site, _ in grads} == {"decoder", "decoder.cell"}
    close(grads["decoder", "output.0"], torch.stack([h.grad for h in states]))
    close(grads["decoder", "input.0"], words.grad)
    close(grads["decoder", "input.2"], torch.stack([key.grad for key in keys]))
    close(grads["decoder", "input.1"][1:], torch.stack([h.grad for h in states[:-1]]))
    for name, parameter in net.decoder.named_parameters():
        close(grads["decoder", f"param.{name}"].sum(0), parameter.grad, what=name)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad.div_((1 + ctx.saved_tensors[0].abs()) ** 2)


class Neuron(nn.Module):
    """No parameters, and its state is kept on the module."""

    v = 0.0

    def forward(self, current):
        self.v = 0.9 * self.v + current
        return Spike.apply(self.v - 1)


def test_a_spiking_neuron_is_a_site_and_the_layers_around_it_are_not():
    net = Net(fc=nn.Linear(2, 3), lif=Neuron(), out=nn.Linear(3, 1), act=nn.Tanh()).double()
    currents, spikes = [], []
    with capture(net, signals="state,inputs", loops=False) as grads:
        for x in torch.randn(5, 2, 2).double():
            currents.append(net.fc(x))
            currents[-1].retain_grad()
            spikes.append(net.lif(currents[-1]))
        sum(net.act(net.out(spike)).sum() for spike in spikes).backward()
    assert grads.keys() == [("lif", "output"), ("lif", "input")]
    close(grads["lif", "input"], torch.stack([current.grad for current in currents]))
    expected = [net.out.weight * (1 - net.out(spike).tanh() ** 2) for spike in spikes]
    close(grads["lif", "output"], torch.stack(expected))


@pytest.mark.parametrize(("calls", "found"), [(2, False), (3, True)])
def test_a_linear_iterated_to_a_fixed_point(calls, found):
    net, z = Net(step=nn.Linear(3, 3)), torch.ones(3)
    with capture(net) as grads:
        for _ in range(calls):
            z = net.step(z)
        z.sum().backward()
    assert (("step", "output") in grads) == found
    if found:
        close(grads["step", "output"][1], net.step.weight.sum(0)[None], 1e-6)


def test_an_inner_module_is_a_site_only_if_its_sequence_is_longer():
    class Pondering(nn.Module):
        def __init__(self):
            super().__init__()
            self.once, self.twice = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, h):
            return self.twice(self.twice(self.once(h)))

    net, h = Net(cell=Pondering()), torch.ones(1, 2)
    with capture(net) as grads:
        for _ in range(3):
            h = net.cell(h)
        h.sum().backward()
    assert {site: len(grads[site, signal]) for site, signal in grads} == {
        "cell": 3,
        "cell.twice": 6,
    }


@pytest.mark.parametrize("autocast", [False, True])
def test_shares_are_per_call_and_change_no_bit(autocast):
    """Autocast casts each weight once, and every call uses that one cast."""
    net, x = Net(cell=Elman(), readout=nn.Linear(4, 1)), torch.randn(5, 3, 2)

    def run():
        net.zero_grad()
        h, loss = torch.zeros(3, 4), 0
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            for x_t in x:
                h = net.cell(x_t, h)
                loss = loss + net.readout(h).float().sum()
        loss.backward()
        return [parameter.grad for parameter in net.parameters()]

    plain = run()
    with capture(net, signals="all,reach") as grads:
        assert all(map(torch.equal, run(), plain))
    shares = grads["cell", "param.inner.weight"]
    assert {site for site, _ in grads} == {"cell"} and shares.flatten(1).any(1).all()
    close(shares.sum(0), plain[0], 0.02 if autocast else 1e-6)


@pytest.mark.parametrize("shape", [(2, 3), (2, 5, 3)], ids=["plain", "view"])
def test_an_output_changed_in_place(shape):
    net, start = Net(step=nn.Linear(3, 3)).double(), torch.randn(shape).double()
    with capture(net) as grads:
        z = start
        for _ in range(3):
            z = net.step(z).relu_()
        z.sum().backward()
    tape, z = Tape(), start
    for t in range(3):
        z = tape("step", "output", t, net.step(z)).relu()
    z.sum().backward()
    close(grads["step", "output"], tape["step", "output"])


def test_a_gradient_that_becomes_a_grad_is_kept_as_it_was():
    net, shift = Net(step=nn.Linear(2, 2)), torch.zeros(4, requires_grad=True)
    with capture(net, sites=["step"]) as grads:
        ((net.step(torch.ones(2, 2)) + shift.view(2, 2)) * 3).sum().backward()
    shift.grad.zero_()
    assert grads["step", "output"].eq(3).all()


def test_reach_of_a_custom_cell_must_be_asked_for_by_name():
    net, x = Net(cell=Elman()).double(), torch.randn(5, 2, 2).double()
    lengths, fired = torch.tensor([3, 5]), []
    net.cell.inner.weight.register_hook(fired.append)

    def run():
        h, states = x.new_zeros(2, 4), []
        for t, x_t in enumerate(x):
            states.append(net.cell(x_t, h))
            h = torch.where((t < lengths)[:, None], states[-1], h)
        return states, sum((s.sum(1) * (t < lengths)).sum() for t, s in enumerate(states))

    with capture(net, signals="all") as grads:
        run()[1].backward()
    assert ("cell", "reach.output") not in grads
    with capture(net, signals="reach") as grads:
        run()[1].backward()
    assert len(fired) == 2
    assert grads.mask("cell").sum(0).tolist() == [3, 5]
    for b, length in enumerate(lengths.tolist()):
        states = run()[0][:length]
        expected = torch.stack(torch.autograd.grad(states[-1][b].sum(), states))[:, b].flip(0)
        close(grads["cell", "reach.output"][:length, b], expected)


def test_problem_1_four_shares_of_a_bare_tensor():
    w, x = torch.ones(2, 1, requires_grad=True), torch.tensor([[2.0], [5.0]])
    with capture({"w": w}, signals="params") as grads:
        z = w * x
        for _ in range(3):
            z *= w
        z.sum().backward()
    assert torch.equal(grads["w", "param"], x.expand(4, 2, 1))


def test_problem_2_a_linear_on_a_whole_sequence(device):
    net = Net(rnn=nn.LSTM(6, 32, 3), fc=nn.Linear(32, 3)).to(device)
    with capture(net, sites=["fc"], signals="all", time_dim={"fc": 0}) as grads:
        hidden = net.rnn(torch.randn(200, 1, 6, device=device))[0]
        hidden.retain_grad()
        y = net.fc(hidden)
        y.square().sum().backward()
    assert {signal: list(grads["fc", signal].shape) for _, signal in grads} == {
        "output": [200, 1, 3],
        "input": [200, 1, 32],
        "param.weight": [200, 3, 32],
        "param.bias": [200, 3],
    }
    close(grads["fc", "output"], 2 * y, 1e-6)
    close(grads["fc", "input"], hidden.grad, 1e-6)
    close(grads["fc", "param.weight"], 2 * y.transpose(1, 2) * hidden, 1e-5)


@pytest.mark.parametrize(("time_dim", "batch_dim"), [(1, None), (0, None), (-2, 0)])
def test_any_module_on_a_whole_sequence(time_dim, batch_dim):
    head = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LayerNorm(4), nn.Linear(4, 2)).double()
    net, x = Net(head=head), torch.randn(5, 6, 3).double()
    dims = {"time_dim": {"head": time_dim}, "batch_dim": batch_dim}
    with capture(net, signals="state,params", **dims) as grads:
        y = head(x)
        y.square().sum().backward()
    close(grads["head", "output"], 2 * y.movedim(time_dim, 0))
    for t, x_t in enumerate(x.unbind(time_dim)):
        alone = copy.deepcopy(head)
        alone.zero_grad()
        alone(x_t).square().sum().backward()
        for name, parameter in alone.named_parameters():
            close(grads["head", f"param.{name}"][t], parameter.grad, what=name)


def test_batch_dim_moves_the_samples_first():
    net, z = Net(step=nn.Linear(3, 3)), torch.randn(4, 2, 3)
    with capture(net, batch_dim={"step": 1}) as grads:
        net.step(net.step(net.step(z))).sum().backward()
    assert grads["step", "output"].shape == (3, 2, 4, 3)


def test_a_tensor_without_the_time_axis_is_named():
    class Layer(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y.mean(0)

    net = Net(layer=Layer(3, 4))
    with (
        pytest.warns(match=r"output.1: its shape \[2, 4\]"),
        capture(net, time_dim={"layer": 0}) as g,
    ):
        sum(part.sum() for part in net.layer(torch.randn(5, 2, 3))).backward()
    assert g.keys() == [("layer", "output.0")]


def test_tap_in_a_functional_loop():
    w, z = torch.tensor([0.5, 2.0], requires_grad=True), torch.ones(2, requires_grad=True)
    assert tap(z, "z") is z
    with capture({"w": w}, sites=["z"], signals="state,reach") as grads:
        for _ in range(3):
            z = tap(z, "z") * w
        z.sum().backward()
    expected = torch.stack([w**3, w**2, w])[:, None]
    assert torch.equal(grads["z", "output"], expected)
    assert torch.equal(grads["z", "reach.output"], expected.flip(0))


def test_a_tap_inside_a_model_can_be_named_before_it_has_run():
    class Tapped(nn.Linear):
        def forward(self, z):
            for _ in range(2):
                z = tap(z @ self.weight, "inner " + "state")
            return z

    model = Tapped(2, 2)
    with capture(model, sites="inner state") as grads:
        model(torch.ones(3, 2)).sum().backward()
    assert grads["inner state", "output"].shape == (2, 3, 2)
