"""A model on the GPU, and the two things to compare it with: an unwatched twin and the oracle."""

import copy

import torch
from torch import nn

from tests.hooks.models import CellLoop
from tests.hooks.oracle import Tape, build, close, unroll

FORMS = ["LSTM", "GRU", "LSTMCell", "GRUCell"]


class Model(nn.Module):
    """A stack of two layers, which cuDNN runs, or a loop over a fused cell."""

    def __init__(self, form, dropout=0.0):
        super().__init__()
        self.mode, self.is_cell = form.removesuffix("Cell"), form.endswith("Cell")
        self.layers = 1 if self.is_cell else 2
        rnn = build(self.mode, 2, 4, num_layers=self.layers, dropout=dropout)
        self.rnn = CellLoop.like(rnn) if self.is_cell else rnn
        self.path = "rnn.cell" if self.is_cell else "rnn"
        self.states = "hc" if self.mode == "LSTM" else "h"

    def forward(self, x, *state):
        """The outputs, and then each final state."""
        if self.is_cell:
            output, state = self.rnn(x, state or None)
        else:
            output, state = self.rnn(x, state[0] if len(state) == 1 else state or None)
        return (output, state) if isinstance(state, torch.Tensor) else (output, *state)

    def site(self, layer):
        return self.path if self.is_cell else f"rnn.l{layer}"


def make(form, device, dtype=torch.float64, dropout=0.0):
    """A model, its twin with the same weights, and an input of 6 timesteps."""
    model = Model(form, dropout)
    twin = copy.deepcopy(model)
    x = torch.randn(6, 3, 2).to(device, dtype).requires_grad_()
    return model.to(device, dtype), twin.to(device, dtype), x


def loss_of(output):
    return (output.to(torch.promote_types(output.dtype, torch.float32)) - 0.5).square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def same(actual, expected, tolerance=1e-9):
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, tolerance)


class Oracle:
    """The model as it is now, unrolled by hand on the CPU in float64."""

    def __init__(self, model, change=None):
        self.model, self.tape = model, Tape(change)
        self.rnn = build(model.mode, 2, 4, num_layers=model.layers).double()
        with torch.no_grad():
            for ours, theirs in zip(self.rnn.parameters(), model.parameters(), strict=True):
                ours.copy_(theirs)

    def __call__(self, x, **options):
        return unroll(self.rnn, x.cpu().double(), self.tape, **options)[0]

    def backward(self, x, **options):
        loss_of(self(x.detach(), **options)).backward()
        return self

    def states(self):
        """The gradient of each state, by the model's site and signal."""
        return {
            (self.model.site(layer), signal): self.tape[f"rnn.l{layer}", signal]
            for layer in range(self.model.layers)
            for signal in self.model.states
        }

    def check(self, grads, tolerance=1e-9):
        for key, expected in self.states().items():
            close(grads[key], expected, tolerance, str(key))
