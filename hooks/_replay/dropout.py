"""The dropout masks between the layers of a stack that ran whole, off the CPU.

cuDNN draws them from a state of its own, and shows them to nobody. But a call on a copy of that
state, taken just before the user's call, should draw the same ones. With weights that make one
layer emit a constant and the next pass its input on, that call's output shows the mask. cuDNN
promises none of this, so whoever uses the masks must check the stack's output with them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._base.devices import send
from .._base.private_kernels import cudnn_rnn
from .family import Family
from .layout import Layout

_CLOSED = -1e4  # the bias of a gate that lets nothing through. It fits in float16


@dataclass(frozen=True, slots=True)
class Dropout:
    """The dropout of one call."""

    probability: float
    state: Tensor | None
    """cuDNN's state before the call. Without it, the masks are not those of training."""
    batch_first: bool

    def masks(
        self, family: Family, layout: Layout, initial: list[Tensor], output: Tensor, seed: int
    ) -> list[Tensor]:
        """What the input of each layer above the first keeps, as booleans `[rows, features]`."""
        directions = output.shape[-1] // initial[0].shape[-1]
        layers = range(1, len(initial[0]) // directions)
        if self.state is not None:
            return [self._probe(family, layout, initial, output, layer) for layer in layers]
        draws = np.random.default_rng(seed).random((len(layers), *output.shape), np.float32)
        return list(send(draws >= self.probability, torch.bool, output.device))

    def apply(self, rows: Tensor, mask: Tensor) -> Tensor:
        """The rows after dropout. Their gradient goes back through it in the same way."""
        return (rows * mask).div_(1 - self.probability or 1)

    def _probe(
        self, family: Family, layout: Layout, initial: list[Tensor], output: Tensor, layer: int
    ) -> Tensor:
        """Has cuDNN run a stack that ends at `layer`, and whose output is 0 where the mask is."""
        assert self.state is not None
        size, hidden = initial[0].shape[-1], initial[-1].shape[-1]
        directions = output.shape[-1] // size
        weights = []
        for site in range((layer + 1) * directions):
            passes_on = site % directions if site >= layer * directions else None
            weights += _probe_weights(family, output, size, hidden, passes_on)
        x = torch.zeros_like(output, memory_format=torch.contiguous_format)
        if not layout.is_packed:
            leading = layout.steps, layout.batch
            x = x.unflatten(0, leading[::-1] if self.batch_first else leading)
        zeros = [x.new_zeros(((layer + 1) * directions, *state.shape[1:])) for state in initial]
        sizes = layout.sizes if layout.is_packed else []
        options = self.batch_first, self.probability, directions == 2, sizes, self.state.clone()
        shown = cudnn_rnn(family.mode, x, zeros, weights, layer + 1, *options)
        return (shown.transpose(0, 1) if self.batch_first else shown).flatten(0, -2) != 0


def _probe_weights(
    family: Family, like: Tensor, size: int, hidden: int, passes_on: int | None
) -> list[Tensor]:
    """One direction with no memory. It emits a constant, or `passes_on` one half of its input."""
    gates, inputs = len(family.gates), like.shape[-1]
    # Gate 1 of an LSTM or a GRU retains the old state, and gate 2 is the new one's candidate.
    candidate = 2 if family.retains else 0
    weight_ih = like.new_zeros((gates, hidden, inputs))
    bias_ih, bias_hh = like.new_zeros((2, gates, hidden))
    if family.retains:
        bias_ih[1].fill_(_CLOSED)
    if passes_on is None:
        bias_ih[candidate].fill_(1)
    else:
        weight_ih[candidate].diagonal(passes_on * size)[:size].fill_(1)
    weights = [weight_ih.flatten(0, 1), like.new_zeros((gates * hidden, size))]
    weights += [bias_ih.flatten(), bias_hh.flatten()]
    if size != hidden:
        weights.append(torch.eye(size, hidden, dtype=like.dtype, device=like.device))
    return weights
