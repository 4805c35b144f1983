"""Parameter shares that are outer products, a few timesteps at a time."""

import torch
from torch import Tensor

from .._replay.arithmetic import matmul
from .._sites.site import Timesteps
from .blocks import SignalBlock, share_elements
from .collector import SitePass


def add_products(
    at: SitePass,
    signal: str,
    timesteps: Timesteps,
    left: Tensor,
    right: Tensor | None,
    batch: int,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """`left` and `right` are `[steps, rows, features]`. Without `right`, it is a bias's share."""
    size = left.shape[-1]
    if right is not None:
        size *= right.shape[-1]
    stride = max(1, share_elements(left) // max(1, size))
    for start in range(0, len(left), stride):
        part = slice(start, start + stride)
        if right is None:
            values = left[part].sum(1)
        else:
            values = matmul(left[part].transpose(1, 2), right[part])
        present = None if mask is None else mask[part]
        where = at.site, signal, timesteps.sequence, timesteps.first + start
        at.sink.add(SignalBlock(*where, values, batch, present, dtype=dtype))
