"""One row of statistics per timestep, reduced on the gradient's device without waiting for it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sidecar.terms.signals import is_share

from .._base.devices import with_float64
from .._base.options import Scale
from .._base.private import readable
from .._signals.blocks import SignalBlock

_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 16, 1 << 23  # at a time: the cache, and spare memory
_FLAT = 1e-6  # a variance this small beside the mean's square is lost in their difference


class _Sums(NamedTuple):
    """Float64, over the finite elements. Each has a row per timestep."""

    l2: Tensor
    mean: Tensor
    std: Tensor
    abs_max: Tensor
    zeros: Tensor
    nonfinite: Tensor
    worst: Tensor


def summarize(block: SignalBlock, scale: Scale) -> Tensor:
    """A block's statistics, `[steps, len(COLUMNS)]`, with the loss scale divided out."""
    share = is_share(block.signal)
    values = _cube(block.values[:, None] if share else block.values)
    steps, _, size = values.shape
    mask = None if block.mask is None else block.mask.to(values.device)

    def constant(value: float) -> Tensor:
        return values.new_full((steps,), value, dtype=torch.float64)

    samples = constant(block.batch) if mask is None else mask.sum(1, dtype=torch.float64)
    count = constant(size) if share else samples * size
    sums = _reduce(values, None if share else mask, count)
    measures = torch.stack(sums[:4], 1)
    if isinstance(scale, Tensor):
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
    if scale is not None:
        measures /= scale
    null = constant(math.nan)
    clipped = constant(0) if block.changed is None else _cube(block.changed).sum((1, 2))
    forward = (null, null) if block.state is None else _forward(_cube(block.state), null)
    entering = null if block.entering is None else block.entering.to(values.device)
    worst = null if share else sums.worst
    rest = (sums.zeros, sums.nonfinite, clipped, worst, *forward, entering)
    return torch.cat((torch.stack((samples, count), 1), measures, torch.stack(rest, 1)), 1)


def _cube(values: Tensor) -> Tensor:
    """Real values as `[steps, samples, features]`."""
    values = with_float64(values)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.unsqueeze(-1).flatten(2)


def _reduce(values: Tensor, mask: Tensor | None, count: Tensor) -> _Sums:
    if not values.numel():
        null = torch.full_like(count, math.nan)
        return _Sums(count, null, null, null, count, count, null)
    if readable(values) and values.dtype != torch.float64:
        sums = _if_all_is_well(values, mask, count)
        if sums is not None:
            return sums
    most = _CPU_ELEMENTS * 4 if values.is_cpu else _DEVICE_ELEMENTS
    stride = max(1, most // values[0].numel())
    parts = [
        _careful(values[k : k + stride], None if mask is None else mask[k : k + stride])
        for k in range(0, len(values), stride)
    ]
    return parts[0] if len(parts) == 1 else _Sums(*map(torch.cat, zip(*parts, strict=True)))


def _careful(values: Tensor, mask: Tensor | None) -> _Sums:
    finite = values.isfinite()
    counted = finite if mask is None else finite & mask[:, :, None]
    bad = (~finite).sum(2)
    zeros = ((values == 0) & counted).sum((1, 2))
    count = counted.sum((1, 2))
    wide = torch.where(counted, values, 0).to(torch.float64)
    peak = wide.abs().amax((1, 2))
    unit = torch.where(peak > 0, peak, 1)
    wide /= unit[:, None, None]  # float64 gradients can overflow when squared, too
    norms = torch.linalg.vector_norm(wide, dim=2)
    mean = wide.sum((1, 2)) / count
    spread = torch.linalg.vector_norm(
        wide.sub_(mean[:, None, None]).masked_fill_(~counted, 0), dim=(1, 2)
    )
    ranking = torch.where(bad > 0, math.inf, norms)
    return _Sums(
        torch.linalg.vector_norm(norms, dim=1) * unit,
        mean * unit,
        spread / count.to(torch.float64).sqrt() * unit,
        torch.where(count > 0, peak, math.nan),
        zeros,
        bad.sum(1),
        (ranking if mask is None else torch.where(mask, ranking, -1)).argmax(1),
    )


def _if_all_is_well(values: Tensor, mask: Tensor | None, count: Tensor) -> _Sums | None:
    """A third of the passes of `_careful`. None if any value is not finite, or all are alike."""
    steps, batch, size = values.shape
    stride = max(1, _CPU_ELEMENTS // (batch * size))
    norms, totals = count.new_empty((steps, batch)), torch.empty_like(count)
    peaks, zeros = values.new_empty(steps), torch.zeros_like(count)
    wide, sizes = count.new_empty((min(stride, steps), batch, size)), None
    for k in range(0, steps, stride):
        rows, part = slice(k, k + stride), values[k : k + stride]
        wide = wide[: len(part)].copy_(part)
        torch.linalg.vector_norm(wide, dim=2, out=norms[rows])
        torch.sum(wide, (1, 2), out=totals[rows])
        sizes = part.abs() if sizes is None else torch.abs(part, out=sizes[: len(part)])
        torch.amax(sizes, (1, 2), out=peaks[rows])
        if sizes.amin() == 0:
            zeros[rows] = count[rows] - wide.abs_().sign_().sum((1, 2))
    l2, mean = torch.linalg.vector_norm(norms, dim=1), totals / count
    square = mean * mean
    variance = l2 * l2 / count - square
    if not l2.sum().isfinite() or (variance < _FLAT * square).any():
        return None
    worst = (norms if mask is None else torch.where(mask, norms, -1)).argmax(1)
    return _Sums(
        l2, mean, variance.sqrt(), peaks.to(torch.float64), zeros, torch.zeros_like(l2), worst
    )


def _forward(state: Tensor, null: Tensor) -> tuple[Tensor, Tensor]:
    """How many forward values are not finite, and the first sample with one."""
    if not state.numel() or (readable(state) and state.sum().isfinite()):
        return torch.zeros_like(null), null
    bad = (~state.isfinite()).sum(2)
    total = bad.sum(1)
    return total, torch.where(total > 0, (bad > 0).to(torch.uint8).argmax(1), null)
