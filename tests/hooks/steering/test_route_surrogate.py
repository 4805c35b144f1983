import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, route, steer, surrogate, tap
from tests.hooks.oracle import Net, close


def test_problem_3_a_fixed_point_under_no_grad():
    torch.manual_seed(0)
    target, initial = torch.rand(10), nn.Parameter(torch.rand(10))
    net = Net(step=nn.Linear(10, 10))
    net.initial = initial
    with steer(net, route("step", "input", t=-1, to=net.initial)):
        z = net.initial
        with torch.no_grad():
            for _ in range(5):
                z = net.step(z)
        nn.functional.mse_loss(net.step(z), target).backward()
    norms = [p.grad.norm().item() for p in (initial, net.step.weight, net.step.bias)]
    assert norms == pytest.approx([0.1674456, 0.2527035, 0.3748074], abs=2e-7)


@pytest.mark.parametrize(("signal", "t"), [("c", 0), ("h", -2), ("input", 1)])
def test_a_route_out_of_a_fused_module_sums_over_the_batch(device, signal, t):
    net, to = Net(rnn=nn.LSTM(3, 3)).to(device), torch.zeros(3, device=device, requires_grad=True)
    with steer(net, route("rnn", signal, t, to=to)), capture(net, signals=signal) as grads:
        net.rnn(torch.randn(4, 2, 3, device=device))[0].sum().backward()
    close(to.grad, grads["rnn.l0", signal][t].sum(0), 1e-6)


@pytest.mark.parametrize(
    ("t", "size", "message"), [(3, 2, "has 1 timesteps"), (0, 5, r"t=0 has the shape \[2\]")]
)
def test_a_route_that_cannot_be_followed_raises(t, size, message):
    net = Net(step=nn.Linear(2, 2))
    to = torch.zeros(size, requires_grad=True)
    with steer(net, route("step", t=t, to=to)), pytest.raises(ValueError, match=message):
        net.step(torch.ones(2)).sum().backward()


class Sample(nn.Module):
    def forward(self, probabilities):
        return torch.multinomial(probabilities, 1).float()


def score(grad, at):
    (probabilities,) = at.inputs
    chosen = nn.functional.one_hot(at.output.long().squeeze(-1), probabilities.shape[-1])
    return chosen / probabilities * grad


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_problem_4_each_call_uses_its_own_sample(device, scale):
    net = Net(fc=nn.Linear(3, 5), sample=Sample()).to(device)
    x = torch.randn(6, 3, device=device)
    with steer(net, surrogate("sample", score), loss_scale=scale):
        indices = [net.sample(net.fc(x_t).softmax(-1)) for x_t in x]
        (scale * sum((t + 1) * index for t, index in enumerate(indices))).backward()
    assert len({index.item() for index in indices}) > 1
    actual = [parameter.grad / scale for parameter in net.parameters()]
    net.zero_grad()
    # one_hot / p is the gradient of log p at the sample.
    logs = net.fc(x).log_softmax(-1)
    sum((t + 1) * logs[t, int(index.item())] for t, index in enumerate(indices)).backward()
    for ours, parameter in zip(actual, net.parameters(), strict=True):
        close(ours, parameter.grad, 1e-5)


def test_a_surrogate_replaces_the_true_gradient_and_rules_follow_it():
    net, x = Net(fc=nn.Linear(2, 2)), torch.ones(2, requires_grad=True)
    rules = surrogate("fc", lambda grad, at: grad * torch.tensor([1, 9])), clamp("fc", "input", 4)
    with steer(net, *rules), capture(net, sites="fc", signals="inputs") as grads:
        net.fc(x).sum().backward()
    assert x.grad.tolist() == [1, 4] == grads["fc", "input"].flatten().tolist()
    assert net.fc.bias.grad.tolist() == [1, 1]


def test_a_surrogate_makes_a_gradient_where_there_was_none():
    net, seen = Net(sample=Sample()), []
    with steer(net, surrogate("sample", lambda g, at: seen.append(at.t) or score(g, at))):
        net.sample(torch.tensor([0.5, 0.5])).backward()
    assert seen == [0]


