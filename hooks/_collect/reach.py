"""The gradient that enters at each sample's origin, carried back alone.

Timesteps arrive in the order of the backward pass. A sample's origin is the first of them at which
its gradient is not zero, and its rows are counted from there.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.private import readable
from .._replay.scan import Incoming, Replay, joined
from .._sites import Site
from .._trace.sequences import Sequence
from .pieces import Piece, Sink


def nonzero(rows: Tensor, lead: int) -> Tensor:
    """Whether anything past the first `lead` axes is not zero. NaN counts."""
    flat = rows.unsqueeze(-1).flatten(lead)
    if not flat.shape[-1]:
        return flat.new_zeros(flat.shape[:-1], dtype=torch.bool)
    if readable(flat) and (first := flat[..., 0] != 0).all():
        return first
    if flat.is_complex():
        flat = flat.abs()
    return (flat.amax(-1) != 0) | (flat.amin(-1) != 0)


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """A batch that shrinks or grows is taken to do so at its end."""
    missing = size - tensor.shape[axis]
    if missing <= 0:
        return tensor.narrow(axis, 0, size)
    shape = (*tensor.shape[:axis], missing, *tensor.shape[axis + 1 :])
    return torch.cat((tensor, tensor.new_zeros(shape)), axis)


@dataclass(slots=True)
class _Part:
    active: Tensor
    values: dict[str, Tensor]


class Reach:
    def __init__(self, sink: Sink, site: Site, sequence: Sequence) -> None:
        self._sink, self._site, self._sequence = sink, site, sequence
        self._parts: list[_Part] = []
        self._seen: Tensor | None = None
        self.carry: list[Tensor] = []
        self._dtype: torch.dtype | None = None

    def seen(self, batch: int, device: torch.device) -> Tensor:
        """The samples whose origin has been passed."""
        if self._seen is None:
            return torch.zeros(batch, dtype=torch.bool, device=device)
        return resized(self._seen, 0, batch)

    def add(self, active: Tensor, values: dict[str, Tensor]) -> None:
        """`active` is `[steps, samples]`, and each of `values` `[steps, samples, ...]`."""
        self._parts.append(_Part(active, values))
        batch = max(active.shape[1], 0 if self._seen is None else len(self._seen))
        self._seen = self.seen(batch, active.device) | resized(active.any(0), 0, batch)

    def advance(self, replay: Replay, real: Incoming, later: Incoming | None = None) -> None:
        """One call of a built-in. What comes from the next is `later`, or else its own carry."""
        trace = replay.tape
        layout, final = trace.layout, trace.layout.final_rows(trace.reverse)

        def backwards(padded: Tensor) -> Tensor:
            return padded if trace.reverse else padded.flip(0)

        entering = []
        for state, rows, last in zip(replay.states, real.rows, real.final, strict=True):
            total = torch.zeros_like(state) if rows is None else rows.to(state.dtype, copy=True)
            entering.append(total if last is None else total.index_add_(0, final, last.to(total)))
        hit = backwards(layout.pad(torch.stack([nonzero(rows, 1) for rows in entering]).any(0)))
        hits = hit.cumsum(0) + self.seen(layout.batch, hit.device)
        origin = layout.unpad(backwards(hit & (hits == 1)))[:, None]
        alone: list[Tensor | None] = [rows.masked_fill_(~origin, 0) for rows in entering]
        if real.c_is_total:
            replay.remove_path_through_h(alone)
        carried: list[Tensor | None] = [*self.carry] or [None] * len(alone)
        if later is not None:
            carried = later.final
            alone = [a if b is None else a + b for a, b in zip(alone, later.rows, strict=True)]  # type: ignore[operator]
        flow = replay.backward(Incoming(alone, carried), keep=False)
        self.carry, self._dtype = flow.initial, trace.h.dtype
        active = hits > 0 if layout.mask is None else (hits > 0) & backwards(layout.mask)
        names = (f"reach.{state}" for state in trace.family.states)
        padded = (backwards(layout.pad(rows)) for rows in flow.states)
        self.add(active, dict(zip(names, padded, strict=True)))

    def finish(self) -> None:
        parts, self._parts = self._parts, []
        if not parts:
            return
        batch = max(part.active.shape[1] for part in parts)
        active = torch.cat([resized(part.active, 1, batch) for part in parts])
        back, steps = active.cumsum(0) - 1, len(active)
        samples = torch.arange(batch, device=active.device)
        for signal in dict.fromkeys(signal for part in parts for signal in part.values):
            if not self._sink.wants(self._site, signal):
                continue
            like = next(part.values[signal] for part in parts if signal in part.values)
            if any(p.values.get(signal, like).shape[2:] != like.shape[2:] for p in parts):
                self._sink.miss(self._site, signal, "its shape changes from call to call")
                continue
            rows, has = [], []
            for part in parts:
                absent = like.new_zeros(()).expand(len(part.active), batch, *like.shape[2:])
                rows.append(resized(part.values.get(signal, absent), 1, batch))
                has.append(resized(part.active, 1, batch) & (signal in part.values))
            present = torch.cat(has)
            row = torch.where(present, back, steps)  # one row more takes all that is absent
            values = like.new_zeros((steps + 1, batch, *like.shape[2:]))
            values[row, samples] = joined(rows).to(like.dtype)
            mask = present.new_zeros((steps + 1, batch))
            mask[row, samples] = present
            piece = Piece(self._site, signal, self._sequence, 0, values[:-1], batch, mask[:-1])
            piece.dtype = self._dtype
            self._sink.add(piece)
