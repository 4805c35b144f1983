"""`reach` as a health check measures it: at each lag, the mean share of its norm that is left."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sidecar.terms.health import Measured

from .._base.devices import send, widest_float
from .._base.private import Node, function_of, gradient_metadata, node_id
from .._graph.nodes import Key, key_at
from .._replay.kernel import replay_of
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape, joined
from .._signals.masks import resized
from .._signals.reach import Reach
from .._signals.safe_nodes import Refusal, is_function, why_not_twice
from .._signals.side_backward import Grads, Listen, Seed, SideBackward
from .check import Check
from .windows import (
    MOST_LAGS,
    MOST_TIMESTEPS,
    SAMPLES,
    SITES,
    TIME,
    align_at,
    first_true,
    padded_cat,
)

_SMALLEST_ORIGIN = 1e-20  # below it, underflow makes a gradient look as if it grew
_LARGEST_SHARE = 1e36
_MOST_ELEMENTS = 1 << 19


class ReachNorms(Reach):
    """Keeps only the norm of each sample's gradient, over all its states."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._elements = 0
        self.pieces: list[tuple[Tensor, Tensor]] = []
        """The norms, and which are at or past the origin, as `[1, timesteps, samples]`."""

    def add(self, active: Tensor, values: dict[str, Tensor]) -> None:
        super().add(active, values)
        self._elements += sum(map(Tensor.numel, values.values()))
        if self._elements >= _MOST_ELEMENTS:
            self.finish()

    def finish(self) -> None:
        parts, self._parts, self._elements = self._parts, [], 0
        for _, run in itertools.groupby(parts, lambda p: [v.shape for v in p.values.values()]):
            alike = list(run)
            active = padded_cat([part.active for part in alike], 0)
            by_state = zip(*(part.values.values() for part in alike), strict=True)
            norms = (resized(_norms(joined(each)), 1, active.shape[1]) for each in by_state)
            self.pieces.append((reduce(torch.hypot, norms)[None], active[None]))


def _norms(values: Tensor) -> Tensor:
    """Over all but the first two axes. The squares of float32 would leave its range."""
    rows = (values.abs() if values.is_complex() else values).unsqueeze(-1).flatten(2)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=2, dtype=widest_float(rows.device))
    return norms


def measure_reach(check: Check, sequences: dict[str, list[ReachNorms]]) -> None:
    """Reports the `reach` of some sites, from all their sequences."""

    def join(pieces: Iterable[Sequence[Tensor]], axis: int) -> list[Tensor]:
        return [padded_cat(each, axis) for each in zip(*pieces, strict=True)]

    by_site = {}
    for site, reaches in sequences.items():
        if found := [join(each.pieces, TIME) for each in reaches if each.pieces]:
            by_site[site] = join(found, SAMPLES)
    if not by_site:
        return
    norms, active = join(by_site.values(), SITES)
    time, present = align_at(first_true(active), active, MOST_LAGS)
    norms = norms.gather(TIME, time)
    origin = norms[:, :1]
    present &= origin.clamp(_SMALLEST_ORIGIN, _LARGEST_SHARE) == origin
    # From a finite origin, only an overflow leads to NaN.
    shares = (norms / origin).nan_to_num_(_LARGEST_SHARE).clamp_max_(_LARGEST_SHARE)
    counts = present.sum(SAMPLES, dtype=torch.float32)
    mean = shares.mul_(present).sum(SAMPLES) / counts.clamp_min(1)
    check.report(list(by_site), Measured.REACH, mean, counts, 0)