def test_a_surrogate_of_the_wrong_shape_or_on_integers_raises():
    class Argmax(nn.Module):
        def forward(self, x):
            return x.argmax()

    net, p = Net(sample=Sample(), best=Argmax()), torch.tensor([0.5, 0.5], requires_grad=True)
    with steer(net, surrogate("sample", lambda g, at: g), surrogate("best", score)):
        with pytest.raises(ValueError, match=r"site 'sample', signal 'input', t=0 returned the"):
            net.sample(p).backward()
        with pytest.raises(TypeError, match="floating-point"):
            net.best(p)


def test_a_route_whose_timestep_gets_no_gradient_raises():
    net, to = Net(step=nn.Linear(2, 2)), torch.zeros(2, requires_grad=True)
    with steer(net, route("step", to=to)), pytest.raises(RuntimeError, match="reached t=-1"):
        z = net.step(torch.ones(2))
        net.step(z)
        z.sum().backward()


def test_a_surrogate_under_a_reentrant_checkpoint():
    def run(x):
        return net.sample(net.fc(x).softmax(-1))

    net, x, found = Net(fc=nn.Linear(3, 5), sample=Sample()), torch.ones(3, requires_grad=True), []
    with steer(net, surrogate("sample", score)):
        for call in (run, lambda x: checkpoint(run, x, use_reentrant=True)):
            torch.manual_seed(1)
            net.zero_grad()
            call(x).backward()
            found.append(net.fc.weight.grad)
    close(*found, 1e-6)


def solve(net, x):
    z = net.initial
    with torch.no_grad():
        for _ in range(3):
            z = net.step(z) + x
    return net.step(z).square().sum()


@pytest.mark.parametrize("how", ["summed", "in turn", "after an unused one"])
def test_each_search_for_a_fixed_point_has_its_own_last_step(how):
    net, inputs = Net(step=nn.Linear(2, 2)), torch.randn(2, 2)
    net.initial = nn.Parameter(torch.ones(2))
    with steer(net, route("step", to=net.initial)):
        for x in inputs:
            solve(net, x).backward()
        expected, net.initial.grad = net.initial.grad, None
        unused = solve(net, torch.ones(2)) if how == "after an unused one" else None
        losses = [solve(net, x) for x in inputs]
        for loss in losses if how == "in turn" else [sum(losses)]:
            loss.backward()
    close(net.initial.grad, expected, 1e-6)
    assert unused is None or unused.requires_grad


def test_a_route_out_of_a_stack_must_name_its_layer():
    net, to = Net(rnn=nn.GRU(3, 3, 2, bidirectional=True)), torch.zeros(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"several layers. Name one: rnn.l0, rnn.l0_reverse"):
        steer(net, route("rnn", to=to))
    x = torch.randn(4, 2, 3, requires_grad=True)
    with steer(net, route("rnn.l0*", t=1, to=to)):
        net.rnn(x)[0].sum().backward()
    close(to.grad, x.grad[1].sum(0), 1e-6)


def test_an_input_that_only_a_rule_gives_a_gradient_is_recorded():
    net, to = Net(step=nn.Linear(2, 1), sample=Sample()), torch.zeros(2, requires_grad=True)
    rules = route("step", to=to), surrogate("sample", lambda g, at: at.inputs[0] * g)
    with steer(net, *rules), capture(net, sites="step,sample", signals="inputs") as grads:
        (net.step(torch.ones(2)) + 2 * net.sample(torch.tensor([0.25, 0.75]))).backward()
    close(grads["step", "input"][0], net.step.weight)
    assert grads["sample", "input"].flatten().tolist() == [0.5, 1.5]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_route_out_of_a_tap(checkpointed):
    def loop(w):
        z = tap(torch.ones(2), "z")
        for _ in range(3):
            z = tap(z * w, "z")
        return z

    w, to = torch.full((2,), 2.0, requires_grad=True), torch.zeros(2, requires_grad=True)
    with steer({"w": w}, route("z", "output", t=0, to=to)):
        (checkpoint(loop, w, use_reentrant=True) if checkpointed else loop(w)).sum().backward()
    assert to.grad.tolist() == [8, 8] and w.grad.tolist() == [12, 12]
