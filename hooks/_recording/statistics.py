"""One row of statistics per timestep: in C for a block in host memory, or else with torch ops."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from sidecar import native
from sidecar.protocol.record import COLUMNS
from sidecar.terms.signals import group_of, is_gradient, is_share

from .._base.devices import as_array, widest_float, with_float64
from .._base.options import Scale
from .._base.private import readable
from .._base.private_kernels import copy_all
from .._replay.scan import joined
from .._signals.blocks import SignalBlock

_ENTERING = COLUMNS.index("entering")
_BY_TIMESTEP = ("values", "mask", "changed", "state", "entering")
_READ_AS_THEY_ARE = (torch.float32, torch.float64, torch.bool)
# How many elements to reduce at a time: what fits the cache, and what a device can spare.
_CPU_ELEMENTS = 1 << 16
_DEVICE_ELEMENTS = 1 << 23
# A variance this small beside the mean's square is lost in their difference.
_FLAT = 1e-6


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
        if self._elements + values.numel() > _DEVICE_ELEMENTS:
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
        return _summarize_with_torch(block, scale, on_host)

    share = is_share(block.signal)
    values = _array_for_c(block.values.unsqueeze(1) if share else block.values)
    mask = changed = state = None
    if block.mask is not None:
        mask = block.mask.numpy(force=True)
    if block.changed is not None:
        changed = _array_for_c(block.changed)
    if block.state is not None:
        state = _array_for_c(block.state)
    divisor = 1.0 if scale is None else float(scale)
    rows = np.empty((len(values), len(COLUMNS)))
    native.STATISTICS.summarize(rows, values, mask, changed, state, block.batch, divisor, share)
    if block.entering is not None:
        rows[:, _ENTERING] = block.entering.numpy(force=True)
    return torch.from_numpy(rows)


def _array_for_c(values: Tensor) -> NDArray[Any]:
    """Real values as `[steps, samples, features]`, of a type that the C code reads."""
    if values.dtype not in _READ_AS_THEY_ARE:
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        values = values.to(torch.promote_types(values.dtype, torch.float32))
    array = as_array(values)
    if array.ndim == 3:
        return array
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


class _Measures(NamedTuple):
    """The columns that come from the gradient's values. The first four cover the finite ones."""

    l2: Tensor
    mean: Tensor
    std: Tensor
    abs_max: Tensor
    zeros: Tensor
    nonfinite: Tensor
    worst_sample: Tensor


def _summarize_with_torch(block: SignalBlock, scale: Scale, on_host: bool) -> Tensor:
    """`summarize` without the C extension. A block that is `on_host` may take a quicker way."""
    share = is_share(block.signal)
    values = _three_axes(block.values.unsqueeze(1) if share else block.values)
    steps, _, features = values.shape
    null = values.new_full((steps,), math.nan, dtype=torch.float64)
    columns = dict.fromkeys(COLUMNS, null)

    mask = None
    if block.mask is None:
        columns["samples"] = torch.full_like(null, block.batch)
    else:
        mask = block.mask.to(values.device)
        columns["samples"] = mask.sum(1, dtype=torch.float64)
    if share:
        columns["count"] = torch.full_like(null, features)
        measures = _measure(values, None, columns["count"], on_host)._replace(worst_sample=null)
    else:
        columns["count"] = columns["samples"] * features
        measures = _measure(values, mask, columns["count"], on_host)
    columns.update(measures._asdict())

    if block.changed is None:
        columns["clipped"] = torch.zeros_like(null)
    else:
        columns["clipped"] = _three_axes(block.changed).sum((1, 2))
    if block.state is not None:
        columns.update(_check_forward(_three_axes(block.state), null, on_host))
    if block.entering is not None:
        columns["entering"] = block.entering.to(values.device)

    rows = torch.stack([columns[name] for name in COLUMNS], 1)
    if isinstance(scale, Tensor):
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
    if scale is not None:
        rows[:, COLUMNS.index("l2") : COLUMNS.index("abs_max") + 1].div_(scale)
    return rows


def _three_axes(values: Tensor) -> Tensor:
    """Real values as `[steps, samples, features]`."""
    values = with_float64(values)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.unsqueeze(-1).flatten(2)


