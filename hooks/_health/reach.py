"""`reach` as a health check measures it: one share per lag, from a few samples."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sidecar.terms.health import Measured

from .._base.devices import send
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape, Replay
from .._signals.collector import SitePass
from .._signals.masks import resized
from .._signals.reach import Reach
from .measures import measure
from .trajectory import MOST_LAGS, MOST_TIMESTEPS, counted_from, first_true, padded_cat, taken

_SMALLEST_ORIGIN = 1e-20  # below it, underflow makes a gradient look as if it grew
_PARTS_AT_ONCE = 64
_MOST_ELEMENTS = 1 << 20


class ReachNorms(Reach):
    """Keeps only the norm of each sample's gradient, over all its states."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self.active: list[Tensor] = []
        self.norms: list[Tensor] = []

    def add(self, active: Tensor, values: dict[str, Tensor]) -> None:
        super().add(active, values)
        if len(active) > 1 or len(self._parts) >= _PARTS_AT_ONCE:
            self.finish()

    def finish(self) -> None:
        parts, self._parts = self._parts, []
        for _, run in itertools.groupby(parts, lambda p: [v.shape for v in p.values.values()]):
            alike = list(run)
            active = padded_cat([part.active for part in alike], 0)
            by_state = zip(*(part.values.values() for part in alike), strict=True)
            norms = [resized(_norms(torch.cat(each)), 1, active.shape[1]) for each in by_state]
            self.active.append(active)
            self.norms.append(_norms(torch.stack(norms, 2)))


def _norms(values: Tensor) -> Tensor:
    """Over all but the first two axes, rescaled so that the squares stay in range."""
    sizes = values.unsqueeze(-1).flatten(2).abs().to(torch.float32)
    largest = sizes.amax(2, keepdim=True).clamp_min(1e-37)
    norms: Tensor = torch.linalg.vector_norm(sizes / largest, dim=2)
    return norms * largest[..., 0]


def measure_reach(at: SitePass, sequences: list[ReachNorms]) -> None:
    """Reports the mean, over samples, of the gradient's norm as a share of that at the origin."""
    shares, masks = [], []
    for each in sequences:
        each.finish()
        if each.norms:
            active = padded_cat(each.active, 0)
            index, present = counted_from(first_true(active), active, min(len(active), MOST_LAGS))
            norms = taken(padded_cat(each.norms, 0), index)
            present = present & (norms[0] >= _SMALLEST_ORIGIN) & norms[0].isfinite()
            # From a finite origin, only an overflow leads to NaN.
            share = (norms / norms[0]).nan_to_num(1e36, 1e36).clamp_max(1e36)
            shares.append(share * present)
            masks.append(present)
    if shares:
        counts = padded_cat(masks, 1).sum(1)
        mean = (padded_cat(shares, 1) / counts.clamp_min(1)[:, None]).sum(1)
        measure(at, Measured.REACH, mean, counts, 0)


def few_samples(tape: LayerTape, timesteps: int, turn: int) -> slice:
    """The samples to replay. Narrow layers get more, as theirs cost little, and they take turns."""
    size = tape.initial[-1].shape[-1]
    wanted = min(max(512 // size, 4), 32, _MOST_ELEMENTS // (size * timesteps))
    stride = -(-tape.layout.batch // max(wanted, 1))
    return slice(turn % stride, None, stride)


def replay_few(reach: Reach, tape: LayerTape, incoming: Incoming, samples: slice) -> None:
    """Carries `reach` across some samples of one stretch, or across the end of a very long one."""
    layout = tape.layout
    times = range(layout.steps)
    if tape.reverse:
        times = times[::-1]
    initial = [state[samples] for state in tape.initial]
    while len(times) > MOST_TIMESTEPS and layout.mask is None:
        skipped = min(len(times) - MOST_TIMESTEPS, MOST_TIMESTEPS)
        part, _ = _part(tape, sorted(times[:skipped]), samples, initial)
        last = part.layout.final_rows(tape.reverse)
        initial = [state.index_select(0, last) for state in Replay(part).states]
        times = times[skipped:]
    part, rows = _part(tape, sorted(times), samples, initial)
    entering = Incoming(
        [None if grad is None else grad.index_select(0, rows) for grad in incoming.rows],
        [None if grad is None else grad[samples] for grad in incoming.final],
        incoming.c_is_total,
    )
    reach.advance(Replay(part), entering)


def _part(
    tape: LayerTape, times: list[int], samples: slice, initial: list[Tensor]
) -> tuple[LayerTape, Tensor]:
    """The tape of some timesteps and samples, and the rows that it took."""
    layout, chosen = tape.layout, np.arange(tape.layout.batch)[samples]
    present = chosen < np.asarray(layout.sizes)[times, None]
    index = (np.asarray(layout.offsets)[times, None] + chosen)[present]
    rows = send(index, torch.int64, layout.device)
    sizes = [size for size in present.sum(1).tolist() if size]
    part = replace(
        tape,
        layout=Layout(sizes, None, layout.device),
        x=tape.x.index_select(0, rows),
        initial=initial,
        h=tape.h.index_select(0, rows),
        gates=None if tape.gates is None else tape.gates.index_select(0, rows),
    )
    return part, rows
