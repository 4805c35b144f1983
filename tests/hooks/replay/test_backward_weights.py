"""Weights changed through `.data` between the two passes: the replay does as autograd does."""

import pytest
import torch
from torch import nn

from sidecar.hooks._replay.families import family_of
from sidecar.hooks._replay.family import Weights
from sidecar.hooks._replay.layout import Layout
from sidecar.hooks._replay.scan import Incoming, LayerTape, Replay, plain_maths
from sidecar.hooks._replay.weights import input_gradient, weight_gradients
from tests.hooks.oracle import close

LAYERS = {
    "lstm": lambda size: nn.LSTM(3, size),
    "projected": lambda size: nn.LSTM(3, size, proj_size=size - 2),
    "gru": lambda size: nn.GRU(3, size),
    "rnn": lambda size: nn.RNN(3, size),
}


@pytest.mark.parametrize("size", [5, 190], ids=["numpy", "torch"])
@pytest.mark.parametrize("kind", LAYERS)
def test_gates_come_from_the_old_weights_and_products_use_the_new(kind, size):
    layer = LAYERS[kind](size).double()
    x = torch.randn(6, 2, 3, dtype=torch.float64, requires_grad=True)
    h, final = layer(x)
    parameters = list(layer.parameters())
    old = Weights.of([weight.detach().clone() for weight in parameters], True)
    for weight in parameters:
        weight.data += 0.1 * torch.randn_like(weight)
    entering = torch.randn_like(h)
    expected = torch.autograd.grad(h, [x, *parameters], entering)

    family = family_of(layer)
    initial = [torch.zeros_like(state[0]) for state in (final if len(final) == 2 else [final])]
    layout = Layout([2] * 6, None, x.device)
    tape = LayerTape(family, layout, False, old, x.flatten(0, 1), initial, h.flatten(0, 1))
    tape.backward_weights = Weights.of(parameters, True)
    nothing = [None] * len(initial)

    def replayed():
        grads = Replay(tape).backward(Incoming([entering.flatten(0, 1), *nothing[1:]], nothing))
        weights = weight_gradients(grads, True, [True] * len(parameters))
        return [layout.pad(input_gradient(grads)), *weights]

    found = plain_maths(replayed)
    for ours, true in zip(found, expected, strict=True):
        close(ours, true, 1e-10)
