"""The parallel scan against a plain loop."""

import torch

from sidecar.hooks._replay.arithmetic import linear_recurrence_
from tests.hooks.oracle import close


def test_a_linear_recurrence_of_every_length():
    for steps in range(1, 70):
        values, factors = torch.randn(2, steps, 3, dtype=torch.float64)
        expected = values.clone()
        for t in range(1, steps):
            expected[t] += factors[t] * expected[t - 1]
        mirrored = values.flip(0)
        linear_recurrence_(mirrored, factors.flip(0), reverse=True)
        linear_recurrence_(values, factors, reverse=False)
        close(mirrored.flip(0), expected, 1e-12)
        close(values, expected, 1e-12)
