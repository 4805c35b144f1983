"""Modules that break what a simpler tracer would assume."""

import functools
import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, rule, steer, tap
from tests.hooks.models import Elman, OneNodeCell, Tagger
from tests.hooks.oracle import Net, close

X = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0))


def loop(cell, state, inputs=X):
    for x in inputs:
        state = cell(x, state)
    return state


def test_a_subclass_that_agrees_with_lstm_cell_only_at_first_keeps_its_own_maths():
    class Peephole(nn.LSTMCell):
        def forward(self, x, state):
            h, c = torch.lstm_cell(x, state, *self.parameters())
            return h + state[1], c

    net, zeros = Net(cell=Peephole(2, 4)), torch.zeros(3, 4)
    expected = loop(net.cell, (zeros, zeros))[0]
    with steer(net, clamp("cell", "state", 1e9)), capture(net) as grads:
        h = loop(net.cell, (zeros, zeros))[0]
        h.sum().backward()
    assert torch.equal(h, expected) and ("cell", "output.0") in grads


def test_a_one_node_cell_that_stops_agreeing_is_an_error():
    class Drifting(OneNodeCell):
        def forward(self, x, state):
            return super().forward(x, (2 * state[0], state[1]))

    net, zeros = Net(cell=Drifting(2, 4)), torch.zeros(3, 4)
    with steer(net, clamp("cell", "c", 1)), pytest.raises(RuntimeError, match="and then did not"):
        loop(net.cell, (zeros, zeros))


def test_a_module_that_writes_to_a_dict_that_it_is_given():
    class Writer(Elman):
        def forward(self, x, state):
            state["h"] = super().forward(x, state["h"]) * state["gain"]
            return state["h"]

    def run():
        state = {"h": torch.zeros(3, 4), "gain": gain}
        for x in X:
            net.cell(x, state)
        assert state["gain"] is gain
        return torch.autograd.grad(state["h"].sum(), [gain, *net.parameters()])

    net, gain = Net(cell=Writer()), torch.ones(4, requires_grad=True)
    expected = run()
    with steer(net, clamp("cell", "inputs", 1e9)):
        for ours, theirs in zip(run(), expected, strict=True):
            close(ours, theirs, 1e-6)


class PassesOn(Elman):
    def forward(self, x, state):
        return super().forward(x, state[0]) + state[1], state[1]


def test_a_tensor_that_every_call_passes_on():
    net, source = Net(cell=PassesOn()), torch.ones(3, 4, requires_grad=True)

    def run():
        source.grad = None
        loop(net.cell, (torch.zeros(3, 4), source * 1), X[:3])[1].sum().backward()
        return source.grad

    with steer(net, rule("cell", "output.1", lambda grad, at: grad / (2 if at.t == 1 else 1))):
        assert run().eq(0.5).all()
    with capture(net) as grads, pytest.warns(match="output.1: every call returns the same"):
        sum(loop(net.cell, (torch.zeros(3, 4), source * 1))).sum().backward()
    assert grads.keys() == [("cell", "output.0")]


class Tapped(nn.Linear):
    def forward(self, x):
        return tap(super().forward(x), "y")


def test_a_tap_belongs_to_the_model_around_it():
    a, b = Tapped(2, 1), Tapped(2, 1)
    with steer(a, clamp("y", "output", 0)):
        (a(X) + b(X)).sum().backward()
        with capture(a) as of_a, capture(b) as of_b:
            (a(X) + b(X)).sum().backward()
    assert not a.bias.grad.any() and b.bias.grad.item() == 30
    assert not of_a["y", "output"].any() and of_b["y", "output"].eq(1).all()


def test_a_pattern_leaves_an_in_place_activation_alone():
    model = Tagger("custom")
    model.fc = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with steer(model, clamp("*", "all", 0)):
        model(X).sum().backward()
    assert model.fc[0].bias.grad.any() and not model.rnn.inner.bias.grad.any()


def test_an_input_keeps_its_number_when_another_appears():
    class Masked(Elman):
        def forward(self, x, mask=None, h=None):
            return super().forward(x, h)

    net, h = Net(cell=Masked()), torch.ones(3, 4, requires_grad=True)
    with steer(net, clamp("cell", "input.1", 0)):
        for mask in (None, torch.ones(3)):
            net.cell(X[0], mask, h).sum().backward()
    assert not h.grad.any()


def test_a_module_that_calls_itself():
    class Recursive(Elman):
        def forward(self, xs):
            h = self(xs[:-1]) if len(xs) > 1 else torch.zeros(3, 4)
            return super().forward(xs[-1], h)

    net, plain = Net(cell=Recursive()), Net(cell=Elman())
    plain.load_state_dict(net.state_dict())
    with capture(net, signals="state,params") as actual:
        net.cell(X).sum().backward()
    with capture(plain, signals="state,params") as expected:
        loop(plain.cell, torch.zeros(3, 4)).sum().backward()
    assert set(actual) == set(expected)
    for key in expected:
        close(actual[key], expected[key], 1e-6)


def test_a_state_in_a_plain_object():
    class State:
        def __init__(self, h):
            self.h = h

    class Boxing(Elman):
        def forward(self, x, state):
            return State(super().forward(x, state.h))

    net = Net(cell=Boxing())
    with capture(net) as grads:
        loop(net.cell, State(torch.zeros(3, 4))).h.sum().backward()
    assert grads["cell", "output"].shape == (5, 3, 4) and grads["cell", "output"][-1].eq(1).all()


