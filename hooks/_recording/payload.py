"""Lays a step's statistics and tensors out as the record that the sidecar expects."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sidecar.protocol.record import (
    HEALTH_BY_LAG,
    HEALTH_OF_SITE,
    SCALE_BYTES,
    Block,
    Layout,
    Values,
)
from sidecar.terms.signals import is_share

from .._base.devices import with_float64
from .._base.options import Scale
from .._signals.blocks import SignalBlock
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .problems import Problems
from .sinks import StepSink, unscaled
from .sizes import RecordSize
from .statistics import Statistics

_DOUBLE = (torch.float64, torch.complex128)


class Measure(NamedTuple):
    """Some rows of the `health` table."""

    site: str
    name: str
    rows: Tensor
    """Float64 `[lags, 2]`: `samples` and `value`. A row with no samples is absent."""
    first_lag: int | None
    """None for a measure of the whole site, which has one row."""


class Payload(NamedTuple):
    """A record, before its tensors have left their devices."""

    blocks: tuple[Block, ...]
    parts: list[tuple[int, Tensor]]
    """Each tensor with its offset."""
    size: int
    approximate: bool
    mismatches: tuple[Tensor, ...]
    """If any of these booleans on a device is true, it is approximate too."""
    samples: int | None
    """How many samples the sites have, if they all have the same number."""

    def with_block(self, layout: Layout, rows: Tensor) -> "Payload":
        """The same record with one more block, which belongs to no site."""
        block = Block("", "", 0, len(rows), 0, len(rows), self.size, None, layout.kind)
        parts, size = [*self.parts, (self.size, rows)], self.size + rows.nbytes
        return self._replace(blocks=(*self.blocks, block), parts=parts, size=size)


class _Parts:
    """Gives each tensor its offset in the payload."""

    def __init__(self, scale: Scale) -> None:
        if not isinstance(scale, Tensor):
            value = math.nan if scale is None else scale
            scale = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.parts = [(0, with_float64(scale).to(torch.float64))]
        self.size = SCALE_BYTES

    def add(self, tensor: Tensor) -> int:
        """Places a contiguous tensor, and returns its offset."""
        offset = self.size
        self.size += -(-tensor.nbytes // 8) * 8
        if tensor.numel():
            self.parts.append((offset, tensor))
        return offset

    def add_together(self, tensors: list[Tensor]) -> list[int]:
        """Places float64 tensors so that all those of a device leave it in one copy."""
        offsets = [0] * len(tensors)
        for device in dict.fromkeys(tensor.device for tensor in tensors):
            here = [k for k, tensor in enumerate(tensors) if tensor.device == device]
            offset = self.add(torch.cat([tensors[k].reshape(-1) for k in here]))
            for k in here:
                offsets[k] = offset
                offset += tensors[k].nbytes
        return offsets


class StatsSink(StepSink):
    """The sink of `watch`. Each block's `values` become a row of statistics for each timestep."""

    statistics = True

    def __init__(self, problems: Problems, scale: Scale, tensors: bool, entering: bool) -> None:
        super().__init__(problems, scale)
        self._tensors, self.entering = tensors, entering
        self._statistics = Statistics(scale)
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        """With `tensors`: the values and the mask to store, by the `id` of their block."""
        self.size = RecordSize()
        """Counted only with `tensors`. Once it is too large, nothing more is kept."""
        self.measures: list[Measure] = []
        """The results of the step's health check, which travel in the same record."""

    def expect(self, tape: Tape, signals: SignalChoice) -> None:
        """Counts a tape's size before it is reduced, so that too large a record is never built."""
        if self._tensors:
            self.size.expect_builtins(tape, signals)

    def add(self, block: SignalBlock) -> None:
        if self._tensors:
            self.size.expect_rest_of(block)
        if self.size.is_too_large:
            return
        rows = self._statistics.add(block)
        if self._tensors:
            self._gradients[id(block)] = _values_and_mask(block, self.scale)
        block.dtype = block.dtype or block.values.dtype
        block.values, block.state, block.changed = rows, None, None  # lets the tensors go
        self.blocks.append(block)

    def numbered(self) -> list[tuple[SignalBlock, int]]:
        self._statistics.finish()
        return super().numbered()

    def lay_out(self) -> Payload:
        """Builds the payload, by giving each kept tensor its offset."""
        numbered, parts = self.numbered(), _Parts(self.scale)
        rows = [*(block.values for block, _ in numbered), *(each.rows for each in self.measures)]
        offsets = iter(parts.add_together(rows))
        blocks = []
        samples: dict[str, int] = {}
        for block, number in numbered:
            where = (block.site.name, block.signal, number, block.length, block.first)
            place = len(block.values), next(offsets), self._place_gradient(block, parts)
            blocks.append(Block(*where, *place, is_single=block.dtype not in _DOUBLE))
            samples[block.site.name] = max(block.batch, samples.get(block.site.name, 0))
        for site, name, values, first_lag in self.measures:
            kind = HEALTH_OF_SITE.kind if first_lag is None else HEALTH_BY_LAG.kind
            first, count = first_lag or 0, len(values)
            blocks.append(
                Block(site, name, 0, first + count, first, count, next(offsets), None, kind)
            )
        batch = max(samples.values()) if len(set(samples.values())) == 1 else None
        mismatches = tuple(self.mismatches)
        return Payload(
            tuple(blocks), parts.parts, parts.size, self.is_approximate, mismatches, batch
        )

    def _place_gradient(self, block: SignalBlock, parts: _Parts) -> Values | None:
        if not self._tensors:
            return None
        values, mask = self._gradients[id(block)]
        return Values(
            str(block.dtype).removeprefix("torch."),
            "float64" if values.dtype == torch.float64 else "float32",
            tuple(values.shape),
            parts.add(values),
            None if mask is None else parts.add(mask),
        )


def _values_and_mask(block: SignalBlock, scale: Scale) -> tuple[Tensor, Tensor | None]:
    """A block's gradient as `tensors=True` stores it. That of a parameter has no mask."""
    values = block.values
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    values = unscaled(values, block.signal, scale).contiguous()
    if is_share(block.signal):
        return values, None
    if block.mask is None:
        return values, values.new_ones(values.shape[:2], dtype=torch.bool)
    return values, block.mask.contiguous()
