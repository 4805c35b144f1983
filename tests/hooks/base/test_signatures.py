"""From Python 3.14 on, an annotation is evaluated only when someone asks for it."""

import sys

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer

# The names in these annotations are imported only for type checkers.
SOURCE = """
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2, 2)

    def forward(self, x: Batch, h: State | None = None) -> State:
        return (x + self.mix(h)).tanh()
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_annotations_that_cannot_be_evaluated():
    names = {"nn": nn, "__name__": "example"}
    exec(SOURCE, names)
    cell, states = names["Cell"](), [torch.ones(1, 2)]
    with capture(cell) as grads, steer(cell, clamp("model", "output", 100)):
        for _ in range(4):
            states.append(cell(h=states[-1], x=torch.ones(1, 2)))
        expected = torch.autograd.grad(states[-1].sum(), [*states[1:], cell.mix.weight])[:4]
    assert torch.equal(grads["model", "output"], torch.stack(expected))
