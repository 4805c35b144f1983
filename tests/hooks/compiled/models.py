"""Small recurrent models, and the comparison of a compiled one with its eager self."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from sidecar.hooks import capture, tap

WIDTH = 4


def batch(steps=4, samples=3):
    return torch.randn(steps, samples, WIDTH, generator=torch.Generator().manual_seed(steps))


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, h):
        return self.mix(torch.cat((x, h), 1)).tanh()


class Stepped(nn.Module):
    """Calls a cell in a loop, and reads its last output."""

    def __init__(self, cell, dropout=0.0):
        super().__init__()
        self.cell, self.drop, self.head = cell, nn.Dropout(dropout), nn.Linear(WIDTH, 2)

    def forward(self, x):
        h, outputs = x.new_zeros(x.shape[1:]), []
        state = (h, h) if isinstance(getattr(self.cell, "_orig_mod", self.cell), nn.LSTMCell) else h
        for t in range(len(x)):
            state = self.cell(self.drop(x[t]), state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return self.head(torch.stack(outputs)[-1])


class Bare(nn.Module):
    """A loop with no module."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)

    def forward(self, x):
        h = x.new_zeros(x.shape[1:])
        for x_t in x:
            h = torch.tanh(x_t + h @ self.weight)
        return h


class State(NamedTuple):
    fast: torch.Tensor
    slow: torch.Tensor


class Mixed(nn.Module):
    """Two layers in one loop, then a loop with its state in a tuple and on the module."""

    def __init__(self, has_break=False):
        super().__init__()
        self.lower, self.upper = nn.GRUCell(WIDTH, WIDTH), Elman()
        self.norm, self.decay = nn.BatchNorm1d(WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.has_break = has_break

    def forward(self, x):
        a = b = x.new_zeros(x.shape[1:])
        outputs = []
        for x_t in x:
            a = self.lower(self.norm(x_t), a)
            b = self.upper(a, h=b)
            outputs.append(b)
        outputs = torch.stack(outputs)
        if self.has_break:
            torch._dynamo.graph_break()
        return self.smooth(outputs)

    def smooth(self, x):
        state, self.trace, t = State(x[0] * 0, x[0] * 0), x[0] * 0, 0
        while t < len(x):
            self.trace = self.trace * self.decay + x[t]
            state = State((state.fast * self.decay + self.trace).tanh(), state.slow.sin() + x[t])
            t += 1
        self.trace = None
        return state.fast * state.slow


class Tapped(Bare):
    def forward(self, x):
        h = x.new_zeros(x.shape[1:])
        for x_t in x:
            h = tap(x_t + functional.dropout(h @ self.weight, 0.5), "z").tanh()
        return h


def whole(model, backend="aot_eager", **options):
    model.compile(backend=backend, **options)
    return model


def train(model, run, batches, **options):
    """Each step's records, and everything that training leaves behind. No `options`, no capture."""
    torch.manual_seed(1)
    records = []
    with capture(model, **options) if options else nullcontext(()) as grads:
        for x in batches:
            model.zero_grad()
            run(x).float().square().sum().backward()
            records.append({key: grads[key] for key in grads})
            assert not (options and grads.approximate)
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
    return records, [*model.state_dict().values(), torch.get_rng_state()]


def compare(model, compile_, batches=None, tolerance=1e-5, signals=("state", "reach", "values")):
    """Asserts that a compiled model gives the eager one's records, and returns their keys."""
    batches, twin = batches or [batch(), batch()], copy.deepcopy(model)
    expected, _ = train(model, model, batches, signals=signals)
    found, _ = train(twin, compile_(twin), batches, signals=signals)
    for step, wanted in zip(found, expected, strict=True):
        assert not step.keys() ^ wanted.keys(), step.keys() ^ wanted.keys()
        for key, values in wanted.items():
            assert values.any()
            torch.testing.assert_close(step[key], values, rtol=tolerance, atol=tolerance / 10)
    return set(expected[0])