class SlopeBackward(SideBackward):
    """Crosses a user's elementwise `autograd.Function`, such as a spike, without running it.

    The real pass shows its slope, which is `grad_input / grad_output`. A Function that mixes
    elements gives ratios of both signs, and then `is_elementwise` is false.
    """

    def __init__(self, nodes: Iterable[Node], ends: Container[Key] = ()) -> None:
        super().__init__(nodes, ends)
        self._functions = set(filter(self._may_be_elementwise, self.nodes))
        self._grad_output: Tensor | None = None
        self.is_elementwise: Tensor | None = None
        """None if it has crossed no Function."""

    def _may_be_elementwise(self, node: Node) -> bool:
        if not is_function(node) or function_of(node).__module__.startswith(("torch.", "sidecar.")):
            return False
        output, *others = gradient_metadata(node)
        inputs = (gradient_metadata(source)[k] for source, k in self.edges_kept(node).values())
        is_real = not others and output.dtype.is_floating_point
        return is_real and all(each.shape == output.shape for each in inputs)

    def refusal(self, is_checkpointed: bool, is_asked_for: bool) -> Refusal | None:
        return why_not_twice(self.nodes - self._functions, is_checkpointed, is_asked_for)

    def attach(self, listen: Listen, seed: Seed, reduce: Callable[[], None] | None = None) -> None:
        super().attach(listen, seed, reduce)
        for node in self._functions:
            listen(node.register_hook, partial(self._after_function, node))

    def run(self, node: Node, real: Grads = ()) -> None:
        if node in self._functions:  # its backward may change its argument in place
            grad = real[0]
            self._grad_output = None if grad is None else grad.detach().to(torch.float32, copy=True)
        else:
            super().run(node)

    def _after_function(self, node: Node, sent: Grads, _: Grads) -> None:
        grad = self.grads.pop((node_id(node), 0), None)
        grad_output, self._grad_output = self._grad_output, None
        if grad is None or grad_output is None:
            return
        for number, edge in self.edges_kept(node).items():
            if (grad_input := sent[number]) is not None:
                slope = (grad_input.detach().float() / grad_output).nan_to_num_(0.0, -1.0, -1.0)
                fits = slope.min() >= 0
                if self.is_elementwise is not None:
                    fits = fits & self.is_elementwise
                self.is_elementwise = fits
                self.add(key_at(*edge), (grad * slope).to(grad_input.dtype))


def few_samples(tape: LayerTape, timesteps: int, turn: int) -> slice:
    """The samples to replay. Narrow layers get more, as theirs cost little, and they take turns."""
    size = tape.initial[-1].shape[-1]
    wanted = min(max(512 // size, 4), 32, _MOST_ELEMENTS // (size * timesteps))
    stride = -(-tape.layout.batch // max(wanted, 1))
    return slice(turn % stride, None, stride)


def replay_few(reach: Reach, tape: LayerTape, incoming: Incoming, samples: slice) -> None:
    """Carries `reach` across some samples of a layer's timesteps, or the last of very many."""
    layout = tape.layout
    times = np.arange(layout.steps)[:: -1 if tape.reverse else 1]
    initial = [state[samples] for state in tape.initial]
    if len(times) > MOST_TIMESTEPS and layout.mask is None:
        earlier, times = times[:-MOST_TIMESTEPS], times[-MOST_TIMESTEPS:]
        # Only `h` was kept of those. On the CPU, the rest is rebuilt in pieces to save memory.
        for some in np.array_split(
            earlier, -(-len(earlier) // MOST_TIMESTEPS) if tape.h.is_cpu else 1
        ):
            part, _ = _part(tape, np.sort(some), samples, initial)
            last = part.layout.final_rows(tape.reverse)
            initial = [state.index_select(0, last) for state in replay_of(part).states]
    elif samples.step == 1:
        reach.advance(replay_of(tape), incoming)
        return
    part, rows = _part(tape, np.sort(times), samples, initial)
    entering = Incoming(
        [None if grad is None else grad.index_select(0, rows) for grad in incoming.rows],
        [None if grad is None else grad[samples] for grad in incoming.final],
        incoming.c_is_total,
    )
    reach.advance(replay_of(part), entering)


def _part(
    tape: LayerTape, times: Any, samples: slice, initial: list[Tensor]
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
