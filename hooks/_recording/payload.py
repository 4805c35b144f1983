"""Lays a step's statistics and tensors out as the record that the sidecar expects."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
from .sinks import Numbered, StepSink, unscaled
from .sizes import RecordSize
from .statistics import Statistics

_DOUBLE = ("float64", "complex128")


@dataclass(slots=True)
class _Reduced:
    """What is kept of one block."""

    rows: Tensor
    """The statistics."""
    dtype: str
    values: Tensor | None = None
    """The gradients themselves, with `tensors=True`."""
    mask: Tensor | None = None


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


class StatsSink(StepSink[_Reduced]):
    """Keeps each block's statistics, and its values if they are to be stored too."""

    statistics = True

    def __init__(self, problems: Problems, scale: Scale, tensors: bool, entering: bool) -> None:
        super().__init__(problems, scale)
        self._tensors, self.entering = tensors, entering
        self._statistics = Statistics(scale)
        self.size = RecordSize()
        """Counted only with `tensors`. Once it is too large, nothing more is kept."""
        self.measures: list[Measure] = []
        """Those of the step's health check."""

    def expect(self, tape: Tape, signals: SignalChoice) -> None:
        """Counts a tape's size before it is reduced, so that too large a record is never built."""
        if self._tensors:
            self.size.expect_builtins(tape, signals)

    def add(self, block: SignalBlock) -> None:
        if self._tensors:
            self.size.expect_rest_of(block)
        if not self.size.is_too_large:
            super().add(block)

    def keep(self, block: SignalBlock) -> _Reduced:
        values = block.values
        dtype = str(block.dtype or values.dtype).removeprefix("torch.")
        kept = _Reduced(self._statistics.add(block), dtype)
        if self._tensors:
            if values.is_complex():
                values = torch.view_as_real(values.resolve_conj())
            kept.values = unscaled(values, block.signal, self.scale).contiguous()
            if block.mask is not None and not is_share(block.signal):
                kept.mask = block.mask.contiguous()
            elif not is_share(block.signal):
                kept.mask = values.new_ones(values.shape[:2], dtype=torch.bool)
        block.values, block.state, block.changed = kept.rows, None, None  # lets the tensors go
        return kept

    def numbered(self) -> list[Numbered[_Reduced]]:
        self._statistics.finish()
        return super().numbered()

    def lay_out(self) -> Payload:
        """Builds the payload, by giving each kept tensor its offset."""
        numbered, parts = self.numbered(), _Parts(self.scale)
        rows = [*(kept.rows for _, _, kept in numbered), *(each.rows for each in self.measures)]
        offsets = iter(parts.add_together(rows))
        blocks = []
        for block, number, kept in numbered:
            where = (block.site.name, block.signal, number, block.length, block.first)
            place = len(kept.rows), next(offsets), _values(kept, parts)
            blocks.append(Block(*where, *place, is_single=kept.dtype not in _DOUBLE))
        for site, name, values, first_lag in self.measures:
            kind = HEALTH_OF_SITE.kind if first_lag is None else HEALTH_BY_LAG.kind
            first, count = first_lag or 0, len(values)
            blocks.append(
                Block(site, name, 0, first + count, first, count, next(offsets), None, kind)
            )
        samples: dict[str, int] = {}
        for block, _, _ in numbered:
            samples[block.site.name] = max(block.batch, samples.get(block.site.name, 0))
        batch = max(samples.values()) if len(set(samples.values())) == 1 else None
        return Payload(
            tuple(blocks),
            parts.parts,
            parts.size,
            self.is_approximate,
            tuple(self.mismatches),
            batch,
        )


def _values(kept: _Reduced, parts: _Parts) -> Values | None:
    if kept.values is None:
        return None
    wire: Literal["float32", "float64"] = "float32"
    if kept.values.dtype == torch.float64:
        wire = "float64"
    offset = parts.add(kept.values)
    mask_offset = None if kept.mask is None else parts.add(kept.mask)
    return Values(kept.dtype, wire, tuple(kept.values.shape), offset, mask_offset)
