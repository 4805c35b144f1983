"""`reach`: the gradient of each sample's last loss, followed back without the earlier losses.

Timesteps arrive in the order of the backward pass. A sample's origin is the first of them at which
its gradient is not zero, and its rows are counted from there.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.sequences import Sequence
from .._replay.scan import Incoming, Replay, as_delivered, joined, summed
from .blocks import SignalBlock
from .collector import SitePass
from .masks import nonzero, resized


class _Part(NamedTuple):
    active: Tensor
    """`[steps, samples]`: the sample is present, and at or past its origin."""
    values: dict[str, Tensor]
    """By signal, `[steps, samples, ...]`."""


class Reach:
    """Gathers the `reach` signals of one sequence, and lines the samples up at their origins."""

    def __init__(self, at: SitePass, sequence: Sequence) -> None:
        self.at, self.sequence = at, sequence
        self._parts: list[_Part] = []
        self._seen: Tensor | None = None
        self._dtype: torch.dtype | None = None
        self.carry: list[Tensor] = []
        """What the last call of `advance` carried back to its initial states."""

    def seen(self, batch: int, device: torch.device) -> Tensor:
        """The samples whose origin has been passed."""
        if self._seen is None:
            return torch.zeros(batch, dtype=torch.bool, device=device)
        return resized(self._seen, 0, batch)

    def add(self, active: Tensor, values: dict[str, Tensor]) -> None:
        """Takes the next timesteps back. `active` is `[steps, samples]`."""
        self._parts.append(_Part(active, values))
        seen = active.any(0)
        if self._seen is not None:
            batch = max(len(seen), len(self._seen))
            seen = resized(seen, 0, batch) | resized(self._seen, 0, batch)
        self._seen = seen

    def advance(self, replay: Replay, real: Incoming, later: Incoming | None = None) -> None:
        """Backpropagates `reach` through one call of a built-in, whose true gradients are `real`.

        What arrives from the calls after it is `later`, if that is given, and otherwise `carry`.
        """
        tape = replay.tape
        layout = tape.layout

        def backwards(padded: Tensor) -> Tensor:
            return padded if tape.reverse else padded.flip(0)

        entering = replay.entering_rows(real)
        hit_rows = reduce(torch.logical_or, [nonzero(r, 1) for r in entering if r is not None])
        hit = backwards(layout.pad(hit_rows))
        hits = hit.cumsum(0)
        if self._seen is not None:
            hits += self.seen(layout.batch, hit.device)
        is_origin = layout.unpad(backwards(hit & (hits == 1)))[:, None]
        alone = [None if rows is None else rows.where(is_origin, 0) for rows in entering]
        if real.c_is_total and alone[0] is not None and alone[1] is not None:
            replay.remove_path_through_h(alone[0], alone[1])
        carried: list[Tensor | None] = [*self.carry] or [None] * len(alone)
        if later is not None:
            carried, alone = later.final, list(map(summed, alone, later.rows))
        found = replay.backward(Incoming(alone, carried), keep=False)
        self.carry, self._dtype = found.initial, tape.h.dtype
        active = hits > 0
        if layout.mask is not None:
            active &= backwards(layout.mask)
        delivered = (as_delivered(rows, tape.h.dtype) for rows in found.states)
        states = zip(tape.family.states, delivered, strict=True)
        self.add(active, {f"reach.{name}": backwards(layout.pad(rows)) for name, rows in states})

    def finish(self) -> None:
        """Gives the sink a block for each signal, in which `t` counts back from the origin."""
        parts, self._parts = self._parts, []
        signals = dict.fromkeys(signal for part in parts for signal in part.values)
        for signal in filter(self.at.wants, signals):
            like = next(part.values[signal] for part in parts if signal in part.values)
            if any(part.values.get(signal, like).shape[2:] != like.shape[2:] for part in parts):
                self.at.miss(signal, "its shape changes from call to call")
            else:
                self.at.sink.add(self._block(signal, parts, like))

    def _block(self, signal: str, parts: list[_Part], like: Tensor) -> SignalBlock:
        batch = max(part.active.shape[1] for part in parts)
        actives = [resized(part.active, 1, batch) for part in parts]
        rows, has_signal = [], []
        for part, active in zip(parts, actives, strict=True):
            absent = like.new_zeros(()).expand(len(active), batch, *like.shape[2:])
            rows.append(resized(part.values.get(signal, absent), 1, batch))
            has_signal.append(active & (signal in part.values))
        present, distance = torch.cat(has_signal), torch.cat(actives).cumsum(0) - 1
        steps, samples = len(present), torch.arange(batch, device=present.device)
        row = torch.where(present, distance, steps)  # one row more takes all that is absent
        values = like.new_zeros((steps + 1, batch, *like.shape[2:]))
        values[row, samples] = joined(rows).to(like.dtype)
        mask = present.new_zeros((steps + 1, batch))
        mask[row, samples] = present
        where = self.at.site, signal, self.sequence, 0
        return SignalBlock(*where, values[:-1], batch, mask[:-1], dtype=self._dtype)
