"""Ways to copy and wrap a model. Each has a class of its own, and prints its largest gradient."""

import copy
import gc
import json
import sys

import torch
from torch import nn

TASKS, T = 12, 6
largest = {}


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(3, 4), nn.Linear(4, 1)

    def features(self, x):
        return self.rnn(x)[0][-1]

    def loss(self):
        return 100 * (self.out(self.features(torch.randn(T, 2, 3))) - 1).square().mean()

    def forward(self):
        return self.loss()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, h):
        return self.mix(h).tanh()


class Wrapper(nn.Module):
    """As an ODE solver puts around the user's function, anew for each solve."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


def unroll(step):
    h = torch.ones(2, 4)
    for _ in range(T):
        h = step(h)
    return h


class Looping(Learner):
    def __init__(self):
        super().__init__()
        self.rnn = Cell()

    def features(self, x):
        return unroll(self.rnn)


class Solving(Looping):
    def features(self, x):
        return unroll(Wrapper(self.rnn))


def new(name, base=Learner):
    return type(name, (base,), {})()


def note(name, *modules):
    grads = [each.grad for module in modules for each in module.rnn.parameters()]
    largest[name] = max(largest.get(name, 0), *(grad.abs().max().item() for grad in grads))


def clone(module):
    """A copy whose parameters are functions of the original's, made past every hook of torch."""
    twin = module.__new__(type(module))
    twin.__dict__ = dict(vars(module))
    twin._parameters = {name: each.clone() for name, each in module._parameters.items()}
    twin._modules = {name: clone(child) for name, child in module._modules.items()}
    if isinstance(twin, nn.RNNBase):
        twin._init_flat_weights()
    return twin


def per_task(name, call, base=Learner):
    net = new(name, base)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(TASKS):
        fast = copy.deepcopy(net)
        call(fast).backward()
        note(name, fast)
        optimizer.step()
        with torch.no_grad():
            net()


def together():
    net = new("Together")
    for _ in range(TASKS):
        copies = [copy.deepcopy(net) for _ in range(3)]
        sum(each.loss() for each in copies).backward()
        note("Together", *copies)


def gone_before_backward():
    net = new("Gone")
    for _ in range(TASKS):
        fast = copy.deepcopy(net)
        loss, weight = fast(), fast.rnn.weight_hh_l0
        del fast
        loss.backward()
        largest["Gone"] = max(largest.get("Gone", 0), weight.grad.abs().max().item())


def kept():
    net = new("Kept")
    copies = [copy.deepcopy(net) for _ in range(TASKS - 1)]
    for fast in (*copies, copies[0]):
        fast.zero_grad()
        fast.loss().backward()
        note("Kept", fast)


def loaded():
    net = new("Loaded")
    for _ in range(TASKS):
        fast = type(net)()
        fast.load_state_dict(net.state_dict())
        fast().backward()
        note("Loaded", fast)


def functional(name, make):
    net = new(name)
    for _ in range(TASKS):
        net.zero_grad()
        make(net)().backward()
        note(name, net)
        with torch.no_grad():
            net()


def patched(net):
    import higher

    return higher.monkeypatch(net, copy_initial_weights=False)


def side_by_side(name, make, steps=TASKS):
    models = make(new(name))
    for _ in range(steps):
        sum(each() for each in models).backward()
        note(name, *models)
        for each in models:
            each.zero_grad()


def with_optimizers(template):
    models = [copy.deepcopy(template) for _ in range(2)]
    with_optimizers.kept = template, [torch.optim.SGD(each.parameters()) for each in models]
    return models


def copied_after_a_step(net):
    net().backward()
    net.zero_grad()
    return [net, copy.deepcopy(net)]


def solving():
    net = new("Solver", Solving)
    for _ in range(TASKS):
        net.zero_grad()
        net().backward()
        note("Solver", net)


def wrapped():
    net = new("Inner")
    for _ in range(TASKS):
        net.zero_grad()
        Wrapper(net)().backward()
        note("Wrapper", net)


def many():
    """Counts the objects that are alive after few copies, and after many."""
    net, counts = new("Many"), []
    for task in range(140):
        Wrapper(copy.deepcopy(net))().backward()
        if task in (19, 139):
            gc.collect()
            counts.append(len(gc.get_objects()))
    largest["objects"] = counts


def every_way():
    per_task("Method", lambda fast: fast.loss())
    per_task("Called", lambda fast: fast())
    per_task("Parts", lambda fast: 100 * fast.rnn(torch.randn(T, 2, 3))[0].sum())
    per_task("Custom", lambda fast: fast(), Looping)
    together()
    gone_before_backward()
    kept()
    loaded()
    functional("Cloned", clone)
    functional("Patched", patched)
    side_by_side("Built", lambda net: [net, type(net)()])
    side_by_side("Twins", lambda net: [net, copy.deepcopy(net)])
    side_by_side("Ensemble", with_optimizers)
    side_by_side("Late", copied_after_a_step, 20)
    solving()
    wrapped()


if __name__ == "__main__":
    torch.manual_seed(0)
    (many if "many" in sys.argv else every_way)()
    print(json.dumps(largest))
