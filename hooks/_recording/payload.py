"""Lays a step's statistics and tensors out as the record that the sidecar expects."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sidecar.protocol.record import SCALE_BYTES, Block, Values
from sidecar.terms.signals import is_share

from .._base.options import Scale
from .._collect.pieces import Piece
from .capture import unscaled
from .recorder import Recorder, Take
from .statistics import summarize


@dataclass(slots=True)
class _Reduced:
    rows: Tensor
    dtype: str
    values: Tensor | None = None
    mask: Tensor | None = None


class Reducing(Take):
    statistics = True

    def __init__(self, recorder: Recorder, scale: Scale, tensors: bool) -> None:
        super().__init__(recorder, scale)
        self._tensors = tensors

    def keep(self, piece: Piece) -> _Reduced:
        values = piece.values
        dtype = str(piece.dtype or values.dtype).removeprefix("torch.")
        kept = _Reduced(summarize(piece, self.scale), dtype)
        if self._tensors:
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            kept.values = unscaled(values, self.scale).contiguous()
            if not is_share(piece.signal):
                everyone = values.new_ones(values.shape[:2], dtype=torch.bool)
                kept.mask = everyone if piece.mask is None else piece.mask.contiguous()
        piece.values, piece.state, piece.changed = kept.rows, None, None  # lets the tensors go
        return kept

    def lay_out(self) -> tuple[tuple[Block, ...], list[tuple[int, Tensor]], int]:
        """The blocks, the tensors with their offsets, and the size of the payload."""
        numbered = self.numbered()
        scale = self.scale
        if not isinstance(scale, Tensor):
            scale = torch.tensor(
                math.nan if scale is None else scale, dtype=torch.float64, device="cpu"
            )
        parts, size = [(0, scale.to(torch.float64))], SCALE_BYTES

        def place(tensor: Tensor) -> int:
            nonlocal size
            offset, size = size, size + -(-tensor.nbytes // 8) * 8
            return offset

        # All the statistics of a device go in one copy.
        offsets: dict[int, int] = {}
        for device in dict.fromkeys(kept.rows.device for _, _, kept in numbered):
            here = [kept for _, _, kept in numbered if kept.rows.device == device]
            parts.append((size, torch.cat([kept.rows for kept in here])))
            offsets |= {id(kept): place(kept.rows) for kept in here}
        blocks = []
        for piece, number, kept in numbered:
            values = None
            if kept.values is not None:
                at = [None if x is None else place(x) for x in (kept.values, kept.mask)]
                pairs = zip(at, (kept.values, kept.mask), strict=True)
                parts += [(offset, x) for offset, x in pairs if offset is not None and x.numel()]
                wire = "float64" if kept.values.dtype == torch.float64 else "float32"
                values = Values(kept.dtype, wire, tuple(kept.values.shape), *at)  # type: ignore[arg-type]
            where = (piece.site.name, piece.signal, number, piece.length, piece.first)
            blocks.append(Block(*where, len(kept.rows), offsets[id(kept)], values))
        return tuple(blocks), parts, size
