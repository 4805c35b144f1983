"""One row of statistics per timestep: in C for a block in host memory, or else with torch ops."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidecar import native
from sidecar.protocol.record import COLUMNS
from sidecar.terms.signals import is_share

from .._base.arrays import as_array
from .._base.options import Scale
from .._base.private import readable
from .._signals.blocks import SignalBlock
from .torch_statistics import summarize_with_torch

_ENTERING = COLUMNS.index("entering")
_READ_AS_THEY_ARE = (torch.float32, torch.float64, torch.bool)


def summarize(block: SignalBlock, scale: Scale) -> Tensor:
    """A block's statistics, `[steps, len(COLUMNS)]`, with the loss scale divided out.

    They are on the block's device, and the host does not wait for them.
    """
    on_host = readable(block.values)
    if native.STATISTICS is None or not on_host:
        return summarize_with_torch(block, scale, on_host)

    share = is_share(block.signal)
    values = _cube(block.values.unsqueeze(1) if share else block.values)
    mask = changed = state = None
    if block.mask is not None:
        mask = block.mask.numpy(force=True)
    if block.changed is not None:
        changed = _cube(block.changed)
    if block.state is not None:
        state = _cube(block.state)
    divisor = 1.0 if scale is None else float(scale)
    rows = np.empty((len(values), len(COLUMNS)))
    native.STATISTICS.summarize(rows, values, mask, changed, state, block.batch, divisor, share)
    if block.entering is not None:
        rows[:, _ENTERING] = block.entering.numpy(force=True)
    return torch.from_numpy(rows)


def _cube(values: Tensor) -> NDArray[Any]:
    """Real values as `[steps, samples, features]`, of a type that the C code reads."""
    if values.dtype not in _READ_AS_THEY_ARE:
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        values = values.to(torch.promote_types(values.dtype, torch.float32))
    array = as_array(values)
    if array.ndim == 3:
        return array
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))