def _measure(values: Tensor, mask: Tensor | None, count: Tensor, on_host: bool) -> _Measures:
    """Measures each timestep, which has `count` values present."""
    if not values.numel():
        zero, null = torch.zeros_like(count), torch.full_like(count, math.nan)
        return _Measures(zero, null, null, null, zero, zero, null)
    if on_host and values.dtype != torch.float64:
        measures = _measure_quickly(values, mask, count)
        if measures is not None:
            return measures
    most_elements = _CPU_ELEMENTS * 4 if values.is_cpu else _DEVICE_ELEMENTS
    most_steps = max(1, most_elements // values[0].numel())
    if len(values) <= most_steps:
        return _measure_carefully(values, mask)
    parts = []
    for first in range(0, len(values), most_steps):
        steps = slice(first, first + most_steps)
        parts.append(_measure_carefully(values[steps], None if mask is None else mask[steps]))
    return _Measures._make(torch.cat(column) for column in zip(*parts, strict=True))


def _measure_carefully(values: Tensor, mask: Tensor | None) -> _Measures:
    """Measures any values. They are divided by their peak first, so that their squares fit."""
    counted = values.isfinite()
    nonfinite = (~counted).sum(2)
    if mask is not None:
        counted &= mask[:, :, None]
    count = counted.sum((1, 2), dtype=torch.float64)
    wide = torch.where(counted, values, 0).to(torch.float64)
    peak = wide.abs().amax((1, 2))
    unit = torch.where(peak > 0, peak, 1)
    wide /= unit[:, None, None]
    norms = vector_norm(wide, dim=2)
    mean = wide.sum((1, 2)) / count
    distances = wide.sub_(mean[:, None, None]).masked_fill_(~counted, 0)
    return _Measures(
        l2=vector_norm(norms, dim=1) * unit,
        mean=mean * unit,
        std=vector_norm(distances, dim=(1, 2)) / count.sqrt() * unit,
        abs_max=torch.where(count > 0, peak, math.nan),
        zeros=((values == 0) & counted).sum((1, 2)),
        nonfinite=nonfinite.sum(1),
        worst_sample=_largest(torch.where(nonfinite > 0, math.inf, norms), mask),
    )


def _measure_quickly(values: Tensor, mask: Tensor | None, count: Tensor) -> _Measures | None:
    """Reads the values fewer times. None if any is not finite, or if they are nearly constant."""
    steps, samples, features = values.shape
    most_steps = min(steps, max(1, _CPU_ELEMENTS // (samples * features)))
    norms, sums = count.new_empty((steps, samples)), torch.empty_like(count)
    peaks, zeros = values.new_empty(steps), torch.zeros_like(count)
    spare_wide = count.new_empty((most_steps, samples, features))
    spare_sizes = values.new_empty((most_steps, samples, features))
    for first in range(0, steps, most_steps):
        rows = slice(first, first + most_steps)
        part = values[rows]
        wide = spare_wide[: len(part)].copy_(part)
        vector_norm(wide, dim=2, out=norms[rows])
        torch.sum(wide, (1, 2), out=sums[rows])
        sizes = torch.abs(part, out=spare_sizes[: len(part)])
        torch.amax(sizes, (1, 2), out=peaks[rows])
        if sizes.amin() == 0:
            zeros[rows] = count[rows] - wide.abs_().sign_().sum((1, 2))
    l2, mean = vector_norm(norms, dim=1), sums / count
    variance = l2 * l2 / count - mean * mean
    if not l2.sum().isfinite() or (variance < _FLAT * mean * mean).any():
        return None
    return _Measures(
        l2=l2,
        mean=mean,
        std=variance.sqrt(),
        abs_max=torch.where(count > 0, peaks.to(torch.float64), math.nan),
        zeros=zeros,
        nonfinite=torch.zeros_like(l2),
        worst_sample=_largest(norms, mask),
    )


def _largest(norms: Tensor, mask: Tensor | None) -> Tensor:
    """At each timestep, the first of the samples present with the largest norm."""
    if mask is not None:
        norms = torch.where(mask, norms, -1)
    return norms.argmax(1)


def _check_forward(state: Tensor, null: Tensor, on_host: bool) -> dict[str, Tensor]:
    """Counts the forward values that are not finite, and finds the first sample with one."""
    if not state.numel() or (on_host and state.sum().isfinite()):
        return {"forward_nonfinite": torch.zeros_like(null)}
    by_sample = (~state.isfinite()).sum(2)
    total = by_sample.sum(1)
    first = (by_sample > 0).to(torch.uint8).argmax(1)
    return {"forward_nonfinite": total, "forward_sample": torch.where(total > 0, first, null)}
