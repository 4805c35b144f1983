"""One row of statistics per timestep: in C for a block in host memory, or else with torch ops."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidecar import native
from sidecar.protocol.record import COLUMNS
from sidecar.terms.signals import group_of, is_gradient, is_share

from .._base.devices import as_array, widest_float
from .._base.options import Scale
from .._base.private import readable
from .._base.private_kernels import copy_all
from .._replay.scan import joined
from .._signals.blocks import SignalBlock
from .torch_statistics import DEVICE_ELEMENTS, summarize_with_torch

_ENTERING = COLUMNS.index("entering")
_BY_TIMESTEP = ("values", "mask", "changed", "state", "entering")
_READ_AS_THEY_ARE = (torch.float32, torch.float64, torch.bool)


class Statistics:
    """Summarises the blocks of one pass. On a GPU, blocks of one shape share their kernels."""

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._waiting: dict[Hashable, list[tuple[SignalBlock, Tensor]]] = {}
        self._elements = 0

    def add(self, block: SignalBlock) -> Tensor:
        """Returns the tensor for a block's statistics. `finish` fills it in, at the latest."""
        values = block.values
        if values.is_cpu or widest_float(values.device) is not torch.float64:
            return summarize(block, self._scale)
        if self._elements + values.numel() > DEVICE_ELEMENTS:
            self.finish()
        rows = values.new_empty((len(values), len(COLUMNS)), dtype=torch.float64)
        tensors = (getattr(block, name) for name in _BY_TIMESTEP)
        kinds = [None if t is None else (t.shape[1:], t.dtype, t.device) for t in tensors]
        likeness = group_of(block.signal), block.batch, *kinds
        self._waiting.setdefault(likeness, []).append((replace(block), rows))
        self._elements += values.numel()
        return rows

    def finish(self) -> None:
        """Summarises the waiting blocks. Those of one shape are joined along time, as one block."""
        waiting, self._waiting, self._elements = self._waiting, {}, 0
        for alike in waiting.values():
            blocks, rows = map(list, zip(*alike, strict=True))
            whole = blocks[0]
            for name in _BY_TIMESTEP:
                if getattr(whole, name) is not None:
                    setattr(whole, name, joined([getattr(block, name) for block in blocks]))
            copy_all(rows, list(summarize(whole, self._scale).split(list(map(len, rows)))))


def summarize(block: SignalBlock, scale: Scale) -> Tensor:
    """A block's statistics, `[steps, len(COLUMNS)]`, with the loss scale divided out.

    They are on the block's device, and the host does not wait for them.
    """
    on_host = readable(block.values)
    scale = scale if is_gradient(block.signal) else None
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
