"""Lays a step's statistics and tensors out as the record that the sidecar expects."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sidecar.protocol.record import SCALE_BYTES, Block, Values
from sidecar.terms.signals import is_share

from .._base.devices import with_float64
from .._base.options import Scale
from .._signals.blocks import SignalBlock
from .problems import Problems
from .sinks import StepSink, unscaled
from .statistics import summarize


@dataclass(slots=True)
class _Reduced:
    rows: Tensor
    """The statistics."""
    dtype: str
    values: Tensor | None = None
    """The gradients themselves, with `tensors=True`."""
    mask: Tensor | None = None


class Payload(NamedTuple):
    """A record, before its tensors have left their devices."""

    blocks: tuple[Block, ...]
    parts: list[tuple[int, Tensor]]
    """Each tensor with its offset."""
    size: int


class _Parts:
    """Gives each tensor its offset in the payload."""

    def __init__(self, scale: Scale) -> None:
        if not isinstance(scale, Tensor):
            value = math.nan if scale is None else scale
            scale = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.parts = [(0, with_float64(scale).to(torch.float64))]
        self.size = SCALE_BYTES

    def add(self, tensor: Tensor) -> int:
        offset = self.size
        self.size += -(-tensor.nbytes // 8) * 8
        if tensor.numel():
            self.parts.append((offset, tensor))
        return offset


class Reducing(StepSink[_Reduced]):
    """Keeps each block's statistics, and its values if they are to be stored too."""

    statistics = True
    entering = True

    def __init__(self, problems: Problems, scale: Scale, tensors: bool) -> None:
        super().__init__(problems, scale)
        self._tensors = tensors

    def keep(self, block: SignalBlock) -> _Reduced:
        values = block.values
        dtype = str(block.dtype or values.dtype).removeprefix("torch.")
        kept = _Reduced(summarize(block, self.scale), dtype)
        if self._tensors:
            if values.is_complex():
                values = torch.view_as_real(values.resolve_conj())
            kept.values = unscaled(values, self.scale).contiguous()
            if block.mask is not None and not is_share(block.signal):
                kept.mask = block.mask.contiguous()
            elif not is_share(block.signal):
                kept.mask = values.new_ones(values.shape[:2], dtype=torch.bool)
        block.values, block.state, block.changed = kept.rows, None, None  # lets the tensors go
        return kept

    def lay_out(self) -> Payload:
        """Places everything that has been kept."""
        numbered, parts = self.numbered(), _Parts(self.scale)
        # All the statistics of a device go in one copy.
        offsets: dict[int, int] = {}
        for device in dict.fromkeys(kept.rows.device for _, _, kept in numbered):
            here = [kept for _, _, kept in numbered if kept.rows.device == device]
            offset = parts.add(torch.cat([kept.rows for kept in here]))
            for kept in here:
                offsets[id(kept)] = offset
                offset += kept.rows.nbytes
        blocks = []
        for block, number, kept in numbered:
            where = (block.site.name, block.signal, number, block.length, block.first)
            blocks.append(Block(*where, len(kept.rows), offsets[id(kept)], _values(kept, parts)))
        return Payload(tuple(blocks), parts.parts, parts.size)


def _values(kept: _Reduced, parts: _Parts) -> Values | None:
    if kept.values is None:
        return None
    wire: Literal["float32", "float64"] = "float32"
    if kept.values.dtype == torch.float64:
        wire = "float64"
    offset = parts.add(kept.values)
    mask_offset = None if kept.mask is None else parts.add(kept.mask)
    return Values(kept.dtype, wire, tuple(kept.values.shape), offset, mask_offset)
