"""Bounds the memory that recording takes in a long or wide loop.

Holding every timestep's state and gradient would take the memory that a checkpoint saves. So once a
forward pass has kept `MOST_KEPT_BYTES`, each further state is replaced by a `StateSummary`, and the
gradients are reduced in chunks of `CHUNK_BYTES` while backward runs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.private import readable

MOST_KEPT_BYTES = 8 << 20
CHUNK_BYTES = 2 << 20
SAMPLED_TIMESTEPS = 4096
"""How many of a large sequence's last timesteps have a `sample`."""
_SAMPLED_ROWS, _SAMPLED_FEATURES = 64, 64


class StateSummary(NamedTuple):
    """What is kept in place of a forward state, whose first axis is the batch."""

    nonfinite: Tensor | None
    """For each sample, how many elements are NaN or infinite. None if it is known that none are."""
    sample: Tensor | None
    """A small part of it, for a health check."""

    @classmethod
    def of(cls, state: Tensor, with_sample: bool) -> "StateSummary":
        """Summarises a state. It does not wait for a device."""
        rows = as_rows(state.detach())
        nonfinite = None
        if not (readable(rows) and rows.is_floating_point() and math.isfinite(rows.sum())):
            nonfinite = rows.shape[1] - rows.isfinite().sum(1)
        return cls(nonfinite, small_sample(rows) if with_sample else None)


def as_rows(tensor: Tensor) -> Tensor:
    """A tensor as `[samples, features]`. One with fewer than two axes is a single sample."""
    return tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)


def small_sample(tensor: Tensor) -> Tensor:
    """A copy of the first few samples, with evenly spaced features."""
    rows = as_rows(tensor)
    stride = max(1, -(-rows.shape[1] // _SAMPLED_FEATURES))
    return rows[:_SAMPLED_ROWS, ::stride].clone(memory_format=torch.contiguous_format)