def test_a_reentrant_checkpoint_inside_a_cell():
    class Thrifty(Elman):
        def forward(self, x, h):
            return checkpoint(super().forward, x, h, use_reentrant=True) + self.inner.bias

    net = Net(cell=Thrifty())
    with capture(net, signals="params") as grads:
        loop(net.cell, torch.zeros(3, 4, requires_grad=True)).sum().backward()
    for name, parameter in net.cell.named_parameters():
        assert grads["cell", f"param.{name}"].flatten(1).any(1).all()
        close(grads["cell", f"param.{name}"].sum(0), parameter.grad, 1e-5)


def test_calls_under_no_grad_inside_a_reentrant_checkpoint_are_no_timesteps():
    def peeking(x, h):
        with torch.no_grad():
            net.cell(x, h)
        return net.cell(x, h)

    net, start = Net(cell=nn.GRUCell(2, 4)), torch.zeros(3, 4, requires_grad=True)
    with capture(net) as expected:
        loop(peeking, start).sum().backward()
    with capture(net) as actual:
        loop(lambda *args: checkpoint(peeking, *args, use_reentrant=True), start).sum().backward()
    close(actual["cell", "h"], expected["cell", "h"], 1e-6)


def test_a_cached_parametrization_joins_no_calls_and_has_a_share_in_each():
    net = Net(cell=Elman())
    nn.utils.parametrizations.weight_norm(net.cell.inner)
    with capture(net, signals="state,params") as grads, parametrize.cached():
        chains = [loop(net.cell, torch.zeros(3, 4)) for _ in range(2)]
        net.cell.inner.weight.retain_grad()
        sum(chains).sum().backward()
        total = net.cell.inner.weight.grad
    shares = [grads["cell", "param.inner.weight", number] for number in range(2)]
    assert [len(share) for share in shares] == [5, 5] and shares[0].flatten(1).any(1).all()
    close(sum(shares).sum(0), total, 1e-5)


def test_reach_of_a_custom_cell_ignores_rules():
    model = Tagger("custom")
    with capture(model, signals="reach") as expected:
        model(X)[-1].sum().backward()
    with steer(model, clamp("rnn", "output", 1e-3)), capture(model, signals="reach") as actual:
        model(X)[-1].sum().backward()
    close(actual["rnn", "reach.output"], expected["rnn", "reach.output"], 1e-6)


def test_a_shared_module_answers_to_either_path_and_frozen_weights_have_no_share():
    rnn = nn.GRU(2, 3)
    rnn.weight_ih_l0.requires_grad_(False)
    with capture(net := Net(a=rnn, b=rnn), sites="b.l0", signals="param.weight*") as grads:
        net.a(X)[0].sum().backward()
    assert grads.keys() == [("b.l0", "param.weight_hh")]


def test_an_ensemble_under_vmap_is_left_alone():
    model = Tagger("custom")
    weights = {name: torch.stack([p.detach()] * 2) for name, p in model.named_parameters()}
    with capture(model):
        both = vmap(lambda w: functional_call(model, w, (X,)))(weights)
    close(both[1], model(X), 1e-6)


def test_the_wrapper_keeps_the_signature_and_a_cloudpickle_loads_without_us(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(nn.Linear):
        def forward(self, data, gain=2):
            return data * gain

    with capture(model := Local(1, 1)):
        assert inspect.getfullargspec(model.forward).args == ["self", "data", "gain"]
        (tmp_path / "model").write_bytes(cloudpickle.dumps(model))
    load = (
        "import sys, pickle; sys.modules['sidecar'] = None; print(pickle.load(sys.stdin.buffer)(3))"
    )
    with open(tmp_path / "model", "rb") as file:
        done = subprocess.run([sys.executable, "-c", load], stdin=file, capture_output=True)
    assert done.stdout == b"6\n", done.stderr


@pytest.mark.parametrize("nested", [False, True])
def test_a_bare_tensor_given_to_a_reentrant_checkpoint(nested):
    def twice(z, w):
        return z * w * w

    def segment(z, w):
        return checkpoint(twice, z, w, use_reentrant=True) if nested else twice(z, w)

    w, x = torch.ones(2, requires_grad=True), torch.tensor([3.0, 5.0])
    with capture({"w": w}) as grads:
        (checkpoint(segment, x * w, w, use_reentrant=True) * w).sum().backward()
    assert grads["w", "param"].tolist() == [[3, 5]] * 4


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_residual_added_in_place_under_a_rule(kind):
    def gradient():
        x = net.fc(torch.ones(2, 4, 3))
        x += net.rnn(x)[0]
        return torch.autograd.grad(x.square().sum(), net.rnn.weight_ih_l0)[0]

    net = Net(fc=nn.Linear(3, 3), rnn=kind(3, 3, batch_first=True))
    expected = gradient()
    with steer(net, clamp("rnn", "h", 1e9)):
        close(gradient(), expected, 1e-5)


def test_a_forward_replaced_on_the_instance_is_named_only_if_it_hides_a_loop():
    def run():
        h = torch.zeros(3, 4)
        for x in torch.randn(4, 3, 2):
            h = net.cell(x, h)
        h.sum().backward()

    net = Net(cell=Elman())
    net.forward = lambda: None
    with capture(net) as grads:
        run()
    assert grads.keys() == [("cell", "output")]
    net.cell.forward = functools.partial(inspect.unwrap(Elman.forward), net.cell)
    with capture(net), pytest.warns(match="replaced on the instance"):
        run()
    with steer(net, clamp("cell", "output", 1)), pytest.raises(RuntimeError, match="the instance"):
        run()


def test_another_librarys_checkpoint_is_one_use_of_a_bare_tensor():
    class CheckpointFunction(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: 3 * w)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    w = torch.ones(1, requires_grad=True)
    with capture({"w": w}) as grads:
        (CheckpointFunction.apply(w) + 2 * w).backward()
    assert grads["w", "param"].tolist() == [[3], [2]]
